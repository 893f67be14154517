"""A masked position weighs exactly nothing, and a value that is never used sets no range."""

import pytest
import torch
import torch.nn.functional as F
from helpers import U55, U85, Fn

from torch_ethosu import get_symmetric_a16w8_quantization_config
from torch_ethosu.testing import check

WAYS = [(U55, 8), (U85, 16), (U85, 8), (U55, 16)]


def config(bits):
    return get_symmetric_a16w8_quantization_config() if bits == 16 else None


def every_way(names, quick_one_in=8):
    """Each name on both NPUs in both widths. All but a few of those are slow."""
    return [
        pytest.param(name, *way, marks=pytest.mark.slow if (row - column) % quick_one_in else ())
        for row, name in enumerate(names)
        for column, way in enumerate(WAYS)
    ]


@pytest.mark.parametrize(
    ("size", "target", "bits"), every_way([(64, 1.0), (8, 0.05), (24, 8.0), (300, 1.0)], 16)
)
def test_causal_attention_does_not_see_the_future(size, target, bits):
    length, gain = size
    q, k, v = torch.randn(3, 1, 1, length, 8)
    first = (q * gain, k, v)
    past = torch.arange(length)[:, None] < 3
    second = (q * gain, torch.where(past, k, -k), torch.where(past, v, 2.0))
    model = Fn(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    options = {"config": config(bits), "evaluation": [first, second], "min_sqnr": None}
    (before,), (after,) = check(model, first, target, **options).outputs
    assert torch.equal(before[:, :, :3], after[:, :, :3])
    assert not torch.equal(before, after)
