"""Detectors as they are exported: concatenated boxes and scores, top-k, and NMS."""

import pytest
import torch
from helpers import TARGETS, U55, U85, Fn
from torch import nn

import torch_ethosu
from torch_ethosu import testing
from torch_ethosu._support.sqnr import sqnr_db


def one_level(self, x):
    y = self.conv(x).flatten(2)
    return torch.cat([y[:, :4] * 100 + 250, y[:, 4:].sigmoid()], 1).transpose(1, 2)


def two_levels(self, x):
    def level(features):
        xy, wh, scores = self.conv(features).permute(0, 2, 3, 1).sigmoid().split(2, -1)
        return torch.cat([xy * 600, (wh * 2) ** 2 * 80, scores], -1).view(1, -1, 6)

    return torch.cat([level(x), level(x[:, :, ::2, ::2])], 1)


def in_place(self, x):
    y = self.conv(x).permute(0, 2, 3, 1).sigmoid().contiguous()
    y[..., :2] = y[..., :2] * 500
    y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * 80
    return y.view(1, -1, 6)


def detector(head):
    return Fn(head, conv=nn.Conv2d(8, 6, 1)), torch.randn(18, 1, 8, 6, 6)


@pytest.mark.filterwarnings("error::torch_ethosu.AccuracyWarning")
@pytest.mark.filterwarnings("error::torch_ethosu.FallbackWarning")
@pytest.mark.parametrize(
    ("head", "target", "flow"),
    [(one_level, U55, "three-object"), (two_levels, U85, "compile"), (in_place, U55, "compile")],
)
def test_scores_keep_their_precision_beside_boxes(head, target, flow):
    model, data = detector(head)
    calls = [[x] for x in data]
    result = testing.check(
        model, calls[0], target, calibration=calls[2:], evaluation=calls[:2], flow=flow
    )
    (want,), (got,) = result.expected[0], result.outputs[0]
    assert sqnr_db(want[..., 4:], got[..., 4:]) > 33 < sqnr_db(want[..., :4], got[..., :4])


def test_an_8_bit_output_says_how_to_split_it_and_16_bits_keep_the_scores():
    model, data = detector(one_level)
    with pytest.warns(torch_ethosu.AccuracyWarning) as caught:
        torch_ethosu.compile(model, data[0], calibration=data, output_dtype=torch.int8)
    assert any("return them separately" in str(each.message) for each in caught)
    wide = torch_ethosu.compile(model, data[0], calibration=data, output_dtype=torch.int16)
    assert sqnr_db(model(data[0])[..., 4:].detach(), wide(data[0])[..., 4:]) > 30


@pytest.mark.parametrize(
    ("shape", "options", "target"),
    [
        ((2, 100), {"k": 5}, U55),
        ((37, 3), {"k": 16, "dim": 0, "largest": False}, U85),
        pytest.param((9,), {"k": 9}, U55, marks=pytest.mark.slow),
        pytest.param((3, 20), {"k": 1}, U55, marks=pytest.mark.slow),
        pytest.param((1, 8400), {"k": 100}, U55, marks=pytest.mark.slow),
        pytest.param((1, 8400), {"k": 300}, U85, marks=pytest.mark.slow),
    ],
)
def test_top_k_is_exact_on_distinct_values(shape, options, target):
    def model(x):
        values, indices = x.topk(**options)
        return values * 2, indices

    count = torch.Size(shape).numel()
    calls = [[torch.randperm(count).reshape(shape) * 0.37 - count / 5] for _ in range(3)]
    testing.check(Fn(model), calls[0], target, calibration=calls[:1], evaluation=calls[1:])


@pytest.mark.parametrize("bits", [8, 16])
def test_the_u55_gathers_from_many_rows(bits):
    config = {8: None, 16: torch_ethosu.get_symmetric_a16w8_quantization_config()}[bits]
    rows = torch.rand(1500, 4) * 2 - 1
    calls = [[rows, torch.randint(-1500, 1500, (30,))] for _ in range(2)]
    model = Fn(lambda rows, index: rows[index])
    testing.check(
        *(model, calls[0], U55),
        config=config,
        calibration=calls[:1],
        evaluation=calls[1:],
        min_sqnr=bits * 5.5,
        flow="compile",
    )


@pytest.mark.parametrize("target", [U55, pytest.param(TARGETS[1], marks=pytest.mark.slow)])
def test_top_k_gather_and_suppression_are_one_delegate(target):
    def model(scores, centres):
        best, index = scores.topk(8)
        x = centres[index]
        close = ((x[:, None] - x).abs().amax(-1) < 0.5).triu(1)
        return x, torch.where(close.any(0), 0.0, best)

    calls = [[torch.randperm(200) / 200, torch.randint(0, 3, (200, 2)).float()] for _ in range(4)]
    result = testing.check(
        Fn(model), calls[0], target, calibration=calls[:2], evaluation=calls[2:], flow="compile"
    )
    assert (result.expected[0][1] == 0).any()
