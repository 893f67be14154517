"""Undoes what export, or a run of a copy, does to the caller's module and to what it reaches."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import operator
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ethosu._api.held import attributes, reached
from torch_ethosu._api.scopes import Variable
from torch_ethosu._support import compat

#: The names of the methods that write in place: ``add_``, ``__iadd__`` and so on.
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_|__i[a-z]+__")
_CACHED_FUNCTION = type(functools.cache(abs))

#: A container or a variable, and what it held.
_Saved = tuple[Any, list[Any]]


def _contents(holder: Any) -> list[Any]:
    if isinstance(holder, Variable):
        return [holder.get()]
    return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)


def _refill(holder: Any, contents: list[Any]) -> None:
    if isinstance(holder, Variable):
        holder.set(*contents)
        return
    holder.clear()
    if isinstance(holder, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            holder[key] = value
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


def _put_back(holders: Iterable[_Saved], arrays: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    for holder, contents in holders:
        _refill(holder, contents)
    for array, values in arrays:
        array[...] = values


def _has_changed(saved: _Saved) -> bool:
    now, before = _contents(saved[0]), saved[1]
    return len(now) != len(before) or any(map(operator.is_not, now, before))


def _has_new_data(saved: _Saved) -> bool:
    """Returns whether a holder has gained a tensor, an array or a number."""
    known = set(map(id, saved[1]))
    new = compat.tree_leaves([x for x in _contents(saved[0]) if id(x) not in known])
    return any(isinstance(x, Tensor | np.ndarray) or type(x) in (int, float) for x in new)


class MutableParts:
    """The containers, variables and arrays that a model holds, or that its code reaches."""

    def __init__(self, model: torch.nn.Module) -> None:
        own = {id(x): x for _, holder, _, value in attributes(model) for x in (holder, value)}
        every = {id(x): x for _, holder, _, value in reached(model) for x in (holder, value)}
        holders = [x for x in every.values() if isinstance(x, (dict, list, set, deque, Variable))]
        self._own: list[Any] = [x for x in holders if id(x) in own]
        self._outside = [x for x in holders if id(x) not in own]
        self._arrays = [x for x in every.values() if isinstance(x, np.ndarray)]
        #: What the last block left in those that it changed.
        self._left: list[_Saved] = []
        self._left_in_arrays: list[tuple[np.ndarray, np.ndarray]] = []

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Undoes what the block does to them. The next block starts from what this one left.

        Those outside the model are left if they gained no data: a flag alone may say that an
        operator has been registered, which cannot be undone or done twice.
        """
        # Most are a module's empty tables of hooks, and this runs for every call of a stream.
        empty = list(itertools.filterfalse(None, self._own))
        own = [(x, _contents(x)) for x in filter(None, self._own)]
        outside = [(x, _contents(x)) for x in self._outside]
        arrays = [(x, x.copy()) for x in self._arrays if x.flags.writeable]
        try:
            _put_back(self._left, self._left_in_arrays)
            yield
        finally:
            changed = list(filter(_has_changed, outside))
            changed = changed if any(map(_has_new_data, changed)) else []
            changed += [*filter(_has_changed, own), *((x, []) for x in filter(None, empty))]
            self._left = [(holder, _contents(holder)) for holder, _ in changed]
            self._left_in_arrays = [(array, array.copy()) for array, _ in arrays]
            _put_back(changed, arrays)


class _SavedTensors(TorchFunctionMode):
    """Saves each real tensor before arithmetic first writes it in place."""

    def __init__(self) -> None:
        super().__init__()
        self.saved: dict[int, tuple[Tensor, Tensor, int]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # as it is in a branch of torch.cond
            name = getattr(func, "__name__", "")
            x: Any = args[0] if args and _IN_PLACE.fullmatch(name) else (kwargs or {}).get("out")
            is_real = type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta
            if is_real and not x.is_inference() and id(x) not in self.saved:
                with compat.without_dispatch_modes():
                    self.saved[id(x)] = x, x.detach().clone(), compat.version_of(x)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def preserved(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what an export in the block does to the model's variables, and to real tensors.

    Export leaves fake tensors in attributes, lists and globals. It traces with fake copies of the
    model's tensors, but really does arithmetic such as ``count += 1`` on those of a closure.
    """
    tensors = _SavedTensors()
    try:
        with MutableParts(model).restored(), tensors:
            yield
    finally:
        for x, before, version in reversed(tensors.saved.values()):
            if compat.version_of(x) != version:
                x.detach().copy_(before)


def clear_caches_of_fake_tensors() -> None:
    """Empties each ``functools`` cache, in any package, in which export has left a fake tensor.

    It looks through all objects of the process, which takes some 50 ms.
    """
    for function in [x for x in gc.get_objects() if type(x) is _CACHED_FUNCTION]:
        if any(
            type(x) is compat.FakeTensor for x in compat.tree_leaves(gc.get_referents(function))
        ):
            function.cache_clear()
