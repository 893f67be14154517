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
from torch_ethosu.runtime.summary import Port, summarize, summarize_methods
from torch_ethosu.scripts.cli import destinations
from torch_ethosu.scripts.cli.entry import tell

if TYPE_CHECKING:
    from torch import Tensor

    from torch_ethosu._api.execute import RealMethods, RealProgram
    from torch_ethosu._api.samples import Sample, Signature

_MOST_PRINTED = 100


def _concatenated(calls: list[Tensor], batch: int | None, rows: int) -> np.ndarray:
    """Concatenates the calls' results along the batch axis, or stacks them if they have none."""
    arrays = [each.numpy() for each in calls]
    if arrays[0].shape[:1] == (batch,):
        return np.concatenate(arrays)[:rows]
    return np.stack(arrays) if len(arrays) > 1 else arrays[0]


def _named(results: list[list[Tensor]], batch: int | None, rows: int) -> dict[str, np.ndarray]:
    """Returns an array for each output of some calls."""
    outputs = enumerate(zip(*results, strict=True))
    return {f"output{index}": _concatenated(list(calls), batch, rows) for index, calls in outputs}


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


def load_methods(arguments: Namespace) -> RealMethods:
    """Is ``load_program`` for all methods of the program."""
    from torch_ethosu._api.execute import RealMethods

    program = RealMethods(
        Path(arguments.program).read_bytes(), arguments.on, timeout=arguments.timeout
    )
    for refusal in {each.program.library_refusal for each in program.methods.values()} - {None}:
        tell("note", f"only the delegates run on {arguments.on}: {refusal}")
    return program


def check_data_options(arguments: Namespace, flag: str, paths: list[str]) -> list[str]:
    """Checks that the data is for one method or is ``--calls``, and returns its paths."""
    if bool(paths) == bool(arguments.calls):
        raise ValueError(f"give either {flag}, for one method, or --calls, for several")
    if not arguments.calls:
        summarize(arguments.program, arguments.method)
    elif arguments.method != "forward":
        raise ValueError("--calls names the method of each call, so leave --method out")
    else:
        summarize_methods(arguments.program)
    for path in paths or [arguments.calls]:
        Path(path).stat()
    return paths or [arguments.calls]


def _signature(arguments: Namespace, ports: list[Port], names: list[str] | None) -> Signature:
    """Returns the signature of a method with these inputs."""
    import torch

    from torch_ethosu._api.samples import Input, Signature

    inputs = []
    for index, port in enumerate(ports):
        name, dtype = names[index] if names else f"input{index}", getattr(torch, port.dtype)
        if not port.holds_codes:
            inputs.append(Input(name, tuple(port.shape), dtype))
            continue
        as_given = None if arguments.input_values == "real" else dtype
        inputs.append(Input(name, tuple(port.shape), torch.float32, quantized_dtype=as_given))
    return Signature(inputs)


def read_samples(arguments: Namespace, ports: list[Port]) -> tuple[Signature, Iterator[Sample]]:
    """Returns the program's signature, and the samples in the files of ``--input``."""
    from torch_ethosu._api.input_names import input_names
    from torch_ethosu.scripts.cli.loaders.data_files import DataFiles

    names = input_names(Path(arguments.program).read_bytes(), arguments.method)
    signature = _signature(arguments, ports, names)
    data = DataFiles(arguments.input, signature, arguments, names_unknown=not names)

    def checked() -> Iterator[Sample]:
        for sample in _progress.track(data, "Running"):
            for each, port, tensor in zip(signature.inputs, ports, sample, strict=True):
                _check_reading(each.name, port, tensor, arguments.input_values)
            yield sample

    return signature, checked()


def _run(arguments: Namespace) -> tuple[dict[str, np.ndarray], int | None]:
    """Runs the program on the input files, and returns its outputs and measured cycles."""
    from torch_ethosu._api.samples import rows_in

    program = load_program(arguments)
    signature, samples = read_samples(arguments, program.summary.inputs)
    results, rows = [], 0
    for sample, result in program.run_each(samples, real=arguments.dequantize):
        results.append(result)
        rows += rows_in(sample, signature.batch)
    return _named(results, signature.batch, rows), program.program.cycles


def _run_calls(arguments: Namespace) -> tuple[dict[str, np.ndarray], int | None]:
    """Is ``_run`` for ``--calls``. An output's name starts with its method's."""
    from torch_ethosu.runtime.pte import read_pte
    from torch_ethosu.scripts.cli.loaders.call_files import CallFiles

    methods, pte = load_methods(arguments).methods, read_pte(arguments.program)
    signatures = {
        name: _signature(arguments, each.summary.inputs, pte.input_names(name))
        for name, each in methods.items()
    }
    results: dict[str, list[list[Tensor]]] = {}
    for call in _progress.track(iter(CallFiles(arguments.calls, signatures, arguments)), "Running"):
        method, inputs = methods[call.method], signatures[call.method].inputs
        for each, port, tensor in zip(inputs, method.summary.inputs, call, strict=True):
            _check_reading(each.name, port, tensor, arguments.input_values)
        ((_, outputs),) = method.run_each([call], real=arguments.dequantize)
        results.setdefault(call.method, []).append(outputs)
    arrays: dict[str, np.ndarray] = {}
    for name, calls in results.items():
        batch = signatures[name].batch
        named = _named(calls, batch, len(calls) * (batch or 1))
        arrays |= {f"{name}_{key}": array for key, array in named.items()}
    return arrays, method.program.cycles


def main(arguments: Namespace) -> None:
    paths = check_data_options(arguments, "--input", arguments.input or [])
    if arguments.output:
        is_one = (
            arguments.input and len(summarize(arguments.program, arguments.method).outputs) == 1
        )
        suffixes = [".npz", ".npy"] if is_one else [".npz"]
        destinations.require_suffix(arguments.output, suffixes, "--output")
        destinations.check([arguments.output], [arguments.program, *paths])
    with _progress.showing():
        arrays, cycles = _run_calls(arguments) if arguments.calls else _run(arguments)

    named: dict[str, Any] = {**arrays}
    if arguments.output:
        content = io.BytesIO()
        if arguments.output.lower().endswith(".npy"):
            np.save(content, named["output0"])
        else:
            np.savez(content, **named)
        write_atomically(arguments.output, content.getvalue())
    for name, array in named.items():
        print(words.printable(f"{name}: {array.dtype}{list(array.shape)}"))
        if not arguments.output:
            print(np.array2string(array, precision=4, suppress_small=True, threshold=_MOST_PRINTED))
    if cycles is not None:
        print(f"{cycles:,} NPU cycles in the last call")
    if arguments.output:
        print(words.printable(f"Wrote {arguments.output}"))
