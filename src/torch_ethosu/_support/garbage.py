"""Keeps Python's garbage collector from slowing a compile down."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 50_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Collects cycles less often within the block. Graphs are many small objects that live long."""
    thresholds = gc.get_threshold()
    if 0 < thresholds[0] < _NEW_OBJECTS:  # at zero, the caller has turned collection off
        gc.set_threshold(_NEW_OBJECTS, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
