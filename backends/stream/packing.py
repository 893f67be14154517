"""Builds the operators with which the NPU writes an int8 matrix as a weight stream.

The stream is one raw slice: a header of 36 bits, eight bits for each weight, and ones up to a
multiple of 16 bytes. That is, byte for byte, what Vela writes for weights that do not compress.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import BRICK_CHANNELS, WEIGHT_INPUT_BLOCK, Target
from torch_ethosu.passes.optimize.shuffle import shuffle_of
from torch_ethosu.passes.vela_workarounds.fusion_model import copy

#: The input channels that are adjacent in a stream. With the output channels of one microblock
#: they make a tile.
_TILE_INPUTS = 8
_TILES_PER_INPUT_BLOCK = WEIGHT_INPUT_BLOCK // _TILE_INPUTS
_WEIGHTS = np.maximum(np.arange(-128, 128), -127)
#: The eight bits of each int8 weight: its magnitude, then its sign. Vela writes zero as negative.
_ENCODED = (2 * np.abs(_WEIGHTS) + (_WEIGHTS <= 0)).astype(np.uint8)


class Matrices(NamedTuple):
    """Second operands: ``[1, batch, N, K]`` if ``by_column``, else ``[1, batch, K, N]``."""

    value: Value
    by_column: bool

    @staticmethod
    def of(operand: Value) -> Matrices:
        """Returns a MATMUL's second operand in the layout that needs no transpose of bytes."""
        batch, depth, columns = operand.shape
        inner = operand.inputs[0] if operand.op is ops.RESHAPE else operand
        by_column = bool(inner.attrs.get("pinned"))
        x = build.reshape(inner.inputs[0], (batch, columns, depth)) if by_column else operand
        source, shuffle, _ = shuffle_of(x)
        other = shuffle.transposed((0, 2, 1)) if shuffle.moves_innermost else None
        if other and not other.moves_innermost:
            x, by_column = other.apply(source), not by_column
        return Matrices(build.with_rank(x, 4), by_column)

    @property
    def column_axis(self) -> int:
        return 2 if self.by_column else 3

    @property
    def depth_axis(self) -> int:
        return 3 if self.by_column else 2

    def columns(self, start: int, count: int) -> Matrices:
        return self._replace(value=build.narrow(self.value, self.column_axis, start, count))


def slice_header(count: int) -> bytes:
    """Returns the header of a raw slice of ``count`` weights. It ends half way through a byte."""
    no_zero_runs, raw, new_palette, entry_width = 6, 7 << 18, 1 << 22, (8 - 2) << 33
    return (no_zero_runs | (count - 1) << 3 | raw | new_palette | entry_width).to_bytes(5, "little")


def _swapped(x: Value, outer: int, inner: int) -> Value:
    """Transposes ``[outer, inner, rest]`` to ``[inner, outer, rest]``, which is one operation.

    With any axis before these, Vela would run it as pools of one channel.
    """
    if 1 in (outer, inner):
        return x
    return ops.TRANSPOSE(build.reshape(x, (1, outer, inner, -1)), perm=(0, 2, 1, 3))


def _padded(x: Value, axis: int, multiple: int) -> Value:
    return build.pad_axis(x, axis, 0, -x.shape[axis] % multiple)


def _tile_kernel(by_column: bool, core: int, target: Target) -> np.ndarray:
    """Returns the weights, zeros and ones, that gather one core's tile from the rows of planes."""
    outputs, cores = target.microblock_depth, target.cores
    kernel = np.zeros((outputs, _TILE_INPUTS, outputs * cores, _TILE_INPUTS), np.int8)
    output, channel = np.indices(kernel.shape[:2])
    kernel[output, channel, output * cores + core, channel] = 1
    kernel = kernel if by_column else kernel.swapaxes(2, 3)
    return kernel.reshape(-1, kernel.shape[2], 1, kernel.shape[3])


def _in_weight_order(matrices: Matrices, block_depth: int, target: Target) -> list[list[Value]]:
    """Returns each core's weights in the order of its stream, as parts ``[1, 1, batch, bytes]``.

    The order is, outermost first: blocks of columns, blocks of 32 inputs, groups of columns, tiles.
    A group has one microblock of columns for each core, and the cores take its columns in turn.
    """
    group = target.microblock_depth * target.cores
    columns = matrices.value.shape[matrices.column_axis]
    x = _padded(matrices.value, matrices.column_axis, group)
    x = _padded(x, matrices.depth_axis, WEIGHT_INPUT_BLOCK)
    batch, groups = x.shape[1], x.shape[matrices.column_axis] // group
    tiles_per_group = batch * x.shape[matrices.depth_axis] // _TILE_INPUTS
    # Core 1 has nothing in a last group of one column, and its stream then leaves that group out.
    groups_of = [math.ceil((columns - core) / group) for core in range(target.cores)]
    kernels = [_tile_kernel(matrices.by_column, core, target) for core in range(target.cores)]
    _, height, _, width = kernels[0].shape

    def part(tiles: Value) -> Value:
        return build.reshape(tiles, (1, 1, batch, -1))

    if matrices.by_column and x.shape[3] == WEIGHT_INPUT_BLOCK and min(groups_of) == groups:
        # With one block of inputs, the tiles are in order already.
        planes = build.reshape(_swapped(x, batch * groups, group), (1, height, -1, width))
        return [[part(build.exact_convolution(planes, kernel))] for kernel in kernels]

    # Plane i holds row i of every tile, by group, then batch, then input channel.
    if matrices.by_column:
        planes = _swapped(_swapped(x, batch, groups * group), groups, group)
    else:
        planes = _swapped(x, tiles_per_group, _TILE_INPUTS * groups)
    planes = build.reshape(planes, (1, height, -1, width))
    groups_per_block = math.ceil(block_depth / group)

    def block(first: int, count: int, kernel: np.ndarray) -> Value:
        rows = build.narrow(planes, 2, first * tiles_per_group, count * tiles_per_group)
        tiles = build.exact_convolution(rows, kernel)
        return part(_swapped(tiles, count, tiles_per_group // _TILES_PER_INPUT_BLOCK))

    return [
        [
            block(first, min(groups_per_block, end - first), kernel)
            for first in range(0, end, groups_per_block)
        ]
        for end, kernel in zip(groups_of, kernels, strict=True)
        if end
    ]


def _looked_up(part: Value, table: np.ndarray) -> Value:
    """A lone TABLE is a pool, which takes columns in pairs. One after a copy is elementwise."""
    return ops.TABLE(copy(part) if part.shape[2] % 2 else part, table=table.view(np.int8))


def _halves(parts: list[Value]) -> Value:
    """Returns the low and the high four bits of each byte of the streams, in their places.

    After the header, each weight straddles two bytes.
    """
    batch, count = parts[0].shape[2], sum(part.shape[3] for part in parts)

    def fixed(data: bytes) -> Value:
        return build.const(np.tile(np.frombuffer(data, np.int8), (1, 1, batch, 1)), DType.INT8)

    row = [
        fixed(slice_header(count)),
        *(_looked_up(part, _ENCODED >> 4) for part in parts),
        fixed(bytes(11 + 4)),  # the low halves end, and the high ones start
        *(_looked_up(part, _ENCODED << 4) for part in parts),
        fixed(b"\xf0" + b"\xff" * 11),
    ]
    # With 16 channels, both of Vela's layouts are the same bytes.
    return build.reshape(build.concat(row, 3), (1, 2 * batch, -1, BRICK_CHANNELS))


def stream_halves(matrices: Matrices, block_depth: int, target: Target) -> list[Value]:
    """Returns, for each core, what ``summed`` turns into its weight streams, one for each matrix.

    The streams are for a depth-first 1x1 convolution with this block depth. An element of -128
    becomes the weight -127.
    """
    return [_halves(parts) for parts in _in_weight_order(matrices, block_depth, target)]


def summed(halves: Value) -> Value:
    """Adds the halves of each byte. A depthwise convolution does that quicker than an ADD."""
    ones = np.ones((2, 1, BRICK_CHANNELS, 1), np.int8)
    return build.exact_convolution(halves, ones, ops.DEPTHWISE_CONV2D, stride=(2, 1))
