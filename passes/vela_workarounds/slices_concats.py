"""Slices and joins, which Vela folds into a neighbour and then loses as it rewrites that."""

from __future__ import annotations

import math

from torch_ethosu.passes.ir import DType, Value, ops
from torch_ethosu.passes.ir.target import MAX_AXIS
from torch_ethosu.passes.optimize.predicates import CONVOLUTIONS, JOINS, WINDOWS, is_widening
from torch_ethosu.passes.vela_workarounds.fusion_model import (
    BOTH,
    EXTREMES,
    U55,
    U85,
    Scene,
    copy,
    cures,
    fenced,
    is_unit,
    multiplies_depth,
    source,
    unviewed,
)

_UNARY = (ops.ABS, ops.CLZ, ops.BITWISE_NOT, ops.LOGICAL_NOT)


def _same_but_for_leading_ones(a: Value, b: Value) -> bool:
    return (1,) * b.rank + a.shape == (1,) * a.rank + b.shape


def _is_folded_slice(x: Value) -> bool:
    """Vela copies a slice that is read in another shape, and folds any other into its reader."""
    return unviewed(x).op is ops.SLICE and _same_but_for_leading_ones(unviewed(x), x)


def _is_split(v: Value) -> bool:
    """A window operation that Vela runs in pieces."""
    long = max(*v.shape, *v.inputs[0].shape) > MAX_AXIS
    steps = max(v.stride) > 3 or max(v.attrs.get("dilation", [1])) > 2
    return long or steps or v.shape[0] > 1 or multiplies_depth(v)


@cures(BOTH, ops.RESHAPE)
def slice_of_a_batch_in_another_rank(old: Value, new: Value, _: Scene) -> Value | None:
    """Vela splits the reader by batch, and counts the slice's axes from the wrong end."""
    batched = math.prod(old.shape[:-3]) > 1 and old.inputs[0].op is ops.SLICE
    return fenced(old, new, lambda _: batched and _is_folded_slice(old))


@cures(BOTH, *WINDOWS, ops.MATMUL, ops.RESIZE)
def slice_into_split_operation(old: Value, new: Value, scene: Scene) -> Value | None:
    if old.op is ops.MATMUL:
        splits = scene.target.is_u55
    else:
        splits = _is_split(old) if old.op in WINDOWS else old.shape[0] > 1
    if splits and _is_folded_slice(old.inputs[0]):
        return new.rebuilt(copy(new.inputs[0]), *new.inputs[1:])
    return None


@cures(BOTH, ops.REDUCE_SUM, ops.ARGMAX, ops.REVERSE, *EXTREMES)
def slice_into_reduction(old: Value, new: Value, _: Scene) -> Value | None:
    if old.op is ops.REDUCE_SUM and old.axis < old.rank - 1:
        return None  # it starts with a transpose, into which nothing is folded
    (x,), (operand,) = old.inputs, new.inputs
    if is_widening(x) and _is_folded_slice(x.inputs[0]):
        return new.rebuilt(operand.rebuilt(copy(operand.inputs[0])))
    return fenced(old, new, _is_folded_slice)


def _is_written_in_place(x: Value, scene: Scene) -> bool:
    """Whether the operation that makes a part of a join may write straight into the whole."""
    return len(scene.uses(unviewed(x))) == 1


@cures(BOTH, ops.CONCAT, ops.PAD)
def split_operation_into_join(old: Value, new: Value, scene: Scene) -> Value | None:
    def exposed(x: Value) -> bool:
        maker = unviewed(x, ops.RESCALE)
        splits = maker.op in EXTREMES or (multiplies_depth(maker) and math.prod(x.shape[:-3]) == 1)
        columns = scene.target.is_u55 and maker.op is ops.MATMUL and x.shape != maker.shape
        return (splits or columns) and _is_written_in_place(x, scene)

    return fenced(old, new, exposed)


@cures(U85, ops.CONCAT, ops.PAD)
def chained_unary_into_join(old: Value, new: Value, scene: Scene) -> Value | None:
    def exposed(x: Value) -> bool:
        maker = unviewed(x, ops.RESCALE)
        # A bool input is converted by an operation of its own, which starts a chain.
        chained = maker.op in _UNARY and bool(source(maker).inputs or maker.dtype is DType.BOOL)
        return chained and _is_written_in_place(x, scene)

    return fenced(old, new, exposed)


@cures(BOTH, ops.CONCAT, ops.PAD)
def rescale_between_joins(old: Value, new: Value, scene: Scene) -> Value | None:
    def exposed(x: Value) -> bool:
        maker = unviewed(x)
        after_join = maker.op is ops.RESCALE and source(maker).op in JOINS
        return after_join and _is_written_in_place(x, scene)

    return fenced(old, new, exposed)


def _becomes_multiply(v: Value, scene: Scene) -> bool:
    """The U55 has no 32-bit RESCALE."""
    if v.op is not ops.RESCALE or DType.INT32 not in (v.dtype, v.inputs[0].dtype):
        return False
    return not (scene.is_input_stage(v) or scene.is_output_stage(v))


@cures(U55, ops.CONCAT, ops.PAD)
def int32_rescale_into_join(old: Value, new: Value, scene: Scene) -> Value | None:
    def exposed(x: Value) -> bool:
        maker = unviewed(x)
        if is_unit(maker) and len(scene.uses(source(maker))) == 1:  # it fuses with any other
            maker = source(maker) if _becomes_multiply(source(maker), scene) else maker
        return _becomes_multiply(maker, scene) and _is_written_in_place(x, scene)

    return fenced(old, new, exposed)


@cures(U55, ops.RESCALE)
def int32_rescale_after_slice_or_join(old: Value, new: Value, scene: Scene) -> Value | None:
    if not _becomes_multiply(old, scene):
        return None
    return fenced(
        old,
        new,
        lambda x: (
            _is_folded_slice(x) or (unviewed(x).op in JOINS and _is_written_in_place(x, scene))
        ),
    )


@cures(BOTH, *CONVOLUTIONS)
def pad_of_zeros_into_convolution(old: Value, new: Value, _: Scene) -> Value | None:
    """Vela makes it the convolution's own padding, which stands for the zero point instead."""
    x = source(old)
    if x.op is ops.PAD and x.fill == 0 and old.input_zp and not any(old.pad):
        return new.rebuilt(copy(new.inputs[0]), *new.inputs[1:])
    return None


def _sides(v: Value) -> list[int]:
    return [size for size in v.shape if size > 1]


def _transposed_index(v: Value | None) -> int | None:
    """Which operand Vela transposes, if any."""
    if v is None or v.op not in (ops.TRANSPOSE, ops.REDUCE_SUM, ops.MATMUL):
        return None
    return None if v.op is ops.REDUCE_SUM and v.axis == v.rank - 1 else int(v.op is ops.MATMUL)


def _merges_with_transpose(v: Value | None) -> Value | None:
    """The TRANSPOSE before it, if Vela merges the two."""
    if v is None or (index := _transposed_index(v)) is None:
        return None
    operand = v.inputs[index]
    x = unviewed(operand, ops.RESCALE) if v.op is ops.REDUCE_SUM else unviewed(operand)
    alike = _sides(x) == _sides(operand) or v.op is ops.REDUCE_SUM
    return x if x.op is ops.TRANSPOSE and alike else None


@cures(BOTH, ops.TRANSPOSE, ops.REDUCE_SUM, ops.MATMUL)
def output_beside_merged_transposes(old: Value, new: Value, scene: Scene) -> Value | None:
    """Vela merges two transposes, or drops both, and with them an output between or before."""
    lost = _merges_with_transpose(old)
    if old.op is ops.TRANSPOSE and not (lost and None in scene.uses(lost)):
        use = scene.only_use(old)
        use = scene.only_use(use) if use and is_widening(use) else use
        lost = source(old) if _merges_with_transpose(use) is old else None
    if lost is None or None not in scene.uses(lost) or len(scene.uses(lost)) != 2:
        return None
    index = _transposed_index(old)
    return new.rebuilt(*(copy(x) if at == index else x for at, x in enumerate(new.inputs)))
