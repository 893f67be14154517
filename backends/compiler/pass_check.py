"""Checks that the optimizer's passes and Vela's workarounds left a graph's results as they were.

The results must be identical. Only a rewrite that is marked ``@inexact`` may move its own result,
within its bound. Later operators can magnify that without limit, so a pass in which one matched is
judged by its rewrites, each on the operands that it had.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from torch_ethosu._support.errors import OUR_FAULT, SelfCheckError
from torch_ethosu.backends.compiler import self_check
from torch_ethosu.backends.compiler.evaluator import Evaluator
from torch_ethosu.passes.ir import Graph, Origin, Value
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.optimize.rewrite import error_bound
from torch_ethosu.passes.optimize.rewrite_trace import Match, Step, Trace


def _steps_between(first: Graph, last: Graph, trace: Trace) -> list[Step]:
    """Returns the passes that led to ``last``. The trace also has those of discarded attempts."""
    made_by = {step.after: step for step in reversed(trace.steps) if step.after is not step.before}
    steps = []
    while last is not first:
        steps.append(made_by.get(last) or Step("that ran last", first, last, trace.matches))
        last = steps[-1].before
    return steps[::-1]


def _is_inexact(match: Match) -> bool:
    return error_bound(match.rule, match.before) > 0


def _gap(a: np.ndarray, b: np.ndarray) -> int:
    """Returns the largest difference between two results."""
    if isinstance(a, list):  # control flow has several
        return max(map(_gap, a, b))
    return int(np.abs(a.ravel().astype(np.int64) - b.ravel()).max())


def _first_changed(step: Step, evaluate: Evaluator) -> Origin | None:
    """Returns the first operator whose values are nowhere after the pass, in any order."""

    def contents(graph: Graph) -> dict[Value, bytes]:
        values = [v for v in ancestors(graph.outputs) if v.inputs and v.dtype.bits <= 16]
        values = [v for v in values if not any(isinstance(x, Graph) for x in v.attrs.values())]
        return {
            v: np.sort(x, None).tobytes() for v, x in zip(values, evaluate(values), strict=True)
        }

    before, after = contents(step.before), set(contents(step.after).values())
    pairs = zip(step.before.outputs, step.after.outputs, strict=True)
    value = next(old for old, new in pairs if _gap(*evaluate([old, new])))

    def is_lost(v: Value) -> bool:
        return before[v] not in after if v in before else any(map(is_lost, v.inputs))

    while operand := next(filter(is_lost, value.inputs), None):
        value = operand
    return value.origin


def _fault(step: Step, what: str, origin: Origin | None) -> SelfCheckError:
    return SelfCheckError(
        f"The optimizer's pass {step.name} changed the results: {what}.\n{OUR_FAULT}. "
        f"The first operator that differs is\n{self_check.blame(origin)}",
        stage="optimize",
    )


def _check_step(step: Step, evaluate: Evaluator) -> None:
    """Raises unless one pass left the outputs alone, or inexact rewrites explain the change."""
    problem = self_check.mismatch(evaluate(step.before.outputs), evaluate(step.after.outputs))
    if not problem:
        return
    is_explained = False
    for match in step.matches:
        bound = error_bound(match.rule, match.before)
        try:
            gap = _gap(*evaluate([match.before, match.after]))
        except LookupError:  # it is in the body of a loop or a branch
            is_explained |= bound > 0
            continue
        if gap > bound:
            what = f"its rewrite {match.rule.__name__} is off by {gap} steps, and may be by {bound}"
            raise _fault(step, what, match.before.origin)
        is_explained |= gap > 0
    if not is_explained:
        raise _fault(step, problem, _first_changed(step, evaluate))


def _check_runs(runs: Sequence[Sequence[Step]], evaluate: Evaluator) -> None:
    """Compares the two ends of some runs of passes, and bisects them only if those differ."""
    first, last = runs[0][0].before, runs[-1][-1].after
    if not self_check.mismatch(evaluate(first.outputs), evaluate(last.outputs)):
        return
    if len(runs) > 1:
        _check_runs(runs[: len(runs) // 2], evaluate)
        _check_runs(runs[len(runs) // 2 :], evaluate)
    else:
        for step in runs[0]:
            _check_step(step, evaluate)


def check_passes(legalized: Graph, final: Graph, trace: Trace, evaluate: Evaluator) -> None:
    """Raises ``SelfCheckError``, naming the pass, if the graphs differ on some inputs."""
    if final is legalized:
        return
    steps = _steps_between(legalized, final, trace)
    runs = itertools.groupby(steps, lambda step: any(map(_is_inexact, step.matches)))
    try:
        _check_runs([list(run) for _, run in runs], evaluate)
    except SelfCheckError:
        if self_check.is_defined_for(legalized, evaluate.inputs):  # slow, so it is asked last
            raise
