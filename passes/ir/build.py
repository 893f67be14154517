"""Helpers that build IR values. Where an operator would do nothing, they return its operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_ethosu.passes.ir import ops
from torch_ethosu.passes.ir.graph import DType, Op, Shape, Value, require


def const(data: Any, dtype: DType) -> Value:
    """Returns a CONST. Raises ``InvalidGraph`` if the data does not fit the type."""
    data = np.asarray(data)
    if data.dtype != dtype.numpy and data.size and dtype is not DType.FP32:
        require(dtype.min <= data.min() and data.max() <= dtype.max, f"constant exceeds {dtype}")
    return ops.CONST(data=data.astype(dtype.numpy, copy=False), dtype=dtype)


def scalar(number: float, like: Value, dtype: DType | None = None) -> Value:
    """Returns a constant of one element that broadcasts against ``like``."""
    return const(np.full((1,) * like.rank, number), dtype or like.dtype)


def replaced(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """Returns ``shape`` with one axis replaced by any number of others."""
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """Returns the numbers of elements before, along and after an axis."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def inverse(perm: Sequence[int]) -> Shape:
    """Returns the permutation that undoes ``perm``."""
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """Reshapes ``x``. One size may be -1. Folds a constant, and merges with a reshape before."""
    shape = tuple(int(n) if n != -1 else x.size // -math.prod(shape) for n in shape)
    if x.op is ops.CONST:
        return const(x.data.reshape(shape), x.dtype)
    source = x.inputs[0] if x.op is ops.RESHAPE and shape != x.shape else x
    return source if shape == source.shape else ops.RESHAPE(source, shape=shape)


def with_rank(x: Value, rank: int) -> Value:
    """Adds leading axes of size one up to this rank."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Value, perm: Sequence[int]) -> Value:
    perm = tuple(int(axis) % x.rank for axis in perm)
    if x.op is ops.CONST:
        return const(x.data.transpose(perm), x.dtype)
    return x if perm == tuple(range(x.rank)) else ops.TRANSPOSE(x, perm=perm)


def move_axis(x: Value, source: int, destination: int) -> Value:
    perm = [axis for axis in range(x.rank) if axis != source % x.rank]
    perm.insert(destination % x.rank, source % x.rank)
    return transpose(x, perm)


def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    """Slices one axis, as ``torch.narrow`` does."""
    if (start, length) == (0, x.shape[axis]):
        return x
    begin = replaced((0,) * x.rank, axis, start)
    return ops.SLICE(x, start=begin, shape=replaced(x.shape, axis, length))


def pad_axis(x: Value, axis: int, before: int, after: int, fill: float = 0) -> Value:
    """Pads one axis, or crops it where an amount is negative."""
    if before > 0 or after > 0:
        amounts = [replaced((0,) * x.rank, axis, max(n, 0)) for n in (before, after)]
        x = ops.PAD(x, before=amounts[0], after=amounts[1], fill=fill)
    return narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else ops.CONCAT(*parts, axis=axis % parts[0].rank)


def take(x: Value, axis: int, indices: Any) -> Value:
    """Picks constant indices along an axis, by a slice if they are consecutive."""
    picked = tuple(np.asarray(indices).ravel().tolist())
    if picked == tuple(range(picked[0], picked[0] + len(picked))):
        return narrow(x, axis, picked[0], len(picked))
    return ops.TAKE(x, axis=axis % x.rank, indices=picked)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    x = with_rank(x, len(shape))
    multiples = tuple(want // have for want, have in zip(shape, x.shape, strict=True))
    return x if x.shape == tuple(shape) else ops.TILE(x, multiples=multiples)


def binary(op: Op, a: Value, b: Value | float, **attrs: Any) -> Value:
    """Builds an elementwise operator on operands of any rank, or on a tensor and a number."""
    b = b if isinstance(b, Value) else scalar(b, a)
    rank = max(a.rank, b.rank)
    return op(with_rank(a, rank), with_rank(b, rank), **attrs)


def clamp(x: Value, low: float, high: float) -> Value:
    """Clamps ``x``. For int32, which CLAMP does not take, it uses MAXIMUM and MINIMUM."""
    number = float if x.dtype is DType.FP32 else int
    low, high = (number(min(max(bound, x.dtype.min), x.dtype.max)) for bound in (low, high))
    if x.dtype is DType.INT32:
        x = binary(ops.MAXIMUM, x, low) if low > x.dtype.min else x
        return binary(ops.MINIMUM, x, high) if high < x.dtype.max else x
    return x if (low, high) == (x.dtype.min, x.dtype.max) else ops.CLAMP(x, low=low, high=high)


def fixed_point(factor: Any, bits: int = 31) -> tuple[Shape, Shape]:
    """Returns multipliers and shifts such that each factor is about multiplier / 2**shift."""
    factor = np.minimum(np.asarray(factor, np.float64).ravel(), 2.0 ** (bits - 3))
    shift = np.clip(bits - np.frexp(factor)[1], 2, 62)
    multiplier = np.rint(np.ldexp(factor, shift)).astype(np.int64)
    carried = multiplier >> bits
    multiplier, shift = multiplier >> carried, shift - carried
    if (multiplier == multiplier[0]).all() and (shift == shift[0]).all():
        multiplier, shift = multiplier[:1], shift[:1]
    return tuple(multiplier.tolist()), tuple(shift.tolist())


def factors(rescaled: Value) -> np.ndarray:
    """Returns the real numbers that a RESCALE multiplies by: one, or one for each channel."""
    return np.ldexp(np.array(rescaled.multiplier, np.float64), -np.array(rescaled.shift))


def rescale(
    x: Value, dtype: DType, factor: Any = 1.0, input_zp: int = 0, output_zp: int = 0, **attrs: bool
) -> Value:
    """Returns ``(x - input_zp) * factor + output_zp``, rounded once and saturated."""
    multiplier, shift = fixed_point(factor, 15 if x.dtype is DType.INT48 else 31)
    unit = (multiplier, shift) == ((1 << 30,), (30,))
    if unit and x.dtype is dtype and input_zp == output_zp and not attrs:
        return x
    zero_points = {"input_zp": int(input_zp), "output_zp": int(output_zp)}
    return ops.RESCALE(x, dtype=dtype, multiplier=multiplier, shift=shift, **zero_points, **attrs)


def widen(x: Value, zero_point: int = 0, factor: float = 1.0) -> Value:
    """Converts to int32 by a RESCALE, which Vela fuses into its reader, unlike a CAST."""
    return rescale(x, DType.INT32, factor, zero_point)


def accumulate(x: Value, weights: np.ndarray, op: Op = ops.CONV2D, **attrs: Any) -> Value:
    """Returns the accumulator of a convolution with these int8 weights and no bias."""
    channels = len(weights) if op is ops.CONV2D else math.prod(weights.shape[2:])
    bias = const(np.zeros(channels), DType.INT32 if x.dtype is DType.INT8 else DType.INT48)
    return op(x, const(weights, DType.INT8), bias, **attrs)


def exact_convolution(x: Value, weights: np.ndarray, op: Op = ops.CONV2D, **attrs: Any) -> Value:
    """Returns an unscaled convolution in the type of ``x``, to move its elements."""
    return rescale(accumulate(x, weights, op, **attrs), x.dtype)
