"""Turns the text of an option into its value."""

from __future__ import annotations

import argparse
import math
import re

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])i?)?b?|(0x[\da-f]+)", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 393216, 384K or 1.5M")
    return int(found[3], 16) if found[3] else int(float(found[1]) * _UNITS[found[2] or ""])


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def numbers(text: str) -> list[float]:
    return [number(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]


def count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d*", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def shape(text: str) -> list[int]:
    return [count(part) for part in re.split(r"[x,\s]+", text.lower().strip("[](), "))]
