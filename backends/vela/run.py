"""Compiles TOSA to command streams with Vela, in a child process."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch_ethosu.backends.vela.config import VelaConfig

TIME_LIMIT_SECONDS = 1800
CONSTANTS_REGION, SCRATCH_REGION = 0, 1
#: A row of Vela's table of allocations: the times, the first and last address, and the size.
_ALLOCATION = re.compile(r"^ *(\d+) - +(\d+): +(0x\w+) - +0x\w+: +(\d+):", re.MULTILINE)


class VelaError(RuntimeError):
    """Vela refused a graph, crashed on it, or made a stream that does not fit it."""


class Port(NamedTuple):
    """The place of an input or output in the NPU's memory."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_size


class LiveRange(NamedTuple):
    """The first and last time at which a tensor needs its place in the arena, and its bytes."""

    start: int
    end: int
    size: int


class Layer(NamedTuple):
    """Vela's estimate for one scheduled operation. One that was fused shows no cycles."""

    tosa_index: int
    operator: str
    cycles: int
    sram: int
    macs: int
    #: The cycles for which each kind of memory, such as ``Sram``, is busy.
    memory_cycles: dict[str, int]
    #: Encoded. ``memory_cycles`` leaves them out where a DMA fetches them ahead of time.
    weight_bytes: int


@dataclass(frozen=True)
class Stream:
    """What Vela makes of a graph: commands, weights, memory needs in bytes, and estimates."""

    commands: bytes
    weights: bytes
    scratch: int
    fast_scratch: int
    inputs: list[Port]
    outputs: list[Port]
    cycles: int
    operations: int
    layers: list[Layer]
    #: For each of Vela's kernels, its byte offset from the first command and its TOSA operator.
    kernels: Sequence[tuple[int, int]] = ()

    @property
    def flash(self) -> int:
        return len(self.commands) + len(self.weights)


def _stream(answer: dict[str, Any]) -> Stream:
    rows = {"inputs": Port, "outputs": Port, "layers": Layer}
    typed: dict[str, Any] = {key: [kind(*row) for row in answer[key]] for key, kind in rows.items()}
    return Stream(**(answer | typed))


def _run_worker(jobs: Sequence[tuple[Any, ...]]) -> tuple[list[Stream | VelaError], str]:
    """Runs jobs in one child process, and returns their results and what Vela printed.

    A crash ends the results, with an error for its job.
    """
    command = [sys.executable, "-S", os.fspath(Path(__file__).with_name("worker.py")), *sys.path]
    results: list[Stream | VelaError] = []
    # Pipes would take several more copies of the weights.
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as answers:
        pickle.dump(jobs, request)
        request.seek(0)
        try:
            child = subprocess.run(
                command,
                stdin=request,
                stdout=answers,
                stderr=subprocess.PIPE,
                timeout=TIME_LIMIT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise VelaError(f"Vela did not finish within {TIME_LIMIT_SECONDS} seconds") from None
        answers.seek(0)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            for _ in jobs:
                answer = pickle.load(answers)
                if isinstance(answer, str):
                    results.append(VelaError(f"Vela refused the graph: {' '.join(answer.split())}"))
                else:
                    results.append(_stream(answer))
    printed = child.stderr.decode(errors="replace")
    if len(results) < len(jobs):
        status = child.returncode
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        last_line = printed.strip().splitlines()[-1:]
        results.append(VelaError(": ".join([f"Vela crashed with {how}", *last_line])))
    return results, printed


def compile_each(jobs: Sequence[tuple[bytes, VelaConfig]]) -> list[Stream | VelaError]:
    """Returns a result for each (flatbuffer, config). A failure does not affect the other jobs."""
    results: list[Stream | VelaError] = []
    arguments = [(tosa, *config.core_arguments()) for tosa, config in jobs]
    while len(results) < len(jobs):
        results += _run_worker(arguments[len(results) :])[0]
    return results


def compile_tosa(tosa: bytes, config: VelaConfig) -> Stream:
    """Compiles one flatbuffer, or raises ``VelaError``."""
    (result,) = compile_each([(tosa, config)])
    if isinstance(result, VelaError):
        raise result
    return result


def live_ranges(tosa: bytes, config: VelaConfig) -> list[LiveRange]:
    """Returns what Vela has to place in the arena for a flatbuffer, or raises ``VelaError``."""
    linear = config.with_options({"tensor-allocator": "LinearAlloc"})
    architecture, system, options = linear.core_arguments()
    options = options.replace("[scheduler]\n", "[scheduler]\nverbose_allocation=true\n")
    (result,), printed = _run_worker([(tosa, architecture, system, options)])
    if isinstance(result, VelaError):
        raise result
    # The arena's table comes first. Tensors that share their memory are listed at one address.
    rows = _ALLOCATION.findall(printed.partition("Allocation Peak")[0])
    alignment = int(config.options.get("cpu-tensor-alignment", 16))
    by_address = {
        address: LiveRange(int(start), int(end), math.ceil(int(size) / alignment) * alignment)
        for start, end, address, size in rows
    }
    return list(by_address.values())
