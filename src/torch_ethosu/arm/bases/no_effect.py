"""Warns of a setting that is accepted only so that a script keeps running."""

from __future__ import annotations

import inspect
import warnings

#: For each message, the list of warning filters under which it was last given.
_given: dict[str, object] = {}


class NoEffectWarning(UserWarning):
    """A setting for ``executorch.backends.arm`` or for Vela is accepted, and changes nothing."""


def warn_of_no_effect(what: str, why: str) -> None:
    """Warns once, at the caller's line outside this package.

    It warns again within ``warnings.catch_warnings``, which may have hidden the first time.
    """
    message = f"{what} has no effect: {why}"
    if _given.get(message) is warnings.filters:
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("torch_ethosu."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, NoEffectWarning, stacklevel=level)
    _given[message] = warnings.filters
