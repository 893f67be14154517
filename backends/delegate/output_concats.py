"""Lets each part of a concatenated output keep its own scale.

Detectors return boxes in pixels and scores below one in a single tensor, and one 8-bit scale for
both would round every score to zero. Whether the ranges differ is known only after calibration, so
this works on the converted graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.edit import add_call, meta_of
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, aten
from torch_ethosu.passes.fx.programs import editable

_CONCATS = (aten.cat.default, aten.slice_scatter.default)
_VIEWS = (
    *(aten.reshape.default, aten.view.default, aten.permute.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.alias.default),
    *(aten.slice.Tensor, aten.select.int, aten.expand.default),
)
#: By the width of the concat: how much narrower than its range a part's must be to be kept apart.
_RATIOS = {1: 8.0, 2: 64.0}
_MAX_DEPTH = 200


def _source(node: Node) -> Node:
    """Returns the tensor before a quantize and dequantize pair, or else the node itself."""
    if node.target is DEQUANTIZE and (quantize := node.all_input_nodes[0]).target is QUANTIZE:
        return quantize.all_input_nodes[0]
    return node


def _qparams_of(node: Node) -> tuple[Any, ...] | None:
    """Returns the arguments of the dequantize node that gives a tensor, perhaps through views."""
    while node.target in _VIEWS:
        node = node.all_input_nodes[0]
    return node.args[1:] if node.target is DEQUANTIZE else None


def _span(qparams: tuple[Any, ...]) -> float:
    scale, _, low, high, _ = qparams
    return scale * (high - low)


def _parts(node: Node, depth: int = _MAX_DEPTH) -> list[Node]:
    """Returns the tensors that concats and views put together to make this one."""
    source = _source(node)
    if not depth or source.target not in _CONCATS + _VIEWS:
        return [node]
    parts = [part for x in source.all_input_nodes for part in _parts(x, depth - 1)]
    return parts if len(parts) > 1 else [node]


def _mixes_ranges(node: Node) -> bool:
    """Returns whether a quantized tensor is a concat with a part that is far narrower than it."""
    if (own := _qparams_of(node)) is None:
        return False
    spans = [_span(qparams) for part in _parts(node) if (qparams := _qparams_of(part))]
    return bool(spans) and _span(own) > _RATIOS[own[-1].itemsize] * min(spans)


def _call(like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    return add_call(like.graph, op, args, kwargs, meta=meta_of(like))


def _dequantized_alone(part: Node) -> Node:
    """Returns a contiguous float copy of a part, which shares no float tensor with the NPU."""
    qparams = _qparams_of(part)
    if qparams is None:
        return part
    is_contiguous = nodes.example(part).is_contiguous()
    if part.target is DEQUANTIZE and is_contiguous:
        return _call(part, DEQUANTIZE, *part.args)
    if not is_contiguous:
        part = _call(part, aten.clone.default, part, memory_format=torch.contiguous_format)
    return _call(part, DEQUANTIZE, _call(part, QUANTIZE, part, *qparams), *qparams)


def _in_float(node: Node) -> Node:
    """Rebuilds a concat for the CPU, from the largest pieces that lose no precision on the NPU."""
    source = _source(node)
    is_rounded = node.target is DEQUANTIZE
    if len(_parts(node)) == 1 or (is_rounded and not _mixes_ranges(node)):
        return _dequantized_alone(node)
    args, kwargs = torch.fx.map_arg((source.args, source.kwargs), lambda x: _in_float(x))
    op = aten.reshape.default if source.target is aten.view.default else source.target
    copy = _call(source, op, *args, **kwargs)
    nodes.mark_as_conversion(copy)
    return copy


def _mixed_outputs(program: ExportedProgram) -> list[Node]:
    results = program.graph.output_node().all_input_nodes
    return [
        x for x in results if x.name in program.graph_signature.user_outputs and _mixes_ranges(x)
    ]


def concatenate_after_dequantizing(program: ExportedProgram) -> ExportedProgram:
    """Moves the concats that end a model to the CPU, where their parts differ much in range.

    Before:  return dequantize(quantize(cat([dequantize(boxes), dequantize(scores)])))
    After:   return cat([dequantize(boxes), dequantize(scores)])

    The delegate then has one output for each part. The CPU was to dequantize them anyway.
    The argument is not changed.
    """
    if not _mixed_outputs(program):
        return program
    program = editable(program)
    graph, output = program.graph, program.graph.output_node()
    for node in _mixed_outputs(program):
        with graph.inserting_before(output):
            new = _in_float(node)
        output.replace_input_with(node, new)
        program.graph_signature.replace_all_uses(node.name, new.name)
    for node in reversed(graph.nodes):
        if not node.users and node.target in (*_CONCATS, *_VIEWS, QUANTIZE, DEQUANTIZE):
            graph.erase_node(node)
    program.graph_module.recompile()
    return program
