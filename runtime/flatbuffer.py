"""Reads FlatBuffers tables by the field names of a schema, and checks every offset.

ExecuTorch's generated accessors cannot be imported without torch, and check no offsets.
"""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass
from typing import Any

_FORMATS = {  # for the struct module
    "bool": "?",
    "byte": "b",
    "ubyte": "B",
    "int": "i",
    "uint": "I",
    "uint32": "I",
    "long": "q",
    "int64": "q",
    "uint64": "Q",
    "double": "d",
}
_DECLARATION = re.compile(r"\b(table|union|enum)\s+(\w+)\s*(?::\s*(\w+)\s*)?\{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"(\w+)\s*:\s*(\[?\w+\]?)[^;]*;")


@dataclass(frozen=True)
class _Field:
    slot: int  # the position in the vtable
    type: str  # as the schema spells it


class Schema:
    """The tables, unions and enums of a ``.fbs`` file. Every default value must be zero."""

    def __init__(self, source: str) -> None:
        declarations = _DECLARATION.findall(re.sub(r"//.*", "", source))
        self.formats = dict(_FORMATS)
        self.enums: dict[str, dict[int, str]] = {}
        self.unions: dict[str, list[str]] = {}
        self.tables: dict[str, dict[str, _Field]] = {}
        for kind, name, base, body in declarations:
            if kind == "enum":
                self.formats[name] = _FORMATS[base]
                self.enums[name] = {int(n): key for key, n in re.findall(r"(\w+) *= *(\d+)", body)}
            elif kind == "union":
                self.unions[name] = re.findall(r"\w+", body)
        for kind, name, _, body in declarations:
            if kind == "table":
                self.tables[name], slot = {}, 0
                for field, field_type in _FIELD.findall(body):
                    slot += field_type in self.unions  # its tag takes the slot before it
                    self.tables[name][field] = _Field(slot, field_type)
                    slot += 1

    def root(self, data: bytes, table: str) -> Table:
        """Returns the root table of a flatbuffer."""
        return Table(self, table, data, int.from_bytes(data[:4], "little"))


class Table:
    """A table whose fields are read as ``table["name"]``.

    An enum reads as its member's name, ``[ubyte]`` as bytes, and any other vector as a list. An
    absent field is zero or empty. Data that points outside itself raises ValueError.
    """

    def __init__(self, schema: Schema, name: str, data: bytes, position: int) -> None:
        self.name = name
        self._schema, self._data, self._position = schema, data, position
        self._vtable = position - self._read("i", position)

    def get(self, name: str) -> Any:
        """Returns a field, or None if it is absent."""
        return self[name] if self._locate(self._schema.tables[self.name][name].slot) else None

    def __getitem__(self, name: str) -> Any:
        schema, field = self._schema, self._schema.tables[self.name][name]
        position = self._locate(field.slot)
        if field.type in schema.formats:
            number = self._read(schema.formats[field.type], position) if position else 0
            names = schema.enums.get(field.type)
            return number if names is None else names.get(number, str(number))
        if field.type == "string":
            return self._vector("ubyte", position).decode()
        if field.type.startswith("["):
            return self._vector(field.type[1:-1], position)
        if position is None:
            raise ValueError(f"{self.name}.{name} is missing")
        if field.type in schema.unions:
            return self._table(self._union_member(field), position)
        return self._table(field.type, position)

    def _union_member(self, field: _Field) -> str:
        members, position = self._schema.unions[field.type], self._locate(field.slot - 1)
        tag = self._read("B", position) if position else 0
        if not 1 <= tag <= len(members):
            raise ValueError(f"a {field.type} has the unknown tag {tag}")
        return members[tag - 1]

    def _table(self, name: str, position: int) -> Table:
        return Table(self._schema, name, self._data, self._follow(position))

    def _vector(self, element: str, position: int | None) -> Any:
        code = self._schema.formats.get(element, "I")  # a table is stored as its offset
        start = self._follow(position) + 4 if position else 0
        count = self._read("I", start - 4) if position else 0
        if start + count * struct.calcsize(code) > len(self._data):
            raise ValueError("a vector runs past the end of the file")
        if element == "ubyte":
            return self._data[start : start + count]
        if element in self._schema.formats:
            return list(struct.unpack_from(f"<{count}{code}", self._data, start))
        return [self._table(element, start + 4 * i) for i in range(count)]

    def _read(self, code: str, position: int) -> Any:
        if not 0 <= position <= len(self._data) - struct.calcsize(code):
            raise ValueError("an offset points outside the file")
        return struct.unpack_from(f"<{code}", self._data, position)[0]

    def _follow(self, position: int) -> int:
        return position + self._read("I", position)

    def _locate(self, slot: int) -> int | None:
        entry = 4 + 2 * slot
        in_vtable = entry < self._read("H", self._vtable)
        offset = self._read("H", self._vtable + entry) if in_vtable else 0
        return self._position + offset if offset else None
