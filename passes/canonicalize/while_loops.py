"""Rewrites a ``while_loop`` that cannot be unrolled into the form that torchao and its rule take.

torchao observes a loop's body but not its condition, so the body computes the condition as well
and carries it as a flag. Export allows no tensor inside a subgraph, so constants are operands.

Before:  while condition(x): x = body(x)
After:   flag = condition(x)
         while flag: x = body(x); flag = condition(x)

``carry_conditions`` rewrites the outside of the loop, and ``rebuild_bodies`` later the inside.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_ethosu.passes.canonicalize.control_flow import higher_order, inline
from torch_ethosu.passes.canonicalize.editor import LOOP_BODY, SUBGRAPH, Editor, is_selected
from torch_ethosu.passes.fx.nodes import aten, attribute, example, origin_of
from torch_ethosu.passes.legalize.registry import VALUE


def _find_loops(editor: Editor) -> list[Node]:
    """Returns the loops that are selected for quantization and carry only tensors."""
    found = editor.graph.find_nodes(op="call_function", target=higher_order.while_loop)
    return [
        loop
        for loop in filter(is_selected, found)
        if all(isinstance(each, Tensor) for each in loop.meta["val"])
    ]


def _unpack(loop: Node) -> tuple[GraphModule, GraphModule, Any, Any]:
    """Returns a loop's condition, its body, the tensors that it carries, and its other operands."""
    condition, body, carried, others = loop.args
    assert isinstance(condition, Node) and isinstance(body, Node)
    return attribute(condition), attribute(body), carried, others


def _new_subgraph(outer: Editor) -> Editor:
    editor = Editor(GraphModule(torch.nn.Module(), Graph()), outer.is_qat)
    editor.fake_mode = outer.fake_mode
    return editor


def _add_placeholder(subgraph: Editor, like: Node) -> Node:
    index = len(subgraph.graph.find_nodes(op="placeholder"))
    node = subgraph.graph.placeholder(f"carried{index}")
    node.meta["val"] = subgraph.fake(like.meta["val"])
    return node


def _contiguous_clones(editor: Editor, like: Node, tensors: Sequence[Node]) -> list[Node]:
    """Clones tensors for a loop to carry: they may alias nothing, and must keep their strides."""
    order = torch.contiguous_format
    return [editor.call(like, aten.clone.default, x, memory_format=order) for x in tensors]


def _inline_condition(
    editor: Editor, loop: Node, condition: GraphModule, operands: Sequence[Node]
) -> Node:
    """Inlines a loop's condition, and returns its result as a scalar."""
    (flag,) = inline(editor, loop, condition, operands)
    return editor.call(loop, aten.reshape.default, flag, [])


def carry_conditions(editor: Editor) -> None:
    """Computes each loop's condition before the loop, and makes it the first carried tensor."""
    for loop in _find_loops(editor):
        if editor.is_qat:
            raise NotImplementedError(
                f"{origin_of(loop)} runs a number of times that depends on the data, and "
                "torchao cannot train such a loop: quantize it after training"
            )
        condition, _, carried, others = _unpack(loop)
        with editor.graph.inserting_before(loop):
            flag = _inline_condition(editor, loop, condition, [*carried, *others])
            initial = _contiguous_clones(editor, loop, [flag, *carried])
        loop.args = (*loop.args[:2], tuple(initial), others)
        loop.meta["val"] = tuple(editor.fake(example(x)) for x in initial)
        for user in list(loop.users):
            assert user.target is operator.getitem and isinstance(user.args[1], int)
            user.args = (loop, user.args[1] + 1)


def _lift_constants(editor: Editor, subgraph: Editor) -> list[Node]:
    """Turns a subgraph's constants into inputs, and returns the outer nodes to pass for them."""
    operands = []
    for node in subgraph.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := attribute(node), Tensor):
            operands.append(editor.constant(tensor))
            with subgraph.graph.inserting_after(subgraph.graph.find_nodes(op="placeholder")[-1]):
                placeholder = _add_placeholder(subgraph, operands[-1])
            placeholder.meta[VALUE] = tensor
            subgraph.replace(node, placeholder)
    for name, _ in list(subgraph.module.named_buffers(recurse=False)):
        delattr(subgraph.module, name)
    return operands


def _flag_condition(editor: Editor, loop: Node, operands: Sequence[Node]) -> GraphModule:
    """Returns a loop condition that only passes on the carried flag."""
    subgraph = _new_subgraph(editor)
    flag, *_ = [_add_placeholder(subgraph, x) for x in operands]
    subgraph.graph.output(subgraph.call(loop, aten.clone.default, flag))
    subgraph.module.recompile()
    return subgraph.module


def rebuild_bodies(editor: Editor, canonicalize: Callable[[Editor], None]) -> None:
    """Gives each loop a canonicalized body that also computes the flag for the next iteration."""
    for loop in _find_loops(editor):
        condition, body, carried, others = _unpack(loop)
        subgraph = _new_subgraph(editor)
        varying = [x for x in dict.fromkeys(others) if editor.value(x) is None]
        _, *inputs = [_add_placeholder(subgraph, x) for x in carried]
        inner_nodes = {x: _add_placeholder(subgraph, x) for x in varying}
        for x in others:
            if (value := editor.value(x)) is not None:
                inner_nodes[x] = subgraph.constant(value)
        invariants = [inner_nodes[x] for x in others]
        results = inline(subgraph, loop, body, [*inputs, *invariants])
        flag = _inline_condition(subgraph, loop, condition, [*results, *invariants])
        subgraph.graph.output(tuple(_contiguous_clones(subgraph, loop, [flag, *results])))
        canonicalize(subgraph)

        with editor.graph.inserting_before(loop):
            others = (*varying, *_lift_constants(editor, subgraph))
            subgraph.module.recompile()
            subgraph.module.meta[SUBGRAPH] = LOOP_BODY
            condition = _flag_condition(editor, loop, [*carried, *others])
            loop.args = (editor.attach(condition), editor.attach(subgraph.module), carried, others)
    editor.remove_dead_nodes()
