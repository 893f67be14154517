"""The libraries of the random programs give ExecuTorch's bytes, under ASan and UBSan."""

import random
import warnings

import pytest
import torch
from property.flow import random_setup
from property.generate import random_program

import torch_ethosu
from codegen import native

_BATCH = 20
# Keeping these on the CPU splits a program into several delegates.
_KEPT = [
    "add",
    "mul",
    "cat",
    "permute",
    "transpose",
    "slice",
    "relu",
    "abs",
    "neg",
    "where",
    "clamp",
    "flip",
    "index_select",
]


def check(seed, folder):
    """Returns whether the program can have a library."""
    program, setup, rng = random_program(seed), random_setup(seed), random.Random(seed)
    kept = [getattr(torch.ops.aten, name) for name in rng.sample(_KEPT, rng.choice([0, 3, 8]))]
    spec = torch_ethosu.EthosUCompileSpec(*setup[:3], optimize=setup.optimize)
    calls = program.calls(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"calibration": calls[:2], "activation_bits": setup.bits, "keep_on_cpu": kept}
        pte = torch_ethosu.compile(program.module(), calls[0], spec, **options).pte
    try:
        native.check_against_executorch(pte, calls, folder / str(seed))
    except torch_ethosu.UnsupportedProgram:
        return False
    except AssertionError as error:
        raise AssertionError(f"seed {seed}, {setup}\n{program}") from error
    return True


@pytest.mark.parametrize(
    "seeds",
    [range(2)]
    + [pytest.param(range(n, n + _BATCH), marks=pytest.mark.slow) for n in range(20, 400, _BATCH)],
    ids=lambda seeds: f"from{seeds.start:03}",
)
def test_random_programs(seeds, tmp_path):
    assert sum(check(seed, tmp_path) for seed in seeds) >= 0.5 * len(seeds)
