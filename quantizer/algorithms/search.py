"""Searches for the program that meets ``flash_limit`` and an accuracy floor with the fewest cycles.

A program is set by two choices: which layers have 16 bits, and how much noise the weights' scales
add. Estimates propose each trial, which is then compiled and, for a floor, run on the emulator.

1. The weights become as coarse as ``flash_limit`` needs, and no coarser.
2. If the floor is missed, the layers that gain most for their cycles get 16 bits.
3. What is left above the floor is spent on coarser weights, which are quicker to read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch.fx import GraphModule

from torch_ethosu._support import progress as _progress
from torch_ethosu.passes.ir import Origin
from torch_ethosu.quantizer.algorithms.coarsening import MIN_WEIGHTS
from torch_ethosu.quantizer.algorithms.converted import Converted
from torch_ethosu.quantizer.algorithms.goal import Accuracy, Floor, Program
from torch_ethosu.quantizer.algorithms.mixed_precision import Candidates, cheapest_cover
from torch_ethosu.quantizer.algorithms.recipe import Improvement
from torch_ethosu.quantizer.algorithms.widths import WidthGroup, by_group

_TRIALS = 5
_CLOSE_ENOUGH_DB = 0.25
_CLOSE_ENOUGH_FLASH = 0.015


@dataclass
class _Trial:
    """One choice, compiled. It is run only if its accuracy is asked for."""

    widened: Sequence[WidthGroup]
    noise: float
    program: Program
    floor: Floor | None

    @functools.cached_property
    def accuracy(self) -> Accuracy:
        assert self.floor is not None
        return self.floor.measure(self.program)

    @property
    def cost(self) -> tuple[int, int]:
        return self.program.cycles, self.program.flash


@dataclass(frozen=True)
class Outcome:
    """What the search found. If it missed, the module is left as the closest program."""

    flash: int
    #: These two are None without a floor.
    accuracy_before: Accuracy | None
    accuracy: Accuracy | None
    cycles_before: int
    #: None if no layer needed 16 bits.
    cycles_all_16_bit: int | None
    layers: list[Origin]
    candidates: int
    #: How far the weights shrank, or nothing if they did not.
    coarsened: str


class _Search:
    """The state of one search. It edits the module in place for each trial."""

    def __init__(
        self,
        model: Converted,
        improvement: Improvement,
        build: Callable[[GraphModule], Program],
        floor: Floor | None,
        flash_limit: float,
    ) -> None:
        self.model, self.improvement, self.build = model, improvement, build
        self.coarsening, self.floor, self.flash_limit = improvement.coarsening, floor, flash_limit
        self.candidates, self.start, self.noise = Candidates(model), model.checkpoint(), 0.0
        self.widest: _Trial | None = None
        self.needs_all_parts = True

    def apply(self, widened: Sequence[WidthGroup], noise: float) -> None:
        if noise != self.noise:
            self.model.restore(self.start)
            if noise and self.coarsening:
                self.coarsening.apply(self.model, noise)
        self.noise = noise
        self.candidates.apply(set(widened))

    def trial(self, widened: Sequence[WidthGroup], noise: float) -> _Trial:
        self.apply(widened, noise)
        return _Trial(widened, noise, self.build(self.model.module), self.floor)

    def fits(self, trial: _Trial) -> bool:
        return trial.program.flash <= self.flash_limit

    def is_accurate(self, trial: _Trial) -> bool:
        assert self.floor is not None
        lacks_part = self.needs_all_parts and trial.accuracy.has_poor_part
        return self.floor.is_met(trial.accuracy) and not lacks_part

    def shrunk(self, start: _Trial) -> _Trial:
        """Returns the trial with the finest weights that fits, or else the smallest."""
        coarsening = self.coarsening
        if self.fits(start) or not (coarsening and coarsening.weights):
            return start
        aim = self.flash_limit * (1 - _CLOSE_ENOUGH_FLASH / 2)
        too_large, best, last = start, None, start
        slope = 1.0  # of the real size over the estimated one
        for _ in _progress.track(range(_TRIALS + 1), "Fitting the flash"):
            size = coarsening.bytes_at(last.noise)
            noise = coarsening.noise_for(size + (aim - last.program.flash) / slope)
            if best and not too_large.noise < noise < best.noise:
                noise = (too_large.noise + best.noise) / 2
            if noise <= too_large.noise:
                break
            trial = self.trial(start.widened, noise)
            if change := coarsening.bytes_at(noise) - size:
                slope = min(max((trial.program.flash - last.program.flash) / change, 0.3), 3.0)
            too_large, best = (too_large, trial) if self.fits(trial) else (trial, best)
            if self.fits(last := trial) and trial.program.flash > 2 * aim - self.flash_limit:
                break
        if best or too_large.noise >= coarsening.most_noise:
            return best or too_large
        return self.trial(start.widened, coarsening.most_noise)

    def _widened_for_sqnr(self, narrow: _Trial, wide: _Trial, costs: np.ndarray) -> _Trial:
        """Returns the trial with the fewest cycles that was found to meet ``min_sqnr``."""
        floor, groups = self.floor, self.candidates.groups
        assert floor is not None and floor.min_sqnr is not None
        allowed, noise = 10 ** (-floor.min_sqnr / 10), narrow.accuracy.noise
        gains = self.candidates.gains(floor, np.flatnonzero(noise > allowed))
        gains *= (noise - wide.accuracy.noise).clip(0) / gains.sum(0).clip(1e-300)
        # The estimate is exact at both ends. In between, each trial corrects it.
        best, budget, tried = wide, np.full(len(noise), allowed), set()
        for _ in _progress.track(range(_TRIALS), "Trying 16-bit layers"):
            rows = cheapest_cover(gains, costs, noise - budget)
            if not rows or frozenset(rows) in tried:
                break
            tried.add(frozenset(rows))
            trial = self.trial([groups[row] for row in sorted(rows)], narrow.noise)
            if _stays_on_npu(trial, narrow) and floor.meets_sqnr(trial.accuracy):
                best = min(trial, best, key=lambda each: each.cost)
                if trial.accuracy.sqnr_db < floor.min_sqnr + _CLOSE_ENOUGH_DB:
                    break
            aim = allowed * 10 ** (-_CLOSE_ENOUGH_DB / 30)
            budget = noise - gains[rows].sum(0) + aim - trial.accuracy.noise
        return best

    def _widened_in_order(self, start: _Trial, wide: _Trial, costs: np.ndarray) -> _Trial:
        """Bisects on how many more layers to widen, as nothing predicts a user's metric."""
        assert self.floor is not None
        groups = self.candidates.groups
        if noise_by_tensor := self.improvement.noise_by_tensor:
            gains = np.array(
                [*map(by_group(self.candidates.group_of, noise_by_tensor).get, groups)]
            )
        else:
            gains = self.candidates.gains(self.floor, range(len(start.accuracy.noise)))
            gains = (gains / gains.sum(0).clip(1e-300)).sum(1)
        ranked = [groups[row] for row in np.argsort(-(gains + 1e-30) / costs, kind="stable")]
        ranked = [group for group in ranked if group not in start.widened]
        best, too_few, enough = wide, 0, len(ranked)
        for _ in _progress.track(range(_TRIALS), "Trying 16-bit layers"):
            if enough - too_few < 2:
                break
            count = max(round(math.sqrt(max(too_few, 1) * enough)), too_few + 1)
            trial = self.trial([*start.widened, *ranked[:count]], start.noise)
            if _stays_on_npu(trial, start) and self.is_accurate(trial):
                best, enough = min(trial, best, key=lambda each: each.cost), count
            else:
                too_few = count
        return best

    def widened(self, narrow: _Trial) -> _Trial:
        """Returns the quickest trial that was found to meet the floor, or else the closest."""
        floor = self.floor
        assert floor is not None
        with _progress.stage("Measuring it with 16 bits throughout"):
            program = self.candidates.widest(
                narrow.program, lambda groups: self.trial(groups, narrow.noise).program
            )
            self.widest = wide = _Trial(self.candidates.groups, narrow.noise, program, floor)
        self.needs_all_parts = not wide.accuracy.has_poor_part
        if self.is_accurate(narrow):
            return narrow
        if not self.is_accurate(wide):
            return max(narrow, wide, key=lambda each: floor.rank(each.accuracy))
        costs, best = self.candidates.costs(narrow.program, wide.program), narrow
        if not floor.meets_sqnr(narrow.accuracy):
            best = self._widened_for_sqnr(narrow, wide, costs)
        return best if self.is_accurate(best) else self._widened_in_order(best, wide, costs)

    def spent(self, start: _Trial) -> _Trial:
        """Returns the quickest trial with coarser weights that was found to meet the floor."""
        coarsening, floor = self.coarsening, self.floor
        assert floor is not None
        if not coarsening or coarsening.weights < MIN_WEIGHTS:
            return start
        now = start.accuracy.noise
        allowed = math.inf if floor.min_sqnr is None else 10 ** (-floor.min_sqnr / 10)
        if (now * 10 ** (_CLOSE_ENOUGH_DB / 10) > allowed).any():
            return start
        added = float(allowed - now.max()) if floor.min_sqnr is not None else math.inf
        if floor.min_metric is not None:
            added = min(added, 3 * float(now.sum()) or 1e-3)
        best, passed, failed = start, 0.0, math.inf
        for _ in _progress.track(range(_TRIALS), "Making weights smaller"):
            trial = self.trial(start.widened, min(start.noise + added, coarsening.most_noise))
            if self.is_accurate(trial) and self.fits(trial):
                best, passed = min(best, trial, key=lambda each: each.cost), added
                is_close = (trial.accuracy.noise * 10 ** (_CLOSE_ENOUGH_DB / 10) > allowed).any()
                if is_close or trial.noise >= coarsening.most_noise:
                    break
            else:
                failed = added
            used = ((trial.accuracy.noise - now) / (allowed - now)).max(initial=0)
            added *= min(0.96 / max(used, 1e-9), 6)
            if not passed < added < failed:
                added = math.sqrt(passed * failed) if passed else failed / 6
        return best

    def run(self, first: _Trial) -> _Trial:
        best = fitting = self.shrunk(first)
        floor = self.floor
        if floor is None or not self.fits(best):
            return best
        # 16-bit tables take flash, and the coarser weights that make up for them take accuracy.
        for _ in range(3):
            if self.is_accurate(best):
                break
            best = self.widened(fitting if best is fitting else self.trial((), best.noise))
            if self.fits(best):
                break
            if not self.fits(best := self.shrunk(best)):
                return fitting
        if self.is_accurate(best):
            return self.spent(best)
        return max(fitting, best, key=lambda each: floor.rank(each.accuracy))


def _stays_on_npu(trial: _Trial, before: _Trial) -> bool:
    return len(trial.program.cpu_nodes) <= len(before.program.cpu_nodes)


def search(
    model: Converted,
    improvement: Improvement,
    build: Callable[[GraphModule], Program],
    floor: Floor | None,
    flash_limit: int | None,
) -> Outcome:
    """Edits the module so that its program meets the floor and the limit, or comes closest."""
    state = _Search(model, improvement, build, floor, flash_limit or math.inf)
    with _progress.stage("Measuring the program as it is"):
        first = state.trial((), 0.0)
    best = state.run(first)
    state.apply(best.widened, best.noise)
    model.module.recompile()
    return Outcome(
        best.program.flash,
        first.accuracy if floor else None,
        best.accuracy if floor else None,
        first.program.cycles,
        state.widest.program.cycles if state.widest else None,
        [group.origin for group in best.widened],
        len(state.candidates.groups),
        state.coarsening.describe(best.noise) if state.coarsening and best.noise else "",
    )
