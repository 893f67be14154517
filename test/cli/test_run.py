"""``run``, ``inspect`` and ``evaluate``."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Fn

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.runtime.summary import summarize


def test_run_gives_codes_or_real_values(cli, project):
    cli("run", project.pte, "--input", project.samples, "--output", "codes.npz")
    codes = torch.from_numpy(np.load("codes.npz")["output0"])
    assert torch.equal(
        codes, torch.cat([runtime.run(project.pte, [x[None]])[0] for x in project.data])
    )
    cli("run", project.pte, "--input", project.samples, "-o", "real.npy", "--dequantize")
    assert sqnr_db(project.model(project.data).detach(), torch.from_numpy(np.load("real.npy"))) > 30
    assert "output0: int8[2, 5]\n[[" in cli(
        "run", project.pte, "--input", project.samples, "--max-samples", 2
    )


def test_run_takes_a_file_for_each_input_and_fills_the_last_batch(cli):
    a, b = torch.randn(2, 5, 8)
    options = {"calibration": (a, b), "input_dtype": torch.int8}
    torch_ethosu.compile(Fn(torch.sub), (a[:2], b[:2]), **options).save("sub.pte")
    port = summarize("sub.pte").inputs[1]
    np.save("a.npy", a)
    np.save("b.npy", (b / port.scale + port.zero_point).round().clamp(-128, 127).to(torch.int8))
    np.savez("both.npz", a, b)
    for inputs in [["--input", "a.npy", "--input", "b.npy"], ["--input", "both.npz"]]:
        cli("run", "sub.pte", *inputs, "-o", "out.npy")
        assert sqnr_db(a - b, torch.from_numpy(np.load("out.npy"))) > 30
    assert "takes 2 tensors" in cli("run", "sub.pte", "--input", "a.npy", status=1)


def test_inspect(cli, project):
    found = json.loads(cli("inspect", project.pte, "--json"))
    assert (found["format_version"], found["targets"]) == (1, ["ethos-u55-128"])
    assert [step["runs_on"] for step in found["steps"]] == ["cpu", "ethos-u55-128"]
    (source,), (end,) = found["inputs"], found["outputs"]
    assert (source["dtype"], source["quantized_dtype"], end["dtype"]) == ("float32", "int8", "int8")
    assert source["scale"] == pytest.approx(np.ptp(project.data.numpy()) / 255, 0.2)
    text = cli("inspect", project.pte)
    assert f"scale {end['scale']:.9g}" in text and f"{found['scratch']:,} bytes" in text


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_damaged_program(cli, project, length):
    Path("cut.pte").write_bytes(project.pte.read_bytes()[:length])
    for words in [["inspect"], ["run", "--input", project.samples]]:
        assert "cut.pte is " in cli(*words, "cut.pte", status=1)


def test_evaluate(cli, project):
    want = project.model(project.data).detach()
    labels = want.argmax(1)
    labels[:3] = (labels[:3] + 1) % 5
    np.savez("test.npz", x=project.data, labels=labels)
    Path("labels.txt").write_text("\n".join(map(str, labels.tolist())))
    cli("run", project.pte, "--input", "test.npz", "-o", "got.npy", "--dequantize")
    got, command = torch.from_numpy(np.load("got.npy")), ["evaluate", project.source, project.pte]

    found = json.loads(cli(*command, "--data", "test.npz", "--json"))
    assert found["samples"] == 12
    assert found["outputs"][0]["sqnr_db"] == pytest.approx(sqnr_db(want, got), abs=0.01)
    assert found["top_1"]["float"] == 0.75
    assert found["top_1"]["program"] == pytest.approx((got.argmax(1) == labels).float().mean())
    assert "float 75.00%" in cli(*command, "--data", project.samples, "--labels", "labels.txt")
    Path("labels.txt").write_text("1\n2\n")
    message = cli(*command, "--data", project.samples, "--labels", "labels.txt", status=1)
    assert "2 labels for 12 samples" in message


class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - 2 * b


def test_run_matches_arrays_to_inputs_by_name_as_compile_does(cli):
    a, b = torch.randn(2, 8, 4)
    torch.export.save(torch.export.export(Difference(), (a[:1] * 1, b[:1] * 1)), "m.pt2")
    np.savez("data.npz", b=b, a=a)
    cli("compile", "m.pt2", "-o", "m.pte", "--calibration", "data.npz", "--quiet")
    assert "warning" not in cli("run", "m.pte", "--input", "data.npz", "-o", "out.npz")
    assert list(np.load("out.npz")) == ["output0"]
    assert sqnr_db(a - 2 * b, torch.from_numpy(np.load("out.npz")["output0"])) > 30


def test_run_says_how_it_reads_integers_for_a_quantized_input(cli):
    pcm = (torch.randn(8, 4) * 600).short()
    options = {"calibration": pcm, "input_dtype": torch.int16, "activation_bits": 16}
    torch_ethosu.compile(Fn(lambda x: x * 0.3 + 1), pcm[:1].float(), **options).save("m.pte")
    np.save("pcm.npy", pcm)
    command = ["run", "m.pte", "--input", "pcm.npy", "-o", "out.npy"]
    assert "taken as quantized already" in cli(*command)
    assert "warning" not in cli(*command, "--input-values", "real")
    assert sqnr_db(pcm * 0.3 + 1, torch.from_numpy(np.load("out.npy"))) > 60
