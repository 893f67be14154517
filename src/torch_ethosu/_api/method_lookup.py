"""Finds the method of a module that a name means, and presents it to export as ``forward``."""

from __future__ import annotations

import contextlib
import difflib
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch


def attribute_for(model: torch.nn.Module, name: str) -> str | None:
    """Returns the attribute of the model that a method calls, or None for the model itself."""
    if name == "forward":
        return None
    if hasattr(torch.nn.Module, name) and not any(
        name in vars(kind) for kind in type(model).__mro__ if kind is not torch.nn.Module
    ):
        raise ValueError(f"'{name}' is a method of every torch.nn.Module: choose another name")
    if hasattr(model, name):
        if not callable(getattr(model, name)):
            raise TypeError(f"the model's attribute '{name}' cannot be called: choose another name")
        return name
    own = [x for x in dir(type(model)) if callable(getattr(type(model), x, None))]
    own = [x for x in own if not hasattr(torch.nn.Module, x)] + [*dict(model.named_children())]
    similar = difflib.get_close_matches(name, own, 1, 0.75)
    if similar and not isinstance(getattr(model, similar[0]), torch.nn.Module):
        raise ValueError(
            f"the model has no method '{name}', which would call forward, but has '{similar[0]}'. "
            f"If either is meant, say so in its class: {name} = {similar[0]}, or {name} = forward"
        )
    return None


def _named_forward(method: Any) -> Any:
    """Returns a copy of a bound method that tracebacks call ``forward``.

    Export records source lines only in functions of that name.
    """
    if not isinstance(old := getattr(method, "__func__", None), types.FunctionType):
        return method
    if hasattr(old, "__wrapped__"):  # the lines would be a decorator's
        return method
    code = old.__code__.replace(co_name="forward")
    new = types.FunctionType(code, old.__globals__, "forward", old.__defaults__, old.__closure__)
    new.__kwdefaults__ = old.__kwdefaults__
    return types.MethodType(new, method.__self__)


def calling(model: torch.nn.Module, attribute: str | None) -> torch.nn.Module:
    """Returns a module with the model's own attributes, whose ``forward`` is one of its methods.

    A wrapper around the model would add a prefix to the name of every module and buffer.
    """
    if attribute is None:
        return model
    function = _named_forward(getattr(model, attribute))

    @functools.wraps(function.forward if isinstance(function, torch.nn.Module) else function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    class Method(torch.nn.Module):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:  # the model's hooks are for forward
            return call(*args, **kwargs)

    Method.forward = property(lambda _: call)  # type: ignore[assignment]
    view = object.__new__(Method)
    object.__setattr__(view, "__dict__", vars(model))
    return view


@contextlib.contextmanager
def naming_method(name: str | None, attribute: str | None) -> Iterator[None]:
    """Puts the method's name, if it has one, in front of an error's message."""
    try:
        yield
    except Exception as error:
        if name and error.args and isinstance(cause := error.args[0], str):
            called = attribute or "forward"
            error.args = (f"method '{name}' (the model's {called}): {cause}", *error.args[1:])
        raise
