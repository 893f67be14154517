"""The cost by which the compiler compares command streams: Vela's estimate, with corrections."""

from __future__ import annotations

from torch_ethosu.backends.vela.run import Stream
from torch_ethosu.passes.ir.target import (
    CYCLES_TO_START_OPERATION,
    MICROBLOCK_CHANNELS,
    U55_TRANSPOSE_MAC_CYCLES,
    Target,
)
from torch_ethosu.runtime import EmulatorUnavailable
from torch_ethosu.runtime.commands import Commands


def _narrow_transposes(stream: Stream) -> tuple[int, int]:
    """Returns the pools that transpose less than a microblock of channels, and their pixels.

    They are read from the commands, as Vela also makes them of transposes that leave the last axis
    in place but have a batch, and for MATMULs and reductions.
    """
    try:
        commands = Commands(stream.commands)
    except EmulatorUnavailable:  # which the self-check reports
        return 0, 0
    pools = commands.offsets("POOL")
    height, width, depth, stride_y, stride_x = (
        commands.registers(f"OFM_{name}", pools)
        for name in ("HEIGHT_M1", "WIDTH_M1", "DEPTH_M1", "STRIDE_Y", "STRIDE_X")
    )
    narrow = (depth + 1 < MICROBLOCK_CHANNELS) & (stride_x > stride_y)
    return int(narrow.sum()), int(((height + 1) * (width + 1))[narrow].sum())


def corrected_cycles(stream: Stream, target: Target) -> float:
    """Returns the stream's cycles plus the costs that Vela leaves out. Reports do not add them.

    Vela charges nothing for starting an operation. It charges a U55 transpose by its bytes,
    although that can run as thousands of pools which use one channel in eight.
    """
    cycles: float = stream.cycles + CYCLES_TO_START_OPERATION * stream.operations
    if not target.has_native_transpose:
        pools, pixels = _narrow_transposes(stream)
        cycles += (
            pools * CYCLES_TO_START_OPERATION + pixels * U55_TRANSPOSE_MAC_CYCLES / target.macs
        )
    return cycles
