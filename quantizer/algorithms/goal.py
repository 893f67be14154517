"""What a user can ask of a program's accuracy, and how a compiled program measures up to it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from torch_ethosu._support import sqnr
from torch_ethosu._support.slices import POOR_SLICE_DB, poor_slice
from torch_ethosu.passes.fx.methods import method_of

#: For each sample, the list of the model's output tensors.
Outputs = list[list[Tensor]]
#: Takes the float model's outputs and the program's, and returns a number. Higher is better.
Metric = Callable[[Outputs, Outputs], Any]


def score(metric: Metric, want: Outputs, got: Outputs) -> float:
    """Returns what the user's metric gives. It gets copies, which it may change."""
    result = metric(*([[x.clone() for x in call] for call in each] for each in (want, got)))
    try:
        value = float(result)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"the metric must return one number, and returned {result!r:.60}") from None
    return value


class Program(Protocol):
    """What a search needs to know of a compiled program."""

    target: str
    cycles: int
    flash: int
    #: The names of the FX nodes that fell back to the CPU.
    cpu_nodes: list[str]

    def cycles_by_node(self) -> Counter[str]: ...

    def outputs(self, samples: Sequence[Any]) -> Outputs: ...


@dataclass(frozen=True)
class Accuracy:
    """A program's accuracy on the held-out samples."""

    #: Of each real output, relative to its signal.
    noise: np.ndarray
    metric: float
    #: Whether part of an output, such as a detector's scores, is poor though the whole is not.
    has_poor_part: bool

    @property
    def sqnr_db(self) -> float:
        """The SQNR of the worst real output."""
        return -10 * math.log10(self.noise.max()) if self.noise.size else sqnr.EXACT_DB


@dataclass(frozen=True)
class Floor:
    """The least accuracy that the user accepts, and the samples that it is measured on."""

    min_sqnr: float | None
    metric: Metric | None
    min_metric: float | None
    samples: Sequence[Any]
    want: Outputs

    @property
    def real_outputs(self) -> list[tuple[str | None, int]]:
        """The method and the index of each real output."""
        calls = dict(zip(map(method_of, self.samples), self.want, strict=True))
        outputs = ((name, *each) for name, call in calls.items() for each in enumerate(call))
        return [(name, index) for name, index, x in outputs if x.is_floating_point()]

    def _values(self, outputs: Outputs, method: str | None, index: int) -> list[Tensor]:
        """Returns one output of a method, in each of its calls."""
        calls = zip(self.samples, outputs, strict=True)
        return [call[index] for sample, call in calls if method_of(sample) == method]

    def measure(self, program: Program) -> Accuracy:
        """Runs a program on the samples."""
        got = program.outputs(self.samples)
        real = [[self._values(x, *each) for x in (self.want, got)] for each in self.real_outputs]
        compared = [sqnr.compare(*([[x] for x in side] for side in pair))[0] for pair in real]
        noise = np.array([10 ** (-each.sqnr_db / 10) for each in compared])
        metric = math.nan
        if self.metric and self.min_metric is not None:
            metric = score(self.metric, self.want, got)
        is_poor = self.min_sqnr is not None and any(
            poor_slice(wanted, given, min(self.min_sqnr - 6, POOR_SLICE_DB))
            for wanted, given in real
        )
        return Accuracy(noise, metric, is_poor)

    def meets_sqnr(self, accuracy: Accuracy) -> bool:
        return self.min_sqnr is None or accuracy.sqnr_db >= self.min_sqnr

    def is_met(self, accuracy: Accuracy) -> bool:
        meets_metric = self.min_metric is None or accuracy.metric >= self.min_metric
        return meets_metric and self.meets_sqnr(accuracy)

    def rank(self, accuracy: Accuracy) -> tuple[float, ...]:
        """Returns a key that is larger for a program that comes closer to the floor."""
        if self.min_metric is None:
            return (accuracy.sqnr_db,)
        metric = -math.inf if math.isnan(accuracy.metric) else accuracy.metric
        return min(metric, self.min_metric), accuracy.sqnr_db
