"""Keeps from Vela 5.2.0 the patterns that it miscompiles without a word.

``docs/vela-defects.md`` describes each. Most come from Vela folding a slice, a join or a rescale
into its neighbour and then rewriting that neighbour, so most cures put a plain copy between them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from torch_ethosu.passes.ir import DType, Graph, Layout, Op, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS, Target
from torch_ethosu.passes.optimize.kinds import (
    ACTIVATIONS,
    CONVOLUTIONS,
    JOINS,
    NARROW,
    WINDOWS,
    is_per_channel,
    is_widening,
)
from torch_ethosu.passes.optimize.rewrite import substitute

_EXTREMES = (ops.REDUCE_MAX, ops.REDUCE_MIN, ops.REDUCE_ANY, ops.REDUCE_ALL)
_ARITHMETIC = (ops.ADD, ops.SUB, ops.MUL, ops.MAXIMUM, ops.MINIMUM)
_CHAIN_LENGTH = 4


class Scene:
    """The graph as it was before the workaround, and the target."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.readers: Mapping[Value, Sequence[Value | None]] = graph.readers()
        self.u55 = target.is_u55

    def uses(self, v: Value) -> list[Value | None]:
        """Its readers, through reshapes, which Vela removes first. None is a graph output."""
        return [
            use
            for r in self.readers[v]
            for use in (self.uses(r) if r and r.op is ops.RESHAPE else [r])
        ]

    def is_fused(self, rescale: Value) -> bool:
        """Whether Vela makes a RESCALE the input or the output stage of a neighbour."""
        if is_widening(rescale):
            reader = self.uses(rescale)[0]
            return reader is not None and (
                reader.op is ops.REDUCE_SUM or self._is_one_operation(reader)
            )
        x = _source(rescale)
        if len(self.uses(x)) > 1:
            return False
        if x.op in (*CONVOLUTIONS, ops.MATMUL, ops.REDUCE_SUM) or (
            x.op is ops.TABLE and x.dtype is DType.INT32
        ):
            return True
        if x.op.layout is not Layout.ANY or x.dtype is not DType.INT32 or x.op is ops.RESCALE:
            return False
        if not self.u55 or (self._is_one_operation(x) and rescale.dtype in NARROW):
            return True
        return rescale.multiplier == (1 << 30,) and x.op in (ops.ADD, ops.SUB, ops.MUL)

    def _is_one_operation(self, v: Value) -> bool:
        widened = v.op in _ARITHMETIC and all(map(is_widening, v.inputs))
        return widened and v.inputs[0].inputs[0].dtype is v.inputs[1].inputs[0].dtype


Cure = Callable[[Value, Value, Scene], Value | None]
#: By name: the families that have the defect, and ``cure(old value, new value, scene)``.
WORKAROUNDS: dict[str, tuple[tuple[str, ...], Cure]] = {}


def _cures(*families: str) -> Callable[[Cure], Cure]:
    return lambda cure: WORKAROUNDS.setdefault(cure.__name__, (families, cure))[1]


def _unviewed(x: Value, *through: Op) -> Value:
    while x.op is ops.RESHAPE or x.op in through:
        x = x.inputs[0]
    return x


def _source(v: Value, *through: Op) -> Value:
    return _unviewed(v.inputs[0], *through)


def copy(x: Value) -> Value:
    """An elementwise operation that Vela does not see through."""
    if x.dtype is DType.BOOL:
        return ops.LOGICAL_AND(x, build.scalar(1, x))
    if x.dtype is DType.INT32:
        return build.binary(ops.ADD, x, 0)
    return build.rescale(ops.MUL(build.widen(x), build.widen(build.scalar(1, x))), x.dtype)


def kernel_copy(x: Value) -> Value:
    """A copy that is no elementwise operation, so that a new chain starts with it."""
    if x.dtype not in NARROW or x.shape[-1:] > (MAX_AXIS,):
        return copy(x)
    shape = (1, 1, 1, *x.shape)[-3:]
    image = build.reshape(x, (1, -1, *shape[1:]))
    return build.reshape(
        build.exact_convolution(image, np.ones((1, 1, shape[2], 1)), ops.DEPTHWISE_CONV2D), x.shape
    )


def _fenced(
    old: Value,
    new: Value,
    exposed: Callable[[Value], object],
    fence: Callable[[Value], Value] = copy,
) -> Value | None:
    """With a copy of each operand that is exposed, made before any widening."""

    def protected(x: Value) -> Value:
        return x.rebuilt(fence(x.inputs[0])) if is_widening(x) else fence(x)

    marks = [bool(exposed(x)) for x in old.inputs]
    return (
        new.rebuilt(
            *(protected(x) if mark else x for x, mark in zip(new.inputs, marks, strict=True))
        )
        if any(marks)
        else None
    )


def _is_split(v: Value) -> bool:
    """A window operation that Vela runs in pieces."""
    if v.op not in WINDOWS:
        return False
    long = max(*v.shape, *v.inputs[0].shape) > MAX_AXIS
    return long or v.shape[0] > 1 or max(v.stride) > 3 or max(v.attrs.get("dilation", [1])) > 2


def _is_folded_slice(x: Value) -> bool:
    """Vela copies a slice that is read in another shape, and folds any other into its reader."""
    source = _unviewed(x)
    return (
        source.op is ops.SLICE
        and np.trim_zeros(np.subtract(source.shape, 1), "f").tolist()
        == np.trim_zeros(np.subtract(x.shape, 1), "f").tolist()
    )


@_cures("u55", "u85")
def shared_input_stage(old: Value, new: Value, scene: Scene) -> Value | None:
    """Vela's own copies of an unfused RESCALE mix up shapes. Ours are also fused more often."""

    def private(before: Value, x: Value) -> Value:
        source = _unviewed(before)
        if source.op is not ops.RESCALE or len(scene.uses(source)) == 1:
            return x
        if is_widening(source) and source is before:
            return x.rebuilt()
        elementwise = all(
            use is not None and use.op.layout is Layout.ANY for use in scene.uses(source)
        )
        reshaped = any(reader and reader.op is ops.RESHAPE for reader in scene.readers[source])
        if elementwise and reshaped and not (scene.is_fused(source) and not is_widening(source)):
            return build.reshape(_unviewed(x).rebuilt(), x.shape)
        return x

    operands = (
        tuple(map(private, old.inputs, new.inputs)) if old.op is not ops.RESHAPE else new.inputs
    )
    return new.rebuilt(*operands) if operands != new.inputs else None


@_cures("u55", "u85")
def shared_accumulator(old: Value, new: Value, scene: Scene) -> Value | None:
    """Not a defect: two RESCALEs of one accumulator fuse with neither, which the U55 refuses."""
    x = old.inputs[0]
    if old.op is ops.RESCALE and x.op in CONVOLUTIONS and len(scene.uses(x)) > 1:
        return new.rebuilt(new.inputs[0].rebuilt())
    return None


@_cures("u55", "u85")
def slice_into_rewritten_reader(old: Value, new: Value, _: Scene) -> Value | None:
    if old.op in (
        ops.REDUCE_SUM,
        ops.MATMUL,
        ops.ARGMAX,
        ops.RESIZE,
        ops.REVERSE,
        *_EXTREMES,
    ) or _is_split(old):
        return _fenced(old, new, lambda x: _is_folded_slice(x.inputs[0] if is_widening(x) else x))
    return None


@_cures("u55", "u85")
def rewritten_producer_into_join(old: Value, new: Value, scene: Scene) -> Value | None:
    def exposed(x: Value) -> bool:
        source, behind = _unviewed(x), _unviewed(x, ops.RESCALE, *ACTIVATIONS)
        if source.op is ops.RESCALE and _source(source).op in JOINS:
            return True
        multiplies = behind.op is ops.DEPTHWISE_CONV2D and behind.inputs[1].shape[3] > 1
        return multiplies or behind.op in _EXTREMES or (x.dtype is DType.BOOL and bool(x.inputs))

    return _fenced(old, new, exposed) if old.op in JOINS else None


@_cures("u55")
def int32_rescale_beside_slice_or_join(old: Value, new: Value, scene: Scene) -> Value | None:
    def becomes_multiply(x: Value) -> bool:
        return (
            x.op is ops.RESCALE
            and DType.INT32 in (x.dtype, x.inputs[0].dtype)
            and not scene.is_fused(x)
        )

    if old.op in JOINS and any(marks := [becomes_multiply(_unviewed(x)) for x in old.inputs]):
        return new.rebuilt(
            *(copy(x) if mark else x for x, mark in zip(new.inputs, marks, strict=True))
        )
    if becomes_multiply(old) and _source(old).op in (*JOINS, ops.SLICE):
        return new.rebuilt(copy(new.inputs[0]))
    return None


@_cures("u55", "u85")
def channel_scales_without_a_convolution(old: Value, new: Value, _: Scene) -> Value | None:
    """After a join, a matrix product or run-time weights, channel 0's scale is used for all."""
    x = _source(old) if is_per_channel(old) else None
    if (
        x is None
        or (x.op in CONVOLUTIONS and x.inputs[1].op is ops.CONST)
        or x.dtype is DType.INT48
    ):
        return None
    wide = build.widen(copy(new.inputs[0]), new.input_zp)
    channels = [
        build.rescale(copy(build.narrow(wide, -1, index, 1)), new.dtype, factor, 0, new.output_zp)
        for index, factor in enumerate(build.factors(new))
    ]
    return build.concat([copy(channel) for channel in channels], -1)


@_cures("u55", "u85")
def widening_rescale_is_clamped(old: Value, new: Value, scene: Scene) -> Value | None:
    if old.op is not ops.RESCALE or old.dtype.bits <= old.inputs[0].dtype.bits or old.input_zp:
        return None
    x = _source(old)
    if (
        (build.factors(old) == 1).all()
        or len(scene.uses(x)) > 1
        or (is_widening(old) and scene.is_fused(old))
    ):
        return None
    if scene.u55:
        absorbs = x.op in (ops.REDUCE_MIN, ops.NEGATE, ops.CAST)
    elif x.op is ops.RESCALE:
        absorbs = bool((build.factors(x) == 1).all())
    else:
        absorbs = x.op in (ops.MAX_POOL2D, *_EXTREMES) or (
            x.op.layout is Layout.ANY and x.op not in ACTIVATIONS
        )
    if not absorbs:
        return None
    # As the input stage of an addition, it is not fused into the output stage before it.
    total = ops.ADD(build.widen(new.inputs[0]), build.widen(build.scalar(0, new.inputs[0])))
    return new.rebuilt(total)


@_cures("u55")
def add_with_unequal_whole_scales(old: Value, new: Value, _: Scene) -> Value | None:
    if old.op not in (ops.ADD, ops.SUB) or not all(map(is_widening, old.inputs)):
        return None
    factors = [float(build.factors(x)[0]) for x in old.inputs]
    special = 2 ** (14 if old.inputs[0].inputs[0].dtype is DType.INT16 else 19)
    if (
        factors[0] == factors[1]
        or max(factors) == special
        or not all(f.is_integer() and f < 2**15 for f in factors)
    ):
        return None
    return new.rebuilt(*map(copy, new.inputs))


@_cures("u55")
def table_after_transpose(old: Value, new: Value, _: Scene) -> Value | None:
    return (
        _fenced(old, new, lambda x: _unviewed(x).op is ops.TRANSPOSE)
        if old.op is ops.TABLE
        else None
    )


@_cures("u85")
def activations_around_a_transpose(old: Value, new: Value, _: Scene) -> Value | None:
    moves = (ops.TRANSPOSE, ops.REVERSE)
    if (
        old.op in ACTIVATIONS
        and _source(old).op in moves
        and _source(old, *moves, ops.RESCALE).op in ACTIVATIONS
    ):
        return new.rebuilt(kernel_copy(new.inputs[0]))
    return None


@_cures("u85")
def two_tables_in_a_chain(old: Value, new: Value, scene: Scene) -> Value | None:
    """An int16 table fills the table memory, and a chain loads all of its tables first."""

    def clashes(x: Value, steps: int) -> bool:
        x = _unviewed(x)
        if len(scene.uses(x)) > 1 or x.op.layout is not Layout.ANY:
            return False
        if x.op is ops.TABLE and DType.INT32 in (old.dtype, x.dtype):
            return True
        steps -= x.op not in (ops.RESCALE, *ACTIVATIONS)
        return steps >= 0 and any(clashes(operand, steps) for operand in x.inputs)

    return (
        _fenced(old, new, lambda x: clashes(x, _CHAIN_LENGTH - 1), kernel_copy)
        if old.op is ops.TABLE
        else None
    )


@_cures("u85")
def clamp_after_shift(old: Value, new: Value, _: Scene) -> Value | None:
    shifts = (ops.LOGICAL_LEFT_SHIFT, ops.LOGICAL_RIGHT_SHIFT, ops.ARITHMETIC_RIGHT_SHIFT)
    return (
        _fenced(old, new, lambda x: _unviewed(x, ops.RESCALE).op in shifts)
        if old.op is ops.CLAMP
        else None
    )


@_cures("u55")
def shift_without_rounding(old: Value, new: Value, _: Scene) -> Value | None:
    """It always rounds, so take one off where it rounded up."""
    if old.op is not ops.ARITHMETIC_RIGHT_SHIFT or old.round:
        return None
    x, count = new.inputs
    rounded = new.rebuilt(round=True)
    return ops.ADD(rounded, build.clamp(ops.SUB(x, ops.LOGICAL_LEFT_SHIFT(rounded, count)), -1, 0))


@_cures("u55", "u85")
def outputs_of_their_own(old: Value, new: Value, scene: Scene) -> Value | None:
    """A transposed output that is transposed again is lost, and a reshaped one may be wrong."""
    if (
        old.op is ops.TRANSPOSE
        and _source(old).op is ops.TRANSPOSE
        and None in scene.uses(_source(old))
    ):
        return new.rebuilt(copy(new.inputs[0]))
    return None


def _with_distinct_outputs(graph: Graph) -> Graph:
    """Vela refuses an output that is an input, a constant or another output."""
    seen, outputs = set(graph.inputs), []
    for output in map(_unviewed, graph.outputs):  # the bytes are the same without the reshape
        if output.op is ops.CONST and graph.inputs:
            first = build.narrow(build.reshape(graph.inputs[0], (-1,)), 0, 0, 1)
            zero = build.binary(ops.MUL, build.widen(copy(first)), 0)
            output = build.rescale(
                build.binary(ops.ADD, build.widen(build.reshape(output, (-1,))), zero), output.dtype
            )
        elif output in seen:
            output = copy(output)
        seen.add(output)
        outputs.append(output)
    return Graph(graph.inputs, tuple(outputs))


def avoid_defects(graph: Graph, target: Target, skip: Collection[str] = ()) -> Graph:
    """The last pass: any simplification after it would undo it."""
    graph = _with_distinct_outputs(graph)
    shared = ["shared_input_stage"]  # first for the others' sake, and last for what they share
    for name in [*WORKAROUNDS, *shared]:
        families, cure = WORKAROUNDS[name]
        if name not in skip and ("u55" if target.is_u55 else "u85") in families:
            scene = Scene(graph, target)
            graph = substitute(
                graph, lambda old, new: (old.inputs and cure(old, new, scene)) or new
            )  # noqa: B023
    return graph
