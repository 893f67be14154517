"""Writes the table in docs/operators.md from the registry of rules.

Usage: ``python -m torch_ethosu.scripts.operator_table docs/operators.md``
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch_ethosu._support.files import write_atomically
from torch_ethosu.passes.legalize.registry import decompositions, limits_of, rules

MARKER = "<!-- The rest of this page is written by scripts/operator_table.py. -->"


def operators() -> dict[str, list[Any]]:
    """Returns the registered overloads under each name. A user's own operators are left out."""
    found = defaultdict(list)
    for op in rules() | decompositions():
        if op.namespace in ("aten", "higher_order"):
            found[op.name().removeprefix("aten::").partition(".")[0]].append(op)
    return found


def _method(overloads: list[Any]) -> str:
    """Returns the "Lowered by" cell for one operator."""
    found = [rules()[op] for op in overloads if op in rules()]
    if not found:
        return "decomposition"
    return "rule" if any(rule.lower for rule in found) else "lookup table"


def _cell(overloads: list[Any], is_u55: bool) -> str:
    """Returns an operator's limits on one NPU, or "yes" if it has none."""
    texts = dict.fromkeys(text for op in overloads for text in limits_of(op, is_u55))
    return "; ".join(texts) or "yes"


def table() -> str:
    """Returns the table of operators, in Markdown."""
    lines = ["| Operator | Lowered by | U55 and U65 | U85 |", "| --- | --- | --- | --- |"]
    for name, overloads in sorted(operators().items(), key=lambda item: item[0].lstrip("_")):
        cells = (f"`{name}`", _method(overloads), _cell(overloads, True), _cell(overloads, False))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def updated(page: str) -> str:
    """Returns the page with a new table after its marker."""
    prose, marker, _ = page.partition(MARKER)
    if not marker:
        raise ValueError(f"the page lacks the line {MARKER}")
    return f"{prose}{MARKER}\n\n{table()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path)
    page = parser.parse_args().page
    try:
        write_atomically(page, updated(page.read_text(encoding="utf-8")))
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
