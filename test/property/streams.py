"""Compiles IR with Vela, many graphs to a process, and runs the streams on the emulator."""

from __future__ import annotations

import functools
import random

import numpy as np

from property.systems import MEMORIES
from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream import payload
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.runtime import ExecutionError, run_payload

_loaded = functools.cache(VelaConfig.load)


def random_config(seed, target):
    rng = random.Random(seed)
    config = _loaded(target, *rng.choice(MEMORIES[target.family]))
    return config.with_options({"optimise": rng.choice(["Size", "Performance"])})


def mismatch(got, want):
    if [x.size for x in got] != [x.size for x in want]:
        return "the outputs are not the graph's"
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        if (errors := np.abs(a.ravel().astype(np.int64) - b.ravel())).any():
            return f"output {index}: {np.count_nonzero(errors)} of {b.size} off, by {errors.max()}"
    return None


def _problem(stream, graph, inputs, want):
    if isinstance(stream, vela.VelaError):
        return str(stream)
    read = set(ancestors(graph.outputs))
    inputs = [x for port, x in zip(graph.inputs, inputs, strict=True) if port in read]
    try:
        got = run_payload(payload.pack(stream), inputs, fast_scratch_size=stream.fast_scratch)
    except ExecutionError as error:
        return str(error)
    return mismatch(got, want)


def problems(trials):
    """Returns the stream's fault, or None, for each (graph, config, inputs, expected outputs)."""
    streams = vela.compile_each([(tosa.serialize(graph), config) for graph, config, *_ in trials])
    return [
        _problem(stream, graph, inputs, want)
        for stream, (graph, _, inputs, want) in zip(streams, trials, strict=True)
    ]
