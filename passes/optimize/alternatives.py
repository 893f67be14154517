"""Other ways to compute a value, which are quicker for some shapes and NPUs and slower for others.

Each proposer gives the operand that its alternatives start from, and the alternatives.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from torch_ethosu.passes.ir import DType, Layout, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS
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
_LONGEST_PIECE, _FEW_SLICES = 96, 4
_MOST_SCALES = 512  # each channel of a convolution takes ten bytes of flash
_LANES, _FEW_PLANES, _SHALLOW, _MOST_HEADS = 16, 8, 32, 16


def _side_by_side(v: Value, conv: Value, count: int) -> Value:
    """``count`` neighbouring outputs as the channels of one: [H, W, C] is [H, W / n, n * C]."""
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
    """A first convolution copies each window's rows into channels, a stride of rows at a time."""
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
    (first, *others) = readers[v]
    return first if first is not None and first.op in ACTIVATIONS and not others else v


def pack_pixels_into_channels(v: Value, readers: Readers) -> Proposal:
    """A convolution over few channels, with pixels of a row taken as more channels."""
    conv = convolution_of(v)
    if conv is None or conv.op is not ops.CONV2D or conv.dilation != (1, 1):
        return None
    x = conv.inputs[0]
    if x.shape[3] > _SHALLOW or len(readers[x]) > 1:  # with a second reader, a reshape is a copy
        return None
    chained = any(
        r and r.op.layout is not Layout.FIXED for r in readers[_after_activation(v, readers)]
    )
    counts = [
        n for n in (2, 4) if v.shape[2] % n == 0 and n * x.shape[3] <= 2 * _SHALLOW and not chained
    ]
    options = [_side_by_side(v, conv, n) for n in [1] * (conv.stride[1] > 1) + counts]
    _, height, width, depth = conv.inputs[1].shape
    if min(height, width) > 1 and conv.stride[0] * width * depth <= _LANES:
        options.append(_on_gathered_rows(v, conv))
    return x, options


def _interleaving(x: Value, planes: int, lanes: int) -> Value:
    """[planes, pixels] to [pixels, planes], as a convolution down the planes."""
    weights = np.eye(lanes * planes).reshape(-1, lanes, planes).transpose(0, 2, 1)[:, :, None]
    return build.exact_convolution(build.reshape(x, (1, planes, -1, lanes)), weights)


def _separating(x: Value, planes: int, lanes: int) -> Value:
    """[pixels, planes] to [planes, pixels], as one convolution for each plane."""
    rows, picks = (
        build.reshape(x, (1, 1, -1, lanes * planes)),
        np.eye(lanes * planes)[:, None, None],
    )
    return build.concat(
        [build.exact_convolution(rows, picks[plane::planes]) for plane in range(planes)], 1
    )


def _by_rotations(x: Value, shuffle: Shuffle) -> Value:
    """As swaps of two blocks of axes, which need no more than three dimensions."""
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
    """[outer, a, b, inner] to [outer, b, a, inner] where a or b is short, as in a pixel shuffle."""
    factors = list(shuffle.factors)
    outer = factors.pop(0)[0] if math.prod(factors[0]) == x.size else 1
    inner = factors.pop()[0] if factors[-1][1] == 1 else 1
    if inner == 1 or len(factors) != 2 or min(size for size, _ in factors) > _FEW_SLICES:
        return []
    (b, _), (a, _) = factors
    shape, cut, join = ((1, outer, a, -1), 3, 2) if b < a else ((1, outer, -1, inner), 2, 3)
    x, count = build.reshape(x, shape), min(a, b)
    width = x.shape[cut] // count
    return [build.concat([build.narrow(x, cut, i * width, width) for i in range(count)], join)]


def other_transposes(v: Value, readers: Readers) -> Proposal:
    if v.op is not ops.TRANSPOSE or v.pinned:
        return None
    x, shuffle, chain = shuffle_of(v)
    if any(len(readers[move]) > 1 for move in chain[:-1]) or shuffle.is_reshape:
        return None
    options = [_by_rotations(x, shuffle), *_by_slices(x, shuffle)]
    if len(shuffle.factors) == 2 and v.dtype in NARROW:
        (columns, _), (rows, _) = shuffle.factors
        if rows <= _FEW_PLANES and (lanes := largest_divisor(columns, _LANES)) >= _LANES // 4:
            options.append(_interleaving(x, rows, lanes))
        if columns <= _FEW_PLANES and (lanes := largest_divisor(rows, _LANES)) >= _LANES // 2:
            options.append(_separating(x, columns, lanes))
        if columns % _LANES == 0 and columns > _LANES:  # behind a reshape, it is not fused
            split = build.reshape(x, (1, rows, -1, _LANES))
            options.append(ops.TRANSPOSE(split, perm=(0, 2, 3, 1), pinned=True))
    # The U85 fuses a transpose into a convolution, for nothing or at great cost: price the two.
    scaled = x.inputs[0] if x.op in ACTIVATIONS else x
    conv = convolution_of(scaled) if len(readers[x]) == len(readers[scaled]) == 1 else None
    return conv.inputs[0] if conv else x, [build.reshape(each, v.shape) for each in options]


def _swaps_heads(shuffle: Shuffle) -> tuple[int, int, int] | None:
    """The sizes (a, b, depth) if the shuffle turns [b, a, depth] into [a, b, depth]."""
    if len(shuffle.factors) != 3:
        return None
    (a, a_stride), (b, _), (depth, depth_stride) = shuffle.factors
    return (a, b, depth) if (a_stride, depth_stride) == (depth, 1) else None


def heads_as_kernel_rows(v: Value, readers: Readers) -> Proposal:
    """Attention's output projection merges the heads itself, with a kernel as tall as they are."""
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
    """Each writes its own block of the result, so nothing is left to transpose."""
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
    """A RESCALE that fuses with nothing runs as a pool, which is slower than a depthwise 1x1."""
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
    """A few long rows keep few lanes busy. Their pieces are summed side by side first."""
    if v.op is not ops.REDUCE_SUM or v.axis < v.rank - 1:
        return None
    (terms,) = v.inputs
    x = terms.inputs[0] if is_widening(terms) and not is_per_channel(terms) else terms
    rows, length = v.size, terms.shape[-1]
    piece = largest_divisor(length, _LONGEST_PIECE)
    if piece < _LANES or piece == length or rows > MAX_AXIS:
        return None
    pieces = ops.REDUCE_SUM(reshape_operand(terms, (1, rows, length // piece, piece)), axis=3)
    total = ops.REDUCE_SUM(build.reshape(pieces, (1, 1, rows, -1)), axis=3)
    return x, [build.reshape(total, v.shape)]


#: Each round is priced in one call to Vela, and sees the choices of the rounds before it.
ROUNDS: list[list[Callable[[Value, Readers], Proposal]]] = [
    [
        pack_pixels_into_channels,
        heads_as_kernel_rows,
        one_projection_for_each_head,
        rescale_by_convolution,
    ],
    [other_transposes, sum_in_two_steps],
]
