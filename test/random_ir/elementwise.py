"""Steps that build elementwise operators and reductions."""

from __future__ import annotations

import numpy as np

from random_ir.builder import ANY_TYPE, INTEGERS, NARROW, Builder, Step, require_int32
from torch_ethosu.passes.ir import DType, Op, Value, build, ops
from torch_ethosu.passes.ir.graph import require

_INT32, _BOOL = [DType.INT32], [DType.BOOL]
_ARITHMETIC = [ops.ADD, ops.ADD, ops.SUB, ops.MUL, ops.MAXIMUM, ops.MINIMUM]
_COMPARISONS = [ops.EQUAL, ops.GREATER, ops.GREATER_EQUAL]


def _pair(b: Builder, x: Value) -> tuple[Value, Value]:
    y = b.partner(x)
    return (x, y) if b.chance(0.5) else (y, x)


def _defined(b: Builder, op: Op, x: Value, y: Value) -> Value:
    exact = {ops.ADD: np.add, ops.SUB: np.subtract, ops.MUL: np.multiply}.get(op, np.maximum)
    require_int32(exact(b.data(x), b.data(y)))
    return op(x, y)


def quantized_binary(b: Builder) -> Value:
    """Widen both sides, combine, narrow: the form that becomes one NPU operation."""
    x, y = _pair(b, b.operand(NARROW))
    op = b.choice(_ARITHMETIC)
    factors = [1.0, 1.0]
    if op in (ops.ADD, ops.SUB):
        full = 2.0 ** (19 if x.dtype is DType.INT8 else 14)
        whole = float(b.integer(1, 3000))
        factors = b.choice(
            [
                [1.0, 1.0],
                [whole, whole],
                [whole, float(b.integer(1, 3000))],
                [full, full * b.rng.uniform(0.01, 1)],
                [full * b.rng.uniform(0.01, 1), full],
                [full, full / 2],
                list(b.rng.uniform(0.2, 300, 2)),
            ]
        )
    x, y = (b.rescale(v, DType.INT32, factor) for v, factor in zip((x, y), factors, strict=True))
    result = _defined(b, op, x, y)
    dtype = b.choice([x.inputs[0].dtype] * 4 + list(NARROW))
    unit = op in (ops.MAXIMUM, ops.MINIMUM) and b.chance(0.6)
    return b.rescale(result, dtype, 1.0 if unit else None, per_channel=0.03)


def arithmetic(b: Builder) -> Value:
    return _defined(b, b.choice(_ARITHMETIC), *_pair(b, b.operand(_INT32)))


def multiply(b: Builder) -> Value:
    x, y = _pair(b, b.operand(INTEGERS))
    if x.dtype is not DType.INT32:
        return ops.MUL(x, y)
    bits = int(np.abs(b.data(x) * b.data(y)).max()).bit_length()
    return ops.MUL(x, y, shift=b.integer(max(bits - 30, 0), bits - 3))


def divide(b: Builder) -> Value:
    x = b.operand(_INT32)
    require_int32(b.data(x))
    shape = b.broadcasting(x.shape)
    divisor = b.rng.integers(1, b.choice([4, 1000]), shape) * b.rng.choice([-1, 1], shape)
    return ops.INTDIV(x, b.source(divisor, DType.INT32))


def shift(b: Builder) -> Value:
    x = b.operand(_INT32 if b.target.is_u55 else INTEGERS)
    most = b.choice([3, x.dtype.bits - 1])
    count = b.source(b.rng.integers(0, most, b.broadcasting(x.shape), endpoint=True), x.dtype)
    if b.chance(0.5):
        return ops.ARITHMETIC_RIGHT_SHIFT(x, count, round=b.chance(0.6))
    return b.choice([ops.LOGICAL_LEFT_SHIFT, ops.LOGICAL_RIGHT_SHIFT])(x, count)


def unary(b: Builder) -> Value:
    op = b.choice([ops.ABS, ops.CLZ, ops.NEGATE, ops.BITWISE_NOT])
    x = b.operand(_INT32 if op in (ops.ABS, ops.CLZ) else INTEGERS)
    require_int32(b.data(x))
    if op is ops.NEGATE:
        return op(x, input_zp=b.zero_point(x.dtype), output_zp=b.zero_point(x.dtype))
    return op(x)


def bitwise(b: Builder) -> Value:
    op = b.choice([ops.BITWISE_AND, ops.BITWISE_OR, ops.BITWISE_XOR])
    return op(*_pair(b, b.operand(INTEGERS)))


def logical(b: Builder) -> Value:
    x = compare(b) if b.results and b.results[-1].dtype is not DType.BOOL else b.operand(_BOOL)
    op = b.choice([ops.LOGICAL_AND, ops.LOGICAL_OR, ops.LOGICAL_XOR, ops.LOGICAL_NOT])
    return op(x) if op is ops.LOGICAL_NOT else op(*_pair(b, x))


def compare(b: Builder) -> Value:
    x = b.operand(INTEGERS)
    # The other side is drawn from the same values, so that some are equal.
    y = b.source(b.rng.choice(b.data(x).ravel(), b.broadcasting(x.shape)), x.dtype)
    sides = [build.widen(v) for v in b.choice([(x, y), (y, x)])]
    return b.choice(_COMPARISONS)(*sides)


def select(b: Builder) -> Value:
    x, y = _pair(b, b.operand(ANY_TYPE))
    masks = [v for v in b.results if v.dtype is DType.BOOL and v.shape == x.shape]
    fresh = b.source(b.array(b.broadcasting(x.shape), DType.BOOL), DType.BOOL)
    return ops.SELECT(b.choice([*masks, fresh]), x, y)


def cast(b: Builder) -> Value:
    return ops.CAST(b.operand(ANY_TYPE), dtype=b.choice(ANY_TYPE))


def rescale(b: Builder) -> Value:
    return b.rescale(b.operand(INTEGERS), b.choice(INTEGERS), per_channel=0.3)


def rescale_unsigned(b: Builder) -> Value:
    """To unsigned and back, since no other operator may read unsigned data."""
    x = b.operand(NARROW)
    for side in ("output", "input"):
        x = b.rescale(x, b.choice(NARROW), per_channel=0)
        unsigned = x if side == "output" else x.inputs[0]
        zero_point = b.integer(0, 255) if unsigned.dtype is DType.INT8 else 0
        x = x.rebuilt(**{f"{side}_unsigned": True, f"{side}_zp": zero_point})
    require(min(x.shift) > 17, "the shift is too small")
    return x


def clamp(b: Builder) -> Value:
    x = b.operand(NARROW)
    low, high = sorted(b.rng.choice(b.data(x).ravel(), 2).tolist())
    return ops.CLAMP(x, low=low, high=b.choice([high, x.dtype.max]))


def table(b: Builder) -> Value:
    x = b.operand(NARROW)
    if x.dtype is DType.INT8:
        return ops.TABLE(x, table=b.rng.integers(-128, 128, 256, np.int8))
    knots = b.rng.integers(-16384, 16384, 513) + b.integer(-16384, 16384)
    fine = ops.TABLE(x, table=knots.astype(np.int16))
    if b.linear or b.chance(0.6):
        return build.rescale(fine, DType.INT16, 1 / 128)
    return fine


def reduce(b: Builder) -> Value:
    op = b.choice([ops.REDUCE_SUM, ops.REDUCE_SUM, ops.REDUCE_MAX, ops.REDUCE_MIN])
    x = b.operand(INTEGERS)
    axis = b.axis(x)
    if op is not ops.REDUCE_SUM:
        return op(x, axis=axis)
    x = build.widen(x, b.zero_point(x.dtype))
    require_int32(np.abs(b.data(x)).sum(axis))
    total = op(x, axis=axis)
    return total if b.chance(0.4) else b.rescale(total, b.choice(NARROW))


def reduce_bools(b: Builder) -> Value:
    x = compare(b) if b.results and b.results[-1].dtype is not DType.BOOL else b.operand(_BOOL)
    return b.choice([ops.REDUCE_ANY, ops.REDUCE_ALL])(x, axis=b.axis(x))


def argmax(b: Builder) -> Value:
    x = b.operand(NARROW)
    return ops.ARGMAX(x, axis=x.rank - 1 if b.target.is_u55 else b.axis(x))


STEPS: list[Step] = [
    *[quantized_binary] * 5,
    *[arithmetic, rescale, clamp, table, reduce] * 3,
    *[shift, unary, multiply] * 2,
    divide,
    bitwise,
    logical,
    compare,
    select,
    cast,
    rescale_unsigned,
    reduce_bools,
    argmax,
]
