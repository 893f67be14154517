"""Attributes Vela's estimates, and the partitioner's refusals, to the user's own modules."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu._report.data import Fallback
from torch_ethosu._report.data import ModuleCost
from torch_ethosu.backends.vela.run import Layer
from torch_ethosu.passes.ir import Origin

_UNKNOWN = Origin("", "copy")
#: What to try, by words of the reason. The first that matches counts.
_ADVICE = {
    "keep_on_cpu": "take it out of keep_on_cpu",
    "keep it in float|not quantized": "give it a quantization config",
    "quantized as one with": "deal with that operator, and this one follows it to the NPU",
    "U[56]5 has no": "an Ethos-U85, which has more operations, or write this step without it",
    "dynamic": "give its result a fixed shape, for example by masking in place of selecting",
    "no such operation|no rule": "write it with operators that the NPU has, or define it in those "
    "with torch_ethosu.rules.expands. At either end of the model it splits no delegate",
    "": "change the arguments, shapes or types that the reason names",
}


def layers_with_origins(delegates: Iterable[Compiled]) -> Iterator[tuple[Layer, Origin]]:
    """Work that Vela adds of its own counts toward the operator before it."""
    for delegate in delegates:
        origin = _UNKNOWN
        for layer in delegate.stream.layers if delegate.stream else ():
            source = delegate.value_of(layer)
            origin = (source and source.origin) or origin
            yield layer, origin


def by_module(delegates: Sequence[Compiled], clock_hz: float) -> list[ModuleCost]:
    found: dict[str, list[tuple[Layer, Origin]]] = defaultdict(list)
    for layer, origin in layers_with_origins(delegates):
        if layer.cycles:
            found[origin.module].append((layer, origin))
    costs = []
    for module, work in found.items():
        cycles = sum(layer.cycles for layer, _ in work)
        dearest = [origin for _, origin in sorted(work, key=lambda pair: -pair[0].cycles)]
        operators = list(dict.fromkeys(origin.operator for origin in dearest))
        sram = max(layer.sram for layer, _ in work)
        milliseconds = 1000 * cycles / clock_hz
        costs.append(ModuleCost(module, operators, dearest[0].source, cycles, milliseconds, sram))
    return costs


def _advice(reason: str) -> str:
    return next(advice for words, advice in _ADVICE.items() if re.search(words, reason))


def fallbacks(refusals: Iterable[tuple[Origin, object]]) -> list[Fallback]:
    counted = Counter((o.operator, o.module, o.source, str(reason)) for o, reason in refusals)
    return [
        Fallback(operator, module, source, count, reason, _advice(reason))
        for (operator, module, source, reason), count in counted.items()
    ]
