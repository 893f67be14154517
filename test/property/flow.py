"""Takes one random program through the whole flow, and shrinks it if it fails.

``python -m property.flow FIRST COUNT``, in ``test/``, runs any range of seeds.
"""

from __future__ import annotations

import random
import sys
import traceback
import warnings
from collections import Counter
from typing import NamedTuple

import torch

import torch_ethosu as te
from property.generate import random_program
from property.noise import errors_and_limits
from property.systems import MEMORIES
from torch_ethosu.passes.ir.target import NPUS
from torch_ethosu.testing import check

_TIGHT = 0.25  # a limit below this share of the signal, 12 dB, cannot hide a wrong result


class Setup(NamedTuple):
    target: str
    system_config: str
    memory_mode: str
    optimize: str
    bits: int
    flow: str


def random_setup(seed):
    rng, npu = random.Random(f"setup {seed}"), NPUS[seed % len(NPUS)]
    goal, bits = rng.choice(["speed", "speed", "size"]), rng.choice([8, 8, 16])
    memory = rng.choice(MEMORIES[npu.family])
    return Setup(npu.name, *memory, goal, bits, "steps" if rng.random() < 0.3 else "compile")


def _by_steps(program, calls, spec, quantizer, kept):
    """ExecuTorch's own flow: prepare, convert, export, to_edge_transform_and_lower."""
    result = check(
        program.module(),
        calls[0],
        spec,
        quantizer=quantizer,
        partitioner=te.EthosUPartitioner(spec, keep_on_cpu=kept),
        calibration=calls,
        delegates=None,
        cpu_operators=None,
        min_sqnr=None,
        reference_model=False,
    )
    return result.outputs, result.delegates, result.cpu_operators


def _in_one_call(program, calls, spec, quantizer, kept):
    options = {"calibration": calls, "quantizer": quantizer, "keep_on_cpu": kept}
    compiled = te.compile(program.module(), calls[0], spec, **options)
    report = compiled.report(accuracy="none")
    return [compiled(*inputs) for inputs in calls], report.delegates, report.fallbacks


def run(program, setup):
    """Raises if the flow does or if an output is wrong. Otherwise counts what was seen."""
    spec = te.EthosUCompileSpec(*setup[:3], optimize=setup.optimize)
    config = te.get_symmetric_quantization_config()
    if setup.bits == 16:
        config = te.get_symmetric_a16w8_quantization_config()
    quantizer = te.EthosUQuantizer(spec).set_global(config)
    if "nn.Tanhshrink()" in program.parts.values():
        quantizer.set_module_type(torch.nn.Tanhshrink, None)
    kept = [name for name, source in program.parts.items() if source == "nn.Sigmoid()"]
    calls, flow = program.calls(), _by_steps if setup.flow == "steps" else _in_one_call
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outputs, delegates, on_the_cpu = flow(program, calls, spec, quantizer, kept)
    errors, limits, sizes = errors_and_limits(program, calls, outputs, setup.bits)
    for name, error, limit, size in zip(program.outputs, errors, limits, sizes, strict=True):
        assert error <= limit, f"{name}, of size {size:.3}, is {error:.3} off; noise is {limit:.3}"
    return Counter(
        programs=1,
        wholly_delegated=int(not on_the_cpu),
        several_delegates=int(delegates > 1),
        outputs=len(sizes),
        tightly_checked=int((limits <= _TIGHT * sizes).sum()),
    )


def shrunk(program, setup, error):
    """The smallest program found that fails with the same kind of error, and that error."""
    for smaller in program.smaller():
        try:
            run(smaller, setup)
        except Exception as other:
            if type(other) is type(error) and smaller.inputs:
                return shrunk(smaller, setup, other)
    return program, error


def sweep(seeds, shrink=True, report=lambda failure: None):
    """The counts, and a description of each failure."""
    counts, failures = Counter(), []
    for seed in seeds:
        program, setup = random_program(seed), random_setup(seed)
        try:
            counts += run(program, setup)
        except Exception as error:
            program, error = shrunk(program, setup, error) if shrink else (program, error)
            trace = "".join(traceback.format_exception(error, limit=-2, chain=False))
            failures.append(f"seed {seed}, {' '.join(map(str, setup))}\n{program}\n{trace}")
            report(failures[-1])
    return counts, failures


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count = map(int, sys.argv[1:3])
    counts, failures = sweep(range(first, first + count), report=lambda x: print(x, flush=True))
    print(f"{len(failures)} failed; {dict(counts)}")
    sys.exit(bool(failures))
