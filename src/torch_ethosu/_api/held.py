"""Finds all that the caller's module holds or reaches, and copies it."""

from __future__ import annotations

import copy
import sys
import types
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu._api.scopes import code_behind, variables_of

_SEQUENCES = (list, tuple, deque)
_NO_STATE = (type, types.ModuleType, types.FunctionType, types.MethodType, Tensor)
#: The dicts in which a module keeps its parameters, buffers, submodules and hooks.
_MODULE_TABLES = [name for name, x in vars(torch.nn.Module()).items() if isinstance(x, dict)]
#: How far below a module its attributes are followed, and how long a container may be for that.
_DEEPEST, LONGEST = 4, 256
#: A larger array outside the model is taken for data, and not for state.
_LARGEST_ARRAY_BYTES = 1 << 20

#: A value's name, what holds it, its key there, and the value.
_Place = tuple[str, Any, Any, Any]


def _has_own_attributes(item: Any) -> bool:
    """Returns whether this is a module or one of the user's objects, and not, say, a logger."""
    if isinstance(item, torch.nn.Module | types.SimpleNamespace):
        return True
    package = type(item).__module__.partition(".")[0]
    is_foreign = package in sys.stdlib_module_names or package == "torch"
    return not is_foreign and not isinstance(item, _NO_STATE) and hasattr(item, "__dict__")


def _attributes_of(item: Any, path: str, seen: set[Any]) -> list[_Place]:
    if isinstance(item, (dict, *_SEQUENCES)):
        pairs = item.items() if isinstance(item, dict) else enumerate(item)
        return [(f"{path}[{key!r}]", item, key, x) for key, x in pairs if len(item) <= LONGEST]
    if not _has_own_attributes(item):
        return []
    names = _MODULE_TABLES if isinstance(item, torch.nn.Module) else ()
    tables = [table for name in names if (table := vars(item).get(name))]
    seen.update(map(id, tables))
    holders = (vars(item), *tables)
    return [(f"{path}.{key}", each, key, x) for each in holders for key, x in each.items()]


def _walk(model: torch.nn.Module, follows_code: bool) -> Iterator[_Place]:
    seen: set[Any] = set()
    waiting: list[tuple[str, Any, int]] = [("self", model, 0)]
    # These wait until the model's own attributes have been found, so that those keep their names.
    code: list[tuple[str, Any, int]] = []
    is_outside, uses = False, Counter[str]()
    while waiting or code:
        is_outside = is_outside or not waiting
        path, item, depth = (waiting or code).pop()
        depth = 0 if isinstance(item, torch.nn.Module | type | types.FunctionType) else depth + 1
        if id(item) in seen or depth > _DEEPEST:
            continue
        seen.add(id(item))
        children = _attributes_of(item, path, seen)
        waiting += [(name, x, depth) for name, _, _, x in children if _may_hold_more(x)]
        yield from (each for each in children if not (is_outside and _is_large(each[-1])))
        if follows_code:
            variables = []
            for name, variable in variables_of(item, path):
                if variable.identity not in seen:
                    seen.add(variable.identity)
                    uses[name] += 1
                    numbered = name if uses[name] == 1 else f"{name} (number {uses[name]})"
                    variables.append((numbered, variable, None, variable.get()))
            code += [(name, x, depth) for name, _, _, x in variables if _may_hold_more(x)]
            code += [(path, x, depth) for x in code_behind(item) if _may_hold_more(x)]
            yield from (each for each in variables if not _is_large(each[-1]))


def attributes(model: torch.nn.Module) -> Iterator[_Place]:
    """Yields all that the model holds, at any depth, as its name, container, key and value."""
    return _walk(model, follows_code=False)


def reached(model: torch.nn.Module) -> Iterator[_Place]:
    """Yields the ``attributes``, and the globals, closures and so on that the model's code uses.

    A copy of the model shares those with it.
    """
    return _walk(model, follows_code=True)


def _is_large(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.nbytes > _LARGEST_ARRAY_BYTES


def _may_hold_more(item: Any) -> bool:
    if isinstance(item, (dict, *_SEQUENCES)):
        return len(item) > 0
    return not isinstance(item, int | float | str | Tensor | None)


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
