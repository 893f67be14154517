"""Moves slices above a concat, so that tensors concatenated and split again keep their ranges."""

from __future__ import annotations

from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx.nodes import arguments, aten, example
from torch_ethosu.passes.legalize.registry import Role, rule_of

_SLICES = (aten.slice.Tensor, aten.select.int)
_MAX_NESTED_CONCATS = 64  # bounds the recursion


def _commutes_with_slice(node: Node) -> bool:
    """Returns whether a slice of the node's result equals the node on a slice of its operand."""
    rule = rule_of(node.target) if is_selected(node) else None
    if rule is None:
        return False
    if node.target in (aten.permute.default, aten.clone.default):
        return True
    return rule.role in (Role.POINTWISE, Role.CLAMP) and node.all_input_nodes == [node.args[0]]


def _keeps_axis(node: Node, axis: int) -> bool:
    """Returns whether the node is a reshape that leaves this axis, and all before it, as is."""
    if node.target is not aten.reshape.default or not is_selected(node):
        return False
    return example(node).shape[: axis + 1] == example(node.all_input_nodes[0]).shape[: axis + 1]


def _is_concat(node: Node) -> bool:
    return node.target is aten.cat.default and is_selected(node)


def _comes_from_concat(node: Node, axis: int) -> bool:
    """Returns whether an operand of a concat is a concat too, perhaps with later axes reshaped."""
    while _keeps_axis(node, axis):
        node = node.all_input_nodes[0]
    return _is_concat(node)


def _is_sliced_concat(node: Node) -> bool:
    """Returns whether the node comes from a concat, and only slices read it.

    With any other reader, the whole tensor would be computed as well as its parts.
    """
    if not node.users or not all(user.target in _SLICES for user in node.users):
        return False
    while _commutes_with_slice(node) and len(node.all_input_nodes[0].users) == 1:
        node = node.all_input_nodes[0]
    return _is_concat(node)


def _build_slice(
    editor: Editor, like: Node, node: Node, axis: int, start: int, end: int, depth: int
) -> Node:
    """Returns a node for ``start:end`` of ``node``, looking through at most ``depth`` concats."""
    if (start, end) == (0, example(node).shape[axis]):
        return node
    rank = example(node).dim()
    if depth and _is_concat(node):
        parts, dim = arguments(node)
        dim %= rank
        pieces, offset = [], 0
        for part in parts:
            if not example(part).numel():
                continue
            length = example(part).shape[axis]
            low, high = max(start - offset, 0), min(end - offset, length)
            if low < high:
                remaining = depth - 1 if _comes_from_concat(part, axis) else 0
                pieces.append(_build_slice(editor, like, part, axis, low, high, remaining))
            if dim == axis:
                offset += length
        return pieces[0] if len(pieces) == 1 else editor.call(node, aten.cat.default, pieces, dim)
    if depth and _keeps_axis(node, axis):
        operand = _build_slice(editor, like, node.all_input_nodes[0], axis, start, end, depth)
        shape = list(example(node).shape)
        shape[axis] = end - start
        return editor.call(node, aten.reshape.default, operand, shape)
    if depth and _commutes_with_slice(node):
        if node.target is aten.permute.default:
            axis = arguments(node)[1][axis] % rank
        operand = _build_slice(editor, like, node.all_input_nodes[0], axis, start, end, depth)
        return editor.call(node, node.target, operand, *node.args[1:], **node.kwargs)
    return editor.trace(like, aten.slice.Tensor, node, axis, start, end)


def _extent_of(node: Node) -> tuple[int, range]:
    """Returns the axis of a ``slice`` or ``select``, and the indices that it keeps."""
    source, dim, *bounds = arguments(node)
    axis = dim % example(source).dim()
    indices = range(example(source).shape[axis])
    if node.target is aten.select.int:
        index = indices[bounds[0]]
        return axis, range(index, index + 1)
    return axis, indices[slice(*bounds)]


def _read_past_scatters(editor: Editor) -> None:
    """Lets a slice read the tensor from before a write to another part of it.

    Before:  y = slice_scatter(x, boxes, 1, 0, 4); y[:, 4:]
    After:   x[:, 4:]
    """
    for node in editor.graph.nodes:
        if node.target not in _SLICES or not is_selected(node):
            continue
        axis, kept = _extent_of(node)
        while (write := node.all_input_nodes[0]).target is aten.slice_scatter.default:
            base, _, dim, *bounds = arguments(write)
            written = range(example(base).shape[dim])[slice(*bounds)]
            if dim % example(base).dim() != axis or not set(kept).isdisjoint(written):
                break
            node.update_arg(0, base)


def hoist_slices(editor: Editor) -> None:
    """Moves slices above a concat, through any permutations and unary functions in between.

    Before:  y = sigmoid(cat([a, b])); y[:len(a)]; y[len(a):]
    After:   sigmoid(a); sigmoid(b)

    A concat has one scale, which would cost the operand with the smaller range its precision.
    """
    _read_past_scatters(editor)
    for source in [node for node in editor.graph.nodes if _is_sliced_concat(node)]:
        for user in [user for user in source.users if is_selected(user)]:
            axis, kept = _extent_of(user)
            if not kept or kept.step != 1:
                continue
            with editor.graph.inserting_before(user):
                part = _build_slice(
                    editor, user, source, axis, kept.start, kept.stop, _MAX_NESTED_CONCATS
                )
                if user.target is aten.select.int:
                    part = editor.call(user, aten.squeeze.dim, part, axis)
            editor.replace(user, part)
    editor.remove_dead_nodes()
