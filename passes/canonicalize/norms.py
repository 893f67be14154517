"""Recognises normalizations that a model writes out in elementary operators."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.legalize.patterns import RootMeanSquare, match_normalisation
from torch_ethosu.passes.legalize.registry import HINT, hint
from torch_ethosu.passes.legalize.rules.norm import unit_length


def _norm(found: RootMeanSquare, x: Tensor) -> Tensor:
    """Returns the matched normalization of ``x``.

    With a floor, or an epsilon outside the root, each row of unit length is scaled by a function
    of the row's own length. That length is measured without squaring, which would lose small rows.
    """
    if found.is_plain:
        return unit_length(x, found.axes, found.eps, found.factor)
    unit = hint(unit_length(x, found.axes, torch.finfo(x.dtype).tiny, 1.0), wide=True)
    length = hint(hint(x * unit, wide=True).mean(found.axes, keepdim=True), wide=True)
    if found.floor:
        share = (length / found.floor).clamp(0, 1)
    else:
        share = 1 - (length.relu() / found.outer_eps + 1).reciprocal()
    return unit * hint(share * found.factor, wide=True)


def fuse_norms(editor: Editor) -> None:
    """Replaces a written-out normalization by the operator, whose intermediates keep more bits.

    Before:  x * rsqrt(mean(x * x, -1) + eps)
    After:   rms_norm(x, eps)
    """
    for node in list(editor.graph.nodes):
        if is_selected(node) and (found := match_normalisation(node, editor.value)):
            norm = editor.trace(node, functools.partial(_norm, found), found.x)
            if HINT in node.meta:
                norm.meta[HINT] = node.meta[HINT]
            editor.replace(node, norm)
    editor.remove_dead_nodes()
