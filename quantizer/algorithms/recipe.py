"""The order of the steps that improve on plain calibration, and the check that each must pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.fx import Node

from torch_ethosu._support import progress as _progress
from torch_ethosu._support.plural import count
from torch_ethosu.passes.canonicalize.editor import is_pure
from torch_ethosu.passes.fx import state
from torch_ethosu.quantizer.algorithms import cheap_widening, massive_activations, weighted_clipping
from torch_ethosu.quantizer.algorithms.cheap_widening import Hardware
from torch_ethosu.quantizer.algorithms.coarsening import MIN_WEIGHTS, Coarsening
from torch_ethosu.quantizer.algorithms.converted import Converted, shape_of
from torch_ethosu.quantizer.algorithms.layers import find_layers, positions_of
from torch_ethosu.quantizer.algorithms.rounding import Rounder
from torch_ethosu.quantizer.algorithms.simulation import Noise, Simulation
from torch_ethosu.quantizer.algorithms.smoothing import Recalibration, Smoother
from torch_ethosu.quantizer.algorithms.statistics import Statistics
from torch_ethosu.quantizer.algorithms.widths import WidthGroup
from torch_ethosu.quantizer.segments import MIN_SAMPLES, Segment

# Beyond this SQNR, only smaller weights are worth working for.
_ACCURATE_DB = 40.0
# A step may cost one target this much, if the targets gain on the whole.
_MAX_LOSS_DB = 0.5
# A loss of more than this is no chance, however noisy the model is.
_CLEAR_HARM_DB = 2.0
# A result below this SQNR gives up at most this much for smaller weights.
_GOOD_DB, _MAX_SPENT_DB = 30.0, 0.5
_RESERVE_DB = 0.1
# This much of a gain is not counted on, however well the held-out samples agree on it.
_UNSURE_DB = 0.3
# A trial that misses its aim still passes if it keeps this share of the gain, in dB.
_KEPT_SHARE = 0.25
# The search aims for at most this share of the noise that a result may get.
_SHARE_OF_LIMIT = 0.65
# A share of a target's noise that is too small to measure.
_NEGLIGIBLE = 0.02
# Weights that are fitted to n samples add up to 1 + this / sqrt(n) times as much noise on real
# data as on the held-out samples, which are more like the others.
_DOUBT_OF_SAMPLES = 3.2
# In a target of n values, chance can make the weights' noise 1 + this / n times what is expected.
_DOUBT_OF_VALUES = 4.0
# A gain of more than this for each held-out call is mostly chance, and is not spent.
_MAX_GAIN_PER_CALL_DB = 1.2
# Noise estimates mean little for a target below this SQNR.
_MIN_TRUSTED_DB = 8.0
# Weights that would keep more than this share of their size stay as they are.
_MAX_SIZE_LEFT = 0.99
# A trial's noise varies with the rounding, most of all in small models, whose trials are quick.
_TRIALS, _TRIALS_IF_SMALL, _SMALL_WEIGHTS = 3, 5, 10**6
# More weights than this are rounded to nearest. Anything else keeps three more copies of them, and
# the few samples of so large a model say too little about its layers' inputs.
_MAX_ROUNDED_WEIGHTS = 2**26


@dataclass(frozen=True)
class Step:
    """One step that was tried. The SQNRs are the worst result's, simulated on held-out samples."""

    name: str
    applied: bool
    #: What it changed, such as "12 tensors".
    extent: str
    sqnr_db_before: float
    sqnr_db: float


@dataclass(frozen=True)
class Terms:
    """What the steps may do."""

    weight_bits: int = 8
    #: None keeps every tensor's type.
    hardware: Hardware | None = None
    #: The inputs and outputs that must not be widened.
    kept_narrow: Collection[Node] = ()
    #: Given some operators, returns those that the module as it is now would run on the CPU.
    on_cpu: Callable[[Collection[Node]], set[Node]] = lambda _: set()
    #: Whether spare accuracy is spent on smaller weights.
    spend: bool = True
    #: Given each dense layer's number of weights and of output positions, returns whether the
    #: program will use the U85's fast weight decoder.
    needs_fast_decoder: Callable[[list[tuple[int, int]]], bool] = lambda _: False
    #: Whether a search will follow, which needs ``Improvement.coarsening`` for any model.
    for_search: bool = False


@dataclass
class Improvement:
    """What ``improve`` did."""

    steps: list[Step] = field(default_factory=list)
    held_out: int = 0
    #: Why no step was tried, if so.
    skipped: str = ""
    #: For a search that follows: how to make weights smaller, and each 8-bit tensor's noise.
    coarsening: Coarsening | None = None
    noise_by_tensor: dict[Node, float] = field(default_factory=dict)


class _Recipe:
    #: The noise after plain calibration, and with the steps that are kept so far.
    plain: Noise
    noise: Noise

    def __init__(self, model: Converted, segments: Sequence[Segment], terms: Terms) -> None:
        self.model, self.terms = model, terms
        self.weights = find_layers(model, terms.weight_bits)
        if terms.weight_bits < 8:  # as the backend would round them
            for layer in (layer for group in self.weights for layer in group):
                layer.set_float(model, layer.weight, layer.bias)
        self.simulation = Simulation(model, segments)
        self.done = Improvement(held_out=self.simulation.held_calls)

    def _is_better(self, noise: Noise, doubt: float, least_db: float) -> bool:
        """Returns whether the targets gain ``least_db``, and ``doubt`` standard errors more."""
        gains, errors = noise.gains_over(self.noise)
        over_plain, margins = noise.gains_over(self.plain)
        now, results = self.noise.by_target, noise.results
        # Beside a decision with ten times its noise, a result's own noise goes unnoticed.
        matters = now > max(1e-3 * now.max(), 0.1 * now[results:].max(initial=0))
        # Noisy targets count for more, but the results that matter always count.
        weights = np.sqrt(now)
        if matters[:results].any():
            weights[results:] *= min(1, weights[:results].sum() / weights.sum() * 2)
        return bool(
            np.average(gains - doubt * errors, weights=weights) > least_db
            and ((over_plain + margins)[matters] > -_MAX_LOSS_DB).all()
            # Where a decision is noisier than the results, it is what the user will notice.
            and (noise.sqnr_db >= self.plain.sqnr_db or noise.lowest_db < noise.sqnr_db - 3)
        )

    @contextmanager
    def _checked(
        self, name: str, doubt: float, least_db: float = 0.02, is_needed: bool = False
    ) -> Iterator[list[str]]:
        """Keeps the edits made in this context if they help. It yields a list for their extent.

        Edits that are known to be needed are kept unless they do clear harm.
        """
        checkpoint, extent = self.model.checkpoint(), list[str]()
        with _progress.stage(f"Trying {name}"):
            yield extent
            if not extent:
                return
            noise = self.simulation.measure()
        if is_needed:
            applied = noise.lowest_db > self.noise.lowest_db - _CLEAR_HARM_DB
        else:
            applied = self._is_better(noise, doubt, least_db)
        self.done.steps.append(Step(name, applied, extent[0], self.noise.sqnr_db, noise.sqnr_db))
        if applied:
            self.noise = noise
        else:
            self.model.restore(checkpoint)

    def _scale_streams(self) -> None:
        if streams := massive_activations.find(self.simulation, self.weights):
            # Other noise may hide its gain until later steps. Unless it is sure to be needed, it
            # must be worth its operators.
            is_needed = any(x.is_severe for x in streams)
            with self._checked("massive activations", 0.5, 0.3, is_needed) as extent:
                for stream in streams:
                    massive_activations.apply(self.model, stream, self.weights)
                extent.append(count(sum(int((x.scales > 1).sum()) for x in streams), "channel"))

    def _smooth(self) -> None:
        smoother = Smoother(self.simulation, self.weights)
        for name, sources in (
            ("smoothing", smoother.smoothed),
            ("equalization", smoother.equalized),
        ):
            if sources:
                with self._checked(name, doubt=0.5) as extent:
                    recalibration = Recalibration(self.simulation, smoother.apply(sources))
                    recalibration.observe(held=False)
                    extent.append(count(len(sources), "tensor"))
                if self.done.steps[-1].applied:
                    recalibration.observe(held=True)

    def _must_round(self) -> bool:
        """Returns whether the user has asked for weights that rounding to nearest would spoil."""
        return self.terms.for_search or any(group[0].limit < 127 for group in self.weights)

    def _round(self, statistics: Statistics) -> Coarsening:
        # A method that calibration calls only once or twice has no call to check a rounding on.
        pairs = zip(self.weights, statistics.layers, strict=True)
        rounders = [Rounder(group, seen if seen.held.values else None) for group, seen in pairs]
        statistics.layers.clear()
        inexact = [each for each in rounders if not each.is_exact]
        with self._checked("bias correction", doubt=0.0) as extent:
            for rounder in inexact:
                rounder.apply(self.model, feedback=False)
            if inexact:
                extent.append(count(len(inexact), "layer"))
        with self._checked("error feedback", doubt=0.0) as extent:
            with_feedback = [each for each in rounders if each.has_feedback]
            for rounder in with_feedback:
                rounder.apply(self.model)
            if with_feedback:
                extent.append(count(len(with_feedback), "layer"))
        dense = (group for group in self.weights if not group[0].is_depthwise)
        sizes = [(group[0].weight.numel(), max(map(positions_of, group))) for group in dense]
        return Coarsening(rounders, self.terms.needs_fast_decoder(sizes))

    def _widen(self, name: str, chosen: dict[WidthGroup, list[Node]], least_db: float) -> None:
        with self._checked(name, 0.0, least_db) as extent:
            neighbours = {node for operators in chosen.values() for node in operators}
            for group in chosen:
                group.set_width(True)
            if refused := self.terms.on_cpu(neighbours):
                for group in chosen:
                    group.set_width(False)
                refused -= self.terms.on_cpu(refused)
                chosen = {g: near for g, near in chosen.items() if refused.isdisjoint(near)}
                for group in chosen:
                    group.set_width(True)
            if chosen:
                extent.append(count(len(chosen), "layer"))

    def _allowed_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the noise to aim for at each target, and the most that a trial may show.

        They differ where the held-out samples measure the noise only roughly.
        """
        gains, errors = self.noise.gains_over(self.plain)
        gains = np.minimum(gains, _MAX_GAIN_PER_CALL_DB * self.simulation.held_calls)
        now, results = self.noise.by_target, self.noise.results
        most_db = np.minimum(gains, np.maximum(-10 * np.log10(now) - _GOOD_DB, _MAX_SPENT_DB))
        most_db[results:] = np.maximum(gains[results:], 0) + _MAX_LOSS_DB
        # A result without a gain to spend is not the worst one, or nothing would be tried.
        most = np.maximum(10 ** ((most_db - _RESERVE_DB) / 10) - 1, _NEGLIGIBLE)
        spare = 10 ** ((gains - np.maximum(errors / 2, _UNSURE_DB)) / 10) - 1
        spare /= 1 + _DOUBT_OF_SAMPLES / math.sqrt(self.simulation.fitted_calls)
        spare /= 1 + _DOUBT_OF_VALUES / np.array(
            [shape_of(x).numel() for x in self.simulation.signal]
        )
        spare = np.minimum(spare, _SHARE_OF_LIMIT * most)
        spare[results:] = most[results:]
        aim = now * (1 + spare.clip(_NEGLIGIBLE, most))
        return aim, np.minimum(aim * 10 ** (errors / 10), now * (1 + most))

    def _passes(self, trial: Noise, most: np.ndarray) -> bool:
        """Returns whether coarser weights leave each target with little enough noise.

        The steps so far were kept for measuring well, partly by chance, which any new rounding
        undoes. So a trial may exceed ``most`` somewhat, but never plain calibration's noise, and
        a result that ends below ``_GOOD_DB`` never loses more than ``_MAX_SPENT_DB``.
        """
        now, plain, results = self.noise.by_target, self.plain.by_target, self.noise.results
        good = 10 ** (-_GOOD_DB / 10)
        by_chance = most * 10 ** (trial.gains_over(self.noise)[1] / 10)
        with_gain = np.minimum(plain * (now / plain) ** _KEPT_SHARE, good)
        allowed = np.maximum(most, np.minimum(np.maximum(by_chance, with_gain), plain))
        limit = np.maximum(now * 10 ** (_MAX_SPENT_DB / 10), good)
        allowed[:results] = np.minimum(allowed, limit)[:results]
        return bool((trial.by_target <= allowed).all())

    def _spend(self, coarsening: Coarsening) -> None:
        """Searches for the coarsest weights that keep every target within what it can spare."""
        now, (aim, most) = self.noise.by_target, self._allowed_noise()
        worst = now[: self.noise.results].argmax()
        if (
            self.noise.lowest_db < _MIN_TRUSTED_DB
            or aim[worst] < (1 + 2 * _NEGLIGIBLE) * now[worst]
        ):
            return
        before, fits = self.model.checkpoint(), False
        # The targets are likely to get the new noise in proportion to what they have. The search
        # only goes down from there: the estimate allows for new data, which the trials cannot.
        noise = float(now.sum()) * float(np.median(aim / now - 1))
        if coarsening.bytes_at(noise) > _MAX_SIZE_LEFT * coarsening.bytes_at(0):
            return
        trials = _TRIALS_IF_SMALL if coarsening.weights < _SMALL_WEIGHTS else _TRIALS
        for _ in _progress.track(range(trials), "Making weights smaller"):
            coarsening.apply(self.model, noise)
            reached, extent = self.simulation.measure(), coarsening.describe(noise)
            if fits := self._passes(reached, most):
                break
            used = float(((reached.by_target - now) / (aim - now)).max())
            noise *= min(max(0.9 / used, 0.25), 0.7)
        if not fits:
            self.model.restore(before)
        step = Step("coarser weights", fits, extent, self.noise.sqnr_db, reached.sqnr_db)
        self.done.steps.append(step)

    def run(self) -> Improvement:
        if not self.simulation.signal:
            return Improvement(skipped="no result depends on a real value")
        self.plain = self.noise = self.simulation.measure()
        size = sum(group[0].weight.numel() for group in self.weights)
        is_small = size < MIN_WEIGHTS
        is_accurate = self.plain.by_target.max() < 10 ** (-_ACCURATE_DB / 10)
        if is_small and is_accurate and not self.terms.for_search:
            return Improvement(skipped="that is accurate, and the weights are few")
        self._scale_streams()
        self._smooth()
        rounds = self._must_round() or size <= _MAX_ROUNDED_WEIGHTS
        weights = self.weights if rounds else []
        statistics = Statistics(self.simulation, self.model.activations(), weights)
        self.done.coarsening = coarsening = self._round(statistics) if rounds else Coarsening([])
        with self._checked("clipping", doubt=0.5) as extent:
            if changed := weighted_clipping.clip(self.simulation, statistics):
                extent.append(count(changed, "tensor"))
        self.done.noise_by_tensor = weighted_clipping.noise_by_tensor(statistics)
        if hardware := self.terms.hardware:
            model, narrow, noises = self.model, self.terms.kept_narrow, self.done.noise_by_tensor
            # Inputs first, as their noise can hide what other tensors gain.
            chosen = cheap_widening.choose_inputs(model, self.noise, hardware, narrow)
            self._widen("16-bit inputs", *chosen)
            chosen = cheap_widening.choose(model, noises, self.noise, hardware, narrow)
            self._widen("16-bit tensors", *chosen)
        if self.terms.spend and coarsening.weights >= MIN_WEIGHTS:
            self._spend(coarsening)
        return self.done


def improve(model: Converted, segments: Sequence[Segment], terms: Terms) -> Improvement:
    """Applies each step that helps on the held-out calls. If none does, nothing has changed."""
    if not segments:
        return Improvement(skipped=f"anything more needs {MIN_SAMPLES} different samples")
    for node in model.graph.nodes:
        if node.op == "call_module" or (
            node.op == "call_function" and not (is_pure(node.target) or state.is_write(node))
        ):
            return Improvement(skipped=f"{node.name} cannot be simulated")
    model.free_memory()
    plain = model.checkpoint()
    try:
        with torch.no_grad():
            done = _Recipe(model, segments, terms).run()
    except RuntimeError as error:  # PyTorch has no gradient for some operators
        cause = str(error).partition("\n")[0]
        done = Improvement(skipped=f"the model cannot be differentiated: {cause}")
    if not any(step.applied for step in done.steps) and not (terms.for_search and done.coarsening):
        model.restore(plain)
    del plain
    model.free_memory()
    model.module.recompile()
    return done
