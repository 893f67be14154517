"""Chooses between the U85's two weight decoders.

The fast decoder reads weights that are hardly compressed. Vela picks it wherever it decodes sooner,
even for a layer that spends far longer on its MACs, and so gives away flash for nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import Graph, Value, ops
from torch_ethosu.runtime import EmulatorUnavailable
from torch_ethosu.runtime.commands import Commands

# As Vela's scheduler has it. The estimate that Vela reports leaves decoding out.
_WEIGHTS_PER_CYCLE_AND_CORE, _MACS_PER_CORE = 8, 256
# In that estimate, a layer takes at most this many weights per cycle, with one core and with more.
_MOST_WEIGHTS_PER_CYCLE = (12.6, 20.5)
_MIN_WEIGHTS = 8192
_FAST_FORMAT = 1  # a bit of WEIGHT_FORMAT
# The standard decoder may cost this share of the cycles whatever it saves. Beyond that, and up to
# the maximum, each 1% of the cycles must save this many percent of the flash.
_NEGLIGIBLE_COST, _MAX_COST, _EXCHANGE_RATE = 0.01, 0.12, 3.0
# Where it would add this share to the convolutions' cycles, it is not expected to be chosen.
_HOPELESS_COST = 0.4


def _cores(config: VelaConfig) -> int:
    return max(config.target.macs // _MACS_PER_CORE, 1)


def _cycles_to_decode_a_weight(config: VelaConfig) -> float:
    return 1 / (_WEIGHTS_PER_CYCLE_AND_CORE * _cores(config))


def needs_fast_decoder(config: VelaConfig, layers: Iterable[tuple[int, int]]) -> bool:
    """Returns whether the standard decoder is sure to be too slow, without running Vela.

    ``layers`` has the number of weights and of output positions of each dense layer.
    """
    if config.target.family != "u85" or "disable-fwd" in config.options:
        return False
    bandwidth = config.bytes_per_cycle(config.memory_of("const"))
    least = 1 / min(bandwidth, _MOST_WEIGHTS_PER_CYCLE[_cores(config) > 1])
    waiting = computing = 0.0
    for weights, positions in layers:
        each = max(positions / config.target.macs, least)
        waiting += weights * max(_cycles_to_decode_a_weight(config) - each, 0)
        computing += weights * each
    return waiting > _HOPELESS_COST * computing


def _decoding_cycles(compiled: Compiled) -> float:
    """Returns the cycles that the standard decoder would add to Vela's estimate of each layer."""
    assert compiled.stream is not None and compiled.config is not None
    cycles: Counter[Value] = Counter()
    for layer in compiled.stream.layers:
        if (value := compiled.value_of(layer)) is not None and value.op is ops.CONV2D:
            cycles[value] += layer.cycles
    decoding = _cycles_to_decode_a_weight(compiled.config)
    return sum(max(v.inputs[1].size * decoding - each, 0) for v, each in cycles.items())


def cycles_given_for_flash(compiled: Compiled, asked_for: VelaConfig) -> int:
    """Returns the cycles that layers wait because ``with_best_decoder`` chose the standard one."""
    assert compiled.config is not None
    is_chosen = "disable-fwd" in compiled.config.options.keys() - asked_for.options.keys()
    return round(_decoding_cycles(compiled)) if is_chosen else 0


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
    convolutions = (v for v in graph.values() if v.op is ops.CONV2D)
    layers = [(v.inputs[1].size, v.size // v.shape[-1]) for v in convolutions]
    if is_chosen or sum(weights for weights, _ in layers) < _MIN_WEIGHTS:
        return run_vela(graph, config)
    fast = None
    if not least_flash and needs_fast_decoder(config, layers):
        fast = run_vela(graph, config)
        if _decoding_cycles(fast) > _MAX_COST * fast.cycles or not _may_use_fast_decoder(fast):
            return fast
    small = run_vela(graph, config.with_options({"disable-fwd": True}))
    waiting = _decoding_cycles(small)
    if least_flash or waiting <= _NEGLIGIBLE_COST * small.cycles:
        return small
    fast = fast or run_vela(graph, config)
    assert small.stream is not None and fast.stream is not None
    cost = (small.cycles + waiting) / fast.cycles - 1
    saving = 1 - small.stream.flash / fast.stream.flash
    return small if cost <= min(_MAX_COST, saving / _EXCHANGE_RATE) else fast
