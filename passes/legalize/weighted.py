"""Convolutions with constant weights: quantizing the weights, and building the operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import MAX_AXIS
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Deferred,
    Quantized,
    Real,
    reach,
    side_by_side,
)

_PART = MAX_AXIS // 2
_BIAS_BITS = {DType.INT8: 29, DType.INT16: 38}
_MOST_WEIGHT_SUM = 3 * 2**29 // 255  # with the bias, the 32-bit accumulator cannot overflow
# A weight step that moves the output by less than this many of its own steps is wasted precision.
_NEGLIGIBLE = 1 / 16


def _steps(weights: Const, rows: np.ndarray) -> np.ndarray:
    """The scale of each output channel: the quantizer's, or else the finest that fits."""
    if weights.step is not None:
        given = weights.step.reshape(len(rows), -1).numpy()
        step = given.max(1).astype(np.float64)
        if (np.abs(rows).max(1) < 127.5 * step).all() and (
            (given == step[:, None]) | (rows == 0)
        ).all():
            return step
    largest = np.abs(rows).max(1)
    whole = (rows == np.rint(rows)).all(1) & (largest <= 127) & (np.count_nonzero(rows, 1) > 1)
    return np.where(whole, 1.0, largest / 127)


def convolve(
    x: Real, weights: Const, bias: Any = 0.0, depthwise: bool = False, **window: Sequence[int]
) -> Deferred:
    """NHWC input. Weights are [out, height, width, in], where ``in`` is 1 for a depthwise one."""
    source = x.materialized(DType.INT8 if x.dtype is DType.INT8 else DType.INT16)
    channels = weights.shape[0]
    rows = weights.data.reshape(channels, -1)
    offsets = np.broadcast_to(np.asarray(bias, np.float64).ravel(), channels)
    if not (np.isfinite(rows).all() and np.isfinite(offsets).all()):
        raise Unsupported(Reason.ARGUMENTS, "its weights hold an infinity")
    if max(channels, x.shape[-1]) > MAX_AXIS:
        raise Unsupported(Reason.ARGUMENTS, f"it has more than {MAX_AXIS} channels")
    scale, step = source.qparams.scale, _steps(weights, rows)
    # A channel whose weights are nearly zero gets a coarser step, so that its bias still fits.
    step = np.maximum(step, np.abs(offsets) / scale / 2 ** _BIAS_BITS[source.dtype])
    extent = float((np.abs(rows).sum(1) * reach(source) + np.abs(offsets)).max())

    def accumulate(steps: np.ndarray) -> Value:
        codes = np.rint(rows / steps[:, None]).astype(np.int8)
        if np.abs(codes).sum(1, dtype=np.int64).max() > _MOST_WEIGHT_SUM:
            raise Unsupported(Reason.ARGUMENTS, "its sums could overflow the NPU's accumulator")
        kernel = codes.reshape(weights.shape)
        if depthwise:
            kernel = np.moveaxis(kernel, 0, -1).reshape(*weights.shape[1:3], x.shape[-1], -1)
        wide = DType.INT32 if source.dtype is DType.INT8 else DType.INT48
        return (ops.DEPTHWISE_CONV2D if depthwise else ops.CONV2D)(
            source.value,
            build.const(kernel, DType.INT8),
            build.const(np.rint(offsets / steps / scale), wide),
            input_zp=source.qparams.zero_point,
            **{key: tuple(numbers) for key, numbers in window.items()},
        )

    def finish(qparams: QParams) -> Value:
        floor = _NEGLIGIBLE * qparams.scale / (reach(source) * math.sqrt(rows.shape[1]))
        # Requantizing adds a second rounding, so it is for channels far below the floor alone.
        steps = np.where(step < floor / 8, floor, step)
        factors = steps * scale / qparams.scale
        return build.rescale(accumulate(steps), qparams.dtype, factors, 0, qparams.zero_point)

    pad, stride = window.get("pad", (0,) * 4), window.get("stride", (1, 1))
    spans = zip(weights.shape[1:3], window.get("dilation", (1, 1)), strict=True)
    sizes = [
        (x.shape[1 + i] + pad[2 * i] + pad[2 * i + 1] - (taps - 1) * gap - 1) // stride[i] + 1
        for i, (taps, gap) in enumerate(spans)
    ]
    return Deferred((x.shape[0], *sizes, channels), (-extent, extent), finish)


def _as_image(shape: Sequence[int]) -> tuple[int, ...]:
    """A batch of one, keeping the last two axes: the NPU runs each batch entry separately."""
    *outer, width, depth = (1, 1, *shape)
    return 1, math.prod(outer), width, depth


def _project_in_parts(x: Real, weights: Const, bias: Any) -> Real:
    """With more channels than one operation can have, as a large vocabulary does."""
    axis, source = int(weights.shape[1] > MAX_AXIS), x.materialized()
    offsets, size = np.broadcast_to(np.ravel(bias), weights.shape[0]), weights.shape[axis]
    cuts = [(at, min(_PART, size - at)) for at in range(0, size, _PART)]
    if not axis:
        return side_by_side(
            [project(source, weights.narrow(0, at, n), offsets[at : at + n]) for at, n in cuts], -1
        )
    parts = [
        project(source.narrow(-1, at, n), weights.narrow(1, at, n), offsets * (not at))
        for at, n in cuts
    ]
    extent = sum(map(reach, parts))

    def finish(qparams: QParams) -> Value:
        fine = QParams(DType.INT32, max(qparams.scale / 64, extent / 2**30))
        return Quantized(functools.reduce(ops.ADD, (part.to(fine) for part in parts)), fine).to(
            qparams
        )

    return Deferred(parts[0].shape, (-extent, extent), finish)


def project(x: Real, weights: Const, bias: Any = 0.0) -> Real:
    """``x @ weights.T + bias``."""
    if max(weights.shape) > MAX_AXIS:
        return _project_in_parts(x, weights, bias)
    rows = x.reshape((1, 1, math.prod(x.shape[:-1]), x.shape[-1]))
    kernel = weights.reshape((weights.shape[0], 1, 1, weights.shape[1]))
    return convolve(rows, kernel, bias).reshape((*x.shape[:-1], weights.shape[0]))


def with_axis_last(x: Real, axis: int) -> tuple[Real, tuple[int, ...]]:
    """Also gives the permutation that puts the axis back."""
    axis %= x.rank
    perm = [*range(axis), *range(axis + 1, x.rank), axis]
    return x.permute(perm), build.inverse(perm)


def resample(x: Real, axis: int, matrix: np.ndarray) -> Real:
    """Any linear map along one axis, as a matrix of [outputs, inputs]."""
    rows, back = with_axis_last(x, axis)
    return project(rows, Const(matrix)).permute(back)


def scale_channels(x: Real, axis: int, gain: np.ndarray, offset: np.ndarray) -> Real:
    """A gain and an offset for each index of one axis, with a single rounding."""
    rows, back = with_axis_last(x, axis)
    kernel = np.broadcast_to(np.ravel(gain), rows.shape[-1]).reshape(-1, 1, 1, 1).copy()
    image = rows.reshape(_as_image(rows.shape))
    return convolve(image, Const(kernel), offset, depthwise=True).reshape(rows.shape).permute(back)
