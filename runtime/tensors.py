"""Converts between a caller's tensors and the bytes that a method takes and returns."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np
import torch

from .input_limits import InputLimits
from .pte import TensorSpec, Value


def prepare_inputs(
    wanted: Sequence[Value], limits: Sequence[InputLimits], given: Sequence[object]
) -> list[torch.Tensor]:
    """Checks the inputs, and returns a copy of each tensor in the program's dim order."""
    specs = [spec for spec in wanted if isinstance(spec, TensorSpec)]
    if len(given) == len(specs):
        wanted = specs  # other inputs were fixed at export, so they may be left out
    if len(given) != len(wanted):
        raise ValueError(f"the program takes {len(wanted)} input(s), but got {len(given)}")
    tensors: list[torch.Tensor] = []
    for index, (spec, value) in enumerate(zip(wanted, given, strict=True)):
        if isinstance(spec, TensorSpec):
            tensor = _checked(index, spec, value)
            tensor = _empty(spec, tensor.shape).copy_(tensor.detach())
            _enforce_limits(index, limits[len(tensors)], tensor)
            tensors.append(tensor)
        elif isinstance(value, torch.Tensor | np.ndarray) or value != spec:
            raise ValueError(f"input {index} was fixed to {spec!r} at export, but got {value!r}")
    return tensors


def from_address(address: int, spec: TensorSpec, shape: Sequence[int]) -> torch.Tensor:
    """Returns a copy of the tensor that lies at an address in the program's dim order."""
    tensor = _empty(spec, shape)
    ctypes.memmove(tensor.data_ptr(), address, tensor.nbytes)
    return tensor


def to_bytes(tensor: torch.Tensor) -> bytes:
    """Returns a dense tensor's bytes, in memory order."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def from_bytes(data: bytes, spec: TensorSpec) -> torch.Tensor:
    """Returns the tensor that these bytes hold in the program's dim order."""
    tensor = _empty(spec, spec.shape)
    if len(data) != tensor.nbytes:
        raise ValueError(f"has {len(data)} bytes, not {tensor.nbytes}")
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def _dtype(spec: TensorSpec) -> torch.dtype:
    if not hasattr(torch, spec.dtype):
        raise ValueError(f"inputs and outputs of {spec.dtype} are not supported")
    return getattr(torch, spec.dtype)


def _empty(spec: TensorSpec, shape: Sequence[int]) -> torch.Tensor:
    in_memory = torch.empty([shape[i] for i in spec.dim_order], dtype=_dtype(spec), device="cpu")
    return in_memory.permute([spec.dim_order.index(axis) for axis in range(len(shape))])


def _checked(index: int, spec: TensorSpec, value: object) -> torch.Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"input {index} must be a tensor, not {type(value).__name__}")
    if value.dtype != _dtype(spec):
        dtype = str(value.dtype).removeprefix("torch.")
        raise TypeError(f"input {index} must be {spec.dtype}, not {dtype}")
    shape = tuple(value.shape)
    within = len(shape) == len(spec.shape) and all(map(int.__le__, shape, spec.shape))
    if shape != spec.shape and not (spec.dynamic and within):
        bound = " or less" if spec.dynamic else ""
        raise ValueError(f"input {index} must have the shape {spec.shape}{bound}, not {shape}")
    return value


def _enforce_limits(index: int, limits: InputLimits, tensor: torch.Tensor) -> None:
    if limits.refuses_nan and tensor.isnan().any():
        raise ValueError(f"input {index} holds NaN, which the program cannot quantize")
    if limits.needs_32_bits and (beyond := tensor[tensor != tensor.int()]).numel():
        raise OverflowError(
            f"input {index} holds {int(beyond[0])}, which does not fit the NPU's 32-bit integers"
        )
    if limits.saturates_at is not None:
        # On x86, ExecuTorch quantizes +inf and what overflows int64 to the lowest value.
        tensor.clamp_(max=limits.saturates_at)
