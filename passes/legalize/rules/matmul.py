"""Linear layers and matrix products."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize import arithmetic, reciprocal
from torch_ethosu.passes.legalize.registry import Context, expands, is_constant, lowers
from torch_ethosu.passes.legalize.rules.softmax import Softmax
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Deferred,
    Quantized,
    Real,
    accumulated,
    reach,
    side_by_side,
)
from torch_ethosu.passes.legalize.unary import affine
from torch_ethosu.passes.legalize.weighted import project

_LONGEST_SUM = 32_768  # products of 9-bit numbers that a 32-bit accumulator holds
_RADIX = 258  # with 256, the high byte of the largest codes would saturate
_MOST_CONSTANT_BATCHES = 16
_SHORT_ROW = 256  # a weighted sum of so many values still has 8 bits for each in an int16


def _bytes_of(x: Value) -> tuple[Value, Value]:
    """int16 as ``_RADIX * high + low``."""
    high = build.rescale(x, DType.INT8, 1 / _RADIX)
    restored = build.rescale(high, DType.INT16, _RADIX)
    return high, build.rescale(ops.SUB(build.widen(x), build.widen(restored)), DType.INT8)


def _product(x: Quantized, y: Quantized, target: Target) -> tuple[Value, float]:
    """The accumulator and its scale."""
    scale, length = x.qparams.scale * y.qparams.scale, x.shape[2]
    if length > _LONGEST_SUM:
        raise Unsupported(
            Reason.ARGUMENTS, f"it sums {length} products, and the limit is {_LONGEST_SUM}"
        )
    if x.dtype is DType.INT8 or not target.is_u55:
        return ops.MATMUL(
            x.value, y.value, a_zp=x.qparams.zero_point, b_zp=y.qparams.zero_point
        ), scale
    # The U55 multiplies only 8-bit matrices. The product of the low bytes is below our rounding.
    (x_high, x_low), (y_high, y_low) = _bytes_of(x.value), _bytes_of(y.value)
    dropped = max(0, length.bit_length() - 8)
    coarse = build.binary(ops.MUL, ops.MATMUL(x_high, y_high), _RADIX, shift=dropped)
    fine = ops.ADD(ops.MATMUL(x_high, y_low), ops.MATMUL(x_low, y_high))
    return ops.ADD(coarse, reciprocal.shifted_down(fine, dropped)), scale * _RADIX * 2**dropped


def _weighted_average(b: Context, weights: Softmax, values: Real) -> Real:
    """Attention divides by the row's sum last, so the weights keep their whole range."""
    exp = weights.exponentials(values.dtype)
    total, scale = _product(exp, values.materialized(), b.target)
    row_sum, one = ops.REDUCE_SUM(exp.centred(), axis=2), round(1 / exp.qparams.scale)
    length, extent = exp.shape[2], reach(values)
    if values.dtype is DType.INT8 and length <= _SHORT_ROW:
        sums = accumulated(total, scale, (-extent * length, extent * length))
        mean = arithmetic.multiply(
            sums, reciprocal.short_reciprocal(row_sum, one, one * length, b.target)
        )
        return Deferred(mean.shape, (-extent, extent), mean.to)
    if total.dtype is DType.INT48:
        dropped = length.bit_length()
        total, scale = reciprocal.shifted_down(total, dropped), scale * 2**dropped
    return reciprocal.divided(total, scale * one, row_sum, one, extent, b.target)


@lowers(aten.bmm.default, weights=lambda _: {0: 1, 1: 2})
def bmm(b: Context, x: Real, y: Real) -> Real:
    if b.is_integer:
        raise Unsupported(Reason.ARGUMENTS, "it multiplies integer matrices")
    if isinstance(x, Const):
        return bmm(b, y.permute((0, 2, 1)), x.permute((0, 2, 1))).permute((0, 2, 1))
    if isinstance(y, Const):
        matrices = [
            y.narrow(0, i, 1).reshape(y.shape[1:]).permute((1, 0)) for i in range(y.shape[0])
        ]
        if (y.tensor == y.tensor[0]).all():
            return project(x, matrices[0])
        if len(matrices) <= _MOST_CONSTANT_BATCHES:
            rows = x.materialized()
            return side_by_side(
                [project(rows.narrow(0, i, 1), m) for i, m in enumerate(matrices)], 0
            )
    elif isinstance(x, Softmax) and x.axis == 2:
        return _weighted_average(b, x, y)
    narrow = all(each.dtype is DType.INT8 for each in (x, y) if not isinstance(each, Const))
    dtype = DType.INT8 if narrow else DType.INT16
    extent = reach(x) * reach(y) * x.shape[2]
    return accumulated(
        *_product(x.materialized(dtype), y.materialized(dtype), b.target), (-extent, extent)
    )


@lowers(aten.mm.default, weights=lambda _: {0: 0, 1: 1})
def mm(b: Context, x: Real, y: Real) -> Real:
    product = bmm(b, x.reshape((1, *x.shape)), y.reshape((1, *y.shape)))
    return product.reshape(product.shape[1:])


@lowers(aten.addmm.default, weights=lambda _: {1: 0, 2: 1})
def addmm(b: Context, bias: Real, x: Real, y: Real, beta: float = 1, alpha: float = 1) -> Real:
    if isinstance(y, Const) and isinstance(bias, Const) and alpha > 0 and not isinstance(x, Const):
        offsets = bias.compact()
        if offsets.tensor.numel() == (offsets.shape or (1,))[-1]:
            result = project(x, y.permute((1, 0)), offsets.data * beta / alpha)
            return result if alpha == 1 else affine(result, alpha)
    if isinstance(x, Const) and isinstance(y, Const):
        return affine(bias, beta, alpha * (x.data @ y.data)).expand(b.shape)
    return arithmetic.add(affine(mm(b, x, y), alpha), affine(bias, beta))


@lowers(aten.linear, weights=lambda _: {1: 0})
def linear(_: Context, x: Real, weight: Const, bias: Const | None) -> Real:
    return project(x, weight, 0.0 if bias is None else bias.data)


@expands(aten.linear)
def linear_of_tensors(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """The rule takes a constant matrix and bias. Any other is a product and a sum."""
    if weight.dim() == 2 and is_constant(weight) and is_constant(bias):
        return NotImplemented
    product = x @ weight.t()
    return product if bias is None else product + bias


@expands(aten.addmm.default)
def addmm_of_tensors(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    if is_constant(y) and is_constant(bias) and bias.dim() == 1 and alpha > 0:
        return NotImplemented
    return (x @ y) * alpha + bias * beta if (alpha, beta) != (1, 1) else x @ y + bias


expands(aten.dot)(lambda x, y: (x[None] @ y[:, None]).reshape(()))
expands(aten.mv)(lambda x, y: (x @ y[:, None]).squeeze(1))
