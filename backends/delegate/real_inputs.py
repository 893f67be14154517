"""Finds what real data gives each partition as inputs, for the checks of the backend."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu.backends.delegate.plan import Group
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.agreement import repeatably
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.legalize import boundary

#: The key of ``node.meta`` for the value. ExecuTorch copies it to a partition's placeholder.
_REAL_VALUE = "torch_ethosu_real_value"


def _as_input(node: Node, value: Any) -> Any:
    """Returns a copy of an argument, quantized if the program takes it so."""
    if not isinstance(value, Tensor):
        return value
    if value.is_floating_point() and not nodes.is_float(node):
        reader = next(x for x in node.users if nodes.operator_of(x) is nodes.DEQUANTIZE)
        return nodes.QUANTIZE(value, *reader.args[1:6])
    return value.detach().to("cpu", copy=True)


def _values(
    program: ExportedProgram, wanted: set[Node], sample: Sequence[Any], left: dict[str, Any]
) -> dict[Node, Any]:
    """Runs as much of the program as the nodes need. With state it runs twice, to fill that."""
    graph, constants = program.graph, constants_of(program)
    buffers, given = program.graph_signature.inputs_to_buffers, iter(sample)
    stored = {**program.constants, **program.state_dict}
    real = compat.real_tensors(x for x in stored.values() if isinstance(x, compat.FakeTensor))
    values: dict[Node, Any] = {}
    for node in graph.find_nodes(op="placeholder"):
        if (tensor := constants(node)) is not None:
            values[node] = tensor
        elif node.name in buffers:
            tensor = stored[buffers[node.name]]
            initial = _as_input(node, real.get(id(tensor), tensor))
            values[node] = left.setdefault(buffers[node.name], initial)
        else:
            values[node] = _as_input(node, next(given))
    needed, found = wanted | set(state.writes(graph)), {}
    last_reader: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
            last_reader |= {x: node for x in node.all_input_nodes if x not in last_reader}
    for _ in range(2 if state.writes(graph) else 1):
        for node in filter(needed.__contains__, graph.nodes):
            if node.op == "get_attr":
                values[node] = nodes.attribute(node)
            elif node.op == "call_function":
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
            if node in wanted:
                found[node] = values[node].detach().cpu().numpy().copy()
            for x in node.all_input_nodes:  # or all weights would be held in float
                if x.op == "call_function" and last_reader[x] is node:
                    del values[x]
    return found


def fitting(program: ExportedProgram, samples: Sequence[list[Any]]) -> list[Any] | None:
    """Returns the last of the samples that has the shapes of the program's inputs."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    inputs = [node.meta.get("val") for node, spec in specs if spec.kind is InputKind.USER_INPUT]

    def shapes(values: list[Any]) -> list[Any]:
        # As text, because comparing a dynamic size with a number would fix it to that number.
        return [str(getattr(x, "shape", None)) for x in values]

    return next((each for each in reversed(samples) if shapes(each) == shapes(inputs)), None)


def attach(
    program: ExportedProgram,
    partitions: Iterable[Group],
    sample: Sequence[Any],
    left: dict[str, Any] | None = None,
) -> None:
    """Records on each partition's inputs what they hold when the program runs on the sample.

    ``left`` has the buffers as other methods have left them, and gets this one's writes.
    """
    constants = constants_of(program)
    wanted = {node for partition in partitions for node in partition.inputs(constants)}
    try:
        with repeatably():
            values = _values(program, wanted, sample, {} if left is None else left)
    except Exception:  # PyTorch cannot run every operator on the CPU. Seeded inputs remain.
        return
    for node, value in values.items():
        node.meta[_REAL_VALUE] = value


def of(inputs: Sequence[Node]) -> list[np.ndarray] | None:
    """Returns the recorded inputs of a partition as the IR takes them, if all were recorded."""
    if not all(_REAL_VALUE in node.meta for node in inputs):
        return None
    return [boundary.as_ir_input(node, node.meta[_REAL_VALUE]) for node in inputs]
