"""Arithmetic, comparisons and casts, on floats, integers and bools."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np
import torch

from torch_ethosu._support.compat import name_of
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, aten
from torch_ethosu.passes.ir import DType, Op, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import plain
from torch_ethosu.passes.legalize.plain import BOOL, FLOAT, HIGH, LOW, Plain, apply, kind_of
from torch_ethosu.passes.legalize.registry import Context, lowers_in_float
from torch_ethosu.passes.legalize.tensors import Const, Real, joint_bounds, max_magnitude

_ZERO = Const(torch.tensor(0))
#: Each comparison's operator, and whether that takes the operands swapped.
_COMPARISONS = {
    "eq": (ops.EQUAL, False),
    "ne": (ops.EQUAL, False),
    "gt": (ops.GREATER, False),
    "ge": (ops.GREATER_EQUAL, False),
    "lt": (ops.GREATER, True),
    "le": (ops.GREATER_EQUAL, True),
}


def as_mask(value: Value) -> Plain:
    return Plain.of(value, torch.bool)


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else apply(ops.MUL, x, factor)


def _split(x: Value) -> tuple[Value, Value]:
    """Splits floats into two parts of 12 bits each, whose products are exact (Veltkamp)."""
    spread = scaled(x, 2**12 + 1)
    high = ops.SUB(spread, ops.SUB(spread, x))
    return high, ops.SUB(x, high)


def corrected(estimate: Value, other: Value, product: Value, slope: Value) -> Value:
    """Returns the estimate after a Newton step towards ``estimate * other == product``.

    TOSA divides and takes roots only through reciprocals, so 41 / 41 is one bit short of 1. That
    matters where the result is rounded or compared. The step's residual is exact (Dekker), so a
    result that float32 can hold comes out exactly.
    """
    rounded_product = apply(ops.MUL, estimate, other)
    error = ops.NEGATE(rounded_product)
    for a, b in itertools.product(_split(estimate), _split(other)):
        error = ops.ADD(error, apply(ops.MUL, a, b))
    residual = ops.SUB(apply(ops.SUB, product, rounded_product), error)
    step = apply(ops.MUL, residual, slope)
    is_usable = ops.GREATER(ops.ABS(estimate), ops.ABS(step))  # not at zero, infinity or NaN
    return ops.SELECT(is_usable, ops.ADD(estimate, step), estimate)


def divided(context: Context, x: Value, divisor: Value) -> Value:
    """Builds a product with the reciprocal, and corrects its last bit where that can show."""
    inverse = ops.RECIPROCAL(divisor)
    quotient = apply(ops.MUL, x, inverse)
    is_exact = divisor.op is ops.CONST and (np.abs(np.frexp(divisor.data)[0]) == 0.5).all()
    if is_exact or not context.feeds_a_step():
        return quotient
    return corrected(quotient, divisor, x, inverse)


def _number(number: float) -> Const:
    return Const(number if isinstance(number, float) else torch.tensor(number))


def _check_32_bits(*operands: Real) -> None:
    if max(map(max_magnitude, operands)) > 2**31:
        raise Unsupported(Reason.DATA_TYPE, "one of its constants exceeds TOSA's 32 bits")


def check_constants(*operands: Real) -> None:
    """Refuses a constant that is beyond the other operands' type, where PyTorch wraps it around."""
    ranges = [plain.range_of(x.kind) for x in operands if isinstance(x, Plain)]
    ranges = [plain.range_of(torch.int32) if each == (0, 1) else each for each in ranges]
    least, most = min(low for low, _ in ranges), max(high for _, high in ranges)
    if any(x.bounds[0] < least or x.bounds[1] > most for x in operands):
        raise Unsupported(Reason.ARGUMENTS, f"one of its constants is outside {least} to {most}")


@lowers_in_float(aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor)
def add(context: Context, x: Real, other: Real, alpha: float = 1) -> Real | Value:
    """Lowers a sum or difference to ADD or SUB."""
    if context.op is aten.rsub.Tensor:
        x, other = other, x
    op = ops.ADD if context.op is aten.add.Tensor else ops.SUB
    if not context.is_integer:
        return apply(op, x.to(FLOAT), scaled(other.to(FLOAT), alpha))
    if context.dtype is torch.bool:
        return as_mask(apply(ops.LOGICAL_OR, x.to(BOOL), other.to(BOOL))) if alpha else x
    _check_32_bits(x, other, _number(alpha))
    return plain.added(op, x, other if alpha == 1 else plain.multiplied(other, _number(alpha)))


@lowers_in_float(aten.mul.Tensor)
def mul(context: Context, x: Real, other: Real) -> Real | Value:
    """Lowers a product to MUL."""
    if not context.is_integer:
        return apply(ops.MUL, x.to(FLOAT), other.to(FLOAT))
    _check_32_bits(x, other)
    return plain.multiplied(x, other)


@lowers_in_float(aten.neg)
def neg(context: Context, x: Real) -> Real | Value:
    return plain.added(ops.SUB, _ZERO, x) if context.is_integer else ops.NEGATE(x.to(FLOAT))


@lowers_in_float(aten.abs)
def absolute(context: Context, x: Real) -> Real | Value:
    if not context.is_integer:
        return ops.ABS(x.to(FLOAT))
    return selected(compared(ops.GREATER, _ZERO, x), plain.added(ops.SUB, _ZERO, x), x)


@lowers_in_float(aten.div.Tensor)
def div(context: Context, x: Real, other: Real) -> Value:
    """Lowers a division to a product with the reciprocal."""
    divisor = other.to(FLOAT)
    if isinstance(other, Const) and (np.abs(divisor.data[divisor.data != 0]) < 2.0**-127).any():
        raise Unsupported(Reason.ARGUMENTS, "the reciprocal of its divisor exceeds float32")
    return divided(context, x.to(FLOAT), divisor)


def compared(op: Op, a: Real, b: Real) -> Value:
    """Builds a comparison. That of large integers tests the sign of their difference."""
    if any(kind_of(x).is_floating_point for x in (a, b)):
        return apply(op, a.to(FLOAT), b.to(FLOAT))
    # Rounding keeps a large integer on its side of any number that is well within float32.
    if min(map(max_magnitude, (a, b))) < plain.MAX_EXACT:
        return apply(op, a.to(FLOAT), b.to(FLOAT))
    high, low = (apply(ops.SUB, a.to(half), b.to(half)) for half in (HIGH, LOW))
    return apply(op, ops.ADD(scaled(high, 2**16), low), 0)


@lowers_in_float(*(getattr(aten, name).Tensor for name in _COMPARISONS))
def compare(context: Context, x: Real, other: Real) -> Real:
    """Lowers a comparison to EQUAL, GREATER or GREATER_EQUAL."""
    if not any(kind_of(each).is_floating_point for each in (x, other)):
        check_constants(x, other)
    op, is_swapped = _COMPARISONS[name_of(context.op)]
    result = compared(op, other, x) if is_swapped else compared(op, x, other)
    return as_mask(ops.LOGICAL_NOT(result) if context.op is aten.ne.Tensor else result)


def selected(condition: Value, a: Real, b: Real) -> Plain:
    """Returns ``where(condition, a, b)``."""
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    kind = torch.promote_types(kind_of(a), kind_of(b))
    return Plain(
        shape, kind, joint_bounds(a, b), lambda f: apply(ops.SELECT, condition, a.to(f), b.to(f))
    )


lowers_in_float(aten.where.self)(lambda _, mask, x, other: selected(mask.to(BOOL), x, other))


def _extremum(context: Context, op: Op, a: Real, b: Real) -> Plain:
    if not context.is_integer:
        return Plain.of(apply(op, a.to(FLOAT), b.to(FLOAT)))
    check_constants(a, b)
    pair = (a, b) if op is ops.MAXIMUM else (b, a)
    return plain.computed(selected(compared(ops.GREATER, *pair), a, b), context.dtype)


lowers_in_float(aten.maximum)(lambda context, a, b: _extremum(context, ops.MAXIMUM, a, b))
lowers_in_float(aten.minimum)(lambda context, a, b: _extremum(context, ops.MINIMUM, a, b))


@lowers_in_float(aten.clamp.default, aten.hardtanh)
def clamp(context: Context, x: Real, low: float | None = None, high: float | None = None) -> Any:
    """Lowers a clamp to CLAMP. If the limits cross, the upper one wins, as in PyTorch."""
    if context.is_integer:
        for op, limit in ((ops.MAXIMUM, low), (ops.MINIMUM, high)):
            x = x if limit is None else _extremum(context, op, x, _number(int(limit)))
        return x
    least = Const(-math.inf if low is None else float(low)).to(FLOAT).data.item()
    most = Const(math.inf if high is None else float(high)).to(FLOAT).data.item()
    return build.clamp(x.to(FLOAT), min(least, most), most)


lowers_in_float(aten.relu)(lambda context, x: clamp(context, x, 0))


def truncated(x: Value) -> Value:
    return ops.SELECT(apply(ops.GREATER, 0, x), ops.CEIL(x), ops.FLOOR(x))


def is_odd(x: Value) -> Value:
    """Builds the test for odd whole numbers."""
    return apply(ops.EQUAL, ops.SUB(x, scaled(ops.FLOOR(scaled(x, 0.5)), 2)), 1)


def rounded(x: Value) -> Value:
    """Builds the nearest whole number. A tie goes to the even one."""
    below = ops.FLOOR(x)
    rest = ops.SUB(x, below)
    is_odd_tie = ops.LOGICAL_AND(apply(ops.EQUAL, rest, 0.5), is_odd(below))
    return ops.SELECT(ops.LOGICAL_OR(apply(ops.GREATER, rest, 0.5), is_odd_tie), ops.CEIL(x), below)


def _to_whole(function: Any, context: Context, x: Real) -> Real | Value:
    return x if context.is_integer else function(x.to(FLOAT))


_ROUNDINGS = {"floor": ops.FLOOR, "ceil": ops.CEIL, "trunc": truncated, "round": rounded}
for _name, _function in _ROUNDINGS.items():
    lowers_in_float(getattr(aten, _name).default)(functools.partial(_to_whole, _function))


@lowers_in_float(aten.sign)
def sign(context: Context, x: Real) -> Real:
    """Lowers ``sign`` to two selections. That of NaN is 0."""
    value = x.to(FLOAT)
    otherwise = apply(ops.SELECT, apply(ops.GREATER, 0, value), -1, 0)
    signs = apply(ops.SELECT, apply(ops.GREATER, value, 0), 1, otherwise)
    return Plain.of(signs, context.dtype, (-1 if context.dtype.is_signed else 0, 1))


@lowers_in_float(aten._to_copy)
def cast(context: Context, x: Real, **_: Any) -> Real:
    """Lowers a cast. From float to integer it truncates, where TOSA's CAST would round."""
    kind = context.dtype
    if not kind_of(x).is_floating_point or kind.is_floating_point or kind is torch.bool:
        return x
    if kind is torch.int64:
        raise Unsupported(Reason.DATA_TYPE, "its int64 values may exceed TOSA's 32 bits")
    whole = truncated(x.to(FLOAT))
    if kind is torch.int32:
        return Plain.of(ops.CAST(whole, dtype=DType.INT32), kind)
    return Plain.of(plain.wrapped(whole, kind), kind)


@lowers_in_float(QUANTIZE)
def quantize(context: Context, x: Real, scale: float, zero_point: int, *rest: Any) -> Real:
    """Lowers a quantize node to its arithmetic, for a model that is quantized already."""
    low, high, _ = rest
    steps = apply(ops.ADD, rounded(scaled(x.to(FLOAT), 1 / scale)), zero_point)
    return Plain.of(build.clamp(steps, low, high), context.dtype, (low, high))


@lowers_in_float(DEQUANTIZE)
def dequantize(_: Context, x: Real, scale: float, zero_point: int, *__: Any, **___: Any) -> Value:
    return scaled(apply(ops.SUB, x.to(FLOAT), zero_point), scale)
