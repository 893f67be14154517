"""Gives the CPU's operators contiguous tensors: many of ExecuTorch's kernels take no others."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.programs import editable

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _unusual_format(node: Node) -> torch.memory_format | None:
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor) or x.dim() not in _FORMATS or x.is_contiguous():
        return None
    return _FORMATS[x.dim()] if x.is_contiguous(memory_format=_FORMATS[x.dim()]) else None


def has_channels_last(program: ExportedProgram) -> bool:
    """A permutation does not count, as ExecuTorch makes it a contiguous copy."""
    return any(
        (node.op == "placeholder" or "memory_format" in node.kwargs) and _unusual_format(node)
        for node in program.graph.nodes
    )


def _copy(x: Node, order: torch.memory_format, like: Node, before: Node) -> Node:
    with x.graph.inserting_before(before):
        copy = x.graph.call_function(nodes.aten.clone.default, (x,), {"memory_format": order})
    copy.meta = like.meta | {"val": x.meta["val"].detach().clone(memory_format=order)}
    copy.meta.pop("tensor_meta", None)
    nodes.mark_as_conversion(copy)
    return copy


def with_contiguous_operands(program: ExportedProgram, names: Collection[str]) -> ExportedProgram:
    """For these nodes. What they give goes on in the order that it had."""
    if not names:
        return program
    program = editable(program)
    contiguous: dict[Node, Node] = {}
    for node in [node for node in program.graph.nodes if node.name in names]:
        operands = list(filter(_unusual_format, node.all_input_nodes))
        writes = getattr(getattr(node.target, "_schema", None), "is_mutable", True)
        if writes or not operands:
            continue
        for x in operands:
            plain = contiguous.get(x) or _copy(x, torch.contiguous_format, node, node)
            node.replace_input_with(x, plain)
            if x in contiguous and not x.users:
                program.graph.erase_node(x)
        if order := _unusual_format(node):
            readers, name = list(node.users), node.name
            restored = _copy(node, order, node, node.next)
            for reader in readers:
                reader.replace_input_with(node, restored)
            program.graph_signature.replace_all_uses(name, restored.name)
            node.meta["val"], contiguous[restored] = node.meta["val"].contiguous(), node
    program.graph_module.recompile()
    return program


def put_outputs_channels_last(program: ExportedProgram, delegated: Collection[Node]) -> None:
    """The images that the CPU makes. A delegate writes its own in that order."""
    output = program.graph.output_node()
    for node in output.all_input_nodes:
        maker = node
        while maker not in delegated and nodes.operator_of(maker) is nodes.DEQUANTIZE:
            maker = maker.all_input_nodes[0]
        shape: tuple[int, ...] = getattr(node.meta.get("val"), "shape", ())
        if maker not in delegated and len(shape) == 4 and min(shape[1], shape[2] * shape[3]) > 1:
            output.replace_input_with(node, _copy(node, torch.channels_last, node, output))
