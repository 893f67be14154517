"""The one driver for local rewrites. It also merges equal values."""

from __future__ import annotations

import hashlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from torch_ethosu.passes.ir import Graph, Op, Value, coming_from, ops
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.ir.target import Target

Rewrite = Callable[[Value, "Site"], Value | None]
_MOST_ROUNDS = 8
_digests: weakref.WeakKeyDictionary[Value, Hashable] = weakref.WeakKeyDictionary()


class Rules:
    """Rewrites, indexed by operator. Each gives a value equal to its argument, or None."""

    def __init__(self, *others: Rules) -> None:
        self.by_op: dict[Op, list[Rewrite]] = defaultdict(list)
        for other in others:
            for op, rewrites in other.by_op.items():
                self.by_op[op] += rewrites

    def on(self, *operators: Op) -> Callable[[Rewrite], Rewrite]:
        def register(rule: Rewrite) -> Rewrite:
            for op in operators:
                self.by_op[op].append(rule)
            return rule

        return register

    def __call__(self, graph: Graph, target: Target) -> Graph:
        for _ in range(_MOST_ROUNDS):
            site = Site(self, graph, target)
            graph = Graph(graph.inputs, tuple(site.done[output] for output in graph.outputs))
            if not site.changed:
                break
        return graph


def _hashable(attribute: Any) -> Hashable:
    if isinstance(attribute, np.ndarray):
        return attribute.shape, hashlib.sha1(np.ascontiguousarray(attribute).data).digest()
    return attribute


def _key(value: Value) -> Hashable:
    if value not in _digests:
        _digests[value] = tuple(
            (name, _hashable(item)) for name, item in sorted(value.attrs.items())
        )
    return value if value.op is ops.INPUT else (value.op, value.inputs, _digests[value])


class Site:
    """One round over a graph, operands first, and what a rewrite may ask about it."""

    def __init__(self, rules: Rules, graph: Graph, target: Target) -> None:
        self.rules, self.target, self.changed = rules, target, False
        self.done: dict[Value, Value] = {}
        self._first: dict[Hashable, Value] = {}
        self._uses: Counter[Value] = Counter()
        for value, readers in graph.readers().items():
            self._visit(value, len(readers))

    def only_use(self, value: Value) -> bool:
        """Whether the value has a single reader. This guides cost, and never correctness."""
        return self._uses[value] <= 1

    def _visit(self, value: Value, uses: int) -> Value:
        operands = tuple(self.done[operand] for operand in value.inputs)
        current = value if operands == value.inputs else value.rebuilt(*operands)
        if (key := _key(current)) in self._first:
            self.changed |= self._first[key] is not current and bool(operands)
            result = self._first[key]
        else:
            result = self._first[key] = self._rewritten(current, uses)
            if result is not current:
                uses = 0
        self._uses[result] += uses
        self.done[value] = self.done[result] = result
        return result

    def _rewritten(self, value: Value, uses: int) -> Value:
        for rule in self.rules.by_op.get(value.op, ()):
            with coming_from(value.origin):
                new = rule(value, self)
            if new is not None and new is not value:
                self.changed = True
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
    """Rebuilds a graph once. ``change(old, new)`` sees each value, and it on its new operands."""
    done: dict[Value, Value] = {}
    for value in graph.values():
        operands = tuple(done[operand] for operand in value.inputs)
        with coming_from(value.origin):
            done[value] = change(
                value, value if operands == value.inputs else value.rebuilt(*operands)
            )
    return Graph(graph.inputs, tuple(done[output] for output in graph.outputs))


def connected(members: Mapping[Value, object]) -> list[list[Value]]:
    """The members in groups that read each other, each in the order given."""
    leader = {value: value for value in members}

    def find(value: Value) -> Value:
        while leader[value] is not value:
            leader[value] = leader[leader[value]]
            value = leader[value]
        return value

    for value in members:
        for operand in value.inputs:
            if operand in members:
                leader[find(operand)] = find(value)
    groups: dict[Value, list[Value]] = defaultdict(list)
    for value in members:
        groups[find(value)].append(value)
    return list(groups.values())
