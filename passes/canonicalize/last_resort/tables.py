"""The two tables of last-resort decompositions, and the decorators that fill them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch_ethosu._support.compat import OpOverload

F = TypeVar("F", bound=Callable[..., Any])

#: Decompositions that quantize well. They run on the NPU if all their operators have rules.
ANYWHERE: dict[OpOverload, Callable[..., Any]] = {}
#: Decompositions that need exact values, or that only make sense on the CPU.
IN_FLOAT: dict[OpOverload, Callable[..., Any]] = {}
#: The most elements in a tensor that compares each element of one operand with each of another.
MAX_PAIRS = 1 << 22


def _register(table: dict[OpOverload, Any], operators: tuple[OpOverload, ...]) -> Callable[[F], F]:
    def register(decomposition: F) -> F:
        table.update(dict.fromkeys(operators, decomposition))
        return decomposition

    return register


def anywhere(*operators: OpOverload) -> Callable[[F], F]:
    """Adds the decorated function to ``ANYWHERE``."""
    return _register(ANYWHERE, operators)


def in_float(*operators: OpOverload) -> Callable[[F], F]:
    """Adds the decorated function to ``IN_FLOAT``."""
    return _register(IN_FLOAT, operators)
