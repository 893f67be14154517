"""The options of ``torch-ethosu compile``, and those of ``aot_arm_compiler``."""

from __future__ import annotations

import argparse
from typing import Any

from torch_ethosu.scripts.cli.arguments.shared import (
    DATA,
    LIBRARY_NAME,
    METRIC,
    MODEL,
    Group,
    data_options,
    model_options,
)
from torch_ethosu.scripts.cli.arguments.values import byte_count, number

_IO_TYPES = ("float32", "int8", "uint8", "int16")
#: Flags of ExecuTorch's aot_arm_compiler that have no counterpart.
_REFUSED = {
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


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: Any, **_: Any) -> None:
        parser.error(f"{given[-1]} is not supported: {self.const}")


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?", help=MODEL)
    add = Group(parser, "the usual").add
    add(
        "-t",
        "--target",
        default="ethos-u55-128",
        help="an NPU such as u55-128 (the default), a chip, or a TOSA profile; see "
        "'torch-ethosu targets'",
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
        help=f"typical inputs: {DATA}",
    )

    add = Group(parser, "accuracy").add
    add(
        "--min-sqnr",
        type=number,
        metavar="DB",
        help="make the fastest program in which every output has this SQNR",
    )
    add("--metric", metavar="FILE.py:FUNCTION", help=METRIC)
    add("--min-metric", type=number, metavar="X", help="as --min-sqnr, for that metric")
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

    add = Group(parser, "memory and system").add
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

    add = Group(parser, "the program's inputs and outputs").add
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

    add = Group(parser, "what else to write").add
    add("--header", metavar="FILE.h", help="the program as a C array, with arena sizes and scales")
    add("--library", metavar="FOLDER", help="the program as a C library that needs no ExecuTorch")
    add("--library-name", default="model", metavar="NAME", help=LIBRARY_NAME)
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
    add("--bundleio", action="store_true", help="a .bpte: the program with a test, for a board")
    add("--etrecord", action="store_true", help="OUT_etrecord.bin, for ExecuTorch's Inspector")
    add("--quiet", action="store_true", help="print warnings and errors only")
    model_options(parser)
    data_options(parser)

    hidden = argparse.SUPPRESS
    parser.add_argument("-m", "--model_name", "--model-name", help=hidden)
    parser.add_argument("--enable_debug_mode", choices=["json", "tosa"], help=hidden)
    parser.add_argument(*_DEFAULT, action="store_true", help=hidden)
    for flags, reason in _REFUSED.items():
        parser.add_argument(*flags, action=_Refuse, nargs="?", const=reason, help=hidden)
