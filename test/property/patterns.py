"""Shorthands for writing small IR graphs by hand."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import DType, Graph, build, ops
from torch_ethosu.passes.ir.graph import ancestors

I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32


def new(dtype, *shape):
    return ops.INPUT(shape=shape, dtype=dtype)


def noise(dtype, shape, seed=0):
    reach = min(dtype.max, 1 << 22)
    data = np.random.default_rng(seed).integers(max(dtype.min, -reach), reach, shape, endpoint=True)
    return data.astype(dtype.numpy)


def case(*outputs):
    """Returns the graph with these outputs, and inputs for it."""
    inputs = tuple(value for value in ancestors(outputs) if value.op is ops.INPUT)
    return Graph(inputs, outputs), [noise(x.dtype, x.shape, seed) for seed, x in enumerate(inputs)]


def convolve(x, channels, kernel=(1, 1), **window):
    weights = noise(I8, (channels, *kernel, x.shape[3]))
    total = build.accumulate(x, weights, **window)
    return build.rescale(total, x.dtype, 0.008 / np.sqrt(weights[0].size))


def depthwise(x, kernel=(1, 1), multiple=1, **window):
    weights = noise(I8, (*kernel, x.shape[3], multiple))
    total = build.accumulate(x, weights, ops.DEPTHWISE_CONV2D, **window)
    return build.rescale(total, x.dtype, 0.008 / np.sqrt(kernel[0] * kernel[1]))


def matmul(a, b):
    return build.rescale(ops.MATMUL(a, b), a.dtype, 1 / a.dtype.max / np.sqrt(a.shape[2]))


def table(x, seed=0):
    if x.dtype is I8:
        return ops.TABLE(x, table=noise(I8, (256,), seed))
    return build.rescale(ops.TABLE(x, table=noise(I16, (513,), seed) // 2), I16, 1 / 128)


def combined(op, a, b, factor=None):
    """Returns an elementwise operation on two int8 or int16 tensors, in their type."""
    factor = factor or {ops.MUL: 1 / a.dtype.max, ops.ADD: 0.6, ops.SUB: 0.6}.get(op, 1)
    return build.rescale(op(build.widen(a), build.widen(b)), a.dtype, factor)


def upsample(x, factor=2, **mode):
    sampling = {"offset": (1 - factor,) * 2, "border": (factor - 1,) * 2}
    return ops.RESIZE(x, scale=(2 * factor, 2) * 2, **sampling, **mode)
