"""Turns a failure of ``torch.export`` into an error that names the cause and the user's line."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from torch_ethosu._api.scopes import LIBRARIES
from torch_ethosu._support import compat


def _place(error: BaseException) -> str:
    """Returns the last line of the user's code that ran, and the PyTorch function it called."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    entries = traceback.extract_tb(error.__traceback__)
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    own = [
        index
        for index, package in enumerate(packages)
        if package not in LIBRARIES
        and not entries[index].filename.startswith(("<eval", "<string>"))
    ]
    # A model may be one of PyTorch's own modules, and so have no line of the user's.
    forwards = [index for index, entry in enumerate(entries) if entry.name == "forward"]
    if not (own or forwards):
        return ""
    last = (own or forwards)[-1]
    # Export sees each call of PyTorch through a __torch_function__, whose argument is `func`.
    called = (getattr(frame.f_locals.get("func"), "__name__", "") for frame in frames[last + 1 :])
    name = next(filter(None, called), "")
    entry = entries[last]
    call = f", in {name}" if name else ""
    code = f" ({entry.line})" if entry.line else ""
    return f" at {Path(entry.filename)}:{entry.lineno}{code}{call}"


@contextlib.contextmanager
def explained_export_errors() -> Iterator[None]:
    """Raises a short error in place of one from ``torch.export``, which stays as its cause."""
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception as error:
        # This is export's name for an assignment to a buffer.
        if isinstance(error, compat.SpecViolationError) and "copy__default" in str(error):
            raise NotImplementedError(
                "export fails where a buffer is assigned an input or another buffer as it is: "
                "write self.buffer = x.clone(), or self.buffer.copy_(x)"
            ) from error
        start = f"the model cannot be exported{_place(error)}"
        if isinstance(error, compat.data_dependent_errors()):
            raise NotImplementedError(
                f"{start}: a branch, a shape or a Python number (as from .item()) depends on a "
                "tensor's values, but the program is fixed at compile time. Keep the value as a "
                "tensor, and choose with torch.where or torch.cond"
            ) from error
        cause = str(error).strip().partition("\n")[0]
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{start}: {type(error).__name__}: {cause}") from error
