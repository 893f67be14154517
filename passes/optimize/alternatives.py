"""Other ways to compute a value, which are quicker on some shapes and NPUs and slower on others.

A proposer takes a value, and returns None, or the operand that its alternatives start from and the
alternatives. The autotuner asks Vela for the cost of each, and keeps the cheapest.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from torch_ethosu.passes.ir import DType, Layout, Value, build, ops
from torch_ethosu.passes.ir.target import BRICK_CHANNELS, MAX_AXIS, MICROBLOCK_CHANNELS
from torch_ethosu.passes.optimize.channels import of_channels
from torch_ethosu.passes.optimize.fit_reductions import has_short_scale, largest_divisor
from torch_ethosu.passes.optimize.fit_windows import stride_into_channels, with_weights
from torch_ethosu.passes.optimize.predicates import (
    ACTIVATIONS,
    NARROW,
    convolution_of,
    is_per_channel,
    is_pointwise_convolution,
    is_widening,
    reshape_operand,
)
from torch_ethosu.passes.optimize.rewrite import Readers, inexact
from torch_ethosu.passes.optimize.shuffle import Shuffle, shuffle_of

Proposal = tuple[Value, list[Value]] | None
_LONGEST_PIECE = 96  # of a row that is summed in two steps
_FEW_SLICES = 4  # the most that may replace a transpose
_MOST_SCALES = 512  # each channel of a convolution takes ten bytes of flash
_FEW_PLANES = 8  # the longest axis that a convolution may transpose
_SHALLOW = 32  # the most input channels for which packing pixels can pay
_FAR_LARGER = 3
_MOST_HEADS = 16
_FEWEST_ROWS = 3  # whose maxima are worth taking at once


def _side_by_side(v: Value, conv: Value, count: int) -> Value:
    """Returns the convolution with ``count`` neighbouring outputs as the channels of one.

    It writes [H, W / count, count * C], which has the same bytes as [H, W, C].
    """
    weights, step = conv.inputs[1].data, conv.stride[1]
    shifted = [
        np.pad(weights, [(0, 0), (0, 0), (i * step, (count - 1 - i) * step), (0, 0)])
        for i in range(count)
    ]
    wide = conv.rebuilt(
        conv.inputs[0],
        build.const(np.concatenate(shifted), DType.INT8),
        build.const(np.tile(conv.inputs[2].data, count), conv.dtype),
        stride=(conv.stride[0], step * count),
    )
    scales = {key: v.attrs[key] * count for key in ("multiplier", "shift") if is_per_channel(v)}
    return build.reshape(v.rebuilt(stride_into_channels(wide, 1), **scales), v.shape)


def _on_gathered_rows(v: Value, conv: Value) -> Value:
    """Returns the convolution as two, of which the first only moves data.

    The first copies each window's rows into channels, one stride of rows at a time.
    """
    x, weights, step = conv.inputs[0], conv.inputs[1].data, conv.stride[0]
    lead = -conv.pad[0] % step
    weights = np.pad(weights, [(0, 0), (lead, -(lead + weights.shape[1]) % step), (0, 0), (0, 0)])
    taps, before, blocks = (
        weights.shape[1] // step,
        (conv.pad[0] + lead) // step,
        -(-x.shape[1] // step),
    )
    picks = np.eye(step * math.prod(weights.shape[2:])).reshape(-1, step, *weights.shape[2:])
    pad = (0, blocks * step - x.shape[1], *conv.pad[2:])
    total = build.accumulate(x, picks, pad=pad, stride=conv.stride, input_zp=conv.input_zp)
    rows = build.rescale(total, x.dtype, output_zp=conv.input_zp)
    pad = (before, v.shape[1] + taps - 1 - before - blocks, 0, 0)
    return v.rebuilt(
        with_weights(conv, rows, weights.reshape(len(weights), taps, 1, -1), pad=pad, stride=(1, 1))
    )


def _after_activation(v: Value, readers: Readers) -> Value:
    """Returns the activation that is the only reader of ``v``, or else ``v``."""
    (first, *others) = readers[v]
    return first if first is not None and first.op in ACTIVATIONS and not others else v


def pack_pixels_into_channels(v: Value, readers: Readers) -> Proposal:
    """Proposes to run a convolution over few channels on wider pixels.

    conv(x: [H, W, C]) -> reshape(conv(reshape(x, [H, W / n, n * C])))
    conv(x)            -> conv(gather_rows(x))
    """
    conv = convolution_of(v)
    if conv is None or conv.op is not ops.CONV2D or conv.dilation != (1, 1):
        return None
    x = conv.inputs[0]
    # With a second reader, a reshape is a copy, which only a far larger result makes up for.
    if x.shape[3] > _SHALLOW or (len(readers[x]) > 1 and v.size < _FAR_LARGER * x.size):
        return None
    chained = any(
        r and r.op.layout is not Layout.FIXED for r in readers[_after_activation(v, readers)]
    )
    counts = [
        n for n in (2, 4) if v.shape[2] % n == 0 and n * x.shape[3] <= 2 * _SHALLOW and not chained
    ]
    if conv.stride[1] > 1:  # moving the stride into the channels may be enough
        counts.insert(0, 1)
    options = [_side_by_side(v, conv, n) for n in counts]
    _, height, width, depth = conv.inputs[1].shape
    if min(height, width) > 1 and conv.stride[0] * width * depth <= BRICK_CHANNELS:
        options.append(_on_gathered_rows(v, conv))
    return x, options


def _interleaving(x: Value, planes: int, pixels: int) -> Value:
    """Transposes [planes, N] to [N, planes] by a convolution, ``pixels`` at a time."""
    weights = np.eye(pixels * planes).reshape(-1, pixels, planes).transpose(0, 2, 1)[:, :, None]
    return build.exact_convolution(build.reshape(x, (1, planes, -1, pixels)), weights)


def _separating(x: Value, planes: int, pixels: int) -> Value:
    """Transposes [N, planes] to [planes, N] by one convolution for each plane."""
    rows, picks = (
        build.reshape(x, (1, 1, -1, pixels * planes)),
        np.eye(pixels * planes)[:, None, None],
    )
    return build.concat(
        [build.exact_convolution(rows, picks[plane::planes]) for plane in range(planes)], 1
    )


def _by_rotations(x: Value, shuffle: Shuffle) -> Value:
    """Returns the shuffle as swaps of two blocks of axes, each in three dimensions."""
    order, wanted, inner = sorted(shuffle.factors, key=lambda f: -f[1]), list(shuffle.factors), 1
    while wanted:
        cut = order.index(wanted.pop()) + 1
        first, second = (math.prod(size for size, _ in part) for part in (order[:cut], order[cut:]))
        if second > 1:
            shape, perm = (
                ((1, first, second, inner), (0, 2, 1, 3))
                if inner > 1
                else ((1, 1, first, second), (0, 1, 3, 2))
            )
            x = ops.TRANSPOSE(build.reshape(x, shape), perm=perm, pinned=True)
        *order, (size, _) = order[cut:] + order[:cut]
        inner *= size
    return x


def _by_slices(x: Value, shuffle: Shuffle) -> list[Value]:
    """Returns the shuffle as a concat of slices in a list, which is empty if there is none.

    It applies to [outer, a, b, inner] -> [outer, b, a, inner] with a short a or b, as in a pixel
    shuffle.
    """
    factors = list(shuffle.factors)
    outer = factors.pop(0)[0] if math.prod(factors[0]) == x.size else 1
    inner = factors.pop()[0] if factors[-1][1] == 1 else 1
    if inner == 1 or len(factors) != 2 or min(size for size, _ in factors) > _FEW_SLICES:
        return []
    (b, _), (a, _) = factors
    shape, slice_axis, concat_axis = (
        ((1, outer, a, -1), 3, 2) if b < a else ((1, outer, -1, inner), 2, 3)
    )
    x, count = build.reshape(x, shape), min(a, b)
    width = x.shape[slice_axis] // count
    return [
        build.concat(
            [build.narrow(x, slice_axis, i * width, width) for i in range(count)], concat_axis
        )
    ]


def other_transposes(v: Value, readers: Readers) -> Proposal:
    """Proposes other forms of a chain of reshapes and transposes.

    transpose(x) -> transpose(transpose(x)), each in three dimensions
    transpose(x) -> concat(slice(x), ...)
    transpose(x) -> conv(x), with weights of 0 and 1
    transpose(x) -> transpose(reshape(x)), which Vela does not fuse into the producer
    """
    if v.op is not ops.TRANSPOSE or v.pinned:
        return None
    x, shuffle, chain = shuffle_of(v)
    if any(len(readers[move]) > 1 for move in chain[:-1]) or shuffle.is_reshape:
        return None
    options = [_by_rotations(x, shuffle), *_by_slices(x, shuffle)]
    if len(shuffle.factors) == 2 and v.dtype in NARROW:
        (columns, _), (rows, _) = shuffle.factors
        if (
            rows <= _FEW_PLANES
            and (pixels := largest_divisor(columns, BRICK_CHANNELS)) >= BRICK_CHANNELS // 4
        ):
            options.append(_interleaving(x, rows, pixels))
        if (
            columns <= _FEW_PLANES
            and (pixels := largest_divisor(rows, BRICK_CHANNELS)) >= BRICK_CHANNELS // 2
        ):
            options.append(_separating(x, columns, pixels))
        if (
            columns % BRICK_CHANNELS == 0 and columns > BRICK_CHANNELS
        ):  # behind a reshape, it is not fused
            split = build.reshape(x, (1, rows, -1, BRICK_CHANNELS))
            options.append(ops.TRANSPOSE(split, perm=(0, 2, 3, 1), pinned=True))
    # The U85 fuses a transpose into a convolution, for free or at great cost, so cost both at once.
    scaled = x.inputs[0] if x.op in ACTIVATIONS else x
    conv = convolution_of(scaled) if len(readers[x]) == len(readers[scaled]) == 1 else None
    return conv.inputs[0] if conv else x, [build.reshape(each, v.shape) for each in options]


def _swaps_heads(shuffle: Shuffle) -> tuple[int, int, int] | None:
    """Returns (a, b, depth) if the shuffle turns [b, a, depth] into [a, b, depth]."""
    if len(shuffle.factors) != 3:
        return None
    (a, a_stride), (b, _), (depth, depth_stride) = shuffle.factors
    return (a, b, depth) if (a_stride, depth_stride) == (depth, 1) else None


def heads_as_kernel_rows(v: Value, readers: Readers) -> Proposal:
    """Proposes that attention's output projection merge the heads itself.

    conv_1x1(merge_heads(x)) -> conv(x), with one kernel row for each head
    """
    conv = convolution_of(v)
    if conv is None or not is_pointwise_convolution(conv):
        return None
    x, shuffle, chain = shuffle_of(conv.inputs[0])
    sizes = _swaps_heads(shuffle)
    if not sizes or math.prod(sizes[1:]) != conv.inputs[0].shape[3] or sizes[1] > 4 * _MOST_HEADS:
        return None
    if any(len(readers[move]) > 1 for move in chain):
        return None
    rows, heads, depth = sizes
    tall = with_weights(
        conv,
        build.reshape(x, (1, heads, rows, depth)),
        conv.inputs[1].data.reshape(-1, heads, 1, depth),
    )
    return x, [build.reshape(v.rebuilt(tall), v.shape)]


def one_projection_for_each_head(v: Value, readers: Readers) -> Proposal:
    """Proposes one projection for each head, which leaves no transpose.

    split_heads(conv(x)) -> concat(conv(x), conv(x), ...)
    """
    projected, shuffle, chain = shuffle_of(v)
    sizes, conv = _swaps_heads(shuffle), convolution_of(projected)
    if v.op is not ops.TRANSPOSE or not sizes or not conv or not is_pointwise_convolution(conv):
        return None
    heads, rows, depth = sizes
    alone = all(len(readers[each]) == 1 for each in (projected, *chain[:-1]))
    if not alone or heads > _MOST_HEADS or conv.shape != (1, 1, rows, heads * depth):
        return None
    parts = [
        of_channels(projected, conv, conv.inputs[0], np.arange(depth) + head * depth)
        for head in range(heads)
    ]
    return conv.inputs[0], [build.reshape(build.concat(parts, 1), v.shape)]


def _as_image(x: Value) -> Value:
    return x if x.rank == 4 and x.shape[0] == 1 else build.reshape(x, (1, 1, -1, x.shape[-1]))


@inexact(steps=1, when=lambda v: v.inputs[0].dtype is DType.INT16)
def rescale_by_convolution(v: Value, readers: Readers) -> Proposal:
    """Proposes a convolution for a lone RESCALE, which Vela runs as a slower pool.

        rescale(x) -> depthwise_1x1(x)

    For int16 data the multiplier then has 15 bits.
    """
    x = v.inputs[0]
    if v.op is not ops.RESCALE or is_per_channel(v) or not {v.dtype, x.dtype} <= set(NARROW):
        return None
    if (
        v.input_unsigned
        or v.output_unsigned
        or v.double_round
        or not has_short_scale(v)
        or x.shape[-1] > _MOST_SCALES
    ):
        return None
    ones = np.ones((1, 1, x.shape[-1], 1))
    total = build.accumulate(_as_image(x), ones, ops.DEPTHWISE_CONV2D, input_zp=v.input_zp)
    return x, [
        build.reshape(build.rescale(total, v.dtype, build.factors(v), 0, v.output_zp), v.shape)
    ]


def sum_in_two_steps(v: Value, readers: Readers) -> Proposal:
    """Proposes to sum long rows in pieces, which the NPU does in parallel.

    sum(x: [rows, n * piece]) -> sum(sum(reshape(x, [rows, n, piece])))
    """
    if v.op is not ops.REDUCE_SUM or v.axis < v.rank - 1:
        return None
    (terms,) = v.inputs
    x = terms.inputs[0] if is_widening(terms) and not is_per_channel(terms) else terms
    rows, length = v.size, terms.shape[-1]
    piece = largest_divisor(length, _LONGEST_PIECE)
    if piece < BRICK_CHANNELS or piece == length or rows > MAX_AXIS:
        return None
    pieces = ops.REDUCE_SUM(reshape_operand(terms, (1, rows, length // piece, piece)), axis=3)
    total = ops.REDUCE_SUM(build.reshape(pieces, (1, 1, rows, -1)), axis=3)
    return x, [build.reshape(total, v.shape)]


def maxima_of_rows_in_channels(v: Value, _: Readers) -> Proposal:
    """Proposes to take the maxima of several short rows at once, one in each channel.

    max_pool(x: [rows, n, 1]) -> max_pool(conv(x): [rows / 8, n, 8]), where the conv transposes
    """
    if v.op is not ops.MAX_POOL2D or any(v.pad):
        return None
    x, rows, length = v.inputs[0], v.size, v.kernel[1]
    if x.shape != (1, rows, length, 1) or v.kernel[0] > 1 or length > BRICK_CHANNELS:
        return None
    count = largest_divisor(rows, MICROBLOCK_CHANNELS)
    if count < _FEWEST_ROWS or rows > MAX_AXIS:
        return None
    turn = np.eye(count * length).reshape(count, length, -1).swapaxes(0, 1)
    groups = build.reshape(x, (1, 1, -1, count * length))
    turned = build.exact_convolution(groups, turn.reshape(count * length, 1, 1, -1))
    maxima = ops.MAX_POOL2D(build.reshape(turned, (1, -1, length, count)), kernel=(1, length))
    return x, [build.reshape(maxima, v.shape)]


#: Each round is costed in one call to Vela, and sees the choices of the rounds before it.
ROUNDS: list[list[Callable[[Value, Readers], Proposal]]] = [
    [
        pack_pixels_into_channels,
        heads_as_kernel_rows,
        one_projection_for_each_head,
        rescale_by_convolution,
        maxima_of_rows_in_channels,
    ],
    [other_transposes, sum_in_two_steps],
]
