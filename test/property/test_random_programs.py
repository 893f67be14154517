"""Random programs go through the whole flow onto the emulator, and agree with float."""

import pytest
import torch

from property import flow
from property.generate import random_program
from property.noise import errors_and_limits
from property.program import Program

_BATCH = 20


def batches(first, last, *marks):
    starts = range(first, last, _BATCH)
    return [pytest.param(range(at, at + _BATCH), id=str(at), marks=marks) for at in starts]


@pytest.mark.parametrize("seeds", batches(0, 20) + batches(20, 2000, pytest.mark.slow))
def test_no_crash_and_no_wrong_result(seeds):
    counts, failures = flow.sweep(seeds)
    assert not failures, "\n".join(failures)
    assert counts["tightly_checked"] >= 0.8 * counts["outputs"]
    assert counts["wholly_delegated"] >= 0.5 * len(seeds)


def rounded(x):
    step = (x.max() - x.min()) / 255
    return (x / step).round() * step


@pytest.mark.parametrize(
    ("fault", "noticed"),
    [
        (rounded, False),
        (lambda x: x * 1.25, True),
        (lambda x: x.flatten().roll(1).reshape(x.shape), True),
        (lambda x: x + x.abs().max() / 8, True),
    ],
    ids=["rounding", "scale", "offset-in-memory", "zero-point"],
)
def test_the_comparison_tells_noise_from_a_fault(fault, noticed):
    verdicts = []
    for program in map(random_program, range(40)):
        module, calls = program.module(), program.calls()
        with torch.no_grad():
            results = [[x.clone() for x in module(*call)] for call in calls]
        if all(x.is_floating_point() and x.numel() > 8 for x in results[0]):
            got = [[fault(x) for x in result] for result in results]
            errors, limits, _ = errors_and_limits(program, calls, got, 8)
            verdicts += (errors > limits).tolist()
    assert len(verdicts) > 30
    assert sum(verdicts) >= 0.9 * len(verdicts) if noticed else not any(verdicts)


def test_a_failure_is_shrunk_to_its_cause(monkeypatch):
    def fails_on_erf(program, _):
        assert "erf" not in program.forward_source()

    monkeypatch.setattr(flow, "run", fails_on_erf)
    lines = {"t0": "m.p0(x0)", "t1": "t0.erf()", "t2": "t1 + x0"}
    program = Program(0, {"x0": "torch.randn(2, 4)"}, {"p0": "nn.Linear(4, 4)"}, lines, ("t2",))
    small, _ = flow.shrunk(program, None, AssertionError())
    assert (small.lines, list(small.inputs), small.parts) == ({"t1": "t0.erf()"}, ["t0"], {})
