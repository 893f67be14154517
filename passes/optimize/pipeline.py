"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable

from torch_ethosu.passes.ir import Graph, Value
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.channels import find_channel_shuffles, fold_channels
from torch_ethosu.passes.optimize.fit_reductions import fit_reductions, merge_reductions
from torch_ethosu.passes.optimize.fit_shapes import fit_shapes
from torch_ethosu.passes.optimize.fit_windows import fit_windows
from torch_ethosu.passes.optimize.layout import assign_layouts
from torch_ethosu.passes.optimize.lower_take import lower_takes
from torch_ethosu.passes.optimize.merge_convs import merge_convs, split_convolutions
from torch_ethosu.passes.optimize.rewrite import Rules, substitute
from torch_ethosu.passes.optimize.simplify import simplify
from torch_ethosu.passes.optimize.slice_propagation import compute_only_what_is_read
from torch_ethosu.passes.optimize.unify_shapes import (
    expose_transposed_operands,
    give_rank_4,
    one_shape_for_all_readers,
)

Pass = Callable[[Graph, Target], Graph]

_BEFORE_CHOOSING: dict[str, Pass] = {
    "simplify": simplify,
    "compute_only_what_is_read": compute_only_what_is_read,
    "find_channel_shuffles": find_channel_shuffles,
    "assign_layouts": assign_layouts,
    "merge_reductions": Rules(merge_reductions, simplify),
    "fit_windows": fit_windows,
    "fold_channels": fold_channels,
    "split_convolutions": split_convolutions,
    "merge_convs": merge_convs,
    "fit_reductions": Rules(simplify, fit_reductions, lower_takes),
    "fit_shapes": fit_shapes,
    "simplify_shapes": simplify,
    "expose_transposed_operands": expose_transposed_operands,
}
_AFTER_CHOOSING: dict[str, Pass] = {
    "give_rank_4": give_rank_4,
    "simplify_ranks": simplify,
    "one_shape_for_all_readers": one_shape_for_all_readers,
    "simplify_forks": simplify,
}
PASSES = _BEFORE_CHOOSING | _AFTER_CHOOSING


def optimize(graph: Graph, target: Target, choose: Pass = lambda graph, _: graph) -> Graph:
    """``choose`` picks among ``alternatives``, with a cost model that the IR does not have."""

    def inside(_: Value, v: Value) -> Value:
        regions = {
            key: optimize(item, target) for key, item in v.attrs.items() if isinstance(item, Graph)
        }
        return v.rebuilt(**regions) if regions else v

    graph = substitute(graph, inside)
    for run in (*_BEFORE_CHOOSING.values(), choose, *_AFTER_CHOOSING.values()):
        graph = run(graph, target)
    return graph
