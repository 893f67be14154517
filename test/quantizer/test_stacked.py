"""Running many calls at once gives what running them one by one does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ethosu
from torch_ethosu._api.source import Source
from torch_ethosu._support.copies import copies_of
from torch_ethosu.quantizer.calibrate import prepare
from torch_ethosu.quantizer.observers import RangeObserver
from torch_ethosu.quantizer.observing import Observing


class CachedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.register_buffer("keys", torch.zeros(1, 6, 8))
        self.register_buffer("values", torch.zeros(1, 6, 8))

    def forward(self, x, position):
        q, k, v = self.qkv(x).chunk(3, -1)
        keys, values = (
            self.keys.index_copy_(1, position, k),
            self.values.index_copy_(1, position, v),
        )
        scores = (q @ keys.mT).masked_fill(torch.arange(6) > position, -1e9)
        return scores.softmax(-1) @ values


class TwoBuffersInOneCycle(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        for name in ("a", "b", "last"):
            self.register_buffer(name, torch.zeros(1, 1, 8))

    def forward(self, x, position):
        a, b, step = torch.tanh(self.mix(self.b) + x), F.relu(self.a - x), x - self.last
        self.a.copy_(a), self.b.copy_(b), self.last.copy_(x)
        return (a + step).topk(3).values * position


@pytest.mark.parametrize("kind", [CachedAttention, TwoBuffersInOneCycle])
@torch.no_grad()
def test_observers_and_state_end_as_after_plain_calls(kind):
    torch.manual_seed(0)
    calls = [(torch.randn(1, 1, 8), torch.tensor([i % 6])) for i in range(11)]
    config = torch_ethosu.get_symmetric_quantization_config()
    quantizer = torch_ethosu.EthosUQuantizer(None).set_global(config)
    stacked = prepare(Source(kind().eval(), calls[0]).module(), quantizer)
    plain, observing = copy.deepcopy(stacked), Observing(stacked)
    stacked.forward = None  # so that it cannot fall back on plain calls
    for index, call in enumerate(calls):
        plain(*call)
        observing.add(call)
        if index in (0, 4, 10):
            observing.flush()
    # Which unused values are small enough to count depends on those seen before.
    found, wanted = (
        {k: x for k, x in m.state_dict().items() if "masked" not in k} for m in (stacked, plain)
    )
    torch.testing.assert_close(found, wanted)
    for a, b in zip(stacked.modules(), plain.modules(), strict=True):
        if isinstance(a, RangeObserver):
            assert (a.dtype, a.tails.count) == (b.dtype, b.tails.count)
            torch.testing.assert_close(
                a.calculate_qparams()[0], b.calculate_qparams()[0], rtol=0.05, atol=0
            )


def test_copies_of_a_large_model_are_independent():
    large, shared, viewed = torch.ones(2**24), torch.ones(2**15), torch.ones(2**15)
    array = viewed.numpy()
    tensors = {"a": large, "tied": large.detach(), "b": shared, "part": shared[:4], "c": viewed}
    copies = copies_of(tensors)
    large += 1
    array += 1
    copies["a"][0] = copies["b"][0] = 7
    assert copies["tied"][:2].tolist() == copies["part"][:2].tolist() == [7, 1]
    assert (large[0], shared[0], viewed[0], copies["c"][0]) == (2, 1, 2, 1)
