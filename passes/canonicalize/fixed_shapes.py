"""Gives fixed shapes to boolean indexing where that is possible, and refuses the rest.

Export gives a symbol to each size or number that depends on a tensor's values. A command stream
has neither.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ethosu._support.compat import OpOverload, schema_of, tree_leaves
from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_pure, is_selected
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import arguments, aten, dtype_of, example, origin_of
from torch_ethosu.passes.ir.refusal import Reason

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CASTS = (aten._to_copy.default, aten.to.dtype, aten.detach.default, aten.alias.default)


def _is_symbolic(node: Node) -> bool:
    """Returns whether a node is a number, or has a size, that is known only at run time."""
    values = tree_leaves(node.meta.get("val"))
    sizes = (size for x in values for size in (x.shape if isinstance(x, Tensor) else [x]))
    return any(isinstance(size, _SYMBOLS) for size in sizes)


def _is_mask(index: Node | None) -> bool:
    return index is not None and dtype_of(index) in (torch.bool, torch.uint8)


def _is_same(a: Any, b: Any) -> bool:
    """Returns whether two arguments are one value, perhaps computed twice."""
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return type(a) is type(b) and a == b
    if a is b or a.op == b.op == "get_attr":
        return a.target == b.target
    if a.target is not b.target or not is_pure(a.target) or list(a.kwargs) != list(b.kwargs):
        return False
    left, right = (tree_leaves((x.args, x.kwargs)) for x in (a, b))
    return len(left) == len(right) and all(map(_is_same, left, right))


def _remove_unused_symbols(editor: Editor) -> None:
    """Removes export's assertions about symbols, and the symbolic calls that nothing else reads."""
    for node in reversed(editor.graph.nodes):
        if node.op != "call_function" or node.users:
            continue
        schema = schema_of(node.target) if isinstance(node.target, OpOverload) else None
        if schema and schema.is_mutable:
            continue
        is_assertion = schema and not schema.returns
        if _is_symbolic(node) or (is_assertion and any(map(_is_symbolic, node.all_input_nodes))):
            editor.graph.erase_node(node)


def _rewrite_masked_update(editor: Editor, write: Node) -> None:
    """Computes an elementwise update at every position, and selects with the mask.

    Before:  index_put(y, [mask], f(index(x, [mask])))
    After:   where(mask, f(x), y)
    """
    old, indices, new, accumulate = arguments(write)
    *skipped, mask = indices
    if any(index is not None for index in skipped) or not _is_mask(mask):
        return
    shape, end = example(old).shape, len(skipped) + example(mask).dim()
    trailing = len(shape) - end
    dense: dict[Node, Node | None] = {}

    def everywhere(node: Node) -> Node | None:
        """Returns a node's value at all positions, or None if it is not elementwise."""
        value, op = node.meta["val"], node.target
        if not isinstance(value, Tensor):
            return None
        if not _is_symbolic(node):  # it must be the same for each selected position
            return (
                node if all(size == 1 for size in value.shape[: value.dim() - trailing]) else None
            )
        if op is aten.index.Tensor:
            source, (*others, selector) = arguments(node)
            fits = (
                example(source).dim() == len(shape) and example(source).shape[:end] == shape[:end]
            )
            return source if fits and others == skipped and _is_same(selector, mask) else None
        is_elementwise = torch.Tag.pointwise in getattr(op, "tags", ()) or op in _CASTS
        if not (is_elementwise and is_pure(op)):
            return None
        for x in node.all_input_nodes:
            if x not in dense:
                dense[x] = everywhere(x)
            if dense[x] is None:
                return None
        args, kwargs = map_arg((node.args, node.kwargs), dense.get)
        return editor.call(node, op, *args, **kwargs)

    with editor.graph.inserting_before(write):
        if _is_symbolic(old) or _is_symbolic(mask) or (value := everywhere(new)) is None:
            return
        if accumulate:
            value = editor.call(write, aten.add.Tensor, old, value)
        if dtype_of(mask) is torch.uint8:
            mask = editor.call(write, aten.ne.Scalar, mask, 0)
        if trailing:
            aligned = [*example(mask).shape, *[1] * trailing]
            mask = editor.call(write, aten.reshape.default, mask, aligned)
        result = editor.call(write, aten.where.self, mask, value, old)
        if example(result).shape != shape:  # the value had leading axes of size 1
            result = editor.call(write, aten.reshape.default, result, list(shape))
        editor.replace(write, result)


def _replace_constant_masks(editor: Editor, node: Node) -> None:
    """Rewrites ``x[mask]``, for a constant mask, to ``x[mask.nonzero(as_tuple=True)]``."""
    with editor.graph.inserting_before(node):
        if node.target is aten.masked_select.default:
            x, mask = node.all_input_nodes[0], node.all_input_nodes[-1]
            if editor.evaluate(mask) is None:
                return
            shape = list(torch.broadcast_shapes(example(x).shape, example(mask).shape) or [1])
            x, mask = (editor.call(node, aten.expand.default, each, shape) for each in (x, mask))
            node.target, node.args = aten.index.Tensor, (x, [mask])
        indices: list[Node | None] = []
        for index in arguments(node)[1]:
            value = editor.evaluate(index) if _is_mask(index) else None
            if value is not None and value.dim():
                indices += map(editor.constant, value.nonzero(as_tuple=True))
            else:
                indices.append(index)
        node.update_arg(1, indices)


def _replace_constant_counts(editor: Editor, node: Node) -> None:
    """Rewrites ``repeat_interleave``, for constant counts, to ``index_select``."""
    x, counts, dim = arguments(node)
    if (value := editor.evaluate(counts)) is None:
        return
    with editor.graph.inserting_before(node):
        if dim is None:
            x, dim = editor.call(node, aten.reshape.default, x, [-1]), 0
        places = torch.arange(example(x).shape[dim], device=value.device).repeat_interleave(value)
        node.target, node.kwargs = aten.index_select.default, {}
        node.args = (x, dim, editor.constant(places))


def _substitute(editor: Editor, node: Node, value: Any) -> None:
    """Replaces a node by its known value: a number, a tensor or a sequence of tensors."""
    with editor.graph.inserting_before(node):
        if isinstance(value, Tensor):
            editor.replace(node, editor.constant(value))
        elif isinstance(value, list | tuple):
            editor.replace(node, list(map(editor.constant, value)))
        else:
            for user in list(node.users):
                user.args, user.kwargs = map_arg(
                    (user.args, user.kwargs), lambda x: value if x is node else x
                )
            editor.graph.erase_node(node)


def _resolve(editor: Editor, node: Node) -> bool:
    """Recomputes a symbolic node whose operands no longer are. Returns whether it is now fixed."""
    if (value := editor.evaluate(node)) is not None:
        _substitute(editor, node, value)
        return True
    args, kwargs = map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    try:
        with editor.fake_mode:
            node.meta["val"] = value = node.target(*args, **kwargs)  # type: ignore[operator]
    except RuntimeError:  # it reads a tensor's values to find its result's shape
        return False
    if _is_symbolic(node):
        return False
    if isinstance(value, int | float):
        _substitute(editor, node, value)
    return True


def _refusal(node: Node) -> NotImplementedError:
    if isinstance(node.meta["val"], _SYMBOLS):
        return NotImplementedError(
            f"{origin_of(node)} reads a tensor's value into a Python number, as .item() does, but "
            "every number in a command stream is fixed at compile time: keep the value as a tensor"
        )
    return NotImplementedError(
        f"{origin_of(node)} gives a result whose shape depends on the data, but the NPU needs "
        "fixed shapes: keep every element and apply a mask with torch.where, take a fixed number "
        "with topk, or do this step outside the model"
    )


def fix_shapes(editor: Editor) -> None:
    """Removes each size and number that depends on data, and raises for one that must stay.

    One whose operator the user keeps in float may stay, and its readers then run on the CPU too.
    """
    graph = editor.graph
    indexing = (aten.index.Tensor, aten.index_put.default, aten.masked_select.default)
    if has_symbols := any(map(_is_symbolic, graph.nodes)):
        _remove_unused_symbols(editor)
    for write in graph.find_nodes(op="call_function", target=aten.index_put.default):
        _, (*_, mask), new, _ = arguments(write)
        # With a constant mask, only the selected elements need to be computed.
        is_constant = _is_mask(mask) and _is_symbolic(new) and editor.evaluate(mask) is not None
        if is_selected(write) and not is_constant:
            _rewrite_masked_update(editor, write)
    if has_symbols:
        _remove_unused_symbols(editor)
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if any(map(_is_symbolic, node.all_input_nodes)):
            node.meta[CONFIG] = None
            nodes.refuse(node, Reason.DYNAMIC_SHAPE, "its shapes or arguments depend on the data")
            continue
        if is_selected(node) and node.target in indexing:
            _replace_constant_masks(editor, node)
        if is_selected(node) and node.target is aten.repeat_interleave.self_Tensor:
            _replace_constant_counts(editor, node)
        if _is_symbolic(node) and not _resolve(editor, node) and is_selected(node):
            raise _refusal(node)
