"""Decoders whose first token has massive activations keep their accuracy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ethosu
from torch_ethosu._support import copies
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.quantizer import segments
from torch_ethosu.quantizer.algorithms import converted, massive_activations, recipe

pytestmark = pytest.mark.filterwarnings("ignore::torch_ethosu.AccuracyWarning")
WIDTH, TOKENS = 64, 32


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.down = norm(WIDTH), nn.Linear(48, WIDTH, bias=False)
        self.gate, self.up = (nn.Linear(WIDTH, 48, bias=False) for _ in range(2))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Planted(nn.Module):
    """One neuron of the first block fires for token 0 alone, and writes two massive channels."""

    def __init__(self, norm, strength):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(*(Block(norm) for _ in range(3)))
        self.norm, self.head = norm(WIDTH), nn.Linear(WIDTH, 24)
        first = self.blocks[0]
        self.requires_grad_(False)
        self.embedding.weight -= self.embedding.weight[:, 1:].mean(1, keepdim=True)
        self.embedding.weight[:, 0] = 0
        self.embedding.weight[0, 0] = 4
        first.gate.weight[0] = first.up.weight[0] = first.down.weight[:, 0] = 0
        first.gate.weight[0, 0] = first.up.weight[0, 0] = 1
        first.down.weight[[5, 9]] = 0
        first.down.weight[[5, 9], 0] = torch.tensor([1.0, -0.2]) * strength

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embedding(tokens))))


def texts(count):
    tokens = torch.randint(1, TOKENS, (count, 1, 6))
    tokens[..., 0] = 0
    return list(tokens)


def compiled_and_sqnr(model, target):
    torch.manual_seed(1)
    calibration, unseen = texts(16), texts(6)
    compiled = torch_ethosu.compile(model, calibration[0], target, calibration=calibration)
    want, got = (torch.cat([each(x) for x in unseen]) for each in (model, compiled))
    return compiled, sqnr_db(want[:, 0], got[:, 0]), sqnr_db(want[:, 1:], got[:, 1:])


def steps_of(compiled):
    return {step.name: step for step in compiled.report(accuracy="none").quantization.steps}


@pytest.mark.parametrize(
    ("norm", "target"),
    [
        (nn.RMSNorm, "ethos-u85-256"),
        pytest.param(nn.RMSNorm, "ethos-u55-128", marks=pytest.mark.slow),
        pytest.param(nn.LayerNorm, "ethos-u85-256", marks=pytest.mark.slow),
    ],
)
def test_all_tokens_survive_a_massive_first_one(norm, target, monkeypatch):
    torch.manual_seed(0)
    model = Planted(norm, 2000).eval()
    compiled, first, others = compiled_and_sqnr(model, target)
    assert steps_of(compiled)["massive activations"].applied
    assert not compiled.report(accuracy="none").fallbacks
    assert min(first, others) > 22
    monkeypatch.setattr(massive_activations, "find", lambda *_: [])
    assert compiled_and_sqnr(model, target)[2] < others - 10


def test_a_severe_stream_is_scaled_even_if_other_noise_hides_the_gain(monkeypatch):
    measure, first = recipe.Simulation.measure, []

    def a_little_worse_than_plain(self):
        if not first:
            first.append(measure(self))
            return first[0]
        return recipe.Noise(first[0].by_call * 1.2, first[0].results)

    monkeypatch.setattr(recipe.Simulation, "measure", a_little_worse_than_plain)
    torch.manual_seed(0)
    steps = steps_of(compiled_and_sqnr(Planted(nn.RMSNorm, 2000).eval(), "ethos-u85-256")[0])
    assert [name for name, step in steps.items() if step.applied] == ["massive activations"]


@pytest.mark.slow
def test_an_ordinary_stream_is_left_alone():
    torch.manual_seed(0)
    compiled, _, _ = compiled_and_sqnr(Planted(nn.RMSNorm, 1).eval(), "ethos-u85-256")
    assert "smoothing" in steps_of(compiled) or "bias correction" in steps_of(compiled)
    assert "massive activations" not in steps_of(compiled)


class Step(nn.Module):
    """One token through the planted blocks, and then through attention with a cache."""

    def __init__(self):
        super().__init__()
        self.body, self.norm = Planted(nn.RMSNorm, 2000), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 6, WIDTH))

    def forward(self, token, position):
        x = self.body.blocks(self.body.embedding(token))
        normed = self.norm(x)
        keys = self.keys.index_copy_(1, position, self.k(normed))
        values = self.values.index_copy_(1, position, self.v(normed))
        seen = (torch.arange(6) <= position)[None]
        x = x + self.o(F.scaled_dot_product_attention(self.q(normed), keys, values, seen))
        return self.body.head(self.body.norm(x))


@torch.no_grad()
def test_a_decode_step_that_counts_as_large_keeps_its_accuracy(monkeypatch):
    monkeypatch.setattr(converted, "_MANY_WEIGHTS", 0)
    monkeypatch.setattr(recipe, "_MAX_ROUNDED_WEIGHTS", 0)
    monkeypatch.setattr(segments, "_MAX_SEGMENT_ELEMENTS", 2**16)
    monkeypatch.setattr(copies, "_LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(copies, "_LARGE_TENSOR_BYTES", 0)
    torch.manual_seed(0)
    model = Step().eval()
    calibration, unseen = (
        [(text[:, at : at + 1], torch.tensor([at])) for text in texts(count) for at in range(6)]
        for count in (16, 4)
    )
    compiled = torch_ethosu.compile(model, calibration[0], "ethos-u85-256", calibration=calibration)
    assert not model.keys.any()
    steps = steps_of(compiled)
    assert steps["massive activations"].applied and "bias correction" not in steps
    want, got = (torch.cat([each(*call) for call in unseen]) for each in (model, compiled))
    assert sqnr_db(want, got) > 22
    # The report's reference is the model as it was compiled.
    model.body.head.weight.zero_()
    compiled.reset()
    accuracy = compiled.report(unseen, accuracy="layers").accuracy
    assert accuracy.outputs[0].sqnr_db > 22 and accuracy.layers
