"""Compiles a partition's IR to its payload. ``compile_graph`` lists the stages."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

from torch_ethosu import runtime
from torch_ethosu._support.errors import FlashLimitError
from torch_ethosu.backends.compiler import headroom, plain_tosa, self_check, sram_search
from torch_ethosu.backends.compiler.autotune import choose_alternatives
from torch_ethosu.backends.compiler.evaluator import Evaluator, evaluators
from torch_ethosu.backends.compiler.fast_matmul import compile_with_fast_products
from torch_ethosu.backends.compiler.pass_check import check_passes
from torch_ethosu.backends.compiler.scratch_limit import compile_within_scratch
from torch_ethosu.backends.compiler.weight_decoder import with_best_decoder
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.stream.compiled import Compiled, build_stream
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.passes.ir import Graph, ops, to_text
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.optimize.pipeline import optimize
from torch_ethosu.passes.optimize.rewrite_trace import Trace, run_pass, trace_rewrites
from torch_ethosu.passes.optimize.split_matmul import halve_largest_products
from torch_ethosu.passes.optimize.weights import with_weight_bits
from torch_ethosu.passes.vela_workarounds import apply_workarounds
from torch_ethosu.runtime.streams import sharing_an_npu

_AS_QUANTIZED = (
    "as they are quantized. torch_ethosu.compile and quantize can make a float model's smaller"
)


def compile_graph(
    graph: Graph,
    settings: Settings,
    checks: Sequence[Evaluator] | None = None,
    on_graph: Callable[[Graph], None] = lambda _: None,
) -> Compiled:
    """Compiles a legalized graph to a command stream, or to TOSA if the target is no NPU.

    ``checks`` has an evaluator for each set of inputs that the result is checked on, by default a
    seeded one. ``on_graph`` is given each graph that is ready for Vela, to show if that fails.
    """
    if settings.max_scratch_size:
        return compile_within_scratch(settings, lambda x: compile_graph(graph, x, checks, on_graph))
    if settings.fast_matmul:
        plain = dataclasses.replace(settings, fast_matmul=False)
        return compile_with_fast_products(
            graph, settings, lambda each: compile_graph(each, plain, checks, on_graph)
        )
    graph = with_weight_bits(graph, settings.weight_bits)
    with trace_rewrites() as trace:
        if settings.vela is None:
            compiled = plain_tosa.compile_to_tosa(graph, settings.target)
        else:
            compiled = _compile_to_stream(graph, settings, settings.vela, on_graph)
    on_graph(compiled.graph)
    if settings.flash_limit and compiled.stream and compiled.stream.flash > settings.flash_limit:
        raise FlashLimitError.of(settings.flash_limit, compiled.stream.flash, _AS_QUANTIZED)
    if settings.self_check and settings.target.profile is Profile.FP:
        plain_tosa.check_float(graph, compiled, checks or [plain_tosa.float_evaluator(graph)])
    elif settings.self_check:
        _verify(graph, compiled, trace, evaluators(graph) if checks is None else checks)
    return compiled


def _compile_to_stream(
    graph: Graph, settings: Settings, config: VelaConfig, on_graph: Callable[[Graph], None]
) -> Compiled:
    config = _config_for(graph, config)

    # Before Vela, the stages take a graph and give a graph.
    choose = functools.partial(choose_alternatives, config=config)
    tuned = run_pass("optimize", optimize, graph, settings.target, choose)
    tuned = run_pass("apply_workarounds", apply_workarounds, tuned, settings.target)
    on_graph(tuned)

    # The stages after Vela are part of ``build_stream``, so the search compares final bytes.
    # Vela's own search for a small arena is worth its time where the least SRAM is asked for.
    is_hurried = settings.optimize != "size" and headroom.is_slow_to_allocate(tuned, config)
    run_vela = functools.partial(headroom.with_headroom, _run_vela) if is_hurried else _run_vela
    fastest = with_best_decoder(tuned, config, run_vela, settings.flash_limit is not None)
    return _fit_sram(fastest, graph, settings, fastest.config or config)


def _config_for(graph: Graph, config: VelaConfig) -> VelaConfig:
    """Returns the config, with weight buffering and the cache off if the graph has control flow.

    Vela would put a subgraph's weight buffers and cached tensors on top of live tensors.
    """
    if not any(v.op in (ops.COND_IF, ops.WHILE_LOOP) for v in graph.values()):
        return config
    config = config.with_options({"disable-buffering": True})
    return config.with_options({"arena-cache-size": 0}) if config.has_dedicated_sram else config


def _run_vela(graph: Graph, config: VelaConfig) -> Compiled:
    """Compiles a graph with Vela. If that fails, the error names the operator to blame."""

    def fails(subgraph: Graph) -> bool:
        try:
            build_stream(subgraph, config)
        except VelaError:
            return True
        return False

    try:
        return build_stream(graph, config)
    except VelaError as error:
        culprit = self_check.first_failing_value(graph, fails)
        raise VelaError(
            f"{error}\nThe first operator that it fails on is\n{self_check.blame(culprit.origin)}"
        ) from None


def _fit_sram(compiled: Compiled, graph: Graph, settings: Settings, config: VelaConfig) -> Compiled:
    """Returns the program that best meets ``optimize``, ``sram_limit`` and the chip's SRAM.

    ``compiled`` is the fastest program, and ``graph`` is its graph before optimization.
    """

    def lowerings() -> list[Graph]:
        # The fastest alternatives reshape, which keeps Vela from cascading. So try the graph
        # without them, too.
        target = settings.target
        untuned = run_pass("optimize", optimize, graph, target)
        variants = [untuned, run_pass("halve_products", halve_largest_products, untuned, target)]
        ready = [
            run_pass("apply_workarounds", apply_workarounds, each, target)
            for each in dict.fromkeys(variants)
        ]
        distinct = {to_text(each): each for each in (*ready, compiled.graph)}
        return list(distinct.values())

    if settings.optimize == "size":
        candidates = [compiled, *sram_search.compile_for_size(lowerings(), config)]
        compiled = min(candidates, key=lambda each: (each.sram, each.cycles))
    limit, budget = settings.sram_limit, settings.sram_budget
    if limit is not None and compiled.sram > limit:
        best = sram_search.fastest_within(compiled, lowerings(), limit)
    elif settings.optimize == "size" or limit is not None:
        best = compiled
    else:
        best = sram_search.shrink_at_same_speed(compiled)
    if budget is not None and best.sram > budget:
        graphs = lowerings()
        try:
            return sram_search.fastest_within(compiled, graphs, budget)
        except sram_search.SramLimitError as error:  # the smallest program shows what is missing
            if error.least < best.sram:
                return sram_search.fastest_within(compiled, graphs, error.least)
    return best


def _verify(
    legalized: Graph, compiled: Compiled, trace: Trace, checks: Sequence[Evaluator]
) -> None:
    """Raises ``SelfCheckError`` if a pass or Vela has changed the results."""
    outcomes = _run_stream(compiled, checks) if compiled.config else []
    for index, evaluate in enumerate(checks):
        # If the two ends agree, the optimized graph between them need not be evaluated.
        if outcomes and not self_check.mismatch(evaluate(legalized.outputs), outcomes[index]):
            continue
        check_passes(legalized, compiled.graph, trace, evaluate)
        if outcomes:
            wanted = evaluate(compiled.graph.outputs)
            self_check.check_stream(compiled, evaluate.inputs, wanted, outcomes[index])
    if compiled.config is None:
        plain_tosa.check_integer(compiled, checks)


def _run_stream(compiled: Compiled, checks: Sequence[Evaluator]) -> list[self_check.Outcome]:
    """Runs the stream on each evaluator's inputs. Where it cannot, it warns and returns nothing."""
    if not checks:
        warnings.warn(
            "the command stream is not checked: every input that was tried leads to an index out "
            "of range, a division by zero, an overflow or a loop that does not end",
            stacklevel=2,
        )
        return []
    try:
        with sharing_an_npu():
            return [self_check.run_stream(compiled.payload, each.inputs) for each in checks]
    except runtime.EmulatorUnavailable as error:
        warnings.warn(
            f"the command stream is not checked, as the emulator cannot be loaded: {error}",
            stacklevel=2,
        )
        return []
