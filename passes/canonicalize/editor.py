"""Edits an FX graph in place, by running plain PyTorch on fake tensors and recording the calls.

Only the operator being replaced is traced, never the model, so this takes about a millisecond.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._support.compat import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    TorchDispatchMode,
    core_aten_decompositions,
    detect_fake_mode,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
)
from torch_ethosu.passes.fx.nodes import aten, bind
from torch_ethosu.passes.legalize.registry import HINT, VALUE, decompositions, rule_of

#: Keys of ``node.meta``: the node's quantization config, and that it is in a branch of ``cond``.
CONFIG, SPECULATIVE = "torch_ethosu_config", "torch_ethosu_speculative"
#: A key of a subgraph's ``meta``, which torchao brings to the quantizer as if it were a model.
REGION, LOOP = "torch_ethosu_region", "loop"
_INHERITED = (CONFIG, SPECULATIVE, "nn_module_stack", "stack_trace", "source_fn_stack", "custom")
_NODE = "torch_ethosu_node"
# These take nothing from their tensor but its shape and type.
_SHAPE_ONLY = {aten.fill.Scalar, aten.zero.default} | {
    getattr(aten, form.format(fill)).default
    for form in ("{}_like", "new_{}")
    for fill in ("full", "zeros", "ones", "empty")
}
_core_decompositions = functools.cache(lambda: dict(core_aten_decompositions().materialize()))


def is_selected(node: Node) -> bool:
    """Whether the user asked for this call to be quantized."""
    return node.op == "call_function" and node.meta.get(CONFIG) is not None


def is_pure(op: Any) -> bool:
    if not isinstance(op, OpOverload):
        return op is operator.getitem
    return not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags


class NoRule(Exception):
    """A replacement needs an operator that has no rule."""


def _is_real(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return device.type in ("cpu", accelerator and accelerator.type)


class Editor:
    """``constants`` has each node that depends on no input, with its value if it may be frozen."""

    def __init__(self, module: GraphModule, trainable: bool) -> None:
        self.module, self.graph, self.trainable = module, module.graph, trainable
        self.fake_mode = (
            detect_fake_mode([n.meta.get("val") for n in self.graph.nodes]) or FakeTensorMode()
        )
        self.constants: dict[Node, Tensor | None] = {}
        self._names = (f"_ethosu_constant{index}" for index in itertools.count())

    def attribute(self, node: Node) -> Any:
        return operator.attrgetter(str(node.target))(self.module)

    def value(self, node: Node) -> Tensor | None:
        return self.constants.get(node)

    def adopt_attribute(self, node: Node) -> None:
        """Make a parameter or a buffer that nothing writes a constant."""
        tensor = self.attribute(node)
        frozen = not (self.trainable and isinstance(tensor, torch.nn.Parameter))
        usable = not isinstance(tensor, FakeTensor) and _is_real(tensor.device)
        self.constants[node] = tensor.detach() if frozen and usable else None

    def fake(self, tensor: Tensor) -> Tensor:
        with self.fake_mode:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )

    def attach(self, item: Tensor | GraphModule) -> Node:
        """A new buffer or subgraph, read at the current insertion point."""
        name = next(name for name in self._names if not hasattr(self.module, name))
        if isinstance(item, GraphModule):
            self.module.add_module(name, item)
            return self.graph.get_attr(name)
        self.module.register_buffer(name, item)
        node = self.graph.get_attr(name)
        node.meta["val"] = self.fake(item)
        return node

    def constant(self, tensor: Tensor) -> Node:
        node = self.attach(tensor.detach().contiguous())
        self.adopt_attribute(node)
        return node

    def call(self, like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """A new node at the insertion point, with the source line and config of ``like``."""
        node = self.graph.call_function(op, args, kwargs)
        node.meta = {key: like.meta[key] for key in _INHERITED if key in like.meta}
        positional, keywords = torch.fx.node.map_arg((args, kwargs), lambda n: n.meta["val"])
        with self.fake_mode, torch.no_grad():
            node.meta["val"] = op(*positional, **keywords)
        if is_pure(op) and all(operand in self.constants for operand in node.all_input_nodes):
            self.constants[node] = None
        return node

    def trace(self, like: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Nodes for ``function(*args)``, put before ``like``. Operators are expanded on the way."""
        recorder = _Recorder(self, like)
        positional, keywords = torch.fx.node.map_arg((args, kwargs), recorder.tensor_for)
        with self.graph.inserting_before(like), torch.no_grad():
            with self.fake_mode, torch._C._AutoDispatchBelowADInplaceOrView(), recorder:
                result = function(*positional, **keywords)
            for tensor in recorder.made:
                if HINT in vars(tensor):
                    vars(tensor)[_NODE].meta[HINT] = vars(tensor)[HINT]
            return tree_map_only(Tensor, recorder.node_for, result)

    def replace(self, node: Node, replacement: Any) -> bool:
        """By a node, or by one for each result. Nothing changes if a result in use is missing."""
        if isinstance(replacement, Node):
            node.replace_all_uses_with(replacement, lambda user: user is not replacement)
        else:
            used = {user: replacement[user.args[1]] for user in node.users if user.users}
            if None in used.values():
                return False
            for user in list(node.users):
                if user in used:
                    user.replace_all_uses_with(used[user])
                self.graph.erase_node(user)
        self.graph.erase_node(node)
        return True

    def sweep(self) -> None:
        """Remove what nothing reads."""
        for node in reversed(self.graph.nodes):
            if not node.users and (node.op == "get_attr" or is_pure(node.target)):
                self.graph.erase_node(node)


class _Recorder(TorchDispatchMode):
    def __init__(self, editor: Editor, like: Node) -> None:
        super().__init__()
        self.editor, self.like = editor, like
        self.made: list[Tensor] = []
        self.declined: set[OpOverload] = set()

    def tensor_for(self, node: Node) -> Any:
        value = node.meta["val"]
        if not isinstance(value, Tensor):
            raise NoRule(node.name)
        tensor = self.editor.fake(value)
        vars(tensor)[_NODE] = node
        if node in self.editor.constants:
            vars(tensor)[VALUE] = self.editor.constants[node]
        return tensor

    def node_for(self, tensor: Tensor) -> Node:
        if _NODE not in vars(tensor):
            with without_dispatch_modes():
                vars(tensor)[_NODE] = self.editor.constant(vars(tensor).get(VALUE, tensor))
        return vars(tensor)[_NODE]

    def evaluate(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """The result of a call that needs no node, or NotImplemented."""
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        known = op in _SHAPE_ONLY or all(vars(x).get(VALUE) is not None for x in tensors)
        if not (known and is_pure(op) and _is_real(torch.device(device))):
            return NotImplemented

        def real(x: Tensor) -> Tensor:
            value = vars(x).get(VALUE)
            return torch.empty(x.shape, dtype=x.dtype, device=x.device) if value is None else value

        def fake(value: Tensor) -> Tensor:
            tensor = self.editor.fake(value)
            vars(tensor)[VALUE] = value
            return tensor

        with without_dispatch_modes():
            positional, keywords = tree_map_only(FakeTensor, real, (args, kwargs))
            return tree_map_only(Tensor, fake, op(*positional, **keywords))

    def record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        # Quantizing may change strides, after which a view could fail where a reshape cannot.
        op = aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op
        positional, keywords = tree_map_only(Tensor, self.node_for, (args, kwargs))
        node = self.editor.call(self.like, op, *positional, **keywords)
        several = isinstance(node.meta["val"], list | tuple)
        indices = range(len(node.meta["val"])) if several else ()
        parts = [self.editor.call(self.like, operator.getitem, node, i) for i in indices] or [node]
        tensors = [self.tensor_for(part) for part in parts]
        if op in _SHAPE_ONLY:
            vars(tensors[0])[VALUE] = self.editor.constants[node] = None
        self.made += tensors
        return type(node.meta["val"])(tensors) if several else tensors[0]

    @contextlib.contextmanager
    def expanding(self, op: OpOverload) -> Iterator[None]:
        """An expansion may call its own operator on other operands, but is asked only once."""
        self.declined.add(op)
        try:
            with self:
                yield
        finally:
            self.declined.discard(op)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if (result := self.evaluate(op, args, kwargs)) is not NotImplemented:
            return result
        if (decomposition := decompositions().get(op)) and op not in self.declined:
            positional, keywords = bind(op, args, kwargs)
            with self.expanding(op):
                if (result := decomposition(*positional, **keywords)) is not NotImplemented:
                    return result
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
        constant = op in _SHAPE_ONLY or all(VALUE in vars(x) for x in tensors)
        if rule_of(op) or (constant and is_pure(op)):
            return self.record(op, args, kwargs)
        with self:
            result = op.decompose(*args, **kwargs)
            if result is NotImplemented and op in _core_decompositions():
                result = _core_decompositions()[op](*args, **kwargs)
        if result is NotImplemented:
            raise NoRule(str(op))
        return result
