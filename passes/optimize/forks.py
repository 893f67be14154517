"""Lets all the readers of a value see it in one shape, since Vela copies it for any other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from torch_ethosu.passes.ir import Graph, Layout, Shape, Value, build, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.kinds import is_per_channel, is_unary, is_widening
from torch_ethosu.passes.optimize.rewrite import substitute
from torch_ethosu.passes.optimize.shuffle import shuffle_of

Readers = Mapping[Value, Sequence[Value | None]]
_LANES = 8


def _operand_shape(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """The shape in which an operand broadcasts to ``new`` as it did to ``old``."""
    spans = [(math.prod(old[axis:]), size == 1) for axis, size in enumerate(operand) if old[axis] > 1]
    runs = [next(run) for _, run in itertools.groupby(spans, lambda span: span[1])]
    ends = [math.prod(new[axis:]) for axis in range(len(new))]
    if not all(end in ends for end, _ in runs):
        return None
    repeats = [next((r for top, r in reversed(runs) if top >= end), False) for end in ends]
    return tuple(1 if repeated else size for repeated, size in zip(repeats, new, strict=True))


def _views(value: Value, readers: Readers) -> list[tuple[Shape, Value | None]]:
    """Each operation that reads the value, with the shape in which it does."""
    found = []
    for reader in readers[value]:
        found += _views(reader, readers) if reader and reader.op is ops.RESHAPE else [(value.shape, reader)]
    return found


def _operations(reader: Value | None, readers: Readers) -> list[Value] | None:
    """The elementwise operators that a reader is, or is the input stage of."""
    if reader is None or reader.op.layout is not Layout.ANY or is_per_channel(reader):
        return None
    found = readers[reader] if is_widening(reader) else [reader]
    return [each for each in found if each] if all(each and each.op.layout is Layout.ANY for each in found) else None


def one_shape_for_all_readers(graph: Graph, _: Target) -> Graph:
    readers, plans = graph.readers(), {}
    for value in readers:
        views = _views(value, readers) if value.op not in (ops.RESHAPE, ops.CONST) else []
        rigid = {shape for shape, reader in views if reader and _operations(reader, readers) is None}
        if len(rigid) != 1 or len(new := rigid.pop()) > 4 or math.prod(new[:-3]) > 1:
            continue
        movable = [v for shape, reader in views if shape != new for v in _operations(reader, readers) or ()]
        fits = all(
            v.size == value.size and v not in plans and new[-1] >= min(_LANES, *v.shape[-1:], _LANES)
            and all(_operand_shape(x.shape, v.shape, new) for x in v.inputs)
            for v in movable
        ) if new else False
        plans |= dict.fromkeys(movable, new) if fits else {}

    def viewed(x: Value, shape: Shape | None) -> Value:
        assert shape is not None
        staged = is_widening(x) and is_unary(x)
        return x.rebuilt(build.reshape(x.inputs[0], shape)) if staged else build.reshape(x, shape)

    def reshaped(old: Value, new: Value) -> Value:
        if old not in plans:
            return new
        operands = [viewed(x, _operand_shape(x.shape, old.shape, plans[old])) for x in new.inputs]
        return build.reshape(new.rebuilt(*operands), old.shape)

    return substitute(graph, reshaped)


def expose_transposed_operands(graph: Graph, _: Target) -> Graph:
    """Vela transposes a MATMUL's second operand, and cancels that only against one right before."""

    def exposed(_: Value, v: Value) -> Value:
        if v.op is not ops.MATMUL:
            return v
        source, shuffle, _chain = shuffle_of(v.inputs[1])
        swapped = shuffle.transposed((0, 2, 1))
        if swapped is None or shuffle.is_reshape:
            return v
        return v.rebuilt(v.inputs[0], ops.TRANSPOSE(swapped.apply(source), perm=(0, 2, 1)))

    return substitute(graph, exposed)
