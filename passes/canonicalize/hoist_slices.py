"""Tensors that are joined and then cut apart again keep their own ranges.

A slice of a concatenation is moved in front of it, through permutations and one-input functions.
"""

from __future__ import annotations

from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx.nodes import arguments, aten, example
from torch_ethosu.passes.legalize.registry import Role, rule_of

_CUTS = (aten.slice.Tensor, aten.select.int)


def _passes_slices(node: Node) -> bool:
    """A slice of its result is the same operator on a slice of its operand."""
    rule = rule_of(node.target) if is_selected(node) else None
    if node.target is aten.permute.default or node.target is aten.clone.default:
        return rule is not None
    operands = node.all_input_nodes
    unary = rule is not None and rule.role in (Role.POINTWISE, Role.CLAMP) and len(operands) == 1
    return unary and operands[0] is node.args[0]


def _leads_to_join(node: Node) -> bool:
    """Only when all readers are cuts, or the whole tensor would be computed beside its parts."""
    if not all(user.target in _CUTS for user in node.users):
        return False
    while _passes_slices(node) and len(node.all_input_nodes[0].users) == 1:
        node = node.all_input_nodes[0]
    return node.target is aten.cat.default and is_selected(node)


def _sliced(
    editor: Editor, like: Node, node: Node, axis: int, start: int, end: int, joins: int = 3
) -> Node:
    if (start, end) == (0, example(node).shape[axis]):
        return node
    if joins and node.target is aten.cat.default and is_selected(node):
        parts, dim = arguments(node)
        dim, pieces, at = dim % example(node).dim(), [], 0
        for part in (part for part in parts if example(part).numel()):
            length = example(part).shape[axis]
            low, high = max(start - at, 0), min(end - at, length)
            if low < high:
                inner = (joins - 1) * (part.target is aten.cat.default)
                pieces.append(_sliced(editor, like, part, axis, low, high, inner))
            at += length * (dim == axis)
        return pieces[0] if len(pieces) == 1 else editor.call(node, aten.cat.default, pieces, dim)
    if joins and _passes_slices(node):
        before = (
            arguments(node)[1][axis] % example(node).dim()
            if node.target is aten.permute.default
            else axis
        )
        operand = _sliced(editor, like, node.all_input_nodes[0], before, start, end, joins)
        return editor.call(node, node.target, operand, *node.args[1:], **node.kwargs)
    return editor.trace(like, aten.slice.Tensor, node, axis, start, end)


def split_before_joining(editor: Editor) -> None:
    sources = [node for node in editor.graph.nodes if node.users and _leads_to_join(node)]
    for source in sources:
        for cut in [user for user in source.users if is_selected(user)]:
            _, dim, *where = arguments(cut)
            axis = dim % example(source).dim()
            kept = range(example(source).shape[axis])
            kept = (
                kept[slice(*where)]
                if len(where) == 3
                else range(kept[where[0]], kept[where[0]] + 1)
            )
            if kept and kept.step == 1:
                with editor.graph.inserting_before(cut):
                    part = _sliced(editor, cut, source, axis, kept.start, kept.stop)
                    if cut.target is aten.select.int:
                        part = editor.call(cut, aten.squeeze.dim, part, axis)
                editor.replace(cut, part)
    editor.sweep()
