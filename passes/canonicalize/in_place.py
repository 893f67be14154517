"""Simplifies in-place calls before functionalization, so that each only writes values."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu.passes.canonicalize.aliases import destinations_of, is_in_place, memory_order
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import arguments, aten, attribute, example, origin_of

# PyTorch decomposes these into random numbers, after which QAT could not switch them off.
_RANDOM = ("dropout_", "feature_dropout_", "alpha_dropout_", "feature_alpha_dropout_", "rrelu_")


def _out_of_place(op: compat.OpOverload) -> compat.OpOverload | None:
    """Returns ``foo`` for ``foo_`` or ``foo.out``, if one has the same operands and writes none."""

    def types(each: compat.OpOverload) -> list[str]:
        return [
            str(argument.type)
            for argument in compat.schema_of(each).arguments
            if not argument.is_out
        ]

    packet = getattr(getattr(torch.ops, op.namespace), compat.name_of(op).removesuffix("_"), None)
    for overload in packet.overloads() if packet else ():
        other = getattr(packet, overload)
        if not compat.schema_of(other).is_mutable and types(other) == types(op):
            return other
    return None


def _replace_from_here(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new, lambda user: user > new)


def _as_view(editor: Editor, node: Node) -> Node:
    """Returns a view in place of a call that changes only a tensor's shape, strides or storage."""
    tensor, result = node.all_input_nodes[0], example(node)
    if node.target is aten.set_.source_Tensor:
        return editor.call(node, aten.alias.default, node.args[1])
    if node.target in (aten.resize_.default, aten.resize_as_.default):
        if result.shape == example(tensor).shape:
            return editor.call(node, aten.alias.default, tensor)
        if not example(tensor).numel():
            return editor.call(node, aten.new_zeros.default, tensor, result.shape)
        if result.numel() <= example(tensor).numel():
            layout = (result.shape, result.stride())
            return editor.call(node, aten.as_strided.default, tensor, *layout)
    elif op := _out_of_place(node.target):  # type: ignore[arg-type]
        return editor.call(node, op, *node.args, **node.kwargs)
    raise NotImplementedError(
        f"{origin_of(node)} gives a tensor new storage in place, whose contents are unknown: "
        "create a new tensor instead"
    )


def _rewrite_metadata_changes(editor: Editor) -> None:
    """Rewrites ``y.t_(); f(y)`` to ``f(y.t())``, and likewise ``squeeze_``, ``set_`` and others."""
    #: For each view that now stands for a buffer, that buffer and the call that changed it.
    buffers: dict[Node, tuple[Node, Node]] = {}
    for node in list(filter(is_in_place, editor.graph.nodes)):
        if torch.Tag.inplace_view not in node.target.tags:
            continue
        tensor = node.all_input_nodes[0]
        with editor.graph.inserting_after(node):
            view = _as_view(editor, node)
        if tensor.op == "get_attr" or tensor in buffers:
            buffers[view] = buffers.pop(tensor, (tensor,))[0], node
        _replace_from_here(tensor, view)
        editor.replace(node, view)
    for view, (buffer, node) in buffers.items():
        before, after = example(buffer), example(view)
        is_same = (before.shape, before.stride()) == (after.shape, after.stride())
        if not is_same or node.target is aten.set_.source_Tensor:
            raise NotImplementedError(
                f"{origin_of(node)} changes the shape, strides or storage of '{buffer.target}' in "
                "place, and a program's state is fixed in these: write its values with copy_()"
            )


def _forward_results(editor: Editor, node: Node) -> None:
    """Rewrites ``z = y.add_(1); f(z)`` to ``y.add_(1); f(y)``. It resizes ``out`` if need be."""
    results = compat.schema_of(node.target).returns
    if not results or not all(result.alias_info for result in results):
        return
    destinations = destinations_of(node)[-len(results) :]
    for index, value in enumerate(compat.tree_leaves(node.meta.get("val", []))):
        old = destinations[index]
        if value.shape != example(old).shape:
            with editor.graph.inserting_before(node):
                destinations[index] = editor.call(node, aten.new_zeros.default, old, value.shape)
            _replace_from_here(old, destinations[index])
    if len(results) == 1:
        node.replace_all_uses_with(destinations[0])
    for getitem in list(node.users):
        editor.replace(getitem, destinations[getitem.args[1]])  # type: ignore[index]


def _split_off_write(editor: Editor, node: Node) -> None:
    """Rewrites ``foo_(y)`` to ``y.copy_(foo(y))``, where PyTorch would not keep ``foo`` whole."""
    op = node.target
    assert isinstance(op, compat.OpOverload)
    is_wanted = op.namespace != "aten" or compat.name_of(op) in _RANDOM or "out" in node.kwargs
    if is_wanted and (twin := _out_of_place(op)) and not node.users:
        kwargs = {name: each for name, each in node.kwargs.items() if name != "out"}
        with editor.graph.inserting_before(node):
            value = editor.call(node, twin, *node.args, **kwargs)
            editor.call(node, state.WRITE, destinations_of(node)[0], value)
        editor.graph.erase_node(node)


def _fold_renorm(editor: Editor, node: Node) -> None:
    """Applies an embedding's ``max_norm`` to all rows now, if only look-ups can see the table.

    PyTorch applies it to each row when that is first looked up, which gives the same.
    """
    detached, _, *limit = arguments(node)
    table = detached.args[0] if detached.target is aten.detach.default else detached
    if table.op != "get_attr" or editor.is_trained(weight := attribute(table)):
        return
    renorms = [
        user
        for reader in table.users
        for user in (reader.users if reader.target is aten.detach.default else [reader])
        if user.target is not aten.embedding.default
    ]
    if any(each.target is not node.target or arguments(each)[2:] != limit for each in renorms):
        return
    indices = {each.args[1] for each in renorms}
    lookups = [user for user in table.users if user.target is aten.embedding.default]
    if any(lookup.args[1] not in indices for lookup in lookups):
        return
    rows = torch.arange(len(weight), device=weight.device)
    limited: Tensor = aten.embedding_renorm_.default(weight.detach().clone(), rows, *limit)
    with editor.graph.inserting_before(table):
        table.replace_all_uses_with(editor.constant(limited))
    for each in renorms:
        editor.graph.erase_node(each)


def _rewrite_strided_scatter(editor: Editor, node: Node) -> None:
    """Rewrites ``as_strided_scatter(x, new, ...)`` to a write into a view of a clone."""
    x, new, *layout = arguments(node)
    if memory_order(example(x)) is not None:
        with editor.graph.inserting_before(node):
            clone = editor.call(node, aten.clone.default, x)
            view = editor.call(node, aten.as_strided.default, clone, *layout)
            editor.call(node, state.WRITE, view, new)
        editor.replace(node, clone)


def simplify_in_place_calls(editor: Editor) -> None:
    """Leaves only in-place calls that keep their operands' shapes, and read no result of one."""
    for node in editor.graph.find_nodes(op="call_function", target=aten.as_strided_scatter.default):
        _rewrite_strided_scatter(editor, node)
    _rewrite_metadata_changes(editor)
    for node in list(filter(is_in_place, editor.graph.nodes)):
        _forward_results(editor, node)
    for node in list(filter(is_in_place, editor.graph.nodes)):
        if compat.is_erased(node):
            continue
        if node.target is aten.embedding_renorm_.default:
            _fold_renorm(editor, node)
        else:
            _split_off_write(editor, node)
