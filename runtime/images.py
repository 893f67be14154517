"""Builds the firmware in ``corstone/`` for ``qemu``, ``corstone300`` or ``corstone320``."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_ethosu._support.files import write_together

from .cache import SOURCES, BuildError, build_step, cached, source_digest
from .codegen import Library
from .errors import SimulatorError

_COMPILER = "arm-none-eabi-g++"
_CORSTONE = SOURCES / "corstone"
CPU_FLAGS = ("-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard")  # as in cortex-m55.cmake


def has_cross_compiler() -> bool:
    return shutil.which(_COMPILER) is not None


def payload_image(board: str) -> Path:
    """Returns the image that runs any one delegate's payload. It is built on first use."""
    with _reported():
        return cached(f"{board}-{_digest()}.elf", lambda folder: _link(board, [], folder))


def library_image(board: str, library: Library, flags: Sequence[str] = ()) -> bytes:
    """Returns an image that runs a generated library, compiled with these further flags."""
    name, macros = library.name, library.name.upper()
    with _reported(), tempfile.TemporaryDirectory(prefix="torch_ethosu-") as temporary:
        folder = Path(temporary)
        _require_compiler()
        write_together(library.in_folder(folder))
        command = [_COMPILER, *CPU_FLAGS, "-x", "c", "-std=c99", "-O2", *flags, "-c"]
        for kind in ("NPU_DATA", "CPU_DATA", "SELF_TEST"):
            command.append(f'-D{macros}_{kind}_ATTRIBUTES=__attribute__((section(".ddr")))')
        build_step([*command, f"./{name}.c", "-o", "library.o"], folder)
        command += [f"-DLIBRARY={name}", f"-DLIBRARY_MACROS={macros}", "-include", f"./{name}.h"]
        build_step([*command, _CORSTONE / "linked_library.c", "-o", "linked.o"], folder)
        return _link(board, ["library.o", "linked.o"], folder).read_bytes()


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise SimulatorError(f"cannot build the firmware: {error}") from None


def _require_compiler() -> None:
    if not has_cross_compiler():
        raise BuildError(f"{_COMPILER} is not on PATH; Debian has it in gcc-arm-none-eabi")


@functools.cache
def _digest() -> str:
    return source_digest(
        ("core", "corstone", "driver", "emulator"), (SOURCES / "CMakeLists.txt").read_text()
    )


def _link(board: str, objects: Sequence[str], folder: Path) -> Path:
    _require_compiler()
    firmware = cached(f"{board}-{_digest()}.o", functools.partial(_compile_firmware, board))
    memory_map = "corstone320.ld" if board == "corstone320" else "corstone300.ld"
    command: list[str | Path] = [_COMPILER, *CPU_FLAGS, "-nostartfiles", "--specs=nosys.specs"]
    command += ["-Wl,--gc-sections", "-T", _CORSTONE / memory_map, "-T", _CORSTONE / "sections.ld"]
    build_step([*command, firmware, *objects, "-o", "image.elf"], folder)
    return folder / "image.elf"


def _compile_firmware(board: str, folder: Path) -> Path:
    # pip puts cmake and ninja beside Python, which is on PATH only in an active environment.
    path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    cmake, ninja = shutil.which("cmake", path=path), shutil.which("ninja", path=path)
    if cmake is None or (ninja is None and shutil.which("make") is None):
        raise BuildError("it needs CMake, and Ninja or make: pip install cmake ninja")
    generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else ["-GUnix Makefiles"]
    build_step([cmake, "-S", _CORSTONE, "-B", ".", *generator], folder)
    build_step([cmake, "--build", ".", "--target", f"{board}_object"], folder)
    return folder / f"{board}.o"
