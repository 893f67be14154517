"""Steps that build convolutions, pools, matrix products and resizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from random_ir import elementwise
from random_ir.builder import NARROW, Builder, Step
from torch_ethosu.passes.ir import DType, Shape, Value, build, ops
from torch_ethosu.passes.ir.graph import require

_MOST_PRODUCTS = 4_000_000  # keeps the reference model quick


def _weights(b: Builder, x: Value, shape: Shape) -> Value:
    """Each distribution leads Vela to another coding: raw, palette, zero runs, tables, 2:4."""
    if x.dtype is DType.INT8 and b.chance(0.05):
        return build.const(b.rng.integers(-7, 8, shape), DType.INT4)
    data = b.rng.integers(-127, 128, shape)
    style = b.choice(["uniform", "normal", "few", "mostly zero", "2:4"])
    if style == "normal":
        data = np.clip(b.rng.normal(0, b.choice([1, 5, 30]), shape).round(), -127, 127)
    elif style == "few":
        data = b.rng.choice(b.rng.integers(-127, 128, b.choice([2, 3, 15, 30])), shape)
    elif style == "mostly zero":
        data *= b.rng.random(shape) < b.choice([0.03, 0.2, 0.5])
    elif style == "2:4":
        groups = b.rng.random((*shape[:-1], -(-shape[-1] // 4), 4)).argsort(-1) < 2
        data *= groups.reshape(*shape[:-1], -1)[..., : shape[-1]]
    return build.const(data, DType.INT8)


def _bias(b: Builder, x: Value, channels: int) -> Value:
    narrow = x.dtype is DType.INT8
    reach = b.choice([0, 100, 10_000]) * (1 if narrow else 256)
    data = b.rng.integers(-reach, reach, channels, endpoint=True)
    return build.const(data, DType.INT32 if narrow else DType.INT48)


def _window(b: Builder, x: Value, dilates: bool) -> tuple[Shape, dict[str, Any]]:
    """A kernel size and the attributes that make its windows end at the padded input's end."""
    unusual = not b.linear and b.chance(0.3)  # sizes that Vela has to split
    kernel, strides, dilations, pad = [], [], [], []
    for size in x.shape[1:-1]:
        taps = b.integer(1, b.choice([3, 12]) if unusual else b.choice([1, 3, 3, 5]))
        stride = b.integer(1, b.choice([3, 5]) if unusual else b.choice([1, 1, 2, 3]))
        dilation = b.integer(1, 4 if unusual else b.choice([1, 1, 2])) if dilates else 1
        span = (taps - 1) * dilation + 1
        before, after = (b.integer(0, span // 2) if b.chance(0.7) else 0 for _ in range(2))
        after = max(after, span - size - before)
        after += -(size + before + after - span) % stride
        kernel.append(taps)
        strides.append(stride)
        dilations.append(dilation)
        pad += [before, after]
    attrs = {"pad": pad, "stride": strides} | ({"dilation": dilations} if dilates else {})
    return tuple(kernel), attrs


def _requantized(b: Builder, total: Value, products_each: int, per_channel: float = 0.5) -> Value:
    require(total.size * products_each <= _MOST_PRODUCTS, "is too slow")
    if total.dtype is DType.INT32 and not b.linear and b.chance(0.1):
        return total
    usual = DType.INT8 if total.dtype is DType.INT32 else DType.INT16
    dtype = b.choice([usual] * 5 + [*NARROW] + [DType.INT32] * (not b.linear))
    return b.rescale(total, dtype, per_channel=per_channel)


def _convolution(b: Builder, x: Value, channels: int, constant_weights: bool = True) -> Value:
    kernel, window = _window(b, x, dilates=True)
    shape = (channels, *kernel, x.shape[-1])
    require(math.prod(shape) <= 300_000, "has too many weights")
    weights = _weights(b, x, shape)
    if not constant_weights:
        weights = b.input(weights.data, DType.INT8)
    op = ops.CONV2D if x.rank == 4 else ops.CONV3D
    total = op(x, weights, _bias(b, x, channels), input_zp=b.zero_point(x.dtype), **window)
    result = _requantized(b, total, weights.size // channels)
    require((b.data(total) != total.inputs[2].data).any(), "sees only padding")
    return result


def conv2d(b: Builder) -> Value:
    return _convolution(b, b.operand(NARROW, 4), b.depth())


def conv3d(b: Builder) -> Value:
    x = b.operand(NARROW, 5)
    require(x.size <= 4000, "is too slow")
    return _convolution(b, x, b.integer(1, 20))


def conv2d_of_two_inputs(b: Builder) -> Value:
    x = b.operand([DType.INT8], 4)
    require(not b.target.is_u55 and x.size <= 2000, "needs a U85, and takes many commands")
    return _convolution(b, x, b.integer(1, 20), constant_weights=False)


def fully_connected(b: Builder) -> Value:
    """Few pixels and many weights, which is when Vela prefetches and picks the fast decoder."""
    x = b.operand(NARROW)
    rows = b.choice([n for n in (1, 2, 3, 4) if x.size % n == 0])
    x = build.reshape(x, (1, 1, rows, -1))
    channels = b.integer(1, min(300, 100_000 // x.shape[-1]))
    weights = _weights(b, x, (channels, 1, 1, x.shape[-1]))
    total = ops.CONV2D(x, weights, _bias(b, x, channels), input_zp=b.zero_point(x.dtype))
    return _requantized(b, total, x.shape[-1])


def depthwise(b: Builder) -> Value:
    x = b.operand(NARROW, 4)
    kernel, window = _window(b, x, dilates=True)
    multiple = b.integer(2, 4) if b.chance(0.15) else 1
    weights = _weights(b, x, (*kernel, x.shape[3], multiple))
    bias = _bias(b, x, x.shape[3] * multiple)
    total = ops.DEPTHWISE_CONV2D(x, weights, bias, input_zp=b.zero_point(x.dtype), **window)
    return _requantized(b, total, math.prod(kernel))


def transpose_conv(b: Builder) -> Value:
    x = b.operand(NARROW, 4)
    kernel = [b.integer(1, 5) for _ in range(2)]
    stride = b.choice([(1, 1), (2, 2), (2, 2), (b.integer(1, 4), b.integer(1, 4))])
    pad = [b.choice([0, b.integer(1 - kernel[side // 2], 1)]) for side in range(4)]
    channels = b.integer(1, 24)
    weights = _weights(b, x, (channels, *kernel, x.shape[3]))
    total = ops.TRANSPOSE_CONV2D(
        x, weights, _bias(b, x, channels), pad=pad, stride=stride, input_zp=b.zero_point(x.dtype)
    )
    return _requantized(b, total, weights.size // channels)


def pool(b: Builder) -> Value:
    x = b.operand(NARROW, 4)
    kernel, window = _window(b, x, dilates=False)
    if not b.linear and b.chance(0.15):
        kernel, window = x.shape[1:3], {}
    if b.chance(0.5):
        return ops.MAX_POOL2D(x, kernel=kernel, **window)
    zero_points = {"input_zp": b.zero_point(x.dtype), "output_zp": b.zero_point(x.dtype)}
    return ops.AVG_POOL2D(x, kernel=kernel, **window, **zero_points)


def matmul(b: Builder) -> Value:
    x = b.operand(NARROW, 3)
    require(x.shape[0] <= 8, "takes many commands")
    shape = (x.shape[0], x.shape[2], b.integer(1, 40))
    y = b.source(b.array(shape, x.dtype), x.dtype)
    total = ops.MATMUL(x, y, a_zp=b.zero_point(x.dtype), b_zp=b.zero_point(x.dtype))
    return _requantized(b, total, x.shape[2], per_channel=0.1)


def resize(b: Builder) -> Value:
    x = b.operand(NARROW, 4)
    scale, offset, border = [], [], []
    factor, half_pixel = b.choice([2, 2, 4, 8]), b.chance(0.6)
    arbitrary = not b.target.is_u55 and b.chance(0.6)
    for size in x.shape[1:3]:
        if arbitrary:
            n, d = b.integer(1, 8), b.integer(1, 8)
            start = b.integer(-n, n - 1)
            end = b.integer(0, n - 1)
            end -= ((size - 1) * n - start + end) % d
        elif half_pixel:
            n, d, start, end = 2 * factor, 2, 1 - factor, factor - 1
        else:
            n, d, start, end = factor, 1, 0, 0
        scale += [n, d]
        offset.append(start)
        border.append(end)
    if b.target.is_u55 or b.chance(0.5):
        return ops.RESIZE(x, scale=scale, offset=offset, border=border)
    total = ops.RESIZE(x, scale=scale, offset=offset, border=border, bilinear=True)
    if total.dtype is DType.INT32 and b.chance(0.2):
        return total
    return b.rescale(total, x.dtype, 1 / (scale[0] * scale[2]))


def narrow_conv2d(b: Builder) -> Value:
    return _convolution(b, b.operand(NARROW, 4), b.integer(4, 32))


STEPS: list[Step] = [
    *[conv2d] * 6,
    *[depthwise, pool] * 3,
    *[fully_connected, matmul, resize] * 2,
    conv3d,
    conv2d_of_two_inputs,
    transpose_conv,
]
CASCADING_STEPS: list[Step] = [
    *[narrow_conv2d] * 4,
    *[depthwise] * 2,
    pool,
    resize,
    transpose_conv,
    elementwise.quantized_binary,
    elementwise.clamp,
    elementwise.table,
]
