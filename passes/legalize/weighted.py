"""Convolutions with constant weights: quantizing the weights, and building the operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import BIAS_BITS, MAX_AXIS, MAX_WEIGHT_SUM
from torch_ethosu.passes.legalize.dequantized import Rows
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Deferred,
    Quantized,
    Real,
    concatenated,
    max_magnitude,
)

_PART = MAX_AXIS // 2
# A weight scale is needlessly fine if one unit moves the quantized output by less than this.
_NEGLIGIBLE = 1 / 16


def convolve(
    x: Real, weights: Const, bias: Any = 0.0, depthwise: bool = False, **window: Sequence[int]
) -> Deferred:
    """Returns the convolution of an NHWC tensor with constant weights, which it quantizes.

    The weights are [out, height, width, in], where ``in`` is 1 for a depthwise convolution.
    """
    source = x.materialized(DType.INT8 if x.dtype is DType.INT8 else DType.INT16)
    channels = weights.shape[0]
    rows, depth = Rows(weights), math.prod(weights.shape[1:])
    offsets = np.broadcast_to(np.asarray(bias, np.float64).ravel(), channels)
    if not np.isfinite(rows.magnitudes).all() or np.isnan(offsets).any():
        raise Unsupported(Reason.ARGUMENTS, "its weights hold an infinity")
    if max(channels, x.shape[-1]) > MAX_AXIS:
        raise Unsupported(Reason.SIZE_LIMIT, f"it has more than {MAX_AXIS} channels")
    input_scale, weight_scales = source.qparams.scale, rows.scales
    largest_sums = rows.magnitudes * max_magnitude(source)
    extent = float((largest_sums + np.abs(np.where(np.isinf(offsets), 0, offsets))).max())

    def accumulate(scales: np.ndarray, offsets: np.ndarray) -> Value:
        quantized, largest_sum = rows.quantized(scales)
        if largest_sum > MAX_WEIGHT_SUM:
            raise Unsupported(Reason.SIZE_LIMIT, "its sums could overflow the NPU's accumulator")
        kernel = quantized.reshape(weights.shape)
        if depthwise:
            kernel = np.moveaxis(kernel, 0, -1).reshape(*weights.shape[1:3], x.shape[-1], -1)
        wide = DType.INT32 if source.dtype is DType.INT8 else DType.INT48
        return (ops.DEPTHWISE_CONV2D if depthwise else ops.CONV2D)(
            source.value,
            build.const(kernel, DType.INT8),
            build.const(np.rint(offsets / scales / input_scale), wide),
            input_zp=source.qparams.zero_point,
            **{key: tuple(numbers) for key, numbers in window.items()},
        )

    def finish(qparams: QParams) -> Value:
        # Beyond what saturates the result anyway, a bias such as a mask's would only overflow.
        limit = 2 * (max(map(abs, qparams.bounds)) + largest_sums)
        clipped = offsets.clip(-limit, limit)
        # A channel whose weights are nearly zero gets a larger scale, so that its bias still fits.
        fitting = np.abs(clipped) / input_scale / 2 ** BIAS_BITS[source.dtype]
        scales = np.maximum(weight_scales, fitting)
        floor = _NEGLIGIBLE * qparams.scale / (max_magnitude(source) * math.sqrt(depth))
        # Requantizing adds a second rounding, so it is for channels far below the floor alone.
        scales = np.where(scales < floor / 8, floor, scales)
        factors = scales * input_scale / qparams.scale
        total = accumulate(scales, clipped)
        return build.rescale(total, qparams.dtype, factors, 0, qparams.zero_point)

    pad, stride = window.get("pad", (0,) * 4), window.get("stride", (1, 1))
    spans = zip(weights.shape[1:3], window.get("dilation", (1, 1)), strict=True)
    sizes = [
        (x.shape[1 + i] + pad[2 * i] + pad[2 * i + 1] - (taps - 1) * spacing - 1) // stride[i] + 1
        for i, (taps, spacing) in enumerate(spans)
    ]
    return Deferred((x.shape[0], *sizes, channels), (-extent, extent), finish)


def _as_image(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns an NHWC shape with a batch of one, since the NPU runs batch entries separately."""
    *outer, width, depth = (1, 1, *shape)
    return 1, math.prod(outer), width, depth


def _project_in_parts(x: Real, weights: Const, bias: Any) -> Real:
    """Splits a ``project`` that has more channels than one NPU operation can have."""
    axis = 1 if weights.shape[1] > MAX_AXIS else 0
    source = x.materialized()
    offsets, size = np.broadcast_to(np.ravel(bias), weights.shape[0]), weights.shape[axis]
    cuts = [(at, min(_PART, size - at)) for at in range(0, size, _PART)]
    if axis == 0:
        return concatenated(
            [project(source, weights.narrow(0, at, n), offsets[at : at + n]) for at, n in cuts], -1
        )
    parts = [
        project(source.narrow(-1, at, n), weights.narrow(1, at, n), offsets if at == 0 else 0.0)
        for at, n in cuts
    ]
    extent = sum(map(max_magnitude, parts))

    def finish(qparams: QParams) -> Value:
        fine = QParams(DType.INT32, max(qparams.scale / 64, extent / 2**30))
        return Quantized(functools.reduce(ops.ADD, (part.to(fine) for part in parts)), fine).to(
            qparams
        )

    return Deferred(parts[0].shape, (-extent, extent), finish)


def project(x: Real, weights: Const, bias: Any = 0.0) -> Real:
    """Returns ``x @ weights.T + bias``, as a 1x1 convolution."""
    if max(weights.shape) > MAX_AXIS:
        return _project_in_parts(x, weights, bias)
    rows = x.reshape((1, 1, math.prod(x.shape[:-1]), x.shape[-1]))
    kernel = weights.reshape((weights.shape[0], 1, 1, weights.shape[1]))
    return convolve(rows, kernel, bias).reshape((*x.shape[:-1], weights.shape[0]))


def with_axis_last(x: Real, axis: int) -> tuple[Real, tuple[int, ...]]:
    """Returns ``x`` with one axis moved to the end, and the permutation that puts it back."""
    axis %= x.rank
    perm = [*range(axis), *range(axis + 1, x.rank), axis]
    return x.permute(perm), build.inverse(perm)


def resample(x: Real, axis: int, matrix: np.ndarray) -> Real:
    """Applies a matrix of [outputs, inputs] along one axis."""
    rows, back = with_axis_last(x, axis)
    return project(rows, Const(matrix)).permute(back)


def scale_channels(x: Real, axis: int, gain: np.ndarray, offset: np.ndarray) -> Real:
    """Applies a gain and an offset for each index of one axis, as a depthwise convolution."""
    rows, back = with_axis_last(x, axis)
    kernel = np.broadcast_to(np.ravel(gain), rows.shape[-1]).reshape(-1, 1, 1, 1).copy()
    image = rows.reshape(_as_image(rows.shape))
    return convolve(image, Const(kernel), offset, depthwise=True).reshape(rows.shape).permute(back)
