"""No sample of PyTorch's crashes the compiler, or is poor without a warning."""

import subprocess
import sys
from pathlib import Path

import pytest

SLICES = 12


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, SLICES + 1))
def test_samples(number):
    """In a process of its own, since importing PyTorch's samples changes its global settings."""
    command = [sys.executable, "-m", "torch_samples.sweep", "--slice", f"{number}/{SLICES}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr[-2000:]}"
