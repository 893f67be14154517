"""The options of ``torch-ethosu run``."""

from __future__ import annotations

import argparse

from torch_ethosu.scripts.cli.arguments.shared import (
    CALLS,
    DATA,
    Group,
    data_options,
    machine_options,
)


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.pte")
    add = Group(parser, "the usual").add
    add(
        "--input",
        action="append",
        metavar="DATA",
        help=f"{DATA}; or repeat it, with one for each input",
    )
    add("--calls", metavar="DATA", help=f"in place of --input, {CALLS}")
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
    machine_options(parser)
    data_options(parser)
