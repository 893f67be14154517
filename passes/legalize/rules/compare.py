"""Comparisons, logic and selection, on int8 masks of 0 and 1."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu._support.compat import name_of
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, ops
from torch_ethosu.passes.legalize import arithmetic, tables
from torch_ethosu.passes.legalize.qparams import MASK, QParams
from torch_ethosu.passes.legalize.registry import Context, Role, expands, lowers
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real
from torch_ethosu.passes.legalize.unary import Lookup, as_function

COMPARISONS = {
    aten.eq.Tensor: np.equal,
    aten.ne.Tensor: np.not_equal,
    aten.lt.Tensor: np.less,
    aten.le.Tensor: np.less_equal,
    aten.gt.Tensor: np.greater,
    aten.ge.Tensor: np.greater_equal,
}
# These become one lookup table, so a comparison inside them (sinc's test for zero) is harmless.
_TABLES_WITH_COMPARISONS = (
    *(aten.sinc, aten.special_entr),
    *(aten.nan_to_num, aten.isnan, aten.isinf, aten.isfinite),
)
_INT8_VALUES = tables.all_values(DType.INT8)


def _against_constant(x: Quantized, other: Const, relation: Any) -> Real:
    """Compares a tensor with a constant, exactly on the dequantized values.

    The constant is not rounded: it may lie between two quantized values.
    """
    if x.dtype is DType.INT32:
        if other.is_scalar and abs(number := other.data.item()) < DType.INT32.max - 256:
            wanted = relation(_INT8_VALUES + round(number), number)
            return Quantized(tables.exactly_near(x.value, round(number), wanted), MASK)
        below = np.floor(other.data).clip(DType.INT32.min, DType.INT32.max)
        beyond = np.sign(other.data - below)
    else:
        centred = tables.all_values(x.dtype) - x.qparams.zero_point
        reals, wanted = centred.astype("f4") * np.float32(x.qparams.scale), other.data.astype("f4")
        at = np.maximum(np.searchsorted(reals, wanted, "right") - 1, 0)
        below, beyond = centred[at], np.sign(wanted - reals[at])
    # Compare with the nearest quantized value below the constant. On a tie, the remainder decides.
    unscaled = Quantized(x.value, QParams(x.dtype, 1.0, x.qparams.zero_point))
    nearest = Const(np.asarray(below, np.float64)).compact().quantized(unscaled.qparams)
    signs = Quantized(arithmetic.sign_of_difference(unscaled, nearest), QParams(DType.INT8, 2.0))
    if not beyond.any():
        return Quantized(arithmetic.lookup(signs.value, relation(_INT8_VALUES, 0)), MASK)
    return _by_sign(
        signs, Const(np.asarray(beyond, np.float64)).compact().quantized(MASK), relation
    )


def _by_sign(x: Real, other: Real, relation: Any) -> Real:
    """Compares two tensors by a lookup table on the sign of their difference."""
    return Quantized(
        arithmetic.lookup(arithmetic.sign_of_difference(x, other), relation(_INT8_VALUES, 0)), MASK
    )


def _keeps_whole_numbers(x: Real) -> bool:
    """Returns whether ``x`` holds whole numbers exactly.

    The quantizer gives such a tensor a power of two as its scale.
    """
    qparams = x.calibrated_qparams or as_function(x)[0].calibrated_qparams
    if isinstance(x, Const) or (qparams and math.frexp(qparams.scale)[0] == 0.5):
        return True
    return isinstance(x, Lookup) and bool((x.samples == np.rint(x.samples)).all())


def _caution(context: Context, x: Real, other: Real) -> str | None:
    """Returns a warning if the call tests floats for equality."""
    if context.op not in (aten.eq.Tensor, aten.ne.Tensor):
        return None
    is_infinity = isinstance(other, Const) and bool(other.tensor.isinf().all())
    if (is_infinity and isinstance(x, Lookup)) or all(map(_keeps_whole_numbers, (x, other))):
        return None
    return (
        "equality is fragile on a float tensor that does not hold whole numbers, since "
        "quantization moves its values: compare with a tolerance, or use an integer tensor"
    )


@lowers(*COMPARISONS, role=Role.POINTWISE, caution=_caution, quiet_inside=_TABLES_WITH_COMPARISONS)
def compare(context: Context, x: Real, other: Real) -> Real:
    """Lowers a comparison to a subtraction and a lookup table on its sign."""
    relation = COMPARISONS[context.op]
    if isinstance(other, Const):
        return _against_constant(x.materialized(), other, relation).expand(context.shape)
    if isinstance(x, Const):
        return _against_constant(other.materialized(), x, lambda p, q: relation(q, p)).expand(
            context.shape
        )
    return _by_sign(x, other, relation)


def truth(x: Real) -> Real:
    """Returns the mask ``x != 0``."""
    if isinstance(x, Const):
        return Const(x.tensor != 0)
    if x.dtype is DType.INT32:
        return _against_constant(x.materialized(), Const(0.0), np.not_equal)
    source, function = as_function(x)
    return Lookup(source, lambda values: function(values) != 0, x.shape).quantized(MASK)


@lowers(aten.logical_not, role=Role.POINTWISE)
def logical_not(_: Context, x: Real) -> Real:
    """Lowers ``not x`` to ``x == 0``."""
    return _against_constant(x.materialized(), Const(0.0), np.equal)


@lowers(aten.logical_and, aten.logical_or, aten.logical_xor, role=Role.POINTWISE)
def logical(context: Context, x: Real, other: Real) -> Real:
    """Lowers and, or and xor to operations on the operands' masks."""
    return combine_masks(name_of(context.op), truth(x), truth(other))


def combine_masks(name: str, x: Real, other: Real) -> Real:
    """Combines two masks by the operator's name: and is MINIMUM, or is MAXIMUM, xor is ``!=``."""
    if name.endswith("xor"):
        return _by_sign(x.quantized(MASK), other.quantized(MASK), np.not_equal)
    return arithmetic.extremum(ops.MINIMUM if name.endswith("and") else ops.MAXIMUM, x, other)


@lowers(aten.where.self, role=Role.POINTWISE)
def where(context: Context, mask: Real, x: Real, other: Real) -> Real:
    """Lowers ``where`` to minima and maxima with the mask. See ``arithmetic.select``."""
    return arithmetic.select(mask, x, other, context.target)


@expands(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    """Decomposes ``masked_fill`` into ``where``."""
    fill = value if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(mask, fill.to(x.dtype), x)
