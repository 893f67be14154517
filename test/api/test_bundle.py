"""BundleIO files, checked by ExecuTorch's own reader and verifier."""

import pytest
import torch
from executorch.devtools.bundled_program.serialize import (
    deserialize_from_flatbuffer_to_bundled_program,
)
from executorch.extension.pybindings.portable_lib import _load_bundled_program_from_buffer
from torch import nn

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.scripts.cli import main


def verify(data, method="forward", cases=1):
    """Returns the outputs of each test case, once ExecuTorch has found them to be exact."""
    torch_ethosu.runtime.register()
    loaded = _load_bundled_program_from_buffer(data)
    return [
        loaded.verify_result_with_bundled_expected_output(method, case, 0, 0)
        for case in range(cases)
    ]


def cases_in(data):
    suites = deserialize_from_flatbuffer_to_bundled_program(data).method_test_suites
    return {suite.method_name: suite.test_cases for suite in suites}


def compile(model, *example, **options):
    return torch_ethosu.compile(model.eval(), *example, plain_calibration=True, **options)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.register_buffer("total", torch.ones(1, 4, 4, 3))

    def forward(self, x, factor):
        self.total.copy_(self.total * 0.5 + self.conv(x))
        return self.total * factor, x.amax((2, 3))


def images(count):
    return [(torch.randn(1, 3, 6, 5), 2) for _ in range(count)]


@pytest.fixture(scope="module")
def summing():
    torch.manual_seed(0)
    model, calls = Summing(), images(32)
    options = {"channels_last": True, "input_dtype": torch.int8}
    return model, compile(model, calls[0], calibration=calls, **options)


def test_the_cases_are_consecutive_calls_of_the_users_model(summing, tmp_path):
    (model, compiled), calls = summing, images(3)
    compiled(*calls[0])  # which must not change where the cases start
    compiled.save_bundle(tmp_path / "model.bpte", calls)
    data = (tmp_path / "model.bpte").read_bytes()
    assert len(cases_in(data)["forward"]) == 3
    with torch.no_grad():
        for call, outputs in zip(calls, verify(data, cases=3), strict=True):
            assert min(map(sqnr_db, model(*call), outputs)) > 25


def test_a_wrong_result_fails_the_check(summing, tmp_path):
    summing[1].save(tmp_path / "model.bpte")
    data = (tmp_path / "model.bpte").read_bytes()
    verify(data)
    (case,) = cases_in(data)["forward"]
    expected = bytes(case.expected_outputs[0].val.data)
    with pytest.raises(RuntimeError, match="verification failed"):
        verify(data.replace(expected, bytes([expected[0] ^ 1]) + expected[1:]))


def test_the_program_inside_is_aligned_and_can_be_read(summing, tmp_path):
    compiled = summing[1]
    compiled.save_bundle(tmp_path / "model.bpte")
    data = (tmp_path / "model.bpte").read_bytes()
    assert data.index(compiled.pte) % 32 == 0
    assert read_pte(tmp_path / "model.bpte").data == compiled.pte
    with pytest.raises(ValueError, match="truncated or corrupt"):
        read_pte(data[: data.index(compiled.pte) + 100])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "needs a test input"),
        ([(torch.zeros(1, 7), 2)], "shape"),
        ([(torch.full((1, 3, 6, 5), torch.nan), 2)], "NaN"),
    ],
)
def test_bad_data_keeps_the_old_file(summing, tmp_path, data, message):
    (path := tmp_path / "model.bpte").write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        summing[1].save_bundle(path, data)
    assert path.read_bytes() == b"old"


def test_the_command_line_writes_and_reads_one(tmp_path, capsys):
    source = tmp_path / "net.py"
    source.write_text(
        "import torch\nModelUnderTest, ModelInputs = torch.nn.Tanh(), (torch.randn(1, 8),)"
    )
    assert main(["--model_name", str(source), "--bundleio", "--output", str(tmp_path)]) == 0
    path = tmp_path / "net_arm_delegate_ethos-u55-128.bpte"
    (case,) = cases_in(path.read_bytes())["forward"]
    x = torch.frombuffer(bytearray(case.inputs[0].val.data), dtype=torch.float32)
    assert sqnr_db(x.tanh(), verify(path.read_bytes())[0][0][0]) > 25
    capsys.readouterr()
    assert main(["inspect", str(path)]) == 0
    assert "ethos-u55-128" in capsys.readouterr().out


class Methods(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 8))

    def squash(self, x):
        return x.tanh()

    def double(self, x):
        return x + x

    def add(self, x):
        return self.total.add_(x) + x

    def read(self, x):
        return self.total * x

    def named(self, x, name):
        return x.tanh()

    def counted(self, x):
        return x.tanh(), 3


def compile_methods(*names, more=()):
    calls = [(name, (torch.randn(1, 8), *more)) for _ in range(8) for name in names]
    return compile(Methods(), methods=dict(calls), calibration=calls)


@pytest.mark.slow
def test_each_method_has_its_own_cases(tmp_path):
    compile_methods("squash", "double").save_bundle(tmp_path / "model.bpte")
    data = (tmp_path / "model.bpte").read_bytes()
    assert list(cases_in(data)) == ["double", "squash"]
    for name, (case,) in cases_in(data).items():
        x = torch.frombuffer(bytearray(case.inputs[0].val.data), dtype=torch.float32)
        assert sqnr_db(getattr(Methods(), name)(x), verify(data, name)[0][0][0]) > 25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "more", "message"),
    [
        (["add", "read"], (), "methods share state"),
        (["named"], (None,), "input 1 of named is None"),
        (["counted"], (), "output 1 of counted is 3"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, names, more, message):
    with pytest.raises(ValueError, match=message):
        compile_methods(*names, more=more).save_bundle(tmp_path / "model.bpte")
