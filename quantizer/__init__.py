"""Quantization configs, the annotation of a model with them, and calibration.

May import: _support, arm.bases, passes.ir, passes.fx, passes.legalize, passes.canonicalize.
"""

import importlib
from typing import Any

import torch_ethosu._support.dependencies


def __getattr__(name: str) -> Any:
    """Gives the public names, which scripts for the Arm backend import from its ``quantizer``."""
    return importlib.import_module("torch_ethosu.arm").public_name(__name__, name)
