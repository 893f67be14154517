"""Where lowerings compete, asks Vela what each would cost, and takes the cheapest."""

from __future__ import annotations

from collections.abc import Hashable

from torch_ethosu.backends import tosa
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import Stream, VelaError
from torch_ethosu.passes.ir import Graph, InvalidGraph, Value, coming_from, ops
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.alternatives import ROUNDS, Proposal, Readers
from torch_ethosu.passes.optimize.shuffle import Shuffle
from torch_ethosu.passes.optimize.simplify import simplify
from torch_ethosu.passes.vela_workarounds import apply_workarounds

_SMALLEST, _SMALLEST_TRANSPOSE = 2048, 256  # elements, below which no choice repays a call to Vela
# Corrections for the holes in Vela's estimate. It charges nothing for starting an operation, and
# charges a U55 transpose by its bytes although it runs as pools that use one lane in eight.
_CYCLES_TO_START = 100
_U55_TRANSPOSE_CYCLES = 1024  # for each element, times the NPU's MAC count
_MARGIN = 0.95  # a block is priced alone, so a narrow win may not survive among its neighbours


def _moves_innermost(transpose: Value) -> bool:
    shuffle = Shuffle.keeping(transpose.inputs[0].shape).transposed(transpose.perm)
    return shuffle is None or shuffle.moves_innermost


def corrected_cycles(stream: Stream, graph: Graph, target: Target) -> float:
    """What choices are made by. Reports give Vela's own figure."""
    cycles: float = stream.cycles + _CYCLES_TO_START * stream.operations
    for v in graph.values() if target.is_u55 else ():
        if v.op is ops.TRANSPOSE and _moves_innermost(v):
            cycles += v.size * _U55_TRANSPOSE_CYCLES / target.macs
    return cycles


def _grafted(result: Value, source: Value, new_source: Value) -> Value:
    """``result`` computed from another source."""
    done = {source: new_source}
    for v in ancestors([result], done.copy()):
        done[v] = v.rebuilt(*(done[x] for x in v.inputs)) if v.inputs else v
    return done[result]


def _block(result: Value, source: Value, target: Target) -> Graph:
    port = ops.INPUT(shape=source.shape, dtype=source.dtype)
    return apply_workarounds(
        simplify(Graph((port,), (_grafted(result, source, port),)), target), target
    )


def _signature(result: Value, source: Value) -> Hashable:
    """Equal for blocks that differ only in their weights and scales, as a model's layers do."""
    keys = ("perm", "stride", "pad", "dilation")
    values = [source, *ancestors([result], {source})]
    return tuple(
        (v.op if v is not source else None, v.shape, v.dtype, *map(v.attrs.get, keys))
        for v in values
    )


def _is_worth_pricing(v: Value) -> bool:
    """A transpose of any size can be fused into a convolution, and make that far slower."""
    least = _SMALLEST_TRANSPOSE if v.op is ops.TRANSPOSE else _SMALLEST
    return bool(v.inputs) and max(v.size, v.inputs[0].size * (v.op is ops.REDUCE_SUM)) >= least


def _proposals(graph: Graph, proposers: list) -> dict[Value, tuple[Value, list[Value]]]:
    readers: Readers = graph.readers()
    found = {}
    for v in filter(_is_worth_pricing, readers):
        for propose in proposers:
            try:
                with coming_from(v.origin):
                    proposal: Proposal = propose(v, readers)
            except InvalidGraph:  # it does not exist for this shape
                continue
            if proposal and proposal[1]:
                source, options = proposal
                while source.op is ops.RESHAPE:  # an alternative's own reshape skips these
                    source = source.inputs[0]
                found[v] = (source, [v, *options])
    return found


def choose_alternatives(graph: Graph, target: Target, config: VelaConfig) -> Graph:
    for proposers in ROUNDS:
        proposals, blocks = _proposals(graph, proposers), {}
        for source, options in proposals.values():
            for option in options:
                if (signature := _signature(option, source)) not in blocks:
                    blocks[signature] = _block(option, source, target)
        streams = vela.compile_each([(tosa.serialize(block), config) for block in blocks.values()])
        prices = {
            signature: float("inf")
            if isinstance(stream, VelaError)
            else corrected_cycles(stream, block, target)
            for (signature, block), stream in zip(blocks.items(), streams, strict=True)
        }
        done: dict[Value, Value] = {}
        for v in graph.values():
            done[v] = v.rebuilt(*(done[x] for x in v.inputs)) if v.inputs else v
            if v in proposals:
                source, options = proposals[v]
                costs = [
                    prices[_signature(each, source)] * (_MARGIN if each is v else 1)
                    for each in options
                ]
                if (best := options[costs.index(min(costs))]) is not v:
                    done[v] = _grafted(best, source, done[source])
        graph = Graph(graph.inputs, tuple(done[output] for output in graph.outputs))
    return graph
