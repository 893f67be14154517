"""Accuracy on demand."""

import functools
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import Fn
from torch import nn

import torch_ethosu
from torch_ethosu._api.quantization import _holding_out
from torch_ethosu.quantizer.algorithms.mixed_precision import cheapest_cover

# The default steps would already widen or smooth the layers that these tests are about.
compile_plainly = functools.partial(torch_ethosu.compile, plain_calibration=True)


def with_an_outlier():
    """One huge channel, which nothing reads, takes the whole range of layer b."""
    model = nn.Sequential(OrderedDict((name, nn.Conv2d(32, 32, 1)) for name in "abcd")).eval()
    with torch.no_grad():
        model.b.bias[0], model.c.weight[:, 0] = 100, 0
    return model, torch.randn(12, 32, 8, 8)


def test_only_the_noisy_layer_is_raised():
    model, data = with_an_outlier()
    result = compile_plainly(model, data[:1], calibration=data, min_sqnr=30)
    report = result.report()
    done = report.widening
    assert done.layers == ["b (conv2d)"]
    assert done.sqnr_db_before < 25 < 30 < done.sqnr_db
    assert done.cycles_before < report.cycles < done.cycles_all_16_bit
    assert (report.accuracy.data, report.accuracy.samples) == ("held-out calibration", 3)
    assert report.accuracy.outputs[0].sqnr_db == pytest.approx(done.sqnr_db)
    assert result.report(torch.randn_like(data)).accuracy.outputs[0].sqnr_db > 30


def test_nothing_is_raised_without_need():
    model, data = with_an_outlier()
    report = compile_plainly(model, data[:1], calibration=data, min_sqnr=3).report(accuracy="none")
    assert (report.widening.layers, report.widening.cycles_before) == ([], report.cycles)


def test_an_unreachable_figure_fails_with_the_best():
    model, data = with_an_outlier()
    with pytest.raises(torch_ethosu.AccuracyError, match="90 dB cannot be met") as caught:
        compile_plainly(model, data[:1], calibration=data, min_sqnr=90)
    assert 35 < caught.value.best_sqnr < 90
    assert f"{caught.value.best_sqnr:.1f} dB" in str(caught.value)


def test_raised_state_stays_quantized():
    def step(self, x):
        self.last.copy_(before := self.last * 0.5 + x)
        return before * 2

    data = torch.randn(8, 64).clamp(-1, 1)
    model = Fn(step, last=torch.zeros(1, 64))
    report = compile_plainly(model, data[:1], calibration=data, min_sqnr=55).report()
    assert report.accuracy.outputs[0].sqnr_db >= 55 > report.widening.sqnr_db_before
    assert (report.delegates, report.fallbacks) == (1, [])


def test_raising_moves_nothing_to_the_cpu():
    model = Fn(lambda self, x: (y := self.linear(x), (y * y).argmax(-1)), linear=nn.Linear(16, 16))
    data = torch.randn(8, 16, 16).clamp(-1, 1)
    report = compile_plainly(model, data[:1], calibration=data, min_sqnr=47).report()
    assert report.widening.layers and not report.fallbacks
    assert report.accuracy.outputs[0].sqnr_db >= 47


@pytest.mark.parametrize(("stateful", "want"), [(False, [4, 8]), (True, [7, 8])])
def test_held_out_samples_do_not_calibrate(stateful, want):
    rest = list(_holding_out(range(9), held := [], stateful))
    assert held == want and sorted(rest + held) == list(range(9))


def test_the_choice_covers_every_output_and_drops_what_became_surplus():
    gains = np.array([[1.0, 0], [10, 0], [0, 5], [0, 5]])
    costs = np.array([0.1, 5, 9, 2])
    assert sorted(cheapest_cover(gains, costs, np.array([10.0, 4]))) == [1, 3]
