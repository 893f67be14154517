"""From a partition's IR to its payload: optimize, serialize, run Vela, and check the result."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable

from torch_ethosu import runtime
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compiler import self_check, sram_search
from torch_ethosu.backends.compiler.autotune import choose_alternatives
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.stream.compiled import Compiled, build_stream, build_streams
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.passes.ir import Graph, Origin, ops, to_text
from torch_ethosu.passes.optimize.pipeline import optimize
from torch_ethosu.passes.optimize.split_matmul import halve_largest_products
from torch_ethosu.passes.optimize.weights import with_weight_bits
from torch_ethosu.passes.vela_workarounds import apply_workarounds

_MOST_OPERATORS_NAMED = 8


def _advice(origins: Iterable[Origin | None]) -> str:
    named = list(dict.fromkeys(filter(None, origins)))
    lines = [f"  {origin}" for origin in named[:_MOST_OPERATORS_NAMED]]
    example = (named[0].module or named[0].node) if named else "module.name"
    return "\n".join(
        [*lines, f"To keep it on the CPU, use EthosUPartitioner(spec, keep_on_cpu=[{example!r}])."]
    )


def _explained(error: VelaError, graph: Graph, config: VelaConfig) -> VelaError:
    def fails(part: Graph) -> bool:
        try:
            build_stream(part, config)
        except VelaError:
            return True
        return False

    culprit = self_check.first_to_differ(graph, fails)
    return VelaError(
        f"{error}\nThe first operator that it fails on is\n{_advice([culprit.origin])}"
    )


def _verify(compiled: Compiled) -> None:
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

    def fails(part: Graph) -> bool:
        try:
            return bool(self_check.difference(part, build_stream(part, config).payload, inputs))
        except VelaError:
            return False

    if problem:
        culprit = self_check.first_to_differ(compiled.graph, fails)
        raise self_check.SelfCheckError(
            f"Vela made a wrong command stream for {config.target.name}: {problem}.\n"
            f"The first operator that differs is\n{_advice([culprit.origin])}"
        )


def _has_control_flow(graph: Graph) -> bool:
    return any(v.op in (ops.COND_IF, ops.WHILE_LOOP) for v in graph.values())


def _for_control_flow(config: VelaConfig) -> VelaConfig:
    """Vela puts a region's weight buffers and cached tensors on top of live ones."""
    no_cache = {"arena-cache-size": 0} if config.has_dedicated_sram else {}
    return config.with_options({"disable-buffering": True, **no_cache})


def _within_memory(
    graph: Graph, fastest: Compiled, settings: Settings, config: VelaConfig
) -> Compiled:
    def lowerings() -> list[Graph]:
        """The quickest alternatives reshape, which keeps Vela from running layers in stripes."""
        plain = optimize(graph, settings.target)
        others = (plain, halve_largest_products(plain, settings.target))
        ready = [apply_workarounds(each, settings.target) for each in dict.fromkeys(others)]
        return list({to_text(each): each for each in (*ready, fastest.graph)}.values())

    if settings.optimize == "size":
        candidates = [fastest, *sram_search.smallest(lowerings(), config, build_streams)]
        fastest = min(candidates, key=lambda each: (each.sram, each.cycles))
    if settings.sram_limit is not None and fastest.sram > settings.sram_limit:
        return sram_search.fitting(fastest, lowerings(), settings.sram_limit, build_streams)
    return (
        fastest
        if settings.optimize == "size" or settings.sram_limit
        else sram_search.leaner(fastest, build_streams)
    )


def compile_graph(graph: Graph, settings: Settings) -> Compiled:
    graph, config = with_weight_bits(graph, settings.weight_bits), settings.vela
    if config is None:
        graph = optimize(graph, settings.target)
        return Compiled(graph, *tosa.serialize_with_sources(graph))
    config = _for_control_flow(config) if _has_control_flow(graph) else config
    tuned = optimize(graph, settings.target, functools.partial(choose_alternatives, config=config))
    tuned = apply_workarounds(tuned, settings.target)
    try:
        compiled = build_stream(tuned, config)
    except VelaError as error:
        raise _explained(error, tuned, config) from None
    compiled = _within_memory(graph, compiled, settings, config)
    if settings.self_check:
        _verify(compiled)
    return compiled
