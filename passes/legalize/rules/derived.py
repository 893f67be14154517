"""Decompositions of operators into simpler ones.

ExecuTorch refuses an operator that is outside core ATen and has no decomposition, so those are
spelled out here. A chain of functions of one tensor still becomes one lookup table.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.legalize.registry import (
    expands,
    hint,
    is_constant,
    is_known_true,
    limits,
    pointwise,
)
from torch_ethosu.passes.legalize.rules.reduce import axes_of

# These have neither a decomposition nor a CPU kernel, but each is one lookup table.
_SPECIAL = """
    airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 erfcx i0e i1 i1e ndtri log_ndtr entr
    modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
"""
pointwise(aten.digamma, aten.polygamma, aten.erfc)  # 1 - erf(x) would lose the tail of erfc
pointwise(*(getattr(aten, f"special_{name}") for name in _SPECIAL.split()))

expands(aten.exp2)(lambda x: torch.exp(x * math.log(2)))
expands(aten.signbit)(lambda x: x < 0)
expands(aten.round.decimals)(lambda x, decimals: (x * 10**decimals).round() / 10**decimals)
expands(aten.square)(lambda x: NotImplemented if x.is_floating_point() else x**2)
expands(aten.frac)(lambda x: x - x.trunc())
expands(aten.fmax)(torch.maximum)  # they differ only for NaN, which cannot be quantized
expands(aten.fmin)(torch.minimum)
expands(aten.heaviside)(lambda x, at_zero: torch.where(x == 0, at_zero, (x > 0).to(x.dtype)))
expands(aten.copysign.Tensor)(lambda x, sign: torch.where(sign < 0, -x.abs(), x.abs()))
expands(aten.dist)(lambda x, y, order: torch.linalg.vector_norm(x - y, order))


@expands(aten.one_hot)
def one_hot(x: Tensor, classes: int) -> Any:
    """Decomposes ``one_hot`` into a comparison with every class."""
    if classes < 0:
        return NotImplemented
    return (x.unsqueeze(-1) == torch.arange(classes, device=x.device)).long()


def _shuffled(op: Any, x: Tensor, factor: int) -> Any:
    """Merges the batch axes of a pixel shuffle, whose usual decomposition would exceed rank 6."""
    return (
        NotImplemented if x.dim() < 5 else op(x.flatten(0, -4), factor).unflatten(0, x.shape[:-3])
    )


for _op in (aten.pixel_shuffle.default, aten.pixel_unshuffle.default):
    expands(_op)(functools.partial(_shuffled, _op))


@expands(aten.rrelu)
def rrelu(x: Tensor, lower: float, upper: float, training: bool, _: Any) -> Any:
    """Decomposes ``rrelu`` in eval mode into ``leaky_relu``."""
    return NotImplemented if training else aten.leaky_relu(x, (lower + upper) / 2)


@expands(aten.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    """Decomposes ``hypot`` into the root of a 16-bit sum of squares."""
    return hint(hint(x**2, wide=True) + hint(y**2, wide=True), wide=True).sqrt()


@expands(aten.logaddexp)
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    """Decomposes ``logaddexp`` into the maximum and a function of the difference."""
    return torch.maximum(x, y) + (-(x - y).abs()).exp().log1p()


@expands(aten.logsumexp.default)
def logsumexp(x: Tensor, dims: list[int], keepdim: bool) -> Tensor:
    """Decomposes ``logsumexp``, subtracting the maximum so that no exponential exceeds 1."""
    axes = axes_of(x.dim(), dims)
    top = x.amax(axes, keepdim=True)
    total = hint(hint((x - top).exp(), wide=True).sum(axes, keepdim=True), wide=True)
    result = top + total.log()
    return result if keepdim else result.squeeze(axes)


@expands(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Decomposes ``cumprod`` into log2(n) products with a shifted copy."""
    x, done = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), 1
    while x.dim() and (rest := x.shape[dim] - done) > 0:
        later = hint(x.narrow(dim, done, rest) * x.narrow(dim, 0, rest), wide=True)
        x, done = hint(torch.cat([x.narrow(dim, 0, done), later], dim), wide=True), 2 * done
    return x


@expands(aten.mm.default, aten.bmm.default)
def integer_product(x: Tensor, y: Tensor) -> Any:
    """Decomposes an integer matrix product into products and a sum: MATMUL has at most 16 bits."""
    if x.is_floating_point():
        return NotImplemented
    return (x.unsqueeze(-2) * y.mT.unsqueeze(-3)).sum(-1, dtype=x.dtype)


@expands(aten.bilinear)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Decomposes ``bilinear`` into a linear layer on the outer product of its inputs."""
    pairs = (x.unsqueeze(-1) * y.unsqueeze(-2)).flatten(-2)
    return aten.linear(pairs, weight.flatten(1), bias)


@expands(aten.embedding_bag.padding_idx)
def embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    """Decomposes bags of one length, as ids of rank 2 give, into an embedding and a reduction."""
    _, mode, _, weights, has_last_offset, padding = options
    bags = len(offsets) - has_last_offset
    if padding is not None or not is_constant(offsets) or not bags or len(ids) % bags:
        return NotImplemented
    starts = torch.arange(len(offsets), device=offsets.device) * (len(ids) // bags)
    if not is_known_true(offsets == starts):
        return NotImplemented
    rows = aten.embedding(table, ids)
    rows = (rows if weights is None else rows * weights[:, None]).unflatten(0, (bags, -1))
    return (rows.sum, rows.mean, rows.amax)[mode](1), None, None, None


@expands(aten.batch_norm)
def batch_norm_of_the_batch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any
) -> Any:
    """Decomposes a batch norm without running statistics into a group norm.

    Such a batch norm uses the batch's own statistics, in eval mode as well.
    """
    mean, _, _, _, eps, _ = rest
    if mean is not None:
        return NotImplemented
    channels = x.transpose(0, 1)
    rows = aten.group_norm(channels.reshape(1, len(channels), -1), len(channels), weight, bias, eps)
    return rows.reshape(channels.shape).transpose(0, 1)


limits("bags of one length, with no padding index", aten.embedding_bag.padding_idx)
limits("the number of classes must be given", aten.one_hot)
limits("sums of up to 32768 products of two run-time tensors", aten.mm.default, aten.bmm.default)


# A quantized tensor holds no NaN, so these need none of their decompositions' tests for it.
expands(aten.xlogy.Tensor)(lambda x, y: x * y.clamp_min(torch.finfo(y.dtype).tiny).log())
expands(aten.nansum)(lambda x, dim, keepdim, dtype=None: x.sum(dim, keepdim, dtype=dtype))
expands(aten.nanmean)(lambda x, dim, keepdim, dtype=None: x.mean(dim, keepdim, dtype=dtype))


@expands(aten.cdist)
def distances(x: Tensor, y: Tensor, p: float, _: int | None) -> Tensor:
    """Decomposes ``cdist`` into the norm of all pairwise differences."""
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


@expands(aten.bucketize.Tensor)
def bucketize(
    x: Tensor, boundaries: Tensor, out_int32: bool = False, right: bool = False
) -> Tensor:
    """Decomposes ``bucketize`` into a count of the boundaries below each element."""
    beyond = x[..., None] >= boundaries if right else x[..., None] > boundaries
    return beyond.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@expands(aten.fake_quantize_per_tensor_affine.default)
def fake_quantize(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Tensor:
    """Decomposes a fake quantization in the user's model into rounding and a clamp."""
    return (x / scale).round().clamp(low - zero_point, high - zero_point) * scale
