"""Runs a command stream on the emulator, and compares it with what its TOSA should give."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from torch_ethosu import runtime
from torch_ethosu._support.errors import SelfCheckError
from torch_ethosu.backends.stream.compiled import Compiled, build_stream
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.passes.ir import DType, Graph, Origin, Value, evaluate, ops
from torch_ethosu.passes.ir.evaluate import compute
from torch_ethosu.passes.ir.graph import ancestors

_SEED = 0x55
_MAX_ITERATIONS = 1000
# int32 inputs are indices, counts and divisors. These ranges are tried in turn, until TOSA defines
# the result. None stands for 0, 1, 2 and so on.
_INTEGER_RANGES = ((0, 8), (1, 8), None, (0, 2), (1, 2), (0, 1))
_SHIFTS = (ops.LOGICAL_LEFT_SHIFT, ops.LOGICAL_RIGHT_SHIFT, ops.ARITHMETIC_RIGHT_SHIFT)
_ARITHMETIC = {ops.ADD: np.add, ops.SUB: np.subtract, ops.MUL: np.multiply}

#: A stream's results, or the error that stopped it.
Outcome = Sequence[np.ndarray] | runtime.ExecutionError


def _loop_ends(loop: Value, carried: Sequence[np.ndarray]) -> bool:
    for _ in range(_MAX_ITERATIONS):
        if not evaluate(loop.test, carried)[0].item():
            return True
        carried = evaluate(loop.body, carried)
    return False


def _is_defined(v: Value, operands: list[Any]) -> bool:
    """Returns whether TOSA defines the result. Where it does not, the NPU may give anything."""
    if v.op is ops.WHILE_LOOP:
        return _loop_ends(v, operands)
    if v.op in (ops.GATHER, ops.SCATTER):
        indices = operands[1]
        distinct = v.op is ops.GATHER or np.diff(np.sort(indices)).all()
        return bool(distinct and indices.min() >= 0 and indices.max() < v.inputs[0].shape[1])
    if v.op in _SHIFTS:
        return bool(operands[1].min() >= 0 and operands[1].max() < v.dtype.bits)
    if v.op is ops.INTDIV:
        return bool(operands[1].all())
    if v.op in _ARITHMETIC and (v.op is not ops.MUL or v.shift):
        exact = _ARITHMETIC[v.op](*operands, dtype=np.int64) >> v.attrs.get("shift", 0)
        return bool(DType.INT32.min <= exact.min() and exact.max() <= DType.INT32.max)
    return True


def _all_defined(graph: Graph, roots: Iterable[Value], inputs: Sequence[np.ndarray]) -> bool:
    """Returns whether TOSA defines these values, and all that they read, for these inputs."""
    data: dict[Value, Any] = dict(zip(graph.inputs, inputs, strict=True))
    for value in ancestors(roots, set(data)):
        operands = [data[x] for x in value.inputs]
        if not _is_defined(value, operands):
            return False
        data[value] = compute(value, operands)
    return True


def _possibly_undefined(graph: Graph) -> list[Value]:
    """Returns the loops, and the values that compute on an int32 input.

    The lowering rules make every other value defined for any input.
    """
    found: dict[Value, None] = {}
    for v in graph.values():
        integer = any(
            x.dtype is DType.INT32 and (x in found or x.op is ops.INPUT) for x in v.inputs
        )
        if integer or v.op is ops.WHILE_LOOP:
            found[v] = None
    return list(found)


def can_evaluate(graph: Graph, inputs: Sequence[np.ndarray]) -> bool:
    """Returns whether these inputs keep the graph's indices in range, and let its loops end."""
    return _all_defined(graph, _possibly_undefined(graph), inputs)


def is_defined_for(graph: Graph, inputs: Sequence[np.ndarray]) -> bool:
    """Returns whether TOSA defines every value of the graph for these inputs."""
    return _all_defined(graph, graph.outputs, inputs)


def _random_inputs(graph: Graph, integers: tuple[int, int] | None, seed: int) -> list[np.ndarray]:
    """Returns random inputs, with int32 ones in the range ``integers``.

    Activations are normally distributed, as uniform noise would saturate the layers after them.
    """
    random, inputs = np.random.default_rng(seed), []
    for value in graph.inputs:
        data: np.ndarray
        if value.dtype is DType.BOOL:
            data = random.integers(0, 2, value.shape)
        elif value.dtype is DType.INT32:
            data = random.integers(*integers, value.shape) if integers else np.arange(value.size)
        else:
            normal = random.normal(0, value.dtype.max / 3, value.shape)
            data = np.clip(np.rint(normal), value.dtype.min, value.dtype.max)
            data = np.where(random.random(value.shape) < 0.1, 0, data)  # masks need zeros
        inputs.append(data.astype(value.dtype.numpy).reshape(value.shape))
    return inputs


def seeded_inputs(graph: Graph) -> list[np.ndarray]:
    """Returns repeatable inputs for a graph, if possible such that TOSA defines the result."""
    at_risk = _possibly_undefined(graph)
    for attempt, integers in enumerate(_INTEGER_RANGES):
        inputs = _random_inputs(graph, integers, _SEED + attempt)
        if _all_defined(graph, at_risk, inputs):
            break
    return inputs


def run_stream(payload: bytes, inputs: list[np.ndarray]) -> Outcome:
    """Runs a payload on the emulator."""
    try:
        return runtime.run_payload(payload, inputs)
    except runtime.ExecutionError as error:
        return error


def mismatch(wanted: Sequence[np.ndarray], results: Outcome) -> str | None:
    """Returns how the first output that differs does so, or None if all are identical."""
    if isinstance(results, runtime.ExecutionError):
        return f"it fails on the emulator ({results})"
    for index, (want, got) in enumerate(zip(wanted, results, strict=True)):
        if want.dtype == bool:
            got = got != 0
        errors = np.abs(got.ravel().astype(np.int64) - want.ravel())
        if errors.any():
            wrong = f"{np.count_nonzero(errors)} of the {errors.size} values of output {index}"
            return f"{wrong} differ, by up to {errors.max()}"
    return None


def difference(
    graph: Graph,
    payload: bytes,
    inputs: list[np.ndarray],
    wanted: Sequence[np.ndarray] | None = None,
) -> str | None:
    """Returns how the payload's results differ from the graph's, or None if they are identical.

    It also returns None if TOSA leaves the result undefined for these inputs. ``wanted`` are the
    graph's results, if they are known.
    """
    if wanted is None and not can_evaluate(graph, inputs):
        return None
    problem = mismatch(
        evaluate(graph, inputs) if wanted is None else wanted, run_stream(payload, inputs)
    )
    return problem if problem and is_defined_for(graph, inputs) else None


def _can_be_an_output(v: Value) -> bool:
    """Returns whether a graph can end at this value.

    It cannot end at a reshape, which is no NPU operation, or at a value that Vela must fuse into
    its reader.
    """
    if v.dtype is DType.INT32:
        at_a_rescale = v.op is ops.RESCALE or any(x.op is ops.RESCALE for x in v.inputs)
        return not at_a_rescale and all(x.dtype is DType.INT32 for x in v.inputs) and bool(v.inputs)
    control = v.op in (ops.COND_IF, ops.WHILE_LOOP)
    return bool(v.inputs) and v.op is not ops.RESHAPE and v.dtype.bits <= 16 and not control


def first_failing_value(graph: Graph, fails: Callable[[Graph], bool]) -> Value:
    """Returns a value that fails although its operands do not, by bisecting the graph."""

    def fails_at(v: Value) -> bool:
        return fails(Graph(graph.inputs, (v,)))

    suspect = next(filter(fails_at, graph.outputs), None)
    if suspect is None:  # no output fails alone, so blame the first that fails with those before it
        counts = range(1, len(graph.outputs))
        prefixes = (n for n in counts if fails(Graph(graph.inputs, graph.outputs[: n + 1])))
        return graph.outputs[next(prefixes, 0)]
    while True:
        earlier = list(filter(_can_be_an_output, ancestors([suspect])[:-1]))
        first = bisect.bisect_left(earlier, True, key=fails_at)
        if first == len(earlier):
            return suspect
        suspect = earlier[first]


def blame(origin: Origin | None) -> str:
    """Returns the lines of an error that name an operator and say how to keep it on the CPU."""
    name = (origin.module or origin.node) if origin else "module.name"
    advice = f"To keep it on the CPU, use EthosUPartitioner(spec, keep_on_cpu=[{name!r}])."
    return f"  {origin}\n{advice}" if origin else advice


def check_stream(
    compiled: Compiled, inputs: list[np.ndarray], wanted: Sequence[np.ndarray], results: Outcome
) -> None:
    """Raises ``SelfCheckError`` unless the stream's results are its graph's, ``wanted``."""
    config = compiled.config
    assert config is not None

    def fails(subgraph: Graph) -> bool:
        try:
            payload = build_stream(subgraph, config).payload
        except VelaError:
            return False
        return difference(subgraph, payload, inputs) is not None

    if (problem := mismatch(wanted, results)) and is_defined_for(compiled.graph, inputs):
        culprit = first_failing_value(compiled.graph, fails)
        raise SelfCheckError(
            f"Vela made a wrong command stream for {config.target.name}: {problem}.\n"
            f"The first operator that differs is\n{blame(culprit.origin)}",
            stage="vela",
        )
