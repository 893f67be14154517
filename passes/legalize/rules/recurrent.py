"""LSTM, GRU and plain RNN layers and cells, decomposed before quantization.

All time steps of a layer share their qparams. So they share their lookup tables too, and a step
cannot saturate just because calibration saw small values there. The cell state of an LSTM, which
accumulates, keeps 16 bits. A layer is unrolled, unless ``compile`` keeps a long one as one step:
see ``passes/fx/recurrence.py``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.fx import recurrence
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.legalize.registry import HINT, expands, hint, is_constant, is_known_true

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


def _unrolled(step: Any, layer: _Layer, x: Tensor, state: State, time: int, reverse: bool) -> Any:
    """Returns a layer's outputs and its final state, from every time step."""
    inputs, outputs = layer.project(x, 0), {}  # once for all steps
    for t in range(x.shape[time])[:: -1 if reverse else 1]:
        state = step(layer, [part.select(time, t) for part in inputs], state)
        outputs[t] = state[0].unsqueeze(time)
    return torch.cat([outputs[t] for t in sorted(outputs)], time), state


def _one_step(kind: str, layer: _Layer, x: Tensor, state: State, _: int, reverse: bool) -> Any:
    """Returns the same for an ``x`` that has time first, from one step for all times at once."""
    initial, first = tuple(part[None] for part in state), None
    if not all(is_constant(part) and is_known_true(part == 0) for part in state):
        # It may be far larger than later states, so it keeps its own qparams, in a step of its own.
        start, x = (x[-1:], x[:-1]) if reverse else (x[:1], x[1:])
        initial = _KINDS[kind][0](layer, layer.project(start, 0), initial)
        first = initial[0]
    inputs, (weight, bias, projection) = layer.project(x, 0), [layer.weights[i] for i in (1, 3, 4)]
    old = recurrence.STATES_BEFORE(inputs, initial, reverse, kind, weight, bias, projection)
    new = _KINDS[kind][0](layer, inputs, tuple(old))
    outputs, *finals = recurrence.STATES_AFTER(new, reverse)
    # A state has the same qparams before and after a step.
    for tensor, like in zip((*old, outputs, *finals), (*new, new[0], *new), strict=True):
        vars(tensor)[HINT] = vars(like)[HINT]
    if first is not None:
        outputs = torch.cat([outputs, first] if reverse else [first, outputs])
    return outputs, tuple(part[0] for part in finals)


def _stack(
    run: Any, gates: int, x: Tensor, state: Any, parameters: Sequence[Tensor], *options: Any
) -> Any:
    """Decomposes a recurrent module, with ``run`` for each layer and direction."""
    has_biases, depth, dropout, training, bidirectional, batch_first = options
    if dropout and training:
        return NotImplemented
    states = (state,) if isinstance(state, Tensor) else tuple(state)
    directions = 2 if bidirectional else 1
    each, finals = len(parameters) // (depth * directions), []
    for level in range(depth):
        sequences = []
        for direction in range(directions):
            index = level * directions + direction
            own: list[Tensor | None] = list(parameters[index * each : (index + 1) * each])
            layer = _Layer(own if has_biases else [*own[:2], None, None, *own[2:]], gates)
            initial = tuple(part[index] for part in states)
            outputs, final = run(layer, x, initial, int(batch_first), bool(direction))
            sequences.append(outputs)
            finals.append(final)
        x = torch.cat(sequences, 2) if bidirectional else sequences[0]
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))


def as_one_step(kind: str, x: Tensor, *arguments: Any) -> Any:
    """Decomposes a recurrent module into one step for each layer and direction."""
    *others, batch_first = arguments
    x = x.transpose(0, 1) if batch_first else x
    y, *finals = _stack(functools.partial(_one_step, kind), _KINDS[kind][1], x, *others, False)
    return y.transpose(0, 1) if batch_first else y, *finals


#: The step and the number of gates, by the name of the operator.
_KINDS: dict[str, tuple[Any, int]] = {
    "lstm": (_lstm_step, 4),
    "gru": (_gru_step, 3),
    "rnn_tanh": (functools.partial(_plain_step, torch.tanh), 1),
    "rnn_relu": (functools.partial(_plain_step, torch.relu), 1),
}
#: The decomposition of each module's operator into every time step.
UNROLLED: dict[Any, Callable[..., Any]] = {}
for _name, (_step, _gates) in _KINDS.items():
    _op = getattr(aten, _name).input
    UNROLLED[_op] = expands(_op)(
        functools.partial(_stack, functools.partial(_unrolled, _step), _gates)
    )
    expands(getattr(aten, f"{_name}_cell"))(functools.partial(_cell, _step, _gates))
