"""The command streams of a library, as Vela made them or edited to share memory."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..editable import CONSTANTS, EditableStream
from ..errors import ExecutionError
from ..library import aligned, aligned_empty, buffer, buffers, check, emulated_npu, library
from ..payload import StreamTensor, commands_and_weights
from ..relocation import InputsInPlace, pool_constants
from ..streams import run_payload
from .fast_scratch import fast_scratch_size
from .graph import Buffer, Graph, NpuCall
from .shared_weights import share_weights


@dataclass(eq=False)
class Stream:
    """What the driver is given for one NPU call."""

    call: NpuCall
    commands: bytes
    weights: bytes
    fast_scratch_size: int
    #: The offset and the size of region 1 in the arena.
    region: tuple[int, int] = (0, 0)
    #: Where the inputs and the outputs lie in that region.
    ports: list[int] = field(default_factory=list)
    editable: EditableStream | None = None
    relocation: InputsInPlace | None = None

    @classmethod
    def of(cls, call: NpuCall) -> Stream:
        return cls(
            call, *commands_and_weights(call.delegate.data), fast_scratch_size(call.delegate)
        )


class Streams:
    """The streams of all methods, each known by the scratch of its call."""

    def __init__(self) -> None:
        self._methods: list[list[Stream]] = []
        self._by_scratch: dict[Buffer, Stream] = {}

    def __getitem__(self, call: NpuCall) -> Stream:
        return self._by_scratch[call.scratch]

    def add(self, graph: Graph, in_place: bool) -> Graph:
        """Adds a method's streams, and returns its graph with the inputs read in place."""
        steps, streams = list(graph.steps), []
        for index, call in enumerate(steps):
            if not isinstance(call, NpuCall):
                continue
            streams.append(stream := Stream.of(call))
            payload = call.delegate.payload
            if in_place:
                stream.editable = EditableStream.of(stream.commands, payload.npu)
            if stream.editable and _is_inside(stream):
                wanted = [i for i, x in enumerate(call.reads) if x.data is None]
                stream.relocation = moved = InputsInPlace(
                    stream.editable, payload.inputs, payload.outputs, wanted
                )
                offsets = [moved.offsets.get(i) for i in range(len(call.offsets))]
                scratch = Buffer("uint8", moved.scratch_size)
                stream.call = steps[index] = replace(call, offsets=offsets, scratch=scratch)
            else:
                stream.editable = None
            self._by_scratch[stream.call.scratch] = stream
        self._methods.append(streams)
        return replace(graph, steps=steps)

    def place(self, call: NpuCall, offsets: Mapping[Buffer, int], arena_size: int) -> None:
        """Tells a stream where the memory plan has put its scratch, its inputs and its outputs."""
        stream, scratch = self[call], offsets[call.scratch]
        stream.region = (0, arena_size) if stream.relocation else (scratch, call.scratch.size)
        stream.ports = [offsets[x] - stream.region[0] for x in (*call.reads, *call.writes)]
        if stream.relocation:
            stream.relocation.apply(scratch, stream.ports)

    def finish(self) -> None:
        """Encodes the edited streams, once all are placed. They share one array of constants."""
        methods = [[x.editable for x in streams if x.editable] for streams in self._methods]
        edited = [(x, x.editable) for x in self._by_scratch.values() if x.editable]
        constants = bytearray()
        for stream, editable in edited:
            for action, name, _ in editable.spans(CONSTANTS):
                action.move(name, len(constants))
            constants += stream.weights + bytes(-len(stream.weights) % 16)
        if sum(map(bool, methods)) > 1:
            share_weights(methods, constants)
        pool = pool_constants([editable for _, editable in edited], constants) or b"\0"
        for stream, editable in edited:
            stream.commands, stream.weights = editable.encode(), pool

    def check(self) -> None:
        """Raises unless each edited stream gives the bytes of Vela's, and keeps its inputs."""
        edited = [stream for stream in self._by_scratch.values() if stream.editable]
        weights = aligned(edited[0].weights) if edited else None
        for stream in edited:
            assert weights is not None
            if problem := _compare(stream, weights):
                raise RuntimeError(
                    f"a command stream that was edited for the library {problem}. This is a bug in "
                    "torch_ethosu"
                )


def _is_inside(stream: Stream) -> bool:
    """Returns whether a stream keeps to its constants and its scratch, as a damaged one may not."""
    assert stream.editable is not None
    sizes = len(stream.weights), stream.call.delegate.payload.scratch_size
    return all(
        span.start >= 0 and span.end <= size
        for region, size in enumerate(sizes)
        for _, _, span in stream.editable.spans(region)
    )


def _noise(position: int, port: StreamTensor, low_bits: int) -> np.ndarray:
    data = hashlib.shake_128(b"%d" % position).digest(port.nbytes)
    values = np.frombuffer(data, port.dtype)
    # A wide integer is often an index.
    return values & low_bits if port.element_size > 2 else values


def _compare(stream: Stream, weights: np.ndarray) -> str | None:
    """Runs a stream as it was and as it is, and returns what differs, if anything."""
    delegate = stream.call.delegate
    for low_bits in (7, 1, 0):
        inputs = [_noise(i, port, low_bits) for i, port in enumerate(delegate.payload.inputs)]
        try:
            wanted = run_payload(delegate.data, inputs, fast_scratch_size=stream.fast_scratch_size)
            break
        except ExecutionError:
            continue
    else:
        return None  # only real inputs will do, and the self-test has those
    regions = [weights, aligned_empty(stream.region[1]), aligned_empty(stream.fast_scratch_size)]
    for region in regions[1:]:
        library().torch_ethosu_fill_with_noise(buffer(region))
    tensors = [x.reshape(-1).view(np.uint8) for x in (*inputs, *wanted)]
    places = [regions[1][at : at + x.size] for at, x in zip(stream.ports, tensors, strict=True)]
    for position in range(len(inputs)):
        shared = stream.ports.index(stream.ports[position])
        if shared != position and stream.call.offsets[position] is None:
            return None  # one tensor is two inputs, which noise cannot stand for
        places[position][:] = tensors[position]
    commands = aligned(stream.commands)
    try:
        with emulated_npu() as npu:
            run = library().torch_ethosu_run_stream
            check(run(npu, commands.ctypes.data, commands.size, buffers(regions), len(regions)))
    except ExecutionError as error:
        return f"fails ({error})"
    for position, (got, tensor) in enumerate(zip(places, tensors, strict=True)):
        is_output = position >= len(inputs)
        if (is_output or stream.call.offsets[position] is None) and not np.array_equal(got, tensor):
            return "gives other outputs" if is_output else "overwrites an input"
    return None
