"""Finds libtorch_ethosu and declares its C API, host/torch_ethosu.h, to ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

import numpy as np

from .errors import EmulatorUnavailable, ExecutionError

SHARED_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
UNKNOWN_SIZE = c_size_t(-1).value
_ALIGNMENT = 16


class Buffer(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class PayloadInfo(ctypes.Structure):
    _fields_ = (
        ("config", c_uint32),
        ("command_data_size", c_uint32),
        ("weights_size", c_uint32),
        ("scratch_size", c_uint32),
        ("input_count", c_uint32),
        ("output_count", c_uint32),
    )


class TensorInfo(ctypes.Structure):
    _fields_ = (("shape", c_uint32 * 6), ("element_size", c_uint32), ("offset", c_uint32))


_BYTES = (c_void_p, c_size_t)
_BUFFERS = (POINTER(Buffer), c_size_t)
_FUNCTIONS = {  # the result, then the arguments
    "last_error": (c_char_p,),
    "read_payload": (c_int, *_BYTES, POINTER(PayloadInfo), POINTER(TensorInfo), c_size_t),
    "npu_create": (c_void_p, c_uint32),
    "npu_destroy": (None, c_void_p),
    "run_payload": (c_int, c_void_p, *_BYTES, *_BUFFERS, Buffer, c_size_t),
    "run_stream": (c_int, c_void_p, *_BYTES, *_BUFFERS),
    "fill_with_noise": (None, Buffer),
    "command_code": (c_int, c_char_p),
    "encode_command": (c_int, c_uint32, c_uint64, POINTER(c_uint32)),
    "decode_commands": (c_int, *_BYTES, c_void_p, c_size_t, POINTER(c_size_t)),
    "find_missing_waits": (c_int, *_BYTES, c_void_p, c_size_t, POINTER(c_size_t)),
    "hash_weights": (c_int, *_BYTES, Buffer, c_void_p, c_size_t, POINTER(c_size_t)),
    "decode_accesses": (c_int, *_BYTES, c_void_p, c_size_t, POINTER(c_size_t)),
}


def library_path() -> Path:
    """In an editable install the library is in site-packages, and this file is not."""
    name = Path("lib", f"libtorch_ethosu{SHARED_SUFFIX}")
    package = __name__.partition(".")[0]
    folders = [*sys.modules[package].__path__, *(os.path.join(top, package) for top in sys.path)]
    for folder in folders:
        if (path := Path(folder, name).absolute()).is_file():
            return path
    raise EmulatorUnavailable(f"{name} is not installed; `pip install` of torch-ethosu builds it")


@functools.cache
def library() -> ctypes.CDLL:
    path = library_path()
    try:
        loaded = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(loaded, f"torch_ethosu_{name}")
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise EmulatorUnavailable(f"cannot load {path}: {error}; reinstall torch-ethosu") from None
    return loaded


def check(result: int) -> None:
    """Raises the failure behind a C function's non-zero result."""
    if result != 0:
        raise ExecutionError.parse(library().torch_ethosu_last_error().decode(errors="replace"))


@contextlib.contextmanager
def emulated_npu(config: int = 0) -> Iterator[int]:
    """A handle to the NPU with this config word, or with 0, to whichever a stream asks for."""
    npu = library().torch_ethosu_npu_create(config)
    if not npu:
        raise MemoryError("no memory for an emulated NPU")
    try:
        yield npu
    finally:
        library().torch_ethosu_npu_destroy(npu)


def buffer(array: np.ndarray) -> Buffer:
    """Points into a contiguous array, which the caller keeps alive."""
    return Buffer(array.ctypes.data, array.nbytes)


def buffers(arrays: Sequence[np.ndarray]) -> ctypes.Array[Buffer]:
    return (Buffer * len(arrays))(*map(buffer, arrays))


def aligned_empty(size: int) -> np.ndarray:
    """Bytes at an address that the NPU accepts."""
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:size]


def aligned(data: bytes) -> np.ndarray:
    """``data`` at an address that the NPU accepts, copied only if it has to be."""
    view = np.frombuffer(data, np.uint8)
    if view.ctypes.data % _ALIGNMENT == 0:
        return view
    copy = aligned_empty(view.size)
    copy[:] = view
    return copy
