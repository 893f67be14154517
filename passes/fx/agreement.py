"""Runs float FX graphs, and decides whether two agree to rounding over several calls in a row."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_ethosu._support import compat
from torch_ethosu._support.copies import copies_of
from torch_ethosu._support.sqnr import tensors_in
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.unpredictable import UNINITIALIZED

#: The flat arguments of each of several calls.
Calls = Sequence[Sequence[Any]]
#: For each call, its tensor arguments as it leaves them, and then its results.
Results = list[list[Tensor]]
Watcher = Callable[[Node, Any], None]

#: A difference below this share of an element and of its tensor's typical size is rounding.
_TOLERANCE = 1e-4
#: The relative noise, far above float32's, with which a graph's own sensitivity is measured.
_NOISE, _NOISY_RUNS, _NOISE_MARGIN = 2e-5, 12, 4
#: Even a small tensor's noise can start at this many places.
_NOISE_OFFSETS = 1 << 14


class Resumed(list[Any]):
    """The flat arguments of a call that starts from a given state, which other methods have left.

    The state must hold every attribute that the call writes. It follows the call's results.
    """

    def __init__(self, arguments: Iterable[Any], state: dict[str, Tensor]) -> None:
        super().__init__(arguments)
        self.state = state

    def state_after(self, results: Sequence[Tensor]) -> dict[str, Tensor]:
        """Returns the state that the call leaves, given its entry of ``Results``."""
        return dict(zip(self.state, results[len(results) - len(self.state) :], strict=True))


@contextlib.contextmanager
def repeatably(seed: int = 0) -> Iterator[None]:
    """Runs the block without gradients and from a fixed seed, and restores the generator."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def call_with_copies(function: Callable[..., Any], sample: Sequence[Any]) -> list[Tensor]:
    """Calls a function on copies of its flat arguments, and returns one entry of ``Results``."""
    arguments = [x.detach().clone() if isinstance(x, Tensor) else x for x in sample]
    return tensors_in((arguments, function(*arguments)))


class FrozenGraph:
    """A module's graph as it is now. Running it changes neither the module nor its state."""

    def __init__(self, module: GraphModule) -> None:
        self.graph = Graph()
        copies: dict[Node, Node] = {}
        for node in module.graph.nodes:
            copies[node] = self.graph.node_copy(node, copies.__getitem__)
        stored = {x.target for x in self.graph.nodes if x.op in ("get_attr", "call_module")}
        self._stored = {name: operator.attrgetter(name)(module) for name in stored}
        for name, item in self._stored.items():
            if isinstance(item, GraphModule):
                self._stored[name] = copy.deepcopy(item)

    def copy_tensors(self) -> list[Tensor]:
        """Stops sharing weights and buffers with the module, and returns the graph's own copies."""
        self._stored = self._initial_state()
        return [x for x in self._stored.values() if isinstance(x, Tensor)]

    def _initial_state(self) -> dict[str, Any]:
        tensors = {name: x.detach() for name, x in self._stored.items() if isinstance(x, Tensor)}
        return self._stored | copies_of(tensors)

    def module(self) -> GraphModule:
        """Returns a new module with this graph."""
        return GraphModule(self._stored, copy.deepcopy(self.graph))

    def _call(self, stored: dict[Any, Any], watch: Watcher | None, *arguments: Any) -> Any:
        values: dict[Node, Any] = {}
        unread, given = {node: len(node.users) for node in self.graph.nodes}, iter(arguments)
        for node in self.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                break
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = stored[node.target]
            elif (
                state.is_assignment(node)
                and (buffer := state.destination_of(node)).op == "get_attr"
            ):
                # As in Python, what still refers to the old tensor keeps the old values.
                values[node] = stored[buffer.target] = args[0].clone().copy_(args[1])
            else:
                function = stored[node.target] if node.op == "call_module" else node.target
                values[node] = function(*args, **kwargs)
            if watch:
                watch(node, values[node])
            for operand in node.all_input_nodes:
                unread[operand] -= 1
                if not unread[operand]:
                    del values[operand]
        return args

    def _resume(self, call: Resumed, watch: Watcher | None) -> list[Tensor]:
        stored = self._stored | {name: x.clone() for name, x in call.state.items()}
        with repeatably():
            results = call_with_copies(lambda *xs: self._call(stored, watch, *xs), call)
        return results + [stored[name] for name in call.state]

    def run(self, calls: Calls, watch: Watcher | None = None) -> Results:
        """Makes the calls in order, from the initial state. ``watch`` sees each node's value."""
        if resumed := [each for each in calls if isinstance(each, Resumed)]:
            return [self._resume(each, watch) for each in resumed]
        stored = self._initial_state()
        with repeatably():
            return [call_with_copies(lambda *xs: self._call(stored, watch, *xs), c) for c in calls]

    def written_by(self, sample: Sequence[Any]) -> list[str]:
        """Returns the names of the graph's own tensors that a call with these arguments writes."""
        stored = self._initial_state()
        before = {k: (x, compat.version_of(x)) for k, x in stored.items() if isinstance(x, Tensor)}
        with repeatably():
            call_with_copies(lambda *xs: self._call(stored, None, *xs), sample)
        return [
            name
            for name, (x, version) in sorted(before.items())
            if stored[name] is not x
            or compat.version_of(x) != version
            # A batch norm writes its running statistics without raising their version.
            or (x.dim() == 1 and not x.allclose(self._stored[name], 0, 0, equal_nan=True))
        ]

    def values(self, calls: Calls) -> dict[Node, list[Tensor]]:
        """Returns the tensors that each node gives in the last of the calls."""
        found: dict[Node, list[Tensor]] = {}
        self.run(calls, lambda node, value: found.__setitem__(node, tensors_in(value)))
        return found


def _as_reals(x: Tensor) -> Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).cpu().double()


def _excess(want: Tensor, got: Tensor, epsilon: float, allowance: Tensor | float = 0.0) -> Tensor:
    """Returns the errors that rounding does not explain. Nothing is asked where ``want`` is NaN."""
    a, b = _as_reals(want), _as_reals(got)
    finite = a.isfinite()
    if (want.is_floating_point() or want.is_complex()) and finite.any():
        size = a.abs().where(finite, 0)
        share = max(_TOLERANCE, 4 * epsilon, 4 * torch.finfo(want.dtype).eps)
        allowance = allowance + share * (size + size[finite].median()) + 1e-7 * size.max()
    errors = (a - b).abs().nan_to_num(torch.inf, torch.inf)
    return errors[finite & (errors > allowance)]


def _is_close(want: Tensor, got: Tensor, epsilon: float = 0.0) -> bool:
    if (want.shape, want.is_complex()) != (got.shape, got.is_complex()):
        return False
    return torch.equal(want, got) or not _excess(want, got, epsilon).numel()


def results_are_close(want: Results, got: Results, epsilon: float) -> bool:
    """Returns whether two runs agree in every tensor, to a relative rounding of ``epsilon``."""
    pairs = zip(itertools.chain(*want), itertools.chain(*got), strict=True)
    return all(_is_close(a, b, epsilon) for a, b in pairs)


@dataclass(frozen=True)
class Mismatch:
    """The first tensor that differs, by its place in ``Results``, and a description."""

    call: int
    index: int
    text: str


class Reference:
    """A float graph and some calls, against which other results are judged.

    ``epsilon`` is for results from a device that rounds operands, weights too, to fewer bits.
    """

    def __init__(
        self, graph: FrozenGraph, calls: Calls, results: Results | None = None, epsilon: float = 0.0
    ) -> None:
        self.graph, self.calls, self._epsilon = graph, calls, epsilon
        self.results = graph.run(calls) if results is None else results
        self._inputs = sum(isinstance(x, Tensor) for x in calls[0])
        self._noisy: list[Results] = []

    def _run_with_noise(self, seed: int) -> Results:
        random, drawn = torch.Generator().manual_seed(seed), torch.empty(0)

        def noise_like(x: Tensor) -> Tensor:
            # Drawing is slower than most operators, so each takes some stretch of one draw.
            nonlocal drawn
            if len(drawn) < 2 * x.numel() + _NOISE_OFFSETS:
                drawn = torch.randn(2 * x.numel() + _NOISE_OFFSETS, generator=random)
            start = int(torch.randint(len(drawn) - x.numel(), (), generator=random))
            return drawn[start : start + x.numel()].view(x.shape).to(x)

        def shake(values: Any) -> None:
            for x in compat.tree_leaves(values):
                if isinstance(x, Tensor) and x.is_floating_point() and 0 not in x.stride():
                    x.mul_(1 + max(_NOISE, self._epsilon, torch.finfo(x.dtype).eps) * noise_like(x))

        def shake_if_new(node: Node, value: Any) -> None:
            op = node.target
            is_new = isinstance(op, compat.OpOverload) and not any(
                result.alias_info for result in compat.schema_of(op).returns
            )
            if is_new or node.op == "placeholder":
                shake(value)

        graph = self.graph
        if self._epsilon:  # A weight's error is the same in every pixel, so pooling keeps it.
            graph = copy.copy(graph)
            shake(graph.copy_tensors())
        try:
            return graph.run(self.calls, shake_if_new)
        except (IndexError, RuntimeError):  # noise took an index that was a float out of range
            return self.results

    def _sensitivities(self, call: int, index: int) -> Iterator[Tensor]:
        """Yields how far each element moves when every value in the graph gets a little noise.

        Cancellation magnifies rounding, and a comparison or an argmax can turn it into a jump.
        Each estimate has one more run behind it than the last, and is at least as large.
        """
        for count in range(1, _NOISY_RUNS + 1):
            self._noisy += map(self._run_with_noise, range(len(self._noisy), count))
            runs = torch.stack(
                [_as_reals(run[call][index]) for run in (self.results, *self._noisy[:count])]
            )
            yield _NOISE_MARGIN * (runs.amax(0) - runs.amin(0)).nan_to_num(torch.inf, torch.inf)

    def _reads_uninitialized(self) -> bool:
        """Returns whether the results change with what ``torch.empty`` happens to hold."""
        if not any(node.target in UNINITIALIZED for node in self.graph.graph.nodes):
            return False

        def results(fill: int) -> list[Tensor]:
            def watch(node: Node, value: Any) -> None:
                if node.target in UNINITIALIZED:
                    value.fill_(fill)

            return self.graph.run(self.calls[:1], watch)[0]

        return not all(map(_is_close, results(0), results(1)))

    def _is_excused(self) -> bool:
        """Returns whether the results are random or uninitialized, so that no forms need agree."""
        if self._reads_uninitialized():
            return True
        states = []
        self.graph.run(self.calls[:1], lambda *_: states.append(torch.get_rng_state()))
        with repeatably():
            return not torch.equal(states[-1], torch.get_rng_state())

    def _difference(self, call: int, index: int, got: Tensor) -> str | None:
        want = self.results[call][index]
        if _is_close(want, got, self._epsilon):
            return None
        if (want.shape, want.is_complex()) != (got.shape, got.is_complex()):
            return f"is {want.dtype} {list(want.shape)} in one, and {got.dtype} {list(got.shape)}"
        for allowance in self._sensitivities(call, index):
            if not (errors := _excess(want, got, self._epsilon, allowance)).numel():
                return None
        return f"differs in {len(errors)} of {want.numel()} values, by up to {errors.max():.3g}"

    def mismatch(self, others: Results) -> Mismatch | None:
        """Returns the first result that differs by more than rounding explains, if any does."""
        for call, (own, other) in enumerate(zip(self.results, others, strict=True)):
            if len(own) != len(other):
                counts = (len(each) - self._inputs for each in (own, other))
                return Mismatch(call, -1, "one has {} outputs and the other {}".format(*counts))
            for index, got in enumerate(other):
                if text := self._difference(call, index, got):
                    is_input = index < self._inputs
                    name = f"input {index}" if is_input else f"output {index - self._inputs}"
                    found = Mismatch(call, index, f"in call {call + 1}, {name} {text}")
                    return None if self._is_excused() else found
        return None


def first_lost_node(
    graph: FrozenGraph,
    calls: Calls,
    others: Iterable[Tensor],
    mismatch: Mismatch,
    epsilon: float = 0.0,
) -> Node | None:
    """Returns the first operator on the way to a mismatch whose value the other form lacks.

    ``others`` are all values of the other form in the last call. Values are matched and not names,
    as a rewrite replaces nodes, and an eager module has none.
    """
    values = graph.values(calls)
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for x in others:
        by_shape.setdefault(x.shape, []).append(x)

    def is_lost(node: Node) -> bool:
        return node.op == "call_function" and not all(
            any(_is_close(x, other, epsilon) for other in by_shape.get(x.shape, ()))
            for x in values[node]
        )

    outputs = [x for x in compat.tree_leaves(nodes.results_of(graph.graph)) if isinstance(x, Node)]
    index = mismatch.index - sum(isinstance(x, Tensor) for x in calls[0])
    suspects = outputs[index : index + 1] if index >= 0 else []
    node = next(filter(is_lost, (*suspects, *outputs, *reversed(values))), None)
    while node and (operand := next(filter(is_lost, node.all_input_nodes), None)):
        node = operand
    return node
