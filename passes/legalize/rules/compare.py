"""Comparisons, logic and selection, on int8 masks of 0 and 1."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.ir import DType, ops
from torch_ethosu.passes.legalize import arithmetic, tables
from torch_ethosu.passes.legalize.functions import Mapped
from torch_ethosu.passes.legalize.grid import INT32, MASK
from torch_ethosu.passes.legalize.nodes import aten
from torch_ethosu.passes.legalize.registry import Context, Role, expands, lowers
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real

COMPARISONS = {
    aten.eq.Tensor: np.equal,
    aten.ne.Tensor: np.not_equal,
    aten.lt.Tensor: np.less,
    aten.le.Tensor: np.less_equal,
    aten.gt.Tensor: np.greater,
    aten.ge.Tensor: np.greater_equal,
}
_CODES = tables.all_codes(DType.INT8)


def _against_constant(x: Quantized, other: Const, relation: Any) -> Real:
    """Exact on the dequantized values: the constant stays where it is, between two codes."""
    if x.dtype is DType.INT32:
        limit = 2**31 - 256
        nearest = np.rint(other.data).clip(-limit, limit)
        if other.is_scalar:
            wanted = relation(_CODES + nearest.item(), other.data.item())
            return Quantized(tables.exactly_near(x.value, int(nearest.item()), wanted), MASK)
        below, above = np.floor(other.data), np.ceil(other.data)
    else:
        codes = tables.all_codes(x.dtype) - x.grid.zero_point
        reals, wanted = codes.astype("f4") * np.float32(x.grid.scale), other.data.astype("f4")
        below = codes[0] + np.searchsorted(reals, wanted, "right") - 1
        above = codes[0] + np.searchsorted(reals, wanted, "left")
    # Twice the code meets the sum of the constant's neighbours only where the two are equal.
    whole = Quantized(x.centred(), INT32)
    doubled = arithmetic.integer(ops.ADD, whole, whole)
    return _by_sign(doubled, Const(np.asarray(below + above, np.float64)), relation)


def _by_sign(x: Real, other: Real, relation: Any) -> Real:
    return Quantized(
        arithmetic.lookup(arithmetic.sign_of_difference(x, other), relation(_CODES, 0)), MASK
    )


@lowers(*COMPARISONS, role=Role.POINTWISE)
def compare(b: Context, x: Real, other: Real) -> Real:
    relation = COMPARISONS[b.op]
    if isinstance(other, Const):
        return _against_constant(x.settled(), other, relation).expand(b.shape)
    if isinstance(x, Const):
        return _against_constant(other.settled(), x, lambda p, q: relation(q, p)).expand(b.shape)
    return _by_sign(x, other, relation)


def truth(x: Real) -> Real:
    """``x != 0``."""
    if isinstance(x, Const):
        return Const(x.tensor != 0)
    if x.dtype is DType.INT32:
        return _against_constant(x.settled(), Const(0.0), np.not_equal)
    return Mapped(x, lambda values: values != 0, x.shape).on(MASK)


@lowers(aten.logical_not, role=Role.POINTWISE)
def logical_not(_: Context, x: Real) -> Real:
    return _against_constant(x.settled(), Const(0.0), np.equal)


@lowers(aten.logical_and, aten.logical_or, aten.logical_xor, role=Role.POINTWISE)
def logical(b: Context, x: Real, other: Real) -> Real:
    return combine_masks(b.op._opname, truth(x), truth(other))


def combine_masks(name: str, x: Real, other: Real) -> Real:
    if name.endswith("xor"):
        return _by_sign(x.on(MASK), other.on(MASK), np.not_equal)
    return arithmetic.extremum(ops.MINIMUM if name.endswith("and") else ops.MAXIMUM, x, other)


@lowers(aten.where.self, role=Role.POINTWISE)
def where(_: Context, mask: Real, x: Real, other: Real) -> Real:
    return arithmetic.select(mask, x, other)


@expands(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(x: Tensor, mask: Tensor, value: Tensor | float) -> Tensor:
    fill = value if isinstance(value, Tensor) else x.new_full((), value)
    return torch.where(mask, fill.to(x.dtype), x)
