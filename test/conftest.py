import functools
import gc
import os

import pytest

# The tests run in parallel processes. NumPy and PyTorch read this when they are first imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch
from torch._export import utils

torch.set_num_threads(1)
_materialize_once = functools.cache(utils._materialize_cpp_cia_ops)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def list_operators_once(monkeypatch):
    """Export looks up every C++ operator again, a hundred times a test: a fifth of the time."""
    monkeypatch.setattr(utils, "_materialize_cpp_cia_ops", _materialize_once)


def pytest_collection_finish():
    """Searching torch's millions of objects for cycles took a quarter of the suite's time."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
