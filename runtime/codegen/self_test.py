"""Chooses the self-test's input, and gets the expected output from ExecuTorch and the emulator."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import EmulatorUnavailable, ExecutionError
from ..host_method import run_on_bytes
from ..pte import Method, Pte, TensorSpec
from .c_types import is_float

# A made-up input repeats after this many elements, to save flash. A prime shares no factor with
# a row's length, so neighbouring rows differ.
_PERIOD = 1021
_ROUNDS_WITH_STATE = 3
# A wide integer is often an index or a divisor, so its range shrinks until it is valid.
_WIDE_RANGES = (0, 7), (0, 1), (0, 0), (1, 1)
_ADVICE = "give a self-test input, or leave the self-test out"


class Call(NamedTuple):
    method: str
    inputs: list[bytes]  # each is repeated until it fills its tensor
    outputs: list[bytes]  # in the last round


class SelfTest(NamedTuple):
    calls: list[Call]
    rounds: int  # of all the calls, with the same inputs


def make_self_test(
    pte: Pte, names: Sequence[str], has_state: bool, given: Mapping[str, Sequence[bytes]]
) -> SelfTest:
    """Calls each method in turn, on the given inputs or on the first made-up ones that it accepts.

    With state, it makes as many rounds of calls as the program accepts.
    """
    calls: list[Call] = []
    for method in map(pte.method, names):
        ids = method.tensor_ids(method.input_ids)
        made_up = [[_made_up(method, i, wide) for i in ids] for wide in _WIDE_RANGES]
        for inputs in [list(given[method.name])] if method.name in given else made_up:
            result = _run(pte, [*calls, Call(method.name, inputs, [])], 1)
            if not isinstance(result, str):
                calls = result
                break
        else:
            which = f"the method {method.name}" if len(names) > 1 else "the program"
            raise ValueError(f"{which} fails on the self-test's input ({result}); {_ADVICE}")
    for rounds in range(_ROUNDS_WITH_STATE, 1, -1) if has_state else ():
        if not isinstance(result := _run(pte, calls, rounds), str):
            return SelfTest(result, rounds)
    return SelfTest(calls, 1)


def _run(pte: Pte, calls: Sequence[Call], rounds: int) -> list[Call] | str:
    """Returns the calls with their outputs in the last round, or why they make no self-test."""
    whole = []
    for name, inputs, _ in calls:
        specs = [x for x in pte.method(name).inputs if isinstance(x, TensorSpec)]
        arrays = (np.frombuffer(data, np.uint8) for data in inputs)
        whole.append(
            (name, [np.resize(x, s.nbytes).tobytes() for x, s in zip(arrays, specs, strict=True)])
        )
    try:
        results = run_on_bytes(pte, whole * rounds)[-len(calls) :]
    except EmulatorUnavailable as error:
        raise EmulatorUnavailable(f"{error}; or leave the self-test out") from None
    except ExecutionError as error:
        return str(error)
    for call, outputs in zip(calls, results, strict=True):
        method = pte.method(call.method)
        if any(map(_has_nan, map(method.tensor, method.tensor_ids(method.output_ids)), outputs)):
            return "an output holds NaN, whose bytes differ between processors"
    return [call._replace(outputs=outputs) for call, outputs in zip(calls, results, strict=True)]


def _has_nan(spec: TensorSpec, data: bytes) -> bool:
    return is_float(spec.dtype) and bool(np.isnan(np.frombuffer(data, spec.dtype)).any())


def _made_up(method: Method, value_id: int, wide_range: tuple[int, int]) -> bytes:
    spec = method.tensor(value_id)
    count = min(math.prod(spec.shape), _PERIOD)
    # From a hash, so that no version of NumPy changes the library.
    noise = np.frombuffer(hashlib.shake_128(b"%d" % value_id).digest(2 * count), "<u2") / 2**16
    if is_float(spec.dtype):
        low, high = -1.0, 1.0
        if (qparams := method.quantization(value_id)) and not is_float(qparams.dtype):
            limits = np.iinfo(qparams.dtype)
            low, high = ((n - qparams.zero_point) * qparams.scale for n in (limits.min, limits.max))
        return (low + noise * (high - low)).astype(spec.dtype).tobytes()
    if spec.dtype in ("bool", "int32", "int64"):
        low, high = (0, 1) if spec.dtype == "bool" else wide_range
    else:
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    return np.floor(low + noise * (high - low + 1)).astype(spec.dtype).tobytes()
