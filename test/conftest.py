import argparse
import functools
import gc
import os
import re
import zlib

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


def parse_slice(text):
    """Returns K and N of ``--slice K/N``."""
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f"expected K/N with K from 1 to N, and got {text!r}")
    return int(found[1]), int(found[2])


def pytest_addoption(parser):
    parser.addoption(
        "--slice",
        type=parse_slice,
        metavar="K/N",
        help="divide the tests into N slices by a hash of their ids, and run slice K (1 to N)",
    )


def pytest_collection_modifyitems(config, items):
    """Keeps the tests of the slice. Adding a test moves no other test to another slice."""
    if not config.getoption("slice"):
        return
    number, count = config.getoption("slice")
    kept, others = [], []
    for item in items:
        is_in_slice = zlib.crc32(item.nodeid.encode()) % count == number - 1
        (kept if is_in_slice else others).append(item)
    config.hook.pytest_deselected(items=others)
    items[:] = kept


def pytest_collection_finish():
    """Searching torch's millions of objects for cycles took a quarter of the suite's time."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
