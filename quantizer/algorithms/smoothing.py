"""Evens out the ranges of a tensor's channels, which share one scale. The function stays the same.

Before:  y = layer(x, w, b)                       z = layer(y, v, a)
After:   y = layer(x, w / s, (b - c) / s)         z = layer(y, v * s, a + v @ c)

*Smoothing* does this after a norm, from attention's values to its output projection, between
queries and keys, and across a gate. *Equalization* does it between other layers, across a ReLU.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import QUANTIZE, aten
from torch_ethosu.quantizer.algorithms.channels import NORMS, Channels, compact
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    activations,
    qparams_of,
    range_of,
    set_qparams,
)
from torch_ethosu.quantizer.algorithms.layers import Layer
from torch_ethosu.quantizer.algorithms.run import Run
from torch_ethosu.quantizer.algorithms.simulation import Simulation
from torch_ethosu.quantizer.observers import RangeObserver

# A channel counts as at least this share of the median: it may be quiet only in these samples.
_MIN_RANGE, _MIN_COLUMN = 0.25, 0.05
# A source is changed if its noise should fall by this factor, or by more if that adds an operator.
_MIN_GAIN, _MIN_GAIN_FOR_OPERATOR = 1.25, 1.8
# If calibration reached this much further than the kept samples, those do not show the ranges.
_MAX_UNSEEN = 1.5
_MARGIN = 1.0


def _reduced(values: Tensor, numbers: Tensor, count: int, how: str) -> Tensor:
    """Returns the least or the largest value of each channel. Absent ones are infinite."""
    axes = [axis for axis, stride in enumerate(numbers.stride()) if not stride]
    values = getattr(values, how)(axes, keepdim=True) if axes else values
    start = torch.full((count,), torch.inf if how == "amin" else -torch.inf)
    return start.scatter_reduce_(0, compact(numbers).flatten(), values.flatten(), how)


def _components(count: int, pairs: Sequence[Tensor]) -> Tensor:
    """Returns, for each channel, the lowest number among those that the pairs connect it to."""
    labels = torch.arange(count)
    while pairs:
        left, right = torch.cat(list(pairs), 1)
        lower = labels.scatter_reduce(0, left, labels[right], "amin")
        lower.scatter_reduce_(0, right, labels[left], "amin")
        if torch.equal(lower, labels):
            break
        labels = lower[lower]
    return labels


def _largest(values: Tensor, labels: Tensor) -> Tensor:
    """Returns, for each channel, the largest value among those with its label."""
    return values.scatter_reduce(0, labels, values, "amax")[labels]


def _input_columns(layer: Layer, weight: Tensor) -> Tensor:
    """Returns a weight as [groups, outputs of a group, inputs of a group, taps]."""
    return weight.reshape(layer.groups, len(weight) // layer.groups, weight.shape[1], -1)


def _adds_operator(source: Layer | Node) -> bool:
    """Returns whether the source is a norm without weights, which has nothing to fold into."""
    if not isinstance(source, Node):
        return False
    norm = source.all_input_nodes[0]
    return norm.target in NORMS and nodes.arguments(norm)[2] is None


class Smoother:
    """Works out a scale and a shift for every channel, and applies those of some sources."""

    def __init__(self, simulation: Simulation, weights: Sequence[Sequence[Layer]]) -> None:
        self.simulation, self.model = simulation, simulation.model
        self.channels = channels = Channels(self.model, weights)
        count = channels.count
        self._source_of = torch.zeros(count, dtype=torch.int64)
        for index, (_, numbers) in enumerate(channels.sources, 1):
            self._source_of[numbers] = index
        self._labels = _components(count, channels.sums + channels.products)
        self._fixed, self._shifted = channels.fixed(), ~channels.unshifted()
        for node in simulation.signal:  # a target is compared with the float model's
            if node in channels.numbers:
                self._fixed[compact(channels.numbers[node])] = True
        for left, right in channels.sums:  # a residual stream is left alone
            self._fixed[left[self._source_of[left] != self._source_of[right]]] = True
        self._is_query, self._is_key, is_read = torch.zeros(3, count, dtype=torch.bool)
        for queries, keys in channels.products:
            self._is_query[queries], self._is_key[keys] = True, True
        for _, numbers in channels.readers:
            is_read[numbers] = True
        self._is_paired = self._is_query | self._is_key
        self._fixed |= (self._is_query & self._is_key) | (self._is_paired == is_read)
        self._fixed = _largest(self._fixed.int(), self._labels).bool()

        self.scales, self.shifts = torch.ones(count), torch.zeros(count)
        #: The sources that promise a gain, for smoothing and for equalization.
        self.smoothed: list[int] = []
        self.equalized: list[int] = []
        self._quantizers = {
            node: numbers
            for node, numbers in channels.numbers.items()
            if node.target is QUANTIZE and not self._fixed[compact(numbers)].all()
        }
        if self._quantizers:
            self._choose(self._measure_ranges())

    def _measure_ranges(self) -> Tensor:
        """Sets the shifts, and returns the share of its tensors' ranges that each channel needs."""
        count = self.channels.count
        # The extremes of each element, in the first half of the calls and in the second.
        halves: list[dict[Node, tuple[Tensor, Tensor]]] = [{}, {}]
        seen: Counter[Node] = Counter()
        run, batches = Run(self.model, False, self._quantizers), self.simulation.fitted
        totals = Counter[str | None]()
        for batch in batches:
            totals.update({name: len(batch.places(name, False)) for name in batch.numbers})

        def widen(q: Node, x: Tensor) -> None:
            middle = max(-(-totals[run.owners[q]] // 2) - seen[q], 0)
            seen[q] += len(x)
            for ends, part in zip(halves, (x[:middle], x[middle:]), strict=True):
                if len(part):
                    low, high = (part.amin(0), part.amax(0)) if len(part) > 1 else (part[0],) * 2
                    if q in ends:
                        torch.minimum(ends[q][0], low, out=ends[q][0])
                        torch.maximum(ends[q][1], high, out=ends[q][1])
                    else:
                        ends[q] = low.clone(), high.clone()

        run.show(batches, False, widen)
        needs, is_centred = torch.zeros(count), torch.zeros(count, dtype=torch.bool)
        for q, numbers in self._quantizers.items():
            if qparams_of(q)[-1].itemsize > 1:
                continue
            for ends, other in (halves, halves[::-1]):  # a method may be called in one half only
                ends.setdefault(q, other.get(q) or ends[q])
            present, places = compact(numbers).unique(return_inverse=True)
            places = places.expand(numbers.shape)
            lows, highs = (
                torch.stack([_reduced(ends[q][end], places, len(present), how) for ends in halves])
                for end, how in enumerate(("amin", "amax"))
            )
            # New data will reach further, by about as much as the two halves differ.
            margin = float((lows.diff(dim=0).abs() + highs.diff(dim=0).abs()).mean()) * _MARGIN
            lows, highs = lows.amin(0), highs.amax(0)
            low, high = min(float(lows.min()), 0.0), max(float(highs.max()), 0.0)
            calibrated = range_of(qparams_of(q))
            if calibrated[1] - calibrated[0] > _MAX_UNSEEN * (high - low):
                self._fixed[present] = True
                continue
            shifted = self._shifted[present]
            first = shifted & ~is_centred[present]
            self.shifts[present[first]], is_centred[present] = (lows + highs)[first] / 2, True
            shifts = self.shifts[present]
            centred = (
                2
                * (torch.maximum(highs - shifts, shifts - lows) + margin)
                / (high - low + 2 * margin)
            )
            plain = torch.maximum(
                (highs + margin) / (high + margin) if high else torch.zeros(()),
                (lows - margin) / (low - margin) if low else torch.zeros(()),
            )
            needs[present] = torch.maximum(needs[present], torch.where(shifted, centred, plain))
        self._fixed = _largest(self._fixed.int(), self._labels).bool()
        return needs

    def _column_norms(self) -> tuple[Tensor, Tensor]:
        """Returns how strongly each channel is read, and whether only depthwise layers read it."""
        squares, dense = torch.zeros(2, self.channels.count)
        for layer, numbers in self.channels.readers:
            if self._fixed[numbers].all():
                continue
            columns = _input_columns(layer, layer.weight).square().sum(3)
            columns /= columns.sum(2, keepdim=True).clamp_min(1e-30)
            squares.index_add_(0, numbers, columns.sum(1).flatten())
            dense[numbers] += not layer.is_depthwise
        return squares.sqrt(), dense == 0

    def _choose(self, needs: Tensor) -> None:
        """Sets the scales, and lists the sources that are worth changing."""
        channels, fixed = self.channels, self._fixed
        norms, only_depthwise = self._column_norms()
        for _, numbers in channels.sources:
            if (seen := needs[numbers][needs[numbers] > 0]).numel():
                needs[numbers] = needs[numbers].clamp_min(_MIN_RANGE * seen.median())
                norms[numbers] = norms[numbers].clamp_min(_MIN_COLUMN * norms[numbers].median())
        fixed |= _largest(
            ((needs == 0) | ((norms == 0) & ~self._is_paired)).int(), self._labels
        ).bool()
        # Half of the unevenness moves to the reader's weights. A depthwise layer can take it all,
        # but a quarter stays, as headroom for the channels that were quiet in these samples.
        scales = _largest(
            torch.where(only_depthwise, needs**0.75, (needs / norms).sqrt()), self._labels
        )
        keys, queries = (
            _largest(needs * side, self._labels) for side in (self._is_key, self._is_query)
        )
        paired = (keys / queries) ** torch.where(self._is_key, 0.5, -0.5)
        is_gated = self._is_paired.clone()
        for numbers in channels.gated:
            is_gated[compact(numbers)] = True
        # A query's noise counts by the size of its key, and the reverse.
        norms = torch.where(self._is_paired, torch.where(self._is_key, queries, keys), norms)

        for index, (source, numbers) in enumerate(channels.sources, 1):
            free = numbers[~fixed[numbers]]
            if not len(free):
                continue
            self.scales[free] = paired[free]
            if len(read := free[~self._is_paired[free]]):  # the fullest channel stays as full
                self.scales[read] = (
                    scales[read] * (needs[read] / scales[read]).max() / needs[read].max()
                )
            s, w = self.scales[free], norms[free]
            gain = w.square().sum() / ((needs[free] / s).max() ** 2 * (w * s).square().sum())
            if self._is_paired[free].any():  # only both sides together show a gain
                gain = 1 / (needs[free] / s).max() ** 2
            if gain > (_MIN_GAIN_FOR_OPERATOR if _adds_operator(source) else _MIN_GAIN):
                is_smoothed = isinstance(source, Node) or is_gated[free].any()
                (self.smoothed if is_smoothed else self.equalized).append(index)

    def apply(self, sources: Sequence[int]) -> list[Node]:
        """Changes the channels of these sources. Returns the quantize nodes that see new values."""
        model, channels = self.model, self.channels
        chosen = torch.isin(self._source_of, torch.tensor(sources)) & ~self._fixed
        chosen = _largest(chosen.int(), self._labels).bool()
        scales = torch.where(chosen, self.scales, 1.0)
        shifts = torch.where(chosen & self._shifted, self.shifts, 0.0)
        for source, numbers in channels.sources:
            if chosen[numbers].any():
                divide(model, source, scales[numbers], shifts[numbers])
        for layer, numbers in channels.readers:
            if chosen[numbers].any():
                _multiply_back(model, layer, scales[numbers], shifts[numbers])
        for name, numbers in {x.target: each for x, each in channels.state.items()}.items():
            model.state_scales[name] = scales[compact(numbers)] * model.state_scales.get(name, 1.0)
        changed = [q for q, numbers in self._quantizers.items() if chosen[compact(numbers)].any()]
        return changed + [q for q, keys in channels.scores if shifts[compact(keys)].any()]


def divide(model: Converted, source: Layer | Node, scales: Tensor, shifts: Tensor) -> None:
    """Makes a layer, or the input of a quantize node, give ``(y - shifts) / scales``."""
    if isinstance(source, Layer):
        weight = source.weight / scales.reshape(-1, *[1] * (source.weight.dim() - 1))
        source.set_float(
            model, weight, None if source.bias is None else (source.bias - shifts) / scales
        )
        return
    # The backend merges these two with a norm's own weight and bias.
    x = model.add_call(aten.mul.Tensor, source.all_input_nodes[0], 1 / scales, source)
    source.update_arg(0, model.add_call(aten.add.Tensor, x, -shifts / scales, source))


def _multiply_back(model: Converted, layer: Layer, scales: Tensor, shifts: Tensor) -> None:
    """Makes a layer give its old result from ``(x - shifts) / scales``."""
    columns, bias = _input_columns(layer, layer.weight), layer.bias
    scales, shifts = (each.reshape(layer.groups, 1, -1, 1) for each in (scales, shifts))
    if bias is not None and shifts.any():
        bias = bias + (columns * shifts).sum((2, 3)).flatten()
    layer.set_float(model, (columns * scales).reshape(layer.weight.shape), bias)


class Recalibration:
    """New observers for tensors whose values have changed, and for all that share theirs."""

    def __init__(self, simulation: Simulation, changed: Iterable[Node]) -> None:
        self.simulation, model = simulation, simulation.model
        fresh = {}
        for old in dict.fromkeys(model.observers[q] for q in changed):
            fresh[old] = RangeObserver(
                info=old.info,
                **{
                    key: getattr(old, key) for key in ("dtype", "qscheme", "quant_min", "quant_max")
                },
                eps=float(old.eps),
            )
        quantizers = [q for q in activations(model.module) if model.observers.get(q) in fresh]
        self.observers = {q: fresh[model.observers[q]] for q in quantizers}
        model.observers |= self.observers

    def observe(self, held: bool) -> None:
        """Shows the observers the held-out calls or the others, and sets the new qparams."""
        simulation = self.simulation
        Run(simulation.model, False, self.observers).show(
            simulation.held_out if held else simulation.fitted,
            held,
            lambda q, x: self.observers[q](x),
        )
        qparams = {each: each.calculate_qparams() for each in set(self.observers.values())}
        for q, each in self.observers.items():
            scale, zero_point = qparams[each]
            set_qparams(
                q, (float(scale), int(zero_point), each.quant_min, each.quant_max, each.dtype)
            )
