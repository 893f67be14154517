"""Removes what depends on storage from a graph: in-place operators, and ``as_strided``.

torchao puts no observer on the destination of an in-place operator, and freezes most buffers
that one writes. Afterwards the only writes are one ``copy_`` for each changed buffer or input.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload, without_dispatch_modes
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.fx.nodes import arguments, aten, example, is_getitem, origin_of

_OPERATOR_FORMS = {"__iand__": "bitwise_and", "__ior__": "bitwise_or", "__ixor__": "bitwise_xor"}
_OPERATOR_FORMS |= {"__ilshift__": "__lshift__", "__irshift__": "__rshift__"}


def counts_batches(node: Node) -> bool:
    """Batch norm's own counter, which torchao's QAT looks for just as it is."""
    first = node.all_input_nodes[0] if node.target is aten.add_.Tensor else None
    return first is not None and str(first.target).endswith("num_batches_tracked")


def _functional(node: Node) -> OpOverload | None:
    """The operator that returns what this one writes to its first argument."""
    op = node.target
    if not isinstance(op, OpOverload) or not op._schema.is_mutable or counts_batches(node):
        return None
    name, signature = op._opname, [(a.name, str(a.type)) for a in op._schema.arguments]
    packet = getattr(
        getattr(torch.ops, op.namespace), _OPERATOR_FORMS.get(name, name.removesuffix("_")), None
    )
    for overload in packet.overloads() if packet else ():
        schema = (candidate := getattr(packet, overload))._schema
        if not schema.is_mutable and [str(a.type) for a in schema.arguments] == [
            t for _, t in signature
        ]:
            return candidate
    if any(a.alias_info and a.alias_info.is_write for a in op._schema.arguments[:1]):
        raise NotImplementedError(
            f"{origin_of(node)} writes in place, and has no out-of-place form"
        )
    return None


class _Rewriter:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.parents: dict[Node, Node] = {}
        self.strided: dict[Node, Any] = {}  # fake tensors that alias each other as the real ones do
        self.latest: dict[Node, Node] = {}  # of each root that was written
        self.current_views: dict[Node, dict[Node, Node]] = {}  # by root, since its last write
        self.same: dict[Node, Node] = {}  # in-place results, and the tensors that they are

    def root(self, node: Node) -> Node:
        while node in self.parents:
            node = self.parents[node]
        return node

    def current(self, node: Node, before: Node) -> Node:
        """A node that gives what this one holds after the writes so far."""
        root = self.root(node)
        if root not in self.latest:
            return node
        views = self.current_views[root]
        if node not in views:
            base = self.current(self.parents[node], before)
            with self.editor.graph.inserting_before(before):
                op = aten.reshape.default if node.target is aten.view.default else node.target
                views[node] = self.editor.call(node, op, base, *node.args[1:], **node.kwargs)
        return views[node]

    def note_view(self, node: Node) -> None:
        base = node.args[0] if node.args else None
        if not isinstance(base, Node) or example(node) is None:
            return
        op = node.target
        may_alias = (
            isinstance(op, OpOverload) and op._schema.returns and op._schema.returns[0].alias_info
        )
        if not (
            may_alias or op is aten.dropout.default or (is_getitem(node) and base in self.parents)
        ):
            return
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), self.fake)
        with self.editor.fake_mode, torch.no_grad():
            result = op(*args, **kwargs)  # type: ignore[operator]
        first = result if isinstance(result, Tensor) else result[0]
        if first.untyped_storage()._cdata == self.fake(self.root(base)).untyped_storage()._cdata:
            self.parents[node], self.strided[node] = base, result

    def fake(self, node: Node) -> Any:
        return self.strided.get(node, node.meta["val"])

    def places(self, view: Node, base: Node) -> Tensor:
        """Where in its base each element of a view lies."""
        whole, part = self.fake(base), self.fake(view)
        with without_dispatch_modes():
            storage = torch.empty(
                whole.untyped_storage().nbytes() // whole.element_size(), dtype=torch.int64
            )
            numbers = torch.arange(whole.numel()).reshape(whole.shape)
            storage.as_strided(whole.shape, whole.stride(), whole.storage_offset()).copy_(numbers)
            return storage.as_strided(part.shape, part.stride(), part.storage_offset())

    def written_back(self, view: Node, base: Node, new: Node, at: Node) -> Node:
        """The base, after ``new`` was written to its view."""
        shape, old = tuple(self.fake(base).shape), self.current(base, at)
        places, call = self.places(view, base), lambda *args: self.editor.call(at, *args)
        numbers = torch.arange(self.fake(base).numel()).reshape(shape)
        if torch.equal(places.flatten(), numbers.flatten()):
            return new if places.shape == shape else call(aten.reshape.default, new, shape)
        if places.dim() == len(shape) and places.numel() == numbers.numel():
            steps = [int(places.select(a, min(1, n - 1)).min()) for a, n in enumerate(places.shape)]
            order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
            if torch.equal(places.permute(order).flatten(), numbers.flatten()):
                return call(aten.reshape.default, call(aten.permute.default, new, order), shape)
        for axis, along in enumerate(torch.unravel_index(places.flatten(), shape)):
            first, *others = along.unique().tolist()
            window = (axis, first, (others or [first])[-1] + 1, others[0] - first if others else 1)
            part = aten.slice.Tensor(numbers, *window)
            if torch.equal(part.flatten(), places.flatten()):
                return call(
                    aten.slice_scatter.default,
                    old,
                    call(aten.reshape.default, new, part.shape),
                    *window,
                )
        flat = [call(aten.reshape.default, each, [-1]) for each in (old, new)]
        indices = [self.editor.constant(places.flatten().to(self.fake(base).device))]
        return call(
            aten.reshape.default, call(aten.index_put.default, flat[0], indices, flat[1]), shape
        )

    def write(self, node: Node, op: OpOverload, target: Node) -> None:
        with self.editor.graph.inserting_before(node):
            new = self.editor.call(node, op, *node.args, **node.kwargs)
            if example(new).shape != example(target).shape:  # unsqueeze_, for one
                node.replace_all_uses_with(new)
                target.replace_all_uses_with(new, lambda user: user > node)
                return
            if example(new).dtype != example(target).dtype:
                new = self.editor.call(
                    node, aten._to_copy.default, new, dtype=example(target).dtype
                )
            views, tensor = {target: new}, target
            while tensor in self.parents:
                base = self.parents[tensor]
                base = self.parents[base] if is_getitem(tensor) else base
                views[base] = self.written_back(tensor, base, views[tensor], node)
                tensor = base
        self.latest[tensor], self.current_views[tensor] = views[tensor], views
        self.same[node] = target

    def resolve_strides(self, node: Node, base: Node) -> Node:
        root, (_, size, stride, offset) = self.root(base), arguments(node)
        owner = self.fake(root)
        start = self.fake(base).storage_offset() if offset is None else offset
        last = start + sum((count - 1) * step for count, step in zip(size, stride, strict=True))
        order = sorted(range(owner.dim()), key=owner.stride, reverse=True)
        if (
            owner.storage_offset()
            or not owner.permute(order).is_contiguous()
            or last >= owner.numel()
        ):
            raise ValueError(
                f"{origin_of(node)} addresses storage that cannot be proved: '{root.name}' is "
                "only a part of its buffer. Call .contiguous() on it first"
            )

        def gather(tensor: Tensor) -> Tensor:
            places = torch.full((), start, device=tensor.device)
            for count, step in zip(size, stride, strict=True):
                places = places[..., None] + torch.arange(count, device=tensor.device) * step
            return (
                tensor.permute(order).reshape(-1).index_select(0, places.reshape(-1)).reshape(size)
            )

        return self.editor.trace(node, gather, self.current(root, node))

    def run(self) -> list[Node]:
        graph, done = self.editor.graph, []
        for node in list(graph.nodes):
            node.args, node.kwargs = torch.fx.node.map_arg(
                (node.args, node.kwargs), lambda n: self.same.get(n, n)
            )
            base, op = next(iter(node.args), None), _functional(node)
            if op is None and node.op == "call_function" and not counts_batches(node):
                self.note_view(node)
            if node.target is aten.as_strided.default:
                assert isinstance(base, Node)
                node.replace_all_uses_with(self.resolve_strides(node, base))
                continue
            node.args, node.kwargs = torch.fx.node.map_arg(
                (node.args, node.kwargs), functools.partial(self.current, before=node)
            )
            if (root := self.root(node)) is not node and root in self.latest:
                self.current_views[root][node] = node
            if op is not None:
                assert isinstance(base, Node)
                self.write(node, op, base)
                done.append(node)
        for node in reversed(done):
            graph.erase_node(node)
        return [root for root in self.latest if root.op in ("get_attr", "placeholder")]


def remove_aliasing(editor: Editor) -> None:
    graph = editor.graph
    if not any(_functional(node) or node.target is aten.as_strided.default for node in graph.nodes):
        return
    first_read: dict[object, Node] = {}
    for node in graph.find_nodes(op="get_attr"):
        node.replace_all_uses_with(first_read.setdefault(node.target, node))
    rewriter = _Rewriter(editor)
    written = rewriter.run()
    with graph.inserting_before(graph.output_node()):
        # Detached, or calibrating without no_grad would leave a buffer that cannot be exported.
        values = [
            editor.call(rewriter.latest[root], aten.detach.default, rewriter.latest[root])
            for root in written
        ]
        for root, value in zip(written, values, strict=True):
            editor.call(value, aten.copy_.default, root, value)
