"""The report says what bounds each module, and recommends fast_matmul where it would help."""

from collections import OrderedDict

import pytest
import torch
from helpers import Fn
from torch import nn

import torch_ethosu
from torch_ethosu import Report


def report(model, x, target="ethos-u55-128", **options):
    compiled = torch_ethosu.compile(model.eval(), x, target, calibration=x, **options)
    return compiled.report(accuracy="none")


def test_each_module_has_its_bound():
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv2d(32, 32, 3, padding=1),
        depthwise=nn.Conv2d(32, 32, 3, padding=1, groups=32),
        pool=nn.MaxPool2d(3),
        flatten=nn.Flatten(),
        linear=nn.Linear(2048, 32),
    )
    result = report(nn.Sequential(layers), torch.randn(1, 32, 24, 24))
    modules = {each.module: each for each in result.modules}
    conv, linear = modules["conv"], modules["linear"]
    assert (conv.bound, linear.bound) == ("MACs", "flash")
    assert conv.bound_cycles == pytest.approx(24 * 24 * 32 * 32 * 9 / 128, rel=0.1)
    assert linear.bound_cycles == pytest.approx(2048 * 32, rel=0.1)  # a byte a cycle
    assert "more MACs" in conv.advice and "smaller weights" in linear.advice
    assert "depthwise" in modules["depthwise"].advice
    assert all(0 < each.bound_cycles <= each.cycles for each in result.modules)
    assert "smaller weights" in str(result) and "smaller weights" in result.to_html()
    assert "fast_matmul" not in str(result)
    assert Report.from_json(result.to_json()) == result


def test_fast_matmul_is_recommended_with_about_its_real_gain():
    torch.manual_seed(0)
    model = Fn(lambda self, x: self.a(x) @ self.b(x).mT, a=nn.Linear(32, 64), b=nn.Linear(32, 64))
    x = torch.randn(1, 64, 32)
    plain, fast = report(model, x), report(model, x, fast_matmul=True)
    saving = sum(each.fast_matmul_saving for each in plain.modules)
    assert plain.cycles - saving == pytest.approx(fast.cycles, rel=0.15)
    assert "fast_matmul=True (--fast-matmul) would take about" in str(plain)
    assert "fast_matmul" not in str(fast) + str(report(model, x, "ethos-u85-256"))
