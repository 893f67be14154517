"""Training mode, inference mode, other batch sizes, and names that are not Python's."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from steps import cpu_operators, lowered, quantizer
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu._support.sqnr import sqnr_db

QAT = torch_ethosu.get_symmetric_quantization_config(is_qat=True)


def exported(model, x):
    return torch.export.export(model, (x,)).module(check_guards=False)


def without_grad(m, x):
    with torch.no_grad():
        return m.drop(x)


IN_TRAINING = {
    "attention": Fn(
        lambda m, x: m.a(x, x, x, need_weights=False)[0], a=nn.MultiheadAttention(4, 2, 0.5)
    ),
    "lstm": nn.LSTM(4, 4, 2, dropout=0.5),
    "gru": nn.GRU(4, 4, 2, dropout=0.5),
    "channels": nn.Dropout1d(),
    "in_place": nn.Sequential(nn.Tanh(), nn.Dropout(inplace=True)),
    "alpha": nn.AlphaDropout(),
    "rrelu": nn.RReLU(),
    "instance_norm": nn.InstanceNorm1d(3, track_running_stats=True),
    "subgraph": Fn(without_grad, drop=nn.Dropout()),
}


@pytest.mark.parametrize("name", IN_TRAINING)
def test_training_mode_is_refused(name):
    with pytest.raises(ValueError, match=r"training mode.*\.eval\(\)"):
        prepare_pt2e(exported(IN_TRAINING[name].train(), torch.randn(2, 3, 4)), quantizer())


@pytest.mark.parametrize("model", [nn.Dropout1d(0.0), nn.InstanceNorm1d(3), nn.GRU(4, 4)])
def test_training_mode_that_changes_nothing_is_accepted(model):
    x = torch.randn(2, 3, 4)
    prepared = prepare_pt2e(exported(model.train(), x), quantizer())
    torch.testing.assert_close(prepared(x), model(x), atol=1e-4, rtol=1e-4)


def test_dropout_that_is_still_on_after_qat_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout1d()), torch.randn(2, 3, 4)
    prepared = prepare_qat_pt2e(exported(model, x), quantizer(QAT))
    prepared(x)
    with pytest.raises(ValueError, match=r"feature_dropout.*training mode"):
        lowered(torch.export.export(convert_pt2e(prepared), (x,)))


@pytest.mark.parametrize("inside", ["prepare", "model export prepare calibrate convert"])
def test_inference_mode(inside):
    with torch.inference_mode("model" in inside):
        layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU6(inplace=True)
        model, x = nn.Sequential(*layers).eval(), torch.randn(1, 3, 6, 6)
    with torch.inference_mode("export" in inside):
        module = exported(model, x)
    with torch.inference_mode():
        prepared = prepare_pt2e(module, quantizer())
        want = model(x)
    with torch.inference_mode("calibrate" in inside):
        prepared(x)
        converted = convert_pt2e(prepared)
    assert sqnr_db(want, runtime.run(lowered(torch.export.export(converted, (x,))), [x])[0]) > 30
    if "model" in inside:
        assert sqnr_db(want, torch_ethosu.compile(model, x, calibration=x)(x)) > 30


def shifted(x):
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1) + x


BATCHED = {
    "flatten": nn.Sequential(nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    "flatten_in_place": nn.Sequential(nn.Tanh(), nn.Flatten(), nn.ReLU(True), nn.Linear(64, 2)),
    "view": Fn(lambda x: x.view(-1, 8, 8).unflatten(1, (2, 4)).flatten(0, 1).tanh()),
    "batch_inside": Fn(lambda x: x.transpose(0, 1).flatten(2).softmax(-1)),
    "matmul": Fn(lambda x: x @ x.mT),
    "attention": Fn(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "group_norm": nn.GroupNorm(2, 4),
    "pixel_shuffle": nn.PixelShuffle(2),
    "constant": Fn(shifted),
}


@pytest.mark.parametrize("example", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", BATCHED)
def test_the_prepared_model_takes_any_batch_size(name, example):
    model, x = BATCHED[name].eval(), torch.randn(5, 4, 4, 4)
    prepared = prepare_pt2e(exported(model, x[:example]), quantizer())
    torch.testing.assert_close(prepared(x), model(x), atol=1e-4, rtol=1e-4)
    assert sqnr_db(model(x[1:]).detach(), convert_pt2e(prepared)(x[1:]).detach()) > 20


def test_a_model_with_a_fixed_batch_size_is_prepared_without_a_logged_traceback():
    model = Fn(lambda x: x.masked_fill(torch.eye(4).bool(), 0))
    module = torch.export.export(model, (torch.randn(4, 4),)).module()
    logger, handler = logging.getLogger("torch._subclasses.fake_tensor"), BufferingHandler(9)
    logger.addHandler(handler)
    try:
        prepare_pt2e(module, quantizer())
    finally:
        logger.removeHandler(handler)
    assert not handler.buffer


def test_a_model_trained_on_other_batches_lowers_whole():
    model = nn.Sequential(Fn(shifted), nn.Flatten(), nn.Linear(16, 2))
    x = torch.randn(5, 4, 4)
    prepared = prepare_qat_pt2e(exported(model, x[:1]), quantizer(QAT))
    prepared(x).sum().backward()
    pte = lowered(torch.export.export(convert_pt2e(prepared), (x[:1],)))
    assert all("quantize_per_tensor" in name for name in cpu_operators(pte))
    assert sqnr_db(model(x[:1]).detach(), runtime.run(pte, [x[:1]])[0]) > 20


def test_names_that_python_cannot_spell():
    names = ["class", "class_", 'a"b', "a\\b", "a\nb", "None"]

    def forward(m, x):
        for layer in m.graph.values():
            x = x + layer(x)
        return getattr(m, "in").add_(x) * m.code

    parts = {"in": torch.ones(2, 4), "code": nn.Parameter(torch.rand(4))}
    model = Fn(forward, graph=nn.ModuleDict({name: nn.Linear(4, 4) for name in names}), **parts)
    x = torch.randn(2, 4)
    compiled = torch_ethosu.compile(model, x, calibration=[x, x])
    with torch.no_grad():
        assert all(sqnr_db(model(x), compiled(x)) > 25 for _ in range(2))


def test_an_input_that_python_cannot_name_is_refused():
    x = torch.randn(2, 4)
    with pytest.raises(ValueError, match="the input 'class' needs a name"):
        torch_ethosu.compile(nn.Identity(), {"class": x})
