"""Reads and edits the commands of a stream, with the emulator's decoder.

Commands go by Vela's names, such as ``CONV`` and ``WEIGHT_BASE``. Their opcodes are in C++ only.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .library import buffer, check, library

_COMMAND = np.dtype([("offset", "u4"), ("code", "u4"), ("value", "u8")])
_ACCESS = np.dtype(
    [("offset", "u4"), ("region", "u2"), ("writes", "u2"), ("start", "i8"), ("end", "i8")]
)
WORK = ("CONV", "DEPTHWISE", "POOL", "ELEMENTWISE", "RESIZE", "DMA_START")
_WORD = 4
_MOST_COP1_WORDS = 2**24 - 1


@functools.cache
def code_of(name: str) -> int:
    """Returns the number that tells a command from the others."""
    code: int = library().torch_ethosu_command_code(name.encode())
    if code < 0:
        raise ValueError(f"no command is named {name}")
    return code


def encode_code(code: int, value: int) -> bytes:
    """Returns the command with this code, which need not have a name."""
    words = (ctypes.c_uint32 * 2)()
    count = library().torch_ethosu_encode_command(code, value, words)
    if not count:
        raise ValueError(f"{value} does not fit the command {code:#x}")
    return bytes(words)[: 4 * count]


def encode(name: str, value: int = 0) -> bytes:
    """Returns the command that starts this action, or sets this register."""
    return encode_code(code_of(name), value)


def _rows(decode: Callable[..., int], data: bytes, dtype: np.dtype) -> np.ndarray:
    count, rows = ctypes.c_size_t(), np.empty(0, dtype)
    while True:
        check(decode(data, len(data), rows.ctypes.data, len(rows), count))
        if count.value == len(rows):
            return rows
        rows = np.empty(count.value, dtype)


class Commands:
    """The commands of a COP1 or COP2 container. Each is known by its byte offset in ``data``.

    Raises:
        ExecutionError: The container is corrupt, or holds a command that its NPU does not have.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self._rows = _rows(library().torch_ethosu_decode_commands, data, _COMMAND)
        self._by_name: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def first_offset(self) -> int:
        return int(self._rows["offset"][0])

    def listed(self) -> list[tuple[int, int, int]]:
        """Returns the offset, the code and the value of each command."""
        return list(self._rows.tolist())

    def _named(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._by_name:
            rows = self._rows[self._rows["code"] == code_of(name)]
            self._by_name[name] = rows["offset"].astype(np.int64), rows["value"]
        return self._by_name[name]

    def offsets(self, *names: str) -> list[int]:
        """Returns where the commands with these names are, in order."""
        return sorted(offset for name in names for offset in self._named(name)[0].tolist())

    def work(self) -> list[int]:
        """Returns where the kernels and DMAs are, as opposed to register writes and waits."""
        return self.offsets(*WORK)

    def register(self, name: str, offset: int) -> int | None:
        """Returns what was last written to a register before ``offset``, if anything was."""
        offsets, values = self._named(name)
        written = int(np.searchsorted(offsets, offset))
        return int(values[written - 1]) if written else None

    def registers(self, name: str, offsets: Sequence[int]) -> np.ndarray:
        """Returns the value of a register at each of these offsets. It starts as zero."""
        written_at, values = self._named(name)
        return np.append(0, values.astype(np.int64))[np.searchsorted(written_at, offsets)]

    def accesses(self) -> np.ndarray:
        """Returns the memory of every kernel and DMA, as if no branch were taken.

        Each record has the ``offset`` of its command, a ``region``, whether it ``writes``, and a
        ``start`` and ``end`` that enclose all its bytes.

        Raises:
            ExecutionError: The stream has an operation that the emulator refuses.
        """
        return _rows(library().torch_ethosu_decode_accesses, self.data, _ACCESS)

    def missing_waits(self) -> dict[int, bytes]:
        """Returns, by offset, the waits without which a kernel or DMA could race with another.

        Raises:
            ExecutionError: As for ``accesses``, or a kernel overwrites its own weights.
        """
        waits: dict[int, bytes] = {}
        rows = _rows(library().torch_ethosu_find_missing_waits, self.data, _COMMAND)
        for offset, code, value in rows.tolist():
            waits[offset] = waits.get(offset, b"") + encode_code(code, value)
        return waits

    def weight_hashes(self, constants: bytes | bytearray, channels: int) -> list[int]:
        """Returns a hash of the weights of each of the convolutions' ``channels`` output channels.

        Raises:
            ExecutionError: The weights are not in region 0, which is ``constants``, or are corrupt.
        """
        hashes, count = np.empty(channels, np.uint64), ctypes.c_size_t()
        region = buffer(np.frombuffer(constants, np.uint8))
        hash_weights = library().torch_ethosu_hash_weights
        check(hash_weights(self.data, len(self.data), region, hashes.ctypes.data, channels, count))
        return list(hashes[: count.value].tolist())

    def action(self, offset: int) -> bytes:
        """Returns the one word of the action at ``offset``."""
        return self.data[offset : offset + _WORD]

    def replaced(self, actions: Mapping[int, bytes]) -> bytes:
        """Returns the container with other commands in place of the actions at these offsets."""
        first, data = self.first_offset, bytearray(self.data)
        for offset, value in zip(*(x.tolist() for x in self._named("BRANCH")), strict=True):
            target = first + (value & 0xFFFFFFFF)
            moved = sum(len(new) - _WORD for at, new in actions.items() if at < target)
            data[offset : offset + 2 * _WORD] = encode("BRANCH", value + moved)
        done, pieces = first, list[bytes | bytearray]()
        for offset in sorted(actions):
            pieces += [data[done:offset], actions[offset]]
            done = offset + _WORD
        return self.with_body(b"".join([*pieces, data[done:]]))

    def with_body(self, body: bytes) -> bytes:
        """Returns the container with these commands in place of all its own."""
        first = self.first_offset
        added = first + len(body) - len(self.data)
        header = np.frombuffer(self.data[:first], "<u4").tolist()
        if self.data.startswith(b"COP2"):
            header[2] += added  # the length of all entries,
            header[5] += added  # and of the one that ends with the commands
        else:
            words = (header[-1] >> 16 | (header[-1] & 0xFF00) << 8) + added // _WORD
            if words > _MOST_COP1_WORDS:
                raise ValueError(f"{words} words of commands do not fit a COP1 container")
            header[-1] = header[-1] & 0xFF | words >> 16 << 8 | (words & 0xFFFF) << 16
        return np.array(header, "<u4").tobytes() + body
