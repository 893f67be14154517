"""Rewrites the patterns that Vela 5.2.0 silently miscompiles, or refuses.

``docs/vela-defects.md`` describes each. Most defects arise when Vela fuses a slice, a concat or a
rescale into its neighbour and then rewrites that neighbour, so most workarounds put a copy between
the two. Every workaround is exact, and does not match its own result.

May import: passes.ir, passes.optimize.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from torch_ethosu.passes.ir import Graph, Value
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.rewrite import NotConverging, substitute, sweep_limit
from torch_ethosu.passes.optimize.rewrite_trace import record
from torch_ethosu.passes.vela_workarounds import activations, operators, rescales, slices_concats
from torch_ethosu.passes.vela_workarounds.fusion_model import FusionModel, Workaround
from torch_ethosu.passes.vela_workarounds.outputs import with_own_results, with_plain_outputs

__all__ = ["WORKAROUNDS", "apply_workarounds"]

# A copy that one workaround inserts can remove the pattern of a later one, or complete that of any
# other. So the order decides how many copies there are, and the list repeats until none matches.
_IN_ORDER = (
    # Operators that are replaced by others.
    operators.shift_without_rounding,
    operators.scalar_first_operand_above_rank_4,
    operators.view_into_two_way_broadcast,
    operators.resize_of_a_batch,
    operators.transpose_of_a_long_axis,
    operators.padding_beyond_the_register,
    operators.same_weights_with_another_bias,
    operators.weights_that_are_also_data,
    operators.short_rolling_buffer,
    operators.sum_into_maximum,
    operators.shared_control_flow_operand,
    # RESCALEs, whose copies and fusions decide which operator reads a slice or writes a concat.
    rescales.rescale_with_two_readers_beyond_a_view,
    rescales.shared_widening,
    rescales.shared_accumulator,
    rescales.channel_scales_without_weights,
    rescales.widening_rescale_is_clamped,
    rescales.saturation_between_rescales,
    rescales.long_multiplier_on_48_bits,
    rescales.unit_rescale_where_types_are_not_checked,
    rescales.add_with_unequal_whole_scales,
    # Slices and concats.
    slices_concats.slice_of_a_batch_in_another_rank,
    slices_concats.slice_into_split_operation,
    slices_concats.slice_into_reduction,
    slices_concats.split_operation_into_concat,
    slices_concats.chained_unary_into_concat,
    slices_concats.rescale_between_concats,
    slices_concats.int32_rescale_into_concat,
    slices_concats.int32_rescale_after_slice_or_concat,
    slices_concats.pad_of_zeros_into_convolution,
    slices_concats.output_beside_merged_transposes,
    # Activations, which fuse into whatever now precedes them.
    activations.table_after_transpose,
    activations.activations_around_a_transpose,
    activations.two_tables_in_a_chain,
    activations.clamp_after_shift,
)
WORKAROUNDS: dict[str, Workaround] = {each.name: each for each in _IN_ORDER}


def _apply_one(
    graph: Graph, workaround: Workaround, fusion: FusionModel, matches: Counter[str]
) -> Graph:
    """Applies a workaround wherever it matches. Returns the same object if it matches nowhere."""

    def replacement(old: Value, new: Value) -> Value:
        if old.op not in workaround.operators:
            return new
        return workaround.apply(old, new, fusion) or new

    def recorded(old: Value, new: Value) -> Value:
        result = replacement(old, new)
        if result is not new:
            matches[workaround.name] += 1
            record(workaround.apply, new, result)
        return result

    if all(replacement(v, v) is v for v in fusion.readers):
        return graph
    return substitute(graph, recorded)


def _apply_all(graph: Graph, target: Target, workarounds: list[Workaround]) -> Graph:
    """Applies the workarounds to a graph and its subgraphs until none matches."""

    def in_subgraphs(_: Value, v: Value) -> Value:
        subgraphs = {
            name: _apply_all(with_own_results(item), target, workarounds)
            for name, item in v.attrs.items()
            if isinstance(item, Graph)
        }
        return v.rebuilt(**subgraphs) if subgraphs else v

    graph = substitute(graph, in_subgraphs)
    fusion, limit = FusionModel(graph, target), sweep_limit(graph)
    for _ in range(limit):
        matches: Counter[str] = Counter()
        for workaround in workarounds:
            result = _apply_one(graph, workaround, fusion, matches)
            if result is not graph:
                graph, fusion = result, FusionModel(result, target)
        if not matches:
            return graph
    raise NotConverging(limit, matches)


def apply_workarounds(graph: Graph, target: Target, skip: Collection[str] = ()) -> Graph:
    """Returns an equal graph without the patterns that Vela miscompiles for this target.

    This must be the last pass, since simplification would remove the copies again. Tests name
    workarounds in ``skip`` to show that each is needed.
    """
    family = "u55" if target.is_u55 else "u85"
    wanted = [w for name, w in WORKAROUNDS.items() if family in w.families and name not in skip]
    return _apply_all(with_plain_outputs(graph), target, wanted)
