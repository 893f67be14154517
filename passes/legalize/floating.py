"""Dividing by a sum, or by its root, to 15 bits whatever the size of the sum.

Each row's sum is split into a mantissa and an exponent with CLZ, so that a small row is as
accurate as a large one. These operations run once a row, and cost little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize import tables
from torch_ethosu.passes.legalize.grid import Grid
from torch_ethosu.passes.legalize.tensors import Pending, Quantized, Real

_MANTISSAS = tables.all_codes(DType.INT16).astype(np.float64)


def sum_axes(x: Value, axes: Sequence[int]) -> Value:
    for axis in sorted(axes, reverse=True):
        x = ops.REDUCE_SUM(x, axis=axis) if x.shape[axis] > 1 else x
    return x


def shifted_down(x: Value, bits: int) -> Value:
    """As a RESCALE, which Vela fuses into the operation that made ``x``."""
    return build.rescale(x, DType.INT32, 2.0**-bits)


def mantissa_of(total: Value, spare: Value) -> Value:
    """The top 15 bits of ``total << spare``."""
    return build.rescale(ops.LOGICAL_LEFT_SHIFT(total, spare), DType.INT16, 2.0**-16)


def spare_bits(total: Value) -> Value:
    """How far a positive int32 can be shifted left."""
    return build.binary(ops.SUB, ops.CLZ(total), 1)


def reciprocal(total: Value, numerator: int, least: int, target: Target) -> Value:
    """``numerator / total`` as int32. No total is below ``least``, and the numerator is large."""
    if not target.is_u55:
        return ops.INTDIV(build.scalar(numerator, total), total)
    spare = spare_bits(total)
    # numerator / total = table * 2**(spare - 30) with table = numerator / 2**16 * 2**14 / mantissa
    entries = numerator / 4 / np.maximum(_MANTISSAS, 2**14)
    table = tables.from_int16(mantissa_of(total, spare), entries)
    most = 31 - least.bit_length()
    lifted = build.widen(table, factor=2.0 ** (most - 14))
    return ops.ARITHMETIC_RIGHT_SHIFT(lifted, ops.SUB(build.scalar(most, spare), spare))


def divided(x: Value, scale: float, total: Value, least: int, bound: float, target: Target) -> Real:
    """``x * scale / total`` for int32 tensors."""

    def finish(grid: Grid) -> Value:
        # The output's scale goes into the reciprocal: the U55 can only shift a 32-bit product.
        fraction, exponent = math.frexp(scale / grid.scale)
        inverse = reciprocal(total, int(fraction * 2**31) - 2**16, least, target)
        shift = 31 - exponent
        product = build.binary(ops.MUL, x, inverse, shift=min(max(shift, 0), 31))
        rest = 2.0 ** (product.shift - shift)
        return build.rescale(product, grid.dtype, rest, 0, grid.zero_point)

    return Pending(x.shape, (-bound, bound), finish)


def over_root_mean_square(x: Quantized, axes: Sequence[int], eps: float) -> Quantized:
    """``x / sqrt(mean(x**2) + eps)``, from 16 bits to 16 bits."""
    count = math.prod(x.shape[axis] for axis in axes)
    epsilon = eps * count / x.grid.scale**2
    largest = count * 2.0**30 + epsilon
    dropped = 2 * max(0, math.ceil((math.log2(largest) - 30.9) / 2))
    squares = shifted_down(ops.MUL(x.centred(), x.centred()), dropped)
    total = build.binary(ops.ADD, sum_axes(squares, axes), max(1, round(epsilon / 2**dropped)))

    # total = mantissa * 2**(16 - 2 * half), so the root of the power of two is exact.
    half = build.binary(ops.ARITHMETIC_RIGHT_SHIFT, build.binary(ops.SUB, ops.CLZ(total), 2), 1)
    mantissa = mantissa_of(total, ops.ADD(half, half))
    root = tables.from_int16(mantissa, 32767 * np.sqrt(2**13 / np.maximum(_MANTISSAS, 2**13)))
    product = ops.MUL(x.centred(), build.widen(root))

    # x / sqrt(sum of squares) = product * 2**half / (32767 * 2**14.5 * 2**(dropped / 2))
    shift = ops.SUB(build.scalar(15 + dropped // 2, half), half)
    codes = build.rescale(ops.ARITHMETIC_RIGHT_SHIFT(product, shift), DType.INT16)
    return Quantized(codes, Grid(DType.INT16, math.sqrt(2 * count) / 32767))
