"""Exchanges files with the firmware, or with a user's runner image, through a simulator.

``corstone/payload_job.cpp`` and ``corstone/library_job.cpp`` describe the files.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import struct
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import images
from .codegen import Library
from .errors import ExecutionError, SimulatorError
from .library import Buffer
from .payload import read_payload
from .simulators import Simulator


class LibraryFirmware:
    """A generated library on a simulator. Its state is kept here between starts.

    Attributes:
        cycles: What the NPU counted in the last call, or None where it has no counter.
    """

    def __init__(self, simulator: Simulator, library: Library) -> None:
        self.cycles: int | None = None
        self._simulator, self._library = simulator, library
        self._image = images.library_image(simulator.board, library)
        self._state: bytes | None = None

    def reset(self) -> None:
        self._state = None

    def run(
        self,
        calls: Sequence[Sequence[bytes]],
        output_sizes: Sequence[int],
        method: str | None = None,
    ) -> list[list[bytes]]:
        """Returns the outputs of consecutive calls, all made in one start. A failure resets.

        They call the method with this name, by default the library's first.
        """
        number = 0 if method is None else self._library.methods.index(method)
        state, self._state = self._state, None
        with _working_folder() as folder:
            (folder / "calls.bin").write_bytes(struct.pack("<I", len(calls)))
            (folder / "method.bin").write_bytes(struct.pack("<I", number))
            for index, data in enumerate(itertools.chain.from_iterable(calls)):
                (folder / f"input{index}.bin").write_bytes(data)
            if state is not None:
                (folder / "state.bin").write_bytes(state)
            ending = self._simulator.run(self._image, folder, calls=len(calls))
            self.cycles = _read_result(folder, ending)
            outputs = iter(_read_outputs(folder, [*output_sizes] * len(calls), ending))
            if self._library.sizes.state:
                self._state = _read_file(folder / "state.bin", ending)
        return [[next(outputs) for _ in output_sizes] for _ in calls]

    def self_test(self) -> None:
        """Raises ExecutionError unless the library's self-test passes."""
        with _working_folder() as folder:
            _read_result(folder, self._simulator.run(self._image, folder))


def run_one_payload(
    simulator: Simulator, payload: bytes, tensors: Sequence[Buffer], fast_scratch_size: int | None
) -> int | None:
    """Runs a payload on ``tensors``, inputs then outputs. Returns the cycles, if counted."""
    described = read_payload(payload)
    inputs, outputs = tensors[: len(described.inputs)], tensors[len(described.inputs) :]
    for index, (tensor, wanted) in enumerate(zip(outputs, described.outputs, strict=True)):
        if tensor.size != wanted.nbytes:  # the firmware checks only the inputs, which it is given
            raise ExecutionError(
                "wrong output size", f"output {index} has {wanted.nbytes} bytes, not {tensor.size}"
            )
    image = images.payload_image(simulator.board).read_bytes()
    with _working_folder() as folder:
        (folder / "payload.bin").write_bytes(payload)
        if fast_scratch_size is not None:
            (folder / "fast_scratch_size.bin").write_bytes(struct.pack("<I", fast_scratch_size))
        for index, tensor in enumerate(inputs):
            (folder / f"input{index}.bin").write_bytes(ctypes.string_at(tensor.data, tensor.size))
        ending = simulator.run(image, folder)
        cycles = _read_result(folder, ending)
        results = _read_outputs(folder, [tensor.size for tensor in outputs], ending)
    for tensor, data in zip(outputs, results, strict=True):
        ctypes.memmove(tensor.data, data, len(data))
    return cycles


def run_runner_image(
    simulator: Simulator, image: Path, pte: bytes, inputs: Sequence[bytes], output_count: int
) -> list[bytes]:
    """Runs a whole program on ExecuTorch's ``arm_executor_runner``, built with semihosting."""
    with _working_folder() as folder:
        (folder / "program.pte").write_bytes(pte)
        command_line = "executor_runner -m program.pte -o out"
        for index, data in enumerate(inputs):
            (folder / f"i{index}.bin").write_bytes(data)
            command_line += f" -i i{index}.bin"
        ending = simulator.run(image.read_bytes(), folder, command_line)
        return [_read_file(folder / f"out-{i}.bin", ending) for i in range(output_count)]


@contextlib.contextmanager
def _working_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="torch_ethosu-") as name:
        yield Path(name)


def _read_file(path: Path, ending: str) -> bytes:
    if not path.is_file():
        raise SimulatorError(f"no {path.name} was written: {ending}")
    return path.read_bytes()


def _read_outputs(folder: Path, sizes: Sequence[int], ending: str) -> list[bytes]:
    outputs = [_read_file(folder / f"output{index}.bin", ending) for index in range(len(sizes))]
    for index, (data, size) in enumerate(zip(outputs, sizes, strict=True)):
        if len(data) != size:
            raise SimulatorError(
                f"the firmware wrote {len(data)} bytes for output {index}, not {size}"
            )
    return outputs


def _read_result(folder: Path, ending: str) -> int | None:
    """Returns the cycles, if counted. Raises unless the record is whole and reports success."""
    lines = _read_file(folder / "result.txt", ending).decode(errors="replace").splitlines()
    record = {key: value for key, _, value in (line.partition("=") for line in lines)}
    if lines[-1:] != ["end"] or "result" not in record:
        raise SimulatorError(f"result.txt is incomplete: {ending}")
    if record["result"] == "firmware fault":
        raise SimulatorError(f"the firmware failed ({record.get('detail')}): {ending}")
    if record["result"] != "ok":
        raise ExecutionError(record["result"], record.get("detail", ""))
    return int(record["cycles"]) if record.get("cycles", "").isdecimal() else None
