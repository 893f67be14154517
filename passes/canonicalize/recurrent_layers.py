"""Gives long recurrent layers the form that ``passes/fx/recurrence.py`` describes."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx import nodes, recurrence
from torch_ethosu.passes.legalize.registry import decompositions
from torch_ethosu.passes.legalize.rules import recurrent

#: A module is unrolled if it has fewer time steps, or fewer steps in all its layers and directions.
MIN_LENGTH, MIN_STEPS = 4, 17


def _is_long(editor: Editor, node: Node) -> bool:
    x, _, weights, _, depth, dropout, training, bidirectional, batch_first = nodes.arguments(node)
    if (dropout and training) or x in editor.constants or nodes.dtype_of(x) is not torch.float32:
        return False
    if any(editor.evaluate(weight) is None for weight in weights):
        return False
    length = x.meta["val"].shape[1 if batch_first else 0]
    return bool(length >= MIN_LENGTH and length * depth * (1 + bidirectional) >= MIN_STEPS)


def keep_one_step(editor: Editor) -> None:
    """Decomposes each long LSTM, GRU or RNN into one step, if the module's flow can compile that.

    Before:  lstm(x, ...)
    After:   states_after(step(linear(x), states_before(linear(x), ...)))
    """
    if not editor.module.meta.get(recurrence.KEEP_LOOPS) or editor.is_qat:
        return
    for op, unrolled in recurrent.UNROLLED.items():
        if decompositions().get(op) is not unrolled:  # the user has registered another
            continue
        for node in editor.graph.find_nodes(op="call_function", target=op):
            if is_selected(node) and _is_long(editor, node):
                rolled = functools.partial(recurrent.as_one_step, compat.name_of(op))
                editor.replace(node, editor.trace(node, rolled, *nodes.arguments(node)))
