"""Linear layers and matrix products."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import MAX_MATMUL_DEPTH, Target
from torch_ethosu.passes.legalize import arithmetic, byte_rows, reciprocal
from torch_ethosu.passes.legalize.registry import Context, expands, is_constant, lowers
from torch_ethosu.passes.legalize.rules.softmax import Softmax
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Deferred,
    Quantized,
    Real,
    accumulated,
    concatenated,
    max_magnitude,
)
from torch_ethosu.passes.legalize.unary import affine
from torch_ethosu.passes.legalize.weighted import project

_RADIX = 258  # with 256, the high byte of the largest values would saturate
_MAX_CONSTANT_BATCHES = 16
_SHORT_ROW = 256  # an int16 sum of this many weighted values keeps 8 bits for each


def _bytes_of(x: Value) -> tuple[Value, Value]:
    """Splits int16 into two int8 values, so that it equals ``_RADIX * high + low``."""
    high = build.rescale(x, DType.INT8, 1 / _RADIX)
    restored = build.rescale(high, DType.INT16, _RADIX)
    return high, build.rescale(ops.SUB(build.widen(x), build.widen(restored)), DType.INT8)


def _product(x: Quantized, y: Quantized, target: Target) -> tuple[Value, float]:
    """Returns the accumulator of a batched matrix product, and its scale."""
    scale, length = x.qparams.scale * y.qparams.scale, x.shape[2]
    if length > MAX_MATMUL_DEPTH:
        raise Unsupported(
            Reason.SIZE_LIMIT, f"it sums {length} products, and the limit is {MAX_MATMUL_DEPTH}"
        )
    if x.dtype is DType.INT8 or target.has_int16_matmul:
        return ops.MATMUL(
            x.value, y.value, a_zp=x.qparams.zero_point, b_zp=y.qparams.zero_point
        ), scale
    # The U55 multiplies only 8-bit matrices. The product of the low bytes is below our rounding.
    (x_high, x_low), (y_high, y_low) = _bytes_of(x.value), _bytes_of(y.value)
    dropped = max(0, length.bit_length() - 8)
    coarse = build.binary(ops.MUL, ops.MATMUL(x_high, y_high), _RADIX, shift=dropped)
    fine = ops.ADD(ops.MATMUL(x_high, y_low), ops.MATMUL(x_low, y_high))
    return ops.ADD(coarse, reciprocal.shifted_down(fine, dropped)), scale * _RADIX * 2**dropped


def _weighted_average(context: Context, weights: Softmax, values: Real) -> Real:
    """Returns ``softmax(scores) @ values``.

    It divides by each row's sum last, so that the exponentials keep their whole range.
    """
    exp = weights.exponentials(values.dtype)
    total, scale = _product(exp, values.materialized(), context.target)
    row_sum, one = ops.REDUCE_SUM(exp.centred(), axis=2), round(1 / exp.qparams.scale)
    length, extent = exp.shape[2], max_magnitude(values)
    if values.dtype is DType.INT8 and length <= _SHORT_ROW:
        sums = accumulated(total, scale, (-extent * length, extent * length))
        mean = arithmetic.multiply(
            sums, reciprocal.short_reciprocal(row_sum, one, one * length, context.target)
        )
        return Deferred(mean.shape, (-extent, extent), mean.to)
    if total.dtype is DType.INT48:
        dropped = length.bit_length()
        total, scale = reciprocal.shifted_down(total, dropped), scale * 2**dropped
    return reciprocal.divided(total, scale * one, row_sum, one, extent, context.target)


@lowers(aten.bmm.default, weights=lambda _: {0: 1, 1: 2})
def bmm(context: Context, x: Real, y: Real) -> Real:
    """Lowers a batched product to 1x1 convolutions if one side is constant, and else to MATMUL."""
    if context.is_integer:
        raise Unsupported(Reason.DATA_TYPE, "it multiplies integer matrices")
    if isinstance(x, Const):
        return bmm(context, y.permute((0, 2, 1)), x.permute((0, 2, 1))).permute((0, 2, 1))
    if isinstance(y, Const):
        matrices = [
            y.narrow(0, i, 1).reshape(y.shape[1:]).permute((1, 0)) for i in range(y.shape[0])
        ]
        if (y.tensor == y.tensor[0]).all():
            return project(x, matrices[0])
        if len(matrices) <= _MAX_CONSTANT_BATCHES:
            rows = x.materialized()
            return concatenated(
                [project(rows.narrow(0, i, 1), m) for i, m in enumerate(matrices)], 0
            )
    elif isinstance(x, Softmax) and x.axis == 2:
        return _weighted_average(context, x, y)
    narrow = all(each.dtype is DType.INT8 for each in (x, y) if not isinstance(each, Const))
    dtype = DType.INT8 if narrow else DType.INT16
    extent = max_magnitude(x) * max_magnitude(y) * x.shape[2]
    return accumulated(
        *_product(x.materialized(dtype), y.materialized(dtype), context.target), (-extent, extent)
    )


@lowers(aten.mm.default, weights=lambda _: {0: 0, 1: 1})
def mm(context: Context, x: Real, y: Real) -> Real:
    """Lowers a matrix product as a batch of one."""
    product = bmm(context, x.reshape((1, *x.shape)), y.reshape((1, *y.shape)))
    return product.reshape(product.shape[1:])


@lowers(aten.addmm.default, weights=lambda _: {1: 0, 2: 1})
def addmm(
    context: Context, bias: Real, x: Real, y: Real, beta: float = 1, alpha: float = 1
) -> Real:
    """Lowers ``addmm`` to one convolution if the matrix and bias are constant, else to ``mm`` and
    add.
    """
    if isinstance(y, Const) and isinstance(bias, Const) and alpha > 0 and not isinstance(x, Const):
        offsets = bias.compact()
        if offsets.tensor.numel() == (offsets.shape or (1,))[-1]:
            weights, offset = y.permute((1, 0)), offsets.data * beta / alpha
            result = byte_rows.project(context, x, weights, offset)
            return result if alpha == 1 else affine(result, alpha)
    if isinstance(x, Const) and isinstance(y, Const):
        return affine(bias, beta, alpha * (x.data @ y.data)).expand(context.shape)
    return arithmetic.add(affine(mm(context, x, y), alpha), affine(bias, beta))


@lowers(aten.linear, weights=lambda _: {1: 0})
def linear(context: Context, x: Real, weight: Const, bias: Const | None) -> Real:
    """Lowers a linear layer to a 1x1 convolution."""
    return byte_rows.project(context, x, weight, 0.0 if bias is None else bias.data)


@expands(aten.linear)
def linear_of_tensors(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """Decomposes a linear layer whose weight or bias is not constant into a product and a sum."""
    if weight.dim() == 2 and is_constant(weight) and is_constant(bias):
        return NotImplemented
    product = x @ weight.t()
    return product if bias is None else product + bias


@expands(aten.addmm.default)
def addmm_of_tensors(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Any:
    """Decomposes an ``addmm`` that is not a linear layer into a product and a sum."""
    if is_constant(y) and is_constant(bias) and bias.dim() == 1 and alpha > 0:
        return NotImplemented
    return (x @ y) * alpha + bias * beta if (alpha, beta) != (1, 1) else x @ y + bias


expands(aten.dot)(lambda x, y: (x[None] @ y[:, None]).reshape(()))
expands(aten.mv)(lambda x, y: (x @ y[:, None]).squeeze(1))
