"""Random operators, by way of ``rand`` and ``randn``, the only ones that ExecuTorch has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.canonicalize.last_resort.tables import in_float
from torch_ethosu.passes.fx.nodes import aten


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(like.shape, device=like.device)


def _normal(like: Tensor) -> Tensor:
    return torch.randn(like.shape, device=like.device)


in_float(aten.rand_like.default)(lambda x, dtype=None, **_: _uniform(x).to(dtype or x.dtype))
in_float(aten.randn_like.default)(lambda x, dtype=None, **_: _normal(x).to(dtype or x.dtype))
in_float(aten.uniform.default)(lambda x, a, b, **_: (a + (b - a) * _uniform(x)).to(x.dtype))
in_float(aten.normal_functional.default)(
    lambda x, mean, std, **_: (mean + std * _normal(x)).to(x.dtype)
)
in_float(aten.bernoulli.p, aten.bernoulli.Tensor)(lambda x, p, **_: (_uniform(x) < p).to(x.dtype))


@in_float(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def normal(mean: Tensor | float, std: Tensor | float, **_: Any) -> Tensor:
    tensors = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))
    return mean + std * _normal(tensors[0]).to(tensors[0].dtype)


@in_float(aten.normal.float_float)
def normal_of_size(mean: float, std: float, size: Sequence[int], **options: Any) -> Tensor:
    return mean + std * torch.randn(size, dtype=options.get("dtype"), device=options.get("device"))


@in_float(aten.randint.low)
def randint(low: int, high: int, size: Sequence[int], **options: Any) -> Tensor:
    fractions = torch.rand(size, dtype=torch.float64, device=options.get("device"))
    return ((fractions * (high - low)).long() + low).to(options.get("dtype") or torch.int64)


@in_float(aten.randint_like.low_dtype)
def randint_like(x: Tensor, low: int, high: int, **options: Any) -> Tensor:
    return randint(low, high, x.shape, dtype=options.get("dtype") or x.dtype, device=x.device)


in_float(aten.randint.default)(lambda high, size, **options: randint(0, high, size, **options))
in_float(aten.randint_like.default)(lambda x, high, **options: randint_like(x, 0, high, **options))


@in_float(aten.randperm.default)
def randperm(count: int, **options: Any) -> Tensor:
    order = torch.rand(count, device=options.get("device")).topk(count).indices
    return order.to(options.get("dtype") or torch.int64)


@in_float(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool, **_: Any) -> Tensor:
    """Decomposes ``multinomial``: the largest of weight / exponential noise is a fair draw."""
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    scores = weights / (-_uniform(weights).clamp_min(1e-30).log()).clamp_min(1e-30)
    return scores.argmax(-1) if replacement else scores.topk(count).indices
