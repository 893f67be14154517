"""Runs a linear layer on a few 16-bit rows as an 8-bit convolution on twice as many rows.

Before:  y = conv(x: int16[rows, inputs])
After:   both = conv(concat(high_byte(x), low_byte(x)): int8[2 * rows, inputs])
         y = both[:rows] + both[rows:] / 258

On a U85, a 16-bit convolution of one row takes as long as one of 32 rows. An 8-bit one waits for
its weights, so that the added rows are nearly free.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS, Target
from torch_ethosu.passes.legalize import tied_weights, weighted
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import Context
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Deferred,
    Quantized,
    Real,
    accumulated,
    max_magnitude,
)

_RADIX = 258  # with 256, the high byte of the largest values would saturate
# Measured with Vela, for a U85 with so many MACs: the fewest cycles that a weight takes with int16
# inputs, and with int8 ones. The larger U85s take as long with either.
_CYCLES_PER_WEIGHT = {128: (0.26, 0.08), 256: (0.26, 0.08), 512: (0.08, 0.05)}
# Splitting and adding take this, and a cycle for each element of the input and the output.
_CYCLES_PER_LAYER = 1000
# The saving must be this many times the added cycles: with slow weight memory, nothing is saved.
_MARGIN = 2
# The two halves are added with this many steps for each step of the result.
_FINER = 16


def _high_byte(x: Value, dtype: DType, factor: int) -> Value:
    """Returns ``round(x / _RADIX)``, by a product: a lone RESCALE would run as a slower pool."""
    product = ops.MUL(build.widen(x), build.widen(build.scalar(factor, x)))
    return build.rescale(product, dtype, 1 / _RADIX / factor)


def _stacked_bytes(x: Value) -> Value:
    """Splits int16 rows into int8 ones, ``high`` and then ``low``: ``x = _RADIX * high + low``."""
    # With a second reader, the high byte would be copied into the concat. So it is computed twice,
    # with factors that round alike.
    restored = build.widen(_high_byte(x, DType.INT16, 6), factor=_RADIX)
    low = build.rescale(ops.SUB(build.widen(x), restored), DType.INT8)
    return build.concat([_high_byte(x, DType.INT8, 3), low], 2)


def pays(target: Target, rows: int, inputs: int, outputs: int) -> bool:
    """Returns whether a linear layer with a 16-bit input is quicker on the input's bytes."""
    if target.is_u55 or target.macs not in _CYCLES_PER_WEIGHT or inputs > MAX_AXIS:
        return False
    wide, narrow = _CYCLES_PER_WEIGHT[target.macs]
    saved = (wide - max(narrow, 2 * rows / target.macs)) * inputs * outputs
    return saved > _MARGIN * (rows * (inputs + outputs) + _CYCLES_PER_LAYER)


def project(context: Context, x: Real, weights: Const, bias: Any = 0.0) -> Real:
    """Returns ``x @ weights.T + bias``, on the bytes of ``x`` where that is quicker.

    Methods can share a layer's weights only if all take the same way, so the fewest rows decide.
    A layer that is tied to an embedding always takes bytes, as its MATMUL has an int8 table.
    """
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), weights.shape
    if isinstance(x, Const) or not np.isfinite(bias).all():
        return weighted.project(x, weights, bias)
    is_tied = context.is_tied and tied_weights.is_possible(context.target, inputs)
    project_int8 = tied_weights.project if is_tied else weighted.project
    if x.dtype is DType.INT8:
        return project_int8(x, weights, bias)
    is_quicker = pays(context.target, context.fewest_rows or rows, inputs, outputs)
    if x.dtype is not DType.INT16 or not (is_tied or is_quicker):
        return weighted.project(x, weights, bias)
    source = x.reshape((1, 1, rows, inputs)).materialized()
    stacked = Quantized(
        _stacked_bytes(source.value), QParams(DType.INT8, source.qparams.scale * _RADIX)
    )
    # Both halves get the bias, and together they count it 1 + 1 / _RADIX times.
    both = project_int8(stacked, weights, np.asarray(bias) * _RADIX / (_RADIX + 1))
    extent = max_magnitude(both) * (_RADIX + 1) / _RADIX

    def finish(qparams: QParams) -> Value:
        fine = QParams(DType.INT32, qparams.scale / _FINER)
        if extent > 2**30 * fine.scale:  # the halves might not fit int32
            return weighted.project(source, weights, bias).to(qparams)
        high, low = (build.narrow(both.to(fine), 2, start, rows) for start in (0, rows))
        total = ops.ADD(high, build.binary(ops.MUL, low, round(2**24 / _RADIX), shift=24))
        return accumulated(total, fine.scale, (-extent, extent)).to(qparams)

    result = Deferred((1, 1, rows, outputs), (-extent, extent), finish)
    return result.reshape((*x.shape[:-1], outputs))
