"""Folds constants, and decomposes operators into those that have rules."""

from __future__ import annotations

import sys
from traceback import walk_tb

from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu._support.compat import OpOverload
from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, NoRule, is_selected
from torch_ethosu.passes.fx.nodes import arguments, aten, origin_of, refuse
from torch_ethosu.passes.ir.refusal import because_of_a_bug
from torch_ethosu.passes.legalize.registry import decompositions, rule_of

_OWN_PACKAGES = ("torch_ethosu", "torch", "numpy", *sys.stdlib_module_names)


def _is_same_call(a: Node, b: Node) -> bool:
    return a.target is b.target and arguments(a) == arguments(b) and a.kwargs == b.kwargs


def _may_be_rewritten(editor: Editor, node: Node) -> bool:
    """Returns whether tracing the call could give anything but the call itself."""
    op = node.target
    if not isinstance(op, OpOverload) or compat.schema_of(op).is_mutable or not is_selected(node):
        return False
    if node in editor.constants or all(x in editor.constants for x in node.all_input_nodes):
        return True
    has_rule = rule_of(op, editor.profile) is not None
    return not has_rule or op in decompositions(editor.profile) or op is aten.view.default


def _leave_to_cpu(node: Node, error: Exception) -> None:
    """Keeps a call whose decomposition failed on the CPU, unless that is the user's own."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    if any(name.partition(".")[0] not in _OWN_PACKAGES for name in modules):
        raise ValueError(f"the decomposition of {origin_of(node)} fails: {error!r}") from error
    node.meta[CONFIG] = None
    refuse(node, *because_of_a_bug("decomposition", error))


def decompose(editor: Editor) -> None:
    """Replaces each call by its constant value, or by its decomposition.

    Before:  matmul(x, t(self.w))
    After:   operators that have rules, reading one new constant that holds t(self.w)

    A decomposition registered with ``expands`` comes first. PyTorch's own is used for an operator
    that has no rule. If some piece still has no rule, the call stays whole, for the CPU.
    """
    for node in list(editor.graph.nodes):
        if compat.is_erased(node) or not _may_be_rewritten(editor, node):
            continue
        try:
            new = editor.trace(node, node.target, *node.args, **node.kwargs)
        except NoRule:
            continue
        except Exception as error:
            _leave_to_cpu(node, error)
            continue
        # An unchanged call keeps its node, and so its name.
        if not (isinstance(new, Node) and _is_same_call(new, node)):
            editor.replace(node, new)
    editor.remove_dead_nodes()
