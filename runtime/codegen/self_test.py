"""Chooses the self-test's input, and gets the expected output from ExecuTorch and the emulator."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import EmulatorUnavailable, ExecutionError
from ..host_method import run_on_bytes
from ..pte import Method, Pte, TensorSpec
from .c_types import is_float

# A made-up input repeats after this many elements, to save flash. A prime shares no factor with
# a row's length, so neighbouring rows differ.
_PERIOD = 1021
_CALLS_WITH_STATE = 3
_ADVICE = "give a self-test input, or leave the self-test out"


@dataclass(frozen=True)
class SelfTest:
    inputs: list[bytes]  # each is repeated until it fills its tensor
    calls: int  # all with the same inputs
    outputs: list[bytes]  # of the last call


def make_self_test(
    pte: Pte, method: Method, has_state: bool, given: Sequence[bytes] | None
) -> SelfTest:
    """Uses the given inputs, or else the first of a few made-up ones that the program accepts."""
    ids = method.tensor_ids(method.input_ids)
    # A wide integer is often an index or a divisor, so its range shrinks until it is valid.
    made_up = (
        [_made_up(method, i, wide) for i in ids] for wide in ((0, 7), (0, 1), (0, 0), (1, 1))
    )
    failure = ""
    for inputs in [list(given)] if given is not None else made_up:
        whole = [
            np.resize(np.frombuffer(data, np.uint8), method.tensor(i).nbytes).tobytes()
            for i, data in zip(ids, inputs, strict=True)
        ]
        for calls in (_CALLS_WITH_STATE, 1) if has_state else (1,):
            try:
                outputs = run_on_bytes(pte, method, [whole] * calls)[-1]
            except EmulatorUnavailable as error:
                raise EmulatorUnavailable(f"{error}; or leave the self-test out") from None
            except ExecutionError as error:
                failure = str(error)
                continue
            specs = map(method.tensor, method.tensor_ids(method.output_ids))
            if not any(map(_has_nan, specs, outputs)):
                return SelfTest(inputs, calls, outputs)
            failure = "an output holds NaN, whose bytes differ between processors"
    raise ValueError(f"the program fails on the self-test's input ({failure}); {_ADVICE}")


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
