"""Writes starting inputs for the fuzzers.

    PYTHONPATH=test:test/runtime python test/runtime/emulator/write_corpus.py FOLDER

FOLDER/commands: four uint16 (NPU, command bytes, scratch bytes, fast scratch bytes), the commands,
then the constants. FOLDER/weights: the weight count as uint16, two bytes for the fast decoder's
interleaving, then the stream.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from differential import random_config
from ethosu import mlw_codec
from random_ir import random_case

from torch_ethosu.backends import tosa
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.passes.ir.target import NPUS

_COP1_HEADER_BYTES = 32
_LARGEST_INPUT = 4096


def command_inputs() -> Iterator[bytes]:
    for index, npu in enumerate(NPUS):
        jobs = [
            (
                tosa.serialize(random_case([seed, index], npu, most_steps=2).graph),
                random_config([seed, index], npu).with_options({"cop-format": "COP1"}),
            )
            for seed in range(200)
        ]
        for stream in vela.compile_each(jobs):
            if isinstance(stream, vela.VelaError) or stream.flash > _LARGEST_INPUT:
                continue
            commands = stream.commands[_COP1_HEADER_BYTES:]
            if stream.scratch + stream.fast_scratch <= 2 * _LARGEST_INPUT:
                header = struct.pack(
                    "<4H", index, len(commands), stream.scratch, stream.fast_scratch
                )
                yield header + commands + stream.weights


def weight_inputs() -> Iterator[bytes]:
    rng = np.random.default_rng(0)
    for spread in (1, 5, 80):
        for density in (0.02, 0.3, 1):
            for count in (16, 200, 2000):
                weights = rng.normal(0, spread, count).clip(-255, 255) * (
                    rng.random(count) < density
                )
                stream = mlw_codec.encode(weights.astype(np.int16).tolist())
                yield struct.pack("<HBB", count, 0, 15) + bytes(stream)


if __name__ == "__main__":
    for name, inputs in (("commands", command_inputs()), ("weights", weight_inputs())):
        folder = Path(sys.argv[1], name)
        folder.mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(inputs):
            (folder / f"{number}.bin").write_bytes(data)
