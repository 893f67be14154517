"""Times one TOSA graph on the TOSA reference model and, compiled by Vela, on the emulator."""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream import payload
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import DType, Graph, Value, build, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.runtime import library, run_payload

_REPEATS = 5
# Expansion, channels, blocks and first stride.
_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2(rng: np.random.Generator) -> Graph:
    """MobileNetV2 1.0 at 224x224 in int8, with random weights."""
    spread = 35

    def layer(x: Value, channels: int | None, size: int = 1, stride: int = 1) -> Value:
        """A convolution, or without ``channels`` a depthwise one."""
        op, depth = ops.CONV2D if channels else ops.DEPTHWISE_CONV2D, x.shape[3]
        shape = (channels, size, size, depth) if channels else (size, size, depth, 1)
        weights = build.const(rng.normal(0, spread, shape).round().clip(-127, 127), DType.INT8)
        bias = build.const(rng.integers(-100, 100, channels or depth), DType.INT32)
        pad = (1, 2 - stride) * 2 if size == 3 else (0,) * 4
        total = op(x, weights, bias, pad=pad, stride=(stride, stride))
        gain = spread * math.sqrt(weights.size / bias.size)
        return build.rescale(total, DType.INT8, rng.uniform(0.8, 1.2, bias.size) / gain)

    image = ops.INPUT(shape=(1, 224, 224, 3), dtype=DType.INT8)
    x = layer(image, 32, 3, 2)
    for expansion, channels, blocks, first_stride in _STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = layer(x, x.shape[3] * expansion) if expansion > 1 else x
            y = layer(layer(wide, None, 3, stride), channels)
            if y.shape == x.shape:
                y = build.rescale(ops.ADD(build.widen(x), build.widen(y)), DType.INT8, 0.7)
            x = y
    return Graph((image,), (layer(ops.AVG_POOL2D(layer(x, 1280), kernel=(7, 7)), 1000),))


def _timed(function: Callable[[], Any]) -> tuple[float, Any]:
    """The median CPU time of this thread, in milliseconds, and the last result."""
    times = []
    for _ in range(_REPEATS):
        start = time.thread_time()
        result = function()
        times.append(1000 * (time.thread_time() - start))
    return statistics.median(times), result


def _time_later_runs(packed: bytes, scratch_size: int, tensors: Sequence[np.ndarray]) -> float:
    """On one emulated NPU, which keeps the decoded weights as a loaded program's does."""
    data, scratch = library.aligned(packed), library.aligned_empty(scratch_size)
    arguments = (data.ctypes.data, data.size, library.buffers(tensors), len(tensors))
    with library.emulated_npu() as npu:

        def run() -> None:
            function = library.library().torch_ethosu_run_payload
            library.check(function(npu, *arguments, library.buffer(scratch), library.UNKNOWN_SIZE))

        run()
        return _timed(run)[0]


def compare(flatbuffer: bytes, target: Target) -> str:
    stream = vela.compile_tosa(flatbuffer, VelaConfig.load(target))
    packed, rng = payload.pack(stream), np.random.default_rng(0)
    inputs = [rng.integers(-128, 128, p.shape).astype(f"i{p.element_size}") for p in stream.inputs]

    reference, expected = _timed(functools.partial(tosa.run_reference, flatbuffer, inputs))
    first, outputs = _timed(functools.partial(run_payload, packed, inputs))
    later = _time_later_runs(packed, stream.scratch, [*inputs, *outputs])
    for output, wanted in zip(outputs, expected, strict=True):
        if not np.array_equal(output.ravel(), wanted.ravel()):
            raise SystemExit(f"{target.name}: the emulator and the reference model disagree")
    return (
        f"{target.name}: reference model {reference:.0f} ms; "
        f"emulator {first:.0f} ms for a first run ({reference / first:.0f}x), "
        f"{later:.0f} ms for later runs ({reference / later:.0f}x)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", type=Target.named, help="such as ethos-u55-128")
    parser.add_argument("--tosa", type=Path, help="a .tosa file, in place of MobileNetV2")
    arguments = parser.parse_args()
    if arguments.tosa:
        flatbuffer = arguments.tosa.read_bytes()
    else:
        flatbuffer = tosa.serialize(mobilenet_v2(np.random.default_rng(0)))
    for target in arguments.targets:
        print(compare(flatbuffer, target))


if __name__ == "__main__":
    main()
