"""Writes a BundleIO file (``.bpte``): a program with test inputs, and the outputs to expect."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from . import tensors
from .flatbuffer import executorch_schema
from .input_limits import input_limits
from .program import load
from .pte import BUNDLE_SCHEMA, DTYPES, SCALAR_FIELDS, Method, TensorSpec, Value, read_pte

_VERSION = 2  # of the schema
_SCALAR_TYPES = {dtype: name for name, (dtype, _) in DTYPES.items()}
_SCALAR_TABLES = {int: "Int", bool: "Bool", float: "Double"}


def bundle(pte: bytes, calls: Mapping[str, Iterable[Sequence[Any]]]) -> bytes:
    """Returns a ``.bpte`` with a test case for each call, whose outputs are the emulator's.

    ``calls`` has, for each method to test, the inputs of consecutive calls in the program's own
    types. Each method starts from the program's initial state.
    """
    program = read_pte(pte)
    if program.shares_state:
        raise ValueError(
            "a .bpte tests each method on its own, and this program's methods share state. "
            "Save a .pte, or compile one method"
        )
    suites = [
        {"method_name": name, "test_cases": _test_cases(pte, program.method(name), calls[name])}
        for name in sorted(calls)  # the order that ExecuTorch writes
    ]
    root = {"version": _VERSION, "method_test_suites": suites, "program": program.data}
    return executorch_schema(BUNDLE_SCHEMA).write(root)


def _test_cases(pte: bytes, method: Method, calls: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
    _check_types(method)
    loaded, limits, cases = load(pte, method=method.name), input_limits(method), []
    for call in calls:
        prepared = tensors.prepare_inputs(method.inputs, limits, call)
        given = iter(prepared)
        inputs = [
            _tensor(spec, next(given)) if isinstance(spec, TensorSpec) else _scalar(spec)
            for spec in method.inputs
        ]
        outputs = list(map(_tensor, loaded.outputs, loaded(*prepared)))
        cases.append({"inputs": inputs, "expected_outputs": outputs})
    return cases


def _check_types(method: Method) -> None:
    """Raises ValueError for an input or output that ExecuTorch cannot load or compare."""
    for index, value in enumerate(method.inputs):
        if type(value) not in (TensorSpec, *_SCALAR_TABLES):
            raise ValueError(
                f"a .bpte holds only tensors and numbers as inputs, and input {index} of "
                f"{method.name} is {value!r}. Make it a constant of the model"
            )
    for index, value in enumerate(method.outputs):
        if not isinstance(value, TensorSpec):
            raise ValueError(
                f"a .bpte holds only tensors as outputs, and output {index} of {method.name} is "
                f"{value!r}. Leave it out of the model's results"
            )


def _tensor(spec: TensorSpec, tensor: torch.Tensor) -> dict[str, Any]:
    table = {
        "scalar_type": _SCALAR_TYPES[spec.dtype],
        "sizes": tensor.shape,
        "data": tensors.to_bytes(tensor),
        "dim_order": spec.dim_order,
    }
    return {"val": ("Tensor", table)}


def _scalar(value: Value) -> dict[str, Any]:
    table = _SCALAR_TABLES[type(value)]
    return {"val": (table, {SCALAR_FIELDS[table]: value})}
