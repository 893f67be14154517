"""Progress on the terminal's standard error. Outside ``showing()`` it costs and prints nothing."""

from __future__ import annotations

import contextlib
import contextvars
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_T = TypeVar("_T")
_display: contextvars.ContextVar[Progress | None] = contextvars.ContextVar("bars", default=None)


@contextlib.contextmanager
def showing(wanted: bool = True) -> Iterator[None]:
    """Shows the stages and bars of the block on standard error, if that is a terminal."""
    if not wanted or _display.get():
        yield
        return
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr)
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        redirect_stderr=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    token = _display.set(bars)
    try:
        with contextlib.nullcontext() if bars.disable else bars:
            yield
    finally:
        _display.reset(token)


@contextlib.contextmanager
def stage(description: str, total: int | None = None) -> Iterator[TaskID | None]:
    """Shows a line with this description while the block runs."""
    if (bars := _display.get()) is None:
        yield None
        return
    task = bars.add_task(description, total=total)
    try:
        yield task
    finally:
        bars.remove_task(task)


def track(items: Iterable[_T], description: str, total: int | None = None) -> Iterator[_T]:
    """Yields the items, and shows how many are done."""
    bars = _display.get()
    with stage(description, total or operator.length_hint(items) or None) as task:
        for item in items:
            yield item
            if bars is not None and task is not None:
                bars.advance(task)
