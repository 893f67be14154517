"""Describes a delegate's payload. The C++ reader does the parsing, so the two cannot disagree."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .errors import ExecutionError
from .library import PayloadInfo, TensorInfo, check, library

_BLOCK_HEADER = struct.Struct("<16sI12x")
_PRODUCTS = {0: "u55", 1: "u65", 2: "u85"}
_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}


@dataclass(frozen=True)
class Npu:
    family: str  # "u55", "u65" or "u85"
    macs: int

    @classmethod
    def from_config_word(cls, word: int) -> Npu:
        family, macs = _PRODUCTS.get(word >> 28, ""), 1 << (word & 0xF)
        if macs not in _MACS.get(family, ()):
            raise ExecutionError("wrong NPU", f"no Ethos-U has the config word {word:#010x}")
        return cls(family, macs)

    @classmethod
    def from_name(cls, name: str) -> Npu:
        known = {str(npu := cls(family, macs)): npu for family in _MACS for macs in _MACS[family]}
        if name not in known:
            raise ValueError(f"unknown target {name!r}; the targets are {', '.join(known)}")
        return known[name]

    @property
    def config_word(self) -> int:
        """Only the product and MAC count, which are enough to name an NPU."""
        return list(_PRODUCTS.values()).index(self.family) << 28 | self.macs.bit_length() - 1

    def __str__(self) -> str:
        return f"ethos-{self.family}-{self.macs}"


@dataclass(frozen=True)
class StreamTensor:
    """An input or output as the command stream sees it: dense, and with no sign or dim order."""

    shape: tuple[int, ...]
    element_size: int
    offset: int
    region: int = 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element_size

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"<i{self.element_size}")


@dataclass(frozen=True)
class Payload:
    npu: Npu
    command_data_size: int
    weights_size: int
    scratch_size: int
    inputs: tuple[StreamTensor, ...]
    outputs: tuple[StreamTensor, ...]


def read_payload(data: bytes) -> Payload:
    """Checks and describes a ``vela_bin_stream``. Raises ExecutionError if it is damaged."""
    read, info = library().torch_ethosu_read_payload, PayloadInfo()
    data = bytes(data)
    check(read(data, len(data), ctypes.byref(info), None, 0))
    rows = (TensorInfo * (info.input_count + info.output_count))()
    check(read(data, len(data), ctypes.byref(info), rows, len(rows)))
    tensors = tuple(StreamTensor(tuple(row.shape), row.element_size, row.offset) for row in rows)
    return Payload(
        Npu.from_config_word(info.config),
        info.command_data_size,
        info.weights_size,
        info.scratch_size,
        tensors[: info.input_count],
        tensors[info.input_count :],
    )


def commands_and_weights(data: bytes) -> tuple[bytes, bytes]:
    """Returns two blocks of a payload that ``read_payload`` has accepted."""
    blocks: dict[bytes, bytes] = {}
    at = 0
    while b"vela_end_stream" not in blocks:
        name, size = _BLOCK_HEADER.unpack_from(data, at)
        at += _BLOCK_HEADER.size
        blocks[name.rstrip(b"\0")] = data[at : at + size]
        at += size + -size % 16
    return blocks[b"cmd_data"], blocks[b"weight_data"]


def dense_inputs(wanted: Sequence[StreamTensor], given: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The arrays in C order. Any shape will do that has the stream's number of elements."""
    if isinstance(given, np.ndarray):
        raise TypeError("inputs must be a list of arrays, also when there is only one")
    if len(given) != len(wanted):
        raise ExecutionError(
            "wrong tensor count", f"the stream has {len(wanted)} input(s), but got {len(given)}"
        )
    arrays = [np.asarray(array) for array in given]
    for index, (tensor, array) in enumerate(zip(wanted, arrays, strict=True)):
        if array.dtype.kind not in "iub" or array.itemsize != tensor.element_size:
            raise ExecutionError(
                "wrong tensor type",
                f"input {index} is {array.dtype}, but the stream takes {tensor.dtype}",
            )
        if array.nbytes != tensor.nbytes:
            raise ExecutionError(
                "wrong input size",
                f"input {index} has shape {array.shape}, but the stream takes {tensor.shape}",
            )
    return [np.ascontiguousarray(array, array.dtype.newbyteorder("<")) for array in arrays]
