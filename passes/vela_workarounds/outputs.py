"""Rewrites a graph's outputs into the only form that Vela both accepts and keeps."""

from __future__ import annotations

from torch_ethosu.passes.ir import DType, Graph, Value, build, coming_from, ops
from torch_ethosu.passes.vela_workarounds.fusion_model import copy, skip_views


def _computed(constant: Value, any_input: Value) -> Value:
    """Returns the constant plus zero times an input's element, which Vela cannot fold."""
    first = copy(build.narrow(build.reshape(any_input, (-1,)), 0, 0, 1))
    first = ops.CAST(first, dtype=DType.INT8) if first.dtype is DType.BOOL else first
    zero = build.binary(ops.MUL, build.widen(first), 0)
    total = build.binary(ops.ADD, build.const(constant.data.ravel(), DType.INT32), zero)
    if constant.dtype is DType.BOOL:
        return build.binary(ops.GREATER, total, 0)
    return build.rescale(total, constant.dtype)


def with_plain_outputs(graph: Graph) -> Graph:
    """Gives each output an operation of its own, and drops the reshapes after it.

    Vela refuses an output that is an input, a constant or another output. It may lose one that is
    reshaped, and the bytes are the same without the reshape.
    """
    seen, outputs = set(graph.inputs), []
    for output in map(skip_views, graph.outputs):
        with coming_from(output.origin):
            if output.op is ops.CONST and graph.inputs:
                output = _computed(output, graph.inputs[0])
            elif output in seen:
                output = copy(output)
        seen.add(output)
        outputs.append(output)
    return Graph(graph.inputs, tuple(outputs))


def with_own_results(subgraph: Graph) -> Graph:
    """Applies ``with_plain_outputs`` to a loop's body or a branch, but keeps its shapes."""
    pairs = zip(with_plain_outputs(subgraph).outputs, subgraph.outputs, strict=True)
    return Graph(subgraph.inputs, tuple(build.reshape(new, old.shape) for new, old in pairs))
