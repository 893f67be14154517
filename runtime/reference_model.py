"""Runs TOSA flatbuffers on the TOSA reference model.

It runs in a child process, because it prints on every call, and a damaged flatbuffer can crash it.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from .errors import ExecutionError
from .library import Buffer

#: The causes of an ``ExecutionError``, as ``reference_worker.py`` gives them.
INVALID, UNDEFINED = "invalid TOSA", "undefined result"
_LOG_BYTES = 400


class _Worker:
    """One child process. It serves one call at a time, and ends when its input is closed."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        script = os.fspath(Path(__file__).with_name("reference_worker.py"))
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", script, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    def ask(self, *request: Any) -> list[np.ndarray]:
        """Returns the answer to a request of ``reference_worker.py``, or raises."""
        assert self._child.stdin and self._child.stdout
        self._log.seek(0)
        self._log.truncate()
        try:
            pickle.dump(request, self._child.stdin)
            self._child.stdin.flush()
            answer = pickle.load(self._child.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._child.wait()
            # It reports an integer division by zero, and then divides anyway.
            cause = UNDEFINED if status == -signal.SIGFPE else INVALID
            answer = cause, f"the reference model stopped with status {status}"
        if isinstance(answer, tuple):
            self._log.seek(max(self._log.tell() - _LOG_BYTES, 0))
            printed = " ".join(self._log.read().decode(errors="replace").split())
            raise ExecutionError(answer[0], answer[1] + (f". {printed}" if printed else ""))
        return answer

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(BrokenPipeError), self._child, self._log:
            pass


#: The workers that wait for a call, by the process that started them: a fork needs its own.
_idle: dict[int, list[_Worker]] = {}


@atexit.register
def _close_workers() -> None:
    for worker in _idle.pop(os.getpid(), []):
        worker.close()


def _run(flatbuffer: bytes, tensors: Sequence[Any], level: str) -> list[np.ndarray]:
    idle = _idle.setdefault(os.getpid(), [])
    try:
        worker = idle.pop()
    except IndexError:
        worker = _Worker()
    try:
        results = worker.ask(flatbuffer, list(tensors), level)
    except BaseException:
        worker.close()
        raise
    idle.append(worker)
    return results


def run_reference(
    flatbuffer: bytes, inputs: Sequence[np.ndarray], level_8k: bool = False
) -> list[np.ndarray]:
    """Returns the outputs that the TOSA reference model computes. It can also check the level.

    Raises:
        ExecutionError: The graph is invalid, or TOSA defines no result for these inputs.
    """
    return _run(flatbuffer, inputs, "EIGHTK" if level_8k else "NONE")


def _run_delegate(flatbuffer: bytes, buffers: Sequence[Buffer]) -> None:
    """Runs one call of a delegate. The buffers are its inputs and then its outputs."""
    results = _run(flatbuffer, [ctypes.string_at(x.data, x.size) for x in buffers], "NONE")
    for index, buffer in enumerate(buffers[len(buffers) - len(results) :]):
        if (size := results[index].nbytes) != buffer.size:
            raise ExecutionError(INVALID, f"output {index} has {size} bytes, not {buffer.size}")
        ctypes.memmove(buffer.data, results[index].tobytes(), size)


_interrupted = threading.local()


@ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, POINTER(Buffer), c_size_t, c_void_p, c_size_t)
def run_tosa(data: int, size: int, buffers: Any, count: int, failure: int, capacity: int) -> int:
    """The ``torch_ethosu_run_tosa`` of host/executorch_adapter.h."""
    try:
        _run_delegate(ctypes.string_at(data, size), buffers[:count])
    except BaseException as error:  # even Ctrl-C has to wait until the C++ frames are gone
        _interrupted.by = None if isinstance(error, Exception) else error
        text = error if isinstance(error, ExecutionError) else f"{type(error).__name__}: {error}"
        message = str(text).encode(errors="replace")[:capacity]
        ctypes.memmove(failure, message, len(message))
        return 1
    return 0


def take_interrupt() -> BaseException | None:
    """Returns what interrupted this thread's last failed delegate, such as Ctrl-C, only once."""
    return vars(_interrupted).pop("by", None)
