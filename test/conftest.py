import pytest
import torch

torch.set_num_threads(1)  # the tests run in parallel processes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
