"""``torch-ethosu library``."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from torch_ethosu._report import words
from torch_ethosu._support import progress
from torch_ethosu._support.files import write_together
from torch_ethosu.runtime import codegen
from torch_ethosu.runtime.firmware import LibraryFirmware
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.runtime.simulators import find_simulator
from torch_ethosu.scripts.cli import destinations


def describe_library(library: codegen.Library) -> str:
    """Returns a line with the memory that a library needs."""
    sizes = library.sizes
    ram = f"an arena of {words.size(sizes.arena)}"
    if sizes.fast_scratch:
        ram += f" and {words.size(sizes.fast_scratch)} of fast scratch"
    return f"The library {library.name} needs {ram}, and has {words.size(sizes.constants)} of data."


def _self_test_inputs(arguments: Namespace, pte: bytes, method: str) -> list[Any]:
    """Returns the first sample of the data files, in the program's own types."""
    from torch_ethosu._api.execute import RealProgram
    from torch_ethosu.scripts.cli.commands.run import read_samples

    program = RealProgram(pte, method=method)
    _, samples = read_samples(arguments, program.summary.inputs)
    return program.raw_inputs(next(samples))


def main(arguments: Namespace) -> None:
    program = read_pte(arguments.program)
    names = codegen.methods_of(program, arguments.method)
    methods, simulator = list(map(program.method, names)), None
    sources = [arguments.program, *(arguments.input or [])]
    destinations.check(codegen.check_folder(arguments.output, arguments.name), sources)
    if arguments.no_self_test and (arguments.input or arguments.test_on):
        raise ValueError("--no-self-test cannot go with --input or --test-on")
    if arguments.timeout <= 0:
        raise ValueError(f"--timeout must be positive, not {arguments.timeout:g}")
    if arguments.test_on:
        method = max(methods, key=lambda each: bool(each.delegates))  # which names the NPU
        simulator = find_simulator(arguments.test_on, method, arguments.timeout)
    self_test: bool | list[Any] = not arguments.no_self_test
    if arguments.input:
        if len(names) > 1 and "forward" not in names:
            raise ValueError(
                f"--input is for one method, and the library has {', '.join(names)}: choose one "
                "with --method, or give save_library the inputs of each"
            )
        name = names[0] if len(names) == 1 else "forward"
        self_test = _self_test_inputs(arguments, program.data, name)

    library = codegen.generate(
        program.data, arguments.name, method=arguments.method, self_test=self_test
    )
    if simulator:
        with progress.showing(), progress.stage(f"Running the self-test on {simulator.name}"):
            LibraryFirmware(simulator, library).self_test()
    write_together(library.in_folder(arguments.output))
    print(describe_library(library))
    if simulator:
        print(f"Its self-test passed on {simulator.name}.")
    print(words.printable(f"Wrote {Path(arguments.output)}"))
