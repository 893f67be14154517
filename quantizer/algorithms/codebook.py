"""Fits the values that a layer's 4-bit weights can have. The U85's fast decoder looks them up."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_LIMIT = 127
# With their negatives and zero these are 15 values, of the 16 that the decoder's table holds.
_MAGNITUDES = 7
_ITERATIONS = 10


@dataclass(frozen=True)
class Codebook:
    """Fifteen int8 values, symmetric around zero."""

    #: The nearest of them to each whole number from -127 to 127.
    table: np.ndarray
    #: The factor on the weights' scale that they were fitted for.
    scale: float

    @staticmethod
    def fitted_to(units: Tensor) -> Codebook:
        """Returns the values with the least squared error, by Lloyd's algorithm.

        ``units`` are the weights in units of their scale, from -127 to 127.
        """
        bins = units.abs().round_().clamp_max_(_LIMIT).to(torch.uint8).flatten()
        counts, values = torch.bincount(bins, minlength=_LIMIT + 1).numpy(), np.arange(_LIMIT + 1)
        counts = counts + 1e-9  # even weights that are all zero have a density then
        # The best values are about as dense as the cube root of the weights' density.
        density = np.cumsum(np.cbrt(counts))
        shares = np.arange(_MAGNITUDES + 1) / (_MAGNITUDES + 0.5)
        levels = np.interp(shares * density[-1], np.r_[0, density], np.r_[0, values + 0.5])
        for _ in range(_ITERATIONS):
            nearest = _nearest_index(values, levels)
            totals = np.bincount(nearest, counts, len(levels))[1:]
            sums = np.bincount(nearest, counts * values, len(levels))[1:]
            np.divide(sums, totals, out=levels[1:], where=totals > 0)
        scale = levels[-1] / _LIMIT
        levels = np.rint(levels / scale)
        magnitudes = levels[_nearest_index(values, levels)].astype(np.float32)
        return Codebook(np.concatenate([-magnitudes[:0:-1], magnitudes]), float(scale))

    def nearest(self, whole: np.ndarray) -> np.ndarray:
        """Returns the nearest value to each of some whole numbers from -127 to 127."""
        return self.table[whole.astype(np.int16) + _LIMIT]


def _nearest_index(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.abs(values[:, None] - levels).argmin(1)
