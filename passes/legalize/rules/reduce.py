"""Reductions. They keep their axes, so that the optimizer can choose their layout and form."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import U85_ARGMAX_AXIS_LIMIT
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.qparams import INT32, MASK, QParams
from torch_ethosu.passes.legalize.reciprocal import shifted_down, sum_axes
from torch_ethosu.passes.legalize.registry import Context, Role, expands, hint, lowers
from torch_ethosu.passes.legalize.rules.compare import truth
from torch_ethosu.passes.legalize.tensors import Quantized, Real, accumulated, max_magnitude

Dims = Sequence[int] | int | None
#: An argmax folds a very long axis into rows of this length.
_ROW_LENGTH = 256


def axes_of(rank: int, dims: Dims) -> list[int]:
    """Returns a ``dim`` argument as sorted, non-negative axes. None or empty means all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({dim % rank for dim in listed}) if rank else []


def _summable(x: Quantized, count: int) -> tuple[Value, float]:
    """Returns ``x`` as int32 of which ``count`` elements add up without overflow, and its scale."""
    dropped = max(0, count.bit_length() + x.dtype.bits - (31 if x.dtype is DType.INT8 else 32))
    return shifted_down(x.centred(), dropped), x.qparams.scale * 2**dropped


def summed(x: Real, axes: Sequence[int], mean: bool) -> Real:
    """Returns the sum or the mean over the axes, which it keeps."""
    count = math.prod(x.shape[axis] for axis in axes)
    terms, scale = _summable(x.materialized(), count)
    bounds = x.bounds if mean else (x.bounds[0] * count, x.bounds[1] * count)
    return accumulated(sum_axes(terms, axes), scale / count if mean else scale, bounds)


@lowers(aten.sum.dim_IntList, aten.mean.dim, aten.mean.default)
def total(context: Context, x: Real, dims: Dims = None, *_: Any, **__: Any) -> Real:
    """Lowers a sum or mean to REDUCE_SUM in int32."""
    axes = axes_of(x.rank, dims)
    if context.is_integer:
        return Quantized(sum_axes(x.to(INT32), axes), INT32)
    return summed(x, axes, mean=context.op is not aten.sum.dim_IntList)


def _with_integer_terms(op: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """Decomposes a sum with an integer or bool ``dtype``, which applies to each term first."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return NotImplemented
    if dtype is torch.bool:
        return op(x.bool(), *args, dtype=torch.int32) > 0
    return op(x.to(dtype), *args, dtype=dtype) if x.is_floating_point() else NotImplemented


for _op in (aten.sum.dim_IntList, aten.cumsum.default):
    expands(_op)(functools.partial(_with_integer_terms, _op))


@lowers(aten.cumsum.default)
def cumsum(context: Context, x: Real, dim: int, **_: Any) -> Real:
    """Lowers ``cumsum`` to log2(n) exact additions of a shifted copy."""
    length = x.shape[dim] if x.rank else 1
    sums, scale = (x.to(INT32), 1.0) if context.is_integer else _summable(x.materialized(), length)
    for power in range((length - 1).bit_length()):
        sums = ops.ADD(sums, build.pad_axis(sums, dim % x.rank, 1 << power, -(1 << power)))
    extent = max_magnitude(x) * length
    return (
        Quantized(sums, INT32)
        if context.is_integer
        else accumulated(sums, scale, (-extent, extent))
    )


def extreme_along(context: Context, x: Value, axis: int, largest: bool) -> Value:
    """Builds the maximum or minimum along one axis, by halving where the NPU has no reduction."""
    if x.dtype is DType.INT32 and not context.target.has_int32_min_max_reduction:
        while (length := x.shape[axis]) > 1:
            half = (length + 1) // 2
            halves = (build.narrow(x, axis, start, half) for start in (0, length - half))
            x = (ops.MAXIMUM if largest else ops.MINIMUM)(*halves)
    return (ops.REDUCE_MAX if largest else ops.REDUCE_MIN)(x, axis=axis) if x.shape[axis] > 1 else x


@lowers(aten.amax, aten.amin, role=Role.DATA_MOVEMENT)
def extreme(context: Context, x: Real, dims: Dims = None, *_: Any) -> Real:
    """Lowers ``amax`` and ``amin`` to REDUCE_MAX and REDUCE_MIN."""
    largest = context.op is not aten.amin.default
    for axis in axes_of(x.rank, dims):
        x = x.rearranged(functools.partial(extreme_along, context, axis=axis, largest=largest))
    return x


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def any_(context: Context, x: Real, dims: Dims = None, *_: Any) -> Real:
    """Lowers ``any`` to the maximum of a mask."""
    return truth(x) if dims == [] else extreme(context, truth(x).quantized(MASK), dims)


@lowers(aten.argmax, aten.argmin, role=Role.NORM)
def arg_extreme(context: Context, x: Real, dim: int | None, *_: Any) -> Real:
    """Lowers ``argmax`` and ``argmin`` to ARGMAX, or to two maximum reductions.

    Of equal quantized values the first wins, as in PyTorch.
    """
    value = x.materialized().value
    if dim is None or not x.rank:
        value, dim = build.reshape(value, (-1,)), 0
    axis, largest = dim % value.rank, context.op is aten.argmax.default
    length = value.shape[axis]
    has_argmax = context.target.has_general_argmax and length < U85_ARGMAX_AXIS_LIMIT
    if largest and value.dtype is not DType.INT32 and has_argmax:
        return Quantized(ops.ARGMAX(value, axis=axis), INT32)
    axes = [axis]
    if value.dtype is not DType.INT32 and length > DType.INT16.max:
        # The scores then need int32, which a U55 cannot slice along so long an axis.
        worst = value.dtype.min if largest else value.dtype.max
        value = build.pad_axis(value, axis, 0, -length % _ROW_LENGTH, worst)
        length, axes = value.shape[axis], [axis, axis + 1]
        value = build.reshape(value, build.replaced(value.shape, axis, -1, _ROW_LENGTH))

    def extreme_of(data: Value, largest: bool) -> Value:
        for each in axes:
            data = extreme_along(context, data, each, largest)
        return data

    # Each element scores its place on a falling ramp, and falls below zero unless it is the best.
    best = extreme_of(value, largest)
    pair = (value, best) if largest else (best, value)
    if value.dtype is not DType.INT32 and length <= 2**13:
        dtype = DType.INT16
        penalty = build.rescale(ops.SUB(*map(build.widen, pair)), dtype, 2**13)
    else:
        behind = arithmetic.sign_of_difference(*(Quantized(v, QParams(v.dtype)) for v in pair))
        dtype = DType.INT16 if length <= DType.INT16.max else DType.INT32
        penalty = build.rescale(build.clamp(behind, -1, 0), dtype, length)
    ramp = np.arange(length)[::-1].reshape(
        [n if i in axes else 1 for i, n in enumerate(value.shape)]
    )
    scores = build.binary(
        ops.ADD,
        build.widen(penalty),
        build.widen(build.const(ramp, dtype)),
    )
    top = build.widen(extreme_of(build.rescale(scores, dtype), largest=True))
    return Quantized(ops.SUB(build.scalar(length - 1, top), top), INT32)


expands(aten.max.dim)(lambda x, dim, keepdim: (x.amax(dim, keepdim), x.argmax(dim, keepdim)))
expands(aten.min.dim)(lambda x, dim, keepdim: (x.amin(dim, keepdim), x.argmin(dim, keepdim)))
expands(aten.max.default)(lambda x: x.amax())
expands(aten.min.default)(lambda x: x.amin())


@expands(aten.var.correction)
def var(
    x: Tensor, dims: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    """Decomposes a variance into the 16-bit mean square of the differences from the mean."""
    axes = axes_of(x.dim(), dims)
    count = math.prod(x.shape[axis] for axis in axes)
    centred = hint(x - hint(x.mean(axes, keepdim=True), wide=True), wide=True)
    mean_square = hint(centred**2, wide=True).mean(axes, keepdim=keepdim)
    divisor = count - (1 if correction is None else correction)
    if divisor == count:
        return mean_square
    return mean_square * (count / divisor if divisor > 0 else math.nan)


@expands(aten.var_mean.correction)
def var_mean(x: Tensor, dims: Dims = None, **options: Any) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes_of(x.dim(), dims), keepdim=options.get("keepdim", False))
    return var(x, dims, **options), mean


@expands(aten.linalg_vector_norm)
def vector_norm(x: Tensor, order: float, dims: Dims, keepdim: bool, **_: Any) -> Any:
    """Decomposes a vector norm of any order into powers and a reduction."""
    axes = axes_of(x.dim(), dims)
    if order in (math.inf, -math.inf):
        return x.abs().amax(axes, keepdim) if order > 0 else x.abs().amin(axes, keepdim)
    if order in (0, 1):
        return (x.abs() if order else (x != 0).to(x.dtype)).sum(axes, keepdim)
    powers = hint(x**2 if order == 2 else x.abs() ** order, wide=True)
    return hint(powers.sum(axes, keepdim), wide=True) ** (1 / order)


@expands(aten.prod.dim_int)
def prod(x: Tensor, dim: int, keepdim: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Decomposes ``prod`` into log2(n) products of the two halves."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    while (length := x.shape[dim]) > 1:
        half = length // 2
        paired = hint(x.narrow(dim, 0, half) * x.narrow(dim, half, half), wide=True)
        x = (
            hint(torch.cat([paired, x.narrow(dim, length - 1, 1)], dim), wide=True)
            if length % 2
            else paired
        )
    return x if keepdim else x.squeeze(dim)


expands(aten.prod.default)(lambda x, dtype=None: prod(x.flatten(), 0, False, dtype))
