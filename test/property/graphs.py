"""Random IR as the rules would build it, rich in what the optimizer's passes look for."""

from __future__ import annotations

import math

import numpy as np
from random_ir import elementwise, movement, windows
from random_ir.builder import INTEGERS, NARROW, Builder, divisors

from torch_ethosu.passes.ir import build, ops
from torch_ethosu.passes.ir.graph import ancestors, require
from torch_ethosu.passes.ir.support import check_trusted


class RuleLikeBuilder(Builder):
    def rescale(self, x, dtype, factor=None, per_channel=0.15):
        """Builds a RESCALE as the rules do: it rounds once, and is per-channel mostly after
        weights.
        """
        weighted = x.op in (ops.CONV2D, ops.DEPTHWISE_CONV2D)
        v = super().rescale(x, dtype, factor, per_channel if weighted else per_channel / 8)
        if x.op is ops.REDUCE_SUM:  # as a convolution of 16-bit data, its scale would have 15 bits
            v = v.rebuilt(multiplier=[m >> 16 << 16 for m in v.multiplier])
        return v.rebuilt(double_round=False)


def _trusted(step):
    def checked(b):
        result = step(b)
        check_trusted(ancestors([result], b.results), b.target)
        require(result.op not in (ops.CONV2D, ops.DEPTHWISE_CONV2D), "rules rescale accumulators")
        return result

    return checked


def _on(b, x, step):
    """Returns what a step builds when ``x`` is the latest result."""
    linear, b.linear = b.linear, True
    b.results.append(x)
    try:
        return step(b)
    finally:
        b.linear = linear
        b.results.pop()


def channels_first(b):
    """A window between the two transposes that the rules put around it."""
    x = build.transpose(b.operand(NARROW, 4), (0, 2, 3, 1))
    step = b.choice([windows.narrow_conv2d, windows.depthwise, windows.pool])
    return build.transpose(_on(b, x, step), (0, 3, 1, 2))


def long_steps(b):
    """Strides and dilations that the NPU lacks, also on a single row."""
    x = b.operand(NARROW, 4)
    x = build.reshape(x, (x.shape[0], 1, -1, x.shape[3])) if b.chance(0.3) else x
    kernel, window = [], {"pad": [], "stride": [], "dilation": []}
    for size in x.shape[1:3]:
        taps = b.integer(1, min(size, 5))
        stride = b.choice([1, 1, 2, taps, b.integer(4, 6)])
        dilation = b.choice([1, 1, b.integer(3, 8)])
        span = (taps - 1) * dilation + 1
        before = b.choice([0, span // 2, b.integer(0, span - 1)])
        after = max(b.choice([0, span // 2]), span - size - before)
        window["pad"] += [before, after + -(size + before + after - span) % stride]
        window["stride"].append(stride)
        window["dilation"].append(dilation)
        kernel.append(taps)
    op, shape = ops.CONV2D, (b.integer(1, 12), *kernel, x.shape[3])
    if b.chance(0.4):
        op, shape = ops.DEPTHWISE_CONV2D, (*kernel, x.shape[3], b.choice([1, 1, 2]))
    weights = b.rng.integers(-127, 128, shape)
    total = build.accumulate(x, weights, op, input_zp=b.zero_point(x.dtype), **window)
    return b.rescale(total, x.dtype, per_channel=0.5)


def pointwise_convolution(b):
    x = b.operand(NARROW)
    rows = x if x.rank == 4 and b.chance(0.5) else build.reshape(x, (1, 1, -1, x.shape[-1]))
    weights = b.rng.integers(-127, 128, (b.integer(1, 24), 1, 1, x.shape[-1]))
    total = build.accumulate(rows, weights, input_zp=b.zero_point(x.dtype))
    return build.reshape(b.rescale(total, x.dtype, per_channel=0.5), (*x.shape[:-1], -1))


def take(b):
    x = b.operand(INTEGERS)
    axis = b.axis(x)
    places, step = np.arange(x.shape[axis]), b.integer(2, 4)
    indices = b.choice(
        [
            places[b.integer(0, 1) :: step],
            places[::-1],
            places.repeat(step),
            np.roll(places, step),
            np.pad(places, step, "edge"),
            (places[: -step : b.integer(1, 5), None] + np.arange(step)).ravel(),
            places.reshape(b.choice(divisors(len(places))), -1).T.ravel(),
            b.rng.choice(places, b.integer(1, 40)),
        ]
    )
    require(len(indices), "takes nothing")
    return build.take(x, axis, indices)


def shuffle(b):
    """An axis is split, its halves move, and axes are merged: heads, patches, channel shuffles."""
    x = b.operand(INTEGERS)
    axis = b.axis(x)
    split = build.reshape(x, build.replaced(x.shape, axis, b.choice(divisors(x.shape[axis])), -1))
    if b.chance(0.4):
        return build.reshape(build.move_axis(split, axis, axis + 1), x.shape)
    moved = build.move_axis(split, b.axis(split), b.axis(split))
    at = b.integer(0, moved.rank - 2)
    return build.reshape(moved, (*moved.shape[:at], -1, *moved.shape[at + 2 :]))


def narrow(b):
    x = b.operand(INTEGERS)
    axis = b.axis(x)
    length = b.choice([1, b.integer(1, x.shape[axis])])
    return build.narrow(x, axis, b.integer(0, x.shape[axis] - length), length)


def pad_for_a_window(b):
    x = b.operand(NARROW, 4)
    window = b.choice([windows.narrow_conv2d, windows.depthwise, windows.pool])
    for axis in (1, 2):
        x = build.pad_axis(x, axis, b.integer(0, 2), b.integer(0, 2), b.choice([0, x.dtype.min]))
    return _on(b, x, window)


def reduce_two_axes(b):
    x, op = b.operand(NARROW), b.choice([ops.REDUCE_SUM, ops.REDUCE_MAX, ops.REDUCE_MIN])
    total = build.widen(x, b.zero_point(x.dtype)) if op is ops.REDUCE_SUM else x
    require(x.size < 30_000, "could overflow")
    for axis in {b.axis(x), b.axis(x)}:
        total = op(total, axis=axis)
    return b.rescale(total, x.dtype, per_channel=0) if op is ops.REDUCE_SUM else total


def product_of_results(b):
    x = b.operand(NARROW, 3)
    require(x.shape[0] <= 4 and x.shape[1] <= 32, "takes many commands")
    other = build.transpose(b.partner(x, broadcast=False), (0, 2, 1))
    total = ops.MATMUL(x, other, a_zp=b.zero_point(x.dtype), b_zp=b.zero_point(x.dtype))
    return b.rescale(total, x.dtype, per_channel=0)


def power_of_two(b):
    """Between the two narrow types, or by one, with no zero point: what Vela is keenest to fuse."""
    x = b.operand(INTEGERS)
    dtype = b.choice(NARROW)
    lift = b.choice([0, 0, int(math.copysign(8, dtype.bits - x.dtype.bits)), -1, 1])
    return build.rescale(x, dtype, 2.0**lift)


def resize(b):
    x, factor = b.operand(NARROW, 4), b.choice([2, 2, 4])
    sampling = {"offset": (1 - factor,) * 2, "border": (factor - 1,) * 2}
    bilinear = not b.target.is_u55 and b.chance(0.5)
    y = ops.RESIZE(x, scale=(2 * factor, 2) * 2, bilinear=bilinear, **sampling)
    return b.rescale(y, b.choice(NARROW), per_channel=0) if bilinear else y


STEPS = [
    _trusted(step)
    for step in (
        *[channels_first, long_steps, pointwise_convolution, take, shuffle, narrow] * 3,
        *[pad_for_a_window, reduce_two_axes, product_of_results, power_of_two, resize] * 2,
        *[windows.conv2d, windows.depthwise, windows.pool, windows.matmul] * 2,
        *[elementwise.quantized_binary, elementwise.table, movement.concat] * 5,
        *[elementwise.rescale, elementwise.clamp, elementwise.reduce, elementwise.arithmetic] * 3,
        *[movement.transpose, movement.reshape, movement.slice_, movement.pad] * 3,
        *[elementwise.shift, elementwise.multiply, elementwise.unary, elementwise.divide],
        *[elementwise.bitwise, movement.tile, movement.gather, movement.scatter],
    )
]
_CASCADING = [_trusted(step) for step in windows.CASCADING_STEPS if step is not windows.resize]


def _argmax(b):
    require(not b.target.is_u55, "the rules search with maxima there")
    return elementwise.argmax(b)


def random_graph(seed, target, most_steps=6):
    """Returns a graph, and inputs for which TOSA defines its result."""
    b = RuleLikeBuilder((seed, 7), target)
    if b.chance(0.04):
        b.start_image()
        b.grow(_CASCADING, b.integer(2, most_steps))
    else:
        b.grow([*STEPS, _argmax], b.integer(2, most_steps))
    return b.finish()
