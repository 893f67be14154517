"""Steps that build operators which move data."""

from __future__ import annotations

import numpy as np

from random_ir.builder import ANY_TYPE, INTEGERS, Builder, Step, divisors
from torch_ethosu.passes.ir import DType, Value, build, ops


def identity(b: Builder) -> Value:
    return ops.IDENTITY(b.operand(ANY_TYPE))


def reshape(b: Builder) -> Value:
    x = b.operand(ANY_TYPE)
    shape, rest = [], x.size
    for _ in range(b.integer(0, 3)):
        shape.append(b.choice(divisors(rest)))
        rest //= shape[-1]
    return ops.RESHAPE(x, shape=(*sorted(shape), rest))


def transpose(b: Builder) -> Value:
    x = b.operand(ANY_TYPE)
    fixed = b.choice([0, max(x.rank - 3, 0)])
    return ops.TRANSPOSE(
        x, perm=[*range(fixed), *(fixed + b.rng.permutation(x.rank - fixed)).tolist()]
    )


def slice_(b: Builder) -> Value:
    x = b.operand(ANY_TYPE)
    shape = [b.integer((n + 2) // 3, n) if b.chance(0.5) else n for n in x.shape]
    start = [b.integer(0, n - size) for n, size in zip(x.shape, shape, strict=True)]
    return ops.SLICE(x, start=start, shape=shape)


def pad(b: Builder) -> Value:
    x = b.operand(ANY_TYPE)
    padded = [axis in (1, 2) for axis in range(4)] if x.rank == 4 and b.chance(0.5) else None
    padded = padded or [b.chance(0.5) for _ in x.shape]
    before, after = ([b.integer(0, 3) * wanted for wanted in padded] for _ in range(2))
    fill = b.choice([0, x.dtype.min, int(b.array((), x.dtype))])
    return ops.PAD(x, before=before, after=after, fill=fill)


def concat(b: Builder) -> Value:
    x = b.operand(ANY_TYPE)
    axis = b.axis(x)
    parts = [x]
    for _ in range(b.integer(1, 2)):
        shape = build.replaced(x.shape, axis, b.integer(1, x.shape[axis] + 2))
        fresh = b.source(b.array(shape, x.dtype), x.dtype)
        parts.insert(b.integer(0, len(parts)), b.choice([fresh, b.partner(x, broadcast=False)]))
    return ops.CONCAT(*parts, axis=axis)


def tile(b: Builder) -> Value:
    x = b.operand(ANY_TYPE)
    return ops.TILE(x, multiples=[b.choice([1, 1, 2, 3]) for _ in x.shape])


def reverse(b: Builder) -> Value:
    x = b.operand(ANY_TYPE)
    return ops.REVERSE(x, axis=b.axis(x))


def gather(b: Builder) -> Value:
    x = b.operand(INTEGERS, 3)
    indices = b.rng.integers(0, x.shape[1], (x.shape[0], b.integer(1, 12)))
    return ops.GATHER(x, b.source(indices, DType.INT32))


def scatter(b: Builder) -> Value:
    x = b.operand(INTEGERS, 3)
    batches, length, depth = x.shape
    count = b.integer(1, min(length, 12))
    indices = np.stack([b.rng.permutation(length)[:count] for _ in range(batches)])
    rows = b.source(b.array((batches, count, depth), x.dtype), x.dtype)
    return ops.SCATTER(x, b.source(indices, DType.INT32), rows)


STEPS: list[Step] = [
    *[transpose] * 3,
    *[reshape, slice_, pad, concat] * 2,
    identity,
    tile,
    reverse,
    gather,
    scatter,
]
