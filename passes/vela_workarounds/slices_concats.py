"""Workarounds for slices and concats, whose offsets Vela loses.

Vela fuses a slice into its reader, and a concat into the producers of its parts. If it then
rewrites that operation, it drops the offset. A copy between the two takes the offset instead.
"""

from __future__ import annotations

import math

from torch_ethosu.passes.ir import DType, Value, ops
from torch_ethosu.passes.ir.support import has_long_steps
from torch_ethosu.passes.ir.target import MAX_AXIS
from torch_ethosu.passes.optimize.predicates import CONCAT_LIKE, CONVOLUTIONS, WINDOWS, is_widening
from torch_ethosu.passes.vela_workarounds.fusion_model import (
    BOTH,
    MIN_MAX_REDUCTIONS,
    U55,
    U85,
    FusionModel,
    copy,
    is_unit,
    multiplies_depth,
    skip_views,
    source,
    with_copied_operands,
    workaround,
)

_UNARY = (ops.ABS, ops.CLZ, ops.BITWISE_NOT, ops.LOGICAL_NOT)


def _same_but_for_leading_ones(a: Value, b: Value) -> bool:
    return (1,) * b.rank + a.shape == (1,) * a.rank + b.shape


def _is_fused_slice(x: Value) -> bool:
    """Returns whether ``x`` is a slice that Vela fuses into its reader.

    It fuses every slice but one that is read in another shape.
    """
    return skip_views(x).op is ops.SLICE and _same_but_for_leading_ones(skip_views(x), x)


def _is_split(v: Value) -> bool:
    """Returns whether Vela runs a convolution or pool in pieces."""
    long = max(*v.shape, *v.inputs[0].shape) > MAX_AXIS
    return long or has_long_steps(v) or v.shape[0] > 1 or multiplies_depth(v)


@workaround(BOTH, ops.RESHAPE)
def slice_of_a_batch_in_another_rank(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Copies a slice whose rank changes: ``reshape(copy(slice(x)))``.

    Vela splits the reader by batch, and counts the slice's axes from the wrong end.
    """
    batched = math.prod(old.shape[:-3]) > 1 and old.inputs[0].op is ops.SLICE
    return with_copied_operands(old, new, lambda _: batched and _is_fused_slice(old))


@workaround(BOTH, *WINDOWS, ops.MATMUL, ops.RESIZE)
def slice_into_split_operation(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies a slice whose reader Vela splits: ``conv(copy(slice(x)))``."""
    if old.op is ops.MATMUL:
        splits = not (fusion.target.has_native_matmul or old.as_convolution)
    else:
        splits = _is_split(old) if old.op in WINDOWS else old.shape[0] > 1
    if splits and _is_fused_slice(old.inputs[0]):
        return new.rebuilt(copy(new.inputs[0]), *new.inputs[1:])
    return None


@workaround(BOTH, ops.REDUCE_SUM, ops.ARGMAX, ops.REVERSE, *MIN_MAX_REDUCTIONS)
def slice_into_reduction(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Copies a slice that is reduced or reversed: ``max(copy(slice(x)))``."""
    if old.op is ops.REDUCE_SUM and old.axis < old.rank - 1:
        return None  # it starts with a transpose, into which nothing is fused
    (x,), (operand,) = old.inputs, new.inputs
    if is_widening(x) and _is_fused_slice(x.inputs[0]):
        return new.rebuilt(operand.rebuilt(copy(operand.inputs[0])))
    return with_copied_operands(old, new, _is_fused_slice)


def _is_written_in_place(x: Value, fusion: FusionModel) -> bool:
    """Returns whether the producer of a part may write straight into the concat."""
    return len(fusion.uses(skip_views(x))) == 1


@workaround(BOTH, ops.CONCAT, ops.PAD)
def split_operation_into_concat(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies a part whose producer Vela splits: ``concat(copy(max(x)), y)``."""

    def needs_copy(x: Value) -> bool:
        producer = skip_views(x, ops.RESCALE)
        splits = producer.op in MIN_MAX_REDUCTIONS or (
            multiplies_depth(producer) and math.prod(x.shape[:-3]) == 1
        )
        columns = (
            not fusion.target.has_native_matmul
            and producer.op is ops.MATMUL
            and x.shape != producer.shape
        )
        return (splits or columns) and _is_written_in_place(x, fusion)

    return with_copied_operands(old, new, needs_copy)


@workaround(U85, ops.CONCAT, ops.PAD)
def chained_unary_into_concat(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies a part that ends a chain: ``concat(copy(clz(abs(x))), y)``.

    The unary operator would write with its own strides, and not those of the concat.
    """

    def needs_copy(x: Value) -> bool:
        producer = skip_views(x, ops.RESCALE)
        # A bool input is converted by an operation of its own, which starts a chain.
        chained = producer.op in _UNARY and bool(
            source(producer).inputs or producer.dtype is DType.BOOL
        )
        return chained and _is_written_in_place(x, fusion)

    return with_copied_operands(old, new, needs_copy)


@workaround(BOTH, ops.CONCAT, ops.PAD)
def rescale_between_concats(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies a rescaled concat: ``concat(copy(rescale(concat(a, b))), c)``."""

    def needs_copy(x: Value) -> bool:
        producer = skip_views(x)
        after_concat = producer.op is ops.RESCALE and source(producer).op in CONCAT_LIKE
        return after_concat and _is_written_in_place(x, fusion)

    return with_copied_operands(old, new, needs_copy)


def _becomes_multiply(v: Value, fusion: FusionModel) -> bool:
    """Returns whether ``v`` is an unfused 32-bit RESCALE, which is a MUL on the U55."""
    if v.op is not ops.RESCALE or DType.INT32 not in (v.dtype, v.inputs[0].dtype):
        return False
    return not (fusion.is_input_stage(v) or fusion.is_output_stage(v))


@workaround(U55, ops.CONCAT, ops.PAD)
def int32_rescale_into_concat(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies a part that a 32-bit RESCALE makes: ``concat(copy(rescale(x)), y)``."""

    def needs_copy(x: Value) -> bool:
        producer = skip_views(x)
        if is_unit(producer) and len(fusion.uses(source(producer))) == 1:  # it fuses with any other
            producer = source(producer) if _becomes_multiply(source(producer), fusion) else producer
        return _becomes_multiply(producer, fusion) and _is_written_in_place(x, fusion)

    return with_copied_operands(old, new, needs_copy)


@workaround(U55, ops.RESCALE)
def int32_rescale_after_slice_or_concat(
    old: Value, new: Value, fusion: FusionModel
) -> Value | None:
    """Copies a 32-bit RESCALE's operand: ``rescale(copy(slice(x)))``."""
    if not _becomes_multiply(old, fusion):
        return None
    return with_copied_operands(
        old,
        new,
        lambda x: (
            _is_fused_slice(x)
            or (skip_views(x).op in CONCAT_LIKE and _is_written_in_place(x, fusion))
        ),
    )


@workaround(BOTH, *CONVOLUTIONS)
def pad_of_zeros_into_convolution(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Separates a PAD of zeros from a convolution: ``conv(copy(pad(x)))``.

    Vela would make it the convolution's own padding, which is filled with the zero point instead.
    """
    x = source(old)
    if x.op is ops.PAD and x.fill == 0 and old.input_zp and not any(old.pad):
        return new.rebuilt(copy(new.inputs[0]), *new.inputs[1:])
    return None


def _sides(v: Value) -> list[int]:
    return [size for size in v.shape if size > 1]


def _transposed_index(v: Value | None) -> int | None:
    """Returns the index of the operand that Vela transposes, or None."""
    if v is None or v.op not in (ops.TRANSPOSE, ops.REDUCE_SUM, ops.MATMUL):
        return None
    if v.op is ops.REDUCE_SUM and v.axis == v.rank - 1:
        return None
    return 1 if v.op is ops.MATMUL else 0


def _merges_with_transpose(v: Value | None) -> Value | None:
    """Returns the TRANSPOSE before ``v`` that Vela merges with that of ``v``."""
    if v is None or (index := _transposed_index(v)) is None:
        return None
    operand = v.inputs[index]
    x = skip_views(operand, ops.RESCALE) if v.op is ops.REDUCE_SUM else skip_views(operand)
    alike = _sides(x) == _sides(operand) or v.op is ops.REDUCE_SUM
    return x if x.op is ops.TRANSPOSE and alike else None


@workaround(BOTH, ops.TRANSPOSE, ops.REDUCE_SUM, ops.MATMUL)
def output_beside_merged_transposes(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Copies a graph output that is also transposed: ``transpose(copy(y))``.

    Vela merges two transposes or drops both, and loses an output between or before them.
    """
    lost = _merges_with_transpose(old)
    if old.op is ops.TRANSPOSE and not (lost and None in fusion.uses(lost)):
        use = fusion.only_use(old)
        use = fusion.only_use(use) if use and is_widening(use) else use
        lost = source(old) if _merges_with_transpose(use) is old else None
    if lost is None or None not in fusion.uses(lost) or len(fusion.uses(lost)) != 2:
        return None
    index = _transposed_index(old)
    return new.rebuilt(*(copy(x) if at == index else x for at, x in enumerate(new.inputs)))
