"""Convolutions, pools and resizing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import plain
from torch_ethosu.passes.legalize.plain import FLOAT, Plain, apply
from torch_ethosu.passes.legalize.registry import Context, Role, expands_in_float, lowers_in_float
from torch_ethosu.passes.legalize.rules import conv as convolutions
from torch_ethosu.passes.legalize.rules import pool, resize
from torch_ethosu.passes.legalize.rules.conv import Ints, each_axis
from torch_ethosu.passes.legalize.tensors import Const, Real


def _require_floats(context: Context) -> None:
    if context.is_integer:
        raise Unsupported(Reason.DATA_TYPE, "it works on integers: convert them to float first")


def _convolved(
    x: Real, kernel: Value, bias: Real | None, layer: Callable[[Value, Value, Value], Value]
) -> Value:
    """Runs a layer channels-last, and with a height of one if it has a single spatial axis."""
    image = build.move_axis(build.with_rank(x.to(FLOAT), kernel.rank), 1, -1)
    offsets = (bias or Const(torch.zeros(kernel.shape[0]))).to(FLOAT)
    if kernel.rank == 3:
        image, kernel = (build.reshape(v, (v.shape[0], 1, *v.shape[1:])) for v in (image, kernel))
    return build.move_axis(layer(image, kernel, offsets), -1, 1)


def _by_group(op: Callable[..., Value], groups: int, x: Value, kernel: Value, bias: Value) -> Value:
    """Builds a convolution for each group, and their concat."""
    operands = ((x, x.rank - 1), (kernel, 0), (bias, 0))
    parts = []
    for group in range(groups):
        sizes = [(v, axis, v.shape[axis] // groups) for v, axis in operands]
        parts.append(op(*(build.narrow(v, axis, group * n, n) for v, axis, n in sizes)))
    return build.concat(parts, -1)


@lowers_in_float(*convolutions.CONVOLUTIONS)
def conv(context: Context, x: Real, weight: Real, bias: Real | None, *options: Any) -> Value:
    """Lowers a convolution to CONV2D, DEPTHWISE_CONV2D or CONV3D."""
    _require_floats(context)
    stride, padding, dilation, groups = options
    rank = weight.rank - 2
    stride, dilation = each_axis(stride, rank), each_axis(dilation, rank)
    pads = convolutions.pads_of(padding, weight.shape[2:], dilation)
    if rank == 1:
        pads, stride, dilation = [(0, 0), *pads], [1, *stride], [1, *dilation]

    def layer(image: Value, kernel: Value, offsets: Value) -> Value:
        pad = []
        for axis, (before, after) in enumerate(pads, 1):
            # TOSA wants the last window to end where the padded input does.
            reach = (kernel.shape[axis] - 1) * dilation[axis - 1] + 1
            after -= (image.shape[axis] + before + after - reach) % stride[axis - 1]
            image = build.pad_axis(image, axis, 0, min(after, 0))
            pad += [before, max(after, 0)]
        window = {"pad": pad, "stride": stride, "dilation": dilation}
        if rank < 3 and 1 == kernel.shape[-1] < groups:
            taps = build.reshape(build.move_axis(kernel, 0, 2), (*kernel.shape[1:3], groups, -1))
            return ops.DEPTHWISE_CONV2D(image, taps, offsets, **window)
        op = functools.partial(ops.CONV3D if rank == 3 else ops.CONV2D, **window)
        return _by_group(op, groups, image, kernel, offsets)

    return _convolved(x, build.move_axis(weight.to(FLOAT), 1, -1), bias, layer)


@lowers_in_float(aten.conv_transpose1d.default, aten.conv_transpose2d.input)
def conv_transpose(
    context: Context, x: Real, weight: Real, bias: Real | None, *options: Any
) -> Value:
    """Lowers a transposed convolution to TRANSPOSE_CONV2D, and a slice for its padding."""
    _require_floats(context)
    stride, padding, extra, groups, dilation = options
    rank = weight.rank - 2
    if rank > 2 or max(dilation) > 1:
        text = "TOSA's transposed convolution has no dilation, and at most two spatial axes"
        raise Unsupported(Reason.ARGUMENTS, text)
    stride, padding, extra = (
        [default] * (2 - rank) + each_axis(each, rank)
        for default, each in ((1, stride), (0, padding), (0, extra))
    )

    def layer(image: Value, kernel: Value, offsets: Value) -> Value:
        op = functools.partial(ops.TRANSPOSE_CONV2D, stride=stride, pad=(0, extra[0], 0, extra[1]))
        result = _by_group(op, groups, image, kernel, offsets)
        for axis, amount in enumerate(padding, 1):
            result = build.pad_axis(result, axis, -amount, -amount)
        return result

    grouped = build.move_axis(
        build.reshape(weight.to(FLOAT), (groups, -1, *weight.shape[1:])), 1, -1
    )
    return _convolved(x, build.reshape(grouped, (-1, *grouped.shape[2:])), bias, layer)


@expands_in_float(
    aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input
)
def transposed_as_ordinary(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Decomposes a transposed convolution with dilation or three spatial axes, which TOSA lacks."""
    rank, (*_, groups, dilation) = weight.dim() - 2, options
    if rank < 3 and max(dilation) == 1:
        return NotImplemented
    x, weight = convolutions.as_ordinary_convolution(x, weight, *options)
    return getattr(aten, f"conv{rank}d")(x, weight, bias, [1], [0], dilation, groups)


@lowers_in_float(aten.convolution)
def convolution(context: Context, x: Real, weight: Real, bias: Real | None, *rest: Any) -> Value:
    """Lowers the general form as ``conv`` or ``conv_transpose``."""
    stride, padding, dilation, transposed, extra, groups = rest
    if transposed:
        return conv_transpose(context, x, weight, bias, stride, padding, extra, groups, dilation)
    return conv(context, x, weight, bias, stride, padding, dilation, groups)


def _taps(x: Value, axis: int, places: np.ndarray) -> Value:
    """Picks [count, taps] places along an axis, giving [before, count, taps, after]."""
    before, _, after = build.around(x.shape, axis)
    return build.reshape(build.take(x, axis, places), (before, *places.shape, after))


def _resampled(x: Value, axis: int, matrix: np.ndarray) -> Value:
    """Applies a [count, size] matrix along an axis, as a weighted sum of the elements it reads.

    A MATMUL would spread a NaN or an infinity over the whole axis. For the same reason no tap has
    a weight of zero: a short row repeats its elements, which share their weights.
    """
    if np.array_equal(matrix, np.eye(x.shape[axis])):
        return x
    read = [np.flatnonzero(row) for row in matrix]
    places = np.stack([np.resize(each, max(map(len, read))) for each in read])
    repeats = np.stack([np.bincount(row)[row] for row in places])
    weights = np.take_along_axis(matrix, places, 1) / repeats
    terms = apply(ops.MUL, _taps(x, axis, places), build.const(weights[..., None], DType.FP32))
    return build.reshape(ops.REDUCE_SUM(terms, axis=2), build.replaced(x.shape, axis, len(matrix)))


def _averaged(x: Value, axis: int, starts: np.ndarray, ends: np.ndarray, divisors: Any) -> Value:
    resize.check_matrix_size(len(starts), x.shape[axis])
    places = np.arange(x.shape[axis])
    inside = (starts[:, None] <= places) & (places < ends[:, None])
    return _resampled(x, axis, inside / divisors[:, None])


def _pooled(op: Any, x: Value, windows: list[pool.Window]) -> Value:
    """Builds MAX_POOL2D or AVG_POOL2D over the last two axes."""
    image, attributes = pool.as_images(Plain.of(x), windows)
    result = op(image.to(FLOAT), kernel=tuple(w.kernel for w in windows), **attributes)
    return build.reshape(build.move_axis(result, -1, 1), (*x.shape[:-2], *result.shape[1:3]))


@lowers_in_float(aten.max_pool2d, aten.max_pool3d)
def max_pool(context: Context, x: Real, *options: Any) -> Real:
    """Lowers a max pool to MAX_POOL2D, and dilated windows or a third axis to REDUCE_MAX."""
    value, windows = plain.exactly(x), pool.windows_of(context, x, *options[:4])
    is_native = all(w.dilation == 1 for w in windows[-2:])
    for axis, w in enumerate(windows[:-2] if is_native else windows, x.rank - len(windows)):
        padded = build.pad_axis(value, axis, w.before, w.after, -math.inf)
        places = np.arange(w.count)[:, None] * w.stride + np.arange(w.kernel) * w.dilation
        largest = ops.REDUCE_MAX(_taps(padded, axis, places), axis=2)
        value = build.reshape(largest, build.replaced(value.shape, axis, w.count))
    value = _pooled(ops.MAX_POOL2D, value, windows[-2:]) if is_native else value
    return Plain.of(value, context.dtype, x.bounds)


lowers_in_float(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)(
    lambda *args: [max_pool(*args)]
)


@lowers_in_float(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(
    context: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, *rest: Any
) -> Value:
    """Lowers an average pool to AVG_POOL2D, which never counts padding, and a factor."""
    _require_floats(context)
    _, count_include_pad, divisor = rest
    windows = pool.windows_of(context, x, kernel, stride, padding)
    value = _pooled(ops.AVG_POOL2D, x.to(FLOAT), windows[-2:])
    for w in windows[:-2]:
        starts = np.arange(w.count) * w.stride - w.before
        value = _averaged(value, x.rank - 3, starts, starts + w.kernel, w.members())

    def counts(padded: bool) -> np.ndarray:
        return functools.reduce(np.multiply.outer, [w.members(w.before * padded) for w in windows])

    factors = Const(counts(False) / (divisor or counts(count_include_pad))).compact()
    return value if (factors.data == 1).all() else apply(ops.MUL, value, factors.to(FLOAT))


@lowers_in_float(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(context: Context, x: Real, sizes: Ints) -> Value:
    """Lowers equal windows to AVG_POOL2D, and uneven ones to a weighted sum along each axis."""
    _require_floats(context)
    value, pairs = x.to(FLOAT), list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if len(pairs) == 2 and not any(size % count for size, count in pairs):
        windows = [pool.Window(n, count, n // count, n // count, 0) for n, count in pairs]
        return _pooled(ops.AVG_POOL2D, value, windows)
    for axis, (size, count) in enumerate(pairs, x.rank - len(sizes)):
        starts, ends = pool.adaptive_ends(size, count)
        value = _averaged(value, axis, starts, ends, ends - starts)
    return value


@lowers_in_float(aten.upsample_nearest2d.vec, role=Role.DATA_MOVEMENT)
def nearest(context: Context, x: Real, *options: Any) -> Real:
    """Lowers nearest-neighbour resizing to a TAKE of the elements that PyTorch picks."""
    for axis in range(2):
        probe = torch.arange(float(x.shape[2 + axis]))[None]
        x = x.take(2 + axis, resize.along_axis(context, probe, axis, *options)[0].astype(int))
    return x


@lowers_in_float(aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec)
def interpolate(context: Context, x: Real, *options: Any) -> Value:
    """Lowers interpolation to a weighted sum along each axis, with PyTorch's own weights."""
    _require_floats(context)
    value = x.to(FLOAT)
    for axis in range(2):
        size = x.shape[2 + axis]
        resize.check_matrix_size(max(size, context.shape[2 + axis]), size)
        matrix = resize.along_axis(context, torch.eye(size), axis, *options).T
        value = _resampled(value, 2 + axis, matrix)
    return value
