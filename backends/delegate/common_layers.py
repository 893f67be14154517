"""Has each method lower a linear layer as the others do, so that they can share its weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable

from torch.export import ExportedProgram
from torch.fx import Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.legalize.registry import FEWEST_ROWS

#: The position of the weights among each operator's arguments.
_WEIGHTS = {aten.linear.default: 1, aten.addmm.default: 2}
_SAMPLE = 256  # weights, which are enough to tell two layers apart


def mark_fewest_rows(programs: Collection[ExportedProgram]) -> None:
    """Records on each linear layer the fewest rows for which any of these methods runs it."""
    layers: dict[Hashable, list[Node]] = defaultdict(list)
    for program in programs if len(programs) > 1 else ():
        constants = constants_of(program)
        for node in (x for x in program.graph.nodes if x.target in _WEIGHTS):
            source = nodes.arguments(node)[_WEIGHTS[node.target]]
            while source.all_input_nodes:
                source = source.all_input_nodes[0]
            is_static = all(isinstance(size, int) for size in node.meta["val"].shape)
            if is_static and (weights := constants(source)) is not None:
                layers[weights.shape, tuple(weights.flatten()[:_SAMPLE].tolist())].append(node)
    for calls in layers.values():
        fewest = min(math.prod(node.meta["val"].shape[:-1]) for node in calls)
        for node in calls:
            node.meta[FEWEST_ROWS] = fewest
