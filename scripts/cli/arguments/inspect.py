"""The options of ``torch-ethosu inspect``."""

from __future__ import annotations

import argparse


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.pte")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--method", metavar="NAME", help="default: all of them")
