"""Chooses between the U85's two weight decoders.

The fast decoder reads weights that are hardly compressed. Vela picks it wherever it decodes sooner,
even for a layer that spends far longer on its MACs, and so gives away flash for nothing.
"""

from __future__ import annotations

from collections.abc import Callable

from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import Graph, ops
from torch_ethosu.runtime import EmulatorUnavailable
from torch_ethosu.runtime.commands import Commands

# As Vela's scheduler has it. The estimate that Vela reports leaves decoding out.
_WEIGHTS_PER_CYCLE_AND_CORE, _MACS_PER_CORE = 8, 256
_MIN_WEIGHTS = 8192
_FAST_FORMAT = 1  # a bit of WEIGHT_FORMAT
# The standard decoder may cost this share of the cycles whatever it saves. Beyond that, and up to
# the maximum, each 1% of the cycles must save this many percent of the flash.
_NEGLIGIBLE_COST, _MAX_COST, _EXCHANGE_RATE = 0.01, 0.08, 3.0
# Where it would cost this share, it is not tried.
_HOPELESS_COST = 0.4


def _convolutions(graph: Graph) -> list[tuple[int, int]]:
    """Returns the number of weights and of output positions of each dense convolution."""
    found = (v for v in graph.values() if v.op is ops.CONV2D)
    return [(v.inputs[1].size, v.size // v.shape[-1]) for v in found]


def _cycles_to_decode_a_weight(config: VelaConfig) -> float:
    return 1 / (_WEIGHTS_PER_CYCLE_AND_CORE * max(config.target.macs // _MACS_PER_CORE, 1))


def fast_decoder_positions(config: VelaConfig) -> float:
    """Returns the number of output positions below which a layer gains from the fast decoder."""
    decoding = _cycles_to_decode_a_weight(config)
    waits = decoding > 1 / config.bytes_per_cycle(config.memory_of("const"))
    has_it = config.target.family == "u85" and "disable-fwd" not in config.options
    return decoding * config.target.macs if has_it and waits else 0


def _decoding_cycles(graph: Graph, config: VelaConfig) -> float:
    """Returns the cycles that layers would wait for the standard decoder, and not for the fast."""
    macs, bandwidth = config.target.macs, config.bytes_per_cycle(config.memory_of("const"))
    decoding = _cycles_to_decode_a_weight(config)
    return sum(
        weights * max(decoding - max(positions / macs, 1 / bandwidth), 0)
        for weights, positions in _convolutions(graph)
    )


def _least_cycles(graph: Graph, config: VelaConfig) -> float:
    """Returns the cycles that the convolutions take for their MACs, or to read their weights."""
    macs, bandwidth = config.target.macs, config.bytes_per_cycle(config.memory_of("const"))
    layers = _convolutions(graph)
    return sum(weights * max(positions / macs, 1 / bandwidth) for weights, positions in layers)


def _may_use_fast_decoder(compiled: Compiled) -> bool:
    """Returns False if Vela has chosen the standard decoder for every layer by itself."""
    assert compiled.stream is not None
    try:
        commands = Commands(compiled.stream.commands)
    except EmulatorUnavailable:  # which the self-check reports
        return True
    formats = commands.registers("WEIGHT_FORMAT", commands.offsets("CONV", "DEPTHWISE"))
    return bool((formats & _FAST_FORMAT).any())


def with_best_decoder(
    graph: Graph,
    config: VelaConfig,
    run_vela: Callable[[Graph, VelaConfig], Compiled],
    least_flash: bool,
) -> Compiled:
    """Compiles without the fast decoder if that saves much flash for few cycles.

    Vela keeps its own choice if the user has set its ``--optimise``.
    """
    is_chosen = config.target.family != "u85" or config.options.keys() & {"optimise", "disable-fwd"}
    if is_chosen or sum(weights for weights, _ in _convolutions(graph)) < _MIN_WEIGHTS:
        return run_vela(graph, config)
    waiting, fast = _decoding_cycles(graph, config), None
    if not least_flash and waiting > _HOPELESS_COST * _least_cycles(graph, config):
        fast = run_vela(graph, config)
        if waiting > _HOPELESS_COST * fast.cycles or not _may_use_fast_decoder(fast):
            return fast
    small = run_vela(graph, config.with_options({"disable-fwd": True}))
    if least_flash or waiting <= _NEGLIGIBLE_COST * small.cycles:
        return small
    fast = fast or run_vela(graph, config)
    assert small.stream is not None and fast.stream is not None
    cost, saving = (
        (small.cycles + waiting) / fast.cycles - 1,
        1 - small.stream.flash / fast.stream.flash,
    )
    return small if cost <= min(_MAX_COST, saving / _EXCHANGE_RATE) else fast
