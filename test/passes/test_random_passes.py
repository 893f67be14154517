"""Random IR keeps its values through each pass, and through Vela onto the emulator."""

import functools

import numpy as np
import pytest
from property.graphs import random_graph
from property.streams import mismatch, problems, random_config

from torch_ethosu.passes.ir import DType, Graph, InvalidGraph, evaluate, ops, to_text
from torch_ethosu.passes.ir.target import NPUS
from torch_ethosu.passes.optimize.alternatives import ROUNDS
from torch_ethosu.passes.optimize.pipeline import PASSES, optimize
from torch_ethosu.passes.vela_workarounds import apply_workarounds

QUICK, SLOW = range(250), range(250, 4000)
SEEDS = [pytest.param(QUICK, id="quick"), pytest.param(SLOW, id="slow", marks=pytest.mark.slow)]


@functools.lru_cache(len(QUICK))
def sample(seed):
    target = NPUS[seed % len(NPUS)]
    graph, inputs = random_graph(seed, target)
    return target, graph, inputs, evaluate(graph, inputs)


def changes_only_the_form(run, graph, seed):
    """Asserts that the values stay, and says whether anything else changed."""
    target, _, inputs, want = sample(seed)
    result = run(graph, target)
    if result.outputs == graph.outputs:
        return False
    result.verify()
    assert result.inputs == graph.inputs
    assert [(x.shape, x.dtype) for x in result.outputs] == [
        (x.shape, x.dtype) for x in graph.outputs
    ]
    problem = mismatch(evaluate(result, inputs), want)
    assert problem is None, f"seed {seed}: {problem}\n{to_text(graph)}"
    return True


@pytest.mark.parametrize("seeds", SEEDS)
def test_each_pass_alone_keeps_the_values(seeds):
    idle = set(PASSES.values())
    for seed in seeds:
        for run in dict.fromkeys(PASSES.values()):
            idle -= {run} if changes_only_the_form(run, sample(seed)[1], seed) else set()
    assert not [name for name, run in PASSES.items() if run in idle], "no graph exercises these"


@pytest.mark.parametrize("seeds", SEEDS)
def test_each_alternative_equals_what_it_would_replace(seeds):
    proposers, offered = [propose for each in ROUNDS for propose in each], 0
    for seed in seeds:
        target, graph, inputs, _ = sample(seed)
        graph = optimize(graph, target)
        readers = graph.readers()
        for value, propose in ((v, propose) for v in readers if v.inputs for propose in proposers):
            try:
                _, options = propose(value, readers) or (None, [])
            except InvalidGraph:  # it does not exist for this shape
                continue
            if options:
                want, *results = evaluate(Graph(graph.inputs, (value, *options)), inputs)
                offered += len(options)
                # As a convolution of 16-bit data, a RESCALE has a 15-bit scale.
                allowed = value.op is ops.RESCALE and value.inputs[0].dtype is DType.INT16
                errors = [np.abs(x.astype(np.int64) - want).max() for x in results]
                assert all((x.shape, x.dtype) == (value.shape, value.dtype) for x in options)
                assert max(errors) <= allowed, f"seed {seed}, {propose.__name__}: {errors}"
    assert offered > len(seeds) // 10


@pytest.mark.parametrize("seeds", SEEDS)
def test_the_emulator_gives_what_the_unoptimized_graph_does(seeds):
    trials = []
    for seed in seeds:
        target, graph, inputs, want = sample(seed)
        ready = apply_workarounds(optimize(graph, target), target)
        trials.append((ready, random_config(seed, target), inputs, want))
    found = zip(seeds, problems(trials), strict=True)
    assert not "\n".join(f"seed {seed}: {problem}" for seed, problem in found if problem)
