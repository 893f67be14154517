"""Runs a linear layer as a MATMUL with the table of an embedding, so that both read one constant.

Before:  y = conv(x: [rows, inputs], compressed weights)
After:   y = transpose(matmul(table: [outputs, inputs], transpose(x))) * scales + bias

No row can be gathered from a convolution's compressed weights. The table is the first operand, as
Vela would store a transposed copy of the second.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_MATMUL_DEPTH, MAX_MUL_SHIFT, Target
from torch_ethosu.passes.legalize.dequantized import Rows
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Real, accumulated, max_magnitude

# The scaled sums and the bias are added with this many steps for each step of the result.
_FINER = 16


def is_possible(target: Target, inputs: int) -> bool:
    """Returns whether the target can look up rows of this length, and multiply by their table."""
    return target.has_gather and target.has_native_matmul and inputs <= MAX_MATMUL_DEPTH


def project(x: Real, weights: Const, bias: Any = 0.0) -> Real:
    """Returns ``x @ weights.T + bias``, for an int8 ``x`` and a finite bias."""
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), weights.shape
    source, table = x.reshape((1, rows, inputs)).materialized(), Rows(weights)
    offsets = np.broadcast_to(np.asarray(bias, np.float64).ravel(), outputs)
    extent = float((table.magnitudes * max_magnitude(source) + np.abs(offsets)).max())

    def finish(qparams: QParams) -> Value:
        step = qparams.scale if qparams.dtype is DType.INT32 else qparams.scale / _FINER
        step = max(step, extent / 2**30)
        sums = ops.MATMUL(
            build.const(table.quantized(table.scales)[0][None], DType.INT8),
            build.transpose(source.value, (0, 2, 1)),
            b_zp=source.qparams.zero_point,
        )
        # After a MATMUL, Vela gives every channel of a RESCALE the first one's scale.
        factors = np.where(table.magnitudes, table.scales, 0) * source.qparams.scale / step
        shift = min(max(30 - math.frexp(factors.max())[1], 0), MAX_MUL_SHIFT)
        multipliers = build.const(np.rint(np.ldexp(factors, shift)).repeat(rows), DType.INT32)
        # Unless it is flattened, each short row takes a whole brick of SRAM.
        total = build.binary(ops.MUL, build.reshape(sums, (-1,)), multipliers, shift=shift)
        if rows > 1:  # Fused into the MATMUL, this would have it read the table eight times.
            total = ops.TRANSPOSE(build.reshape(total, sums.shape), perm=(0, 2, 1), pinned=True)
        total = build.reshape(total, (1, rows, outputs))
        if offsets.any():
            total = build.binary(ops.ADD, total, build.const(np.rint(offsets / step), DType.INT32))
        return accumulated(total, step, (-extent, extent)).to(qparams)

    return Deferred((1, rows, outputs), (-extent, extent), finish).reshape((*x.shape[:-1], outputs))
