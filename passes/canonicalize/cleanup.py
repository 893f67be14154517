"""Removes nodes that compute nothing, or nothing new."""

from __future__ import annotations

from torch.fx import Node

from torch_ethosu._support.compat import OpOverload
from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_pure, is_selected
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.fx.training import is_in_training_mode
from torch_ethosu.passes.legalize.registry import rule_of
from torch_ethosu.passes.legalize.rules.reduce import axes_of

_REDUCTIONS = (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default)


def remove_assertions(editor: Editor) -> None:
    """Removes ``_assert_tensor_metadata`` nodes.

    They repeat what export has already proved, and would keep float tensors alive.
    """
    assertion = aten._assert_tensor_metadata.default
    for node in editor.graph.find_nodes(op="call_function", target=assertion):
        editor.graph.erase_node(node)


def remove_aliases(editor: Editor) -> None:
    """Rewrites ``alias(x)`` to ``x``."""
    for node in editor.graph.find_nodes(op="call_function", target=aten.alias.default):
        editor.replace(node, node.args[0])


def _normalized_arguments(node: Node) -> str:
    """Returns a call's arguments as text, with defaults filled in and reduced axes normalized."""
    if not isinstance(node.target, OpOverload):
        return repr(node.args)
    args, kwargs = nodes.bind(node.target, node.args, node.kwargs)
    if node.target in _REDUCTIONS:
        args[1] = axes_of(nodes.example(args[0]).dim(), args[1])
    return repr((args, kwargs))


def merge_duplicates(editor: Editor) -> None:
    """Eliminates common subexpressions that have the same quantization config.

    Before:  a = mean(x, [-1]); b = mean(x, [2]); f(a, b)
    After:   a = mean(x, [-1]); f(a, a)

    Clones are kept, since their purpose is to be distinct tensors.
    """
    seen: dict[object, Node] = {}
    for node in list(editor.graph.nodes):
        if not (is_selected(node) and rule_of(node.target) and is_pure(node.target)):
            continue
        if is_in_training_mode(node) or node.target is aten.clone.default:
            continue
        key = (node.target, _normalized_arguments(node), id(node.meta[CONFIG]))
        if key in seen:
            editor.replace(node, seen[key])
        else:
            seen[key] = node
