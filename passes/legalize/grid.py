"""The real numbers that an integer tensor stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_ethosu.passes.ir import DType

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Grid:
    """``real = (code - zero_point) * scale``. Only int8 can have a zero point."""

    dtype: DType
    scale: float = 1.0
    zero_point: int = 0

    @staticmethod
    def covering(bounds: Bounds, dtype: DType) -> Grid:
        """The finest grid that holds zero and the bounds."""
        low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
        if low == high:
            return Grid(dtype)
        if dtype is not DType.INT8:
            return Grid(dtype, max(-low, high) / dtype.max)
        scale = (high - low) / 255
        return Grid(dtype, scale, -128 - round(low / scale))

    @property
    def bounds(self) -> Bounds:
        return self.real(self.dtype.min), self.real(self.dtype.max)

    def real(self, codes: Any) -> Any:
        return (codes - self.zero_point) * self.scale

    def codes(self, reals: Any) -> Any:
        """The nearest codes. Infinities saturate."""
        with np.errstate(over="ignore"):
            nearest = np.rint(np.asarray(reals, np.float64) / self.scale) + self.zero_point
        return np.clip(nearest, self.dtype.min, self.dtype.max).astype(np.int64)

    def scaled(self, factor: float) -> Grid:
        return Grid(self.dtype, self.scale * factor, self.zero_point)

    def as_type(self, dtype: DType) -> Grid:
        """A grid of another width for the same range. From 8 bits to 16, no value moves."""
        if dtype is self.dtype:
            return self
        if (self.dtype, dtype) == (DType.INT8, DType.INT16):
            return Grid(dtype, self.scale / 128)
        return Grid.covering(self.bounds, dtype)


# Masks are int8 holding 0 or 1, never TOSA bool, which the U55 lacks.
MASK = Grid(DType.INT8)
INT32 = Grid(DType.INT32)

# Integer tensors are reals with a step of one. The quantizer checks that int64 values fit 32 bits.
INTEGER_GRIDS = {
    torch.bool: MASK,
    torch.int8: Grid(DType.INT8),
    torch.uint8: Grid(DType.INT8, 1.0, -128),
    torch.int16: Grid(DType.INT16),
    torch.int32: INT32,
    torch.int64: INT32,
}
