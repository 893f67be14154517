"""What the replaced modules share during one call. Hugging Face's ``forward`` cannot pass it on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Call:
    """One pass through a model."""

    #: The position of each token. An encoder has none: it has no mask and no cache.
    positions: Tensor | None = None
    context_length: int = 0
    #: A trial leaves the caches as they are, can be differentiated, and gives every row's logits.
    is_trial: bool = False
    #: Tensors that one module computes and later ones read again.
    shared: dict[Any, Tensor] = field(default_factory=dict)


_CALL: ContextVar[Call] = ContextVar("call")


def current_call() -> Call:
    """Returns the call that is under way."""
    return _CALL.get()


@contextlib.contextmanager
def during(call: Call) -> Iterator[Call]:
    """Makes this the current call within the context."""
    token = _CALL.set(call)
    try:
        yield call
    finally:
        _CALL.reset(token)
