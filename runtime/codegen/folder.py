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
from ..pte import Pte, read_pte
from ..summary import Port, summarize
from .arrays import Arrays
from .importer import import_methods
from .self_test import make_self_test
from .source import LibrarySource
from .template import fill, substitute

Source = str | os.PathLike[str] | bytes
SelfTestInputs = bool | Sequence[Any] | Mapping[str, Sequence[Any]]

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
    methods: tuple[str, ...] = ("forward",)  # in the order of FOR_EACH_METHOD

    def in_folder(self, folder: str | os.PathLike[str]) -> dict[Path, bytes | str]:
        """Returns the files by their paths in a folder that ``check_folder`` accepts."""
        check_folder(folder, self.name)
        return {Path(folder, path): text for path, text in self.files.items()}


def library_sizes(pte: Source, method: str | None = None) -> LibrarySizes:
    """Returns the sizes of a program's library. Raises UnsupportedProgram if it can have none."""
    program, arrays = read_pte(pte), Arrays()
    return _sizes(
        LibrarySource(import_methods(program, methods_of(program, method)), arrays), arrays
    )


def generate(
    pte: Source,
    name: str = "model",
    *,
    method: str | None = None,
    self_test: SelfTestInputs = True,
) -> Library:
    """Returns a program's library. The arguments are those of :func:`save_library`."""
    check_name(name)
    program, arrays = read_pte(pte), Arrays()
    methods = methods_of(program, method)
    given = _input_bytes(program, methods, self_test)
    source = LibrarySource(import_methods(program, methods), arrays)
    source.streams.check()
    sizes, test = _sizes(source, arrays), None
    if self_test is not False:
        test = make_self_test(program, methods, sizes.state > 0, given)
    ports = {each: _ports(program, each) for each in methods}
    texts = [
        source.header(ports, test is not None),
        source.source(test),
        fill("model_data.h", arrays=arrays.source(False), self_test=arrays.source(True)),
        *map(fill, ("CMakeLists.txt", "module.yml", "main.c")),
    ]
    names = {"name": name, "NAME": name.upper(), "notice": _notice(name)}
    files = {
        path: substitute(text, **names) for path, text in zip(_paths(name), texts, strict=True)
    }
    return Library(name, files, sizes, tuple(methods))


def save_library(
    pte: Source,
    folder: str | os.PathLike[str],
    name: str = "model",
    *,
    method: str | None = None,
    self_test: SelfTestInputs = True,
) -> LibrarySizes:
    """Writes a program as a C library that needs no ExecuTorch, and returns its sizes.

    A failure leaves the folder's files as they were.

    Args:
        pte: The path or the bytes of a ``.pte`` file.
        folder: Where the files go. Only those of an earlier library of this name are replaced.
        name: A C identifier, with which the library's files, functions and macros begin.
        method: The only method that the library is to run. By default it runs them all.
        self_test: A list of the inputs for the self-test, as the program takes them, or such
            lists by the names of methods. With True they are made up, and with False the library
            has no self-test.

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


def _sizes(source: LibrarySource, arrays: Arrays) -> LibrarySizes:
    ram = source.arena_size, source.fast_scratch_size, source.state_size
    return LibrarySizes(*ram, arrays.size, source.estimated_code_size)


def methods_of(program: Pte, method: str | None) -> list[str]:
    """Returns the methods that a library runs: the one that is given, or else all."""
    return [method] if method is not None else program.callable_methods or ["forward"]


def _ports(program: Pte, method: str) -> tuple[list[Port], list[Port]]:
    summary = summarize(program.data, method)
    names = dict(enumerate(program.input_names(method) or []))
    return [replace(x, name=names.get(i)) for i, x in enumerate(summary.inputs)], summary.outputs


def _input_bytes(program: Pte, methods: Sequence[str], given: object) -> dict[str, list[bytes]]:
    """Returns the self-test's inputs that the caller gave, by the names of their methods."""
    if isinstance(given, bool):
        return {}
    from .. import tensors  # imports torch

    if not isinstance(given, Mapping):
        if isinstance(given, list | tuple) and len(methods) > 1 and "forward" not in methods:
            raise TypeError(f"self_test must be a dict that has a list for any of {list(methods)}")
        given = {methods[0] if len(methods) == 1 else "forward": given}
    found = {}
    for name, inputs in given.items():
        if name not in methods:
            raise ValueError(f"self_test names {name!r}, but the library runs {list(methods)}")
        if not isinstance(inputs, list | tuple):
            raise TypeError("self_test must be True, False, a list of tensors or a dict of lists")
        method = program.method(name)
        prepared = tensors.prepare_inputs(method.inputs, input_limits(method), inputs)
        found[name] = list(map(tensors.to_bytes, prepared))
    return found
