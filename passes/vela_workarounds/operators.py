"""Workarounds for single operators that Vela miscompiles, and buffers that it sizes wrongly."""

from __future__ import annotations

import math

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS, MAX_PADDING, RESIZE_SIDE_LIMIT
from torch_ethosu.passes.optimize.predicates import (
    ACTIVATIONS,
    CONVOLUTIONS,
    WINDOWS,
    is_widening,
    kernel_of,
)
from torch_ethosu.passes.vela_workarounds.fusion_model import (
    BOTH,
    ELEMENTWISE,
    MIN_MAX_REDUCTIONS,
    U55,
    U85,
    VIEWS,
    FusionModel,
    copy,
    is_copy,
    kernel_copy,
    skip_views,
    source,
    with_copied_operands,
    workaround,
)


@workaround(U55, ops.ARITHMETIC_RIGHT_SHIFT)
def shift_without_rounding(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Undoes the rounding that Vela gives every right shift.

    x >> n -> rounding_shift(x, n) - (the last bit shifted out)
    """
    if old.round:
        return None
    x, count = new.inputs
    lifted = ops.LOGICAL_LEFT_SHIFT(x, ops.SUB(build.scalar(31, count), count))
    as_sign = build.binary(ops.LOGICAL_LEFT_SHIFT, lifted, 1)
    return ops.ADD(new.rebuilt(round=True), build.clamp(as_sign, -1, 0))


@workaround(U55, *ELEMENTWISE)
def scalar_first_operand_above_rank_4(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Runs ``op(scalar, x)`` in rank 3 if it has a batch above rank 4.

    Vela would broadcast the wrong operand.
    """
    if len(old.inputs) != 2 or old.inputs[0].size > 1 or math.prod(old.shape[:-4]) == 1:
        return None

    def flat(x: Value) -> Value:
        if is_widening(x):
            return x.rebuilt(flat(x.inputs[0]))
        return build.reshape(x, (-1, *x.shape[-2:]))

    return build.reshape(new.rebuilt(*map(flat, new.inputs)), old.shape)


@workaround(U55, *ELEMENTWISE)
def view_into_two_way_broadcast(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies the first of two broadcast operands: ``op(copy(a), b)``.

    Vela first expands that operand, and reads it in the shape that another reader gave it.
    """
    if len(old.inputs) != 2 or any(x.shape == old.shape for x in old.inputs):
        return None
    staged = is_widening(old.inputs[0])
    x = skip_views(old.inputs[0].inputs[0] if staged else old.inputs[0])
    if len(fusion.uses(x)) == 1 or not any(r and r.op in VIEWS for r in fusion.readers[x]):
        return None
    first, second = new.inputs
    return new.rebuilt(first.rebuilt(copy(first.inputs[0])) if staged else copy(first), second)


@workaround(U55, ops.RESIZE)
def resize_of_a_batch(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Resizes a batch, which Vela refuses, as one tall image.

        resize(x: [N, H, W, C]) -> reshape(resize(reshape(x, [1, N * H, W, C])))

    This is exact only where rows are repeated.
    """
    (x,), (batch, height, width, depth) = new.inputs, old.inputs[0].shape
    factor = old.shape[1] // height
    repeats = (old.scale[:2], old.offset[0], old.border[0]) == (
        (2 * factor, 2),
        1 - factor,
        factor - 1,
    )
    if batch == 1 or old.bilinear or not repeats:
        return None
    most = (RESIZE_SIDE_LIMIT - 1) // old.shape[1]
    parts = [build.narrow(x, 0, at, min(most, batch - at)) for at in range(0, batch, most)]
    tall = [new.rebuilt(build.reshape(part, (1, -1, width, depth))) for part in parts]
    return build.reshape(build.concat(tall, 1), old.shape)


def _pieces(x: Value, axis: int) -> list[Value]:
    starts = range(0, x.shape[axis], MAX_AXIS)
    return [build.narrow(x, axis, at, min(MAX_AXIS, x.shape[axis] - at)) for at in starts]


@workaround(U55, ops.TRANSPOSE, ops.REDUCE_SUM)
def transpose_of_a_long_axis(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Splits a transpose with an axis that is too long, which Vela refuses.

        transpose(x) -> concat(transpose(slice(x)), ...)

    A sum across rows starts with a transpose, so it is split too.
    """
    (x,) = new.inputs
    if old.op is ops.TRANSPOSE:
        if x.size > MAX_AXIS and old.perm[0] and 1 in x.shape and not old.pinned:
            # Without its unit axes, Vela has no batch to merge with a long axis.
            kept = [axis for axis in range(x.rank) if x.shape[axis] > 1]
            lead = x.rank - len(kept)
            perm = [*range(lead), *(lead + kept.index(a) for a in old.perm if a in kept)]
            dense = build.reshape(x, (*[1] * lead, *(x.shape[axis] for axis in kept)))
            return build.reshape(build.transpose(dense, perm), old.shape)
        if max(x.shape) <= MAX_AXIS:
            return None
        axis = x.shape.index(max(x.shape))
        return build.concat([new.rebuilt(part) for part in _pieces(x, axis)], old.perm.index(axis))
    rows = build.around(x.shape, old.axis)
    if old.axis == old.rank - 1 or max(rows[0], rows[2]) <= MAX_AXIS:
        return None
    axis = 0 if rows[0] > MAX_AXIS else 2
    parts = _pieces(build.reshape(x, rows), axis)
    sums = [copy(new.rebuilt(copy(part), axis=1)) for part in parts]
    return build.reshape(build.concat(sums, axis), old.shape)


@workaround(BOTH, *CONVOLUTIONS, ops.MAX_POOL2D)
def padding_beyond_the_register(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Makes long padding a PAD: ``conv(x, pad=128) -> conv(pad(x))``.

    The registers for a window's padding have 7 bits, and Vela drops the higher bits.
    """
    if max(old.pad) <= MAX_PADDING:
        return None
    top, bottom, left, right = old.pad
    amounts = {"before": (0, top, left, 0), "after": (0, bottom, right, 0)}
    padded = ops.PAD(new.inputs[0], fill=old.attrs.get("input_zp", old.dtype.min), **amounts)
    # Vela would fuse a PAD of zeros back into the window.
    return new.rebuilt(padded if padded.fill else copy(padded), *new.inputs[1:], pad=(0,) * 4)


@workaround(BOTH, *CONVOLUTIONS)
def same_weights_with_another_bias(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Appends zero columns to weights that another convolution also has.

    Vela caches encoded weights and biases by weights and scales alone, and would reuse the first
    bias.
    """
    if not (extra := fusion.bias_numbers.get(old)):
        return None
    x, weights, bias = new.inputs
    wider = build.const(
        np.insert(weights.data, [kernel_of(old)[1]] * extra, 0, 2 if old.op is ops.CONV2D else 1),
        weights.dtype,
    )
    return new.rebuilt(x, wider, bias, pad=(*old.pad[:3], old.pad[3] + extra * old.dilation[1]))


@workaround(BOTH, ops.DEPTHWISE_CONV2D)
def weights_that_are_also_data(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Duplicates depthwise weights that another operator reads as data.

    Vela reshapes the weights in place, for every reader of that constant.
    """
    x, weights, bias = new.inputs
    readers = fusion.readers[old.inputs[1]]
    if weights.op is not ops.CONST or all(r and r.op is old.op for r in readers):
        return None
    return new.rebuilt(x, weights.rebuilt(), bias)


@workaround(BOTH, *WINDOWS)
def short_rolling_buffer(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Separates a window from an in-place operation: ``pool(copy(add(a, b)))``.

    In a cascade, Vela makes the buffer between them too short if the window is padded and skips
    rows.
    """
    if not old.pad[0] or kernel_of(old)[0] > old.stride[0]:
        return None
    x = source(old, ops.RESCALE, *ACTIVATIONS)
    if old.inputs[0].shape[3] > MAX_AXIS and is_copy(x):
        return None  # at this depth ``kernel_copy`` is elementwise, and would match again
    if x.op in ELEMENTWISE or x.attrs.get("kernel") == (1, 1):
        return new.rebuilt(kernel_copy(new.inputs[0]), *new.inputs[1:])
    return None


@workaround(U85, *MIN_MAX_REDUCTIONS)
def sum_into_maximum(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Separates a maximum from a sum across rows: ``max(copy(sum(x)))``.

    Vela writes the sum in bricks, in another shape than the one that it allocated.
    """
    x = source(old, ops.RESCALE)
    return with_copied_operands(old, new, lambda _: x.op is ops.REDUCE_SUM and x.axis < x.rank - 1)


@workaround(U85, ops.COND_IF, ops.WHILE_LOOP)
def shared_control_flow_operand(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies an operand that has another reader: ``while_loop(copy(x))``.

    Vela stores it in bricks for the other reader, and the subgraph reads it in rows.
    """

    def needs_copy(x: Value) -> bool:
        shared = len(fusion.uses(skip_views(x))) > 1
        return shared and bool(skip_views(x).inputs) and x.dtype is not DType.BOOL

    return with_copied_operands(old, new, needs_copy, copy)
