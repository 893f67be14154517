"""Activations, powers and the other elementwise functions of floats."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import Value, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import plain
from torch_ethosu.passes.legalize.float_rules.arithmetic import (
    as_mask,
    corrected,
    is_odd,
    scaled,
)
from torch_ethosu.passes.legalize.plain import FLOAT, apply
from torch_ethosu.passes.legalize.registry import Context, lowers_in_float
from torch_ethosu.passes.legalize.tensors import Const, Real

_MAX_MULTIPLIED_POWER = 32


def _expm1(x: Value) -> Value:
    """Builds ``exp(x) - 1``, and near zero its series, which keeps the digits that that loses."""
    series = x
    for order in (5, 4, 3, 2):
        series = ops.MUL(x, apply(ops.ADD, scaled(series, 1 / order), 1))
    is_small = apply(ops.GREATER, 0.125, ops.ABS(x))
    return ops.SELECT(is_small, series, apply(ops.SUB, ops.EXP(x), 1))


def _log1p(x: Value) -> Value:
    """Builds ``log(1 + x)``, corrected for the rounding of the sum where ``x`` is small."""
    total = apply(ops.ADD, x, 1)
    lost = ops.MUL(ops.SUB(x, apply(ops.SUB, total, 1)), ops.RECIPROCAL(total))
    return ops.ADD(ops.LOG(total), apply(ops.SELECT, apply(ops.GREATER, 0.5, ops.ABS(x)), lost, 0))


def _tanh(x: Value) -> Value:
    """Builds TANH, and near zero its series: TOSA bounds only the absolute error there."""
    series = ops.MUL(x, apply(ops.ADD, scaled(ops.MUL(x, x), -1 / 3), 1))
    return ops.SELECT(apply(ops.GREATER, 2.0**-6, ops.ABS(x)), series, ops.TANH(x))


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        cubic = ops.ADD(x, scaled(ops.MUL(ops.MUL(x, x), x), 0.044715))
        curve = ops.TANH(scaled(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = ops.ERF(scaled(x, math.sqrt(0.5)))
    return ops.MUL(scaled(x, 0.5), apply(ops.ADD, curve, 1))


def _by_sign(x: Value, positive: Value, otherwise: Value) -> Value:
    return ops.SELECT(apply(ops.GREATER, x, 0), positive, otherwise)


def _elu(x: Value, alpha: float, scale: float, input_scale: float) -> Value:
    return _by_sign(x, scaled(x, scale), scaled(_expm1(scaled(x, input_scale)), alpha * scale))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(ops, name.upper())
        for name in ("exp", "log", "sin", "cos", "sigmoid", "erf", "rsqrt", "reciprocal")
    },
    "tan": lambda x: ops.MUL(ops.SIN(x), ops.RECIPROCAL(ops.COS(x))),
    "tanh": _tanh,
    "expm1": _expm1,
    "log1p": _log1p,
    "gelu": _gelu,
    "elu": _elu,
    "leaky_relu": lambda x, slope: _by_sign(x, x, scaled(x, slope)),
    "isnan": lambda x: as_mask(ops.LOGICAL_NOT(ops.EQUAL(x, x))),
    "isinf": lambda x: as_mask(apply(ops.EQUAL, ops.ABS(x), math.inf)),
}


def _function(function: Callable[..., Any], _: Context, x: Real, *args: Any, **kwargs: Any) -> Any:
    return function(x.to(FLOAT), *args, **kwargs)


for _name, _lower in _FUNCTIONS.items():
    lowers_in_float(getattr(aten, _name))(functools.partial(_function, _lower))


@lowers_in_float(aten.log2, aten.log10)
def logarithm(context: Context, x: Real) -> Value:
    """Lowers a logarithm to base 2 or 10 to a multiple of LOG."""
    base = 2 if context.op is aten.log2.default else 10
    if context.feeds_a_step():
        text = f"TOSA has no exact logarithm to base {base}, and its result is rounded or compared"
        raise Unsupported(Reason.ARGUMENTS, text)
    return scaled(ops.LOG(x.to(FLOAT)), 1 / math.log(base))


@lowers_in_float(aten.sqrt)
def sqrt(context: Context, x: Real) -> Value:
    """Lowers ``sqrt`` to the reciprocal of RSQRT, which holds at zero and infinity too."""
    inverse = ops.RSQRT(square := x.to(FLOAT))
    root = ops.RECIPROCAL(inverse)
    return corrected(root, root, square, scaled(inverse, 0.5)) if context.feeds_a_step() else root


def _repeated(multiply: Callable[[Any, Any], Any], x: Any, exponent: int) -> Any:
    """Returns a positive whole power, by repeated squaring."""
    if exponent == 1:
        return x
    root = _repeated(multiply, x, exponent // 2)
    return multiply(multiply(root, root), x) if exponent % 2 else multiply(root, root)


def _general_power(x: Value, y: Value) -> Value:
    """Builds ``x ** y`` as C defines it. POW takes only a positive base, and nothing infinite."""

    def both(first: Value, second: Value) -> Value:
        return apply(ops.LOGICAL_AND, first, second)

    def is_finite(value: Value) -> Value:
        return apply(ops.GREATER, math.inf, ops.ABS(value))

    size = ops.ABS(x)
    is_regular = both(both(apply(ops.GREATER, size, 0), is_finite(x)), is_finite(y))
    regular = ops.POW(*(apply(ops.SELECT, is_regular, each, 1) for each in (size, y)))
    result = apply(ops.SELECT, is_regular, regular, ops.EXP(apply(ops.MUL, y, ops.LOG(size))))
    at_infinity = both(apply(ops.EQUAL, size, 1), apply(ops.EQUAL, ops.ABS(y), math.inf))
    is_one = apply(ops.LOGICAL_OR, apply(ops.EQUAL, y, 0), apply(ops.EQUAL, x, 1))
    result = apply(ops.SELECT, ops.LOGICAL_OR(is_one, at_infinity), 1, result)

    is_negative = apply(ops.GREATER, 0, x)
    has_sign = ops.LOGICAL_OR(is_negative, apply(ops.GREATER, 0, ops.RECIPROCAL(x)))  # or is -0
    result = ops.SELECT(both(has_sign, is_odd(y)), ops.NEGATE(result), result)
    is_complex = both(both(is_negative, is_finite(x)), ops.GREATER(y, ops.FLOOR(y)))
    return apply(ops.SELECT, is_complex, math.nan, result)


@lowers_in_float(aten.pow.Tensor_Tensor)
def power(context: Context, x: Real, exponent: Real) -> Real | Value:
    """Lowers a small whole power to products, a root to RSQRT, and any other to POW."""
    number = (
        exponent.data.item() if isinstance(exponent, Const) and exponent.is_scalar else math.nan
    )
    is_whole = number.is_integer() and abs(number) <= _MAX_MULTIPLIED_POWER
    if number == 0:
        return Const(torch.ones(context.shape, dtype=context.dtype))
    if context.is_integer:
        if not (is_whole and number > 0):
            text = f"an integer's exponent must be one number from 0 to {_MAX_MULTIPLIED_POWER}"
            raise Unsupported(Reason.ARGUMENTS, text)
        return _repeated(plain.multiplied, x, int(number))
    base = x.to(FLOAT)
    if is_whole:
        return _repeated(ops.MUL, base if number > 0 else ops.RECIPROCAL(base), abs(int(number)))
    if abs(number) == 0.5:
        return sqrt(context, x) if number > 0 else ops.RSQRT(base)
    return _general_power(base, exponent.to(FLOAT))
