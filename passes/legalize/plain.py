"""Tensors as the float profile's rules see them, without qparams.

That profile can add, multiply and divide int32, but cannot compare or even reshape it. So integers
are held as floats wherever their bounds show that this is exact. Larger ones are held as int32, and
rules work on their high and low 16 bits, each as a float.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torch_ethosu.passes.ir import DType, Op, Shape, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.qparams import INT32, Bounds, QParams
from torch_ethosu.passes.legalize.tensors import Const, Real, Rearrangement, max_magnitude

#: Every whole number up to this is a float32.
MAX_EXACT = 2**24
UNBOUNDED = (-math.inf, math.inf)
_HALF = 2**16


@dataclass(frozen=True)
class Form(QParams):
    """How a rule asks for a tensor's values. It stands where the integer rules pass qparams."""

    #: 0 or 1 asks for the high or the low half of an integer.
    half: int | None = None

    def quantize(self, reals: Any) -> Any:
        with np.errstate(over="ignore"):
            part = reals if self.half is None else np.divmod(reals, _HALF)[self.half]
            return np.asarray(part).astype(self.dtype.numpy)


FLOAT, BOOL = Form(DType.FP32), Form(DType.BOOL)
HIGH, LOW = Form(DType.FP32, half=0), Form(DType.FP32, half=1)


def apply(op: Op, *operands: Value | float) -> Value:
    """Builds an elementwise operator on tensors of any rank and on float numbers."""
    values = [x if isinstance(x, Value) else build.const(x, DType.FP32) for x in operands]
    rank = max(x.rank for x in values)
    return op(*(build.with_rank(x, rank) for x in values))


def _joined(high: Value, low: Value) -> Value:
    """Returns ``high * 2**16 + low`` as int32, wrapped around. MUL wraps, and ADD must not."""
    carry = ops.FLOOR(apply(ops.MUL, low, 1 / _HALF))
    high, low = apply(ops.ADD, high, carry), ops.SUB(low, apply(ops.MUL, carry, _HALF))
    high, low = (ops.CAST(each, dtype=DType.INT32) for each in (high, low))
    return build.binary(ops.ADD, build.binary(ops.MUL, high, _HALF), low)


def _converted(x: Value, form: QParams) -> Value:
    """Returns a bool, float or int32 value in any form."""
    if form in (HIGH, LOW) and x.dtype is DType.INT32:
        high = build.binary(ops.INTDIV, x, _HALF)
        part = high if form == HIGH else ops.SUB(x, build.binary(ops.MUL, high, _HALF))
        return ops.CAST(part, dtype=DType.FP32)
    if form in (HIGH, LOW):
        x = _converted(x, FLOAT)
        high = ops.FLOOR(apply(ops.MUL, x, 1 / _HALF))
        return high if form == HIGH else ops.SUB(x, apply(ops.MUL, high, _HALF))
    if x.dtype is form.dtype:
        return x
    if form == BOOL:
        return ops.LOGICAL_NOT(apply(ops.EQUAL, _converted(x, FLOAT), 0))
    if x.dtype is DType.BOOL:
        return _converted(apply(ops.SELECT, x, 1, 0), form)
    return ops.CAST(x, dtype=form.dtype)


def range_of(kind: torch.dtype) -> Bounds:
    """Returns the values that a tensor of this type can hold here, where int64 has 32 bits."""
    if kind.is_floating_point:
        return UNBOUNDED
    if kind is torch.bool:
        return 0, 1
    limits = torch.iinfo(torch.int32 if kind is torch.int64 else kind)
    return limits.min, limits.max


def kind_of(x: Real) -> torch.dtype:
    """Returns PyTorch's type of an operand of a float rule."""
    assert isinstance(x, Const | Plain)
    return x.tensor.dtype if isinstance(x, Const) else x.kind


def is_large(x: Real) -> bool:
    """Returns whether an operand holds integers that a float may not hold exactly."""
    return not kind_of(x).is_floating_point and max_magnitude(x) > MAX_EXACT


class PlainConst(Const):
    """A constant that may hold NaN, which a quantized one may not."""

    @cached_property
    def data(self) -> np.ndarray:
        return self.tensor.double().numpy()

    def transformed(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Const:
        return PlainConst(function(self.tensor))


class Plain(Real):
    """A tensor of PyTorch's type ``kind``. ``in_form`` builds its IR in a given ``Form``."""

    def __init__(
        self, shape: Shape, kind: torch.dtype, bounds: Bounds, in_form: Callable[[QParams], Value]
    ) -> None:
        self.shape, self.kind, self._bounds, self._in_form = tuple(shape), kind, bounds, in_form
        self._built: dict[QParams, Value] = {}
        #: The IR value, once the tensor is computed.
        self.value: Value | None = None

    @staticmethod
    def of(value: Value, kind: torch.dtype = torch.float32, bounds: Bounds | None = None) -> Plain:
        """Returns a computed tensor. Its bounds are those of its type, unless they are given."""
        x = Plain(value.shape, kind, bounds or range_of(kind), lambda form: _converted(value, form))
        x.value = value
        return x

    @property
    def bounds(self) -> Bounds:
        return self._bounds

    def to(self, qparams: QParams) -> Value:
        if qparams not in self._built:
            if qparams != INT32 or self.value is not None:
                value = self._in_form(qparams)
            elif is_large(self):
                value = _joined(self.to(HIGH), self.to(LOW))
            else:
                value = _converted(self.to(FLOAT), INT32)
            self._built[qparams] = value
        return self._built[qparams]

    def rearranged(self, rearrange: Rearrangement) -> Plain:
        probe = ops.INPUT(shape=self.shape, dtype=DType.FP32)
        if (moved := rearrange(probe)) is probe:
            return self
        return Plain(moved.shape, self.kind, self.bounds, lambda form: rearrange(self.to(form)))

    def as_positions(self, size: int, wraps: bool) -> Plain:
        """Returns these indices from 0 to size - 1. If ``wraps``, -1 is the last."""
        check_exact(size)
        x = self.to(FLOAT)
        if wraps:
            x = apply(ops.SELECT, apply(ops.GREATER, 0, x), apply(ops.ADD, x, size), x)
        return Plain.of(build.clamp(x, 0, size - 1), torch.int32, (0, size - 1))


def check_exact(magnitude: float) -> None:
    """Refuses an operator that needs whole numbers of this size as floats."""
    if magnitude > MAX_EXACT:
        raise Unsupported(
            Reason.DATA_TYPE,
            "TOSA's float profile can do it only in float32, and its integers may exceed 2**24",
        )


def exactly(x: Real) -> Value:
    """Returns an operand as floats, or refuses the operator if that could round an integer."""
    if is_large(x):
        check_exact(max_magnitude(x))
    return x.to(FLOAT)


def common_shape(tensors: Sequence[Real]) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in tensors))


def added(op: Op, a: Real, b: Real) -> Plain:
    """Returns the ADD or SUB of two integer tensors, which holds for each half alike."""
    most = max_magnitude(a) + max_magnitude(b)
    shape = common_shape((a, b))
    return Plain(shape, torch.int32, (-most, most), lambda f: apply(op, a.to(f), b.to(f)))


def as_int32(*tensors: Real) -> list[Value]:
    """Returns integer tensors as int32 values of one rank."""
    rank = max(x.rank for x in tensors)
    return [x.reshape((1,) * (rank - x.rank) + x.shape).to(INT32) for x in tensors]


def multiplied(a: Real, b: Real) -> Plain:
    """Returns the product of two integer tensors."""
    most = max_magnitude(a) * max_magnitude(b)
    if most > MAX_EXACT:
        product = ops.MUL(*as_int32(a, b))
    else:  # adding zero turns -0 into 0
        product = apply(ops.ADD, apply(ops.MUL, a.to(FLOAT), b.to(FLOAT)), 0)
    return Plain.of(product, torch.int32, (-most, most))


def wrapped(x: Value, kind: torch.dtype) -> Value:
    """Wraps whole floats around into the range of an 8- or 16-bit type, as PyTorch does."""
    period = 256**kind.itemsize
    x = ops.SUB(x, apply(ops.MUL, ops.FLOOR(apply(ops.MUL, x, 1 / period)), period))
    if not kind.is_signed:
        return x
    return ops.SELECT(apply(ops.GREATER_EQUAL, x, period / 2), apply(ops.SUB, x, period), x)


def _as_bool(x: Real) -> Value:
    """Builds a bool tensor. It goes through floats where it is indexed, as GATHER has no bool."""
    direct = x.to(BOOL)
    waiting = [direct]
    while waiting:
        if (value := waiting.pop()).op in (ops.TAKE, ops.GATHER, ops.SCATTER):
            return _converted(x.to(FLOAT), BOOL)
        if value.op in (ops.RESHAPE, ops.TRANSPOSE, ops.CONCAT, ops.TILE, ops.SLICE):
            waiting += value.inputs
    return direct


def computed(x: Real, kind: torch.dtype) -> Plain:
    """Builds a rule's result as a tensor of PyTorch's type ``kind``."""
    if kind.is_floating_point:
        return Plain.of(x.to(FLOAT))
    if kind is torch.bool:
        return Plain.of(_as_bool(x), kind)
    (low, high), (least, most) = x.bounds, range_of(kind)
    fits = least <= low and high <= most
    if kind is torch.int64 and not fits:
        raise Unsupported(Reason.DATA_TYPE, "its int64 values may exceed TOSA's 32 bits")
    if kind.itemsize < 4 and not fits:
        return Plain.of(wrapped(x.to(LOW if max_magnitude(x) > MAX_EXACT else FLOAT), kind), kind)
    whole = x if isinstance(x, Plain) else Plain(x.shape, kind, x.bounds, x.to)
    form = INT32 if max_magnitude(x) > MAX_EXACT else FLOAT
    return Plain.of(whole.to(form), kind, x.bounds if fits else None)
