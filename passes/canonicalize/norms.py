"""Recognises normalizations that a model writes out in elementary operators."""

from __future__ import annotations

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.legalize.patterns import match_normalisation
from torch_ethosu.passes.legalize.rules.norm import unit_length


def fuse_norms(editor: Editor) -> None:
    """Replaces a written-out normalization by the operator, whose intermediates keep more bits.

    Before:  x * rsqrt(mean(x * x, -1) + eps)
    After:   rms_norm(x, eps)
    """
    for node in list(editor.graph.nodes):
        if is_selected(node) and (found := match_normalisation(node, editor.value)):
            norm = editor.trace(node, unit_length, found.x, found.axes, found.eps, found.factor)
            editor.replace(node, norm)
    editor.remove_dead_nodes()
