"""The optimizer's passes, their order, and the reason for each one's place."""

from __future__ import annotations

from collections.abc import Callable

from torch_ethosu.passes.ir import Graph, Value, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.channels import find_channel_shuffles, fold_channels
from torch_ethosu.passes.optimize.fit_reductions import fit_reductions, merge_reductions
from torch_ethosu.passes.optimize.fit_shapes import fit_shapes
from torch_ethosu.passes.optimize.fit_windows import fit_windows
from torch_ethosu.passes.optimize.layout import assign_layouts
from torch_ethosu.passes.optimize.lower_take import lower_takes
from torch_ethosu.passes.optimize.merge_convs import merge_convs, split_convolutions
from torch_ethosu.passes.optimize.rewrite import Rules, substitute
from torch_ethosu.passes.optimize.rewrite_trace import run_pass
from torch_ethosu.passes.optimize.simplify import simplify
from torch_ethosu.passes.optimize.slice_propagation import compute_only_what_is_read
from torch_ethosu.passes.optimize.unify_shapes import (
    expose_transposed_operands,
    give_rank_4,
    one_shape_for_all_readers,
)
from torch_ethosu.passes.optimize.unroll import unroll_scans

Pass = Callable[[Graph, Target], Graph]

_BEFORE_CHOOSING: dict[str, Pass] = {
    # Legalization lowers each operator alone. Cleaning up first also merges equal values, so the
    # later passes count readers correctly.
    "simplify": simplify,
    # Before any pass that weighs sizes, and while the operators are still in their plain forms.
    "compute_only_what_is_read": compute_only_what_is_read,
    # Before layout: as reshapes and a transpose, a channel shuffle fixes the order of the axes.
    "find_channel_shuffles": find_channel_shuffles,
    # Before every pass that asks which axis is last, or that adds an operator with a fixed layout.
    "assign_layouts": assign_layouts,
    # After layout, which decides whether two reduced axes are neighbours in memory.
    "merge_reductions": Rules(merge_reductions, simplify),
    # Before fold_channels, which folds the transposes that this adds into the weights.
    "fit_windows": fit_windows,
    # After layout has put the channels last, and before lower_takes turns a TAKE into copies.
    "fold_channels": fold_channels,
    # After fold_channels, which turns the TAKEs of shuffled channels into slices.
    "split_convolutions": split_convolutions,
    # After the passes that change single convolutions: merged results are harder to match.
    "merge_convs": merge_convs,
    # After every pass that builds or absorbs a TAKE, which must not reach Vela.
    "fit_reductions": Rules(simplify, fit_reductions, lower_takes),
    # After the last pass that adds elementwise operators. Its reshapes hide the original axes.
    "fit_shapes": fit_shapes,
    # Cancels the reshapes that fit_shapes put between neighbouring operators.
    "simplify_shapes": simplify,
    # It pins transposes, so it follows the passes that merge them, and precedes the alternatives,
    # which would replace them.
    "expose_transposed_operands": expose_transposed_operands,
}
# The alternatives are chosen here: the shapes are final, so Vela's cost for each is realistic.
# They add reshapes, so the passes that remove the copies behind reshapes come after them.
_AFTER_CHOOSING: dict[str, Pass] = {
    # First, so that shapes that differ only in leading ones count as equal below.
    "give_rank_4": give_rank_4,
    # Cancels the reshapes between operators that now both have rank 4.
    "simplify_ranks": simplify,
    # Late, because any later change of shape could give a value a second shape again.
    "one_shape_for_all_readers": one_shape_for_all_readers,
    # Cancels the reshapes that the readers no longer need.
    "simplify_forks": simplify,
    # After all other passes, which so see each loop's body once.
    "unroll_scans": unroll_scans,
}
PASSES = _BEFORE_CHOOSING | _AFTER_CHOOSING


def optimize(graph: Graph, target: Target, choose: Pass = lambda graph, _: graph) -> Graph:
    """Returns the graph after all passes. The subgraphs of control flow are optimized first.

    ``choose`` is the pass that picks among the alternatives of ``alternatives.py``. The caller
    supplies it, because it needs Vela's cost estimates.
    """

    def in_subgraphs(_: Value, v: Value) -> Value:
        if v.op is ops.SCAN:
            return v.rebuilt(body=optimize(v.body, target, choose))
        subgraphs = {
            key: optimize(item, target) for key, item in v.attrs.items() if isinstance(item, Graph)
        }
        return v.rebuilt(**subgraphs) if subgraphs else v

    graph = run_pass("optimize_subgraphs", substitute, graph, in_subgraphs)
    for name, run in (_BEFORE_CHOOSING | {"choose_alternatives": choose} | _AFTER_CHOOSING).items():
        graph = run_pass(name, run, graph, target)
    return graph
