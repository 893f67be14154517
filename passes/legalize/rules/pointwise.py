"""Activations and elementwise arithmetic.

With one run-time operand these become lookup tables, unless they only scale, shift or clamp it.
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
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, max_magnitude
from torch_ethosu.passes.legalize.unary import Lookup, affine, as_function, clamped

_MAX_RADIANS = 16.0

_LOOKUP_TABLES = """
    acos acosh asin asinh atan atanh cosh sinh sinc tan tanh deg2rad rad2deg
    exp expm1 log log10 log1p log2 logit sqrt rsqrt reciprocal square erf erfinv
    sigmoid log_sigmoid gelu silu mish softplus elu selu celu leaky_relu hardsigmoid
    hardswish hardshrink softshrink threshold atan2 isnan isinf nan_to_num frac lgamma i0
"""
pointwise(*(getattr(aten, name) for name in _LOOKUP_TABLES.split()))


def _has_few_turns(x: Real) -> bool:
    """Returns whether one lookup table can hold a sine over the whole range of ``x``."""
    return as_function(x)[0].dtype is DType.INT8 or max_magnitude(x) <= _MAX_RADIANS


@lowers(aten.sin, aten.cos, role=Role.POINTWISE, use_lookup_table=_has_few_turns)
def periodic(context: Context, x: Real) -> Real:
    """Lowers a sine or cosine of a large angle to a lookup table on the angle modulo 2 pi."""
    angle, turn = x.materialized(), QParams(DType.INT16, 2 * math.pi / 2**16)
    if max_magnitude(angle) / turn.scale >= DType.INT32.max:
        raise Unsupported(
            Reason.SIZE_LIMIT, "the range of its angle is too large to reduce to one period"
        )
    phase = arithmetic.wrapped(angle.centred(angle.qparams.scale / turn.scale), turn)
    return Lookup(Quantized(phase, turn), context.op, context.shape)


def _is_lookup(x: Real) -> bool:
    return isinstance(x, Lookup)


_LINEAR: dict[str, Any] = {"role": Role.POINTWISE, "use_lookup_table": _is_lookup}
_CLAMPS: dict[str, Any] = {"role": Role.CLAMP, "use_lookup_table": _is_lookup}


@lowers(aten.add.Tensor, aten.sub.Tensor, aten.rsub.Tensor, **_LINEAR)
def add(context: Context, x: Real, other: Real, alpha: float = 1) -> Real:
    """Lowers a sum or difference to ADD or SUB, or with a constant to an ``Affine``."""
    if context.op is aten.rsub.Tensor:
        x, other = other, x
    weight = alpha if context.op is aten.add.Tensor else -alpha
    if context.dtype is torch.bool:
        return arithmetic.extremum(ops.MAXIMUM, x, other)
    if context.is_integer:
        if abs(weight) != 1:
            other = arithmetic.integer(ops.MUL, other, Const(float(abs(weight))))
        return arithmetic.integer(ops.SUB if weight < 0 else ops.ADD, x, other)
    if isinstance(other, Const):
        return affine(x, offset=other.data * weight).expand(context.shape)
    if isinstance(x, Const):
        return affine(other, weight, x.data).expand(context.shape)
    return arithmetic.add(x, other if abs(weight) == 1 else affine(other, abs(weight)), weight < 0)


@lowers(aten.mul.Tensor, **_LINEAR)
def mul(context: Context, x: Real, other: Real) -> Real:
    """Lowers a product to MUL, or with a constant to an ``Affine``."""
    if context.is_integer:
        return arithmetic.integer(ops.MUL, x, other)
    if isinstance(x, Const):
        x, other = other, x
    if isinstance(other, Const):
        return affine(x, other.data).expand(context.shape)
    return arithmetic.multiply(x, other)


@lowers(aten.div.Tensor, **_LINEAR)
def div(context: Context, x: Real, other: Real) -> Real:
    """Lowers division by a constant to a product, and a number over a tensor to a lookup table."""
    if isinstance(other, Const):
        return affine(x, other.tensor.double().reciprocal().numpy()).expand(context.shape)
    if isinstance(x, Const) and x.is_scalar:
        return Lookup(other, lambda values: x.data.item() / values, context.shape)
    raise Unsupported(
        Reason.NOT_QUANTIZED,
        "it divides by a run-time tensor, which needs the model to be quantized by EthosUQuantizer",
    )


@expands(aten.div.Tensor)
def divide_by_tensor(x: Tensor, other: Tensor | float) -> Any:
    """Decomposes a division by a run-time tensor into a product with its 16-bit reciprocal."""
    if is_constant(other) or (is_constant(x) and x.numel() == 1):
        return NotImplemented
    return x * hint(torch.reciprocal(other), wide=True)  # type: ignore[arg-type]


@lowers(aten.neg, **_LINEAR)
def neg(context: Context, x: Real) -> Real:
    return arithmetic.integer(ops.SUB, Const(0.0), x) if context.is_integer else affine(x, -1.0)


@lowers(
    aten.abs, role=Role.POINTWISE, use_lookup_table=lambda x: _is_lookup(x) or x.dtype is DType.INT8
)
def absolute(context: Context, x: Real) -> Real:
    """Lowers ``abs`` to ``maximum(x, -x)``."""
    return arithmetic.extremum(ops.MAXIMUM, x, neg(context, x))


@lowers(aten.pow.Tensor_Tensor, role=Role.POINTWISE)
def power(context: Context, x: Real, exponent: Real) -> Real:
    """Lowers an integer tensor to a constant power as repeated products."""
    whole = isinstance(exponent, Const) and exponent.is_scalar and 1 <= exponent.data.item() <= 31
    if not (context.is_integer and isinstance(exponent, Const) and whole):
        raise Unsupported(
            Reason.ARGUMENTS,
            "its exponent must be one whole number from 1 to 31, unless its operands are "
            "floats that EthosUQuantizer has quantized",
        )
    result = x
    for _ in range(int(exponent.data.item()) - 1):
        result = arithmetic.integer(ops.MUL, result, x)
    return result


@expands(aten.pow.Tensor_Tensor)
def power_of_tensors(x: Tensor, exponent: Tensor) -> Any:
    """Decomposes ``x ** y`` into ``exp(y * log|x|)``.

    A negative base has a power only for whole ``y``, and its sign is then ``cos(pi * y)``.
    """
    if any(is_constant(each) and each.numel() == 1 for each in (x, exponent)):
        return NotImplemented
    if not (x.is_floating_point() or exponent.is_floating_point()):
        return NotImplemented
    logarithm = hint(torch.where(x.abs() > 0, x.abs(), 1).log(), wide=True)
    magnitude = hint(hint(exponent * logarithm, wide=True).exp(), wide=True)
    sign = hint(torch.cos(exponent * math.pi), wide=True)
    of_zero = torch.where(exponent > 0, 0.0, torch.where(exponent < 0, math.inf, 1.0))
    return torch.where(x > 0, magnitude, torch.where(x < 0, magnitude * sign, of_zero))


@lowers(aten.clamp.default, aten.clamp_min.default, aten.hardtanh, **_CLAMPS)
def clamp(_: Context, x: Real, low: float | None = None, high: float | None = None) -> Real:
    """Lowers a clamp to CLAMP after the requantization of its input, where Vela fuses it."""
    return clamped(x, -math.inf if low is None else low, math.inf if high is None else high)


lowers(aten.relu, **_CLAMPS)(lambda context, x: clamp(context, x, 0))
lowers(aten.relu6, **_CLAMPS)(lambda context, x: clamp(context, x, 0, 6))
lowers(aten.clamp_max.default, **_CLAMPS)(lambda context, x, high: clamp(context, x, None, high))


@lowers(aten.maximum, aten.minimum, **_LINEAR)
def extremum(context: Context, x: Real, other: Real) -> Real:
    """Lowers ``maximum`` and ``minimum`` to MAXIMUM and MINIMUM."""
    return arithmetic.extremum(
        ops.MAXIMUM if context.op is aten.maximum.default else ops.MINIMUM, x, other
    )


@expands(aten.clamp.Tensor, aten.clamp_min.Tensor)
def clamp_by_tensors(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """Decomposes a clamp with tensor limits into ``maximum`` and ``minimum``."""
    x = x if low is None else torch.maximum(x, low)
    return x if high is None else torch.minimum(x, high)


expands(aten.clamp_max.Tensor)(torch.minimum)


@expands(aten.glu)
def glu(x: Tensor, dim: int) -> Tensor:
    """Decomposes ``glu`` into two slices, a sigmoid and a product."""
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).sigmoid()


limits("one operand must be a number", aten.atan2)
limits("integers only to one constant power", aten.pow.Tensor_Tensor)
