"""Collects the outputs that a user's metric is given."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor

from torch_ethosu._api.findings import Model
from torch_ethosu._api.samples import Sample, rows_in
from torch_ethosu.quantizer.algorithms.goal import Metric, Outputs, score


class MetricRecorder:
    """Keeps the model's and the program's outputs for each sample, and then scores them."""

    def __init__(self, metric: Metric, batch: int | None) -> None:
        self._metric, self._batch = metric, batch
        self.want: Outputs = []
        self.got: Outputs = []

    def keep(self, side: Outputs, sample: Sample, outputs: list[Tensor]) -> list[Tensor]:
        """Adds a call's outputs to ``want`` or ``got``, without the rows that filled its batch."""
        rows = rows_in(sample, self._batch)
        side.append([(x[:rows] if x.shape[:1] == (self._batch,) else x).clone() for x in outputs])
        return outputs

    def watching(
        self, reference: Callable[[], Model], program: Model
    ) -> tuple[Callable[[], Model], Model]:
        """Wraps the function that makes the float model, and the program, to keep their outputs."""

        def watched(model: Model, side: Outputs) -> Model:
            return lambda sample: self.keep(side, sample, model(sample))

        first = [watched(reference(), self.want)]  # a second one only looks for random outputs
        return lambda: first.pop() if first else reference(), watched(program, self.got)

    def score(self, notes: list[str]) -> float | None:
        """Returns the metric. If that is not finite, which JSON cannot hold, it adds a note."""
        if math.isfinite(value := score(self._metric, self.want, self.got)):
            return value
        notes.append(f"the metric is {value}")
        return None
