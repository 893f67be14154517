"""Dividing by a sum, or by its root, to 15 bits whatever the size of the sum.

Each row's sum is split into a mantissa and an exponent with CLZ, so that a small row is as
accurate as a large one. These operations run once a row, and cost little.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import INT16_TABLE_STEP, MAX_MUL_SHIFT, Target
from torch_ethosu.passes.legalize import tables
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import Deferred, Quantized, Real, accumulated

_MANTISSAS = tables.all_values(DType.INT16).astype(np.float64)
_FEW_DIVISIONS = 32  # the U85 divides in one command, but takes 33 cycles for each element
_SHORT_SPAN = 16


def sum_axes(x: Value, axes: Sequence[int]) -> Value:
    """Sums an int32 value over the axes, and keeps them."""
    for axis in sorted(axes, reverse=True):
        x = ops.REDUCE_SUM(x, axis=axis) if x.shape[axis] > 1 else x
    return x


def shifted_down(x: Value, bits: int) -> Value:
    """Returns ``x / 2**bits`` as a RESCALE, which Vela fuses into the producer of ``x``."""
    return build.rescale(x, DType.INT32, 2.0**-bits)


def mantissa_of(total: Value, spare: Value) -> Value:
    """Returns the top 15 bits of ``total << spare``."""
    return build.rescale(ops.LOGICAL_LEFT_SHIFT(total, spare), DType.INT16, 2.0**-16)


def spare_bits(total: Value) -> Value:
    """Returns how far a positive int32 can be shifted left."""
    return build.binary(ops.SUB, ops.CLZ(total), 1)


def reciprocal(total: Value, numerator: int, least: int, target: Target) -> Value:
    """Returns ``numerator / total`` as int32, to 13 bits or more. No total is below ``least``."""
    if target.has_int_divide and total.size <= _FEW_DIVISIONS:
        return ops.INTDIV(build.scalar(numerator, total), total)
    spare, most, unused = spare_bits(total), 31 - least.bit_length(), 31 - numerator.bit_length()
    # total = mantissa * 2**(16 - spare), so the quotient is entry * 2**(spare - 14 - unused).
    entries = np.minimum((numerator << unused) / 4 / np.maximum(_MANTISSAS, 2**14), 32767)
    table = tables.from_int16(mantissa_of(total, spare), entries)
    lift = max(most - 14 - unused, 0)
    shift = ops.SUB(build.scalar(14 + unused + lift, spare), spare)
    return ops.ARITHMETIC_RIGHT_SHIFT(build.widen(table, factor=2.0**lift), shift)


def short_reciprocal(total: Value, least: int, most: int, target: Target) -> Quantized:
    """Returns ``least / total`` in 16 bits, by one lookup table if the span is short enough."""
    qparams = QParams(DType.INT16, 1 / 32767)
    if most > _SHORT_SPAN * least:
        return Quantized(
            build.rescale(reciprocal(total, 32767 * least, least, target), DType.INT16), qparams
        )
    one = 2 ** math.floor(math.log2(32767 * least / most))  # on a knot, where the curve is sharpest
    spread = build.rescale(total, DType.INT16, one / least)
    knots = np.maximum(np.arange(-256, 257) * INT16_TABLE_STEP, one)
    return Quantized(tables.interpolated(spread, 32767 * one / knots), qparams)


def divided(x: Value, scale: float, total: Value, least: int, bound: float, target: Target) -> Real:
    """Returns ``x * scale / total`` for int32 tensors. Its magnitude is at most ``bound``."""

    def finish(qparams: QParams) -> Value:
        # The output's scale goes into the reciprocal: the U55 can only shift a 32-bit product.
        fraction, exponent = math.frexp(scale / qparams.scale)
        inverse = reciprocal(total, int(fraction * 2**31), least, target)
        shift = 31 - exponent
        product = build.binary(ops.MUL, x, inverse, shift=min(max(shift, 0), MAX_MUL_SHIFT))
        rest = 2.0 ** (product.shift - shift)
        return build.rescale(product, qparams.dtype, rest, 0, qparams.zero_point)

    return Deferred(x.shape, (-bound, bound), finish)


def over_root_mean_square(x: Quantized, axes: Sequence[int], eps: float) -> Real:
    """Returns ``x / sqrt(mean(x**2) + eps)``, for 16-bit ``x``."""
    count = math.prod(x.shape[axis] for axis in axes)
    epsilon = eps * count / x.qparams.scale**2
    dropped = 2 * max(0, math.ceil((math.log2(count * 2.0**30 + epsilon) - 30.9) / 2))
    squares = shifted_down(ops.MUL(x.centred(), x.centred()), dropped)
    total = build.binary(ops.ADD, sum_axes(squares, axes), max(4, round(epsilon / 2**dropped)))

    # total = mantissa * 2**(16 - 2 * half), so the root of the power of two is exact.
    half = build.binary(ops.ARITHMETIC_RIGHT_SHIFT, build.binary(ops.SUB, ops.CLZ(total), 2), 1)
    mantissa = mantissa_of(total, ops.ADD(half, half))
    root = tables.from_int16(mantissa, 32767 * np.sqrt(2**13 / np.maximum(_MANTISSAS, 2**13)))
    power = build.rescale(ops.LOGICAL_LEFT_SHIFT(build.scalar(1, half), half), DType.INT16)

    # Two 16-bit products cost less than one of 32 bits and its shift. The first brings every row
    # to the same size, and the second gives it unit length.
    level = build.rescale(
        ops.MUL(x.centred(), build.widen(power)), DType.INT16, 2.0 ** -(dropped // 2 + 1)
    )
    extent = math.sqrt(count)
    product = ops.MUL(build.widen(level), build.widen(root))
    return accumulated(product, extent / (32767 * 2**13.5), (-extent, extent))
