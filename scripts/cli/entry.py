"""The ``torch-ethosu`` command: runs a subcommand, and turns a failure into a few lines."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch_ethosu
from torch_ethosu._support.warnings import UnmatchedSelectionWarning
from torch_ethosu.arm.bases.no_effect import NoEffectWarning
from torch_ethosu.scripts.cli.arguments import parse

_MOST_LINES, _LONGEST_LINE = 12, 500
_PACKAGE = os.path.dirname(torch_ethosu.__file__)
_NOT_THE_USERS = (_PACKAGE, "<", *(sysconfig.get_path(k) for k in ("stdlib", "purelib", "platlib")))
#: The arguments that the library's messages name, with their flags. This changes only spelling.
_FLAGS = {
    "sram_limit": "--sram-limit",
    "max_scratch_size": "--max-scratch-size",
    "extra_flags": "--vela-flag",
    "keep_on_cpu:": "--keep-on-cpu:",
}


def tell(kind: str, message: str) -> None:
    """Prints an error, a warning or a note on standard error, shortened and with flags' names."""
    for name, flag in _FLAGS.items():
        message = message.replace(name, flag)
    lines = [line.rstrip()[:_LONGEST_LINE] for line in message.splitlines() if line.strip()]
    text = "\n".join(lines[:_MOST_LINES])
    print(
        f"{kind}:",
        "".join(c if c.isprintable() or c == "\n" else "?" for c in text),
        file=sys.stderr,
    )


def _described(error: BaseException) -> str:
    """Returns an error's message: ours as it is, and others' in short, with the user's line."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, OSError) and error.filename and error.strerror:
        text = f"{os.fsdecode(error.filename)}: {error.strerror}"
    elif frames[-1].filename.startswith(_PACKAGE) and isinstance(
        error, ValueError | TypeError | RuntimeError | OSError
    ):
        return str(error)
    else:  # not written for this terminal, and often pages long
        first_paragraph = str(error).strip().partition("\n\n")[0]
        text = f"{type(error).__name__}: " + "\n".join(first_paragraph.splitlines()[:4])
    own = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    if own:
        text += f"\n  at {own[-1].filename}:{own[-1].lineno}: {own[-1].line}"
    return text if isinstance(error, OSError) else f"{text}\n--debug shows the traceback."


@contextlib.contextmanager
def _only_our_warnings() -> Iterator[None]:
    """Hides the dependencies' warnings and logs, and prints ours at the end."""

    def show(message: Any, category: type[Warning], filename: str, *_: Any, **__: Any) -> None:
        ours = category is UserWarning and filename.startswith(_PACKAGE)
        # The report has all else that our own categories say.
        if ours or issubclass(category, UnmatchedSelectionWarning | NoEffectWarning):
            shown.setdefault(str(message))

    shown: dict[str, None] = {}
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = show
            yield
    finally:
        logging.disable(level)
        for message in shown:
            tell("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command. Returns 0, or 1 for a failure, 2 for wrong usage, 130 for an interrupt."""
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if arguments.version or not arguments.command:
        from importlib.metadata import version

        print("torch-ethosu", version("torch-ethosu"))
        return 0
    if argv is None:
        # The imports make a million lasting objects, which each full collection would walk.
        gc.set_threshold(50_000, 10, 100)
        atexit.register(gc.freeze)
    try:
        with contextlib.nullcontext() if arguments.debug else _only_our_warnings():
            importlib.import_module(f"torch_ethosu.scripts.cli.commands.{arguments.command}").main(
                arguments
            )
        sys.stdout.flush()
    except KeyboardInterrupt:
        tell("error", "interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in "| head"
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if arguments.debug:
            raise
        tell("error", _described(error))
        return 1
    return 0
