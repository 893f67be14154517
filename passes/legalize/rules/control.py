"""Loops whose length depends on the data. ``canonicalize/while_loops.py`` prepares them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_ethosu.passes.ir import DType, Graph, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.support import check_supported
from torch_ethosu.passes.legalize.qparams import INTEGER_QPARAMS, QParams
from torch_ethosu.passes.legalize.registry import Context, Subgraph, limits, lowers
from torch_ethosu.passes.legalize.tensors import Const, Quantized, Real, joint_bounds


def _loop_value(x: Real, qparams: QParams) -> Value:
    """Returns ``x`` as an operand or result of a loop, where a scalar has rank 1."""
    return build.reshape(x.to(qparams), x.shape or (1,))


def _loop_input(x: Real, qparams: QParams) -> tuple[Value, Real]:
    """Returns a new input of a loop's body or condition, and the tensor that it stands for."""
    loop_input = ops.INPUT(shape=x.shape or (1,), dtype=qparams.dtype)
    return loop_input, Quantized(build.reshape(loop_input, x.shape), qparams)


def _carried_qparams(first: Real, later: Real) -> QParams:
    """Returns the qparams of a float tensor that the loop carries.

    They are those of the body's result if the first value fits them, since any others cost a
    rounding in each iteration.
    """
    qparams, (low, high) = later.calibrated_qparams, first.bounds
    if qparams and qparams.bounds[0] <= low and high <= qparams.bounds[1]:
        return qparams
    return QParams.covering(joint_bounds(first, later), DType.INT16)


@lowers(torch.ops.higher_order.while_loop)
def while_loop(
    context: Context,
    test: Subgraph,
    body: Subgraph,
    carried: Sequence[Real],
    others: Sequence[Real],
) -> list[Real]:
    """Lowers a loop to WHILE_LOOP. Run-time tensors that it only reads are carried unchanged."""
    if not context.target.has_control_flow:
        raise Unsupported(
            Reason.NEEDS_U85, "only the Ethos-U85 runs a loop whose length depends on the data"
        )
    loop_qparams = [
        INTEGER_QPARAMS.get(dtype)
        or x.calibrated_qparams
        or QParams.covering(x.bounds, DType.INT16)
        for x, dtype in zip([*carried, *others], body.types, strict=True)
    ]
    varying = [
        index
        for index, x in enumerate([*carried, *others])
        if index < len(carried) or not isinstance(x, Const)
    ]

    def lowered(subgraph: Subgraph) -> tuple[tuple[Value, ...], list[Real]]:
        operands, inputs = [*carried, *others], []
        for index in varying:
            loop_input, operands[index] = _loop_input(operands[index], loop_qparams[index])
            inputs.append(loop_input)
        return tuple(inputs), subgraph.lower(operands)

    for index, later in enumerate(lowered(body)[1]):  # a dry run, for the qparams of its results
        if body.types[index].is_floating_point:
            loop_qparams[index] = _carried_qparams(carried[index], later)

    inputs, results = lowered(body)
    body_graph = Graph(inputs, (*map(_loop_value, results, loop_qparams), *inputs[len(results) :]))
    inputs, (flag,) = lowered(test)
    again = build.binary(ops.GREATER, _loop_value(flag, INTEGER_QPARAMS[torch.int32]), 0)
    check_supported(body_graph.values(), context.target)
    first = [_loop_value([*carried, *others][index], loop_qparams[index]) for index in varying]
    loop = ops.WHILE_LOOP(*first, test=Graph(inputs, (again,)), body=body_graph)
    return [
        Quantized(build.reshape(ops.RESULT(loop, index=index), x.shape), loop_qparams[index])
        for index, x in enumerate(carried)
    ]


limits("only if it can be unrolled", torch.ops.higher_order.while_loop, only_u55=True)
