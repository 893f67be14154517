"""Removes from a graph what depends on storage: in-place operators, and ``as_strided``.

torchao puts no observer on the destination of an in-place operator, and freezes most buffers
that one writes.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ethosu._support import compat
from torch_ethosu._support.compat import OpOverload, schema_of
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import arguments, aten, example, is_getitem, origin_of

# The in-place operators whose out-of-place name is not the same without its final underscore.
_OUT_OF_PLACE_NAMES = {
    "__iand__": "bitwise_and",
    "__ior__": "bitwise_or",
    "__ixor__": "bitwise_xor",
    "__ilshift__": "__lshift__",
    "__irshift__": "__rshift__",
}


def is_batch_counter(node: Node) -> bool:
    """Returns whether the node increments a batch norm's counter. QAT needs it left in place."""
    if node.target is not aten.add_.Tensor:
        return False
    return str(node.all_input_nodes[0].target).endswith("num_batches_tracked")


def _argument_types(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in schema_of(op).arguments]


def _out_of_place_form(node: Node) -> OpOverload | None:
    """Returns the operator that returns what this node writes, or None if it writes nothing."""
    op = node.target
    if not isinstance(op, OpOverload) or not schema_of(op).is_mutable or is_batch_counter(node):
        return None
    name = compat.name_of(op)
    name = _OUT_OF_PLACE_NAMES.get(name, name.removesuffix("_"))
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        if not schema_of(other).is_mutable and _argument_types(other) == _argument_types(op):
            return other
    if any(first.alias_info and first.alias_info.is_write for first in schema_of(op).arguments[:1]):
        raise NotImplementedError(
            f"{origin_of(node)} writes in place, and has no out-of-place form"
        )
    return None


class _Functionalizer:
    """Walks a graph in order, and redirects each read to the latest value of its tensor.

    A view has a base, which may itself be a view. The tensor that owns the storage is their root.
    """

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        #: The base of each view.
        self.bases: dict[Node, Node] = {}
        #: For each view, a fake tensor that shares storage with its base as the real one does.
        self.fake_views: dict[Node, Any] = {}
        #: The latest value of each root that has been written.
        self.latest: dict[Node, Node] = {}
        #: For each such root, the values of its views that are valid since the last write.
        self.valid_views: dict[Node, dict[Node, Node]] = {}
        #: The destination of each in-place call, which is also its result.
        self.destinations: dict[Node, Node] = {}

    def root(self, node: Node) -> Node:
        while node in self.bases:
            node = self.bases[node]
        return node

    def fake(self, node: Node) -> Any:
        return self.fake_views.get(node, node.meta["val"])

    def current(self, node: Node, before: Node) -> Node:
        """Returns a node for what this tensor holds after the writes so far."""
        root = self.root(node)
        if root not in self.latest:
            return node
        views = self.valid_views[root]
        if node not in views:
            base = self.current(self.bases[node], before)
            with self.editor.graph.inserting_before(before):
                op = aten.reshape.default if node.target is aten.view.default else node.target
                views[node] = self.editor.call(node, op, base, *node.args[1:], **node.kwargs)
        return views[node]

    def record_if_view(self, node: Node) -> None:
        """Records the node as a view if its result shares storage with its first operand."""
        base = node.args[0] if node.args else None
        if not isinstance(base, Node) or example(node) is None:
            return
        op = node.target
        results = schema_of(op).returns if isinstance(op, OpOverload) else []
        may_alias = (
            (results and results[0].alias_info)
            or op is aten.dropout.default
            or (is_getitem(node) and base in self.bases)
        )
        if not may_alias:
            return
        args, kwargs = map_arg((node.args, node.kwargs), self.fake)
        with self.editor.fake_mode, torch.no_grad():
            result = op(*args, **kwargs)  # type: ignore[operator]
        first = result if isinstance(result, Tensor) else result[0]
        if compat.storage_id(first) == compat.storage_id(self.fake(self.root(base))):
            self.bases[node], self.fake_views[node] = base, result

    def indices_in_base(self, view: Node, base: Node) -> Tensor:
        """Returns, for each element of a view, its index in the flattened base."""
        whole, part = self.fake(base), self.fake(view)
        with compat.without_dispatch_modes():
            storage = torch.empty(
                whole.untyped_storage().nbytes() // whole.element_size(), dtype=torch.int64
            )
            indices = torch.arange(whole.numel()).reshape(whole.shape)
            storage.as_strided(whole.shape, whole.stride(), whole.storage_offset()).copy_(indices)
            return storage.as_strided(part.shape, part.stride(), part.storage_offset())

    def update_base(self, view: Node, base: Node, new: Node, at: Node) -> Node:
        """Returns a base's value after ``new`` is written to its view, in the cheapest form."""
        shape, old = tuple(self.fake(base).shape), self.current(base, at)
        call = functools.partial(self.editor.call, at)
        written = self.indices_in_base(view, base)
        everything = torch.arange(self.fake(base).numel()).reshape(shape)

        # The view is a reshape.
        if torch.equal(written.flatten(), everything.flatten()):
            return new if written.shape == shape else call(aten.reshape.default, new, shape)
        # The view is a permutation.
        if written.dim() == len(shape) and written.numel() == everything.numel():
            strides = [
                int(written.select(axis, min(1, size - 1)).min())
                for axis, size in enumerate(written.shape)
            ]
            order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
            if torch.equal(written.permute(order).flatten(), everything.flatten()):
                return call(aten.reshape.default, call(aten.permute.default, new, order), shape)
        # The view is a slice along one axis.
        for axis, coordinates in enumerate(torch.unravel_index(written.flatten(), shape)):
            kept = coordinates.unique().tolist()
            step = kept[1] - kept[0] if len(kept) > 1 else 1
            bounds = (axis, kept[0], kept[-1] + 1, step)
            part = aten.slice.Tensor(everything, *bounds)
            if torch.equal(part.flatten(), written.flatten()):
                reshaped = call(aten.reshape.default, new, part.shape)
                return call(aten.slice_scatter.default, old, reshaped, *bounds)
        # Any other view is scattered element by element.
        flat_old, flat_new = (call(aten.reshape.default, each, [-1]) for each in (old, new))
        indices = self.editor.constant(written.flatten().to(self.fake(base).device))
        scattered = call(aten.index_put.default, flat_old, [indices], flat_new)
        return call(aten.reshape.default, scattered, shape)

    def rewrite_in_place(self, node: Node, op: OpOverload, destination: Node) -> None:
        """Computes an in-place call with ``op``, and updates each base of its destination."""
        with self.editor.graph.inserting_before(node):
            new = self.editor.call(node, op, *node.args, **node.kwargs)
            if example(new).shape != example(destination).shape:  # such as unsqueeze_
                node.replace_all_uses_with(new)
                destination.replace_all_uses_with(new, lambda user: user > node)
                return
            dtype = example(destination).dtype
            if example(new).dtype != dtype:
                new = self.editor.call(node, aten._to_copy.default, new, dtype=dtype)
            values, tensor = {destination: new}, destination
            while tensor in self.bases:
                base = self.bases[tensor]
                if is_getitem(tensor):  # its base is a list of views, such as the result of split
                    base = self.bases[base]
                values[base] = self.update_base(tensor, base, values[tensor], node)
                tensor = base
        self.latest[tensor], self.valid_views[tensor] = values[tensor], values
        self.destinations[node] = destination

    def rewrite_as_strided(self, node: Node, base: Node) -> Node:
        """Returns an ``index_select`` of the root that gives the same as an ``as_strided``."""
        _, size, stride, offset = arguments(node)
        root = self.root(base)
        owner = self.fake(root)
        start = self.fake(base).storage_offset() if offset is None else offset
        last = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
        order = sorted(range(owner.dim()), key=owner.stride, reverse=True)
        fills_storage = not owner.storage_offset() and owner.permute(order).is_contiguous()
        if not fills_storage or last >= owner.numel():
            raise ValueError(
                f"{origin_of(node)} reads storage whose contents cannot be proved, because "
                f"'{root.name}' is a view of a larger tensor: call .contiguous() on it first"
            )

        def gather(tensor: Tensor) -> Tensor:
            indices = torch.full((), start, device=tensor.device)
            for count, step in zip(size, stride, strict=True):
                indices = indices[..., None] + torch.arange(count, device=tensor.device) * step
            storage = tensor.permute(order).reshape(-1)
            return storage.index_select(0, indices.reshape(-1)).reshape(size)

        return self.editor.trace(node, gather, self.current(root, node))

    def run(self) -> list[Node]:
        """Rewrites the graph, and returns the buffers and inputs that it wrote."""
        graph, rewritten = self.editor.graph, []
        for node in list(graph.nodes):
            node.args, node.kwargs = map_arg(
                (node.args, node.kwargs), lambda x: self.destinations.get(x, x)
            )
            first_operand = node.args[0] if node.args else None
            op = _out_of_place_form(node)
            if op is None and node.op == "call_function" and not is_batch_counter(node):
                self.record_if_view(node)
            if node.target is aten.as_strided.default:
                assert isinstance(first_operand, Node)
                node.replace_all_uses_with(self.rewrite_as_strided(node, first_operand))
                continue
            node.args, node.kwargs = map_arg(
                (node.args, node.kwargs), functools.partial(self.current, before=node)
            )
            root = self.root(node)
            if root is not node and root in self.latest:
                self.valid_views[root][node] = node
            if op is not None:
                assert isinstance(first_operand, Node)
                self.rewrite_in_place(node, op, first_operand)
                rewritten.append(node)
        for node in reversed(rewritten):
            graph.erase_node(node)
        return [root for root in self.latest if root.op in ("get_attr", "placeholder")]


def functionalize(editor: Editor) -> None:
    """Rewrites in-place operators out of place, leaving one final write per buffer or input.

    Before:  self.cache[1:].add_(x); return f(self.cache)
    After:   new = slice_scatter(self.cache, self.cache[1:] + x, 0, 1)
             y = f(new); self.cache.copy_(new); return y
    """
    graph = editor.graph
    if not any(_out_of_place_form(n) or n.target is aten.as_strided.default for n in graph.nodes):
        return
    # Two reads of one attribute are one tensor, so they must be one node.
    first_read: dict[object, Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        node.replace_all_uses_with(first_read.setdefault(node.target, node))
    functionalizer = _Functionalizer(editor)
    written = functionalizer.run()
    with graph.inserting_before(graph.output_node()):
        values = [functionalizer.latest[root] for root in written]
        # Otherwise, calibrating without no_grad would leave a buffer that cannot be exported.
        values = [editor.call(value, aten.detach.default, value) for value in values]
        for root, value in zip(written, values, strict=True):
            editor.call(value, state.WRITE, root, value)
