"""The committed cycles, SRAM, flash and SQNR of small benchmark models, with plain calibration.

The default quantization has no figures here: which of its steps pass their check on a few samples
depends on float rounding, and so on the CPU. It is held to gains over these.

After a change that improves a figure, or that is worth what it costs, rewrite baselines.json:

    python test/models/baselines.py
"""

import json
from pathlib import Path

import torch

from torch_ethosu._support.files import write_atomically
from torch_ethosu.scripts.benchmark.measure import measure

FILE = Path(__file__).with_suffix(".json")
MODELS = ("tcn", "gru_denoiser", "conformer", "llama_step", "unet", "yolo_nano")
TARGETS = ("ethos-u55-128", "ethos-u85-256")
COSTS = ("cycles", "sram", "flash")
# Float results differ slightly between CPUs, and so do the scales and the compressed weights.
COST_TOLERANCE, SQNR_TOLERANCE_DB = 0.02, 0.5


def read_baselines():
    """Returns the committed figures, by target and model."""
    return json.loads(FILE.read_text(encoding="utf-8"))


def figures_of(model, target, route="plain"):
    """Compiles and runs a model, and returns the figures that a baseline holds."""
    record = measure(model, target, route)
    assert "error" not in record, f"{model} on {target}: {record['error']}"
    counts = {key: record[key] for key in (*COSTS, "cpu_operators")}
    return counts | {"sqnr_db": round(record["sqnr_db"], 2)}


def regressions(figures, baseline):
    """Returns a message for each figure that is worse than its baseline, beyond the tolerance."""
    worse = [key for key in COSTS if figures[key] > baseline[key] * (1 + COST_TOLERANCE)]
    # Work that moves to the CPU would lower all three costs.
    if figures["cpu_operators"] > baseline["cpu_operators"]:
        worse.append("cpu_operators")
    if figures["sqnr_db"] < baseline["sqnr_db"] - SQNR_TOLERANCE_DB:
        worse.append("sqnr_db")
    return [f"{key} is {figures[key]}, and its baseline is {baseline[key]}" for key in worse]


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in the tests
    measured = {
        target: {model: figures_of(model, target) for model in MODELS} for target in TARGETS
    }
    write_atomically(FILE, json.dumps(measured, indent=2) + "\n")
