"""Folds constant scales and shifts, batch norm among them, into the weights next to them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_selected
from torch_ethosu.passes.fx.nodes import arguments, aten, dtype_of, example

_LAYERS = {aten.linear.default} | {
    getattr(conv, overload)
    for conv in (aten.conv1d, aten.conv2d, aten.conv3d)
    for overload in ("default", "padding")
}
_TUPLE_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
BATCH_NORMS = (aten.batch_norm.default, _TUPLE_BATCH_NORM)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)
# Gains count as even if the largest is within this factor of the smallest, and no offset is more
# than this many times the largest gain.
_MAX_EVEN_GAIN_RATIO, _MAX_EVEN_OFFSET = 4.0, 4.0
# A gain is an outlier between these multiples of the median. Above, the weights lose too much.
_MIN_OUTLIER_GAIN, _MAX_OUTLIER_GAIN = 1.8, 16.0


class _Layer(NamedTuple):
    """A convolution or linear layer with constant weights."""

    node: Node
    weight: Tensor
    bias: Tensor
    #: The channel axis of its input and output, counted from the end.
    axis: int


class _Affine(NamedTuple):
    """``source * gain + offset``, with the constants broadcast from the right."""

    source: Node
    gain: Tensor
    offset: Tensor


def _values(editor: Editor, operands: list[Node | None]) -> list[Any]:
    """Returns the value of each operand, or None for one that is absent or not constant."""
    return [None if x is None else editor.value(x) for x in operands]


def _match_layer(editor: Editor, node: Node) -> _Layer | None:
    if not is_selected(node) or node.target not in _LAYERS:
        return None
    weight_node, bias_node = arguments(node)[1:3]
    weight, bias = _values(editor, [weight_node, bias_node])
    if weight is None or (bias is None and bias_node is not None):
        return None
    if bias is None:
        bias = weight.new_zeros(len(weight))
    return _Layer(node, weight, bias, 1 - weight.dim())


def _batch_norm_as_affine(editor: Editor, call: Node, source: Node) -> _Affine | None:
    args = arguments(call)
    training, eps = (False, args[6]) if call.target is _TUPLE_BATCH_NORM else (args[5], args[7])
    if training:
        return None
    weight, bias, mean, variance = _values(editor, args[1:5])
    gain = (variance + eps).rsqrt() * (1 if weight is None else weight)
    offset = (0 if bias is None else bias) - mean * gain
    shape = (-1, *[1] * (example(source).dim() - 2))
    return _Affine(source, gain.reshape(shape), offset.reshape(shape))


def _arithmetic_as_affine(editor: Editor, call: Node, source: Node) -> _Affine | None:
    """Finds the gain and offset by evaluating the call, which covers ``alpha`` and either order."""
    op: Any = call.target
    if op is aten.div.Tensor and call.args[0] is not source:
        return None
    zero, one = (torch.full((), number, device=example(source).device) for number in (0.0, 1.0))

    def evaluate(x: Tensor) -> Tensor:
        args = torch.fx.node.map_arg(call.args, lambda n: x if n is source else editor.value(n))
        return op(*args, **call.kwargs).float()

    if op in (aten.mul.Tensor, aten.div.Tensor):
        return _Affine(source, evaluate(one), zero)
    without_constant = [one if argument is source else zero for argument in call.args]
    return _Affine(source, op(*without_constant, **call.kwargs).float(), evaluate(zero))


def _match_affine(editor: Editor, node: Node) -> _Affine | None:
    """Matches a batch norm, or arithmetic with a constant, that keeps its operand's shape."""
    call = node
    if node.args[1:] == (0,) and getattr(node.args[0], "target", None) is _TUPLE_BATCH_NORM:
        call = node.all_input_nodes[0]
    varying = [x for x in call.all_input_nodes if editor.value(x) is None]
    if not is_selected(node) or call.target not in _ARITHMETIC + BATCH_NORMS or len(varying) != 1:
        return None
    (source,) = varying
    if not (dtype_of(source) is dtype_of(node) is torch.float32) or example(source).is_meta:
        return None
    if example(source).shape != example(node).shape or call.args.count(source) != 1:
        return None
    if call.target in _ARITHMETIC:
        return _arithmetic_as_affine(editor, call, source)
    return _batch_norm_as_affine(editor, call, source)


def _per_channel(constant: Tensor, axis: int, channels: int) -> Tensor | None:
    """Returns one value per channel, or None if the constant varies elsewhere or is not finite."""
    varying_axes = [i - constant.dim() for i, size in enumerate(constant.shape) if size > 1]
    if varying_axes not in ([], [axis]) or not constant.isfinite().all():
        return None
    return constant.flatten().expand(channels)


def _set_operands(editor: Editor, node: Node, source: Node, weight: Tensor, bias: Tensor) -> None:
    with editor.graph.inserting_before(node):
        node.args = (source, editor.constant(weight), editor.constant(bias), *arguments(node)[3:])
        node.kwargs = {}


def _fold_into_producer(editor: Editor, node: Node, affine: _Affine) -> bool:
    """Rewrites ``layer(x, w, b) * g + o`` to ``layer(x, w * g, b * g + o)``, if it can."""
    layer = _match_layer(editor, affine.source)
    if not layer or len(layer.node.users) > 1 or layer.node.meta[CONFIG] != node.meta[CONFIG]:
        return False
    gain = _per_channel(affine.gain, layer.axis, len(layer.weight))
    offset = _per_channel(affine.offset, layer.axis, len(layer.weight))
    if gain is None or offset is None:
        return False
    weight = layer.weight * gain.reshape(-1, *[1] * (layer.weight.dim() - 1))
    bias = layer.bias * gain + offset
    _set_operands(editor, layer.node, layer.node.all_input_nodes[0], weight, bias)
    return editor.replace(node, layer.node)


def _with_input_folded(editor: Editor, user: Node, node: Node, affine: _Affine) -> _Layer | None:
    """Returns a reader of ``node`` with the weights that let it read the affine's source."""
    layer = _match_layer(editor, user)
    if not layer or user.meta[CONFIG] != node.meta[CONFIG]:
        return None
    padding, groups = [0], 1
    if user.target is not aten.linear.default:
        _, padding, _, groups = arguments(user)[3:]
    if groups > 1:
        return None
    gain = _per_channel(affine.gain, layer.axis, layer.weight.shape[1])
    offset = _per_channel(affine.offset, layer.axis, layer.weight.shape[1])
    if gain is None or offset is None:
        return None
    is_padded = padding != "valid" and any(padding)
    if is_padded and offset.any():  # the bias would shift the zero padding too
        return None
    shape = (-1, *[1] * (layer.weight.dim() - 2))
    shift = (layer.weight * offset.reshape(shape)).flatten(1).sum(1)
    return layer._replace(weight=layer.weight * gain.reshape(shape), bias=layer.bias + shift)


def _fold_into_readers(editor: Editor, node: Node, affine: _Affine) -> bool:
    """Rewrites ``layer(norm * g + o, w, b)`` to ``layer(norm, w * g, b + w @ o)`` where it helps.

    Returns whether every reader was rewritten. Even gains are folded to save an operator, if all
    readers take them. A few large gains would set the range of an int8 input, so they are folded
    into any reader that can take them. Small gains are left, since they are often there to reduce
    a channel with large values.
    """
    gain = affine.gain.abs()
    layers = [
        layer for user in node.users if (layer := _with_input_folded(editor, user, node, affine))
    ]
    all_readers = len(layers) == len(node.users)
    is_even = (
        gain.max() <= _MAX_EVEN_GAIN_RATIO * gain.min()
        and affine.offset.abs().max() <= _MAX_EVEN_OFFSET * gain.max()
    )
    has_outliers = _MIN_OUTLIER_GAIN < gain.max() / gain.median() < _MAX_OUTLIER_GAIN
    if not ((is_even and all_readers) or has_outliers):
        return False
    for layer in layers:
        _set_operands(editor, layer.node, affine.source, layer.weight, layer.bias)
    return all_readers


def _replace_with_mul_add(editor: Editor, node: Node, affine: _Affine) -> None:
    with editor.graph.inserting_before(node):
        scaled = editor.call(node, aten.mul.Tensor, affine.source, editor.constant(affine.gain))
        shifted = editor.call(node, aten.add.Tensor, scaled, editor.constant(affine.offset))
        editor.replace(node, shifted)


def _fold_norm_weights(editor: Editor, node: Node) -> None:
    """Folds the weight and bias of a layer norm, or the weight of an RMS norm, into its readers."""
    x, shape, *rest = arguments(node)
    count = 2 if node.target is aten.layer_norm.default else 1
    bias_node = rest[1] if count == 2 else None
    weight, bias = _values(editor, [rest[0], bias_node])
    if weight is None or len(shape) > 1 or (bias is None and bias_node is not None):
        return
    with editor.graph.inserting_before(node):
        unweighted = editor.call(node, node.target, x, shape, *[None] * count, *rest[count:])
    affine = _Affine(unweighted, weight, weight.new_zeros(()) if bias is None else bias)
    # If only some readers took the weights, the others share the new norm with them.
    if not _fold_into_readers(editor, node, affine) and unweighted.users:
        _replace_with_mul_add(editor, node, affine)


def fold_into_weights(editor: Editor) -> None:
    """Folds each constant scale and shift into the layer before it or, after a norm, behind it.

    Before:  batch_norm(conv(x, w, b))         linear(layer_norm(x, g, o), w, b)
    After:   conv(x, w * g, b * g + o)         linear(layer_norm(x), w * g, b + w @ o)

    A batch norm that cannot be folded becomes a multiplication and an addition. Under QAT nothing
    is folded, since the parameters are still to be trained.
    """
    if editor.is_qat:
        return
    for node in list(editor.graph.nodes):
        if node.target in _NORMS and is_selected(node):
            _fold_norm_weights(editor, node)
            continue
        affine = _match_affine(editor, node)
        if affine is None or _fold_into_producer(editor, node, affine):
            continue
        # Only after a norm: elsewhere, the scale may be what gives the tensor a sensible range.
        if affine.source.target in _NORMS and _fold_into_readers(editor, node, affine):
            continue
        # While any batch norm is left, convert_pt2e spends many seconds matching QAT's patterns.
        if node.target not in _ARITHMETIC:
            _replace_with_mul_add(editor, node, affine)
    editor.remove_dead_nodes()
