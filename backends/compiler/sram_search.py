"""Searches Vela's scheduling options, and our lowerings, for the program that suits the SRAM."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_ethosu.backends.compiler.headroom import is_slow_to_allocate
from torch_ethosu.backends.stream.compiled import Compiled, build_streams
from torch_ethosu.backends.stream.cost import corrected_cycles
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import Layer
from torch_ethosu.passes.ir import Graph

#: The shares of ``sram_limit`` that Vela is offered in turn. It may overshoot what it is offered.
_SHARES_OF_LIMIT = (1.0, 0.9, 0.75)
#: The shares of the fastest program's SRAM that are tried in turn, and the one step after that.
_SHRINK_SHARES, _LAST_SHRINK_SHARE = (0.4, 0.65), 0.88
#: A cost up to this factor higher counts as equal, as it is within the error of the estimate.
_COST_TOLERANCE = 1.01
#: For half of the SRAM or less, the cost and Vela's own cycles may rise by these factors. Most of
#: that cost is our allowance for starting the stripes of a cascade.
_COST_TOLERANCE_FOR_HALF, _CYCLE_TOLERANCE_FOR_HALF = 1.05, 1.015
_MIN_SRAM_TO_SHRINK = 48 << 10
#: With less flash than this, a run of Vela is worth the chance that it only packs the arena better.
_SMALL_FLASH = 1 << 20
#: With more flash than this, a run of Vela is slow, so fewer shares are tried.
_LARGE_FLASH = 5 << 20
#: With more than this, none is.
_HUGE_FLASH = 32 << 20
#: With more, Vela's allocator is several times slower, and their packing cannot be cascaded.
_MAX_CONVOLVED_PRODUCTS = 4
#: The endings of Vela's names for the operators that it can cascade, stripe by stripe.
_CASCADABLE = ("Conv2D", "Pool", "Add")
_MAX_LAYERS_NAMED = 4


class SramLimitError(ValueError):
    """No program fits ``sram_limit``. ``least`` is the smallest limit that would do."""

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message)
        self.least = least

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (str(self), self.least), vars(self)


def _with_sram_target(config: VelaConfig, size: float) -> VelaConfig:
    return config.with_options({"optimise": "Performance", "arena-cache-size": int(size)})


def _cost(compiled: Compiled) -> float:
    assert compiled.stream and compiled.config
    return corrected_cycles(compiled.stream, compiled.config.target)


def _limit_error(smallest: Compiled, limit: int) -> SramLimitError:
    """Returns the error for a limit that even the smallest program exceeds."""
    assert smallest.stream is not None
    peaks: dict[str, int] = {}
    for layer in sorted(smallest.stream.layers, key=lambda layer: -layer.sram):
        if (value := smallest.value_of(layer)) and value.origin:
            peaks.setdefault(str(value.origin), layer.sram)
    largest = list(peaks.items())[:_MAX_LAYERS_NAMED]
    lines = "".join(f"\n  {size:,} bytes: {name}" for name, size in largest)
    message = (
        f"the program needs at least {smallest.sram:,} bytes of SRAM, and sram_limit is {limit:,}. "
        f"The layers that set the peak:{lines}"
    )
    return SramLimitError(message, smallest.sram)


def _is_as_fast(candidate: Compiled, fastest: Compiled) -> bool:
    cost = _cost(candidate) / _cost(fastest)
    return cost <= _COST_TOLERANCE or (
        2 * candidate.sram <= fastest.sram
        and cost <= _COST_TOLERANCE_FOR_HALF
        and candidate.cycles <= _CYCLE_TOLERANCE_FOR_HALF * fastest.cycles
    )


def _peaks_at_one_row(compiled: Compiled) -> bool:
    """Returns whether the most SRAM is needed where no stripe or weight buffer can be smaller."""
    assert compiled.stream and compiled.config
    peak = max(layer.sram for layer in compiled.stream.layers)

    def is_whole(layer: Layer) -> bool:
        value = compiled.value_of(layer)
        is_one_row = value is not None and math.prod(value.shape[:-2]) == 1
        return is_one_row or not layer.operator.endswith(_CASCADABLE)

    at_peak = (layer for layer in compiled.stream.layers if layer.cycles and layer.sram == peak)
    return compiled.config.memory_of("const") == "Sram" and any(map(is_whole, at_peak))


def shrink_at_same_speed(fastest: Compiled) -> Compiled:
    """Returns a program that is as fast and takes less SRAM, or else ``fastest`` itself.

    Vela takes all the SRAM that it is offered, even where half of it would be as fast.
    """
    config, stream = fastest.config, fastest.stream
    assert config is not None and stream is not None
    set_by_flags = config.options.keys() & {"optimise", "arena-cache-size"}
    if set_by_flags or "arena_cache_size" in config.memory or fastest.sram < _MIN_SRAM_TO_SHRINK:
        return fastest
    if fastest.convolved_products > _MAX_CONVOLVED_PRODUCTS or stream.flash > _HUGE_FLASH:
        return fastest
    if is_slow_to_allocate(fastest.graph, config):
        return fastest
    whole = [x for x in stream.layers if x.cycles and not x.operator.endswith(_CASCADABLE)]
    if any(layer.sram >= fastest.sram for layer in whole):
        return fastest  # the peak is at a layer that cannot be cascaded
    if stream.flash > _SMALL_FLASH and _peaks_at_one_row(fastest):
        return fastest

    def shrink(current: Compiled, share: float) -> Compiled:
        job = fastest.graph, _with_sram_target(config, current.sram * share)
        for candidate in build_streams([job]):
            if _is_as_fast(candidate, fastest) and candidate.sram < current.sram:
                return candidate
        return current

    shares = _SHRINK_SHARES[-1:] if stream.flash > _LARGE_FLASH else _SHRINK_SHARES
    for share in shares:
        best = shrink(fastest, share)
        if best is not fastest:
            break
    return shrink(best, _LAST_SHRINK_SHARE)


def compile_for_size(graphs: Sequence[Graph], config: VelaConfig) -> list[Compiled]:
    """Compiles each graph for the least SRAM. Dedicated SRAM is only a cache, so it gets none."""
    config = config.with_options({"optimise": "Size"})
    if config.has_dedicated_sram:
        config = config.with_options({"arena-cache-size": 0})
    return build_streams([(graph, config) for graph in graphs])


def fastest_within(too_large: Compiled, graphs: Sequence[Graph], limit: int) -> Compiled:
    """Returns the fastest program for any of these graphs that fits, or raises SramLimitError."""
    config = too_large.config
    assert config is not None
    candidates = compile_for_size(graphs, config)
    for share in _SHARES_OF_LIMIT:
        found = build_streams([(x, _with_sram_target(config, limit * share)) for x in graphs])
        candidates += found
        if any(each.sram <= limit for each in found):
            break
    if fitting := [each for each in candidates if each.sram <= limit]:
        return min(fitting, key=_cost)
    raise _limit_error(min([too_large, *candidates], key=lambda each: each.sram), limit)
