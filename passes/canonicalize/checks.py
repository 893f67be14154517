"""Rejects a model that cannot be quantized, with a message that says what to change."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_ethosu.passes.canonicalize.aliases import is_batch_counter
from torch_ethosu.passes.canonicalize.dtypes import OTHER_FLOATS
from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx.nodes import aten, dtype_of, origin_of
from torch_ethosu.passes.fx.training import is_in_training_mode, nodes_in
from torch_ethosu.passes.legalize.registry import rule_of


def _is_dynamic(value: object) -> bool:
    sizes = value.shape if isinstance(value, Tensor) else [value]
    return any(isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes)


def check_model(editor: Editor) -> None:
    """Raises for training mode outside QAT, dynamic shapes, and float types other than float32."""
    for node in nodes_in(editor.module):
        is_training = is_in_training_mode(node) or is_batch_counter(node)
        if is_training and is_selected(node) and not editor.is_qat:
            raise ValueError(
                f"the model is in training mode ({origin_of(node)}): call .eval() before export"
            )
        if node.target is aten._has_compatible_shallow_copy_type.default:
            raise NotImplementedError(
                f"export does not record an assignment to .data ({origin_of(node)}): "
                "write the tensor with copy_()"
            )
    for node in editor.graph.nodes:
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


def _is_finite(x: Tensor) -> bool:
    # The sum is quicker, and needs no memory. It can overflow, though.
    return bool((x.dtype is torch.float32 and x.sum().isfinite()) or x.isfinite().all())


def check_weights(editor: Editor) -> None:
    """Raises if a constant holds NaN, or a weight holds infinity. A mask may hold infinity."""
    for node in filter(is_selected, editor.graph.nodes):
        rule = rule_of(node.target)
        if rule is None:
            continue
        for operand in node.all_input_nodes:
            value = editor.value(operand)
            if value is None or _is_finite(value):
                continue
            if rule.weights(node) or value.isnan().any():
                raise ValueError(
                    f"the weights '{operand.target}' of {origin_of(node)} hold NaN or infinity"
                )
