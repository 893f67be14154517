"""Evaluates several versions of one graph on the same inputs, and computes what they share once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Hashable, Sequence
from typing import Any

import numpy as np

from torch_ethosu.backends.compiler import self_check
from torch_ethosu.passes.ir import Graph, Value
from torch_ethosu.passes.ir.evaluate import compute
from torch_ethosu.passes.ir.graph import ancestors

#: Larger results of more than 16 bits are not kept. They are accumulators, with one reader.
_LARGEST_WIDE = 1 << 14


class Evaluator:
    """Gives the result of any value that depends only on a graph's inputs."""

    def __init__(self, graph: Graph, inputs: Sequence[np.ndarray]) -> None:
        pairs = zip(graph.inputs, inputs, strict=True)
        self.inputs = [np.asarray(x).astype(v.dtype.numpy).reshape(v.shape) for v, x in pairs]
        # Values with the same operator, attributes and operands get the same number.
        self._numbers = {value: index for index, value in enumerate(graph.inputs)}
        self._by_key: dict[Hashable, int] = {v: n for n, v in enumerate(graph.inputs)}
        self._results: dict[int, Any] = dict(enumerate(self.inputs))

    def __contains__(self, value: Any) -> bool:
        """Returns whether the value's result is at hand."""
        return self._numbers[value] in self._results

    def __call__(self, roots: Sequence[Value]) -> list[np.ndarray]:
        """Returns the results of the values. Raises ``LookupError`` if one has another input."""
        numbers, results = self._numbers, self._results
        for v in ancestors(roots, numbers):
            attrs = [(k, id(x) if isinstance(x, np.ndarray) else x) for k, x in v.attrs.items()]
            key = (v.op, *(numbers[x] for x in v.inputs), *attrs) if v.op.name != "INPUT" else v
            numbers[v] = self._by_key.setdefault(key, len(self._by_key))
        missing = ancestors(roots, self)
        unread = Counter(numbers[x] for x in (*roots, *(x for v in missing for x in v.inputs)))
        for v in missing:
            if v not in self:
                results[numbers[v]] = compute(v, [results[numbers[x]] for x in v.inputs])
            for x in v.inputs:
                unread[numbers[x]] -= 1
                is_large = x.dtype.bits > 16 and x.size > _LARGEST_WIDE and x.inputs
                if is_large and not unread[numbers[x]]:
                    del results[numbers[x]]
        return [results[numbers[root]] for root in roots]


def evaluators(
    graph: Graph, real_inputs: Sequence[np.ndarray] | None = None, masks: Container[int] = ()
) -> list[Evaluator]:
    """Returns an evaluator for the real inputs, if there are any, and one for seeded inputs.

    ``masks`` are the positions of the inputs that hold only 0 or 1. Inputs that lead to an index
    out of range or to an endless loop are left out.
    """
    seeded = [x > 0 if i in masks else x for i, x in enumerate(self_check.seeded_inputs(graph))]
    candidates = [Evaluator(graph, each) for each in (real_inputs, seeded) if each is not None]
    return [each for each in candidates if self_check.can_evaluate(graph, each.inputs)]
