"""Comparisons, logic and selection, on int8 masks of 0 and 1."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, ops
from torch_ethosu.passes.legalize import arithmetic, tables
from torch_ethosu.passes.legalize.qparams import MASK, QParams
from torch_ethosu.passes.legalize.registry import Context, Role, expands, lowers
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real
from torch_ethosu.passes.legalize.unary import Mapped, as_function

COMPARISONS = {
    aten.eq.Tensor: np.equal,
    aten.ne.Tensor: np.not_equal,
    aten.lt.Tensor: np.less,
    aten.le.Tensor: np.less_equal,
    aten.gt.Tensor: np.greater,
    aten.ge.Tensor: np.greater_equal,
}
_CODES = tables.all_values(DType.INT8)


def _against_constant(x: Quantized, other: Const, relation: Any) -> Real:
    """Exact on the dequantized values: the constant stays where it is, between two codes."""
    if x.dtype is DType.INT32:
        if other.is_scalar and abs(number := other.data.item()) < DType.INT32.max - 256:
            wanted = relation(_CODES + round(number), number)
            return Quantized(tables.exactly_near(x.value, round(number), wanted), MASK)
        below = np.floor(other.data).clip(DType.INT32.min, DType.INT32.max)
        beyond = np.sign(other.data - below)
    else:
        codes = tables.all_values(x.dtype) - x.qparams.zero_point
        reals, wanted = codes.astype("f4") * np.float32(x.qparams.scale), other.data.astype("f4")
        at = np.maximum(np.searchsorted(reals, wanted, "right") - 1, 0)
        below, beyond = codes[at], np.sign(wanted - reals[at])
    # Against the nearest code below the constant, and where they tie, what lies beyond it decides.
    whole = Quantized(x.value, QParams(x.dtype, 1.0, x.qparams.zero_point))
    nearest = Const(np.asarray(below, np.float64)).compact().on(whole.qparams)
    signs = Quantized(arithmetic.sign_of_difference(whole, nearest), QParams(DType.INT8, 2.0))
    if not beyond.any():
        return Quantized(arithmetic.lookup(signs.value, relation(_CODES, 0)), MASK)
    return _by_sign(signs, Const(np.asarray(beyond, np.float64)).compact().on(MASK), relation)


def _by_sign(x: Real, other: Real, relation: Any) -> Real:
    return Quantized(
        arithmetic.lookup(arithmetic.sign_of_difference(x, other), relation(_CODES, 0)), MASK
    )


def _keeps_whole_numbers(x: Real) -> bool:
    """The quantizer gives a tensor of whole numbers a power of two as its scale."""
    calibrated_qparams = x.calibrated_qparams or as_function(x)[0].calibrated_qparams
    if isinstance(x, Const) or (
        calibrated_qparams and math.frexp(calibrated_qparams.scale)[0] == 0.5
    ):
        return True
    return isinstance(x, Mapped) and bool((x.samples == np.rint(x.samples)).all())


def _caution(b: Context, x: Real, other: Real) -> str | None:
    if b.op not in (aten.eq.Tensor, aten.ne.Tensor) or all(map(_keeps_whole_numbers, (x, other))):
        return None
    return (
        "equality is fragile on a float tensor that does not hold whole numbers, since "
        "quantization moves its values: compare with a tolerance, or use an integer tensor"
    )


@lowers(*COMPARISONS, role=Role.POINTWISE, caution=_caution)
def compare(b: Context, x: Real, other: Real) -> Real:
    relation = COMPARISONS[b.op]
    if isinstance(other, Const):
        return _against_constant(x.materialized(), other, relation).expand(b.shape)
    if isinstance(x, Const):
        return _against_constant(other.materialized(), x, lambda p, q: relation(q, p)).expand(
            b.shape
        )
    return _by_sign(x, other, relation)


def truth(x: Real) -> Real:
    """``x != 0``."""
    if isinstance(x, Const):
        return Const(x.tensor != 0)
    if x.dtype is DType.INT32:
        return _against_constant(x.materialized(), Const(0.0), np.not_equal)
    return Mapped(x, lambda values: values != 0, x.shape).on(MASK)


@lowers(aten.logical_not, role=Role.POINTWISE)
def logical_not(_: Context, x: Real) -> Real:
    return _against_constant(x.materialized(), Const(0.0), np.equal)


@lowers(aten.logical_and, aten.logical_or, aten.logical_xor, role=Role.POINTWISE)
def logical(b: Context, x: Real, other: Real) -> Real:
    return combine_masks(b.op._opname, truth(x), truth(other))


def combine_masks(name: str, x: Real, other: Real) -> Real:
    if name.endswith("xor"):
        return _by_sign(x.on(MASK), other.on(MASK), np.not_equal)
    return arithmetic.extremum(ops.MINIMUM if name.endswith("and") else ops.MAXIMUM, x, other)


@lowers(aten.where.self, role=Role.POINTWISE)
def where(b: Context, mask: Real, x: Real, other: Real) -> Real:
    return arithmetic.select(mask, x, other, b.target)


@expands(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    fill = value if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(mask, fill.to(x.dtype), x)
