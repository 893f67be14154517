"""Gathers, in one pass with gradients, what clipping, rounding and widening need to know.

The gradient ``g`` is that of a random sum of the targets, each divided by its own level. To first
order, an error ``e`` in a tensor then adds ``sum((g * e) ** 2)`` to the targets' relative noise.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support import progress as _progress
from torch_ethosu._support.forks import prepare_autograd
from torch_ethosu.passes.fx import methods
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.quantizer.algorithms.converted import Activation, has_weights
from torch_ethosu.quantizer.algorithms.converted import activations as activation_nodes
from torch_ethosu.quantizer.algorithms.layers import Layer, positions_of
from torch_ethosu.quantizer.algorithms.run import Batch, Run, batches_of, rows_at
from torch_ethosu.quantizer.algorithms.simulation import Simulation
from torch_ethosu.quantizer.stacked import MAX_KEPT_ELEMENTS, calls_at_once

BINS = 1024
_MIN_BACKWARD_PASSES = 12
_MIN_ROWS, _MAX_ROWS, _ROWS_PER_INPUT = 2048, 8192, 4
_TAME = {
    aten.add.Tensor,
    aten.mul.Tensor,
    aten.reshape.default,
    aten.view.default,
    aten.cat.default,
}


@dataclass
class Histogram:
    """The sum of ``g ** 2`` for each part of a tensor's range, as a mean over calls."""

    low: float
    high: float
    #: Zeros are left out, as they are represented exactly.
    weights: Tensor = field(default_factory=lambda: torch.zeros(BINS, dtype=torch.float64))
    count: int = 0
    #: The extremes of the values that went into it.
    least: float = 0.0
    most: float = 0.0

    def add(self, x: Tensor, weights: Tensor, share: float) -> None:
        """Adds some values with a share of their weights, which it overwrites."""
        least, most = x.aminmax()
        self.least, self.most = min(self.least, float(least)), max(self.most, float(most))
        self.count += x.numel()
        bins = (x - self.low).mul_(BINS / (self.high - self.low)).nan_to_num_().clamp_(0, BINS - 1)
        self.weights += share * torch.bincount(
            bins.short().flatten(), weights.mul_(x.sign().abs_()).flatten(), BINS
        )

    @property
    def centres(self) -> Tensor:
        width = (self.high - self.low) / BINS
        return self.low + (torch.arange(BINS, dtype=torch.float64) + 0.5) * width


@dataclass
class Rows:
    """Some inputs of a layer's matrix, in parts that are still to be concatenated."""

    #: [rows, inputs]
    values: list[Tensor] = field(default_factory=list)
    #: For each row, how much it matters, from 0 to 1, and the number of its call.
    importance: list[Tensor] = field(default_factory=list)
    calls: list[Tensor] = field(default_factory=list)
    call_count: int = 0

    def weighted(self) -> tuple[Tensor, Tensor]:
        """Returns all rows, and weights for them that add up to one."""
        importance = torch.cat(self.importance) + 1e-9
        return torch.cat(self.values), importance / importance.sum()


@dataclass
class LayerStatistics:
    """What the calls of one set of weights saw."""

    fitted: Rows = field(default_factory=Rows)
    held: Rows = field(default_factory=Rows)
    #: For each output channel, as means over calls: ``sum(g ** 2)`` and ``sum(g) ** 2``.
    squares: Tensor | float = 0.0
    squared_sums: Tensor | float = 0.0


def _finite(gradient: Tensor) -> Tensor:
    """Replaces what a root or a logarithm gives at zero, before it reaches all earlier nodes."""
    return gradient if gradient.sum().isfinite() else gradient.nan_to_num(0, 0, 0)


def _may_spoil_gradient(q: Node) -> bool:
    """Returns whether a reader of this quantize node may give NaN or infinity as a gradient."""
    readers = (reader for dequantize in q.users for reader in dequantize.users)
    return not all(has_weights(reader) or reader.target in _TAME for reader in readers)


class Statistics:
    """The histogram of each 8-bit activation, and the statistics of each set of weights."""

    def __init__(
        self,
        simulation: Simulation,
        activations: Sequence[Activation],
        weights: Sequence[Sequence[Layer]],
    ) -> None:
        self._simulation, self._random = simulation, torch.Generator().manual_seed(0)
        self.histograms: dict[Activation, Histogram] = {}
        for activation in activations:
            observers = [simulation.model.observers.get(q) for q in activation.quantizers]
            if activation.qparams[-1].itemsize == 1 and all(hasattr(o, "tails") for o in observers):
                low = min(0.0, *(float(each.min_val) for each in observers))  # type: ignore[union-attr]
                high = max(0.0, *(float(each.max_val) for each in observers))  # type: ignore[union-attr]
                if high - low > 1e-30:
                    self.histograms[activation] = Histogram(low, high)
        self.layers = [LayerStatistics() for _ in weights]
        self._uses = [
            (layer, found, len(group))
            for group, found in zip(weights, self.layers, strict=True)
            for layer in group
        ]
        self._rounding = {q: h for each, h in self.histograms.items() for q in each.rounding}
        self._differentiated = dict.fromkeys(
            [*self._rounding, *(use[0].node for use in self._uses)]
        )
        self._guarded = set(filter(_may_spoil_gradient, activation_nodes(simulation.model.module)))
        self._owners = methods.owners(simulation.model.graph)
        #: The number of calls, by their method and by whether they are held out.
        self._calls = Counter(
            pair
            for each in simulation.segments
            for pair in zip(map(methods.method_of, each.samples), each.held, strict=True)
        )

        if self._differentiated:
            self._gather()

    def _positions(self, layer: Layer, calls: int, share: float) -> Tensor:
        """Picks the output positions of some calls, for this share of the rows that are kept."""
        wanted = min(max(_ROWS_PER_INPUT * layer.weight[0].numel(), _MIN_ROWS), _MAX_ROWS)
        count = math.ceil(share * wanted / (4 if layer.is_depthwise else 1))
        if count >= (available := calls * positions_of(layer)):
            return torch.arange(available)
        spread = torch.rand(count, generator=self._random).add_(torch.arange(count))
        return (spread * (available / count)).long().clamp_max_(available - 1)

    def _gather(self) -> None:
        """Runs and differentiates all calls, a batch at a time."""
        simulation, model = self._simulation, self._simulation.model
        inputs = [layer.input for layer, _, _ in self._uses]
        changed = {*self._differentiated, *self._guarded}
        run = Run(model, False, {*changed, *inputs, *simulation.signal})
        most = calls_at_once(model.graph, run.varying, MAX_KEPT_ELEMENTS // 2)  # and gradients
        values: dict[Node, Tensor] = {}
        #: What the gradients are taken for. A node on a cycle has one tensor for each call.
        sources: dict[Node, list[Tensor]] = defaultdict(list)

        def mark(node: Node, x: Tensor, _: int) -> Tensor:
            if node in self._differentiated:
                x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
                sources[node].append(x)
            if node in self._guarded and x.requires_grad:
                x.register_hook(_finite)
            return x

        # Only the layers have a use for held-out calls.
        segments = [each for each in simulation.segments if self._uses or not all(each.held)]
        batches = batches_of(segments, most)
        for batch in _progress.track(batches, "Measuring sensitivities"):
            with torch.enable_grad():
                run.calls(batch, values.__setitem__, changed, mark)
            self._differentiate(batch, values, sources)
            values.clear()
            sources.clear()

    def _gradients(
        self, values: dict[Node, Tensor], sources: dict[Node, list[Tensor]], keep_graph: bool
    ) -> dict[Node, Tensor]:
        """Returns the gradients of one random sum of the targets."""
        simulation = self._simulation
        targets, signs = [], []
        for node, power in simulation.signal.items():
            level = (simulation.held_calls / power) ** 0.5
            if node in values and (x := values[node]).requires_grad:
                targets.append(x)
                signs.append(torch.randint(2, x.shape, generator=self._random) * 2 * level - level)
        flat = [x for parts in sources.values() for x in parts]
        prepare_autograd()
        gradients = iter(
            torch.autograd.grad(targets, flat, signs, keep_graph, materialize_grads=True)
            if targets and flat
            else map(torch.zeros_like, flat)
        )
        return {
            node: torch.cat([next(gradients) for _ in parts]) if parts[1:] else next(gradients)
            for node, parts in sources.items()
        }

    def _differentiate(
        self, batch: Batch, values: dict[Node, Tensor], sources: dict[Node, list[Tensor]]
    ) -> None:
        """Adds the statistics of a batch. Only the methods that it calls have values."""
        fitted_calls = self._simulation.fitted_calls
        passes = 1 if batch.held.all() else -(-_MIN_BACKWARD_PASSES // fitted_calls)
        share = 1 / (passes * fitted_calls)
        sums: dict[Node, Tensor] = {}
        for remaining in reversed(range(passes)):
            gradients = self._gradients(values, sources, keep_graph=bool(remaining))
            for q, histogram in self._rounding.items():
                if q in values and len(fitted := batch.places(self._owners[q], False)):
                    g = rows_at(gradients[q], fitted)
                    sums[q] = sums[q].addcmul_(g, g) if q in sums else g.square()
                    if not remaining:
                        histogram.add(rows_at(values[q].detach(), fitted), sums.pop(q), share)
            for layer, found, uses in (use for use in self._uses if use[0].node in values):
                for held in (False,) if remaining else (False, True):
                    if not len(calls := batch.places(self._owners[layer.node], held)):
                        continue
                    g = _finite(rows_at(gradients[layer.node], calls))
                    places = g.shape[layer.axis :][1:].numel()
                    g = g.reshape(len(g), -1, g.shape[layer.axis], places)
                    squares = g.square()
                    if not held:
                        found.squares += squares.sum((0, 1, 3)) * share
                        found.squared_sums += g.sum((1, 3)).square().sum(0) * share
                    if not remaining:
                        x = rows_at(values[layer.input].detach(), calls)
                        self._keep_rows(layer, found, uses, x, squares, held)

    def _keep_rows(
        self, layer: Layer, found: LayerStatistics, uses: int, x: Tensor, g2: Tensor, held: bool
    ) -> None:
        """Keeps some rows of a layer's inputs ``x``, whose squared gradients are ``g2``."""
        total = self._calls[self._owners[layer.node], held] * (4 if held else 1)
        positions = self._positions(layer, len(x), len(x) / (total * uses))
        # Rows that no output depends on, such as a padded token's, count for nothing.
        energy = g2.sum(2).flatten(1)
        importance = (energy / (energy + 0.05 * energy.mean(1, keepdim=True))).nan_to_num(1.0)
        rows = found.held if held else found.fitted
        rows.values.append(layer.patches(x, positions))
        rows.importance.append(importance.flatten()[positions])
        rows.calls.append(positions // positions_of(layer) + rows.call_count)
        rows.call_count += len(x)
