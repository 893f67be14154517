"""Warns of random numbers, and gives uninitialized tensors a value."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support.compat import tree_leaves
from torch_ethosu._support.warnings import AccuracyWarning
from torch_ethosu.passes.canonicalize.editor import SHAPE_ONLY, Editor, is_selected
from torch_ethosu.passes.fx.nodes import aten, example, is_float, is_getitem, origin_of
from torch_ethosu.passes.fx.unpredictable import UNINITIALIZED, is_random

# Besides the views, these only move their operands' elements.
_MOVES = (
    *(aten.clone.default, aten.copy.default, aten.cat.default, aten.stack.default),
    *(aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default),
    *(aten.index_put.default, aten.index_select.default, aten.index.Tensor, aten.fill.Tensor),
    *(aten.index_copy.default, aten.scatter.src),
)


def warn_of_random_numbers(editor: Editor) -> None:
    """Warns that the program will not draw the random numbers that PyTorch does."""
    drawing = [node for node in editor.graph.nodes if is_selected(node) and is_random(node)]
    # Quantization-aware training keeps dropout until the model is put in eval mode.
    if drawing and not editor.is_qat:
        named = "".join(f"\n  {text}" for text in dict.fromkeys(map(str, map(origin_of, drawing))))
        warnings.warn(
            "these operators draw random numbers. The program draws its own on the CPU, so its "
            "results differ from PyTorch's and from run to run. To avoid that, pass the numbers as "
            f"an input:{named}",
            AccuracyWarning,
            stacklevel=2,
        )


def _moved(editor: Editor, node: Node, unwritten: dict[Node, Tensor]) -> Tensor | None:
    """Returns where a call's result is unwritten, or None if the call computes with its operands.

    The call is run on tensors that hold 1 for each unwritten element, and 0 for the others.
    """
    if not (node.target in _MOVES or is_getitem(node) or getattr(node.target, "is_view", False)):
        return None
    is_indexed = any(word in str(node.target) for word in ("index", "scatter.src"))
    indices = tree_leaves(node.args[1 : -1 if len(node.args) > 3 else 3]) if is_indexed else []
    operands = {}
    for x in node.all_input_nodes:
        if x in unwritten:
            operands[x] = unwritten[x]
        elif x in indices and not is_float(x):
            operands[x] = editor.evaluate(x)
        else:
            operands[x] = torch.zeros(example(x).shape, dtype=example(x).dtype)
    if any(value is None for value in operands.values()):
        return None
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), operands.get)
    op = aten.reshape.default if node.target is aten.view.default else node.target
    return op(*args, **kwargs)  # type: ignore[operator]


def _is_read_unwritten(editor: Editor, allocation: Node) -> bool:
    """Returns whether an element of an uninitialized tensor may be used before it is written."""
    value = example(allocation)
    unwritten = {allocation: torch.ones(value.shape, dtype=value.dtype)}
    for node in editor.graph.nodes:
        if node.target in SHAPE_ONLY or not any(x in unwritten for x in node.all_input_nodes):
            continue
        if is_random(node) and node.target is not aten.bernoulli.default:  # such as uniform_
            continue
        try:
            result = _moved(editor, node, unwritten)
        except RuntimeError:  # such as a view that depends on strides
            return True
        if result is None:
            return True
        if any(part.any() for part in tree_leaves(result)):
            unwritten[node] = result
    return False


def zero_uninitialized(editor: Editor) -> None:
    """Rewrites ``empty(...)`` to ``zeros(...)``, and warns if one of those zeros may be used."""
    for node in [node for node in editor.graph.nodes if node.target in UNINITIALIZED]:
        value = example(node)
        if not is_selected(node) or not value.numel():
            continue
        if _is_read_unwritten(editor, node):
            warnings.warn(
                f"the result of {origin_of(node)} is uninitialized, and may be used before all of "
                "it is written. The program fills it with zeros: use torch.zeros to say so",
                AccuracyWarning,
                stacklevel=2,
            )
        with editor.graph.inserting_before(node):
            options = {"dtype": value.dtype, "device": value.device}
            zeros = editor.call(node, aten.zeros.default, list(value.shape), **options)
        editor.replace(node, zeros)
