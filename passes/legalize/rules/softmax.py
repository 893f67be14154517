"""Softmax and log-softmax, each as a whole: their intermediate values have known bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.target import INT16_TABLE_STEP
from torch_ethosu.passes.legalize import arithmetic, reciprocal, tables
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import Context, lowers
from torch_ethosu.passes.legalize.rules.reduce import extreme_along
from torch_ethosu.passes.legalize.tensors import Deferred, Quantized, Real

# exp(x - max) runs from 0 to 1, over the whole of each type's useful range.
_EXP_QPARAMS = {
    DType.INT8: QParams(DType.INT8, 1 / 255, -128),
    DType.INT16: QParams(DType.INT16, 1 / 32767),
}
_LONGEST_16_BIT_ROW = 65_536
_ROUNDS_TO_ZERO = 0.475  # of a step: half a step is a tie, which may round up


def _less_row_maximum(context: Context, x: Quantized, axis: int) -> Real:
    """Returns ``x - max(x)`` along one axis."""
    top = x.rearranged(lambda value: extreme_along(context, value, axis, largest=True))
    return arithmetic.add(x, top, subtract=True)


def _exponentials(differences: Real, scale: float, source: DType, dtype: DType) -> Quantized:
    """Returns ``exp(differences)`` as a lookup table. ``scale`` and ``source`` describe the scores.

    Differences of 8-bit scores land exactly on the table's entries. For 16-bit scores the table
    ends where the exponential rounds to zero, so a masked score, which saturates, weighs nothing.
    """
    result = _EXP_QPARAMS[dtype]
    vanishes_at = -math.log(_ROUNDS_TO_ZERO * result.scale)
    if source is DType.INT16:
        scale = min(scale * 256, vanishes_at / 255)
    qparams = (
        QParams(dtype, scale, 127)
        if dtype is DType.INT8
        else QParams(dtype, scale / INT16_TABLE_STEP)
    )
    wanted = result.quantize(np.exp(np.minimum(qparams.dequantize(tables.all_values(dtype)), 0)))
    x = differences.to(qparams)
    if dtype is DType.INT8:
        return Quantized(arithmetic.lookup(x, wanted), result)
    return Quantized(
        tables.interpolated(x, np.append(wanted[::INT16_TABLE_STEP], wanted[-1])), result
    )


class Softmax(Deferred):
    """A softmax whose division by the sum is deferred: a matrix product can do it more cheaply."""

    def __init__(
        self, context: Context, scores: Quantized, axis: int, shape: Sequence[int]
    ) -> None:
        super().__init__(tuple(shape), (0.0, 1.0), self._probabilities)
        self.context, self.scores, self.scores_axis = context, scores, axis
        self.axis = axis + len(shape) - scores.rank

    def exponentials(self, dtype: DType) -> Quantized:
        """Returns ``exp(scores - max(scores))``, not yet divided by its sum."""
        differences = _less_row_maximum(self.context, self.scores, self.scores_axis)
        exp = _exponentials(differences, self.scores.qparams.scale, self.scores.dtype, dtype)
        return exp.rearranged(lambda value: build.reshape(value, self.shape))

    def reshape(self, shape: Sequence[int]) -> Real:
        if (
            tuple(shape) != self.shape
            and self.axis == self.rank - 1
            and shape[-1] == self.shape[-1]
        ):
            return Softmax(self.context, self.scores, self.scores_axis, shape)
        return super().reshape(shape)

    def _probabilities(self, qparams: QParams) -> Value:
        """Builds the exponentials divided by their sum."""
        exp, target = self.exponentials(DType.INT16), self.context.target
        total, one = _row_sum(exp, self.axis)
        if qparams.dtype is DType.INT16:
            return reciprocal.divided(exp.centred(), one / 32767, total, one, 1.0, target).to(
                qparams
            )
        inverse = reciprocal.short_reciprocal(total, one, one * exp.shape[self.axis], target)
        return arithmetic.multiply(exp, inverse).to(qparams)


def _row_sum(exp: Quantized, axis: int) -> tuple[Value, int]:
    """Returns the sum along one axis as int32, and the integer that stands for 1.0 in it."""
    dropped = (exp.shape[axis] // _LONGEST_16_BIT_ROW).bit_length()
    terms = reciprocal.shifted_down(exp.centred(), dropped)
    return reciprocal.sum_axes(terms, [axis]), 32767 >> dropped


def _scores(x: Real) -> Quantized:
    return x.reshape(x.shape or (1,)).materialized()


@lowers(aten._softmax)
def softmax(context: Context, x: Real, dim: int, _: bool) -> Real:
    """Lowers a softmax to a maximum, a lookup table for exp, a sum and a reciprocal."""
    scores = _scores(x)
    return Softmax(context, scores, dim % scores.rank, scores.shape)


@lowers(aten._log_softmax)
def log_softmax(context: Context, x: Real, dim: int, _: bool) -> Real:
    """Lowers a log-softmax to ``x - max(x) - log(sum(exp(x - max(x))))``."""
    scores = _scores(x)
    axis = dim % scores.rank
    total, one = _row_sum(
        Softmax(context, scores, axis, scores.shape).exponentials(DType.INT16), axis
    )
    # log(total) = log(mantissa) + exponent * log(2), with a scale of 2**-11.
    spare, scale = reciprocal.spare_bits(total), 2.0**-11
    mantissas = np.maximum(tables.all_values(DType.INT16), 2**14)
    fraction = tables.from_int16(
        reciprocal.mantissa_of(total, spare), np.log(mantissas * 2.0**16 / one) / scale
    )
    exponent = build.binary(ops.MUL, spare, round(math.log(2) / scale * 256), shift=8)
    log_sum = build.rescale(ops.SUB(build.widen(fraction), exponent), DType.INT16)

    low, high = scores.bounds
    shifted = _less_row_maximum(context, scores, axis).quantized(
        QParams.covering((low - high, 0), DType.INT16)
    )
    return arithmetic.add(shifted, Quantized(log_sum, QParams(DType.INT16, scale)), subtract=True)
