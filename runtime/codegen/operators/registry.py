"""The table from an operator's name to its rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

_Rule = TypeVar("_Rule", bound=Callable[..., None])

RULES: dict[str, Callable[..., None]] = {}


def rule(*operators: str) -> Callable[[_Rule], _Rule]:
    """Registers a rule. An operator without a namespace is in ``aten``."""

    def register(function: _Rule) -> _Rule:
        RULES.update({name if "::" in name else f"aten::{name}": function for name in operators})
        return function

    return register
