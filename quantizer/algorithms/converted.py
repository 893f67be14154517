"""Reads and edits the constants and qparams of a converted module, and undoes such edits.

The module always holds what will be compiled. Where a constant no longer equals the float model's,
the float value is kept in its node's ``meta``.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._support.garbage import release_memory
from torch_ethosu.passes.fx import edit, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, QUANTIZERS
from torch_ethosu.passes.legalize.registry import Role, role_of, rule_of
from torch_ethosu.quantizer.calibrate import unquantized
from torch_ethosu.quantizer.observers import RangeObserver
from torch_ethosu.quantizer.stacked import varying_nodes

_FLOAT_VALUE = "torch_ethosu_float_value"
_OWN_PREFIX = "_ethosu_tuned"
_MANY_WEIGHTS = 2**25

#: A quantize node's scale, zero point, lowest and highest value, and type.
QArgs = tuple[Any, ...]


def activations(module: GraphModule) -> list[Node]:
    """Returns the quantize nodes of activations, leaving out those of weights."""
    varying = varying_nodes(module)
    return [n for n in module.graph.nodes if n.target is QUANTIZE and n in varying]


def qparams_of(quantize: Node) -> QArgs:
    """Returns a quantize node's scale, zero point, lowest and highest value, and type."""
    return tuple(quantize.args[1:])


def set_qparams(quantize: Node, qparams: QArgs) -> None:
    """Sets the arguments of a quantize node, and of the dequantize nodes that read it."""
    for node in (quantize, *(user for user in quantize.users if user.target is DEQUANTIZE)):
        node.args = (node.args[0], *qparams)


def range_of(qparams: QArgs) -> tuple[float, float]:
    """Returns the lowest and the highest real value that the qparams represent."""
    scale, zero_point, low, high, _ = qparams
    return (low - zero_point) * scale, (high - zero_point) * scale


def covering(low: float, high: float, like: QArgs) -> QArgs:
    """Returns the qparams for a range that holds zero, in the 8-bit type of ``like``."""
    _, _, lowest, highest, dtype = like
    scale = float(torch.tensor((high - low) / (highest - lowest)))  # as float32 holds it
    return scale, lowest - round(low / scale), lowest, highest, dtype


def float_value(node: Node) -> Any:
    """Returns what a ``get_attr`` node holds in the float model."""
    return node.meta[_FLOAT_VALUE] if _FLOAT_VALUE in node.meta else nodes.attribute(node)


def is_rounded(quantize: Node) -> bool:
    """Returns whether an algorithm has rounded the constant that this quantize node reads."""
    return _FLOAT_VALUE in quantize.all_input_nodes[0].meta


def shape_of(node: Node) -> torch.Size:
    """Returns the shape of a node's result. Quantize and dequantize nodes do not record theirs."""
    return getattr(nodes.example(unquantized(node)), "shape", torch.Size())


def has_weights(node: Node) -> bool:
    """Returns whether the node is a convolution or a matrix product."""
    rule = rule_of(node.target) if node.op == "call_function" else None
    return rule is not None and bool(rule.weights(node))


def nearest_quantizers(
    start: Node, varying: set[Node], downstream: bool
) -> tuple[list[Node], list[Node]]:
    """Returns the first quantize nodes in one direction, and the operators on the way there."""
    found, between, waiting = dict[Node, None](), dict[Node, None](), [start]
    while waiting:
        node = waiting.pop()
        for other in node.users if downstream else node.all_input_nodes:
            if other.target is QUANTIZE and other in varying:
                found[other] = None
            elif other in varying and other not in between:
                between[other] = None
                waiting.append(other)
    return list(found), [node for node in between if node.target is not DEQUANTIZE]


@dataclass(eq=False)
class Activation:
    """Quantize nodes that have the same qparams, and must keep having them."""

    quantizers: list[Node]
    #: Those that round. The others quantize values that only moved since they were rounded.
    rounding: list[Node]

    @property
    def qparams(self) -> QArgs:
        return qparams_of(self.quantizers[0])


@dataclass(frozen=True)
class Checkpoint:
    """The editable parts of a module at one time."""

    arguments: dict[Node, tuple[Any, Any]]
    constants: dict[Node, tuple[Any, Any]]
    observers: dict[Node, Any]
    state_scales: dict[Any, Tensor]


class Converted:
    """A converted module with float weights, and the observer behind each quantize node."""

    def __init__(self, module: GraphModule, observers: Mapping[Node, Any]) -> None:
        self.module, self.graph = module, module.graph
        self.observers = dict(observers)
        #: By a buffer's name, what its values have been divided by.
        self.state_scales: dict[Any, Tensor] = {}
        self.fake_mode = edit.fake_mode_of(self.graph.find_nodes(op="placeholder"))
        self._names = (f"{_OWN_PREFIX}{index}" for index in itertools.count())

    @property
    def is_large(self) -> bool:
        """Whether a copy of the weights takes so much memory that time is spent to save it."""
        stored = map(nodes.attribute, self.graph.find_nodes(op="get_attr"))
        return sum(x.numel() for x in stored if isinstance(x, Tensor)) > _MANY_WEIGHTS

    def set_constant(self, node: Node, value: Tensor, in_float: Tensor | None = None) -> None:
        """Gives a ``get_attr`` node a new value. Other nodes that read the old one keep it."""
        if not str(node.target).startswith(_OWN_PREFIX):
            node.target = next(self._names)
        self.module.register_buffer(str(node.target), value)
        node.meta.pop(_FLOAT_VALUE, None)
        if in_float is not None:
            node.meta[_FLOAT_VALUE] = in_float

    def add_constant(self, value: Tensor, before: Node) -> Node:
        """Adds a node that reads a new constant."""
        name = next(self._names)
        self.module.register_buffer(name, value)
        with self.graph.inserting_before(before):
            node = self.graph.get_attr(name)
        with self.fake_mode:
            node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
        return node

    def add_call(self, op: Any, x: Node, constant: Tensor, before: Node) -> Node:
        """Adds ``op(x, constant)``, which has the shape and the source line of ``x``."""
        like = x
        while "val" not in like.meta:
            like = like.all_input_nodes[0]
        operand = self.add_constant(constant, before)
        with self.graph.inserting_before(before):
            node = self.graph.call_function(op, (x, operand))
        node.meta = edit.meta_of(like, (*edit.SOURCE_KEYS, "custom"))
        with self.fake_mode:
            node.meta["val"] = torch.empty(shape_of(x))
        return node

    def has_plain_range(self, quantize: Node) -> bool:
        """Returns whether the tensor's range came from our own observer and its values alone.

        Masks, whole numbers and embeddings have ranges that mean more than that.
        """
        observer = self.observers.get(quantize)
        if not isinstance(observer, RangeObserver) or observer.has_fixed_range:
            return False
        return not (observer.info.is_speculative or any(observer.info.required_range))

    def activations(self) -> list[Activation]:
        """Returns the quantize nodes in groups.

        A group shares an observer, or has equal qparams on both sides of an operator such as a
        concat, which then costs no rounding.
        """
        varying, quantizers = varying_nodes(self.module), activations(self.module)
        members = {q: [q] for q in quantizers}
        first_of: dict[Any, Node] = {}
        moved = set()
        for q in quantizers:
            before, between = nearest_quantizers(q, varying, downstream=False)
            equal = [other for other in before if qparams_of(other) == qparams_of(q)]
            if equal and all(role_of(node) is Role.DATA_MOVEMENT for node in between):
                moved.add(q)
            if any(has_weights(node) or role_of(node) is Role.NORM for node in between):
                equal = []
            shared = first_of.setdefault((self.observers.get(q, q), qparams_of(q)), q)
            for other in (shared, *equal):
                if (group := members[other]) is not members[q]:
                    group += members[q]
                    members |= dict.fromkeys(members[q], group)
        groups = {id(group): group for group in members.values()}.values()
        return [Activation(group, [q for q in group if q not in moved]) for group in groups]

    def _constants(self) -> Iterator[Node]:
        written = state.written_attributes(self.module)
        return (n for n in self.graph.find_nodes(op="get_attr") if n.target not in written)

    def drop_float_weights(self) -> None:
        """Stores the weights quantized, in a quarter of the memory. No algorithm can follow."""
        constants = set(self._constants())
        for node in list(self.graph.nodes):
            operands = node.all_input_nodes
            if node.target in QUANTIZERS and constants.issuperset(operands):
                args = torch.fx.map_arg(node.args, lambda x: nodes.attribute(x).detach())
                quantized = nodes.operator_of(node)(*args).contiguous()
                node.replace_all_uses_with(self.add_constant(quantized, node))
                self.graph.erase_node(node)
                for x in (x for x in operands if not x.users):
                    x.meta.pop(_FLOAT_VALUE, None)
                    self.graph.erase_node(x)
        self.module.recompile()
        self.free_memory()

    def free_memory(self) -> None:
        """Frees the constants that have been replaced. A checkpoint still holds those it needs."""
        read = {node.target for node in self.graph.find_nodes(op="get_attr")}
        for name, _ in list(self.module.named_buffers(recurse=False, remove_duplicate=False)):
            if name not in read:
                delattr(self.module, name)
        if self.is_large:
            release_memory()

    def checkpoint(self) -> Checkpoint:
        """Returns what ``restore`` needs. No tensor is copied, as none is ever written."""
        return Checkpoint(
            {node: (node.args, node.kwargs) for node in self.graph.nodes},
            {n: (nodes.attribute(n), n.meta.get(_FLOAT_VALUE)) for n in self._constants()},
            dict(self.observers),
            dict(self.state_scales),
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Goes back to a checkpoint, and removes the nodes that were added since."""
        for node, (args, kwargs) in checkpoint.arguments.items():
            if node.args is not args:
                node.args, node.kwargs = args, kwargs
        for node in reversed(self.graph.nodes):
            if node not in checkpoint.arguments:
                self.graph.erase_node(node)
        for node, (value, in_float) in checkpoint.constants.items():
            if str(node.target).startswith(_OWN_PREFIX):
                self.set_constant(node, value, in_float)
        self.observers = dict(checkpoint.observers)
        self.state_scales = dict(checkpoint.state_scales)
