"""Command streams that others compiled, with their expected outputs. They are not in this repo."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import pytest

from torch_ethosu.runtime import run_vela

_BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared" / "goldens"
FOLDER = Path(os.environ.get("TORCH_ETHOSU_GOLDENS", _BESIDE_CHECKOUT))
GOLDENS = {
    "kws_cnn_small": ["u55_128", "u55_256", "u85_256"],
    "kws_micronet_m": ["u55_128", "u55_256", "u65_256", "u85_256"],
    "person_detect": ["u55_256"],
    "yolo_fastest_face": ["u55_256", "u65_256", "u85_256"],
}


@pytest.mark.skipif(
    not FOLDER.is_dir(),
    reason=f"no golden streams in {FOLDER}; set TORCH_ETHOSU_GOLDENS to their folder",
)
@pytest.mark.parametrize("name", [f"{model}_{npu}" for model in GOLDENS for npu in GOLDENS[model]])
def test_golden_is_bit_exact(name: str) -> None:
    path = FOLDER / f"{name}.npz"
    with np.load(path) as golden:
        inputs = [golden[f"input_{i}"] for i in range(len(golden["input_offset"]))]
        expected = [golden[f"expected_{i}"] for i in range(len(golden["output_offset"]))]
    assert len(inputs[0]) > 0
    for case in range(len(inputs[0])):
        outputs = run_vela(path, [array[case] for array in inputs])
        for output, wanted in zip(outputs, expected, strict=True):
            np.testing.assert_array_equal(output.ravel(), wanted[case].ravel())
