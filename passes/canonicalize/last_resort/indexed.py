"""Writes and reductions at indices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.canonicalize.last_resort.tables import MAX_PAIRS, anywhere, in_float
from torch_ethosu.passes.fx.nodes import aten


@anywhere(aten.put.default)
def put(x: Tensor, index: Tensor, new: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], new.flatten(), accumulate).reshape(x.shape)


@anywhere(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, new: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    numbered = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    return put(x, numbered.diagonal(offset, dim1, dim2), new, False)


def _neutral(x: Tensor, reduce: str) -> float:
    """Returns the number that leaves the result of this reduction unchanged."""
    if reduce == "prod":
        return 1
    if x.is_floating_point():
        return -torch.inf if reduce == "amax" else torch.inf
    return torch.iinfo(x.dtype).min if reduce == "amax" else torch.iinfo(x.dtype).max


@in_float(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, new: Tensor, reduce: str, include_self: bool = True
) -> Any:
    """Decomposes sums into ``scatter_add``, and the others into a reduction over copies."""
    if not index.numel():
        return x.clone()
    if not x.dim():
        flat = scatter_reduce(x[None], 0, index.flatten(), new.flatten(), reduce, include_self)
        return flat.reshape(())
    dim %= x.dim()
    new = new[tuple(slice(size) for size in index.shape)]
    counts = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))
    if reduce in ("sum", "mean"):
        result = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, new)
        if reduce == "mean":
            divisor = (counts + int(include_self)).clamp_min(1).to(x.dtype)
            result = result.div(divisor, rounding_mode=None if x.is_floating_point() else "floor")
        return torch.where(counts > 0, result, x)
    if x.numel() * index.shape[dim] > MAX_PAIRS:
        return NotImplemented
    # One copy of x for each of the index's positions along dim, with one element written in each.
    copies = x.new_full((index.shape[dim], *x.shape), _neutral(x, reduce))
    copies = copies.scatter(dim + 1, *(t.movedim(dim, 0).unsqueeze(dim + 1) for t in (index, new)))
    copies = torch.cat([x[None], copies]) if include_self else copies
    return torch.where(counts > 0, getattr(copies, reduce)(0).to(x.dtype), x)


def _scatter_with(x: Tensor, dim: int, index: Tensor, new: Tensor | float, reduce: str) -> Any:
    new = new if isinstance(new, Tensor) else x.new_full(index.shape, new)
    return scatter_reduce(x, dim, index, new, "sum" if reduce == "add" else "prod")


in_float(aten.scatter.reduce, aten.scatter.value_reduce)(_scatter_with)


@in_float(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, new: Tensor, reduce: str, include_self: bool = True
) -> Any:
    if x.dim():
        index = index.reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(new.shape)
    return scatter_reduce(x, dim, index.long(), new, reduce, include_self)


@in_float(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    """Decomposes bags of any length into an embedding, and a reduction at each row's bag."""
    _, mode, _, weights, has_last_offset, padding = options
    bags = len(offsets) - has_last_offset
    positions = torch.arange(len(ids), device=ids.device)
    bag = torch.searchsorted(offsets.long(), positions, right=True) - 1
    # Padding, and what follows the last offset, goes to one more bag, which is dropped.
    bag = torch.where(ids == padding, bags, bag)
    rows = aten.embedding(table, ids)
    rows = rows if weights is None else rows * weights[:, None]
    start = table.new_zeros(bags + 1, table.shape[1])
    result = index_reduce(start, 0, bag, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return result if result is NotImplemented else (result[:bags], None, None, None)


@in_float(aten.embedding_bag.padding_idx)
def embedding_bag_with_padding(table: Tensor, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
    *others, padding = options
    padding = -1 if padding is None else padding % len(table)
    return embedding_bag(table, ids, offsets, *others, padding)
