"""The signal-to-quantization-noise ratio (SQNR), as every check and report here defines it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ethosu._support.compat import tree_leaves

#: The SQNR of an exact result. Its negative is the lowest that is reported.
EXACT_DB = 200.0


def decibels(signal: float, noise: float) -> float:
    """Returns the ratio of two powers in dB, limited to ``-EXACT_DB`` and ``EXACT_DB``."""
    if noise == 0:
        return EXACT_DB
    ratio = signal / noise
    if not ratio > 0:
        return -EXACT_DB
    return max(min(10 * math.log10(ratio), EXACT_DB), -EXACT_DB)


class Comparison:
    """Accumulates the error of one tensor over any number of calls.

    Elements whose expected value is NaN or infinite are left out of the sums, as no integer
    program can give them. ``non_finite`` counts them.
    """

    def __init__(self) -> None:
        self.signal = self.noise = self.product = self.power = 0.0
        self.equal = self.count = self.non_finite = 0
        self.is_real = True

    def add(self, want: Tensor, got: Tensor) -> None:
        """Adds one call's expected and actual values."""
        if want.shape != got.shape:
            raise ValueError(
                f"the model gives the shape {list(want.shape)} and the program {list(got.shape)}"
            )
        self.is_real = want.is_floating_point()
        self.equal += int((want == got).sum())
        self.count += want.numel()
        finite = want.isfinite()
        self.non_finite += int((~finite).sum())
        a, b = want.detach().double()[finite], got.detach().double()[finite]
        self.signal += float(a.square().sum())
        self.noise += float((a - b).square().sum())
        self.product += float((a * b).sum())
        self.power += float(b.square().sum())

    @property
    def sqnr_db(self) -> float:
        """The SQNR in dB."""
        return decibels(self.signal, self.noise)

    @property
    def cosine(self) -> float:
        """The cosine of the angle between the expected and the actual values."""
        norms = math.sqrt(self.signal * self.power)
        return self.product / norms if 0 < norms < math.inf else float(self.noise == 0)

    @property
    def agreement(self) -> float:
        """The share of the elements that are exactly equal."""
        return self.equal / self.count if self.count else 1.0


def compare(want: Sequence[Sequence[Tensor]], got: Sequence[Sequence[Tensor]]) -> list[Comparison]:
    """Compares the outputs of several calls, and returns one ``Comparison`` for each output."""
    outputs = [Comparison() for _ in want[0]]
    for call in zip(want, got, strict=True):
        for output, a, b in zip(outputs, *call, strict=True):
            output.add(a, b)
    return outputs


def sqnr_db(want: Tensor, got: Tensor) -> float:
    """Returns the SQNR of one tensor, for a test that passes or fails on it.

    Integers and bools score 0 dB unless they are exact. A NaN or an infinity that is not
    reproduced scores ``-EXACT_DB``.
    """
    if torch.equal(want, got):
        return EXACT_DB
    if not want.is_floating_point():
        return 0.0
    comparison = Comparison()
    comparison.add(*torch.broadcast_tensors(want, got))
    return -EXACT_DB if comparison.non_finite else comparison.sqnr_db


def tensors_in(results: Any) -> list[Tensor]:
    """Returns copies of the tensors in a model's nested results, as a list to compare."""
    return [leaf.detach().clone() for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]
