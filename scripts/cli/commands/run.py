"""``torch-ethosu run``."""

from __future__ import annotations

import io
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_ethosu._report import words
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.files import write_atomically
from torch_ethosu.runtime.summary import Port, summarize
from torch_ethosu.scripts.cli import destinations
from torch_ethosu.scripts.cli.entry import tell

if TYPE_CHECKING:
    from torch import Tensor

    from torch_ethosu._api.execute import RealProgram
    from torch_ethosu._api.samples import Sample, Signature

_MOST_PRINTED = 100


def _concatenated(calls: list[Tensor], batch: int | None, rows: int) -> np.ndarray:
    """Concatenates the calls' results along the batch axis, or stacks them if they have none."""
    arrays = [each.numpy() for each in calls]
    if arrays[0].shape[:1] == (batch,):
        return np.concatenate(arrays)[:rows]
    return np.stack(arrays) if len(arrays) > 1 else arrays[0]


def _check_reading(name: str, port: Port, data: Tensor, asked: str | None) -> None:
    """Objects unless it is clear whether the data for a quantized input is real or quantized."""
    if not port.holds_codes or (port.scale, port.zero_point) == (1, 0):
        return
    if asked == "quantized" and data.is_floating_point():
        raise ValueError(f"--input-values quantized needs {port.dtype} data for input '{name}'")
    if asked is None and not data.is_floating_point():
        warnings.warn(
            f"the {port.dtype} data for input '{name}' is taken as quantized already, whereas "
            "compile and evaluate read every file as real values. Say which it is, with "
            "--input-values real or --input-values quantized",
            stacklevel=1,
        )


def load_program(arguments: Namespace) -> RealProgram:
    """Loads the program where ``--on`` says, and tells the user if only part of it runs there."""
    from torch_ethosu._api.execute import RealProgram

    pte = Path(arguments.program).read_bytes()
    program = RealProgram(pte, arguments.on, arguments.method, timeout=arguments.timeout)
    if refusal := program.program.library_refusal:
        tell("note", f"only the delegates run on {arguments.on}: {refusal}")
    return program


def read_samples(arguments: Namespace, ports: list[Port]) -> tuple[Signature, Iterator[Sample]]:
    """Returns the program's signature, and the samples in the files of ``--input``."""
    import torch

    from torch_ethosu._api.input_names import input_names
    from torch_ethosu._api.samples import Input, Signature
    from torch_ethosu.scripts.cli.loaders.data_files import DataFiles

    names, inputs = input_names(Path(arguments.program).read_bytes(), arguments.method), []
    for index, port in enumerate(ports):
        name, dtype = names[index] if names else f"input{index}", getattr(torch, port.dtype)
        if not port.holds_codes:
            inputs.append(Input(name, tuple(port.shape), dtype))
            continue
        as_given = None if arguments.input_values == "real" else dtype
        inputs.append(Input(name, tuple(port.shape), torch.float32, quantized_dtype=as_given))
    signature = Signature(inputs)
    data = DataFiles(arguments.input, signature, arguments, names_unknown=not names)

    def checked() -> Iterator[Sample]:
        for sample in _progress.track(data, "Running"):
            for each, port, tensor in zip(inputs, ports, sample, strict=True):
                _check_reading(each.name, port, tensor, arguments.input_values)
            yield sample

    return signature, checked()


def _run(arguments: Namespace) -> tuple[list[np.ndarray], int | None]:
    """Runs the program on the input files, and returns its outputs and measured cycles."""
    from torch_ethosu._api.samples import rows_in

    program = load_program(arguments)
    signature, samples = read_samples(arguments, program.summary.inputs)
    results, rows = [], 0
    for sample, result in program.run_each(samples, real=arguments.dequantize):
        results.append(result)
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

    named: dict[str, Any] = {f"output{index}": array for index, array in enumerate(outputs)}
    if arguments.output:
        content = io.BytesIO()
        if arguments.output.lower().endswith(".npy"):
            np.save(content, outputs[0])
        else:
            np.savez(content, **named)
        write_atomically(arguments.output, content.getvalue())
    for name, array in named.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
        if not arguments.output:
            print(np.array2string(array, precision=4, suppress_small=True, threshold=_MOST_PRINTED))
    if cycles is not None:
        print(f"{cycles:,} NPU cycles in the last call")
    if arguments.output:
        print(words.printable(f"Wrote {arguments.output}"))
