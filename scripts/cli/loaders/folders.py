"""Finds the data files in a folder, and says which files it leaves out."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

_MOST_NAMED = 3
#: What operating systems and tools leave in folders. Nobody takes these for data.
_LITTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|\.git.*|__MACOSX", re.IGNORECASE)
_LABEL_FILES = ("", ".npy", ".npz", ".pt", ".pth", ".csv", ".tsv", ".txt")


def _natural(path: Path) -> list[Any]:
    """Returns a sort key by which ``frame2`` comes before ``frame10``."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(path)))]


def _entries(folder: Path, around: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields all but the visible subfolders, into which it descends, through links as well."""
    around |= {folder.resolve()}
    for path in folder.iterdir():
        if _LITTER.fullmatch(path.name):
            continue
        if not path.is_dir() or path.name.startswith("."):
            yield path
        elif path.resolve() not in around:  # a link to a folder around it holds nothing new
            yield from _entries(path, around)


def warn_of_mismatched_names(folders: Sequence[Sequence[Path]]) -> None:
    """Warns if files that are paired by their order have namesakes in other places."""
    for other in folders[1:]:
        stems = {path.stem for path in other}
        for ours, theirs in zip(folders[0], other, strict=True):
            if ours.stem != theirs.stem and ours.stem in stems:
                warnings.warn(
                    f"files are paired in their order, so {ours} goes with {theirs}, and not with "
                    "the file of its own name",
                    stacklevel=1,
                )
                return


def data_files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Returns the files with these suffixes below a folder, in natural order.

    It warns of every other file, except for labels, which ``--labels`` reads.
    """
    found, skipped = [], []
    for path in sorted(_entries(folder), key=_natural):
        if path.stem.lower() == "labels" and path.suffix.lower() in _LABEL_FILES:
            continue
        if path.suffix.lower() in suffixes and path.is_file() and not path.name.startswith("."):
            found.append(path)
        else:
            skipped.append(str(path.relative_to(folder)))
    if not found:
        raise ValueError(f"{folder} holds no .npy, .npz, .pt, .csv or image files")
    if skipped:
        named = ", ".join(skipped[:_MOST_NAMED])
        if len(skipped) > _MOST_NAMED:
            named += f" and {len(skipped) - _MOST_NAMED} more"
        warnings.warn(
            f"{folder}: {len(found)} file(s) are read. These are left out, as they are hidden, "
            f"broken links, or not .npy, .npz, .pt, .csv, .tsv or image files: {named}",
            stacklevel=1,
        )
    return found
