"""Makes an exported program of a converted module, without tracing it again.

``torch.export`` takes milliseconds for each node. Everything that it would find out is known
already, except the types of the quantize and dequantize nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.fx import Graph, GraphModule, Node

from torch_ethosu._support.compat import (
    FakeTensorMode,
    TrainingIRVerifier,
    detect_fake_mode,
    tree_structure,
)
from torch_ethosu.passes.fx.nodes import (
    DEQUANTIZERS,
    QUANTIZERS,
    attribute,
    is_channels_last,
    operator_of,
    results_of,
)
from torch_ethosu.passes.fx.state import written_attributes

_CODES = "torch_ethosu_codes"


def empty(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    """Contiguous where the two orders are the same bytes, as its dim order would be neither."""
    if channels_last and shape[1] > 1 and shape[2] * shape[3] > 1:
        return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)
    return torch.empty(shape, dtype=dtype)


def _argument(item: Any) -> signatures.ArgumentSpec:
    value = item.meta["val"] if isinstance(item, Node) else item
    if isinstance(value, torch.Tensor):
        return signatures.TensorArgument(item.name)
    if isinstance(value, torch.SymInt):
        return signatures.SymIntArgument(item.name)
    return signatures.ConstantArgument(getattr(item, "name", ""), value)


def assemble(
    graph: Graph, stored: Mapping[str, Any], range_constraints: Mapping[Any, Any]
) -> ExportedProgram:
    """``stored`` has a buffer for each of the first placeholders, and the graph's submodules."""
    kinds = signatures.InputKind
    inputs = [
        signatures.InputSpec(kinds.BUFFER, _argument(node), node.name, persistent=True)
        if node.name in stored
        else signatures.InputSpec(kinds.USER_INPUT, _argument(node), None)
        for node in graph.find_nodes(op="placeholder")
    ]
    outputs = [
        signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, _argument(item), None)
        for item in results_of(graph)
    ]
    buffers = {spec.target: stored[spec.target] for spec in inputs if spec.target}
    flat_in = tree_structure(((0,) * (len(inputs) - len(buffers)), {}))
    call = ModuleCallSignature([], [], flat_in, tree_structure((0,) * len(outputs)))
    return ExportedProgram(
        {node.target: stored[node.target] for node in graph.find_nodes(op="get_attr")},
        graph,
        signatures.ExportGraphSignature(inputs, outputs),
        buffers,
        dict(range_constraints),
        [ModuleCallEntry("", call)],
        verifiers=[TrainingIRVerifier],
    )


def _stored_value(node: Node, written: set[str]) -> Any:
    """An attribute, or the codes of a weight. None for any other node."""
    if node.op == "get_attr":
        return attribute(node)
    operands = node.all_input_nodes
    if node.target not in QUANTIZERS or any(
        x.op != "get_attr" or x.target in written for x in operands
    ):
        return None
    if _CODES not in node.meta:
        arguments = [attribute(x).detach() if isinstance(x, Node) else x for x in node.args]
        node.meta[_CODES] = operator_of(node)(*arguments).contiguous()
    return node.meta[_CODES]


def lift(
    module: GraphModule,
    range_constraints: Mapping[Any, Any],
    channels_last: bool = False,
    extra_outputs: Sequence[Node] = (),
) -> ExportedProgram:
    """Nodes keep their names, and weights become their codes. The module is not changed."""
    nodes, written = list(module.graph.nodes), written_attributes(module)
    inputs = module.graph.find_nodes(op="placeholder")
    mode = detect_fake_mode([node.meta.get("val") for node in inputs]) or FakeTensorMode()

    def fake(shape: torch.Size, dtype: torch.dtype, last: bool) -> torch.Tensor:
        with mode:
            return empty(shape, dtype, last)

    # A fake tensor is slow to make, so those that only describe a node are shared.
    shared_fake = functools.cache(fake)
    values = {n: value for n in nodes if (value := _stored_value(n, written)) is not None}
    graph, copies, stored = Graph(), dict[Node, Node](), dict[str, Any]()
    by_target: dict[Any, Node] = {}
    for node, value in values.items():
        if not isinstance(value, torch.Tensor):
            stored[str(node.target)] = value
        elif any(user not in values for user in node.users):
            key = node.target if node.op == "get_attr" else node
            if key not in by_target:
                by_target[key] = new = graph.placeholder(f"b_{node.name}")
                make = fake if key in written else shared_fake
                new.meta["val"] = make(value.shape, value.dtype, False)
                stored[new.name] = value.detach().contiguous()
            copies[node] = by_target[key]
    for node in inputs:
        copies[node] = new = graph.placeholder(node.name)
        new.target, value = new.name, node.meta.get("val")
        if isinstance(value, torch.Tensor):
            last = is_channels_last(value) or (channels_last and value.dim() == 4)
            value = fake(value.shape, value.dtype, last)
        new.meta["val"] = value
    for node in nodes[:-1]:
        if node.op != "placeholder" and not isinstance(values.get(node), torch.Tensor):
            copies[node] = new = graph.node_copy(node, copies.__getitem__)
            if node.target in QUANTIZERS + DEQUANTIZERS:
                source = new.all_input_nodes[0].meta["val"]
                dtype = node.args[-1] if node.target in QUANTIZERS else torch.float32
                make = shared_fake if all(type(n) is int for n in source.shape) else fake
                new.meta["val"] = make(source.shape, dtype, is_channels_last(source))
    results = (*results_of(module.graph), *extra_outputs)
    graph.output(torch.fx.map_arg(results, copies.__getitem__))
    return assemble(graph, stored, range_constraints)
