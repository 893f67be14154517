"""Loops whose length depends on the data. ``quantizer/loops.py`` gives them their form."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_ethosu.passes.ir import DType, Graph, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.qparams import INTEGER_QPARAMS, QParams
from torch_ethosu.passes.legalize.registry import Context, Subgraph, limits, lowers
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, hull


def _codes(x: Real, qparams: QParams) -> Value:
    return build.reshape(x.to(qparams), x.shape or (1,))


def _port(x: Real, qparams: QParams) -> tuple[Value, Real]:
    port = ops.INPUT(shape=x.shape or (1,), dtype=qparams.dtype)
    return port, Quantized(build.reshape(port, x.shape), qparams)


def _holding(first: Real, later: Real) -> QParams:
    """The body's own grid, if the first value fits it: any other costs a rounding each time."""
    calibrated_qparams, (low, high) = later.calibrated_qparams, first.bounds
    if (
        calibrated_qparams
        and calibrated_qparams.bounds[0] <= low
        and high <= calibrated_qparams.bounds[1]
    ):
        return calibrated_qparams
    return QParams.covering(hull(first, later), DType.INT16)


@lowers(torch.ops.higher_order.while_loop)
def while_loop(
    b: Context, test: Subgraph, body: Subgraph, carried: Sequence[Real], others: Sequence[Real]
) -> list[Real]:
    if b.target.is_u55:
        raise Unsupported(
            Reason.ARGUMENTS, "only the Ethos-U85 runs a loop whose length depends on the data"
        )
    grids = [
        INTEGER_QPARAMS.get(dtype)
        or x.calibrated_qparams
        or QParams.covering(x.bounds, DType.INT16)
        for x, dtype in zip([*carried, *others], body.types, strict=True)
    ]
    varying = [
        at
        for at, x in enumerate([*carried, *others])
        if at < len(carried) or not isinstance(x, Const)
    ]

    def lowered(region: Subgraph) -> tuple[tuple[Value, ...], list[Real]]:
        operands, ports = [*carried, *others], []
        for at in varying:
            port, operands[at] = _port(operands[at], grids[at])
            ports.append(port)
        return tuple(ports), region.lower(operands)

    for at, later in enumerate(lowered(body)[1]):  # a dry run, for the grids of its results
        if body.types[at].is_floating_point:
            grids[at] = _holding(carried[at], later)

    ports, results = lowered(body)
    step = Graph(ports, (*map(_codes, results, grids), *ports[len(results) :]))
    ports, (flag,) = lowered(test)
    again = build.binary(ops.GREATER, _codes(flag, INTEGER_QPARAMS[torch.int32]), 0)
    b.target.check(step.values())
    first = [_codes([*carried, *others][at], grids[at]) for at in varying]
    loop = ops.WHILE_LOOP(*first, test=Graph(ports, (again,)), body=step)
    return [
        Quantized(build.reshape(ops.RESULT(loop, index=at), x.shape), grids[at])
        for at, x in enumerate(carried)
    ]


limits("only if it can be unrolled", torch.ops.higher_order.while_loop, only_u55=True)
