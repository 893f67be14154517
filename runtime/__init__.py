"""Runs compiled programs on the bit-exact emulator, on QEMU or on a Corstone FVP.

Importing this package imports neither torch nor ExecuTorch.

May import: _support.
"""

from .adapter import register
from .errors import EmulatorUnavailable, ExecutionError, SimulatorError
from .program import Program, load, load_methods, run
from .streams import run_payload, run_vela

__all__ = [
    "EmulatorUnavailable",
    "ExecutionError",
    "Program",
    "SimulatorError",
    "load",
    "load_methods",
    "register",
    "run",
    "run_payload",
    "run_vela",
]
