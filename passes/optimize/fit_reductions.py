"""Reductions in the forms that the NPU is quick at, once layout has placed their axes."""

from __future__ import annotations

import math

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS
from torch_ethosu.passes.optimize.predicates import NARROW, is_widening, reshape_operand
from torch_ethosu.passes.optimize.rewrite import Rules, Sweep, inexact

merge_reductions, fit_reductions = Rules(), Rules()
_TALLEST_KERNEL, _LARGEST_KERNEL = 64, 4096
_LANES = 16
_WORTH_FOLDING, _MOST_HALVED = 64, 16


def largest_divisor(number: int, at_most: int) -> int:
    return next(n for n in range(min(number, at_most), 0, -1) if number % n == 0)


@merge_reductions.on(ops.REDUCE_SUM, ops.REDUCE_MAX, ops.REDUCE_MIN)
def merge_neighbouring_axes(v: Value, sweep: Sweep) -> Value | None:
    inner = v.inputs[0].inputs[0] if v.inputs[0].op is ops.RESHAPE else v.inputs[0]
    if inner.op is not v.op or not sweep.only_use(inner) or not sweep.only_use(v.inputs[0]):
        return None
    x = inner.inputs[0]
    (before, length, after), first = (
        build.around(v.inputs[0].shape, v.axis),
        build.around(x.shape, inner.axis),
    )
    if first[0] not in (before, before * length):
        return None
    return build.reshape(
        v.rebuilt(reshape_operand(x, (before, length * first[1], after)), axis=1), v.shape
    )


def has_short_scale(v: Value) -> bool:
    """Whether the 15-bit multiplier of a 48-bit accumulator can stand in for this RESCALE's."""
    exact = v.multiplier == (1 << 30,)
    return len(v.shift) == 1 and build.factors(v)[0] <= 4096 and (v.dtype in NARROW or exact)


@merge_reductions.on(ops.RESCALE)
@inexact(steps=1)
def sum_shared_image(v: Value, sweep: Sweep) -> Value | None:
    """Down the columns and then along the row. Merging the two axes would make Vela copy it."""
    x = v.inputs[0]
    x = x.inputs[0] if x.op is ops.RESHAPE else x
    terms = x.inputs[0] if x.op is ops.REDUCE_SUM else x
    if (
        not is_widening(terms)
        or (build.factors(terms) != 1).any()
        or terms.inputs[0].op is not ops.RESHAPE
    ):
        return None
    if x.op is not ops.REDUCE_SUM or not has_short_scale(v):
        return None
    image = terms.inputs[0].inputs[0]
    if image.rank != 4 or image.dtype is not DType.INT8 or sweep.only_use(image):
        return None
    batch, height, width, depth = image.shape
    if terms.shape != (batch, height * width, depth) or x.axis != 1 or max(height, width) > 128:
        return None

    def summed(x: Value, *kernel: int, **attrs: int) -> Value:
        return build.accumulate(x, np.ones((*kernel, depth, 1)), ops.DEPTHWISE_CONV2D, **attrs)

    first, second = (
        ((height, 1), (1, width)) if height <= _TALLEST_KERNEL else ((1, width), (height, 1))
    )
    if max(first[0], second[0]) > _TALLEST_KERNEL:
        return None
    total = summed(
        build.rescale(summed(image, *first, input_zp=terms.input_zp), DType.INT16), *second
    )
    return build.reshape(build.rescale(total, v.dtype, build.factors(v), 0, v.output_zp), v.shape)


def _summed_by_convolution(x: Value, zero_point: int) -> Value | None:
    """The accumulator for [before, length, after] summed along its middle axis."""
    before, length, after = x.shape
    if before == 1 and after % _LANES == 0 and length <= _TALLEST_KERNEL:
        image, kernel = build.reshape(x, (1, length, -1, _LANES)), (length, 1, _LANES, 1)
    elif length <= _LARGEST_KERNEL and after <= MAX_AXIS:
        image, kernel = build.with_rank(x, 4), (1, length, after, 1)
    else:
        return None
    return build.accumulate(image, np.ones(kernel), ops.DEPTHWISE_CONV2D, input_zp=zero_point)


def _partial_sums(x: Value, zero_point: int) -> Value | None:
    """Exact int16 sums of int8 rows, fewer than there were."""
    before, length, after = x.shape
    rows = largest_divisor(length, _TALLEST_KERNEL)
    if x.dtype is not DType.INT8 or rows < 4 or length <= _TALLEST_KERNEL:
        return None
    sums = _summed_by_convolution(build.reshape(x, (before, rows, -1)), zero_point)
    return sums and build.reshape(build.rescale(sums, DType.INT16), (before, -1, after))


@fit_reductions.on(ops.RESCALE)
@inexact(steps=1)
def sum_with_ones(v: Value, sweep: Sweep) -> Value | None:
    """Across rows, REDUCE_SUM needs a 32-bit transpose, and a depthwise convolution does not.

    Over 16-bit data the scale then has 15 bits, which can move a result by one step.
    """
    total = v.inputs[0]
    if total.op is not ops.REDUCE_SUM or not has_short_scale(v) or not sweep.only_use(total):
        return None
    terms = total.inputs[0]
    if (
        not is_widening(terms)
        or (build.factors(terms) != 1).any()
        or math.prod(total.shape[total.axis + 1 :]) == 1
    ):
        return None
    x, zero_point = (
        build.reshape(terms.inputs[0], build.around(terms.shape, total.axis)),
        terms.input_zp,
    )
    if (fewer := _partial_sums(x, zero_point)) is not None:
        x, zero_point = fewer, 0
    sums = _summed_by_convolution(x, zero_point)
    return sums and build.reshape(
        build.rescale(sums, v.dtype, build.factors(v), 0, v.output_zp), v.shape
    )


@fit_reductions.on(ops.REDUCE_SUM, ops.REDUCE_MAX, ops.REDUCE_MIN)
def halve_long_axes(v: Value, _: Sweep) -> Value | None:
    x = v.inputs[0]
    before, length, after = build.around(x.shape, v.axis)
    if length <= MAX_AXIS:
        return None
    inner = largest_divisor(length, _LARGEST_KERNEL)
    if inner < _LANES:
        inner = _LARGEST_KERNEL
        neutral = {ops.REDUCE_SUM: 0, ops.REDUCE_MAX: x.dtype.min, ops.REDUCE_MIN: x.dtype.max}[
            v.op
        ]
        x = build.pad_axis(x, v.axis, 0, -length % inner, neutral)
    partial = v.rebuilt(reshape_operand(x, (-1, inner, after)), axis=1)
    return build.reshape(v.rebuilt(build.reshape(partial, (before, -1, after)), axis=1), v.shape)


@fit_reductions.on(ops.REDUCE_SUM)
def sum_the_last_axis(v: Value, _: Sweep) -> Value | None:
    """Unit axes after it would make Vela transpose."""
    x = v.inputs[0]
    before, length, after = build.around(x.shape, v.axis)
    if after == 1 and (v.axis < x.rank - 1 or math.prod(x.shape[:-3]) > 1):
        return build.reshape(v.rebuilt(reshape_operand(x, (1, before, length)), axis=2), v.shape)
    return None


def _inverted(x: Value) -> Value:
    """-1 - x, which swaps the order of the codes and never saturates."""
    return build.rescale(ops.SUB(build.widen(build.scalar(-1, x)), build.widen(x)), x.dtype)


@fit_reductions.on(ops.REDUCE_MIN)
def minimum_as_maximum(v: Value, sweep: Sweep) -> Value | None:
    """The U55 has no minimum pool, and Vela's own rewrite breaks next to a reshape."""
    if v.dtype not in NARROW or not sweep.target.is_u55:
        return None
    return _inverted(ops.REDUCE_MAX(_inverted(v.inputs[0]), axis=v.axis))


def _pooled(x: Value, before: int, length: int) -> Value:
    return ops.MAX_POOL2D(build.reshape(x, (1, before, length, -1)), kernel=(1, length))


def _folded(x: Value, axis: int, width: int) -> Value:
    """The larger of the first and the last ``width`` elements, which may overlap."""
    ends = (
        build.widen(build.narrow(x, axis, start, width)) for start in (0, x.shape[axis] - width)
    )
    return build.rescale(ops.MAXIMUM(*ends), x.dtype)


@fit_reductions.on(ops.REDUCE_MAX)
def maximum_by_pooling(v: Value, sweep: Sweep) -> Value | None:
    """A pool over single channels wastes the NPU's lanes, so a row is first folded into columns."""
    x, u55 = v.inputs[0], sweep.target.is_u55
    before, length, after = build.around(x.shape, v.axis)
    if x.dtype not in NARROW or max(before, after) > MAX_AXIS:
        return None
    image = x.inputs[0] if x.op is ops.RESHAPE else x
    is_image = image.rank == 4 and (image.shape[0], image.shape[3]) == (before, after)
    if is_image and before == 1 and after > 1 and image.shape[1] <= _TALLEST_KERNEL:
        # In its own shape, or Vela would copy it for its other readers.
        return build.reshape(ops.MAX_POOL2D(image, kernel=image.shape[1:3]), v.shape)
    if after == 1 and x.size >= _WORTH_FOLDING:
        lanes = _LANES // 2 if u55 else _LANES
        halving = not u55 or x.dtype is DType.INT16  # then elementwise is the quicker of the two
        while length > lanes and (length % lanes or (halving and length <= _MOST_HALVED * lanes)):
            length = -(-length // (2 * lanes)) * lanes
            x = _folded(x, v.axis, length)
        if length > lanes:
            x, length = _pooled(x, before, length // lanes), lanes
        if before >= 4 and not u55:
            x, before = build.transpose(build.reshape(x, (before, length)), (1, 0)), 1
    return build.reshape(_pooled(x, before, length), v.shape)
