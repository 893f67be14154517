"""Runs the caller's own module in eager mode, without changing it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ethosu._support.copies import lazy_copies
from torch_ethosu._support.lock import TORCH_STATE

_SEQUENCES = (list, tuple, deque)
_NESTED = (list, tuple)
_NO_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, Tensor)
#: The dicts in which a module keeps its parameters, buffers, submodules and hooks.
_MODULE_TABLES = [name for name, x in vars(torch.nn.Module()).items() if isinstance(x, dict)]
#: How far below a module its attributes are followed, and how long a container may be for that.
_DEEPEST, _LONGEST = 4, 256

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


def _mutable_parts(model: torch.nn.Module) -> _Parts:
    held = {id(x): x for _, holder, _, value in attributes(model) for x in (holder, value)}
    containers = [x for x in held.values() if isinstance(x, (dict, list, set, deque))]
    return containers, [x for x in held.values() if isinstance(x, np.ndarray)]


def preserved(model: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Undoes what the block does to the model's Python attributes, lists and arrays.

    Export leaves fake tensors in some of them. A copy of the model can write them too, through a
    closure or a hook that refers to the original.
    """
    return _restoring(_mutable_parts(model))


@contextlib.contextmanager
def _restoring(parts: _Parts) -> Iterator[None]:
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


def _copy_with_tensors(model: torch.nn.Module, tensors: list[Tensor]) -> Any:
    """Returns a copy of the module, and the copies of some of its tensors."""
    held = [x for *_, x in attributes(model) if isinstance(x, Tensor)]
    return copy_of((model, tensors), lazy_copies([*tensors, *held]))


class _Substitution(TorchFunctionMode):
    """Gives operators our copies in place of the caller's tensors, which a closure may hold."""

    def __init__(self, copies: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.copies = copies

    def _replaced(self, item: Any) -> Any:
        if type(item) not in _NESTED:
            return self.copies.get(id(item), item)
        find = self.copies.get  # this runs for every operator, so only a nested item costs a call
        return type(item)(
            [self._replaced(x) if type(x) in _NESTED else find(id(x), x) for x in item]
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {key: self._replaced(x) for key, x in kwargs.items()} if kwargs else {}
        return func(*self._replaced(args), **keywords)


class EagerModel:
    """The caller's module as it was when it was exported.

    ``tensors`` are those of the caller's that the exported graph reads.
    """

    def __init__(self, model: torch.nn.Module, tensors: Iterable[Tensor], structure: Any) -> None:
        self.original, self.tensors, self.structure = model, list(tensors), structure
        self.initial = _copy_with_tensors(model, self.tensors)


class EagerRun:
    """A copy of the module in its initial state, which takes flat arguments.

    Call it inside ``guarded``.
    """

    def __init__(self, model: EagerModel) -> None:
        self._model = model
        self.module, copies = _copy_with_tensors(*model.initial)
        self._copies = dict(zip(map(id, model.tensors), copies, strict=True))
        self._parts = _mutable_parts(model.original)  # slow to find for each call

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Keeps the calls in the block from changing the caller's module, or compiling anything."""
        with TORCH_STATE, _restoring(self._parts), torch.compiler.set_stance("force_eager"):
            yield

    def __call__(self, *arguments: Any) -> Any:
        return self.call(None, self._model.structure, arguments)

    def call(self, attribute: str | None, structure: Any, arguments: Iterable[Any]) -> Any:
        """Calls a method of the module, or for None the module, with arguments of this nesting."""
        args, kwargs = structure.unflatten(arguments)
        with _Substitution(self._copies):
            return (getattr(self.module, attribute) if attribute else self.module)(*args, **kwargs)
