"""Marks the linear layers whose weights are also read elsewhere, so that they are stored once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import QUANTIZE, aten
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.legalize.registry import FEWEST_ROWS, IS_TIED

#: The position of the weights among each operator's arguments.
_WEIGHTS = {aten.linear.default: 1, aten.addmm.default: 2}
_SAMPLE = 256  # weights, which are enough to tell two layers apart


def _layers(program: ExportedProgram) -> Iterator[tuple[Node, Tensor]]:
    """Yields each linear layer that has a fixed shape, with its weights as they are stored."""
    constants = constants_of(program)
    for node in (x for x in program.graph.nodes if x.target in _WEIGHTS):
        source = nodes.arguments(node)[_WEIGHTS[node.target]]
        while source.all_input_nodes:
            source = source.all_input_nodes[0]
        is_static = all(isinstance(size, int) for size in node.meta["val"].shape)
        if is_static and (weights := constants(source)) is not None:
            yield node, weights


def mark_fewest_rows(programs: Collection[ExportedProgram]) -> None:
    """Records on each linear layer the fewest rows for which any of these methods runs it.

    Each method then lowers it as the others do, so that they can share its weights.
    """
    layers: dict[Hashable, list[Node]] = defaultdict(list)
    for program in programs if len(programs) > 1 else ():
        for node, weights in _layers(program):
            layers[weights.shape, tuple(weights.flatten()[:_SAMPLE].tolist())].append(node)
    for calls in layers.values():
        fewest = min(math.prod(node.meta["val"].shape[:-1]) for node in calls)
        for node in calls:
            node.meta[FEWEST_ROWS] = fewest


def _symmetric_tables(program: ExportedProgram) -> Iterator[tuple[Tensor, float]]:
    """Yields the table and the scale of each embedding that gives int8 with no zero point."""
    constants = constants_of(program)
    for node in program.graph.find_nodes(op="call_function", target=aten.embedding.default):
        table = constants(node.all_input_nodes[0])
        for user in (x for x in node.users if nodes.operator_of(x) is QUANTIZE):
            _, scale, zero_point, _, _, dtype = nodes.arguments(user)
            if table is not None and dtype is torch.int8 and not zero_point:
                yield table, scale


def mark_tied_layers(programs: Collection[ExportedProgram]) -> None:
    """Marks each linear layer whose int8 weights are the quantized table of an embedding."""
    for program in programs:
        for table, scale in _symmetric_tables(program):
            for node, weights in _layers(program):
                is_alike = node.target is aten.linear.default and weights.shape == table.shape
                if is_alike and torch.equal((table / scale).round_().to(torch.int8), weights):
                    node.meta[IS_TIED] = True
