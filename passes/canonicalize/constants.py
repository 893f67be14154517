"""Finds the nodes that depend on no input, and gives each reader its own copy of them."""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.canonicalize.aliases import is_batch_counter
from torch_ethosu.passes.canonicalize.editor import Editor, is_pure, is_selected
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import attribute
from torch_ethosu.passes.legalize.registry import VALUE


def find_constants(editor: Editor) -> None:
    """Fills ``editor.constants`` with unwritten attributes and all that is computed from them."""
    written = set(map(state.destination_of, state.writes(editor.graph)))
    written.update(state.shared_reads(editor.graph))
    written |= {node.args[0] for node in editor.graph.nodes if is_batch_counter(node)}
    for node in editor.graph.nodes:
        if node.op == "get_attr" and node not in written and isinstance(attribute(node), Tensor):
            node.meta.setdefault("val", editor.fake(attribute(node)))
            editor.mark_constant(node)
        elif VALUE in node.meta:  # a constant that a loop passes to its body
            editor.constants[node] = node.meta[VALUE]
        elif is_pure(node.target) and all(x in editor.constants for x in node.all_input_nodes):
            editor.constants.setdefault(node, None)


def _copy_constant(editor: Editor, node: Node) -> Node:
    """Copies a constant node, and the nodes that compute it, to the insertion point."""
    copy = editor.graph.node_copy(
        node, lambda x: _copy_constant(editor, x) if x in editor.constants else x
    )
    editor.constants[copy] = editor.constants[node]
    return copy


def unshare_constants(editor: Editor) -> None:
    """Gives each reader of a constant its own nodes for it. The tensor itself is not copied.

    Before:  w = self.w; linear(x, w); linear(y, w)
    After:   w1 = self.w; linear(x, w1); w2 = self.w; linear(y, w2)

    The readers may end up in different partitions, each of which needs the whole constant.
    """
    for node in list(editor.graph.nodes):
        if not is_selected(node) or node in editor.constants:
            continue
        for operand in node.all_input_nodes:
            is_computed = operand.op == "call_function"
            if operand in editor.constants and (len(operand.users) > 1 or is_computed):
                with editor.graph.inserting_before(node):
                    node.replace_input_with(operand, _copy_constant(editor, operand))
    editor.remove_dead_nodes()
