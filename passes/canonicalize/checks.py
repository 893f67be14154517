"""Rejects a model that cannot be quantized, with a message that says what to change."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.canonicalize.aliases import is_batch_counter
from torch_ethosu.passes.canonicalize.dtypes import OTHER_FLOATS
from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx.nodes import aten, dtype_of, origin_of
from torch_ethosu.passes.legalize.registry import rule_of


def is_in_training_mode(node: Node) -> bool:
    """Returns whether the node is a dropout or a batch norm that was exported in training mode."""
    if node.target is aten.dropout.default:
        probability, training = node.args[1:3]
        return bool(probability and training)
    if node.target is aten.batch_norm.default:
        # Without running statistics, a batch norm has this flag set in eval mode too.
        running_mean, training = node.args[3], node.args[5]
        return bool(training) and running_mean is not None
    return is_batch_counter(node)


def _is_dynamic(value: object) -> bool:
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return any(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes)


def check_model(editor: Editor) -> None:
    """Raises for training mode outside QAT, dynamic shapes, and float types other than float32."""
    for node in editor.graph.nodes:
        if is_in_training_mode(node) and is_selected(node) and not editor.is_qat:
            raise ValueError(
                f"the model is in training mode ({origin_of(node)}): call .eval() before export"
            )
        if node.op == "placeholder" and _is_dynamic(node.meta.get("val")):
            raise ValueError(
                f"input '{node.name}' has a dynamic shape, but the NPU needs fixed shapes: "
                "export without dynamic_shapes, with one method for each shape"
            )
        is_source = node.op in ("placeholder", "get_attr")
        if is_source and node.users and dtype_of(node) in OTHER_FLOATS:
            raise TypeError(
                f"'{node.target}' is {dtype_of(node)}, and ExecuTorch quantizes only float32: "
                "call .float() on the model and its inputs before export"
            )


def check_weights(editor: Editor) -> None:
    """Raises if a constant holds NaN, or a weight holds infinity. A mask may hold infinity."""
    for node in filter(is_selected, editor.graph.nodes):
        rule = rule_of(node.target)
        if rule is None:
            continue
        for operand in node.all_input_nodes:
            value = editor.value(operand)
            if value is None or value.isfinite().all():
                continue
            if rule.weights(node) or value.isnan().any():
                raise ValueError(
                    f"the weights '{operand.target}' of {origin_of(node)} hold NaN or infinity"
                )
