"""Arithmetic, comparisons and logic whose results IEEE 754 or two's complement define exactly."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..builder import KernelBuilder, in_memory_order
from ..c_types import Scalar, is_float, literal, promote
from ..graph import UnsupportedProgram
from ..views import View
from .registry import rule

Operand = View | Scalar

# Each operator's C for floats and for integers, or None where it has none. {0} and {1} are its
# operands, {f} is the suffix of float32's math functions, and {u} a cast to unsigned, which wraps.
_MAX = "{0} != {0} || {0} > {1} ? {0} : {1}", "{0} > {1} ? {0} : {1}"
_MIN = "{0} != {0} || {0} < {1} ? {0} : {1}", "{0} < {1} ? {0} : {1}"
_ADD = "{0} + {1}", "{u}{0} + {u}{1}"
_SUB = "{0} - {1}", "{u}{0} - {u}{1}"
_MUL = "{0} * {1}", "{u}{0} * {u}{1}"
_EXPRESSIONS: dict[str, tuple[str | None, str | None]] = {
    "mul.out mul.Scalar_out": _MUL,
    "maximum.out": _MAX,
    "minimum.out": _MIN,
    "neg.out": ("-{0}", "0 - {u}{0}"),
    "abs.out": ("fabs{f}({0})", "{0} < 0 ? 0 - {u}{0} : {u}{0}"),
    "relu.out": ("{0} < 0 ? 0 : {0}",) * 2,
    "floor.out": ("floor{f}({0})", "{0}"),
    "ceil.out": ("ceil{f}({0})", "{0}"),
    "trunc.out": ("trunc{f}({0})", "{0}"),
    "round.out": ("nearbyint{f}({0})", "{0}"),
    "bitwise_and.Tensor_out bitwise_and.Scalar_out": (None, "{0} & {1}"),
    "bitwise_or.Tensor_out bitwise_or.Scalar_out": (None, "{0} | {1}"),
    "bitwise_xor.Tensor_out bitwise_xor.Scalar_out": (None, "{0} ^ {1}"),
}
_PREDICATES: dict[str, tuple[str | None, str | None]] = {
    "eq.Tensor_out eq.Scalar_out": ("{0} == {1}",) * 2,
    "ne.Tensor_out ne.Scalar_out": ("{0} != {1}",) * 2,
    "lt.Tensor_out lt.Scalar_out": ("{0} < {1}",) * 2,
    "le.Tensor_out le.Scalar_out": ("{0} <= {1}",) * 2,
    "gt.Tensor_out gt.Scalar_out": ("{0} > {1}",) * 2,
    "ge.Tensor_out ge.Scalar_out": ("{0} >= {1}",) * 2,
    "logical_and.out": ("{0} != 0 && {1} != 0",) * 2,
    "logical_or.out": ("{0} != 0 || {1} != 0",) * 2,
    "logical_xor.out": ("({0} != 0) != ({1} != 0)",) * 2,
    "logical_not.out": ("{0} == 0",) * 2,
    "isnan.out": ("{0} != {0}", None),
    "isinf.out": ("fabs{f}({0}) == INFINITY", None),
}
# C truncates, and overflows on the lowest integer divided by -1.
_TRUNCATED = "{1} == -1 ? 0 - {u}{0} : {u}({0} / {1})"
_ROUNDS_UP = "({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"
_FLOORED = "{1} == -1 ? 0 - {u}{0} : {u}({0} / {1} - " + _ROUNDS_UP + ")"
_REMAINDER = "{1} == -1 ? 0 : {0} % {1} + (" + _ROUNDS_UP + " ? {1} : 0)"


def _common_dtype(*operands: Operand) -> str:
    dtype = promote(*(x.dtype for x in operands if isinstance(x, View)))
    if not is_float(dtype) and any(isinstance(x, float) for x in operands):
        return "float32"
    return "int64" if dtype == "bool" and any(type(x) is int for x in operands) else dtype


def _map(
    expressions: tuple[str | None, str | None],
    k: KernelBuilder,
    *operands: Any,
    predicate: bool = False,
    divides: bool = False,
    dtype: str | None = None,
) -> None:
    """Writes the loop that computes an expression. The last operand is the output."""
    *sources, out = operands
    dtype = dtype or _common_dtype(*sources)
    if (expression := expressions[0 if is_float(dtype) else 1]) is None:
        raise UnsupportedProgram(f"of {dtype}")
    for scalar in (x for x in sources if not isinstance(x, View)):
        literal(scalar, dtype)  # refuses one that does not fit
    dtype = dtype if is_float(dtype) or dtype == "int64" else "int32"
    tensors = [x.expand(out.shape) for x in sources if isinstance(x, View)]
    with k.loop(*in_memory_order(out, *tensors)) as (result, *elements):
        loaded = [elements.pop(0) if isinstance(x, View) else x for x in sources]
        names = [k.variable(dtype, k.load(x, dtype)) for x in loaded]
        if divides:
            k.line(f"if ({names[1]} == 0) return @NAME@_ERROR_DIVISION_BY_ZERO;")
        text = expression.format(*names, f="f" if dtype == "float32" else "", u=f"(u{dtype}_t)")
        if not predicate:
            value = k.variable(dtype, text if is_float(dtype) else f"({dtype}_t)({text})")
            text = k.cast(value, dtype, out.dtype)
        k.line(f"{k[result]} = {text};")


for _names, _expressions in _EXPRESSIONS.items():
    rule(*_names.split())(functools.partial(_map, _expressions))
for _names, _expressions in _PREDICATES.items():
    rule(*_names.split())(functools.partial(_map, _expressions, predicate=True))


def _add_or_subtract(
    expressions: tuple[str, str], k: KernelBuilder, a: View, b: Operand, alpha: Scalar, out: View
) -> None:
    if alpha != 1:
        raise UnsupportedProgram("with alpha")  # some compilers fuse its product, and some do not
    _map(expressions, k, a, b, out)


rule("add.out", "add.Scalar_out")(functools.partial(_add_or_subtract, _ADD))
rule("sub.out", "sub.Scalar_out")(functools.partial(_add_or_subtract, _SUB))


@rule("div.out")
def _divide(k: KernelBuilder, a: View, b: View, out: View) -> None:
    # On the host, ExecuTorch multiplies by the reciprocal of a divisor with one element.
    by_reciprocal = b.count == 1 and a.count != 1 and a.dtype == out.dtype
    _map(("{0} * (1 / {1})" if by_reciprocal else "{0} / {1}", None), k, a, b, out, dtype=out.dtype)


@rule("div.out_mode", "div.Scalar_mode_out")
def _divide_and_round(k: KernelBuilder, a: View, b: Operand, mode: str | None, out: View) -> None:
    if mode is None:
        raise UnsupportedProgram("without a rounding mode")
    _map((None, _FLOORED if mode == "floor" else _TRUNCATED), k, a, b, out, divides=True)


rule("floor_divide.out")(functools.partial(_map, (None, _FLOORED), divides=True))
rule("remainder.Tensor_out", "remainder.Scalar_out")(
    functools.partial(_map, (None, _REMAINDER), divides=True)
)


@rule("bitwise_not.out")
def _invert(k: KernelBuilder, x: View, out: View) -> None:
    _map((None, "{0} == 0" if x.dtype == "bool" else "~{0}"), k, x, out)


@rule("clamp.out", "hardtanh.out")
def _clamp(k: KernelBuilder, x: View, low: Scalar | None, high: Scalar | None, out: View) -> None:
    limits = None if is_float(out.dtype) else np.iinfo(out.dtype)
    low = low if low is not None else limits.min if limits else -np.inf
    high = high if high is not None else limits.max if limits else np.inf
    expression = "{0} > {2} || {1} > {2} ? {2} : {0} < {1} ? {1} : {0}"
    _map((expression, expression), k, x, low, high, out, dtype=out.dtype)


@rule("where.self_out")
def _where(k: KernelBuilder, condition: View, a: Operand, b: Operand, out: View) -> None:
    _map(("{0} != 0 ? {1} : {2}",) * 2, k, condition, a, b, out, dtype=out.dtype)


@rule("masked_fill.Scalar_out")
def _masked_fill(k: KernelBuilder, x: View, mask: View, value: Scalar, out: View) -> None:
    _where(k, mask, value, x, out)
