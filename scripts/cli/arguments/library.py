"""The options of ``torch-ethosu library``."""

from __future__ import annotations

import argparse

from torch_ethosu.scripts.cli.arguments.shared import (
    LIBRARY_NAME,
    Group,
    data_options,
)
from torch_ethosu.scripts.cli.arguments.values import number


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.pte")
    add = Group(parser, "the usual").add
    add("-o", "--output", required=True, metavar="FOLDER", help="where the library's files go")
    add("--name", default="model", metavar="NAME", help=LIBRARY_NAME)
    add("--method", metavar="NAME", help="the only method to run (default: all)")

    add = Group(parser, "the self-test").add
    add("--test-on", choices=["qemu", "fvp"], help="build the library, and run its self-test there")
    add("--timeout", type=number, default=600, metavar="SECONDS", help="for that (default: 600)")
    add(
        "--input",
        action="append",
        metavar="DATA",
        help="as for run; its first sample is stored (default: noise)",
    )
    add("--input-values", choices=["real", "quantized"], help="as for run")
    add("--no-self-test", action="store_true", help="leave it out")
    data_options(parser)
