"""Convolutions of any rank, grouping and direction, as plain and depthwise 2-D ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx.nodes import arguments, aten
from torch_ethosu.passes.ir import Value, build
from torch_ethosu.passes.legalize.registry import Context, expands, is_constant, limits, lowers
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, constant, side_by_side
from torch_ethosu.passes.legalize.weighted import convolve

Ints = Sequence[int]
Pads = list[tuple[int, int]]
# The NPU multiplies this many input channels at once, so smaller groups are merged with zeros.
_CHANNELS_AT_ONCE = 16
_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
_CONVOLUTIONS = [
    form
    for conv in (aten.conv1d, aten.conv2d, aten.conv3d)
    for form in (conv.default, conv.padding)
]


def _block_diagonal(weights: Tensor, groups: int) -> Tensor:
    outputs, inputs = len(weights) // groups, weights.shape[-1]
    merged = weights.new_zeros(*weights.shape[:-1], inputs * groups)
    for group in range(groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        merged[rows, ..., group * inputs : (group + 1) * inputs] = weights[rows]
    return merged


def _grouped(x: Real, weights: Const, bias: np.ndarray, groups: int, **window: Any) -> Real:
    """NHWC input, and [out, height, width, in / groups] weights."""
    outputs, inputs = weights.shape[0] // groups, weights.shape[3]
    if groups == 1 or inputs == outputs == 1:
        return convolve(x, weights, bias, depthwise=groups > 1, **window)
    if inputs == 1 and groups > _CHANNELS_AT_ONCE:  # a depth multiplier
        repeated = x.materialized().take(3, np.repeat(np.arange(groups), outputs))
        return convolve(repeated, weights, bias, depthwise=True, **window)
    source, together, parts = x.materialized(), max(1, _CHANNELS_AT_ONCE // inputs), []
    for first in range(0, groups, together):
        count = min(together, groups - first)
        kernel = weights.narrow(0, first * outputs, count * outputs)
        kernel = kernel.through(lambda tensor, count=count: _block_diagonal(tensor, count))  # type: ignore[misc]
        offsets = bias[first * outputs : (first + count) * outputs]
        parts.append(
            convolve(source.narrow(3, first * inputs, count * inputs), kernel, offsets, **window)
        )
    return side_by_side(parts, 3)


def _stack_depth(
    x: Quantized, taps: int, pad: tuple[int, int], stride: int, gap: int, groups: int
) -> Real:
    """[N, D, H, W, C] to [N * D', H, W, C * taps], each group's taps next to each other."""

    def move(codes: Value) -> Value:
        codes = build.pad_axis(codes, 1, *pad, x.qparams.zero_point)
        starts = np.arange(0, codes.shape[1] - (taps - 1) * gap, stride)
        stacked = build.concat([build.take(codes, 1, starts + tap * gap) for tap in range(taps)], 4)
        order = np.arange(stacked.shape[4]).reshape(taps, groups, -1).transpose(1, 0, 2)
        return build.take(build.reshape(stacked, (-1, *stacked.shape[2:])), 3, order)

    return x.moved(move)


def _channels_last(
    x: Real, weights: Const, bias: np.ndarray, groups: int, pads: Pads, stride: Ints, dilation: Ints
) -> Real:
    """[N, ..., C] with one to three spatial axes, and [out, ..., in / groups] weights."""
    batch, outputs = x.shape[0], weights.shape[0]
    if x.rank == 3:  # along the width, where the NPU is nearly twice as quick
        image = x.reshape((batch, 1, *x.shape[1:]))
        kernel = weights.reshape((outputs, 1, *weights.shape[1:]))
        result = _channels_last(
            image, kernel, bias, groups, [(0, 0), *pads], [1, *stride], [1, *dilation]
        )
        return result.reshape((batch, *result.shape[2:]))
    if x.rank == 5:
        image = _stack_depth(
            x.materialized(), weights.shape[1], pads[0], stride[0], dilation[0], groups
        )
        kernel = weights.permute((0, 2, 3, 1, 4)).reshape((outputs, *weights.shape[2:4], -1))
        result = _channels_last(image, kernel, bias, groups, pads[1:], stride[1:], dilation[1:])
        return result.reshape((batch, result.shape[0] // batch, *result.shape[1:]))
    pad = []
    for axis, (before, after) in enumerate(pads):
        # TOSA wants the last window to end where the padded input does.
        span = (
            x.shape[axis + 1] + before + after - (weights.shape[axis + 1] - 1) * dilation[axis] - 1
        )
        after -= span % stride[axis]
        x = x.narrow(axis + 1, max(-before, 0), x.shape[axis + 1] + min(before, 0) + min(after, 0))
        pad += [max(before, 0), max(after, 0)]
    return _grouped(x, weights, bias, groups, pad=pad, stride=stride, dilation=dilation)


def each_axis(numbers: Ints, rank: int) -> list[int]:
    return list(numbers) * (rank // len(numbers))


def _to_channels_last(x: Real, weights: Const) -> Real:
    batched = x.reshape((1,) * (weights.rank - x.rank) + x.shape)
    return batched.permute((0, *range(2, batched.rank), 1))


def _to_channels_first(x: Real) -> Real:
    return x.permute((0, x.rank - 1, *range(1, x.rank - 1)))


def _bias(bias: Real | None, channels: int) -> np.ndarray:
    return np.zeros(channels) if bias is None else constant(bias, "bias").data


def _pads(padding: Ints | str, kernel: Ints, dilation: Ints) -> Pads:
    if not isinstance(padding, str):
        return [(amount, amount) for amount in each_axis(padding, len(kernel))]
    totals = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


@lowers(*_CONVOLUTIONS, weights=lambda _: {1: 0})
def conv(
    _: Context,
    x: Real,
    weight: Real,
    bias: Real | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Real:
    weights = constant(weight, "weights")
    rank = weights.rank - 2
    stride, dilation = each_axis(stride, rank), each_axis(dilation, rank)
    pads = _pads(padding, weights.shape[2:], dilation)
    kernel = weights.permute((0, *range(2, weights.rank), 1))
    offsets = _bias(bias, weights.shape[0])
    image = _to_channels_last(x, weights)
    return _to_channels_first(
        _channels_last(image, kernel, offsets, groups, pads, stride, dilation)
    )


def _phase(
    weights: Tensor, axis: int, phase: int, stride: int, pad: int, gap: int
) -> tuple[Tensor, int]:
    """The kernel that gives outputs ``phase, phase + stride, ...``, and the padding before it."""
    reads = {
        (phase + pad - tap * gap) // stride: tap
        for tap in range(weights.shape[axis])
        if (phase + pad - tap * gap) % stride == 0
    }
    first, last = min(reads, default=0), max(reads, default=0)
    kernel = weights.new_zeros(build.replaced(weights.shape, axis, last - first + 1))
    for offset, tap in reads.items():
        kernel.select(axis, offset - first).copy_(weights.select(axis, tap))
    return kernel, -first


def _transposed_weights(node: Node) -> dict[int, int]:
    """With groups, no axis of the weights is the output's channels, so one scale serves all."""
    args = arguments(node)
    if len(args) == 9:  # aten.convolution
        return {1: 0} if not args[6] else {1: 1 if args[8] == 1 else -1}
    return {1: 1 if args[6] == 1 else -1}


@lowers(*_TRANSPOSED, weights=_transposed_weights)
def conv_transpose(
    b: Context,
    x: Real,
    weight: Real,
    bias: Real | None,
    stride: Ints,
    padding: Ints,
    _: Ints,
    groups: int,
    dilation: Ints,
) -> Real:
    """One ordinary convolution for each phase of the stride, so no zeros are inserted."""
    weights = constant(weight, "weights")
    rank = weights.rank - 2
    stride, padding, dilation = (each_axis(each, rank) for each in (stride, padding, dilation))
    kernel = weights.reshape((groups, -1, *weights.shape[1:])).permute(
        (0, 2, *range(3, rank + 3), 1)
    )
    kernel = kernel.reshape((-1, *kernel.shape[2:]))
    source, sizes = _to_channels_last(x, weights).materialized(), b.shape[-rank:]
    counts = [math.ceil(size / step) for size, step in zip(sizes, stride, strict=True)]

    def phases(kernel: Const, pads: Pads) -> Real:
        if (axis := len(pads)) == rank:
            ones = [1] * rank
            return _channels_last(
                source, kernel, _bias(bias, kernel.shape[0]), groups, pads, ones, ones
            )
        parts = []
        for phase in range(stride[axis]):
            where = (axis + 1, phase, stride[axis], padding[axis], dilation[axis])
            part = kernel.through(lambda tensor, where=where: _phase(tensor, *where)[0])  # type: ignore[misc]
            before = _phase(kernel.tensor, *where)[1]
            after = counts[axis] + part.shape[axis + 1] - 1 - before - source.shape[axis + 1]
            parts.append(phases(part, [*pads, (before, after)]))
        return side_by_side(parts, axis + 2)

    # Each join is on the axis after its own, so the bytes are already in the result's order.
    grown = [count * step for count, step in zip(counts, stride, strict=True)]
    result = phases(kernel, []).reshape((source.shape[0], *grown, kernel.shape[0]))
    for axis, size in enumerate(sizes):
        result = result.narrow(axis + 1, 0, size)
    return _to_channels_first(result)


@lowers(aten.convolution, weights=_transposed_weights)
def convolution(b: Context, x: Real, weight: Real, bias: Real | None, *rest: Any) -> Real:
    stride, padding, dilation, transposed, extra, groups = rest
    if transposed:
        return conv_transpose(b, x, weight, bias, stride, padding, extra, groups, dilation)
    return conv(b, x, weight, bias, stride, padding, dilation, groups)


def _columns(x: Tensor, kernel: Ints, dilation: Ints, pads: Pads, stride: Ints) -> Tensor:
    """[..., *spatial] to [..., taps, *windows]."""
    rank, outer = len(kernel), x.shape[: -len(kernel)]
    if any(amounts := [amount for pair in reversed(pads) for amount in pair]):
        x = torch.nn.functional.pad(x, amounts)
    counts = []
    for axis, taps, gap, step in zip(range(-rank, 0), kernel, dilation, stride, strict=True):
        starts = torch.arange(0, x.shape[axis] - (taps - 1) * gap, step, device=x.device)
        offsets = torch.arange(taps, device=x.device)[:, None] * gap
        x = x.index_select(axis, (offsets + starts).flatten())
        counts.append(len(starts))
    for axis in range(1, rank):  # each axis's taps move in front of the windows before them
        x = x.reshape(
            -1,
            math.prod(counts[:axis]),
            kernel[axis],
            math.prod(kernel[axis + 1 :]) * math.prod(counts[axis:]),
        )
        x = x.transpose(1, 2)
    return x.reshape(*outer, math.prod(kernel), *counts)


@expands(aten.im2col)
def im2col(x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    columns = _columns(x, kernel, dilation, [(amount, amount) for amount in padding], stride)
    return columns.flatten(-2).flatten(-3, -2)


@expands(*_CONVOLUTIONS)
def conv_of_tensors(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Weights that are computed at run time make it a matrix product."""
    if is_constant(weight) and is_constant(bias):
        return NotImplemented
    (stride, padding, dilation, groups), rank = options, weight.dim() - 2
    if is_constant(weight):
        result = getattr(aten, f"conv{rank}d")(x, weight, None, *options)
    else:
        stride, dilation = each_axis(stride, rank), each_axis(dilation, rank)
        pads = _pads(padding, weight.shape[2:], dilation)
        columns = _columns(x, weight.shape[2:], dilation, pads, stride)
        sizes, rows = columns.shape[-rank:], weight.flatten(1).unflatten(0, (groups, -1))
        product = rows @ columns.reshape(-1, groups, rows.shape[2], sizes.numel())
        result = product.reshape(*x.shape[: -rank - 1], len(weight), *sizes)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


limits("constant weights", *_TRANSPOSED)
