"""What the report says, and its three forms."""

import json
from collections import OrderedDict
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from helpers import U55, Fn
from torch import nn

import torch_ethosu
from torch_ethosu import Report
from torch_ethosu._report import costs
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Reason, Refusal

STORED = Path(__file__).with_name("report_v1.json")
HOSTILE = "</td><script>alert(1)</script>\x1b[2J"


def with_an_outlier():
    """One huge channel, which nothing reads, takes the whole range of the second layer."""
    names = "first", "second", "third"
    model = nn.Sequential(OrderedDict((name, nn.Linear(32, 32)) for name in names)).eval()
    with torch.no_grad():
        model.second.bias[0], model.third.weight[:, 0] = 100, 0
    return model


@pytest.fixture(scope="module")
def poor():
    torch.manual_seed(0)
    model, data = with_an_outlier(), torch.randn(16, 32)
    result = torch_ethosu.compile(model, data[:1], calibration=data, plain_calibration=True)
    with pytest.warns(
        torch_ethosu.AccuracyWarning, match=r"output 0 is poor.*from second \(linear"
    ):
        return model, data, result, result.report(data)


def test_accuracy_is_that_of_the_executed_program(poor):
    model, data, result, report = poor
    want, got = model(data).detach(), torch.cat([result(x[None]) for x in data])
    (output,) = report.accuracy.outputs
    assert (report.accuracy.data, report.accuracy.samples) == ("evaluation", 16)
    assert output.sqnr_db == pytest.approx(sqnr_db(want, got), abs=0.01)
    assert output.cosine == pytest.approx(torch.cosine_similarity(want.ravel(), got.ravel(), 0))


def test_the_layer_to_blame_is_not_the_one_with_the_lowest_sqnr(poor):
    layers = {layer.module: layer for layer in poor[-1].accuracy.layers}
    assert list(layers) == ["", "first", "second", "third"]
    assert layers["second"].sqnr_db > 35 > 20 > layers["third"].sqnr_db
    assert layers["second"].noise_share > 0.95


def test_cycles_and_memory_add_up(poor):
    _, _, result, report = poor
    assert [each.module for each in report.modules] == ["first", "second", "third"]
    assert sum(each.cycles for each in report.modules) == report.cycles
    assert report.milliseconds == pytest.approx(report.cycles / 500e3)
    assert report.memory.flash < report.memory.file_size == len(result.pte)
    assert 0 < report.memory.sram_peak == report.memory.scratch


def test_dedicated_sram_counts_the_fast_scratch():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 8, 3)).eval()
    x = torch.randn(1, 8, 16, 16)
    report = torch_ethosu.compile(model, x, "u65-256", calibration=x).report(accuracy="none")
    assert (report.system.scratch_memory, report.accuracy) == ("Dram", None)
    assert 0 < report.memory.sram_peak == report.memory.fast_scratch


def test_a_fallback_has_its_line_reason_and_advice():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).topk(2)

    x = torch.randn(4, 8)
    with pytest.warns(torch_ethosu.FallbackWarning):
        result = torch_ethosu.compile(Model(8, 8), x, U55, calibration=x)
    report = result.report(accuracy="layers")
    (fallback,) = report.fallbacks
    assert fallback.operator == "aten.topk.default"
    assert fallback.source == f"{__file__}:{Model.forward.__code__.co_firstlineno + 1}"
    assert fallback.code == "cheaper_on_cpu" and "splits no delegate" in fallback.advice
    assert fallback.source in str(report) and fallback.reason in " ".join(str(report).split())
    assert report.accuracy.outputs[1].agreement > 0.7
    assert report.accuracy.layers[-1].sqnr_db > 30


def test_layers_of_a_stateful_model_follow_its_state():
    def step(self, x):
        self.total.add_(x)
        return self.total.tanh()

    data = torch.rand(6, 16) / 4
    result = torch_ethosu.compile(Fn(step, total=torch.zeros(1, 16)), data[:1], calibration=data)
    accuracy = result.report(accuracy="layers").accuracy
    assert min(layer.sqnr_db for layer in accuracy.layers) > 30
    assert accuracy.layers[-1].sqnr_db == pytest.approx(accuracy.outputs[0].sqnr_db, abs=3)


def test_json_reads_back(poor, tmp_path):
    poor[-1].save(tmp_path / "report.json")
    assert Report.from_json((tmp_path / "report.json").read_text()) == poor[-1]
    with pytest.raises(ValueError, match=r"\.json, \.html or \.txt"):
        poor[-1].save(tmp_path / "report.pdf")


def with_keys_of(stored, written):
    """Leaves out the keys that were added since the report was stored."""
    if isinstance(stored, dict):
        return {key: with_keys_of(value, written[key]) for key, value in stored.items()}
    if isinstance(stored, list):
        return [with_keys_of(*pair) for pair in zip(stored, written, strict=True)]
    return written


def test_a_stored_report_of_version_1_still_reads():
    stored = json.loads(STORED.read_text())
    report = Report.from_json(json.dumps(stored | {"a_later_key": 1}))
    assert with_keys_of(stored, json.loads(report.to_json())) == stored
    assert report.fallbacks and report.accuracy.layers and report.widening.layers
    for change, message in [({"format_version": 2}, "is 2"), ({"memory": {}}, "lacks sram_peak")]:
        with pytest.raises(ValueError, match=message):
            Report.from_json(json.dumps(stored | change))


def test_the_page_is_self_contained_and_names_stay_text():
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert not {"src", "href"} & {name for name, _ in attributes}

    report, tags = Report.from_json(STORED.read_text()), []
    renamed = {"module": HOSTILE, "source": HOSTILE}
    layers = [replace(each, operator=HOSTILE, **renamed) for each in report.accuracy.layers]
    report = replace(
        report,
        system=replace(report.system, system_config=HOSTILE),
        modules=[replace(each, **renamed) for each in report.modules],
        fallbacks=[replace(each, reason=HOSTILE, **renamed) for each in report.fallbacks],
        accuracy=replace(report.accuracy, layers=layers),
        warnings=[HOSTILE],
    )
    Page().feed(report.to_html())
    assert "script" not in tags
    assert (tags.count("svg"), tags.count("rect")) == (4, 2 * len(report.modules + layers))
    assert "\x1b" not in str(report)


def test_every_reason_code_has_its_own_advice_whatever_the_text():
    origin = Origin("node", "aten.add.Tensor")
    found = costs.fallbacks((origin, Refusal(code, "no such operation")) for code in Reason)
    assert [each.code for each in found] == [code.value for code in Reason]
    assert len({each.advice for each in found}) == len(Reason)


def test_each_function_that_a_module_calls_has_a_row():
    class Model(nn.Module):
        def forward(self, x):
            scores = x.softmax(-1)
            return scores * x

    x = torch.randn(8, 8)
    rows = torch_ethosu.compile(Model(), x, calibration=x).report(accuracy="none").modules
    assert [each.operators for each in rows] == [["aten.softmax.int"], ["aten.mul.Tensor"]]
    assert len({each.source for each in rows}) == 2


def test_layers_whose_path_export_lost_are_told_apart():
    class Block(nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.conv, self.act = nn.Conv2d(4, 4, 1), activation
            self.forward = self.fused

        def fused(self, x):
            return self.act(self.conv(x))

    shared, x = nn.Softmax(1), torch.randn(1, 4, 4, 4)
    model = nn.Sequential(Block(shared), Block(shared)).eval()
    rows = torch_ethosu.compile(model, x, calibration=x).report(accuracy="none").modules
    assert [each.module for each in rows] == ["0.conv", "0.act", "1.conv", "1.act"]
