"""The step that builds a conditional or a loop."""

from __future__ import annotations

import numpy as np

from random_ir.builder import NARROW, Builder
from torch_ethosu.passes.ir import DType, Graph, Value, build, ops


def _like(x: Value) -> Value:
    return ops.INPUT(shape=x.shape, dtype=x.dtype)


def _same_type(b: Builder, x: Value) -> Value:
    """Operators that keep the type and cannot overflow, since a region's data is not tracked."""
    for _ in range(b.integer(1, 2)):
        kind = b.choice(["table", "negate", "add", "pool", "convolve"])
        if kind == "table" and x.dtype is DType.INT8:
            x = ops.TABLE(x, table=(b.rng.permutation(256) - 128).astype(np.int8))
        elif kind == "add":
            addend = build.const(b.array(b.broadcasting(x.shape), x.dtype), x.dtype)
            x = build.rescale(ops.ADD(build.widen(x), build.widen(addend)), x.dtype, 0.7)
        elif kind == "pool" and x.rank == 4:
            x = ops.MAX_POOL2D(x, kernel=(2, 2), pad=(0, 1, 1, 0))
        elif kind == "convolve" and x.rank == 4:
            weights = build.const(b.rng.integers(-60, 61, (3, 3, x.shape[3], 1)), DType.INT8)
            wide = DType.INT32 if x.dtype is DType.INT8 else DType.INT48
            bias = build.const(np.zeros(x.shape[3]), wide)
            total = ops.DEPTHWISE_CONV2D(x, weights, bias, pad=(1, 1, 1, 1))
            x = build.rescale(total, x.dtype, 0.01)
        else:
            x = ops.NEGATE(x, input_zp=b.zero_point(x.dtype) // 4)
    return x


def _branch(b: Builder, x: Value) -> Graph:
    argument = _like(x)
    return Graph((argument,), (_same_type(b, argument),))


def _conditional(b: Builder, x: Value) -> Value:
    number = b.input(np.array([b.integer(-5, 5)]), DType.INT32)
    flag = b.input(np.array([b.chance(0.5)]), DType.BOOL)
    condition = b.choice([flag, build.binary(ops.GREATER, number, 0)])
    return ops.RESULT(
        ops.COND_IF(condition, x, then=_branch(b, x), otherwise=_branch(b, x)), index=0
    )


def _loop(b: Builder, x: Value) -> Value:
    remaining = b.input(np.array([b.integer(0, 4)]), DType.INT32)
    count, carried = _like(remaining), _like(x)
    test = Graph((count, carried), (build.binary(ops.GREATER, count, 0),))
    count, carried = _like(remaining), _like(x)
    body = Graph((count, carried), (build.binary(ops.SUB, count, 1), _same_type(b, carried)))
    return ops.RESULT(ops.WHILE_LOOP(remaining, x, test=test, body=body), index=1)


def control_flow(b: Builder) -> Value:
    return b.choice([_conditional, _loop])(b, b.operand(NARROW))
