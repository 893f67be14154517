import json
import statistics
import subprocess
import sys

import pytest
from helpers import TARGETS
from models.baselines import read_baselines, regressions

from torch_ethosu.scripts.benchmark import measure, present

# The least SQNR of the executed program, in dB.
MODELS = {
    "mobilenet_v2": 32,
    "mobilenet_v3_small": 29.5,
    "yolo_nano": 17.7,
    "unet": 30,
    "tcn": 27,
    "gru_denoiser": 32,
    "conformer": 26,
    "deit_tiny": 28,
    "llama_step": 30,
}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("model", MODELS)
def test_whole_models_run_on_the_npu_and_stay_accurate(model, target):
    record = measure.measure(model, target, "ours")
    assert record["cpu_operators"] == 0 and record["sqnr_db"] >= MODELS[model]


def test_the_benchmark_measures_a_model(tmp_path):
    # It forks, which a process must not do once autograd has started its threads.
    command = [sys.executable, "-m", "torch_ethosu.scripts.benchmark", "tcn", "--target=u85-256"]
    command += ["--route=ours", "--route=one-call", f"--json={tmp_path / 'results.json'}"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    routes = json.loads((tmp_path / "results.json").read_text())["ethos-u85-256"]["tcn"]
    record = routes["one-call"]
    assert record["flash"] < routes["ours"]["flash"]
    assert not regressions(record, read_baselines()["ethos-u85-256"]["tcn"])
    assert f"| tcn | {record['cycles'] / 1000:.1f} / - | {record['commands']} / - |" in printed


def test_gains_leave_out_what_either_side_failed_on():
    models = {
        "a": {"one-call": {"cycles": 100}, "incumbent": {"cycles": 800}},
        "b": {"one-call": {"cycles": 100}, "incumbent": {"cycles": 50}},
        "c": {"one-call": {"cycles": 1}, "incumbent": {"cycles": 9, "error": "it does not run"}},
    }
    assert statistics.geometric_mean(present.gains(models, "cycles").values()) == pytest.approx(2)
    assert "| **Gain** | 2.00x |" in present.as_markdown({"npu": models})
    assert b">8.00<" in present.as_chart({"npu": models})
