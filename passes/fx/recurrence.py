"""The form in which ``compile`` quantizes a long recurrent layer: one step, for all times at once.

Unrolled, a layer has some 80 nodes for each time step. Here it has them once, on tensors of
[time, batch, features], between two operators of our own::

    gates         = linear(x, ...)
    h, c          = states_before(gates, initial, ...)   # what each step starts from
    new_h, new_c  = one step of (gates, h, c)
    y, h_n, c_n   = states_after(new_h, new_c)

``states_before`` runs the whole recurrence in float, so this is a plain graph that gives the
layer's results, and each observer sees all times. Neither operator is ever compiled:
``backends/delegate/loops.py`` turns the nodes between them into the body of a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

#: A key of ``module.meta``. It is set if the module's recurrent layers may take this form.
KEEP_LOOPS = "torch_ethosu_keep_loops"
#: The axis of time. The operators allow further axes before it, for several calls at once.
TIME = -3

_library = torch.library.Library("torch_ethosu", "FRAGMENT")
_library.define(
    "states_before(Tensor[] gates, Tensor[] initial, bool reverse, str kind, Tensor weight, "
    "Tensor? bias, Tensor? projection) -> Tensor[]"
)
_library.define("states_after(Tensor[] states, bool reverse) -> Tensor[]")
STATES_BEFORE = torch.ops.torch_ethosu.states_before.default
STATES_AFTER = torch.ops.torch_ethosu.states_after.default


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _next_state(kind: str, x: np.ndarray, h: np.ndarray, state: list[np.ndarray]) -> list[Any]:
    """Returns the state after a step. The last two axes of the projections are gates and units."""
    if kind == "lstm":
        total = x + h
        gates = _sigmoid(total)
        cell = gates[..., 1, :] * state[1] + gates[..., 0, :] * np.tanh(total[..., 2, :])
        return [gates[..., 3, :] * np.tanh(cell), cell]
    if kind == "gru":
        gates = _sigmoid(x + h)
        new = np.tanh(x[..., 2, :] + gates[..., 0, :] * h[..., 2, :])
        return [new + gates[..., 1, :] * (state[0] - new)]
    total = (x + h)[..., 0, :]
    return [np.tanh(total) if kind == "rnn_tanh" else np.maximum(total, 0)]


def _states_before(
    gates: Sequence[Tensor], initial: Sequence[Tensor], reverse: bool, kind: str, *weights: Any
) -> list[Tensor]:
    """Returns each state as it is before each step. Only the initial state has a gradient.

    It computes with NumPy, which takes a fifth of PyTorch's time on tensors this small.
    """
    weight, bias, projection = (None if x is None else x.numpy(force=True) for x in weights)
    inputs = np.moveaxis(torch.stack(list(gates), -2).numpy(force=True), TIME - 1, 0)
    shape = (*inputs.shape[1:-3], 1, inputs.shape[-3], -1)
    firsts = [x.expand(shape) for x in initial]
    states = [[x.squeeze(TIME).numpy(force=True) for x in firsts]]
    with np.errstate(all="ignore"):
        for x in inputs[:0:-1] if reverse else inputs[:-1]:
            hidden = states[-1][0] @ weight.T + (0 if bias is None else bias)  # type: ignore[union-attr]
            states.append(_next_state(kind, x, hidden.reshape(x.shape), states[-1]))
            if projection is not None:
                states[-1][0] = states[-1][0] @ projection.T
    results = []
    for first, (_, *later) in zip(firsts, zip(*states, strict=True), strict=True):
        result = torch.cat([first, torch.from_numpy(np.stack(later, TIME)).to(first)], TIME)
        results.append(result.flip(TIME) if reverse else result)
    return results


def _fake_states_before(gates: Any, initial: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty((*gates[0].shape[:-1], x.shape[-1])) for x in initial]


def _states_after(states: Sequence[Tensor], reverse: bool) -> list[Tensor]:
    """Returns the first state after each step, and then every state after the last."""
    finals = (x.narrow(TIME, 0 if reverse else -1, 1) for x in states)
    return [x.clone(memory_format=torch.contiguous_format) for x in (states[0], *finals)]


for _op, _real, _fake in (
    (STATES_BEFORE, _states_before, _fake_states_before),
    (STATES_AFTER, _states_after, _states_after),
):
    _library.impl(_op, _real, "CompositeExplicitAutograd")
    _library.impl(_op, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(_op, _fake, lib=_library)


def step_after(before: Node) -> tuple[list[Node], Node]:
    """Returns the nodes between a ``states_before`` and its ``states_after``, and the latter."""
    found, waiting = set[Node](), [before]
    while waiting:
        for user in waiting.pop().users:
            if user not in found and user.op != "output":
                found.add(user)
                waiting += [] if user.target is STATES_AFTER else [user]
    *step, after = sorted(found)
    assert after.target is STATES_AFTER
    return step, after
