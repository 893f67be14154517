"""Describes a chain of reshapes and transposes as one permutation, to merge or cost it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_ethosu.passes.ir import Shape, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_RANK
from torch_ethosu.passes.optimize.predicates import SHUFFLE_OPS

_LONGEST_CHAIN = 12
Factor = tuple[int, int]  # a count, and the stride of that count in the source


def _merged(factors: Iterable[Factor]) -> tuple[Factor, ...]:
    """Merges neighbouring factors that are contiguous in the source, and drops counts of one."""
    result: list[Factor] = []
    for size, stride in factors:
        if result and result[-1][1] == size * stride:
            result[-1] = (result[-1][0] * size, stride)
        elif size > 1:
            result.append((size, stride))
    return tuple(result)


@dataclass(frozen=True)
class Shuffle:
    """The effect of a chain of reshapes and transposes.

    ``factors`` are nested loops over the source, outermost first, that visit its elements in the
    result's order. Transposing [2, 3] has the factors ((3, 1), (2, 3)) and the shape (3, 2).
    """

    factors: tuple[Factor, ...]
    shape: Shape

    @staticmethod
    def keeping(shape: Shape) -> Shuffle:
        """Returns the shuffle that leaves a tensor of this shape as it is."""
        return Shuffle(_merged([(math.prod(shape), 1)]), shape)

    @staticmethod
    def of_axes(axes: Iterable[Iterable[Factor]], shape: Shape) -> Shuffle:
        """Returns the shuffle whose result has these factors for each of its axes."""
        return Shuffle(_merged(factor for axis in axes for factor in axis), shape)

    @property
    def is_reshape(self) -> bool:
        return len(self.factors) <= 1

    @property
    def moves_innermost(self) -> bool:
        return bool(self.factors) and self.factors[-1][1] != 1

    def axes(self) -> list[list[Factor]] | None:
        """Returns the factors of each axis of the result, or None if an axis cuts one unevenly."""
        waiting, axes = list(self.factors), []
        for length in self.shape:
            axis = []
            while length > 1:
                size, stride = waiting.pop(0)
                if size > length and size % length == 0:
                    waiting.insert(0, (size // length, stride))
                    size, stride = length, stride * (size // length)
                if length % size:
                    return None
                axis.append((size, stride))
                length //= size
            axes.append(axis)
        return axes

    def transposed(self, perm: Sequence[int]) -> Shuffle | None:
        """Returns this shuffle followed by a transpose, or None if one transpose cannot do both."""
        shape = tuple(self.shape[axis] for axis in perm)
        order = [axis for axis in perm if self.shape[axis] > 1]
        if order == sorted(order):
            return Shuffle(self.factors, shape)
        axes = self.axes()
        result = None if axes is None else Shuffle.of_axes((axes[axis] for axis in perm), shape)
        return result if result and len(result.factors) <= MAX_RANK else None

    def then(self, move: Value) -> Shuffle | None:
        """Returns this shuffle followed by a RESHAPE or TRANSPOSE, or None as
        ``transposed`` does.
        """
        return (
            self.transposed(move.perm)
            if move.op is ops.TRANSPOSE
            else Shuffle(self.factors, move.shape)
        )

    def source_order(self) -> Shape | None:
        """Returns the permutation that turns the result into a reshape of the source, if any."""
        axes = self.axes()
        if axes is None or any(len(axis) > 1 for axis in axes):
            return None
        return tuple(
            sorted(range(len(axes)), key=lambda a: -axes[a][0][1] if axes[a] else -math.inf)
        )

    def perm_of(self, shape: Shape) -> Shape | None:
        """Returns the permutation of a source of this shape that gives the result's
        order, if any.
        """
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        perm = [axis for axis, size in enumerate(shape) if size == 1]
        for size, stride in self.factors:
            perm += [
                a for a, n in enumerate(shape) if n > 1 and stride <= strides[a] < size * stride
            ]
        same = (
            len(perm) == len(shape)
            and _merged((shape[a], strides[a]) for a in perm) == self.factors
        )
        return tuple(perm) if same else None

    def apply(self, source: Value) -> Value:
        """Builds the shuffle of ``source``, with at most one transpose.

        Where possible no reshape precedes the transpose, so that the U85 can fuse it into its
        producer.
        """
        if self.is_reshape:
            return build.reshape(source, self.shape)
        if perm := self.perm_of(source.shape):
            return build.reshape(build.transpose(source, perm), self.shape)
        order = sorted(self.factors, key=lambda factor: -factor[1])
        split = build.reshape(source, [size for size, _ in order])
        return build.reshape(
            build.transpose(split, [order.index(f) for f in self.factors]), self.shape
        )


def shuffle_of(value: Value) -> tuple[Value, Shuffle, list[Value]]:
    """Returns the source, effect and members of the longest shuffle that ends in ``value``."""
    chain: list[Value] = []
    while value.op in SHUFFLE_OPS and not value.attrs.get("pinned") and len(chain) < _LONGEST_CHAIN:
        chain.insert(0, value)
        value = value.inputs[0]
    while True:
        shuffle: Shuffle | None = Shuffle.keeping(value.shape)
        for move in chain:
            shuffle = shuffle and shuffle.then(move)
        if shuffle:
            return value, shuffle, chain
        value = chain.pop(0)
