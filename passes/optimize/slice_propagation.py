"""Computes only the part of each tensor that an output needs.

A classifier that reads one token needs the last layer for that token alone. What is needed of a
value is one box, the bounding box of what its readers need, carried backwards through the graph.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torch_ethosu.passes.ir import Graph, Layout, Shape, Value, build, coming_from, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.predicates import CONVOLUTIONS, is_per_channel, kernel_of

Box = tuple[range, ...]  # a range of indices for each axis
_REDUCTIONS = (ops.REDUCE_SUM, ops.REDUCE_MAX, ops.REDUCE_MIN)
_ACCUMULATORS = (*CONVOLUTIONS, ops.CONV3D, ops.TRANSPOSE_CONV2D, ops.RESIZE)
_WORTHWHILE = 0.5  # a smaller saving may not pay for the slices that it takes


def _whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def _sizes(box: Box) -> Shape:
    return tuple(map(len, box))


def _before_reshape(box: Box, shape: Shape, source: Shape) -> Box | None:
    """Returns the box of a reshape's source that has the same elements, or None."""
    cuts: list[tuple[int, int, range]] = []  # a flat stride, a length, and the range along it
    for axis, along in enumerate(box):
        if len(along) < shape[axis]:
            cuts.append((math.prod(shape[axis + 1 :]), shape[axis], along))
    result = list(_whole(source))
    for stride, length, along in cuts:
        for axis, size in enumerate(source):
            step = math.prod(source[axis + 1 :])
            if (
                step * size == stride * length
                and size > 1
                and stride % step == 0
                and len(result[axis]) == size
            ):
                result[axis] = range(along.start * stride // step, along.stop * stride // step)
                break
        else:
            return None
    return tuple(result)


def _operand_boxes(v: Value, box: Box) -> list[Box] | None:
    """Returns the box of each operand that gives this box of ``v``, or None if none do."""
    if v.op.layout is Layout.ANY:
        # An accumulator cannot be sliced, only computed smaller.
        if (
            v.op is ops.RESCALE
            and (total := v.inputs[0]).op in _ACCUMULATORS
            and not _operand_boxes(total, box)
        ):
            return None
        return [
            tuple(r if n > 1 else range(1) for r, n in zip(box, x.shape, strict=True))
            for x in v.inputs
        ]
    x = v.inputs[0]
    if v.op is ops.SLICE:
        return [tuple(range(r.start + at, r.stop + at) for r, at in zip(box, v.start, strict=True))]
    if v.op is ops.TRANSPOSE:
        return [tuple(box[axis] for axis in build.inverse(v.perm))]
    if v.op is ops.RESHAPE:
        before = _before_reshape(box, v.shape, x.shape)
        return None if before is None else [before]
    if v.op in _REDUCTIONS:
        return [(*box[: v.axis], range(x.shape[v.axis]), *box[v.axis + 1 :])]
    if v.op is ops.MATMUL:
        inner = range(x.shape[2])
        return [(box[0], box[1], inner), (box[0], inner, box[2])]
    if v.op in CONVOLUTIONS:
        local = kernel_of(v) == v.stride == (1, 1) and not any(v.pad)
        if (not local and _sizes(box)[1:3] != v.shape[1:3]) or (
            v.op is not ops.CONV2D and x.shape[3] != v.shape[3]
        ):
            return None
        space, weights = box[1:3] if local else _whole(x.shape[1:3]), _whole(v.inputs[1].shape)
        if v.op is ops.CONV2D:
            return [(box[0], *space, range(x.shape[3])), (box[3], *weights[1:]), box[3:]]
        return [(box[0], *space, box[3]), (*weights[:2], box[3], weights[3]), box[3:]]
    return None


def _bounding_box(boxes: Sequence[Box]) -> Box:
    return tuple(
        range(min(r.start for r in each), max(r.stop for r in each))
        for each in zip(*boxes, strict=True)
    )


def _cropped(x: Value, have: Box, want: Box) -> Value:
    """Returns box ``want`` of a tensor, given ``x``, which holds its box ``have``."""
    start = [w.start - h.start for h, w in zip(have, want, strict=True)]
    if have == want:
        return x
    if x.op is ops.CONST:
        return build.const(
            x.data[tuple(slice(at, at + n) for at, n in zip(start, _sizes(want), strict=True))],
            x.dtype,
        )
    return ops.SLICE(x, start=start, shape=_sizes(want))


def _on_operands(v: Value, operands: list[Value], box: Box) -> Value:
    """Returns this box of ``v``, computed from operands that are already cropped."""
    if v.op is ops.SLICE:
        return operands[0]
    if v.op is ops.RESHAPE:
        return build.reshape(operands[0], _sizes(box))
    if is_per_channel(v):
        return v.rebuilt(
            *operands,
            **{key: np.take(v.attrs[key], box[-1]).tolist() for key in ("multiplier", "shift")},
        )
    return v.rebuilt(*operands)


def compute_only_what_is_read(graph: Graph, _: Target) -> Graph:
    """Moves slices towards the inputs, where that at least halves the work.

    slice(conv_1x1(add(a, b))) -> conv_1x1(add(slice(a), slice(b)))
    """
    values = graph.values()
    wanted: dict[Value, list[Box]] = {value: [] for value in values}
    for output in graph.outputs:
        wanted[output].append(_whole(output.shape))
    plans: dict[Value, tuple[Box, list[Box] | None]] = {}
    for v in reversed(values):
        box = _bounding_box(wanted[v]) if wanted[v] and v.inputs else _whole(v.shape)
        small = math.prod(_sizes(box)) <= _WORTHWHILE * v.size or v.op is ops.SLICE
        needs = _operand_boxes(v, box) if small and v.inputs else None
        plans[v] = (box, needs) if needs else (_whole(v.shape), None)
        for x, need in zip(v.inputs, needs or [_whole(x.shape) for x in v.inputs], strict=True):
            wanted[x].append(need)

    done: dict[Value, Value] = {}
    for v in values:
        box, needs = plans[v]
        with coming_from(v.origin):
            if needs:
                operands = [
                    _cropped(done[x], plans[x][0], need)
                    for x, need in zip(v.inputs, needs, strict=True)
                ]
                done[v] = _on_operands(v, operands, box)
            else:
                done[v] = v.rebuilt(*(done[x] for x in v.inputs)) if v.inputs else v
    return Graph(graph.inputs, tuple(done[output] for output in graph.outputs))
