"""Gives the CPU's convolutions and linear layers the form that ExecuTorch's Cortex-M passes take.

Those passes run after partitioning, if the user applies them, and make a CMSIS-NN kernel of::

    dequantize(x: int8, channels-last), dequantize(weight: int8), dequantize(bias: int32)
        -> convolution [-> clamp] -> quantize(int8)

They look only at nodes that are marked as quantized. Without the passes, the same graph runs on
ExecuTorch's portable kernels. A linear layer becomes a 1x1 convolution for that reason:
``aten.linear`` has no portable kernel, and its CMSIS-NN kernel takes no per-channel scales.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.transforms.utils import (
    create_constant_placeholder,
    delete_constant_placeholder,
)
from executorch.exir import EdgeCompileConfig, to_edge
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, Node

from torch_ethosu._support import compat
from torch_ethosu.backends.delegate.cpu_layouts import has_channels_last
from torch_ethosu.backends.delegate.plan import Plan
from torch_ethosu.passes.fx import edit, nodes
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, DEQUANTIZE_CHANNELS, QUANTIZE, Constants, aten
from torch_ethosu.passes.fx.programs import constants_of, editable
from torch_ethosu.passes.ir.refusal import Reason, Refusal
from torch_ethosu.passes.legalize.registry import Role, role_of

#: The entry of ``node.meta["custom"]`` that the Cortex-M passes look for.
_MARK = {"_arm_annotation_info": {"quantized": True}}
#: The key of ``node.meta["custom"]`` by which an edge node is traced to its ATen node.
_NAME = "torch_ethosu_name"
_TRANSPOSED = (aten.conv_transpose1d.default, aten.conv_transpose2d.input)
_LAYERS = (
    *(aten.linear.default, aten.conv1d.default, aten.conv2d.default),
    *(aten.conv1d.padding, aten.conv2d.padding, *_TRANSPOSED),
)
_CLAMPS = (aten.relu.default, aten.hardtanh.default, aten.clamp.default)
_Planning = Callable[[Graph, Constants], Plan]


@dataclass(frozen=True)
class _Layer:
    """A quantized call that CMSIS-NN can run, with the values of its 2D convolution."""

    call: Node
    clamp: Node | None
    quantize: Node
    #: The dequantize node that the input comes from, and the data movement after it.
    source: Node
    movement: list[Node]
    weight: Tensor
    weight_scales: Tensor
    bias: Tensor | None
    #: The arguments of ``aten.convolution`` after the bias.
    geometry: tuple[Any, ...]


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def _as_image(shape: Sequence[int], call: Node) -> tuple[int, ...]:
    """Returns the NCHW shape for an input or a result of this call."""
    if call.target is aten.linear.default:
        return math.prod(shape[:-1]), shape[-1], 1, 1
    spatial = len(_shape(call.args[1])) - 2  # type: ignore[arg-type]
    channels, sizes = shape[-spatial - 1], shape[-spatial:]
    return math.prod(shape[: -spatial - 1]), channels, *(1, *sizes)[-2:]


def _geometry(call: Node, kernel: Sequence[int]) -> tuple[Any, ...] | None:
    """Returns a call's stride, padding and so on in two dimensions, if CMSIS-NN supports them."""
    if call.target is aten.linear.default:
        return [1, 1], [0, 0], [1, 1], False, [0, 0], 1

    def pair(given: Any, neutral: int) -> list[int]:
        values = [given] if isinstance(given, int) else list(given)
        return [neutral, *values * (len(kernel) // len(values))][-2:]

    if call.target in _TRANSPOSED:
        stride, padding, output_padding, groups, dilation = nodes.arguments(call)[3:]
        if any(pair(output_padding, 0)) or groups != 1 or pair(dilation, 1) != [1, 1]:
            return None
        return pair(stride, 1), pair(padding, 0), [1, 1], True, [0, 0], 1
    stride, padding, dilation, groups = nodes.arguments(call)[3:]
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(pair(dilation, 1), pair(kernel, 1), strict=True)]
        if any(total % 2 for total in totals):
            return None
        padding = [total // 2 for total in totals][-len(kernel) :]
    padding = 0 if padding == "valid" else padding
    return pair(stride, 1), pair(padding, 0), pair(dilation, 1), False, [0, 0], groups


def _stored(node: Node, constants: Constants) -> tuple[Tensor, Tensor] | None:
    """Returns the values and the scales of a dequantized constant with no zero point."""
    if node.target not in nodes.DEQUANTIZERS:
        return None
    parts = [constants(x) if isinstance(x, Node) else torch.tensor([x]) for x in node.args[:3]]
    values, scales, zero_points = parts
    if values is None or scales is None or zero_points is None or zero_points.any():
        return None
    return values, scales.double()


def _real_values(node: Node, constants: Constants) -> Tensor | None:
    """Returns the values of a one-dimensional constant, which another quantizer may quantize."""
    stored = _stored(node, constants)
    return stored[0] * stored[1] if stored else constants(node)


def _is_int8(node: Node | None, op: Any) -> bool:
    return node is not None and node.target is op and node.args[5] is torch.int8


def _only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _match(call: Node, constants: Constants) -> _Layer | None:
    """Returns the layer that a call is the middle of, if CMSIS-NN can run it."""
    if call.target not in _LAYERS or nodes.dtype_of(call) is not torch.float32:
        return None
    source, weight, bias = nodes.arguments(call)[:3]
    if not all(isinstance(size, int) and size for size in (*_shape(source), *_shape(call))):
        return None
    movement = []
    while len(source.all_input_nodes) == 1 and role_of(source) is Role.DATA_MOVEMENT:
        movement.append(source)
        source = source.all_input_nodes[0]
    quantize, clamp = _only_reader(call), None
    if quantize and quantize.target in _CLAMPS:
        quantize, clamp = _only_reader(quantize), quantize
    if not (quantize and _is_int8(quantize, QUANTIZE) and _is_int8(source, DEQUANTIZE)):
        return None

    stored = _stored(weight, constants)
    if stored is None or stored[0].dtype is not torch.int8 or stored[0].dim() < 2:
        return None
    values, scales = stored
    output_axis = int(call.target in _TRANSPOSED)
    if weight.target is DEQUANTIZE_CHANNELS and weight.args[3] != output_axis:
        return None
    if (geometry := _geometry(call, values.shape[2:])) is None:
        return None
    if bias is not None:
        real = _real_values(bias, constants)
        if real is None or real.shape != (values.shape[output_axis],):
            return None
        bias = (real.detach() / (source.args[1] * scales)).round()
        if not (bias.abs() < 2**30).all():  # the accumulator needs room too
            return None
    kernel = values.reshape(*values.shape[:2], *(1, 1, *values.shape[2:])[-2:]).contiguous()
    _, channels, height, width = _as_image(_shape(call.all_input_nodes[0]), call)
    if kernel.shape[output_axis] == 1 and channels > 1 and height * width > 1:
        # ExecuTorch gives a channels-last tensor of one channel a dim order that its convolution
        # refuses, so the channel is computed twice.
        kernel = torch.cat([kernel, kernel], output_axis)
        bias = None if bias is None else bias.repeat(2)
    return _Layer(call, clamp, quantize, source, movement, kernel, scales, bias, geometry)


def is_marked(node: Node) -> bool:
    """Returns whether ``prepare_layers`` made this node, which must keep its memory format."""
    return _MARK.items() <= node.meta.get("custom", {}).items() and bool(nodes.refusal_of(node))


def _narrowed(quantize: Node, clamp: Node) -> tuple[Any, ...]:
    """Returns a quantize node's qparams, saturating at a clamp's bounds, as its fusion needs."""
    qparams: tuple[Any, ...] = quantize.args[1:]
    scale, zero_point, _, _, dtype = qparams
    least, most = (0, None) if clamp.target is aten.relu.default else nodes.arguments(clamp)[1:]
    bounds = [-math.inf if least is None else least, math.inf if most is None else most]
    return scale, zero_point, *QUANTIZE(torch.tensor(bounds).float(), *qparams).tolist(), dtype


class _Rewriter:
    """Rewrites the layers of one program, in the graph's order."""

    def __init__(self, program: ExportedProgram) -> None:
        self.program, self.graph, self.constants = program, program.graph, constants_of(program)
        self.keeps_channels_last = has_channels_last(program)
        #: For each layer's result in its earlier form, the channels-last image that it copies.
        self.images: dict[Node, Node] = {}

    def add(self, op: Any, *args: Any, like: Node, **kwargs: Any) -> Node:
        return edit.add_call(self.graph, op, args, kwargs, meta=edit.meta_of(like))

    def constant(self, name: str, values: Tensor) -> Node:
        with self.graph.inserting_before(next(iter(self.graph.nodes))):
            kind = InputKind.PARAMETER
            return create_constant_placeholder(self.program, self.graph, name, kind, values)

    def dequantized(self, layer: _Layer, name: str, values: Tensor, scales: Tensor) -> Node:
        """Adds a weight or a bias, and its dequantize node."""
        name, limits = f"{layer.call.name}_cmsis_{name}", torch.iinfo(values.dtype)
        stored, rest = self.constant(name, values), (limits.min, limits.max, values.dtype)
        if scales.numel() == 1:
            return self.add(DEQUANTIZE, stored, scales.item(), 0, *rest, like=layer.call)
        axis = int(values.dim() > 1 and layer.call.target in _TRANSPOSED)
        qparams = (
            self.constant(f"{name}_scales", scales.float()),
            self.constant(f"{name}_zero_points", torch.zeros_like(scales, dtype=torch.int64)),
        )
        return self.add(DEQUANTIZE_CHANNELS, stored, *qparams, axis, *rest, like=layer.call)

    def copy(self, x: Node, memory_format: torch.memory_format) -> Node:
        """Adds a copy of quantized values. A delegate next to it may do this work."""
        x = self.add(aten.clone.default, x, like=x, memory_format=memory_format)
        nodes.mark_as_conversion(x)
        return x

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        if _shape(x) == tuple(shape):
            return x
        if not x.meta["val"].is_contiguous():
            x = self.copy(x, torch.contiguous_format)
        x = self.add(aten.reshape.default, x, list(shape), like=x)
        nodes.mark_as_conversion(x)
        return x

    def input_image(self, layer: _Layer) -> Node:
        """Adds a layer's input as a dequantized channels-last image."""
        call, x, qparams = layer.call, layer.source.all_input_nodes[0], layer.source.args[1:]
        if layer.movement:
            x = self.add(QUANTIZE, layer.movement[0], *qparams, like=call)
        shape = _as_image(_shape(call.all_input_nodes[0]), call)
        if x in self.images and _shape(self.images[x]) == shape:
            x = self.images[x]
        elif shape[2:] == (1, 1) or shape[1] == 1:  # both formats are the same bytes
            x = self.reshape(x, shape)
        else:
            # Always: strides that say channels-last may be a permutation's, which ExecuTorch drops.
            x = self.copy(self.reshape(x, shape), torch.channels_last)
        return self.add(DEQUANTIZE, x, *qparams, like=call)

    def restored(self, image: Node, like: Node) -> Node:
        """Adds a channels-last image in the shape and memory format of an earlier result."""
        if math.prod(_shape(image)) > math.prod(_shape(like)):  # one channel, twice
            x = self.copy(image, torch.contiguous_format)
            x = self.add(aten.slice.Tensor, x, 1, 0, 1, like=x)
            nodes.mark_as_conversion(x)
            return self.reshape(x, _shape(like))
        was_channels_last = self.keeps_channels_last and nodes.is_channels_last(like.meta["val"])
        if was_channels_last and _shape(like) == _shape(image):
            return self.copy(image, torch.channels_last)
        is_flat = _shape(image)[2:] == (1, 1) and _shape(like) != _shape(image)
        x = image if is_flat else self.copy(image, torch.contiguous_format)
        return self.reshape(x, _shape(like))

    def rewrite(self, layer: _Layer, refusals: Mapping[str, Refusal]) -> None:
        """Adds the layer's new form, which stays on the CPU for the old one's reasons."""

        def replacement(old: Node, op: Any, *args: Any) -> Node:
            new = self.add(op, *args, like=old)
            nodes.remember_operator(old)
            new.meta["custom"] = old.meta["custom"] | _MARK
            nodes.refuse(new, *refusals.get(old.name, refusals[layer.call.name]))
            return new

        for node in layer.movement:
            nodes.refuse(node, *refusals.get(node.name, refusals[layer.call.name]))
        with self.graph.inserting_before(layer.quantize):
            x, scales, bias = self.input_image(layer), layer.weight_scales, None
            weight = self.dequantized(layer, "weight", layer.weight, scales)
            if layer.bias is not None:
                input_scale: Any = layer.source.args[1]
                bias = self.dequantized(layer, "bias", layer.bias.int(), scales * input_scale)
            x = replacement(layer.call, aten.convolution.default, x, weight, bias, *layer.geometry)
            qparams = layer.quantize.args[1:]
            if clamp := layer.clamp:
                x = replacement(clamp, clamp.target, x, *nodes.arguments(clamp)[1:])
                qparams = _narrowed(layer.quantize, clamp)
            image = self.add(QUANTIZE, x, *qparams, like=layer.quantize)
            result = self.restored(image, layer.quantize)
        self.images[result] = image
        layer.quantize.replace_all_uses_with(result)
        self.program.graph_signature.replace_all_uses(layer.quantize.name, result.name)
        self.erase_unread(layer.quantize)

    def erase_unread(self, node: Node) -> None:
        """Erases a call or a constant that nothing reads, and so on backwards."""
        operands = node.all_input_nodes
        if node.users or compat.is_erased(node):
            return
        if node.op == "placeholder":
            if self.constants(node) is not None:
                delete_constant_placeholder(self.program, node)
        else:
            self.graph.erase_node(node)
            for operand in operands:
                self.erase_unread(operand)


def _refusals_in_edge_dialect(program: ExportedProgram, plan: _Planning) -> dict[str, Refusal]:
    """Returns why nodes will stay on the CPU, by their names, from a plan of the edge program."""
    named = editable(program)
    for node in named.graph.nodes:
        if node.op == "call_function":
            node.meta["custom"] = {**node.meta.get("custom", {}), _NAME: node.name}
    try:
        edge = to_edge(named, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    except Exception:  # only to_edge_transform_and_lower takes it. The layers then run in float.
        return {}
    graph = edge.exported_program().graph
    names = {node.name: node.meta.get("custom", {}).get(_NAME) for node in graph.nodes}
    fallbacks = plan(graph, constants_of(edge.exported_program())).fallbacks
    # Of the nodes that one call is decomposed into, the one that is itself refused comes last.
    ordered = sorted(fallbacks, key=lambda each: each[1].code is not Reason.REFUSED_NEIGHBOUR)
    return {names[origin.node]: refusal for origin, refusal in ordered}


def prepare_layers(program: ExportedProgram, plan: _Planning, has_choices: bool) -> ExportedProgram:
    """Returns the program with its CPU layers ready for CMSIS-NN. The argument is not changed.

    A partitioner may not edit the graph, so this runs before it, and plans to see what will stay on
    the CPU. The user's choices, if there are any, are written for nodes of the edge dialect.
    """
    constants = constants_of(program)
    if not any(_match(node, constants) for node in program.graph.nodes):
        return program
    if has_choices:
        refusals = _refusals_in_edge_dialect(program, plan)
    else:
        refusals = {origin.node: why for origin, why in plan(program.graph, constants).fallbacks}
    if not any(node.target in _LAYERS and node.name in refusals for node in program.graph.nodes):
        return program
    copy = editable(program)
    rewriter = _Rewriter(copy)
    for call in [node for node in copy.graph.nodes if node.name in refusals]:
        if layer := _match(call, rewriter.constants):
            rewriter.rewrite(layer, refusals)
    if not rewriter.images:
        return program
    # A result is now contiguous even after a permutation, which a view may not have expected.
    for view in copy.graph.find_nodes(op="call_function", target=aten.view.default):
        view.target = aten.reshape.default
    copy.graph_module.recompile()
    return copy
