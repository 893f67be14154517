"""Rewrites reductions into the forms that the NPU runs quickly."""

from __future__ import annotations

import math

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import (
    BRICK_CHANNELS,
    MAX_AXIS,
    MAX_KERNEL_AREA,
    MAX_KERNEL_HEIGHT,
    MICROBLOCK_CHANNELS,
)
from torch_ethosu.passes.optimize.predicates import NARROW, is_widening, reshape_operand
from torch_ethosu.passes.optimize.rewrite import Rules, Sweep, inexact

merge_reductions, fit_reductions = Rules(), Rules()
_WORTH_NARROWING = 64  # elements, below which a maximum is one pool
_MOST_HALVED = 16  # the most pieces of a row that elementwise maxima combine


def largest_divisor(number: int, at_most: int) -> int:
    """Returns the largest divisor of ``number`` that does not exceed ``at_most``."""
    return next(n for n in range(min(number, at_most), 0, -1) if number % n == 0)


@merge_reductions.on(ops.REDUCE_SUM, ops.REDUCE_MAX, ops.REDUCE_MIN)
def merge_neighbouring_axes(v: Value, sweep: Sweep) -> Value | None:
    """Merges two reductions over neighbouring axes.

    sum(sum(x, 2), 1) -> sum(reshape(x), 1)
    """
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
    """Returns whether this RESCALE can use a 48-bit accumulator's 15-bit multiplier."""
    exact = v.multiplier == (1 << 30,)
    return len(v.shift) == 1 and build.factors(v)[0] <= 4096 and (v.dtype in NARROW or exact)


@merge_reductions.on(ops.RESCALE)
@inexact(steps=1)
def sum_shared_image(v: Value, sweep: Sweep) -> Value | None:
    """Sums an image that has other readers without reshaping it, which would copy it.

        rescale(sum(widen(reshape(image)))) -> depthwise_1xW(depthwise_Hx1(image))

    The second convolution reads int16, so its multiplier has 15 bits.
    """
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
        ((height, 1), (1, width)) if height <= MAX_KERNEL_HEIGHT else ((1, width), (height, 1))
    )
    if max(first[0], second[0]) > MAX_KERNEL_HEIGHT:
        return None
    total = summed(
        build.rescale(summed(image, *first, input_zp=terms.input_zp), DType.INT16), *second
    )
    return build.reshape(build.rescale(total, v.dtype, build.factors(v), 0, v.output_zp), v.shape)


def _summed_by_convolution(x: Value, zero_point: int) -> Value | None:
    """Returns the accumulator that sums [before, length, after] along its length.

    Returns None if the kernel would be too large.
    """
    before, length, after = x.shape
    if before == 1 and after % BRICK_CHANNELS == 0 and length <= MAX_KERNEL_HEIGHT:
        image, kernel = (
            build.reshape(x, (1, length, -1, BRICK_CHANNELS)),
            (length, 1, BRICK_CHANNELS, 1),
        )
    elif length <= MAX_KERNEL_AREA and after <= MAX_AXIS:
        image, kernel = build.with_rank(x, 4), (1, length, after, 1)
    else:
        return None
    return build.accumulate(image, np.ones(kernel), ops.DEPTHWISE_CONV2D, input_zp=zero_point)


def _partial_sums(x: Value, zero_point: int) -> Value | None:
    """Shortens the middle axis of int8 data by exact int16 sums, or returns None."""
    before, length, after = x.shape
    rows = largest_divisor(length, MAX_KERNEL_HEIGHT)
    if x.dtype is not DType.INT8 or rows < 4 or length <= MAX_KERNEL_HEIGHT:
        return None
    sums = _summed_by_convolution(build.reshape(x, (before, rows, -1)), zero_point)
    return sums and build.reshape(build.rescale(sums, DType.INT16), (before, -1, after))


@fit_reductions.on(ops.RESCALE)
@inexact(steps=1)
def sum_with_ones(v: Value, sweep: Sweep) -> Value | None:
    """Sums across rows by a convolution, which spares REDUCE_SUM's 32-bit transpose.

        rescale(sum(widen(x))) -> depthwise(x, ones)

    If the convolution reads int16 data or partial sums, its multiplier has 15 bits.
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
def split_long_reduction(v: Value, _: Sweep) -> Value | None:
    """Reduces an axis that is too long for the NPU in two steps.

    sum(x: [n * m]) -> sum(sum(reshape(x, [n, m])))
    """
    x = v.inputs[0]
    before, length, after = build.around(x.shape, v.axis)
    if length <= MAX_AXIS:
        return None
    inner = largest_divisor(length, MAX_KERNEL_AREA)
    if inner < BRICK_CHANNELS:
        inner = MAX_KERNEL_AREA
        neutral = {ops.REDUCE_SUM: 0, ops.REDUCE_MAX: x.dtype.min, ops.REDUCE_MIN: x.dtype.max}[
            v.op
        ]
        x = build.pad_axis(x, v.axis, 0, -length % inner, neutral)
    partial = v.rebuilt(reshape_operand(x, (-1, inner, after)), axis=1)
    return build.reshape(v.rebuilt(build.reshape(partial, (before, -1, after)), axis=1), v.shape)


@fit_reductions.on(ops.REDUCE_SUM)
def sum_the_last_axis(v: Value, _: Sweep) -> Value | None:
    """Drops the axes of size one after a summed axis, for which Vela would transpose.

    sum(x: [a, b, n, 1], 2) -> sum(reshape(x, [1, a * b, n]), 2)
    """
    x = v.inputs[0]
    before, length, after = build.around(x.shape, v.axis)
    if after == 1 and (v.axis < x.rank - 1 or math.prod(x.shape[:-3]) > 1):
        return build.reshape(v.rebuilt(reshape_operand(x, (1, before, length)), axis=2), v.shape)
    return None


def _inverted(x: Value) -> Value:
    """Returns ``-1 - x``, which reverses the order of the values and never saturates."""
    return build.rescale(ops.SUB(build.widen(build.scalar(-1, x)), build.widen(x)), x.dtype)


@fit_reductions.on(ops.REDUCE_MIN)
def minimum_as_maximum(v: Value, sweep: Sweep) -> Value | None:
    """Computes a minimum by a maximum, on the U55: ``min(x) -> -1 - max(-1 - x)``.

    The U55 has no minimum pool, and Vela's own rewrite fails next to a reshape.
    """
    if v.dtype not in NARROW or sweep.target.has_min_pool:
        return None
    return _inverted(ops.REDUCE_MAX(_inverted(v.inputs[0]), axis=v.axis))


def _pooled(x: Value, before: int, length: int) -> Value:
    return ops.MAX_POOL2D(build.reshape(x, (1, before, length, -1)), kernel=(1, length))


def _halved(x: Value, axis: int, width: int) -> Value:
    """Returns the maximum of the first and the last ``width`` elements, which may overlap."""
    ends = (
        build.widen(build.narrow(x, axis, start, width)) for start in (0, x.shape[axis] - width)
    )
    return build.rescale(ops.MAXIMUM(*ends), x.dtype)


@fit_reductions.on(ops.REDUCE_MAX)
def maximum_by_pooling(v: Value, sweep: Sweep) -> Value | None:
    """Computes a REDUCE_MAX by pools.

        max(x: [rows, n, C]) -> max_pool_1xn(x)
        max(x: [rows, n])    -> max_pool(max_pool(reshape(x, [rows, n / 16, 16])))

    A pool over one channel leaves most of the NPU idle, so a row is first spread over channels.
    """
    x, target = v.inputs[0], sweep.target
    before, length, after = build.around(x.shape, v.axis)
    if x.dtype not in NARROW or max(before, after) > MAX_AXIS:
        return None
    image = x.inputs[0] if x.op is ops.RESHAPE else x
    is_image = image.rank == 4 and (image.shape[0], image.shape[3]) == (before, after)
    if is_image and before == 1 and after > 1 and image.shape[1] <= MAX_KERNEL_HEIGHT:
        # In its own shape, or Vela would copy it for its other readers.
        return build.reshape(ops.MAX_POOL2D(image, kernel=image.shape[1:3]), v.shape)
    if after == 1 and x.size >= _WORTH_NARROWING:
        channels = MICROBLOCK_CHANNELS if target.is_u55 else BRICK_CHANNELS
        halving = target.has_fast_elementwise or x.dtype is DType.INT16
        while length > channels and (
            length % channels or (halving and length <= _MOST_HALVED * channels)
        ):
            length = -(-length // (2 * channels)) * channels
            x = _halved(x, v.axis, length)
        if length > channels:
            x, length = _pooled(x, before, length // channels), channels
        if before >= 4 and target.has_native_transpose:
            x, before = build.transpose(build.reshape(x, (before, length)), (1, 0)), 1
    return build.reshape(_pooled(x, before, length), v.shape)
