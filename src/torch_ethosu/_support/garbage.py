"""Decides when a compile collects garbage and gives memory back."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_NEW_OBJECTS = 50_000


def release_memory() -> None:
    """Returns unused memory to the system. It takes too long for anything but a large model."""
    gc.collect()
    # glibc keeps the holes that tensors leave in its heap. Other C libraries lack this function.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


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
