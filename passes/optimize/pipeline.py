"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable

from torch_ethosu.passes.ir import Graph
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.channels import fold_channels
from torch_ethosu.passes.optimize.fit_reductions import fit_reductions, merge_reductions
from torch_ethosu.passes.optimize.fit_shapes import fit_shapes
from torch_ethosu.passes.optimize.fit_windows import fit_windows
from torch_ethosu.passes.optimize.layout import assign_layouts
from torch_ethosu.passes.optimize.rewrite import Rules
from torch_ethosu.passes.optimize.simplify import simplify
from torch_ethosu.passes.optimize.take import lower_takes

Pass = Callable[[Graph, Target], Graph]

PASSES: dict[str, Pass] = {
    "simplify": simplify,
    "assign_layouts": assign_layouts,
    "merge_reductions": Rules(merge_reductions, simplify),
    "fit_windows": fit_windows,
    "fold_channels": fold_channels,
    "fit_reductions": Rules(simplify, fit_reductions, lower_takes),
    "fit_shapes": fit_shapes,
    "simplify_again": simplify,
}


def optimize(graph: Graph, target: Target) -> Graph:
    for run in PASSES.values():
        graph = run(graph, target)
    return graph
