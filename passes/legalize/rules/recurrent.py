"""LSTM, GRU and plain RNN layers and cells, unrolled before quantization.

All steps of a layer share their ranges, so they share their tables too, and a step cannot saturate
just because calibration happened to see small values there. The cell state of an LSTM,
which accumulates, keeps 16 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.legalize.registry import expands, hint

Weights = Sequence[Tensor | None]  # input, hidden, input bias, hidden bias, and LSTM's projection
State = tuple[Tensor, ...]


class _Layer:
    """One direction of one layer."""

    def __init__(self, weights: Weights, gates: int) -> None:
        self.weights, self.gates = [*weights, None], gates

    def keep(self, name: object, x: Tensor, wide: bool = False) -> Tensor:
        return hint(x, wide=wide, shared=(self, name))

    def project(self, x: Tensor, side: int, gated: int | None = None) -> list[Tensor]:
        """Each gate's share of the input (0) or hidden (1) projection, with a range of its own.

        The ``gated`` one is multiplied by a gate, and so has a gate's type.
        """
        weight, bias = self.weights[side], self.weights[side + 2]
        assert weight is not None
        biases = [None] * self.gates if bias is None else bias.chunk(self.gates)
        shares = enumerate(zip(weight.chunk(self.gates), biases, strict=True))
        return [
            self.keep((side, i), aten.linear.default(x, *each), wide=i != gated)
            for i, each in shares
        ]

    def gate(self, index: int, total: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.keep(("gate", index), function(self.keep(("total", index), total)))


def _lstm_step(layer: _Layer, inputs: Sequence[Tensor], state: State) -> State:
    functions = (torch.sigmoid, torch.sigmoid, torch.tanh, torch.sigmoid)
    shares = enumerate(zip(inputs, layer.project(state[0], 1), functions, strict=True))
    enter, forget, new, leave = (layer.gate(i, x + h, function) for i, (x, h, function) in shares)
    kept, added = (
        layer.keep("kept", forget * state[1], True),
        layer.keep("added", enter * new, True),
    )
    cell = layer.keep("cell", kept + added, wide=True)
    hidden = layer.keep("hidden", leave * layer.keep("squashed", cell.tanh()))
    if (projection := layer.weights[4]) is not None:
        hidden = layer.keep("projected", aten.linear.default(hidden, projection))
    return hidden, cell


def _gru_step(layer: _Layer, inputs: Sequence[Tensor], state: State) -> State:
    hidden = layer.project(state[0], 1, gated=2)
    reset, update = (layer.gate(i, inputs[i] + hidden[i], torch.sigmoid) for i in range(2))
    new = layer.gate(2, inputs[2] + layer.keep("reset", reset * hidden[2], True), torch.tanh)
    kept = layer.keep("kept", update * layer.keep("change", state[0] - new))
    return (layer.keep("hidden", new + kept),)


def _plain_step(function: Any, layer: _Layer, inputs: Sequence[Tensor], state: State) -> State:
    return (layer.gate(0, inputs[0] + layer.project(state[0], 1)[0], function),)


def _cell(step: Any, gates: int, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
    layer = _Layer(weights, gates)
    result = step(
        layer, layer.project(x, 0), (state,) if isinstance(state, Tensor) else tuple(state)
    )
    return result[0] if isinstance(state, Tensor) else result


def _stack(
    step: Any, gates: int, x: Tensor, state: Any, parameters: Sequence[Tensor], *options: Any
) -> Any:
    has_biases, depth, dropout, training, bidirectional, batch_first = options
    if dropout and training:
        return NotImplemented
    states = (state,) if isinstance(state, Tensor) else tuple(state)
    directions, time = 1 + bidirectional, int(batch_first)
    each, finals = len(parameters) // (depth * directions), []
    for level in range(depth):
        sequences = []
        for direction in range(directions):
            index = level * directions + direction
            own: list[Tensor | None] = list(parameters[index * each : (index + 1) * each])
            layer = _Layer(own if has_biases else [*own[:2], None, None, *own[2:]], gates)
            inputs = layer.project(x, 0)  # once for all steps
            carried, outputs = tuple(part[index] for part in states), {}
            for t in range(x.shape[time])[:: -1 if direction else 1]:
                carried = step(layer, [share.select(time, t) for share in inputs], carried)
                outputs[t] = carried[0].unsqueeze(time)
            sequences.append(torch.cat([outputs[t] for t in sorted(outputs)], time))
            finals.append(carried)
        x = torch.cat(sequences, 2) if bidirectional else sequences[0]
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))


for _name, _step, _gates in (
    ("lstm", _lstm_step, 4),
    ("gru", _gru_step, 3),
    ("rnn_tanh", functools.partial(_plain_step, torch.tanh), 1),
    ("rnn_relu", functools.partial(_plain_step, torch.relu), 1),
):
    expands(getattr(aten, _name).input)(functools.partial(_stack, _step, _gates))
    expands(getattr(aten, f"{_name}_cell"))(functools.partial(_cell, _step, _gates))
