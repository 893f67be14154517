"""Compiles a partition's IR to its payload. ``compile_graph`` lists the stages."""

from __future__ import annotations

import functools
import warnings

from torch_ethosu import runtime
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compiler import self_check, sram_search
from torch_ethosu.backends.compiler.autotune import choose_alternatives
from torch_ethosu.backends.compiler.fast_matmul import with_fast_products
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.stream.compiled import Compiled, build_stream
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.passes.ir import Graph, Origin, ops, to_text
from torch_ethosu.passes.optimize.pipeline import optimize
from torch_ethosu.passes.optimize.split_matmul import halve_largest_products
from torch_ethosu.passes.optimize.symmetric_operands import as_matmuls
from torch_ethosu.passes.optimize.tosa_level import level_8k_violations, split_long_concats
from torch_ethosu.passes.optimize.weights import with_weight_bits
from torch_ethosu.passes.vela_workarounds import apply_workarounds


def compile_graph(graph: Graph, settings: Settings) -> Compiled:
    """Compiles a legalized graph to a command stream, or to TOSA if the target is no NPU."""
    graph = with_weight_bits(graph, settings.weight_bits)
    if settings.vela is None:
        return _compile_to_tosa(graph, settings)
    config = _config_for(graph, settings.vela)
    if settings.fast_matmul:
        graph = with_fast_products(graph, config)

    # Before Vela, the stages take a graph and give a graph.
    tuned = optimize(graph, settings.target, functools.partial(choose_alternatives, config=config))
    tuned = apply_workarounds(tuned, settings.target)

    compiled = _run_vela(tuned, config)
    compiled = _fit_sram(compiled, graph, settings, config)

    # The stages after Vela are part of ``build_stream``, so the search above compared final bytes.
    if settings.self_check:
        _verify(compiled)
    return compiled


def _compile_to_tosa(graph: Graph, settings: Settings) -> Compiled:
    """Optimizes and serializes a graph for other tools, so without Vela's workarounds."""
    graph = split_long_concats(optimize(graph, settings.target))
    if violations := level_8k_violations(graph):
        warnings.warn(f"the TOSA exceeds level 8K: {violations[0]}", stacklevel=2)
    return Compiled(graph, *tosa.serialize_with_sources(graph))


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
            f"{error}\nThe first operator that it fails on is\n{_blame(culprit.origin)}"
        ) from None


def _fit_sram(compiled: Compiled, graph: Graph, settings: Settings, config: VelaConfig) -> Compiled:
    """Returns the program that best meets ``optimize``, ``sram_limit`` and the chip's SRAM.

    ``compiled`` is the fastest program, and ``graph`` is its graph before optimization.
    """

    def lowerings() -> list[Graph]:
        # The fastest alternatives reshape, which keeps Vela from cascading. So try the graph
        # without them, too.
        untuned = optimize(graph, settings.target)
        variants = [untuned, halve_largest_products(untuned, settings.target)]
        if settings.fast_matmul:  # for few rows, a MATMUL takes less SRAM than a weight stream
            variants += map(as_matmuls, variants.copy())
        ready = [apply_workarounds(variant, settings.target) for variant in dict.fromkeys(variants)]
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


def _verify(compiled: Compiled) -> None:
    """Raises ``SelfCheckError`` if the stream, on the emulator, differs from its graph."""
    config = compiled.config
    assert config is not None
    inputs = self_check.seeded_inputs(compiled.graph)
    try:
        problem = self_check.difference(compiled.graph, compiled.payload, inputs)
    except runtime.EmulatorUnavailable as error:
        warnings.warn(
            f"the command stream is not checked, as the emulator cannot be loaded: {error}",
            stacklevel=2,
        )
        return

    def fails(subgraph: Graph) -> bool:
        try:
            payload = build_stream(subgraph, config).payload
        except VelaError:
            return False
        return self_check.difference(subgraph, payload, inputs) is not None

    if problem:
        culprit = self_check.first_failing_value(compiled.graph, fails)
        raise self_check.SelfCheckError(
            f"Vela made a wrong command stream for {config.target.name}: {problem}.\n"
            f"The first operator that differs is\n{_blame(culprit.origin)}"
        )


def _blame(origin: Origin | None) -> str:
    """Returns the lines of an error that name an operator and say how to keep it on the CPU."""
    name = (origin.module or origin.node) if origin else "module.name"
    advice = f"To keep it on the CPU, use EthosUPartitioner(spec, keep_on_cpu=[{name!r}])."
    return f"  {origin}\n{advice}" if origin else advice
