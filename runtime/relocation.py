"""Moves the memory that a command stream uses: its inputs, its scratch and its constants."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import Protocol

from .editable import ALIGNMENT, CONSTANTS, SCRATCH, Action, EditableStream

_LARGE_BYTES = 4096


class _Port(Protocol):
    @property
    def offset(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Returns the aligned runs of bytes that these spans cover. Neighbours stay apart."""
    runs: list[tuple[int, int]] = []
    for start, end in sorted((start - start % ALIGNMENT, _aligned(end)) for start, end in spans):
        if runs and start < runs[-1][1]:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        else:
            runs.append((start, end))
    return runs


class _Moves:
    """How far each run of bytes moves."""

    def __init__(self, runs: Sequence[tuple[int, int]], places: Sequence[int]) -> None:
        self._starts, self._places = [start for start, _ in runs], places

    def distance(self, address: int) -> int:
        index = bisect.bisect_right(self._starts, address) - 1
        return self._places[index] - self._starts[index]


class InputsInPlace:
    """Has a stream read its inputs wherever they lie in the arena, and leave them as they are.

    Vela gives an input's place in the scratch to another tensor once it is read. So the reads of
    that place before the first write are those of the input.

    Attributes:
        inputs: The positions of the inputs that are read in place.
        offsets: Where the other inputs and the outputs now lie in the scratch, by their position.
        scratch_size: Without the bytes that only those inputs needed.
    """

    def __init__(
        self,
        stream: EditableStream,
        inputs: Sequence[_Port],
        outputs: Sequence[_Port],
        wanted: Iterable[int],
    ) -> None:
        self._ports = ports = [*inputs, *outputs]
        uses = list(stream.spans(SCRATCH))
        self._reads: dict[int, list[tuple[Action, str]]] = {}
        extents = [(port.offset, _aligned(port.offset + port.nbytes)) for port in ports]
        for position in wanted:
            start, end = extents[position]
            own = [use for use in uses if use[2].overlaps(SCRATCH, start, end)]
            # An action's reads come before its write.
            reads = own[: next((i for i, use in enumerate(own) if use[2].writes), len(own))]
            are_inside = all(start <= span.start and span.end <= end for _, _, span in reads)
            # An input that nothing reads may share its place with another.
            others = (x for i, x in enumerate(extents[: len(inputs)]) if i != position)
            is_alone = not any(low < end and start < high for low, high in others)
            is_returned = len(reads) == len(own) and any(
                low < end and start < high for low, high in extents[len(inputs) :]
            )
            if are_inside and is_alone and not is_returned and start % ALIGNMENT == 0:
                self._reads[position] = [(action, name) for action, name, _ in reads]
        self.inputs = frozenset(self._reads)
        taken = {read for reads in self._reads.values() for read in reads}
        self._others = [use for use in uses if use[:2] not in taken]
        kept = {i: extent for i, extent in enumerate(extents) if i not in self.inputs}
        runs = _merged([*kept.values(), *((x.start, x.end) for _, _, x in self._others)])
        places, self.scratch_size = [], 0
        for start, end in runs:
            places.append(self.scratch_size)
            self.scratch_size += end - start
        self._moves = _Moves(runs, places)
        self.offsets = {i: start + self._moves.distance(start) for i, (start, _) in kept.items()}

    def apply(self, scratch: int, inputs: Sequence[int]) -> None:
        """Edits the stream, given where its scratch and each input lie in its new region 1."""
        for action, name, span in self._others:
            action.move(name, scratch + self._moves.distance(span.start))
        for position, reads in self._reads.items():
            for action, name in reads:
                action.move(name, inputs[position] - self._ports[position].offset)


def pool_constants(streams: Sequence[EditableStream], constants: bytes | bytearray) -> bytes:
    """Returns the constants that these streams read, each once, and has the streams read those.

    A MATMUL reads a table of over 65,536 rows in parts, where a GATHER reads it whole. So a large
    feature map is also looked for inside the longest constant.
    """

    def data_of(start: int, end: int) -> bytes:
        return bytes(constants[start:end]).ljust(end - start, b"\0")

    uses = [use for stream in streams for use in stream.spans(CONSTANTS)]
    runs = _merged((span.start, span.end) for _, _, span in uses)
    stored: dict[bytes, int] = {}
    places, size = [], 0
    feature_maps = {span.start for _, name, span in uses if name.startswith("IFM")}
    longest = data_of(*max(runs, key=lambda run: run[1] - run[0], default=(0, 0)))
    for start, end in runs:
        data, offset = data_of(start, end), 0
        may_be_part = start in feature_maps and len(data) >= _LARGE_BYTES
        if may_be_part and (found := longest.find(data)) >= 0 and found % ALIGNMENT == 0:
            data, offset = longest, found
        places.append(stored.setdefault(data, size) + offset)
        size = max(size, stored[data] + len(data))
    moves = _Moves(runs, places)
    for action, name, span in uses:
        action.move(name, moves.distance(span.start))
    return b"".join(stored)
