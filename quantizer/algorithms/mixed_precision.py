"""``min_sqnr``: raises the layers that buy the most accuracy for their cycles to 16 bits.

Widening a tensor only changes the arguments of its quantize and dequantize nodes, so nothing is
calibrated again. Gradients say what each layer gains, and two compiles what it costs. A few trials
on the emulator then find how far down that list to go.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from torch_ethosu._api import accuracy
from torch_ethosu._api.execute import RealProgram
from torch_ethosu._api.samples import Sample
from torch_ethosu._report.costs import layers_with_origins
from torch_ethosu._report.data import Widening
from torch_ethosu._report.words import layer_name
from torch_ethosu._support import progress as _progress
from torch_ethosu._support import sqnr
from torch_ethosu.backends.delegate.build import Build, Options, build_quietly
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, aten
from torch_ethosu.passes.legalize.qparams import int16_scale
from torch_ethosu.passes.legalize.registry import Role, role_of, rule_of
from torch_ethosu.quantizer.algorithms import sensitivity

_TRIALS = 5
_CLOSE_ENOUGH_DB = 0.25
#: No layer counts as free, so that one that gains next to nothing is left alone.
_LEAST_COST = 0.001
_ONE_FOR_ONE = (Role.DATA_MOVEMENT, Role.POINTWISE, Role.CLAMP)


class AccuracyError(RuntimeError):
    """``min_sqnr`` cannot be met. ``best_sqnr`` is what the worst output reached, in dB."""

    def __init__(self, message: str, best_sqnr: float) -> None:
        super().__init__(message, best_sqnr)
        self.best_sqnr = best_sqnr

    def __str__(self) -> str:
        return self.args[0]


def _wide(qparams: tuple[Any, ...]) -> tuple[Any, ...]:
    """A power of two finer, so that whatever was exact stays so."""
    scale, zero_point, low, high, _ = qparams
    reach = max(zero_point - low, high - zero_point)
    return int16_scale(scale, reach), 0, -32767, 32767, torch.int16


@dataclass(eq=False)
class _Layer:
    """An operator's result, and what one-input functions make of it: a table needs both alike."""

    grids: dict[Node, tuple[Any, ...]] = field(default_factory=dict)
    cost: float = 0.0

    def set_width(self, wide: bool) -> None:
        for quantize, qparams in self.grids.items():
            for node in (quantize, *(user for user in quantize.users if user.target is DEQUANTIZE)):
                node.args = (node.args[0], *(_wide(qparams) if wide else qparams))

    @property
    def name(self) -> str:
        origin = next(filter(None, map(accuracy.origin_of_tensor, self.grids)), None)
        return layer_name(origin.module, origin.operator) if origin else next(iter(self.grids)).name


def _nearest(start: Node, varying: set[Node], downstream: bool) -> tuple[list[Node], list[Node]]:
    """The first quantize nodes in one direction, and the operators on the way to them."""
    found, between, waiting = dict[Node, None](), dict[Node, None](), [start]
    while waiting:
        node = waiting.pop()
        for other in node.users if downstream else node.all_input_nodes:
            if other.target is QUANTIZE and other in varying:
                found[other] = None
            elif other in varying and other not in between:
                between[other] = None
                waiting.append(other)
    return list(found), [node for node in between if node.target is not DEQUANTIZE]


def _find_layers(module: GraphModule, varying: set[Node]) -> dict[Node, _Layer]:
    layer_of: dict[Node, _Layer] = {}
    for q in sensitivity.activations(module):
        if sensitivity.qparams_of(q)[-1].itemsize > 1 or any(
            user.target is not DEQUANTIZE for user in q.users
        ):
            continue
        before, between = _nearest(q, varying, downstream=False)
        follows = len(before) == 1 and all(role_of(n) in _ONE_FOR_ONE for n in between)
        layer_of[q] = (layer_of.get(before[0]) if follows else None) or _Layer()
        layer_of[q].grids[q] = sensitivity.qparams_of(q)
    # State is stored on one grid, for its readers and its writer.
    for write in module.graph.find_nodes(op="call_function", target=aten.copy_.default):
        buffer, value = write.args[:2]
        writer = layer_of.get(value.args[0]) if value.target is DEQUANTIZE else None
        for reader in [layer_of[q] for q in buffer.users if q in layer_of] if writer else ():
            if writer:
                writer.grids |= reader.grids
                layer_of |= dict.fromkeys(reader.grids, writer)
    return layer_of


def _cheapest(gains: np.ndarray, costs: np.ndarray, needed: np.ndarray) -> list[int]:
    """Rows whose gains add up to what each column needs: greedily, then without the surplus."""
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


@dataclass(frozen=True)
class _Trial:
    layers: Collection[_Layer]
    build: Build
    #: Of each real output, relative to its signal.
    noise: np.ndarray

    @property
    def sqnr_db(self) -> float:
        return -10 * math.log10(self.noise.max())


class _Search:
    def __init__(
        self,
        module: GraphModule,
        options: Options,
        samples: Sequence[Sample],
        want: list[list[torch.Tensor]],
    ) -> None:
        self.module, self.samples, self.want = module, samples, want
        self.options, self.varying = options.for_trials(False), sensitivity.varying_nodes(module)
        self.layer_of = _find_layers(module, self.varying)
        self.layers = list(dict.fromkeys(self.layer_of.values()))
        self.by_name = {node.name: node for node in self.varying}
        self.real = [index for index, x in enumerate(want[0]) if x.is_floating_point()]
        if not self.real:
            raise ValueError("min_sqnr needs a model with a floating-point output")

    def build(self, chosen: Collection[_Layer]) -> Build:
        self.apply(chosen)
        return build_quietly(self.module, self.options)

    def apply(self, chosen: Collection[_Layer]) -> None:
        for layer in dict.fromkeys(self.layer_of.values()):
            layer.set_width(layer in chosen)

    def measure(self, chosen: Collection[_Layer], built: Build) -> _Trial:
        outputs = sqnr.compare(self.want, RealProgram(built.pte).outputs(self.samples))
        noise = [10 ** (-outputs[index].sqnr_db / 10) for index in self.real]
        return _Trial(chosen, built, np.array(noise))

    def around(self, node: Node, downstream: bool) -> list[_Layer]:
        quantizers = _nearest(node, self.varying, downstream)[0]
        return [self.layer_of[q] for q in quantizers if q in self.layer_of]

    def widest(self, narrow: Build) -> Build:
        """All layers but those that the NPU has only in 8 bits, which are candidates no longer."""
        known = {origin.node for origin, _ in narrow.fallbacks}
        while True:
            built = self.build(self.layers)
            refused = {origin.node for origin, _ in built.fallbacks} - known
            if not refused or not self.layers:
                return built
            for downstream in (False, True):
                lost = [self.by_name[name] for name in refused if name in self.by_name]
                guilty = {layer for node in lost for layer in self.around(node, downstream)}
                if not guilty.isdisjoint(self.layers):
                    break
            kept = [layer for layer in self.layers if layer not in guilty]
            self.layers = kept if len(kept) < len(self.layers) else []

    def price(self, narrow: Build, wide: Build) -> np.ndarray:
        """An operator with weights is slowed by its input's width, and any other by all of its."""
        extra = Counter[str]()
        for sign, built in ((-1, narrow), (1, wide)):
            for layer, origin in layers_with_origins(built.delegates):
                extra[origin.node] += sign * layer.cycles
        for name, cycles in extra.items():
            if (node := self.by_name.get(name)) is not None:
                weighted = (rule := rule_of(node.target)) and rule.weights(node)
                payers = self.around(node, False) + ([] if weighted else self.around(node, True))
                for payer in payers:
                    payer.cost += cycles / len(payers)
        least = _LEAST_COST * max(narrow.cycles, 1)
        return np.array([max(layer.cost, 0) + least for layer in self.layers])

    def gains(self, outputs: Iterable[int]) -> np.ndarray:
        """For each layer and real output, in proportion to the noise that 16 bits would remove."""
        run, random, outputs = (
            sensitivity.FloatRun(self.module),
            sensitivity.generator(),
            list(outputs),
        )
        row_of = {layer: row for row, layer in enumerate(self.layers)}
        gains = np.zeros((len(self.layers), len(self.real)))
        for sample in _progress.track(self.samples, "Finding the noisiest layers"):
            with torch.enable_grad():
                results = run(sample)
            for column in outputs:
                output = results[self.real[column]]
                for q, weight in run.sensitivities(output, len(self.samples), random):
                    if (layer := self.layer_of.get(q)) in row_of:
                        x, qparams = run.given[q], layer.grids[q]
                        narrow, wide = (
                            sensitivity.noise(weight, sensitivity.rounded(x, *each) - x)
                            for each in (qparams, _wide(qparams))
                        )
                        gains[row_of[layer], column] += max(narrow - wide, 0)
        return gains

    def cheapest(self, narrow: _Trial, wide: _Trial, min_sqnr: float) -> _Trial:
        allowed = 10 ** (-min_sqnr / 10)
        costs = self.price(narrow.build, wide.build)
        gains = self.gains(np.flatnonzero(narrow.noise > allowed))
        gains *= (narrow.noise - wide.noise).clip(0) / gains.sum(0).clip(1e-300)
        # The estimate is exact at both ends. In between, each trial corrects it.
        best, budget, tried = wide, np.full(len(self.real), allowed), set()
        for _ in _progress.track(range(_TRIALS), "Trying 16-bit layers"):
            rows = _cheapest(gains, costs, narrow.noise - budget)
            if not rows or frozenset(rows) in tried:
                break
            tried.add(frozenset(rows))
            chosen = [self.layers[row] for row in sorted(rows)]
            trial = self.measure(chosen, self.build(chosen))
            whole = len(trial.build.fallbacks) <= len(narrow.build.fallbacks)
            if whole and trial.sqnr_db >= min_sqnr:
                best = min(trial, best, key=lambda each: each.build.cycles)
                if trial.sqnr_db < min_sqnr + _CLOSE_ENOUGH_DB:
                    break
            aim = allowed * 10 ** (-_CLOSE_ENOUGH_DB / 30)
            budget = narrow.noise - gains[rows].sum(0) + aim - trial.noise
        return best


def widen(
    module: GraphModule,
    options: Options,
    samples: Sequence[Sample],
    want: list[list[torch.Tensor]],
    min_sqnr: float,
) -> Widening:
    """Edits the converted module so that its program meets ``min_sqnr`` on the samples."""
    search = _Search(module, options, samples, want)
    with _progress.stage("Measuring the program as it is"):
        best = narrow = search.measure((), search.build(()))
    wide = None
    if narrow.sqnr_db < min_sqnr:
        with _progress.stage("Measuring it with 16 bits throughout"):
            built = search.widest(narrow.build)
            wide = search.measure(search.layers, built)
        if wide.sqnr_db < min_sqnr:
            reached = max(wide.sqnr_db, narrow.sqnr_db)
            raise AccuracyError(
                f"min_sqnr of {min_sqnr:g} dB cannot be met. The worst output has "
                f"{narrow.sqnr_db:.1f} dB as it is, and {wide.sqnr_db:.1f} dB with every 16-bit "
                f"layer that {options.spec.target} can run. What is left comes from the weights' "
                "bits, or from values beyond the calibrated ranges: try more calibration data, or "
                "quantization-aware training",
                reached,
            )
        best = search.cheapest(narrow, wide, min_sqnr)
    search.apply(best.layers)
    return Widening(
        min_sqnr,
        narrow.sqnr_db,
        best.sqnr_db,
        narrow.build.cycles,
        wide.build.cycles if wide else None,
        [layer.name for layer in best.layers],
        len(search.layers),
    )
