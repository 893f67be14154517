"""Unrolls each SCAN, once its body is optimized."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torch_ethosu.passes.ir import Graph, Shape, Value, build, coming_from, ops
from torch_ethosu.passes.ir.target import Target


def _with_inputs(v: Value, inputs: Sequence[Value]) -> Value:
    """Returns a value on other operands of the same types, which need no new type check."""
    if v.op is ops.RESHAPE:
        with coming_from(v.origin):
            return build.reshape(inputs[0], v.shape)
    return Value(v.op, tuple(inputs), v.attrs, v.shape, v.dtype, v.origin)


def _as_image(length: int, row: Shape) -> tuple[Shape, int]:
    """Returns the rank-4 shape of this many rows, and its axis of time.

    A batch of one has the shape that a linear layer gives and takes, which spares Vela a copy.
    """
    _, batch, width = row
    return ((1, 1, length, width), 2) if batch == 1 else ((1, length, batch, width), 1)


def _steps(scan: Value, operands: Sequence[Value]) -> list[list[Value]]:
    """Returns the body's results for each step, in the order in which the steps run."""
    body, length = scan.body, operands[-1].shape[0]
    carried, values, steps = list(operands[: scan.carried]), body.values(), []
    sequences = []
    for x, row in zip(operands[scan.carried :], body.inputs[scan.carried :], strict=True):
        shape, axis = _as_image(length, row.shape)
        sequences.append((build.reshape(x, shape), axis, row.shape))
    for time in range(length)[:: -1 if scan.reverse else 1]:
        rows = (build.reshape(build.narrow(x, axis, time, 1), row) for x, axis, row in sequences)
        copies = dict(zip(body.inputs, (*carried, *rows), strict=True))
        for v in values[len(copies) :]:
            copies[v] = _with_inputs(v, [copies[x] for x in v.inputs]) if v.inputs else v
        steps.append([copies[output] for output in body.outputs])
        carried = steps[-1][: scan.carried]
    return steps


def _stacked(rows: Sequence[Value], reverse: bool) -> Value:
    """Returns the rows, which are in the order of the steps, in the order of time.

    Vela starts on a concat's last operand. That must be the first step's row, or all steps would
    run before any row is copied. Vela's allocator is cubic in the tensors that are live together.
    """
    shape, axis = _as_image(1, rows[0].shape)
    # A row with no other reader would be written in place, and Vela would start on that instead.
    parts = [build.reshape(row, shape) for row in reversed(rows)]
    last_first = build.narrow(build.concat([parts[0], *parts], axis), axis, 1, len(rows))
    in_order = last_first if reverse else ops.REVERSE(last_first, axis=axis)
    return build.reshape(in_order, (len(rows), *rows[0].shape[1:]))


def _row_read_by(v: Value, stacks: dict[Value, list[Value]]) -> Value | None:
    """Returns the row that a slice takes from a SCAN's stack, if it takes exactly one."""
    source = v.inputs[0]
    while source.op is ops.RESHAPE:
        source = source.inputs[0]
    if not (rows := stacks.get(source)) or v.size != rows[0].size:
        return None
    corners = np.transpose([v.start, np.add(v.start, v.shape) - 1])
    first, last = np.ravel_multi_index(tuple(corners), v.inputs[0].shape)
    return rows[first // v.size] if first % v.size == 0 and last - first + 1 == v.size else None


def unroll_scans(graph: Graph, _: Target) -> Graph:
    """Replaces each SCAN by a copy of its body for each step. The copies share their constants.

    Before:  RESULT(SCAN(h, x, body=f))
    After:   concat(f(h, slice(x, 0)), f(f(h, slice(x, 0)), slice(x, 1)), ...)
    """
    values = graph.values()
    if not any(v.op is ops.SCAN for v in values):
        return graph
    done: dict[Value, Value] = {}
    steps: dict[Value, list[list[Value]]] = {}
    stacks: dict[Value, list[Value]] = {}  # the rows of each stack, in the order of time
    for v in values:
        with coming_from(v.origin):
            if v.op is ops.SCAN:
                steps[v] = _steps(v, [done[x] for x in v.inputs])
            elif v.op is ops.RESULT and (scan := v.inputs[0]) in steps:
                if v.index < scan.carried:
                    done[v] = steps[scan][-1][v.index]
                else:
                    rows = [step[v.index - scan.carried] for step in steps[scan]]
                    done[v], stacks[v] = (
                        _stacked(rows, scan.reverse),
                        rows[:: -1 if scan.reverse else 1],
                    )
            elif v.op is ops.SLICE and (row := _row_read_by(v, stacks)):
                done[v] = build.reshape(row, v.shape)
            else:
                done[v] = _with_inputs(v, [done[x] for x in v.inputs]) if v.inputs else v
    return Graph(graph.inputs, tuple(done[output] for output in graph.outputs))
