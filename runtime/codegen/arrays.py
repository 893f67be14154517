"""The constant arrays of a library, each stored once however many steps use it."""

from __future__ import annotations

import numpy as np

from .c_types import C_TYPES, is_float, literal

_PER_LINE = 8


class Arrays:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str, bytes], str] = {}

    @property
    def size(self) -> int:
        return sum(len(data) for _, _, data in self._names)

    def for_npu(self, stem: str, data: bytes) -> str:
        """Returns the name of an aligned array with these bytes."""
        return self._name(stem, "NPU_DATA", "words", data)

    def for_cpu(self, stem: str, dtype: str, data: bytes) -> str:
        """Returns the name of an array of this dtype."""
        return self._name(stem, "CPU_DATA", dtype, data)

    def for_self_test(self, stem: str, data: bytes) -> str:
        return self._name(stem, "SELF_TEST", "words", data)

    def source(self, self_test: bool) -> str:
        """Returns the definitions of the self-test's arrays, or of all others."""
        return "".join(
            _definition(name, *key)
            for key, name in self._names.items()
            if (key[0] == "SELF_TEST") == self_test
        )

    def _name(self, stem: str, kind: str, dtype: str, data: bytes) -> str:
        return self._names.setdefault((kind, dtype, data), f"{stem}{len(self._names)}")


def _definition(name: str, kind: str, dtype: str, data: bytes) -> str:
    if dtype == "words":  # which compile four times as fast as bytes
        words = np.frombuffer(data + bytes(-len(data) % 4), "<u4")
        c_type, items = "uint32_t", [hex(word) for word in words.tolist()]
    else:
        c_type, values = C_TYPES[dtype], np.frombuffer(data, dtype).tolist()
        plain = not is_float(dtype) and dtype not in ("int32", "int64")
        items = [str(int(value)) if plain else literal(value, dtype) for value in values]
    rows = (", ".join(items[at : at + _PER_LINE]) for at in range(0, len(items), _PER_LINE))
    attributes = f"@NAME@_{kind}_ATTRIBUTES"
    if kind == "NPU_DATA":
        attributes = f"@NAME@_ALIGNED {attributes}"
    body = ",\n".join(rows) or "0"
    return f"\n{attributes} static const {c_type} {name}[] = {{\n{body}}};\n"
