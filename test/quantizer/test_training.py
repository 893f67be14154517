"""Quantization-aware training."""

import pytest
import torch
import torch.nn.functional as F
from helpers import U55, U85, Fn
from steps import cpu_operators, lowered, quantized, quantizer
from torch import nn
from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu._support.sqnr import sqnr_db

QAT = torch_ethosu.get_symmetric_quantization_config(is_qat=True)


def prepared(model, x, config=QAT):
    return prepare_qat_pt2e(torch.export.export(model.train(), (x,)).module(), quantizer(config))


def on_the_npu(trained, x, target):
    pte = lowered(torch.export.export(convert_pt2e(trained), (x,)), target)
    assert all("quantize_per_tensor" in name for name in cpu_operators(pte))
    return runtime.run(pte, [x])[0]


def many_kinds():
    def forward(m, x):
        x = m.up(m.act(m.conv(m.norm(x * m.gain.view(1, -1, 1, 1))))).flatten(2).mT
        x = m.layer_norm(x + m.positions[:, :16] + m.table(torch.arange(16)))
        return m.fc(m.drop(x)) * m.temperature.exp() + m.fc(x) + x @ m.matrix.t()

    parameters = {"gain": (3,), "positions": (1, 20, 8), "temperature": (), "matrix": (5, 8)}
    return Fn(
        forward,
        norm=nn.BatchNorm2d(3),
        conv=nn.Conv2d(3, 4, 3),
        act=nn.PReLU(4),
        up=nn.ConvTranspose2d(4, 8, 2, 2),
        table=nn.Embedding(16, 8),
        layer_norm=nn.LayerNorm(8),
        drop=nn.Dropout(0.1),
        fc=nn.Linear(8, 5),
        **{name: nn.Parameter(torch.rand(shape)) for name, shape in parameters.items()},
    )


@pytest.mark.slow
def test_every_parameter_is_trained_and_the_npu_runs_what_was_trained():
    model, x = many_kinds(), torch.randn(4, 3, 4, 4)
    trained = prepared(model, x)
    assert dict(trained.named_parameters()).keys() == dict(model.named_parameters()).keys()
    optimizer = torch.optim.Adam(trained.parameters(), 0.02)
    for _ in range(5):
        optimizer.zero_grad()
        trained(x).square().mean().backward()
        optimizer.step()
    assert not [n for n, p in trained.named_parameters() if p.grad is None or not p.grad.any()]
    move_exported_model_to_eval(trained.apply(disable_observer))
    assert sqnr_db(trained(x).detach(), on_the_npu(trained, x, U85)) > 25


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [QAT, torch_ethosu.get_symmetric_a16w8_quantization_config(False, is_qat=True)],
    ids=["int8", "16x8-per-tensor"],
)
def test_batch_norm_is_trained_and_then_folded(config):
    x = torch.randn(8, 3, 6, 6) * 2 + 1
    layers = (nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=0.5), nn.ReLU(True))
    trained = prepared(
        nn.Sequential(*layers, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, momentum=0.5)), x, config
    )
    for _ in range(10):
        trained(x)
    assert trained.get_buffer("1.running_mean").abs().max() > 0.1
    move_exported_model_to_eval(trained.apply(disable_observer))
    want = trained(x).detach()
    program = torch.export.export(convert_pt2e(trained), (x,))
    assert "batch_norm" not in str(program.graph)
    pte = lowered(program)
    assert all("quantize_per_tensor" in name for name in cpu_operators(pte))
    assert sqnr_db(want, runtime.run(pte, [x])[0]) > 28


def test_a_short_run_recovers_what_2_bit_weights_lose():
    def fit(model, steps, rate):
        optimizer = torch.optim.Adam(model.parameters(), rate)
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()

    def accuracy(logits):
        return float((logits.argmax(1) == labels).float().mean())

    def config(is_qat):
        return torch_ethosu.get_symmetric_quantization_config(
            is_qat=is_qat, weight_qmin=-1, weight_qmax=1
        )

    x = torch.randn(256, 12)
    labels = (x @ torch.randn(12, 6)).argmax(1)
    model = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 6))
    fit(model, 100, 0.02)
    untrained = accuracy(
        runtime.run(lowered(quantized(model, [x], quantizer(config(False)))), [x])[0]
    )
    trained = prepared(model, x, config(True))
    fit(trained, 150, 0.005)
    fit(trained, 50, 0.001)
    assert accuracy(on_the_npu(trained, x, U55)) > max(0.97, untrained + 0.04)
