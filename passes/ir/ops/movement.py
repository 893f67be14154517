"""Operators that make or move data without changing it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from torch_ethosu.passes.ir.graph import DType, Layout, Shape, Value, operator, require

_Type = tuple[Shape, DType]


@operator(lambda shape, dtype: (shape, dtype))
def INPUT(_: Value) -> Any:
    raise LookupError("an input that the graph does not declare has no value")


def _const_type(data: np.ndarray, dtype: DType) -> _Type:
    require(data.dtype == dtype.numpy, f"{data.dtype} data cannot be {dtype}")
    return data.shape, dtype


@operator(_const_type)
def CONST(v: Value) -> Any:
    return v.data


@operator(lambda x: (x.shape, x.dtype), Layout.ANY)
def IDENTITY(_: Value, x: np.ndarray) -> Any:
    return x


def _reshape_type(x: Value, shape: Shape) -> _Type:
    require(math.prod(shape) == x.size, f"cannot become {list(shape)}")
    return shape, x.dtype


@operator(_reshape_type)
def RESHAPE(v: Value, x: np.ndarray) -> Any:
    return x.reshape(v.shape)


def _transpose_type(x: Value, perm: Shape, pinned: bool) -> _Type:
    require(x.rank and sorted(perm) == list(range(x.rank)), f"{list(perm)} is no permutation")
    return tuple(x.shape[axis] for axis in perm), x.dtype


@operator(_transpose_type, pinned=False)
def TRANSPOSE(v: Value, x: np.ndarray) -> Any:
    """Permutes the axes. A ``pinned`` one was chosen for speed, and no pass merges it."""
    return x.transpose(v.perm)


def _slice_type(x: Value, start: Shape, shape: Shape) -> _Type:
    require(len(start) == len(shape) == x.rank > 0, "needs a start and a size for each axis")
    inside = all(0 <= at <= n - size for at, size, n in zip(start, shape, x.shape, strict=True))
    require(inside, f"{list(shape)} from {list(start)} is out of bounds")
    return shape, x.dtype


@operator(_slice_type, Layout.AXES)
def SLICE(v: Value, x: np.ndarray) -> Any:
    return x[tuple(slice(at, at + size) for at, size in zip(v.start, v.shape, strict=True))]


def _pad_type(x: Value, before: Shape, after: Shape, fill: float) -> _Type:
    require(len(before) == len(after) == x.rank > 0, "needs two amounts for each axis")
    require(min(before + after) >= 0, "an amount is negative")
    require(not (fill < x.dtype.min or fill > x.dtype.max), f"cannot hold {fill}")
    return tuple(map(sum, zip(before, x.shape, after, strict=True))), x.dtype


@operator(_pad_type, Layout.AXES, fill=0)
def PAD(v: Value, x: np.ndarray) -> Any:
    return np.pad(x, list(zip(v.before, v.after, strict=True)), constant_values=v.fill)


def _concat_type(*parts: Value, axis: int) -> _Type:
    first = parts[0]
    require(0 <= axis < first.rank, f"has no axis {axis}")
    others = {(x.dtype, x.rank, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    require(len(others) == 1, "the parts differ in type or on another axis")
    length = sum(x.shape[axis] for x in parts)
    return (*first.shape[:axis], length, *first.shape[axis + 1 :]), first.dtype


@operator(_concat_type, Layout.AXES)
def CONCAT(v: Value, *parts: np.ndarray) -> Any:
    return np.concatenate(parts, v.axis)


def _tile_type(x: Value, multiples: Shape) -> _Type:
    require(len(multiples) == x.rank > 0, "needs a multiple for each axis")
    return tuple(n * times for n, times in zip(x.shape, multiples, strict=True)), x.dtype


@operator(_tile_type, Layout.AXES)
def TILE(v: Value, x: np.ndarray) -> Any:
    return np.tile(x, v.multiples)


def _reverse_type(x: Value, axis: int) -> _Type:
    require(0 <= axis < x.rank, f"has no axis {axis}")
    return x.shape, x.dtype


@operator(_reverse_type, Layout.AXES)
def REVERSE(v: Value, x: np.ndarray) -> Any:
    return np.flip(x, v.axis)


def _take_type(x: Value, axis: int, indices: Shape) -> _Type:
    require(0 <= axis < x.rank, f"has no axis {axis}")
    require(indices and min(indices) >= 0 and max(indices) < x.shape[axis], "index out of bounds")
    return (*x.shape[:axis], len(indices), *x.shape[axis + 1 :]), x.dtype


@operator(_take_type, Layout.AXES)
def TAKE(v: Value, x: np.ndarray) -> Any:
    """Picks constant indices along one axis."""
    return x.take(v.indices, v.axis)


def _gather_type(x: Value, indices: Value) -> _Type:
    require(x.rank == 3 and indices.rank == 2, "takes [N, K, C] and [N, W]")
    require(indices.dtype is DType.INT32 and indices.shape[0] == x.shape[0], "bad indices")
    return (*indices.shape, x.shape[2]), x.dtype


@operator(_gather_type)
def GATHER(_: Value, x: np.ndarray, indices: np.ndarray) -> Any:
    return np.take_along_axis(x, indices[..., None], 1)


def _scatter_type(x: Value, indices: Value, rows: Value) -> _Type:
    require(_gather_type(x, indices) == (rows.shape, rows.dtype), "the rows do not fit")
    return x.shape, x.dtype


@operator(_scatter_type)
def SCATTER(_: Value, x: np.ndarray, indices: np.ndarray, rows: np.ndarray) -> Any:
    result = x.copy()
    np.put_along_axis(result, indices[..., None], rows, 1)
    return result
