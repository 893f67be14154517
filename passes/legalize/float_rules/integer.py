"""Logic, and what works on whole numbers: quotients, remainders and shifts."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Op, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import plain
from torch_ethosu.passes.legalize.float_rules.arithmetic import as_mask, check_constants, div
from torch_ethosu.passes.legalize.plain import BOOL, FLOAT, Plain, apply
from torch_ethosu.passes.legalize.qparams import INT32
from torch_ethosu.passes.legalize.registry import Context, lowers_in_float
from torch_ethosu.passes.legalize.tensors import Const, Real, max_magnitude


def _logic(op: Op, context: Context, *operands: Real) -> Real:
    if context.dtype is torch.bool:
        return as_mask(apply(op, *(x.to(BOOL) for x in operands)))
    if op is ops.LOGICAL_NOT:
        (x,) = operands
        inverted = plain.added(ops.SUB, Const(torch.tensor(-1)), x)
        least, most = -1 - x.bounds[1], -1 - x.bounds[0]
        return Plain(x.shape, context.dtype, (least, most), inverted.to)
    raise Unsupported(Reason.DATA_TYPE, "TOSA's float profile has no bitwise operations")


for _name in ("and", "or", "xor", "not"):
    _bitwise = getattr(getattr(aten, f"bitwise_{_name}"), "default" if _name == "not" else "Tensor")
    lowers_in_float(getattr(aten, f"logical_{_name}"), _bitwise)(
        functools.partial(_logic, getattr(ops, f"LOGICAL_{_name.upper()}"))
    )


def _one_if_negative(x: Value) -> Value:
    """Returns int32 that is 1 where floats are negative, and else 0."""
    return as_mask(apply(ops.GREATER, 0, x)).to(INT32)


@lowers_in_float(aten.div.Tensor_mode, aten.remainder.Tensor, aten.fmod.Tensor)
def divide_whole(context: Context, x: Real, other: Real, rounding_mode: str | None = None) -> Any:
    """Lowers the quotient or remainder of integers to INTDIV, which truncates."""
    is_quotient = context.op is aten.div.Tensor_mode
    if is_quotient and rounding_mode is None:
        return div(context, x, other)
    if not context.is_integer:
        raise Unsupported(
            Reason.ARGUMENTS, "it needs the exact remainder of floats, which TOSA lacks"
        )
    check_constants(x, other)
    dividend, divisor = plain.as_int32(x, other)
    quotient = ops.INTDIV(dividend, divisor)
    rest = ops.SUB(dividend, ops.MUL(quotient, divisor))
    if rounding_mode == "floor" or context.op is aten.remainder.Tensor:
        # The floor is one lower where the remainder has the opposite sign to the divisor.
        lower = _one_if_negative(apply(ops.MUL, ops.CAST(rest, dtype=DType.FP32), other.to(FLOAT)))
        quotient, rest = ops.SUB(quotient, lower), ops.ADD(rest, ops.MUL(lower, divisor))
    most = max_magnitude(x if is_quotient else other)
    return Plain.of(quotient if is_quotient else rest, torch.int32, (-most, min(most, 2**31 - 1)))


@lowers_in_float(aten.bitwise_left_shift.Tensor, aten.bitwise_right_shift.Tensor)
def shift(context: Context, x: Real, count: Real) -> Real:
    """Lowers ``<<`` and ``>>`` to logical shifts. A negative count is too large, as in PyTorch."""
    counts = count.to(FLOAT)
    counts = apply(ops.SELECT, apply(ops.GREATER, 0, counts), 32, counts)
    value, steps = plain.as_int32(x, Plain.of(build.clamp(counts, 0, 31), torch.int32, (0, 31)))
    most = max_magnitude(x)
    if context.op is aten.bitwise_left_shift.Tensor:
        is_kept = _one_if_negative(build.with_rank(apply(ops.SUB, counts, 32), value.rank))
        most *= 2.0 ** (min(count.bounds[1], 64) if count.bounds[0] >= 0 else 64)
        return Plain.of(
            ops.MUL(ops.LOGICAL_LEFT_SHIFT(value, steps), is_kept), torch.int32, (-most, most)
        )
    # A negative number is inverted before and after the shift, which fills it with ones.
    negative = _one_if_negative(ops.CAST(value, dtype=DType.FP32))
    sign = build.binary(ops.ADD, build.binary(ops.MUL, negative, -2), 1)
    shifted = ops.LOGICAL_RIGHT_SHIFT(ops.MUL(ops.ADD(value, negative), sign), steps)
    return Plain.of(ops.SUB(ops.MUL(shifted, sign), negative), torch.int32, x.bounds)
