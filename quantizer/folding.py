"""Folds constant scales and shifts, batch norm among them, into the weights next to them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.legalize.nodes import arguments, aten, example
from torch_ethosu.quantizer.editor import CONFIG, Editor, is_selected

_CONVOLUTIONS = {
    getattr(conv, form)
    for conv in (aten.conv1d, aten.conv2d, aten.conv3d)
    for form in ("default", "padding")
}
_BATCH_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
# Folded into the next layer, uneven gains cost its weights precision, and large shifts its input.
_MOST_UNEVEN_GAIN = 4.0


class _Layer(NamedTuple):
    node: Node
    weight: Tensor
    bias: Tensor
    axis: int  # of the channels in its input and output, from the end


class _Affine(NamedTuple):
    """``source * gain + offset``, with the constants broadcast from the right."""

    source: Node
    gain: Tensor
    offset: Tensor


def _layer(editor: Editor, node: Node) -> _Layer | None:
    if not is_selected(node) or not (
        node.target is aten.linear.default or node.target in _CONVOLUTIONS
    ):
        return None
    weight, bias = (each and editor.value(each) for each in arguments(node)[1:3])
    if weight is None or (bias is None and arguments(node)[2]):
        return None
    return _Layer(
        node, weight, weight.new_zeros(len(weight)) if bias is None else bias, 1 - weight.dim()
    )


def _affine(editor: Editor, node: Node) -> _Affine | None:
    inner = node.all_input_nodes[0] if node.all_input_nodes else node
    call = inner if inner.target is _BATCH_NORMS[1] and node.args[1:] == (0,) else node
    varying = [n for n in call.all_input_nodes if editor.value(n) is None]
    if not is_selected(node) or len(varying) != 1 or not isinstance(node.meta.get("val"), Tensor):
        return None
    source, op = varying[0], call.target
    like = example(source)
    if not isinstance(like, Tensor) or (like.shape, like.dtype) != (
        example(node).shape,
        torch.float32,
    ):
        return None
    if op not in _ARITHMETIC + _BATCH_NORMS or call.args.count(source) != 1:
        return None
    zero, one = (torch.full((), number, device=like.device) for number in (0.0, 1.0))
    if op in _BATCH_NORMS:
        weight, bias, mean, variance = (each and editor.value(each) for each in call.args[1:5])  # type: ignore[arg-type]
        if op is aten.batch_norm.default and call.args[5]:
            return None
        gain = (one if weight is None else weight) * (
            variance + call.args[7 if call is node else 6]
        ).rsqrt()  # type: ignore[operator]
        offset = (zero if bias is None else bias) - mean * gain  # type: ignore[operator]
        return _Affine(
            source, *(each.reshape(-1, *[1] * (like.dim() - 2)) for each in (gain, offset))
        )
    if op is aten.div.Tensor and call.args[0] is not source:
        return None

    def at(x: Tensor, constants: bool = True) -> Tensor:
        args = torch.fx.node.map_arg(call.args, lambda n: x if n is source else editor.value(n))
        return op(*(a if constants or a is x else zero for a in args), **call.kwargs).float()  # type: ignore[operator]

    scales = op in (aten.mul.Tensor, aten.div.Tensor)
    return _Affine(source, at(one, scales), zero if scales else at(zero))


def _per_channel(constant: Tensor, axis: int, channels: int) -> Tensor | None:
    varies = [index - constant.dim() for index, size in enumerate(constant.shape) if size > 1]
    return (
        constant.flatten().expand(channels)
        if varies in ([], [axis]) and constant.isfinite().all()
        else None
    )


def _set(editor: Editor, layer: _Layer, source: Node, weight: Tensor, bias: Tensor) -> None:
    with editor.graph.inserting_before(layer.node):
        rest = arguments(layer.node)[3:]
        layer.node.args = (source, editor.constant(weight), editor.constant(bias), *rest)
        layer.node.kwargs = {}


def _fold_into_producer(editor: Editor, node: Node, affine: _Affine) -> bool:
    layer = _layer(editor, affine.source)
    if not layer or len(layer.node.users) > 1 or layer.node.meta[CONFIG] != node.meta[CONFIG]:
        return False
    gain, offset = (_per_channel(each, layer.axis, len(layer.weight)) for each in affine[1:])
    if gain is None or offset is None:
        return False
    weight = layer.weight * gain.reshape(-1, *[1] * (layer.weight.dim() - 1))
    _set(editor, layer, layer.node.all_input_nodes[0], weight, layer.bias * gain + offset)
    return editor.replace(node, layer.node)


def _fold_into_readers(editor: Editor, node: Node, affine: _Affine) -> bool:
    """Only if every reader takes it. Zero padding is not shifted, so a padded one takes no offset."""
    changes = []
    for user in node.users:
        layer = _layer(editor, user)
        if not layer or user.meta[CONFIG] != node.meta[CONFIG]:
            return False
        _, padding, _, groups = arguments(user)[3:] or (None, [0], None, 1)
        gain, offset = (
            _per_channel(each, layer.axis, layer.weight.shape[1]) if groups == 1 else None
            for each in affine[1:]
        )
        if gain is None or offset is None or (offset.any() and padding != "valid" and any(padding)):
            return False
        if (
            gain.abs().max() > _MOST_UNEVEN_GAIN * gain.abs().min()
            or (offset.abs() > 4 * gain.abs()).any()
        ):
            return False
        shape = (-1, *[1] * (layer.weight.dim() - 2))
        shift = (layer.weight * offset.reshape(shape)).flatten(1).sum(1)
        changes.append(
            (layer, affine.source, layer.weight * gain.reshape(shape), layer.bias + shift)
        )
    for change in changes:
        _set(editor, *change)
    return True


def _fold_norm(editor: Editor, node: Node) -> None:
    x, shape, *rest = arguments(node)
    count = 2 if node.target is aten.layer_norm.default else 1
    weight, bias, *_ = [each and editor.value(each) for each in rest[:count]] + [None]
    if weight is None or len(shape) > 1 or (bias is None and any(rest[1:count])):
        return
    if _fold_into_readers(
        editor, node, _Affine(node, weight, weight.new_zeros(()) if bias is None else bias)
    ):
        node.args, node.kwargs = (x, shape, *[None] * count, *rest[count:]), {}


def _spell_out(editor: Editor, node: Node, affine: _Affine) -> None:
    """While any batch norm is left, ``convert_pt2e`` spends many seconds looking for QAT's."""
    with editor.graph.inserting_before(node):
        scaled = editor.call(node, aten.mul.Tensor, affine.source, editor.constant(affine.gain))
        editor.replace(
            node, editor.call(node, aten.add.Tensor, scaled, editor.constant(affine.offset))
        )


def fold_into_weights(editor: Editor) -> None:
    if editor.trainable:
        return
    for node in list(editor.graph.nodes):
        if node.target in _NORMS and is_selected(node):
            _fold_norm(editor, node)
        elif (affine := _affine(editor, node)) and not _fold_into_producer(editor, node, affine):
            # Other scales and shifts may be what gives a tensor a sensible range.
            folded = affine.source.target in _NORMS and _fold_into_readers(editor, node, affine)
            if not folded and node.target not in _ARITHMETIC:
                _spell_out(editor, node, affine)
    editor.sweep()
