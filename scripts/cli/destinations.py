"""Checks where a command will write, before it does any long work."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def require_suffix(path: str, suffixes: Sequence[str], flag: str) -> None:
    if Path(path).suffix.lower() not in suffixes:
        raise ValueError(f"{flag} {path}: the name must end in {' or '.join(suffixes)}")


def check(destinations: Iterable[str | Path | None], sources: Iterable[str | Path | None]) -> None:
    """Raises unless each output is writable, and differs from the others and from the sources."""
    taken = {os.path.realpath(source): "an input" for source in sources if source}
    for path in map(Path, filter(None, destinations)):
        if (real := os.path.realpath(path)) in taken:
            raise ValueError(f"cannot write {path}: it is also {taken[real]}")
        taken[real] = "another output"
        folder = next(parent for parent in Path(real).parents if os.path.lexists(parent))
        if path.is_dir():
            raise IsADirectoryError(f"cannot write {path}: it is a folder")
        if not folder.is_dir():
            raise NotADirectoryError(f"cannot write {path}: {folder} is not a folder")
        if not os.access(path if path.exists() else folder, os.W_OK):
            raise PermissionError(f"cannot write {path}: permission denied")
