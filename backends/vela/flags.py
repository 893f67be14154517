"""Sorts the flags of Vela's command line by what they do here, and refuses the others by name."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

Options = dict[str, str | int | bool]

#: The features that ``--disable-*`` turns off, with their names in Vela's core.
FEATURES = {
    "chaining": "Grouping",
    "fwd": "FWD",
    "cascading": "Cascading",
    "buffering": "WeightBuffering",
    "ifm-reuse": "ReuseIFM",
}
_SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_PASSED_ON: dict[str, dict[str, Any]] = {
    "optimise": {"type": str.capitalize, "choices": ["Performance", "Size"]},
    "arena-cache-size": {"type": int},
    "tensor-allocator": {"choices": ["HillClimb", "Greedy", "LinearAlloc"]},
    "hillclimb-max-iterations": {"type": int},
    "cpu-tensor-alignment": {"type": int, "choices": [16 << n for n in range(9)]},
    "max-block-dependency": {"type": int, "choices": range(4)},
    "cop-format": {"choices": ["COP1", "COP2"]},
    **{f"disable-{feature}": _SWITCH for feature in FEATURES},
}
_VERBOSE = (
    "all allocation config cycle-estimate graph high-level-command-stream operators packing "
    "performance progress quantization register-command-stream schedule tensor-format "
    "tensor-purpose weights"
)
_PRINTING = (
    *(f"verbose-{topic}" for topic in _VERBOSE.split()),
    *("show-cpu-operations", "show-subgraph-io-summary", "timing"),
)
#: The flags that name the system, with the compile spec's argument for each.
SYSTEM = {
    "accelerator-config": "target",
    "config": "config_ini",
    "system-config": "system_config",
    "memory-mode": "memory_mode",
}
_ACCEPTED: dict[str, dict[str, Any]] = {
    "output-format": {"choices": ["raw"]},
    "debug-force-regor": _SWITCH,
    "enable-debug-db": _SWITCH,
    "output-dir": {},
}
_LEGACY_ONLY = "Vela takes it, but only its older core reads it, and that does not compile TOSA"
_NO_EFFECT = {
    "hillclimb-max-iterations": _LEGACY_ONLY,
    "max-block-dependency": _LEGACY_ONLY,
    "enable-debug-db": "the report gives the source and the cycles of each layer",
    "output-dir": "dump_intermediate_artifacts_to writes Vela's input and its flags",
}
_TFLITE_ONLY = "it is for TensorFlow Lite models"
_REFUSED = {
    "separate-io-regions": "it is for the Linux driver, whose programs are not made",
    "separate-persistent-region": "state stays in the program's own buffers",
    "ignore-ops": f"{_TFLITE_ONLY}. Use keep_on_cpu",
    "force-symmetric-int-weights": _TFLITE_ONLY,
    "experimental-softmax-int16-neg-exp-range": _TFLITE_ONLY,
    "debug-force-legacy-core": "that core does not compile TOSA",
    "recursion-limit": "it is for Vela's older core, which does not compile TOSA",
}
_ALL = _PASSED_ON | _ACCEPTED | dict.fromkeys(_PRINTING, _SWITCH)
_ALL |= {name: {"action": "append"} for name in SYSTEM}


class Flags(NamedTuple):
    """Parsed flags. Keys are their names, without the dashes."""

    #: Those that Vela compiles with.
    options: Options
    #: Those that only make Vela print, with their dashes.
    printing: tuple[str, ...]
    #: The values of those in ``SYSTEM``, each of which may be repeated.
    system: dict[str, list[str]]
    #: Those that change nothing, each with the reason.
    without_effect: dict[str, str]


def _refuse(problem: str) -> NoReturn:
    known = ", ".join(f"--{name}" for name in _PASSED_ON if not name.startswith("disable-"))
    raise ValueError(
        f"extra_flags: {problem}. The Vela flags that can be set are {known}, "
        f"--disable-{{{','.join(FEATURES)}}} and Vela's --verbose-* flags"
    )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _refuse(message)


def checked_words(flags: Iterable[str]) -> list[str]:
    """Returns the words of some flags, or raises if one is a flag that cannot be set."""
    words = []
    for flag in [flags] if isinstance(flags, str) else flags:
        if not isinstance(flag, str):
            raise TypeError(f"a flag for Vela is a string, not {flag!r}")
        is_path = flag.startswith(("--config=", "--output-dir=")) and " --" not in flag
        words += [flag] if is_path else flag.split()
    for name in (word[2:].partition("=")[0] for word in words if word.startswith("--")):
        if name in _REFUSED:
            raise ValueError(f"extra_flags: --{name} is not supported: {_REFUSED[name]}")
        if name not in _ALL:
            _refuse(f"--{name} is not supported")
    return words


def parse_flags(flags: Iterable[str]) -> Flags:
    """Parses flags, of which one string may hold several. A later value replaces an earlier one."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for name, how in _ALL.items():
        parser.add_argument(f"--{name}", dest=name, **how)
    parsed = vars(parser.parse_args(checked_words(flags)))
    given = {name: value for name, value in parsed.items() if value is not None}
    for name in ("arena-cache-size", "hillclimb-max-iterations"):
        if given.get(name, 0) < 0:
            _refuse(f"--{name} is {given[name]}, and must not be negative")
    return Flags(
        {name: value for name, value in given.items() if name in _PASSED_ON},
        tuple(f"--{name}" for name in given if name in _PRINTING),
        {name: value for name, value in given.items() if name in SYSTEM},
        {name: reason for name, reason in _NO_EFFECT.items() if name in given},
    )
