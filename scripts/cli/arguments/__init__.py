"""The command line's grammar, with a module for each command.

It imports nothing heavy, so that ``--help`` answers at once.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from torch_ethosu.scripts.cli.arguments import compile, evaluate, inspect, library, run, targets
from torch_ethosu.scripts.cli.arguments.values import byte_count

__all__ = ["byte_count", "parse"]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee '{self.prog} --help'.\n")


_COMMANDS = {
    "compile": (
        compile.define,
        "MODEL [-t TARGET] [-o OUT.pte] [--calibration DATA]",
        "Quantize a model and compile it to a .pte file",
    ),
    "library": (
        library.define,
        "PROGRAM.pte -o FOLDER [--name NAME]",
        "Write a .pte file as a C library that needs no ExecuTorch",
    ),
    "run": (
        run.define,
        "PROGRAM.pte --input DATA [-o FILE]",
        "Run a .pte file on the emulator, QEMU or an FVP",
    ),
    "inspect": (
        inspect.define,
        "PROGRAM.pte",
        "Show a .pte file's target, inputs, outputs, steps, operators and memory",
    ),
    "evaluate": (
        evaluate.define,
        "MODEL PROGRAM.pte --data DATA",
        "Compare a .pte file with its float model over a data set",
    ),
    "targets": (targets.define, "[--json]", "List the chips and NPUs that can be compiled for"),
}


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="torch-ethosu", description="From PyTorch to Arm Ethos-U NPUs.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, (define, usage, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"{summary}.", usage=f"%(prog)s {usage} [OPTION ...]"
        )
        define(command)
        command.add_argument(
            "--debug", action="store_true", help="show tracebacks and all warnings"
        )
    names_model = any(word.partition("=")[0] in ("-m", "--model_name") for word in words)
    if names_model and words[0].startswith("-"):  # a command line of aot_arm_compiler
        words = ["compile", *words]
    arguments, unknown = parser.parse_known_args(words or ["--help"])
    complain = commands.choices.get(arguments.command, parser).error
    if unknown:
        complain(f"unrecognized arguments: {' '.join(unknown)}")
    if arguments.command == "compile":
        if bool(arguments.model) == bool(arguments.model_name):
            complain("give one MODEL")
        arguments.model = arguments.model or arguments.model_name
        if arguments.cortex_m_kernels is None:  # aot_arm_compiler always uses them
            arguments.cortex_m_kernels = bool(arguments.model_name or arguments.delegate)
    return arguments
