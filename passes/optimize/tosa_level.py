"""Keeps plain TOSA within level 8K, which other consumers may require. Vela does not."""

from __future__ import annotations

from collections.abc import Iterator

from torch_ethosu.passes.ir import Graph, Value, build, ops
from torch_ethosu.passes.ir import target as limits
from torch_ethosu.passes.optimize.rewrite import substitute

_CONVOLUTIONS = (ops.CONV2D, ops.CONV3D, ops.DEPTHWISE_CONV2D, ops.TRANSPOSE_CONV2D)


def _subgraphs(v: Value) -> dict[str, Graph]:
    return {key: item for key, item in v.attrs.items() if isinstance(item, Graph)}


def split_long_concats(graph: Graph) -> Graph:
    """Rewrites each concat of more than 64 tensors as a concat of shorter ones.

    concat(x0, ..., x69) -> concat(concat(x0, ..., x63), concat(x64, ..., x69))
    """
    most = limits.LEVEL_8K_MAX_TENSOR_LIST

    def split(_: Value, v: Value) -> Value:
        if subgraphs := _subgraphs(v):
            return v.rebuilt(**{key: split_long_concats(each) for key, each in subgraphs.items()})
        while v.op is ops.CONCAT and len(v.inputs) > most:
            groups = [v.inputs[start : start + most] for start in range(0, len(v.inputs), most)]
            v = build.concat([build.concat(group, v.axis) for group in groups], v.axis)
        return v

    return substitute(graph, split)


def _measures(v: Value, depth: int) -> Iterator[tuple[str, float, int]]:
    """Yields each quantity of an operator that the level bounds: its name, value and limit."""
    yield "rank", v.rank, limits.MAX_RANK
    yield "size in bytes", v.size * v.dtype.numpy.itemsize, limits.LEVEL_8K_MAX_TENSOR_BYTES
    yield "number of operands", len(v.inputs), limits.LEVEL_8K_MAX_TENSOR_LIST
    if _subgraphs(v):
        yield "number of results", len(ops.result_types(v)), limits.LEVEL_8K_MAX_TENSOR_LIST
        yield "nesting depth", depth + 1, limits.LEVEL_8K_MAX_NESTING
    if v.op is ops.RESIZE:
        factor = max(v.scale[0] / v.scale[1], v.scale[2] / v.scale[3])
        yield "scale factor", factor, limits.LEVEL_8K_MAX_SCALE
    if v.op in (*_CONVOLUTIONS, ops.AVG_POOL2D, ops.MAX_POOL2D):
        if v.op in _CONVOLUTIONS:
            weights = v.inputs[1].shape
            kernel = weights[:2] if v.op is ops.DEPTHWISE_CONV2D else weights[1:-1]
        else:
            kernel = v.kernel
        dilation = v.attrs.get("dilation", (1,) * len(kernel))
        extent = max(taps * gap for taps, gap in zip(kernel, dilation, strict=True))
        yield "kernel size", extent, limits.LEVEL_8K_MAX_KERNEL
        yield "padding", max(v.pad), limits.LEVEL_8K_MAX_KERNEL
        yield "stride", max(v.stride), limits.LEVEL_8K_MAX_STRIDE


def level_8k_violations(graph: Graph, depth: int = 0) -> list[str]:
    """Returns a sentence for each limit of level 8K that an operator exceeds."""
    found = []
    for v in graph.values():
        for name, measure, limit in _measures(v, depth):
            if measure > limit:
                where = f" of {v.origin}" if v.origin else ""
                found.append(
                    f"in the {v.op.name}{where}, the {name} is {measure:,}, over {limit:,}"
                )
        for subgraph in _subgraphs(v).values():
            found += level_8k_violations(subgraph, depth + 1)
    return found
