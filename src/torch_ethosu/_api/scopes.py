"""Finds the variables that a model's code reaches outside the model's own attributes.

Those are its globals, closures, default arguments, class attributes and slots. Only the user's own
code is followed, and not that of installed packages.
"""

from __future__ import annotations

import dis
import functools
import site
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

#: The packages whose code is never the user's, wherever they lie.
LIBRARIES = frozenset({"torch", "torch_ethosu", *sys.stdlib_module_names})
_INSTALLED = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
_GLOBAL_OPCODES = ("LOAD_GLOBAL", "STORE_GLOBAL")
#: The value of a variable that has not been assigned yet.
_UNSET = object()


class Variable:
    """One attribute of an object, or one key of a dict of globals. It may be unset."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self.identity = id(owner), name

    def get(self) -> Any:
        if isinstance(self._owner, dict):
            return self._owner.get(self._name, _UNSET)
        if isinstance(self._owner, type):  # not what a descriptor would give
            return vars(self._owner).get(self._name, _UNSET)
        try:
            return getattr(self._owner, self._name)
        except (AttributeError, ValueError):  # an empty slot or cell
            return _UNSET

    def set(self, value: Any) -> None:
        if isinstance(self._owner, dict) and value is _UNSET:
            del self._owner[self._name]
        elif isinstance(self._owner, dict):
            self._owner[self._name] = value
        elif value is _UNSET:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, value)

    def __setitem__(self, _: Any, value: Any) -> None:
        """Lets it stand where a dict or a list holds a value."""
        self.set(value)


@functools.cache
def _is_users(module_name: str | None) -> bool:
    """Returns whether a Python module is neither part of Python, nor installed, nor ours."""
    if (module_name or "builtins").partition(".")[0] in LIBRARIES:
        return False
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    return not file.startswith(_INSTALLED)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the globals that some code and its inner functions use, and all of its names."""
    used = {x.argval for x in dis.get_instructions(code) if x.opname in _GLOBAL_OPCODES}
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return (
        frozenset(used).union(*(each[0] for each in inner)),
        frozenset(code.co_names).union(*(each[1] for each in inner)),
    )


def _of_function(function: types.FunctionType) -> Iterator[tuple[str, Variable]]:
    code, path = function.__code__, function.__name__
    used, names = _names_in(code)
    for name in sorted(used):
        yield f"the global {name}", Variable(function.__globals__, name)
        module = function.__globals__.get(name)
        if isinstance(module, types.ModuleType) and _is_users(module.__name__):
            shared = sorted(names & set(vars(module)))
            yield from ((f"the global {name}.{x}", Variable(vars(module), x)) for x in shared)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield f"the closure variable {name}", Variable(cell, "cell_contents")
    yield from ((f"{path}.{x}", Variable(function, x)) for x in list(vars(function)))
    yield from ((f"{path}.{x}", Variable(function, x)) for x in ("__defaults__", "__kwdefaults__"))


def _own_names(names: Iterable[str]) -> list[str]:
    return [x for x in names if x == "__call__" or not x.startswith("__")]


def variables_of(item: Any, path: str) -> Iterator[tuple[str, Variable]]:
    """Yields the variables of a function, a class or an object with slots, and their names."""
    if isinstance(item, types.FunctionType):
        if _is_users(item.__globals__.get("__name__")):
            yield from _of_function(item)
    elif isinstance(item, type):
        if _is_users(item.__module__):
            yield from ((f"{item.__name__}.{x}", Variable(item, x)) for x in _own_names(vars(item)))
    elif _is_users(type(item).__module__):
        kinds = [kind for kind in type(item).__mro__ if "__slots__" in vars(kind)]
        slots = (x for kind in kinds for x in vars(kind).items())
        for name, slot in slots:
            if isinstance(slot, types.MemberDescriptorType):
                yield f"{path}.{name}", Variable(item, name)


def code_behind(item: Any) -> list[Any]:
    """Returns the classes, functions and objects whose code an item may run."""
    if isinstance(item, type):
        return list(item.__bases__)
    if isinstance(item, types.MethodType):
        return [item.__func__, item.__self__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, property):
        return [item.fget]
    if isinstance(item, staticmethod | classmethod):
        return [item.__func__]
    wrapped = (
        vars(item).get("__wrapped__") if callable(item) and hasattr(item, "__dict__") else None
    )
    return [type(item), wrapped]
