"""Gives elementwise regions a shape that the NPU runs as one operation with its lanes full."""

from __future__ import annotations

import itertools
import math

from torch_ethosu.passes.ir import Graph, Layout, Shape, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS, Target
from torch_ethosu.passes.optimize.fit_reductions import largest_divisor
from torch_ethosu.passes.optimize.layout import layout_free_values
from torch_ethosu.passes.optimize.predicates import is_widening, reshape_operand
from torch_ethosu.passes.optimize.rewrite import connected, substitute

_LANES = 16
_WORTH_RESHAPING = 128  # elements


def _split(length: int, last: bool) -> list[int]:
    """A merged axis as axes that are short enough, the last a whole number of lanes if possible."""
    if last and length > 4 * _LANES and length % _LANES == 0:
        return [*_split(length // _LANES, False), _LANES]
    inner = largest_divisor(length, 4096) if length > MAX_AXIS else length
    return [length // inner, inner] if 1 < inner < length else [length]


def _is_awkward(shape: Shape) -> bool:
    batched = len(shape) > 4 or math.prod(shape[:-3]) > 1
    idle_lanes = shape[-1:] < (_LANES // 2,) and math.prod(shape) >= _WORTH_RESHAPING
    return batched or idle_lanes or not shape or max(shape) > MAX_AXIS


def _better_shapes(members: list[Value]) -> dict[Shape, Shape] | None:
    """The new shape for each old one: axes that every tensor broadcasts alike are merged."""
    shapes = list({x.shape for v in members for x in (v, *v.inputs)})
    along = list(zip(*shapes, strict=True))
    full = tuple(map(max, along))
    if not _is_awkward(full):
        return None
    # Results of different sizes can share an operand that broadcasts to both.
    kinds = [
        [size > 1 for size in sizes] if len({1, *sizes}) <= 2 else axis
        for axis, sizes in enumerate(along)
    ]
    axes = [axis for axis, size in enumerate(full) if size > 1]
    runs = [list(run) for _, run in itertools.groupby(axes, kinds.__getitem__)]

    def parts(shape: Shape, run: list[int]) -> list[int]:
        length = math.prod(shape[axis] for axis in run)
        if isinstance(kinds[run[0]], int):
            return [length]
        sizes = _split(math.prod(full[axis] for axis in run), run is runs[-1] and len(runs) < 3)
        return sizes if length > 1 else [1] * len(sizes)

    return {shape: tuple(n for run in runs for n in parts(shape, run)) or (1,) for shape in shapes}


def fit_shapes(graph: Graph, _: Target) -> Graph:
    readers = graph.readers()

    def is_member(v: Value) -> bool:
        """Input stages follow their readers, and the output stage of a sum stays with it."""
        staged = is_widening(v) or (v.op is ops.RESCALE and v.inputs[0].op is ops.REDUCE_SUM)
        return v.op.layout is Layout.ANY and not staged

    regions = connected(dict.fromkeys(filter(is_member, layout_free_values(readers))))
    plans = {v: plan for region in regions if (plan := _better_shapes(region)) for v in region}

    def reshaped(old: Value, new: Value) -> Value:
        if old not in plans:
            return new
        operands = [reshape_operand(x, plans[old][x.shape]) for x in new.inputs]
        return build.reshape(new.rebuilt(*operands), old.shape)

    return substitute(graph, reshaped)
