"""Gives a ``while_loop`` that cannot be unrolled the form that torchao and its rule can take.

torchao observes a loop's body but not its condition, so the body computes the condition as well
and carries it as a flag. Export allows no tensor inside a subgraph, so constants are operands.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_ethosu.passes.canonicalize.control_flow import higher_order, inline
from torch_ethosu.passes.canonicalize.editor import LOOP, REGION, Editor, is_selected
from torch_ethosu.passes.fx.nodes import aten, example, origin_of
from torch_ethosu.passes.legalize.registry import VALUE


def _region(outer: Editor) -> Editor:
    editor = Editor(GraphModule(torch.nn.Module(), Graph()), outer.trainable)
    editor.fake_mode = outer.fake_mode
    return editor


def _placeholder(region: Editor, like: Node) -> Node:
    node = region.graph.placeholder(f"carried{len(region.graph.find_nodes(op='placeholder'))}")
    node.meta["val"] = region.fake(like.meta["val"])
    return node


def _fresh(editor: Editor, like: Node, tensors: Sequence[Node]) -> list[Node]:
    """A loop's tensors may alias nothing, and must keep their strides from one turn to the next."""
    order = torch.contiguous_format
    return [editor.call(like, aten.clone.default, x, memory_format=order) for x in tensors]


def _flag(editor: Editor, loop: Node, test: GraphModule, operands: Sequence[Node]) -> Node:
    return editor.call(loop, aten.reshape.default, *inline(editor, loop, test, operands), [])


def add_flags(editor: Editor) -> None:
    """Carries the condition, first computed before the loop."""
    for loop in _loops(editor):
        if editor.trainable:
            raise NotImplementedError(
                f"{origin_of(loop)} runs a number of times that depends on the data, and "
                "torchao cannot train such a loop: quantize it after training"
            )
        test, _, carried, others = _parts(editor, loop)
        with editor.graph.inserting_before(loop):
            flag = _flag(editor, loop, test, [*carried, *others])
            first = _fresh(editor, loop, [flag, *carried])
        loop.args = (*loop.args[:2], tuple(first), others)
        loop.meta["val"] = tuple(editor.fake(example(x)) for x in first)
        for user in list(loop.users):
            assert user.target is operator.getitem and isinstance(user.args[1], int)
            user.args = (loop, user.args[1] + 1)


def _loops(editor: Editor) -> list[Node]:
    found = editor.graph.find_nodes(op="call_function", target=higher_order.while_loop)
    return [
        loop
        for loop in filter(is_selected, found)
        if all(isinstance(each, Tensor) for each in loop.meta["val"])
    ]


def _parts(editor: Editor, loop: Node) -> tuple[GraphModule, GraphModule, Any, Any]:
    test, body, carried, others = loop.args
    assert isinstance(test, Node) and isinstance(body, Node)
    return editor.attribute(test), editor.attribute(body), carried, others


def _constants_to_operands(editor: Editor, region: Editor) -> list[Node]:
    operands = []
    for node in region.graph.find_nodes(op="get_attr"):
        if isinstance(tensor := region.attribute(node), Tensor):
            operands.append(editor.constant(tensor))
            with region.graph.inserting_after(region.graph.find_nodes(op="placeholder")[-1]):
                placeholder = _placeholder(region, operands[-1])
            placeholder.meta[VALUE] = tensor
            region.replace(node, placeholder)
    for name, _ in list(region.module.named_buffers(recurse=False)):
        delattr(region.module, name)
    return operands


def _test_of_flag(editor: Editor, loop: Node, operands: Sequence[Node]) -> GraphModule:
    region = _region(editor)
    flag, *_ = [_placeholder(region, x) for x in operands]
    region.graph.output(region.call(loop, aten.clone.default, flag))
    region.module.recompile()
    return region.module


def rebuild_bodies(editor: Editor, canonicalize: Callable[[Editor], None]) -> None:
    for loop in _loops(editor):
        test, body, carried, others = _parts(editor, loop)
        region = _region(editor)
        varying = [x for x in dict.fromkeys(others) if editor.value(x) is None]
        _, *state = [_placeholder(region, x) for x in carried]
        inside = {x: _placeholder(region, x) for x in varying}
        for x in others:
            if (value := editor.value(x)) is not None:
                inside[x] = region.constant(value)
        fixed = [inside[x] for x in others]
        state = inline(region, loop, body, [*state, *fixed])
        flag = _flag(region, loop, test, [*state, *fixed])
        region.graph.output(tuple(_fresh(region, loop, [flag, *state])))
        canonicalize(region)

        with editor.graph.inserting_before(loop):
            others = (*varying, *_constants_to_operands(editor, region))
            region.module.recompile()
            region.module.meta[REGION] = LOOP
            test = _test_of_flag(editor, loop, [*carried, *others])
            loop.args = (editor.attach(test), editor.attach(region.module), carried, others)
    editor.sweep()
