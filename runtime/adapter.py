"""Registers our delegate with the installed ExecuTorch; host/executorch_adapter.h is the C++ side.

ExecuTorch has no stable ABI, so the adapter ships as source, and is compiled against the installed
version on first use.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.metadata
import os
import platform
import shlex
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int32, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from torch_ethosu._support.warnings import without_import_noise

from .cache import SOURCES, BuildError, build_step, cached, source_digest
from .errors import EmulatorUnavailable, ExecutionError
from .library import SHARED_SUFFIX, UNKNOWN_SIZE, Buffer, aligned, library, library_path
from .reference_model import run_tosa, take_interrupt

# Takes a payload, its input and output buffers, and its fast scratch size if that is known.
Redirect = Callable[[bytes, list[Buffer], int | None], None]


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("sizes", POINTER(c_int32)), ("rank", c_size_t))


_RawRedirect = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, POINTER(Buffer), c_size_t, c_size_t)
_FUNCTIONS = {  # the result, then the arguments
    "adapter_failure": (c_char_p,),
    "adapter_register": (c_int,),
    "adapter_register_tosa": (None, c_void_p),
    "method_load": (c_void_p, c_void_p, c_size_t, c_char_p, c_void_p),
    "method_destroy": (None, c_void_p),
    "method_execute": (c_int, c_void_p, POINTER(Tensor), POINTER(Tensor), c_void_p),
}
_FILES = (
    "core/cop.cpp",
    "core/payload.cpp",
    "core/status.cpp",
    "delegate/delegate.cpp",
    "host/executorch_kernels.cpp",
    "host/executorch_method.cpp",
    "host/executorch_platform.cpp",
    "host/executorch_tosa.cpp",
)
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-DET_EVENT_TRACER_ENABLED")
_first_use = threading.Lock()


def register() -> None:
    """Makes ``executorch.runtime.Runtime`` run ``EthosUBackend`` delegates on the emulator.

    ``TOSABackend`` delegates then run on the TOSA reference model.
    Also loads the quantize and dequantize kernels, of both ``quantized_decomposed`` and
    ``cortex_m``. The first call with a new ExecuTorch version needs a C++17 compiler (``$CXX`` or
    ``c++``); later calls use the cache.
    ExecuTorch raises only an error code when a delegate fails, so the cause goes to stderr.

    Raises:
        EmulatorUnavailable: The delegate cannot be built, loaded or registered.
    """
    with without_import_noise():
        importlib.import_module("executorch.runtime")
        importlib.import_module("executorch.kernels.quantized")  # hides its own load errors
    quantize = getattr(sys.modules["torch"].ops.quantized_decomposed, "quantize_per_tensor", None)
    if not hasattr(quantize, "out"):
        raise EmulatorUnavailable("ExecuTorch's quantized kernels did not load; reinstall it")
    _adapter()


class Method:
    """A method in ExecuTorch's C++ runtime. It serves one thread at a time.

    ``state`` is the arena that it shares with other methods. Loading writes initial values to it.
    """

    def __init__(self, pte: bytes | np.ndarray, name: str, state: np.ndarray | None = None) -> None:
        self._pte, self._state = aligned(pte) if isinstance(pte, bytes) else pte, state
        adapter = _adapter()
        self._handle = adapter.torch_ethosu_method_load(
            self._pte.ctypes.data,
            self._pte.size,
            name.encode(),
            None if state is None else state.ctypes.data,
        )
        if not self._handle:
            raise _failure(adapter)
        # At exit, a daemon thread could still be inside the method.
        weakref.finalize(self, adapter.torch_ethosu_method_destroy, self._handle).atexit = False

    def execute(
        self, inputs: Sequence[Tensor], output_count: int, redirect: Redirect | None
    ) -> Sequence[Tensor]:
        """Runs the method. The outputs point into it, and last until its next call."""
        raised: list[BaseException] = []

        def call(payload: int, size: int, tensors: list[Buffer], count: int, fast_size: int) -> int:
            assert redirect is not None
            try:
                known_size = None if fast_size == UNKNOWN_SIZE else fast_size
                redirect(ctypes.string_at(payload, size), tensors[:count], known_size)
            except BaseException as error:  # even Ctrl-C has to wait until the C++ frames are gone
                raised.append(error)
                return 1
            return 0

        adapter, outputs = _adapter(), (Tensor * output_count)()
        callback = _RawRedirect(call) if redirect is not None else None
        arguments = (Tensor * len(inputs))(*inputs)
        if adapter.torch_ethosu_method_execute(self._handle, arguments, outputs, callback) != 0:
            raise raised[0] if raised else take_interrupt() or _failure(adapter)
        return outputs[:]


@functools.cache
def load_executorch_library(name: str) -> None:
    """Opens ``lib/libexecutorch{name}``. Kernels and backends register themselves as they load."""
    try:
        ctypes.CDLL(str(_executorch_library(name)))
    except OSError as error:
        raise EmulatorUnavailable(f"cannot load part of ExecuTorch: {error}") from None


def _executorch_folder() -> Path:
    return Path(str(importlib.metadata.distribution("executorch").locate_file("executorch")))


def _executorch_library(name: str) -> Path:
    return _executorch_folder() / "lib" / f"libexecutorch{name}{SHARED_SUFFIX}"


def _failure(adapter: ctypes.CDLL) -> ExecutionError:
    return ExecutionError.parse(adapter.torch_ethosu_adapter_failure().decode(errors="replace"))


def _adapter() -> ctypes.CDLL:
    with _first_use:
        return _load_and_register()


@functools.cache
def _load_and_register() -> ctypes.CDLL:
    # With both of the libraries that it links against loaded, the adapter needs no rpath.
    library()
    load_executorch_library("")
    version = importlib.metadata.version("executorch")
    folders = "core", "delegate", "driver", "host"
    digest = source_digest(folders, version, platform.machine(), *_FLAGS)
    try:
        adapter = ctypes.CDLL(str(cached(f"adapter-{digest}{SHARED_SUFFIX}", _compile)))
    except (BuildError, OSError) as error:
        raise EmulatorUnavailable(f"cannot build the ExecuTorch delegate: {error}") from None
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(adapter, f"torch_ethosu_{name}")
        function.restype, function.argtypes = result, arguments
    if adapter.torch_ethosu_adapter_register() != 0:
        raise EmulatorUnavailable(
            f"cannot register EthosUBackend, perhaps as there is one already ({_failure(adapter)})"
        )
    adapter.torch_ethosu_adapter_register_tosa(run_tosa)
    return adapter


def _compile(folder: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise BuildError(
            f"its first use needs a C++17 compiler, and {compiler[0]!r} was not found. Install one "
            "or set CXX. To fill the cache ahead of time, run: "
            'python -c "import torch_ethosu.runtime as r; r.register()"'
        )
    include = _executorch_folder() / "include"
    command: list[str | Path] = [*compiler, *_FLAGS, "-DC10_USING_CUSTOM_GENERATED_MACROS"]
    command += ["-I", SOURCES.parent, "-isystem", include]
    command += ["-isystem", include / "executorch/runtime/core/portable_type/c10"]
    command += [SOURCES / name for name in _FILES]
    output = folder / f"adapter{SHARED_SUFFIX}"
    build_step([*command, _executorch_library(""), library_path(), "-o", output], folder)
    return output
