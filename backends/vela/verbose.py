"""Prints what Vela's own command says about a graph, for flags such as ``--verbose-schedule``."""

from __future__ import annotations

import dataclasses
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path

from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import TIME_LIMIT_SECONDS


def print_velas_output(tosa: bytes, config: VelaConfig, flags: Sequence[str]) -> None:
    """Compiles a finished graph once more, with Vela's command and these flags, and prints that.

    A delegate takes many runs of Vela, and only this one describes the stream in the program.
    """
    with tempfile.TemporaryDirectory() as folder:
        graph, ini = Path(folder, "delegate.tosa"), Path(folder, "system.ini")
        graph.write_bytes(tosa)
        ini.write_text(config.ini_text(), encoding="utf-8")
        system = dataclasses.replace(config, ini=os.fspath(ini), memory_mode_ini=None)
        arguments = [*system.command_line(), *flags, "--output-format=raw", os.fspath(graph)]
        child = subprocess.run(
            [sys.executable, "-m", "ethosu.vela", f"--output-dir={folder}", *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=TIME_LIMIT_SECONDS,
        )
    print(child.stdout.decode(errors="replace"))
    if child.returncode:
        warnings.warn(
            f"Vela failed while it printed for {' '.join(flags)}. The program is not affected",
            stacklevel=2,
        )
