"""Patterns that Vela 5.2.0 compiles, without a word, to streams that compute something else.

The random tests leave them out. A pattern may be wider than the fault: it has to hold every failing
graph, not only those. test_vela_defects.py has a failing graph for each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import DType, Graph, Layout, Op, Value, build, ops

_CONCATS = (ops.CONCAT, ops.PAD, ops.TILE)
_WEIGHTED = (ops.CONV2D, ops.CONV3D, ops.DEPTHWISE_CONV2D, ops.TRANSPOSE_CONV2D)
_POOLS = (ops.AVG_POOL2D, ops.MAX_POOL2D)
_WINDOWED = (*_WEIGHTED, *_POOLS)
_EXTREMES = (ops.REDUCE_MAX, ops.REDUCE_MIN, ops.REDUCE_ANY, ops.REDUCE_ALL)
_SHIFTS = (ops.LOGICAL_LEFT_SHIFT, ops.LOGICAL_RIGHT_SHIFT, ops.ARITHMETIC_RIGHT_SHIFT)
_ACTIVATIONS = (ops.CLAMP, ops.TABLE)


class Context(NamedTuple):
    readers: dict[Value, list[Value | None]]
    config: VelaConfig
    in_region: bool

    def uses(self, v: Value) -> list[Value | None]:
        """The readers, looking through views. ``None`` is a graph output."""
        found: list[Value | None] = []
        for reader in self.readers[v]:
            found += self.uses(reader) if reader and _is_view(reader) else [reader]
        return found

    @property
    def buffers_weights(self) -> bool:
        in_sram = self.config.memory_mode == "Sram_Only"
        return not in_sram and not self.config.options.get("disable-buffering")


Pattern = Callable[[Value, Context], object]
DEFECTS: dict[str, tuple[tuple[str, ...], Pattern]] = {}


def _defect(*families: str) -> Callable[[Pattern], Pattern]:
    """For "u55", which stands for the U65 too, or "u85"."""
    return lambda pattern: DEFECTS.setdefault(pattern.__name__, (families, pattern))[1]


def defects_in(graph: Graph, config: VelaConfig, in_region: bool = False) -> Iterator[str]:
    family = "u55" if config.target.is_u55 else "u85"
    context = Context(graph.readers(), config, in_region)
    for value in graph.values():
        for name, (families, pattern) in DEFECTS.items():
            if value.inputs and family in families and pattern(value, context):
                yield name
        for attribute in value.attrs.values():
            if isinstance(attribute, Graph):
                yield from defects_in(attribute, config, in_region=True)


def _is_view(v: Value) -> bool:
    """Vela removes these before it fuses their neighbours."""
    if v.op is ops.TRANSPOSE:
        order = [axis for axis in v.perm if v.inputs[0].shape[axis] > 1]
        return order == sorted(order)
    adds_nothing = v.op in _CONCATS and v.shape == v.inputs[0].shape
    return adds_nothing or v.op in (ops.RESHAPE, ops.IDENTITY)


def _sources(v: Value, *through: Op) -> list[Value]:
    found = []
    for x in v.inputs:
        while _is_view(x) or x.op in through:
            x = x.inputs[0]
        found.append(x)
    return found


def _source(v: Value, *through: Op) -> Value:
    return _sources(v, *through)[0]


def _per_channel(v: Value) -> bool:
    return v.op is ops.RESCALE and len(v.shift) > 1


def _is_split(v: Value) -> bool:
    """A window that the NPU cannot step, which Vela pads and runs in pieces."""
    return v.op in _WINDOWED and (max(v.stride) > 3 or max(v.attrs.get("dilation", [1])) > 2)


def _concatenates(v: Value) -> bool:
    """Whether the operands are written straight into parts of a larger tensor."""
    return v.op in _CONCATS or _is_split(v)


def _has_variable_weights(v: Value) -> bool:
    return v.op in _WEIGHTED and v.inputs[1].op is not ops.CONST


def _multiplies_depth(v: Value) -> bool:
    """Vela runs these as several convolutions and a transpose."""
    return v.op is ops.DEPTHWISE_CONV2D and v.inputs[1].shape[3] > 1


def _is_reshaped_reduction(v: Value) -> bool:
    return v.op in _EXTREMES and (v.axis != v.rank - 2 or v.rank > 3)


# Slices and concats are fused into their neighbours, and lost when those are rewritten.


@_defect("u55", "u85")
def slice_into_reduction(v: Value, _: Context) -> object:
    sums_depth = v.op is ops.REDUCE_SUM and v.axis == v.rank - 1
    reshapes = sums_depth or _is_reshaped_reduction(v) or v.op is ops.ARGMAX
    return reshapes and _source(v, ops.RESCALE).op is ops.SLICE


@_defect("u55", "u85")
def slice_into_split_window(v: Value, _: Context) -> object:
    batched = v.op in _WINDOWED and v.shape[0] > 1
    split = (
        batched
        or _is_split(v)
        or _multiplies_depth(v)
        or v.op in (ops.TRANSPOSE_CONV2D, ops.CONV3D, ops.MATMUL)
    )
    return split and any(x.op is ops.SLICE for x in _sources(v))


@_defect("u55", "u85")
def slice_of_everything(v: Value, _: Context) -> object:
    return v.op is ops.SLICE and v.shape == v.inputs[0].shape


@_defect("u55", "u85")
def reduction_into_concat(v: Value, _: Context) -> object:
    return _concatenates(v) and any(map(_is_reshaped_reduction, _sources(v, ops.RESCALE)))


@_defect("u55", "u85")
def split_convolution_into_concat(v: Value, _: Context) -> object:
    return _concatenates(v) and any(
        _has_variable_weights(x) or _multiplies_depth(x) or x.op is ops.TRANSPOSE_CONV2D
        for x in _sources(v, ops.RESCALE)
    )


@_defect("u55", "u85")
def rescale_between_concats(v: Value, _: Context) -> object:
    return _concatenates(v) and any(
        x.op is ops.RESCALE and _source(x).op in _CONCATS for x in _sources(v)
    )


@_defect("u55", "u85")
def channel_scales_after_concat(v: Value, _: Context) -> object:
    return _per_channel(v) and _source(v, ops.RESCALE).op in _CONCATS


@_defect("u55")
def int32_rescale_beside_slice_or_concat(v: Value, context: Context) -> object:
    def becomes_multiply(x: Value) -> bool:
        if x.op is not ops.RESCALE or DType.INT32 not in (x.dtype, x.inputs[0].dtype):
            return False
        fuses = _source(x).op in (ops.CONV2D, ops.DEPTHWISE_CONV2D)
        return not fuses or len(context.uses(_source(x))) > 1

    if _concatenates(v) or v.op is ops.SLICE:
        return any(map(becomes_multiply, _sources(v)))
    return becomes_multiply(v) and _source(v, ops.RESCALE).op in (*_CONCATS, ops.SLICE)


@_defect("u85")
def chained_unary_into_concat(v: Value, _: Context) -> object:
    unary = (ops.ABS, ops.CLZ, ops.BITWISE_NOT, ops.LOGICAL_NOT)
    # A bool input is converted by an operation of its own, which starts a chain.
    return _concatenates(v) and any(
        x.op in unary and (_source(x).inputs or x.dtype is DType.BOOL)
        for x in _sources(v, ops.RESCALE)
    )


# A RESCALE that is fused into a neighbour which cannot hold all of it.


@_defect("u55", "u85")
def widening_rescale_is_clamped(v: Value, context: Context) -> object:
    if v.op is not ops.RESCALE or v.input_zp or (build.factors(v) == 1).all():
        return False
    widens = v.dtype.bits > v.inputs[0].dtype.bits or v.output_unsigned
    x = _source(v)
    if context.config.target.is_u55:
        return widens and x.op in (ops.REDUCE_MIN, ops.NEGATE, ops.CAST, ops.RESIZE)
    pools = x.op in (ops.MAX_POOL2D, *_EXTREMES)
    return widens and (
        pools or (x.op.layout is Layout.ANY and x.op not in (*_ACTIVATIONS, ops.RESCALE))
    )


@_defect("u55", "u85")
def channel_scales_that_start_with_one(v: Value, _: Context) -> object:
    return _per_channel(v) and build.factors(v)[0] == 1 and _source(v).op not in _WEIGHTED


@_defect("u85")
def channel_scales_after_matmul(v: Value, _: Context) -> object:
    return _per_channel(v) and (_source(v).op is ops.MATMUL or _has_variable_weights(_source(v)))


@_defect("u55", "u85")
def double_rounding_after_negate(v: Value, _: Context) -> object:
    return v.op is ops.RESCALE and v.double_round and _source(v).op is ops.NEGATE


@_defect("u85")
def double_rounding_after_bilinear_resize(v: Value, _: Context) -> object:
    shifts = v.op is ops.RESCALE and v.multiplier == (1 << 30,) and v.shift[0] > 31
    return shifts and v.double_round and _source(v, *_CONCATS).op is ops.RESIZE


@_defect("u55", "u85")
def saturating_unit_rescale(v: Value, context: Context) -> object:
    if v.op is not ops.RESCALE or (build.factors(v) != 1).any():
        return False
    rescaled_again = any(x and x.op is ops.RESCALE for x in context.uses(v))
    moves_rescaled = v.output_zp and _source(v).op is ops.RESCALE
    return (
        v.input_unsigned
        or moves_rescaled
        or (rescaled_again and v.dtype.bits <= v.inputs[0].dtype.bits)
    )


@_defect("u55")
def double_rounding_before_add(v: Value, _: Context) -> object:
    if v.op not in (ops.ADD, ops.SUB):
        return False
    rescales = [x for x in _sources(v) if x.op is ops.RESCALE]
    fuses = any(build.factors(x)[0] in (1 << 14, 1 << 19) for x in rescales)
    return fuses and any(x.double_round and build.factors(x)[0] % 1 for x in rescales)


@_defect("u55")
def add_with_unequal_whole_scales(v: Value, _: Context) -> object:
    if v.op not in (ops.ADD, ops.SUB):
        return False
    factors = {build.factors(x)[0] for x in _sources(v) if x.op is ops.RESCALE}
    return len(factors) == 2 and all(f.is_integer() and f < 1 << 15 for f in factors)


# Removed reshapes, whose two shapes get mixed up.


@_defect("u55", "u85")
def reshaped_rescale_with_two_readers(v: Value, context: Context) -> object:
    return _is_view(v) and _source(v).op is ops.RESCALE and len(context.uses(_source(v))) > 1


@_defect("u55", "u85")
def reshaped_output_that_is_also_read(v: Value, context: Context) -> object:
    return _is_view(v) and None in context.readers[v] and len(context.uses(_source(v))) > 1


@_defect("u55")
def minimum_beside_reshape(v: Value, context: Context) -> object:
    if v.op is not ops.REDUCE_MIN:
        return False
    return any(x and _is_view(x) for x in (*context.readers[v], *context.readers[v.inputs[0]]))


@_defect("u55", "u85")
def transposed_output_transposed_again(v: Value, context: Context) -> object:
    x = _source(v)
    transposes = v.op is ops.TRANSPOSE or (v.op is ops.REDUCE_SUM and v.axis < v.rank - 1)
    return (
        transposes
        and x.op is ops.TRANSPOSE
        and None in (*context.uses(x), *context.uses(_source(x)))
    )


# Tables and clamps.


@_defect("u55")
def table_after_transpose(v: Value, _: Context) -> object:
    x = _source(v, ops.RESCALE)
    return v.op is ops.TABLE and (x.op is ops.TRANSPOSE or _multiplies_depth(x))


@_defect("u85")
def activations_on_both_sides_of_transpose(v: Value, _: Context) -> object:
    moves = (ops.TRANSPOSE, ops.REVERSE)
    if v.op not in _ACTIVATIONS or _source(v).op not in moves:
        return False
    return _source(v, *moves, ops.RESCALE).op in _ACTIVATIONS


@_defect("u85")
def two_tables_in_a_chain(v: Value, _: Context) -> object:
    """When one is for int16, and so fills the table memory."""

    def tables_before(x: Value, steps: int) -> Iterator[Value]:
        for y in _sources(x, ops.RESCALE):
            if y.op is ops.TABLE:
                yield y
            if steps and y.op.layout is Layout.ANY:
                yield from tables_before(y, steps - 1)

    return v.op is ops.TABLE and any(DType.INT32 in (v.dtype, x.dtype) for x in tables_before(v, 4))


@_defect("u85")
def clamp_after_shift(v: Value, _: Context) -> object:
    return v.op is ops.CLAMP and _source(v).op in _SHIFTS


# Single operators.


@_defect("u55", "u85")
def multiply_with_shift_above_31(v: Value, _: Context) -> object:
    return v.op is ops.MUL and v.shift > 31


@_defect("u55")
def conv3d_over_padding_on_two_cores(v: Value, context: Context) -> object:
    return v.op is ops.CONV3D and any(v.pad[:2]) and context.config.target.macs == 512


@_defect("u55")
def narrowing_cast(v: Value, _: Context) -> object:
    return v.op is ops.CAST and v.dtype.bits < v.inputs[0].dtype.bits


@_defect("u55")
def shift_without_rounding(v: Value, _: Context) -> object:
    return v.op is ops.ARITHMETIC_RIGHT_SHIFT and not v.round


@_defect("u55")
def scalar_first_operand_above_rank_4(v: Value, _: Context) -> object:
    return len(v.inputs) == 2 and v.op.layout is Layout.ANY and v.rank > 4 and v.inputs[0].size == 1


@_defect("u55")
def padded_transposed_convolution(v: Value, _: Context) -> object:
    return v.op is ops.TRANSPOSE_CONV2D and max(v.pad) > 0


@_defect("u85")
def cropped_transposed_convolution(v: Value, _: Context) -> object:
    return v.op is ops.TRANSPOSE_CONV2D and any(-n > v.stride[i // 2] for i, n in enumerate(v.pad))


@_defect("u85")
def long_stride_with_long_dilation(v: Value, _: Context) -> object:
    return "dilation" in v.attrs and max(v.stride) > 3 and max(v.dilation) > 2 and any(v.pad)


@_defect("u85")
def large_padded_average_with_batches(v: Value, _: Context) -> object:
    large = v.op is ops.AVG_POOL2D and (max(v.kernel) > 8 or _is_split(v))
    return large and any(v.pad) and v.shape[0] > 1


# Memory planning.


@_defect("u55", "u85")
def short_rolling_buffer(v: Value, _: Context) -> object:
    """In a cascade, between an operator that works in place and a padded window that skips rows."""
    if v.op not in (ops.CONV2D, ops.DEPTHWISE_CONV2D, *_POOLS) or not v.pad[0]:
        return False
    height = v.kernel[0] if v.op in _POOLS else v.inputs[1].shape[v.op is ops.CONV2D]
    x = _source(v, ops.RESCALE, *_ACTIVATIONS)
    in_place = x.op.layout is Layout.ANY or (x.op in _POOLS and x.kernel == (1, 1))
    return in_place and height <= v.stride[0]


@_defect("u85")
def sum_into_maximum(v: Value, _: Context) -> object:
    x = _source(v, ops.RESCALE)
    return v.op in _EXTREMES and x.op is ops.REDUCE_SUM and x.axis < x.rank - 1


@_defect("u85")
def split_window_after_scatter(v: Value, _: Context) -> object:
    return _is_split(v) and _source(v).op is ops.SCATTER  # it does not wait for the DMA


@_defect("u85")
def split_convolution_with_buffered_weights(v: Value, context: Context) -> object:
    return v.op in _WEIGHTED and _is_split(v) and context.buffers_weights


@_defect("u85")
def control_flow_operand_with_other_readers(v: Value, context: Context) -> object:
    controls = v.op in (ops.COND_IF, ops.WHILE_LOOP)
    return controls and any(x.inputs and len(context.uses(x)) > 1 for x in _sources(v))


@_defect("u85")
def buffered_weights_in_control_flow(v: Value, context: Context) -> object:
    return context.in_region and v.op in _WEIGHTED and context.buffers_weights


@_defect("u85")
def dedicated_sram_in_control_flow(_: Value, context: Context) -> object:
    return context.in_region and context.config.has_dedicated_sram
