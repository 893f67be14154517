"""Quantization parameters: how an integer tensor stands for real numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_ethosu.passes.ir import DType

Bounds = tuple[float, float]


def int16_scale(scale: float, reach: int = 255, exact: bool = True) -> float:
    """Returns the scale of symmetric int16 that covers the range of an 8-bit tensor.

    ``reach`` is the largest distance of a quantized value from the zero point; 255 suits any zero
    point. An ``exact`` scale is finer by a power of two, so that every 8-bit value is still
    representable. Otherwise it is the finest that covers the range.
    """
    if exact:
        return scale / 2 ** math.floor(math.log2(DType.INT16.max / reach))
    return reach * scale / DType.INT16.max


@dataclass(frozen=True)
class QParams:
    """A type, scale and zero point: ``real = (value - zero_point) * scale``.

    Only int8 can have a zero point.
    """

    dtype: DType
    scale: float = 1.0
    zero_point: int = 0

    @staticmethod
    def covering(bounds: Bounds, dtype: DType) -> QParams:
        """Returns the qparams with the smallest scale that cover zero and the bounds."""
        low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
        if low == high:
            return QParams(dtype)
        if dtype is not DType.INT8:
            return QParams(dtype, max(-low, high) / dtype.max)
        scale = (high - low) / 255
        return QParams(dtype, scale, -128 - round(low / scale))

    @property
    def bounds(self) -> Bounds:
        return self.dequantize(self.dtype.min), self.dequantize(self.dtype.max)

    def dequantize(self, values: Any) -> Any:
        return (values - self.zero_point) * self.scale

    def quantize(self, reals: Any) -> Any:
        """Returns the nearest quantized values. Infinities saturate."""
        with np.errstate(over="ignore"):
            nearest = np.rint(np.asarray(reals, np.float64) / self.scale) + self.zero_point
        return np.clip(nearest, self.dtype.min, self.dtype.max).astype(np.int64)

    def scaled(self, factor: float) -> QParams:
        return QParams(self.dtype, self.scale * factor, self.zero_point)

    def as_type(self, dtype: DType) -> QParams:
        """Returns qparams of another width for the same range. From 8 bits to 16 this is exact."""
        if dtype is self.dtype:
            return self
        if (self.dtype, dtype) == (DType.INT8, DType.INT16):
            return QParams(dtype, int16_scale(self.scale))
        return QParams.covering(self.bounds, dtype)


# Masks are int8 holding 0 or 1, never TOSA bool, which the U55 lacks.
MASK = QParams(DType.INT8)
INT32 = QParams(DType.INT32)

# Integer tensors are reals with a scale of one. The quantizer checks that int64 values fit 32 bits.
INTEGER_QPARAMS = {
    torch.bool: MASK,
    torch.int8: QParams(DType.INT8),
    torch.uint8: QParams(DType.INT8, 1.0, -128),
    torch.int16: QParams(DType.INT16),
    torch.int32: INT32,
    torch.int64: INT32,
}
