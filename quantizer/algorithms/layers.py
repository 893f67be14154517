"""Finds the layers with quantized constant weights, and reads and writes those as matrices."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import DEQUANTIZERS, QUANTIZE, QUANTIZERS, arguments, aten
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    float_value,
    set_qparams,
    varying_nodes,
)

_CONVOLUTIONS = {
    getattr(conv, overload)
    for conv in (aten.conv1d, aten.conv2d, aten.conv3d)
    for overload in ("default", "padding")
}
#: For each operator, the positions of its input, its weight and its bias.
_POSITIONS: dict[object, tuple[int, int, int | None]] = {
    **dict.fromkeys([*_CONVOLUTIONS, aten.linear.default], (0, 1, 2)),
    aten.mm.default: (0, 1, None),
    aten.addmm.default: (1, 2, 0),
}
_SMALLEST_SCALE = 2.0**-32


def _each_axis(numbers: int | list[int], rank: int) -> list[int]:
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * (rank // len(numbers))


@dataclass(eq=False)
class Layer:
    """One call of a convolution or linear layer. Its weight reads as [outputs, inputs, *kernel]."""

    node: Node
    #: The quantize node of its weight.
    quantize: Node
    #: The largest magnitude of a quantized weight.
    limit: int

    def _operand(self, which: int) -> Node | None:
        position = _POSITIONS[self.node.target][which]
        return None if position is None else arguments(self.node)[position]

    @property
    def input(self) -> Node:
        return self.node.args[_POSITIONS[self.node.target][0]]  # type: ignore[return-value]

    @property
    def is_transposed(self) -> bool:
        return self.node.target in (aten.mm.default, aten.addmm.default)

    @property
    def is_per_channel(self) -> bool:
        return self.quantize.target is not QUANTIZE

    @functools.cached_property
    def groups(self) -> int:
        return arguments(self.node)[6] if self.node.target in _CONVOLUTIONS else 1

    @functools.cached_property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[1] == 1

    @functools.cached_property
    def axis(self) -> int:
        """The channel axis of its input and its output, counted from the end."""
        return 1 - self.weight.dim()

    @property
    def weight(self) -> Tensor:
        """The float model's weight."""
        weight = float_value(self.quantize.all_input_nodes[0]).detach()
        return weight.T if self.is_transposed else weight

    @property
    def bias(self) -> Tensor | None:
        """The float model's bias, or None if the operator cannot have one."""
        node = self._operand(2)
        return None if node is None else float_value(node).detach()

    def padding(self) -> list[tuple[int, int]]:
        """Returns the zeros before and after each spatial axis."""
        if self.node.target not in _CONVOLUTIONS:
            return []
        kernel, (_, padding, dilation) = self.weight.shape[2:], arguments(self.node)[3:6]
        if padding == "same":
            spacings = _each_axis(dilation, len(kernel))
            totals = [(k - 1) * d for k, d in zip(kernel, spacings, strict=True)]
            return [(total // 2, total - total // 2) for total in totals]
        return [(p, p) for p in _each_axis(0 if padding == "valid" else padding, len(kernel))]

    def patches(self, x: Tensor, positions: Tensor) -> Tensor:
        """Returns the inputs behind some output positions, as [positions, channels * taps]."""
        if self.node.target not in _CONVOLUTIONS:
            return x.reshape(-1, x.shape[-1])[positions]
        kernel, (stride, _, dilation) = self.weight.shape[2:], arguments(self.node)[3:6]
        rank = len(kernel)
        x = x.reshape(-1, *x.shape[-rank - 1 :])
        pads = [size for pair in reversed(self.padding()) for size in pair]
        x = F.pad(x, pads) if any(pads) else x
        # Offsets into one channel: of each window's first element, and of its taps from there.
        starts, taps, size = torch.zeros_like(positions), torch.zeros(1, dtype=torch.int64), 1
        axes = zip(
            x.shape[2:], kernel, _each_axis(stride, rank), _each_axis(dilation, rank), strict=True
        )
        for length, count, step, spacing in reversed(list(axes)):
            windows = (length - (count - 1) * spacing - 1) // step + 1
            starts += positions % windows * (step * size)
            taps = (torch.arange(count)[:, None] * (spacing * size) + taps).flatten()
            positions, size = positions // windows, size * length
        offsets = (starts[:, None] + taps).flatten()
        channels = x.shape[1]
        if len(x) == 1:
            found = x.reshape(channels, size).index_select(1, offsets)
        else:
            offsets += (positions * size).repeat_interleave(len(taps))
            found = x.transpose(0, 1).reshape(channels, -1).index_select(1, offsets)
        return found.reshape(channels, len(starts), -1).transpose(0, 1).flatten(1)

    def finest_scales(self, weight: Tensor) -> Tensor:
        """Returns the smallest scale for each output channel at which no weight is clipped."""
        largest = weight.abs().flatten(1).amax(1)
        largest = largest if self.is_per_channel else largest.max().expand(len(weight))
        return (largest / self.limit).clamp_min(_SMALLEST_SCALE)

    def _store(
        self, model: Converted, scales: Tensor, weights: list[Tensor], biases: list[Tensor]
    ) -> None:
        """Stores the scales, and the value to compile and the float value of weight and bias."""
        weight_node, scale = self.quantize.all_input_nodes[0], self.quantize.args[1]
        model.set_constant(weight_node, *(w.T if self.is_transposed else w for w in weights))
        if isinstance(scale, Node):
            model.set_constant(scale, scales.to(nodes.attribute(scale).dtype).contiguous())
        else:
            set_qparams(self.quantize, (float(scales[0]), *self.quantize.args[2:]))
        if (bias_node := self._operand(2)) is not None:
            model.set_constant(bias_node, *biases)

    def set_rounded(
        self, model: Converted, quantized: Tensor, scales: Tensor, correction: Tensor | float = 0.0
    ) -> None:
        """Sets the quantized weights, as [outputs, -1], and what is added to the float bias."""
        weight, bias = self.weight, self.bias
        rounded = (quantized * scales[:, None]).reshape(weight.shape)
        self._store(
            model, scales, [rounded, weight], [] if bias is None else [bias + correction, bias]
        )

    def set_float(self, model: Converted, weight: Tensor, bias: Tensor | None) -> None:
        """Replaces the float weight and bias. The weight is rounded to nearest when compiled."""
        self._store(model, self.finest_scales(weight), [weight], [] if bias is None else [bias])


def _is_own_constant(node: object, varying: set[Node]) -> bool:
    is_constant = isinstance(node, Node) and node.op == "get_attr" and node not in varying
    return is_constant and len(node.users) == 1  # type: ignore[attr-defined]


def _match(node: Node, varying: set[Node], weight_bits: int) -> Layer | None:
    """Returns the node as a layer if it has symmetric weights that no other node reads."""
    if node.target not in _POSITIONS or node not in varying:
        return None
    if nodes.required_bits(node):  # the weights of a Fourier transform come in two exact terms
        return None
    args, (_, weight_at, bias_at) = arguments(node), _POSITIONS[node.target]
    dequantize, bias = args[weight_at], None if bias_at is None else args[bias_at]
    if dequantize.target not in DEQUANTIZERS or len(dequantize.users) > 1:
        return None
    quantize = dequantize.args[0]
    if quantize.target not in QUANTIZERS or len(quantize.users) > 1:
        return None
    source, _, zero_point, *axis, low, high, _ = quantize.args
    if not _is_own_constant(source, varying) or not (
        bias is None or _is_own_constant(bias, varying)
    ):
        return None
    if nodes.attribute(source).dim() < 2 or not nodes.attribute(source).numel():
        return None
    layer = Layer(node, quantize, min(-low, high))
    is_symmetric = not (nodes.attribute(zero_point).any() if axis else zero_point)
    if not is_symmetric or layer.limit < 1 or axis not in ([], [int(layer.is_transposed)]):
        return None
    if bias is not None and nodes.attribute(bias).shape != layer.weight.shape[:1]:
        return None
    if layer.is_transposed and node.kwargs:  # alpha or beta
        return None
    if not layer.is_depthwise:  # those weights are few and sensitive
        layer.limit = min(layer.limit, 2 ** (weight_bits - 1) - 1)
    return layer


def find_layers(model: Converted, weight_bits: int = 8) -> list[list[Layer]]:
    """Returns the layers, grouped by their weights, and gives each a bias if it can have one.

    The calls in a group, such as the steps of an RNN, must keep equal weights to share flash.
    """
    varying = varying_nodes(model.module)
    groups: list[list[Layer]] = []
    similar: dict[object, list[list[Layer]]] = {}
    for node in list(model.graph.nodes):
        if (layer := _match(node, varying, weight_bits)) is None:
            continue
        weight = layer.weight
        if layer.bias is None and not layer.is_transposed:
            args = arguments(node)
            args[2] = model.add_constant(weight.new_zeros(len(weight)), node)
            node.args, node.kwargs = tuple(args), {}
        key = (node.target, weight.shape, layer.groups, layer.limit, float(weight[0].sum()))
        candidates = similar.setdefault((*key, layer.is_per_channel), [])
        group = next((each for each in candidates if torch.equal(each[0].weight, weight)), None)
        if group is None:
            candidates.append(group := [])
            groups.append(group)
        group.append(layer)
    return groups


def positions_of(layer: Layer) -> int:
    """Returns how many times one call applies the layer's matrix."""
    return math.prod(nodes.example(layer.node).shape) // len(layer.weight)
