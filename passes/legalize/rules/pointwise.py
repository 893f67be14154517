"""Activations and elementwise arithmetic.

With one run-time operand these become tables, unless they only scale, shift or clamp it.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import (
    Context,
    Role,
    expands,
    hint,
    is_constant,
    limits,
    lowers,
    pointwise,
)
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, reach
from torch_ethosu.passes.legalize.unary import Mapped, affine, as_function, clamped

_MOST_RADIANS = 16.0

_TABLES = """
    acos acosh asin asinh atan atanh cosh sinh sinc tan tanh deg2rad rad2deg
    exp expm1 log log10 log1p log2 logit sqrt rsqrt reciprocal square erf erfinv
    sigmoid log_sigmoid gelu silu mish softplus elu selu celu leaky_relu hardsigmoid
    hardswish hardshrink softshrink threshold atan2 isnan isinf nan_to_num frac lgamma i0
"""
pointwise(*(getattr(aten, name) for name in _TABLES.split()))


def _has_few_turns(x: Real) -> bool:
    return as_function(x)[0].dtype is DType.INT8 or reach(x) <= _MOST_RADIANS


@lowers(aten.sin, aten.cos, role=Role.POINTWISE, tabulate=_has_few_turns)
def periodic(b: Context, x: Real) -> Real:
    """A table has too few knots for many turns, so it gets the angle within one."""
    angle, turn = x.materialized(), QParams(DType.INT16, 2 * math.pi / 2**16)
    if reach(angle) / turn.scale >= DType.INT32.max:
        raise Unsupported(
            Reason.ARGUMENTS, "its angle spans more turns than 16 bits can tell apart"
        )
    phase = arithmetic.wrapped(angle.centred(angle.qparams.scale / turn.scale), turn)
    return Mapped(Quantized(phase, turn), b.op, b.shape)


def _is_table(x: Real) -> bool:
    return isinstance(x, Mapped)


_LINEAR: dict[str, Any] = {"role": Role.POINTWISE, "tabulate": _is_table}
_CLAMPS: dict[str, Any] = {"role": Role.CLAMP, "tabulate": _is_table}


@lowers(aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor, **_LINEAR)
def add(b: Context, x: Real, other: Real, alpha: float = 1) -> Real:
    if b.op is aten.rsub.Tensor:
        x, other = other, x
    weight = alpha if b.op is aten.add.Tensor else -alpha
    if b.dtype is torch.bool:
        return arithmetic.extremum(ops.MAXIMUM, x, other)
    if b.is_integer:
        if abs(weight) != 1:
            other = arithmetic.integer(ops.MUL, other, Const(float(abs(weight))))
        return arithmetic.integer(ops.SUB if weight < 0 else ops.ADD, x, other)
    if isinstance(other, Const):
        return affine(x, offset=other.data * weight).expand(b.shape)
    if isinstance(x, Const):
        return affine(other, weight, x.data).expand(b.shape)
    return arithmetic.add(x, other if abs(weight) == 1 else affine(other, abs(weight)), weight < 0)


@lowers(aten.mul.Tensor, **_LINEAR)
def mul(b: Context, x: Real, other: Real) -> Real:
    if b.is_integer:
        return arithmetic.integer(ops.MUL, x, other)
    if isinstance(x, Const):
        x, other = other, x
    if isinstance(other, Const):
        return affine(x, other.data).expand(b.shape)
    return arithmetic.multiply(x, other)


@lowers(aten.div.Tensor, **_LINEAR)
def div(b: Context, x: Real, other: Real) -> Real:
    if isinstance(other, Const):
        return affine(x, other.tensor.double().reciprocal().numpy()).expand(b.shape)
    if isinstance(x, Const) and x.is_scalar:
        return Mapped(other, lambda values: x.data.item() / values, b.shape)
    raise Unsupported(
        Reason.ARGUMENTS,
        "a division by a tensor needs the range of its reciprocal, from our quantizer",
    )


@expands(aten.div.Tensor)
def divide_by_tensor(x: Tensor, other: Tensor | float) -> Any:
    if is_constant(other) or (is_constant(x) and x.numel() == 1):
        return NotImplemented
    return x * hint(torch.reciprocal(other), wide=True)  # type: ignore[arg-type]


@lowers(aten.neg, **_LINEAR)
def neg(b: Context, x: Real) -> Real:
    return arithmetic.integer(ops.SUB, Const(0.0), x) if b.is_integer else affine(x, -1.0)


@lowers(aten.abs, role=Role.POINTWISE, tabulate=lambda x: _is_table(x) or x.dtype is DType.INT8)
def absolute(b: Context, x: Real) -> Real:
    return arithmetic.extremum(ops.MAXIMUM, x, neg(b, x))


@lowers(aten.pow.Tensor_Tensor, role=Role.POINTWISE)
def power(b: Context, x: Real, exponent: Real) -> Real:
    whole = isinstance(exponent, Const) and exponent.is_scalar and 1 <= exponent.data.item() <= 31
    if not (b.is_integer and isinstance(exponent, Const) and whole):
        raise Unsupported(
            Reason.ARGUMENTS,
            "it needs a single positive whole exponent, or operands from our quantizer",
        )
    result = x
    for _ in range(int(exponent.data.item()) - 1):
        result = arithmetic.integer(ops.MUL, result, x)
    return result


@expands(aten.pow.Tensor_Tensor)
def power_of_tensors(x: Tensor, exponent: Tensor) -> Any:
    """exp(y log|x|). A negative base has a power only for whole y, whose sign is cos(pi y)."""
    if any(is_constant(each) and each.numel() == 1 for each in (x, exponent)):
        return NotImplemented
    if not (x.is_floating_point() or exponent.is_floating_point()):
        return NotImplemented
    logarithm = hint(x.abs().clamp_min(1e-9).log(), wide=True)
    magnitude = hint(hint(exponent * logarithm, wide=True).exp(), wide=True)
    sign = hint(torch.cos(exponent * math.pi), wide=True)
    return torch.where(x < 0, magnitude * sign, magnitude)


@lowers(aten.clamp.default, aten.clamp_min.default, aten.hardtanh, **_CLAMPS)
def clamp(_: Context, x: Real, low: float | None = None, high: float | None = None) -> Real:
    return clamped(x, -math.inf if low is None else low, math.inf if high is None else high)


lowers(aten.relu, **_CLAMPS)(lambda b, x: clamp(b, x, 0))
lowers(aten.relu6, **_CLAMPS)(lambda b, x: clamp(b, x, 0, 6))
lowers(aten.clamp_max.default, **_CLAMPS)(lambda b, x, high: clamp(b, x, None, high))


@lowers(aten.maximum, aten.minimum, **_LINEAR)
def extremum(b: Context, x: Real, other: Real) -> Real:
    return arithmetic.extremum(
        ops.MAXIMUM if b.op is aten.maximum.default else ops.MINIMUM, x, other
    )


@expands(aten.clamp.Tensor, aten.clamp_min.Tensor)
def clamp_by_tensors(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


expands(aten.clamp_max.Tensor)(torch.minimum)


@expands(aten.prelu)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slope = weight.reshape(-1, *[1] * (x.dim() - 2)) if weight.numel() > 1 else weight.reshape(())
    return x.relu() + x.clamp_max(0) * slope


@expands(aten.glu)
def glu(x: Tensor, dim: int) -> Tensor:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid()


limits("one operand must be a number", aten.atan2)
limits("integers only to one constant power", aten.pow.Tensor_Tensor)
