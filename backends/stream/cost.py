"""The cost by which the compiler compares command streams: Vela's estimate, with corrections."""

from __future__ import annotations

from torch_ethosu.backends.vela.run import Stream
from torch_ethosu.passes.ir import Graph, Value, ops
from torch_ethosu.passes.ir.target import (
    CYCLES_TO_START_OPERATION,
    U55_TRANSPOSE_MAC_CYCLES,
    Target,
)
from torch_ethosu.passes.optimize.shuffle import Shuffle


def _moves_innermost_axis(transpose: Value) -> bool:
    shuffle = Shuffle.keeping(transpose.inputs[0].shape).transposed(transpose.perm)
    return shuffle is None or shuffle.moves_innermost


def corrected_cycles(stream: Stream, graph: Graph, target: Target) -> float:
    """Returns Vela's cycles plus the costs that it leaves out. Reports give Vela's own figure.

    Vela charges nothing for starting an operation. It charges a U55 transpose by its bytes,
    although that runs as pools which use one channel in eight.
    """
    cycles: float = stream.cycles + CYCLES_TO_START_OPERATION * stream.operations
    if not target.has_native_transpose:
        for value in graph.values():
            if value.op is ops.TRANSPOSE and _moves_innermost_axis(value):
                cycles += value.size * U55_TRANSPOSE_MAC_CYCLES / target.macs
    return cycles
