"""Turns the one step of a quantized recurrent layer into a loop, or unrolls that loop.

Before, as ``passes/fx/recurrence.py`` describes::

    h = states_before(gates, h_0) -> quantize -> step -> quantize -> states_after -> y, h_n

After::

    loop(quantize(h_0), gates, body=step) -> dequantize -> y, h_n

Legalization and the optimizer then work on the step once, however long the layer is.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ethosu.passes.fx import edit, loops, nodes, recurrence
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, DEQUANTIZERS, QUANTIZE, aten


def _is_sequence(node: Node) -> bool:
    """Returns whether a tensor of the step has a row for each time. Weights have a lower rank."""
    return bool(node.meta["val"].dim() == 3)


def _index_of(getitem: Any) -> int:
    return int(getitem.args[1])


class _Body:
    """Builds a loop's body from a step's nodes."""

    def __init__(self, before: Node) -> None:
        self.graph, self.copies = Graph(), dict[Node, Node]()
        self._mode, self._meta = edit.fake_mode_of([before]), edit.meta_of(before)

    def _one_row(self, node: Node, dtype: torch.dtype | None = None) -> torch.Tensor:
        example = node.meta["val"]
        shape = (1, *example.shape[1:]) if _is_sequence(node) else example.shape
        with self._mode:
            return torch.empty(shape, dtype=dtype or example.dtype)

    def add_input(self, like: Node, dtype: torch.dtype | None = None) -> Node:
        node = self.graph.placeholder(f"{like.name}_row")
        node.meta["val"] = self._one_row(like, dtype)
        return node

    def add_conversion(self, op: Any, x: Node, qparams: Sequence[Any]) -> Node:
        return edit.add_call(self.graph, op, (x, *qparams), meta=self._meta)

    def add_copy(self, node: Node) -> None:
        self.copies[node] = copy = self.graph.node_copy(node, self.copies.__getitem__)
        copy.meta["val"] = self._one_row(node)


def _make_loop(before: Node) -> list[Node]:
    """Replaces a step by a loop. Returns the constants that only the float recurrence read."""
    graph, (step, after) = before.graph, recurrence.step_after(before)
    _, initial, reverse, _, *weights = nodes.arguments(before)
    new_states, states = nodes.arguments(after)[0], sorted(before.users, key=_index_of)
    qparams: list[Any] = [
        next(x for x in state.users if x.target is QUANTIZE).args[1:] for state in states
    ]

    # What the step reads is dequantized inside, so that only integers cross into the loop.
    read = (x for node in step for x in node.all_input_nodes)
    members = sorted({*step, *(x for x in read if x.target in DEQUANTIZERS)} - {*states})
    inside = {*members, *states, before, after}
    operands = dict.fromkeys(x for n in members for x in n.all_input_nodes if x not in inside)
    sequences = list(filter(_is_sequence, operands))
    constants = [x for x in operands if not _is_sequence(x)]
    shown = [node for node in step if not inside.issuperset(node.users)]  # such as for a report

    body = _Body(before)
    carried = [body.add_input(x, each[-1]) for x, each in zip(states, qparams, strict=True)]
    body.copies |= {x: body.add_input(x) for x in (*sequences, *constants)}
    for state, x, each in zip(states, carried, qparams, strict=True):
        body.copies[state] = body.add_conversion(DEQUANTIZE, x, each)
    for node in members:
        body.add_copy(node)
    pairs = zip(new_states, qparams, strict=True)
    results = [body.add_conversion(QUANTIZE, body.copies[x], each) for x, each in pairs]
    body.graph.output((*results, *(body.copies[node] for node in shown)))

    def add(op: Any, *args: Any) -> Node:
        return edit.add_call(graph, op, args, meta=edit.meta_of(before))

    count = len(states)
    with graph.inserting_before(after):
        firsts = [add(QUANTIZE, x, *each) for x, each in zip(initial, qparams, strict=True)]
        loop = loops.add_loop(before, body.graph, firsts, sequences, constants, reverse)
        for getitem in list(after.users):
            # states_after gives the first stack and then the finals.
            number = max(_index_of(getitem) - 1, 0)
            index = number if _index_of(getitem) else count
            result = add(operator.getitem, loop, index)
            getitem.replace_all_uses_with(add(DEQUANTIZE, result, *qparams[number]))
            graph.erase_node(getitem)
        for index, node in enumerate(shown, 2 * count):
            stack = add(operator.getitem, loop, index)
            node.replace_all_uses_with(stack, lambda user: user not in inside)
    dequantized = [x for x in before.all_input_nodes if x.target in DEQUANTIZERS]
    for node in sorted({*inside, *dequantized}, reverse=True):
        if not node.users:
            graph.erase_node(node)
    return [x for x in weights if x is not None]


def _unroll(loop: Node) -> None:
    """Replaces a loop by a copy of its body for each step."""
    graph = loop.graph
    add = functools.partial(edit.add_call, graph, meta=edit.meta_of(loop))

    def copy(node: Node, value_of: Callable[[Node], Any]) -> Node:
        return graph.node_copy(node, value_of)

    with graph.inserting_before(loop):
        results = loops.iterate(
            copy,
            lambda x, time: add(aten.slice.Tensor, (x, 0, time, time + 1)),
            lambda rows: add(aten.cat.default, (rows,)),
            len(nodes.example(nodes.arguments(loop)[1][0])),
            loop.args,
        )
    for getitem in list(loop.users):
        getitem.replace_all_uses_with(results[_index_of(getitem)])
        graph.erase_node(getitem)
    graph.erase_node(loop)
    for stack in results:
        if stack.target is aten.cat.default and not stack.users:
            graph.erase_node(stack)


def make_loops(graph: Graph, stored: dict[str, Any], unroll: bool) -> None:
    """Replaces the step of each recurrent layer by a loop, or by that loop's iterations.

    ``stored`` has the graph's buffers by name, and loses those that are no longer read.
    """
    weights = set()
    for before in graph.find_nodes(op="call_function", target=recurrence.STATES_BEFORE):
        weights.update(_make_loop(before))
    for weight in weights:
        if not weight.users and weight.name in stored:
            del stored[weight.name]
            graph.erase_node(weight)
    for loop in graph.find_nodes(op="call_function", target=loops.LOOP) if unroll else ():
        _unroll(loop)
