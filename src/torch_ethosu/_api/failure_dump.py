"""Leaves what a failed ``compile`` had in the folder for intermediate artifacts."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from torch.fx import Graph

from torch_ethosu._support.files import write_atomically


@contextlib.contextmanager
def dumping_on_failure(folder: str | None) -> Iterator[dict[str, Graph]]:
    """Yields a dict for the graphs of the finished stages, and writes them if an error follows.

    Each goes to ``NAME.graph``, and the error with its traceback to ``compile.error``.
    """
    graphs: dict[str, Graph] = {}
    try:
        yield graphs
    except Exception:
        if folder is not None:
            files = {f"{name}.graph": f"{graph}\n" for name, graph in graphs.items()}
            files["compile.error"] = traceback.format_exc()
            with contextlib.suppress(OSError):  # which must not hide the error
                Path(folder).mkdir(parents=True, exist_ok=True)
                for name, text in files.items():
                    write_atomically(Path(folder, name), text)
        raise
