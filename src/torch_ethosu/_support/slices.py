"""Finds the channels or slices of an output that are poor, although the whole may score well.

Large values hide small ones: scores that are concatenated with box coordinates can all be zero in
an output of 45 dB. But most slices with a low SQNR are harmless, such as a logit that happens to
be near zero. So a slice is judged alone only if it is of a much smaller magnitude than another, or
much noisier than the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ethosu._support.sqnr import decibels

#: A slice with less than this is poor. It is below the limit for a whole output, because slices
#: share one scale, and so the smaller ones always score lower.
POOR_SLICE_DB = 15.0
#: With fewer values than this, over all calls, a slice may score low by chance.
_FEWEST_VALUES = 8
#: By this factor a slice must be smaller or noisier than the others, in amplitude.
_APART = 8.0
#: A slice with a smaller share of nonzero values is a ReLU that is all but dead.
_ALIVE, _ALIVE_ELEMENT = 0.25, 0.9
#: In a longer vector, one small element is chance, and only a run of them is a slice.
_SHORT_VECTOR, _SHORTEST_RUN = 16, 4


@dataclass(frozen=True)
class Slice:
    """Some indices along one axis of an output, and the accuracy of their values."""

    axis: int
    indices: tuple[int, ...]
    sqnr_db: float
    #: The program gives one value at each index, and the model does not.
    is_constant: bool
    #: Its values are much smaller than others that share their scale.
    is_small: bool

    def __str__(self) -> str:
        runs = [f"{r[0]}" if len(r) == 1 else f"{r[0]} to {r[-1]}" for r in _runs(self.indices)]
        listed = ", ".join(runs[:4]) + (" and others" if len(runs) > 4 else "")
        return f"{'index' if len(self.indices) == 1 else 'indices'} {listed} of axis {self.axis}"


def _runs(indices: Sequence[int]) -> list[list[int]]:
    """Splits ascending indices into runs of neighbours."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][-1] == index - 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs


class SliceComparison:
    """Accumulates the error of each element of one real output, over any number of calls."""

    def __init__(self) -> None:
        self.calls = 0
        self._sums = self._low = self._high = torch.empty(0)

    def add(self, want: Tensor, got: Tensor) -> None:
        """Adds calls, which are stacked along the first axis. NaN and infinity count as zero."""
        finite = want.isfinite() & got.isfinite()
        a, b = want.double().where(finite, 0), got.double().where(finite, 0)
        terms = (a, a.abs(), a.square(), (a - b).square(), (a != 0).double())
        sums = torch.stack([term.sum(0) for term in terms])
        low, high = (torch.stack([end(a, 0), end(b, 0)]) for end in (torch.amin, torch.amax))
        if self.calls:
            sums, low, high = sums + self._sums, low.minimum(self._low), high.maximum(self._high)
        self._sums, self._low, self._high = sums, low, high
        self.calls += len(want)

    def _are_probabilities(self, axis: int, is_vector: bool) -> bool:
        """Returns whether the axis holds classes, of which the unlikely ones round to zero."""
        if self._low[0].min() < 0 or self._high[0].max() > 1:
            return False
        return is_vector or bool(((self._sums[0].sum(axis) / self.calls - 1).abs() < 1e-3).all())

    def _along(self, axis: int, below_db: float) -> Slice | None:
        shape = self._sums.shape[1:]
        elements = math.prod(shape) // shape[axis]
        count = elements * self.calls
        is_vector = elements == 1 or (axis > 0 and elements == shape[0])  # perhaps in a batch
        if shape[axis] == 1 or count < _FEWEST_VALUES:
            return None

        def by_index(x: Tensor) -> Tensor:
            return x.movedim(axis + 1, 1).reshape(len(x), shape[axis], -1)

        mean, magnitude, signal, noise, alive = by_index(self._sums).sum(2) / count
        if is_vector:  # Logits differ in their means, but vary alike.
            variation = (signal - mean.square()).clamp_min(0).sqrt()
            small = (2 * _APART * signal.sqrt() < variation.max()) & (alive >= _ALIVE_ELEMENT)
        else:
            small = (_APART * magnitude < magnitude.max()) & (alive >= _ALIVE)
        if self._are_probabilities(axis, is_vector):
            small[:] = False
        noisy = (noise > _APART**2 * noise.quantile(0.75, interpolation="lower")) & (
            noise * 1e4 > signal.mean()
        )
        poor = signal < noise * 10 ** (below_db / 10)
        runs = _runs((poor & small).nonzero().flatten().tolist())
        if is_vector and shape[axis] > _SHORT_VECTOR:
            runs = [run for run in runs if len(run) >= _SHORTEST_RUN]
        indices = sorted(set((poor & noisy).nonzero().flatten().tolist()).union(*runs))
        if not indices:
            return None
        spans = (by_index(self._high).amax(2) - by_index(self._low).amin(2))[:, indices]
        return Slice(
            axis,
            tuple(indices),
            decibels(float(signal[indices].sum()), float(noise[indices].sum())),
            is_constant=bool(spans[0].any() and not spans[1].any()),
            is_small=bool(runs),
        )

    def poor(self, below_db: float = POOR_SLICE_DB) -> Slice | None:
        """Returns the slices with less than ``below_db``, on the axis where they are worst."""
        if not self._sums.numel():
            return None
        found = (self._along(axis, below_db) for axis in range(self._sums.dim() - 1))
        return min(filter(None, found), key=lambda each: each.sqnr_db, default=None)

    @property
    def is_constant(self) -> bool:
        """Whether the program gives the same in every call, and the model does not."""
        if not self._sums.numel():
            return False
        want, got = self._high - self._low
        peak = self._high[0].abs().maximum(self._low[0].abs()).max()
        return bool(not got.any() and want.max() > 1e-4 * peak)  # more than float rounding


def poor_slice(
    want: Sequence[Tensor], got: Sequence[Tensor], below_db: float = POOR_SLICE_DB
) -> Slice | None:
    """Returns the poor slices of one real output, given its value in each of several calls."""
    comparison = SliceComparison()
    for a, b in zip(want, got, strict=True):
        comparison.add(a[None], b[None])
    return comparison.poor(below_db)
