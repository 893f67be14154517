import gc

import pytest
import torch

torch.set_num_threads(1)  # the tests run in parallel processes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_finish():
    """Searching torch's millions of objects for cycles took a quarter of the suite's time."""
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
