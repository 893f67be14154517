"""Sorting and what builds on it, by way of ``topk``; searching and counting; running extremes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.canonicalize.last_resort.tables import MAX_PAIRS, in_float
from torch_ethosu.passes.fx.nodes import aten

_Pair = tuple[Tensor, Tensor]


def _places(x: Tensor) -> Tensor:
    """Returns each element's index along the last axis."""
    return torch.arange(x.shape[-1], device=x.device).expand(x.shape)


def _along(function: Callable[[Tensor], _Pair], x: Tensor, dim: int, keepdim: bool = True) -> _Pair:
    """Applies a function of the last axis along any axis, and to a tensor of rank 0."""
    if not x.dim():
        first, second = function(x[None])
        return first[0], second[0]
    first, second = (each.movedim(-1, dim) for each in function(x.movedim(dim, -1)))
    return (first, second) if keepdim else (first.squeeze(dim), second.squeeze(dim))


def _starts_of_runs(values: Tensor) -> Tensor:
    """Returns where a sorted row differs from the element before. All NaNs form one run."""
    before, after = values[..., :-1], values[..., 1:]
    differs = (before != after) & ((before == before) | (after == after))
    return torch.cat([torch.ones_like(values[..., :1], dtype=torch.bool), differs], -1)


def _sorted(x: Tensor, descending: bool = False) -> _Pair:
    """Sorts rows. ``topk`` leaves equal values in any order, so a second one orders those."""
    length = x.shape[-1]
    values, indices = (x.int() if x.dtype is torch.bool else x).topk(length, -1, descending)
    keys = _starts_of_runs(values).long().cumsum(-1) * length + indices
    return values.to(x.dtype), indices.gather(-1, keys.topk(length, -1, False).indices)


@in_float(aten.sort.default)
def sort(x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> _Pair:
    return _along(functools.partial(_sorted, descending=descending), x, dim)


in_float(aten.sort.stable)(lambda x, dim=-1, descending=False, **_: sort(x, dim, descending))


def _ranked(x: Tensor, rank: Tensor) -> _Pair:
    """Returns the element of each row that has this place in the sorted row, and its index."""
    values, indices = _sorted(x)
    return values.gather(-1, rank), indices.gather(-1, rank)


@in_float(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> _Pair:
    return _along(lambda rows: _ranked(rows, _places(rows)[..., k - 1 : k]), x, dim, keepdim)


def _median(ignores_nan: bool, x: Tensor, dim: int, keepdim: bool) -> _Pair:
    """Returns the lower median. NaN sorts last, and is the median of its row unless ignored."""

    def of_rows(rows: Tensor) -> _Pair:
        numbers = (rows == rows).long().sum(-1, keepdim=True)
        middle = (numbers - 1).clamp_min(0) // 2
        has_nan = numbers < rows.shape[-1]
        return _ranked(rows, middle if ignores_nan else torch.where(has_nan, numbers, middle))

    return _along(of_rows, x, dim, keepdim)


in_float(aten.median.dim)(functools.partial(_median, False))
in_float(aten.nanmedian.dim)(functools.partial(_median, True))
in_float(aten.median.default)(lambda x: _median(False, x.flatten(), 0, False)[0])
in_float(aten.nanmedian.default)(lambda x: _median(True, x.flatten(), 0, False)[0])


def _running_extreme(largest: bool, x: Tensor, dim: int) -> _Pair:
    """Decomposes ``cummax`` or ``cummin`` into log2(n) comparisons with a shifted copy."""

    def of_rows(values: Tensor) -> _Pair:
        indices, done = _places(values), 1
        while done < values.shape[-1]:
            earlier, later = values[..., :-done], values[..., done:]
            wins = (later >= earlier if largest else later <= earlier) | (later != later)
            values, indices = (
                torch.cat([v[..., :done], torch.where(wins, v[..., done:], v[..., :-done])], -1)
                for v in (values, indices)
            )
            done *= 2
        return values, indices

    return _along(of_rows, x, dim)


in_float(aten.cummax.default)(functools.partial(_running_extreme, True))
in_float(aten.cummin.default)(functools.partial(_running_extreme, False))


@in_float(aten.mode.default)
def mode(x: Tensor, dim: int, keepdim: bool) -> _Pair:
    """Decomposes ``mode`` into the end of the first longest run of the sorted row."""

    def of_rows(rows: Tensor) -> _Pair:
        values, indices = _sorted(rows)
        starts, _ = _running_extreme(True, _starts_of_runs(values) * _places(rows), -1)
        end = (_places(rows) - starts).argmax(-1, keepdim=True)
        return values.gather(-1, end), indices.gather(-1, end)

    return _along(of_rows, x, dim, keepdim)


@in_float(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    rows: Tensor,
    x: Tensor | float,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Decomposes ``searchsorted`` into a binary search of log2(n) steps."""
    x = x if isinstance(x, Tensor) else torch.full((), x, device=rows.device)
    rows = rows if sorter is None else rows.gather(-1, sorter)
    sought, length = x.flatten() if rows.dim() == 1 else x, rows.shape[-1]
    count = torch.zeros_like(sought, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        trial = count + (1 << bit)
        last = rows.gather(-1, trial.clamp_max(length) - 1)
        is_too_far = last > sought if right or side == "right" else last >= sought
        count = torch.where(is_too_far | (trial > length), count, trial)
    return count.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


@in_float(aten.histc.default)
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """Decomposes ``histc`` into a sum of ones at each element's bin."""
    x = x.flatten()
    first, last = (x.new_full((), each) for each in (low, high))
    if low == high:
        margin = (x.amin() == x.amax()).to(x.dtype) if x.numel() else 1
        first, last = (x.amin() - margin, x.amax() + margin) if x.numel() else (first, last)
    is_inside = (x >= first) & (x <= last)
    places = torch.where(is_inside, (x - first) * bins / (last - first), 0).long()
    return x.new_zeros(bins).scatter_add(0, places.clamp(0, bins - 1), is_inside.to(x.dtype))


@in_float(aten.nonzero_static.default)
def nonzero_static(x: Tensor, size: int, fill_value: int = -1) -> Any:
    """Decomposes ``nonzero_static`` into a search for each count in the running count."""
    if not x.dim() or x.numel() > MAX_PAIRS:
        return NotImplemented
    counts = (x.flatten() != 0).long().cumsum(0)
    flat = searchsorted(counts, torch.arange(1, size + 1, device=x.device))
    axes = [flat // x.shape[axis + 1 :].numel() % x.shape[axis] for axis in range(x.dim())]
    return torch.where(flat[:, None] < x.numel(), torch.stack(axes, 1), fill_value)
