"""Resizing. PyTorch itself is asked where each output samples, so its rounding rules hold."""

from __future__ import annotations

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import InvalidGraph, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import (
    RESIZE_SIDE_LIMIT,
    U55_RESIZE_FACTORS,
    U85_MAX_RESIZE_FACTOR,
)
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import Context, Role, expands, limits, lowers
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized, Real, concatenated
from torch_ethosu.passes.legalize.weighted import convolve, resample

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_MAX_PHASES = 64
_CLIPPED_SHARE = 0.02
MAX_MATRIX_ELEMENTS = 1 << 24


def check_matrix_size(count: int, size: int) -> None:
    """Refuses an operator that needs too large a matrix to resample one axis."""
    if count * size > MAX_MATRIX_ELEMENTS:
        raise Unsupported(
            Reason.SIZE_LIMIT, f"resampling an axis from {size} to {count} takes too large a matrix"
        )


def along_axis(context: Context, probe: Tensor, axis: int, size: Any, *options: Any) -> np.ndarray:
    """Runs the operator on the rows of ``probe``, as if they lay along one spatial axis."""
    *flags, scales = options
    image = probe[None, :, :, None] if axis == 0 else probe[None, :, None, :]
    size, scales = (
        [n if i == axis else 1 for i, n in enumerate(each)] if each else None
        for each in (size, scales)
    )
    return context.op(image, size, *flags, scales).reshape(len(probe), -1).double().numpy()


@lowers(aten.upsample_nearest2d.vec, role=Role.DATA_MOVEMENT)
def nearest(context: Context, x: Real, *options: Any) -> Real:
    """Lowers nearest-neighbour resizing to RESIZE if the NPU has the factors, or else to TAKE."""
    picks = [
        along_axis(context, torch.arange(float(x.shape[2 + a]))[None], a, *options)[0]
        for a in range(2)
    ]
    factors = [len(p) // size for p, size in zip(picks, x.shape[2:], strict=True)]
    repeats = all(
        f and np.array_equal(p, np.arange(len(p)) // f) and len(p) == f * n
        for p, f, n in zip(picks, factors, x.shape[2:], strict=True)
    )
    if context.target.has_general_resize:
        native = 1 < max(factors) <= U85_MAX_RESIZE_FACTOR
    else:
        native = factors[0] == factors[1] and factors[0] in U55_RESIZE_FACTORS
    if (
        not (repeats and native and max(context.shape[2:]) < RESIZE_SIDE_LIMIT)
        or context.is_integer
    ):
        return x.take(2, picks[0].astype(int)).take(3, picks[1].astype(int))
    scale = (2 * factors[0], 2, 2 * factors[1], 2)
    offset, border = tuple(1 - f for f in factors), tuple(f - 1 for f in factors)
    image = x.permute(_TO_NHWC)
    return image.rearranged(
        lambda v: ops.RESIZE(v, scale=scale, offset=offset, border=border)
    ).permute(_TO_NCHW)


def _native_bilinear(x: Real, matrices: list[np.ndarray], align_corners: bool) -> Real | None:
    """Returns a bilinear RESIZE, or None if it would not sample just where PyTorch does."""
    scale, offset, border = [], [], []
    for matrix in matrices:
        count, size = matrix.shape
        ratio = (
            Fraction(max(count - 1, 1), max(size - 1, 1))
            if align_corners
            else Fraction(count, size)
        )
        n, d = (part * (1 if align_corners else 2) for part in ratio.as_integer_ratio())
        start = 0 if align_corners else (d - n) // 2
        places = np.clip((np.arange(count) * d + start) / n, 0, size - 1)
        if (
            min(count, size) == 1
            or n > 128
            or not np.allclose(matrix @ np.arange(size), places, atol=1e-3)
        ):
            return None
        scale += [n, d]
        offset.append(start)
        border.append((count - 1) * d + start - (size - 1) * n)
    attributes = {"scale": scale, "offset": offset, "border": border, "bilinear": True}
    try:
        shape = ops.RESIZE(ops.INPUT(shape=x.shape, dtype=x.dtype), **attributes).shape
    except InvalidGraph:
        return None

    def finish(qparams: QParams) -> Value:
        # Input and output share qparams, so the zero point cancels. The input must not saturate.
        (low, high), (least, most) = x.bounds, qparams.bounds
        fits = max(least - low, high - most) <= _CLIPPED_SHARE * (high - low)
        source = x.quantized(qparams) if fits and qparams.dtype is x.dtype else x.materialized()
        total = ops.RESIZE(source.value, **attributes)
        value = build.rescale(total, source.dtype, 1 / (scale[0] * scale[2]))
        return Quantized(value, source.qparams).to(qparams)

    return Deferred(shape, x.bounds, finish)


def _polyphase(x: Real, matrices: list[np.ndarray]) -> Real | None:
    """Returns bilinear upsampling by whole factors, or None for other factors.

    Each phase is one small depthwise convolution of the edge-padded input.
    """
    kernels = []
    for matrix in matrices:
        (count, size), factor = matrix.shape, len(matrix) // matrix.shape[1]
        if count != factor * size:
            return None
        centres = (np.arange(factor) + 0.5) / factor - 0.5
        taps = np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(-1, 2)))
        edges = np.eye(size)[np.clip(np.arange(size)[:, None] + np.arange(-1, 2), 0, size - 1)]
        if not np.allclose((taps @ edges).reshape(count, size), matrix, atol=1e-4):
            return None
        kernels.append(taps)
    if len(kernels[0]) * len(kernels[1]) > _MAX_PHASES:
        return None
    padded: Real = x.materialized()
    for axis in (1, 2):
        padded = padded.take(axis, np.clip(np.arange(-1, x.shape[axis] + 1), 0, x.shape[axis] - 1))

    def phase(*taps: np.ndarray) -> Real:
        part = padded
        for axis, (used, *others) in enumerate(map(np.flatnonzero, taps), 1):
            part = part.narrow(axis, used, x.shape[axis] + len(others))
        kernel = np.outer(*(each[each > 0] for each in taps))[None, :, :, None]
        return convolve(part, Const(kernel).expand((x.shape[3], *kernel.shape[1:])), depthwise=True)

    rows = [concatenated([phase(y, each) for each in kernels[1]], 3) for y in kernels[0]]
    return concatenated(rows, 2).reshape((x.shape[0], *map(len, matrices), x.shape[3]))


@lowers(aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec)
def interpolate(context: Context, x: Real, size: Any, align_corners: bool, scales: Any) -> Real:
    """Lowers interpolation to RESIZE, depthwise convolutions, or a matrix product for each axis."""
    for count, length in zip(context.shape[2:], x.shape[2:], strict=True):
        check_matrix_size(max(count, length), length)
    matrices = [
        along_axis(context, torch.eye(x.shape[2 + a]), a, size, align_corners, scales).T
        for a in range(2)
    ]
    image, result = x.permute(_TO_NHWC), None
    if context.is_integer:
        raise Unsupported(Reason.DATA_TYPE, "it interpolates integers: convert them to float first")
    if context.op is aten.upsample_bilinear2d.vec:
        native = None
        if context.target.has_general_resize:
            native = _native_bilinear(image, matrices, align_corners)
        result = native or _polyphase(image, matrices)
    if result is not None:
        return result.permute(_TO_NCHW)
    return resample(resample(x, 3, matrices[1]), 2, matrices[0])


@expands(aten.upsample_nearest1d.vec, aten.upsample_nearest3d.vec)
def nearest_by_axis(x: Tensor, size: Any, scales: Any, mode: str = "nearest") -> Tensor:
    """Decomposes nearest-neighbour resizing into constant indexing along each axis."""
    for axis in range(2, x.dim()):
        count, scale = size and size[axis - 2], scales and scales[axis - 2]
        places = torch.arange(x.shape[axis], device=x.device, dtype=torch.float32)[None, None]
        x = x.index_select(
            axis, torch.nn.functional.interpolate(places, count, scale, mode)[0, 0].long()
        )
    return x


expands(
    aten._upsample_nearest_exact1d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
)(lambda x, size, scales: nearest_by_axis(x, size, scales, "nearest-exact"))


@expands(aten.upsample_linear1d.vec)
def linear_as_bilinear(x: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
    """Decomposes linear interpolation into bilinear interpolation of one row."""
    size, scales = size and [1, *size], scales and [1.0, *scales]
    return aten.upsample_bilinear2d.vec(x.unsqueeze(2), size, align_corners, scales).squeeze(2)


@expands(aten.upsample_trilinear3d.vec)
def trilinear_as_bilinear(x: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
    """Decomposes trilinear interpolation into a bilinear and a linear one."""
    plane, depth = (
        (size and size[1:], scales and scales[1:]),
        (size and size[:1], scales and scales[:1]),
    )
    planes = aten.upsample_bilinear2d.vec(x.flatten(1, 2), plane[0], align_corners, plane[1])
    rows = planes.reshape(*x.shape[:3], -1).mT.flatten(1, 2)
    rows = linear_as_bilinear(rows, depth[0], align_corners, depth[1])
    return rows.unflatten(1, (x.shape[1], -1)).mT.unflatten(3, planes.shape[2:])


def _antialiased(op: Any, x: Tensor, size: Any, align_corners: bool, scales: Any) -> Tensor:
    """Decomposes antialiased resizing, which ExecuTorch lacks, into a matrix product per axis."""
    for axis in (1, 0):
        probe = torch.eye(x.shape[3], device=x.device)[None, :, None]
        along = (size and [1, size[axis]], align_corners, scales and [1.0, scales[axis]])
        x = (x @ op(probe, *along)[0, :, 0]).mT
    return x


for _op in (aten._upsample_bilinear2d_aa.vec, aten._upsample_bicubic2d_aa.vec):
    expands(_op)(functools.partial(_antialiased, _op))


limits(
    f"axes of up to {math.isqrt(MAX_MATRIX_ELEMENTS)}",
    *(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_bicubic2d.vec),
    aten.upsample_trilinear3d.vec,
)
