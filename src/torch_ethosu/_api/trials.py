"""Builds the programs that a quantization algorithm measures on its way to a result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.fx import GraphModule

from torch_ethosu._api.execute import RealProgram
from torch_ethosu._api.samples import Sample
from torch_ethosu._report.costs import layers_with_origins
from torch_ethosu.backends.delegate.build import Options, build_quietly


class TrialProgram:
    """A converted module, compiled as it is now. It implements ``mixed_precision.Program``."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        self._built = build_quietly(module, options.for_trials(False))
        self.target = options.spec.target
        self.cycles = self._built.cycles
        self.cpu_nodes = [origin.node for origin, _ in self._built.fallbacks]

    def cycles_by_node(self) -> Counter[str]:
        """Returns Vela's cycle estimate for each FX node, by the node's name."""
        cycles = Counter[str]()
        for layer, origin in layers_with_origins(self._built.delegates):
            cycles[origin.node] += layer.cycles
        return cycles

    def outputs(self, samples: Sequence[Sample]) -> list[list[Tensor]]:
        """Runs the samples in order on the emulator, and returns the outputs of each."""
        return RealProgram(self._built.pte).outputs(samples)
