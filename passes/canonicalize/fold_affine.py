"""Folds constant scales and shifts, batch norm among them, into the weights next to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_selected
from torch_ethosu.passes.fx.nodes import arguments, aten, dtype_of, example

_CONVOLUTIONS = {
    getattr(conv, form)
    for conv in (aten.conv1d, aten.conv2d, aten.conv3d)
    for form in ("default", "padding")
}
_BATCH_NORMS = (aten.batch_norm.default, aten._native_batch_norm_legit_no_training.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
_MOST_UNEVEN_GAIN = 4.0
_OUTLYING_GAIN = (1.8, 16.0)  # times the median; beyond that, the weights would lose too much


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


def _batch_norm(editor: Editor, call: Node, source: Node) -> _Affine | None:
    given = arguments(call)
    training, eps = (given[5], given[7]) if call.target is _BATCH_NORMS[0] else (False, given[6])
    weight, bias, mean, variance = (each and editor.value(each) for each in given[1:5])
    if training:
        return None
    gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - mean * gain
    shape = (-1, *[1] * (example(source).dim() - 2))
    return _Affine(source, gain.reshape(shape), offset.reshape(shape))


def _arithmetic(editor: Editor, call: Node, source: Node) -> _Affine | None:
    op: Any = call.target
    if op is aten.div.Tensor and call.args[0] is not source:
        return None
    zero, one = (torch.full((), number, device=example(source).device) for number in (0.0, 1.0))

    def at(x: Tensor, with_constant: bool = True) -> Tensor:
        args = torch.fx.node.map_arg(call.args, lambda n: x if n is source else editor.value(n))
        return op(*(a if with_constant or a is x else zero for a in args), **call.kwargs).float()

    scales = op in (aten.mul.Tensor, aten.div.Tensor)
    return _Affine(source, at(one, scales), zero if scales else at(zero))


def _affine(editor: Editor, node: Node) -> _Affine | None:
    inner = node.all_input_nodes[0] if node.all_input_nodes else node
    call = inner if inner.target is _BATCH_NORMS[1] and node.args[1:] == (0,) else node
    varying = [n for n in call.all_input_nodes if editor.value(n) is None]
    if not is_selected(node) or call.target not in _ARITHMETIC + _BATCH_NORMS or len(varying) != 1:
        return None
    (source,) = varying
    real = dtype_of(source) is dtype_of(node) is torch.float32
    real = real and not example(source).is_meta
    if not real or example(source).shape != example(node).shape or call.args.count(source) != 1:
        return None
    return (_arithmetic if call.target in _ARITHMETIC else _batch_norm)(editor, call, source)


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


def _with_input_folded(editor: Editor, user: Node, node: Node, affine: _Affine) -> _Layer | None:
    """A reader of ``node`` with the weights that let it read the affine's source instead."""
    layer = _layer(editor, user)
    if not layer or user.meta[CONFIG] != node.meta[CONFIG]:
        return None
    _, padding, _, groups = arguments(user)[3:] or (None, [0], None, 1)
    channels = layer.weight.shape[1] * groups
    gain, offset = (_per_channel(each, layer.axis, channels) for each in affine[1:])
    if groups > 1 or gain is None or offset is None:
        return None
    if offset.any() and padding != "valid" and any(padding):  # zero padding is not shifted
        return None
    shape = (-1, *[1] * (layer.weight.dim() - 2))
    shift = (layer.weight * offset.reshape(shape)).flatten(1).sum(1)
    return layer._replace(weight=layer.weight * gain.reshape(shape), bias=layer.bias + shift)


def _fold_into_readers(editor: Editor, node: Node, affine: _Affine) -> bool:
    """A norm's scale and shift. True if no reader is left that needs them applied.

    Even gains are folded to save a pass, if all readers take them. A few large gains would set
    the range of an int8 input, so they are folded into any reader that can take them. Small gains
    are left, since they are often there to tame a large channel.
    """
    gain = affine.gain.abs()
    layers = [
        each for user in node.users if (each := _with_input_folded(editor, user, node, affine))
    ]
    everyone = len(layers) == len(node.users)
    even = (
        gain.max() <= _MOST_UNEVEN_GAIN * gain.min() and affine.offset.abs().max() <= 4 * gain.max()
    )
    if not (
        (even and everyone) or _OUTLYING_GAIN[0] < gain.max() / gain.median() < _OUTLYING_GAIN[1]
    ):
        return False
    for layer in layers:
        _set(editor, layer, affine.source, layer.weight, layer.bias)
    return everyone


def _fold_norm(editor: Editor, node: Node) -> None:
    x, shape, *rest = arguments(node)
    count = 2 if node.target is aten.layer_norm.default else 1
    weight, bias, *_ = [each and editor.value(each) for each in rest[:count]] + [None]
    if weight is None or len(shape) > 1 or (bias is None and any(rest[1:count])):
        return
    with editor.graph.inserting_before(node):
        bare = editor.call(node, node.target, x, shape, *[None] * count, *rest[count:])
    affine = _Affine(bare, weight, weight.new_zeros(()) if bias is None else bias)
    if not _fold_into_readers(editor, node, affine) and bare.users:
        _spell_out(editor, node, affine)


def _spell_out(editor: Editor, node: Node, affine: _Affine) -> None:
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
            # While any batch norm is left, convert_pt2e spends many seconds looking for QAT's.
            if not folded and node.target not in _ARITHMETIC:
                _spell_out(editor, node, affine)
    editor.sweep()
