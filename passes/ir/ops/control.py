"""Control flow. Branches and loop bodies are subgraphs, and RESULT picks one of the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_ethosu.passes.ir.evaluate import evaluate
from torch_ethosu.passes.ir.graph import DType, Graph, Shape, Value, operator, require

_Type = tuple[Shape, DType]
_MOST_ITERATIONS = 100_000


def _types(values: Sequence[Value]) -> list[_Type]:
    return [(value.shape, value.dtype) for value in values]


def _is_flag(value: Value) -> bool:
    return value.dtype is DType.BOOL and value.size == 1


def _cond_type(condition: Value, *operands: Value, then: Graph, otherwise: Graph) -> _Type:
    require(_is_flag(condition), "the condition must be one bool")
    require(_types(operands) == _types(then.inputs) == _types(otherwise.inputs), "inputs differ")
    require(_types(then.outputs) == _types(otherwise.outputs), "the branches' outputs differ")
    return _types(then.outputs)[0]


@operator(_cond_type)
def COND_IF(v: Value, condition: np.ndarray, *operands: np.ndarray) -> Any:
    return evaluate(v.then if condition.item() else v.otherwise, operands)


def _while_type(*carried: Value, test: Graph, body: Graph) -> _Type:
    require(len(test.outputs) == 1 and _is_flag(test.outputs[0]), "the test must give one bool")
    alike = _types(carried) == _types(test.inputs) == _types(body.inputs) == _types(body.outputs)
    require(alike, "the carried values change type")
    return _types(carried)[0]


@operator(_while_type)
def WHILE_LOOP(v: Value, *operands: np.ndarray) -> Any:
    carried = list(operands)
    for _ in range(_MOST_ITERATIONS):
        if not evaluate(v.test, carried)[0].item():
            return carried
        carried = evaluate(v.body, carried)
    raise TimeoutError(f"a loop ran for more than {_MOST_ITERATIONS} iterations")


def result_types(control: Value) -> list[_Type]:
    """Returns the shape and type of each result of a COND_IF or WHILE_LOOP."""
    return _types(control.then.outputs if control.op is COND_IF else control.inputs)


def _result_type(control: Value, index: int) -> _Type:
    require(control.op in (COND_IF, WHILE_LOOP), "reads only control flow")
    return result_types(control)[index]


@operator(_result_type)
def RESULT(v: Value, results: list[np.ndarray]) -> Any:
    return results[v.index]
