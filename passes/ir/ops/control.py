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


def _scan_type(*operands: Value, body: Graph, carried: int, reverse: bool) -> _Type:
    states, sequences = operands[:carried], operands[carried:]
    require(len({x.shape[0] for x in sequences}) == 1, "needs sequences of one length")
    rows = [((1, *x.shape[1:]), x.dtype) for x in sequences]
    require(_types(states) + rows == _types(body.inputs), "inputs differ")
    require(_types(states) == _types(body.outputs[:carried]), "the carried values change type")
    are_rows = all(x.rank == 3 and x.shape[0] == 1 for x in (*body.inputs, *body.outputs))
    require(carried and are_rows, "the body must take and give [1, batch, features]")
    return _types(states)[0]


@operator(_scan_type)
def SCAN(v: Value, *operands: np.ndarray) -> Any:
    """Runs ``body`` on the carried values and on one row of each other operand, for every row.

    The results are the last carried values, and then each of the body's results for all rows.
    """
    carried, sequences, steps = list(operands[: v.carried]), operands[v.carried :], []
    order = -1 if v.reverse else 1
    for rows in zip(*(x[::order] for x in sequences), strict=True):
        steps.append(evaluate(v.body, [*carried, *rows]))
        carried = steps[-1][: v.carried]
    return [*carried, *map(np.concatenate, zip(*steps[::order], strict=True))]


def result_types(control: Value) -> list[_Type]:
    """Returns the shape and type of each result of a COND_IF, WHILE_LOOP or SCAN."""
    if control.op is SCAN:
        length, results = control.inputs[-1].shape[0], control.body.outputs
        stacks = [((length, *x.shape[1:]), x.dtype) for x in results]
        return _types(results[: control.carried]) + stacks
    return _types(control.then.outputs if control.op is COND_IF else control.inputs)


def _result_type(control: Value, index: int) -> _Type:
    require(control.op in (COND_IF, WHILE_LOOP, SCAN), "reads only control flow")
    return result_types(control)[index]


@operator(_result_type)
def RESULT(v: Value, results: list[np.ndarray]) -> Any:
    return results[v.index]
