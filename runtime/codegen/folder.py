"""Assembles a library's files, and writes them to a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch_ethosu._support.files import write_together

from ..input_limits import input_limits
from ..pte import Method, read_pte
from ..summary import summarize
from .arrays import Arrays
from .importer import import_method
from .self_test import make_self_test
from .source import MethodSource
from .template import fill, substitute

Source = str | os.PathLike[str] | bytes

_LONGEST_NAME = 40
# The library's header would hide one of these, or its functions would clash with the driver's.
_TAKEN_NAMES = {
    *("alloca", "assert", "complex", "ctype", "endian", "errno", "ethosu", "ethosu_driver"),
    *("features", "fenv", "float", "inttypes", "limits", "locale", "malloc", "math", "memory"),
    *("newlib", "reent", "setjmp", "signal", "stdarg", "stdbool", "stddef", "stdint", "stdio"),
    *("stdlib", "string", "strings", "time", "unistd", "wchar", "arm_mve"),
}


@dataclass(frozen=True)
class LibrarySizes:
    """What a library needs, in bytes."""

    arena: int  # RAM: scratch, inputs, outputs, state and the CPU's tensors
    fast_scratch: int  # RAM: dedicated SRAM, beside the arena
    state: int  # part of the arena, unless the caller gives it a buffer
    constants: int  # flash: commands, weights, the CPU's constants and the initial state
    code: int  # flash: an estimate, without the driver and the self-test


@dataclass(frozen=True)
class Library:
    name: str
    files: Mapping[str, str]  # by path in its folder
    sizes: LibrarySizes

    def in_folder(self, folder: str | os.PathLike[str]) -> dict[Path, bytes | str]:
        """Returns the files by their paths in a folder that ``check_folder`` accepts."""
        check_folder(folder, self.name)
        return {Path(folder, path): text for path, text in self.files.items()}


def library_sizes(pte: Source, method: str = "forward") -> LibrarySizes:
    """Returns the sizes of a program's library. Raises UnsupportedProgram if it can have none."""
    arrays = Arrays()
    return _sizes(MethodSource(import_method(read_pte(pte).method(method)), arrays), arrays)


def generate(
    pte: Source,
    name: str = "model",
    *,
    method: str = "forward",
    self_test: bool | Sequence[Any] = True,
) -> Library:
    """Returns a program's library. The arguments are those of :func:`save_library`."""
    check_name(name)
    program = read_pte(pte)
    plan, arrays = program.method(method), Arrays()
    graph = import_method(plan)
    source = MethodSource(graph, arrays)
    sizes, test = _sizes(source, arrays), None
    if self_test is not False:
        given = None if self_test is True else _input_bytes(plan, self_test)
        test = make_self_test(program, plan, bool(graph.states), given)
    summary = summarize(program.data, method)
    input_names = dict(enumerate(program.input_names(method) or []))
    inputs = [replace(port, name=input_names.get(i)) for i, port in enumerate(summary.inputs)]
    texts = [
        source.header(inputs, summary.outputs, test is not None),
        source.source(test),
        fill("model_data.h", arrays=arrays.source(False), self_test=arrays.source(True)),
        *map(fill, ("CMakeLists.txt", "module.yml", "main.c")),
    ]
    names = {"name": name, "NAME": name.upper(), "notice": _notice(name)}
    files = {
        path: substitute(text, **names) for path, text in zip(_paths(name), texts, strict=True)
    }
    return Library(name, files, sizes)


def save_library(
    pte: Source,
    folder: str | os.PathLike[str],
    name: str = "model",
    *,
    method: str = "forward",
    self_test: bool | Sequence[Any] = True,
) -> LibrarySizes:
    """Writes a program as a C library that needs no ExecuTorch, and returns its sizes.

    A failure leaves the folder's files as they were.

    Args:
        pte: The path or the bytes of a ``.pte`` file.
        folder: Where the files go. Only those of an earlier library of this name are replaced.
        name: A C identifier, with which the library's files, functions and macros begin.
        method: The method that the library runs.
        self_test: A list of the inputs for the self-test, as the program takes them. With True
            they are made up, and with False the library has no self-test.

    Raises:
        UnsupportedProgram: The program has an operator, or something else, that a library cannot.
        ValueError: The file is not a sound ``.pte``, or an argument is invalid.
        FileExistsError: The folder has a file of the same name that is not this library's.
    """
    check_folder(folder, name)
    library = generate(pte, name, method=method, self_test=self_test)
    write_together(library.in_folder(folder))
    return library.sizes


def check_name(name: str) -> None:
    """Raises ValueError unless a library can have this name."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"a library's name must start with a letter and have up to {_LONGEST_NAME} letters, "
            f"digits and underscores, unlike {name!r}"
        )
    if name.lower() in _TAKEN_NAMES:
        raise ValueError(f"a library cannot be named {name!r}: C or the driver uses that name")


def check_folder(folder: str | os.PathLike[str], name: str) -> list[Path]:
    """Returns the paths of a library's files. Raises if writing them would replace another file."""
    check_name(name)
    paths = [Path(folder, path) for path in _paths(name)]
    for path in filter(Path.exists, paths):
        if path.is_file():
            with path.open("rb") as file:
                if _notice(name).encode() in file.readline(200):
                    continue
        raise FileExistsError(
            f"cannot write {path}: it exists, and is not part of an earlier library named {name}"
        )
    return paths


def _paths(name: str) -> list[str]:
    sources = [f"{name}.h", f"{name}.c", f"{name}_data.h"]
    return [*sources, "CMakeLists.txt", "zephyr/module.yml", "example/main.c"]


def _notice(name: str) -> str:
    return f"Generated by torch-ethosu for the library {name}. Edits are lost when it runs again."


def _sizes(source: MethodSource, arrays: Arrays) -> LibrarySizes:
    ram = source.arena_size, source.fast_scratch_size, source.state_size
    return LibrarySizes(*ram, arrays.size, source.estimated_code_size)


def _input_bytes(method: Method, inputs: object) -> list[bytes]:
    from .. import tensors  # imports torch

    if not isinstance(inputs, list | tuple):
        raise TypeError("self_test must be True, False or a list of tensors")
    prepared = tensors.prepare_inputs(method.inputs, input_limits(method), inputs)
    return list(map(tensors.to_bytes, prepared))
