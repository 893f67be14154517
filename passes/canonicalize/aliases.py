"""Finds which tensors of a graph share storage, and which of them are written."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from torch_ethosu._support.compat import OpOverload, schema_of, storage_id, tree_leaves
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.fx.nodes import aten, is_getitem

# These may return a view, though neither their schema nor a tag says so.
_UNDECLARED_VIEWS = (
    aten.einsum,
    aten.type_as,
    aten.broadcast_tensors,
    aten.meshgrid,
    aten.sum_to_size,
)


def is_batch_counter(node: Node) -> bool:
    """Returns whether the node increments a batch norm's counter. QAT needs it left in place."""
    if node.target is not aten.add_.Tensor:
        return False
    return str(node.all_input_nodes[0].target).endswith("num_batches_tracked")


def is_in_place(node: Node) -> bool:
    """Returns whether the node changes an operand, other than a batch norm's counter."""
    op = node.target
    return isinstance(op, OpOverload) and schema_of(op).is_mutable and not is_batch_counter(node)


def destinations_of(node: Node) -> list[Node]:
    """Returns the operands that an in-place call writes: ``self``, ``out``, or a list of them."""
    written = [
        node.args[index] if index < len(node.args) else node.kwargs.get(argument.name)
        for index, argument in enumerate(schema_of(node.target).arguments)
        if argument.is_write
    ]
    return [each for each in tree_leaves(written) if isinstance(each, Node)]


def memory_order(tensor: Tensor) -> list[int] | None:
    """Returns the axes from outermost to innermost, or None if the tensor has gaps or an offset."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    is_dense = not tensor.storage_offset() and tensor.permute(order).is_contiguous()
    return order if is_dense else None


def _storages(value: Any) -> set[int]:
    return {storage_id(each) for each in tree_leaves(value) if isinstance(each, Tensor)}


def _may_be_view(node: Node) -> bool:
    """Returns whether the schema, a tag or export's example values say that a call may alias."""
    op = node.target
    if not isinstance(op, OpOverload) or schema_of(op).is_mutable:
        return False
    if torch.Tag.maybe_aliasing_or_mutating in op.tags or op.overloadpacket in _UNDECLARED_VIEWS:
        return True
    if any(result.alias_info for result in schema_of(op).returns):
        return True
    operands = [x.meta.get("val") for x in node.all_input_nodes]
    return bool(_storages(node.meta.get("val")) & _storages(operands))


class Aliases:
    """The views of a graph, found by running its view operators on fake tensors.

    Whether ``reshape`` or ``contiguous`` copies depends on strides, so no schema can tell. The
    tensor that owns a view's storage is its *base*.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._fakes: dict[Node, Any] = {}
        self._owners: dict[int, Node] = {}
        #: The base of each view.
        self.bases: dict[Node, Node] = {}
        for node in editor.graph.nodes:
            if _may_be_view(node) or (is_getitem(node) and node.args[0] in self._fakes):
                self._run(node)

    def base_of(self, node: Node) -> Node:
        """Returns the node that owns this one's storage, which may be the node itself."""
        return self.bases.get(node, node)

    def fake(self, node: Node) -> Any:
        """Returns a fake tensor with the strides and storage that the node has in eager mode."""
        if node not in self._fakes:
            value = node.meta.get("val")
            self._fakes[node] = self._editor.fake(value) if isinstance(value, Tensor) else value
            if isinstance(value, Tensor):
                self._owners[storage_id(self._fakes[node])] = node
        return self._fakes[node]

    def _run(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self.fake)
        try:
            with self._editor.fake_mode:
                result = node.target(*args, **kwargs)  # type: ignore[operator]
        except RuntimeError:
            if node.target is not aten.as_strided.default:
                raise
            # It reaches past its base, which functionalization refuses.
            self.bases[node] = self.base_of(node.all_input_nodes[0])
            return
        self._fakes[node] = result
        if isinstance(result, Tensor):
            owner = self._owners.setdefault(storage_id(result), node)
            if owner is not node:
                self.bases[node] = owner
