"""A delegate as Vela compiled it, with its borders checked against the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream import payload
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import Layer, Port, Stream, VelaError
from torch_ethosu.passes.ir import Graph, Value
from torch_ethosu.passes.ir.graph import ancestors

_SCRATCH_REGION = 1


@dataclass(frozen=True)
class Compiled:
    """For plain TOSA there is no stream, and the payload is the flatbuffer."""

    graph: Graph
    tosa: bytes
    #: The value behind each operator of the flatbuffer, to which ``stream.layers`` refer.
    sources: list[Value | None]
    config: VelaConfig | None = None
    stream: Stream | None = None

    @property
    def payload(self) -> bytes:
        return payload.pack(self.stream) if self.stream else self.tosa

    @property
    def cycles(self) -> int:
        return self.stream.cycles if self.stream else 0

    @property
    def sram(self) -> int:
        """The arena; or its cache, where the arena itself is in DRAM."""
        if not (self.stream and self.config):
            return 0
        return self.stream.fast_scratch if self.config.has_dedicated_sram else self.stream.scratch

    def value_of(self, layer: Layer) -> Value | None:
        return self.sources[layer.tosa_index] if 0 <= layer.tosa_index < len(self.sources) else None

    def __deepcopy__(self, memo: object) -> Compiled:
        """ExecuTorch copies its programs often, and this never changes."""
        return self


def _fitted(stream: Stream, graph: Graph) -> Stream:
    """Checks the stream's borders, and gives an input that nothing reads somewhere to go."""
    read = set(ancestors(graph.outputs))
    expected = {"inputs": [v for v in graph.inputs if v in read], "outputs": list(graph.outputs)}
    for side, values in expected.items():
        want = [(v.size, v.dtype.numpy.itemsize) for v in values]
        got = [
            (port.nbytes // port.element_size, port.element_size) for port in getattr(stream, side)
        ]
        if got != want:
            raise VelaError(
                f"Vela's stream has the {side} {got}, as (elements, bytes each), "
                f"where the partition has {want}"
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


def build_streams(jobs: Sequence[tuple[Graph, VelaConfig]]) -> list[Compiled]:
    """Of candidates, leaving out those that Vela fails on."""
    built = []
    for job in jobs:
        with contextlib.suppress(VelaError):
            built.append(build_stream(*job))
    return built
