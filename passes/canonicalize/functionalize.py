"""Removes from a graph what depends on storage: in-place operators, and ``as_strided``.

torchao puts no observer on the destination of an in-place operator, and freezes most buffers
that one writes.

PyTorch's functionalization does the work, but sees only the writes and the views of what they
write. Every other node stays as it is, with its name and config, and is not traced again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ethosu._support import compat
from torch_ethosu._support.compat import tree_map_only
from torch_ethosu.passes.canonicalize import buffers
from torch_ethosu.passes.canonicalize.aliases import (
    Aliases,
    destinations_of,
    is_in_place,
    memory_order,
)
from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.canonicalize.in_place import simplify_in_place_calls
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import arguments, aten, example, is_getitem, origin_of

# The attribute in which a fake tensor keeps the node that computes it.
_NODE = "torch_ethosu_node"
_STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default)
# PyTorch's inverse of unfold clears what lies between the windows, and diagonal's has no rule.
_STRIDED_VIEWS = (aten.as_strided.default, aten.unfold.default, aten.diagonal.default)


class _Recorder(compat.TorchDispatchMode):
    """Adds a node for each operator that functionalization calls.

    Its tensors are all contiguous: ``Aliases`` has already decided all that depends on strides.
    """

    def __init__(self, editor: Editor) -> None:
        super().__init__()
        self.editor = editor
        #: The node whose source line and config the new nodes get.
        self.like: Node = editor.graph.output_node()
        #: The memory order of the tensor that ``as_strided`` addresses, if it is not contiguous.
        self.order: list[int] | None = None
        self._symbols: dict[str, Node] = {}

    def tensor_for(self, node: Node) -> Any:
        """Returns the fake tensor that stands for a node, or its value if that is no tensor."""
        value = node.meta["val"]
        if not isinstance(value, Tensor):
            self._symbols[str(value)] = node
            return value
        with self.editor.fake_mode:
            tensor = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        vars(tensor)[_NODE] = node
        return tensor

    def run(self, like: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Calls a function of functional tensors, and adds its nodes at the insertion point."""
        self.like = like
        try:
            with self.editor.fake_mode, compat.below_autograd(), self, compat.functionalizing():
                return function(*args, **kwargs)
        except (RuntimeError, KeyError) as error:
            raise NotImplementedError(
                f"{origin_of(like)} is part of a write in place that PyTorch cannot functionalize: "
                "compute a new tensor instead"
            ) from error

    def node_for(self, like: Node, functional: Tensor) -> Node:
        """Returns a node for what a functional tensor holds after the writes so far."""
        return vars(self.run(like, compat.from_functional, functional))[_NODE]

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return self.editor.call(self.like, op, *args, **kwargs)

    def _strided(self, base: Node, new: Node | None, *layout: Any) -> Node:
        """Adds ``as_strided`` of a tensor, or the write of ``new`` to those elements."""
        order = self.order or list(range(example(base).dim()))
        is_permuted = order != sorted(order)
        stored = self._call(aten.permute.default, base, order) if is_permuted else base
        result = self._indexed(self._call(aten.reshape.default, stored, [-1]), new, *layout)
        if new is None:
            return result
        result = self._call(aten.reshape.default, result, example(stored).shape)
        inverse = sorted(order, key=order.__getitem__)
        return self._call(aten.permute.default, result, inverse) if is_permuted else result

    def _indexed(
        self, flat: Node, new: Node | None, size: Any, stride: Any, offset: Any = 0
    ) -> Node:
        """Reads or writes strided elements of a flat tensor, by a slice if one will do."""
        indices = torch.full((), offset := offset or 0)
        for count, step in zip(size, stride, strict=True):
            indices = indices[..., None] + torch.arange(count) * step
        indices = indices.flatten()
        steps = indices.diff().unique().tolist() or [1]
        values = new and self._call(aten.reshape.default, new, [-1])
        if len(steps) == 1 and steps[0] > 0:
            bounds = (0, offset, offset + len(indices) * steps[0], steps[0])
            if values:
                return self._call(aten.slice_scatter.default, flat, values, *bounds)
            part = self._call(aten.slice.Tensor, flat, *bounds)
        else:
            constant = self.editor.constant(indices.to(example(flat).device))
            if values:
                return self._call(aten.index_put.default, flat, [constant], values)
            part = self._call(aten.index_select.default, flat, 0, constant)
        return self._call(aten.reshape.default, part, size)

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return vars(value)[_NODE]
        is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
        return self._symbols[str(value)] if is_symbolic else value

    def _one_by_one(self, op: Any, args: Any, kwargs: Any) -> list[Tensor]:
        """Records a ``foreach`` operator as one plain call for each tensor."""
        plain, results = getattr(aten, compat.name_of(op).removeprefix("_foreach_")), []
        for index in range(len(args[0])):
            own = [each[index] if isinstance(each, list | tuple) else each for each in args]
            # Only addcmul and addcdiv have a fourth operand, which is a keyword in the plain form.
            keywords = kwargs | ({"value": own.pop()} if len(own) == 4 else {})
            with self:
                results.append(plain(*own, **keywords))
        return results

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.name_of(op).startswith("_foreach_"):
            return self._one_by_one(op, args, kwargs or {})
        if op.namespace == "prim":
            return op(*args, **(kwargs or {}))
        args, kwargs = compat.tree_map(self._operand, (args, kwargs or {}))
        with compat.without_dispatch_modes(), compat.functionalizing(False):
            if op is aten.as_strided.default:
                node = self._strided(args[0], None, *args[1:])
            elif op is aten.as_strided_scatter.default:
                node = self._strided(*args)
            else:
                op = aten.reshape.default if op is aten.view.default else op
                node = self._call(op, *args, **kwargs)
            value = node.meta["val"]
            if not isinstance(value, list | tuple):
                return self.tensor_for(node)
            parts = (self._call(operator.getitem, node, index) for index in range(len(value)))
            return type(value)(map(self.tensor_for, parts))


def _call_or_decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Calls an operator. Some composite ones, such as ``fill_diagonal_``, must be decomposed."""
    result = op.decompose(*args, **kwargs)
    return op(*args, **kwargs) if result is NotImplemented else result


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]
    return compat.storage_id(tensor), tensor.dtype, tensor.shape, strides, tensor.storage_offset()


class _Functionalizer:
    """Walks a graph in order, and points each read of the given bases at their latest value."""

    def __init__(self, editor: Editor, aliases: Aliases, bases: set[Node]) -> None:
        self.editor, self.aliases, self.recorder = editor, aliases, _Recorder(editor)
        #: The functional tensor of each base and of each of its views.
        self.functional: dict[Node, Any] = {}
        #: The views whose functional tensor is ``as_strided`` of their base.
        self.strided: set[Node] = set()
        #: The first operand that a call had before it was pointed at the latest value.
        self.operand_of: dict[Node, Node] = {}
        #: For each base, the nodes that hold it and its views since its last write.
        self.values: dict[Node, dict[Node, Node]] = {base: {base: base} for base in bases}

    def is_tracked(self, node: Node) -> bool:
        return self.aliases.base_of(node) in self.values

    def current(self, node: Node) -> Node:
        """Returns a node for what this tensor holds after the writes so far."""
        if not self.is_tracked(node):
            return node
        values = self.values[self.aliases.base_of(node)]
        if node not in values:
            values[node] = self.synchronized(node, like=node)
        return values[node]

    def synchronized(self, node: Node, like: Node) -> Node:
        """Adds the nodes that apply the writes so far to a base or a view."""
        self.recorder.order = memory_order(self.aliases.fake(self.aliases.base_of(node)))
        return self.recorder.node_for(like, self.functional[node])

    def wrap(self, node: Node) -> Any:
        """Returns a new functional tensor with the node's value, and no views."""
        tensor = self.recorder.tensor_for(node)
        return compat.to_functional(tensor) if isinstance(tensor, Tensor) else tensor

    def strided_view(self, node: Node, base: Node) -> Tensor:
        """Returns the functional tensor of any view, as ``as_strided`` of its flattened base."""
        view, order = self.aliases.fake(node), memory_order(base.meta["val"])
        size, stride, offset = view.shape, view.stride(), view.storage_offset()
        last = offset + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
        owner = self.aliases.fake(base)
        is_inside = compat.storage_id(view) == compat.storage_id(owner) and last < owner.numel()
        if order is None or not is_inside:
            raise ValueError(
                f"{origin_of(node)} reads storage whose contents cannot be proved, because "
                f"'{base.name}' is a view of a larger tensor: call .contiguous() on it first"
            )
        self.strided.add(node)
        self.recorder.order = order
        return self.recorder.run(node, self.functional[base].as_strided, size, stride, offset)

    def part(self, node: Node) -> Tensor:
        """Returns the functional tensor of one of a list of views.

        PyTorch would compute the whole list again after each write to one of them.
        """
        call, index = node.args
        assert isinstance(call, Node)
        whole = self.operand_of.get(call)
        if whole in self.strided:
            whole = None
        if whole and call.target is aten.unbind.int:
            return self.recorder.run(node, self.functional[whole].select, arguments(call)[1], index)
        if not whole or not any(word in str(call.target) for word in ("split", "chunk")):
            return self.strided_view(node, self.aliases.base_of(node))
        view, outer = self.aliases.fake(node), self.aliases.fake(whole)
        axis = next((i for i, size in enumerate(view.shape) if size != outer.shape[i]), 0)
        start = (view.storage_offset() - outer.storage_offset()) // (outer.stride(axis) or 1)
        return self.recorder.run(node, self.functional[whole].narrow, axis, start, view.shape[axis])

    def view(self, node: Node) -> Tensor:
        """Returns the functional tensor of a view."""
        if is_getitem(node):
            return self.part(node)
        layout = _layout(self.aliases.fake(node))
        for operand in filter(self.functional.__contains__, node.all_input_nodes):
            if _layout(self.aliases.fake(operand)) == layout:  # such as dropout, or x[:]
                if operand in self.strided:
                    self.strided.add(node)
                return self.functional[operand]
        # PyTorch writes through no view of as_strided.
        is_strided = node.target in _STRIDED_VIEWS
        is_declared = any(result.alias_info for result in compat.schema_of(node.target).returns)
        if is_strided or not is_declared or self.strided.intersection(node.all_input_nodes):
            return self.strided_view(node, self.aliases.base_of(node))
        args, kwargs = map_arg(
            (node.args, node.kwargs),
            lambda x: self.functional[x] if x in self.functional else self.wrap(x),
        )
        return self.recorder.run(node, _call_or_decompose, node.target, args, kwargs)

    def write(self, node: Node) -> None:
        """Computes an in-place call out of place, and updates the bases of its destinations."""
        copies = {x: self.wrap(self.current(x)) for x in node.all_input_nodes}
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        self.recorder.order = None
        results = self.recorder.run(node, _call_or_decompose, node.target, args, kwargs)
        written = {x: self.recorder.node_for(node, copies[x]) for x in destinations_of(node)}
        for destination, new in written.items():
            base = self.aliases.base_of(destination)
            compat.write_functional(self.functional[destination], self.recorder.tensor_for(new))
            whole = self.synchronized(base, like=node)
            self.values[base] = {base: whole, destination: new}
        if node.users:
            nodes = tree_map_only(Tensor, lambda x: self.recorder.node_for(node, x), results)
            self.editor.replace(node, nodes)
        else:
            self.editor.graph.erase_node(node)

    def visit(self, node: Node) -> None:
        if _is_write(node):
            self.write(node)
            return
        if node.all_input_nodes and self.is_tracked(node.all_input_nodes[0]):
            self.operand_of[node] = node.all_input_nodes[0]
        if self.is_tracked(node):
            base = self.aliases.base_of(node)
            self.functional[node] = self.wrap(node) if base is node else self.view(node)
            if base is not node and (node.target is aten.as_strided.default or is_getitem(node)):
                return  # its readers get the functional form
            self.values[base][node] = node
        node.args, node.kwargs = map_arg((node.args, node.kwargs), self.current)
        if node.target is aten.view.default:  # a result may now have other strides
            node.target = aten.reshape.default


def _is_write(node: Node) -> bool:
    """Returns whether the node writes in place, and PyTorch knows its out-of-place form."""
    return is_in_place(node) and node.target.namespace == "aten"  # type: ignore[union-attr]


def _written_bases(editor: Editor, aliases: Aliases) -> list[Node]:
    writes = filter(_is_write, editor.graph.nodes)
    return list(dict.fromkeys(aliases.base_of(x) for n in writes for x in destinations_of(n)))


def _check_custom_writes(editor: Editor, aliases: Aliases) -> None:
    """Raises if a custom operator writes a tensor that is quantized, or that is written again."""
    custom = [node for node in editor.graph.nodes if is_in_place(node) and not _is_write(node)]
    writers = {aliases.base_of(x): node for node in custom for x in destinations_of(node)}
    for node in editor.graph.nodes if custom else ():
        if node not in custom and (is_selected(node) or _is_write(node)):
            for base in filter(writers.__contains__, map(aliases.base_of, node.all_input_nodes)):
                raise NotImplementedError(
                    f"{origin_of(writers[base])} writes in place what {origin_of(node)} reads, "
                    "and has no out-of-place form: make it return a new tensor"
                )


def functionalize(editor: Editor) -> None:
    """Rewrites in-place operators out of place, leaving one final write per buffer or input.

    Before:  self.cache[1:].add_(x); return f(self.cache)
    After:   new = slice_scatter(self.cache, self.cache[1:] + x, 0, 1)
             y = f(new); self.cache.copy_(new); return y
    """
    graph = editor.graph
    if not any(is_in_place(n) or n.target in _STRIDED for n in graph.nodes):
        return
    buffers.merge_attribute_reads(editor)
    assignments = buffers.find_assignments(editor)
    simplify_in_place_calls(editor)
    aliases = Aliases(editor)
    changed = buffers.keep_values_before_assignment(editor, aliases, assignments)
    if buffers.merge_shared_storage(editor, set(_written_bases(editor, aliases))) or changed:
        aliases = Aliases(editor)
    _check_custom_writes(editor, aliases)

    written = _written_bases(editor, aliases)
    strided = graph.find_nodes(op="call_function", target=aten.as_strided.default)
    functionalizer = _Functionalizer(editor, aliases, {*written, *map(aliases.base_of, strided)})
    for node in list(graph.nodes):
        if not compat.is_erased(node):
            with graph.inserting_before(node):
                functionalizer.visit(node)

    with graph.inserting_before(graph.output_node()):
        stored = [base for base in written if base.op in ("get_attr", "placeholder")]
        values = map(functionalizer.current, stored)
        # Otherwise, calibrating without no_grad would leave a buffer that cannot be exported.
        detached = [editor.call(value, aten.detach.default, value) for value in values]
        for base, value in zip(stored, detached, strict=True):
            editor.call(value, state.WRITE, base, value)
            if base.op == "get_attr":
                buffers.register_as_buffer(editor, base)
    editor.remove_dead_nodes()
