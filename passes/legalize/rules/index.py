"""Reading and writing at indices, constant or given at run time.

The U85 has indexed DMA. The U55 compares each index with every position, so it has limits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Shape, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import arithmetic, plain, tables
from torch_ethosu.passes.legalize.plain import Plain
from torch_ethosu.passes.legalize.qparams import INT32, MASK, QParams
from torch_ethosu.passes.legalize.registry import Context, Role, limits, lowers
from torch_ethosu.passes.legalize.rules.movement import overwritten
from torch_ethosu.passes.legalize.rules.reduce import extreme_along
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized, Real, joint_bounds

U55_TABLE_ROWS = 1024
U55_COMPARED_ELEMENTS = 1 << 18
U55_WRITTEN_ROWS = 64
U55_MULTIPLIED_ELEMENTS = 1 << 23
_BLOCK_ELEMENTS = 32
_ONE_HOT_ELEMENTS = 1 << 15  # at a time: the U55 keeps a 32-bit copy of a MATMUL's first operand


def _positions(index: Real, size: int, wraps: bool) -> Real:
    """Returns indices from 0 to size - 1. Where PyTorch would raise, the nearest one is used."""
    if isinstance(index, Const):
        return Const(index.tensor.long() % size)
    if isinstance(index, Plain):
        return index.as_positions(size, wraps)
    value = index.to(INT32)
    if wraps:
        value = ops.SUB(value, build.binary(ops.MUL, build.clamp(value, -1, 0), size))
    return Quantized(build.clamp(value, 0, size - 1), INT32)


def _one_hot(positions: Value, size: int) -> Value:
    """Returns the one-hot mask of the positions, along a new last axis."""
    column = build.rescale(build.reshape(positions, (*positions.shape, 1)), DType.INT16)
    places = build.with_rank(build.const(np.arange(size), DType.INT16), column.rank)
    distance = build.rescale(ops.SUB(build.widen(column), build.widen(places)), DType.INT8)
    return arithmetic.lookup(distance, tables.all_values(DType.INT8) == 0)


def _rows_by_convolution(table: np.ndarray, positions: Value, dtype: DType) -> Value:
    """Picks rows of a constant by a convolution of a one-hot input, with the rows as weights.

    16-bit entries are split into two bytes.
    """
    hot = build.reshape(_one_hot(positions, len(table)), (1, 1, -1, len(table)))
    weights, bias, wide = table.T, 0, DType.INT32
    if dtype is DType.INT16:
        hot = build.concat([build.rescale(hot, dtype, factor) for factor in (256, 1)], 3)
        weights, bias, wide = np.hstack([weights >> 8, (weights & 255) - 128]), 128, DType.INT48
    kernel = build.const(weights[:, None, None], DType.INT8)
    return build.rescale(ops.CONV2D(hot, kernel, build.const([bias] * len(weights), wide)), dtype)


def _rows_by_matmul(rows: Value, positions: Value) -> Value:
    """Picks rows of [N, K, C] by a product with one-hot rows. 16-bit entries go as two bytes."""
    size, width = rows.shape[1:]
    if rows.dtype is DType.INT16:
        high = build.binary(ops.ARITHMETIC_RIGHT_SHIFT, build.widen(rows), 8, round=False)
        low = ops.SUB(build.widen(rows), build.binary(ops.MUL, high, 256))
        halves = [build.rescale(high, DType.INT8), build.rescale(low, DType.INT8, 1, 0, -128)]
        picked = _rows_by_matmul(build.concat(halves, 2), positions)
        high, low = (build.narrow(picked, 2, start, width) for start in (0, width))
        total = ops.ADD(build.widen(high, factor=256), build.widen(low, -128))
        return build.rescale(total, DType.INT16)
    count, step = positions.shape[1], max(_ONE_HOT_ELEMENTS // (size * rows.shape[0]), 1)
    some = (build.narrow(positions, 1, at, min(step, count - at)) for at in range(0, count, step))
    products = (ops.MATMUL(_one_hot(each, size), rows) for each in some)
    return build.concat([build.rescale(product, DType.INT8) for product in products], 1)


def _rows_in_two_steps(context: Context, x: Quantized, positions: Value) -> Value:
    """Picks a block of rows by a product, and then one row of the block.

    For narrow rows the one-hot matrix costs as much as the product, and blocks make it smaller.
    """
    (batch, size, width), count = x.shape, positions.shape[1]
    bits = max((_BLOCK_ELEMENTS // width).bit_length() - 1, 0)
    block = 1 << bits
    if block == 1 or batch * count * block * width > U55_COMPARED_ELEMENTS:
        return _rows_by_matmul(x.value, positions)
    blocks = build.reshape(build.pad_axis(x.value, 1, 0, -size % block), (batch, -1, block * width))
    outer = build.binary(ops.ARITHMETIC_RIGHT_SHIFT, positions, bits, round=False)
    inner = ops.SUB(positions, build.binary(ops.MUL, outer, block))
    picked = build.reshape(_rows_by_matmul(blocks, outer), (batch * count, block, width))
    rows = _gathered(context, Quantized(picked, x.qparams), build.reshape(inner, (-1, 1)))
    return build.reshape(rows.to(x.qparams), (batch, count, width))


def _gathered(context: Context, x: Real, positions: Value) -> Real:
    """Picks rows at run-time positions: [N, K, C] at [N, W] gives [N, W, C]."""
    (batch, size, width), count = x.shape, positions.shape[1]
    shape = (batch, count, width)

    def finish(qparams: QParams) -> Value:
        rows = x.to(qparams)
        if context.target.has_gather:
            return ops.GATHER(rows, positions)
        work = size * math.prod(shape)
        is_large = size > U55_TABLE_ROWS or work > U55_COMPARED_ELEMENTS
        can_multiply = rows.op is not ops.CONST and qparams.dtype is not DType.INT32
        if (
            is_large
            and can_multiply
            and size <= DType.INT16.max
            and work <= U55_MULTIPLIED_ELEMENTS
        ):
            return _rows_in_two_steps(context, Quantized(rows, qparams), positions)
        if size > U55_TABLE_ROWS:
            raise Unsupported(
                Reason.NEEDS_U85,
                f"the U55 has no gather, and can emulate one from at most {U55_TABLE_ROWS} "
                f"rows, not {size}",
            )
        if rows.op is ops.CONST and batch == 1 and qparams.dtype is not DType.INT32:
            return build.reshape(
                _rows_by_convolution(rows.data[0], positions, qparams.dtype), shape
            )
        if work > U55_COMPARED_ELEMENTS:
            raise Unsupported(
                Reason.NEEDS_U85, "the U55 has no gather, and this one is too large to emulate"
            )
        hot = Quantized(_one_hot(positions, size), MASK).reshape((batch, count, size, 1))
        choices = Quantized(rows, qparams).reshape((batch, 1, size, width))
        chosen = arithmetic.select(hot, choices, Const(-math.inf), context.target).to(qparams)
        return build.reshape(extreme_along(context, chosen, 2, largest=True), shape)

    return Deferred(shape, x.bounds, finish, x.calibrated_qparams)


def _for_each(batch: int, positions: Real) -> Value:
    """Returns the positions, flattened and repeated for each entry of a batch."""
    count = math.prod(positions.shape)
    return positions.reshape((1, count)).expand((batch, count)).to(INT32)


def _pick(context: Context, x: Real, axis: int, positions: Real) -> Real:
    """Returns ``x`` indexed along one axis, which the axes of ``positions`` replace."""
    shape = build.replaced(x.shape, axis, *positions.shape)
    if isinstance(positions, Const):
        return x.take(axis, positions.tensor.numpy()).reshape(shape)
    rows = x.reshape(build.around(x.shape, axis))
    return _gathered(context, rows, _for_each(rows.shape[0], positions)).reshape(shape)


@lowers(aten.index_select.default, role=Role.DATA_MOVEMENT)
def index_select(context: Context, x: Real, dim: int, index: Real) -> Real:
    """Lowers constant indices to TAKE, and run-time ones to GATHER or to one-hot masks."""
    return _pick(context, x, dim, _positions(index, x.shape[dim], wraps=False))


@lowers(aten.embedding, role=Role.DATA_MOVEMENT)
def embedding(context: Context, table: Real, ids: Real, *_: Any) -> Real:
    """Lowers an embedding as ``index_select`` of its rows."""
    return index_select(context, table, 0, ids)


@lowers(aten.gather.default, role=Role.DATA_MOVEMENT)
def gather(context: Context, x: Real, dim: int, index: Real, **_: Any) -> Real:
    """Lowers ``gather`` as one pick of single elements from each row along ``dim``."""
    dim %= x.rank
    for axis in set(range(x.rank)) - {dim}:
        x = x.narrow(axis, 0, index.shape[axis])
    perm = [*range(dim), *range(dim + 1, x.rank), dim]
    positions = _positions(index, x.shape[dim], wraps=False).permute(perm)
    rows = x.permute(perm).reshape((math.prod(x.shape) // x.shape[dim], x.shape[dim], 1))
    flat = positions.reshape((rows.shape[0], index.shape[dim]))
    if isinstance(flat, Const):
        starts = np.arange(rows.shape[0])[:, None] * x.shape[dim]
        picked = rows.reshape((math.prod(x.shape),)).take(0, starts + flat.tensor.numpy())
    else:
        picked = _gathered(context, rows, flat.to(INT32))
    return picked.reshape(positions.shape).permute(build.inverse(perm))


def _is_mask(index: Real) -> bool:
    if isinstance(index, Const | Plain):
        return plain.kind_of(index).itemsize == 1
    return index.dtype is DType.INT8


def _flattened(
    x: Real, indices: Sequence[Real | None]
) -> tuple[Real, int, Real, Sequence[int], Shape]:
    """Rewrites advanced indexing as one index into one axis.

    Returns the reshaped tensor, the axis, the positions, the permutation that brought the indexed
    axes together, and the shape after that permutation.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(_is_mask(index) for index in given.values()):
        raise Unsupported(Reason.ARGUMENTS, "it indexes with a mask")
    axes = list(given)
    adjacent = axes == list(range(axes[0], axes[-1] + 1))
    perm = range(x.rank) if adjacent else [*axes, *(a for a in range(x.rank) if a not in given)]
    first, total = axes[0] if adjacent else 0, None
    for axis, index in given.items():
        positions = _positions(index, x.shape[axis], wraps=True)
        if isinstance(total, Const) and isinstance(positions, Const):
            positions = Const(total.tensor * x.shape[axis] + positions.tensor)
        elif total is not None and Plain in (type(total), type(positions)):
            rows = plain.multiplied(total, Const(np.array(x.shape[axis])))
            positions = plain.added(ops.ADD, rows, positions)
        elif total is not None:
            scaled = arithmetic.integer(ops.MUL, total, Const(float(x.shape[axis])))
            positions = arithmetic.integer(ops.ADD, scaled, positions)
        total = positions
    permuted = x.permute(perm)
    size = math.prod(x.shape[axis] for axis in axes)
    shape = (*permuted.shape[:first], size, *permuted.shape[first + len(axes) :])
    assert total is not None
    return permuted.reshape(shape), first, total, perm, permuted.shape


@lowers(aten.index.Tensor, role=Role.DATA_MOVEMENT)
def index(context: Context, x: Real, indices: Sequence[Real | None]) -> Real:
    """Lowers advanced indexing as one ``index_select`` on the merged axes."""
    return _pick(context, *_flattened(x, indices)[:3])


def _scattered(context: Context, x: Real, positions: Real, rows: Real) -> Real:
    """Returns [N, K, C] with the rows [N, W, C] written at W run-time positions."""
    (batch, size, _), count = x.shape, rows.shape[1]

    def finish(qparams: QParams) -> Value:
        if context.target.has_scatter:
            return ops.SCATTER(x.to(qparams), _for_each(batch, positions), rows.to(qparams))
        if count > U55_WRITTEN_ROWS or size > DType.INT16.max:
            raise Unsupported(
                Reason.NEEDS_U85, "the U55 has no scatter, and this one is too large to emulate"
            )
        hot = Quantized(_one_hot(build.reshape(positions.to(INT32), (count,)), size), MASK)
        result, new = x.quantized(qparams), rows.quantized(qparams)
        for row in range(count):
            here = hot.narrow(0, row, 1).reshape((1, size, 1))
            result = arithmetic.select(
                here, new.narrow(1, row, 1), result, context.target
            ).quantized(qparams)
        return result.value

    return Deferred(x.shape, joint_bounds(x, rows), finish)


@lowers(aten.index_put.default)
def index_put(
    context: Context, x: Real, indices: Sequence[Real | None], new: Real, accumulate: bool
) -> Real:
    """Lowers constant indices to a concat and TAKE, and run-time ones to SCATTER or to masks."""
    if accumulate:
        raise Unsupported(Reason.SIZE_LIMIT, "it accumulates at too many indices, or with a mask")
    flat, axis, positions, perm, shape = _flattened(x, indices)
    count = math.prod(positions.shape)
    new = new.expand(build.replaced(flat.shape, axis, *positions.shape))
    new = new.reshape(build.replaced(flat.shape, axis, count))
    if isinstance(positions, Const):
        result = overwritten(context, flat, new, axis, positions.tensor.numpy().ravel())
    else:
        old, rows = (each.reshape(build.around(each.shape, axis)) for each in (flat, new))
        result = _scattered(context, old, positions, rows)
    return result.reshape(shape).permute(build.inverse(perm))


limits(f"up to {U55_TABLE_ROWS} rows", aten.embedding, only_u55=True)
limits(
    f"run-time indices into up to {DType.INT16.max} positions, with positions x outputs up to "
    f"{U55_MULTIPLIED_ELEMENTS}; into constants and 32-bit integers, {U55_TABLE_ROWS} and "
    f"{U55_COMPARED_ELEMENTS}",
    *(aten.index_select.default, aten.index.Tensor, aten.gather.default),
    only_u55=True,
)
limits("not with a mask", aten.index.Tensor)
limits(
    f"up to {U55_WRITTEN_ROWS} run-time indices",
    *(aten.index_put.default, aten.scatter.src),
    only_u55=True,
)
