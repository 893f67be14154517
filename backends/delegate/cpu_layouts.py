"""Converts memory formats around the CPU's operators.

Many of ExecuTorch's CPU kernels take only contiguous tensors.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload, schema_of, unwrap_edge_operator
from torch_ethosu.passes.fx import edit, nodes
from torch_ethosu.passes.fx.programs import editable

_CHANNELS_LAST_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}


def _channels_last_format(node: Node) -> torch.memory_format | None:
    """Returns the 2D or 3D channels-last format of a node's tensor, or None if it has neither."""
    x = node.meta.get("val")
    if not isinstance(x, torch.Tensor) or x.is_contiguous():
        return None
    memory_format = _CHANNELS_LAST_BY_RANK.get(x.dim())
    return memory_format if memory_format and x.is_contiguous(memory_format=memory_format) else None


def has_channels_last(program: ExportedProgram) -> bool:
    """Returns whether a program receives a channels-last tensor, or converts one to that format.

    A permutation does not count, as ExecuTorch turns it into a contiguous copy.
    """
    return any(
        (node.op == "placeholder" or "memory_format" in node.kwargs) and _channels_last_format(node)
        for node in program.graph.nodes
    )


def _convert(x: Node, memory_format: torch.memory_format, like: Node, before: Node) -> Node:
    """Adds a copy of ``x`` in this format, which takes its metadata from ``like``."""
    with x.graph.inserting_before(before):
        copy = edit.add_call(
            x.graph,
            nodes.aten.clone.default,
            (x,),
            {"memory_format": memory_format},
            meta=like.meta,
        )
    nodes.mark_as_conversion(copy)
    return copy


def _is_functional(node: Node) -> bool:
    op = unwrap_edge_operator(node.target)
    return isinstance(op, OpOverload) and not schema_of(op).is_mutable


def with_contiguous_operands(program: ExportedProgram, names: Collection[str]) -> ExportedProgram:
    """Returns the program with contiguous operands for the named nodes.

    ``op(x)`` becomes ``to_channels_last(op(to_contiguous(x)))``, so the readers of ``op`` get the
    format that they had. Between two named nodes, the two copies are left out.
    """
    if not names:
        return program
    program = editable(program)
    contiguous_source: dict[Node, Node] = {}
    for node in [node for node in program.graph.nodes if node.name in names]:
        operands = list(filter(_channels_last_format, node.all_input_nodes))
        if not operands or not _is_functional(node):
            continue
        for x in operands:
            contiguous = contiguous_source.get(x) or _convert(
                x, torch.contiguous_format, node, node
            )
            node.replace_input_with(x, contiguous)
            if x in contiguous_source and not x.users:
                program.graph.erase_node(x)
        if memory_format := _channels_last_format(node):
            readers = list(node.users)
            restored = _convert(node, memory_format, node, node.next)
            for reader in readers:
                reader.replace_input_with(node, restored)
            program.graph_signature.replace_all_uses(node.name, restored.name)
            node.meta["val"] = node.meta["val"].contiguous()
            contiguous_source[restored] = node
    program.graph_module.recompile()
    return program


def put_outputs_channels_last(program: ExportedProgram, delegated: Collection[Node]) -> None:
    """Converts the four-dimensional outputs that the CPU computes to channels-last, in place.

    A delegate writes its outputs in that format by itself.
    """
    output = program.graph.output_node()
    for node in output.all_input_nodes:
        producer = node
        while producer not in delegated and nodes.operator_of(producer) is nodes.DEQUANTIZE:
            producer = producer.all_input_nodes[0]
        shape: tuple[int, ...] = getattr(node.meta.get("val"), "shape", ())
        if producer in delegated or len(shape) != 4:
            continue
        if shape[1] > 1 and shape[2] * shape[3] > 1:  # otherwise both formats are the same bytes
            output.replace_input_with(node, _convert(node, torch.channels_last, node, output))
