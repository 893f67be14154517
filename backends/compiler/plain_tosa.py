"""Compiles a partition's IR to TOSA for other tools, so without Vela and its workarounds."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from torch_ethosu._support.errors import OUR_FAULT, SelfCheckError
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compiler import self_check
from torch_ethosu.backends.compiler.evaluator import Evaluator
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.passes.ir import DType, Graph
from torch_ethosu.passes.ir.support import is_in_float_profile
from torch_ethosu.passes.ir.target import Profile, Target
from torch_ethosu.passes.legalize.float_verify import float_mismatch
from torch_ethosu.passes.optimize.layout import assign_layouts
from torch_ethosu.passes.optimize.lower_take import lower_takes
from torch_ethosu.passes.optimize.pipeline import optimize
from torch_ethosu.passes.optimize.rewrite import Rules
from torch_ethosu.passes.optimize.rewrite_trace import run_pass
from torch_ethosu.passes.optimize.simplify import simplify
from torch_ethosu.passes.optimize.tosa_level import level_8k_violations, split_long_concats
from torch_ethosu.runtime import ExecutionError
from torch_ethosu.runtime.reference_model import UNDEFINED

#: The optimizer's other passes fit a graph to the NPU, or work on its integer arithmetic.
FLOAT_PASSES = {
    "simplify": simplify,
    "assign_layouts": assign_layouts,
    "lower_takes": Rules(simplify, lower_takes),
}


def optimize_for_tosa(graph: Graph, target: Target) -> Graph:
    """Returns the graph as it is serialized."""
    for name, run in (
        FLOAT_PASSES if target.profile is Profile.FP else {"optimize": optimize}
    ).items():
        graph = run_pass(name, run, graph, target)  # type: ignore[arg-type]
    return run_pass("split_long_concats", split_long_concats, graph)


def compile_to_tosa(graph: Graph, target: Target) -> Compiled:
    """Optimizes and serializes a graph."""
    graph = optimize_for_tosa(graph, target)
    # The partitioner has kept each operator within the level, but the optimizer merges some.
    if violations := level_8k_violations(graph):
        warnings.warn(f"the TOSA exceeds level 8K: {violations[0]}", stacklevel=2)
    flatbuffer, sources = tosa.serialize_with_sources(graph)
    return Compiled(graph, graph, sources, flatbuffer=flatbuffer)


def float_evaluator(graph: Graph) -> Evaluator:
    """Returns an evaluator for seeded inputs of a graph in the float profile."""
    random = np.random.default_rng(0)

    def seeded(dtype: DType, size: int) -> np.ndarray:
        if dtype is DType.FP32:
            return random.normal(size=size)
        return random.integers(2, size=size) if dtype is DType.BOOL else np.arange(size) % 100 + 1

    return Evaluator(graph, [seeded(v.dtype, v.size) for v in graph.inputs])


def _reference_error(problem: str) -> SelfCheckError:
    text = f"The TOSA fails on the reference model: {problem}.\n{OUR_FAULT}."
    return SelfCheckError(text, stage="tosa")


def _on_reference_model(compiled: Compiled, evaluate: Evaluator) -> list[np.ndarray] | None:
    """Returns the reference model's results at level 8K, or None if TOSA defines none."""
    within_level = not level_8k_violations(compiled.graph)  # if not, there has been a warning
    try:
        return tosa.run_reference(compiled.tosa, evaluate.inputs, within_level)
    except ExecutionError as error:
        if error.cause == UNDEFINED:
            return None
        raise _reference_error(error.detail) from None


def check_integer(compiled: Compiled, checks: Sequence[Evaluator]) -> None:
    """Raises ``SelfCheckError`` unless the reference model gives what the IR's evaluator does."""
    for evaluate in checks:
        results = _on_reference_model(compiled, evaluate)
        if results and (problem := self_check.mismatch(evaluate(compiled.graph.outputs), results)):
            raise _reference_error(problem)


def check_float(legalized: Graph, compiled: Compiled, checks: Sequence[Evaluator]) -> None:
    """Raises ``SelfCheckError`` if the passes changed a result, or the TOSA is not valid.

    The reference model's results are not compared. It rounds sums in another order, and later
    operators can magnify that without limit.
    """
    final = compiled.graph
    problems: list[str | None] = [
        f"the float profile has no {v.op} for {v.inputs[0]!r}, from {v.origin}"
        for v in final.values()
        if not is_in_float_profile(v)
    ]
    for evaluate in checks:
        problems += map(float_mismatch, evaluate(legalized.outputs), evaluate(final.outputs))
    for problem in filter(None, problems):
        text = f"The optimizer changed the graph wrongly: {problem}.\n{OUR_FAULT}."
        raise SelfCheckError(text, stage="optimize")
    for evaluate in checks:
        _on_reference_model(compiled, evaluate)
