"""Keeps the names of a model's inputs in its ``.pte``, so that ``run`` can match data to them.

They are the value of a constant method, separated by commas. Export makes every name an identifier.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch_ethosu.runtime.pte import INPUT_NAMES_METHOD, read_pte


def as_constant_methods(names: Sequence[str]) -> dict[str, str]:
    """Returns the constant method that stores the names. A single input needs none."""
    return {INPUT_NAMES_METHOD: ",".join(names)} if len(names) > 1 else {}


def input_names(pte: bytes, method: str) -> list[str] | None:
    """Returns the names of a method's tensor inputs, or None if the program does not hold them."""
    return read_pte(pte).input_names(method)
