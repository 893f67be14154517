"""Builds the graph that Vela compiles in place of one whose MATMULs run as convolutions.

    rescale(matmul(a, b))  ->  stream = pack(b);  concat(conv(a[i], zeros) for each batch entry i)

``patch.py`` then gives each convolution its stream in place of the zeros. Vela does not know that
the convolutions read the stream. So that it writes the stream first and keeps it until after them,
one-byte operators read the stream, the product and the stream again. Their concat is an extra, last
output, which Vela schedules first and operand by operand.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torch_ethosu.backends.stream.packing import Matrices, stream_halves, summed
from torch_ethosu.passes.ir import DType, Graph, Origin, Value, build, coming_from, ops
from torch_ethosu.passes.ir.target import (
    BRICK_CHANNELS,
    MAX_PART_KERNEL_CHANNELS,
    MAX_SLICE_WEIGHTS,
    WEIGHT_INPUT_BLOCK,
    Target,
)
from torch_ethosu.passes.optimize.rewrite import substitute
from torch_ethosu.passes.optimize.unify_shapes import one_shape_for_all_readers
from torch_ethosu.passes.vela_workarounds import apply_workarounds


class Convolution(NamedTuple):
    """The sizes of a 1x1 convolution, on which Vela's choice of a block depth depends."""

    rows: int
    inputs: int
    columns: int
    dtype: DType

    def alone(self) -> Graph:
        """Returns a graph of nothing but such a convolution."""
        x = ops.INPUT(shape=(1, 1, self.rows, self.inputs), dtype=DType.INT8)
        total = build.accumulate(x, np.zeros((self.columns, 1, 1, self.inputs), np.int8))
        return Graph((x,), (build.rescale(total, self.dtype, 0.5),))


@dataclass(eq=False)
class Piece:
    """As many columns of a product as one slice of weights holds."""

    product: Value
    start: int
    convolution: Convolution
    block_depth: int = 0
    #: For each core, the origin of the operator that writes the streams, and the bytes of one.
    streams: list[tuple[Origin, int]] = field(default_factory=list)
    #: The origin of each batch entry's convolution.
    origins: list[Origin] = field(default_factory=list)


def _output_stage(product: Value, readers: Mapping[Value, list[Value | None]]) -> Value | None:
    """Returns the RESCALE that the product's convolutions can apply themselves, if any."""
    reader, *others = readers[product]
    fuses = reader and not others and reader.op is ops.RESCALE and len(reader.shift) == 1
    return reader if fuses else None


def pieces_of(graph: Graph) -> list[Piece]:
    """Returns the pieces of every MATMUL that is marked ``as_convolution``, in order."""
    readers, pieces = graph.readers(), []
    for product in readers:
        if product.op is not ops.MATMUL or not product.as_convolution:
            continue
        (_, rows, columns), inputs = product.shape, product.inputs[0].shape[2]
        if inputs <= MAX_PART_KERNEL_CHANNELS:
            inputs = BRICK_CHANNELS
        padded = math.ceil(inputs / WEIGHT_INPUT_BLOCK) * WEIGHT_INPUT_BLOCK
        bricks = math.ceil(columns / BRICK_CHANNELS)
        count = math.ceil(bricks / (MAX_SLICE_WEIGHTS // padded // BRICK_CHANNELS))
        width = math.ceil(bricks / count) * BRICK_CHANNELS
        dtype = (_output_stage(product, readers) or product).dtype
        pieces += [
            Piece(product, start, Convolution(rows, inputs, min(width, columns - start), dtype))
            for start in range(0, columns, width)
        ]
    return pieces


class _Lowering:
    """Replaces products by their pieces, and collects the operators that order the work."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.ordering: list[Value] = []
        self._origins = 0

    def _new_origin(self, product: Value) -> Origin:
        """Returns the product's origin, with a node name by which its commands can be found."""
        self._origins += 1
        origin = product.origin or Origin("", "matmul")
        return origin._replace(node=f"{origin.node}#{self._origins}")

    def _read(self, x: Value, low: int) -> None:
        """Reads one element of ``x``. Two reads of one value must differ in ``low``.

        The CLAMP must write straight into the concat: Vela would schedule a copy after the others.
        """
        corner = ops.SLICE(x, start=(0,) * x.rank, shape=(1,) * x.rank)
        self.ordering.append(ops.CLAMP(build.rescale(corner, DType.INT8), low=low, high=0))

    def _streams(self, piece: Piece, matrices: Matrices) -> list[Value]:
        columns = matrices.columns(piece.start, piece.convolution.columns)
        streams, piece.streams = [], []
        for halves in stream_halves(columns, piece.block_depth, self.target):
            with coming_from(origin := self._new_origin(piece.product)):
                streams.append(summed(halves))
            piece.streams.append((origin, streams[-1].size // piece.product.shape[0]))
        return streams

    def _convolutions(self, piece: Piece, a: Value, stage: Mapping[str, object]) -> list[Value]:
        _, inputs, columns, _ = piece.convolution
        zeros = np.zeros((columns, 1, 1, inputs), np.int8)
        piece.origins, results = [self._new_origin(piece.product) for _ in range(a.shape[1])], []
        for index, origin in enumerate(piece.origins):
            rows = build.narrow(a, 1, index, 1)
            with coming_from(origin):
                total = build.accumulate(rows, zeros, input_zp=piece.product.a_zp)
                results.append(ops.RESCALE(total, **stage))
        return results

    def lower(self, product: Value, stage: Value | None, pieces: list[Piece]) -> Value:
        """Returns what replaces the product, or its RESCALE ``stage`` if it has one."""
        a, matrices = build.with_rank(product.inputs[0], 4), Matrices.of(product.inputs[1])
        a = build.pad_axis(a, 3, 0, pieces[0].convolution.inputs - a.shape[3], product.a_zp)
        unit = {"dtype": DType.INT32, "multiplier": (1 << 30,), "shift": (30,)}
        streams = [stream for piece in pieces for stream in self._streams(piece, matrices)]
        by_piece = [
            self._convolutions(piece, a, stage.attrs if stage else unit) for piece in pieces
        ]
        result = build.concat([build.concat(row, 3) for row in zip(*by_piece, strict=True)], 1)
        for x in (*streams, result):
            self._read(x, low=-1)
        for x in streams:
            self._read(x, low=-2)
        return build.reshape(result, product.shape)


def stand_in_graph(graph: Graph, pieces: list[Piece], target: Target) -> Graph:
    """Returns the graph for Vela, which has one more output, and fills in the pieces' origins.

    The pieces must have their block depths.
    """
    readers, lowering = graph.readers(), _Lowering(target)
    by_result: dict[Value, list[Piece]] = {}
    for piece in pieces:
        result = _output_stage(piece.product, readers) or piece.product
        by_result.setdefault(result, []).append(piece)

    def replaced(old: Value, new: Value) -> Value:
        if old not in by_result:
            return new
        product, stage = (new, None) if new.op is ops.MATMUL else (new.inputs[0], new)
        with coming_from(product.origin):
            return lowering.lower(product, stage, by_result[old])

    lowered = substitute(graph, replaced)
    # One output for all: each output lives to the end, and slows Vela's allocator.
    whole = Graph(lowered.inputs, (*lowered.outputs, build.concat(lowering.ordering, 3)))
    return apply_workarounds(one_shape_for_all_readers(whole, target), target)
