"""Decides where a top-k runs."""

from __future__ import annotations

from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_selected
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir.refusal import Reason
from torch_ethosu.passes.legalize.registry import rule_of

_FREE = (aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims)


def _feeds_the_npu(node: Node) -> bool:
    """Returns whether an operator that is work for the NPU depends on this node."""
    seen, waiting = set[Node](), list(node.users)
    while waiting:
        if (user := waiting.pop()) not in seen:
            if is_selected(user) and rule_of(user.target) and user.target not in _FREE:
                return True
            seen.add(user)
            waiting += user.users
    return False


def keep_final_top_k_on_cpu(editor: Editor) -> None:
    """Leaves a top-k at the end of the model to the CPU, where it splits no delegate.

    On the NPU it is a sorting network of a hundred operations or more, which is worth its flash
    only if it saves a second delegate.
    """
    for node in editor.graph.find_nodes(op="call_function", target=aten.topk.default):
        if is_selected(node) and not _feeds_the_npu(node):
            text = "nothing after it runs on the NPU, and the CPU finds a top-k with less flash"
            nodes.refuse(node, Reason.CHEAPER_ON_CPU, text)
            for part in (node, *node.users):
                part.meta[CONFIG] = None
