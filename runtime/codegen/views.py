"""Strided views of buffers, whose offsets may depend on C variables."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..pte import TensorSpec
from .c_types import element_size
from .graph import Buffer


@dataclass(frozen=True)
class View:
    """As in PyTorch, strides and the offset count elements. Negative axes count from the end."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    #: More of the offset: C variables, each with its factor.
    terms: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, buffer: Buffer, spec: TensorSpec) -> View:
        """Returns the view of a whole buffer that has a tensor's shape and dim order."""
        strides, stride = [0] * len(spec.shape), 1
        for axis in reversed(spec.dim_order):
            strides[axis], stride = stride, stride * spec.shape[axis]
        return cls(buffer, spec.shape, tuple(strides))

    @property
    def dtype(self) -> str:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        view = self.squeeze()
        return all(view.strides[i] == math.prod(view.shape[i + 1 :]) for i in range(view.rank))

    def has_layout_of(self, whole: View) -> bool:
        """Returns whether this view's buffer could serve as that of a view of a whole buffer."""
        return (
            (self.dtype, self.shape, self.offset) == (whole.dtype, whole.shape, 0)
            and self.squeeze().strides == whole.squeeze().strides
            and self.buffer.size == whole.buffer.size
        )

    def fits(self) -> bool:
        """Returns whether the elements lie inside the buffer, when all C variables are zero."""
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first = self.offset + sum(each for each in reach if each < 0)
        last = self.offset + sum(each for each in reach if each > 0)
        return first >= 0 and (last + 1) * element_size(self.dtype) <= self.buffer.size

    def permute(self, axes: Sequence[int]) -> View:
        """Also drops the axes that are not listed, at their first index."""
        shape, strides = (tuple(each[i] for i in axes) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def to_front(self, *axes: int) -> View:
        front = [axis % self.rank for axis in axes]
        return self.permute([*front, *(i for i in range(self.rank) if i not in front)])

    def to_back(self, *axes: int) -> View:
        back = [axis % self.rank for axis in axes]
        return self.permute([*(i for i in range(self.rank) if i not in back), *back])

    def squeeze(self) -> View:
        return self.permute([axis for axis, size in enumerate(self.shape) if size != 1])

    def with_unit_axes(self, shape: Sequence[int]) -> View:
        """Returns the view in a shape that differs from its own only by axes of size 1."""
        squeezed = self.squeeze()
        if tuple(size for size in shape if size != 1) != squeezed.shape:
            raise ValueError(f"the shapes {self.shape} and {tuple(shape)} do not agree")
        strides = iter(squeezed.strides)
        kept = tuple(0 if size == 1 else next(strides) for size in shape)
        return replace(self, shape=tuple(shape), strides=kept)

    def at_least_1d(self) -> View:
        return self if self.rank else self.with_unit_axes((1,))

    def expand(self, shape: Sequence[int]) -> View:
        view = self.with_unit_axes((1,) * (len(shape) - self.rank) + self.shape)
        if any(own not in (1, size) for own, size in zip(view.shape, shape, strict=True)):
            raise ValueError(f"the shape {self.shape} does not broadcast to {tuple(shape)}")
        return replace(view, shape=tuple(shape))

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def select(self, axis: int, index: int | str) -> View:
        """The index is a number, or the name of a C variable."""
        rest = self.permute([i for i in range(self.rank) if i != axis % self.rank])
        if isinstance(index, str):
            return rest.shift(index, self.strides[axis])
        return replace(rest, offset=self.offset + index * self.strides[axis])

    def shift(self, variable: str, factor: int) -> View:
        return replace(self, terms=(*self.terms, (variable, factor))) if factor else self
