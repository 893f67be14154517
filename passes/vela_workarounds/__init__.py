"""Keeps from Vela 5.2.0 the patterns that it miscompiles without a word.

``docs/vela-defects.md`` describes each. Most come from Vela folding a slice, a join or a rescale
into its neighbour and then rewriting that neighbour, so most cures put a plain copy between them.
Every cure is exact, and leaves alone a graph that it has already cured.
"""

from __future__ import annotations

from collections.abc import Collection

from torch_ethosu.passes.ir import Graph, Value
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.rewrite import substitute
from torch_ethosu.passes.vela_workarounds import activations, operators, rescales, slices_concats
from torch_ethosu.passes.vela_workarounds.fusion_model import Scene, Workaround
from torch_ethosu.passes.vela_workarounds.outputs import with_own_results, with_plain_outputs

__all__ = ["WORKAROUNDS", "avoid_defects"]

WORKAROUNDS: dict[str, Workaround] = {
    each.cure.__name__: each
    for family in (operators, rescales, slices_concats, activations)
    for each in vars(family).values()
    if isinstance(each, Workaround)
}
_MOST_ROUNDS = 4  # one cure's copy can be another's pattern


def _cured(graph: Graph, workaround: Workaround, scene: Scene) -> Graph:
    """The graph itself if the pattern is not in it."""

    def change(old: Value, new: Value) -> Value:
        return (workaround.cure(old, new, scene) if old.op in workaround.at else None) or new

    if all(change(v, v) is v for v in scene.readers if v.op in workaround.at):
        return graph
    return substitute(graph, change)


def _all_cured(graph: Graph, target: Target, wanted: list[Workaround]) -> Graph:
    def with_cured_regions(_: Value, v: Value) -> Value:
        regions = {name: each for name, each in v.attrs.items() if isinstance(each, Graph)}
        cured = {
            name: _all_cured(with_own_results(x), target, wanted) for name, x in regions.items()
        }
        return v.rebuilt(**cured) if cured else v

    graph = substitute(graph, with_cured_regions)
    scene = Scene(graph, target)
    for _ in range(_MOST_ROUNDS):
        before = graph
        for workaround in wanted:
            if (cured := _cured(graph, workaround, scene)) is not graph:
                graph, scene = cured, Scene(cured, target)
        if graph is before:
            break
    return graph


def apply_workarounds(graph: Graph, target: Target, skip: Collection[str] = ()) -> Graph:
    """The last pass: any simplification after it would undo it. ``skip`` is for the tests."""
    family = "u55" if target.is_u55 else "u85"
    wanted = [w for name, w in WORKAROUNDS.items() if family in w.families and name not in skip]
    return _all_cured(with_plain_outputs(graph), target, wanted)
