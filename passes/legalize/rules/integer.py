"""Casts, rounding, and what works on whole numbers: bits, shifts, quotients and remainders."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import Unsupported
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.functions import Affine, Mapped, affine, as_function
from torch_ethosu.passes.legalize.grid import INT32, Grid
from torch_ethosu.passes.legalize.nodes import aten
from torch_ethosu.passes.legalize.registry import Context, Role, expands, hint, is_constant, lowers
from torch_ethosu.passes.legalize.rules.compare import combine_masks, truth
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, reach

# A 16-bit table cannot hold many steps, so these compute them.
_STEPS: dict[str, Any] = {
    "role": Role.POINTWISE,
    "tabulate": lambda x: as_function(x)[0].dtype is DType.INT8,
}


def _floor(x: Quantized, gain: float = 1.0, offset: float = 0.0) -> Value:
    """``floor(x * gain + offset)`` as int32."""
    bits = min(20, 28 - math.ceil(math.log2(reach(x) + 2)))
    if bits < 2:
        raise Unsupported("its result does not fit 32 bits")
    fixed = x.centred(x.grid.scale * abs(gain) * 2**bits)
    start = build.scalar(round((offset - 0.5) * 2**bits), fixed)
    lowered = ops.ADD(start, fixed) if gain > 0 else ops.SUB(start, fixed)
    return build.binary(ops.ARITHMETIC_RIGHT_SHIFT, lowered, bits)


def _rounded(x: Real, mode: str) -> Value:
    source = x.settled()
    if source.dtype is DType.INT32:
        return source.value
    if mode == "round":  # ties go to the even neighbour
        return ops.SUB(_floor(source, 0.5, 0.25), _floor(source, -0.5, 0.25))
    down, minus_up = _floor(source), _floor(source, -1.0)
    if mode == "trunc":
        return ops.SUB(*(build.clamp(each, 0, DType.INT32.max) for each in (down, minus_up)))
    return down if mode == "floor" else ops.SUB(build.scalar(0, minus_up), minus_up)


def _as_real(whole: Value, like: Real) -> Real:
    """In 16 bits if it fits, since only those can go on into real arithmetic."""
    if reach(like) >= DType.INT16.max:
        return Quantized(whole, INT32).on(Grid.covering(like.bounds, DType.INT16))
    return Quantized(build.rescale(whole, DType.INT16), Grid(DType.INT16))


@lowers(aten.floor, aten.ceil, aten.trunc, aten.round.default, **_STEPS)
def to_whole(b: Context, x: Real) -> Real:
    return x if b.is_integer else _as_real(_rounded(x, b.op._opname), x)


@lowers(aten.sign, role=Role.POINTWISE)
def sign(_: Context, x: Real) -> Real:
    return Quantized(build.clamp(x.to(INT32), -1, 1), INT32)


@lowers(aten._to_copy, role=Role.POINTWISE, tabulate=lambda x: isinstance(x, Mapped | Affine))
def cast(b: Context, x: Real, **_: Any) -> Real:
    if b.dtype is torch.bool:
        return truth(x)
    is_whole = x.home is not None and x.home.scale == 1
    return Quantized(_rounded(x, "trunc"), INT32) if b.is_integer and not is_whole else x


@lowers(
    aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor, role=Role.POINTWISE
)
def bitwise(b: Context, x: Real, other: Real) -> Real:
    if b.dtype is torch.bool:
        return combine_masks(b.op._opname, x, other)
    return arithmetic.integer(getattr(ops, b.op._opname.upper()), x, other)


@lowers(aten.bitwise_not, role=Role.POINTWISE)
def bitwise_not(_: Context, x: Real) -> Real:
    return arithmetic.integer(ops.SUB, Const(-1.0), x)


@lowers(aten.bitwise_left_shift.Tensor, role=Role.POINTWISE)
def shift_left(_: Context, x: Real, count: Real) -> Real:
    return arithmetic.integer(ops.LOGICAL_LEFT_SHIFT, x, count)


@lowers(aten.bitwise_right_shift.Tensor, role=Role.POINTWISE)
def shift_right(_: Context, x: Real, count: Real) -> Real:
    return arithmetic.integer(ops.ARITHMETIC_RIGHT_SHIFT, x, count, round=False)


for _python, _named in {
    "__and__": torch.bitwise_and,
    "__or__": torch.bitwise_or,
    "__xor__": torch.bitwise_xor,
    "__lshift__": torch.bitwise_left_shift,
    "__rshift__": torch.bitwise_right_shift,
}.items():
    expands(getattr(aten, _python).Tensor, getattr(aten, _python).Scalar)(_named)


def _quotient(b: Context, x: Real, other: Real, mode: str) -> Real:
    if not b.is_integer:
        if not isinstance(other, Const):
            raise Unsupported(
                "a division by a tensor needs the range of its result, from our quantizer"
            )
        ratio = affine(x, other.tensor.double().reciprocal().numpy())
        return _as_real(_rounded(ratio, mode), ratio)
    if mode == "floor" and isinstance(other, Const) and other.is_scalar:
        fraction, exponent = math.frexp(other.data.item())
        if fraction == 0.5:
            return shift_right(b, x, Const(float(exponent - 1)))
    quotient = arithmetic.integer(ops.INTDIV, x, other)
    if mode == "trunc":
        return quotient
    # One lower where what is left over has the opposite sign to the divisor.
    left = arithmetic.integer(ops.SUB, x, arithmetic.integer(ops.MUL, quotient, other))
    signs = arithmetic.integer(ops.MUL, sign(b, left), sign(b, other))
    return arithmetic.integer(ops.ADD, quotient, Quantized(build.clamp(signs.value, -1, 0), INT32))


@lowers(aten.div.Tensor_mode, **_STEPS)
def divide_and_round(b: Context, x: Real, other: Real, rounding_mode: str | None = None) -> Real:
    if rounding_mode is None:
        raise Unsupported("it has no rounding mode, and our quantizer has not rewritten it")
    return _quotient(b, x, other, rounding_mode)


@lowers(aten.remainder.Tensor, aten.fmod.Tensor, **_STEPS)
def remainder(b: Context, x: Real, other: Real) -> Real:
    quotient = _quotient(b, x, other, "floor" if b.op is aten.remainder.Tensor else "trunc")
    if b.is_integer:
        return arithmetic.integer(ops.SUB, x, arithmetic.integer(ops.MUL, quotient, other))
    assert isinstance(other, Const)
    multiple = affine(quotient, other.data).on(
        Grid.covering((0, reach(x) + reach(other)), DType.INT16)
    )
    return arithmetic.add(x, multiple, subtract=True)


def _needs_ratio(x: Tensor, other: Tensor | float) -> bool:
    return not is_constant(other) and torch.result_type(x, other).is_floating_point


@expands(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide_tensors(x: Tensor, other: Tensor | float, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if not _needs_ratio(x, other):
        return NotImplemented
    return getattr(torch, rounding_mode)(hint(x / other, wide=True))


expands(aten.floor_divide.default)(lambda x, other: torch.div(x, other, rounding_mode="floor"))


def _remainder_of_tensors(x: Tensor, other: Tensor, mode: str) -> Any:
    if not _needs_ratio(x, other):
        return NotImplemented
    return x - hint(hint(divide_tensors(x, other, mode), wide=True) * other, wide=True)


expands(aten.remainder.Tensor)(lambda x, other: _remainder_of_tensors(x, other, "floor"))
expands(aten.fmod.Tensor)(lambda x, other: _remainder_of_tensors(x, other, "trunc"))
