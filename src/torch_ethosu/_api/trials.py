"""Builds the programs that a quantization algorithm measures on its way to a result."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._api.execute import RealMethods
from torch_ethosu._api.samples import Sample
from torch_ethosu._report.costs import layers_with_origins
from torch_ethosu.backends.compile_spec import settings_of, with_settings
from torch_ethosu.backends.compiler.sram_search import SramLimitError
from torch_ethosu.backends.delegate.build import Build, Options, build_quietly, exported_methods
from torch_ethosu.backends.delegate.outline import writes_as_outputs
from torch_ethosu.backends.delegate.planner import Planner
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.legalize.registry import Role, role_of

#: These run in 16 bits wherever they run in 8, as do unary functions and norms.
_RUN_IN_16_BITS = {
    *(aten.linear.default, aten.conv1d.default, aten.conv2d.default, aten.permute.default),
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.reshape.default, aten.view.default),
    *(aten.flatten.using_ints, aten.slice.Tensor, aten.select.int, aten.dropout.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.clone.default),
    *(aten.detach.default, aten.cat.default, aten._softmax.default, state.WRITE),
}
#: The U85 has 16-bit forms of these too, which make up attention with a cache.
_RUN_IN_16_BITS_ON_U85 = {
    *(aten.bmm.default, aten.expand.default, aten.where.self, aten.index_put.default),
}


def flash_of(built: Build) -> int:
    """Returns the bytes of all delegates' weights and commands."""
    return sum(each.stream.flash for each in built.delegates if each.stream)


def on_cpu(module: GraphModule, options: Options, suspects: Collection[Node]) -> set[Node]:
    """Returns those of some operators that would run on the CPU, without running Vela."""

    target = settings_of(options.spec).target
    safe = _RUN_IN_16_BITS if target.is_u55 else _RUN_IN_16_BITS | _RUN_IN_16_BITS_ON_U85

    def is_safe(node: Node) -> bool:
        is_unary = role_of(node) is Role.POINTWISE and len(node.all_input_nodes) == 1
        return is_unary or node.target in safe or role_of(node) in (Role.CLAMP, Role.NORM)

    if all(map(is_safe, suspects)):
        return set()
    planner = Planner(target, options.keep_on_cpu)
    names: set[str] = set()
    for program in map(
        planner.prepare, exported_methods(module, options, keep_loops=True).values()
    ):
        with writes_as_outputs(program.graph):
            fallbacks = planner.plan(program.graph, constants_of(program)).fallbacks
        names.update(origin.node for origin, _ in fallbacks)
    return {node for node in suspects if node.name in names}


class TrialProgram:
    """A converted module, compiled as it is now. It implements ``goal.Program``."""

    def __init__(self, module: GraphModule, options: Options) -> None:
        settings, loose = settings_of(options.spec), options.for_trials(False)
        # Any flash_limit makes the backend save flash where it can, but a trial must not fail.
        spec = with_settings(loose.spec, flash_limit=settings.flash_limit and 2**32)
        candidates = [spec]
        if settings.flash_limit is not None and (settings.sram_limit or settings.sram_budget):
            # A schedule for less SRAM has more commands, which count as flash.
            limits = {"sram_limit": settings.sram_limit, "sram_budget": settings.sram_budget}
            candidates.insert(0, with_settings(spec, **limits))
        for spec in candidates:
            with contextlib.suppress(SramLimitError):
                self._built = build_quietly(module, replace(loose, spec=spec))
                break
        self.flash = flash_of(self._built)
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
        return list(map(RealMethods(self._built.pte), samples))
