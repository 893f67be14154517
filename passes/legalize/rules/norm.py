"""Normalisations. Each is lowered as a whole, with 16- and 32-bit intermediate values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import arithmetic, reciprocal
from torch_ethosu.passes.legalize.calls import NORMALISE
from torch_ethosu.passes.legalize.registry import (
    Context,
    Role,
    expands,
    hint,
    is_constant,
    lowers,
    lowers_pattern,
)
from torch_ethosu.passes.legalize.rules.reduce import summed
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, constant
from torch_ethosu.passes.legalize.unary import Affine, affine

#: The largest gain of a channel that a norm's input may have without being rounded to 16 bits.
MAX_INPUT_GAIN = 1024
# In a row that is shifted, eps counts for too much. It must be below this share of the mean square.
_NEGLIGIBLE_EPS = 1e-2


def least_input_scale(eps: float | None, count: int) -> float:
    """Returns the least scale at which a norm over so many values takes gains without rounding."""
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return math.sqrt(eps * count / _NEGLIGIBLE_EPS) / 2**14


def _rows(x: Real, axes: Sequence[int], eps: float) -> Quantized:
    """Returns a norm's input in 16 bits, in which each row may have been divided by any number.

    16-bit data times a whole number for each channel has more than 16 bits. Rows that need them
    are shifted right, and the others keep all their precision.
    """
    if not isinstance(x, Affine) or list(axes) not in ([-1], [x.rank - 1]):
        return x.materialized(DType.INT16)
    source, gains = x.source.calibrated_qparams, x.gain
    is_product = not x.offset.any() and (x.low, x.high) == (-math.inf, math.inf)
    is_whole = gains.shape == x.source.shape[-1:] and (gains == gains.round()).all()
    if not (
        source
        and source.dtype is DType.INT16
        and is_product
        and is_whole
        and gains.min() >= 1
        and 1 < gains.max() <= MAX_INPUT_GAIN
        and source.scale >= least_input_scale(eps, gains.size)
    ):
        return x.materialized(DType.INT16)
    factors = build.const(gains.reshape((1,) * (x.rank - 1) + (-1,)), DType.INT16)
    wide = ops.MUL(x.source.materialized().centred(), build.widen(factors))
    extra = int(gains.max()).bit_length()
    largest = ops.REDUCE_MAX(
        build.rescale(ops.ABS(wide), DType.INT16, 2.0**-extra), axis=x.rank - 1
    )
    # A row is below 2**(32 - CLZ + extra), and must come below 2**15.
    excess = ops.SUB(build.scalar(17 + extra, wide), ops.CLZ(build.widen(largest)))
    shifted = ops.ARITHMETIC_RIGHT_SHIFT(wide, build.binary(ops.MAXIMUM, excess, 0), round=True)
    return Quantized(build.rescale(shifted, DType.INT16), source)


@lowers_pattern(NORMALISE, role=Role.NORM)
def normalise(_: Context, x: Real, axes: Sequence[int], eps: float, factor: float = 1.0) -> Real:
    """Lowers ``factor * x / sqrt(mean(x**2, axes) + eps)`` to sums, a lookup table and products."""
    return affine(reciprocal.over_root_mean_square(_rows(x, axes, eps), axes, eps), factor)


def _standardised(context: Context, x: Real, axes: Sequence[int], eps: float) -> Real:
    """Returns ``x`` with zero mean and unit variance over the axes."""
    wide = _rows(x, axes, eps)
    mean = summed(wide, axes, mean=True).quantized(wide.qparams)
    centred = arithmetic.add(wide, mean, subtract=True).quantized(wide.qparams.scaled(2))
    return normalise(context, centred, axes, eps)


def _with_affine(x: Real, weight: Real | None, bias: Real | None, shape: Sequence[int]) -> Real:
    """Applies a norm's constant weight and bias, reshaped to ``shape``."""
    gain = 1.0 if weight is None else constant(weight, "weight").data.reshape(shape)
    return affine(x, gain, 0.0 if bias is None else constant(bias, "bias").data.reshape(shape))


def _last_axes(x: Real, shape: Sequence[int]) -> range:
    return range(x.rank - len(shape), x.rank)


@lowers(aten.layer_norm, role=Role.NORM)
def layer_norm(
    context: Context,
    x: Real,
    shape: Sequence[int],
    weight: Real | None,
    bias: Real | None,
    eps: float,
    *_: Any,
) -> Real:
    """Lowers a layer norm to a subtraction of the mean, ``normalise``, and the weight and bias."""
    return _with_affine(_standardised(context, x, _last_axes(x, shape), eps), weight, bias, shape)


lowers(aten.native_layer_norm, role=Role.NORM)(lambda *args: [layer_norm(*args)])


@lowers(aten.rms_norm, role=Role.NORM)
def rms_norm(
    context: Context, x: Real, shape: Sequence[int], weight: Real | None, eps: float | None
) -> Real:
    """Lowers an RMS norm to ``normalise`` and the weight."""
    eps = torch.finfo(context.dtype).eps if eps is None else eps
    return _with_affine(normalise(context, x, _last_axes(x, shape), eps), weight, None, shape)


@expands(aten.layer_norm, aten.rms_norm)
def norm_with_tensors(x: Tensor, shape: Sequence[int], weight: Tensor | None, *rest: Any) -> Any:
    """Decomposes a norm with a run-time weight or bias into a bare norm, a product and a sum."""
    bias, eps = (None, rest[0]) if len(rest) == 1 else rest[:2]
    if is_constant(weight) and is_constant(bias):
        return NotImplemented
    bare = aten.rms_norm.default if len(rest) == 1 else aten.layer_norm.default
    x = hint(bare(x, shape, eps=eps), wide=True)
    x = x if weight is None else hint(x * weight, wide=bias is not None)
    return x if bias is None else x + bias


@lowers(aten.native_group_norm, role=Role.NORM)
def native_group_norm(
    context: Context, x: Real, weight: Real | None, bias: Real | None, *rest: Any
) -> list[Real]:
    """Lowers a group norm as a layer norm over each group."""
    batch, channels, places, groups, eps = rest
    rows = _standardised(context, x.reshape((batch, groups, channels // groups * places)), [2], eps)
    shape = (channels, *[1] * (x.rank - 2))
    return [_with_affine(rows.reshape(x.shape), weight, bias, shape)]


@expands(aten.instance_norm)
def instance_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    """Decomposes an instance norm into a group norm, or with running statistics a batch norm."""
    mean, variance, use_input_statistics, _, eps, _ = rest
    if use_input_statistics:
        return torch.nn.functional.group_norm(x, x.shape[1], weight, bias, eps)
    return _batch_norm(x, weight, bias, mean, variance, eps)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
) -> Tensor:
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, 0.0, eps)[0]


@lowers(aten._native_batch_norm_legit_no_training)
def frozen_batch_norm(
    context: Context, x: Real, weight: Real | None, bias: Real | None, *rest: Any
) -> list[Real]:
    """Lowers a batch norm with running statistics to a gain and an offset for each channel."""
    mean, variance = (constant(statistic, "statistics").data for statistic in rest[:2])
    gain = (1.0 if weight is None else constant(weight, "weight").data) / np.sqrt(
        variance + rest[-1]
    )
    offset = (0.0 if bias is None else constant(bias, "bias").data) - mean * gain
    return [_with_affine(x, Const(gain), Const(offset), (-1, *[1] * (x.rank - 2)))]


@lowers(aten.batch_norm)
def batch_norm(context: Context, x: Real, *rest: Any) -> Real:
    """Lowers a batch norm in eval mode as ``frozen_batch_norm``."""
    *tensors, training, _, eps, _ = rest
    if training:
        raise Unsupported(Reason.ARGUMENTS, "it is in training mode")
    return frozen_batch_norm(context, x, *tensors, eps)[0]


def unit_length(x: Tensor, axes: Sequence[int], eps: float, factor: float) -> Tensor:
    """Returns ``factor * x / sqrt(mean(x**2, axes) + eps)``, written with ``rms_norm``."""
    last = list(range(x.dim() - len(axes), x.dim()))
    rows = x if list(axes) == last else x.movedim(list(axes), last)
    rows = aten.rms_norm.default(rows, rows.shape[last[0] :], None, eps)
    rows = rows if list(axes) == last else rows.movedim(last, list(axes))
    return rows if math.isclose(factor, 1) else rows * factor


@expands(aten.cosine_similarity)
def cosine_similarity(x: Tensor, y: Tensor, dim: int, eps: float) -> Tensor:
    """Decomposes ``cosine_similarity`` into the dot product of two normalised tensors."""
    x, y = torch.broadcast_tensors(x, y)

    def length(each: Tensor) -> Tensor:
        return torch.linalg.vector_norm(each, 2, dim, True).clamp_min(eps)

    x, y = (hint(each / length(each), wide=True) for each in (x, y))
    return hint(x * y, wide=True).sum(dim)
