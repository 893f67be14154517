"""Reshapes elementwise subgraphs so that each operator is one NPU operation on whole bricks."""

from __future__ import annotations

import itertools
import math

from torch_ethosu.passes.ir import Graph, Layout, Shape, Value, build, ops
from torch_ethosu.passes.ir.target import BRICK_CHANNELS, MAX_AXIS, MICROBLOCK_CHANNELS, Target
from torch_ethosu.passes.optimize.fit_reductions import largest_divisor
from torch_ethosu.passes.optimize.layout import layout_free_values
from torch_ethosu.passes.optimize.predicates import is_widening, reshape_operand
from torch_ethosu.passes.optimize.rewrite import connected, substitute

_WORTH_RESHAPING = 128  # elements


def _split(length: int, last: bool) -> list[int]:
    """Returns the axes into which a merged axis is split so that none is too long.

    If it is the last axis, its last part is one brick where possible.
    """
    if last and length > 4 * BRICK_CHANNELS and length % BRICK_CHANNELS == 0:
        return [*_split(length // BRICK_CHANNELS, False), BRICK_CHANNELS]
    inner = largest_divisor(length, 4096) if length > MAX_AXIS else length
    return [length // inner, inner] if 1 < inner < length else [length]


def _is_awkward(shape: Shape) -> bool:
    """Returns whether a shape is a scalar, or has a batch, too few channels or a long axis."""
    batched = len(shape) > 4 or math.prod(shape[:-3]) > 1
    few_channels = shape[-1:] < (MICROBLOCK_CHANNELS,) and math.prod(shape) >= _WORTH_RESHAPING
    return batched or few_channels or not shape or max(shape) > MAX_AXIS


def _better_shapes(members: list[Value]) -> dict[Shape, Shape] | None:
    """Returns the new shape for each shape in a component, or None to leave it.

    Neighbouring axes are merged if every tensor broadcasts them alike.
    """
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
    """Reshapes each connected group of elementwise operators that has an awkward shape.

    add(a: [8, 64, 2], b) -> reshape(add(reshape(a, [64, 16]), reshape(b, [64, 16])))
    """
    readers = graph.readers()

    def is_member(v: Value) -> bool:
        """Leaves out widenings, which follow their readers, and the RESCALE of a sum."""
        staged = is_widening(v) or (v.op is ops.RESCALE and v.inputs[0].op is ops.REDUCE_SUM)
        return v.op.layout is Layout.ANY and not staged

    components = connected(dict.fromkeys(filter(is_member, layout_free_values(readers))))
    plans = {
        v: plan
        for component in components
        if (plan := _better_shapes(component))
        for v in component
    }

    def reshaped(old: Value, new: Value) -> Value:
        if old not in plans:
            return new
        operands = [reshape_operand(x, plans[old][x.shape]) for x in new.inputs]
        return build.reshape(new.rebuilt(*operands), old.shape)

    return substitute(graph, reshaped)
