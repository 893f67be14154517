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

from torch_ethosu._support.compat import name_of
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import Value, build, ops
from torch_ethosu.passes.ir.target import MAX_KERNEL_HEIGHT, MAX_PADDED_AVG_POOL_KERNEL, MAX_STRIDE
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.legalize.registry import (
    Context,
    Role,
    constant_like,
    expands,
    limits,
    lowers,
)
from torch_ethosu.passes.legalize.rules.conv import each_axis
from torch_ethosu.passes.legalize.rules.reduce import extreme_along, summed
from torch_ethosu.passes.legalize.rules.resize import MAX_MATRIX_ELEMENTS, check_matrix_size
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized, Real, joint_bounds
from torch_ethosu.passes.legalize.unary import affine
from torch_ethosu.passes.legalize.weighted import convolve, resample

Ints = Sequence[int]


@dataclass(frozen=True)
class Window:
    """The windows along one axis."""

    size: int
    count: int
    kernel: int
    stride: int
    before: int
    dilation: int = 1

    @property
    def after(self) -> int:
        """The padding after the axis. It is negative where the last elements are in no window."""
        return (
            (self.count - 1) * self.stride
            + (self.kernel - 1) * self.dilation
            + 1
            - self.size
            - self.before
        )

    @property
    def is_whole_axis(self) -> bool:
        return self.count == 1 and self.dilation == 1 and self.after >= 0

    @property
    def is_native(self) -> bool:
        return self.dilation == 1 and self.stride <= MAX_STRIDE and self.kernel <= MAX_KERNEL_HEIGHT

    def in_two_stages(self) -> tuple[Window, Window] | None:
        """Splits the pool into a native one and one over its results, or returns None.

        For example, windows of 4 with stride 4 are windows of 2 with stride 2, twice.
        """
        if self.is_native:
            return self, Window(self.count, self.count, 1, 1, 0)
        tiles = (self.kernel, self.before, self.dilation) == (self.stride, 0, 1) and self.after <= 0
        if not tiles or not (first := next((n for n in (3, 2) if self.kernel % n == 0), None)):
            return None
        rest = self.kernel // first
        between = self.count * rest
        return Window(self.size, between, first, first, 0), Window(
            between, self.count, rest, rest, 0
        )

    def members(self, padding: int = 0) -> np.ndarray:
        """Returns how many elements each window has, counting ``padding`` elements on each side."""
        starts = np.arange(self.count) * self.stride - self.before
        return np.minimum(starts + self.kernel, self.size + padding) - np.maximum(starts, -padding)


def windows_of(
    context: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)
) -> list[Window]:
    """Returns the windows along each spatial axis of a pool."""
    rank = 3 if "3d" in name_of(context.op) else 2
    options = (each_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    return [
        Window(*each) for each in zip(x.shape[-rank:], context.shape[-rank:], *options, strict=True)
    ]


def _stages(windows: Sequence[Window]) -> list[tuple[Window, ...]]:
    """Returns the windows of two pools that replace one with too long a stride, or no stages."""
    pairs = [pair for w in windows if (pair := w.in_two_stages())]
    needed = any(w.stride > MAX_STRIDE and w.count > 1 for w in windows)
    return list(zip(*pairs, strict=True)) if needed and len(pairs) == len(windows) else []


def as_images(x: Real, windows: Sequence[Window]) -> tuple[Real, dict[str, Any]]:
    """Returns ``x`` as NHWC, cropped to what the windows cover, and TOSA's pad and stride."""
    image = x.reshape((math.prod(x.shape[:-3]), *x.shape[-3:])).permute((0, 2, 3, 1))
    for axis, w in enumerate(windows, 1):
        image = image.narrow(axis, 0, w.size + min(w.after, 0))
    pad = tuple(amount for w in windows for amount in (w.before, max(w.after, 0)))
    return image, {"pad": pad, "stride": tuple(w.stride for w in windows)}


def _max_along(context: Context, x: Value, axis: int, w: Window) -> Value:
    """Builds a max pool along one axis, with any window, from reductions or maxima of slices."""
    if w.is_whole_axis:
        return extreme_along(context, x, axis, largest=True)
    x = build.pad_axis(x, axis, w.before, w.after, x.dtype.min)
    if w.kernel == w.stride and w.dilation == 1:
        split = build.reshape(x, (math.prod(x.shape[:axis]) * w.count, w.kernel, -1))
        return build.reshape(
            extreme_along(context, split, 1, largest=True), build.replaced(x.shape, axis, w.count)
        )
    # Each pass doubles the taps that an element stands for.
    taps = 1
    while taps < w.kernel:
        shift = min(taps, w.kernel - taps) * w.dilation
        halves = (build.narrow(x, axis, start, x.shape[axis] - shift) for start in (0, shift))
        x, taps = arithmetic.min_or_max(ops.MAXIMUM, *halves), taps + shift // w.dilation
    return build.take(x, axis, np.arange(w.count) * w.stride)


def _max_of_images(context: Context, x: Real, windows: Sequence[Window]) -> Real:
    """Returns the max pool of the last two axes, as MAX_POOL2D where the NPU has the window."""
    if stages := _stages(windows):
        return _max_of_images(context, _max_of_images(context, x, stages[0]), stages[1])
    image, attributes = as_images(x, windows)

    def pooled(value: Value) -> Value:
        if all(w.is_native for w in windows):
            return ops.MAX_POOL2D(value, kernel=tuple(w.kernel for w in windows), **attributes)
        for axis, w in enumerate(windows, 1):
            value = _max_along(context, value, axis, replace(w, size=value.shape[axis]))
        return value

    result = image.rearranged(pooled).permute((0, 3, 1, 2))
    return result.reshape((*x.shape[:-2], *result.shape[2:]))


@lowers(aten.max_pool2d, aten.max_pool3d, role=Role.DATA_MOVEMENT)
def max_pool(
    context: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, _: bool
) -> Real:
    """Lowers a max pool to MAX_POOL2D, or to maxima along one axis at a time."""
    windows = windows_of(context, x, kernel, stride, padding, dilation)
    if len(windows) == 3:
        x = x.rearranged(lambda value: _max_along(context, value, value.rank - 3, windows[0]))
    return _max_of_images(context, x, windows[-2:])


lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices, role=Role.DATA_MOVEMENT)(
    lambda *args: [max_pool(*args)]
)


def _mean_along(
    x: Real, axis: int, starts: np.ndarray, ends: np.ndarray, divisors: np.ndarray
) -> Real:
    """Returns the means of uneven windows along one axis, as a product with a constant matrix."""
    check_matrix_size(len(starts), x.shape[axis])
    places = np.arange(x.shape[axis])
    matrix = ((starts[:, None] <= places) & (places < ends[:, None])) / divisors[:, None]
    result = resample(x, axis, matrix)
    return Deferred(result.shape, x.bounds, result.to)


def _mean_of_windows(x: Real, windows: Sequence[Window], divisors: Sequence[np.ndarray]) -> Real:
    """Returns an average pool, given each window's divisor along each axis.

    It is a sum if the window is the whole input, AVG_POOL2D if padding is left out of the count and
    the NPU has the window, and otherwise a depthwise convolution.
    """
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
        along = [windows[0], Window(across, across, 1, 1, 0)]
        mean = _mean_of_windows(rows, along, [divisors[0], np.ones(across)])
        return mean.reshape((*outer, windows[0].count, height, width))
    image, attributes = as_images(x, windows)
    kernel, most = tuple(w.kernel for w in windows), divisors[0].max() * divisors[1].max()
    even = not any(np.ptp(d) for d in divisors)
    unpadded = all((d == w.members()).all() for w, d in zip(windows, divisors, strict=True))
    is_native = (
        max(kernel) <= MAX_PADDED_AVG_POOL_KERNEL and max(attributes["stride"]) <= MAX_STRIDE
    )
    if not even and unpadded and is_native:
        source = image.materialized()
        zero_points = dict.fromkeys(("input_zp", "output_zp"), source.qparams.zero_point)
        value = ops.AVG_POOL2D(source.value, kernel=kernel, **attributes, **zero_points)
        mean = Quantized(value, source.qparams)
    else:
        # A convolution, unlike a pool, requantizes straight to the result's qparams.
        weights = Const(np.full((image.shape[3], *kernel, 1), 1 / most))
        mean = convolve(image, weights, depthwise=True, **attributes)
        mean = Deferred(mean.shape, joint_bounds(x, Const(0.0)), mean.to)
        if not even:
            mean = arithmetic.multiply(mean, Const(most / np.outer(*divisors)[:, :, None]))
    return mean.permute((0, 3, 1, 2)).reshape((*x.shape[:-2], *mean.shape[1:3]))


@lowers(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(
    context: Context, x: Real, kernel: Ints, stride: Ints, padding: Ints, *options: Any
) -> Real:
    """Lowers an average pool to a depthwise convolution, AVG_POOL2D or a sum."""
    _, count_include_pad, divisor = options
    windows = windows_of(context, x, kernel, stride, padding)
    if not divisor:
        counts = [w.members(w.before if count_include_pad else 0) for w in windows]
        return _mean_of_windows(x, windows, counts)
    mean = _mean_of_windows(x, windows, [np.full(w.count, w.kernel) for w in windows])
    return affine(mean, math.prod(w.kernel for w in windows) / divisor)


def adaptive_ends(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each window of an adaptive pool starts and ends."""
    return np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(context: Context, x: Real, sizes: Ints) -> Real:
    """Lowers equal windows as an average pool, and uneven ones to a matrix product per axis."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if not any(size % count for size, count in pairs):
        windows = [Window(size, count, size // count, size // count, 0) for size, count in pairs]
        return _mean_of_windows(x, windows, [w.members() for w in windows])
    for axis, (size, count) in enumerate(pairs, -len(sizes)):
        starts, ends = adaptive_ends(size, count)
        x = _mean_along(x, axis, starts, ends, ends - starts) if size != count else x
    return x


def _maxima_and_places(x: Tensor, windows: Sequence[np.ndarray]) -> tuple[Tensor, Tensor]:
    """Returns each window's maximum and its index in the flattened pooled axes.

    ``windows`` has [count, taps] positions for each of the last axes.
    """
    places, step = None, 1
    for axis, picks in reversed(list(enumerate(windows, x.dim() - len(windows)))):
        index = constant_like(x, picks.ravel())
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
    """Decomposes an adaptive max pool into constant indexing, ``amax`` and ``argmax``.

    Short windows repeat their last element, so that all have one length.
    """
    windows = []
    for size, count in zip(x.shape[-len(sizes) :], sizes, strict=True):
        starts, ends = adaptive_ends(size, count)
        taps = np.arange((ends - starts).max())
        windows.append(np.minimum(starts[:, None] + taps, ends[:, None] - 1))
    return _maxima_and_places(x, windows)


def _max_pool_with_indices(pool: Any, rank: int, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """Decomposes a max pool with indices into a plain pool and a search for the indices.

    Taps in the padding repeat the nearest tap inside the tensor.
    """
    kernel, stride, padding, dilation, _ = options
    values, windows = pool(x, *options), []
    per_axis = (each_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    for each in zip(x.shape[-rank:], values.shape[-rank:], *per_axis, strict=True):
        w = Window(*each)
        starts = np.arange(w.count)[:, None] * w.stride - w.before
        taps = np.clip(
            np.arange(w.kernel), -(starts // w.dilation), (w.size - 1 - starts) // w.dilation
        )
        windows.append(starts + taps * w.dilation)
    return values, _maxima_and_places(x, windows)[1]


expands(aten.max_pool2d_with_indices)(functools.partial(_max_pool_with_indices, aten.max_pool2d, 2))
expands(aten.max_pool3d_with_indices)(functools.partial(_max_pool_with_indices, aten.max_pool3d, 3))


limits(
    f"uneven windows with inputs x outputs up to {MAX_MATRIX_ELEMENTS} for each axis",
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d),
)
