"""Decompositions that PyTorch lacks, of operators for which ExecuTorch has no CPU kernel.

They are written as those of ``expands`` are, but are tried only for a call that could otherwise run
nowhere.
"""

from torch_ethosu.passes.canonicalize.last_resort import (  # noqa: F401
    arithmetic,
    indexed,
    ordering,
    sampling,
    windows,
)
from torch_ethosu.passes.canonicalize.last_resort.tables import ANYWHERE, IN_FLOAT

__all__ = ["ANYWHERE", "IN_FLOAT"]
