"""Inlines the subgraphs that export wraps code in, so that the quantizer sees their operators."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from torch_ethosu.passes.legalize.nodes import aten, dtype_of, example
from torch_ethosu.quantizer.editor import CONFIG, SPECULATIVE, Editor

_higher_order = torch.ops.higher_order


def _inline(
    editor: Editor, at: Node, region: Node, operands: Sequence[Node], **meta: bool
) -> list[Node]:
    graph = editor.attribute(region).graph
    copies = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
    for node in graph.nodes:
        if node.op == "get_attr":
            copies[node] = editor.graph.get_attr(f"{region.target}.{node.target}")
            copies[node].meta = dict(node.meta)
        elif node.op == "call_function":
            copies[node] = copy = editor.graph.node_copy(node, copies.__getitem__)
            copy.meta |= meta | ({SPECULATIVE: True} if SPECULATIVE in at.meta else {})
            copy.meta.setdefault(CONFIG, at.meta.get(CONFIG))
    return list(torch.fx.node.map_arg(graph.output_node().args[0], copies.__getitem__))


def _both_branches(editor: Editor, node: Node) -> list[Node]:
    """Calibration then sees both. On the U85 the optimizer makes a branch of the choice again."""
    predicate, then, otherwise, operands = node.args
    assert isinstance(predicate, Node) and isinstance(operands, Sequence)
    results = [
        _inline(editor, node, each, operands, **{SPECULATIVE: True}) for each in (then, otherwise)
    ]  # type: ignore[arg-type]
    if dtype_of(predicate) is not torch.bool:
        predicate = editor.call(node, aten.ne.Scalar, predicate, 0)
    if example(predicate).dim():
        predicate = editor.call(node, aten.reshape.default, predicate, [])
    return [
        editor.call(node, aten.where.self, predicate, *pair) for pair in zip(*results, strict=True)
    ]


def inline_regions(editor: Editor) -> None:
    again = True
    while again:
        again = False
        for node in list(editor.graph.nodes):
            with editor.graph.inserting_before(node):
                if node.target is _higher_order.cond and node.meta.get(CONFIG):
                    results = _both_branches(editor, node)
                elif node.target is _higher_order.wrap_with_set_grad_enabled:
                    results = _inline(editor, node, node.args[1], node.args[2:])
                elif node.target is _higher_order.wrap_with_autocast and not node.args[2]:
                    results = _inline(editor, node, node.args[4], node.args[5:])
                else:
                    continue
            again = editor.replace(node, results)
