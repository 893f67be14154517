"""The driver for local rewrites, and helpers for passes that rebuild a whole graph."""

from __future__ import annotations

import hashlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from torch_ethosu._support.components import components
from torch_ethosu.passes.ir import Graph, Op, Value, coming_from, ops
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.rewrite_trace import TRACE_VARIABLE, record

Rewrite = Callable[[Value, "Sweep"], Value | None]
#: The values that read each value, as ``Graph.readers`` returns them.
Readers = Mapping[Value, Sequence[Value | None]]
_Rule = TypeVar("_Rule", bound=Callable[..., Any])
_SPARE_SWEEPS = 32
_digests: weakref.WeakKeyDictionary[Value, Any] = weakref.WeakKeyDictionary()
_error_bounds: dict[Callable[..., Any], Callable[[Value], int]] = {}


class NotConverging(RuntimeError):
    """Rewrites keep changing a graph, which is a fault in one of them."""

    def __init__(self, sweeps: int, last_matches: Counter[str]) -> None:
        super().__init__(sweeps, last_matches)

    def __str__(self) -> str:
        sweeps, last_matches = self.args
        rules = ", ".join(f"{name} ({count})" for name, count in last_matches.most_common())
        return (
            f"the graph was still changing after {sweeps} sweeps of rewriting, which is a fault in "
            f"torch_ethosu. Matches in the last sweep: {rules or 'none'}. "
            f"Set {TRACE_VARIABLE}=1 to print every match."
        )


def sweep_limit(graph: Graph) -> int:
    """Returns the number of sweeps after which rewriting counts as not converging.

    Most graphs take two or three. A change that travels towards the inputs may advance by only one
    operator in each sweep, so the limit grows with the graph.
    """
    return _SPARE_SWEEPS + len(graph.values())


def inexact(steps: int, when: Callable[[Value], bool] = lambda _: True) -> Callable[[_Rule], _Rule]:
    """Marks a rule or proposer whose result can be off by up to ``steps`` quantization steps.

    It is exact for the values that ``when`` rejects. Every unmarked one is always exact.
    """

    def mark(rule: _Rule) -> _Rule:
        _error_bounds[rule] = lambda value: steps if when(value) else 0
        return rule

    return mark


def error_bound(rule: Callable[..., Any], value: Value) -> int:
    """Returns by how many quantization steps a rule or proposer may change this value."""
    return _error_bounds[rule](value) if rule in _error_bounds else 0


class Rules:
    """A set of rewrite rules. Calling it applies them to a graph until none matches.

    A rule returns a replacement for the value that it is given, or None. For each operator, the
    rules are tried in the order in which they were added.
    """

    def __init__(self, *others: Rules) -> None:
        self.by_op: dict[Op, list[Rewrite]] = defaultdict(list)
        for other in others:
            for op, rewrites in other.by_op.items():
                self.by_op[op] += rewrites

    def on(self, *operators: Op) -> Callable[[Rewrite], Rewrite]:
        """Returns a decorator that adds a rule for the values of these operators."""

        def register(rule: Rewrite) -> Rewrite:
            for op in operators:
                self.by_op[op].append(rule)
            return rule

        return register

    def __call__(self, graph: Graph, target: Target) -> Graph:
        limit = sweep_limit(graph)
        for _ in range(limit):
            sweep = Sweep(self, graph, target)
            graph = Graph(graph.inputs, tuple(sweep.done[output] for output in graph.outputs))
            if not sweep.changed:
                return graph
        raise NotConverging(limit, sweep.matches)


def _hashable(attribute: Any) -> Hashable:
    if isinstance(attribute, np.ndarray):
        return attribute.shape, hashlib.sha1(np.ascontiguousarray(attribute).data).digest()
    return attribute


def attributes_key(value: Value) -> tuple[tuple[str, Hashable], ...]:
    """Returns a value's attributes by name, with a digest in place of each array."""
    if (key := _digests.get(value)) is None:
        key = tuple((name, _hashable(item)) for name, item in sorted(value.attrs.items()))
        _digests[value] = key
    return key


def _key(value: Value) -> Hashable:
    """Returns a key that is equal for values with the same operator, operands and attributes."""
    return value if value.op is ops.INPUT else (value.op, value.inputs, attributes_key(value))


class Sweep:
    """One traversal of a graph, operands first, that applies rules and merges equal values.

    Each rule receives the sweep, to ask for the target and for the number of a value's readers.
    """

    def __init__(self, rules: Rules, graph: Graph, target: Target) -> None:
        self.rules, self.target, self.changed = rules, target, False
        self.matches: Counter[str] = Counter()  # by the name of the rule
        self.done: dict[Value, Value] = {}  # what each value has become
        self._first: dict[Hashable, Value] = {}
        self._uses: Counter[Value] = Counter()
        for value, readers in graph.readers().items():
            self._visit(value, len(readers))

    def only_use(self, value: Value) -> bool:
        """Returns whether the value has at most one reader.

        The count is an estimate while the graph changes, so it may guide cost but never
        correctness.
        """
        return self._uses[value] <= 1

    def _visit(self, value: Value, uses: int) -> Value:
        """Returns what a value with ``uses`` readers becomes. Its operands have been visited."""
        operands = tuple(self.done[operand] for operand in value.inputs)
        current = value if operands == value.inputs else value.rebuilt(*operands)
        if (key := _key(current)) in self._first:
            result = self._first[key]
            if result is not current and operands:
                self.changed = True
        else:
            result = self._first[key] = self._rewritten(current, uses)
            if result is not current:
                uses = 0
        self._uses[result] += uses
        self.done[value] = self.done[result] = result
        return result

    def _rewritten(self, value: Value, uses: int) -> Value:
        """Applies the first rule that matches, and visits the values that the rule built."""
        for rule in self.rules.by_op.get(value.op, ()):
            with coming_from(value.origin):
                new = rule(value, self)
            if new is not None and new is not value:
                self.changed = True
                self.matches[rule.__name__] += 1
                record(rule, value, new)
                fresh = ancestors([new], self.done)
                inner = Counter(operand for each in fresh for operand in each.inputs)
                for each in fresh:
                    self._visit(each, uses if each is new else inner[each])
                if not fresh:
                    self._uses[self.done[new]] += uses - 1
                for operand, count in inner.items():
                    if count > 1 and operand not in fresh:
                        self._uses[self.done[operand]] += count - 1
                return self.done[new]
        return value


def substitute(graph: Graph, change: Callable[[Value, Value], Value]) -> Graph:
    """Rebuilds a graph in one traversal, replacing each value by ``change(old, new)``.

    ``old`` is the value in the given graph, and ``new`` is the same operator on the replaced
    operands.
    """
    done: dict[Value, Value] = {}
    for value in graph.values():
        operands = tuple(done[operand] for operand in value.inputs)
        with coming_from(value.origin):
            done[value] = change(
                value, value if operands == value.inputs else value.rebuilt(*operands)
            )
    return Graph(graph.inputs, tuple(done[output] for output in graph.outputs))


def connected(members: Mapping[Value, object]) -> list[list[Value]]:
    """Returns the connected components of the members, each in the order given."""
    return components(members, ((x, v) for v in members for x in v.inputs if x in members))
