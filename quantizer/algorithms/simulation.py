"""Measures the noise of a converted graph, by running it in float with and without rounding.

This takes milliseconds where compiling takes seconds, so every step of an algorithm can be checked.

The noise is measured at *targets*: the float outputs, each part of a concatenated output, the
logits of a final softmax, and whatever a decision reads (an argmax, a top-k, a comparison). The
rounded run repeats the float run's decisions, so that one flipped decision does not hide all else.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support.compat import tree_leaves
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZERS, QUANTIZERS, aten
from torch_ethosu.passes.legalize.registry import Role, role_of
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    shape_of,
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.run import Batch, Run, batches_of, rows_at
from torch_ethosu.quantizer.calibrate import unquantized
from torch_ethosu.quantizer.segments import Segment
from torch_ethosu.quantizer.stacked import (
    MAX_KEPT_ELEMENTS,
    calls_at_once,
)

_STEP_FUNCTIONS = {
    getattr(aten, name).default for name in ("round", "floor", "ceil", "trunc", "sign")
} | {aten.round.decimals, aten.floor_divide.default, aten.div.Tensor_mode, aten.div.Scalar_mode}
_SELECTIONS = (aten.topk.default, aten.sort.default, aten.sort.stable)
_SOFTMAX = (aten._softmax.default, aten._log_softmax.default)
#: Noise that is this far below the signal counts as none.
_NOISE_FLOOR = 1e-10
# A concat of more parts than this is a sequence of like values, and counts as one.
_MAX_PARTS = 12
# The error of fewer probabilities than this depends on which samples are near a tie.
_FEW_PROBABILITIES = 4096


def _is_real(node: Node) -> bool:
    return nodes.is_float(unquantized(node))


def _is_decision(node: Node) -> bool:
    """Returns whether the node turns real values into ones that have no gradient."""
    if node.op != "call_function" or node.target in QUANTIZERS + DEQUANTIZERS:
        return False
    if nodes.is_getitem(node):
        return bool(node.users) and not nodes.is_float(node) and _is_tuple_of_real(node.args[0])
    is_discrete = nodes.dtype_of(node) is not None and not nodes.is_float(node)
    return (is_discrete or node.target in _STEP_FUNCTIONS) and any(
        map(_is_real, node.all_input_nodes)
    )


def _is_tuple_of_real(node: Any) -> bool:
    return any(map(_is_real, node.all_input_nodes))


def _moved(node: Node) -> Node:
    """Returns the operator whose values a node holds, looking through data movement."""
    node = unquantized(node)
    while role_of(node) is Role.DATA_MOVEMENT:
        node = unquantized(node.all_input_nodes[0])
    return node


def _parts(output: Node) -> list[Node]:
    """Returns the parts of a concat, which keep their own scales as outputs, or else the node."""
    if (source := _moved(output)).target is not aten.cat.default:
        return [output]
    parts = [part for x in source.all_input_nodes for part in _parts(x)]
    return parts if len(parts) <= _MAX_PARTS else [output]


@dataclass(frozen=True)
class Noise:
    """The noise at each target on the held-out calls, relative to the target's signal."""

    #: [calls, targets]. A column adds up to the target's noise.
    by_call: np.ndarray
    #: How many of the first targets stand for the model's results.
    results: int

    @property
    def by_target(self) -> np.ndarray:
        return self.by_call.sum(0)

    @property
    def sqnr_db(self) -> float:
        """The SQNR of the worst result."""
        return -10 * math.log10(self.by_target[: self.results].max())

    @property
    def lowest_db(self) -> float:
        """The SQNR of the worst target."""
        return -10 * math.log10(self.by_target.max())

    def gains_over(self, other: Noise) -> tuple[np.ndarray, np.ndarray]:
        """Returns each target's gain in dB over another measurement, and its standard error."""
        shares = self.by_call / self.by_target - other.by_call / other.by_target
        error = np.sqrt(len(shares) * shares.var(0, ddof=1))
        return 10 * np.log10(other.by_target / self.by_target), 10 / math.log(10) * error


def _ending_with(segment: Segment, held: bool) -> Segment:
    """Returns a segment up to its last held-out call, or up to the last of the others."""
    end = len(segment.held) - segment.held[::-1].index(held)
    return Segment(segment.state, segment.samples[:end], segment.held[:end])


class Simulation:
    """Measures a converted graph, as it is at the time, against the float model."""

    def __init__(self, model: Converted, segments: Sequence[Segment]) -> None:
        self.model, self.segments = model, segments
        varying = varying_nodes(model.module)
        most = calls_at_once(model.graph, varying, 2 * MAX_KEPT_ELEMENTS)
        self.batches = batches_of(segments, most)
        #: What must be run to see the calls that steps are fitted to, and the held-out ones.
        self.fitted, self.held_out = (
            batches_of([_ending_with(each, held) for each in segments if held in each.held], most)
            for held in (False, True)
        )
        self.decisions = [n for n in model.graph.nodes if n in varying and _is_decision(n)]
        writes = state.writes(model.graph)
        outputs = [x for x in tree_leaves(nodes.results_of(model.graph)) if isinstance(x, Node)]
        outputs += [state.value_of(w) for w in writes if state.destination_of(w).op != "get_attr"]
        makers = [n.all_input_nodes[0] if nodes.is_getitem(n) else n for n in self.decisions]
        inner = [x for node in makers for x in node.all_input_nodes]
        outputs = [part for x in outputs for part in _parts(x)]
        inner += [part for x in inner for part in _parts(x)]
        sources = map(_moved, outputs + inner)
        inner += [x.all_input_nodes[0] for x in sources if x.target in _SOFTMAX]
        self.selections = {node for node in makers if node.target in _SELECTIONS}

        candidates = [x for x in dict.fromkeys(outputs + inner) if x in varying and _is_real(x)]
        watched = {*candidates, *self.decisions, *self.selections}
        #: For each held-out batch, the float run's values.
        self.expected: list[dict[Node, Any]] = []
        run, powers = Run(model, False, watched), dict.fromkeys(candidates, 0.0)
        for batch in self.held_out:
            found: dict[Node, Any] = {}
            self.expected.append(found)
            run.calls(batch, found.__setitem__)
            for x in powers.keys() & found.keys():
                values = rows_at(found[x], batch.places(run.owners[x], True))
                powers[x] += float(values.nan_to_num(0, 0, 0).double().square().sum())
        #: Each target's power, summed over the held-out calls.
        self.signal = {x: power for x, power in powers.items() if power > 0}
        self.held_calls = sum(sum(segment.held) for segment in segments)
        self.fitted_calls = sum(len(segment.held) for segment in segments) - self.held_calls
        results = [self._in_place_of(x) for x in dict.fromkeys(outputs) if x in self.signal]
        self.signal = {x: self.signal[x] for x in results} | self.signal
        self.results = len(set(results)) or len(self.signal)

    def _in_place_of(self, output: Node) -> Node:
        """Returns the target that stands for an output.

        For a softmax over few values that is the logits, with their power set so that they show
        the noise that the probabilities have on average.
        """
        softmax = unquantized(output)
        if softmax.target is not aten._softmax.default or softmax.args[0] not in self.signal:
            return output
        if self.held_calls * shape_of(output).numel() >= _FEW_PROBABILITIES:
            return output
        logits, axis = softmax.all_input_nodes[0], nodes.arguments(softmax)[1]
        seen = torch.cat([batch[output] for batch in self.expected if output in batch])
        p = seen.movedim(_stacked_axis(axis), -1).double()
        squares = p.square()
        slope = float((squares * (1 - 2 * p + squares.sum(-1, keepdim=True))).mean())
        self.signal[logits] = self.signal.pop(output) / max(slope, 1e-4 / p.shape[-1])
        return logits

    def measure(self) -> Noise:
        """Runs the held-out calls with rounding, and returns their noise."""
        decisions, columns = set(self.decisions), {x: i for i, x in enumerate(self.signal)}
        sources = {node.all_input_nodes[0] for node in self.selections}
        changed = {*decisions, *self.selections, *sources}
        run = Run(self.model, True, {*self.signal, *changed})

        def errors_of(batch: Batch, expected: dict[Node, Any]) -> Tensor:
            errors = torch.zeros(len(batch.samples), len(columns), dtype=torch.float64)
            selectable: dict[tuple[Node, int], Tensor] = {}

            def compare(node: Node, x: Tensor, first: int) -> None:
                want = expected[node][first : first + len(x)]
                error = (x - want).masked_fill_(~want.isfinite(), 0).double().square_()
                calls = batch.numbers[run.owners[node]][first : first + len(x)]
                errors[calls, columns[node]] = error.reshape(len(x), -1).sum(1) / self.signal[node]

            def decide(node: Node, x: Any, first: int) -> Any:
                if node in sources:
                    selectable.update({(node, first + i): row for i, row in enumerate(x)})
                if node in self.selections:
                    calls, source = range(first, first + len(x[0])), node.all_input_nodes[0]
                    values = torch.stack([selectable[source, call] for call in calls])
                    indices = expected[node][1][first : calls.stop]
                    return values.gather(_stacked_axis(_sorted_axis(node)), indices), indices
                if node in columns:
                    compare(node, x, first)
                return expected[node][first : first + len(x)] if node in decisions else x

            def view(node: Node, x: Tensor) -> None:
                if node in columns and node not in changed:
                    compare(node, x, 0)

            run.calls(batch, view, changed, decide)
            return errors[batch.held]

        rows = torch.cat(list(map(errors_of, self.held_out, self.expected))).numpy()
        by_call = np.nan_to_num(rows, nan=1e30, posinf=1e30)
        return Noise(by_call + _NOISE_FLOOR / len(rows), self.results)


def _stacked_axis(axis: int) -> int:
    return axis if axis < 0 else axis + 1


def _sorted_axis(selection: Node) -> int:
    if selection.target is aten.sort.stable:
        return selection.kwargs.get("dim", -1)  # type: ignore[return-value]
    return nodes.arguments(selection)[2 if selection.target is aten.topk.default else 1]
