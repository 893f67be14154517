"""Scales down the few channels of a residual stream that hold massive activations.

In many decoders one token reaches thousands of times the usual level, in a few channels of every
layer. That leaves 16 bits only a few steps for all other tokens. So the stream holds ``x / s``,
with a whole number ``s`` for each channel, and each norm multiplies it back in 32 bits.

Before:  x = x + layer(h, w, b)                  y = norm(x)
After:   x = x + layer(h, w / s, b / s)          y = norm(x * s)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, arguments, aten
from torch_ethosu.passes.legalize.rules.norm import MAX_INPUT_GAIN, least_input_scale
from torch_ethosu.quantizer.algorithms.channels import NORMS, RESHAPES, is_norm
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    QArgs,
    qparams_of,
    range_of,
    set_qparams,
    shape_of,
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.layers import Layer
from torch_ethosu.quantizer.algorithms.run import Run
from torch_ethosu.quantizer.algorithms.simulation import Simulation
from torch_ethosu.quantizer.algorithms.smoothing import divide

# As multiples of a typical row's root mean square: the range of a norm's input that counts as
# massive and as severe, and the magnitude that its channels are brought down to.
_MASSIVE, _SEVERE, _TAMED = 400.0, 1000.0, 100.0
# The room for new data. Massive values hardly depend on the data, and have the fewest steps.
_HEADROOM, _HEADROOM_IF_SCALED = 2.0, 1.25
# If calibration reached this much further than the kept samples, those lack the massive values.
_MAX_UNSEEN = 1.25
_SUMS = (aten.add.Tensor, aten.sub.Tensor)


def _reads_rows(node: Node) -> bool:
    return node.target in NORMS and len(arguments(node)[1]) == 1


def _keeps_channels(node: Node, varying: set[Node]) -> bool:
    """Returns whether dividing each channel of the operands divides that of the result."""
    operands, rank = node.all_input_nodes, len(shape_of(node))
    if not rank or any(
        x not in varying or shape_of(x)[-1:] != shape_of(node)[-1:] for x in operands
    ):
        return False
    if node.target in (QUANTIZE, DEQUANTIZE):
        return qparams_of(node)[-1] is torch.int16
    if node.target in _SUMS:
        return all(isinstance(x, Node) for x in node.args)
    if node.target is aten.permute.default:
        return bool(arguments(node)[1][-1] % rank == rank - 1)
    if node.target in (aten.slice.Tensor, aten.select.int):
        return bool(arguments(node)[1] not in (-1, len(shape_of(operands[0])) - 1))
    return len(operands) == 1 and (
        node.target in RESHAPES
        or (node.target is aten.mul.Tensor and not isinstance(node.args[1], Node))
    )


@dataclass(eq=False)
class Stream:
    """Connected 16-bit sums that only each other and norms read."""

    members: set[Node] = field(default_factory=set)
    #: What each channel is divided by, and the largest magnitude of each quantized tensor then.
    scales: Tensor = field(default_factory=lambda: torch.ones(()))
    reach: dict[Node, float] = field(default_factory=dict)
    #: Whether typical rows are too small for the NPU's norms, which the simulation does not show.
    is_severe: bool = False

    @property
    def norms(self) -> list[Node]:
        return sorted({user for x in self.members for user in x.users} - self.members)

    @property
    def entries(self) -> list[tuple[Node, Node]]:
        """Each tensor that enters the stream, with the member that reads it."""
        pairs = ((x, node) for node in sorted(self.members) for x in node.all_input_nodes)
        return [(x, node) for x, node in pairs if x not in self.members]

    @property
    def quantized(self) -> list[Node]:
        """Its quantize nodes, and the entering tensors that will need one."""
        own = [node for node in sorted(self.members) if node.target is QUANTIZE]
        return own + [x for x, reader in self.entries if reader.target is not QUANTIZE]


def _find_streams(model: Converted, weights: Sequence[Sequence[Layer]]) -> list[Stream]:
    varying = varying_nodes(model.module)
    calls = {
        x.node: [each.node for each in group] for group in weights for x in group if x.axis == -1
    }
    members, waiting = set[Node](), [n.all_input_nodes[0] for n in varying if _reads_rows(n)]
    while waiting:
        if (node := waiting.pop()) not in members and _keeps_channels(node, varying):
            members.add(node)
            waiting += node.all_input_nodes

    def stays(node: Node) -> bool:
        if not all(user in members or _reads_rows(user) for user in node.users):
            return False
        source = node.all_input_nodes[0]
        if node.target is DEQUANTIZE:
            return source in members
        if node.target is not QUANTIZE or source in members:
            return True
        if source in calls:  # all calls of the layer must keep equal weights
            return all(len(x.users) == 1 and members.issuperset(x.users) for x in calls[source])
        return len(source.users) == 1 and is_norm(source, varying)

    while leaving := [node for node in members if not stays(node)]:
        members.difference_update(leaving)
    streams = []
    while members:
        streams.append(stream := Stream())
        waiting = [min(members)]
        while waiting:
            if (node := waiting.pop()) in members:
                members.remove(node)
                stream.members.add(node)
                waiting += [*node.users, *node.all_input_nodes]
                waiting += [q for x in calls.get(node.all_input_nodes[0], ()) for q in x.users]
    return streams


def _calibrated_reach(node: Node) -> float:
    while node.target not in (QUANTIZE, DEQUANTIZE):
        node = node.all_input_nodes[0]
    return range_of(qparams_of(node))[1]


def find(simulation: Simulation, weights: Sequence[Sequence[Layer]]) -> list[Stream]:
    """Returns the streams that have massive activations, with their scales and ranges."""
    model = simulation.model
    streams = _find_streams(model, weights)
    read = {stream: [norm.all_input_nodes[0] for norm in stream.norms] for stream in streams}
    if not streams:
        return []
    levels: dict[Node, float] = {}

    def keep_level(node: Node, x: Tensor) -> None:
        rows = x.square().mean(-1).sqrt_()
        if (level := float(rows[rows > 0].median())) > 0:
            levels.setdefault(node, level)

    run = Run(model, False, [x for each in read.values() for x in each])
    run.calls(simulation.held_out[-1], keep_level)
    streams = [
        stream
        for stream in streams
        if any(x in levels and _calibrated_reach(x) > _MASSIVE * levels[x] for x in read[stream])
    ]
    if not streams:
        return []
    largest: dict[Node, Tensor] = {}

    def keep_largest(node: Node, x: Tensor) -> None:
        found = x.abs().flatten(0, -2).amax(0)
        largest[node] = torch.maximum(largest.get(node, found), found)
        if node not in levels:
            keep_level(node, x)

    run = Run(model, False, [x for each in streams for x in each.quantized + read[each]])
    for batch in simulation.batches:
        run.calls(batch, keep_largest)
    return [stream for stream in streams if _plan(model, stream, levels, largest)]


def _plan(
    model: Converted, stream: Stream, levels: dict[Node, float], largest: dict[Node, Tensor]
) -> bool:
    """Sets a stream's scales and ranges, and returns whether the kept samples suffice for that."""
    read = [norm.all_input_nodes[0] for norm in stream.norms]
    if not all(x in largest for x in stream.quantized):  # a method that no kept sample calls
        return False
    # Tensors with one observer are views of each other, and keep equal qparams.
    alike: dict[object, list[Node]] = {}
    for x in stream.quantized:
        alike.setdefault(model.observers.get(x, x), []).append(x)
    seen = max(float(largest[x].max()) for x in read)
    if not max(map(_calibrated_reach, read)) <= _MAX_UNSEEN * seen:
        return False
    needs = torch.stack([largest[x] / (_TAMED * levels[x]) for x in read if x in levels]).amax(0)
    stream.scales = needs.ceil().clamp(1, MAX_INPUT_GAIN)
    factors = torch.where(stream.scales > 1, _HEADROOM_IF_SCALED, _HEADROOM) / stream.scales
    eps = [
        arguments(norm)[3 if norm.target is aten.rms_norm.default else 4] for norm in stream.norms
    ]
    least = max(2**15 * least_input_scale(each, len(needs)) for each in eps)
    stream.is_severe = bool(needs.max() * _TAMED > _SEVERE)
    for group in alike.values():
        reach = max(float((largest[x] * factors).max()) for x in group)
        own = max(float(largest[x].max()) for x in group)
        if group[0].target is QUANTIZE and _calibrated_reach(group[0]) > _MAX_UNSEEN * own:
            reach = max(reach, _calibrated_reach(group[0]))
        stream.reach |= dict.fromkeys(group, max(reach, least, 1e-12))
    return True


def _int16(reach: float) -> QArgs:
    return float(torch.tensor(reach / 32767)), 0, -32767, 32767, torch.int16


def apply(model: Converted, stream: Stream, weights: Sequence[Sequence[Layer]]) -> None:
    """Divides a stream's channels by their scales. The model's function stays the same."""
    layers = {layer.node: layer for group in weights for layer in group}
    norms, zeros = stream.norms, torch.zeros_like(stream.scales)
    for x, reader in stream.entries:
        if reader.target is QUANTIZE:
            divide(model, layers.get(x, reader), stream.scales, zeros)
            continue
        scaled = model.add_call(aten.mul.Tensor, x, 1 / stream.scales, reader)
        with model.graph.inserting_before(reader):
            for op in (QUANTIZE, DEQUANTIZE):
                scaled = model.graph.call_function(op, (scaled, *_int16(stream.reach[x])))
        reader.replace_input_with(x, scaled)
    for q in stream.reach.keys() & stream.members:
        set_qparams(q, _int16(stream.reach[q]))
    for norm in norms:
        x = norm.all_input_nodes[0]
        norm.replace_input_with(x, model.add_call(aten.mul.Tensor, x, stream.scales, norm))
