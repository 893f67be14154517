"""Reads the constants and operators of an exported program, and copies one for editing."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu._support.compat import FakeTensor, OpOverload
from torch_ethosu.passes.fx.nodes import Constants
from torch_ethosu.passes.fx.state import written_buffers

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def constants_of(program: ExportedProgram) -> Constants:
    """Returns a lookup of the parameters, constants and unwritten buffers, by placeholder."""
    stored, written = {**program.constants, **program.state_dict}, written_buffers(program)
    # ExecuTorch gives a partitioner a program whose weights are fake tensors.
    real = compat.real_tensors(
        [tensor for tensor in stored.values() if isinstance(tensor, FakeTensor)]
    )
    values = {
        spec.arg.name: real.get(id(stored[spec.target]), stored[spec.target])
        for spec in program.graph_signature.input_specs
        if spec.kind in _STORED and spec.target not in written
    }

    def constant(node: Node) -> torch.Tensor | None:
        if node.op != "placeholder" or node.graph is not program.graph:
            return None
        return values.get(node.name)

    return constant


def operators_outside_core(program: ExportedProgram) -> list[OpOverload]:
    """Returns the program's elementwise operators that have no decomposition into core ATen."""
    present = dict.fromkeys(node.target for node in program.graph.nodes)
    return [
        op
        for op in present
        if isinstance(op, OpOverload)
        and op.namespace == "aten"
        and torch.Tag.pointwise in op.tags
        and torch.Tag.core not in op.tags
        and not compat.schema_of(op).is_mutable
        and op not in compat.executorch_decompositions()
    ]


def not_to_decompose(
    program: ExportedProgram,
) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
    """Returns the operators and the filter for a partitioner's ``ops_to_not_decompose``.

    ExecuTorch accepts operators outside core ATen, and decomposes a loop's body, only if it is
    given a filter. A filter slows lowering down, so programs that need neither get none.
    """
    operators = operators_outside_core(program)
    loops = program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop)
    if operators or loops:
        return operators, lambda _: True
    return operators, None


def editable(program: ExportedProgram) -> ExportedProgram:
    """Returns a copy with its own graph, signature and tensor tables. The tensors are shared."""
    module = copy.deepcopy(program.graph_module)
    for old, new in zip(program.graph.nodes, module.graph.nodes, strict=True):
        new.name = old.name  # copying renames a node that shadows a builtin, such as "input"
    module.recompile()
    signature = copy.deepcopy(program.graph_signature)
    return compat.updated_program(
        program,
        module,
        signature,
        state_dict=dict(program.state_dict),
        constants=dict(program.constants),
    )
