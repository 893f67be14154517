"""Reads FlatBuffers tables by field number, checking every offset."""

from __future__ import annotations

import struct
from typing import Any


class Table:
    """Raises ValueError wherever the data points outside itself."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._position = data, position
        self._vtable = position - self._read("i", position)

    @classmethod
    def root(cls, data: bytes) -> Table:
        return cls(data, int.from_bytes(data[:4], "little"))

    def scalar(self, field: int, code: str) -> Any:
        """``code`` is as for ``struct``. An absent field is zero."""
        position = self._field(field)
        return self._read(code, position) if position is not None else 0

    def scalars(self, field: int, code: str) -> tuple[Any, ...]:
        start, count = self._vector(field, struct.calcsize(code))
        return struct.unpack_from(f"<{count}{code}", self._data, start)

    def blob(self, field: int) -> bytes:
        start, count = self._vector(field, 1)
        return self._data[start : start + count]

    def text(self, field: int) -> str:
        return self.blob(field).decode()

    def table(self, field: int) -> Table:
        position = self._field(field)
        if position is None:
            raise ValueError("a table is missing")
        return Table(self._data, self._follow(position))

    def tables(self, field: int) -> list[Table]:
        start, count = self._vector(field, 4)
        return [Table(self._data, self._follow(start + 4 * i)) for i in range(count)]

    def _read(self, code: str, position: int) -> Any:
        if not 0 <= position <= len(self._data) - struct.calcsize(code):
            raise ValueError("an offset points outside the file")
        return struct.unpack_from(f"<{code}", self._data, position)[0]

    def _follow(self, position: int) -> int:
        return position + self._read("I", position)

    def _field(self, field: int) -> int | None:
        slot = 4 + 2 * field
        offset = self._read("H", self._vtable + slot) if slot < self._read("H", self._vtable) else 0
        return self._position + offset if offset else None

    def _vector(self, field: int, element_size: int) -> tuple[int, int]:
        position = self._field(field)
        if position is None:
            return 0, 0
        start = self._follow(position) + 4
        count = self._read("I", start - 4)
        if start + count * element_size > len(self._data):
            raise ValueError("a vector runs past the end of the file")
        return start, count
