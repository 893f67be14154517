"""Centring a residual stream through its weights: when it applies, and that no result changes."""

import pytest
import torch
from helpers import U55, Fn
from torch import nn

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db

aten = torch.ops.aten


def transformer(embed, finish=lambda m, x: m.head(m.last(x)[:, 0]), prune=False):
    def forward(m, image):
        x = embed(m, image)
        x = x + 0.5 * m.down(m.up(m.norm(x)).relu())
        return finish(m, x + m.mix(m.second(x).mT).mT)

    torch.manual_seed(0)
    model = Fn(
        forward,
        patches=nn.Conv2d(3, 16, 2, 2),
        table=nn.Embedding(9, 16),
        token=nn.Parameter(torch.randn(1, 1, 16) + 1),
        positions=nn.Parameter(torch.randn(1, 5, 16) + 1),
        **{name: nn.LayerNorm(16) for name in ("norm", "second", "last")},
        up=nn.Linear(16, 32),
        down=nn.Linear(32, 16),
        mix=nn.Conv1d(16, 16, 1),
        head=nn.Linear(16, 4),
    )
    if prune:
        model.down.weight.data[:, ::2] = 0
    return model


def patches(m, image):
    return torch.cat([m.token.expand(1, -1, -1), m.patches(image).flatten(2).mT], 1) + m.positions


def tokens(m, image):
    return m.table((image.flatten(1)[:, :5] > 0).long())


MODELS = {
    "patches": (transformer(patches), True),
    "tokens": (transformer(tokens), True),
    "an activation writes it": (transformer(lambda m, x: patches(m, x).relu()), False),
    "a number is added": (transformer(lambda m, x: patches(m, x) + 1), False),
    "it is an output": (transformer(patches, lambda m, x: x), False),
    "a layer reads it": (transformer(patches, lambda m, x: m.head(x)), False),
    "channels are sliced": (transformer(patches, lambda m, x: x[..., 3]), False),
    "pruned weights": (transformer(patches, prune=True), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_norms_lose_their_mean_only_where_that_changes_nothing(name):
    (model, centred), x = MODELS[name], torch.randn(1, 3, 4, 4)
    want = model(x)
    quantizer = torch_ethosu.EthosUQuantizer(torch_ethosu.EthosUCompileSpec(U55))
    quantizer.set_global(torch_ethosu.get_symmetric_quantization_config())
    prepared = quantizer.transform_for_annotation(torch.export.export(model, (x,)).module())
    assert any(node.target is aten.rms_norm.default for node in prepared.graph.nodes) == centred
    torch.testing.assert_close(prepared(x), want, atol=1e-5, rtol=1e-4)
    assert torch.equal(model(x), want)


def test_the_program_is_accurate():
    model, data = MODELS["patches"][0], torch.randn(24, 3, 4, 4)
    compiled = torch_ethosu.compile(model, data[:1], U55, calibration=data[:16])
    want, got = (torch.cat([f(x[None]) for x in data[16:]]) for f in (model, compiled))
    assert sqnr_db(want.detach(), got) > 28
