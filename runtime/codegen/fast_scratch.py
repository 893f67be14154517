"""Finds how much dedicated SRAM a delegate needs, also where its compiler did not record that."""

from __future__ import annotations

import re

import numpy as np

from ..errors import ExecutionError
from ..pte import Delegate
from ..streams import run_payload

_POWERS_OF_TWO = [1 << bits for bits in range(15, 25)]
_ARMS_DEFAULT_KIB = 384  # the memory mode Dedicated_Sram


def fast_scratch_size(delegate: Delegate) -> int:
    """Returns the recorded size, or else the first with which the stream runs on the emulator.

    The first that is tried is the size of Arm's memory mode, if the delegate's flags name one.
    """
    if delegate.fast_scratch_size is not None:
        return delegate.fast_scratch_size
    named = re.search(
        rb"Dedicated_Sram(?:_(\d{1,4})KB)?", b" ".join(delegate.compile_specs.values())
    )
    least = int(named[1] or _ARMS_DEFAULT_KIB) << 10 if named else 0
    inputs = [np.zeros(tensor.shape, tensor.dtype) for tensor in delegate.payload.inputs]
    sizes = [least, *(size for size in _POWERS_OF_TWO if size > least)]
    for size in sizes:
        try:
            run_payload(delegate.data, inputs, fast_scratch_size=size)
        except ExecutionError as error:
            if error.cause != "out of bounds" or size == sizes[-1]:
                raise
        else:
            break
    return size
