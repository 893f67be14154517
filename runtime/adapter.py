"""Adds the EthosUBackend delegate to ExecuTorch's Python runtime.

ExecuTorch has no stable ABI, so the delegate ships as source, and is compiled against the installed
version on first use.
"""

from __future__ import annotations

import contextlib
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
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from .cache import SOURCES, BuildError, build_step, cached, source_digest
from .errors import EmulatorUnavailable, ExecutionError
from .library import SHARED_SUFFIX, UNKNOWN_SIZE, Buffer, library, library_path

BACKEND_ID = "EthosUBackend"

# Takes a payload, its input and output buffers, and its fast scratch size if that is known.
Redirect = Callable[[bytes, list[Buffer], int | None], None]

_RawRedirect = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.POINTER(Buffer),
    ctypes.c_size_t,
    ctypes.c_size_t,
)
_FILES = (
    "core/cop.cpp",
    "core/payload.cpp",
    "core/status.cpp",
    "delegate/delegate.cpp",
    "host/executorch_adapter.cpp",
)
_FLAGS = (
    "-std=c++17",
    "-O1",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-DC10_USING_CUSTOM_GENERATED_MACROS",
)
_registering = threading.Lock()


def register() -> None:
    """Makes ``executorch.runtime.Runtime`` run ``EthosUBackend`` delegates on the emulator.

    Also loads the quantize and dequantize kernels. The first call with a new ExecuTorch version
    needs a C++17 compiler (``$CXX`` or ``c++``); later calls use the cache.
    ExecuTorch raises only an error code when a delegate fails, so the cause goes to stderr.

    Raises:
        EmulatorUnavailable: The delegate cannot be built, loaded or registered.
    """
    _adapter()


@contextlib.contextmanager
def delegates(redirect: Redirect | None = None) -> Iterator[None]:
    """Raises a failed delegate's cause in place of ExecuTorch's error code.

    With ``redirect``, the delegates that this thread executes meanwhile call it, not the emulator.
    """
    adapter = _adapter()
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

    callback = _RawRedirect(call) if redirect is not None else None
    adapter.torch_ethosu_adapter_begin(callback)
    try:
        yield
    except RuntimeError:
        if raised:
            raise raised[0] from None
        if failure := adapter.torch_ethosu_adapter_failure():
            raise ExecutionError.parse(failure.decode(errors="replace")) from None
        raise
    finally:
        adapter.torch_ethosu_adapter_begin(None)


def _adapter() -> ctypes.CDLL:
    with _registering:
        return _load_and_register()


@functools.cache
def _load_and_register() -> ctypes.CDLL:
    library()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This API is experimental")
        runtime = importlib.import_module("executorch.runtime").Runtime.get()
    importlib.import_module("executorch.kernels.quantized")  # hides its own load errors
    if (
        "quantized_decomposed::quantize_per_tensor.out"
        not in runtime.operator_registry.operator_names
    ):
        raise EmulatorUnavailable("ExecuTorch's quantized kernels did not load; reinstall it")
    if BACKEND_ID in runtime.backend_registry.registered_backend_names:
        raise EmulatorUnavailable(f"this ExecuTorch build already has another {BACKEND_ID}")

    package = importlib.metadata.distribution("executorch")
    root = Path(str(package.locate_file("executorch")))
    core = root / "lib" / f"libexecutorch{SHARED_SUFFIX}"
    digest = source_digest(
        ("core", "delegate", "host"), package.version, sys.platform, platform.machine(), *_FLAGS
    )
    try:
        path = cached(f"adapter-{digest}{SHARED_SUFFIX}", functools.partial(_compile, root, core))
        ctypes.CDLL(str(core))  # with both its libraries loaded, the adapter needs no rpath
        adapter = ctypes.CDLL(str(path))
    except (BuildError, OSError) as error:
        raise EmulatorUnavailable(
            f"cannot build or load the ExecuTorch delegate: {error}"
        ) from None
    adapter.torch_ethosu_adapter_begin.restype = None
    adapter.torch_ethosu_adapter_begin.argtypes = (ctypes.c_void_p,)
    adapter.torch_ethosu_adapter_failure.restype = ctypes.c_char_p
    if code := adapter.torch_ethosu_adapter_register():
        raise EmulatorUnavailable(f"ExecuTorch refused to register {BACKEND_ID}: error {code:#x}")
    return adapter


def _compile(executorch: Path, core: Path, folder: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise BuildError(
            f"its first use needs a C++17 compiler, and {compiler[0]!r} was not found. Install one "
            "or set CXX. To fill the cache ahead of time, run: "
            'python -c "import torch_ethosu.runtime as r; r.register()"'
        )
    include = executorch / "include"
    c10 = include / "executorch/runtime/core/portable_type/c10"
    output = folder / f"adapter{SHARED_SUFFIX}"
    headers: list[str | Path] = ["-I", SOURCES.parent, "-isystem", include, "-isystem", c10]
    sources = [SOURCES / name for name in _FILES]
    build_step([*compiler, *_FLAGS, *headers, *sources, core, library_path(), "-o", output], folder)
    return output
