"""Keeps Vela's tensor allocator from a search that takes minutes on a large graph.

The allocator first gives each tensor the lowest address that is free. Unless the arena is then
exactly as large as the most that is ever live, it tries at least 5,000 other orders, each of which
visits every pair of tensors that are live together. Vela has no flag that limits this, and its
other allocator reuses no memory at all.

So a first run, with that other allocator, lists the live ranges, and the first placement is worked
out from them. If it has gaps, the graph gets a spare input that fills the arena up to that size::

    spare = INPUT()             # live only for the first operation
    SLICE(spare, one element)   # the last output, which Vela schedules first

The first placement is then the best possible, and Vela stops. The payload lists neither tensor.
"""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import LiveRange, VelaError
from torch_ethosu.passes.ir import DType, Graph, Value, ops
from torch_ethosu.passes.optimize.rewrite import substitute

#: With more pairs of tensors that are live together, the search takes 15 seconds or more.
MAX_PAIRS = 20_000
#: The spare input is made of rows of this many bytes.
_ROW = 256
_MAX_ROWS = 1 << 15

_RunVela = Callable[[Graph, VelaConfig], Compiled]
#: The size of each graph's spare input, by Vela's arguments.
_known: weakref.WeakKeyDictionary[Graph, dict[object, int]] = weakref.WeakKeyDictionary()


def live_pairs(graph: Graph) -> int:
    """Estimates the number of pairs of tensors that are live at the same time."""

    def waits_for(reader: Value | None, stored: Value) -> bool:
        # Vela can copy an operand into a concat as soon as it is computed.
        return reader is None or reader.op is not ops.CONCAT or stored.op is ops.INPUT

    unread = Counter[Value]()
    # Views, and accumulators that are fused into their readers, read their operands' memory.
    behind: dict[Value, set[Value]] = {}
    pairs = 0
    for v, readers in graph.readers().items():
        is_fused = v.dtype.bits > 16 and v.op is not ops.INPUT
        if is_fused or v.op in (ops.RESHAPE, ops.SLICE, ops.CONST):
            behind[v] = {stored for x in v.inputs for stored in behind[x]}
        else:
            pairs += len(unread)
            behind[v] = {v}
        for stored in behind[v]:
            unread[stored] += sum(waits_for(reader, stored) for reader in readers)
        read = [stored for x in v.inputs for stored in behind[x] if waits_for(v, stored)]
        unread.subtract(read)
        for stored in {*read, *behind[v]}:
            if not unread[stored]:
                del unread[stored]
    return pairs


def is_slow_to_allocate(graph: Graph, config: VelaConfig) -> bool:
    """Returns whether Vela's search would take long, and ``with_headroom`` can prevent it."""
    if config.has_dedicated_sram or "tensor-allocator" in config.options:
        return False
    # Subgraphs are allocated apart, and a convolved product has tensors that the graph lacks.
    for v in graph.values():
        if v.op in (ops.COND_IF, ops.WHILE_LOOP) or (v.op is ops.MATMUL and v.as_convolution):
            return False
    return live_pairs(graph) > MAX_PAIRS


def first_placement(ranges: Sequence[LiveRange], first: Container[int] = ()) -> tuple[int, int]:
    """Returns the size of the arena before Vela's search, and the most bytes that are ever live.

    Tensors are placed by the most that is live beside them, and then by the length of their lives.
    Those with the indices in ``first`` go before the others.
    """
    starts, ends, sizes = np.array(ranges, np.int64).T
    changes = np.zeros(ends.max() + 2, np.int64)
    np.add.at(changes, starts, sizes)
    np.subtract.at(changes, ends + 1, sizes)
    live = changes.cumsum()

    def priority(index: int) -> tuple[float, ...]:
        start, end, size = ranges[index]
        crowding = math.inf if index in first else live[start : end + 1].max()
        return -crowding, start - end, start, -size

    addresses = np.full(len(ranges), -1)
    for index in sorted(range(len(ranges)), key=priority):
        start, end, size = ranges[index]
        (near,) = ((addresses >= 0) & (starts <= end) & (ends >= start)).nonzero()
        near = near[addresses[near].argsort()]
        free = np.maximum.accumulate(np.append(0, addresses[near] + sizes[near]))
        addresses[index] = free[np.append(addresses[near] - free[:-1] >= size, True).argmax()]
    return int((addresses + sizes).max()), int(live.max())


def _with_spare_input(graph: Graph, size: int) -> Graph:
    """Returns the graph with a last input of at least this size, which a last output reads."""
    width = _ROW * math.ceil(size / _ROW / _MAX_ROWS)
    spare = ops.INPUT(shape=(1, 1, math.ceil(size / width), width), dtype=DType.INT8)
    element = ops.SLICE(spare, start=(0,) * 4, shape=(1,) * 4)
    return Graph((*graph.inputs, spare), (*graph.outputs, element))


def _with_cheap_weights(graph: Graph) -> Graph:
    """Returns the graph with zeros as its weights, which Vela encodes once for each shape."""
    zeros: dict[tuple[object, ...], Value] = {}

    def change(_: Value, v: Value) -> Value:
        if v.op is not ops.CONV2D or (weights := v.inputs[1]).op is not ops.CONST:
            return v
        if (key := (weights.shape, weights.dtype)) not in zeros:
            zeros[key] = weights.rebuilt(data=np.zeros_like(weights.data))
        return v.rebuilt(v.inputs[0], zeros[key], v.inputs[2])

    return substitute(graph, change)


def _spare_bytes(graph: Graph, config: VelaConfig) -> int:
    """Returns the size of the spare input that prevents the search, or 0 if none is needed."""
    if config.memory_of("const") == "Sram":  # otherwise their buffers are in the arena
        graph = _with_cheap_weights(graph)
    flatbuffer = tosa.serialize(_with_spare_input(graph, _ROW))
    ranges = vela.live_ranges(flatbuffer, config)
    # The spare input is the first tensor to die.
    spare = min(ranges, key=lambda each: (each.end, -each.size))
    ranges.remove(spare)
    size, least = first_placement(ranges)
    if size == least:
        return 0
    first = {index for index, each in enumerate(ranges) if each.start <= spare.end}
    size, _ = first_placement(ranges, first)
    return size - sum(ranges[index].size for index in first) + _ROW


def with_headroom(run_vela: _RunVela, graph: Graph, config: VelaConfig) -> Compiled:
    """Compiles a graph so that Vela keeps its first placement of the tensors."""
    # The choice of a weight decoder changes the arena only through buffers of weights.
    is_buffered = config.memory_of("const") != "Sram"
    options = {k: x for k, x in config.options.items() if is_buffered or k != "disable-fwd"}
    known, key = _known.setdefault(graph, {}), replace(config, options=options).core_arguments()
    if key not in known:
        try:
            known[key] = _spare_bytes(graph, config)
        except VelaError:  # the run below says why
            known[key] = 0
    if not known[key]:
        return run_vela(graph, config)
    compiled = run_vela(_with_spare_input(graph, known[key]), config)
    stream = compiled.stream
    assert stream is not None
    stream = replace(stream, inputs=stream.inputs[:-1], outputs=stream.outputs[:-1])
    return replace(compiled, graph=graph, stream=stream)
