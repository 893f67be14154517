"""Fills the files in ``templates/``, whose placeholders are written ``@name@``."""

from __future__ import annotations

import functools
import re
from pathlib import Path


@functools.cache
def _read(name: str) -> str:
    return (Path(__file__).parent / "templates" / f"{name}.in").read_text(encoding="utf-8")


def substitute(text: str, **values: object) -> str:
    """Replaces the placeholders that have a value, and leaves the others."""
    return re.sub(r"@(\w+)@", lambda found: str(values.get(found[1], found[0])), text)


def fill(template: str, /, **values: object) -> str:
    return substitute(_read(template), **values)
