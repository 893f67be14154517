"""LSTM, GRU and plain RNN layers and cells, unrolled before quantization.

All time steps of a layer share their qparams. So they share their lookup tables too, and a step
cannot saturate just because calibration saw small values there. The cell state of an LSTM, which
accumulates, keeps 16 bits.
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

    def share(self, name: object, x: Tensor, wide: bool = False) -> Tensor:
        """Gives ``x`` the qparams that all time steps share under this name."""
        return hint(x, wide=wide, shared=(self, name))

    def project(self, x: Tensor, side: int, gated: int | None = None) -> list[Tensor]:
        """Returns each gate's part of the input (0) or hidden (1) projection, with its own qparams.

        The ``gated`` part is multiplied by a gate, and so has a gate's type.
        """
        weight, bias = self.weights[side], self.weights[side + 2]
        assert weight is not None
        biases = [None] * self.gates if bias is None else bias.chunk(self.gates)
        parts = enumerate(zip(weight.chunk(self.gates), biases, strict=True))
        return [
            self.share((side, i), aten.linear.default(x, *each), wide=i != gated)
            for i, each in parts
        ]

    def gate(self, index: int, total: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies a gate's activation function, with shared qparams before and after it."""
        return self.share(("gate", index), function(self.share(("total", index), total)))


def _lstm_step(layer: _Layer, inputs: Sequence[Tensor], state: State) -> State:
    """Returns an LSTM's hidden and cell state after one time step."""
    functions = (torch.sigmoid, torch.sigmoid, torch.tanh, torch.sigmoid)
    parts = enumerate(zip(inputs, layer.project(state[0], 1), functions, strict=True))
    enter, forget, new, leave = (layer.gate(i, x + h, function) for i, (x, h, function) in parts)
    kept, added = (
        layer.share("kept", forget * state[1], wide=True),
        layer.share("added", enter * new, wide=True),
    )
    cell = layer.share("cell", kept + added, wide=True)
    hidden = layer.share("hidden", leave * layer.share("squashed", cell.tanh()))
    if (projection := layer.weights[4]) is not None:
        hidden = layer.share("projected", aten.linear.default(hidden, projection))
    return hidden, cell


def _gru_step(layer: _Layer, inputs: Sequence[Tensor], state: State) -> State:
    """Returns a GRU's hidden state after one time step."""
    hidden = layer.project(state[0], 1, gated=2)
    reset, update = (layer.gate(i, inputs[i] + hidden[i], torch.sigmoid) for i in range(2))
    new = layer.gate(2, inputs[2] + layer.share("reset", reset * hidden[2], wide=True), torch.tanh)
    kept = layer.share("kept", update * layer.share("change", state[0] - new))
    return (layer.share("hidden", new + kept),)


def _plain_step(function: Any, layer: _Layer, inputs: Sequence[Tensor], state: State) -> State:
    """Returns a plain RNN's hidden state after one time step."""
    return (layer.gate(0, inputs[0] + layer.project(state[0], 1)[0], function),)


def _cell(step: Any, gates: int, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
    """Decomposes a cell into one time step."""
    layer = _Layer(weights, gates)
    result = step(
        layer, layer.project(x, 0), (state,) if isinstance(state, Tensor) else tuple(state)
    )
    return result[0] if isinstance(state, Tensor) else result


def _stack(
    step: Any, gates: int, x: Tensor, state: Any, parameters: Sequence[Tensor], *options: Any
) -> Any:
    """Decomposes a recurrent module into every time step of each layer and direction."""
    has_biases, depth, dropout, training, bidirectional, batch_first = options
    if dropout and training:
        return NotImplemented
    states = (state,) if isinstance(state, Tensor) else tuple(state)
    directions = 2 if bidirectional else 1
    time = 1 if batch_first else 0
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
                carried = step(layer, [part.select(time, t) for part in inputs], carried)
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
