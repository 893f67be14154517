"""Workarounds for RESCALEs that Vela duplicates wrongly, or fuses where they do not fit."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from torch_ethosu.passes.ir import DType, Op, Value, build, ops
from torch_ethosu.passes.ir.target import ADD_MULTIPLIER
from torch_ethosu.passes.optimize.predicates import (
    CONCAT_LIKE,
    CONVOLUTIONS,
    NARROW,
    is_per_channel,
    is_widening,
)
from torch_ethosu.passes.vela_workarounds.fusion_model import (
    BOTH,
    ELEMENTWISE,
    MIN_MAX_REDUCTIONS,
    U55,
    U85,
    FusionModel,
    copy,
    is_unit,
    skip_views,
    source,
    workaround,
)


def _final_readers(v: Value, fusion: FusionModel) -> Iterator[tuple[Value | None, set[Op]]]:
    """Yields each reader behind reshapes and slices, and which of the two lie between."""
    for reader in fusion.readers[v]:
        if reader and reader.op in (ops.RESHAPE, ops.SLICE):
            yield from ((use, way | {reader.op}) for use, way in _final_readers(reader, fusion))
        else:
            yield reader, set()


def _is_copied_wrongly(rescale: Value, fusion: FusionModel) -> bool:
    """Returns whether Vela duplicates a RESCALE for its readers, and mixes up shapes.

    Each duplicate would read in one shape and write in another.
    """
    uses = list(_final_readers(rescale, fusion))
    if len(uses) < 2 or fusion.is_output_stage(rescale):
        return False
    if not all(use and (use.op in ELEMENTWISE or fusion.is_input_stage(use)) for use, _ in uses):
        return False
    reader, *others = fusion.readers[rescale]
    reshaped = not others and reader is not None and reader.op is ops.RESHAPE
    multiplies = not fusion.target.has_int32_rescale and DType.INT32 in (
        rescale.dtype,
        rescale.inputs[0].dtype,
    )
    return reshaped or (multiplies and any(ops.SLICE in way for _, way in uses))


def _can_follow_its_reshape(rescale: Value, fusion: FusionModel) -> bool:
    reader, *others = fusion.readers[rescale]
    movable = not is_per_channel(rescale) and rescale.inputs[0].dtype is not DType.INT48
    return movable and not others and reader is not None and reader.op is ops.RESHAPE


@workaround(BOTH, ops.RESCALE, ops.RESHAPE)
def rescale_with_two_readers_beyond_a_view(
    old: Value, new: Value, fusion: FusionModel
) -> Value | None:
    """Keeps Vela from duplicating a RESCALE across a view.

    reshape(rescale(x)) -> rescale(reshape(x)), which costs nothing
    rescale(x)          -> copy(rescale(x)), otherwise
    """
    rescale = old if old.op is ops.RESCALE else old.inputs[0]
    if rescale.op is not ops.RESCALE or not _is_copied_wrongly(rescale, fusion):
        return None
    if not _can_follow_its_reshape(rescale, fusion):
        return copy(new) if rescale is old else None
    x = new.inputs[0]
    return None if rescale is old else x.rebuilt(build.reshape(x.inputs[0], old.shape))


@workaround(BOTH, *ELEMENTWISE, ops.REDUCE_SUM)
def shared_widening(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Gives each reader of a widening its own: ``mul(w, w) -> mul(widen(x), widen(x))``.

    Vela fuses only a RESCALE with one reader, and duplicates others too late, after it has fused
    slices.
    """
    shared = [is_widening(x) and len(fusion.uses(x)) > 1 for x in old.inputs]
    operands = (x.rebuilt() if mark else x for x, mark in zip(new.inputs, shared, strict=True))
    return new.rebuilt(*operands) if any(shared) else None


@workaround(BOTH, ops.RESCALE)
def shared_accumulator(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Computes an accumulator once for each of its RESCALEs.

    Vela fuses neither of two RESCALEs. No tensor can hold 48 bits, and storing 32 costs more than a
    second depthwise convolution.
    """
    x = old.inputs[0]
    if (x.dtype is DType.INT48 or x.op is ops.DEPTHWISE_CONV2D) and len(fusion.uses(x)) > 1:
        return new.rebuilt(new.inputs[0].rebuilt())
    return None


@workaround(BOTH, ops.RESCALE)
def channel_scales_without_weights(old: Value, new: Value, _: FusionModel) -> Value | None:
    """Keeps a per-channel RESCALE unfused: ``rescale(copy(concat(a, b)))``.

    After a concat, a MATMUL or run-time weights, Vela uses the scale of channel 0 for all channels.
    """
    if not is_per_channel(old) or old.inputs[0].dtype is DType.INT48:
        return None
    x = source(old, ops.RESCALE) if source(old).op is ops.RESCALE else source(old)
    run_time_weights = x.op in CONVOLUTIONS and x.inputs[1].op is not ops.CONST
    if x.op in (*CONCAT_LIKE, ops.MATMUL) or run_time_weights:
        return new.rebuilt(copy(new.inputs[0]))
    return None


def _nearly_one(unit: Value) -> Value:
    """Returns a RESCALE by one with its factor raised by 2**-30.

    That changes no result below 2**29, and Vela no longer takes it for a RESCALE by one.
    """
    return unit.rebuilt(
        multiplier=((1 << 30) + 1, *unit.multiplier[1:]), shift=(30, *unit.shift[1:])
    )


def _detached(rescale: Value) -> Value:
    """Returns ``rescale(x + 0)``, which Vela cannot fuse into the producer of ``x``."""
    x = rescale.inputs[0]
    if x.dtype is DType.INT32:
        return rescale.rebuilt(copy(x))
    return rescale.rebuilt(ops.ADD(build.widen(x), build.widen(build.scalar(0, x))))


def _takes_a_second_rescale(v: Value, fusion: FusionModel) -> bool:
    """Returns whether Vela may fuse a RESCALE of narrow data into its producer."""
    x = source(v)
    if v.input_zp or len(fusion.uses(x)) > 1 or not x.inputs:
        return False
    if x.op is ops.RESCALE:
        return is_unit(x) and not x.output_zp
    return not fusion.target.is_u55 and x.op in (
        ops.MAX_POOL2D,
        ops.RESIZE,
        *MIN_MAX_REDUCTIONS,
        *ELEMENTWISE,
    )


@workaround(BOTH, ops.RESCALE)
def widening_rescale_is_clamped(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Keeps a RESCALE to a wider type unfused: ``rescale(x + 0)``.

    Fused into an output stage, it would clamp its result to the range of its input's type.
    """
    widens = old.dtype.bits > old.inputs[0].dtype.bits and build.factors(old).max() > 1 + 2**-20
    if widens and not fusion.is_input_stage(old) and _takes_a_second_rescale(old, fusion):
        return _detached(new)
    return None


def _may_saturate(unit: Value) -> bool:
    """Returns whether a RESCALE by one may saturate.

    It cannot after a copy, a maximum or a 0/1 convolution, which only pass narrow values on.
    """
    x = source(unit)
    if unit.dtype.bits >= x.dtype.bits:
        return bool(unit.input_zp != unit.output_zp and unit.dtype is x.dtype)

    def is_narrow_value(operand: Value) -> bool:
        fits = is_widening(operand) and operand.inputs[0].dtype.bits <= unit.dtype.bits
        return fits and is_unit(operand) and not operand.input_zp

    if x.op in (ops.MAXIMUM, ops.MINIMUM):
        return not all(map(is_narrow_value, x.inputs))
    if x.op is ops.MUL and (factor := skip_views(x.inputs[1], ops.RESCALE)).op is ops.CONST:
        return not (all(map(is_narrow_value, x.inputs)) and (factor.data == 1).all())
    if x.op in CONVOLUTIONS and x.inputs[1].op is ops.CONST and x.inputs[0].dtype is unit.dtype:
        weights = x.inputs[1].data
        taps = np.count_nonzero(weights, (1, 2, 3) if x.op is ops.CONV2D else (0, 1))
        picks = weights.min() >= 0 and weights.max() == 1 and taps.max() == 1
        return not picks or bool(x.input_zp) or x.inputs[2].data.any()
    return True


@workaround(BOTH, ops.RESCALE)
def saturation_between_rescales(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Separates a saturating RESCALE from the next: ``rescale(rescale(x) + 0)``.

    Vela fuses a RESCALE by one with the next, which then sees values that should have saturated.
    """
    x = source(old)
    if not is_unit(x) or x.dtype not in NARROW or len(fusion.uses(x)) > 1 or not _may_saturate(x):
        return None
    if x.output_zp or old.input_zp or fusion.is_input_stage(old):
        return None
    ends = np.outer([x.dtype.min, x.dtype.max], build.factors(old)) + old.output_zp
    saturates_anyway = ends[0].max() <= old.dtype.min and ends[1].min() >= old.dtype.max
    return None if saturates_anyway else _detached(new)


@workaround(U85, ops.RESCALE)
def long_multiplier_on_48_bits(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Separates two RESCALEs of a 48-bit sum: ``rescale(rescale(x) + 0)``.

    If the first is by one, Vela puts the second's 31-bit multiplier where there is room for 15
    bits.
    """
    x = source(old)
    if not is_unit(x) or x.inputs[0].dtype is not DType.INT48 or len(fusion.uses(x)) > 1:
        return None
    if fusion.is_input_stage(old) or not any(m % (1 << 16) for m in old.multiplier):
        return None
    return _detached(new)


@workaround(BOTH, ops.RESCALE)
def unit_rescale_where_types_are_not_checked(
    old: Value, new: Value, fusion: FusionModel
) -> Value | None:
    """Keeps a RESCALE by one unfused, by a copy or a tiny change.

    Vela would fuse it into the U55's RESIZE or the U85's 16-bit convolution, which cannot change
    the type.
    """
    if not is_unit(old) or fusion.is_input_stage(old):
        return None
    reader = use.op if (use := fusion.only_use(old)) else None
    if old.inputs[0].dtype is DType.INT48:
        unchecked = reader is (ops.RESIZE if fusion.target.is_u55 else ops.BITWISE_NOT)
        return copy(new) if unchecked else None
    if fusion.target.is_u55:
        unchecked = ops.RESIZE in (reader, source(old).op) and old.inputs[0].dtype in NARROW
    else:
        unchecked = reader in CONVOLUTIONS and old.dtype.bits > old.inputs[0].dtype.bits
    return _nearly_one(new) if unchecked else None


@workaround(U55, ops.ADD, ops.SUB)
def add_with_unequal_whole_scales(old: Value, new: Value, fusion: FusionModel) -> Value | None:
    """Makes the ADD a 32-bit one: ``add(copy(widen(a)), widen(b))``.

    Vela accepts two unequal whole scales, and then replaces one with its fixed shift.
    """
    operands = [skip_views(x) for x in old.inputs]
    if not all(map(fusion.is_input_stage, operands)):
        return None
    low, high = sorted(float(build.factors(x)[0]) for x in operands)
    if low == high or high == ADD_MULTIPLIER[operands[0].inputs[0].dtype]:
        return None
    return new.rebuilt(copy(new.inputs[0]), new.inputs[1])
