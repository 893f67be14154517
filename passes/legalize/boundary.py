"""Converts tensors at a partition boundary between PyTorch's storage and the IR's."""

from __future__ import annotations

import numpy as np
import torch
from torch.fx import Node

from torch_ethosu.passes.ir import Value, build, ops
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.qparams import INTEGER_QPARAMS
from torch_ethosu.passes.legalize.tensors import Quantized, Real

# The lookup table that converts between uint8 and int8 with zero point -128, in either direction.
_FLIP_SIGN_BIT = np.arange(256).astype(np.int8)


def memory_order(node: Node) -> tuple[int, ...]:
    """Returns a tensor's axes in the order in which they lie in memory.

    The firmware copies bytes, so a channels-last tensor is an NHWC tensor to the NPU.
    """
    example = node.meta["val"]
    return tuple(range(example.dim())) if example.is_contiguous() else tuple(example.dim_order())


def as_ir_input(node: Node, array: np.ndarray) -> np.ndarray:
    """Returns a value of the node as the IR's input holds it: in memory order, and signed."""
    qparams = INTEGER_QPARAMS.get(node.meta["val"].dtype)
    dtype = qparams.dtype.numpy if qparams else array.dtype
    return np.ascontiguousarray(array.transpose(memory_order(node)).astype(dtype))


def import_input(node: Node) -> tuple[Value, Real]:
    """Returns the IR input for an integer tensor, and that tensor with PyTorch's shape."""
    example, order = node.meta["val"], memory_order(node)
    qparams = INTEGER_QPARAMS[example.dtype]
    shape = tuple(example.shape[axis] for axis in order) or (1,)
    graph_input = value = ops.INPUT(shape=shape, dtype=qparams.dtype)
    if example.dtype is torch.uint8:
        value = arithmetic.lookup(value, _FLIP_SIGN_BIT)
    value = build.transpose(value, build.inverse(order)) if order else build.reshape(value, ())
    return graph_input, Quantized(value, qparams)


def import_output(node: Node, result: Real) -> Value:
    """Returns the IR output that holds ``result`` in the node's data type and memory order."""
    dtype = node.meta["val"].dtype
    value = result.to(INTEGER_QPARAMS[dtype])
    if dtype is torch.uint8:
        value = arithmetic.lookup(value, _FLIP_SIGN_BIT)
    return build.transpose(value, memory_order(node)) if value.rank else build.reshape(value, (1,))
