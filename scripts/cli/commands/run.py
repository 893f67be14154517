"""``torch-ethosu run``."""

from __future__ import annotations

import io
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from torch_ethosu._report import words
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.files import write_atomically
from torch_ethosu.runtime.summary import summarize
from torch_ethosu.scripts.cli import destinations

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PRINTED = 100


def _concatenated(calls: list[Tensor], batch: int | None, rows: int) -> np.ndarray:
    """Concatenates the calls' results along the batch axis, or stacks them if they have none."""
    arrays = [each.numpy() for each in calls]
    if arrays[0].shape[:1] == (batch,):
        return np.concatenate(arrays)[:rows]
    return np.stack(arrays) if len(arrays) > 1 else arrays[0]


def _run(arguments: Namespace) -> tuple[list[np.ndarray], int | None]:
    """Runs the program on the input files, and returns its outputs and measured cycles."""
    import torch

    from torch_ethosu._api.execute import RealProgram
    from torch_ethosu._api.samples import Input, Signature, rows_in
    from torch_ethosu.scripts.cli.loaders.data_files import DataFiles

    pte = Path(arguments.program).read_bytes()
    program = RealProgram(pte, arguments.on, arguments.method, timeout=arguments.timeout)
    inputs = []
    for index, port in enumerate(program.summary.inputs):
        dtype = getattr(torch, port.dtype)
        own = (
            {"dtype": torch.float32, "quantized_dtype": dtype}
            if port.holds_codes
            else {"dtype": dtype}
        )
        inputs.append(Input(f"input{index}", tuple(port.shape), **own))
    signature = Signature(inputs)
    results, rows = [], 0
    for sample in _progress.track(DataFiles(arguments.input, signature, arguments), "Running"):
        results.append(program(sample) if arguments.dequantize else program.raw_outputs(sample))
        rows += rows_in(sample, signature.batch)
    outputs = [
        _concatenated(list(calls), signature.batch, rows) for calls in zip(*results, strict=True)
    ]
    return outputs, program.program.cycles


def main(arguments: Namespace) -> None:
    summary = summarize(arguments.program, arguments.method)
    for path in arguments.input:
        Path(path).stat()
    if arguments.output:
        suffixes = [".npz", ".npy"] if len(summary.outputs) == 1 else [".npz"]
        destinations.require_suffix(arguments.output, suffixes, "--output")
        destinations.check([arguments.output], [arguments.program, *arguments.input])
    with _progress.showing():
        outputs, cycles = _run(arguments)

    named = {f"output{index}": array for index, array in enumerate(outputs)}
    if arguments.output:
        content = io.BytesIO()
        if arguments.output.lower().endswith(".npy"):
            np.save(content, outputs[0])
        else:
            np.savez(content, allow_pickle=False, **named)
        write_atomically(arguments.output, content.getvalue())
    for name, array in named.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
        if not arguments.output:
            print(np.array2string(array, precision=4, suppress_small=True, threshold=_MOST_PRINTED))
    if cycles is not None:
        print(f"{cycles:,} NPU cycles in the last call")
    if arguments.output:
        print(words.printable(f"Wrote {arguments.output}"))
