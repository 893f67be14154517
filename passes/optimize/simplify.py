"""Rewrites that only remove work, and so may run at any point of the pipeline."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import DType, Layout, Op, Value, build, ops
from torch_ethosu.passes.ir.evaluate import compute
from torch_ethosu.passes.optimize.predicates import (
    CONVOLUTIONS,
    NARROW,
    SHUFFLE_OPS,
    is_per_channel,
    is_unary,
    is_widening,
    kernel_of,
)
from torch_ethosu.passes.optimize.rewrite import Rules, Sweep
from torch_ethosu.passes.optimize.shuffle import shuffle_of

simplify = Rules()
_FOLDABLE = [
    op for op in vars(ops).values() if isinstance(op, Op) and op.layout is not Layout.FIXED
]
_UNARY = (ops.CLAMP, ops.TABLE, ops.RESCALE)
_ALL_INT8 = np.arange(-128, 128).astype(np.int8)


@simplify.on(*_FOLDABLE, *SHUFFLE_OPS)
def fold_constants(v: Value, _: Sweep) -> Value | None:
    """Evaluates an operator on constants: ``op(const, ...) -> const``.

    A widening stays, so that Vela still sees an operation on two narrow operands.
    """
    if all(x.op is ops.CONST for x in v.inputs) and not is_widening(v):
        return build.const(compute(v, [x.data for x in v.inputs]), v.dtype)
    return None


@simplify.on(ops.IDENTITY, ops.SLICE, ops.PAD, ops.TILE, ops.CONCAT, ops.RESHAPE)
def drop_no_ops(v: Value, _: Sweep) -> Value | None:
    """Removes data movement that keeps the shape: ``slice(x) -> x``, and the like."""
    return v.inputs[0] if v.shape == v.inputs[0].shape else None


@simplify.on(ops.RESHAPE)
def merge_reshapes(v: Value, _: Sweep) -> Value | None:
    """Merges two reshapes: ``reshape(reshape(x)) -> reshape(x)``."""
    return build.reshape(v.inputs[0], v.shape) if v.inputs[0].op is ops.RESHAPE else None


@simplify.on(ops.TRANSPOSE)
def merge_transposes(v: Value, _: Sweep) -> Value | None:
    """Merges a chain of transposes and reshapes into at most one transpose.

    transpose(reshape(transpose(x))) -> reshape(transpose(x)), or reshape(x)
    """
    source, shuffle, chain = shuffle_of(v)
    several = sum(move.op is ops.TRANSPOSE for move in chain) > 1
    return shuffle.apply(source) if several or shuffle.is_reshape else None


@simplify.on(ops.SLICE)
def slice_the_source(v: Value, sweep: Sweep) -> Value | None:
    """Moves a slice towards the tensors that hold its elements.

    slice(take(x))         -> take(slice(x))
    slice(slice(x))        -> slice(x)
    slice(pad(x))          -> pad(slice(x))
    slice(concat(a, b, c)) -> concat(slice(a), slice(b))
    """
    x = v.inputs[0]
    if x.op is ops.TAKE and (sweep.only_use(x) or x.size <= x.inputs[0].size):
        inside = v.rebuilt(
            x.inputs[0],
            start=build.replaced(v.start, x.axis, 0),
            shape=build.replaced(v.shape, x.axis, x.inputs[0].shape[x.axis]),
        )
        return build.take(inside, x.axis, x.indices[v.start[x.axis] :][: v.shape[x.axis]])
    if x.op is ops.SLICE:
        return v.rebuilt(x.inputs[0], start=tuple(np.add(v.start, x.start).tolist()))
    if x.op is ops.PAD:
        start = np.subtract(v.start, x.before)
        low, high = np.maximum(start, 0), np.minimum(start + v.shape, x.inputs[0].shape)
        if (low < high).all() and (sweep.only_use(x) or (high - low == v.shape).all()):
            inside = v.rebuilt(x.inputs[0], start=low.tolist(), shape=(high - low).tolist())
            return x.rebuilt(
                inside, before=(low - start).tolist(), after=(start + v.shape - high).tolist()
            )
    if x.op is ops.CONCAT:
        parts, at, axis = [], v.start[x.axis], x.axis
        for part in x.inputs:
            low, high = max(at, 0), min(at + v.shape[axis], part.shape[axis])
            if low < high:
                where = {
                    "start": build.replaced(v.start, axis, low),
                    "shape": build.replaced(v.shape, axis, high - low),
                }
                parts.append(v.rebuilt(part, **where))
            at -= part.shape[axis]
        if len(parts) == 1 or (sweep.only_use(x) and v.shape[axis] < x.shape[axis]):
            return build.concat(parts, axis)
    return None


@simplify.on(ops.TAKE)
def merge_takes(v: Value, _: Sweep) -> Value | None:
    """Merges two TAKEs along one axis: ``take(take(x, i), j) -> take(x, i[j])``."""
    x = v.inputs[0]
    if x.op is ops.TAKE and x.axis == v.axis:
        return build.take(x.inputs[0], v.axis, np.take(x.indices, v.indices))
    return None


@simplify.on(ops.CONCAT)
def flatten_concats(v: Value, sweep: Sweep) -> Value | None:
    """Merges concats along one axis: ``concat(concat(a, b), c) -> concat(a, b, c)``."""
    nested = [x.op is ops.CONCAT and x.axis == v.axis and sweep.only_use(x) for x in v.inputs]
    parts = [
        part
        for x, inner in zip(v.inputs, nested, strict=True)
        for part in (x.inputs if inner else [x])
    ]
    return v.rebuilt(*parts) if any(nested) else None


@simplify.on(ops.PAD)
def merge_pads(v: Value, sweep: Sweep) -> Value | None:
    """Merges two pads with the same fill value: ``pad(pad(x)) -> pad(x)``."""
    x = v.inputs[0]
    if x.op is ops.PAD and x.fill == v.fill and sweep.only_use(x):
        return x.rebuilt(
            before=np.add(v.before, x.before).tolist(), after=np.add(v.after, x.after).tolist()
        )
    return None


def _as_pad(x: Value) -> Value | None:
    """Returns ``x`` rewritten to end in a PAD, or None.

    A PAD is moved past transposes, and past reshapes that only add or drop axes of size one.
    """
    if x.op not in SHUFFLE_OPS:
        return x if x.op is ops.PAD else None
    if (pad := _as_pad(x.inputs[0])) is None:
        return None
    if x.op is ops.TRANSPOSE:
        amounts = {key: np.take(pad.attrs[key], x.perm).tolist() for key in ("before", "after")}
        return pad.rebuilt(x.rebuilt(pad.inputs[0]), **amounts)
    old, new = ([axis for axis, size in enumerate(each.shape) if size > 1] for each in (pad, x))
    if [pad.shape[axis] for axis in old] != [x.shape[axis] for axis in new]:
        return None

    def carried(numbers: tuple[int, ...], default: int) -> list[int]:
        moved = dict(zip(new, (numbers[axis] for axis in old), strict=True))
        return [moved.get(axis, default) for axis in range(x.rank)]

    source = build.reshape(pad.inputs[0], carried(pad.inputs[0].shape, 1))
    return pad.rebuilt(source, before=carried(pad.before, 0), after=carried(pad.after, 0))


@simplify.on(*CONVOLUTIONS, ops.MAX_POOL2D)
def fuse_pad_into_window(v: Value, _: Sweep) -> Value | None:
    """Makes a PAD the padding of a convolution or max pool, which costs nothing.

        conv(pad(x)) -> conv(x, pad=...)

    The padding on each side must be shorter than the kernel.
    """
    pad = _as_pad(v.inputs[0])
    if pad is None or pad.fill != v.attrs.get("input_zp", v.dtype.min):
        return None
    amounts = np.add(v.pad, [pad.before[1], pad.after[1], pad.before[2], pad.after[2]])
    spans = np.repeat((np.array(kernel_of(v)) - 1) * v.attrs.get("dilation", 1), 2)
    if (amounts > spans).any() or any(pad.before[::3] + pad.after[::3]):
        return None
    return v.rebuilt(pad.inputs[0], *v.inputs[1:], pad=amounts.tolist())


@simplify.on(*_UNARY)
def hoist_unary(v: Value, sweep: Sweep) -> Value | None:
    """Moves a unary operator before data movement, so that Vela fuses it into its producer.

    f(reshape(x))   -> reshape(f(x)), and the same for transpose and take
    f(concat(a, b)) -> concat(f(a), f(b))
    """
    x = v.inputs[0]
    if not is_unary(v) or is_widening(v) or not sweep.only_use(x):
        return None
    reorders = x.op is ops.TRANSPOSE or (x.op is ops.TAKE and x.size >= x.inputs[0].size)
    if x.op is ops.RESHAPE or (reorders and v.dtype.bits <= x.dtype.bits):
        return x.rebuilt(v.rebuilt(x.inputs[0]))
    if x.op is ops.CONCAT and v.dtype in NARROW and all(map(sweep.only_use, x.inputs)):
        return x.rebuilt(*(v.rebuilt(part) for part in x.inputs))
    return None


def _as_table(v: Value) -> np.ndarray | None:
    """Returns the lookup table of a unary operator from int8 to int8, or None."""
    if not is_unary(v) or not v.dtype is v.inputs[0].dtype is DType.INT8:
        return None
    return np.asarray(v.op.compute(v, _ALL_INT8)).astype(np.int8)


@simplify.on(*_UNARY)
def merge_int8_functions(v: Value, sweep: Sweep) -> Value | None:
    """Composes int8 functions, since an NPU operation can fuse only one.

    f(g(x)) -> table(x)
    f(x)    -> clamp(x), or x, if f does no more than that
    """
    x, table = v.inputs[0], _as_table(v)
    if table is None:
        return None
    fuses = x.op is ops.RESCALE and v.op is ops.CLAMP
    if (
        not fuses
        and (inner := _as_table(x)) is not None
        and (sweep.only_use(x) or x.inputs[0].op is ops.INPUT)
    ):
        return ops.TABLE(x.inputs[0], table=table[inner.astype(int) + 128])
    if np.array_equal(table, _ALL_INT8.clip(table[0], table[-1])) and table[0] <= table[-1]:
        if v.op is ops.CLAMP and (table[0], table[-1]) != (-128, 127):
            return None
        return build.clamp(x, table[0], table[-1])
    return None


@simplify.on(ops.CLAMP)
def merge_clamps(v: Value, sweep: Sweep) -> Value | None:
    """Merges two clamps: ``clamp(clamp(x)) -> clamp(x)``."""
    x = v.inputs[0]
    if x.op is ops.CLAMP and sweep.only_use(x):
        return build.clamp(x.inputs[0], *np.clip([x.low, x.high], v.low, v.high))
    return None


@simplify.on(ops.RESCALE)
def skip_exact_widening(v: Value, _: Sweep) -> Value | None:
    """Merges two rescales if the first neither rounds nor saturates.

    rescale(rescale(x, 2**n), s) -> rescale(x, s * 2**n)
    """
    x = v.inputs[0]
    if x.op is not ops.RESCALE or is_per_channel(x) or x.multiplier != (1 << 30,):
        return None
    source, lift = x.inputs[0], 30 - x.shift[0]
    needed = source.dtype.bits + (1 if x.input_zp else 0) + lift
    plain = not any(
        each.double_round or each.input_unsigned or each.output_unsigned for each in (v, x)
    )
    feeds_arithmetic = v.dtype is DType.INT32 and x.dtype in NARROW
    if (
        lift < 0
        or needed > x.dtype.bits
        or not plain
        or feeds_arithmetic
        or min(v.shift) - lift < 2
    ):
        return None
    if x.output_zp or v.input_zp:
        return None
    return build.rescale(source, v.dtype, build.factors(v) * 2**lift, x.input_zp, v.output_zp)
