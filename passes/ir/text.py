"""Prints the IR as text."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np

from torch_ethosu.passes.ir.graph import Graph

_LONGEST_ARRAY = 8


def _attribute(item: Any) -> str:
    if isinstance(item, Graph):
        return "{\n" + textwrap.indent(to_text(item), "  ") + "\n}"
    if isinstance(item, np.ndarray | tuple):
        array = np.asarray(item)
        return str(array.tolist()) if array.size <= _LONGEST_ARRAY else f"<{array.size} values>"
    return str(item)


def to_text(graph: Graph) -> str:
    """Returns one line for each value, without attributes that are defaults or repeat the type."""
    names = {value: f"%{index}" for index, value in enumerate(graph.values())}
    lines = []
    for value, name in names.items():
        parts = [names[operand] for operand in value.inputs]
        for key, item in value.attrs.items():
            text = _attribute(item)
            default = key in value.op.defaults and text == _attribute(value.op.defaults[key])
            if key not in ("shape", "dtype") and not default:
                parts.append(f"{key}={text}")
        origin = f"  # {value.origin.node}" if value.origin else ""
        lines.append(f"{name}: {value!r} = {value.op}({', '.join(parts)}){origin}")
    return "\n".join([*lines, f"return {', '.join(names[output] for output in graph.outputs)}"])
