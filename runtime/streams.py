"""Runs one command stream on the emulator, without torch or ExecuTorch."""

from __future__ import annotations

import contextlib
import contextvars
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from .errors import ExecutionError
from .library import (
    UNKNOWN_SIZE,
    aligned,
    aligned_empty,
    buffer,
    buffers,
    check,
    emulated_npu,
    library,
)
from .payload import Npu, StreamTensor, dense_inputs, read_payload

_REGION_COUNT = 8
_MAX_REGION_SIZE = 1 << 32
_SHARED_NPU: contextvars.ContextVar[int | None] = contextvars.ContextVar("npu", default=None)


@contextlib.contextmanager
def sharing_an_npu() -> Iterator[None]:
    """Runs the block's payloads on one emulated NPU, which decodes the same weights only once."""
    with emulated_npu() as npu:
        token = _SHARED_NPU.set(npu)
        try:
            yield
        finally:
            _SHARED_NPU.reset(token)


def run_payload(
    payload: bytes,
    inputs: Sequence[np.ndarray],
    *,
    target: str | None = None,
    fast_scratch_size: int | None = None,
) -> list[np.ndarray]:
    """Runs one delegate's ``vela_bin_stream`` payload on the emulator.

    Args:
        payload: The delegate's processed bytes.
        inputs: Integer or bool arrays with the stream's element sizes and counts.
        target: The NPU to emulate, such as ``"ethos-u55-128"``. By default, the stream's own.
        fast_scratch_size: The bytes of fast scratch that the stream may touch. By default 16 MiB.

    Returns:
        Signed integer arrays, with the stream's element sizes and six-dimensional shapes.

    Raises:
        EmulatorUnavailable: The native library cannot be loaded.
        ExecutionError: The payload or the inputs were refused, or the stream failed.
    """
    if fast_scratch_size is not None and not 0 <= fast_scratch_size < _MAX_REGION_SIZE:
        raise ValueError(f"fast_scratch_size must be a 32-bit size, not {fast_scratch_size}")
    config = Npu.from_name(target).config_word if target is not None else 0
    described = read_payload(payload)
    outputs = [np.empty(tensor.shape, tensor.dtype) for tensor in described.outputs]
    tensors = [*dense_inputs(described.inputs, inputs), *outputs]
    data, scratch = aligned(payload), aligned_empty(described.scratch_size)
    shared = _SHARED_NPU.get() if target is None else None
    with contextlib.nullcontext(shared) if shared else emulated_npu(config) as npu:
        check(
            library().torch_ethosu_run_payload(
                npu,
                data.ctypes.data,
                data.size,
                buffers(tensors),
                len(tensors),
                buffer(scratch),
                UNKNOWN_SIZE if fast_scratch_size is None else fast_scratch_size,
            )
        )
    return outputs


def run_vela(npz_path: str | os.PathLike[str], inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs the ``.npz`` that ``vela --output-format=raw`` writes on the emulator.

    Inputs, outputs and errors are as for :func:`run_payload`.
    """
    with open(npz_path, "rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is no .npz file")
            file.seek(0)
            with np.load(file, allow_pickle=False) as raw:
                commands = aligned(raw["cmd_data"].tobytes())
                sources, results = _tensors(raw, "input"), _tensors(raw, "output")
                regions = _regions(raw, [*sources, *results])
        except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            detail = f"{os.fspath(npz_path)} is not Vela's raw output ({error})"
            raise ExecutionError("corrupt payload", detail) from None

    def place(tensor: StreamTensor) -> np.ndarray:
        return regions[tensor.region][tensor.offset : tensor.offset + tensor.nbytes]

    for tensor, array in zip(sources, dense_inputs(sources, inputs), strict=True):
        place(tensor)[:] = array.reshape(-1).view(np.uint8)
    with emulated_npu() as npu:
        run = library().torch_ethosu_run_stream
        check(run(npu, commands.ctypes.data, commands.size, buffers(regions), len(regions)))
    return [place(tensor).copy().view(tensor.dtype).reshape(tensor.shape) for tensor in results]


def _tensors(raw: Mapping[str, np.ndarray], kind: str) -> list[StreamTensor]:
    columns = (raw[f"{kind}_{key}"].tolist() for key in ("shape", "elem_size", "offset", "region"))
    tensors = [
        StreamTensor(tuple(map(int, shape)), int(element_size), int(offset), int(region))
        for shape, element_size, offset, region in zip(*columns, strict=True)
    ]
    for index, tensor in enumerate(tensors):
        if (
            tensor.element_size not in (1, 2, 4, 8)
            or not 0 <= tensor.region < _REGION_COUNT
            or min(tensor.offset, *tensor.shape) < 0
        ):
            raise ValueError(f"{kind} {index} is {tensor}")
    return tensors


def _regions(raw: Mapping[str, np.ndarray], tensors: Sequence[StreamTensor]) -> list[np.ndarray]:
    """The weights, then noise: scratch, fast scratch, and any regions of the inputs and outputs."""
    weights = np.frombuffer(raw["weight_data"].tobytes(), np.uint8)
    scratch, fast = int(raw["scratch_size"]), int(raw["scratch_fast_size"])
    stated = [weights.size, scratch, fast]
    sizes = stated + [0] * (_REGION_COUNT - len(stated))
    for tensor in tensors:
        end = tensor.offset + tensor.nbytes
        if tensor.region < len(stated) and end > stated[tensor.region]:
            raise ValueError(f"{tensor} lies outside its region")
        sizes[tensor.region] = max(sizes[tensor.region], end)
    if not all(0 <= size < _MAX_REGION_SIZE for size in sizes):
        raise ValueError(f"its regions have the sizes {sizes}")
    regions = [aligned_empty(size) for size in sizes]
    regions[0][:] = weights
    for region in regions[1:]:
        library().torch_ethosu_fill_with_noise(buffer(region))
    # A stream taken out of a .tflite file, which has no shapes for its arenas, may name one arena
    # as both kinds of scratch.
    if fast == scratch and "scratch_fast_shape" not in raw:
        regions[2] = regions[1]
    return regions
