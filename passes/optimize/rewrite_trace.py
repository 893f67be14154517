"""Records which passes run, and which rewrite rules and workarounds match.

``TORCH_ETHOSU_TRACE_REWRITES=1`` prints every match to stderr. Tests and the check of the passes
use ``trace_rewrites``.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_ethosu.passes.ir import Graph, Value

TRACE_VARIABLE = "TORCH_ETHOSU_TRACE_REWRITES"
_PRINTED_DEPTH = 3


def _expression(value: Value, depth: int = _PRINTED_DEPTH) -> str:
    """Returns the value as nested calls, down to ``depth`` operators."""
    if not depth or not value.inputs:
        return repr(value)
    return f"{value.op}({', '.join(_expression(x, depth - 1) for x in value.inputs)})"


class Match(NamedTuple):
    """One application of a rule: the value that it was given, and the value that it returned."""

    rule: Callable[..., Any]
    before: Value
    after: Value

    def __str__(self) -> str:
        node = f" at {self.before.origin.node}" if self.before.origin else ""
        return (
            f"{self.rule.__name__}{node}: {self.before!r}\n"
            f"  before: {_expression(self.before)}\n"
            f"  after:  {_expression(self.after)}"
        )


class Step(NamedTuple):
    """One run of a pass, with the rewrites that matched in it."""

    name: str
    before: Graph
    after: Graph
    matches: list[Match]


@dataclass
class Trace:
    """The matches and the passes inside one ``trace_rewrites`` block, in order."""

    matches: list[Match] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def counts(self) -> Counter[str]:
        """The number of matches, by the name of the rule."""
        return Counter(match.rule.__name__ for match in self.matches)


_ACTIVE: contextvars.ContextVar[tuple[Trace, ...]] = contextvars.ContextVar("traces", default=())


@contextlib.contextmanager
def trace_rewrites() -> Iterator[Trace]:
    """Collects every match inside the block. Blocks may be nested."""
    trace = Trace()
    token = _ACTIVE.set((*_ACTIVE.get(), trace))
    try:
        yield trace
    finally:
        _ACTIVE.reset(token)


def record(rule: Callable[..., Any], before: Value, after: Value) -> None:
    """Adds a match to the active traces, and prints it if the environment asks for that."""
    match = Match(rule, before, after)
    for trace in _ACTIVE.get():
        trace.matches.append(match)
    if os.environ.get(TRACE_VARIABLE, "") not in ("", "0"):
        print(match, file=sys.stderr)


def run_pass(name: str, function: Callable[..., Graph], graph: Graph, *args: Any) -> Graph:
    """Returns ``function(graph, *args)``, and adds the step to the active traces.

    If the function runs passes of its own, its step is what it did after the last of them.
    """
    starts = [(trace, len(trace.matches), len(trace.steps)) for trace in _ACTIVE.get()]
    result = function(graph, *args)
    for trace, matches, steps in starts:
        inner = [step for step in trace.steps[steps:] if step.after.inputs == graph.inputs]
        if inner:
            trace.steps.append(Step(name, inner[-1].after, result, []))
        else:
            trace.steps.append(Step(name, graph, result, trace.matches[matches:]))
    return result
