"""Watches the variables that a model changes in Python, where ``torch.export`` cannot see them."""

from __future__ import annotations

import contextlib
import io
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ethosu._api.held import LONGEST, reached
from torch_ethosu._support import compat

#: Values that a counter is given, in case it acts later than the checked calls.
_COUNTING_UP, _COUNTING_DOWN = (999, 1000, 2**20 * 10**6 - 1, 2**20 * 10**6), (2, 1, 0, 0)


@dataclass(frozen=True)
class _Version:
    """A tensor as it is now. It equals another if that is the same tensor, not written since."""

    identity: int
    version: int
    #: It is kept, so that no other tensor gets its ``id``.
    tensor: Tensor = field(compare=False)


def _summary(module: torch.nn.Module) -> dict[str, Any]:
    """Returns a summary of each variable that is no parameter or buffer, by its name."""
    stored = {id(x) for x in (*module.parameters(), *module.buffers())}
    state: dict[str, Any] = {}
    for name, _, _, x in reached(module):
        if isinstance(x, Tensor) and id(x) not in stored:
            state[name] = _Version(id(x), compat.version_of(x), x)
        elif isinstance(x, list | deque) and len(x) > LONGEST:  # its elements are not followed
            state[name] = [len(x), *map(id, x)]
        elif isinstance(x, list | dict | set | deque):
            state[name] = [len(x)]
        elif isinstance(x, np.ndarray | np.generic):
            state[name] = x.tobytes()
        elif isinstance(x, int | float | str | None):
            state[name] = x if x == x else "NaN"
        elif isinstance(x, Iterator) and not isinstance(x, io.IOBase):
            state[name] = object()  # its position cannot be read, so it may always have changed
    return state


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, x in after.items() if name not in before or before[name] != x]


class PythonState(TorchFunctionMode):
    """The changes of a module's variables: in its first calls, and in the calls after ``settle``.

    Make the later calls with this as their context, which notes the tensors that they read.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = module
        self._initial = self._settled = self._last = _summary(module)
        self._read: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._read.update(map(id, compat.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))

    def settle(self) -> bool:
        """Marks the end of the first calls, which may fill caches. Returns if they changed any."""
        self._settled = self._last = _summary(self._module)
        self._read.clear()
        return self._settled != self._initial

    def may_act_late(self) -> bool:
        """Returns whether something has changed since ``settle`` that may matter in a later call.

        A counter or a list may. So may a tensor that a call reads and then replaces, as in a delay
        line. One that is only stored, for debugging, is never read.
        """
        self._last = _summary(self._module)
        for name in _changed(self._settled, self._last):
            old: Any = self._settled.get(name)
            new = self._last[name]
            if not isinstance(new, _Version):
                return True
            was_read = isinstance(old, _Version) and old.identity in self._read
            if was_read and old.tensor is not new.tensor:
                return True
        return False

    def advance_counters(self) -> Iterator[None]:
        """Gives the numbers that keep changing values from far ahead, and yields after each."""
        counters: list[tuple[Any, Any, Any, Any]] = []
        for name, holder, key, x in reached(self._module):
            old: Any = self._settled.get(name)
            if type(x) in (int, float) and type(old) is type(x) and old != self._last.get(name):
                counters.append((holder, key, type(x), _COUNTING_DOWN if x < old else _COUNTING_UP))
        for index in range(len(_COUNTING_UP) if counters else 0):
            for holder, key, kind, values in counters:
                with contextlib.suppress(TypeError, AttributeError):  # as for a tuple
                    holder[key] = kind(values[index])
            yield

    def written(self) -> list[str]:
        """Returns the names of all that has changed, without the elements of a named container."""
        now = _summary(self._module)
        names = dict.fromkeys([*_changed(self._settled, now), *_changed(self._initial, now)])
        return [x for x in names if x.partition("[")[0] not in names.keys() - {x}]
