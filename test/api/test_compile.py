"""``torch_ethosu.compile``: its result, and that early folding gives what the three objects do."""

import copy
import warnings

import pytest
import torch
from helpers import U55, U85, Fn
from torch import nn

import torch_ethosu
from torch_ethosu import runtime, testing
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.quantizer import calibrate
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.runtime.summary import summarize


def cnn():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers).eval()


def accumulator():
    def step(self, x):
        self.total.add_(self.linear(x))
        return self.total * 2

    return Fn(step, linear=nn.Linear(8, 8), total=torch.full((1, 8), 5.0))


def split_by_the_cpu():
    def forward(self, x):
        y, others = self.a(x).chunk(2, -1)
        return self.b(torch.atan2(y, others.abs() + 1))

    return Fn(forward, a=nn.Linear(8, 8), b=nn.Linear(4, 4))


def compiled(model, x, target=U55, **options):
    return torch_ethosu.compile(model, x, target, **{"calibration": x} | options)


def test_a_string_argument_is_fixed_at_export():
    def forward(self, x, mode):
        return self.linear(x).relu() if mode == "relu" else self.linear(x)

    model, x = Fn(forward, linear=nn.Linear(8, 8)), torch.randn(4, 8)
    result = compiled(model, (x, "relu"), calibration=[(x, "relu")])
    assert sqnr_db(model(x, "relu"), result(x, "relu")) > 30
    with pytest.raises(ValueError, match="fixed to 'relu' at export, not 'none'"):
        result(x, "none")


def payloads(pte):
    return [delegate.data for delegate in read_pte(pte).method().delegates]


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
@pytest.mark.parametrize(
    ("make", "shape", "order", "target"),
    [
        (cnn, (1, 3, 8, 8), torch.contiguous_format, U55),
        (cnn, (1, 3, 8, 8), torch.channels_last, U85),
        (accumulator, (1, 8), torch.contiguous_format, U55),
        (split_by_the_cpu, (1, 8), torch.contiguous_format, U85),
    ],
)
def test_it_gives_what_the_three_objects_give(make, shape, order, target):
    model, calls = make(), [(torch.randn(shape).clone(memory_format=order),) for _ in range(3)]
    options = {"delegates": None, "cpu_operators": None, "reference_model": False}
    slow = testing.check(model, calls[0], target, calibration=calls, **options)
    fast = torch_ethosu.compile(model, calls[0], target, calibration=calls)
    for call, (want,) in zip(calls, slow.outputs, strict=True):
        assert torch.equal(fast(*call), want)
    ours, theirs = summarize(fast.pte), summarize(slow.pte)
    assert (ours.inputs, ours.outputs) == (theirs.inputs, theirs.outputs)
    assert [step.operator for step in ours.steps] == [step.operator for step in theirs.steps]
    assert fast.report(accuracy="none").cycles <= slow.cycles


def test_the_model_and_the_result_leave_each_other_alone():
    model, x = cnn(), torch.randn(1, 3, 8, 8)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("error", FutureWarning)
        result = compiled(model, x)
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.requires_grad for weight in model.parameters())
    nn.init.zeros_(model[3].weight)
    assert result.report().accuracy.outputs[0].sqnr_db > 30


def test_state_starts_from_its_initial_value_and_is_stored_quantized():
    model, calls = accumulator(), torch.randn(4, 1, 8)
    result = compiled(model, calls[0], calibration=calls)
    assert torch.equal(model.total, torch.full((1, 8), 5.0))
    got = [result(x) for x in calls]
    assert sqnr_db(torch.stack([model(x).detach() for x in calls]), torch.stack(got)) > 35
    result.reset()
    assert torch.equal(result(calls[0]), got[0])
    conversions = [step for step in summarize(result.pte).steps if "quantize" in str(step.operator)]
    assert len(conversions) == 2  # the input's and the output's


def test_it_is_called_like_the_model():
    class Model(nn.Module):
        def forward(self, pair, factor, *, offset):
            return {"sum": (pair["a"] - pair["b"]) * factor + offset, "rest": [None, 3]}

    a, b, offset = torch.randn(3, 2, 8)
    example = {"pair": {"a": a, "b": b}, "factor": 2, "offset": offset}
    result = compiled(Model(), example)
    got = result({"b": b, "a": a}, offset=offset, factor=2)
    assert got["rest"] == [None, 3]
    assert sqnr_db((a - b) * 2 + offset, got["sum"]) > 30
    with pytest.raises(TypeError, match=r"arguments \(pair, factor, offset\)"):
        result(a)
    with pytest.raises(ValueError, match="fixed to 2"):
        result(example["pair"], 3, offset=offset)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_quantized_channels_last_borders_leave_the_cpu_nothing(dtype):
    model, x = cnn(), torch.randn(1, 3, 8, 6)
    result = compiled(model, x, input_dtype=dtype, output_dtype=dtype, channels_last=True)
    summary = summarize(result.pte)
    assert [step.runs_on for step in summary.steps] == [U55]
    (source,), (end,) = summary.inputs, summary.outputs
    assert source.dim_order == end.dim_order == [0, 2, 3, 1]
    # As firmware would: NHWC bytes in and out, with the scales from the file.
    limits = torch.iinfo(dtype)
    codes = (x / source.scale + source.zero_point).round().clamp(limits.min, limits.max).to(dtype)
    (raw,) = runtime.run_payload(payloads(result.pte)[0], [codes.permute(0, 2, 3, 1).numpy()])
    raw = torch.from_numpy(raw).view(dtype).reshape(1, 8, 6, 4).permute(0, 3, 1, 2)
    assert sqnr_db(model(x).detach(), (raw.float() - end.zero_point) * end.scale) > 30
    assert sqnr_db(model(x).detach(), result(x)) > 30


@pytest.mark.parametrize("shape", [(1, 1, 6, 5), (1, 3, 1, 5), (2, 3, 5, 1)])
def test_channels_last_with_an_axis_of_one(shape):
    model, x = nn.Conv2d(shape[1], 4, 1).eval(), torch.randn(shape)
    assert sqnr_db(model(x).detach(), compiled(model, x, channels_last=True)(x)) > 30


def test_the_cpus_operators_run_between_channels_last_delegates():
    model, x = cnn().append(nn.Tanh()).append(nn.Conv2d(4, 2, 1)).eval(), torch.randn(1, 3, 6, 5)
    x = x.clone(memory_format=torch.channels_last)
    with pytest.warns(torch_ethosu.FallbackWarning, match="keep_on_cpu names it"):
        result = compiled(model, x, keep_on_cpu=[nn.Tanh])
    assert len(payloads(result.pte)) == 2
    assert sqnr_db(model(x).detach(), result(x)) > 25


def test_a_model_with_nothing_for_the_npu_still_runs():
    model, x = nn.Linear(8, 4).eval(), torch.randn(2, 8)
    with pytest.warns(torch_ethosu.FallbackWarning):
        result = compiled(model, x, keep_on_cpu=torch.ops.aten.linear)
    assert result.report().delegates == 0
    assert sqnr_db(model(x).detach(), result(x)) > 30


def test_an_input_that_the_model_writes_is_read_before_that():
    def step(x, y):
        before = x.sigmoid()
        x.add_(y)
        return before + x

    x, y = torch.randn(2, 4, 8)
    result = compiled(Fn(step), (x, y))
    assert sqnr_db(step(x.clone(), y), result(written := x.clone(), y)) > 30
    assert sqnr_db(x + y, written) > 30
    outputs = result.report(accuracy="layers").accuracy.outputs
    assert [output.sqnr_db > 30 for output in outputs] == [True, True]


def test_exported_programs_are_taken_in_float_or_quantized_and_not_edited():
    model, x = cnn(), torch.randn(1, 3, 8, 8)
    exported = torch.export.export(model, (x,))
    text = str(exported.graph)
    want = torch_ethosu.compile(exported, calibration=x).pte
    assert want == compiled(model, x).pte
    assert str(exported.graph) == text

    quantizer = torch_ethosu.EthosUQuantizer(torch_ethosu.EthosUCompileSpec(U55))
    quantizer.set_global(torch_ethosu.get_symmetric_quantization_config())
    converted = calibrate.quantize(exported.module(), quantizer, [(x,)])
    assert payloads(torch_ethosu.compile(converted, x).pte) == payloads(want)
    with pytest.raises(ValueError, match="quantized already"):
        torch_ethosu.compile(converted, x, min_sqnr=30)


def test_a_functional_program_keeps_its_state():
    model, x = accumulator(), torch.randn(1, 8)
    with torch.no_grad():
        exported = torch.export.export(model, (x,)).run_decompositions()
    result = torch_ethosu.compile(exported, calibration=[x, x])
    for _ in range(2):
        assert sqnr_db(model(x).detach(), result(x)) > 35


def test_options_reach_the_program(tmp_path):
    model, x = nn.Linear(64, 64).eval(), torch.randn(1, 64)
    plain = compiled(model, x).report()
    wide = compiled(model, x, activation_bits=16).report()
    assert wide.inputs[0].quantized_dtype == "int16"
    assert wide.accuracy.outputs[0].sqnr_db > plain.accuracy.outputs[0].sqnr_db + 2
    assert (
        compiled(model, x, weight_bits=4).report(accuracy="none").memory.flash < plain.memory.flash
    )

    spec = torch_ethosu.EthosUCompileSpec("u65-256").dump_intermediate_artifacts_to(tmp_path)
    result = compiled(model, x, spec)
    result.save(tmp_path / "model.pte")
    assert summarize(tmp_path / "model.pte").targets == ["ethos-u65-256"]
    assert [path.name for path in tmp_path.glob("*.tosa")] == ["delegate0.tosa"]


def test_an_etrecord_can_be_read_back(tmp_path):
    from executorch.devtools import parse_etrecord

    compiled(nn.Tanh(), torch.randn(8), generate_etrecord=True).save_etrecord(tmp_path / "record")
    assert "forward" in parse_etrecord(str(tmp_path / "record"))._debug_handle_map


def test_no_calibration_is_warned_of():
    with pytest.warns(torch_ethosu.AccuracyWarning, match="example inputs alone"):
        result = torch_ethosu.compile(nn.Tanh(), torch.randn(8))
    assert "example inputs alone" in result.report(accuracy="none").warnings[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": nn.Linear}, TypeError, "not the class Linear"),
        ({"model": nn.Dropout()}, ValueError, r"call \.eval\(\)"),
        ({"example_inputs": None}, ValueError, "needs example_inputs"),
        ({"target": "u55-100"}, ValueError, "ethos-u55-128"),
        ({"activation_bits": 4}, ValueError, "8 or 16"),
        ({"input_dtype": "int8"}, ValueError, "torch.int8"),
        ({"min_sqnr": float("nan")}, ValueError, "finite"),
        ({"min_sqnr": 30}, ValueError, "at least 2 calibration samples"),
        ({"calibration": []}, ValueError, "empty"),
        ({"calibration": "data.npy"}, TypeError, "not str"),
        ({"calibration": torch.full((8,), torch.nan)}, ValueError, "NaN"),
        ({"keep_on_cpu": [3]}, TypeError, "keep_on_cpu takes"),
        ({"calibraton": []}, TypeError, "calibraton"),
    ],
)
def test_bad_arguments(options, error, message):
    x = torch.randn(8)
    with pytest.raises(error, match=message):
        torch_ethosu.compile(
            **{"model": nn.Tanh(), "example_inputs": x, "calibration": x} | options
        )
