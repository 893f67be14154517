"""Random instances of the patterns that ``graphs.py`` seldom or never grows by chance.

Each function takes a ``Builder`` for its random choices, and returns the outputs of a graph.
"""

from __future__ import annotations

import numpy as np
from random_ir.builder import NARROW, Builder

from property.patterns import I8, I16, I32, case, combined, new, table
from torch_ethosu.passes.ir import Graph, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS


def _image(b, dtype=I8, depth=None):
    return new(dtype, 1, b.integer(2, 6), b.integer(2, 6), depth or b.integer(4, 20))


def _convolve(b, x, channels=None, unused=((), ()), op=ops.CONV2D, output_zp=None):
    """Returns a 1x1 convolution with a bias and channel scales.

    ``unused`` lists the output channels and the input channels whose weights are zero.
    """
    depth = x.shape[3]
    channels = channels or (b.integer(4, 20) if op is ops.CONV2D else depth)
    shape = (channels, 1, 1, depth) if op is ops.CONV2D else (1, 1, depth, 1)
    weights = b.rng.integers(-127, 128, shape)
    weights[list(unused[0])] = 0
    weights[..., list(unused[1])] = 0
    bias = build.const(b.rng.integers(-3000, 3000, channels), I32)
    total = op(x, build.const(weights, I8), bias, input_zp=3)
    scales = b.rng.uniform(0.004, 0.01, channels) / np.sqrt(shape[3])
    return build.rescale(total, I8, scales, 0, b.zero_point(I8) if output_zp is None else output_zp)


def _permute_channels(b, x):
    return build.take(x, 3, np.roll(np.arange(x.shape[3])[::-1], b.integer(0, 2)))


def _sum(b, x, axis):
    total = ops.REDUCE_SUM(build.widen(x, b.zero_point(x.dtype)), axis=axis)
    return build.rescale(total, b.choice(NARROW), b.rng.uniform(0.5, 2) / x.shape[axis])


def repeated_operators(b):
    x, axis = _image(b, I16), b.integer(1, 3)
    padded = build.pad_axis(build.pad_axis(x, axis, 1, b.integer(0, 2), 5), 2, 2, 1, 5)
    clamped = build.clamp(build.clamp(x, -b.integer(1, 9000), 9000), -5000, b.integer(1, 20000))
    nested = build.concat([build.concat([x, clamped], axis), new(I16, *x.shape)], axis)
    return padded, nested, _permute_channels(b, _permute_channels(b, x))


def padded_window(b):
    x = new(I8, 1, b.depth(), b.integer(3, 6), b.integer(3, 6))
    padded = build.pad_axis(x, b.integer(2, 3), b.integer(1, 2), b.integer(0, 2), I8.min)
    return (ops.MAX_POOL2D(build.transpose(padded, (0, 2, 3, 1)), kernel=(3, 3)),)


def widened_then_rescaled(b):
    wide = build.rescale(_image(b), I16, 2 ** b.integer(0, 7), b.zero_point(I8))
    return (build.rescale(wide, I16, b.rng.uniform(0.3, 1.5)),)


def channel_shuffle(b):
    x = _convolve(b, _image(b), 2 * b.integer(3, 8))
    halves = build.reshape(x, (*x.shape[:3], 2, -1))
    x = table(build.reshape(build.transpose(halves, (0, 1, 2, 4, 3)), x.shape))
    return (_convolve(b, _convolve(b, x, op=ops.DEPTHWISE_CONV2D)),)


def permuted_concat(b):
    x = _image(b)
    whole = build.concat([_permute_channels(b, _convolve(b, x)), x], 3)
    other = build.concat([table(x), x], 3)
    return _convolve(b, whole), build.take(other, 3, np.arange(0, other.shape[3], b.integer(2, 3)))


def flatten_into_linear(b):
    channels_first = build.transpose(_convolve(b, _image(b)), (0, 3, 1, 2))
    return (_convolve(b, build.reshape(channels_first, (1, 1, 1, -1))),)


def idle_channels(b):
    x = _convolve(b, _image(b), 12, unused=([0, b.integer(1, 5)], []))
    x = _convolve(b, build.clamp(x, -100, 100), op=ops.DEPTHWISE_CONV2D)
    return (_convolve(b, x, unused=([], [b.integer(6, 11)])),)


def concatenated_convolutions(b):
    x, zero_point = _image(b), b.zero_point(I8)
    parts = [_convolve(b, x, output_zp=zero_point) for _ in range(b.integer(2, 4))]
    return (build.concat(parts, 3),)


def chunked_convolution(b):
    whole, cut = table(_convolve(b, _image(b), 24)), b.choice([8, 16])
    return build.narrow(whole, 3, 0, cut), build.narrow(whole, 3, cut, 24 - cut)


def added_convolutions(b):
    x, ratio = _image(b), b.integer(20, 100) / 101 + b.rng.uniform(-2e-4, 2e-4)
    terms = [
        build.widen(_convolve(b, x, 8), b.zero_point(I8), 2**19 * factor) for factor in (1, ratio)
    ]
    return (build.rescale(ops.ADD(*terms), I8, b.rng.uniform(0.3, 0.7) / 2**19),)


def mean_of_a_shared_image(b):
    x = _image(b)
    return table(x), _sum(b, build.reshape(x, (1, -1, x.shape[3])), 1)


def mean_across_rows(b):
    dtype, rows = b.choice([(I16, b.integer(2, 40)), (I8, 8 * b.integer(1, 20))])
    return (_sum(b, new(dtype, 1, rows, b.choice([5, 16])), 1),)


def long_reductions(b):
    op = b.choice([ops.REDUCE_MAX, ops.REDUCE_MIN])
    rows = new(I8, 2, 32 * b.integer(4, 12))
    return op(new(I16, 1, MAX_AXIS + b.integer(1, 64)), axis=1), _sum(b, rows, 1)


def attention_heads(b):
    heads, tokens, depth = b.integer(2, 4), b.integer(5, 7), b.choice([8, 16])
    projected = _convolve(b, new(I8, 1, 1, tokens, 12), heads * depth)
    split = build.transpose(build.reshape(projected, (1, tokens, heads, depth)), (0, 2, 1, 3))
    merged = build.transpose(new(I8, 1, heads, tokens, depth), (0, 2, 1, 3))
    return split, _convolve(b, build.reshape(merged, (1, 1, tokens, -1)))


def recurrence(b):
    steps, batch, width = b.integer(2, 6), b.integer(1, 2), b.integer(4, 20)
    state, row = new(I8, 1, batch, width), new(I8, 1, batch, width)
    body = Graph((state, row), (table(combined(ops.ADD, state, row)),))
    operands = new(I8, 1, batch, width), new(I8, steps, batch, width)
    scan = ops.SCAN(*operands, body=body, carried=1, reverse=bool(b.integer(0, 1)))
    return ops.RESULT(scan, index=0), ops.RESULT(scan, index=1)


PATTERNS = [
    repeated_operators,
    padded_window,
    widened_then_rescaled,
    channel_shuffle,
    permuted_concat,
    flatten_into_linear,
    idle_channels,
    concatenated_convolutions,
    chunked_convolution,
    added_convolutions,
    mean_of_a_shared_image,
    mean_across_rows,
    long_reductions,
    attention_heads,
    recurrence,
]


def random_pattern(seed, target):
    """Returns a graph of one of the patterns, which take turns, and inputs for it."""
    return case(*PATTERNS[seed % len(PATTERNS)](Builder((seed, 11), target)))
