"""Lets all the readers of a value see it in one shape, since Vela copies it for any other."""

from __future__ import annotations

import itertools
import math

from torch_ethosu.passes.ir import Graph, Layout, Shape, Value, build, ops
from torch_ethosu.passes.ir.target import MICROBLOCK_CHANNELS, Target
from torch_ethosu.passes.optimize.predicates import (
    is_per_channel,
    is_unary,
    is_widening,
    reshape_operand,
)
from torch_ethosu.passes.optimize.rewrite import Readers, substitute
from torch_ethosu.passes.optimize.shuffle import shuffle_of

_TINY = 64  # elements, up to which the number of channels does not matter


def _operand_shape(operand: Shape, old: Shape, new: Shape) -> Shape | None:
    """Returns the shape in which an operand broadcasts to ``new`` as it did to ``old``.

    Returns None if there is no such shape.
    """
    spans = [
        (math.prod(old[axis:]), size == 1) for axis, size in enumerate(operand) if old[axis] > 1
    ]
    runs = [next(run) for _, run in itertools.groupby(spans, lambda span: span[1])]
    ends = [math.prod(new[axis:]) for axis in range(len(new))]
    if not all(end in ends for end, _ in runs):
        return None
    repeats = [next((r for top, r in reversed(runs) if top >= end), False) for end in ends]
    return tuple(1 if repeated else size for repeated, size in zip(repeats, new, strict=True))


def _views(value: Value, readers: Readers) -> list[tuple[Shape, Value]]:
    """Returns each operation that reads the value, with the shape in which it reads it."""
    found = []
    for reader in filter(None, readers[value]):
        if reader.op is ops.RESHAPE:
            found += _views(reader, readers)
        else:
            staged = is_widening(reader) and is_unary(reader)
            found += [
                (value.shape, each) for each in (readers[reader] if staged else [reader]) if each
            ]
    return found


def _can_take(v: Value, shape: Shape) -> bool:
    """Returns whether the operation can run in this shape, and no slower."""
    if v.op is ops.REDUCE_SUM:
        return v.axis == v.rank - 1 and shape[-1:] == v.inputs[0].shape[-1:]
    if v.op.layout is not Layout.ANY or is_per_channel(v) or v.size != math.prod(shape):
        return False
    enough_channels = v.size <= _TINY or shape[-1] >= min(MICROBLOCK_CHANNELS, v.shape[-1])
    return enough_channels and all(_operand_shape(x.shape, v.shape, shape) for x in v.inputs)


def _with_rank_4(_: Value, v: Value) -> Value:
    extra = 4 - v.rank
    if extra <= 0 or (v.op.layout is Layout.FIXED and v.op is not ops.TRANSPOSE):
        return v
    fillers = {"start": 0, "before": 0, "after": 0, "shape": 1, "multiples": 1}
    changes: dict[str, object] = {
        k: (n,) * extra + v.attrs[k] for k, n in fillers.items() if k in v.attrs
    }
    if "axis" in v.attrs:
        changes["axis"] = v.axis + extra
    if "perm" in v.attrs:
        changes["perm"] = (*range(extra), *(a + extra for a in v.perm))
    return build.reshape(v.rebuilt(*(build.with_rank(x, 4) for x in v.inputs), **changes), v.shape)


def give_rank_4(graph: Graph, _: Target) -> Graph:
    """Gives operators of lower rank leading axes of size one.

        add(a: [8, 16], b) -> reshape(add(reshape(a, [1, 1, 8, 16]), ...))

    To Vela, even a leading one makes another shape.
    """
    return substitute(graph, _with_rank_4)


def one_shape_for_all_readers(graph: Graph, _: Target) -> Graph:
    """Runs a value's elementwise readers in the shape that another one needs.

    conv(x), add(reshape(x), y) -> conv(x), reshape(add(x, reshape(y)))
    """
    readers = graph.readers()
    plans: dict[Value, Shape] = {}
    for value in readers:
        views = _views(value, readers) if value.op not in (ops.RESHAPE, ops.CONST) else []
        for new in dict.fromkeys(
            shape for shape, _ in views if 0 < len(shape) <= 4 and math.prod(shape[:-3]) == 1
        ):
            others = [v for shape, v in views if shape != new]
            if all(v not in plans and _can_take(v, new) for v in others):
                plans |= dict.fromkeys(others, new)
                break

    def reshaped(old: Value, new: Value) -> Value:
        if old not in plans:
            return new
        if old.op is ops.REDUCE_SUM:
            return build.reshape(
                new.rebuilt(reshape_operand(new.inputs[0], plans[old]), axis=len(plans[old]) - 1),
                old.shape,
            )
        operands = [
            reshape_operand(x, _operand_shape(x.shape, old.shape, plans[old]) or ())
            for x in new.inputs
        ]
        return build.reshape(new.rebuilt(*operands), old.shape)

    return substitute(graph, reshaped)


def expose_transposed_operands(graph: Graph, _: Target) -> Graph:
    """Ends the second operand of each MATMUL in a transpose of its last axes.

        matmul(a, shuffle(b)) -> matmul(a, transpose(other_shuffle(b)))

    Vela transposes that operand itself, and cancels this only against a transpose right before it.
    """

    def exposed(_: Value, v: Value) -> Value:
        if v.op is not ops.MATMUL:
            return v
        source, shuffle, _chain = shuffle_of(v.inputs[1])
        swapped = shuffle.transposed((0, 2, 1))
        if swapped is None or source.attrs.get("pinned"):
            return v
        again = ops.TRANSPOSE(
            build.with_rank(swapped.apply(source), 4), perm=(0, 1, 3, 2), pinned=True
        )
        return v.rebuilt(v.inputs[0], build.reshape(again, v.inputs[1].shape))

    return substitute(graph, exposed)
