"""Ranks the layers that could have 16 bits, by what they gain for their cycles.

Gradients estimate what each layer gains, and two compiles what it costs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable

import numpy as np
import torch
from torch.fx import Node

from torch_ethosu._support import progress as _progress
from torch_ethosu.passes.fx.methods import method_of
from torch_ethosu.quantizer.algorithms import sensitivity
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    has_weights,
    nearest_quantizers,
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.goal import Floor, Program
from torch_ethosu.quantizer.algorithms.run import fake_quantize
from torch_ethosu.quantizer.algorithms.widths import WidthGroup, find_width_groups

#: No layer counts as free, so that one that gains next to nothing is left alone.
_LEAST_COST = 0.001


def cheapest_cover(gains: np.ndarray, costs: np.ndarray, needed: np.ndarray) -> list[int]:
    """Chooses rows of low cost whose gains add up to what each column needs.

    It chooses greedily, and then drops the rows that later ones made unnecessary.
    """
    chosen: list[int] = []
    left, useful = needed.copy(), np.ones(len(costs))
    while (left > 0).any():
        worth = (np.minimum(gains, left.clip(0)) / needed.clip(1e-300)).sum(1) * useful / costs
        if not worth.max() > 0:
            return chosen
        chosen.append(best := int(worth.argmax()))
        useful[best], left = 0, left - gains[best]
    for row in sorted(chosen, key=lambda row: -costs[row]):
        if (left + gains[row] <= 0).all():
            chosen.remove(row)
            left += gains[row]
    return chosen


class Candidates:
    """The layers that still have 8 bits."""

    def __init__(self, model: Converted) -> None:
        self.model, self.varying = model, varying_nodes(model.module)
        self.group_of = find_width_groups(model)
        self.groups = list(dict.fromkeys(self.group_of.values()))
        self.by_name = {node.name: node for node in self.varying}

    def apply(self, chosen: Collection[WidthGroup]) -> None:
        """Widens these layers, and sets all others back to 8 bits."""
        for group in dict.fromkeys(self.group_of.values()):
            group.set_width(group in chosen)

    def _next_to(self, node: Node, downstream: bool) -> list[WidthGroup]:
        """Returns the layers that an operator writes, or else those that it reads."""
        quantizers = nearest_quantizers(node, self.varying, downstream)[0]
        return [self.group_of[q] for q in quantizers if q in self.group_of]

    def widest(self, narrow: Program, build: Callable[[list[WidthGroup]], Program]) -> Program:
        """Compiles with every layer in 16 bits that stays on the NPU, and drops the others."""
        known = set(narrow.cpu_nodes)
        while True:
            built = build(self.groups)
            refused = set(built.cpu_nodes) - known
            if not refused or not self.groups:
                return built
            for downstream in (False, True):
                lost = [self.by_name[name] for name in refused if name in self.by_name]
                suspects = {group for node in lost for group in self._next_to(node, downstream)}
                if not suspects.isdisjoint(self.groups):
                    break
            kept = [group for group in self.groups if group not in suspects]
            self.groups = kept if len(kept) < len(self.groups) else []

    def costs(self, narrow: Program, wide: Program) -> np.ndarray:
        """Returns the cycles that widening each layer adds.

        An operator with weights is slowed only by its input's width. Any other operator's extra
        cycles are shared among its inputs and its output.
        """
        extra, costs = Counter[str](), dict.fromkeys(self.group_of.values(), 0.0)
        extra.subtract(narrow.cycles_by_node())
        extra.update(wide.cycles_by_node())
        for name, cycles in extra.items():
            if (node := self.by_name.get(name)) is not None:
                groups = self._next_to(node, False)
                groups += [] if has_weights(node) else self._next_to(node, True)
                for group in groups:
                    costs[group] += cycles / len(groups)
        least = _LEAST_COST * max(narrow.cycles, 1)
        return np.array([max(costs[group], 0) + least for group in self.groups])

    def gains(self, floor: Floor, columns: Iterable[int]) -> np.ndarray:
        """Estimates, for each layer and real output, the noise that 16 bits would remove."""
        run, random = sensitivity.FloatRun(self.model.module), sensitivity.generator()
        row_of = {group: row for row, group in enumerate(self.groups)}
        real, columns = floor.real_outputs, list(columns)
        gains = np.zeros((len(self.groups), len(real)))
        for sample in _progress.track(floor.samples, "Finding the noisiest layers"):
            with torch.enable_grad():
                results = run(sample)
            for column in columns:
                method, index = real[column]
                if method != method_of(sample):
                    continue
                for q, weight in run.sensitivities(results[index], len(floor.samples), random):
                    if (group := self.group_of.get(q)) in row_of:
                        x = run.before_rounding[q]
                        narrow, wide = (
                            sensitivity.noise(weight, fake_quantize(x, *each) - x)
                            for each in group.qparams[q]
                        )
                        gains[row_of[group], column] += max(narrow - wide, 0)
        return gains
