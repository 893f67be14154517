"""Runs a converted graph in float, with or without rounding, and measures its noise.

This takes milliseconds where compiling takes seconds, so every step of an algorithm can be checked.

The noise is measured at *targets*: the float outputs, each part of a concatenated output, the
logits of a final softmax, and whatever a decision reads (an argmax, a top-k, a comparison). The
rounded run repeats the float run's decisions, so that one flipped decision does not hide all else.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ethosu._support.compat import tree_leaves
from torch_ethosu.passes.fx import methods, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, DEQUANTIZERS, QUANTIZE, QUANTIZERS, aten
from torch_ethosu.passes.legalize.registry import Role, role_of
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    QArgs,
    covering,
    float_value,
    is_rounded,
    nearest_quantizers,
    qparams_of,
    shape_of,
    varying_nodes,
)
from torch_ethosu.quantizer.calibrate import unquantized
from torch_ethosu.quantizer.segments import Segment

_STEP_FUNCTIONS = {
    getattr(aten, name).default for name in ("round", "floor", "ceil", "trunc", "sign")
} | {aten.round.decimals, aten.floor_divide.default, aten.div.Tensor_mode, aten.div.Scalar_mode}
_SELECTIONS = (aten.topk.default, aten.sort.default, aten.sort.stable)
_SOFTMAX = (aten._softmax.default, aten._log_softmax.default)
_UNARY = (Role.POINTWISE, Role.CLAMP)
#: Noise that is this far below the signal counts as none.
_NOISE_FLOOR = 1e-10
# A concat of more parts than this is a sequence of like values, and counts as one.
_MAX_PARTS = 12
# Below this many elements, one call of PyTorch's own operator is quicker than four simple ones.
_SMALL_TENSOR = 2048
# The error of fewer probabilities than this depends on which samples are near a tie.
_FEW_PROBABILITIES = 4096

#: Is given a node and its value, and returns the value to go on with.
Watcher = Callable[[Node, Tensor], Tensor]


def fake_quantize(x: Tensor, scale: Any, zero_point: Any, low: int, high: int, _: Any) -> Tensor:
    """Quantizes and dequantizes a tensor."""
    return (x / scale).round_().clamp_(low - zero_point, high - zero_point).mul_(scale)


def _rounded_weight(node: Node, x: Tensor, scale: Any, zero_point: Any, *rest: Any) -> Tensor:
    if node.target is QUANTIZE:
        return fake_quantize(x, scale, zero_point, *rest)
    shape = [-1 if axis == rest[0] % x.dim() else 1 for axis in range(x.dim())]
    zero_point = zero_point.reshape(shape) if zero_point.any() else 0
    return fake_quantize(x, scale.float().reshape(shape), zero_point, *rest[1:])


def _table_input_qparams(q: Node, varying: set[Node]) -> QArgs:
    """Returns the qparams that a tensor really gets if only a lookup table reads it.

    The backend then leaves out the ends of its range at which the table is flat.
    """
    qparams, source = qparams_of(q), q.all_input_nodes[0]
    scale, zero_point, low, high, dtype = qparams
    if dtype.itemsize > 1 or role_of(source) in (None, Role.DATA_MOVEMENT):
        return qparams
    ends, chain = nearest_quantizers(q, varying, downstream=True)
    if len(ends) != 1 or not chain or any(role_of(node) not in _UNARY for node in chain):
        return qparams
    inputs = (torch.arange(low, high + 1) - zero_point) * scale
    values = dict.fromkeys(q.users, inputs)
    for node in sorted(chain):
        for x in node.all_input_nodes:
            if x not in varying and x.op == "get_attr" and nodes.attribute(x).numel() == 1:
                values[x] = nodes.attribute(x).reshape(())
        if not all(x in values for x in node.all_input_nodes):
            return qparams
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    table = fake_quantize(values[ends[0].all_input_nodes[0]], *qparams_of(ends[0]))
    changes = table.diff().nonzero().flatten()
    if len(changes) < 16:
        return qparams
    first, last = float(inputs[changes[0]]), float(inputs[changes[-1] + 1])
    tight = covering(min(first, 0.0), max(last, 0.0), qparams)
    return tight if tight[0] <= 0.9 * scale else qparams


def _is_rounded_already(q: Node) -> bool:
    """Returns whether a quantize node's input only moved since it was rounded in the same way."""
    source = q.all_input_nodes[0]
    while role_of(source) is Role.DATA_MOVEMENT:
        source = source.all_input_nodes[0]
    return source.target is DEQUANTIZE and qparams_of(source) == qparams_of(q)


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


def _caller(node: Node, source: Callable[[Node], Node]) -> Callable[[dict[Node, Any]], Any]:
    """Returns a function that computes a node from the values of others. It is made for speed."""
    op: Any = node.target
    args, kwargs = map_arg((node.args, node.kwargs), source)
    places = [(index, x) for index, x in enumerate(args) if isinstance(x, Node)]
    direct = {x for x in node.args if isinstance(x, Node)}
    nested = any(isinstance(x, list | tuple) and any(isinstance(y, Node) for y in x) for x in args)
    if nested or len(direct) < len(node.all_input_nodes) or kwargs:
        return lambda env: op(*map_arg(args, env.__getitem__), **map_arg(kwargs, env.__getitem__))
    template = [list(x) if isinstance(x, list) else x for x in args]

    def call(env: dict[Node, Any]) -> Any:
        values = template.copy()
        for index, x in places:
            values[index] = env[x]
        return op(*values)

    return call


class Run:
    """The graph as it is now, ready to run. Its constants are computed once.

    ``watched`` has the nodes whose values are passed to a watcher. In the merged graph of
    several methods, a call runs only the nodes of its own method.
    """

    def __init__(self, model: Converted, rounded: bool, watched: Collection[Node]) -> None:
        self.model, self.rounded, self.watched = model, rounded, set(watched)
        self.varying = varying = varying_nodes(model.module)
        self.inputs = model.graph.find_nodes(op="placeholder")
        self.buffers = [n for n in model.graph.find_nodes(op="get_attr") if n in varying]
        #: For a node that only hands a value on, the node that computes it.
        self._sources: dict[Node, Node] = {}
        self._written: dict[Node, Node] = {}
        self._owners = methods.owners(model.graph)
        constants, last_reader = dict[Node, Any](), dict[Node, Node]()
        steps = []
        for node in model.graph.nodes:
            if node.op == "output":
                break
            if node not in varying:
                constants[node] = self._constant(node, constants)
            elif node.op == "call_function" and (step := self._step(node)):
                steps.append((node, step))
                last_reader |= dict.fromkeys(map(self._source, node.all_input_nodes), node)
        self._constants = {x: constants[x] for x in last_reader if x in constants}
        done: dict[Node, list[Node]] = {node: [] for node, _ in steps}
        for x, node in last_reader.items():
            if x in varying and not state.is_write(x):
                done[node].append(x)
        self._steps = [(node, step, node in self.watched, done[node]) for node, step in steps]

    def _source(self, node: Node) -> Node:
        return self._sources.get(node, node)

    def _constant(self, node: Node, constants: dict[Node, Any]) -> Any:
        if node.op == "get_attr":
            return (nodes.attribute(node) if self.rounded else float_value(node)).detach()
        args: Any = map_arg(node.args, constants.__getitem__)
        kwargs = map_arg(node.kwargs, constants.__getitem__)
        if node.target in QUANTIZERS + DEQUANTIZERS and args[0].is_floating_point():
            rounds = self.rounded and node.target in QUANTIZERS and not is_rounded(node)
            return _rounded_weight(node, *args) if rounds else args[0]
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _step(self, node: Node) -> Callable[[dict[Node, Any]], Any] | None:
        """Returns the function that computes a node, or None if it only hands a value on."""
        if state.is_write(node):
            old, new = map(self._source, (state.destination_of(node), state.value_of(node)))
            if old.op == "get_attr":
                self._written[old] = node
            return lambda env: env[new].to(env[old].dtype).expand_as(env[old])
        if node.target not in (QUANTIZE, DEQUANTIZE, aten.detach.default):
            return _caller(node, self._source)
        x = self._source(node.all_input_nodes[0])
        if node.target is QUANTIZE and self.rounded and not _is_rounded_already(node):
            qparams = _table_input_qparams(node, self.varying)
            if shape_of(node).numel() < _SMALL_TENSOR:
                return lambda env: torch.fake_quantize_per_tensor_affine(env[x], *qparams[:4])
            return lambda env: fake_quantize(env[x], *qparams)
        if node in self.watched:
            return lambda env: env[x]
        self._sources[node] = x
        return None

    def _method(self, name: str | None) -> tuple[list[Node], list[Node], list[Any]]:
        """Returns the inputs, the buffers and the steps of one method, or for None all of them."""
        if name is None:
            return self.inputs, self.buffers, self._steps
        return (
            [node for node in self.inputs if self._owners[node] == name],
            [node for node in self.buffers if self._owners[node] == name],
            [step for step in self._steps if self._owners[step[0]] == name],
        )

    def calls(self, segment: Segment, watcher: Watcher) -> Iterator[bool]:
        """Runs a segment. After each call, it yields whether that was a held-out one."""
        scales = self.model.state_scales
        buffers = {k: x / scales[k] if k in scales else x for k, x in segment.state.items()}
        for sample, held in zip(segment.samples, segment.held, strict=True):
            inputs, reads, steps = self._method(methods.method_of(sample))
            env = self._constants | dict(zip(inputs, sample, strict=True))
            env |= {node: buffers[node.target] for node in reads}
            for node in (*inputs, *reads):
                if node in self.watched:
                    env[node] = watcher(node, env[node])
            for node, step, is_watched, unused in steps:
                env[node] = watcher(node, step(env)) if is_watched else step(env)
                for x in unused:
                    del env[x]
            buffers |= {x.target: env[write] for x, write in self._written.items() if write in env}
            yield held

    def values(self, segments: Sequence[Segment], held: bool) -> Iterator[dict[Node, Tensor]]:
        """Yields the watched values for each held-out call, or for each other one."""
        found: dict[Node, Tensor] = {}
        for segment in segments:
            if held in segment.held:
                for is_held in self.calls(segment, found.setdefault):
                    if is_held == held:
                        yield dict(found)
                    found.clear()


class Simulation:
    """Measures a converted graph, as it is at the time, against the float model."""

    def __init__(self, model: Converted, segments: Sequence[Segment]) -> None:
        self.model, self.segments = model, segments
        self.held_out = [segment for segment in segments if any(segment.held)]
        varying = varying_nodes(model.module)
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
        found: dict[Node, Any] = {}
        #: For each call of the segments that have held-out calls, the float run's values.
        self.expected: list[dict[Node, Any]] = []
        run, powers = Run(model, False, watched), dict.fromkeys(candidates, 0.0)
        for segment in self.held_out:
            for held in run.calls(segment, found.setdefault):
                self.expected.append(dict(found))
                for x in powers.keys() & found.keys() if held else ():
                    powers[x] += float(found[x].nan_to_num(0, 0, 0).double().square().sum())
                found.clear()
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
        seen = (call[output].movedim(axis, -1) for call in self.expected if output in call)
        p = torch.stack(list(seen)).double()
        squares = p.square()
        slope = float((squares * (1 - 2 * p + squares.sum(-1, keepdim=True))).mean())
        self.signal[logits] = self.signal.pop(output) / max(slope, 1e-4 / p.shape[-1])
        return logits

    def measure(self) -> Noise:
        """Runs the held-out calls with rounding, and returns their noise."""
        rows: list[list[float]] = []
        errors: dict[Node, float] = {}
        index, decisions = 0, set(self.decisions)
        sources = {node.all_input_nodes[0] for node in self.selections}
        selectable: dict[Node, Tensor] = {}

        def compare(node: Node, x: Any) -> Any:
            want = self.expected[index].get(node)
            if node in sources:
                selectable[node] = x
            if node in self.selections:
                axis = node.kwargs.get("dim", -1)
                if node.target is not aten.sort.stable:
                    axis = nodes.arguments(node)[2 if node.target is aten.topk.default else 1]
                return selectable[node.all_input_nodes[0]].gather(axis, want[1]), want[1]  # type: ignore[index,arg-type]
            if node in self.signal:
                error = (x - want).masked_fill_(~want.isfinite(), 0)  # type: ignore[union-attr]
                errors[node] = float(error.double().square().sum()) / self.signal[node]
            return want if node in decisions else x

        run = Run(self.model, True, {*self.signal, *decisions, *self.selections, *sources})
        for segment in self.held_out:
            for held in run.calls(segment, compare):
                index += 1
                if held:
                    rows.append([errors.get(x, 0.0) for x in self.signal])
                errors.clear()
        by_call = np.nan_to_num(np.array(rows), nan=1e30, posinf=1e30)
        return Noise(by_call + _NOISE_FLOOR / len(rows), self.results)
