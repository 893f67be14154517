"""From a partition's IR to its payload: optimize, serialize, run Vela, and check the result."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch_ethosu import runtime
from torch_ethosu.backends import payload, self_check, tosa, vela
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.tuning import choose_alternatives
from torch_ethosu.passes.optimize.weights import with_weight_bits
from torch_ethosu.backends.vela import Port, Stream, VelaError
from torch_ethosu.backends.vela_config import VelaConfig
from torch_ethosu.passes.ir import Graph, Origin, Value
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.optimize.pipeline import optimize
from torch_ethosu.passes.optimize.workarounds import avoid_defects

_SCRATCH_REGION = 1
_MOST_OPERATORS_NAMED = 8


@dataclass(frozen=True)
class Compiled:
    """One delegate. For plain TOSA there is no stream, and the payload is the flatbuffer."""

    graph: Graph
    tosa: bytes
    #: The value behind each operator of the flatbuffer, to which ``stream.layers`` refer.
    sources: list[Value | None]
    config: VelaConfig | None = None
    stream: Stream | None = None

    @property
    def payload(self) -> bytes:
        return payload.pack(self.stream) if self.stream else self.tosa


def _fitted(stream: Stream, graph: Graph) -> Stream:
    """Checks the stream's borders, and gives each input that nothing reads a place to be copied to."""
    read = set(ancestors(graph.outputs))
    expected = {"inputs": [v for v in graph.inputs if v in read], "outputs": list(graph.outputs)}
    for side, values in expected.items():
        want = [(v.size, v.dtype.numpy.itemsize) for v in values]
        got = [
            (port.nbytes // port.element_size, port.element_size) for port in getattr(stream, side)
        ]
        if got != want:
            raise VelaError(
                f"Vela's stream has the {side} {got}, as (elements, bytes each), where the partition has {want}"
            )
    spare = max((-(-(port.offset + port.nbytes) // 16) * 16 for port in stream.inputs), default=0)
    given = iter(stream.inputs)
    ports = [
        next(given)
        if v in read
        else Port((1,) * 5 + (v.size,), v.dtype.numpy.itemsize, spare, _SCRATCH_REGION)
        for v in graph.inputs
    ]
    return replace(
        stream, inputs=ports, scratch=max(stream.scratch, *(p.offset + p.nbytes for p in ports), 0)
    )


def build_stream(graph: Graph, config: VelaConfig) -> Compiled:
    """Of a graph that is ready for Vela."""
    flatbuffer, sources = tosa.serialize_with_sources(graph)
    return Compiled(
        graph, flatbuffer, sources, config, _fitted(vela.compile_tosa(flatbuffer, config), graph)
    )


def _advice(origins: Iterable[Origin | None]) -> str:
    named = list(dict.fromkeys(filter(None, origins)))
    lines = [f"  {origin}" for origin in named[:_MOST_OPERATORS_NAMED]]
    example = (named[0].module or named[0].node) if named else "module.name"
    return "\n".join(
        [*lines, f"To keep it on the CPU, use EthosUPartitioner(spec, keep_on_cpu=[{example!r}])."]
    )


def _explained(error: VelaError, graph: Graph, config: VelaConfig) -> VelaError:
    def fails(part: Graph) -> bool:
        try:
            build_stream(part, config)
        except VelaError:
            return True
        return False

    culprit = self_check.first_to_differ(graph, fails)
    return VelaError(
        f"{error}\nThe first operator that it fails on is\n{_advice([culprit.origin])}"
    )


def _verify(compiled: Compiled, config: VelaConfig) -> None:
    inputs = self_check.seeded_inputs(compiled.graph)
    try:
        problem = self_check.difference(compiled.graph, compiled.payload, inputs)
    except runtime.EmulatorUnavailable as error:
        warnings.warn(
            f"the command stream is not checked, as the emulator cannot be loaded: {error}",
            stacklevel=2,
        )
        return

    def fails(part: Graph) -> bool:
        try:
            return bool(self_check.difference(part, build_stream(part, config).payload, inputs))
        except VelaError:
            return False

    if problem:
        culprit = self_check.first_to_differ(compiled.graph, fails)
        raise self_check.SelfCheckError(
            f"Vela made a wrong command stream for {config.target.name}: {problem}.\n"
            f"The first operator that differs is\n{_advice([culprit.origin])}"
        )


def compile_graph(graph: Graph, settings: Settings) -> Compiled:
    graph = with_weight_bits(graph, settings.weight_bits)
    if settings.vela is None:
        graph = optimize(graph, settings.target)
        return Compiled(graph, *tosa.serialize_with_sources(graph))
    graph = optimize(graph, settings.target, functools.partial(choose_alternatives, config=settings.vela))
    graph = avoid_defects(graph, settings.target)
    try:
        compiled = build_stream(graph, settings.vela)
    except VelaError as error:
        raise _explained(error, graph, settings.vela) from None
    if settings.self_check:
        _verify(compiled, settings.vela)
    return compiled
