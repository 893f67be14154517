"""The options of ``torch-ethosu targets``."""

from __future__ import annotations

import argparse


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
