"""Workarounds for lookup tables and clamps that Vela fuses where the NPU cannot run them."""

from __future__ import annotations

from torch_ethosu.passes.ir import DType, Value, ops
from torch_ethosu.passes.ir.target import U85_MAX_CHAIN_LENGTH
from torch_ethosu.passes.optimize.predicates import ACTIVATIONS
from torch_ethosu.passes.vela_workarounds.fusion_model import (
    ELEMENTWISE,
    U55,
    U85,
    FusionModel,
    kernel_copy,
    multiplies_depth,
    skip_views,
    source,
    with_copied_operands,
    workaround,
)

_SHIFTS = (ops.LOGICAL_LEFT_SHIFT, ops.LOGICAL_RIGHT_SHIFT, ops.ARITHMETIC_RIGHT_SHIFT)


@workaround(U55, ops.TABLE)
def table_after_transpose(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Separates a table from a transpose: ``table(copy(transpose(x)))``.

    When they are fused, the two smallest NPUs load the table out of bounds, and all lose the
    offsets of a following concat.
    """
    x = source(old, ops.RESCALE)
    if x.op is not ops.TRANSPOSE and not multiplies_depth(x):
        return None
    result = fusion.only_use(old) if old.dtype is DType.INT32 else old
    concatenated = result and (use := fusion.only_use(result)) and use.op in (ops.CONCAT, ops.PAD)
    alone = len(fusion.uses(source(old))) == 1
    return with_copied_operands(
        old, new, lambda _: alone and (concatenated or fusion.target.macs <= 64)
    )


@workaround(U85, *ACTIVATIONS)
def activations_around_a_transpose(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Separates two activations: ``f(copy(transpose(g(x))))``.

    Vela fuses all three into one output stage, which has only one clamp and then one table.
    """
    moves = (ops.TRANSPOSE, ops.REVERSE)
    if source(old).op not in moves or len(fusion.uses(source(old))) > 1:
        return None
    first = source(old, *moves, ops.RESCALE)
    if first.op in ACTIVATIONS and len(fusion.uses(first)) == 1:
        return new.rebuilt(kernel_copy(new.inputs[0]))
    return None


@workaround(U85, ops.TABLE)
def two_tables_in_a_chain(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Ends a chain between two tables: ``table(copy(mul(table(x), y)))``.

    An int16 table fills the table memory, and a chain loads all of its tables before it starts.
    """

    def clashes(x: Value, links: int) -> bool:
        x = skip_views(x)
        if len(fusion.uses(x)) > 1 or x.size != old.size:
            return False
        if x.op is ops.TABLE and links and DType.INT32 in (old.dtype, x.dtype):
            return True
        if x.op not in (*ELEMENTWISE, *ACTIVATIONS, ops.RESCALE):
            return False
        if x.op in ELEMENTWISE:
            links += 1
        return links < U85_MAX_CHAIN_LENGTH and any(clashes(operand, links) for operand in x.inputs)

    return with_copied_operands(old, new, lambda x: clashes(x, 0), kernel_copy)


@workaround(U85, ops.CLAMP)
def clamp_after_shift(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Separates a clamp from a shift: ``clamp(copy(shift(x)))``.

    Vela fuses the two, although it switches the clamp off for a shift.
    """
    return with_copied_operands(old, new, lambda x: skip_views(x).op in _SHIFTS)
