"""What the float profile shares with the integer one: data movement, and most decompositions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import Value, build
from torch_ethosu.passes.legalize.plain import PlainConst
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import (
    Context,
    Role,
    expands_in_float,
    is_known_true,
    lowers_in_float,
    shares_rules,
)
from torch_ethosu.passes.legalize.rules import integer, scatter
from torch_ethosu.passes.legalize.tensors import Deferred, Real, joint_bounds

shares_rules(
    *(aten.view.default, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.clone, aten.alias),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.detach, aten.dropout),
    *(aten.permute, aten.expand, aten.repeat, aten.flip, aten.cat.default, aten.slice_scatter),
    *(aten.slice.Tensor, aten.select.int, aten.split_with_sizes),
    *(aten.index_select.default, aten.embedding, aten.gather.default),
    *(aten.index.Tensor, aten.index_put.default),
)


@lowers_in_float(aten.constant_pad_nd, role=Role.DATA_MOVEMENT)
def constant_pad(context: Context, x: Real, pad: Sequence[int], value: float) -> Real:
    """Lowers padding with a constant to PAD. Negative amounts crop."""
    fill = PlainConst(torch.tensor(value).to(context.dtype))

    def finish(form: QParams) -> Value:
        padded, number = x.to(form), fill.to(form).data.item()
        for index in range(len(pad) // 2):
            before, after = pad[2 * index : 2 * index + 2]
            padded = build.pad_axis(padded, x.rank - 1 - index, before, after, number)
        return padded

    return Deferred(context.shape, joint_bounds(x, fill), finish)


@lowers_in_float(aten.full_like)
def full_like(context: Context, _: Real, value: float, **__: Any) -> Real:
    """Lowers ``full_like``, which ExecuTorch's decompositions use, to a constant."""
    return PlainConst(torch.full(context.shape, value, dtype=context.dtype))


# The decompositions of these hold only without NaN, infinity, -0 or overflow, as for quantized
# tensors, or they round a quotient. Here each has a rule, PyTorch's decomposition, or the CPU.
expands_in_float(
    *(aten.div.Tensor, aten.pow.Tensor_Tensor, aten.addmm.default, aten.remainder.Tensor),
    *(aten.fmod.Tensor, aten.signbit, aten.copysign.Tensor, aten.xlogy.Tensor, aten.hypot),
    *(aten.fmax, aten.fmin, aten.nansum, aten.nanmean, aten.logaddexp, aten.logsumexp.default),
    *(aten.bucketize.Tensor, aten.fake_quantize_per_tensor_affine.default),
    *(aten._upsample_bilinear2d_aa.vec, aten._upsample_bicubic2d_aa.vec),
    # TOSA's SCATTER is undefined where an index repeats.
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
)(lambda *_, **__: NotImplemented)


@expands_in_float(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(x: Tensor, other: Any, rounding_mode: str | None = None) -> Any:
    """Decomposes only a division that does not round."""
    return NotImplemented if rounding_mode else integer.divide_tensors(x, other)


@expands_in_float(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool) -> Any:
    """Decomposes only a write that does not accumulate: a one-hot product would spread a NaN."""
    return NotImplemented if accumulate else scatter.index_put(x, indices, new, accumulate)


@expands_in_float(aten.scaled_dot_product_attention)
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
    """Decomposes attention with a true -inf for hidden scores, where integers have a low number."""
    if dropout_p:
        return NotImplemented
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if mask is None:
        return scores.softmax(-1) @ value
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf)
    weights, attends = (scores + mask).softmax(-1), (mask != -math.inf).any(-1, keepdim=True)
    # PyTorch gives zeros for a row that may attend to nothing.
    return (weights if is_known_true(attends) else torch.where(attends, weights, 0.0)) @ value
