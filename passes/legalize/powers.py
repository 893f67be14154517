"""Sums of squares in 32 bits, on their way into a root or a logarithm.

A level that varies by 60 dB makes a power vary by 2**20, which 16 bits cannot hold. The quantizer
leaves such tensors without a quantize node, and marks their operators (``dynamic_range.py``).

A lookup table takes only 16 bits, so it reads a power in a floating-point format: 5 bits of
exponent and 11 of mantissa. Each octave then has 16 of the table's segments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.legalize.qparams import Bounds, QParams
from torch_ethosu.passes.legalize.reciprocal import shifted_down, spare_bits, sum_axes
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Quantized,
    Real,
    Rearrangement,
    max_magnitude,
)
from torch_ethosu.passes.legalize.unary import FloatingPoint, Lookup

#: Operators that sum products with constant weights. They keep a power positive if those are.
WEIGHTED_SUMS = (aten.linear.default, aten.mm.default, aten.bmm.default)
_OCTAVE = 1 << 11
_LARGEST = 1 << 29  # of a power's integers: TOSA leaves a RESCALE to larger ones undefined
_LOW_BITS = 15


def _bits_over(largest: float) -> int:
    """Returns by how many bits an integer is above ``_LARGEST``, or below it if negative."""
    return math.ceil(math.log2(largest / _LARGEST) - 1e-9)


def _as_floating_point(x: Value) -> Value:
    """Encodes ``x + 1 = mantissa * 2**exponent`` as ``(exponent + mantissa - 17) * _OCTAVE``."""
    positive = build.binary(ops.ADD, x, 1)
    spare = spare_bits(positive)
    mantissa = shifted_down(ops.LOGICAL_LEFT_SHIFT(positive, spare), 30 - 11)
    exponent = build.binary(ops.MUL, ops.SUB(build.scalar(30 - 17, spare), spare), _OCTAVE)
    return build.rescale(ops.ADD(mantissa, exponent), DType.INT16)


class Power(Lookup):
    """A non-negative tensor that is ``value * scale`` in int32, and at most ``largest``.

    It is a lookup table on its own encoding, so any unary functions of it fuse into that table.
    """

    def __init__(self, value: Value, scale: float, largest: float) -> None:
        self.value, self.scale, self.largest = value, scale, largest
        encoded = FloatingPoint(_as_floating_point(value), QParams(DType.INT16))
        super().__init__(encoded, self._decoded, value.shape)

    def _decoded(self, encoded: torch.Tensor) -> torch.Tensor:
        octaves = encoded.double() / _OCTAVE + 16
        exponent = octaves.floor()
        return (((octaves - exponent + 1) * exponent.exp2() - 1) * self.scale).float()

    @property
    def bounds(self) -> Bounds:
        return 0.0, self.largest

    def rearranged(self, rearrange: Rearrangement) -> Power:
        return Power(rearrange(self.value), self.scale, self.largest)

    def with_room_for(self, terms: int) -> tuple[Value, float]:
        """Returns a value and a scale with which this many such terms can be added up."""
        dropped = max(0, _bits_over(terms * self.largest / self.scale))
        return shifted_down(self.value, dropped), self.scale * 2**dropped


def _square(x: Real) -> Power:
    x = x.materialized()
    dropped = 2 if x.dtype is DType.INT16 else 0
    value = shifted_down(ops.MUL(x.centred(), x.centred()), dropped)
    return Power(value, x.qparams.scale**2 * 2**dropped, max_magnitude(x) ** 2)


def _add(x: Power, y: Power) -> Power:
    largest = x.largest + y.largest
    scale = max(x.scale, y.scale)
    shift = _bits_over(largest / scale)
    scale *= 2.0 ** (max(shift, 0) if x.scale == y.scale else shift)
    terms = (build.rescale(each.value, DType.INT32, each.scale / scale) for each in (x, y))
    return Power(build.binary(ops.ADD, *terms), scale, largest)


def _sum(x: Power, dims: Any, mean: bool) -> Power:
    axes = sorted({dim % x.rank for dim in dims or range(x.rank)}) if x.rank else []
    count = math.prod(x.shape[axis] for axis in axes)
    terms, scale = x.with_room_for(count)
    if mean:
        return Power(sum_axes(terms, axes), scale / count, x.largest)
    return Power(sum_axes(terms, axes), scale, x.largest * count)


def _weighted_sum(x: Real, apply: Callable[[Real], Real]) -> Power:
    """Applies a layer with non-negative weights. A power goes through it as two 16-bit halves."""
    halves = [x]
    if isinstance(x, Power):
        high = build.rescale(x.value, DType.INT16, 2.0**-_LOW_BITS)
        low = ops.SUB(x.value, build.binary(ops.MUL, build.widen(high), 1 << _LOW_BITS))
        halves = [
            Quantized(high, QParams(DType.INT16, x.scale * 2**_LOW_BITS)),
            Quantized(build.rescale(low, DType.INT16), QParams(DType.INT16, x.scale)),
        ]
    results = [apply(half) for half in halves]
    largest = max_magnitude(results[0]) or 1.0
    qparams = QParams(DType.INT32, largest / _LARGEST)
    total = results[0].to(qparams)
    for result in results[1:]:
        total = ops.ADD(total, result.to(qparams))
    # Rounding can leave a sum just below zero.
    return Power(build.binary(ops.MAXIMUM, total, 0), qparams.scale, largest)


def lower_power(op: Any, args: Any, apply_rule: Callable[..., Real]) -> Power | None:
    """Lowers an operator that the quantizer has marked, or returns None to leave it to its rule.

    ``apply_rule`` takes arguments like ``args``, and lowers the operator on them in the usual way.
    """
    varying = [x for x in args if isinstance(x, Real) and not isinstance(x, Const)]
    numbers = [x.data.item() for x in args if isinstance(x, Const) and x.is_scalar]
    x, all_powers = varying[0], all(isinstance(each, Power) for each in varying)
    if op is aten.square.default or (op is aten.pow.Tensor_Tensor and numbers == [2]):
        return _square(x)
    if op is aten.mul.Tensor and len(varying) == 2 and x is varying[1]:
        return _square(x)
    if op in WEIGHTED_SUMS and len(varying) == 1:
        return _weighted_sum(x, lambda half: apply_rule(*(half if a is x else a for a in args)))
    if not (all_powers and isinstance(x, Power)):
        return None
    if op is aten.add.Tensor and len(varying) == 2:
        return _add(*args)
    if op in (aten.mul.Tensor, aten.div.Tensor) and numbers:
        factor = numbers[0] if op is aten.mul.Tensor else 1 / numbers[0]
        return Power(x.value, x.scale * factor, x.largest * factor)
    if op in (aten.sum.dim_IntList, aten.mean.dim, aten.mean.default):
        return _sum(x, args[1] if len(args) > 1 else None, mean=op is not aten.sum.dim_IntList)
    return None
