"""Convolutions of any rank, grouping and direction, as plain and depthwise 2-D ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx.nodes import arguments, aten
from torch_ethosu.passes.ir import Value, build
from torch_ethosu.passes.ir.target import BRICK_CHANNELS
from torch_ethosu.passes.legalize.registry import Context, expands, is_constant, limits, lowers
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, concatenated, constant
from torch_ethosu.passes.legalize.weighted import convolve

Ints = Sequence[int]
Pads = list[tuple[int, int]]
_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
CONVOLUTIONS = [
    form
    for conv in (aten.conv1d, aten.conv2d, aten.conv3d)
    for form in (conv.default, conv.padding)
]


def _block_diagonal(weights: Tensor, groups: int) -> Tensor:
    """Returns grouped weights as the weights of one group, with zeros between the groups."""
    outputs, inputs = len(weights) // groups, weights.shape[-1]
    merged = weights.new_zeros(*weights.shape[:-1], inputs * groups)
    for group in range(groups):
        rows = slice(group * outputs, (group + 1) * outputs)
        merged[rows, ..., group * inputs : (group + 1) * inputs] = weights[rows]
    return merged


def _grouped(x: Real, weights: Const, bias: np.ndarray, groups: int, **window: Any) -> Real:
    """Builds a 2-D convolution of NHWC input with [out, height, width, in / groups] weights.

    Groups become a concat of convolutions. Small groups are merged, to fill the input channels that
    the NPU multiplies at once.
    """
    outputs, inputs = weights.shape[0] // groups, weights.shape[3]
    if groups == 1 or inputs == outputs == 1:
        return convolve(x, weights, bias, depthwise=groups > 1, **window)
    if inputs == 1 and groups > BRICK_CHANNELS:  # a depth multiplier
        repeated = x.materialized().take(3, np.repeat(np.arange(groups), outputs))
        return convolve(repeated, weights, bias, depthwise=True, **window)
    source, together, parts = x.materialized(), max(1, BRICK_CHANNELS // inputs), []
    for first in range(0, groups, together):
        count = min(together, groups - first)
        kernel = weights.narrow(0, first * outputs, count * outputs)
        kernel = kernel.transformed(functools.partial(_block_diagonal, groups=count))
        offsets = bias[first * outputs : (first + count) * outputs]
        parts.append(
            convolve(source.narrow(3, first * inputs, count * inputs), kernel, offsets, **window)
        )
    return concatenated(parts, 3)


def _stack_depth(
    x: Quantized, taps: int, pad: tuple[int, int], stride: int, spacing: int, groups: int
) -> Real:
    """Rearranges [N, D, H, W, C] to [N * D', H, W, C * taps], with each group's taps together."""

    def rearrange(value: Value) -> Value:
        value = build.pad_axis(value, 1, *pad, x.qparams.zero_point)
        starts = np.arange(0, value.shape[1] - (taps - 1) * spacing, stride)
        stacked = build.concat(
            [build.take(value, 1, starts + tap * spacing) for tap in range(taps)], 4
        )
        order = np.arange(stacked.shape[4]).reshape(taps, groups, -1).transpose(1, 0, 2)
        return build.take(build.reshape(stacked, (-1, *stacked.shape[2:])), 3, order)

    return x.rearranged(rearrange)


def _channels_last(
    x: Real, weights: Const, bias: np.ndarray, groups: int, pads: Pads, stride: Ints, dilation: Ints
) -> Real:
    """Builds a convolution of [N, ..., C] input with [out, ..., in / groups] weights.

    One or three spatial axes are reduced to two.
    """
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
    """Returns one number for each axis, repeating a single one as PyTorch does."""
    return list(numbers) * (rank // len(numbers))


def _to_channels_last(x: Real, weights: Const) -> Real:
    batched = x.reshape((1,) * (weights.rank - x.rank) + x.shape)
    return batched.permute((0, *range(2, batched.rank), 1))


def _to_channels_first(x: Real) -> Real:
    return x.permute((0, x.rank - 1, *range(1, x.rank - 1)))


def _bias(bias: Real | None, channels: int) -> np.ndarray:
    return np.zeros(channels) if bias is None else constant(bias, "bias").data


def pads_of(padding: Ints | str, kernel: Ints, dilation: Ints) -> Pads:
    """Returns the padding before and after each spatial axis."""
    if not isinstance(padding, str):
        return [(amount, amount) for amount in each_axis(padding, len(kernel))]
    if padding != "same":
        return [(0, 0)] * len(kernel)
    totals = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


@lowers(*CONVOLUTIONS, weights=lambda _: {1: 0})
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
    """Lowers a convolution with constant weights to CONV2D or DEPTHWISE_CONV2D in NHWC."""
    weights = constant(weight, "weights")
    rank = weights.rank - 2
    stride, dilation = each_axis(stride, rank), each_axis(dilation, rank)
    pads = pads_of(padding, weights.shape[2:], dilation)
    kernel = weights.permute((0, *range(2, weights.rank), 1))
    offsets = _bias(bias, weights.shape[0])
    image = _to_channels_last(x, weights)
    return _to_channels_first(
        _channels_last(image, kernel, offsets, groups, pads, stride, dilation)
    )


def _phase(
    weights: Tensor, axis: int, phase: int, stride: int, pad: int, spacing: int
) -> tuple[Tensor, int]:
    """Returns the kernel for outputs ``phase, phase + stride, ...``, and the padding before it."""
    reads = {
        (phase + pad - tap * spacing) // stride: tap
        for tap in range(weights.shape[axis])
        if (phase + pad - tap * spacing) % stride == 0
    }
    first, last = min(reads, default=0), max(reads, default=0)
    kernel = weights.new_zeros(build.replaced(weights.shape, axis, last - first + 1))
    for offset, tap in reads.items():
        kernel.select(axis, offset - first).copy_(weights.select(axis, tap))
    return kernel, -first


def _transposed_weights(node: Node) -> dict[int, int]:
    """Returns the output-channel axis of weights that may be transposed.

    With groups, no axis of transposed weights is the output's channels: -1 asks for one scale.
    """
    args = arguments(node)
    if len(args) == 9:  # aten.convolution
        return {1: 0} if not args[6] else {1: 1 if args[8] == 1 else -1}
    return {1: 1 if args[6] == 1 else -1}


@lowers(*_TRANSPOSED, weights=_transposed_weights)
def conv_transpose(
    context: Context,
    x: Real,
    weight: Real,
    bias: Real | None,
    stride: Ints,
    padding: Ints,
    _: Ints,
    groups: int,
    dilation: Ints,
) -> Real:
    """Lowers a transposed convolution to one ordinary convolution for each phase of the stride.

    Their results are interleaved, so no zeros are inserted into the input.
    """
    weights = constant(weight, "weights")
    rank = weights.rank - 2
    stride, padding, dilation = (each_axis(each, rank) for each in (stride, padding, dilation))
    kernel = weights.reshape((groups, -1, *weights.shape[1:])).permute(
        (0, 2, *range(3, rank + 3), 1)
    )
    kernel = kernel.reshape((-1, *kernel.shape[2:]))
    source, sizes = _to_channels_last(x, weights).materialized(), context.shape[-rank:]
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
            part = kernel.transformed(lambda tensor, where=where: _phase(tensor, *where)[0])  # type: ignore[misc]
            before = _phase(kernel.tensor, *where)[1]
            after = counts[axis] + part.shape[axis + 1] - 1 - before - source.shape[axis + 1]
            parts.append(phases(part, [*pads, (before, after)]))
        return concatenated(parts, axis + 2)

    # Each concat is on the axis after its own, so the bytes are already in the result's order.
    grown = [count * step for count, step in zip(counts, stride, strict=True)]
    result = phases(kernel, []).reshape((source.shape[0], *grown, kernel.shape[0]))
    for axis, size in enumerate(sizes):
        result = result.narrow(axis + 1, 0, size)
    return _to_channels_first(result)


@lowers(aten.convolution, weights=_transposed_weights)
def convolution(context: Context, x: Real, weight: Real, bias: Real | None, *rest: Any) -> Real:
    """Lowers the general form as ``conv`` or ``conv_transpose``."""
    stride, padding, dilation, transposed, extra, groups = rest
    if transposed:
        return conv_transpose(context, x, weight, bias, stride, padding, extra, groups, dilation)
    return conv(context, x, weight, bias, stride, padding, dilation, groups)


def _columns(x: Tensor, kernel: Ints, dilation: Ints, pads: Pads, stride: Ints) -> Tensor:
    """Gathers the taps of every window: [..., *spatial] becomes [..., taps, *windows]."""
    rank, outer = len(kernel), x.shape[: -len(kernel)]
    if any(amounts := [amount for pair in reversed(pads) for amount in pair]):
        x = torch.nn.functional.pad(x, amounts)
    counts = []
    for axis, taps, spacing, step in zip(range(-rank, 0), kernel, dilation, stride, strict=True):
        starts = torch.arange(0, x.shape[axis] - (taps - 1) * spacing, step, device=x.device)
        offsets = torch.arange(taps, device=x.device)[:, None] * spacing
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
    """Decomposes ``unfold`` of an image into padding and constant indexing."""
    columns = _columns(x, kernel, dilation, [(amount, amount) for amount in padding], stride)
    return columns.flatten(-2).flatten(-3, -2)


def as_product(
    x: Tensor, weight: Tensor, stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> Tensor:
    """Returns a convolution as the matrix product of its weights and its windows."""
    rank = weight.dim() - 2
    stride, dilation = each_axis(stride, rank), each_axis(dilation, rank)
    pads = pads_of(padding, weight.shape[2:], dilation)
    columns = _columns(x, weight.shape[2:], dilation, pads, stride)
    sizes, rows = columns.shape[-rank:], weight.flatten(1).unflatten(0, (groups, -1))
    product = rows @ columns.reshape(-1, groups, rows.shape[2], sizes.numel())
    return product.reshape(*x.shape[: -rank - 1], len(weight), *sizes)


def as_ordinary_convolution(
    x: Tensor, weight: Tensor, stride: Ints, padding: Ints, extra: Ints, groups: int, dilation: Ints
) -> tuple[Tensor, Tensor]:
    """Returns the input and weights of the unpadded convolution that equals a transposed one."""
    rank = weight.dim() - 2
    options = (each_axis(each, rank) for each in (stride, padding, extra, dilation))
    for axis, step, pad, more, spacing in zip(range(-rank, 0), *options, strict=True):
        length, margin = x.shape[axis], (weight.shape[axis] - 1) * spacing - pad
        places = torch.arange(-margin, (length - 1) * step + 1 + margin + more, device=x.device)
        is_zero = (places < 0) | (places % step != 0) | (places >= length * step)
        with_zero = torch.nn.functional.pad(x, [0, 0] * (-1 - axis) + [0, 1])
        x = with_zero.index_select(axis, torch.where(is_zero, length, places // step))
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return x, weight.flip(list(range(2, weight.dim())))


@expands(*CONVOLUTIONS)
def conv_of_tensors(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """Decomposes a convolution with run-time weights into a matrix product.

    A run-time bias becomes a separate addition.
    """
    if is_constant(weight) and is_constant(bias):
        return NotImplemented
    rank = weight.dim() - 2
    if is_constant(weight):
        result = getattr(aten, f"conv{rank}d")(x, weight, None, *options)
    else:
        result = as_product(x, weight, *options)
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


limits("constant weights", *_TRANSPOSED)
