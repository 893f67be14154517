"""Convolutions, pools, matrix products and resizing. Tensors are channels-last.

``pad`` lists the amounts before and after each spatial axis: (top, bottom, left, right).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from torch_ethosu.passes.ir.graph import DType, Shape, Value, operator, require

_Type = tuple[Shape, DType]
_BLOCK_ELEMENTS = 1 << 16
#: Centred int8 values are within 255, so the sum of this many products is within 2**24.
_EXACT_TERMS = 256


def _accumulator(x: Value) -> DType:
    if x.dtype is DType.FP32:
        return x.dtype
    require(x.dtype in (DType.INT8, DType.INT16), "takes only int8, int16 and fp32")
    return DType.INT32 if x.dtype is DType.INT8 else DType.INT48


def _check_zero_point(x: Value, zero_point: int) -> None:
    fits = -128 <= zero_point < 128 if x.dtype is DType.INT8 else not zero_point
    require(fits, f"{x.dtype} cannot have zero point {zero_point}")


def _positions(x: Value, kernel: Shape, pad: Shape, stride: Shape, dilation: Shape) -> Shape:
    """Returns the number of windows along each spatial axis."""
    require(x.rank == len(kernel) + 2 == len(pad) // 2 + 2, "the ranks differ")
    require(min(pad) >= 0 and min(kernel + stride + dilation) > 0, "an attribute is too small")
    sizes = []
    for axis, (taps, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True)):
        span = x.shape[axis + 1] + pad[2 * axis] + pad[2 * axis + 1] - (taps - 1) * gap - 1
        require(span >= 0 and span % step == 0, "the windows must end at the padded input's end")
        sizes.append(span // step + 1)
    return tuple(sizes)


def _windows(v: Value, x: np.ndarray, kernel: Shape, fill: int = 0) -> np.ndarray:
    """Returns a view of the padded input, with the axes [batch, *output, *kernel, channel]."""
    if any(v.pad):
        pads = [(0, 0), *zip(v.pad[::2], v.pad[1::2], strict=True), (0, 0)]
        x = np.pad(x, pads, constant_values=fill)
    dilation = v.attrs.get("dilation", (1, 1))
    spans = tuple((taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True))
    spatial: Any = tuple(range(1, x.ndim - 1))
    windows = np.moveaxis(sliding_window_view(x, spans, spatial), x.ndim - 1, -1)
    return windows[tuple(slice(None, None, step) for step in (1, *v.stride, *dilation))]


def _taps(v: Value, x: np.ndarray, fill: int = 0) -> Iterator[np.ndarray]:
    """Yields, for each position in a pool's kernel, the input that it meets at every output."""
    windows = _windows(v, x, v.kernel, fill)
    return (windows[..., row, column, :] for row, column in np.ndindex(*v.kernel))


def _centred(x: np.ndarray, zero_point: int) -> np.ndarray:
    """Returns values less their zero point, in the float type in which they are multiplied.

    Products are far quicker in floats. float64 holds any sum of them exactly. For int8, float32
    holds the sum of ``_EXACT_TERMS``.
    """
    wide = x.astype(np.float32 if x.dtype == np.int8 else np.float64, order="C")
    return np.subtract(wide, zero_point, out=wide) if zero_point else wide


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns the exact matrix product of ``a``, which is centred, and ``b``."""
    terms, columns = b.shape[-2:]
    is_int8 = a.dtype == np.float32
    step = _EXACT_TERMS if is_int8 else terms
    # Large weights are converted a few columns at a time, which a CPU's cache can hold.
    width = max(_BLOCK_ELEMENTS // min(step, terms), 64) if b.size > 4 * a.size else columns
    total: Any = np.zeros((*a.shape[:-1], columns), np.int32 if is_int8 else np.float64)
    for column, term in itertools.product(range(0, columns, width), range(0, terms, step)):
        block = b[..., term : term + step, column : column + width].astype(a.dtype, copy=False)
        part = a[..., term : term + step] @ block
        total[..., column : column + width] += part.astype(total.dtype, copy=False)
    return total


def _weighted(x: Value, weights: Value, bias: Value, channels: int, input_zp: int) -> DType:
    _check_zero_point(x, input_zp)
    four_bits = weights.dtype is DType.INT4 and x.dtype is DType.INT8
    usual = DType.FP32 if x.dtype is DType.FP32 else DType.INT8
    require(weights.dtype is usual or four_bits, f"cannot take {weights.dtype} weights")
    require(weights.rank == x.rank, "the ranks differ")
    require((bias.shape, bias.dtype) == ((channels,), _accumulator(x)), "the bias does not fit")
    return bias.dtype


def _conv_type(
    x: Value, weights: Value, bias: Value, pad: Shape, stride: Shape, dilation: Shape, input_zp: int
) -> _Type:
    channels, *kernel, depth = weights.shape
    require(depth == x.shape[-1], "the depths differ")
    shape = (x.shape[0], *_positions(x, tuple(kernel), pad, stride, dilation), channels)
    return shape, _weighted(x, weights, bias, channels, input_zp)


def _convolve(v: Value, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Any:
    kernels = weights.reshape(len(weights), -1)
    patches = _windows(v, _centred(x, v.input_zp), weights.shape[1:-1])
    # A few rows of patches at a time stay in a CPU's cache, but each such block reads all weights.
    blocks = patches.size // (4 * max(_BLOCK_ELEMENTS, kernels.size))
    total = np.empty(v.shape, bias.dtype)
    rows = -(-v.shape[1] // max(blocks, 1))
    for first in range(0, v.shape[1], rows):
        some, sums = patches[:, first : first + rows], total[:, first : first + rows]
        sums[...] = (
            _product(some.reshape(-1, kernels.shape[1]), kernels.T).reshape(sums.shape) + bias
        )
    return total


@operator(_conv_type, dilation=(1, 1), input_zp=0, pad=(0,) * 4, stride=(1, 1))
def CONV2D(v: Value, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Any:
    """Convolves with weights of shape [out, height, width, in]."""
    return _convolve(v, x, weights, bias)


@operator(_conv_type, dilation=(1, 1, 1), input_zp=0, pad=(0,) * 6, stride=(1, 1, 1))
def CONV3D(v: Value, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Any:
    return _convolve(v, x, weights, bias)


def _depthwise_type(
    x: Value, weights: Value, bias: Value, pad: Shape, stride: Shape, dilation: Shape, input_zp: int
) -> _Type:
    *kernel, depth, multiple = weights.shape
    require(depth == x.shape[-1], "the depths differ")
    shape = (x.shape[0], *_positions(x, tuple(kernel), pad, stride, dilation), depth * multiple)
    return shape, _weighted(x, weights, bias, shape[-1], input_zp)


@operator(_depthwise_type, dilation=(1, 1), input_zp=0, pad=(0,) * 4, stride=(1, 1))
def DEPTHWISE_CONV2D(v: Value, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Any:
    """Convolves each channel with weights of shape [height, width, in, multiplier]."""
    x = _centred(x, v.input_zp)
    if weights.shape[3] > 1:
        x = np.repeat(x, weights.shape[3], axis=3)
    if math.prod(weights.shape[:2]) > _EXACT_TERMS:
        x = x.astype(np.float64)
    kernels = weights.reshape(*weights.shape[:2], -1).astype(x.dtype, order="C")
    total = np.einsum("nhwijc,ijc->nhwc", _windows(v, x, weights.shape[:2]), kernels)
    return total.astype(bias.dtype, copy=False) + bias


def _transpose_conv_type(
    x: Value, weights: Value, bias: Value, pad: Shape, stride: Shape, input_zp: int
) -> _Type:
    channels, *kernel, depth = weights.shape
    require(depth == x.shape[-1] and x.rank == 4, "the shapes differ")
    require(all(p > -kernel[i // 2] for i, p in enumerate(pad)), "crops a whole kernel")
    sizes = [
        (x.shape[axis + 1] - 1) * stride[axis] + kernel[axis] + sum(pad[2 * axis : 2 * axis + 2])
        for axis in range(2)
    ]
    return (x.shape[0], *sizes, channels), _weighted(x, weights, bias, channels, input_zp)


@operator(_transpose_conv_type, input_zp=0, pad=(0,) * 4, stride=(1, 1))
def TRANSPOSE_CONV2D(v: Value, x: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Any:
    """Applies a transposed convolution. ``pad`` grows the output, or crops if negative."""
    (_, height, width, _), (sy, sx) = x.shape, v.stride
    top, bottom, left, right = (max(amount, 0) for amount in v.pad)
    rows, columns = height * sy + weights.shape[1], width * sx + weights.shape[2]
    total = np.zeros((len(x), top + rows + bottom, left + columns + right, len(weights)))
    for ky, kx in np.ndindex(*weights.shape[1:3]):
        target = total[:, top + ky :: sy, left + kx :: sx][:, :height, :width]
        target += _product(_centred(x, v.input_zp), weights[:, ky, kx].T)
    return total[:, top - v.pad[0] :, left - v.pad[2] :][:, : v.shape[1], : v.shape[2]] + bias


def _pool_type(x: Value, kernel: Shape, pad: Shape, stride: Shape, **zero_points: int) -> _Type:
    _accumulator(x)
    for zero_point in zero_points.values():
        _check_zero_point(x, zero_point)
    require(all(p < kernel[i // 2] for i, p in enumerate(pad)), "a window is all padding")
    return (x.shape[0], *_positions(x, kernel, pad, stride, (1, 1)), x.shape[3]), x.dtype


@operator(_pool_type, pad=(0,) * 4, stride=(1, 1))
def MAX_POOL2D(v: Value, x: np.ndarray) -> Any:
    best = np.full(v.shape, v.dtype.min, x.dtype)
    for seen in _taps(v, x, v.dtype.min):
        np.maximum(best, seen, out=best)
    return best


@operator(_pool_type, input_zp=0, output_zp=0, pad=(0,) * 4, stride=(1, 1))
def AVG_POOL2D(v: Value, x: np.ndarray) -> Any:
    """Averages each window. Padding is left out of the divisor."""
    centred = x if v.dtype is DType.FP32 else x.astype(np.int64) - v.input_zp
    total: Any = sum(_taps(v, centred))
    count: Any = sum(_taps(v, np.ones_like(x[:1, ..., :1], np.int64)))
    if v.dtype is DType.FP32:
        return total / count
    bits = np.frexp(count - 1)[1].astype(np.int64)
    mean = (total * ((((1 << 30) + 1) << bits) // count) + (1 << (29 + bits))) >> (30 + bits)
    return np.clip(mean + v.output_zp, v.dtype.min, v.dtype.max)


def _matmul_type(a: Value, b: Value, a_zp: int, b_zp: int, as_convolution: bool) -> _Type:
    require(not (as_convolution and b_zp), "weights have no zero point")
    require(a.rank == b.rank == 3 and a.dtype is b.dtype, "takes two rank-3 tensors of one type")
    require(a.shape[::2] == b.shape[:2], "the shapes differ")
    _check_zero_point(a, a_zp)
    _check_zero_point(b, b_zp)
    return (*a.shape[:2], b.shape[2]), _accumulator(a)


@operator(_matmul_type, a_zp=0, b_zp=0, as_convolution=False)
def MATMUL(v: Value, a: np.ndarray, b: np.ndarray) -> Any:
    """``as_convolution`` asks that ``b`` run as weights, and promises that it holds no -128."""
    return _product(_centred(a, v.a_zp), _centred(b, v.b_zp))


def _resize_type(x: Value, scale: Shape, offset: Shape, border: Shape, bilinear: bool) -> _Type:
    require(x.rank == 4 and max(x.shape[1:3]) < 16384, "takes rank 4, with sides below 16384")
    sizes = []
    for axis in range(2):
        n, d = scale[2 * axis : 2 * axis + 2]
        require(0 < n <= 2048 and 0 < d < 16 * n, f"cannot scale by {n}/{d}")
        require(-n <= offset[axis] < 16 * n and -16 * n <= border[axis] < n, "bad offset or border")
        span = (x.shape[axis + 1] - 1) * n - offset[axis] + border[axis]
        require(span % d == 0, "the samples must end at the border")
        sizes.append(span // d + 1)
    require(max(sizes) < 16384, "a side of the result reaches 16384")
    require(x.dtype is not DType.FP32, "takes only integers")
    wide = _accumulator(x)
    return (x.shape[0], *sizes, x.shape[3]), wide if bilinear else x.dtype


@operator(_resize_type, bilinear=False)
def RESIZE(v: Value, x: np.ndarray) -> Any:
    """Resizes by ``scale``, (y_n, y_d, x_n, x_d). Bilinear results are y_n * x_n times
    too large.
    """
    x = x.astype(np.int64)
    for axis in (1, 2):
        n, d = v.scale[2 * axis - 2 : 2 * axis]
        index, fraction = np.divmod(np.arange(v.shape[axis]) * d + v.offset[axis - 1], n)
        first, second = (x.take(index + step, axis, mode="clip") for step in (0, 1))
        fraction = fraction.reshape(-1, *[1] * (3 - axis))
        if v.bilinear:
            x = first * (n - fraction) + second * fraction
        else:
            x = np.where(2 * fraction >= n, second, first)
    return x
