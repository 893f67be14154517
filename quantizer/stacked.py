"""Runs a graph for many calls at once, node by node. Their values are stacked along a new axis.

That spreads Python's cost for each node, and the time to read each weight, over all the calls.
State does not prevent it: only the nodes on a cycle from a buffer back to itself run call by call.
In a decoder, those are just the writes into its KV cache.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from torch_ethosu._support import compat
from torch_ethosu.passes.fx import methods, nodes, recurrence, state
from torch_ethosu.passes.fx.nodes import aten

# Calls are stacked until the largest tensor has this many elements, which a CPU's cache holds.
_LARGEST_TENSOR = 2**18
#: The most elements of all tensors together, for work that keeps them.
MAX_KEPT_ELEMENTS = 2**26
_MAX_CALLS = 128
#: These treat all leading axes of their first operand alike.
_BY_ROWS = {aten.linear.default, aten.layer_norm.default, aten.rms_norm.default, operator.getitem}
#: These broadcast the leading axes of all their operands.
_ANY_ROWS = {recurrence.STATES_BEFORE, recurrence.STATES_AFTER}
_VIEWS = {aten.view.default, aten._unsafe_view.default}

#: Is given a node and its values in all the calls of its method.
Viewer = Callable[[Node, Any], object]
#: Is given a node, its values in some calls and the number of the first, and returns other values.
Changer = Callable[[Node, Any, int], Any]


@dataclass(frozen=True)
class Lazy:
    """A constant that is computed each time it is read, because it is too large to keep."""

    compute: Callable[[], Tensor]


def computed(constant: Any) -> Any:
    """Returns the value of a constant, which may be lazy."""
    return constant.compute() if isinstance(constant, Lazy) else constant


def varying_nodes(module: GraphModule) -> set[Node]:
    """Returns the nodes that depend on an input or on state."""
    written, found = state.written_attributes(module), set[Node]()
    for node in module.graph.nodes:
        is_state = node.op == "get_attr" and node.target in written
        if node.op == "placeholder" or is_state or not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _stacked(values: Sequence[Any]) -> Any:
    """Stacks what a node gives in each call. Anything but tensors must be the same in all."""
    first = values[0]
    if isinstance(first, Tensor):
        return first[None] if len(values) == 1 else torch.stack(list(values))
    if isinstance(first, list | tuple):
        return [_stacked(each) for each in zip(*values, strict=True)]
    return first


def _unstacked(value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, Tensor):
        return value.unbind() if count > 1 else [value.squeeze(0)]
    if isinstance(value, list | tuple) and value:
        return list(zip(*(_unstacked(each, count) for each in value), strict=True))
    return [value] * count


def call_stacked(function: Callable[..., Any], operands: Sequence[Any], count: int) -> Any:
    """Applies a function of one call's tensors to the stacked tensors of ``count`` calls."""
    if count > 1:
        try:
            return compat.vmapped(function, operands, count)
        except Exception:  # If the operands are the cause, the loop raises PyTorch's own error.
            pass
    columns = [_unstacked(x, count) for x in operands]
    return _stacked([function(*row) for row in zip(*columns, strict=True)])


class Step:
    """One call of an operator, whose arguments name nodes. It is made for speed."""

    def __init__(self, op: Any, args: Any, kwargs: Any = None, is_pointwise: bool = False) -> None:
        # A stacked tensor may have strides that allow no view.
        self._op = aten.reshape.default if op in _VIEWS else op
        self._args, self._kwargs = args, kwargs or {}
        self._is_pointwise = is_pointwise or torch.Tag.pointwise in getattr(op, "tags", ())
        self._is_pointwise &= "memory_format" not in self._kwargs  # which depends on the rank
        found: list[Node] = []
        map_arg((args, self._kwargs), found.append)
        self.operands = list(dict.fromkeys(found))
        self._places = [(index, x) for index, x in enumerate(args) if isinstance(x, Node)]
        self._is_flat = len(self._places) == len(found) and not kwargs
        self._template = [list(x) if isinstance(x, list) else x for x in args]

    def __call__(self, values: Mapping[Node, Any]) -> Any:
        """Returns the result for one call."""
        if not self._is_flat:
            args, kwargs = map_arg((self._args, self._kwargs), values.__getitem__)
            return self._op(*args, **kwargs)
        arguments = self._template.copy()
        for index, x in self._places:
            arguments[index] = values[x]
        return self._op(*arguments)

    def stacked(self, values: dict[Node, Any], varying: Sequence[Node], count: int) -> Any:
        """Returns the results for ``count`` calls. The values of ``varying`` are stacked."""
        if self._op in _ANY_ROWS or (self._op in _BY_ROWS and varying == [self._args[0]]):
            return self(values)
        if self._is_pointwise:
            ranks = {getattr(x, "ndim", 0) + (node not in varying) for node, x in values.items()}
            # Operands of no axis would take part in type promotion once they have one.
            if (rank := max(ranks)) > 1 and all(
                getattr(values[node], "ndim", 0) == rank for node in varying
            ):
                return self(values)

        def call(*operands: Any) -> Any:
            return self(values | dict(zip(varying, operands, strict=True)))

        return call_stacked(call, [values[node] for node in varying], count)


def written_value(old: Tensor, new: Tensor) -> Tensor:
    """Returns what a tensor holds after a write."""
    return new.to(old.dtype).expand_as(old)


def _has_fixed_shapes(node: Node) -> bool:
    """Returns whether a node gives tensors of one shape in all calls, whatever their strides."""
    if "as_strided" in str(node.target):
        return False
    return not node.users or all(
        x is None or (isinstance(x, Tensor) and all(type(size) is int for size in x.shape))
        for x in compat.tree_leaves(node.meta.get("val"))
    )


def _makes_tensor(node: Node) -> bool:
    """Returns whether a node's result is likely to take memory of its own."""
    if not isinstance(node.target, compat.OpOverload):
        return node.op != "call_module"
    if node.target is aten.reshape.default:  # it copies what ``expand`` has repeated
        source = node.all_input_nodes[0]
        return source.target is aten.expand.default and 0 in nodes.example(source).stride()
    is_view = any(result.alias_info for result in compat.schema_of(node.target).returns)
    return not is_view and node.target not in nodes.QUANTIZERS + nodes.DEQUANTIZERS


def calls_at_once(graph: Graph, varying: Collection[Node], most_elements: int) -> int:
    """Returns how many calls are worth stacking."""
    if not all(map(_has_fixed_shapes, varying)):
        return 1
    made = (nodes.example(node) for node in varying if _makes_tensor(node))
    sizes = [x.numel() for x in made if isinstance(x, Tensor)]
    stored = map(nodes.attribute, graph.find_nodes(op="get_attr"))
    weights, elements = sum(x.numel() for x in stored if isinstance(x, Tensor)), sum(sizes) + 1
    wanted = max(_LARGEST_TENSOR // max([1, *sizes]), weights // elements)
    return max(min(wanted, most_elements // elements, _MAX_CALLS), 1)


def _in_cycles(needs: Mapping[Node, Iterable[Node]]) -> Iterator[list[Node]]:
    """Yields the strongly connected components, each after those that it needs (Gabow's method)."""
    places: dict[Node, int] = {}  # on the stack, or -1 once the node has been yielded
    stack: list[Node] = []
    starts: list[int] = []
    walk: list[tuple[int, Iterator[Node]]] = [(-1, iter(needs))]
    while walk:
        place, others = walk[-1]
        if (node := next(others, None)) is None:
            walk.pop()
            if starts and starts[-1] == place:
                component = stack[starts.pop() :]
                del stack[place:]
                places |= dict.fromkeys(component, -1)
                yield sorted(component)
        elif node not in places:
            places[node] = len(stack)
            starts.append(len(stack))
            walk.append((len(stack), iter(needs[node])))
            stack.append(node)
        else:
            while 0 <= places[node] < (starts[-1] if starts else 0):
                starts.pop()


@dataclass
class _Stage:
    """One node for all calls at once, or the nodes of a cycle for one call after another."""

    members: list[Node]
    #: What it reads of earlier stages and of the constants.
    varying: list[Node]
    constants: list[Node]
    #: The nodes that no later stage reads.
    finished: list[Node]


class StackedGraph:
    """The nodes of a graph that depend on inputs or state, ready to run on several calls.

    ``steps`` computes each call among them, and reads inputs, buffers, steps and ``constants``.
    In the merged graph of several methods, a call runs only the nodes of its own method.
    """

    def __init__(
        self,
        graph: Graph,
        buffers: Sequence[Node],
        steps: Mapping[Node, Step],
        constants: Mapping[Node, Any],
    ) -> None:
        self._steps, self._owners = steps, methods.owners(graph)
        self._constants = {
            x: constants[x] for s in steps.values() for x in s.operands if x in constants
        }
        inputs = graph.find_nodes(op="placeholder")
        self._inputs: dict[str | None, list[Node]] = {}
        for node in inputs:
            self._inputs.setdefault(self._owners[node], []).append(node)
        #: The name of the buffer that each write changes.
        self._written = {
            write: buffer.target
            for write in state.writes(graph)
            if write in steps and (buffer := state.destination_of(write)).op == "get_attr"
        }
        needs = {node: list[Node]() for node in inputs}
        needs |= {node: [x for x in s.operands if x not in constants] for node, s in steps.items()}
        uses: dict[Any, list[Node]] = {}
        for node, name in (*((x, x.target) for x in buffers), *self._written.items()):
            uses.setdefault(name, []).append(node)
        for same in uses.values():  # all reads and writes of a buffer keep the order of the calls
            for node in same:
                needs[node] = needs.get(node, []) + same
        self._stages: list[_Stage] = []
        last_use: dict[Node, _Stage] = {}
        for members in _in_cycles(needs):
            inside = set(members)
            read = {x: None for n in members if n in steps for x in steps[n].operands}
            varying = [x for x in read if x not in inside and x not in constants]
            stage = _Stage(members, varying, [x for x in read if x in constants], [])
            last_use |= dict.fromkeys([*members, *varying], stage)
            self._stages.append(stage)
        for node, stage in last_use.items():
            stage.finished.append(node)

    def run(
        self,
        samples: Sequence[Sequence[Any]],
        states: Mapping[int, Mapping[Any, Tensor]],
        viewed: Collection[Node],
        view: Viewer,
        changed: Collection[Node] = (),
        change: Changer = lambda _, x, __: x,
        keep_states: bool = False,
    ) -> list[dict[Any, Tensor]]:
        """Makes the calls in order, and with ``keep_states`` returns the buffers after each.

        ``states`` has the buffers before the first call, and before any other that starts afresh,
        by the call's number. Each of ``changed`` passes ``change`` before it is viewed or read.
        No tensor is written.
        """
        called = list(map(methods.method_of, samples))
        counts = {name: called.count(name) for name in called}
        values: dict[Node, Any] = {}
        for name in counts:
            own = [each for each, other in zip(samples, called, strict=True) if other == name]
            columns = map(_stacked, zip(*own, strict=True))
            values |= dict(zip(self._inputs.get(name, ()), columns, strict=True))
        after: list[dict[Any, Tensor]] = [{} for _ in samples]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # from vmap
            for stage in self._stages:
                operands = {x: computed(self._constants[x]) for x in stage.constants}
                node = stage.members[0]
                if len(stage.members) > 1 or node.op == "get_attr":
                    kept = {x for x in stage.members if x in viewed or x not in stage.finished}
                    loop = self._loop(stage, operands, values, called, states, changed, change)
                    rows: dict[Node, list[Any]] = {}
                    for (done, buffers), found in zip(loop, after, strict=True):
                        if keep_states:
                            found |= buffers
                        for x in kept & done.keys():
                            rows.setdefault(x, []).append(done[x])
                    values |= {x: _stacked(each) for x, each in rows.items()}
                elif count := counts.get(self._owners[node]):
                    if node.op != "placeholder":
                        operands |= {x: values[x] for x in stage.varying}
                        values[node] = self._steps[node].stacked(operands, stage.varying, count)
                    if node in changed:
                        values[node] = change(node, values[node], 0)
                for x in stage.members:
                    if x in viewed and x in values:
                        view(x, values[x])
                for x in stage.finished:
                    values.pop(x, None)
        return after

    def _loop(
        self,
        stage: _Stage,
        constants: dict[Node, Any],
        values: Mapping[Node, Any],
        called: Sequence[str | None],
        states: Mapping[int, Mapping[Any, Tensor]],
        changed: Collection[Node],
        change: Changer,
    ) -> Iterator[tuple[dict[Node, Any], dict[Any, Tensor]]]:
        """Runs a cycle. After each call, it yields the nodes' values and the cycle's buffers."""
        names = {x.target for x in stage.members if x.op == "get_attr"}
        members, operands = {}, {}
        for name in set(called):
            members[name] = [x for x in stage.members if self._owners[x] == name]
            own = (x for x in stage.varying if self._owners[x] == name)
            operands[name] = [(x, _unstacked(values[x], called.count(name))) for x in own]
        numbers = dict.fromkeys(called, 0)
        buffers: dict[Any, Tensor] = {}
        for index, name in enumerate(called):
            if index in states:
                buffers = {key: states[index][key] for key in names}
            done = constants | {x: each[numbers[name]] for x, each in operands[name]}
            written = {}
            for node in members[name]:
                x = buffers[node.target] if node.op == "get_attr" else self._steps[node](done)
                if node in changed:
                    (x,) = _unstacked(change(node, _stacked([x]), numbers[name]), 1)
                done[node] = x
                if node in self._written:
                    written[self._written[node]] = x
            buffers = buffers | written
            numbers[name] += 1
            yield done, buffers
