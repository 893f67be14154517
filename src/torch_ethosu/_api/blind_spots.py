"""Checks for the cases in which our eager copy agrees with the graph, and the module does not."""

from __future__ import annotations

import warnings

import numpy as np
import torch

from torch_ethosu._api.eager import EagerModel, EagerRun
from torch_ethosu._api.held import reached
from torch_ethosu._support import compat
from torch_ethosu.passes.fx.agreement import Calls, results_are_close

#: More than fused kernels differ from unfused ones, and far less than zeros do.
_FUSED_ROUNDING = 1e-3
_FAST_PATH = (
    "under torch.no_grad(), nn.TransformerEncoder takes a fast path that gives zeros at padded "
    "positions, and they reach your model's results. The program gives what your model does with "
    "gradients enabled, as in training. Mask those positions, or build the encoder with "
    "enable_nested_tensor=False, and the two are the same"
)


def _overlap(array: np.ndarray, tensor: torch.Tensor) -> bool:
    storage, (low, high) = tensor.untyped_storage(), np.lib.array_utils.byte_bounds(array)
    return low < storage.data_ptr() + storage.nbytes() and storage.data_ptr() < high


def check_shared_arrays(model: EagerModel, calls: Calls) -> list[str]:
    """Returns a caveat for each NumPy array that is the memory of a tensor that the model writes.

    A copy of the module has the two apart, and so does the exported graph.

    Raises:
        ValueError: the model writes such an array.
    """
    dense = [x for x in model.tensors if x.is_cpu and x.layout is torch.strided and not x.is_nested]
    # NumPy's memory cannot be resized, and no more can a tensor's once it has been an array.
    if not (lent := [x for x in dense if not x.untyped_storage().resizable()]):
        return []
    arrays = {name: x for name, _, _, x in reached(model.original) if isinstance(x, np.ndarray)}
    shared = {name: x for name, array in arrays.items() for x in lent if _overlap(array, x)}
    if not shared:
        return []
    run = EagerRun(model)
    versions = {name: compat.version_of(run.copy_of(x)) for name, x in shared.items()}
    own = {name: x for name, _, _, x in reached(run.module) if name in shared}
    before = {name: x.tobytes() for name, x in own.items()}
    with run.guarded():
        run.results_of(calls)
        for name in (name for name, x in own.items() if x.tobytes() != before[name]):
            raise ValueError(
                f"the model keeps state in {name}, a NumPy array that shares a tensor's memory. "
                "torch.export cannot see NumPy's writes: make the tensor a buffer, and write that"
            )
    return [
        f"the model writes a tensor that shares the memory of {name}: what it reads from that "
        "NumPy array is fixed at its first value in the program"
        for name, x in shared.items()
        if compat.version_of(run.copy_of(x)) != versions[name]
    ]


def check_fast_path(model: EagerModel, calls: Calls) -> list[str]:
    """Returns a caveat if PyTorch's fast path for transformers, which export skips, matters."""
    encoders = (x for x in model.original.modules() if isinstance(x, torch.nn.TransformerEncoder))
    # Substituting tensors turns the fast path off.
    if model.needs_substitution or not any(getattr(x, "use_nested_tensor", 0) for x in encoders):
        return []
    results = []
    for is_fast in (False, True):
        with (run := EagerRun(model)).guarded(fast_path=is_fast), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
            results.append(run.results_of(calls))
    return [] if results_are_close(results[0], results[1], _FUSED_ROUNDING) else [_FAST_PATH]
