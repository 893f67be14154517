"""Loads the function that ``--metric`` names."""

from __future__ import annotations

import operator
import re
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch_ethosu.scripts.cli.loaders.model_files import _as_a_script


def load_metric(text: str | None) -> Any:
    """Returns the function for ``FILE.py:FUNCTION``, or None if there is no text."""
    if text is None:
        return None
    if not (named := re.fullmatch(r"(.+\.py):([\w.]+)", text, re.IGNORECASE)):
        raise ValueError(f"--metric is {text!r}, and must be FILE.py:FUNCTION")
    (path := Path(named[1])).stat()
    with _as_a_script(path):
        names = SimpleNamespace(**runpy.run_path(str(path), run_name="_torch_ethosu_metric"))
    try:
        function = operator.attrgetter(named[2])(names)
    except AttributeError:
        raise ValueError(f"--metric: {path} defines no {named[2]}") from None
    if not callable(function):
        raise TypeError(f"--metric: {named[2]} in {path} is not a function")
    return function
