"""A compiled delegate: its graph, its TOSA, and the command stream that Vela made of them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream import payload
from torch_ethosu.backends.stream.patch import Patch, Unpatchable
from torch_ethosu.backends.stream.stand_in import Piece, pieces_of, stand_in_graph
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import SCRATCH_REGION, Layer, Port, Stream, VelaError
from torch_ethosu.passes.ir import Graph, Value, ops
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.optimize.symmetric_operands import as_matmuls
from torch_ethosu.passes.vela_workarounds import apply_workarounds
from torch_ethosu.runtime import EmulatorUnavailable, ExecutionError
from torch_ethosu.runtime.commands import Commands

_ALIGNMENT = 16
_BLOCK_DEPTH_ATTEMPTS = 2


@dataclass(frozen=True)
class Compiled:
    """One compiled partition. For plain TOSA there is no stream, and the payload is the TOSA."""

    graph: Graph
    #: The graph that was written as TOSA. It may be a stand-in for ``graph``, or have more inputs.
    serialized: Graph
    #: The value behind each operator of that TOSA, to which ``stream.layers`` refer.
    sources: list[Value | None]
    config: VelaConfig | None = None
    stream: Stream | None = None
    #: The TOSA, if it is the payload. Beside a stream it would be one more copy of the weights.
    flatbuffer: bytes | None = None

    @property
    def tosa(self) -> bytes:
        return self.flatbuffer or tosa.serialize(self.serialized)

    @property
    def payload(self) -> bytes:
        return payload.pack(self.stream) if self.stream else self.tosa

    @property
    def cycles(self) -> int:
        return self.stream.cycles if self.stream else 0

    @property
    def sram(self) -> int:
        """The bytes of SRAM: the arena, or only its cache if the arena is in DRAM."""
        if not (self.stream and self.config):
            return 0
        return self.stream.fast_scratch if self.config.has_dedicated_sram else self.stream.scratch

    @property
    def convolved_products(self) -> int:
        """The number of MATMULs that run as convolutions."""
        return sum(v.op is ops.MATMUL and v.as_convolution for v in self.graph.values())

    def value_of(self, layer: Layer) -> Value | None:
        """Returns the IR value that a layer of the stream computes, if Vela recorded it."""
        return self.sources[layer.tosa_index] if 0 <= layer.tosa_index < len(self.sources) else None

    def __deepcopy__(self, memo: object) -> Compiled:
        """Returns the same object: it is immutable, and ExecuTorch copies its programs often."""
        return self


def _check_ports(side: str, ports: Sequence[Port], values: Sequence[Value]) -> None:
    """Raises ``VelaError`` unless the stream's inputs or outputs have the sizes of the graph's."""
    expected = [(v.size, v.dtype.numpy.itemsize) for v in values]
    found = [(port.nbytes // port.element_size, port.element_size) for port in ports]
    if found != expected:
        raise VelaError(
            f"Vela's stream has the {side} {found}, as (elements, bytes each), "
            f"where the partition has {expected}"
        )


def _with_unread_inputs(stream: Stream, graph: Graph, read: set[Value]) -> Stream:
    """Adds a port for each input that nothing reads. Vela drops it, but the runtime copies it."""
    end_of_inputs = max((port.offset + port.nbytes for port in stream.inputs), default=0)
    offset = math.ceil(end_of_inputs / _ALIGNMENT) * _ALIGNMENT
    from_vela, ports = iter(stream.inputs), []
    for v in graph.inputs:
        if v in read:
            ports.append(next(from_vela))
        else:
            shape = (1, 1, 1, 1, 1, v.size)
            ports.append(Port(shape, v.dtype.numpy.itemsize, offset, SCRATCH_REGION))
    scratch = max([stream.scratch, *(port.offset + port.nbytes for port in ports)])
    return replace(stream, inputs=ports, scratch=scratch)


def _with_missing_waits(stream: Stream) -> Stream:
    """Adds any wait that the stream lacks. Vela misses some around the indices of a GATHER."""
    try:
        commands = Commands(stream.commands)
        waits = commands.missing_waits()
    except (EmulatorUnavailable, ExecutionError):  # the self-check reports both
        return stream
    if not waits:
        return stream
    edits = {offset: wait + commands.action(offset) for offset, wait in waits.items()}
    return replace(stream, commands=commands.replaced(edits), kernels=())


def _with_vela(graph: Graph, config: VelaConfig) -> Compiled:
    flatbuffer, sources = tosa.serialize_with_sources(graph)
    stream = vela.compile_tosa(flatbuffer, config)
    read = set(ancestors(graph.outputs))
    _check_ports("inputs", stream.inputs, [v for v in graph.inputs if v in read])
    _check_ports("outputs", stream.outputs, graph.outputs)
    return Compiled(graph, graph, sources, config, _with_unread_inputs(stream, graph, read))


def _guess_block_depths(pieces: list[Piece], config: VelaConfig) -> None:
    """Gives each piece the block depth that Vela chooses for its convolution alone."""
    kinds = list(dict.fromkeys(piece.convolution for piece in pieces))
    streams = vela.compile_each([(tosa.serialize(kind.alone()), config) for kind in kinds])
    depths = {}
    for kind, stream in zip(kinds, streams, strict=True):
        if isinstance(stream, VelaError):
            raise stream
        commands = Commands(stream.commands)
        depths[kind] = (commands.register("OFM_BLK_DEPTH_M1", commands.offsets("CONV")[0]) or 0) + 1
    for piece in pieces:
        piece.block_depth = depths[piece.convolution]


def _with_patch(graph: Graph, pieces: list[Piece], config: VelaConfig) -> Compiled:
    """Compiles the stand-in graph and patches its stream, which then computes ``graph``."""
    _guess_block_depths(pieces, config)
    for attempts_left in reversed(range(_BLOCK_DEPTH_ATTEMPTS)):
        compiled = _with_vela(stand_in_graph(graph, pieces, config.target), config)
        assert compiled.stream is not None
        patch = Patch(compiled.stream, compiled.sources, config)
        depths = {piece: patch.block_depth(piece) for piece in pieces}
        if not attempts_left or all(piece.block_depth == depths[piece] for piece in pieces):
            break
        for piece in pieces:
            piece.block_depth = depths[piece]
    return replace(compiled, graph=graph, stream=patch.apply(pieces))


def build_stream(graph: Graph, config: VelaConfig) -> Compiled:
    """Compiles a graph with Vela. The workarounds must have been applied to it.

    A MATMUL that is marked ``as_convolution`` runs as one, unless Vela's stream for it fails a
    check. The result's graph keeps the mark only on those that do.
    """
    while pieces := pieces_of(graph):
        try:
            compiled = _with_patch(graph, pieces, config)
            break
        except Unpatchable as error:
            graph = as_matmuls(graph, {piece.product for piece in error.reasons})
        except (VelaError, ExecutionError):
            graph = as_matmuls(graph)
        graph = apply_workarounds(graph, config.target)
    else:
        compiled = _with_vela(graph, config)
    assert compiled.stream is not None
    return replace(compiled, stream=_with_missing_waits(compiled.stream))


def build_streams(jobs: Sequence[tuple[Graph, VelaConfig]]) -> list[Compiled]:
    """Compiles each graph with its config, and leaves out those that Vela fails on."""
    built = []
    for job in jobs:
        with contextlib.suppress(VelaError):
            built.append(build_stream(*job))
    return built
