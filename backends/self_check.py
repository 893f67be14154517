"""Runs a command stream on the emulator, and compares it with what its TOSA should give."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from torch_ethosu import runtime
from torch_ethosu.passes.ir import DType, Graph, Value, evaluate, ops
from torch_ethosu.passes.ir.graph import ancestors

_SEED = 0x55
_SMALL_INTEGERS = 8  # int32 inputs are indices and counts


class SelfCheckError(RuntimeError):
    """Vela reported success, and its command stream computes something else."""


def seeded_inputs(graph: Graph) -> list[np.ndarray]:
    """Bell-shaped, like real activations: uniform noise would saturate what comes after it."""
    random = np.random.default_rng(_SEED)
    inputs = []
    for port in graph.inputs:
        if port.dtype in (DType.INT32, DType.BOOL):
            codes = random.integers(0, min(_SMALL_INTEGERS, port.dtype.max + 1), port.shape)
        else:
            codes = (
                random.normal(0, port.dtype.max / 3, port.shape)
                .round()
                .clip(port.dtype.min, port.dtype.max)
            )
            codes[random.random(port.shape) < 0.1] = 0  # a mask is any code but zero
        inputs.append(codes.astype(port.dtype.numpy))
    return inputs


def difference(graph: Graph, payload: bytes, inputs: list[np.ndarray]) -> str | None:
    """How the stream departs from the graph, if it does."""
    try:
        results = runtime.run_payload(payload, inputs)
    except runtime.ExecutionError as error:
        return f"it fails on the emulator ({error})"
    for index, (got, want) in enumerate(zip(results, evaluate(graph, inputs), strict=True)):
        errors = np.abs(got.ravel().astype(np.int64) - want.ravel())
        if errors.any():
            return f"{np.count_nonzero(errors)} of the {errors.size} values of output {index} differ, by up to {errors.max()}"
    return None


def first_to_differ(graph: Graph, fails: Callable[[Graph], bool]) -> Value:
    """A value that is wrong although its operands are right, by compiling ever smaller parts."""
    suspect = next((v for v in graph.outputs if fails(Graph(graph.inputs, (v,)))), graph.outputs[0])
    while True:
        # An accumulator cannot be an output, and a reshape is no operation.
        candidates = [
            v
            for v in ancestors([suspect])[:-1]
            if v.inputs
            and v.op is not ops.RESHAPE
            and v.dtype in (DType.INT8, DType.INT16)
            and v.op not in (ops.COND_IF, ops.WHILE_LOOP)
        ]
        low, high = 0, len(candidates)
        while low < high:
            middle = (low + high) // 2
            low, high = (
                (low, middle)
                if fails(Graph(graph.inputs, (candidates[middle],)))
                else (middle + 1, high)
            )
        if low == len(candidates):
            return suspect
        suspect = candidates[low]
