"""Finds the range with the least squared error, from the tails of what calibration saw.

torchao's HistogramObserver does the same by a search in Python, which takes longer than all the
rest of a compile, and clips tensors too small to have rare values.
"""

from __future__ import annotations

import torch
from torch import Tensor

_BLOCK, _KEPT = 64, 4096
_FEWEST = 4096  # elements, below which an extreme is not known to be rare
# Calibration sees fewer extremes than use will, and a large value tends to matter more.
_CLIPPING_WEIGHT = 4.0


class Sample:
    """The largest and smallest values seen, and how many values were rounded at all."""

    def __init__(self) -> None:
        self.count = self.rounded = 0
        self.tails: list[list[Tensor]] = [[], []]

    def add(self, tensor: Tensor) -> None:
        flat = tensor.flatten()
        self.count += flat.numel()
        self.rounded += int(flat.count_nonzero())
        # One extreme from each block is enough, and far quicker than sorting.
        blocks = flat[: flat.numel() // _BLOCK * _BLOCK].reshape(_BLOCK, -1)
        rest = flat[blocks.numel() :]
        for tail, extremes in zip(self.tails, (-blocks.amin(0), blocks.amax(0)), strict=True):
            tail.append(torch.cat([extremes, rest if tail is self.tails[1] else -rest]))
            if sum(map(len, tail)) > 16 * _KEPT:
                tail[:] = [torch.cat(tail).topk(_KEPT).values]

    def best_range(self, low: float, high: float, steps: int) -> tuple[float, float]:
        if self.count < _FEWEST:
            return low, high
        fractions = torch.linspace(1, 0.4, 61, dtype=torch.float64)
        ends, losses = [], []
        for tail, end in zip(self.tails, (-low, high), strict=True):
            values = torch.cat(tail).cpu().double()
            values = values.topk(min(_KEPT, len(values))).values
            ends.append(end * fractions)
            losses.append((values - ends[-1][:, None]).clamp_min(0).square().sum(1))
        rounding = self.rounded * ((ends[0][:, None] + ends[1]) / steps) ** 2 / 12
        best = int((rounding + _CLIPPING_WEIGHT * (losses[0][:, None] + losses[1])).argmin())
        return -float(ends[0][best // len(fractions)]), float(ends[1][best % len(fractions)])
