"""Copies tensors. Those of a large model share memory with the copies until one is written."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_ethosu._support import compat

# Only large tensors of a large model share memory, since the first write then moves a tensor.
_LARGE_MODEL_BYTES, _LARGE_TENSOR_BYTES = 64 << 20, 64 << 10


def _layout(x: Tensor) -> tuple[Any, ...]:
    return type(x) in (Tensor, torch.nn.Parameter), x.dtype, x.shape, x.stride(), x.storage_offset()


def lazy_copies(tensors: Iterable[Tensor]) -> dict[int, Any]:
    """Returns a memo for ``copy.deepcopy`` that holds copy-on-write copies of some of the tensors.

    It leaves out those that share storage with another view, or with a NumPy array.
    """
    by_storage: dict[int, list[Tensor]] = {}
    for x in tensors:
        if x.layout is torch.strided and x.is_cpu and not x.is_nested:
            by_storage.setdefault(compat.storage_id(x), []).append(x)
    memo: dict[int, Any] = {}
    if sum(views[0].nbytes for views in by_storage.values()) < _LARGE_MODEL_BYTES:
        return memo
    for views in by_storage.values():
        first = views[0]
        is_alone = all(_layout(x) == (True, *_layout(first)[1:]) for x in views)
        # ``Tensor.numpy`` fixes a storage's size, and the array would write behind our back.
        is_private = is_alone and first.untyped_storage().resizable()
        if first.nbytes < _LARGE_TENSOR_BYTES or not is_private:
            continue
        if (clone := compat.clone_on_write(first.detach())) is None:
            continue
        for x in views:
            if isinstance(x, torch.nn.Parameter):
                memo[id(x)] = torch.nn.Parameter(clone, x.requires_grad)
            elif not (x.requires_grad or vars(x)):
                memo[id(x)] = clone.detach()
    return memo


def copies_of(tensors: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
    """Returns detached copies, which are one tensor or share storage wherever the originals do."""
    detached = {id(x): x.detach() for x in tensors.values()}
    copies = copy.deepcopy(detached, lazy_copies(detached.values()))
    return {name: copies[id(x)] for name, x in tensors.items()}
