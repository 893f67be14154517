"""Evaluates a graph with numpy, to the result that TOSA specifies: exactly, for integers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torch_ethosu.passes.ir.graph import Graph, Value


def compute(value: Value, operands: Sequence[Any]) -> Any:
    """Returns the result of one value, given the arrays of its operands."""
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other
        result = value.op.compute(value, *operands)
        if isinstance(result, list):  # control flow has several results
            return result
        return np.asarray(result).astype(value.dtype.numpy, copy=False).reshape(value.shape)


def trace(graph: Graph, inputs: Sequence[np.ndarray]) -> Iterator[tuple[Value, Any]]:
    """Yields every value with its result. It keeps only the results that are still needed."""
    values = graph.values()
    unread = Counter(operand for value in values for operand in value.inputs)
    live: dict[Value, Any] = {
        value: np.asarray(array).astype(value.dtype.numpy).reshape(value.shape)
        for value, array in zip(graph.inputs, inputs, strict=True)
    }
    for value in values:
        if value not in live:
            live[value] = compute(value, [live[operand] for operand in value.inputs])
        yield value, live[value]
        for operand in value.inputs:
            unread[operand] -= 1
            if not unread[operand]:
                del live[operand]


def evaluate(graph: Graph, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns the graph's outputs for these inputs."""
    wanted = set(graph.outputs)
    results = {value: array for value, array in trace(graph, inputs) if value in wanted}
    return [results[output] for output in graph.outputs]
