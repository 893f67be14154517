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
from torch_ethosu.passes.legalize.tensors import Quantized, Real, concatenated, constant
from torch_ethosu.passes.legalize.unary import affine, clamped
from torch_ethosu.passes.legalize.weighted import with_axis_last

_KNOTS = 513
#: Wherever its zero is, an int8 range lies between this many neighbouring knots.
_KNOTS_PER_CHANNEL = 4
_CHANNELS_PER_TABLE = _KNOTS // _KNOTS_PER_CHANNEL


@expands(aten.prelu)
def prelu_of_parts(x: Tensor, weight: Tensor) -> Any:
    """Decomposes ``prelu`` with one slope, or run-time slopes, into its two parts."""
    if weight.numel() > 1 and is_constant(weight):
        return NotImplemented
    slope = weight.reshape(-1, *[1] * (x.dim() - 2)) if weight.numel() > 1 else weight.reshape(())
    return x.relu() + x.clamp_max(0) * slope


def _by_table(x: Quantized, slopes: np.ndarray) -> Quantized:
    """Returns the PReLU of int8 data whose channels are last, as int16.

    A depthwise convolution moves each channel to its own knots of one int16 lookup table, with its
    zero on a knot. Interpolation is then exact on both sides.
    """
    channels, zero_point = len(slopes), x.qparams.zero_point
    below = math.ceil((zero_point - DType.INT8.min) / INT16_TABLE_STEP)
    steps = (np.arange(_KNOTS_PER_CHANNEL) - below) * INT16_TABLE_STEP
    knots = np.where(steps < 0, np.outer(slopes, steps), steps).ravel()
    unit = max(np.abs(knots).max(), INT16_TABLE_STEP) / (DType.INT16.max // 2)
    zeros = (np.arange(channels) * _KNOTS_PER_CHANNEL + below) * INT16_TABLE_STEP + DType.INT16.min

    def looked_up(values: Value) -> Value:
        image = build.reshape(values, (1, -1, (1, *values.shape)[-2], channels))
        ones = build.const(np.ones((1, 1, channels, 1)), DType.INT8)
        bias = build.const(zeros, DType.INT32)
        moved = ops.DEPTHWISE_CONV2D(image, ones, bias, input_zp=zero_point)
        table = np.pad(knots / unit, (0, _KNOTS - len(knots)), mode="edge")
        result = tables.interpolated(build.rescale(moved, DType.INT16), table)
        return build.reshape(result, values.shape)

    return Quantized(looked_up(x.value), QParams(DType.INT16, unit * x.qparams.scale))


@lowers(aten.prelu)
def prelu(_: Context, x: Real, weight: Real) -> Real:
    """Lowers ``prelu`` to a lookup table for each 128 channels, or for int16 to its two parts."""
    slopes, source = constant(weight, "slopes").data.ravel(), x.materialized()
    if source.dtype is not DType.INT8:
        negative = affine(clamped(source, -math.inf, 0), slopes.reshape(-1, *[1] * (x.rank - 2)))
        return arithmetic.add(clamped(source, 0, math.inf), negative)
    rows, back = with_axis_last(source, 1)
    groups = np.split(slopes, range(_CHANNELS_PER_TABLE, len(slopes), _CHANNELS_PER_TABLE))
    parts = [
        _by_table(rows.narrow(x.rank - 1, i * _CHANNELS_PER_TABLE, len(each)).materialized(), each)
        for i, each in enumerate(groups)
    ]
    return concatenated(parts, x.rank - 1).permute(back)
