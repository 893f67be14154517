"""The command line's grammar. It imports nothing heavy, so that ``--help`` answers at once."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}
_IO_TYPES = ("float32", "int8", "uint8", "int16")
_MODEL = (
    "a .pt2 exported program; FILE.py:FACTORY; a .py file with ModelUnderTest and ModelInputs; a "
    "module saved as .pt or .pth; or an example: digits, keyword_spotter"
)
_METRIC = "your own measure, of (float outputs, program outputs)"
_DATA = "a .npy, .npz, .pt or CSV file, or a folder of those or of images"
_LIBRARY_NAME = "what its files, functions and macros begin with (default: model)"
#: Flags of ExecuTorch's aot_arm_compiler that have no counterpart.
_REFUSED = {
    ("--bundleio",): "BundleIO files are not made. Check a program with 'torch-ethosu evaluate'",
    ("--direct_drive",): "the Linux driver's program form is not made",
    ("--cortex-m-explicit-layout",): "only Ethos-U NPUs are targets",
    ("-e", "--evaluate"): "use 'torch-ethosu evaluate'",
    ("-c", "--evaluate_config"): "use 'torch-ethosu evaluate'",
}
#: And those that ask for what happens anyway.
_DEFAULT = (
    "-d",
    "--delegate",
    "-q",
    "--quantize",
    "--non_strict_export",
    "--enable_qdq_fusion_pass",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\nSee '{self.prog} --help'.\n")


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: Any, **_: Any) -> None:
        parser.error(f"{given[-1]} is not supported: {self.const}")


class _Group:
    """A group of options. Each is also accepted in its spelling with underscores."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self.group = parser.add_argument_group(title)

    def add(self, *flags: str, also: Sequence[str] = (), **options: Any) -> None:
        action = self.group.add_argument(*flags, **options)
        others = {"--" + flags[-1][2:].replace("-", "_"), *also} - set(flags)
        if others:
            hidden: dict[str, Any] = {
                "dest": action.dest,
                "required": False,
                "help": argparse.SUPPRESS,
                "default": argparse.SUPPRESS,
            }
            self.group.add_argument(*sorted(others), **options | hidden)


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])i?)?b?|(0x[\da-f]+)", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 393216, 384K or 1.5M")
    return int(found[3], 16) if found[3] else int(float(found[1]) * _UNITS[found[2] or ""])


def _number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def _numbers(text: str) -> list[float]:
    return [_number(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d*", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _shape(text: str) -> list[int]:
    return [_count(part) for part in re.split(r"[x,\s]+", text.lower().strip("[](), "))]


def _model_options(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "example inputs, for a model that comes without").add
    add(
        "--example-input",
        also=["--model_input"],
        metavar="FILE",
        help="a data file, or a name in the .py file",
    )
    add(
        "--input-shape",
        type=_shape,
        action="append",
        metavar="1,3,96,96",
        help="of a float input; repeat for each",
    )
    add("-s", "--so-library", metavar="FILE", help="load a library of custom operators")


def _data_options(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "reading data").add
    add("--max-samples", type=_count, metavar="N", help="use no more than the first N")
    add(
        "--image-size",
        type=_count,
        metavar="N",
        help="scale the shorter side to N, then crop the centre (default: just cover the input)",
    )
    add(
        "--image-mean",
        type=_numbers,
        default=[0.0],
        metavar="R,G,B",
        help="subtracted from pixels, which go from 0 to 1",
    )
    add(
        "--image-std",
        type=_numbers,
        default=[1.0],
        metavar="R,G,B",
        help="what they are then divided by",
    )
    add(
        "--decimal",
        choices=["point", "comma"],
        help="a CSV file's decimal mark, where it is unclear",
    )
    add(
        "--csv-header",
        choices=["numbers", "names"],
        help="numbers: a CSV file's first row of numbers is its header; names: it is a sample",
    )
    add("--allow-pickle", action="store_true", help="load files that run code when they are loaded")


def _machine_options(parser: argparse.ArgumentParser) -> None:
    add = _Group(parser, "where it runs").add
    add("--on", choices=["emulator", "qemu", "fvp"], default="emulator", help="default: emulator")
    add(
        "--timeout",
        type=_number,
        default=600,
        metavar="SECONDS",
        help="for each call on QEMU or the FVP (default: 600)",
    )
    add("--method", default="forward", metavar="NAME", help="default: forward")


def _compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=_MODEL)
    add = _Group(parser, "the usual").add
    add(
        "-t",
        "--target",
        default="ethos-u55-128",
        help="an NPU such as u55-128 (the default), or a chip; see 'torch-ethosu targets'",
    )
    add(
        "-o",
        "--output",
        default=".",
        metavar="OUT.pte",
        help="a file, or a folder (default: this one)",
    )
    add(
        "--calibration",
        also=["--calibration_data"],
        metavar="DATA",
        help=f"typical inputs: {_DATA}",
    )

    add = _Group(parser, "accuracy").add
    add(
        "--min-sqnr",
        type=_number,
        metavar="DB",
        help="make the fastest program in which every output has this SQNR",
    )
    add("--metric", metavar="FILE.py:FUNCTION", help=_METRIC)
    add("--min-metric", type=_number, metavar="X", help="as --min-sqnr, for that metric")
    add("--plain-calibration", action="store_true", help="only take ranges and round: quicker")
    add("--activation-bits", type=int, choices=[8, 16], help="16 is the 16x8 mode (default: 8)")
    add(
        "--weight-bits",
        type=int,
        choices=range(2, 9),
        default=8,
        metavar="2..8",
        help="fewer take less flash (default: 8)",
    )
    add(
        "--keep-on-cpu",
        action="append",
        default=[],
        metavar="NAME",
        help="a module, or an operator such as aten.softmax; repeatable",
    )

    add = _Group(parser, "memory and system").add
    add("--sram-limit", type=byte_count, metavar="400K", help="make the fastest program that fits")
    add("--flash-limit", type=byte_count, metavar="2M", help="make the most accurate one that fits")
    add(
        "--max-scratch-size",
        type=byte_count,
        metavar="2M",
        help="as --sram-limit, for the scratch in whichever memory holds it",
    )
    add(
        "--optimize",
        also=["--optimise"],
        type=str.lower,
        choices=["speed", "size"],
        default="speed",
        help="size takes the least SRAM",
    )
    add("--config", metavar="vela.ini", help="a vendor's configuration file (default: Vela's own)")
    add("--system-config", metavar="NAME", help="a section of that file")
    add("--memory-mode", metavar="NAME", help="a section of that file, such as Shared_Sram")
    add(
        "--vela-flag",
        action="append",
        default=[],
        metavar="FLAG",
        help="as in --vela-flag=--disable-cascading; repeatable",
    )
    add(
        "--fast-matmul",
        action="store_true",
        help="run attention on the MAC array of a U55 or U65; it has met no hardware",
    )
    add(
        "--no-self-check",
        action="store_true",
        help="do not check the command streams on the emulator",
    )

    add = _Group(parser, "the program's inputs and outputs").add
    add(
        "--input-dtype",
        choices=_IO_TYPES,
        default="float32",
        help="an integer type makes it take quantized values",
    )
    add(
        "--output-dtype",
        choices=_IO_TYPES,
        default="float32",
        help="an integer type makes it give quantized values",
    )
    add("--channels-last", action="store_true", help="images lie in memory as NHWC")
    add(
        "--cortex-m-kernels",
        action=argparse.BooleanOptionalAction,
        help="convert floats with ExecuTorch's cortex_m kernels (default: only with the flags "
        "of aot_arm_compiler)",
    )

    add = _Group(parser, "what else to write").add
    add("--header", metavar="FILE.h", help="the program as a C array, with arena sizes and scales")
    add("--library", metavar="FOLDER", help="the program as a C library that needs no ExecuTorch")
    add("--library-name", default="model", metavar="NAME", help=_LIBRARY_NAME)
    add(
        "--report",
        action="append",
        default=[],
        metavar="FILE",
        help="the report as .html, .json or .txt; repeatable",
    )
    add(
        "--accuracy",
        choices=["none", "outputs", "layers"],
        help="what the report measures (default: layers for .html, else outputs)",
    )
    add("-i", "--intermediates", metavar="FOLDER", help="each delegate's TOSA, IR and Vela flags")
    add("--etrecord", action="store_true", help="OUT_etrecord.bin, for ExecuTorch's Inspector")
    add("--quiet", action="store_true", help="print warnings and errors only")
    _model_options(parser)
    _data_options(parser)

    hidden = argparse.SUPPRESS
    parser.add_argument("-m", "--model_name", "--model-name", help=hidden)
    parser.add_argument("--enable_debug_mode", choices=["json", "tosa"], help=hidden)
    parser.add_argument(*_DEFAULT, action="store_true", help=hidden)
    for flags, reason in _REFUSED.items():
        parser.add_argument(*flags, action=_Refuse, nargs="?", const=reason, help=hidden)


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.pte")
    add = _Group(parser, "the usual").add
    add(
        "--input",
        action="append",
        required=True,
        metavar="DATA",
        help=f"{_DATA}; or repeat it, with one for each input",
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        help=".npz, or .npy for a single output (default: print them)",
    )
    add(
        "--input-values",
        choices=["real", "quantized"],
        help="what integer data is, if it has the type of a quantized input",
    )
    add("--dequantize", action="store_true", help="write quantized outputs as real values")
    _machine_options(parser)
    _data_options(parser)


def _library(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.pte")
    add = _Group(parser, "the usual").add
    add("-o", "--output", required=True, metavar="FOLDER", help="where the library's files go")
    add("--name", default="model", metavar="NAME", help=_LIBRARY_NAME)
    add("--method", default="forward", metavar="NAME", help="default: forward")

    add = _Group(parser, "the self-test").add
    add("--test-on", choices=["qemu", "fvp"], help="build the library, and run its self-test there")
    add("--timeout", type=_number, default=600, metavar="SECONDS", help="for that (default: 600)")
    add(
        "--input",
        action="append",
        metavar="DATA",
        help="as for run; its first sample is stored (default: noise)",
    )
    add("--input-values", choices=["real", "quantized"], help="as for run")
    add("--no-self-test", action="store_true", help="leave it out")
    _data_options(parser)


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.pte")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--method", default="forward", metavar="NAME", help="default: forward")


def _targets(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"the float model: {_MODEL}")
    parser.add_argument("program", metavar="PROGRAM.pte")
    add = _Group(parser, "the usual").add
    add("--data", required=True, metavar="DATA", help=_DATA)
    add(
        "--labels",
        metavar="FILE",
        help="a class number for each sample (default: the data's own 'labels')",
    )
    add("--metric", metavar="FILE.py:FUNCTION", help=_METRIC)
    add("--json", action="store_true", help="print JSON")
    _machine_options(parser)
    _model_options(parser)
    _data_options(parser)


_COMMANDS = {
    "compile": (
        _compile,
        "MODEL [-t TARGET] [-o OUT.pte] [--calibration DATA]",
        "Quantize a model and compile it to a .pte file",
    ),
    "library": (
        _library,
        "PROGRAM.pte -o FOLDER [--name NAME]",
        "Write a .pte file as a C library that needs no ExecuTorch",
    ),
    "run": (
        _run,
        "PROGRAM.pte --input DATA [-o FILE]",
        "Run a .pte file on the emulator, QEMU or an FVP",
    ),
    "inspect": (
        _inspect,
        "PROGRAM.pte",
        "Show a .pte file's target, inputs, outputs, steps, operators and memory",
    ),
    "evaluate": (
        _evaluate,
        "MODEL PROGRAM.pte --data DATA",
        "Compare a .pte file with its float model over a data set",
    ),
    "targets": (_targets, "[--json]", "List the chips and NPUs that can be compiled for"),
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
