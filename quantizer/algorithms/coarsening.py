"""Trades accuracy for smaller weights, with one parameter: the noise to add.

A coarser scale gives smaller integers, which Vela compresses into fewer bytes. Doubling a scale
saves a bit for each of its weights, so each layer gets noise in proportion to its weights. Within
a layer, scales follow the fourth root of the channels' sensitivity: the optimum is the square
root, but that trusts a few samples too much.

The U85's fast decoder takes a whole byte for each weight, unless the layer has at most 16 different
ones. So in a model that needs this decoder, a layer gets 4-bit weights or keeps its finest scales.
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
# 4-bit weights save more bytes than others would for their noise, once the layer's share of all
# noise is this part of theirs: 1 / (8 ln 2).
_MIN_SHARE_FOR_4_BIT = 0.18


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0), *parts]).double()


class Coarsening:
    """Spreads an amount of noise over all layers' scales, so that it saves the most bytes."""

    def __init__(self, rounders: Sequence[Rounder], for_fast_decoder: bool = False) -> None:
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
        #: By the index of each layer that may get 4-bit weights, the scales with as much noise.
        self._4_bit_scales = {
            index: each.equal_to_4_bit()
            for index, each in enumerate(free)
            if for_fast_decoder and each.limit == 127
        }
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

    def _scales(self, exponent: float) -> tuple[Tensor, list[int]]:
        """Returns all channels' scales, and the indices of the layers that get 4-bit weights."""
        scales = (self._proportions * 2**exponent).clamp(self._finest, self._coarsest)
        parts, chosen = scales.split(self._channels), []
        for index, equal in self._4_bit_scales.items():
            v = self._rounders[index].sensitivity
            if v @ parts[index] ** 2 >= _MIN_SHARE_FOR_4_BIT * (v @ equal**2):
                parts[index].copy_(equal)
                chosen.append(index)
            else:
                parts[index].copy_(self._rounders[index].finest)
        return scales, chosen

    def _last_below(self, is_too_coarse: Callable[[Tensor], bool]) -> tuple[Tensor, list[int]]:
        """Returns what ``_scales`` does, at the largest exponent that is not too coarse."""
        low, high = -60.0, 30.0
        for _ in range(20):
            middle = (low + high) / 2
            too_coarse = is_too_coarse(self._scales(middle)[0])
            low, high = (low, middle) if too_coarse else (middle, high)
        return self._scales(low)

    def _with_noise(self, noise: float) -> tuple[Tensor, list[int]]:
        """Returns what ``_scales`` does, for as much of this noise as can be used."""
        scales, chosen = self._last_below(lambda scales: self._noise(scales) > noise)
        # A large layer's step to 4 bits may be too much, and leave room for those of smaller ones.
        parts, spare = scales.split(self._channels), noise - self._noise(scales)
        added = {
            index: float(self._rounders[index].sensitivity @ (equal**2 - parts[index] ** 2))
            for index, equal in self._4_bit_scales.items()
            if index not in chosen
        }
        for index in sorted(added, key=lambda i: added[i] / self._rounders[i].weight.numel()):
            if added[index] <= spare:
                parts[index].copy_(self._4_bit_scales[index])
                chosen.append(index)
                spare -= added[index]
        return scales, chosen

    def bytes_at(self, noise: float) -> float:
        """Returns about how many bytes the weights that can be coarser take with this noise."""
        return self._bytes(self._with_noise(noise)[0])

    def noise_for(self, size: float) -> float:
        """Returns the noise at which ``bytes_at`` gives this size."""
        return self._noise(self._last_below(lambda scales: self._bytes(scales) < size)[0])

    def describe(self, noise: float) -> str:
        """Returns how the report says how far the weights shrink."""
        return f"to about {self.bytes_at(noise) / self.bytes_at(0):.0%} of their size"

    def apply(self, model: Converted, noise: float) -> None:
        """Rounds the weights so as to add about this much noise to the targets."""
        scales, four_bit = self._with_noise(noise)
        parts = scales.float().split(self._channels)
        for index, (rounder, part) in enumerate(zip(self._rounders, parts, strict=True)):
            if index in four_bit:
                rounder.apply_4_bit(model)
            else:
                rounder.apply(model, part)
