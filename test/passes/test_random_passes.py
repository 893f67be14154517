"""Random IR keeps its values through each rule and pass, and through Vela onto the emulator."""

import functools
import importlib
import pkgutil

import numpy as np
import pytest
from property.graphs import random_graph
from property.rare_patterns import random_pattern
from property.streams import mismatch, problems, random_config

from torch_ethosu.passes import optimize as package
from torch_ethosu.passes.ir import Graph, InvalidGraph, evaluate, to_text
from torch_ethosu.passes.ir.target import NPUS
from torch_ethosu.passes.optimize.alternatives import ROUNDS
from torch_ethosu.passes.optimize.pipeline import PASSES, optimize
from torch_ethosu.passes.optimize.rewrite import Rules, error_bound
from torch_ethosu.passes.optimize.rewrite_trace import trace_rewrites
from torch_ethosu.passes.vela_workarounds import apply_workarounds


def draws(graphs, patterns):
    return [(random_graph, n) for n in graphs] + [(random_pattern, n) for n in patterns]


QUICK, SLOW = draws(range(250), range(60)), draws(range(250, 4000), range(60, 660))
DRAWS = [pytest.param(QUICK, id="quick"), pytest.param(SLOW, id="slow", marks=pytest.mark.slow)]


@functools.lru_cache(len(QUICK))
def sample(draw):
    generate, seed = draw
    target = NPUS[seed % len(NPUS)]
    graph, inputs = generate(seed, target)
    return target, graph, inputs, evaluate(graph, inputs)


def label(draw):
    return f"{draw[0].__name__}, seed {draw[1]}"


def rules_of(rule_set):
    return {rule for rules in rule_set.by_op.values() for rule in rules}


def every_rule():
    """Returns the rules of every module, whether or not the pipeline runs them."""
    names = [f"{package.__name__}.{info.name}" for info in pkgutil.iter_modules(package.__path__)]
    items = [item for name in names for item in vars(importlib.import_module(name)).values()]
    return {rule for item in items if isinstance(item, Rules) for rule in rules_of(item)}


def check_replacements(draw, rule, value, replacements):
    """Asserts that each replacement equals the value, within the rule's own error bound."""
    _, graph, inputs, _ = sample(draw)
    want, *results = evaluate(Graph(graph.inputs, (value, *replacements)), inputs)
    assert all((x.shape, x.dtype) == (value.shape, value.dtype) for x in replacements)
    error = max(np.abs(x.astype(np.int64) - want).max() for x in results)
    assert error <= error_bound(rule, value), f"{label(draw)}: {rule.__name__} is off by {error}"


def checked(run, draw):
    """Runs a pass and checks each match. Returns the result, its outputs and the matched rules."""
    target, graph, inputs, want = sample(draw)
    with trace_rewrites() as trace:
        result = run(graph, target)
    if result.outputs == graph.outputs:
        return graph, want, set()
    result.verify()
    assert result.inputs == graph.inputs
    assert [(x.shape, x.dtype) for x in result.outputs] == [
        (x.shape, x.dtype) for x in graph.outputs
    ]
    got = evaluate(result, inputs)
    # Later operators can magnify an inexact rule's error, so then each match is checked alone.
    if any(error_bound(match.rule, match.before) for match in trace.matches):
        for match in trace.matches:
            check_replacements(draw, match.rule, match.before, [match.after])
    else:
        problem = mismatch(got, want)
        assert problem is None, f"{label(draw)}: {problem}\n{dict(trace.counts)}\n{to_text(graph)}"
    return result, got, {match.rule for match in trace.matches}


@functools.lru_cache(len(QUICK))
def optimized(draw):
    return checked(optimize, draw)


def idle_passes_and_rules(passes, all_draws):
    """Checks each pass alone. Returns the passes that did nothing, and the rules that matched."""
    idle, matched = dict(passes), set()
    for draw in all_draws:
        graph = sample(draw)[1]
        for run in dict.fromkeys(passes.values()):
            result, _, rules = checked(run, draw)
            matched |= rules
            if run not in idle.values():
                continue
            # The driver merges equal values even without a rule, so that does not count.
            if rules if isinstance(run, Rules) else to_text(result) != to_text(graph):
                idle = {name: other for name, other in idle.items() if other is not run}
    return list(idle), matched


@pytest.mark.parametrize("all_draws", DRAWS)
def test_every_pass_and_every_rule_fires_and_keeps_the_values(all_draws):
    idle, matched = idle_passes_and_rules(PASSES, all_draws)
    assert not idle, "no graph exercises these passes"
    for draw in all_draws:
        matched |= optimized(draw)[2]
    assert not sorted(rule.__name__ for rule in every_rule() - matched), "these never match"


def test_a_pass_without_rules_counts_as_idle():
    assert idle_passes_and_rules({"empty": Rules()}, QUICK) == (["empty"], set())


@pytest.mark.parametrize("all_draws", DRAWS)
def test_every_proposer_fires_and_its_alternatives_keep_the_values(all_draws):
    proposers = [propose for each in ROUNDS for propose in each]
    idle = set(proposers)
    for draw in all_draws:
        readers = optimized(draw)[0].readers()
        for value, propose in ((v, propose) for v in readers if v.inputs for propose in proposers):
            try:
                _, options = propose(value, readers) or (None, [])
            except InvalidGraph:  # the alternative does not exist for this shape
                continue
            if options:
                idle.discard(propose)
                check_replacements(draw, propose, value, options)
    assert not sorted(propose.__name__ for propose in idle), "these never propose anything"


@pytest.mark.parametrize("all_draws", DRAWS)
def test_the_emulator_gives_what_the_evaluator_does(all_draws):
    trials = []
    for draw in all_draws:
        target, _, inputs, _ = sample(draw)
        graph, want, _ = optimized(draw)
        config = random_config(draw[1], target)
        trials.append((apply_workarounds(graph, target), config, inputs, want))
    found = zip(all_draws, problems(trials), strict=True)
    assert not "\n".join(f"{label(draw)}: {problem}" for draw, problem in found if problem)
