"""Finds the 8-bit tensors that can have 16 bits, and switches them between the two.

That only changes the arguments of quantize and dequantize nodes, so nothing is calibrated again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.legalize.qparams import int16_scale
from torch_ethosu.passes.legalize.registry import Role, role_of
from torch_ethosu.quantizer.algorithms.converted import (
    Converted,
    QArgs,
    activations,
    nearest_quantizers,
    qparams_of,
    set_qparams,
    varying_nodes,
)
from torch_ethosu.quantizer.algorithms.sensitivity import origin_of_tensor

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
        writer = group_of.get(value.all_input_nodes[0]) if value.target is DEQUANTIZE else None
        if writer is None:
            continue
        reads = [node for node in shared if node.target == buffer.target] or [buffer]
        tied = [q for node in reads for q in node.users]
        tied.append(first_writer.setdefault(buffer.target, value.all_input_nodes[0]))
        for reader in [group_of[q] for q in tied if q in group_of]:
            writer.qparams |= reader.qparams
            group_of |= dict.fromkeys(reader.qparams, writer)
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
