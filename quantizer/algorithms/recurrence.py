"""Lets the simulation follow a recurrent layer through time.

A long layer has one step for all times, which starts from the float model's states: see
``passes/fx/recurrence.py``. As it stands, neither a rounding nor a gradient would get from one time
to the next.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx import recurrence
from torch_ethosu.passes.fx.recurrence import TIME
from torch_ethosu.quantizer.stacked import Step

#: Roundings add up over this many steps. Stretches of that length run side by side.
_STRETCH = 128
#: A gradient goes back this many steps, or until it has shrunk to this share of the total.
_MAX_STEPS_BACK, _NEGLIGIBLE = 64, 0.02


class _AsItIs(Step):
    """Wraps the step of an operator that takes stacked calls as they are."""

    def __init__(self, own: Step, others: Sequence[Node]) -> None:
        self.own, self.operands = own, list(dict.fromkeys([*own.operands, *others]))

    def stacked(self, values: dict[Node, Any], varying: Sequence[Node], count: int) -> Any:
        return self(values)


class _RoundedStates(_AsItIs):
    """Gives the states before each step as the rounded step leaves them."""

    def __init__(self, before: Node, steps: Mapping[Node, Step], varying: Collection[Node]) -> None:
        members, after = recurrence.step_after(before)
        self._before, self._reverse = before, before.args[2]
        self._steps = {node: steps[node] for node in members if node in steps}
        self._results = steps[after].operands
        read = dict.fromkeys(x for step in self._steps.values() for x in step.operands)
        outside = [x for x in read if x is not before and x not in self._steps]
        super().__init__(steps[before], outside)
        self._sequences = [x for x in outside if x in varying]

    def __call__(self, values: Mapping[Node, Any]) -> list[Tensor]:
        def in_order(x: Tensor) -> Tensor:
            return x.flip(TIME) if self._reverse else x

        states = list(map(in_order, self.own(values)))
        sequences = {x: in_order(values[x]) for x in self._sequences}
        done, length = {x: values[x] for x in self.operands}, states[0].shape[TIME]
        for time in range(min(length, _STRETCH) - 1):
            rows = (..., slice(time, length - 1, _STRETCH), slice(None), slice(None))
            done |= {node: x[rows] for node, x in sequences.items()}
            done[self._before] = [x[rows] for x in states]
            for node, step in self._steps.items():
                done[node] = step(done)
            for state, result in zip(states, self._results, strict=True):
                state[..., time + 1 :: _STRETCH, :, :] = done[result]
        return list(map(in_order, states))


class _FloatStates(_AsItIs):
    """Gives the states before each step, such that gradients can be taken for them."""

    def __call__(self, values: Mapping[Node, Any]) -> list[Tensor]:
        states = self.own(values)
        return [x.requires_grad_() for x in states] if torch.is_grad_enabled() else states


class _ThroughTime(torch.autograd.Function):
    """Passes new states on. To their gradient, it adds that of the later steps which read them."""

    @staticmethod
    def forward(context: Any, old: list[Tensor], reverse: bool, *new: Tensor) -> Any:
        context.old, context.new, context.reverse = old, new, reverse
        return tuple(x.clone() for x in new)

    @staticmethod
    def backward(context: Any, *totals: Tensor) -> Any:
        def one_step_earlier(x: Tensor) -> Tensor:
            before = 1 if context.reverse else -1
            return torch.nn.functional.pad(x, (0, 0, 0, 0, before, -before))

        flow: Sequence[Tensor] = totals
        for _ in range(min(_MAX_STEPS_BACK, totals[0].shape[TIME] - 1)):
            flow = torch.autograd.grad(context.new, context.old, flow, retain_graph=True)
            flow = list(map(one_step_earlier, flow))
            totals = tuple(map(torch.add, totals, flow))
            if all(x.norm() <= _NEGLIGIBLE * y.norm() for x, y in zip(flow, totals, strict=True)):
                break
        return None, None, *totals


class _FloatResults(_AsItIs):
    """Gives a layer's results, with gradients that go back through time."""

    def __init__(self, own: Step, before: Node) -> None:
        super().__init__(own, [before])
        self._before = before

    def __call__(self, values: Mapping[Node, Any]) -> Any:
        new = [values[x] for x in self.own.operands]
        if torch.is_grad_enabled():
            new = _ThroughTime.apply(values[self._before], self._before.args[2], *new)
        return self.own(dict(zip(self.own.operands, new, strict=True)))


def connect_steps(steps: dict[Node, Step], varying: Collection[Node], rounded: bool) -> None:
    """Replaces the steps of a run that begin and end each recurrent layer."""
    for before in [node for node in steps if node.target is recurrence.STATES_BEFORE]:
        if rounded:
            steps[before] = _RoundedStates(before, steps, varying)
        else:
            _, after = recurrence.step_after(before)
            steps[before] = _FloatStates(steps[before], [])
            steps[after] = _FloatResults(steps[after], before)
