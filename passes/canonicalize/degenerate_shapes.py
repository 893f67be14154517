"""Keeps tensors with no elements, or with no axes, from the rules and kernels that need some."""

from __future__ import annotations

import operator

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload, schema_of, tree_leaves
from torch_ethosu.passes.canonicalize.editor import Editor, is_pure, is_selected
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import arguments, aten, bind, example
from torch_ethosu.passes.fx.unpredictable import is_random

# The arguments in which PyTorch takes a tensor of rank 0 as one of shape [1], to apply `dim` to it.
_ALONG_DIM = ("self", "index", "indices", "src", "source")


def fold_empty_tensors(editor: Editor) -> None:
    """Replaces each tensor of no elements by a constant. Its readers can then be folded too.

    Before:  linear(x[:, :0], weight, bias)
    After:   linear(constant, weight, bias), which constant folding turns into the bias

    The NPU has no empty tensors, and several of ExecuTorch's kernels abort on one.
    """
    for node in list(editor.graph.nodes):
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or not isinstance(value.numel(), int) or value.numel():
            continue
        is_computed = is_selected(node) and (is_pure(node.target) or is_random(node))
        for user in list(node.users):
            if (is_computed or is_selected(user)) and not state.is_write(user):
                with editor.graph.inserting_before(user):
                    empty = torch.zeros(value.shape, dtype=value.dtype, device=value.device)
                    user.replace_input_with(node, editor.constant(empty))
        if is_computed and not node.users:
            editor.graph.erase_node(node)


def _scalar_operands(node: Node) -> list[int]:
    """Returns the positions of the operands of rank 0 in a call that works along an axis."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or not is_pure(op):
        return []
    if op is aten.select_scatter.default:  # its source has one axis less than the result
        return []
    names = [argument.name for argument in schema_of(op).arguments]
    if op.is_view or torch.Tag.view_copy in op.tags or not {"dim", "dims"} & set(names):
        return []
    return [
        position
        for position, (name, x) in enumerate(zip(names, arguments(node), strict=False))
        if name in _ALONG_DIM and isinstance(x, Node) and getattr(example(x), "ndim", 1) == 0
    ]


def give_scalars_an_axis(editor: Editor) -> None:
    """Rewrites a call along an axis of a tensor that has none.

    Before:  gather(x, 0, index), both of rank 0
    After:   gather(x.reshape(1), 0, index.reshape(1)).reshape(())
    """
    for node in list(filter(is_selected, editor.graph.nodes)):
        results = tree_leaves(node.meta.get("val"))
        if not (positions := _scalar_operands(node)) or node in editor.constants:
            continue
        args, kwargs = bind(node.target, node.args, node.kwargs)
        with editor.graph.inserting_before(node):
            for position in positions:
                args[position] = editor.call(node, aten.reshape.default, args[position], [1])
            try:
                parts = [call := editor.call(node, node.target, *args, **kwargs)]
            except (RuntimeError, IndexError):  # the operator gives rank 0 a meaning of its own
                editor.graph.erase_node(node.prev)
                continue
            if is_sequence := isinstance(call.meta["val"], list | tuple):
                parts = [editor.call(node, operator.getitem, call, i) for i in range(len(results))]
            if [example(x).numel() for x in parts] != [x.numel() for x in results]:
                continue
            pairs = zip(parts, results, strict=True)
            new = [editor.call(node, aten.reshape.default, x, list(y.shape)) for x, y in pairs]
        editor.replace(node, new if is_sequence else new[0])
    editor.remove_dead_nodes()
