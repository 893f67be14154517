"""Attributes Vela's estimates, and the partitioner's refusals, to the user's own modules."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch_ethosu._report import bounds
from torch_ethosu._report.data import Fallback, ModuleCost
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.vela.run import Layer
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Reason, Refusal

_UNKNOWN = Origin("", "copy")
_ADVICE = {
    Reason.KEPT_ON_CPU: "take it out of keep_on_cpu, or give it a quantization config",
    Reason.REJECTED_BY_CHECK: "remove the partitioner's check or switch that rejects it",
    Reason.NOT_QUANTIZED: "give it a quantization config",
    Reason.REFUSED_NEIGHBOUR: "deal with that operator, and this one follows it to the NPU",
    Reason.NO_RULE: "write it with operators that the NPU has, or define it in those with "
    "torch_ethosu.rules.expands. At either end of the model it splits no delegate",
    Reason.NEEDS_U85: "an Ethos-U85, which has more operations, or write this step without it",
    Reason.DYNAMIC_SHAPE: "give its result a fixed shape, for example by masking in place of "
    "selecting",
    Reason.DATA_TYPE: "compute it in a type that the NPU has: quantized float32, or integers of "
    "at most 32 bits",
    Reason.ARGUMENTS: "change the arguments, shapes or types that the reason names",
    Reason.SIZE_LIMIT: "make the tensor that the reason names smaller, or work on it in parts",
    Reason.VELA_DEFECT: "write this step with other operators or shapes",
    Reason.CHEAPER_ON_CPU: "nothing: at the end of the model it splits no delegate",
    Reason.NO_WORK: "nothing: on the CPU it costs at most a copy",
}


def layers_with_origins(delegates: Iterable[Compiled]) -> Iterator[tuple[Layer, Origin]]:
    """Yields each of Vela's layers with the PyTorch operator that it computes.

    Work that Vela adds of its own counts toward the operator before it.
    """
    for delegate in delegates:
        origin = _UNKNOWN
        for layer in delegate.stream.layers if delegate.stream else ():
            source = delegate.value_of(layer)
            origin = (source and source.origin) or origin
            yield layer, origin


def by_module(
    delegates: Sequence[Compiled], clock_hz: float, fast_matmul: bool = False
) -> list[ModuleCost]:
    """Returns the cycles, the peak SRAM and the bound of each operator in the user's modules.

    A layer such as ``nn.Conv2d`` is one row. A module that calls functions has one for each line.
    ``fast_matmul`` says whether that was asked for. If not, its gain is estimated.
    """
    config = next((each.config for each in delegates if each.config), None)
    if config is None:
        return []
    savings = (
        Counter[tuple[str, str, str]]() if fast_matmul else bounds.fast_matmul_savings(delegates)
    )
    found: dict[tuple[str, str, str], list[tuple[Layer, Origin]]] = defaultdict(list)
    for layer, origin in layers_with_origins(delegates):
        if layer.cycles:
            found[origin.module, origin.operator, origin.source].append((layer, origin))
    costs = []
    for (module, operator, source), work in found.items():
        cycles = sum(layer.cycles for layer, _ in work)
        sram = max(layer.sram for layer, _ in work)
        milliseconds = 1000 * cycles / clock_hz
        saving = min(savings[module, operator, source], cycles)
        bound = bounds.of_layers([layer for layer, _ in work], config, saving)
        figures = cycles, milliseconds, sram, bound.name, bound.cycles, bound.advice, saving
        costs.append(ModuleCost(module, [operator], source, *figures))
    return costs


def fallbacks(refusals: Iterable[tuple[Origin, Refusal]]) -> list[Fallback]:
    """Returns one entry for each operator, source line and reason, with the advice for its code."""
    counted = Counter((o.operator, o.module, o.source, refusal) for o, refusal in refusals)
    return [
        Fallback(operator, module, source, count, text, _ADVICE[code], code.value)
        for (operator, module, source, (code, text)), count in counted.items()
    ]
