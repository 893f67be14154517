"""Weights that stay in 8 bits while they are lowered.

As floats, the weights of a language model would take twelve times their memory, and most of the
time of legalization.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.legalize.tensors import BLOCK_ELEMENTS, Const


class Dequantized(Const):
    """A constant that is ``integers * scales``. Both have its shape, and the scales are finite."""

    scales: Tensor

    def __init__(self, integers: Tensor, scales: Tensor) -> None:
        self.integers, self.scales, self.shape = integers, scales, tuple(integers.shape)

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return self.integers * self.scales

    @property
    def is_scalar(self) -> bool:
        return self.integers.numel() == 1

    def transformed(self, function: Callable[[Tensor], Tensor]) -> Const:
        return Dequantized(function(self.integers), function(self.scales))

    def blocks(self) -> Iterator[np.ndarray]:
        width = self.shape[-1] if self.shape else 1
        rows = max(BLOCK_ELEMENTS // width, 1)
        integers, scales = (x.reshape(-1, width).split(rows) for x in (self.integers, self.scales))
        return (Const(block).data for block in map(torch.mul, integers, scales))


class Rows:
    """The weights of a convolution, with one row for each output channel."""

    #: For each row: the quantizer's scale, or else the smallest that fits; and the sum of the
    #: absolute values.
    scales: np.ndarray
    magnitudes: np.ndarray

    def __init__(self, weights: Const) -> None:
        self._weights = weights = weights.reshape((weights.shape[0], -1))
        self._integers = _as_quantized(weights)
        if self._integers is None:
            self.scales = _smallest_scales(weights)
            self.magnitudes = np.abs(weights.data).sum(1)
        else:
            assert weights.scales is not None
            self.scales = weights.scales[:, 0].double().numpy()
            self._sums = _absolute_sums(self._integers)
            self.magnitudes = self._sums * self.scales

    def quantized(self, scales: np.ndarray) -> tuple[np.ndarray, int]:
        """Returns the rows as int8 with these scales, and the largest absolute sum of a row."""
        if self._integers is None:
            integers = np.rint(self._weights.data / scales[:, None]).astype(np.int8)
        elif (changed := scales != self.scales).any():
            integers = self._integers.copy()
            reals = integers[changed] * self.scales[changed, None].astype(np.float32)
            integers[changed] = np.rint(reals / scales[changed, None])
        else:
            return self._integers, int(self._sums.max())
        return integers, int(_absolute_sums(integers).max())


def _absolute_sums(integers: np.ndarray) -> np.ndarray:
    return np.abs(integers).sum(1, dtype=np.int64)


def _as_quantized(rows: Const) -> np.ndarray | None:
    """Returns the quantizer's integers, if each row has one scale and the NPU can take them."""
    if not isinstance(rows, Dequantized) or (rows.shape[1] > 1 and rows.scales.stride(1)):
        return None
    integers = rows.integers.numpy()
    return integers if integers.min() > -128 else None


def _smallest_scales(weights: Const) -> np.ndarray:
    """Returns the scale of each row: the quantizer's, or else the smallest that fits."""
    rows = weights.data
    largest = np.abs(rows).max(1)
    if weights.scales is not None:
        given = weights.scales.numpy()
        scales = given.max(1).astype(np.float64)
        if (largest < 127.5 * scales).all() and ((given == scales[:, None]) | (rows == 0)).all():
            return scales
    whole = (rows == np.rint(rows)).all(1) & (largest <= 127) & (np.count_nonzero(rows, 1) > 1)
    return np.where(whole, 1.0, largest / 127)
