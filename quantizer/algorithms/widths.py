"""Finds the 8-bit tensors that can have 16 bits, and switches them between the two.

That only changes the arguments of quantize and dequantize nodes, so nothing is calibrated again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from torch_ethosu.passes.fx import methods, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.legalize.qparams import int16_scale
from torch_ethosu.passes.legalize.registry import Role, role_of
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    QArgs,
    activations,
    float_value,
    has_weights,
    nearest_quantizers,
    qparams_of,
    set_qparams,
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.sensitivity import origin_of_tensor
from torch_ethosu.quantizer.calibrate import unquantized

_UNARY_ROLES = (Role.DATA_MOVEMENT, Role.POINTWISE, Role.CLAMP)
#: A 16-bit range is this many times what calibration saw, as it can spare a bit.
_HEADROOM = 2


def _wide(model: Converted, quantize: Node) -> QArgs:
    """Returns the int16 arguments for an 8-bit quantize node. Values that were exact stay so."""
    scale, zero_point, low, high, _ = qparams_of(quantize)
    reach = max(zero_point - low, high - zero_point)
    if model.has_plain_range(quantize):
        observer = model.observers[quantize]
        seen = max(-float(observer.min_val), float(observer.max_val))
        reach = max(reach, round(_HEADROOM * seen / scale))
    return int16_scale(scale, reach), 0, -32767, 32767, torch.int16


@dataclass(eq=False)
class WidthGroup:
    """The tensors that are widened together.

    They are an operator's result and the unary functions of it, since a lookup table's input and
    output must have the same width.
    """

    #: For each quantize node, its arguments in 8 bits and in 16.
    qparams: dict[Node, tuple[QArgs, QArgs]] = field(default_factory=dict)

    def set_width(self, wide: bool) -> None:
        """Sets the group's quantize and dequantize nodes to 16 bits, or back to 8."""
        for quantize, both in self.qparams.items():
            set_qparams(quantize, both[wide])

    @property
    def origin(self) -> Origin:
        """The operator that computes the group's first tensor."""
        first = next(iter(self.qparams))
        return next(
            filter(None, map(origin_of_tensor, self.qparams)), Origin(first.name, first.name)
        )


def _merge(group_of: dict[Node, WidthGroup], quantizers: Sequence[Node]) -> None:
    """Makes the groups of these quantize nodes one. Nodes without a group are skipped."""
    groups = [group_of[q] for q in quantizers if q in group_of]
    for other in groups[1:]:
        groups[0].qparams |= other.qparams
        group_of |= dict.fromkeys(other.qparams, groups[0])


def _inputs_of_shared_layers(model: Converted, varying: set[Node]) -> list[list[Node]]:
    """Returns, for each set of weights that several methods use, its calls' quantized inputs."""
    if not methods.names_in(model.graph):
        return []
    owners, calls = methods.owners(model.graph), defaultdict[object, list[Node]](list)
    for node in (node for node in model.graph.nodes if node in varying and has_weights(node)):
        stored = [unquantized(x) for x in node.all_input_nodes if x not in varying]
        for weight in (float_value(x) for x in stored if x.op == "get_attr"):
            if weight.dim() > 1 and weight.numel():  # its first and last rows tell it from others
                calls[weight.shape, float(weight[0].sum()), float(weight[-1].sum())].append(node)
    shared = [each for each in calls.values() if len({owners[node] for node in each}) > 1]
    return [
        [q for node in each for q in nearest_quantizers(node, varying, downstream=False)[0]]
        for each in shared
    ]


def find_width_groups(model: Converted) -> dict[Node, WidthGroup]:
    """Maps each 8-bit quantize node that can be widened to its group."""
    varying, group_of = varying_nodes(model.module), dict[Node, WidthGroup]()
    for q in activations(model.module):
        if qparams_of(q)[-1].itemsize > 1 or any(user.target is not DEQUANTIZE for user in q.users):
            continue
        before, between = nearest_quantizers(q, varying, downstream=False)
        follows = len(before) == 1 and all(role_of(n) in _UNARY_ROLES for n in between)
        group_of[q] = (group_of.get(before[0]) if follows else None) or WidthGroup()
        group_of[q].qparams[q] = qparams_of(q), _wide(model, q)
    # A buffer is stored with one scale, so its readers and its writer are widened together.
    shared, first_writer = state.shared_reads(model.graph), dict[object, Node]()
    for write in state.writes(model.graph):
        buffer, value = state.destination_of(write), state.value_of(write)
        if value.target is not DEQUANTIZE or value.all_input_nodes[0] not in group_of:
            continue
        reads = [node for node in shared if node.target == buffer.target] or [buffer]
        tied = [q for node in reads for q in node.users]
        tied.append(first_writer.setdefault(buffer.target, value.all_input_nodes[0]))
        _merge(group_of, [value.all_input_nodes[0], *tied])
    # Methods can share a layer's encoded weights only if its input has one width in all of them.
    for inputs in _inputs_of_shared_layers(model, varying):
        _merge(group_of, inputs)
    return group_of


def by_group(
    group_of: Mapping[Node, WidthGroup], amounts: Mapping[Node, float]
) -> dict[WidthGroup, float]:
    """Adds up an amount for each quantize node to one for each group."""
    totals = dict.fromkeys(group_of.values(), 0.0)
    for q, amount in amounts.items():
        if q in group_of:
            totals[group_of[q]] += amount
    return totals
