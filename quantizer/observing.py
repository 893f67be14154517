"""Shows calibration data to the observers of a prepared module, many calls at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torchao.quantization.pt2e import MinMaxObserver, PerChannelMinMaxObserver

from torch_ethosu._support.compat import tree_map_only
from torch_ethosu.passes.canonicalize.editor import is_pure
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.quantizer import stacked
from torch_ethosu.quantizer.observers import Int32Guard, RangeObserver
from torch_ethosu.quantizer.stacked import StackedGraph, Step
from torch_ethosu.quantizer.usage_tracker import Tap

#: What these measure does not depend on how often they see a tensor, or with which others.
_EXTREMES = (MinMaxObserver, PerChannelMinMaxObserver, Int32Guard)
_MANY_NODES = 2000


def _can_stack(prepared: GraphModule, node: Node, is_varying: bool) -> bool:
    if node.op == "call_module":
        kind = type(module := prepared.get_submodule(str(node.target)))
        if isinstance(module, RangeObserver) and module.info.is_speculative:
            return False  # a branch of ``cond`` counts only in the calls that take it
        return kind in (RangeObserver, Tap, Int32Guard) or (kind in _EXTREMES and not is_varying)
    return node.op != "call_function" or is_pure(node.target) or state.is_write(node)


class Observing:
    """Does what calling a prepared module does, apart from float rounding, but much sooner.

    Weights are observed once. Calls wait until there are enough to run together, so the observers
    and the buffers are up to date only after ``flush``.
    """

    def __init__(self, prepared: GraphModule, must_match: bool = False) -> None:
        """``must_match`` asks for the very scales of plain calls, unless those would take long."""
        self._prepared, self._waiting = prepared, list[Sequence[Any]]()
        graph, written = prepared.graph, state.written_attributes(prepared)
        self._varying = varying = stacked.varying_nodes(prepared)
        self._buffers = {name: prepared.get_buffer(name) for name in written}
        self._graph: StackedGraph | None = None
        self._most = 1
        self._states: dict[int, dict[Any, Tensor]] = {}
        if (not must_match or len(graph.nodes) > _MANY_NODES) and all(
            _can_stack(prepared, node, node in varying) for node in graph.nodes
        ):
            self._most = stacked.calls_at_once(graph, varying, stacked.MAX_KEPT_ELEMENTS)
            self._graph = self._stack()

    def _stack(self) -> StackedGraph:
        graph, varying = self._prepared.graph, self._varying
        sources: dict[Node, Node] = {}
        steps: dict[Node, Step] = {}
        self._constants: dict[Node, Any] = {}
        #: The observers and taps of each node's value.
        self._readers: dict[Node, list[Any]] = {}
        for node in graph.nodes:
            args: Any = map_arg(node.args, lambda x: sources.get(x, x))
            kwargs = map_arg(node.kwargs, lambda x: sources.get(x, x))
            if node.op == "call_module":
                module, sources[node] = self._prepared.get_submodule(str(node.target)), args[0]
                if node not in varying and type(module) in _EXTREMES:
                    module(self._constants[args[0]])
                else:
                    self._readers.setdefault(args[0], []).append(module)
            elif node.op == "get_attr" and node not in varying:
                self._constants[node] = nodes.attribute(node)
            elif node.op == "call_function":
                op = stacked.written_value if state.is_write(node) else node.target
                step = Step(op, args[:2] if state.is_write(node) else args, kwargs)
                if node in varying:
                    steps[node] = step
                else:
                    self._constants[node] = step(self._constants)
        reads = [node for node in graph.find_nodes(op="get_attr") if node in varying]
        return StackedGraph(graph, reads, steps, self._constants)

    def add(self, sample: Sequence[Any]) -> None:
        """Takes the next call. It keeps a copy, as the data may reuse its tensors."""
        self._waiting.append([tree_map_only(Tensor, _copied, x) for x in sample])
        if len(self._waiting) >= self._most:
            self.flush()

    def next_state(self) -> dict[Any, Tensor]:
        """Returns a dict that ``flush`` fills with copies of the buffers before the next call."""
        return self._states.setdefault(len(self._waiting), {})

    def flush(self) -> None:
        """Makes the calls that are waiting."""
        samples, self._waiting = self._waiting, []
        states, self._states = self._states, {}
        if 0 in states:
            states.pop(0).update({name: x.clone() for name, x in self._buffers.items()})
        if self._graph is None or not samples:
            for sample in samples:
                self._prepared(*sample)
            return
        taps: list[Tap] = []

        def view(node: Node, x: Any) -> None:
            for module in self._readers[node]:
                if isinstance(module, Tap):
                    module.record(x, node in self._varying)
                    taps.append(module)
                elif isinstance(module, RangeObserver):
                    is_stacked = node in self._varying
                    module.observe_calls(x if is_stacked else x.expand(len(samples), *x.shape))
                else:
                    module(x)

        for node in self._readers:
            if node in self._constants:
                view(node, self._constants[node])
        after = self._graph.run(samples, {0: self._buffers}, self._readers, view, keep_states=True)
        for number, wanted in states.items():
            wanted |= {name: x.clone() for name, x in after[number - 1].items()}
        if taps:
            taps[0].tracker.analyse_calls(len(samples))
        # Copies first, as one buffer's new value may be another's old one.
        for name, x in {name: x.clone() for name, x in after[-1].items()}.items():
            self._buffers[name].copy_(x)


def _copied(x: Tensor) -> Tensor:
    return x.detach().clone()
