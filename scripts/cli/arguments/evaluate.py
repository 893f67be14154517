"""The options of ``torch-ethosu evaluate``."""

from __future__ import annotations

import argparse

from torch_ethosu.scripts.cli.arguments.shared import (
    CALLS,
    DATA,
    METRIC,
    MODEL,
    Group,
    data_options,
    machine_options,
    model_options,
)


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=f"the float model: {MODEL}")
    parser.add_argument("program", metavar="PROGRAM.pte")
    add = Group(parser, "the usual").add
    add("--data", metavar="DATA", help=DATA)
    add("--calls", metavar="DATA", help=f"in place of --data, {CALLS}")
    add(
        "--labels",
        metavar="FILE",
        help="a class number for each sample (default: the data's own 'labels')",
    )
    add("--metric", metavar="FILE.py:FUNCTION", help=METRIC)
    add("--json", action="store_true", help="print JSON")
    machine_options(parser)
    model_options(parser)
    data_options(parser)
