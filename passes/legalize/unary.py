"""Elementwise functions of one tensor. They compose on real values, and are rounded only once."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torch_ethosu.passes.ir import DType, Shape, Value, build
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize import arithmetic, tables
from torch_ethosu.passes.legalize.qparams import Bounds, QParams
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized, Real, max_magnitude
from torch_ethosu.passes.legalize.weighted import scale_channels

Function = Callable[[torch.Tensor], torch.Tensor]


def _qparams_of(x: Real) -> QParams:
    return x.calibrated_qparams or QParams.covering(x.bounds, x.dtype)


def _sample(function: Function, qparams: QParams) -> np.ndarray:
    """Evaluates the function at every quantized value, dequantized in float32 as the model does.

    Where the result is NaN, it takes a neighbour's value.
    """
    centred = torch.from_numpy(tables.all_values(qparams.dtype) - qparams.zero_point)
    values = function(centred.float() * qparams.scale).double().numpy()
    known = np.flatnonzero(~np.isnan(values))
    if not known.size:
        raise Unsupported(
            Reason.ARGUMENTS, "the function is undefined over the whole range of its input"
        )
    return values[known[np.searchsorted(known, np.arange(values.size)).clip(max=known.size - 1)]]


class FloatingPoint(Quantized):
    """int16 that holds an exponent and a mantissa, as the input of a lookup table (powers.py)."""


class Lookup(Deferred):
    """Any elementwise function of one tensor, which becomes a lookup table."""

    def __init__(self, source: Real, function: Function, shape: Shape) -> None:
        if source.dtype is DType.INT32:
            raise Unsupported(Reason.DATA_TYPE, "the NPU has no lookup tables for 32-bit integers")
        super().__init__(
            shape, (0, 0), lambda qparams: build.reshape(self._tabulate(qparams), shape)
        )
        self.source, self.function = source, function

    @cached_property
    def samples(self) -> np.ndarray:
        return _sample(self.function, _qparams_of(self.source))

    @property
    def bounds(self) -> Bounds:
        return Const(self.samples).bounds

    def _input_for(self, qparams: QParams) -> tuple[Value, np.ndarray]:
        """Returns the lookup table's input, and the function's value at each quantized value.

        If the source is still deferred, its range is narrowed to where the result is not flat.
        """
        full = _qparams_of(self.source)
        changes = np.flatnonzero(np.diff(qparams.quantize(self.samples)))
        is_exact = qparams.scale == 1 or math.frexp(full.scale)[0] == 0.5  # whole numbers
        if isinstance(self.source, Quantized) or is_exact or changes.size < 16:
            return self.source.to(full), self.samples
        low, high = full.dequantize(changes[[0, -1]] + full.dtype.min + np.array([0, 1]))
        # Both ends must lie in the flat parts, or a masked input would not give exactly zero.
        margin = (high - low) / 128
        tight = QParams.covering((low - margin, high + margin), full.dtype)
        if tight.scale > 0.9 * full.scale:
            return self.source.to(full), self.samples
        return self.source.to(tight), _sample(self.function, tight)

    def _tabulate(self, qparams: QParams) -> Value:
        """Builds the lookup table whose result has the given qparams."""
        x, samples = self._input_for(qparams)
        wanted = qparams.quantize(samples)
        if qparams.dtype is DType.INT32:
            narrow = DType.INT8 if np.abs(wanted).max() < 128 else DType.INT16
            if np.abs(wanted).max() > DType.INT16.max // 2:
                raise Unsupported(
                    Reason.SIZE_LIMIT, "its integer result is too large for a lookup table"
                )
            return build.widen(self.to(QParams(narrow, qparams.scale)))
        if x.dtype is DType.INT8:
            return tables.from_int8(x, wanted, qparams.dtype)
        changes = np.flatnonzero(np.diff(wanted))
        if qparams.dtype is DType.INT8 and (not changes.size or np.ptp(changes) < 250):
            first = int(np.clip(changes[0] - 2 if changes.size else 0, 0, wanted.size - 256))
            return tables.exactly_near(x, first + 128 - 32768, wanted[first : first + 256])
        wide = qparams.as_type(DType.INT16)
        if isinstance(self.source, FloatingPoint):
            # A segment spans up to 6% of its input, too much to saturate within. So the table has
            # headroom, and the requantization saturates.
            wide = wide.scaled(1.125)
            table = tables.from_int16(x, tables.saturated_at_knots(samples / wide.scale))
            return Quantized(table, wide).to(qparams)
        exact = np.clip(samples, *qparams.bounds) / wide.scale
        return Quantized(tables.from_int16(x, exact), wide).to(qparams)


class Affine(Deferred):
    """``clamp(source * gain + offset, low, high)``, where gain and offset may be arrays."""

    def __init__(self, source: Real, gain: Any, offset: Any, low: float, high: float) -> None:
        self.source, self.low, self.high = source, low, high
        self.gain, self.offset = np.asarray(gain, np.float64), np.asarray(offset, np.float64)
        shape = np.broadcast_shapes(source.shape, self.gain.shape, self.offset.shape)
        ends = np.array([end * self.gain + self.offset for end in source.bounds])
        ends = np.clip(Const(ends).bounds, low, high)
        super().__init__(shape, (float(ends[0]), float(ends[1])), self._build)
        if source.calibrated_qparams and self._only_scales and (low, high) == (-math.inf, math.inf):
            self.calibrated_qparams = source.calibrated_qparams.scaled(self.gain.item())

    @property
    def is_scalar(self) -> bool:
        return self.gain.size == self.offset.size == 1

    @property
    def _only_scales(self) -> bool:
        return self.is_scalar and self.gain.item() > 0 and self.offset.item() == 0

    def function(self, x: torch.Tensor) -> torch.Tensor:
        return (x * self.gain.item() + self.offset.item()).clamp(self.low, self.high)

    def _build(self, qparams: QParams) -> Value:
        """Builds a rescale, a lookup table or arithmetic, whichever is cheapest, and the clamp."""
        if self._only_scales:
            value = self.source.to(qparams.scaled(1 / self.gain.item()))
        elif self.is_scalar and qparams.dtype is self.source.dtype is DType.INT8:
            return Lookup(self.source, self.function, self.shape).to(qparams)
        else:
            value = self._unclamped(qparams).to(qparams)
        return build.reshape(
            build.clamp(value, *qparams.quantize([self.low, self.high])), self.shape
        )

    def _unclamped(self, qparams: QParams) -> Real:
        """Returns ``source * gain + offset``, as a depthwise convolution if that fits."""
        source = self.source.reshape((1,) * (self.rank - self.source.rank) + self.source.shape)
        # Beyond what saturates the result anyway, an offset such as a mask's would only cost bits.
        limit = max(map(abs, qparams.bounds)) + max_magnitude(source) * np.abs(self.gain).max()
        gain = Const(self.gain).compact()
        offset = Const(np.asarray(self.offset.clip(-limit, limit))).compact()
        if qparams.dtype is DType.INT16 and source.dtype is DType.INT8:
            source = source.materialized(DType.INT16)
        varying = np.broadcast_shapes(gain.shape, offset.shape, (1,) * self.rank)
        axes = [axis for axis, size in enumerate(varying) if size > 1]
        if len(axes) == 1 and source.shape == self.shape:
            return scale_channels(source, axes[0], gain.data, offset.data)
        if not gain.is_scalar or gain.data.item() == 0:
            source = arithmetic.multiply(source, gain)
        elif gain.data.item() != 1:
            source = affine(source, abs(gain.data.item()))
        if gain.is_scalar and gain.data.item() < 0:
            return arithmetic.add(offset, source, subtract=True).expand(self.shape)
        return (arithmetic.add(source, offset) if offset.data.any() else source).expand(self.shape)


def affine(x: Real, gain: Any = 1.0, offset: Any = 0.0) -> Real:
    """Returns ``x * gain + offset``, merged with an unclamped ``Affine`` before it."""
    if isinstance(x, Const):
        return Const(np.asarray(x.data * gain + offset))
    if not np.isfinite(gain).all():
        raise Unsupported(Reason.ARGUMENTS, "it multiplies by an infinity")
    if isinstance(x, Affine) and (x.low, x.high) == (-math.inf, math.inf):
        return Affine(x.source, x.gain * gain, x.offset * gain + offset, -math.inf, math.inf)
    return Affine(x, gain, offset, -math.inf, math.inf)


def clamped(x: Real, low: float, high: float) -> Real:
    """Returns ``clamp(x, low, high)``, merged with an ``Affine`` before it."""
    low = min(low, high)
    if isinstance(x, Affine):
        return Affine(x.source, x.gain, x.offset, *np.clip([x.low, x.high], low, high))
    return Affine(x, 1.0, 0.0, low, high)


def as_function(x: Real) -> tuple[Real, Function]:
    """Returns the tensor at the start of the chain that ends in ``x``, and the chain's function."""
    if isinstance(x, Lookup) or (isinstance(x, Affine) and x.is_scalar):
        source, inner = as_function(x.source)
        outer = x.function
        return source, lambda values: outer(inner(values))
    return x, lambda values: values
