"""Says what bounds the speed of a module, how far it is from that bound, and what would help."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch_ethosu.backends.compiler import fast_matmul
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import Layer
from torch_ethosu.runtime import EmulatorUnavailable

_MACS = "MACs"
_MEMORY_NAMES = {"Sram": "SRAM", "Dram": "DRAM", "OnChipFlash": "flash", "OffChipFlash": "flash"}
#: A resource that is busy for this share of the cycles explains them.
_NEAR = 0.6
#: Below this share of the cycles, MATMULs are not worth the calls to Vela that estimate a gain.
_MIN_MATMUL_SHARE = 0.02

_FAST_MATMUL = "fast_matmul=True (--fast-matmul), which runs its matrix products on the MAC array"
_FEWER_MACS = "fewer multiplications, or an NPU with more MACs"
_SMALLER_WEIGHTS = "smaller weights (flash_limit, weight_bits), or a memory mode with them in SRAM"
_MORE_CACHE = "more SRAM for the cache, or a memory mode that keeps activations in SRAM"
_LESS_DATA = "fewer or narrower tensors between operators, or fewer weights"
_FEWER_COPIES = "fewer transposes, pads and concats, or channels_last=True for images"
_FEWER_PASSES = "fewer elementwise steps and reductions, none of which uses the MAC array"
#: For a module that is far from every bound, by Vela's name for its slowest kind of layer.
_BY_OPERATOR = {
    "Conv2D": "channel counts that are multiples of 32, or more pixels in each call, to fill the "
    "MAC array",
    "DepthwiseConv2D": "fewer channels or taps: a depthwise convolution leaves most MACs idle",
    "MatMul": "more rows in each matrix product, or an Ethos-U85 with more MACs",
    "Transpose": _FEWER_COPIES,
    "MemoryCopy": _FEWER_COPIES,
}


class Bound(NamedTuple):
    """The busiest resource, the cycles for which it is busy, and what would help."""

    name: str
    cycles: int
    advice: str


def of_layers(layers: Sequence[Layer], config: VelaConfig, fast_matmul_saving: int) -> Bound:
    """Returns the bound of a module that consists of these layers."""
    constants = config.memory_of("const")
    busy: Counter[str] = Counter({_MACS: sum(x.macs for x in layers) // config.target.macs})
    by_operator: Counter[str] = Counter()
    fetching = 0
    for layer in layers:
        weights = int(layer.weight_bytes / config.bytes_per_cycle(constants))
        in_memory = Counter(layer.memory_cycles) | Counter({constants: weights})
        busy.update({_MEMORY_NAMES[k]: n for k, n in in_memory.items() if k in _MEMORY_NAMES})
        by_operator[layer.operator] += layer.cycles
        fetching += weights
    ((name, cycles),), total = busy.most_common(1), by_operator.total()

    if fast_matmul_saving:
        advice = _FAST_MATMUL
    elif cycles < _NEAR * total:
        advice = _BY_OPERATOR.get(by_operator.most_common(1)[0][0], _FEWER_PASSES)
    elif name == _MACS:
        advice = _FEWER_MACS
    elif name == "SRAM":
        advice = _LESS_DATA
    else:
        advice = _SMALLER_WEIGHTS if name == "flash" or 2 * fetching > cycles else _MORE_CACHE
    # Weights may be fetched while an earlier module runs, so a memory can be busy for longer.
    return Bound(name, min(cycles, total), advice)


def fast_matmul_savings(delegates: Sequence[Compiled]) -> Counter[tuple[str, str, str]]:
    """Returns the cycles that ``fast_matmul`` would save, by module, operator and source."""
    saved = Counter[tuple[str, str, str]]()
    least = _MIN_MATMUL_SHARE * sum(each.cycles for each in delegates)
    for each in delegates:
        if not (each.stream and each.config):
            continue
        if sum(x.cycles for x in each.stream.layers if x.operator == "MatMul") < max(least, 1):
            continue
        try:
            by_product = fast_matmul.savings(each.graph, each.config)
        except EmulatorUnavailable:  # it has the decoder, without which there is no fast_matmul
            break
        for product, cycles in by_product.items():
            if origin := product.origin:
                saved[origin.module, origin.operator, origin.source] += cycles
    return saved
