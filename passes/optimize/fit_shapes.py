"""Gives elementwise regions a shape that the NPU runs as one operation with its lanes full."""

from __future__ import annotations

import itertools
import math

from torch_ethosu.passes.ir import Graph, Layout, Shape, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS, Target
from torch_ethosu.passes.optimize.fit_reductions import largest_divisor
from torch_ethosu.passes.optimize.layout import free_values
from torch_ethosu.passes.optimize.rewrite import connected, substitute

_LANES = 16
_WORTH_RESHAPING = 128  # elements


def _split(length: int, last: bool) -> list[int]:
    """A merged axis as axes that are short enough, the last a whole number of lanes if possible."""
    if last and length > 4 * _LANES and length % _LANES == 0:
        return [*_split(length // _LANES, False), _LANES]
    inner = largest_divisor(length, 4096) if length > MAX_AXIS else length
    return [length // inner, inner] if 1 < inner < length else [length]


def _better_shapes(members: list[Value]) -> dict[Shape, Shape] | None:
    """The new shape for each old one: axes that every tensor broadcasts alike are merged."""
    shapes = list({x.shape for v in members for x in (v, *v.inputs)})
    full = tuple(map(max, zip(*shapes, strict=True)))
    batched, idle = (
        math.prod(full[:-3]) > 1,
        full[-1:] < (_LANES // 2,) and math.prod(full) >= _WORTH_RESHAPING,
    )
    if full and not (batched or idle or len(full) > 4 or max(full) > MAX_AXIS):
        return None
    axes = [axis for axis, size in enumerate(full) if size > 1]
    runs = [
        list(run)
        for _, run in itertools.groupby(axes, lambda axis: [shape[axis] > 1 for shape in shapes])
    ]
    lengths = [math.prod(full[axis] for axis in run) for run in runs]
    sizes = [
        _split(n, n_runs == len(runs) and len(runs) < 3) for n_runs, n in enumerate(lengths, 1)
    ]
    return {
        shape: tuple(
            n if shape[run[0]] > 1 else 1
            for run, each in zip(runs, sizes, strict=True)
            for n in each
        )
        or (1,)
        for shape in shapes
    }


def fit_shapes(graph: Graph, _: Target) -> Graph:
    readers = graph.readers()
    members = {
        value: None
        for value in free_values(readers)
        if value.op.layout is Layout.ANY
        and not any(r and r.op is ops.REDUCE_SUM for r in readers[value] if value.op is ops.RESCALE)
        and not (value.op is ops.RESCALE and value.inputs[0].op is ops.REDUCE_SUM)
    }
    plans = {
        v: plan for region in connected(members) if (plan := _better_shapes(region)) for v in region
    }

    def reshaped(old: Value, new: Value) -> Value:
        if old not in plans:
            return new
        operands = [build.reshape(x, plans[old][x.shape]) for x in new.inputs]
        return build.reshape(new.rebuilt(*operands), old.shape)

    return substitute(graph, reshaped)
