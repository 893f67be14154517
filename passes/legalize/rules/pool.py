"""Pooling, with every option, in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.ir import Value, build, ops
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.functions import affine
from torch_ethosu.passes.legalize.nodes import aten
from torch_ethosu.passes.legalize.registry import Context, Role, expands, lowers
from torch_ethosu.passes.legalize.rules.conv import each_axis
from torch_ethosu.passes.legalize.rules.reduce import extreme_along, summed
from torch_ethosu.passes.legalize.tensors import Const, Pending, Quantized, Real
from torch_ethosu.passes.legalize.weighted import convolve, resample

Ints = Sequence[int]
_LONGEST_STRIDE, _TALLEST_KERNEL = 3, 64


class _Window(NamedTuple):
    """The windows along one axis."""

    size: int
    count: int
    kernel: int
    stride: int
    before: int
    gap: int = 1

    @property
    def after(self) -> int:
        """Negative where the last elements are in no window."""
        return (
            (self.count - 1) * self.stride
            + (self.kernel - 1) * self.gap
            + 1
            - self.size
            - self.before
        )

    @property
    def is_whole_axis(self) -> bool:
        return self.count == 1 and self.gap == 1 and self.after >= 0

    def members(self, padding: int = 0) -> np.ndarray:
        """How many elements each window has, counting so much padding on each side."""
        starts = np.arange(self.count) * self.stride - self.before
        return np.minimum(starts + self.kernel, self.size + padding) - np.maximum(starts, -padding)


def _windows(
    b: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, gap: Ints = (1,)
) -> list[_Window]:
    rank = 3 if "3d" in b.op._opname else 2
    options = (each_axis(each, rank) for each in (kernel, stride or kernel, padding, gap))
    return [_Window(*each) for each in zip(x.shape[-rank:], b.shape[-rank:], *options, strict=True)]


def _as_images(x: Real, windows: Sequence[_Window]) -> tuple[Real, dict[str, Any]]:
    """NHWC, cropped to what the windows cover, and TOSA's attributes for them."""
    image = x.reshape((math.prod(x.shape[:-3]), *x.shape[-3:])).permute((0, 2, 3, 1))
    for axis, w in enumerate(windows, 1):
        image = image.narrow(axis, 0, w.size + min(w.after, 0))
    pad = tuple(amount for w in windows for amount in (w.before, max(w.after, 0)))
    return image, {"pad": pad, "stride": tuple(w.stride for w in windows)}


def _max_along(b: Context, x: Value, axis: int, w: _Window) -> Value:
    if w.is_whole_axis:
        return extreme_along(b, x, axis, largest=True)
    x = build.pad_axis(x, axis, w.before, w.after, x.dtype.min)
    if w.kernel == w.stride and w.gap == 1:
        split = build.reshape(x, (math.prod(x.shape[:axis]) * w.count, w.kernel, -1))
        return build.reshape(
            extreme_along(b, split, 1, largest=True), build.replaced(x.shape, axis, w.count)
        )
    # Each pass doubles the taps that an element stands for.
    taps = 1
    while taps < w.kernel:
        shift = min(taps, w.kernel - taps) * w.gap
        halves = (build.narrow(x, axis, start, x.shape[axis] - shift) for start in (0, shift))
        x, taps = arithmetic.extreme_codes(ops.MAXIMUM, *halves), taps + shift // w.gap
    return build.take(x, axis, np.arange(w.count) * w.stride)


@lowers(aten.max_pool2d, aten.max_pool3d, role=Role.MOVE)
def max_pool(
    b: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, gap: Ints, _: bool
) -> Real:
    windows = _windows(b, x, kernel, stride, padding, gap)
    plain = [
        w.gap == 1 and w.stride <= _LONGEST_STRIDE and w.kernel <= _TALLEST_KERNEL for w in windows
    ]
    for axis, w in enumerate(windows, x.rank - len(windows)):
        if axis < x.rank - 2 or not all(plain[-2:]):
            x = x.moved(lambda codes, axis=axis, w=w: _max_along(b, codes, axis, w))  # type: ignore[misc]
    if not all(plain[-2:]):
        return x
    image, attributes = _as_images(x, windows[-2:])
    sizes = tuple(w.kernel for w in windows[-2:])
    return image.moved(lambda codes: ops.MAX_POOL2D(codes, kernel=sizes, **attributes)).permute(
        (0, 3, 1, 2)
    )


lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, role=Role.MOVE)(
    lambda *args: [max_pool(*args)]
)


def _mean_along(
    x: Real, axis: int, starts: np.ndarray, ends: np.ndarray, divisors: np.ndarray
) -> Real:
    places = np.arange(x.shape[axis])
    matrix = ((starts[:, None] <= places) & (places < ends[:, None])) / divisors[:, None]
    result = resample(x, axis, matrix)
    return Pending(result.shape, x.bounds, result.to)


def _mean_of_windows(x: Real, windows: Sequence[_Window], divisors: Sequence[np.ndarray]) -> Real:
    if all(w.is_whole_axis for w in windows):
        mean = summed(x, range(x.rank - len(windows), x.rank), mean=True)
        return affine(
            mean, math.prod(w.size / d.item() for w, d in zip(windows, divisors, strict=True))
        )
    if len(windows) == 2 and max(w.kernel for w in windows) <= _TALLEST_KERNEL:
        image, attributes = _as_images(x, windows)
        kernel = tuple(w.kernel for w in windows)
        if not any(np.ptp(d) for d in divisors):
            # A convolution, unlike a pool, rounds straight to the result's own range.
            weights = np.full((image.shape[3], *kernel, 1), 1 / (divisors[0][0] * divisors[1][0]))
            return convolve(image, Const(weights), depthwise=True, **attributes).permute(
                (0, 3, 1, 2)
            )
        unpadded = all((d == w.members()).all() for w, d in zip(windows, divisors, strict=True))
        if unpadded and max(kernel) <= 8 and max(attributes["stride"]) <= _LONGEST_STRIDE:
            source = image.settled()
            zero_points = dict.fromkeys(("input_zp", "output_zp"), source.grid.zero_point)
            mean = ops.AVG_POOL2D(source.value, kernel=kernel, **attributes, **zero_points)
            return Quantized(mean, source.grid).permute((0, 3, 1, 2))
    for axis, (w, divisor) in enumerate(zip(windows, divisors, strict=True), -len(windows)):
        starts = np.arange(w.count) * w.stride - w.before
        x = _mean_along(x, axis, starts, starts + w.kernel, divisor)
    return x


@lowers(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(b: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, *options: Any) -> Real:
    _, count_include_pad, divisor = options
    windows = _windows(b, x, kernel, stride, padding)
    if not divisor:
        return _mean_of_windows(
            x, windows, [w.members(w.before * count_include_pad) for w in windows]
        )
    mean = _mean_of_windows(x, windows, [np.full(w.count, w.kernel) for w in windows])
    return affine(mean, math.prod(w.kernel for w in windows) / divisor)


def _adaptive_ends(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(b: Context, x: Real, sizes: Ints) -> Real:
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if not any(size % count for size, count in pairs):
        windows = [_Window(size, count, size // count, size // count, 0) for size, count in pairs]
        return _mean_of_windows(x, windows, [w.members() for w in windows])
    for axis, (size, count) in enumerate(pairs, -len(sizes)):
        starts, ends = _adaptive_ends(size, count)
        x = _mean_along(x, axis, starts, ends, ends - starts) if size != count else x
    return x


@expands(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, sizes: Ints) -> tuple[Tensor, None]:
    """Short windows repeat their last element, so that all have one length."""
    for axis, count in enumerate(sizes, x.dim() - len(sizes)):
        starts, ends = _adaptive_ends(x.shape[axis], count)
        picks = np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1)
        if not np.array_equal(picks.ravel(), np.arange(x.shape[axis])):
            x = x.index_select(axis, x.new_tensor(picks.ravel().tolist(), dtype=torch.int64))
        x = x.unflatten(axis, picks.shape).amax(axis + 1)
    return x, None
