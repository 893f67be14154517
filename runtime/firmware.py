"""Builds the Corstone firmware, and exchanges files with it or with a user's runner image.

corstone/main.cpp describes the files.
"""

from __future__ import annotations

import ctypes
import functools
import os
import shutil
import struct
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .cache import SOURCES, BuildError, build_step, cached, source_digest
from .errors import ExecutionError, SimulatorError
from .library import Buffer
from .payload import read_payload
from .simulators import Simulator

_COMPILER = "arm-none-eabi-g++"


def firmware_image(board: str) -> Path:
    """The image for ``qemu``, ``corstone300`` or ``corstone320``, built on first use."""
    try:
        return cached(f"{board}-{_digest()}.elf", functools.partial(_build, board))
    except BuildError as error:
        raise SimulatorError(f"cannot build the firmware: {error}") from None


def run_firmware(
    simulator: Simulator, payload: bytes, tensors: Sequence[Buffer], fast_scratch_size: int | None
) -> int | None:
    """Runs a payload on ``tensors``, inputs then outputs. Returns the cycles, if counted."""
    described = read_payload(payload)
    input_count = len(described.inputs)
    for index, (tensor, wanted) in enumerate(
        zip(tensors[input_count:], described.outputs, strict=True)
    ):
        if tensor.size != wanted.nbytes:  # the firmware checks only the inputs, which it is given
            raise ExecutionError(
                "wrong output size", f"output {index} has {wanted.nbytes} bytes, not {tensor.size}"
            )
    image = firmware_image(simulator.board)
    with tempfile.TemporaryDirectory(prefix="torch_ethosu-") as name:
        folder = Path(name)
        (folder / "payload.bin").write_bytes(payload)
        if fast_scratch_size is not None:
            (folder / "fast_scratch_size.bin").write_bytes(struct.pack("<I", fast_scratch_size))
        for index, tensor in enumerate(tensors[:input_count]):
            (folder / f"input{index}.bin").write_bytes(ctypes.string_at(tensor.data, tensor.size))
        ending = simulator.run(image, folder)
        record = _read_record(folder / "result.txt", ending)
        for index, tensor in enumerate(tensors[input_count:]):
            data = _read_output(folder / f"output{index}.bin", ending)
            if len(data) != tensor.size:
                raise SimulatorError(
                    f"the firmware wrote {len(data)} bytes for output {index}, not {tensor.size}"
                )
            ctypes.memmove(tensor.data, data, len(data))
    return int(record["cycles"]) if record.get("cycles", "").isdecimal() else None


def run_runner_image(
    simulator: Simulator, image: Path, pte: bytes, inputs: Sequence[bytes], output_count: int
) -> list[bytes]:
    """Runs a whole program on ExecuTorch's ``arm_executor_runner``, built with semihosting."""
    with tempfile.TemporaryDirectory(prefix="torch_ethosu-") as name:
        folder = Path(name)
        (folder / "program.pte").write_bytes(pte)
        command_line = "executor_runner -m program.pte -o out"
        for index, data in enumerate(inputs):
            (folder / f"i{index}.bin").write_bytes(data)
            command_line += f" -i i{index}.bin"
        ending = simulator.run(image, folder, command_line)
        return [_read_output(folder / f"out-{i}.bin", ending) for i in range(output_count)]


def _read_output(path: Path, ending: str) -> bytes:
    if not path.is_file():
        raise SimulatorError(f"no {path.name} was written: {ending}")
    return path.read_bytes()


def _read_record(path: Path, ending: str) -> dict[str, str]:
    """Raises unless the record is whole and reports success."""
    lines = _read_output(path, ending).decode(errors="replace").splitlines()
    record = {key: value for key, _, value in (line.partition("=") for line in lines)}
    if lines[-1:] != ["end"] or "result" not in record:
        raise SimulatorError(f"{path.name} is incomplete: {ending}")
    if record["result"] == "firmware fault":
        raise SimulatorError(f"the firmware failed ({record.get('detail')}): {ending}")
    if record["result"] != "ok":
        raise ExecutionError(record["result"], record.get("detail", ""))
    return record


@functools.cache
def _digest() -> str:
    return source_digest(
        ("core", "corstone", "driver", "emulator"), (SOURCES / "CMakeLists.txt").read_text()
    )


def _build(board: str, folder: Path) -> Path:
    if shutil.which(_COMPILER) is None:
        raise BuildError(f"{_COMPILER} is not on PATH; Debian has it in gcc-arm-none-eabi")
    # pip puts cmake and ninja beside Python, which is on PATH only in an active environment.
    path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    cmake, ninja = shutil.which("cmake", path=path), shutil.which("ninja", path=path)
    if cmake is None or (ninja is None and shutil.which("make") is None):
        raise BuildError("it needs CMake, and Ninja or make: pip install cmake ninja")
    generator = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={ninja}"] if ninja else ["-GUnix Makefiles"]
    build_step([cmake, "-S", SOURCES / "corstone", "-B", ".", *generator], folder)
    build_step([cmake, "--build", ".", "--target", board], folder)
    return folder / f"{board}.elf"
