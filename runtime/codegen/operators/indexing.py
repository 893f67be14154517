"""Data movement with indices that are known only at run time. Each index is checked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ..builder import KernelBuilder
from ..c_types import Scalar
from ..graph import UnsupportedProgram
from ..views import View
from .registry import rule


@rule("embedding.out")
def _embedding(k: KernelBuilder, table: View, indices: View, *rest: Any) -> None:
    with k.loop(indices, rest[-1], axes=indices.rank) as (index, row):
        k.copy(row, table.select(0, k.index(index, table.shape[0])))


@rule("index_select.out")
def _index_select(k: KernelBuilder, x: View, axis: int, indices: View, out: View) -> None:
    x, out = x.at_least_1d(), out.at_least_1d()
    with k.loop(indices.at_least_1d(), out.to_front(axis), axes=1) as (index, part):
        k.copy(part, x.select(axis, k.index(index, x.shape[axis])))


@contextlib.contextmanager
def _each_index(
    k: KernelBuilder, x: View, axis: int, indices: View, *others: View
) -> Iterator[list[View]]:
    """Loops as gather and scatter do. Yields the indexed element of x, then those of the others."""
    x, indices = x.at_least_1d(), indices.at_least_1d()
    rows = x.select(axis, 0).shape, indices.select(axis, 0).shape
    if any(size < needed for size, needed in zip(*rows, strict=True)):
        raise ValueError("the indices have a larger shape than the tensor")
    first = x.narrow(axis, 0, 1, step=0)
    views = [replace(view.at_least_1d(), shape=indices.shape) for view in (first, *others)]
    with k.loop(indices, *views) as (index, element, *rest):
        yield [element.shift(k.index(index, x.shape[axis]), x.strides[axis]), *rest]


@rule("gather.out")
def _gather(k: KernelBuilder, x: View, axis: int, indices: View, sparse: bool, out: View) -> None:
    with _each_index(k, x, axis, indices, out) as (source, destination):
        k.copy(destination, source)


@rule("scatter.src_out", "scatter.value_out")
def _scatter(
    k: KernelBuilder, x: View, axis: int, indices: View, values: View | Scalar, out: View
) -> None:
    k.start_from(out, x)
    if indices.count:
        tensors = [values] if isinstance(values, View) else []
        with _each_index(k, out, axis, indices, *tensors) as (destination, *source):
            k.copy(destination, source[0] if source else values)


@contextlib.contextmanager
def _each_part(
    k: KernelBuilder, x: View, indices: list[View | None], other: View
) -> Iterator[tuple[View, View]]:
    """Loops over ``x[indices]``. Yields a part of x, and the part of ``other`` that matches it."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        raise UnsupportedProgram("with a mask")
    axes, shape = list(given), np.broadcast_shapes(*(index.shape for index in given.values()))
    x = x.to_front(*axes)
    # The indices' axes replace the indexed ones if those are neighbours, and otherwise come first.
    at, rest = axes[0] if axes[-1] - axes[0] < len(axes) else 0, x.shape[len(axes) :]
    other = other.expand((*rest[:at], *shape, *rest[at:])).to_front(*range(at, at + len(shape)))
    expanded = [index.expand(shape) for index in given.values()]
    with k.loop(*expanded, other, axes=len(shape)) as (*elements, part):
        for element in elements:
            x = x.select(0, k.index(element, x.shape[0], negative=True))
        yield x, part


@rule("index.Tensor_out")
def _index(k: KernelBuilder, x: View, indices: list[View | None], out: View) -> None:
    with _each_part(k, x, indices, out) as (source, destination):
        k.copy(destination, source)


@rule("index_put.out", "index_put_")
def _index_put(
    k: KernelBuilder, x: View, indices: list[View | None], values: View, add: bool, out: View
) -> None:
    if add:
        raise UnsupportedProgram("with accumulate=True")
    k.start_from(out, x)
    if values.count:
        with _each_part(k, out, indices, values) as (destination, source):
            k.copy(destination, source)
