"""Loops of known length. ``backends/delegate/loops.py`` makes them of long recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_ethosu.passes.fx import loops, nodes, recurrence
from torch_ethosu.passes.ir import ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import Imported, import_nodes
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import Context, lowers_pattern
from torch_ethosu.passes.legalize.tensors import Quantized, Real, constant


def _import_body(body: torch.fx.Graph, weights: Sequence[Real], target: Target) -> Imported:
    placeholders = body.find_nodes(op="placeholder")
    count = len(placeholders) - len(weights)
    inputs, outputs = placeholders[:count], nodes.results_of(body)
    if any(nodes.dtype_of(x) not in (torch.int8, torch.int16) for x in (*inputs, *outputs)):
        raise Unsupported(Reason.DATA_TYPE, "a loop takes only int8 and int16 tensors")
    tensors = (constant(x, "weights").tensor for x in weights)
    constants = dict(zip(placeholders[count:], tensors, strict=True))
    return import_nodes(list(body.nodes), inputs, outputs, constants.get, target)


@lowers_pattern(loops.LOOP)
def loop(
    context: Context,
    initial: Sequence[Real],
    sequences: Sequence[Real],
    weights: Sequence[Real],
    reverse: bool,
    key: int,
) -> list[Real]:
    """Lowers a loop to SCAN. Its body is lowered like a partition."""
    body = _import_body(loops.body_for(key), weights, context.target)
    context.bodies.append(body)
    operands = (
        x.to(QParams(v.dtype))
        for x, v in zip([*initial, *sequences], body.graph.inputs, strict=True)
    )
    scan = ops.SCAN(*operands, body=body.graph, carried=len(initial), reverse=reverse)
    results = (ops.RESULT(scan, index=index) for index in range(len(ops.result_types(scan))))
    return [Quantized(value, QParams(value.dtype)) for value in results]


@lowers_pattern(recurrence.STATES_BEFORE)
@lowers_pattern(recurrence.STATES_AFTER)
def states(*_: object) -> Real:
    """Has the quantizer observe the states around a step, which becomes a loop before lowering."""
    raise Unsupported(Reason.NO_RULE, "it only marks the step of a recurrent layer")
