import functools

import pytest
from torch._export import utils

_materialize_once = functools.cache(utils._materialize_cpp_cia_ops)


@pytest.fixture(autouse=True)
def list_operators_once(monkeypatch):
    """Export looks up every C++ operator again, a hundred times a row: a fifth of the time."""
    monkeypatch.setattr(utils, "_materialize_cpp_cia_ops", _materialize_once)
