"""Compiles graphs with Vela, and compares the emulator with the TOSA reference model."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from random_ir import Case

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream import payload
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import Stream
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.runtime import ExecutionError, run_payload

# System config and memory mode.
_MEMORIES = {
    "u55": [
        ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
        ("Ethos_U55_High_End_Embedded", "Sram_Only"),
        ("Ethos_U55_Deep_Embedded", "Shared_Sram"),
    ],
    "u65": [
        ("Ethos_U65_High_End", "Dedicated_Sram"),
        ("Ethos_U65_High_End", "Shared_Sram"),
        ("Ethos_U65_Embedded", "Sram_Only"),
    ],
    "u85": [
        ("Ethos_U85_SYS_DRAM_Mid", "Dedicated_Sram"),
        ("Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
        ("Ethos_U85_SYS_Flash_High", "Shared_Sram"),
    ],
}


@functools.cache
def _base_config(target: Target, system: str, mode: str) -> VelaConfig:
    return VelaConfig.load(target, system, mode)


def random_config(seed: Sequence[int], target: Target) -> VelaConfig:
    rng = np.random.default_rng(seed)
    memories = _MEMORIES[target.family]
    options: dict[str, str | int | bool] = {
        "optimise": "Size" if rng.random() < 0.5 else "Performance",
        "cop-format": "COP2" if rng.random() < 0.3 else "COP1",
    }
    if rng.random() < 0.3:
        options["arena-cache-size"] = 1 << int(rng.integers(13, 18))
    for feature in ("buffering", "chaining", "fwd"):
        if rng.random() < 0.1:
            options[f"disable-{feature}"] = True
    return _base_config(target, *memories[rng.integers(len(memories))]).with_options(options)


def difference(case: Case, flatbuffer: bytes, stream: Stream) -> str | None:
    """How the stream on the emulator differs from its TOSA on the reference model, if it does."""
    expected = tosa.run_reference(flatbuffer, case.inputs)
    try:
        outputs = run_payload(
            payload.pack(stream), case.inputs, fast_scratch_size=stream.fast_scratch
        )
    except ExecutionError as error:
        return str(error)
    if [output.size for output in outputs] != [wanted.size for wanted in expected]:
        return "the stream's outputs are not the graph's"
    for index, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        errors = np.abs(output.ravel().astype(np.int64) - wanted.ravel())
        if errors.any():
            wrong = np.count_nonzero(errors)
            return f"output {index}: {wrong} of {errors.size} differ, by up to {errors.max()}"
    return None
