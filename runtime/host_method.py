"""Loads a method into ExecuTorch on this machine, with the kernel libraries that it needs."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from . import adapter
from .library import aligned, aligned_empty
from .pte import Method, Pte, TensorSpec


def _load_kernels(method: Method) -> None:
    # The adapter has the cortex_m operators.
    namespaces = {name.partition("::")[0] for name in method.cpu_operators} - {"cortex_m"}
    if "quantized_decomposed" in namespaces:
        adapter.load_executorch_library("_kernels_quantized")
    if namespaces - {"quantized_decomposed"}:
        adapter.load_executorch_library("_kernels_optimized")  # and the portable ones
    if any(delegate.backend == "XnnpackBackend" for delegate in method.delegates):
        adapter.load_executorch_library("_backend_xnnpack")


def load_together(pte: Pte, method: Method) -> dict[str, adapter.Method]:
    """Returns the method and all that share its state, which is the initial one.

    Their Ethos-U delegates run on the emulator.
    """
    names, state = [method.name], None
    if pte.shares_state and method.name in pte.callable_methods:
        names, state = pte.callable_methods, aligned_empty(method.planned_arena_sizes[1])
        state.fill(0)
    for name in names:
        _load_kernels(pte.methods[name])
    data = aligned(pte.data)
    return {name: adapter.Method(data, name, state) for name in names}


def load_method(pte: Pte, method: Method) -> adapter.Method:
    """Returns the method in its initial state. Its Ethos-U delegates run on the emulator."""
    return load_together(pte, method)[method.name]


def tensor_argument(address: int, shape: Sequence[int]) -> adapter.Tensor:
    """Returns an input for ``adapter.Method.execute``. The caller keeps its memory alive."""
    return adapter.Tensor(address, (ctypes.c_int32 * len(shape))(*shape), len(shape))


def run_on_bytes(pte: Pte, calls: Sequence[tuple[str, Sequence[bytes]]]) -> list[list[bytes]]:
    """Returns the output bytes of consecutive calls, each a method's name and its input bytes.

    The methods must have static shapes.
    """
    loaded: dict[str, adapter.Method] = {}
    results = []
    for name, call in calls:
        method = pte.method(name)
        if name not in loaded:
            loaded |= load_together(pte, method)
        inputs = [x for x in method.inputs if isinstance(x, TensorSpec)]
        outputs = [x for x in method.outputs if isinstance(x, TensorSpec)]
        # Copies, as a method may write to its inputs.
        arrays = [np.frombuffer(data, np.uint8).copy() for data in call]
        arguments = [
            tensor_argument(array.ctypes.data, spec.shape)
            for array, spec in zip(arrays, inputs, strict=True)
        ]
        given = zip(loaded[name].execute(arguments, len(outputs), None), outputs, strict=True)
        results.append([ctypes.string_at(x.data, spec.nbytes) for x, spec in given])
    return results
