"""Trades accuracy for smaller weights, with one parameter: the noise to add.

A coarser scale gives smaller integers, which Vela compresses into fewer bytes. Doubling a scale
saves a bit for each of its weights, so each layer gets noise in proportion to its weights. Within
a layer, scales follow the fourth root of the channels' sensitivity: the optimum is the square
root, but that trusts a few samples too much.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_ethosu.quantizer.algorithms.converted import Converted
from torch_ethosu.quantizer.algorithms.layers import find_layers
from torch_ethosu.quantizer.algorithms.rounding import Rounder

#: Fewer weights than this are not worth making smaller, unless a limit asks for it.
MIN_WEIGHTS = 8192


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0), *parts]).double()


class Coarsening:
    """Spreads an amount of noise over all layers' scales, so that it saves the most bytes."""

    def __init__(self, rounders: Sequence[Rounder]) -> None:
        self._rounders = free = [each for each in rounders if each.may_coarsen]
        #: How many weights can be coarser.
        self.weights = sum(each.weight.numel() for each in free)
        self._channels = [len(each.weight) for each in free]
        proportions, largest, means = [], [], []
        for each in free:
            v, magnitudes = each.sensitivity, each.weight.abs()
            within = (v / v.mean() + 0.05) ** -0.25
            proportions.append(within * (each.weight.numel() / (v * within**2).sum()).sqrt())
            largest.append(magnitudes.max().expand(len(v)))
            means.append(magnitudes.mean(1))
        # All of these have one value for each output channel of all layers.
        self._proportions, self._means = _joined(proportions), _joined(means)
        self._sensitivity = _joined([each.sensitivity for each in free])
        self._finest = _joined([each.finest for each in free])
        self._coarsest = torch.maximum(_joined(largest) / 2, self._finest)
        #: The noise that the coarsest scales add.
        self.most_noise = self._noise(self._coarsest)

    @staticmethod
    def without_data(model: Converted, weight_bits: int) -> Coarsening:
        """Returns a coarsening that rounds to nearest, and treats all layers alike."""
        return Coarsening([Rounder(group, None) for group in find_layers(model, weight_bits)])

    def _noise(self, scales: Tensor) -> float:
        return float(self._sensitivity @ (scales**2 - self._finest**2))

    def _bytes(self, scales: Tensor) -> float:
        """Estimates the compressed size, as the entropy of two-sided geometric distributions."""
        parts = zip(self._rounders, (self._means / scales).split(self._channels), strict=True)
        return sum(r.weight.numel() * float((1 + 5 * x.mean()).log2()) / 8 for r, x in parts)

    def _first_scales(self, is_enough: Callable[[Tensor], bool]) -> Tensor:
        """Returns the finest scales that are coarse enough, or else the coarsest."""

        def scales(exponent: float) -> Tensor:
            return (self._proportions * 2**exponent).clamp(self._finest, self._coarsest)

        low, high = -60.0, 30.0
        for _ in range(20):
            middle = (low + high) / 2
            low, high = (low, middle) if is_enough(scales(middle)) else (middle, high)
        return scales(high)

    def _scales(self, noise: float) -> Tensor:
        return self._first_scales(lambda scales: self._noise(scales) >= noise)

    def bytes_at(self, noise: float) -> float:
        """Returns about how many bytes the weights that can be coarser take with this noise."""
        return self._bytes(self._scales(noise))

    def noise_for(self, size: float) -> float:
        """Returns the noise at which ``bytes_at`` gives this size."""
        return self._noise(self._first_scales(lambda scales: self._bytes(scales) <= size))

    def describe(self, noise: float) -> str:
        """Returns how the report says how far the weights shrink."""
        return f"to about {self.bytes_at(noise) / self.bytes_at(0):.0%} of their size"

    def apply(self, model: Converted, noise: float) -> None:
        """Rounds the weights so as to add about this much noise to the targets."""
        parts = self._scales(noise).float().split(self._channels)
        for rounder, scales in zip(self._rounders, parts, strict=True):
            rounder.apply(model, scales)
