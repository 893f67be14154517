"""Arithmetic on two tensors, in the forms that Vela fuses into one operation."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import DType, Op, Shape, Value, build, ops
from torch_ethosu.passes.ir.target import ADD_MULTIPLIER, Target
from torch_ethosu.passes.legalize.qparams import INT32, MASK, QParams
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Deferred,
    Quantized,
    Real,
    accumulated,
    joint_bounds,
)


def common_shape(*tensors: Real) -> Shape:
    return np.broadcast_shapes(*(x.shape for x in tensors))


def _aligned(*tensors: Real) -> list[Real]:
    """Returns the tensors with equal ranks, and constants without repeats that broadcast anyway."""
    shape = common_shape(*tensors)
    compact = [x.compact() if isinstance(x, Const) else x for x in tensors]
    operands = compact if common_shape(*compact) == shape else tensors
    return [x.reshape((1,) * (len(shape) - x.rank) + x.shape) for x in operands]


def _materialized_pair(a: Real, b: Real) -> tuple[Quantized, Quantized]:
    """Materializes two tensors in one type, without which Vela does not fuse their rescales."""
    narrow = all(x.dtype is DType.INT8 for x in (a, b) if not isinstance(x, Const))
    first, second = (x.materialized(DType.INT8 if narrow else DType.INT16) for x in _aligned(a, b))
    return first, second


def add(a: Real, b: Real, subtract: bool = False) -> Real:
    """Returns ``a + b`` or ``a - b``: both are rescaled to a common scale in int32."""
    x, y = _materialized_pair(a, b)
    unit = max(x.qparams.scale, y.qparams.scale)
    if x.qparams.scale != y.qparams.scale:
        unit /= ADD_MULTIPLIER[x.dtype]
    operands = (each.centred(each.qparams.scale / unit) for each in (x, y))
    low, high = (-b.bounds[1], -b.bounds[0]) if subtract else b.bounds
    total = (ops.SUB if subtract else ops.ADD)(*operands)
    return accumulated(total, unit, (a.bounds[0] + low, a.bounds[1] + high))


def multiply(a: Real, b: Real) -> Real:
    """Returns ``a * b``, as an int32 product whose requantization is deferred."""
    x, y = _materialized_pair(a, b)
    corners = np.outer(a.bounds, b.bounds)
    product = ops.MUL(x.centred(), y.centred())
    return accumulated(product, x.qparams.scale * y.qparams.scale, (corners.min(), corners.max()))


def min_or_max(op: Op, a: Value, b: Value) -> Value:
    """Builds MAXIMUM or MINIMUM of two IR values that have the same qparams."""
    return build.rescale(build.binary(op, build.widen(a), build.widen(b)), a.dtype)


def extremum(op: Op, a: Real, b: Real) -> Real:
    """Returns MAXIMUM or MINIMUM of two tensors. Both commute with rounding and saturation."""
    x, y = _aligned(a, b)
    return Deferred(
        common_shape(a, b),
        joint_bounds(a, b),
        lambda qparams: min_or_max(op, x.to(qparams), y.to(qparams)),
    )


def integer(op: Op, a: Real, b: Real, **attrs: bool) -> Quantized:
    """Applies an int32 operator to two integer tensors."""
    x, y = _aligned(a, b)
    return Quantized(op(x.to(INT32), y.to(INT32), **attrs), INT32)


def lookup(x: Value, entries: np.ndarray) -> Value:
    """Builds an int8 lookup table, given its entries for the inputs -128 to 127."""
    return ops.TABLE(x, table=np.asarray(entries).astype(np.int8))


def _ceiling(mask: Real, dtype: DType, when: bool) -> Value:
    """Returns the type's largest value where the mask equals ``when``, and else its smallest."""
    if isinstance(mask, Const):
        return build.const(np.where((mask.data != 0) == when, dtype.max, dtype.min), dtype)
    signs = lookup(mask.to(MASK), np.where((np.arange(-128, 128) != 0) == when, 127, -128))
    return signs if dtype is DType.INT8 else build.rescale(signs, dtype, 512)


def select(mask: Real, a: Real, b: Real, target: Target) -> Real:
    """Returns ``where(mask, a, b)``, built from minima and maxima, or from products for int32.

    The U55 has those too, and they are no slower than the U85's SELECT.
    """
    shape = common_shape(mask, a, b)
    mask, a, b = _aligned(mask, a, b)

    def finish(qparams: QParams) -> Value:
        x, y = a.to(qparams), b.to(qparams)
        if qparams.dtype is DType.INT32:
            flags = mask.to(MASK)
            # A bool input may hold any byte, whose product with a large integer would overflow.
            keep = build.widen(flags if flags.op is ops.TABLE else build.clamp(flags, 0, 1))
            drop = ops.SUB(build.scalar(1, keep), keep)
            return ops.ADD(ops.MUL(keep, x), ops.MUL(drop, y))
        if not target.has_two_way_broadcast and shape in (x.shape, y.shape) and x.shape != y.shape:
            # The U55 cannot broadcast both operands of one operation, so each step involves
            # the operand that has the full shape.
            whole, small, when = (y, x, True) if y.shape == shape else (x, y, False)
            if np.broadcast_shapes(small.shape, mask.shape) not in (small.shape, mask.shape):
                opened = min_or_max(ops.MAXIMUM, whole, _ceiling(mask, qparams.dtype, when))
                others = min_or_max(ops.MINIMUM, whole, _ceiling(mask, qparams.dtype, not when))
                return min_or_max(ops.MAXIMUM, min_or_max(ops.MINIMUM, opened, small), others)
        kept = [
            min_or_max(ops.MINIMUM, side, _ceiling(mask, qparams.dtype, when))
            for side, when in ((x, True), (y, False))
            if side.op is not ops.CONST or (side.data > qparams.dtype.min).any()
        ] or [x]
        either = kept[0] if len(kept) == 1 else min_or_max(ops.MAXIMUM, *kept)
        return build.broadcast_to(either, shape)

    return Deferred(shape, joint_bounds(a, b), finish)


def sign_of_difference(a: Real, b: Real) -> Value:
    """Returns an int8 value that is negative, zero or positive as ``a - b`` is."""
    if DType.INT32 not in (a.dtype, b.dtype):
        calibrated = [x.calibrated_qparams for x in (a, b) if x.calibrated_qparams]
        scale = min(
            (qparams.scale for qparams in calibrated),
            default=min(x.materialized().qparams.scale for x in (a, b)),
        )
        # Values with different qparams rarely coincide: within half the smaller scale is equal.
        return add(a, b, subtract=True).to(QParams(DType.INT8, scale))
    x, y = (each.to(INT32) for each in _aligned(a, b))
    # Clamping x to y +- 1 first keeps the difference from overflowing.
    below = build.binary(ops.SUB, build.clamp(y, DType.INT32.min + 1, DType.INT32.max), 1)
    above = build.binary(ops.ADD, build.clamp(y, DType.INT32.min, DType.INT32.max - 1), 1)
    return build.rescale(ops.SUB(ops.MINIMUM(ops.MAXIMUM(x, below), above), y), DType.INT8)


def wrapped(x: Value, qparams: QParams) -> Value:
    """Narrows int32 to a smaller integer type, wrapping around as PyTorch's integers do."""
    spare = 32 - qparams.dtype.bits
    shifted = build.binary(ops.ADD, x, qparams.zero_point) if qparams.zero_point else x
    high = build.binary(ops.LOGICAL_LEFT_SHIFT, shifted, spare)
    return build.rescale(build.binary(ops.ARITHMETIC_RIGHT_SHIFT, high, spare), qparams.dtype)
