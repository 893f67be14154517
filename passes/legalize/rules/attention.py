"""Attention, as two matrix products around a softmax. Those rules keep it accurate."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.legalize.registry import expands, is_constant, is_known_true


@expands(aten.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Decomposes attention into ``softmax(query @ key.T * scale + mask) @ value``."""
    if dropout_p:
        return NotImplemented
    rows, columns, shape = query.shape[-2], key.shape[-2], query.shape[:-1]
    grouped = enable_gqa and query.shape[-3] != key.shape[-3]
    if grouped:  # the heads that share a key become more rows, so nothing is copied
        query = query.reshape(*shape[:-2], key.shape[-3], -1, query.shape[-1])
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    by_key_head = scores.shape
    scores = scores.reshape(*shape, columns) if grouped else scores

    if is_causal:
        mask = torch.ones(rows, columns, dtype=torch.bool, device=query.device).tril()
    row_attends = row_is_empty = None
    if (
        mask is not None
        and is_constant(mask)
        and is_known_true(mask if mask.dtype == torch.bool else mask == 0)
    ):
        mask = None  # Hugging Face's encoders pass one that hides nothing
    if mask is not None and mask.dtype == torch.bool:
        # PyTorch gives zeros for a row that may attend to nothing.
        row_attends = mask.any(-1, keepdim=True)
        row_attends = None if is_causal or is_known_true(row_attends) else row_attends
        scores = torch.where(
            mask, scores, scores.new_full((), -math.inf if row_attends is None else -1e4)
        )
    elif mask is not None:
        # This test is constant, and costs nothing, unless the model itself puts -inf in the mask.
        row_is_empty = mask.isinf().all(-1, keepdim=True)
        scores = scores + mask

    weights = scores.softmax(-1)
    result = (
        (weights.reshape(by_key_head) @ value).reshape(*shape, -1) if grouped else weights @ value
    )
    if row_is_empty is not None and not is_known_true(~row_is_empty):
        return torch.where(row_is_empty, 0.0, result)
    return result if row_attends is None else result * row_attends.to(result.dtype)
