"""Gives the convolutions of a stand-in graph the weight streams that the NPU has written.

Each such CONV command becomes:

    KERNEL_WAIT 0             the stream is written, and the last convolution is done with the copy
    DMA_START; DMA_WAIT 0     copy the stream to a buffer at the end of the arena
    CONV                      with that buffer as its weights
                              and the registers go back to Vela's values

Vela itself waits in this way before a DMA reads a kernel's result, and before a kernel reads
weights that a DMA has fetched. It never lets a kernel read another's result as weights directly.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from torch_ethosu.backends.stream.stand_in import Piece
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import CONSTANTS_REGION, SCRATCH_REGION, Layer, Stream
from torch_ethosu.passes.ir import Origin, Value
from torch_ethosu.passes.ir.target import (
    BRICK_CHANNELS,
    CYCLES_TO_START_OPERATION,
    WEIGHT_INPUT_BLOCK,
)
from torch_ethosu.runtime.commands import Commands, encode

_ALIGNMENT = 16
_SCALE_RECORD_BYTES = 10
_PART_KERNEL_FIRST = 1 << 2  # in KERNEL_STRIDE: the other order of weights
_CORES = ("", "1")  # as in WEIGHT_BASE and WEIGHT1_BASE


class Unpatchable(Exception):
    """Vela's commands for some pieces are not of the form that the patch relies on."""

    def __init__(self, reasons: dict[Piece, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.reasons = reasons


class _Refused(Exception):
    """One piece fails a check."""


def _require(condition: object, otherwise: str) -> None:
    if not condition:
        raise _Refused(otherwise)


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _setting(registers: Mapping[str, int]) -> bytes:
    return b"".join(encode(name, value) for name, value in registers.items())


class Patch:
    """The changes to one stream. ``sources`` are the values behind its TOSA operators."""

    def __init__(self, stream: Stream, sources: Sequence[Value | None], config: VelaConfig) -> None:
        self._stream, self._config = stream, config
        self._commands = Commands(stream.commands)
        self._origins = [source.origin if source else None for source in sources]
        self._kernels: dict[Origin | None, list[int]] = defaultdict(list)
        for offset, index in stream.kernels:
            self._kernels[self._origin(index)].append(self._commands.first_offset + offset)
        accesses = self._commands.accesses()
        self._writes = accesses[accesses["writes"] != 0]
        self._convolutions = set(self._commands.offsets("CONV"))
        self._dmas = self._commands.offsets("DMA_START")
        self._buffer, self._buffer_size = _aligned(stream.scratch), 0
        self._constants = bytearray(stream.weights)
        self._scale_tables: dict[bytes, int] = {}
        self._edits: dict[int, bytes] = {}
        #: By convolution: the bytes that its DMAs copy, their number, and the bytes that it reads.
        self._traffic: dict[Origin | None, tuple[int, int, int]] = {}

    def _origin(self, index: int) -> Origin | None:
        return self._origins[index] if 0 <= index < len(self._origins) else None

    def _register(self, name: str, offset: int) -> int:
        return self._commands.register(name, offset) or 0

    def _size(self, name: str, offset: int) -> int:
        return self._register(f"{name}_M1", offset) + 1

    def _cuts(self, origin: Origin) -> list[int]:
        """Returns the CONV commands of one convolution. Vela may cut it along its columns."""
        return [offset for offset in self._kernels[origin] if offset in self._convolutions]

    def block_depth(self, piece: Piece) -> int:
        """Returns the block depth for which the piece's streams have to be ordered."""
        cuts = self._cuts(piece.origins[0])
        depth = self._size("OFM_BLK_DEPTH", cuts[0]) if cuts else piece.block_depth
        return piece.block_depth if _same_order(piece, depth) else depth

    def _locate(self, origin: Origin, size: int, last_read: int) -> tuple[int, int, int]:
        """Returns the region and address of a tensor of streams, and the command that ends it."""
        kernels = self._kernels[origin]
        own = np.isin(self._writes["offset"], kernels)
        parts = np.sort(self._writes[own], order="start")
        _require(len(parts), "Vela has no command that writes the weight stream")
        region, start, end = int(parts["region"][0]), int(parts["start"][0]), parts["end"][-1]
        _require(
            (parts["region"] == region).all()
            and (parts["start"][1:] == parts["end"][:-1]).all()
            and (end - start, start % _ALIGNMENT) == (size, 0)
            and all(self._size("OFM_DEPTH", at) == BRICK_CHANNELS for at in kernels),
            "Vela does not store the weight stream in one run of bytes",
        )
        others = self._writes[~own]
        meanwhile = (others["offset"] > kernels[0]) & (others["offset"] < last_read)
        overlap = (others["region"] == region) & (others["start"] < end) & (others["end"] > start)
        _require(not (meanwhile & overlap).any(), "Vela reuses the weight stream's memory too soon")
        return region, start, kernels[-1]

    def _scale_record(self, offset: int) -> bytes:
        """Returns the bias, multiplier and shift of the first channel of the CONV at ``offset``."""
        region, address = (self._register(x, offset) for x in ("SCALE_REGION", "SCALE_BASE"))
        for dma in reversed(self._dmas):
            if region == CONSTANTS_REGION:
                break
            inside = address - self._register("DMA0_DST", dma)
            fetches = dma < offset and self._register("DMA0_DST_REGION", dma) == region
            if fetches and 0 <= inside < self._register("DMA0_LEN", dma):
                region = self._register("DMA0_SRC_REGION", dma)
                address = self._register("DMA0_SRC", dma) + inside
        _require(region == CONSTANTS_REGION, "its scales do not come from the constants")
        return self._stream.weights[address : address + _SCALE_RECORD_BYTES]

    def _uncut(self, piece: Piece, cuts: list[int]) -> dict[str, int]:
        """Returns the registers with which the first cut computes all columns, and drops the rest.

        Vela cuts a convolution to fetch its weights in parts. A stream cannot be read in parts.
        """
        columns, cores = piece.convolution.columns, self._config.target.cores
        table = self._scale_record(cuts[0]) * math.ceil(columns / cores)
        table = table.ljust(_aligned(len(table)), b"\0")
        if table not in self._scale_tables:
            self._constants += bytes(-len(self._constants) % _ALIGNMENT)
            self._scale_tables[table] = len(self._constants)
            self._constants += table
        registers = {"OFM_DEPTH_M1": columns - 1, "SCALE_REGION": CONSTANTS_REGION}
        for core in _CORES[:cores]:
            registers[f"SCALE{core}_BASE"] = self._scale_tables[table]
            registers[f"SCALE{core}_LENGTH"] = len(table)
        self._edits |= dict.fromkeys(cuts[1:], b"")
        return registers

    def _check(self, piece: Piece, cuts: list[int]) -> None:
        rows, inputs, columns, _ = piece.convolution
        shapes = {
            tuple(self._size(name, at) for name in ("OFM_HEIGHT", "OFM_WIDTH", "IFM_DEPTH"))
            for at in cuts
        }
        _require(
            shapes == {(1, rows, inputs)}
            and sum(self._size("OFM_DEPTH", at) for at in cuts) == columns
            and set(self._writes_between(cuts[0], cuts[-1])) <= {*cuts, *self._dmas},
            "Vela splits the convolution other than by its columns",
        )
        _require(
            not self._register("KERNEL_STRIDE", cuts[0]) & _PART_KERNEL_FIRST
            and _same_order(piece, self._size("OFM_BLK_DEPTH", cuts[0])),
            "Vela chose another order of weights",
        )

    def _writes_between(self, first: int, last: int) -> list[int]:
        offsets = self._writes["offset"]
        return list(offsets[(offsets >= first) & (offsets <= last)].tolist())

    def _redirect(self, piece: Piece, origin: Origin, streams: list[tuple[int, int, int]]) -> None:
        """Replaces one convolution. Each core has a stream, given by region, address and length."""
        offset, *later_cuts = cuts = self._cuts(origin)
        code, changed, used = encode("KERNEL_WAIT"), {}, 0
        weights = {"WEIGHT_REGION": SCRATCH_REGION}
        for core, (region, address, length) in zip(_CORES, streams, strict=False):
            copy = {"DMA0_SRC_REGION": region, "DMA0_SRC": address, "DMA0_LEN": length}
            copy |= {"DMA0_DST_REGION": SCRATCH_REGION, "DMA0_DST": self._buffer + used}
            code += _setting(copy) + encode("DMA_START")
            weights |= {f"WEIGHT{core}_BASE": self._buffer + used, f"WEIGHT{core}_LENGTH": length}
            changed, used = copy, used + length
        weights |= self._uncut(piece, cuts) if later_cuts else {}
        code += encode("DMA_WAIT") + _setting(weights) + self._commands.action(offset)
        if later_cuts:  # Vela's next waits count on these kernels
            code += encode("KERNEL_WAIT")
        # Vela leaves out the writes that, to its knowledge, change nothing.
        before = {name: self._commands.register(name, offset) for name in changed | weights}
        self._edits[offset] = code + _setting({k: v for k, v in before.items() if v is not None})
        self._buffer_size = max(self._buffer_size, used)
        blocks = math.ceil(piece.convolution.rows / self._size("OFM_BLK_WIDTH", offset))
        self._traffic[origin] = (used, len(streams), used * blocks)

    def _add(self, piece: Piece) -> None:
        by_batch = [self._cuts(origin) for origin in piece.origins]
        for cuts in by_batch:
            self._check(piece, cuts)
        starts = [cuts[0] for cuts in by_batch]
        tensors = []
        for origin, length in piece.streams:
            region, address, written = self._locate(origin, length * len(starts), max(starts))
            _require(written < min(starts), "Vela writes the weight stream after it is needed")
            tensors.append((region, address, length))
        for index, origin in enumerate(piece.origins):
            self._redirect(piece, origin, [(r, at + index * n, n) for r, at, n in tensors])

    def _with_added_cycles(self, layer: Layer) -> Layer:
        """Adds the waits, the copy and the reading of real weights to a convolution's estimate."""
        traffic = self._traffic.get(self._origin(layer.tosa_index))
        if not traffic or layer.operator != "Conv2D":
            return layer
        copied, dmas, read = traffic
        memory = self._config.memory_of("arena")
        bandwidth = self._config.bytes_per_cycle(memory)
        busy = layer.memory_cycles.get(memory, 0) + math.ceil(read / bandwidth)
        copying = math.ceil(2 * copied / bandwidth) + dmas * self._config.latency(memory)
        waiting = (1 + dmas) * CYCLES_TO_START_OPERATION
        return layer._replace(
            cycles=max(layer.cycles, busy) + copying + waiting,
            memory_cycles=layer.memory_cycles | {memory: busy + copying},
        )

    def apply(self, pieces: Sequence[Piece]) -> Stream:
        """Returns the patched stream, without the stand-in graph's last output.

        Raises:
            Unpatchable: A check fails for some of the pieces.
        """
        reasons = {}
        for piece in pieces:
            try:
                self._add(piece)
            except _Refused as refusal:
                reasons[piece] = str(refusal)
        if reasons:
            raise Unpatchable(reasons)
        stream = self._stream
        layers = [self._with_added_cycles(layer) for layer in stream.layers]
        added = sum(x.cycles for x in layers) - sum(x.cycles for x in stream.layers)
        return replace(
            stream,
            commands=self._commands.replaced(self._edits),
            weights=bytes(self._constants),
            scratch=self._buffer + self._buffer_size,
            outputs=stream.outputs[:-1],
            cycles=stream.cycles + added,
            layers=layers,
            kernels=(),
        )


def _same_order(piece: Piece, block_depth: int) -> bool:
    """Returns whether the piece's streams are also in the order of this block depth."""
    _, inputs, columns, _ = piece.convolution
    same_blocks = min(block_depth, columns) == min(piece.block_depth, columns)
    return same_blocks or inputs <= WEIGHT_INPUT_BLOCK
