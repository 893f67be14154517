"""PReLU. With a slope for each channel it is a chain of operations, which Vela can cascade."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import INT16_TABLE_STEP
from torch_ethosu.passes.legalize import arithmetic, tables
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import Context, expands, is_constant, lowers
from torch_ethosu.passes.legalize.tensors import Deferred, Quantized, Real, concatenated, constant
from torch_ethosu.passes.legalize.unary import affine, clamped
from torch_ethosu.passes.legalize.weighted import with_axis_last

_KNOTS = 513
#: Wherever its zero is, an int8 range lies between this many neighbouring knots.
_KNOTS_PER_CHANNEL = 4
_CHANNELS_PER_TABLE = _KNOTS // _KNOTS_PER_CHANNEL
#: With more channels, their knots leave int16 data hardly finer than int8.
MOST_WIDE_CHANNELS = 24


@expands(aten.prelu)
def prelu_of_parts(x: Tensor, weight: Tensor) -> Any:
    """Decomposes ``prelu`` with one slope, or run-time slopes, into its two parts."""
    if weight.numel() > 1 and is_constant(weight):
        return NotImplemented
    slope = weight.reshape(-1, *[1] * (x.dim() - 2)) if weight.numel() > 1 else weight.reshape(())
    return x.relu() + x.clamp_max(0) * slope


def _knots_each_side(channels: int) -> int:
    """Returns how many knots a channel of int16 data can have on each side of its zero."""
    return min(((_KNOTS - 1) // channels - 1) // 2, DType.INT8.max)


def _by_table(x: Quantized, slopes: np.ndarray) -> Quantized:
    """Returns the PReLU of data whose channels are last, as int16.

    A depthwise convolution moves each channel to its own knots of one int16 lookup table, with its
    zero on a knot. Interpolation is then exact on both sides. int16 data is scaled down to fit.
    """
    channels, zero_point = len(slopes), x.qparams.zero_point
    if x.dtype is DType.INT8:
        below = math.ceil((zero_point - DType.INT8.min) / INT16_TABLE_STEP)
        count, weight, divisor = _KNOTS_PER_CHANNEL, 1, 1
    else:
        below = _knots_each_side(channels)
        count, weight, divisor = 2 * below + 1, below, _KNOTS // 2
    steps = (np.arange(count) - below) * INT16_TABLE_STEP
    knots = np.where(steps < 0, np.outer(slopes, steps), steps).ravel()
    unit = max(np.abs(knots).max(), INT16_TABLE_STEP) / (DType.INT16.max // 2)
    zeros = (np.arange(channels) * count + below) * INT16_TABLE_STEP + DType.INT16.min

    image = build.reshape(x.value, (1, -1, (1, *x.shape)[-2], channels))
    weights = build.const(np.full((1, 1, channels, 1), weight), DType.INT8)
    bias = build.const(zeros * divisor, DType.INT32 if x.dtype is DType.INT8 else DType.INT48)
    moved = ops.DEPTHWISE_CONV2D(image, weights, bias, input_zp=zero_point)
    table = np.pad(knots / unit, (0, _KNOTS - len(knots)), mode="edge")
    result = tables.interpolated(build.rescale(moved, DType.INT16, 1 / divisor), table)
    scale = unit * x.qparams.scale * divisor / weight
    return Quantized(build.reshape(result, x.shape), QParams(DType.INT16, scale))


def _of_wide(x: Quantized, slopes: np.ndarray) -> Real:
    """Returns the PReLU of its two parts, or by a lookup table where that is fine enough."""
    negative = affine(clamped(x, -math.inf, 0), slopes.reshape(-1, *[1] * (x.rank - 2)))
    exact = arithmetic.add(clamped(x, 0, math.inf), negative)
    if x.dtype is not DType.INT16 or len(slopes) > MOST_WIDE_CHANNELS:
        return exact
    step = x.qparams.scale * (_KNOTS // 2) / _knots_each_side(len(slopes))

    def finish(qparams: QParams) -> Value:
        if qparams.dtype is not DType.INT8 or step > 2 * qparams.scale:
            return exact.to(qparams)
        rows, back = with_axis_last(x, 1)
        return _by_table(rows.materialized(), slopes).permute(back).to(qparams)

    return Deferred(x.shape, exact.bounds, finish)


@lowers(aten.prelu)
def prelu(_: Context, x: Real, weight: Real) -> Real:
    """Lowers ``prelu`` of int8 data to a lookup table for each 128 channels."""
    slopes, source = constant(weight, "slopes").data.ravel(), x.materialized()
    if source.dtype is not DType.INT8:
        return _of_wide(source, slopes)
    rows, back = with_axis_last(source, 1)
    groups = np.split(slopes, range(_CHANNELS_PER_TABLE, len(slopes), _CHANNELS_PER_TABLE))
    parts = [
        _by_table(rows.narrow(x.rank - 1, i * _CHANNELS_PER_TABLE, len(each)).materialized(), each)
        for i, each in enumerate(groups)
    ]
    return concatenated(parts, x.rank - 1).permute(back)
