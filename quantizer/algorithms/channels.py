"""Follows channels through a graph, to find those that can be scaled and shifted for free.

A channel starts at an output of a layer or a norm, which can divide it by any positive number. It
passes operators that commute with that, and ends at the layers that multiply it back, or in a
product with another channel that takes the inverse. Any other reader fixes it.

Every channel of the graph has a number, and each tensor on the way is described by a tensor of
those numbers. So reshapes, heads and fused projections need no patterns of their own.

Where several methods call one layer, its channels have the same numbers in all of them. So they
are changed in the same way, and the layer keeps one set of weights.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx import methods, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, arguments, aten
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    nearest_quantizers,
    qparams_of,
    shape_of,
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.layers import Layer
from torch_ethosu.quantizer.calibrate import unquantized

NORMS = (aten.layer_norm.default, aten.rms_norm.default)
RESHAPES = {
    *(aten.view.default, aten.reshape.default, aten._unsafe_view.default, aten.flatten.using_ints),
    *(aten.unflatten.int, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.clone.default, aten.alias.default, aten.detach.default, aten.contiguous.default),
    *(aten.dropout.default, QUANTIZE, DEQUANTIZE),
}
_MOVES = {
    *(aten.permute.default, aten.transpose.int, aten.expand.default, aten.repeat.default),
    *(aten.slice.Tensor, aten.select.int),
}
_HOMOGENEOUS = {aten.relu.default, aten.leaky_relu.default, aten.prelu.default, aten.neg.default}
_SCALINGS = {aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar}
_SUMS = {aten.add.Tensor, aten.sub.Tensor}
_POOLS = {aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default}


def _along(numbers: Tensor, axis: int, shape: Sequence[int]) -> Tensor:
    """Returns a tensor of this shape whose values vary along one axis, counted from the end."""
    return numbers.reshape(-1, *[1] * (-axis - 1)).expand(*shape)


def _without(numbers: Tensor, axes: Sequence[int]) -> Tensor | None:
    """Returns the numbers with these axes cut to length one, or None if they vary along any."""
    for axis in axes:
        first = numbers.narrow(axis, 0, 1)
        if numbers.stride(axis) and not (numbers == first).all():
            return None
        numbers = first
    return numbers


def is_norm(node: Node, varying: set[Node]) -> bool:
    """Returns whether the node is a norm over the last axis, perhaps scaled and shifted after."""
    node = unquantized(node)
    if node.target in _SCALINGS | _SUMS:
        operands = [x for x in node.all_input_nodes if x in varying]
        return len(operands) == 1 and is_norm(operands[0], varying)
    return node.target in NORMS and len(arguments(node)[1]) == 1


def _narrows(quantize: Node) -> bool:
    """Returns whether a quantize node is the first to give its tensor 8 bits."""
    source = quantize.all_input_nodes[0]
    was_narrow = source.target is DEQUANTIZE and qparams_of(source)[-1].itemsize == 1
    return qparams_of(quantize)[-1].itemsize == 1 and not was_narrow


def _is_softmax(node: Node) -> bool:
    """Returns whether each row of the node's result adds up to one."""
    while node.target in RESHAPES | {aten.expand.default}:
        source = node.all_input_nodes[0]
        if shape_of(source)[-1:] != shape_of(node)[-1:]:
            return False
        node = source
    return node.target is aten._softmax.default and node.args[1] in (-1, len(shape_of(node)) - 1)


def _path_to_softmax(node: Node) -> list[Node] | None:
    """Returns the nodes from scores to their softmax, if adding to a whole row changes nothing."""
    path = [node]
    while len(node.users) == 1:
        (reader,) = node.users
        if _is_softmax(reader):
            return path
        by_number = reader.target in _SCALINGS and reader.all_input_nodes == [reader.args[0]]
        passes = by_number or reader.target in RESHAPES or reader.target is aten.add.Tensor
        if not passes or shape_of(reader)[-1:] != shape_of(node)[-1:]:
            return None
        path.append(node := reader)
    return None


def _is_only_zeroed(buffer: Node, varying: set[Node]) -> bool:
    """Returns whether a method does nothing with a buffer but fill it with zeros."""
    writes = [user for user in buffer.users if state.writes_to(user, buffer)]
    if len(writes) != 1 or (value := state.value_of(writes[0])).target is not aten.copy.default:
        return False
    constant = value.all_input_nodes[-1]
    while constant.target is aten.clone.default:
        constant = constant.all_input_nodes[0]
    is_constant = constant.op == "get_attr" and constant not in varying
    return is_constant and len(buffer.users) == 2 and not nodes.attribute(constant).any()


class Channels:
    """The channels of one graph. Number 0 stands for any value that cannot be changed."""

    def __init__(self, model: Converted, weights: Sequence[Sequence[Layer]]) -> None:
        self._model, self._varying = model, varying_nodes(model.module)
        owners = methods.owners(model.graph)
        weights = [each for each in weights if len({owners[x.node] for x in each}) == len(each)]
        self._layers = {layer.node: layer for group in weights for layer in group}
        self._first_call = {layer.node: group[0].node for group in weights for layer in group}
        #: By a layer's first call, the numbers of its outputs, and of the norm that it reads.
        self._started: dict[tuple[Node, bool], Tensor] = {}
        self.count = 1
        self.numbers: dict[Node, Tensor] = {}
        #: Where channels start: a layer, or the quantize node after a norm.
        self.sources: list[tuple[Layer | Node, Tensor]] = []
        #: Where they end: a layer with the number of each input channel, ...
        self.readers: list[tuple[Layer, Tensor]] = []
        #: ... or a product, with the numbers of the queries and the keys that meet, as [2, pairs].
        self.products: list[Tensor] = []
        #: Pairs of channels that are added, and so must have one scale.
        self.sums: list[Tensor] = []
        #: Quantize nodes whose values change, though they hold no channel: the scores of attention.
        self.scores: list[tuple[Node, Tensor]] = []
        #: Channels that pass a product with another tensor.
        self.gated: list[Tensor] = []
        self.state: dict[Node, Tensor] = {}
        self._fixed, self._unshifted = [torch.zeros(1, dtype=torch.int64)], list[Tensor]()

        for node in model.graph.nodes:
            if node in self._varying and node.op in ("call_function", "output"):
                self._visit(node)
        self._fix_what_methods_disagree_on(weights)

    def _fix_what_methods_disagree_on(self, weights: Sequence[Sequence[Layer]]) -> None:
        """Fixes the channels that a layer or a buffer takes in one method and not in another."""
        read = {layer.node: numbers for layer, numbers in self.readers}
        uses = [[read.get(layer.node) for layer in group] for group in weights]
        buffers: dict[object, list[Tensor | None]] = {}
        for node in state.shared_reads(self._model.graph):
            if not _is_only_zeroed(node, self._varying):
                buffers.setdefault(node.target, []).append(self.state.get(node))
        for seen in (*uses, *buffers.values()):
            known = [numbers for numbers in seen if numbers is not None]
            if len(known) < len(seen) or not all(torch.equal(known[0], x) for x in known[1:]):
                self._fixed += known

    def _mask(self, parts: Sequence[Tensor]) -> Tensor:
        mask = torch.zeros(self.count, dtype=torch.bool)
        for numbers in parts:
            mask[compact(numbers)] = True
        return mask

    def fixed(self) -> Tensor:
        """Returns, for each channel, whether it must stay as it is."""
        return self._mask(self._fixed)

    def unshifted(self) -> Tensor:
        """Returns, for each channel, whether it can at most be scaled."""
        return self._mask(self._unshifted)

    def _start(self, source: Layer | Node, axis: int, node: Node) -> Tensor:
        size, from_norm = shape_of(node)[axis], isinstance(source, Node)
        calls = nearest_quantizers(node, self._varying, downstream=True)[1] if from_norm else [node]
        keys = [(self._first_call[x], from_norm) for x in calls if x in self._layers]
        # Only another method's channels count: in one method, two norms may lead to one layer.
        earlier = (self._started.get(key) for key in keys if key[0] not in calls)
        numbers = next((x for x in earlier if x is not None and len(x) == size), None)
        if numbers is None:
            numbers = torch.arange(self.count, self.count + size)
            self.count += size
        self._started |= dict.fromkeys(keys, numbers)
        self.sources.append((source, numbers))
        return _along(numbers, axis, shape_of(node))

    def _visit(self, node: Node) -> None:
        operands = {x: self.numbers[x] for x in node.all_input_nodes if x in self.numbers}
        result = None
        if (layer := self._layers.get(node)) is not None:
            self._read(layer, operands)
            result = self._start(layer, layer.axis, node)
            if layer.bias is None:
                self._unshifted.append(result)
        elif operands:
            result = self._through(node, operands)
        elif node.target is QUANTIZE and _narrows(node) and is_norm(node, self._varying):
            result = self._start(node, -1, node)
        # A rule takes the operands that it deals with out of ``operands``.
        self._fixed += operands.values()
        if result is not None:
            self.numbers[node] = result
            if node.target is QUANTIZE and not self._model.has_plain_range(node):
                self._fixed.append(result)

    def _read(self, layer: Layer, operands: dict[Node, Tensor]) -> None:
        if (numbers := operands.get(layer.input)) is None:
            return
        others = [axis for axis in range(-numbers.dim(), 0) if axis != layer.axis]
        if (channels := _without(numbers, others)) is not None:
            del operands[layer.input]
            self.readers.append((layer, channels.flatten()))
            if layer.bias is None or any(map(any, layer.padding())):
                self._unshifted.append(channels)

    def _through(self, node: Node, operands: dict[Node, Tensor]) -> Tensor | None:
        """Returns the numbers of an operator's result, if it has any."""
        op, shape, first = node.target, shape_of(node), node.args[0]
        if op is aten.bmm.default:
            return self._product(node, operands)
        if op is aten.index_put.default:
            return self._cache_update(node, operands)
        if op is aten.cat.default:
            parts, axis = arguments(node)
            zero = torch.zeros((), dtype=torch.int64)
            operands.clear()
            return torch.cat([self.numbers.get(x, zero).expand(shape_of(x)) for x in parts], axis)
        if op is state.WRITE:
            stored, value = self.state.get(state.destination_of(node)), state.value_of(node)
            if stored is not None and not node.users and torch.equal(stored, self.numbers[value]):
                operands.clear()
            return None
        if op in _SUMS and len(operands) == 2:
            left, right = (operands.pop(x).expand(shape) for x in list(operands))
            self.sums.append(self._pairs(left, right))
            self._unshifted += [left, right]
            return left
        if op in (aten.mul.Tensor, aten.mul.Scalar) and node.args[0] is not node.args[1]:
            first = next(iter(operands))
        if first not in operands or node.args.count(first) > 1:
            return None
        numbers = operands[first]  # type: ignore[index]
        result = None
        if op in RESHAPES:
            result = numbers.reshape(shape)
        elif op in _MOVES and len(node.all_input_nodes) == 1:
            result = op(numbers, *node.args[1:], **node.kwargs)
        elif (result := self._scaled_through(node, numbers)) is not None:
            self._unshifted.append(numbers)
        if result is not None:
            del operands[first]  # type: ignore[arg-type]
        return result

    def _scaled_through(self, node: Node, numbers: Tensor) -> Tensor | None:
        """Returns the result's numbers if the operator commutes with a scale but not a shift."""
        op, shape, args = node.target, shape_of(node), arguments(node) if node.target else []
        if op in _SCALINGS and sum(x in self._varying for x in node.all_input_nodes) > 1:
            self.gated.append(numbers)
        if op in _HOMOGENEOUS | _SCALINGS:
            return numbers.expand(shape)
        if op is aten.mean.dim and args[1]:
            kept = _without(numbers, args[1])
            return None if kept is None else kept.reshape(shape)
        if op in _POOLS:
            kept = _without(numbers, (-2, -1))
        elif op is aten.constant_pad_nd.default and not args[2]:
            kept = _without(numbers, [-1 - i // 2 for i, size in enumerate(args[1]) if size])
        else:
            return None
        return None if kept is None else kept.expand(shape)

    def _pairs(self, left: Tensor, right: Tensor) -> Tensor:
        keys = (compact(left) * self.count + compact(right)).unique()
        return torch.stack([keys // self.count, keys % self.count])

    def _product(self, node: Node, operands: dict[Node, Tensor]) -> Tensor | None:
        """Follows attention: queries times keys, or weights times values."""
        a, b = node.args
        if b not in operands or a is b:
            return None
        if a in operands and (keys := _without(operands[b], [2])) is not None:  # type: ignore[index]
            queries = operands[a]  # type: ignore[index]
            self.products.append(self._pairs(queries, keys.mT))
            self._unshifted.append(queries)
            quantizers = [x for x in _path_to_softmax(node) or () if x.target is QUANTIZE]
            if quantizers and all(map(self._model.has_plain_range, quantizers)):
                self.scores += [(q, keys) for q in quantizers]
            else:
                self._unshifted.append(keys)
            operands.clear()
            return None
        if (values := _without(operands[b], [1])) is None:  # type: ignore[index]
            return None
        del operands[b]  # type: ignore[arg-type]
        self.gated.append(values)
        if not _is_softmax(a):  # type: ignore[arg-type]
            self._unshifted.append(values)
        return values.expand(shape_of(node))

    def _cache_update(self, node: Node, operands: dict[Node, Tensor]) -> Tensor | None:
        """Follows rows that are put into a buffer which starts as zeros, such as a KV cache."""
        old, indices, rows, accumulate = arguments(node)
        buffer, axes = unquantized(old), [i for i, x in enumerate(indices) if x is not None]
        if buffer.op != "get_attr" or buffer not in self._varying or list(operands) != [rows]:
            return None
        writes = [user for user in buffer.users if state.writes_to(user, buffer)]
        path = [old, old.all_input_nodes[0]] if old.target is DEQUANTIZE else []
        is_private = len(buffer.users) == 2 and path and all(len(x.users) == 1 for x in path)
        if accumulate or not is_private or len(writes) != 1 or nodes.attribute(buffer).any():
            return None
        stored = state.value_of(writes[0])
        while stored.target in (QUANTIZE, DEQUANTIZE, aten.detach.default, aten.clone.default):
            stored = stored.all_input_nodes[0]
        if stored is not node or len(axes) != 1 or len(shape_of(rows)) != len(shape_of(node)):
            return None
        if (kept := _without(operands[rows], axes)) is None:
            return None
        operands.clear()
        self._unshifted.append(kept)
        self.state[buffer] = kept.expand(shape_of(node))
        return self.state[buffer]


def compact(numbers: Tensor) -> Tensor:
    """Returns the numbers without the repeats that ``expand`` made."""
    return numbers[tuple(slice(None if stride else 1) for stride in numbers.stride())]
