"""Finds all that the caller's module holds, copies it, and restores it after a run."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import re
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ethosu._support import compat

_SEQUENCES = (list, tuple, deque)
_NO_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, Tensor)
#: The dicts in which a module keeps its parameters, buffers, submodules and hooks.
_MODULE_TABLES = [name for name, x in vars(torch.nn.Module()).items() if isinstance(x, dict)]
#: How far below a module its attributes are followed, and how long a container may be for that.
_DEEPEST, _LONGEST = 4, 256
#: The names of the methods that write in place: ``add_``, ``__iadd__`` and so on.
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_|__i[a-z]+__")

#: The containers and the arrays that a model holds.
_Parts = tuple[list[Any], list[np.ndarray]]


def _has_own_attributes(item: Any) -> bool:
    """Returns whether this is a module or one of the user's objects, and not, say, a logger."""
    if isinstance(item, torch.nn.Module | types.SimpleNamespace):
        return True
    package = type(item).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package == "torch"
    return not is_foreign and not isinstance(item, _NO_STATE) and hasattr(item, "__dict__")


def attributes(model: torch.nn.Module) -> Iterator[tuple[str, Any, Any, Any]]:
    """Yields all that the model holds, at any depth, as its name, container, key and value."""
    seen: set[int] = set()
    waiting: list[tuple[str, Any, int]] = [("self", model, 0)]
    while waiting:
        path, item, depth = waiting.pop()
        depth = 0 if isinstance(item, torch.nn.Module) else depth + 1
        if id(item) in seen or depth > _DEEPEST:
            continue
        seen.add(id(item))
        if isinstance(item, (dict, *_SEQUENCES)):
            pairs = item.items() if isinstance(item, dict) else enumerate(item)
            is_followed = len(item) <= _LONGEST
            children = [(f"{path}[{key!r}]", item, key, x) for key, x in pairs if is_followed]
        elif _has_own_attributes(item):
            names = _MODULE_TABLES if isinstance(item, torch.nn.Module) else ()
            tables = [table for name in names if (table := vars(item).get(name))]
            seen.update(map(id, tables))
            holders = (vars(item), *tables)
            children = [(f"{path}.{k}", each, k, x) for each in holders for k, x in each.items()]
        else:
            continue
        yield from children
        waiting += [(name, x, depth) for name, _, _, x in children if _may_hold_more(x)]


def _may_hold_more(item: Any) -> bool:
    if isinstance(item, (dict, *_SEQUENCES)):
        return len(item) > 0
    return not isinstance(item, int | float | str | Tensor | None)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def mutable_parts(model: torch.nn.Module) -> _Parts:
    """Returns the containers and the arrays that the model holds, for ``restoring``."""
    held = {id(x): x for _, holder, _, value in attributes(model) for x in (holder, value)}
    containers = [x for x in held.values() if isinstance(x, (dict, list, set, deque))]
    return containers, [x for x in held.values() if isinstance(x, np.ndarray)]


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
    """Undoes what an export in the block does to the model's attributes, and to real tensors.

    Export leaves fake tensors in attributes and lists. It traces with fake copies of the model's
    tensors, but really does arithmetic such as ``count += 1`` on those of a closure or a global.
    """
    tensors = _SavedTensors()
    try:
        with restoring(mutable_parts(model)), tensors:
            yield
    finally:
        for x, before, version in reversed(tensors.saved.values()):
            if compat.version_of(x) != version:
                x.detach().copy_(before)


@contextlib.contextmanager
def restoring(parts: _Parts) -> Iterator[None]:
    """Undoes what the block does to these containers and arrays."""
    containers, arrays = parts
    # Most are a module's empty tables of hooks, and this runs for every call of a stream.
    empty = list(itertools.filterfalse(None, containers))
    filled = [(x, _contents(x)) for x in filter(None, containers)]
    saved_arrays = [(x, x.copy()) for x in arrays if x.flags.writeable]
    try:
        yield
    finally:
        for container in filter(None, empty):
            container.clear()
        for container, before in filled:
            now = _contents(container)
            if len(now) != len(before) or any(map(operator.is_not, now, before)):
                container.clear()
                if isinstance(container, dict):
                    half = len(before) // 2
                    for key, value in zip(before[:half], before[half:], strict=True):
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(before)
        for array, saved in saved_arrays:
            array[...] = saved


def copy_of(item: Any, memo: dict[int, Any] | None = None) -> Any:
    """Returns a deep copy, also of what ``copy.deepcopy`` refuses.

    A tensor that autograd computed is detached. Locks, files and the like are shared.
    """
    memo = {} if memo is None else memo
    known = len(memo)
    try:
        return copy.deepcopy(item, memo)
    except Exception:  # a class may raise anything from its __deepcopy__ or __getstate__
        for key in list(memo)[known:]:  # half-made copies
            del memo[key]
    if isinstance(item, Tensor):
        memo[id(item)] = item.detach().clone()
    elif isinstance(item, types.MethodType):
        memo[id(item)] = types.MethodType(item.__func__, copy_of(item.__self__, memo))
    elif isinstance(item, dict):
        memo[id(item)] = new = copy.copy(item)
        new.update({key: copy_of(x, memo) for key, x in item.items()})
    elif type(item) in (list, tuple):
        memo[id(item)] = type(item)(copy_of(x, memo) for x in item)
    elif isinstance(item, deque):
        memo[id(item)] = deque((copy_of(x, memo) for x in item), item.maxlen)
    elif _has_own_attributes(item):
        memo[id(item)] = new = object.__new__(type(item))
        vars(new).update({key: copy_of(x, memo) for key, x in vars(item).items()})
    return memo.setdefault(id(item), item)


def tensors_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Returns every tensor that the model holds, by its name."""
    return {name: x for name, _, _, x in attributes(model) if isinstance(x, Tensor)}
