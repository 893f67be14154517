"""Searches Vela's scheduling options, and our lowerings, for the program that suits the SRAM."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch_ethosu.backends.compiler.autotune import corrected_cycles
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import Graph

#: Compiles each graph with its config, and leaves out those that Vela fails on.
Build = Callable[[Sequence[tuple[Graph, VelaConfig]]], list[Compiled]]

_SIZE = {"optimise": "Size"}
_ATTEMPTS = (1.0, 0.9, 0.75)  # of the limit: Vela takes it as a target, and may overshoot
_FREE = 1.01  # so few more cycles are within the error of the estimate
_WORTH_SHRINKING, _SLOW_TO_COMPILE = 48 << 10, 5 << 20  # bytes of SRAM, and of flash
_LEANER, _ONCE_MORE = (0.4, 0.65), 0.88
_STRIPED = ("Conv2D", "Pool", "Add")
_MOST_LAYERS_NAMED = 4


class SramLimitError(ValueError):
    """No program fits ``sram_limit``. ``least`` is the smallest limit that would do."""

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message)
        self.least = least


def _within(config: VelaConfig, size: int) -> VelaConfig:
    return config.with_options({"optimise": "Performance", "arena-cache-size": size})


def _cost(compiled: Compiled) -> float:
    assert compiled.stream and compiled.config
    return corrected_cycles(compiled.stream, compiled.graph, compiled.config.target)


def _too_large(smallest: Compiled, limit: int) -> SramLimitError:
    assert smallest.stream is not None
    peaks: dict[str, int] = {}
    for layer in sorted(smallest.stream.layers, key=lambda layer: -layer.sram):
        if (value := smallest.value_of(layer)) and value.origin:
            peaks.setdefault(str(value.origin), layer.sram)
    lines = [
        f"\n  {size:,} bytes: {name}" for name, size in list(peaks.items())[:_MOST_LAYERS_NAMED]
    ]
    message = (
        f"the program needs at least {smallest.sram:,} bytes of SRAM, and sram_limit is {limit:,}."
    )
    return SramLimitError(f"{message} The layers that set the peak:{''.join(lines)}", smallest.sram)


def leaner(fastest: Compiled, build: Build) -> Compiled:
    """Vela takes all the SRAM that it is offered, even where half of it is as fast."""
    config = fastest.config
    assert config is not None
    chosen = (
        config.options.keys() & {"optimise", "arena-cache-size"}
        or "arena_cache_size" in config.memory
    )
    if chosen or fastest.sram < _WORTH_SHRINKING or not fastest.stream:
        return fastest
    # Only layers that slide a window can run in stripes.
    layers = [layer for layer in fastest.stream.layers if layer.cycles]
    floor = max(
        (layer.sram for layer in layers if not layer.operator.endswith(_STRIPED)), default=0
    )
    if floor >= fastest.sram:
        return fastest

    def as_fast(size: float, than: Compiled) -> Compiled | None:
        found = build([(fastest.graph, _within(config, int(size)))])
        free = (x for x in found if _cost(x) <= _FREE * _cost(fastest) and x.sram < than.sram)
        return next(free, None)

    shares = _LEANER[-1:] if fastest.stream.flash > _SLOW_TO_COMPILE else _LEANER
    best = next(filter(None, (as_fast(fastest.sram * x, fastest) for x in shares)), fastest)
    return as_fast(best.sram * _ONCE_MORE, best) or best


def smallest(graphs: Sequence[Graph], config: VelaConfig, build: Build) -> list[Compiled]:
    """With dedicated SRAM, that is only a cache, and the least of it is none."""
    lean = config.with_options(
        _SIZE | ({"arena-cache-size": 0} if config.has_dedicated_sram else {})
    )
    return build([(graph, lean) for graph in graphs])


def fitting(fastest: Compiled, graphs: Sequence[Graph], limit: int, build: Build) -> Compiled:
    config = fastest.config
    assert config is not None
    candidates = smallest(graphs, config, build)
    for share in _ATTEMPTS:
        found = build([(graph, _within(config, int(limit * share))) for graph in graphs])
        candidates += found
        if any(each.sram <= limit for each in found):
            break
    if fits := [each for each in candidates if each.sram <= limit]:
        return min(fits, key=_cost)
    raise _too_large(min([fastest, *candidates], key=lambda each: each.sram), limit)
