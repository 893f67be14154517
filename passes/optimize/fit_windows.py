"""Rewrites the strides and dilations that the NPU lacks. Vela would run them pixel by pixel."""

from __future__ import annotations

import math

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import (
    MAX_DILATION,
    MAX_KERNEL_AREA,
    MAX_KERNEL_HEIGHT,
    MAX_STRIDE,
)
from torch_ethosu.passes.optimize.predicates import WINDOWS, convolution_of, kernel_of
from torch_ethosu.passes.optimize.rewrite import Rules, Sweep

fit_windows = Rules()
_WORTHWHILE_ZEROS = 3  # a kernel filled out with zeros may have so many times the taps


def _kernel_axis(conv: Value, axis: int) -> int:
    """Returns the axis of the weights for spatial axis 0 (height) or 1 (width)."""
    return axis + (conv.op is ops.CONV2D)


def with_weights(conv: Value, x: Value, weights: np.ndarray, **changes: object) -> Value:
    """Returns the convolution on another input, with other weights and the same bias."""
    return conv.rebuilt(x, build.const(weights, DType.INT8), conv.inputs[2], **changes)


def with_dilation(conv: Value, axis: int, dilation: int) -> Value:
    """Returns an equal convolution with a smaller dilation, and zeros between its taps."""
    weights, at, gap = (
        conv.inputs[1].data,
        _kernel_axis(conv, axis),
        conv.dilation[axis] // dilation,
    )
    dense = np.zeros(build.replaced(weights.shape, at, (weights.shape[at] - 1) * gap + 1), np.int8)
    dense[(slice(None),) * at + (slice(None, None, gap),)] = weights
    return with_weights(
        conv, conv.inputs[0], dense, dilation=build.replaced(conv.dilation, axis, dilation)
    )


def stride_into_channels(conv: Value, axis: int) -> Value:
    """Returns an equal CONV2D with stride 1 along this axis, by space-to-depth.

    Its input has the old stride times as many channels.
    """
    conv = with_dilation(conv, axis, 1)
    x, weights, step = conv.inputs[0], conv.inputs[1].data, conv.stride[axis]
    lead, size = -conv.pad[2 * axis] % step, x.shape[axis + 1]
    amounts = [(0, 0)] * 4
    amounts[axis + 1] = (lead, -(lead + weights.shape[axis + 1]) % step)
    weights = np.pad(weights, amounts)
    taps, before = weights.shape[axis + 1] // step, (conv.pad[2 * axis] + lead) // step
    blocks = min(-(-size // step), conv.shape[axis + 1] + taps - 1 - before)
    x = build.pad_axis(x, axis + 1, 0, blocks * step - size, conv.input_zp)
    pad = (
        *conv.pad[: 2 * axis],
        before,
        conv.shape[axis + 1] + taps - 1 - before - blocks,
        *conv.pad[2 * axis + 2 :],
    )

    def into_channels(t: Value) -> Value:
        split = build.reshape(t, build.replaced(t.shape, axis + 1, -1, step))
        moved = build.move_axis(split, axis + 2, 3)
        return build.reshape(moved, (*moved.shape[:3], -1))

    kernel = into_channels(build.const(weights, DType.INT8)).data
    return with_weights(
        conv, into_channels(x), kernel, pad=pad, stride=build.replaced(conv.stride, axis, 1)
    )


def _windows_as_rows(v: Value, conv: Value) -> Value:
    """Returns an equal depthwise convolution whose every window is copied to one row."""
    kernel, x = kernel_of(conv), conv.inputs[0]
    for axis in range(2):
        x = build.pad_axis(x, axis + 1, conv.pad[2 * axis], conv.pad[2 * axis + 1], conv.input_zp)
        starts = np.arange(conv.shape[axis + 1]) * conv.stride[axis]
        x = build.take(x, axis + 1, starts[:, None] + np.arange(kernel[axis]) * conv.dilation[axis])
    split = build.reshape(x, (-1, kernel[0], conv.shape[2], kernel[1], x.shape[3]))
    rows = build.reshape(
        build.transpose(split, (0, 2, 1, 3, 4)), (1, -1, math.prod(kernel), x.shape[3])
    )
    weights = conv.inputs[1].data.reshape(1, -1, *conv.inputs[1].shape[2:])
    plain = with_weights(conv, rows, weights, pad=(0,) * 4, stride=(1, 1), dilation=(1, 1))
    return build.reshape(v.rebuilt(plain), v.shape)


def _dilated_row(v: Value, conv: Value) -> Value:
    """Returns an equal convolution without dilation, for an input of one row.

    With dilation d, [1, 1, L, C] is read as [1, L / d, d, C], where the taps are neighbouring rows.
    """
    x, gap, taps = conv.inputs[0], conv.dilation[1], kernel_of(conv)[1]
    before, extra = divmod(conv.pad[2], gap)
    rows, outputs = -(-(x.shape[2] + extra) // gap), -(-conv.shape[2] // gap)
    rows = min(rows, outputs + taps - 1 - before)
    x = build.pad_axis(x, 2, extra, rows * gap - extra - x.shape[2], conv.input_zp)
    weights = conv.inputs[1].data.swapaxes(*(_kernel_axis(conv, axis) for axis in range(2)))
    pad = (before, outputs + taps - 1 - before - rows, 0, 0)
    image = build.reshape(x, (x.shape[0], rows, gap, -1))
    result = v.rebuilt(with_weights(conv, image, weights, pad=pad, dilation=(1, 1)))
    return build.narrow(
        build.reshape(result, (x.shape[0], 1, outputs * gap, -1)), 2, 0, conv.shape[2]
    )


def _dilated_image(v: Value, conv: Value) -> Value:
    """Returns an equal convolution without dilation, by space-to-batch.

    Each phase of the dilation is an image of its own, and they are stacked into one tall image.
    """
    x, (dy, dx), kernel = conv.inputs[0], conv.dilation, kernel_of(conv)
    rows, columns = (-(-conv.shape[a + 1] // conv.dilation[a]) + kernel[a] - 1 for a in range(2))
    for axis, length in ((1, rows * dy), (2, columns * dx)):
        before = conv.pad[2 * axis - 2]
        x = build.pad_axis(x, axis, before, length - before - x.shape[axis], conv.input_zp)
    phases = build.transpose(
        build.reshape(x, (x.shape[0], rows, dy, columns, dx, -1)), (0, 2, 4, 1, 3, 5)
    )
    tall = build.reshape(phases, (1, -1, columns, x.shape[3]))
    result = v.rebuilt(
        conv.rebuilt(tall, *conv.inputs[1:], pad=(0, kernel[0] - 1, 0, 0), dilation=(1, 1))
    )
    result = build.transpose(
        build.reshape(result, (x.shape[0], dy, dx, rows, -1, v.shape[3])), (0, 3, 1, 4, 2, 5)
    )
    result = build.reshape(result, (x.shape[0], rows * dy, -1, v.shape[3]))
    return ops.SLICE(result, start=(0,) * 4, shape=v.shape)


@fit_windows.on(*WINDOWS)
def drop_unused_steps(v: Value, _: Sweep) -> Value | None:
    """Sets to 1 a stride that has one output, and a dilation that has one tap."""
    changes = {
        "stride": tuple(s if n > 1 else 1 for s, n in zip(v.stride, v.shape[1:3], strict=True))
    }
    if "dilation" in v.attrs:
        changes["dilation"] = tuple(
            d if k > 1 else 1 for d, k in zip(v.dilation, kernel_of(v), strict=True)
        )
    return (
        v.rebuilt(**changes) if any(v.attrs[key] != new for key, new in changes.items()) else None
    )


@fit_windows.on(ops.RESCALE)
def merge_batch_into_rows(v: Value, _: Sweep) -> Value | None:
    """Merges the batch into the height, if the kernel has one row.

        conv(x: [N, H, W, C]) -> reshape(conv(reshape(x, [1, N * H, W, C])))

    Vela would run each batch entry on its own, and read the weights each time.
    """
    conv = convolution_of(v)
    if (
        conv is None
        or conv.shape[0] == 1
        or kernel_of(conv)[0] > 1
        or conv.stride[0] > 1
        or any(conv.pad[:2])
    ):
        return None
    if conv.dilation[1] > MAX_DILATION:
        return None
    rows = build.reshape(conv.inputs[0], (1, -1, *conv.inputs[0].shape[2:]))
    return build.reshape(v.rebuilt(conv.rebuilt(rows, *conv.inputs[1:])), v.shape)


@fit_windows.on(ops.RESCALE)
def shorten_strides(v: Value, _: Sweep) -> Value | None:
    """Removes a stride that is too long for the NPU.

    conv(x, stride=4)      -> conv(space_to_depth(x))
    depthwise(x, stride=4) -> depthwise(one row for each window)
    """
    conv = convolution_of(v)
    if conv is None or max(conv.stride) <= MAX_STRIDE:
        return None
    if conv.op is ops.DEPTHWISE_CONV2D:
        return _windows_as_rows(v, conv) if math.prod(kernel_of(conv)) <= MAX_KERNEL_AREA else None
    return v.rebuilt(stride_into_channels(conv, int(conv.stride[1] > MAX_STRIDE)))


@fit_windows.on(ops.RESCALE)
def shorten_dilations(v: Value, _: Sweep) -> Value | None:
    """Removes a dilation that is too long for the NPU.

    conv(x, dilation=4, stride=2) -> take(conv(x, dilation=4))
    conv(x, dilation=4)           -> conv(x, dilation=2), with zeros between the taps
    conv(x, dilation=4)           -> batch_to_space(conv(space_to_batch(x)))
    """
    conv = convolution_of(v)
    if conv is None or max(conv.dilation) <= MAX_DILATION:
        return None
    if conv.stride != (1, 1):
        dense = v.rebuilt(conv.rebuilt(stride=(1, 1)))
        for axis, step in enumerate(conv.stride, 1):
            dense = build.take(dense, axis, np.arange(v.shape[axis]) * step)
        return dense
    if (
        conv.inputs[0].shape[1] == conv.shape[1] == kernel_of(conv)[0] == 1
        and kernel_of(conv)[1] <= MAX_KERNEL_HEIGHT
    ):
        return _dilated_row(v, conv)
    filled = conv
    for axis, gap in enumerate(conv.dilation):
        filled = with_dilation(filled, axis, 2 - gap % 2)
    few_zeros = filled.inputs[1].size <= _WORTHWHILE_ZEROS * conv.inputs[1].size
    return v.rebuilt(filled) if few_zeros else _dilated_image(v, conv)
