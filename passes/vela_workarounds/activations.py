"""Tables and clamps, which Vela fuses where the NPU has no room for them."""

from __future__ import annotations

from torch_ethosu.passes.ir import DType, Value, ops
from torch_ethosu.passes.optimize.predicates import ACTIVATIONS
from torch_ethosu.passes.vela_workarounds.fusion_model import (
    ELEMENTWISE,
    U55,
    U85,
    Scene,
    cures,
    fenced,
    kernel_copy,
    multiplies_depth,
    source,
    unviewed,
)

_CHAIN_LENGTH = 4
_SHIFTS = (ops.LOGICAL_LEFT_SHIFT, ops.LOGICAL_RIGHT_SHIFT, ops.ARITHMETIC_RIGHT_SHIFT)


@cures(U55, ops.TABLE)
def table_after_transpose(old: Value, new: Value, scene: Scene) -> Value | None:
    """The two smallest NPUs load the table out of bounds, and all lose a join's offsets."""
    x = source(old, ops.RESCALE)
    if x.op is not ops.TRANSPOSE and not multiplies_depth(x):
        return None
    result = scene.only_use(old) if old.dtype is DType.INT32 else old
    joined = result and (use := scene.only_use(result)) and use.op in (ops.CONCAT, ops.PAD)
    alone = len(scene.uses(source(old))) == 1
    return fenced(old, new, lambda _: alone and (joined or scene.target.macs <= 64))


@cures(U85, *ACTIVATIONS)
def activations_around_a_transpose(old: Value, new: Value, scene: Scene) -> Value | None:
    """All three share one output stage, which has one clamp and then one table."""
    moves = (ops.TRANSPOSE, ops.REVERSE)
    if source(old).op not in moves or len(scene.uses(source(old))) > 1:
        return None
    first = source(old, *moves, ops.RESCALE)
    if first.op in ACTIVATIONS and len(scene.uses(first)) == 1:
        return new.rebuilt(kernel_copy(new.inputs[0]))
    return None


@cures(U85, ops.TABLE)
def two_tables_in_a_chain(old: Value, new: Value, scene: Scene) -> Value | None:
    """An int16 table fills the table memory, and a chain loads all of its tables first."""

    def clashes(x: Value, links: int) -> bool:
        x = unviewed(x)
        if len(scene.uses(x)) > 1 or x.size != old.size:
            return False
        if x.op is ops.TABLE and links and DType.INT32 in (old.dtype, x.dtype):
            return True
        if x.op not in (*ELEMENTWISE, *ACTIVATIONS, ops.RESCALE):
            return False
        links += x.op in ELEMENTWISE
        return links < _CHAIN_LENGTH and any(clashes(operand, links) for operand in x.inputs)

    return fenced(old, new, lambda x: clashes(x, 0), kernel_copy)


@cures(U85, ops.CLAMP)
def clamp_after_shift(old: Value, new: Value, _: Scene) -> Value | None:
    """Vela switches the clamp off for a shift, and fuses this one into it all the same."""
    return fenced(old, new, lambda x: unviewed(x).op in _SHIFTS)
