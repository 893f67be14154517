"""Inlines the subgraphs that export wraps code in, so that the quantizer sees their operators.

Both branches of ``cond`` are computed, and loops of a known length are unrolled.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._support.compat import FakeTensor, OpOverload, tree_leaves
from torch_ethosu.passes.canonicalize.editor import (
    CONFIG,
    SPECULATIVE,
    Editor,
    is_pure,
    is_selected,
)
from torch_ethosu.passes.fx.nodes import aten, dtype_of, example

higher_order = torch.ops.higher_order
MOST_UNROLLED_ITERATIONS = 64


def inline(
    editor: Editor, at: Node, region: GraphModule, operands: Sequence[Node], **meta: bool
) -> list[Node]:
    """A copy of a region's nodes at the current insertion point. Gives its results."""
    graph = region.graph
    copies = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            copies[node] = editor.attach(getattr(region, node.target))
        elif node.op == "call_function":
            copies[node] = copy = editor.graph.node_copy(node, copies.__getitem__)
            copy.meta |= meta | ({SPECULATIVE: True} if SPECULATIVE in at.meta else {})
            copy.meta.setdefault(CONFIG, at.meta.get(CONFIG))
    return tree_leaves(torch.fx.node.map_arg(graph.output_node().args[0], copies.__getitem__))


def _both_branches(editor: Editor, node: Node, predicate: Node, *rest: Any) -> list[Node]:
    """Calibration then sees both."""
    *branches, operands = rest
    results = [inline(editor, node, each, operands, **{SPECULATIVE: True}) for each in branches]
    if dtype_of(predicate) is not torch.bool:
        predicate = editor.call(node, aten.ne.Scalar, predicate, 0)
    if example(predicate).dim():
        predicate = editor.call(node, aten.reshape.default, predicate, [])
    return [
        editor.call(node, aten.where.self, predicate, *pair) for pair in zip(*results, strict=True)
    ]


def _scanned(
    editor: Editor, node: Node, step: GraphModule, carried: list[Node], rows: Any, others: Any
) -> list[Node]:
    outputs = []
    for index in range(example(rows[0]).shape[0]):
        row = [editor.call(node, aten.select.int, each, 0, index) for each in rows]
        results = inline(editor, node, step, [*carried, *row, *others])
        carried = results[: len(carried)]
        outputs.append(results[len(carried) :])
    stacks = (list(each) for each in zip(*outputs, strict=True))
    return [*carried, *(editor.call(node, aten.stack.default, each) for each in stacks)]


def _may_change(node: Node) -> bool:
    """Something writes to it, or to a view of it."""
    schemas = {u: u.target._schema for u in node.users if isinstance(u.target, OpOverload)}
    return any(
        schema.is_mutable or (any(r.alias_info for r in schema.returns) and _may_change(user))
        for user, schema in schemas.items()
    )


def _known(editor: Editor, node: Node, values: dict[Node, Any]) -> Any:
    """What a node gives whatever the inputs are, or None."""
    if node not in values:
        values[node] = None
        if node.op == "get_attr" and not _may_change(node):
            tensor = editor.attribute(node)
            trained = editor.trainable and isinstance(tensor, torch.nn.Parameter)
            values[node] = None if trained or isinstance(tensor, FakeTensor) else tensor
        elif (
            is_pure(node.target)
            and not _may_change(node)
            and all(_known(editor, x, values) is not None for x in node.all_input_nodes)
        ):
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.get)
            values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[node]


def _unrolled(
    editor: Editor, node: Node, test: GraphModule, body: GraphModule, carried: Any, others: Any
) -> list[Node] | None:
    if not all(isinstance(x, Node) and isinstance(example(x), Tensor) for x in (*carried, *others)):
        return None
    values: dict[Node, Any] = {}
    before = node.prev
    for _ in range(MOST_UNROLLED_ITERATIONS + 1):
        (flag,) = inline(editor, node, test, [*carried, *others])
        if (again := _known(editor, flag, values)) is None:
            break
        if not again:
            return [editor.call(node, aten.clone.default, x) for x in carried]
        carried = inline(editor, node, body, [*carried, *others])
    while node.prev is not before:
        editor.graph.erase_node(node.prev)
    return None


def _mapped(editor: Editor, node: Node, step: GraphModule, rows: Any, others: Any) -> list[Node]:
    return _scanned(editor, node, step, [], rows, others)


def _in_grad_mode(editor: Editor, node: Node, _: bool, region: GraphModule, *args: Any) -> Any:
    return inline(editor, node, region, args)


def _in_autocast(editor: Editor, node: Node, *args: Any) -> list[Node] | None:
    _, _, enabled, _, region, *operands = args
    return None if enabled else inline(editor, node, region, operands)


_WRAPPERS: dict[Any, Callable[..., Any]] = {
    higher_order.wrap_with_set_grad_enabled: _in_grad_mode,
    higher_order.wrap_with_autocast: _in_autocast,
}
_CONTROL_FLOW: dict[Any, Callable[..., Any]] = {
    higher_order.cond: _both_branches,
    higher_order.scan: _scanned,
    higher_order.map_impl: _mapped,
    higher_order.while_loop: _unrolled,
}


def inline_subgraphs(editor: Editor) -> None:
    def with_regions(node: Node) -> Any:
        is_region = node.op == "get_attr" and isinstance(editor.attribute(node), GraphModule)
        return editor.attribute(node) if is_region else node

    seen: set[Node] = set()
    while found := [n for n in editor.graph.nodes if n.op == "call_function" and n not in seen]:
        seen.update(found)
        for node in found:
            if node.target is aten.detach_.default:  # after each torch.tensor(), and no real write
                node.target = aten.detach.default
        for node in found:
            table = _WRAPPERS | _CONTROL_FLOW if is_selected(node) else _WRAPPERS
            if replacement := table.get(node.target):
                with editor.graph.inserting_before(node):
                    args = torch.fx.node.map_arg(node.args, with_regions)
                    results = replacement(editor, node, *args)
                if results is not None:
                    editor.replace(node, results)
