"""Gives a residual stream a mean of zero through its weights, so that its layer norms need none."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx.nodes import arguments, aten, example

_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default)
#: Weights with more zeros than this were pruned, and centring would cost their compression.
_MAX_ZERO_SHARE = 0.1
#: Centring spreads a huge weight over all channels. Their ranges may grow by this factor at most.
_MAX_GROWTH = 2.0


def _operands(node: Node) -> list[Node]:
    """Returns the operands whose values a sum or a data movement passes on."""
    operands = node.all_input_nodes
    return operands if node.target in (*_SUMS, aten.cat.default) else operands[:1]


def _operand_axis(node: Node, axis: int) -> int | None:
    """Returns the axis of the operands that becomes ``axis``. Both count from the end.

    Returns None unless operands with a mean of zero along it give a result with a mean of zero.
    """
    op: Any = node.target
    if node.op != "call_function" or not isinstance(example(node), Tensor):
        return None
    shape = example(node).shape
    rank = len(shape)
    if op in _SUMS:
        shapes = [example(x).shape if isinstance(x, Node) else () for x in node.args[:2]]
        return axis if all(len(x) >= -axis and x[axis] == shape[axis] for x in shapes) else None
    if op is aten.mul.Tensor:
        return None if isinstance(node.args[1], Node) else axis
    if op in (aten.clone.default, aten.expand.default):
        before = example(node.all_input_nodes[0]).shape
        return axis if len(before) >= -axis and before[axis] == shape[axis] else None
    if op in (aten.cat.default, aten.slice.Tensor):
        return axis if arguments(node)[1] % rank - rank != axis else None
    if op is aten.select.int:
        return axis if arguments(node)[1] % (rank + 1) - (rank + 1) < axis else axis - 1
    if op is aten.permute.default:
        return int(arguments(node)[1][axis] % rank - rank)
    if op is aten.reshape.default:
        before, after = example(node.all_input_nodes[0]).shape, math.prod(shape[axis:])
        same = (a for a in range(-len(before), 0) if math.prod(before[a:]) == after)
        return next((a for a in same if before[a] == shape[axis]), None)
    return None


def _centred_operands(editor: Editor, node: Node, axis: int) -> dict[int, Tensor] | None:
    """Returns the constants, by position, with which a layer's result has a mean of zero."""
    if not is_selected(node):
        return None
    if node.target is aten.embedding.default and axis == -1:
        positions, mean_axis = [0], -1
    elif node.target is aten.linear.default and axis == -1:
        positions, mean_axis = [1, 2], 0
    elif node.target in _CONVOLUTIONS and arguments(node)[6] == 1:
        positions, mean_axis = [1, 2], 0
        if axis != 1 - example(arguments(node)[1]).dim():
            return None
    else:
        return None
    centred = {}
    for position in positions:
        if (operand := arguments(node)[position]) is None:
            continue
        value = editor.value(operand)
        # A table that another layer also reads would be stored twice.
        if value is None or (value.dim() > 1 and len(operand.users) > 1):
            return None
        if value.dim() > 1 and (value == 0).float().mean() > _MAX_ZERO_SHARE:
            return None
        centred[position] = value - value.mean(mean_axis, keepdim=True)
        if value.dim() > 1 and _typical_range(centred[position]) > _MAX_GROWTH * _typical_range(
            value
        ):
            return None
    return centred


def _typical_range(weight: Tensor) -> float:
    return float(weight.flatten(1).abs().amax(1).median())


class _Stream:
    """The values that sums and data movement connect to a layer norm's input."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.axes: dict[Node, int] = {}
        self.norms: list[Node] = []
        #: Each node that reads a constant, that constant, and its centred value.
        self.constants: list[tuple[Node, Node, Tensor]] = []

    def _follow_operands(self, node: Node, axis: int) -> list[tuple[Node, int]] | None:
        if (centred := _centred_operands(self.editor, node, axis)) is not None:
            self.constants += [(node, arguments(node)[at], x) for at, x in centred.items()]
            return []
        if (inner := _operand_axis(node, axis)) is None:
            return None
        found = []
        for operand in _operands(node):
            value = self.editor.value(operand)
            if value is None:
                found.append((operand, inner))
            elif value.is_floating_point() and value.isfinite().all():
                self.constants.append((node, operand, value - value.mean(inner, keepdim=True)))
            else:
                return None
        return found

    def _follow_readers(self, node: Node, axis: int) -> list[tuple[Node, int]] | None:
        found = []
        for user in node.users:
            if user.target is aten.layer_norm.default:
                x, shape, *others = arguments(user)
                if x is not node or len(shape) > 1 or axis != -1 or node in others:
                    return None
                self.norms.append(user)
                continue
            rank = example(user).dim() if isinstance(user.meta.get("val"), Tensor) else 0
            outer = next((a for a in range(-rank, 0) if _operand_axis(user, a) == axis), None)
            if outer is None:
                return None
            found.append((user, outer))
        return found

    def collect(self, start: Node) -> bool:
        """Returns whether only weights and constants write the stream, and only norms read it."""
        waiting = [(start, -1)]
        while waiting:
            node, axis = waiting.pop()
            if node in self.axes:
                if self.axes[node] != axis:
                    return False
                continue
            self.axes[node] = axis
            before, after = self._follow_operands(node, axis), self._follow_readers(node, axis)
            if before is None or after is None:
                return False
            waiting += before + after
        return True


def _is_rms_norm_if_centred(norm: Node) -> bool:
    """An RMS norm has no bias, and adding it afterwards would cost a pass and a rounding."""
    return is_selected(norm) and arguments(norm)[3] is None


def centre_residual_streams(editor: Editor) -> None:
    """Subtracts the mean over channels from all that writes a pre-norm model's residual stream.

    Before:  layer_norm(linear(a, w, b) + linear(c, v))
    After:   rms_norm(linear(a, w - mean(w, 0), b - mean(b)) + linear(c, v - mean(v, 0)))

    A layer norm ignores its input's mean, so the model's results stay the same if nothing else
    reads the stream. Under QAT nothing changes, since training would move the means again.
    """
    if editor.is_qat:
        return
    seen: set[Node] = set()
    for node in editor.graph.find_nodes(op="call_function", target=aten.layer_norm.default):
        if node in seen:
            continue
        stream = _Stream(editor)
        can_be_centred = stream.collect(arguments(node)[0])
        seen.update(stream.norms)
        norms = list(filter(_is_rms_norm_if_centred, stream.norms))
        if not (can_be_centred and norms):
            continue
        for reader, old, value in stream.constants:
            with editor.graph.inserting_before(reader):
                reader.replace_input_with(old, editor.constant(value))
        for norm in norms:
            x, shape, weight, _, eps, *_ = arguments(norm)
            with editor.graph.inserting_before(norm):
                editor.replace(
                    norm, editor.call(norm, aten.rms_norm.default, x, shape, weight, eps)
                )
    editor.remove_dead_nodes()
