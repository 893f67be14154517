"""Writes at indices that are not whole rows, and writes that accumulate."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.legalize.registry import expands, limits

# Sums at indices are a product with a one-hot matrix, of at most this many elements.
MAX_SUMMED_PAIRS = 1 << 20


def _numbered(x: Tensor) -> Tensor:
    """Returns each element's index in the flattened tensor."""
    return torch.arange(x.numel(), device=x.device).reshape(x.shape)


def _with_sums(rows: Tensor, places: Tensor, new: Tensor) -> Any:
    """Adds the rows [W, C] to [K, C] at W places that may repeat, by a one-hot matrix product."""
    if len(rows) * len(places) > MAX_SUMMED_PAIRS:
        return NotImplemented
    hot = torch.arange(len(rows), device=rows.device)[:, None] == places
    return rows + hot.to(rows.dtype) @ new


def _accumulated(x: Tensor, indices: Sequence[Tensor | None], new: Tensor) -> Any:
    """Decomposes an ``index_put`` that accumulates, by merging the indexed axes into one."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.element_size() == 1 for index in given):  # a mask
        return NotImplemented
    places = None
    for axis, index in zip(axes, given, strict=True):
        inside = index % x.shape[axis]
        places = inside if places is None else places * x.shape[axis] + inside
    assert places is not None
    front, count = list(range(len(axes))), places.dim()
    permuted = x.movedim(axes, front)
    others = permuted.shape[len(axes) :]
    # PyTorch puts the indices' axes in place of adjacent indexed ones, and else in front.
    first = axes[0] if axes == [axes[0] + step for step in front] else 0
    new = new.expand(*others[:first], *places.shape, *others[first:])
    new = new.movedim(list(range(first, first + count)), list(range(count)))
    width = others.numel()
    rows = _with_sums(permuted.reshape(-1, width), places.flatten(), new.reshape(-1, width))
    return rows if rows is NotImplemented else rows.reshape(permuted.shape).movedim(front, axes)


@expands(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool) -> Any:
    """Decomposes a masked write of one number into ``where``, and accumulation into a product."""
    if any(index is not None and not index.numel() for index in indices):
        return x.clone()
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and new.numel() == 1:
        mask = mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim()))
        return torch.where(mask, x + new.reshape(()) if accumulate else new.reshape(()), x)
    return _accumulated(x, indices, new) if accumulate else NotImplemented


def _scattered(accumulate: bool, x: Tensor, dim: int, index: Tensor, new: Tensor | float) -> Any:
    """Decomposes ``scatter`` and ``scatter_add`` into ``index_put`` on the flattened tensor."""
    if not index.numel():
        return x.clone()
    if not (x.dim() and index.dim()):
        new = new.flatten() if isinstance(new, Tensor) else new
        return _scattered(accumulate, x.flatten(), 0, index.flatten(), new).reshape(x.shape)
    corner = tuple(slice(size) for size in index.shape)
    starts = _numbered(x).narrow(dim, 0, 1)[corner]
    places = starts + index * x.shape[dim % x.dim() + 1 :].numel()
    new = new[corner].flatten() if isinstance(new, Tensor) else x.new_full((), new)
    return x.flatten().index_put([places.flatten()], new, accumulate).reshape(x.shape)


expands(aten.scatter.src, aten.scatter.value)(functools.partial(_scattered, False))
expands(aten.scatter_add.default)(functools.partial(_scattered, True))


limits("a mask only to write one number", aten.index_put.default)
limits(
    f"sums with positions x indices up to {MAX_SUMMED_PAIRS}",
    *(aten.index_put.default, aten._unsafe_index_put.default, aten.scatter_add.default),
)
