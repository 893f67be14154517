"""Reductions, and what is built on them: softmax, norms and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Op, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import plain
from torch_ethosu.passes.legalize.float_rules.arithmetic import (
    as_mask,
    divided,
    scaled,
)
from torch_ethosu.passes.legalize.plain import BOOL, FLOAT, Plain, apply
from torch_ethosu.passes.legalize.registry import Context, lowers_in_float
from torch_ethosu.passes.legalize.rules.reduce import Dims, axes_of
from torch_ethosu.passes.legalize.tensors import Real, max_magnitude


def _reduced(op: Op, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = op(x, axis=axis) if x.shape[axis] > 1 else x
    return x


def _mean(x: Value, axes: Sequence[int]) -> Value:
    return scaled(_reduced(ops.REDUCE_SUM, x, axes), 1 / math.prod(x.shape[a] for a in axes))


def _as_sum(context: Context, x: Real, total: Value, count: int) -> Real | Value:
    """Returns a sum of ``count`` terms, which for integers must be exact in float32."""
    if not context.is_integer:
        return total
    most = max_magnitude(x) * count
    plain.check_exact(most)
    return Plain.of(total, torch.int32, (-most, most))


@lowers_in_float(aten.sum.dim_IntList)
def total(context: Context, x: Real, dims: Dims = None, *_: Any, **__: Any) -> Real | Value:
    axes = axes_of(x.rank, dims)
    count = math.prod(x.shape[axis] for axis in axes)
    return _as_sum(context, x, _reduced(ops.REDUCE_SUM, x.to(FLOAT), axes), count)


@lowers_in_float(aten.mean.dim, aten.mean.default)
def mean(context: Context, x: Real, dims: Dims = None, *_: Any, **__: Any) -> Value:
    axes = axes_of(x.rank, dims)
    count = build.const(math.prod(x.shape[axis] for axis in axes), DType.FP32)
    return divided(context, _reduced(ops.REDUCE_SUM, x.to(FLOAT), axes), count)


@lowers_in_float(aten.cumsum.default)
def cumsum(context: Context, x: Real, dim: int, **_: Any) -> Real | Value:
    """Lowers ``cumsum`` to log2(n) additions of a shifted copy."""
    sums, length = x.to(FLOAT), x.shape[dim] if x.rank else 1
    for power in range((length - 1).bit_length()):
        sums = ops.ADD(sums, build.pad_axis(sums, dim % x.rank, 1 << power, -(1 << power)))
    return _as_sum(context, x, sums, length)


@lowers_in_float(aten.amax, aten.amin)
def extreme(context: Context, x: Real, dims: Dims = None, *_: Any) -> Real:
    op = ops.REDUCE_MAX if context.op is aten.amax.default else ops.REDUCE_MIN
    return Plain.of(_reduced(op, plain.exactly(x), axes_of(x.rank, dims)), context.dtype, x.bounds)


@lowers_in_float(aten.any.default, aten.any.dim, aten.any.dims)
def any_(_: Context, x: Real, dims: Dims = None, *__: Any) -> Real:
    return as_mask(
        _reduced(ops.REDUCE_ANY, x.to(BOOL), [] if dims == [] else axes_of(x.rank, dims))
    )


@lowers_in_float(aten.argmax, aten.argmin)
def arg_extreme(context: Context, x: Real, dim: int | None, *_: Any) -> Real:
    """Lowers ``argmax`` and ``argmin`` to ARGMAX. The first wins, and NaN before any number."""
    value = plain.exactly(x)
    if dim is None or not x.rank:
        value, dim = build.reshape(value, (-1,)), 0
    value = value if context.op is aten.argmax.default else ops.NEGATE(value)
    places = ops.ARGMAX(value, axis=dim % value.rank)
    return Plain.of(places, torch.int32, (0, value.shape[dim] - 1))


@lowers_in_float(aten._softmax, aten._log_softmax)
def softmax(context: Context, x: Real, dim: int, _: bool) -> Value:
    """Lowers a softmax or its logarithm. Taking off the maximum keeps EXP from overflowing."""
    scores = build.with_rank(x.to(FLOAT), max(x.rank, 1))
    axes = [dim % scores.rank]
    scores = ops.SUB(scores, _reduced(ops.REDUCE_MAX, scores, axes))
    exp = ops.EXP(scores)
    row_sum = _reduced(ops.REDUCE_SUM, exp, axes)
    if context.op is aten._softmax.default:
        return ops.MUL(exp, ops.RECIPROCAL(row_sum))
    return ops.SUB(scores, ops.LOG(row_sum))


def _standardised(x: Value, length: int, eps: float) -> Value:
    """Gives each run of ``length`` elements a mean of zero and a variance of one."""
    rows = build.reshape(x, (-1, length))
    # Twice, as the rounding of a large mean would be magnified where the variance is small.
    for _ in range(2):
        rows = ops.SUB(rows, _mean(rows, [1]))
    variance = _mean(ops.MUL(rows, rows), [1])
    return build.reshape(ops.MUL(rows, ops.RSQRT(apply(ops.ADD, variance, eps))), x.shape)


def _with_affine(x: Value, weight: Real | None, bias: Real | None, shape: Sequence[int]) -> Value:
    for op, operand in ((ops.MUL, weight), (ops.ADD, bias)):
        x = x if operand is None else apply(op, x, build.reshape(operand.to(FLOAT), shape))
    return x


def _per_channel(x: Real) -> tuple[int, ...]:
    return (-1, *[1] * (x.rank - 2))


@lowers_in_float(aten.native_layer_norm)
def layer_norm(_: Context, x: Real, shape: Sequence[int], *rest: Any) -> list[Value]:
    weight, bias, eps = rest
    return [_with_affine(_standardised(x.to(FLOAT), math.prod(shape), eps), weight, bias, shape)]


@lowers_in_float(aten.native_group_norm)
def group_norm(_: Context, x: Real, weight: Real | None, bias: Real | None, *rest: Any) -> Any:
    __, channels, places, groups, eps = rest
    rows = _standardised(x.to(FLOAT), channels // groups * places, eps)
    return [_with_affine(rows, weight, bias, _per_channel(x))]


@lowers_in_float(aten._native_batch_norm_legit_no_training)
def frozen_batch_norm(
    _: Context, x: Real, weight: Real | None, bias: Real | None, *rest: Any
) -> Any:
    """Lowers a batch norm with running statistics."""
    shape = _per_channel(x)
    average, variance = (build.reshape(each.to(FLOAT), shape) for each in rest[:2])
    gain = _with_affine(ops.RSQRT(apply(ops.ADD, variance, rest[-1])), weight, None, shape)
    return [
        _with_affine(apply(ops.MUL, apply(ops.SUB, x.to(FLOAT), average), gain), None, bias, shape)
    ]


@lowers_in_float(aten.batch_norm)
def batch_norm(context: Context, x: Real, *rest: Any) -> Value:
    """Lowers a batch norm in eval mode as ``frozen_batch_norm``."""
    *tensors, training, _, eps, _ = rest
    if training:
        raise Unsupported(Reason.ARGUMENTS, "it is in training mode")
    return frozen_batch_norm(context, x, *tensors, eps)[0]


def _product(x: Real, y: Real) -> Value:
    return ops.MATMUL(*(build.with_rank(each.to(FLOAT), 3) for each in (x, y)))


@lowers_in_float(aten.mm.default, aten.bmm.default)
def matmul(context: Context, x: Real, y: Real) -> Real | Value:
    product = _product(x, y)
    if context.is_integer:
        return _as_sum(context, x, product, x.shape[-1] * int(max_magnitude(y)))
    return product


@lowers_in_float(aten.addmm.default)
def addmm(
    context: Context, bias: Real | None, x: Real, y: Real, beta: float = 1, alpha: float = 1
) -> Value:
    """Lowers ``addmm`` to MATMUL and ADD. With a ``beta`` of 0, PyTorch ignores the bias."""
    if context.is_integer:
        raise Unsupported(Reason.DATA_TYPE, "it multiplies integer matrices")
    product = scaled(_product(x, y), alpha)
    return apply(ops.ADD, product, scaled(bias.to(FLOAT), beta)) if bias and beta else product


@lowers_in_float(aten.linear)
def linear(context: Context, x: Real, weight: Real, bias: Real | None) -> Value:
    rows = x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))
    columns = weight.reshape((math.prod(weight.shape[:-1]), x.shape[-1])).permute((1, 0))
    return addmm(context, bias, rows, columns)
