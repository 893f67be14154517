"""Runs a converted graph in float, with or without rounding, on batches of calibration calls."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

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
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.recurrence import connect_steps
from torch_ethosu.quantizer.segments import Segment
from torch_ethosu.quantizer.stacked import (
    Changer,
    Lazy,
    StackedGraph,
    Step,
    Viewer,
    computed,
    written_value,
)

_UNARY = (Role.POINTWISE, Role.CLAMP)
# Below this many elements, one call of PyTorch's own operator is quicker than four simple ones.
_SMALL_TENSOR = 2048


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


class Batch:
    """Whole segments, whose calls run together."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.samples = [sample for each in segments for sample in each.samples]
        self.held = torch.tensor([is_held for each in segments for is_held in each.held])
        called = list(map(methods.method_of, self.samples))
        #: The numbers of each method's calls.
        self.numbers = {
            name: torch.tensor([i for i, other in enumerate(called) if other == name])
            for name in called
        }
        self._places = {
            (name, held): (self.held[numbers] == held).nonzero().flatten()
            for name, numbers in self.numbers.items()
            for held in (False, True)
        }

    def places(self, method: str | None, held: bool) -> Tensor:
        """Returns where the held-out calls, or the others, are among the calls of one method."""
        return self._places[method, held]


def batches_of(segments: Sequence[Segment], most_calls: int) -> list[Batch]:
    """Returns the segments in batches of up to this many calls, or else of one segment."""
    groups: list[list[Segment]] = []
    calls = most_calls
    for segment in segments:
        if (calls := calls + len(segment.samples)) > most_calls:
            groups.append([])
            calls = len(segment.samples)
        groups[-1].append(segment)
    return list(map(Batch, groups))


def rows_at(x: Tensor, places: Tensor) -> Tensor:
    """Returns the values of some calls, without a copy if those are all."""
    return x if len(places) == len(x) else x.index_select(0, places)


def _same(x: Tensor) -> Tensor:
    return x


def _round_activation(x: Tensor, *qparams: Any) -> Tensor:
    if x.numel() < _SMALL_TENSOR:
        return torch.fake_quantize_per_tensor_affine(x, *qparams[:4])
    return fake_quantize(x, *qparams)


class Run:
    """The graph as it is now, ready to run. Its constants are computed once.

    ``watched`` has the nodes whose values can be viewed or changed.
    """

    def __init__(self, model: Converted, rounded: bool, watched: Collection[Node]) -> None:
        self.model, self.rounded, self.watched = model, rounded, set(watched)
        self.varying = varying = varying_nodes(model.module)
        self.owners = methods.owners(model.graph)
        stored = model.graph.find_nodes(op="get_attr")
        self._is_large = model.is_large
        #: For a node that only hands a value on, the node that computes it.
        self._sources: dict[Node, Node] = {}
        constants, steps = dict[Node, Any](), dict[Node, Step]()
        for node in model.graph.nodes:
            if node.op != "output" and node not in varying:
                constants[node] = self._constant(node, constants)
            elif node.op == "call_function" and (step := self._step(node)):
                steps[node] = step
        connect_steps(steps, varying, rounded)
        buffers = [node for node in stored if node in varying]
        self._graph = StackedGraph(model.graph, buffers, steps, constants)

    def _source(self, node: Node) -> Node:
        return self._sources.get(node, node)

    def _constant(self, node: Node, constants: dict[Node, Any]) -> Any:
        if node.op == "get_attr":
            return (nodes.attribute(node) if self.rounded else float_value(node)).detach()
        if node.target in DEQUANTIZERS and node.all_input_nodes[0].target in QUANTIZERS:
            return constants[node.all_input_nodes[0]]
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), lambda x: computed(constants[x]))
        if node.target in QUANTIZERS + DEQUANTIZERS and args[0].is_floating_point():
            if not (self.rounded and node.target in QUANTIZERS) or is_rounded(node):
                return args[0]
            # Of a large model, no rounded copy is kept.
            rounded = functools.partial(_rounded_weight, node, *args)
            return Lazy(rounded) if self._is_large else rounded()
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _step(self, node: Node) -> Step | None:
        """Returns the step that computes a node, or None if it only hands a value on."""
        if state.is_write(node):
            operands = state.destination_of(node), state.value_of(node)
            return Step(written_value, tuple(map(self._source, operands)))
        if node.target not in (QUANTIZE, DEQUANTIZE, aten.detach.default):
            return Step(node.target, *map_arg((node.args, node.kwargs), self._source))
        x = self._source(node.all_input_nodes[0])
        if node.target is QUANTIZE and self.rounded and not _is_rounded_already(node):
            qparams = _table_input_qparams(node, self.varying)
            return Step(_round_activation, (x, *qparams), is_pointwise=True)
        if node in self.watched:
            return Step(_same, (x,), is_pointwise=True)
        self._sources[node] = x
        return None

    def calls(
        self,
        batch: Batch,
        view: Viewer,
        changed: Collection[Node] = (),
        change: Changer = lambda _, x, __: x,
    ) -> None:
        """Runs a batch. ``view`` gets each watched node's values in all the calls of its method."""
        scales, states, number = self.model.state_scales, {}, 0
        for each in batch.segments:
            states[number] = {k: x / scales[k] if k in scales else x for k, x in each.state.items()}
            number += len(each.samples)
        self._graph.run(batch.samples, states, self.watched, view, changed, change)

    def show(self, batches: Iterable[Batch], held: bool, view: Viewer) -> None:
        """Gives ``view`` the watched values of the held-out calls, or of the others, in parts."""
        for batch in batches:

            def chosen(node: Node, x: Tensor, batch: Batch = batch) -> None:
                if len(places := batch.places(self.owners[node], held)):
                    view(node, rows_at(x, places))

            self.calls(batch, chosen)
