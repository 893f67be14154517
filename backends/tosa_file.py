"""Writes a TOSA flatbuffer in time that is proportional to its size.

The serializer of tosa-tools compares each new tensor's name with all the others in its block, which
takes minutes for 100,000 tensors, and it holds three copies of the weights. So it writes only small
parts, each a flatbuffer of its own. The file is those parts, behind an index that lists their
operators, tensors and shapes as one block.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tosa_serializer as ts
from flatbuffers.table import Table

#: A part ends once it has this many tensors and shapes, or this many bytes of constants.
PART_ENTRIES, _PART_BYTES = 256, 8 << 20
#: Constants are aligned within their part, so a part starts at a multiple of this.
_ALIGNMENT = 16

# The numbers of the fields in TOSA's schema: of the graph, of a region, and of a block.
_VERSION, _REGIONS, _SOFTWARE_VERSION = range(3)
_NAME, _BLOCKS = range(2)
_OPERATORS, _TENSORS, _INPUTS, _OUTPUTS, _SHAPES = range(1, 6)


def _new_serializer() -> Any:
    return ts.TosaSerializer("", targetMajor=1, targetMinor=0, targetDraft=False)


def _field(table: Table, number: int) -> int:
    """Returns the offset of a field within its table, or 0 if the table does not have it."""
    return table.Offset(4 + 2 * number)


def _elements(table: Table, number: int) -> np.ndarray:
    """Returns the positions of the tables that a field lists."""
    if not (field := _field(table, number)):
        return np.zeros(0, np.int64)
    start, count = table.Vector(field), table.VectorLen(field)
    return start + 4 * np.arange(count) + np.frombuffer(table.Bytes, "<u4", count, start)


def _graph_in(part: bytes) -> Table:
    return Table(part, int.from_bytes(part[:4], "little"))


def _block_in(part: bytes) -> Table:
    region = Table(part, int(_elements(_graph_in(part), _REGIONS)[0]))
    return Table(part, int(_elements(region, _BLOCKS)[0]))


class BlockWriter:
    """Collects the only block of a TOSA region."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.parts: list[bytes] = []
        self._start_part()

    def _start_part(self) -> None:
        self._serializer, self._entries, self._bytes = _new_serializer(), 0, 0
        self._block = self._serializer.currRegion.currBasicBlock

    def end_part(self) -> None:
        """Serializes what has been added since the last part."""
        part = self._serializer.serialize()
        self.parts.append(part + bytes(-len(part) % _ALIGNMENT))
        self._start_part()

    def _make_room(self, data: np.ndarray | None) -> None:
        if self._entries >= PART_ENTRIES or self._bytes >= _PART_BYTES:
            self.end_part()
        self._entries += 1
        self._bytes += 0 if data is None else data.nbytes

    def add_tensor(self, name: str, shape: list[int], dtype: Any, data: np.ndarray | None) -> None:
        self._make_room(data)
        self._block.addTensor(name, shape, dtype, data)

    def add_shape(self, name: str, numbers: Sequence[int]) -> None:
        self._make_room(None)
        self._block.addShape(name, len(numbers), np.array(numbers, np.int64))

    def add_operator(self, op: Any, inputs: list[str], outputs: list[str], attribute: Any) -> None:
        self._block.addOperator(op, inputs, outputs, attribute)


def flatbuffer_of(blocks: Sequence[BlockWriter]) -> bytes:
    """Returns the file that has one region for each block. The first is the main one."""
    # A builder counts offsets back from its end, so what follows it has negative ones.
    index, parts, size = flatbuffers.Builder(), [], 0
    index.Prep(_ALIGNMENT, 0)

    def vector(items: Iterable[Any], offset_of: Callable[[Any], int] = int) -> int:
        offsets = list(map(offset_of, items))
        index.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            index.PrependUOffsetTRelative(offset)
        return int(index.EndVector())

    def table(fields: dict[int, int]) -> int:
        index.StartObject(max(fields) + 1)
        for number, offset in fields.items():
            index.PrependUOffsetTRelativeSlot(number, offset, 0)
        return int(index.EndObject())

    regions = []
    for block in blocks:
        block.end_part()
        listed: dict[int, list[int]] = {_OPERATORS: [], _TENSORS: [], _SHAPES: []}
        for part in block.parts:
            for number, offsets in listed.items():
                offsets += (-size - _elements(_block_in(part), number)).tolist()
            parts.append(part)
            size += len(part)
        fields = {number: vector(offsets) for number, offsets in listed.items()}
        fields[_INPUTS] = vector(block.inputs, index.CreateString)
        fields[_OUTPUTS] = vector(block.outputs, index.CreateString)
        name = {_NAME: index.CreateString(block.name)}
        regions.append(table(name | {_BLOCKS: vector([table(name | fields)])}))
    first = _graph_in(parts[0])
    versions = {
        number: -first.Indirect(first.Pos + field)
        for number in (_VERSION, _SOFTWARE_VERSION)
        if (field := _field(first, number))
    }
    index.Finish(table(versions | {_REGIONS: vector(regions)}), b"TOSA")
    return b"".join([index.Output(), *parts])
