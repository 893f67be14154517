"""Reads and writes FlatBuffers tables by the field names of the installed ExecuTorch's schemas.

ExecuTorch's generated accessors cannot be imported without torch, and check no offsets.
"""

from __future__ import annotations

import functools
import importlib.metadata
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
from flatbuffers import number_types

from torch_ethosu._support.versions import VersionError

_SCALARS = {
    name: getattr(number_types, f"{names.split()[0].capitalize()}Flags")
    for names in (
        *("bool", "int8 byte", "uint8 ubyte", "int16 short", "uint16 ushort", "int32 int"),
        *("uint32 uint", "int64 long", "uint64 ulong", "float32 float", "float64 double"),
    )
    for name in names.split()
}
_DECLARATION = re.compile(r"\b(table|union|enum)\s+(\w+)\s*(?::\s*(\w+)\s*)?\{(.*?)\}", re.DOTALL)
#: "name: [namespace.Type] = default (attributes);", of which the first two parts must be there.
_FIELD = re.compile(r"(\w+)\s*:\s*(\[?)\s*(?:\w+\.)*(\w+)\s*\]?\s*(?:=\s*([^\s(;]+))?([^;]*);")


@dataclass(frozen=True)
class _Field:
    slot: int  # the position in the vtable
    type: str  # of an element, if it is a vector
    is_vector: bool
    default: float
    alignment: int  # of a vector


@functools.cache
def executorch_schema(path: str) -> Schema:
    """Returns the schema at a path in the ``executorch`` package, with the files it includes."""
    try:
        package = importlib.metadata.distribution("executorch")
        file = Path(str(package.locate_file(f"executorch/{path}")))
        source = file.read_text(encoding="utf-8")
        names = re.findall(r'^include "(.*)";', source, re.MULTILINE)
        included = [(file.parent / name).read_text(encoding="utf-8") for name in names]
    except (ImportError, OSError) as error:
        raise VersionError.of(error) from error
    return Schema("\n".join([*included, source]))


class Schema:
    """The tables, unions and enums of a ``.fbs`` file."""

    def __init__(self, source: str) -> None:
        source = re.sub(r"//.*", "", source)
        declarations = _DECLARATION.findall(source)
        self._root = re.findall(r"\broot_type\s+(\w+)", source)[-1]
        self._identifier = re.findall(r'\bfile_identifier\s+"(.*)"', source)[-1].encode()
        self.scalars = dict(_SCALARS)
        self.enums: dict[str, dict[int, str]] = {}
        self.unions: dict[str, list[str]] = {}
        for kind, name, base, body in declarations:
            if kind == "enum":
                self.scalars[name], self.enums[name], number = _SCALARS[base], {}, -1
                for member, given in re.findall(r"(\w+)\s*(?:=\s*(-?\d+))?", body):
                    number = int(given) if given else number + 1
                    self.enums[name][number] = member
            elif kind == "union":
                self.unions[name] = re.findall(r"\w+", body)
        self._tables = {
            name: self._fields(body) for kind, name, _, body in declarations if kind == "table"
        }

    def _fields(self, body: str) -> dict[str, _Field]:
        fields, slot = {}, 0
        for name, bracket, field_type, default, rest in _FIELD.findall(body):
            attributes = {key: int(n) for key, n in re.findall(r"(\w+)\s*:\s*(\d+)", rest)}
            slot += field_type in self.unions  # its tag takes the slot before it
            slot = attributes.get("id", slot)
            value = self._number(field_type, default or "0")
            alignment = attributes.get("force_align", 1)
            fields[name] = _Field(slot, field_type, bool(bracket), value, alignment)
            slot += 1
        return fields

    def _number(self, field_type: str, text: str) -> float:
        """Returns the value of an enum's member, or of a literal."""
        named = {name: number for number, name in self.enums.get(field_type, {}).items()}
        named |= {"false": 0, "true": 1, "null": 0}
        if text in named:
            return named[text]
        return int(text) if text.lstrip("-").isdigit() else float(text)

    def field(self, table: str, name: str) -> _Field:
        try:
            return self._tables[table][name]
        except KeyError:
            raise VersionError.of(f"ExecuTorch's schema has no {table}.{name}") from None

    def identifies(self, data: bytes) -> bool:
        """Returns whether the data has this schema's file identifier."""
        return data[4:8] == self._identifier

    def read(self, data: bytes) -> Table:
        """Returns the root table of a flatbuffer."""
        if not self.identifies(data):
            raise ValueError(f"it lacks the identifier {self._identifier.decode()}")
        return Table(self, self._root, data, int.from_bytes(data[:4], "little"))

    def write(self, root: Mapping[str, Any]) -> bytes:
        """Returns the flatbuffer of a root table.

        A table is a dict of its fields, and a union is a pair of its member's name and table.
        Other values are as ``Table`` reads them.
        """
        builder = flatbuffers.Builder()
        builder.Finish(self._write_table(builder, self._root, root), self._identifier)
        return bytes(builder.Output())

    def _write_table(self, builder: Any, table: str, values: Mapping[str, Any]) -> int:
        scalars, offsets = [], []  # a table's children are written before it
        for name, value in values.items():
            field = self.field(table, name)
            if field.is_vector:
                offsets.append((field.slot, self._write_vector(builder, field, value)))
            elif field.type in self.scalars:
                number = self._number(field.type, value) if field.type in self.enums else value
                scalars.append((self.scalars[field.type], field.slot, number))
            elif field.type == "string":
                offsets.append((field.slot, builder.CreateString(value)))
            elif field.type in self.unions:
                tag = self.unions[field.type].index(value[0]) + 1
                scalars.append((number_types.Uint8Flags, field.slot - 1, tag))
                offsets.append((field.slot, self._write_table(builder, *value)))
            else:
                offsets.append((field.slot, self._write_table(builder, field.type, value)))
        builder.StartObject(1 + max((f.slot for f in self._tables[table].values()), default=-1))
        for slot, offset in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for flags, slot, number in scalars:
            builder.PrependSlot(flags, slot, number, None)
        return builder.EndObject()

    def _write_vector(self, builder: Any, field: _Field, items: Sequence[Any]) -> int:
        if field.type == "ubyte":
            builder.Prep(field.alignment, len(items))
            return builder.CreateByteVector(bytes(items))
        if flags := self.scalars.get(field.type):
            prepend = functools.partial(builder.Prepend, flags)
        else:
            flags, prepend = number_types.UOffsetTFlags, builder.PrependUOffsetTRelative
            items = [self._write_table(builder, field.type, item) for item in items]
        builder.StartVector(flags.bytewidth, len(items), max(field.alignment, flags.bytewidth))
        for item in reversed(items):
            prepend(item)
        return builder.EndVector()


class Table:
    """A table whose fields are read as ``table["name"]``.

    An enum reads as its member's name, ``[ubyte]`` as bytes, and any other vector as a list. An
    absent field is its default, or empty. Data that points outside itself raises ValueError.
    """

    def __init__(self, schema: Schema, name: str, data: bytes, position: int) -> None:
        self.name = name
        self._schema, self._data, self._position = schema, data, position
        self._vtable = position - self._read(number_types.SOffsetTFlags, position)

    def get(self, name: str) -> Any:
        """Returns a field, or None if it is absent."""
        return self[name] if self._locate(self._schema.field(self.name, name).slot) else None

    def __getitem__(self, name: str) -> Any:
        schema, field = self._schema, self._schema.field(self.name, name)
        position = self._locate(field.slot)
        if field.is_vector:
            return self._vector(field.type, position)
        if flags := schema.scalars.get(field.type):
            number = self._read(flags, position) if position else flags.py_type(field.default)
            names = schema.enums.get(field.type)
            return number if names is None else names.get(number, str(number))
        if field.type == "string":
            return self._vector("ubyte", position).decode()
        if position is None:
            raise ValueError(f"{self.name}.{name} is missing")
        if field.type in schema.unions:
            return self._table(self._union_member(field), position)
        return self._table(field.type, position)

    def _union_member(self, field: _Field) -> str:
        members, position = self._schema.unions[field.type], self._locate(field.slot - 1)
        tag = self._read(number_types.Uint8Flags, position) if position else 0
        if not 1 <= tag <= len(members):
            raise ValueError(f"a {field.type} has the unknown tag {tag}")
        return members[tag - 1]

    def _table(self, name: str, position: int) -> Table:
        return Table(self._schema, name, self._data, self._follow(position))

    def _vector(self, element: str, position: int | None) -> Any:
        flags = self._schema.scalars.get(element, number_types.UOffsetTFlags)
        start = self._follow(position) + 4 if position else 0
        count = self._read(number_types.UOffsetTFlags, start - 4) if position else 0
        if start + count * flags.bytewidth > len(self._data):
            raise ValueError("a vector runs past the end of the file")
        if element == "ubyte":
            return self._data[start : start + count]
        if element in self._schema.scalars:
            code = flags.packer_type.format[-1]
            return list(struct.unpack_from(f"<{count}{code}", self._data, start))
        return [self._table(element, start + 4 * i) for i in range(count)]

    def _read(self, flags: Any, position: int) -> Any:
        if not 0 <= position <= len(self._data) - flags.bytewidth:
            raise ValueError("an offset points outside the file")
        return flags.packer_type.unpack_from(self._data, position)[0]

    def _follow(self, position: int) -> int:
        return position + self._read(number_types.UOffsetTFlags, position)

    def _locate(self, slot: int) -> int | None:
        entry, flags = 4 + 2 * slot, number_types.VOffsetTFlags
        in_vtable = entry < self._read(flags, self._vtable)
        offset = self._read(flags, self._vtable + entry) if in_vtable else 0
        return self._position + offset if offset else None
