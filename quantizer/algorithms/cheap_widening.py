"""Gives 16 bits to the few tensors where that buys much accuracy for almost no cycles.

Asking Vela would double the compile time, so costs are estimated from sizes. A layer that waits
for its weights takes 16-bit inputs for free, and so does a tensor that is small beside the rest.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from torch.fx import Node

from torch_ethosu.passes.fx import methods, nodes
from torch_ethosu.passes.fx.nodes import QUANTIZE, aten
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize import byte_rows
from torch_ethosu.passes.legalize.registry import Role, role_of, rule_of
from torch_ethosu.passes.legalize.rules import prelu
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    has_weights,
    nearest_quantizers,
    qparams_of,
    shape_of,
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.simulation import Noise
from torch_ethosu.quantizer.algorithms.widths import WidthGroup, by_group, find_width_groups
from torch_ethosu.quantizer.calibrate import unquantized

# By the worst target's SQNR so far: the dB that 1% more cycles must buy, and the most to spend.
_TERMS = ((15.0, 0.1, 0.25), (25.0, 0.2, 0.08), (30.0, 0.5, 0.04), (math.inf, 2.0, 0.01))
_MIN_GAIN_DB = 0.1
# A group that costs less than this share need not gain that much: a decoder has hundreds of them.
_TINY_COST = 5e-4
_MAX_SHORTFALL = 2.0
# What 1% more SRAM, and 1% more flash, count as, in percent of the cycles.
_SRAM_COST, _FLASH_COST = 0.3, 0.5
_TABLE_BYTES = 2048
_BYTES_PER_WEIGHT = 0.7
_CYCLES_PER_OPERATOR = 200
#: A program with less flash than this counts as having this much: a table more does not matter.
_SMALL_FLASH = 64 << 10
#: A program with more flash than this runs from DRAM, where activations matter less and less as
#: they fall below this share of its size.
_LARGE_FLASH, _SRAM_PER_FLASH = 20 << 20, 1 / 16
_ARITHMETIC = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.mul.Scalar),
    *(aten.maximum.default, aten.minimum.default, aten.where.self),
}


@dataclass(frozen=True)
class Hardware:
    """What the estimates know of the NPU and its system."""

    target: Target
    weight_bytes_per_cycle: float
    #: With 16-bit inputs, a layer takes as long as if it had at least this many output positions.
    min_wide_positions: int = 0
    #: Whether the peak SRAM may grow at all.
    may_grow_sram: bool = True


def _size(node: Node) -> int:
    return shape_of(node).numel()


class _Costs:
    """Estimates what widening costs, as a share of the whole program's cycles."""

    def __init__(self, model: Converted, hardware: Hardware) -> None:
        self.hardware, self.varying = hardware, varying_nodes(model.module)
        self.order = {node: index for index, node in enumerate(model.graph.nodes)}
        calls = [n for n in model.graph.nodes if n in self.varying and n.op == "call_function"]
        self.runs = methods.frequencies(model.graph)  # a decode step counts for each token
        self.cycles = sum(self.runs[node] * self._cycles(node, False) for node in calls) or 1.0
        weights = sum(map(self._weights, filter(has_weights, calls)))
        self.flash = max(_BYTES_PER_WEIGHT * weights, _SMALL_FLASH)
        self.live = np.zeros(len(self.order))
        for q in (node for node in calls if node.target is QUANTIZE):
            self._add_lifetime(self.live, q, qparams_of(q)[-1].itemsize)
        self.peak = max(self.live.max(), 1.0)

    def _add_lifetime(self, live: np.ndarray, q: Node, bytes_each: int) -> None:
        """Adds a tensor's bytes from the operator that writes it to the last that reads it."""
        if role_of(q.all_input_nodes[0]) is not Role.DATA_MOVEMENT:
            readers = nearest_quantizers(q, self.varying, downstream=True)[1]
            end = max((self.order[node] for node in readers), default=self.order[q])
            live[self.order[q.all_input_nodes[0]] : end + 1] += _size(q) * bytes_each

    def _weights(self, node: Node) -> int:
        rule, args = rule_of(node.target), nodes.arguments(node)
        operands = [args[i] for i in (rule.weights(node) if rule else ())]
        return sum(_size(x) for x in operands if x not in self.varying)

    def _cycles(self, node: Node, wide: bool) -> float:
        """Returns an operator's cycles with 8-bit or with 16-bit inputs."""
        macs, size, role = self.hardware.target.macs, _size(node), role_of(node)
        if role is None or role is Role.CLAMP:
            return 0.0
        if not has_weights(node):
            if role is Role.DATA_MOVEMENT and not _copies(node):
                return 0.0
            if role is not Role.DATA_MOVEMENT:
                size = max([size, *(_size(x) for x in node.all_input_nodes if x in self.varying)])
            if _is_prelu_by_table(node):  # a depthwise convolution, an int16 table and a rescale
                return size * (384 + 8 * wide) / macs + 3 * _CYCLES_PER_OPERATOR
            if _is_table(node):  # in 8 bits, it runs as part of the operator before it
                return wide * (size * 256 / macs + _CYCLES_PER_OPERATOR)
            passes = 6 if role is Role.NORM or node.target is aten._softmax.default else 1
            return passes * (size * (1 + wide) * 64 / macs + _CYCLES_PER_OPERATOR)
        if not (weights := self._weights(node)):
            return size * shape_of(node.all_input_nodes[0])[-1] * (1 + 3 * wide) / macs
        rule, args = rule_of(node.target), nodes.arguments(node)
        position, axis = list(rule.weights(node).items())[-1]  # type: ignore[union-attr]
        shape = shape_of(args[position]) or (1,)
        depth, inputs = weights / shape[axis], shape[1] if len(shape) > 2 else 8
        # The MAC array takes 8 input channels at a time, however few there are.
        computing = size * depth * max(8 / inputs, 1) * (1 + wide) / macs
        reading = _BYTES_PER_WEIGHT * weights / self.hardware.weight_bytes_per_cycle
        if wide and node.target is aten.linear.default:
            rows, sizes = size // shape[0], (shape[-1], shape[0])
            if byte_rows.pays(self.hardware.target, rows, *sizes):
                return max(computing, reading) + rows * sum(sizes) + 6 * _CYCLES_PER_OPERATOR
        computing = max(computing, wide * 2 * weights * self.hardware.min_wide_positions / macs)
        return max(computing, reading) + _CYCLES_PER_OPERATOR

    def operators(self, group: WidthGroup) -> list[Node]:
        """Returns the operators that a wider group slows: its readers, and most of its writers."""
        found: dict[Node, None] = {}
        for q in group.qparams:
            found |= dict.fromkeys(nearest_quantizers(q, self.varying, downstream=True)[1])
            writers = nearest_quantizers(q, self.varying, downstream=False)[1]
            found |= dict.fromkeys(node for node in writers if not has_weights(node))
        return [node for node in found if node.op == "call_function"]

    def of(self, group: WidthGroup) -> float:
        operators = self.operators(group)
        cycles = sum(
            self.runs[x] * (self._cycles(x, True) - self._cycles(x, False)) for x in operators
        )
        tables = [node for node in operators if _is_table(node)]
        added = np.zeros_like(self.live)
        is_wide_anyway = operators and all(map(_is_prelu_by_table, operators))
        for q in () if is_wide_anyway and self.hardware.may_grow_sram else group.qparams:
            self._add_lifetime(added, q, 1)
        # Vela runs chains of layers in stripes, so its peak may be well below this one.
        growth = np.minimum(added, self.live + added - self.peak / 2).max().clip(0) / self.peak
        if growth and not self.hardware.may_grow_sram:
            return math.inf
        flash = _TABLE_BYTES / self.flash if tables else 0.0
        if self.flash > _LARGE_FLASH:
            growth *= min(self.peak / (_SRAM_PER_FLASH * self.flash), 1.0) ** 2
        # Any group costs a little, so that free ones are ranked by their gain.
        least = min(1e-4, 2 * _CYCLES_PER_OPERATOR / self.cycles)
        return cycles / self.cycles + _SRAM_COST * growth + _FLASH_COST * flash + least


def _is_table(node: Node) -> bool:
    return role_of(node) is Role.POINTWISE and node.target not in _ARITHMETIC


def _is_prelu_by_table(node: Node) -> bool:
    """Returns whether the node is a PReLU that works in int16, whichever type it reads."""
    is_prelu = node.target is aten.prelu.default
    return is_prelu and 1 < _size(node.all_input_nodes[1]) <= prelu.MOST_WIDE_CHANNELS


def _copies(node: Node) -> bool:
    """Returns whether data movement is more than a new view of the same bytes."""
    if node.target is aten.permute.default:
        return sum(size > 1 for size in shape_of(node)) > 1
    return _size(node) != _size(node.all_input_nodes[0])


def worth_their_cost(
    gains: Mapping[WidthGroup, float],
    costs: Mapping[WidthGroup, float],
    total: float,
    lowest_db: float,
) -> tuple[list[WidthGroup], float]:
    """Returns the groups that remove most of the ``total`` noise, and their price in dB."""

    def take_in_turn(order: list[WidthGroup]) -> tuple[float, float, list[WidthGroup]]:
        """Returns the noise that is left, the dB that are owed, and the groups that were taken."""
        taken, spent, left, owed_db = [], 0.0, total, 0.0
        for group in order:
            after = max(left - gains[group], 0.01 * total)
            gain_db, reached_db = (10 * math.log10(x) for x in (left / after, total / left))
            _, price, budget = next(t for t in _TERMS if lowest_db + reached_db < t[0])
            is_enough = gain_db >= _MIN_GAIN_DB and gains[group] > 0.002 * total
            if (is_enough or costs[group] < _TINY_COST) and (
                gain_db >= 100 * price * costs[group] and spent + costs[group] <= budget
            ):
                taken.append(group)
                spent, left = spent + costs[group], after
                owed_db += 100 * price * costs[group]
        return left, owed_db, taken

    # The cheapest groups may leave too little of the budget for the one that matters most.
    by_price = sorted(gains, key=lambda group: costs[group] / gains[group])
    noisiest = max(gains, key=gains.__getitem__)
    orders = by_price, sorted(by_price, key=lambda group: group is not noisiest)
    _, owed_db, taken = min(map(take_in_turn, orders), key=lambda each: each[0])
    return taken, owed_db


def choose(
    model: Converted,
    noise_by_tensor: Mapping[Node, float],
    noise: Noise,
    hardware: Hardware,
    kept_narrow: Collection[Node],
) -> tuple[dict[WidthGroup, list[Node]], float]:
    """Returns the groups that are worth widening, each with the operators next to it.

    It also returns the gain in dB that they must show.
    ``kept_narrow`` has the inputs and outputs whose type the user chose.
    """
    measured = float(noise.by_target.sum())
    # The estimate is far too high where a massive value sets the scale, and all others round to 0.
    gains = by_group(find_width_groups(model), noise_by_tensor)
    gains = {group: min(gain, measured) for group, gain in gains.items()}
    total = max(measured, sum(gains.values()))
    # First-order estimates fall short where errors are correlated, as in an image's flat parts.
    shortfall = min(total / max(sum(gains.values()), 1e-30), _MAX_SHORTFALL)
    narrow = set(map(unquantized, kept_narrow))
    gains = {
        group: gain * shortfall
        for group, gain in gains.items()
        if gain > 1e-5 * total
        and all(map(model.has_plain_range, group.qparams))
        and narrow.isdisjoint(map(unquantized, group.qparams))
    }
    if not gains:
        return {}, 0.0

    estimates = _Costs(model, hardware)
    costs = {group: estimates.of(group) for group in gains}
    taken, owed_db = worth_their_cost(gains, costs, total, noise.lowest_db)
    return {group: estimates.operators(group) for group in taken}, max(owed_db / 2, _MIN_GAIN_DB)


def choose_inputs(
    model: Converted, noise: Noise, hardware: Hardware, kept_narrow: Collection[Node]
) -> tuple[dict[WidthGroup, list[Node]], float]:
    """Returns what ``choose`` does for the model's inputs, if they are cheap enough to try.

    Estimates say little of them: neighbouring pixels and samples round the same way.
    """
    groups = {
        group
        for q, group in find_width_groups(model).items()
        if unquantized(q).op == "placeholder"
        and unquantized(q) not in kept_narrow
        and all(map(model.has_plain_range, group.qparams))
    }
    if not groups or noise.lowest_db >= _TERMS[-2][0]:
        return {}, 0.0
    estimates = _Costs(model, hardware)
    _, price, budget = next(t for t in _TERMS if noise.lowest_db < t[0])
    if (cost := math.fsum(map(estimates.of, groups))) > budget:
        return {}, 0.0
    chosen = {group: estimates.operators(group) for group in groups}
    return chosen, max(100 * price * cost / 2, 2 * _MIN_GAIN_DB)
