"""Mixed precision for ``min_sqnr``: widens to 16 bits the layers that gain most for their cycles.

Outcome a tensor only changes the arguments of its quantize and dequantize nodes, so nothing is
calibrated again. Gradients estimate what each layer gains, and two compiles what it costs. A few
trials on the emulator then find how many of the best layers are needed.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch.fx import GraphModule, Node

from torch_ethosu._support import progress as _progress
from torch_ethosu._support import sqnr
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.legalize.qparams import int16_scale
from torch_ethosu.passes.legalize.registry import Role, role_of, rule_of
from torch_ethosu.quantizer.algorithms import sensitivity

_TRIALS = 5
_CLOSE_ENOUGH_DB = 0.25
#: No layer counts as free, so that one that gains next to nothing is left alone.
_LEAST_COST = 0.001
_UNARY_ROLES = (Role.DATA_MOVEMENT, Role.POINTWISE, Role.CLAMP)


class AccuracyError(RuntimeError):
    """``min_sqnr`` cannot be met. ``best_sqnr`` is what the worst output reached, in dB."""

    def __init__(self, message: str, best_sqnr: float) -> None:
        super().__init__(message, best_sqnr)
        self.best_sqnr = best_sqnr

    def __str__(self) -> str:
        return self.args[0]


class Program(Protocol):
    """What the search needs to know of a compiled program."""

    target: str
    cycles: int
    #: The names of the FX nodes that fell back to the CPU.
    cpu_nodes: list[str]

    def cycles_by_node(self) -> Counter[str]: ...

    def outputs(self, samples: Sequence[Any]) -> list[list[torch.Tensor]]: ...


@dataclass(frozen=True)
class Outcome:
    """What ``widen`` did. The SQNRs are those of the worst output."""

    sqnr_db_before: float
    sqnr_db: float
    cycles_before: int
    #: None if the program was accurate enough as it was.
    cycles_all_16_bit: int | None
    layers: list[Origin]
    candidates: int


def _wide(qparams: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the int16 arguments for an 8-bit quantize node. Values that were exact stay so."""
    scale, zero_point, low, high, _ = qparams
    reach = max(zero_point - low, high - zero_point)
    return int16_scale(scale, reach), 0, -32767, 32767, torch.int16


@dataclass(eq=False)
class _Layer:
    """The tensors that are widened together.

    They are an operator's result and the unary functions of it, since a lookup table's input and
    output must have the same width.
    """

    int8_qparams: dict[Node, tuple[Any, ...]] = field(default_factory=dict)
    cost: float = 0.0

    def set_width(self, wide: bool) -> None:
        """Sets the layer's quantize and dequantize nodes to 16 bits, or back to 8."""
        for quantize, qparams in self.int8_qparams.items():
            for node in (quantize, *(user for user in quantize.users if user.target is DEQUANTIZE)):
                node.args = (node.args[0], *(_wide(qparams) if wide else qparams))

    @property
    def origin(self) -> Origin:
        """The operator that computes the layer's first tensor."""
        origins = filter(None, map(sensitivity.origin_of_tensor, self.int8_qparams))
        first = next(iter(self.int8_qparams))
        return next(origins, Origin(first.name, first.name))


def _nearest(start: Node, varying: set[Node], downstream: bool) -> tuple[list[Node], list[Node]]:
    """Returns the first quantize nodes in one direction, and the operators on the way there."""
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
    """Maps each 8-bit quantize node that can be widened to its layer."""
    layer_of: dict[Node, _Layer] = {}
    for q in sensitivity.activations(module):
        if sensitivity.qparams_of(q)[-1].itemsize > 1 or any(
            user.target is not DEQUANTIZE for user in q.users
        ):
            continue
        before, between = _nearest(q, varying, downstream=False)
        follows = len(before) == 1 and all(role_of(n) in _UNARY_ROLES for n in between)
        layer_of[q] = (layer_of.get(before[0]) if follows else None) or _Layer()
        layer_of[q].int8_qparams[q] = sensitivity.qparams_of(q)
    # A buffer is stored with one scale, so its readers and its writer are widened together.
    for write in state.writes(module.graph):
        buffer, value = state.destination_of(write), state.value_of(write)
        writer = layer_of.get(value.all_input_nodes[0]) if value.target is DEQUANTIZE else None
        if writer is None:
            continue
        for reader in [layer_of[q] for q in buffer.users if q in layer_of]:
            writer.int8_qparams |= reader.int8_qparams
            layer_of |= dict.fromkeys(reader.int8_qparams, writer)
    return layer_of


def _cheapest(gains: np.ndarray, costs: np.ndarray, needed: np.ndarray) -> list[int]:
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


@dataclass(frozen=True)
class _Trial:
    """A choice of 16-bit layers, compiled and measured."""

    layers: Collection[_Layer]
    program: Program
    #: Of each real output, relative to its signal.
    noise: np.ndarray

    @property
    def sqnr_db(self) -> float:
        return -10 * math.log10(self.noise.max())


class _Search:
    """The state of one search. It edits the module in place for each trial."""

    def __init__(
        self,
        module: GraphModule,
        build: Callable[[GraphModule], Program],
        samples: Sequence[Any],
        want: list[list[torch.Tensor]],
    ) -> None:
        self.module, self.samples, self.want = module, samples, want
        self.builder = build
        self.varying = sensitivity.varying_nodes(module)
        self.layer_of = _find_layers(module, self.varying)
        self.layers = list(dict.fromkeys(self.layer_of.values()))
        self.by_name = {node.name: node for node in self.varying}
        self.real = [index for index, x in enumerate(want[0]) if x.is_floating_point()]
        if not self.real:
            raise ValueError("min_sqnr needs a model with a floating-point output")

    def build(self, chosen: Collection[_Layer]) -> Program:
        """Compiles the module with these layers in 16 bits."""
        self.apply(chosen)
        return self.builder(self.module)

    def apply(self, chosen: Collection[_Layer]) -> None:
        """Widens these layers, and sets all others back to 8 bits."""
        for layer in dict.fromkeys(self.layer_of.values()):
            layer.set_width(layer in chosen)

    def measure(self, chosen: Collection[_Layer], built: Program) -> _Trial:
        """Runs a program on the samples, and returns its noise."""
        outputs = sqnr.compare(self.want, built.outputs(self.samples))
        noise = [10 ** (-outputs[index].sqnr_db / 10) for index in self.real]
        return _Trial(chosen, built, np.array(noise))

    def layers_next_to(self, node: Node, downstream: bool) -> list[_Layer]:
        """Returns the layers that an operator writes, or else those that it reads."""
        quantizers = _nearest(node, self.varying, downstream)[0]
        return [self.layer_of[q] for q in quantizers if q in self.layer_of]

    def widest(self, narrow: Program) -> Program:
        """Compiles with every layer in 16 bits that stays on the NPU, and drops the others."""
        known = set(narrow.cpu_nodes)
        while True:
            built = self.build(self.layers)
            refused = set(built.cpu_nodes) - known
            if not refused or not self.layers:
                return built
            for downstream in (False, True):
                lost = [self.by_name[name] for name in refused if name in self.by_name]
                suspects = {
                    layer for node in lost for layer in self.layers_next_to(node, downstream)
                }
                if not suspects.isdisjoint(self.layers):
                    break
            kept = [layer for layer in self.layers if layer not in suspects]
            self.layers = kept if len(kept) < len(self.layers) else []

    def costs(self, narrow: Program, wide: Program) -> np.ndarray:
        """Returns the cycles that widening each layer adds.

        An operator with weights is slowed only by its input's width. Any other operator's extra
        cycles are shared among its inputs and its output.
        """
        extra = Counter[str]()
        extra.subtract(narrow.cycles_by_node())
        extra.update(wide.cycles_by_node())
        for name, cycles in extra.items():
            if (node := self.by_name.get(name)) is not None:
                weighted = (rule := rule_of(node.target)) and rule.weights(node)
                layers = self.layers_next_to(node, False) + (
                    [] if weighted else self.layers_next_to(node, True)
                )
                for layer in layers:
                    layer.cost += cycles / len(layers)
        least = _LEAST_COST * max(narrow.cycles, 1)
        return np.array([max(layer.cost, 0) + least for layer in self.layers])

    def gains(self, outputs: Iterable[int]) -> np.ndarray:
        """Estimates, for each layer and float output, the noise that 16 bits would remove."""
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
                        x, qparams = run.before_rounding[q], layer.int8_qparams[q]
                        narrow, wide = (
                            sensitivity.noise(weight, sensitivity.fake_quantize(x, *each) - x)
                            for each in (qparams, _wide(qparams))
                        )
                        gains[row_of[layer], column] += max(narrow - wide, 0)
        return gains

    def cheapest(self, narrow: _Trial, wide: _Trial, min_sqnr: float) -> _Trial:
        """Returns the trial with the fewest cycles that was found to meet ``min_sqnr``."""
        allowed = 10 ** (-min_sqnr / 10)
        costs = self.costs(narrow.program, wide.program)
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
            stays_on_npu = len(trial.program.cpu_nodes) <= len(narrow.program.cpu_nodes)
            if stays_on_npu and trial.sqnr_db >= min_sqnr:
                best = min(trial, best, key=lambda each: each.program.cycles)
                if trial.sqnr_db < min_sqnr + _CLOSE_ENOUGH_DB:
                    break
            aim = allowed * 10 ** (-_CLOSE_ENOUGH_DB / 30)
            budget = narrow.noise - gains[rows].sum(0) + aim - trial.noise
        return best


def widen(
    module: GraphModule,
    build: Callable[[GraphModule], Program],
    samples: Sequence[Any],
    want: list[list[torch.Tensor]],
    min_sqnr: float,
) -> Outcome:
    """Edits the converted module so that its program meets ``min_sqnr`` on the samples."""
    search = _Search(module, build, samples, want)
    with _progress.stage("Measuring the program as it is"):
        best = narrow = search.measure((), search.build(()))
    wide = None
    if narrow.sqnr_db < min_sqnr:
        with _progress.stage("Measuring it with 16 bits throughout"):
            built = search.widest(narrow.program)
            wide = search.measure(search.layers, built)
        if wide.sqnr_db < min_sqnr:
            reached = max(wide.sqnr_db, narrow.sqnr_db)
            raise AccuracyError(
                f"min_sqnr of {min_sqnr:g} dB cannot be met. The worst output has "
                f"{narrow.sqnr_db:.1f} dB as it is, and {wide.sqnr_db:.1f} dB with every 16-bit "
                f"layer that {built.target} can run. What is left comes from the weights' "
                "bits, or from values beyond the calibrated ranges: try more calibration data, or "
                "quantization-aware training",
                reached,
            )
        best = search.cheapest(narrow, wide, min_sqnr)
    search.apply(best.layers)
    return Outcome(
        narrow.sqnr_db,
        best.sqnr_db,
        narrow.program.cycles,
        wide.program.cycles if wide else None,
        [layer.origin for layer in best.layers],
        len(search.layers),
    )
