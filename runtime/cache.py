"""Builds things on first use, and keeps them in the user's cache folder."""

from __future__ import annotations

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
_SOURCE_SUFFIXES = (".h", ".cpp", ".inc", ".ld", ".txt", ".cmake")


class BuildError(Exception):
    """Says which step failed, with the end of its output."""


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCH_ETHOSU_CACHE"):
        return Path(chosen).absolute()
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torch_ethosu"
    ).absolute()


def source_digest(folders: Iterable[str], *facts: str) -> str:
    """Changes when a C++ or CMake file in one of these folders does, or a fact."""
    digest = hashlib.sha256(repr(facts).encode())
    for folder in folders:
        for path in sorted((SOURCES / folder).rglob("*")):
            if path.suffix in _SOURCE_SUFFIXES:
                digest.update(f"\0{path.relative_to(SOURCES)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:16]


def cached(name: str, build: Callable[[Path], Path]) -> Path:
    """The cached file ``name``. If it is missing, ``build`` makes it in the folder it is given.

    The file appears whole or not at all, so any number of processes may do this at once.
    """
    path = cache_folder() / name
    if not path.is_file():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix="building-", dir=path.parent) as folder:
                build(Path(folder)).replace(path)
        except OSError as error:
            raise BuildError(f"{error}; TORCH_ETHOSU_CACHE selects another cache folder") from None
    return path


def build_step(command: Sequence[str | Path], folder: Path) -> None:
    done = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode != 0:
        tail = "\n".join(done.stdout.splitlines()[-20:])
        raise BuildError(f"{Path(command[0]).name} ended with status {done.returncode}:\n{tail}")
