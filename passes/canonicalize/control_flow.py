"""Inlines the subgraphs that export wraps code in, so that the quantizer sees their operators.

Each ``_inline_*`` and ``_unroll_*`` function takes a higher-order node and its arguments. It adds
nodes at the insertion point and returns the results, or returns None to leave the node as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._support.compat import FakeTensor, OpOverload, schema_of, tree_leaves
from torch_ethosu.passes.canonicalize.editor import (
    CONFIG,
    SPECULATIVE,
    Editor,
    is_pure,
    is_selected,
)
from torch_ethosu.passes.fx.nodes import aten, attribute, dtype_of, example, results_of

higher_order = torch.ops.higher_order
MAX_UNROLLED_ITERATIONS = 64


def inline(
    editor: Editor,
    caller: Node,
    subgraph: GraphModule,
    operands: Sequence[Node],
    speculative: bool = False,
) -> list[Node]:
    """Copies a subgraph's nodes to the insertion point, and returns the copies of its results."""
    graph = subgraph.graph
    copies = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            copies[node] = editor.attach(getattr(subgraph, node.target))
        elif node.op == "call_function":
            copies[node] = copy = editor.graph.node_copy(node, copies.__getitem__)
            if speculative or SPECULATIVE in caller.meta:
                copy.meta[SPECULATIVE] = True
            copy.meta.setdefault(CONFIG, caller.meta.get(CONFIG))
    return tree_leaves(torch.fx.node.map_arg(results_of(graph), copies.__getitem__))


def _inline_cond(editor: Editor, node: Node, predicate: Node, *rest: Any) -> list[Node]:
    """Rewrites ``cond(p, f, g, x)`` to ``where(p, f(x), g(x))``. Calibration then sees both."""
    *branches, operands = rest
    results = [inline(editor, node, branch, operands, speculative=True) for branch in branches]
    if dtype_of(predicate) is not torch.bool:
        predicate = editor.call(node, aten.ne.Scalar, predicate, 0)
    if example(predicate).dim():
        predicate = editor.call(node, aten.reshape.default, predicate, [])
    return [
        editor.call(node, aten.where.self, predicate, *pair) for pair in zip(*results, strict=True)
    ]


def _unroll_scan(
    editor: Editor, node: Node, step: GraphModule, carried: list[Node], rows: Any, others: Any
) -> list[Node]:
    """Rewrites ``scan`` to one copy of its step for each row, and a ``stack`` of their outputs."""
    outputs = []
    for index in range(example(rows[0]).shape[0]):
        row = [editor.call(node, aten.select.int, each, 0, index) for each in rows]
        results = inline(editor, node, step, [*carried, *row, *others])
        carried = results[: len(carried)]
        outputs.append(results[len(carried) :])
    stacks = (list(each) for each in zip(*outputs, strict=True))
    return [*carried, *(editor.call(node, aten.stack.default, each) for each in stacks)]


def _unroll_map(
    editor: Editor, node: Node, step: GraphModule, rows: Any, others: Any
) -> list[Node]:
    """Unrolls ``map`` as a ``scan`` that carries nothing."""
    return _unroll_scan(editor, node, step, [], rows, others)


def _may_be_written(node: Node) -> bool:
    """Returns whether an in-place operator takes the node, or a view of it."""
    for user in node.users:
        if not isinstance(user.target, OpOverload):
            continue
        schema = schema_of(user.target)
        is_view = any(result.alias_info for result in schema.returns)
        if schema.is_mutable or (is_view and _may_be_written(user)):
            return True
    return False


def _constant_value(editor: Editor, node: Node, cache: dict[Node, Any]) -> Any:
    """Returns the node's value if it is known at compile time, and otherwise None."""
    if node in cache:
        return cache[node]
    cache[node] = None
    if node.op == "get_attr" and not _may_be_written(node):
        tensor = attribute(node)
        if not (editor.is_trained(tensor) or isinstance(tensor, FakeTensor)):
            cache[node] = tensor
    elif (
        is_pure(node.target)
        and not _may_be_written(node)
        and all(_constant_value(editor, x, cache) is not None for x in node.all_input_nodes)
    ):
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), cache.get)
        cache[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return cache[node]


def _unroll_while_loop(
    editor: Editor, node: Node, condition: GraphModule, body: GraphModule, carried: Any, others: Any
) -> list[Node] | None:
    """Unrolls a loop whose condition is known at compile time in each of a few iterations."""
    if not all(isinstance(x, Node) and isinstance(example(x), Tensor) for x in (*carried, *others)):
        return None
    cache: dict[Node, Any] = {}
    last_original = node.prev
    for _ in range(MAX_UNROLLED_ITERATIONS + 1):
        (flag,) = inline(editor, node, condition, [*carried, *others])
        continues = _constant_value(editor, flag, cache)
        if continues is None:
            break
        if not continues:
            return [editor.call(node, aten.clone.default, x) for x in carried]
        carried = inline(editor, node, body, [*carried, *others])
    # The loop stays, so the iterations that were inlined are taken out again.
    while node.prev is not last_original:
        editor.graph.erase_node(node.prev)
    return None


def _inline_grad_mode(
    editor: Editor, node: Node, _: bool, subgraph: GraphModule, *operands: Node
) -> list[Node]:
    return inline(editor, node, subgraph, operands)


def _inline_autocast(editor: Editor, node: Node, *args: Any) -> list[Node] | None:
    """Inlines an ``autocast`` block that is disabled. An enabled one changes data types."""
    _, _, enabled, _, subgraph, *operands = args
    return None if enabled else inline(editor, node, subgraph, operands)


_WRAPPERS: dict[Any, Callable[..., Any]] = {
    higher_order.wrap_with_set_grad_enabled: _inline_grad_mode,
    higher_order.wrap_with_autocast: _inline_autocast,
}
_CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    higher_order.cond: _inline_cond,
    higher_order.scan: _unroll_scan,
    higher_order.map_impl: _unroll_map,
    higher_order.while_loop: _unroll_while_loop,
}


def _resolve_subgraph(node: Node) -> Any:
    """Returns the subgraph that a ``get_attr`` node reads. Any other node is returned as it is."""
    is_subgraph = node.op == "get_attr" and isinstance(attribute(node), GraphModule)
    return attribute(node) if is_subgraph else node


def inline_subgraphs(editor: Editor) -> None:
    """Inlines ``no_grad`` blocks and both branches of ``cond``, and unrolls loops of known length.

    It repeats until no new nodes appear, since subgraphs nest.
    """
    seen: set[Node] = set()
    while found := [n for n in editor.graph.nodes if n.op == "call_function" and n not in seen]:
        seen.update(found)
        for node in found:
            # Export puts one after each torch.tensor(). It is marked in-place, but writes nothing.
            if node.target is aten.detach_.default:
                node.target = aten.detach.default
        for node in found:
            rewrites = (_WRAPPERS | _CONTROL_FLOW) if is_selected(node) else _WRAPPERS
            if rewrite := rewrites.get(node.target):
                with editor.graph.inserting_before(node):
                    args = torch.fx.node.map_arg(node.args, _resolve_subgraph)
                    results = rewrite(editor, node, *args)
                if results is not None:
                    editor.replace(node, results)
