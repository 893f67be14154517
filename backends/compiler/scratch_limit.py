"""Keeps a delegate's scratch within ``max_scratch_size``, whichever memory holds it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from torch_ethosu.backends.compiler.sram_search import SramLimitError
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.stream.compiled import Compiled


class ScratchLimitError(SramLimitError, RuntimeError):
    """No program fits ``max_scratch_size``. Scripts for the Arm backend catch a RuntimeError."""


def _scratch(compiled: Compiled) -> int:
    return compiled.stream.scratch if compiled.stream else 0


def compile_within_scratch(
    settings: Settings, compile_: Callable[[Settings], Compiled]
) -> Compiled:
    """Returns the usual program if its scratch fits, or else a slower one that does, or raises."""
    limit, settings = settings.max_scratch_size, replace(settings, max_scratch_size=None)
    usual = compile_(settings)
    if limit is None or settings.vela is None or _scratch(usual) <= limit:
        return usual
    least = _scratch(usual)
    if settings.vela.has_dedicated_sram:  # the scratch is in DRAM, which no search aims at
        with contextlib.suppress(SramLimitError):
            smallest = compile_(replace(settings, optimize="size"))
            if _scratch(smallest) <= limit:
                return smallest
            least = min(least, _scratch(smallest))
    else:
        try:
            return compile_(replace(settings, sram_limit=limit))
        except SramLimitError as error:
            least = error.least
    raise ScratchLimitError(
        f"a delegate needs at least {least:,} bytes of scratch, and max_scratch_size is {limit:,}",
        least,
    )
