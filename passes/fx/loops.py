"""A loop of known length over quantized tensors, as one node of an exported program.

    *finals, *stacks = loop(initial, sequences, constants, reverse, key)

The body takes the carried tensors, one row of each sequence, and the constants. Its first results
are carried on. ``finals`` are their last values, and ``stacks`` has all results of every step.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torch_ethosu.passes.fx import edit, nodes

_library = torch.library.Library("torch_ethosu", "FRAGMENT")
_library.define(
    "loop(Tensor[] initial, Tensor[] sequences, Tensor[] constants, bool reverse, int key) "
    "-> Tensor[]"
)
LOOP = torch.ops.torch_ethosu.loop.default

#: An operator's arguments must be plain data, so a call holds only the key of its body. This key of
#: the node's ``meta`` keeps the body alive.
_BODY = "torch_ethosu_loop_body"
_bodies: weakref.WeakValueDictionary[int, Graph] = weakref.WeakValueDictionary()
_keys = itertools.count()


def body_for(key: Any) -> Graph:
    """Returns the body that a loop's last argument stands for."""
    return _bodies[key]


def body_nodes(node: Node) -> list[Node]:
    """Returns the operators in a loop's body, and nothing for any other node."""
    body = body_for(node.args[-1]).nodes if node.target is LOOP else ()
    return [each for each in body if each.op == "call_function" and not nodes.is_conversion(each)]


def add_loop(like: Node, body: Graph, *args: Any) -> Node:
    """Adds a loop at the insertion point. ``args`` are its arguments without the key."""
    _bodies[key := next(_keys)] = body
    meta = edit.meta_of(like, (*edit.SOURCE_KEYS, "custom")) | {_BODY: body}
    return edit.add_call(like.graph, LOOP, (*args, key), meta=meta)


def iterate(
    call: Callable[[Node, Callable[[Node], Any]], Any],
    row_of: Callable[[Any, int], Any],
    concat: Callable[[list[Any]], Any],
    length: int,
    args: Sequence[Any],
) -> list[Any]:
    """Returns a loop's results. ``call`` computes a node of its body from the values of others."""
    carried, sequences, constants, reverse, key = args
    body, steps = body_for(key), {}
    for time in range(length)[:: -1 if reverse else 1]:
        operands = [*carried, *(row_of(x, time) for x in sequences), *constants]
        values = dict(zip(body.find_nodes(op="placeholder"), operands, strict=True))
        for node in body.nodes:
            if node.op == "call_function":
                values[node] = call(node, values.__getitem__)
        steps[time] = [values[x] for x in nodes.results_of(body)]
        carried = steps[time][: len(carried)]
    return [*carried, *map(concat, map(list, zip(*map(steps.get, range(length)), strict=True)))]


def _run(*args: Any) -> list[Tensor]:
    def call(node: Node, value_of: Callable[[Node], Any]) -> Any:
        positional, keywords = torch.fx.map_arg((node.args, node.kwargs), value_of)
        return nodes.operator_of(node)(*positional, **keywords)

    return iterate(call, lambda x, time: x[time : time + 1], torch.cat, len(args[1][0]), args)


def _fake_results(initial: Sequence[Tensor], sequences: Sequence[Tensor], *rest: Any) -> Any:
    rows = [node.meta["val"] for node in nodes.results_of(body_for(rest[-1]))]
    stacks = (torch.empty((len(sequences[0]), *x.shape[1:]), dtype=x.dtype) for x in rows)
    return [*(torch.empty(x.shape, dtype=x.dtype) for x in initial), *stacks]


_library.impl(LOOP, _run, "CompositeExplicitAutograd")
torch.library.register_fake(LOOP, _fake_results, lib=_library)
