"""Edits an FX graph in place, by running plain PyTorch on fake tensors and recording the calls.

Only the operator being replaced is traced, never the model, so this takes about a millisecond.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._support.compat import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    below_autograd,
    core_decompositions,
    schema_of,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
)
from torch_ethosu.passes.fx.edit import add_call, fake_mode_of, meta_of
from torch_ethosu.passes.fx.nodes import aten, attribute, bind
from torch_ethosu.passes.fx.unpredictable import UNINITIALIZED
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.legalize.registry import HINT, VALUE, decompositions, rule_of

#: The key of ``node.meta`` that holds the node's quantization config, or None to stay in float.
CONFIG = "torch_ethosu_config"
#: A key of ``node.meta`` that marks a node from a branch of ``cond``, which now always runs.
SPECULATIVE = "torch_ethosu_speculative"
#: A key of ``module.meta`` that marks a subgraph, since torchao passes each one to the quantizer as
#: if it were a model. Its value is ``LOOP_BODY`` if the subgraph is to be annotated, else None.
SUBGRAPH, LOOP_BODY = "torch_ethosu_subgraph", "loop"
#: A key of ``node.meta`` that holds the node's shape for a larger batch than the example's.
LARGER_SHAPE = "torch_ethosu_larger_shape"
_INHERITED = (CONFIG, SPECULATIVE, "nn_module_stack", "stack_trace", "source_fn_stack", "custom")
#: The attribute in which a traced fake tensor keeps the node that computes it.
NODE = "torch_ethosu_node"
#: These take nothing from their tensor but its shape and type.
SHAPE_ONLY = {aten.fill.Scalar, aten.zero.default} | {
    getattr(aten, form.format(fill)).default
    for form in ("{}_like", "new_{}")
    for fill in ("full", "zeros", "ones", "empty")
}


def is_selected(node: Node) -> bool:
    """Returns whether the user asked for this call to be quantized."""
    return node.op == "call_function" and node.meta.get(CONFIG) is not None


def is_pure(op: Any) -> bool:
    """Returns whether an operator writes nothing and draws no random numbers."""
    if not isinstance(op, OpOverload):
        return op is operator.getitem
    return not schema_of(op).is_mutable and torch.Tag.nondeterministic_seeded not in op.tags


class NoRule(Exception):
    """A replacement needs an operator that has no rule."""


def _is_available(device: torch.device) -> bool:
    """Returns whether this process can compute on the device."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return device.type in ("cpu", accelerator and accelerator.type)


class Editor:
    """Adds, replaces and removes the nodes of one graph, and tracks which are constant."""

    def __init__(self, module: GraphModule, is_qat: bool, profile: Profile = Profile.INT) -> None:
        #: Whose rules and decompositions apply.
        self.profile = profile
        self.module, self.graph, self.is_qat = module, module.graph, is_qat
        self.fake_mode = fake_mode_of(self.graph.nodes)
        #: Each node that depends on no input, with its value if that is known and will not change.
        self.constants: dict[Node, Tensor | None] = {}
        self._names = (f"_ethosu_constant{index}" for index in itertools.count())

    def is_trained(self, tensor: Tensor) -> bool:
        """Returns whether quantization-aware training will change the tensor."""
        return self.is_qat and isinstance(tensor, torch.nn.Parameter)

    def value(self, node: Node) -> Tensor | None:
        """Returns the node's value if it may be constant-folded, and otherwise None."""
        return self.constants.get(node)

    def evaluate(self, node: Node) -> Any:
        """Returns what ``value`` does, but also computes a constant that is not folded yet."""
        if (value := self.value(node)) is not None or not is_pure(node.target):
            return value
        if any(x not in self.constants for x in node.all_input_nodes):
            return None
        operands = {x: self.evaluate(x) for x in node.all_input_nodes}
        if any(operand is None for operand in operands.values()):
            return None
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), operands.get)
        if not _is_available(torch.device(str(kwargs.get("device") or "cpu"))):
            return None
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def mark_constant(self, node: Node) -> None:
        """Records that a ``get_attr`` node reads a parameter or buffer that no node writes."""
        tensor = attribute(node)
        has_data = not isinstance(tensor, FakeTensor) and _is_available(tensor.device)
        self.constants[node] = tensor.detach() if has_data and not self.is_trained(tensor) else None

    def fake(self, tensor: Tensor) -> Tensor:
        """Returns a new fake tensor with the same shape, strides, type and device."""
        with self.fake_mode:
            return torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )

    def attach(self, item: Tensor | GraphModule) -> Node:
        """Adds a buffer or subgraph to the module, and returns a new node that reads it."""
        name = next(name for name in self._names if not hasattr(self.module, name))
        if isinstance(item, GraphModule):
            self.module.add_module(name, item)
            return self.graph.get_attr(name)
        self.module.register_buffer(name, item)
        node = self.graph.get_attr(name)
        node.meta["val"] = self.fake(item)
        return node

    def constant(self, tensor: Tensor) -> Node:
        """Adds a constant at the insertion point."""
        node = self.attach(tensor.detach().contiguous())
        self.mark_constant(node)
        return node

    def call(self, like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds a call at the insertion point, with the source line and config of ``like``."""
        meta = meta_of(like, _INHERITED)
        node = add_call(self.graph, op, args, kwargs, meta=meta, fake_mode=self.fake_mode)
        if is_pure(op) and all(operand in self.constants for operand in node.all_input_nodes):
            self.constants[node] = None
        return node

    def trace(self, like: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Adds the nodes for ``function(*args)`` before ``like``, and returns its results.

        The function is plain PyTorch, and gets a fake tensor for each node. Constants are folded
        and operators decomposed on the way. Raises ``NoRule`` if an operator is left with no rule.
        """
        return self.trace_with(Recorder(self, like), function, args, kwargs)

    def trace_with(self, recorder: Recorder, function: Any, args: Any, kwargs: Any) -> Any:
        """Does what ``trace`` does, with a recorder that may accept other operators."""
        positional, keywords = torch.fx.node.map_arg((args, kwargs), recorder.tensor_for)
        with self.graph.inserting_before(recorder.like), torch.no_grad():
            with self.fake_mode, below_autograd(), recorder:
                result = function(*positional, **keywords)
            for tensor in recorder.results:
                if HINT in vars(tensor):
                    vars(tensor)[NODE].meta[HINT] = vars(tensor)[HINT]
            return tree_map_only(Tensor, recorder.node_for, result)

    def replace(self, node: Node, replacement: Any) -> bool:
        """Replaces a node by another, or by a sequence with one node for each of its results.

        Returns False, and changes nothing, if the sequence has None for a result that is read.
        """
        if isinstance(replacement, Node):
            node.replace_all_uses_with(replacement, lambda user: user is not replacement)
            if LARGER_SHAPE in node.meta:
                replacement.meta.setdefault(LARGER_SHAPE, node.meta[LARGER_SHAPE])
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

    def remove_dead_nodes(self) -> None:
        """Removes the attributes and pure calls that nothing reads."""
        for node in reversed(self.graph.nodes):
            if not node.users and (node.op == "get_attr" or is_pure(node.target)):
                self.graph.erase_node(node)


class Recorder(TorchDispatchMode):
    """Turns the ATen calls of a traced function into nodes."""

    def __init__(self, editor: Editor, like: Node) -> None:
        super().__init__()
        self.editor, self.like = editor, like
        self.results: list[Tensor] = []
        self.being_decomposed: set[OpOverload] = set()

    def tensor_for(self, node: Node) -> Any:
        """Returns the fake tensor that stands for a node while tracing."""
        value = node.meta["val"]
        if not isinstance(value, Tensor):
            raise NoRule(node.name)
        tensor = self.editor.fake(value)
        vars(tensor)[NODE] = node
        if node in self.editor.constants:
            vars(tensor)[VALUE] = self.editor.constants[node]
        return tensor

    def node_for(self, tensor: Tensor) -> Node:
        """Returns the node behind a traced tensor. A folded constant gets one on first use."""
        if NODE not in vars(tensor):
            with without_dispatch_modes():
                vars(tensor)[NODE] = self.editor.constant(vars(tensor).get(VALUE, tensor))
        return vars(tensor)[NODE]

    def fold_constant(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Constant-folds a call. Returns NotImplemented if its result is not known."""
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        known = op in SHAPE_ONLY or all(vars(x).get(VALUE) is not None for x in tensors)
        if not (known and is_pure(op) and _is_available(torch.device(device))):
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
            result = op(*positional, **keywords)
            return tree_map_only(Tensor, fake, result.zero_() if op in UNINITIALIZED else result)

    def record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Adds a node for a call, and returns fake tensors for its results."""
        # Quantizing may change strides, after which a view could fail where a reshape cannot.
        op = aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op
        positional, keywords = tree_map_only(Tensor, self.node_for, (args, kwargs))
        node = self.editor.call(self.like, op, *positional, **keywords)
        value = node.meta["val"]
        several = isinstance(value, list | tuple)
        parts = [node]
        if several and value:
            parts = [
                self.editor.call(self.like, operator.getitem, node, i) for i in range(len(value))
            ]
        tensors = [self.tensor_for(part) for part in parts]
        if op in SHAPE_ONLY:
            vars(tensors[0])[VALUE] = self.editor.constants[node] = None
        self.results += tensors
        return type(value)(tensors) if several else tensors[0]

    @contextlib.contextmanager
    def decomposing(self, op: OpOverload) -> Iterator[None]:
        """Traces a decomposition of ``op``, which may call ``op`` without being entered again."""
        self.being_decomposed.add(op)
        try:
            with self:
                yield
        finally:
            self.being_decomposed.discard(op)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Tries in turn: constant folding, our decomposition, a rule, PyTorch's decomposition."""
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if (result := self.fold_constant(op, args, kwargs)) is not NotImplemented:
            return result
        if (
            decomposition := decompositions(self.editor.profile).get(op)
        ) and op not in self.being_decomposed:
            positional, keywords = bind(op, args, kwargs)
            with self.decomposing(op):
                if (result := decomposition(*positional, **keywords)) is not NotImplemented:
                    return result
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, FakeTensor)]
        constant = op in SHAPE_ONLY or all(VALUE in vars(x) for x in tensors)
        if rule_of(op, self.editor.profile) or (constant and is_pure(op)):
            return self.record(op, args, kwargs)
        with self:
            result = op.decompose(*args, **kwargs)
            if result is NotImplemented and op in core_decompositions():
                result = core_decompositions()[op](*args, **kwargs)
        if result is NotImplemented:
            raise NoRule(str(op))
        return result
