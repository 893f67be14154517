"""Libraries of several methods: one arena, one state, and one copy of the weights."""

import re

import pytest
import torch
from helpers import U55, U85, Fn
from torch import nn

import torch_ethosu
from codegen import decoders, native
from codegen.native import STRICT, needs_arm_tools, shell
from torch_ethosu import EthosUCompileSpec, runtime
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.runtime import codegen
from torch_ethosu.runtime.codegen import shared_weights

slow = pytest.mark.slow


def flash_ratio(pte, methods=("prefill", "decode")):
    """Returns the constants of all methods together, as a multiple of the largest method's."""
    alone = max(codegen.library_sizes(pte, name).constants for name in methods)
    return codegen.library_sizes(pte).constants / alone


def test_the_methods_share_state_and_weights(tmp_path):
    model, compiled = decoders.prefill_and_decode(U85)
    native.check_against_executorch(compiled.pte, model.conversation(16), tmp_path)
    header = (tmp_path / "model.h").read_text()
    assert sorted(re.findall(r"int model_run(\w*)\(", header)) == ["_decode", "_prefill"]
    assert "#define MODEL_DECODE_INPUT0_SHAPE {1, 1, 64}" in header
    sizes = codegen.library_sizes(compiled.pte)
    assert sizes.state == 2 * 32 * 64 and sizes.constants < 0.7 * len(compiled.pte)
    totals = {x.memory: x.size for x in compiled.report(accuracy="none").library_totals}
    assert 0 < totals["Flash"] - sizes.constants - sizes.code < 4096  # the driver
    assert totals["SRAM"] == sizes.arena + sizes.constants  # Sram_Only has the weights there too


@slow
@pytest.mark.parametrize(
    ("target", "memory_mode", "options"),
    [
        (U55, None, {}),
        (U85, None, {}),
        (U85, None, {"activation_bits": 16}),
        (U85, "Dedicated_Sram_384KB", {}),
        ("ethos-u55-32", None, {"activation_bits": 16}),
        ("ethos-u65-512", None, {}),
        ("ethos-u85-1024", "Shared_Sram", {}),
    ],
)
def test_two_methods_take_little_more_flash_than_one(target, memory_mode, options, tmp_path):
    model = decoders.Decoder(width=256, heads=4, context=32)
    spec = EthosUCompileSpec(target, memory_mode=memory_mode)
    pte = decoders.compile_methods(model, spec, 24, **options).pte
    assert flash_ratio(pte) <= 1.2
    native.check_against_executorch(pte, model.conversation(24, 2), tmp_path)


@slow
@pytest.mark.filterwarnings("ignore::torch_ethosu.AccuracyWarning")
@pytest.mark.parametrize(
    ("target", "memory_mode"), [(U55, None), ("ethos-u65-512", None), (U85, "Dedicated_Sram_384KB")]
)
def test_a_cnn_for_two_sizes_of_image(target, memory_mode, tmp_path):
    """Its layers are in slices, which DMAs fetch, and on the U85 one is chained to an addition."""
    torch.manual_seed(0)
    layers = nn.Conv2d(32, 96, 3, padding=1), nn.ReLU(), nn.Conv2d(96, 96, 3, 2, groups=96)
    stem = nn.Sequential(*layers, nn.Conv2d(96, 200, 3, padding=1))
    model = Fn(lambda m, x: m.mix(y := m.stem(x)) + y, stem=stem, mix=nn.Conv2d(200, 200, 1))
    calls = [(name, (torch.randn(1, 32, n, n),)) for name, n in (("forward", 28), ("small", 15))]
    options = {"methods": dict(calls), "calibration": calls, "plain_calibration": True}
    spec = EthosUCompileSpec(target, memory_mode=memory_mode)
    pte = torch_ethosu.compile(model, target=spec, **options).pte
    assert flash_ratio(pte, dict(calls)) <= 1.2
    native.check_against_executorch(pte, calls, tmp_path)
    header = (tmp_path / "model.h").read_text()
    assert "int model_run(" in header and "* input0;" in header and "* small_input0;" in header


class EncoderAndDecoder(nn.Module):
    """One method writes a whole buffer, one only reads it, and one only clears it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc = nn.Linear(16, 16)
        self.register_buffer("values", torch.randn(1, 64, 16) / 4)

    def encode(self, x):
        self.values.copy_(self.fc(x))

    def attend(self, scores):
        return scores.softmax(-1) @ self.values

    def reset(self):
        self.values.zero_()


@slow
@pytest.mark.parametrize("target", [U55, U85])
def test_methods_that_only_read_or_only_write(target, tmp_path):
    def conversation():
        encode = "encode", (torch.randn(1, 64, 16),)
        attend = [("attend", (torch.randn(1, 1, 64) * 4,)) for _ in range(4)]
        return [attend[0], encode, attend[1], attend[2], ("reset", ()), attend[3]]

    model, calls = EncoderAndDecoder().eval(), conversation()
    calibration = [call for _ in range(8) for call in conversation()]
    compiled = torch_ethosu.compile(
        model, target=target, methods=dict(calls), calibration=calibration
    )
    for name, inputs in calls:
        with torch.no_grad():
            wanted, got = getattr(model, name)(*inputs), compiled.methods[name](*inputs)
        if wanted is not None:
            assert sqnr_db(wanted, got) > 20 if wanted.any() else got.abs().max() < 0.01
    native.check_against_executorch(compiled.pte, calls, tmp_path)
    assert decoders.bytes_written_by_the_cpu(compiled.pte, tmp_path, "model_run_attend") < 256


def test_the_self_test_runs_every_method_on_the_given_inputs(tmp_path):
    model, compiled = decoders.prefill_and_decode(U85)
    compiled.save_library(tmp_path, self_test={"decode": list(model.call(31))})
    data = tmp_path / "model_data.h"
    text = data.read_text()
    assert re.search(r"test_input\d+\[\] = \{\n0x1f, 0x0\}", text)
    outputs = re.findall(r"test_output\d+\[\] = \{\n\w+", text)
    assert len(outputs) == 2
    for output in outputs:
        data.write_text(text.replace(output, f"{output} ^ 1"))
        sources = "-I", tmp_path, tmp_path / "model.c", native.HERE / "c/runner.c"
        assert native.run(native.build(tmp_path, *sources), compiled.pte, [])[0] == 8


def test_bad_requests_name_their_cause():
    _, compiled = decoders.prefill_and_decode(U85)
    with pytest.raises(TypeError, match="dict"):
        codegen.generate(compiled.pte, self_test=[torch.zeros(1)])
    with pytest.raises(ValueError, match="'encode', but the library runs"):
        codegen.generate(compiled.pte, self_test={"encode": []})
    with pytest.raises(torch_ethosu.UnsupportedProgram, match="C identifier"):
        codegen.generate(compiled.pte.replace(b"decode\0", b"a*/ b;\0"), self_test=False)


def test_one_method_of_several_has_the_plain_interface():
    _, compiled = decoders.prefill_and_decode(U85)
    header = codegen.generate(compiled.pte, method="decode").files["model.h"]
    assert "int model_run(" in header and "MODEL_INPUT0_SHAPE {1, 1, 64}" in header


def test_a_wrong_edit_of_a_stream_is_noticed(monkeypatch):
    _, compiled = decoders.prefill_and_decode(U85)
    records = shared_weights.scale_records
    monkeypatch.setattr(shared_weights, "scale_records", lambda *x: records(*x)[::-1])
    with pytest.raises(RuntimeError, match="gives other outputs"):
        codegen.generate(compiled.pte, self_test=False)


@slow
@needs_arm_tools
def test_the_methods_run_on_qemu_and_are_strict_c_and_cpp(tmp_path):
    model, compiled = decoders.prefill_and_decode(U85)
    calls = model.conversation(16, 2)
    host, qemu = (runtime.load_methods(compiled.pte, on) for on in ("emulator", "qemu"))
    assert qemu["decode"].library_refusal is None
    native.assert_same(*([each[name](*x) for name, x in calls] for each in (qemu, host)))
    compiled.save_library(tmp_path)
    for compiler in (("cc", "-std=c99"), ("c++", "-x", "c++", "-std=c++11")):
        shell(*compiler, *STRICT, "-I.", "-c", "model.c", "example/main.c", cwd=tmp_path)
    shell(native.build(tmp_path, "-I", tmp_path, tmp_path / "model.c", tmp_path / "example/main.c"))
