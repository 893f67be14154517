"""Casts, rounding, and what works on whole numbers: bits, shifts, quotients and remainders."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu._support.compat import name_of
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import MAX_MUL_SHIFT
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.qparams import INT32, QParams
from torch_ethosu.passes.legalize.registry import (
    Context,
    Role,
    expands,
    hint,
    is_constant,
    limits,
    lowers,
)
from torch_ethosu.passes.legalize.rules.compare import combine_masks, truth
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, calibrated, max_magnitude
from torch_ethosu.passes.legalize.unary import Affine, Lookup, affine, as_function

# Staircase functions. A 16-bit lookup table cannot hold many jumps, so only int8 inputs use one.
_STAIRCASE: dict[str, Any] = {
    "role": Role.POINTWISE,
    "use_lookup_table": lambda x: as_function(x)[0].dtype is DType.INT8,
}


def _floor(x: Quantized, gain: np.ndarray, offset: np.ndarray) -> Value:
    """Returns ``floor(x * gain + offset)`` as int32. Gain and offset broadcast with ``x``."""
    extent = max_magnitude(x) * np.abs(gain).max() + np.abs(offset).max() + 2
    bits = min(20, 28 - math.ceil(math.log2(extent)))
    if bits < 2:
        raise Unsupported(Reason.SIZE_LIMIT, "its result does not fit 32 bits")

    def constant(numbers: np.ndarray) -> Value:
        return build.with_rank(build.const(np.rint(numbers), DType.INT32), x.rank)

    # Without this, a whole result such as 9 / 3 could fall short by the last bit of the gain.
    nudge = 1 + extent * 2.0 ** (bits - 23)
    start, factor = constant((offset - 0.5) * 2**bits + nudge), x.qparams.scale * gain * 2**bits
    if factor.size == 1:
        lowered = (ops.ADD if factor.item() > 0 else ops.SUB)(start, x.centred(abs(factor.item())))
    else:
        shift = min(30 - math.frexp(np.abs(factor).max())[1], MAX_MUL_SHIFT)
        lowered = ops.ADD(start, ops.MUL(x.centred(), constant(factor * 2**shift), shift=shift))
    return build.binary(ops.ARITHMETIC_RIGHT_SHIFT, lowered, bits)


def _rounded(x: Real, mode: str) -> Value:
    """Returns ``x`` as int32, rounded by ``mode``: floor, ceil, trunc or round."""
    gain, offset = np.array(1.0), np.array(0.0)
    # A gain and an offset are applied here, where they cost no rounding of their own.
    if (
        isinstance(x, Affine)
        and x.low == -x.high == -math.inf
        and x.source.dtype is not DType.INT32
    ):
        shape = (1,) * (x.rank - x.source.rank) + x.source.shape
        gain, offset, x = x.gain, x.offset, x.source.reshape(shape)
    source = x.materialized()
    if source.dtype is DType.INT32:
        return source.value

    def floor(times: float, plus: float = 0.0) -> Value:
        return _floor(source, gain * times, offset * times + plus)

    if mode == "round":  # ties go to the even neighbour
        return ops.SUB(floor(0.5, 0.25), floor(-0.5, 0.25))
    down, minus_up = floor(1.0), floor(-1.0)
    if mode == "trunc":
        return ops.SUB(*(build.clamp(each, 0, DType.INT32.max) for each in (down, minus_up)))
    return down if mode == "floor" else ops.SUB(build.scalar(0, minus_up), minus_up)


def _covering_whole(extent: float) -> QParams:
    """Returns 16-bit qparams up to ``extent``, whose scale is a power of two."""
    return QParams(DType.INT16, 2.0 ** math.ceil(math.log2(extent / DType.INT16.max)))


def _as_real(whole: Value, like: Real) -> Real:
    """Returns int32 whole numbers as a 16-bit tensor, which float arithmetic can go on with."""
    if max_magnitude(like) >= DType.INT16.max:
        return Quantized(whole, INT32).quantized(QParams.covering(like.bounds, DType.INT16))
    return Quantized(build.rescale(whole, DType.INT16), QParams(DType.INT16))


@lowers(aten.floor, aten.ceil, aten.trunc, aten.round.default, **_STAIRCASE)
def to_whole(context: Context, x: Real) -> Real:
    """Lowers floor, ceil, trunc and round to fixed-point shifts."""
    return x if context.is_integer else _as_real(_rounded(x, name_of(context.op)), x)


@lowers(aten.sign, role=Role.POINTWISE)
def sign(_: Context, x: Real) -> Real:
    """Lowers the sign of an integer to a clamp."""
    return Quantized(build.clamp(x.to(INT32), -1, 1), INT32)


def _continues_8_bit_chain(x: Real) -> bool:
    return isinstance(x, Lookup | Affine) and as_function(x)[0].dtype is DType.INT8


@lowers(aten._to_copy, role=Role.POINTWISE, use_lookup_table=_continues_8_bit_chain)
def cast(context: Context, x: Real, **_: Any) -> Real:
    """Lowers a cast: to bool is ``x != 0``, float to integer truncates, and others are free."""
    if context.dtype is torch.bool:
        return truth(x)
    is_whole = x.calibrated_qparams is not None and x.calibrated_qparams.scale == 1
    return Quantized(_rounded(x, "trunc"), INT32) if context.is_integer and not is_whole else x


def _masked(x: Value, bits: int) -> Value:
    """Returns ``x & bits`` from shifts, one run of ones at a time: the U55 has no bitwise AND."""

    def from_bit(first: int) -> Value:
        high = build.binary(ops.ARITHMETIC_RIGHT_SHIFT, x, first, round=False)
        return build.binary(ops.LOGICAL_LEFT_SHIFT, high, first) if first else x

    runs = [run.span() for run in re.finditer("1+", f"{bits % 2**32:032b}"[::-1])]
    parts = [
        from_bit(start) if end == 32 else ops.SUB(from_bit(start), from_bit(end))
        for start, end in runs
    ]
    return functools.reduce(ops.ADD, parts) if parts else build.binary(ops.MUL, x, 0)


@lowers(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor, **_STAIRCASE)
def bitwise(context: Context, x: Real, other: Real) -> Real:
    """Lowers and, or and xor to TOSA's bitwise operators, or with one constant on the U55 to
    shifts.
    """
    if context.dtype is torch.bool:
        return combine_masks(name_of(context.op), x, other)
    if isinstance(x, Const):
        x, other = other, x
    if context.target.has_bitwise or not (isinstance(other, Const) and other.is_scalar):
        return arithmetic.integer(getattr(ops, name_of(context.op).upper()), x, other)
    value, bits = x.to(INT32), int(other.data.item())
    both = _masked(value, bits)
    if context.op is aten.bitwise_and.Tensor:
        return Quantized(both, INT32)
    only_x = ops.SUB(value, both)
    rest = build.scalar(bits, both)
    rest = rest if context.op is aten.bitwise_or.Tensor else ops.SUB(rest, both)
    return Quantized(ops.ADD(only_x, rest), INT32)


@lowers(aten.bitwise_not, **_STAIRCASE)
def bitwise_not(_: Context, x: Real) -> Real:
    """Lowers ``~x`` to ``-1 - x``."""
    return arithmetic.integer(ops.SUB, Const(-1.0), x)


def _limited(count: Real, most: int) -> Real:
    """Returns shift counts limited to ``most``, which also replaces negative ones.

    PyTorch treats a negative count as too large, and TOSA leaves one above 31 undefined.
    """
    if isinstance(count, Const):
        return Const(np.where(count.data < 0, most, count.data.clip(max=most)).astype(np.int32))
    value = count.to(INT32)
    if_negative = build.binary(ops.MUL, build.clamp(value, -1, 0), -most)
    return Quantized(ops.ADD(build.clamp(value, 0, most), if_negative), INT32)


@lowers(aten.bitwise_left_shift.Tensor, **_STAIRCASE)
def shift_left(context: Context, x: Real, count: Real) -> Real:
    """Lowers ``<<`` to one shift, or to two where the count may reach 32."""
    bits = 8 * context.dtype.itemsize
    first = _limited(count, min(bits, 31))
    shifted = arithmetic.integer(ops.LOGICAL_LEFT_SHIFT, x, first)
    if bits < 32 or (isinstance(first, Const) and first.data.max() < 31):
        return shifted
    last_bit = arithmetic.integer(ops.SUB, _limited(count, 32), first)
    return arithmetic.integer(ops.LOGICAL_LEFT_SHIFT, shifted, last_bit)


@lowers(aten.bitwise_right_shift.Tensor, **_STAIRCASE)
def shift_right(_: Context, x: Real, count: Real) -> Real:
    """Lowers ``>>`` to an arithmetic shift that does not round."""
    return arithmetic.integer(ops.ARITHMETIC_RIGHT_SHIFT, x, _limited(count, 31), round=False)


for _python, _named in {
    "__and__": torch.bitwise_and,
    "__or__": torch.bitwise_or,
    "__xor__": torch.bitwise_xor,
    "__lshift__": torch.bitwise_left_shift,
    "__rshift__": torch.bitwise_right_shift,
}.items():
    expands(getattr(aten, _python).Tensor, getattr(aten, _python).Scalar)(_named)


def _over_constant(x: Value, divisor: int, mode: str) -> Value:
    """Divides int32 by a constant, using a multiplication and a correction.

    The U55 can do that too, and the U85 does it faster than it divides.
    """
    if divisor < 0:
        return _over_constant(ops.SUB(build.scalar(0, x), x), -divisor, mode)
    if mode == "trunc":
        x = ops.SUB(x, build.binary(ops.MUL, build.clamp(x, -1, 0), divisor - 1))
    bits = (divisor - 1).bit_length()
    if divisor == 1 << bits:
        return build.binary(ops.ARITHMETIC_RIGHT_SHIFT, x, bits, round=False)
    scaled = build.binary(ops.MUL, x, 2 ** (30 + bits) // divisor, shift=31)
    estimate = build.binary(ops.ARITHMETIC_RIGHT_SHIFT, scaled, bits - 1, round=False)
    rest = ops.SUB(x, build.binary(ops.MUL, estimate, divisor))
    too_low = build.clamp(build.binary(ops.SUB, rest, divisor - 1), 0, 1)
    return ops.ADD(ops.ADD(estimate, build.clamp(rest, -1, 0)), too_low)


def _quotient(context: Context, x: Real, other: Real, mode: str) -> Real:
    """Returns ``x / other``, rounded by ``mode``: floor or trunc."""
    if not context.is_integer:
        if not isinstance(other, Const):
            raise Unsupported(
                Reason.NOT_QUANTIZED,
                "it divides by a run-time tensor, which needs the model to be quantized by "
                "EthosUQuantizer",
            )
        ratio = affine(x, other.tensor.double().reciprocal().numpy())
        return _as_real(_rounded(ratio, mode), ratio)
    if isinstance(other, Const) and other.is_scalar and 0 < abs(other.data.item()) <= 2**29:
        return Quantized(_over_constant(x.to(INT32), int(other.data.item()), mode), INT32)
    quotient = arithmetic.integer(ops.INTDIV, x, other)
    if mode == "trunc":
        return quotient
    # The floor is one lower where the remainder has the opposite sign to the divisor.
    rest = arithmetic.integer(ops.SUB, x, arithmetic.integer(ops.MUL, quotient, other))
    signs = arithmetic.integer(ops.MUL, sign(context, rest), sign(context, other))
    return arithmetic.integer(ops.ADD, quotient, Quantized(build.clamp(signs.value, -1, 0), INT32))


@lowers(aten.div.Tensor_mode, **_STAIRCASE)
def divide_and_round(
    context: Context, x: Real, other: Real, rounding_mode: str | None = None
) -> Real:
    """Lowers a rounding division to a multiplication, or to INTDIV for a tensor of divisors."""
    if rounding_mode is None:
        raise Unsupported(
            Reason.NOT_QUANTIZED,
            "it has no rounding mode, which needs the model to be quantized by EthosUQuantizer",
        )
    return _quotient(context, x, other, rounding_mode)


@lowers(aten.remainder.Tensor, aten.fmod.Tensor, **_STAIRCASE)
def remainder(context: Context, x: Real, other: Real) -> Real:
    """Lowers ``remainder`` and ``fmod`` to ``x - quotient * other``."""
    quotient = _quotient(
        context, x, other, "floor" if context.op is aten.remainder.Tensor else "trunc"
    )
    if context.is_integer:
        return arithmetic.integer(ops.SUB, x, arithmetic.integer(ops.MUL, quotient, other))
    assert isinstance(other, Const)
    # These scales keep whole numbers exact.
    reach = max_magnitude(x) + max_magnitude(other)
    multiple = affine(quotient, other.data)
    if not other.is_scalar and (other.data == np.rint(other.data)).all():
        divisors = other.quantized(_covering_whole(max_magnitude(other)))
        multiple = arithmetic.multiply(quotient, divisors)
    rest = arithmetic.add(x, multiple.quantized(_covering_whole(reach)), subtract=True)
    return calibrated(rest, _covering_whole(max_magnitude(other)))


def _needs_ratio(x: Tensor, other: Tensor | float) -> bool:
    """Returns whether this is a float division by a run-time tensor."""
    return not is_constant(other) and torch.result_type(x, other).is_floating_point


def _divmod(x: Tensor, y: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Returns the quotient and remainder of float tensors.

    A quantized ratio may fall just short of a whole number, so the remainder's sign corrects it.
    """

    def wide(tensor: Tensor) -> Tensor:
        return hint(tensor, wide=True)

    if mode == "trunc":
        quotient, rest = _divmod(x.abs(), y.abs(), "floor")
        return wide(quotient) * (x.sign() * y.sign()), wide(rest) * x.sign()
    nearest = wide(wide(x / y).round())
    rest = wide(x - wide(nearest * y))
    too_far = (wide(rest * y.sign()) < 0).to(rest.dtype)
    return nearest - too_far, rest + too_far * y


@expands(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide_tensors(x: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    """Decomposes a division that does not round, or whose divisor is a run-time float tensor."""
    if rounding_mode is None:
        return x / other
    return _divmod(x, other, rounding_mode)[0] if _needs_ratio(x, other) else NotImplemented


def _remainder_of_tensors(x: Tensor, other: Tensor, mode: str) -> Any:
    """Decomposes a remainder whose divisor is a run-time tensor."""
    if _needs_ratio(x, other):
        return _divmod(x, other, mode)[1]
    # Where the CPU divides, this avoids ExecuTorch's remainder, which is wrong for negative ints.
    return NotImplemented if is_constant(other) else x - x.div(other, rounding_mode=mode) * other


def _with_number_first(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """Returns a decomposition that turns a number as first operand into a tensor."""
    return lambda number, x: function(x.new_full((), number, dtype=torch.result_type(number, x)), x)


expands(aten.floor_divide.default)(lambda x, other: torch.div(x, other, rounding_mode="floor"))
expands(aten.remainder.Tensor)(lambda x, other: _remainder_of_tensors(x, other, "floor"))
expands(aten.fmod.Tensor)(lambda x, other: _remainder_of_tensors(x, other, "trunc"))
for _name in (
    "remainder",
    *(f"bitwise_{n}" for n in ("and", "or", "xor", "left_shift", "right_shift")),
):
    expands(getattr(aten, _name).Scalar_Tensor)(_with_number_first(getattr(torch, _name)))


limits(
    "integers only by one constant",
    *(aten.div.Tensor_mode, aten.floor_divide.default, aten.remainder.Tensor, aten.fmod.Tensor),
    only_u55=True,
)
limits(
    "integers only with one constant",
    *(aten.bitwise_and.Tensor, aten.bitwise_or.Tensor, aten.bitwise_xor.Tensor),
    *(aten.__and__.Tensor, aten.__or__.Tensor, aten.__xor__.Tensor),
    only_u55=True,
)
