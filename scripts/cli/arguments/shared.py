"""The options and help texts that several commands have."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from torch_ethosu.scripts.cli.arguments.values import count, number, numbers, shape

MODEL = (
    "a .pt2 exported program; FILE.py:FACTORY; a .py file with ModelUnderTest and ModelInputs; a "
    "module saved as .pt or .pth; or an example: digits, keyword_spotter"
)
METRIC = "your own measure, of (float outputs, program outputs)"
DATA = "a .npy, .npz, .pt or CSV file, or a folder of those or of images"
CALLS = (
    "calls of several methods, in order: a .pt file with a list of (name, inputs), or a folder of "
    "files that are named like 0_prefill.npz"
)
LIBRARY_NAME = "what its files, functions and macros begin with (default: model)"


class Group:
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


def model_options(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "example inputs, for a model that comes without").add
    add(
        "--example-input",
        also=["--model_input"],
        metavar="FILE",
        help="a data file, or a name in the .py file",
    )
    add(
        "--input-shape",
        type=shape,
        action="append",
        metavar="1,3,96,96",
        help="of a float input; repeat for each",
    )
    add("-s", "--so-library", metavar="FILE", help="load a library of custom operators")


def data_options(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "reading data").add
    add("--max-samples", type=count, metavar="N", help="use no more than the first N")
    add(
        "--image-size",
        type=count,
        metavar="N",
        help="scale the shorter side to N, then crop the centre (default: just cover the input)",
    )
    add(
        "--image-mean",
        type=numbers,
        default=[0.0],
        metavar="R,G,B",
        help="subtracted from pixels, which go from 0 to 1",
    )
    add(
        "--image-std",
        type=numbers,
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


def machine_options(parser: argparse.ArgumentParser) -> None:
    add = Group(parser, "where it runs").add
    add("--on", choices=["emulator", "qemu", "fvp"], default="emulator", help="default: emulator")
    add(
        "--timeout",
        type=number,
        default=600,
        metavar="SECONDS",
        help="for each call on QEMU or the FVP (default: 600)",
    )
    add("--method", default="forward", metavar="NAME", help="default: forward")
