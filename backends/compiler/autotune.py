"""Chooses among alternative lowerings, by having Vela compile each one and comparing the costs.

An alternative is a subgraph that computes one value from one source. It is compiled alone, and
only once for all the subgraphs of the same structure.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream.cost import corrected_cycles
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.passes.ir import Graph, InvalidGraph, Value, coming_from, ops
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.alternatives import ROUNDS, Proposal, Readers
from torch_ethosu.passes.optimize.rewrite_trace import record
from torch_ethosu.passes.optimize.simplify import simplify
from torch_ethosu.passes.vela_workarounds import apply_workarounds

#: With fewer elements than this, no choice repays a call to Vela.
_MIN_ELEMENTS = 2048
#: Even a small transpose can be fused into a convolution, and make that far slower.
_MIN_TRANSPOSE_ELEMENTS = 256
#: An alternative must cost less than this share of the current lowering. It is measured alone, so
#: a narrow win may not survive among its neighbours.
_MARGIN = 0.95

_Proposer = Callable[[Value, Readers], Proposal]


class _Choice(NamedTuple):
    """Ways to compute one value from ``source``. The first is the current one."""

    source: Value
    options: list[Value]
    proposer: _Proposer


def _with_source(result: Value, source: Value, new_source: Value) -> Value:
    """Returns a copy of the subgraph from ``source`` to ``result`` that reads another source."""
    copies = {source: new_source}
    for v in ancestors([result], copies.copy()):
        copies[v] = v.rebuilt(*(copies[x] for x in v.inputs)) if v.inputs else v
    return copies[result]


def _standalone_graph(result: Value, source: Value, target: Target) -> Graph:
    """Returns the subgraph from ``source`` to ``result`` as a graph that is ready for Vela."""
    graph_input = ops.INPUT(shape=source.shape, dtype=source.dtype)
    graph = Graph((graph_input,), (_with_source(result, source, graph_input),))
    return apply_workarounds(simplify(graph, target), target)


def _structure(result: Value, source: Value) -> Hashable:
    """Returns a key that is equal for subgraphs which differ only in their weights and scales."""
    keys = ("perm", "stride", "pad", "dilation")
    values = [source, *ancestors([result], {source})]
    return tuple(
        (v.op if v is not source else None, v.shape, v.dtype, *map(v.attrs.get, keys))
        for v in values
    )


def _is_worth_tuning(v: Value) -> bool:
    if not v.inputs:
        return False
    elements = v.inputs[0].size if v.op in (ops.REDUCE_SUM, ops.MAX_POOL2D) else v.size
    return elements >= (_MIN_TRANSPOSE_ELEMENTS if v.op is ops.TRANSPOSE else _MIN_ELEMENTS)


def _find_choices(graph: Graph, proposers: Iterable[_Proposer]) -> dict[Value, _Choice]:
    """Returns the choice for each value that has alternatives."""
    readers: Readers = graph.readers()
    choices = {}
    for v in filter(_is_worth_tuning, readers):
        for propose in proposers:
            try:
                with coming_from(v.origin):
                    proposal = propose(v, readers)
            except InvalidGraph:  # the alternative does not exist for this shape
                continue
            if proposal and proposal[1]:
                source, alternatives = proposal
                while source.op is ops.RESHAPE:  # an alternative's own reshape skips these
                    source = source.inputs[0]
                choices[v] = _Choice(source, [v, *alternatives], propose)
    return choices


def _measure(
    choices: Iterable[_Choice], target: Target, config: VelaConfig
) -> dict[Hashable, float]:
    """Returns the cost of every option by its structure. It is infinite if Vela fails."""
    graphs = {}
    for source, options, _ in choices:
        for option in options:
            structure = _structure(option, source)
            if structure not in graphs:
                graphs[structure] = _standalone_graph(option, source, target)
    streams = vela.compile_each([(tosa.serialize(graph), config) for graph in graphs.values()])
    costs = dict.fromkeys(graphs, math.inf)
    for structure, stream in zip(graphs, streams, strict=True):
        if not isinstance(stream, VelaError):
            costs[structure] = corrected_cycles(stream, target)
    return costs


def _cheapest(choice: _Choice, costs: dict[Hashable, float]) -> Value:
    def cost(option: Value) -> float:
        measured = costs[_structure(option, choice.source)]
        return measured * _MARGIN if option is choice.options[0] else measured

    return min(choice.options, key=cost)


def choose_alternatives(graph: Graph, target: Target, config: VelaConfig) -> Graph:
    """Returns the graph with each value computed by its cheapest alternative."""
    for proposers in ROUNDS:
        choices = _find_choices(graph, proposers)
        costs = _measure(choices.values(), target, config)
        copies: dict[Value, Value] = {}
        for v in graph.values():
            copies[v] = v.rebuilt(*(copies[x] for x in v.inputs)) if v.inputs else v
            if v in choices:
                source, best = choices[v].source, _cheapest(choices[v], costs)
                if best is not v:
                    current, copies[v] = copies[v], _with_source(best, source, copies[source])
                    record(choices[v].proposer, current, copies[v])
        graph = Graph(graph.inputs, tuple(copies[output] for output in graph.outputs))
    return graph
