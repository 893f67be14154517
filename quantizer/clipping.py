"""Finds the range with the least squared error, from the extremes that calibration saw.

torchao's HistogramObserver does the same by a search in Python, which takes longer than all the
rest of a compile, and clips tensors that are too small to have rare values.
"""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK_SIZE = 64
_TAIL_LENGTH = 4096
_MAX_CHUNKS = 256
# With fewer elements than this, an extreme is not known to be rare.
MIN_ELEMENTS = 4096
# Clipping errors count this many times as much as rounding errors: calibration sees fewer extremes
# than deployment will, and a large value tends to matter more.
CLIPPING_WEIGHT = 4.0


class _Tail:
    """The largest of the values that it is given."""

    def __init__(self) -> None:
        self.chunks: list[Tensor] = []
        self.length = 0

    def add(self, values: Tensor) -> None:
        self.chunks.append(values.cpu())
        self.length += len(values)
        if self.length > 16 * _TAIL_LENGTH or len(self.chunks) > _MAX_CHUNKS:
            self.length = min(self.length, _TAIL_LENGTH)
            kept = torch.cat(self.chunks).float().numpy()  # NumPy selects much faster
            self.chunks = [torch.tensor(np.partition(kept, -self.length)[-self.length :])]

    def clipping_errors(self, limits: Tensor) -> Tensor:
        """Returns, for each limit, the sum of squared errors from clipping the values to it."""
        kept = torch.cat(self.chunks).float().numpy()
        largest = np.sort(kept[kept > float(limits.min())])[-_TAIL_LENGTH:]
        values = torch.from_numpy(largest).double().flip(0)
        # They are sorted, so running sums give the errors of those above each limit.
        above = torch.searchsorted(-values, -limits)
        sums, squares = (F.pad(x.cumsum(0), (1, 0))[above] for x in (values, values.square()))
        return (squares - 2 * limits * sums + above * limits.square()).clamp_min(0)


class TailStatistics:
    """The two tails of a tensor's distribution, and how many values it has had."""

    def __init__(self) -> None:
        self.count = 0
        #: Zero is represented exactly, so only these values have a rounding error.
        self.nonzero_count = 0
        self.negated_lower, self.upper = _Tail(), _Tail()

    def add(self, tensor: Tensor, calls: int = 1) -> None:
        """Adds the values of one call, or of several that are stacked along the first axis."""
        rows = tensor.reshape(calls, -1)
        self.count += rows.numel()
        self.nonzero_count += int(rows.count_nonzero())
        # One extreme from each block is enough, and far quicker than sorting.
        whole = rows.shape[1] // _BLOCK_SIZE * _BLOCK_SIZE
        blocks, rest = (
            rows[:, :whole].unflatten(1, (_BLOCK_SIZE, whole // _BLOCK_SIZE)),
            rows[:, whole:],
        )
        self.negated_lower.add(torch.cat([blocks.amin(1), rest], 1).flatten().neg_())
        self.upper.add(torch.cat([blocks.amax(1), rest], 1).flatten())

    def best_range(self, low: float, high: float, steps: int) -> tuple[float, float]:
        """Returns the part of this range with the least sum of rounding and clipping errors."""
        if self.count < MIN_ELEMENTS:
            return low, high
        fractions = torch.linspace(1, 0.4, 61, dtype=torch.float64)
        negated_lows, highs = -low * fractions, high * fractions
        # In both tables, a row is a candidate for the lower end, and a column one for the upper.
        rounding = self.nonzero_count * ((negated_lows[:, None] + highs) / steps) ** 2 / 12
        below = self.negated_lower.clipping_errors(negated_lows)
        clipping = below[:, None] + self.upper.clipping_errors(highs)
        row, column = divmod(int((rounding + CLIPPING_WEIGHT * clipping).argmin()), len(fractions))
        return -float(negated_lows[row]), float(highs[column])
