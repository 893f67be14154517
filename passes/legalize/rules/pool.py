"""Pooling, with every option, in one to three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import Value, build, ops
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.registry import Context, Role, expands, limits, lowers, table_like
from torch_ethosu.passes.legalize.rules.conv import each_axis
from torch_ethosu.passes.legalize.rules.reduce import extreme_along, summed
from torch_ethosu.passes.legalize.rules.resize import MOST_MATRIX_ELEMENTS, check_matrix_size
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized, Real, hull
from torch_ethosu.passes.legalize.unary import affine
from torch_ethosu.passes.legalize.weighted import convolve, resample

Ints = Sequence[int]
_LONGEST_STRIDE, _TALLEST_KERNEL = 3, 64


@dataclass(frozen=True)
class _Window:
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

    @property
    def is_native(self) -> bool:
        return self.gap == 1 and self.stride <= _LONGEST_STRIDE and self.kernel <= _TALLEST_KERNEL

    def in_two_steps(self) -> tuple[_Window, _Window] | None:
        """Native windows, and windows over their results. Tiles of four are pairs of pairs."""
        if self.is_native:
            return self, _Window(self.count, self.count, 1, 1, 0)
        tiles = (self.kernel, self.before, self.gap) == (self.stride, 0, 1) and self.after <= 0
        if not tiles or not (first := next((n for n in (3, 2) if self.kernel % n == 0), None)):
            return None
        rest = self.kernel // first
        between = self.count * rest
        return _Window(self.size, between, first, first, 0), _Window(
            between, self.count, rest, rest, 0
        )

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


def _stages(windows: Sequence[_Window]) -> list[tuple[_Window, ...]]:
    """Two cheaper pools in place of one whose stride the NPU lacks, if there are any."""
    steps = [pair for w in windows if (pair := w.in_two_steps())]
    needed = any(w.stride > _LONGEST_STRIDE and w.count > 1 for w in windows)
    return list(zip(*steps, strict=True)) if needed and len(steps) == len(windows) else []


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


def _max_of_images(b: Context, x: Real, windows: Sequence[_Window]) -> Real:
    if stages := _stages(windows):
        return _max_of_images(b, _max_of_images(b, x, stages[0]), stages[1])
    image, attributes = _as_images(x, windows)

    def pooled(codes: Value) -> Value:
        if all(w.is_native for w in windows):
            return ops.MAX_POOL2D(codes, kernel=tuple(w.kernel for w in windows), **attributes)
        for axis, w in enumerate(windows, 1):
            codes = _max_along(b, codes, axis, replace(w, size=codes.shape[axis]))
        return codes

    result = image.moved(pooled).permute((0, 3, 1, 2))
    return result.reshape((*x.shape[:-2], *result.shape[2:]))


@lowers(aten.max_pool2d, aten.max_pool3d, role=Role.DATA_MOVEMENT)
def max_pool(
    b: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, gap: Ints, _: bool
) -> Real:
    windows = _windows(b, x, kernel, stride, padding, gap)
    if len(windows) == 3:
        x = x.moved(lambda codes: _max_along(b, codes, codes.rank - 3, windows[0]))
    return _max_of_images(b, x, windows[-2:])


lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, role=Role.DATA_MOVEMENT)(
    lambda *args: [max_pool(*args)]
)


def _mean_along(
    x: Real, axis: int, starts: np.ndarray, ends: np.ndarray, divisors: np.ndarray
) -> Real:
    check_matrix_size(len(starts), x.shape[axis])
    places = np.arange(x.shape[axis])
    matrix = ((starts[:, None] <= places) & (places < ends[:, None])) / divisors[:, None]
    result = resample(x, axis, matrix)
    return Deferred(result.shape, x.bounds, result.to)


def _mean_of_windows(x: Real, windows: Sequence[_Window], divisors: Sequence[np.ndarray]) -> Real:
    mean: Real
    if len(windows) == 2 and (stages := _stages(windows)):
        first, second = stages
        pairs = zip(divisors, first, second, strict=True)
        inner = [d if rest.kernel == 1 else w.members() for d, w, rest in pairs]
        mean = _mean_of_windows(x, first, inner).materialized()
        return _mean_of_windows(mean, second, [w.members() for w in second])
    if all(w.is_whole_axis for w in windows):
        mean = summed(x, range(x.rank - len(windows), x.rank), mean=True)
        return affine(
            mean, math.prod(w.size / d.item() for w, d in zip(windows, divisors, strict=True))
        )
    if len(windows) == 3:
        planes = _mean_of_windows(x, windows[1:], divisors[1:])
        *outer, depth, height, width = planes.shape
        rows, across = planes.reshape((1, math.prod(outer), depth, height * width)), height * width
        along = [windows[0], _Window(across, across, 1, 1, 0)]
        mean = _mean_of_windows(rows, along, [divisors[0], np.ones(across)])
        return mean.reshape((*outer, windows[0].count, height, width))
    image, attributes = _as_images(x, windows)
    kernel, most = tuple(w.kernel for w in windows), divisors[0].max() * divisors[1].max()
    even = not any(np.ptp(d) for d in divisors)
    unpadded = all((d == w.members()).all() for w, d in zip(windows, divisors, strict=True))
    if not even and unpadded and max(kernel) <= 8 and max(attributes["stride"]) <= _LONGEST_STRIDE:
        source = image.materialized()
        zero_points = dict.fromkeys(("input_zp", "output_zp"), source.qparams.zero_point)
        codes = ops.AVG_POOL2D(source.value, kernel=kernel, **attributes, **zero_points)
        mean = Quantized(codes, source.qparams)
    else:
        # A convolution, unlike a pool, rounds straight to the result's own range.
        weights = Const(np.full((image.shape[3], *kernel, 1), 1 / most))
        mean = convolve(image, weights, depthwise=True, **attributes)
        mean = Deferred(mean.shape, hull(x, Const(0.0)), mean.to)
        if not even:
            mean = arithmetic.multiply(mean, Const(most / np.outer(*divisors)[:, :, None]))
    return mean.permute((0, 3, 1, 2)).reshape((*x.shape[:-2], *mean.shape[1:3]))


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


def _maxima_and_places(x: Tensor, windows: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """``windows`` has [count, taps] positions for each of the last axes."""
    places, step = None, 1
    for axis, picks in reversed(list(enumerate(windows, x.dim() - len(windows)))):
        index = table_like(x, picks.ravel())
        in_order = np.array_equal(picks.ravel(), np.arange(x.shape[axis]))
        inner = [1] * (x.dim() - 1 - axis)
        candidates = (index * step).reshape(*picks.shape, *inner)
        if places is not None:
            candidates = candidates + places.index_select(axis, index).unflatten(axis, picks.shape)
        step *= x.shape[axis]
        taps = (x if in_order else x.index_select(axis, index)).unflatten(axis, picks.shape)
        numbers = torch.arange(picks.shape[1], device=x.device).reshape(-1, *inner)
        chosen = taps.argmax(axis + 1, keepdim=True) == numbers
        x, places = taps.amax(axis + 1), (candidates * chosen).sum(axis + 1)
    assert places is not None
    return x, places


@expands(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, sizes: Ints) -> tuple[Tensor, Tensor]:
    """Short windows repeat their last element, so that all have one length."""
    windows = []
    for size, count in zip(x.shape[-len(sizes) :], sizes, strict=True):
        starts, ends = _adaptive_ends(size, count)
        taps = np.arange((ends - starts).max())
        windows.append(np.minimum(starts[:, None] + taps, ends[:, None] - 1))
    return _maxima_and_places(x, windows)


def _max_pool_with_indices(pool: Any, rank: int, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """Taps in the padding repeat the nearest one that is not."""
    kernel, stride, padding, gap, _ = options
    values, windows = pool(x, *options), []
    per_axis = (each_axis(each, rank) for each in (kernel, stride or kernel, padding, gap))
    for each in zip(x.shape[-rank:], values.shape[-rank:], *per_axis, strict=True):
        w = _Window(*each)
        starts = np.arange(w.count)[:, None] * w.stride - w.before
        taps = np.clip(np.arange(w.kernel), -(starts // w.gap), (w.size - 1 - starts) // w.gap)
        windows.append(starts + taps * w.gap)
    return values, _maxima_and_places(x, windows)[1]


expands(aten.max_pool2d_with_indices)(functools.partial(_max_pool_with_indices, aten.max_pool2d, 2))
expands(aten.max_pool3d_with_indices)(functools.partial(_max_pool_with_indices, aten.max_pool3d, 3))


limits(
    f"uneven windows with inputs x outputs up to {MOST_MATRIX_ELEMENTS} for each axis",
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
)
