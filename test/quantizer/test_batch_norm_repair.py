"""``prepare_pt2e`` folds batch norms wherever it finds them, and the model must stay the same."""

import copy

import pytest
import torch
from helpers import U55, Fn
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import torch_ethosu as te

LAYERS = {
    "conv": (lambda bias: nn.Conv2d(4, 4, 3, padding=1, bias=bias), nn.BatchNorm2d, (1, 4, 6, 6)),
    "transposed": (
        lambda bias: nn.ConvTranspose2d(4, 4, 1, bias=bias),
        nn.BatchNorm2d,
        (1, 4, 6, 6),
    ),
    "linear": (lambda bias: nn.Linear(4, 4, bias), nn.BatchNorm1d, (8, 4)),
}
FORWARDS = {
    "sound": lambda m, x: m.b(m.other(m.a(m.layer(x)).relu())),
    "pre-activation": lambda m, x: m.b(m.other(m.a(y := m.layer(x)).relu())) + y,
    "one-reader-of-both": lambda m, x: m.a(y := m.layer(x)) - y,
    "both-returned": lambda m, x: (y := m.layer(x), m.a(y)),
    "concatenated": lambda m, x: torch.cat([y := m.layer(x), m.a(y), y.tanh()], 1),
    "two-norms": lambda m, x: m.a(y := m.layer(x)) * m.b(y),
    "norm-of-a-norm": lambda m, x: m.b(m.a(m.layer(x))),
    "siamese": lambda m, x: m.a(m.layer(x)) - m.a(m.layer(x.flip(1))),
    "a-norm-for-each-use": lambda m, x: m.b(m.layer(m.a(m.layer(x)).relu())),
    "weights-used-without": lambda m, x: m.layer(m.a(m.layer(x)).relu()),
}


def network(forward, kind="conv", bias=True):
    layer, norm, shape = LAYERS[kind]
    model = Fn(forward, layer=layer(bias), other=layer(bias), a=norm(4), b=norm(4)).eval()
    for tensor in (*model.a.state_dict().values(), *model.b.state_dict().values()):
        if tensor.is_floating_point():
            tensor.uniform_(0.3, 2)
    return model, torch.randn(shape)


def prepared(module):
    spec = te.EthosUCompileSpec(U55)
    quantizer = te.EthosUQuantizer(spec).set_global(te.get_symmetric_quantization_config())
    return prepare_pt2e(module, quantizer)


@pytest.mark.parametrize(
    ("kind", "bias"), [("conv", True), ("conv", False), ("transposed", True), ("linear", False)]
)
@pytest.mark.parametrize("name", FORWARDS)
def test_the_prepared_model_computes_the_same(name, kind, bias):
    model, x = network(FORWARDS[name], kind, bias)
    want, state = model(x), copy.deepcopy(model.state_dict())
    got = prepared(torch.export.export(model, (x,)).module())(x)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)


def test_other_exports_and_copies_may_come_between():
    models = [network(FORWARDS[name]) for name in ("pre-activation", "sound", "two-norms")]
    modules = [copy.deepcopy(torch.export.export(m, (x,)).module()) for m, x in models]
    for (model, x), module in zip(models, modules, strict=True):
        torch.testing.assert_close(prepared(module)(x), model(x), atol=1e-4, rtol=1e-4)


def test_numbered_layers_of_both_kinds():
    (first, x), (second, _) = (network(FORWARDS["two-norms"], kind) for kind in ("conv", "linear"))
    model = nn.Sequential(first, nn.AdaptiveAvgPool2d(1), nn.Flatten(), second).eval()
    got = prepared(torch.export.export(model, (x,)).module())(x)
    torch.testing.assert_close(got, model(x), atol=1e-4, rtol=1e-4)


def test_what_cannot_be_undone_is_an_error():
    model, x = network(FORWARDS["pre-activation"])
    model.a.weight.data[1] = 0
    with pytest.raises(ValueError, match=r"batch norm 'a'.*shield_batch_norms"):
        prepared(torch.export.export(model, (x,)).module())
    torch.testing.assert_close(te.compile(model, x, calibration=x)(x), model(x), atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "twin",
    [lambda m, x: (y := m.layer(x)) * y, lambda m, x: m.layer(x) * m.b(x)],
    ids=["no-norm", "unfolded"],
)
@pytest.mark.parametrize("kind", ["conv", "linear"])
def test_an_earlier_model_that_folds_into_the_same_graph_is_not_taken_for_it(twin, kind):
    for forward in (FORWARDS["two-norms"], lambda m, x: (y := m.layer(x)) * m.a(y), twin):
        model, x = network(forward, kind)
        got = prepared(torch.export.export(model, (x,)).module())(x)
        torch.testing.assert_close(got, model(x), atol=1e-4, rtol=1e-4)


def test_models_that_cannot_be_told_apart_are_refused_unless_shielded():
    twins = [
        network(lambda m, x: torch.maximum(y := m.a(m.layer(x)), y.neg())),
        network(lambda m, x: torch.maximum(m.a(y := m.layer(x)), y.neg())),
    ]
    for module in [torch.export.export(model, (x,)).module() for model, x in twins]:
        with pytest.raises(ValueError, match=r"batch norm 'a'.*shield_batch_norms"):
            prepared(module)
    for model, x in twins:
        module = te.shield_batch_norms(torch.export.export(model, (x,)).module())
        torch.testing.assert_close(prepared(module)(x), model(x), atol=1e-4, rtol=1e-4)
