"""Predicts what Vela will fuse, and defines a workaround and the copies that it can insert.

An NPU operation has an input stage, which rescales its operands, and an output stage, which
rescales its accumulator and applies one activation. Vela fuses RESCALEs into these stages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from torch_ethosu.passes.ir import DType, Graph, Layout, Op, Value, build, ops
from torch_ethosu.passes.ir.target import ADD_MULTIPLIER, INT16_TABLE_STEP, MAX_AXIS, Target
from torch_ethosu.passes.optimize.predicates import ACTIVATIONS, CONVOLUTIONS, NARROW, is_widening
from torch_ethosu.passes.optimize.rewrite import attributes_key

U55, U85, BOTH = ("u55",), ("u85",), ("u55", "u85")  # "u55" stands for the U65 as well
OPERATORS = frozenset(op for op in vars(ops).values() if isinstance(op, Op))
#: What the NPU's elementwise unit runs. A lone RESCALE, CLAMP or TABLE is a 1x1 pool.
ELEMENTWISE = frozenset(op for op in OPERATORS if op.layout is Layout.ANY) - {
    *(ops.RESCALE, ops.IDENTITY, *ACTIVATIONS)
}
MIN_MAX_REDUCTIONS = (ops.REDUCE_MAX, ops.REDUCE_MIN, ops.REDUCE_ANY, ops.REDUCE_ALL)
VIEWS = (ops.RESHAPE, ops.IDENTITY)


def skip_views(x: Value, *through: Op) -> Value:
    """Returns the value behind any reshapes, which Vela removes first, and ``through``."""
    while x.op in VIEWS or x.op in through:
        x = x.inputs[0]
    return x


def source(v: Value, *through: Op) -> Value:
    """Returns the producer of the first operand of ``v``, behind reshapes and ``through``."""
    return skip_views(v.inputs[0], *through)


def is_unit(v: Value) -> bool:
    """Returns whether ``v`` is a RESCALE by one. Like Vela, it looks only at channel 0."""
    return v.op is ops.RESCALE and bool(build.factors(v)[0] == 1)


def multiplies_depth(v: Value) -> bool:
    """Returns whether ``v`` is a depthwise convolution with a depth multiplier.

    Vela runs it as several convolutions and a transpose, unless its input has one channel.
    """
    return v.op is ops.DEPTHWISE_CONV2D and min(v.inputs[1].shape[2:]) > 1


class FusionModel:
    """Predicts what Vela will fuse in one graph."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.readers, self.target = graph.readers(), target

    def uses(self, v: Value) -> list[Value | None]:
        """Returns the readers of ``v``, looking through reshapes. None is a graph output."""
        found: list[Value | None] = []
        for reader in self.readers[v]:
            found += self.uses(reader) if reader and reader.op in VIEWS else [reader]
        return found

    def only_use(self, v: Value) -> Value | None:
        """Returns the only reader of ``v``, or None if it has several or is a graph output."""
        first, *others = self.uses(v)
        return None if others else first

    @functools.cached_property
    def bias_numbers(self) -> dict[Value, int]:
        """Numbers the different biases among convolutions with equal weights and scales."""
        biases: dict[object, dict[bytes, int]] = {}
        numbers = {}
        for v in self.readers:
            if v.op in CONVOLUTIONS and all(x.op is ops.CONST for x in v.inputs[1:]):
                _, weights, bias = v.inputs
                after = self.only_use(v)
                scales = build.factors(after) if after and after.op is ops.RESCALE else [1.0]
                key = (v.op, dict(attributes_key(weights))["data"], *np.unique(scales))
                known = biases.setdefault(key, {})
                numbers[v] = known.setdefault(bias.data.astype(np.int64).tobytes(), len(known))
        return numbers

    def is_input_stage(self, rescale: Value) -> bool:
        """Returns whether Vela fuses a widening RESCALE into the operation that reads it."""
        reader = self.only_use(rescale) if is_widening(rescale) else None
        if reader is None or len(rescale.shift) > 1:
            return False
        if reader.op is ops.REDUCE_SUM:
            return is_unit(rescale)
        return self._takes_narrow_operands(reader)

    def _takes_narrow_operands(self, v: Value) -> bool:
        """Returns whether Vela fuses the widenings of both operands into ``v``."""
        operands = [skip_views(x) for x in v.inputs]
        if v.op not in (ops.ADD, ops.SUB, ops.MUL, ops.MAXIMUM, ops.MINIMUM):
            return False
        if not all(map(is_widening, operands)) or len({x.inputs[0].dtype for x in operands}) > 1:
            return False
        after = self.only_use(v)
        narrows = after is not None and after.op is ops.RESCALE and after.dtype in NARROW
        if all(map(is_unit, operands)):
            keeps_type = (
                after is not None and narrows and after.dtype is operands[0].inputs[0].dtype
            )
            extreme = v.op in (ops.MAXIMUM, ops.MINIMUM) and self.target.is_u55
            return not extreme or (keeps_type and after is not None and is_unit(after))
        if not self.target.is_u55:
            return v.op is not ops.MUL
        low, high = sorted(float(build.factors(x)[0]) for x in operands)
        whole = low.is_integer() and high.is_integer() and high < 2**15
        scales = whole or low < high == ADD_MULTIPLIER[operands[0].inputs[0].dtype]
        return v.op in (ops.ADD, ops.SUB) and narrows and scales

    def is_output_stage(self, rescale: Value) -> bool:
        """Returns whether Vela fuses a RESCALE of an accumulator into its producer."""
        x = source(rescale)
        if x.dtype in NARROW or not x.inputs or len(self.uses(x)) > 1:
            return False
        if x.op in CONVOLUTIONS:
            return True
        if len(rescale.shift) > 1:
            return False
        if x.op in (ops.MATMUL, ops.REDUCE_SUM):
            return True
        if x.op is ops.TABLE:
            return rescale.dtype is DType.INT16 and bool(
                build.factors(rescale)[0] == 1 / INT16_TABLE_STEP
            )
        if x.op not in (ops.ADD, ops.SUB, ops.MUL):
            return is_unit(rescale) and not rescale.output_zp and x.op in ELEMENTWISE
        if x.op is ops.MUL and x.shift:
            return is_unit(rescale)
        if self._takes_narrow_operands(x) and (rescale.dtype in NARROW or not self.target.is_u55):
            return True
        shifts = rescale.multiplier == (1 << 30,) and rescale.shift[0] >= 30
        return shifts or (x.op is not ops.MUL and not self.target.is_u55)


Apply = Callable[[Value, Value, FusionModel], Value | None]


class Workaround(NamedTuple):
    """A rewrite that avoids one defect of Vela.

    ``apply(old, new, fusion)`` matches ``old``, a value of the graph that ``fusion`` describes. It
    returns a replacement for ``new``, which is ``old`` on operands already rewritten, or None.
    """

    families: tuple[str, ...]
    operators: Collection[Op]
    apply: Apply

    @property
    def name(self) -> str:
        return self.apply.__name__


def workaround(families: tuple[str, ...], *operators: Op) -> Callable[[Apply], Workaround]:
    """Returns a decorator that makes a workaround for these NPU families and operators."""
    return lambda apply: Workaround(families, frozenset(operators), apply)


def is_copy(v: Value) -> bool:
    """Returns whether ``v`` is the multiplication by one with which ``copy`` copies narrow data."""
    if v.op is not ops.MUL:
        return False
    factor = skip_views(v.inputs[1], ops.RESCALE)
    return factor.op is ops.CONST and bool((factor.data == 1).all())


def copy(x: Value) -> Value:
    """Returns a copy of ``x``, by an elementwise operation that Vela does not remove."""
    if x.dtype is DType.BOOL:
        return ops.LOGICAL_AND(x, build.scalar(1, x))
    if x.dtype is DType.INT32:
        return build.binary(ops.ADD, x, 0)
    return build.rescale(ops.MUL(build.widen(x), build.widen(build.scalar(1, x))), x.dtype)


def kernel_copy(x: Value) -> Value:
    """Returns a copy of ``x`` by a depthwise convolution, or else by ``copy``.

    A convolution ends a chain of elementwise operations, and never runs in place.
    """
    *_, width, depth = 1, 1, *x.shape
    if x.dtype not in NARROW or depth > MAX_AXIS:
        return copy(x)
    image = build.reshape(x, (1, -1, width, depth))
    ones = np.ones((1, 1, depth, 1))
    return build.reshape(build.exact_convolution(image, ones, ops.DEPTHWISE_CONV2D), x.shape)


def with_copied_operands(
    old: Value,
    new: Value,
    needs_copy: Callable[[Value], object],
    make_copy: Callable[[Value], Value] = copy,
) -> Value | None:
    """Returns ``new`` on copies of the operands that need one, or None if none do.

    ``needs_copy`` is asked about the operands of ``old``.
    """
    marks = [bool(needs_copy(x)) for x in old.inputs]
    if not any(marks):
        return None
    return new.rebuilt(
        *(make_copy(x) if mark else x for x, mark in zip(new.inputs, marks, strict=True))
    )
