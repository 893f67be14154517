"""Random graphs, compiled by Vela: the emulator must give the TOSA reference model's results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import pytest
from differential import difference, random_config
from random_ir import Case, random_case
from vela_defects import defects_in

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream.compiled import build_stream
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import Op, ops, to_text
from torch_ethosu.passes.ir.target import NPUS

FAMILIES = ("u55", "u65", "u85")
_QUICK_COUNT, _SLOW_COUNT = 700, 5000
_BATCH = 50  # graphs for each start of Vela
# Vela 5.2.0 refuses 10.4%, 7.9% and none of the first 800 graphs. A refused graph tests nothing.
_MOST_REFUSED = {"u55": 0.14, "u65": 0.11, "u85": 0.01}
# In these, a DMA of weights overwrites the second entry of a batch while a kernel may still read
# it. Vela omits that wait, and the compiler adds it.
_SEEDS_LACKING_A_WAIT = {("u55", 5319), ("u65", 6326)}
_NEVER_FOR_VELA = {
    *(ops.TAKE, ops.SCAN),  # which the optimizer replaces
    *(ops.CEIL, ops.COS, ops.ERF, ops.EXP, ops.FLOOR, ops.LOG, ops.POW),  # the float profile's
    *(ops.RECIPROCAL, ops.RSQRT, ops.SIGMOID, ops.SIN, ops.TANH),
}
_ALL_OPERATORS = {op for op in vars(ops).values() if isinstance(op, Op)} - _NEVER_FOR_VELA
_U85_ONLY = {
    *(ops.EQUAL, ops.GREATER, ops.GREATER_EQUAL, ops.SELECT, ops.REDUCE_ANY, ops.REDUCE_ALL),
    *(ops.LOGICAL_AND, ops.LOGICAL_OR, ops.LOGICAL_XOR, ops.LOGICAL_NOT),
    *(ops.BITWISE_AND, ops.BITWISE_OR, ops.BITWISE_XOR, ops.BITWISE_NOT),
    *(ops.LOGICAL_RIGHT_SHIFT, ops.INTDIV, ops.GATHER, ops.SCATTER),
    *(ops.COND_IF, ops.WHILE_LOOP, ops.RESULT),
}


class Trial(NamedTuple):
    seed: int
    case: Case
    config: VelaConfig
    flatbuffer: bytes


def trials(family: str) -> Iterator[Trial]:
    """Yields graphs for the family's sizes in turn, except those with a known Vela defect."""
    sizes = [npu for npu in NPUS if npu.family == family]
    for seed, npu in enumerate(itertools.cycle(sizes)):
        key = (seed, FAMILIES.index(family))
        case, config = random_case(key, npu), random_config((*key, 1), npu)
        if not any(defects_in(case.graph, config)):
            yield Trial(seed, case, config, tosa.serialize(case.graph))


def compiled(family: str) -> Iterator[tuple[Trial, vela.Stream]]:
    """Yields the trials that Vela accepts, and fails if it refuses too many."""
    endless, tried, refused = trials(family), 0, 0
    while batch := list(itertools.islice(endless, _BATCH)):
        results = vela.compile_each([(trial.flatbuffer, trial.config) for trial in batch])
        accepted = [
            (t, r) for t, r in zip(batch, results, strict=True) if isinstance(r, vela.Stream)
        ]
        tried += len(batch)
        refused += len(batch) - len(accepted)
        # The share among the first few hundred graphs varies too much to judge.
        assert refused <= _MOST_REFUSED[family] * max(tried, _QUICK_COUNT), (
            f"Vela refused {refused} of {tried} graphs. The last errors: "
            f"{[result for result in results if not isinstance(result, vela.Stream)]}"
        )
        yield from accepted


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [_QUICK_COUNT, pytest.param(_SLOW_COUNT, marks=pytest.mark.slow)])
def test_emulator_matches_reference_model(family: str, count: int) -> None:
    failures, operators = [], set()
    for trial, stream in itertools.islice(compiled(family), count):
        operators |= {value.op for value in trial.case.graph.values()}
        if (family, trial.seed) in _SEEDS_LACKING_A_WAIT:
            assert "no KERNEL_WAIT" in difference(trial.case, trial.flatbuffer, stream)
            stream = build_stream(trial.case.graph, trial.config).stream
        if problem := difference(trial.case, trial.flatbuffer, stream):
            flags = " ".join(trial.config.command_line())
            failures.append(f"seed {trial.seed}, {flags}: {problem}\n{to_text(trial.case.graph)}")
    assert not failures, "\n\n".join(failures)
    assert operators >= _ALL_OPERATORS - (set() if family == "u85" else _U85_ONLY)
