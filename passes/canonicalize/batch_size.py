"""Lets a canonicalized graph take every batch size that the exported one took.

Decompositions and constant folding write the example's batch size into the graph. That suits the
NPU, but people calibrate, train and evaluate on larger batches. So ``record_shapes`` runs the
exported graph on fake tensors with a larger batch, and ``free_batch_size`` later makes the new
graph give the same shapes. Exporting the converted model fixes all sizes again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ethosu._support.compat import tree_map_only
from torch_ethosu.passes.canonicalize.editor import LARGER_SHAPE, Editor
from torch_ethosu.passes.fx.nodes import aten, attribute, example

#: A key of ``module.meta`` that says that the module will see only the example's shapes.
FIXED_BATCH_SIZE = "torch_ethosu_fixed_batch_size"
_FACTOR = 3  # by which the larger batch is larger
_GUARDS = "_guards_fn"
_GROUP_NORM = aten.native_group_norm.default  # its fourth argument is the batch size


def _run(editor: Editor, call: Callable[[Node, Any, Any], Any]) -> Iterator[tuple[Node, Any]]:
    """Yields each node with its fake result, given sources that have their ``LARGER_SHAPE``."""
    values: dict[Node, Any] = {}
    for node in editor.graph.nodes:
        if node.op == "call_function":
            with editor.fake_mode:
                values[node] = call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
        elif node.op != "output":
            value = attribute(node) if node.op == "get_attr" else node.meta.get("val")
            values[node] = tree_map_only(Tensor, editor.fake, value)
            if LARGER_SHAPE in node.meta:
                values[node] = values[node].new_empty(node.meta[LARGER_SHAPE])
        yield node, values.get(node)


def remove_guards(editor: Editor) -> None:
    """Removes the call with which ``ExportedProgram.module()`` refuses other input shapes."""
    for node in editor.graph.find_nodes(op="call_module"):
        if node.target == _GUARDS and not node.users:
            editor.graph.erase_node(node)
            editor.module.delete_submodule(_GUARDS)


def record_shapes(editor: Editor) -> None:
    """Stores each node's shape for a larger batch, if the graph takes one.

    The batch is the first axis of all inputs that agree with the first input, or of that alone.
    """
    graph = editor.graph
    calls_modules = any(node.op == "call_module" for node in graph.nodes)
    inputs = [x for x in graph.find_nodes(op="placeholder") if getattr(example(x), "ndim", 0)]
    is_static = all(type(size) is int for x in inputs for size in example(x).shape)
    if FIXED_BATCH_SIZE in editor.module.meta or calls_modules or not inputs or not is_static:
        return
    alike = tuple(x for x in inputs if len(example(x)) == len(example(inputs[0])))
    for batched in dict.fromkeys([alike, alike[:1]]):
        for x in batched:
            x.meta[LARGER_SHAPE] = (len(example(x)) * _FACTOR, *example(x).shape[1:])
        with contextlib.suppress(Exception):  # each operator rejects a shape in its own way
            results = dict(_run(editor, lambda node, args, kwargs: node.target(*args, **kwargs)))  # type: ignore[operator]
            for node, value in results.items():
                if node.op == "call_function" and isinstance(value, Tensor):
                    node.meta[LARGER_SHAPE] = tuple(value.shape)
            return
        for x in batched:
            del x.meta[LARGER_SHAPE]


def _grown_axes(shape: Sequence[int], larger: Sequence[int]) -> list[int]:
    return [axis for axis, (a, b) in enumerate(zip(shape, larger, strict=True)) if a != b]


def _reshaped_axis(node: Node, larger: Tensor, batch_size: int) -> int:
    """Returns the axis of a reshape's result that holds the batch."""
    shape, before = example(node).shape, example(node.all_input_nodes[0]).shape
    if LARGER_SHAPE in node.meta:
        return _grown_axes(shape, node.meta[LARGER_SHAPE])[0]
    # Inside a decomposition, as many elements come before the batch as did in the operand.
    outer = before[: _grown_axes(before, larger.shape)[0]].numel()
    products = list(itertools.accumulate(shape, operator.mul, initial=1))[:-1]
    if batch_size == 1 and outer in products:
        return products.index(outer)
    return max(axis for axis, product in enumerate(products) if product <= outer)


def _free_sizes(editor: Editor, batch_size: int) -> dict[Node, list[int]] | None:
    """Returns new sizes for reshapes and expands, or None if they do not give the right shapes."""
    sizes: dict[Node, list[int]] = {}

    def call(node: Node, args: Any, kwargs: Any) -> Any:
        if node.target in (aten.reshape.default, aten.expand.default):
            before, shape = example(node.all_input_nodes[0]).shape, list(example(node).shape)
            if grown := _grown_axes(before, args[0].shape):
                if node.target is aten.reshape.default:
                    axes = [_reshaped_axis(node, args[0], batch_size)]
                else:
                    axes = [axis + len(shape) - len(before) for axis in grown]
                sizes[node] = [-1 if axis in axes else size for axis, size in enumerate(shape)]
                args = (args[0], sizes[node])
        elif node.target is _GROUP_NORM and len(args[0]) != args[3]:
            sizes[node], args = [], (*args[:3], len(args[0]), *args[4:])
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with contextlib.suppress(Exception):
        known = ((n, value) for n, value in _run(editor, call) if LARGER_SHAPE in n.meta)
        if all(value.shape == node.meta[LARGER_SHAPE] for node, value in known):
            return sizes
    return None


def _repeats_along_batch(node: Node) -> bool:
    """Returns whether a constant is the same for each member of the batch."""
    value = attribute(node)
    axes = _grown_axes(value.shape, node.meta[LARGER_SHAPE])
    return all(bool((value == value.narrow(axis, 0, 1)).all()) for axis in axes)


def _scaled(size: int, batched: Node) -> Node:
    """Adds nodes that scale one of the example's sizes by the batch size of an input."""
    graph = batched.graph
    total = graph.call_function(operator.mul, (graph.call_method("size", (batched, 0)), size))
    return graph.call_function(operator.floordiv, (total, len(example(batched))))


def _expand_to_batch(editor: Editor, node: Node, batched: Node) -> None:
    """Makes a folded constant, such as ``zeros_like(x)``, follow the batch size of an input."""
    graph, users, shape = editor.graph, list(node.users), list(example(node).shape)
    call = functools.partial(editor.call, users[0])
    axes = _grown_axes(shape, node.meta[LARGER_SHAPE])
    with graph.inserting_before(min(users)):
        first, sizes = node, list(shape)
        for axis in axes:
            first = call(aten.slice.Tensor, first, axis, 0, 1)
            sizes[axis] = _scaled(shape[axis], batched)
        expanded = call(aten.expand.default, first, shape)
        expanded.update_arg(1, sizes)
    for user in users:
        user.replace_input_with(node, expanded)


def free_batch_size(editor: Editor) -> None:
    """Takes the example's batch size out of reshapes, expands and folded constants.

    Before:  reshape(x, [1, 64])
    After:   reshape(x, [-1, 64])

    If the graph would still not give the recorded shapes, it is left as it is.
    """
    graph = editor.graph
    batched = next((x for x in graph.find_nodes(op="placeholder") if LARGER_SHAPE in x.meta), None)
    if batched is None:
        return
    constants = [
        node
        for node in graph.find_nodes(op="get_attr")
        if node.users
        and LARGER_SHAPE in node.meta
        and example(node).shape != node.meta[LARGER_SHAPE]
    ]
    sizes = _free_sizes(editor, len(example(batched)))
    if sizes is not None and all(map(_repeats_along_batch, constants)):
        for node, new in sizes.items():
            if node.target is _GROUP_NORM:
                with graph.inserting_before(node):
                    node.update_arg(3, _scaled(len(example(node)), batched))
            else:
                node.update_arg(1, new)
        for node in constants:
            _expand_to_batch(editor, node, batched)
    for node in graph.nodes:
        node.meta.pop(LARGER_SHAPE, None)
