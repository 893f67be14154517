"""Folds permutations of channels into weights, and removes channels that are constant or unread."""

from __future__ import annotations

import itertools
import math

import numpy as np

from torch_ethosu.passes.ir import Value, build, ops
from torch_ethosu.passes.ir.evaluate import compute
from torch_ethosu.passes.ir.target import BIAS_FIELD_BITS
from torch_ethosu.passes.optimize.fit_windows import with_weights
from torch_ethosu.passes.optimize.predicates import (
    ACTIVATIONS,
    NARROW,
    convolution_of,
    is_per_channel,
    is_unary,
)
from torch_ethosu.passes.optimize.rewrite import Rules, Sweep
from torch_ethosu.passes.optimize.shuffle import Factor, Shuffle, shuffle_of
from torch_ethosu.passes.optimize.simplify import simplify

find_channel_shuffles, fold_channels = Rules(simplify), Rules(simplify)
_LONGEST_SHUFFLED_AXIS = 4096


def _offsets(factors: list[Factor]) -> np.ndarray:
    """Returns the source offset of each element that these nested loops visit."""
    offsets = np.zeros(1, np.int64)
    for size, stride in factors:
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return offsets


def _in_memory_order(factors: list[Factor]) -> list[Factor]:
    return sorted(factors, key=lambda factor: -factor[1])


@find_channel_shuffles.on(ops.RESHAPE, ops.TRANSPOSE)
def shuffle_as_take(v: Value, _: Sweep) -> Value | None:
    """Rewrites a channel shuffle as a TAKE, which works in any layout.

    reshape(transpose(reshape(x))) -> take(x)
    """
    source, shuffle, chain = shuffle_of(v)
    axes = shuffle.axes() if chain else None
    for axis, factors in enumerate(axes or ()):
        ordered = _in_memory_order(factors)
        was_one_axis = len(Shuffle.of_axes([ordered], ()).factors) == 1
        if axes and ordered != factors and was_one_axis and v.rank == source.rank == 4:
            plain = Shuffle.of_axes([*axes[:axis], ordered, *axes[axis + 1 :]], v.shape)
            if v.shape[axis] <= _LONGEST_SHUFFLED_AXIS and sorted(v.shape) == sorted(source.shape):
                return build.take(plain.apply(source), axis, _offsets(factors) // ordered[-1][1])
    return None


def _sorted_take(x: Value) -> tuple[Value, np.ndarray] | None:
    """Returns a reordering TAKE with its indices sorted, and the argsort that sorts them.

    Returns None for any other value.
    """
    if x.op is not ops.TAKE or (np.diff(x.indices) >= 0).all():
        return None
    order = np.argsort(x.indices, kind="stable")
    return build.take(x.inputs[0], x.axis, np.take(x.indices, order)), order


def of_channels(v: Value, conv: Value, x: Value, picked: np.ndarray) -> Value:
    """Returns ``v``, the RESCALE of ``conv``, on input ``x`` and for these output channels."""
    weights, bias = (operand.data for operand in conv.inputs[1:])
    weights = weights[picked] if conv.op is ops.CONV2D else weights[:, :, picked]
    total = conv.rebuilt(
        x, build.const(weights, conv.inputs[1].dtype), build.const(bias[picked], conv.dtype)
    )
    scales = {
        key: np.take(v.attrs[key], picked).tolist()
        for key in ("multiplier", "shift")
        if is_per_channel(v)
    }
    return v.rebuilt(total, **scales)


def _is_plain_depthwise(conv: Value) -> bool:
    return conv.op is ops.DEPTHWISE_CONV2D and conv.inputs[1].shape[3] == 1


@fold_channels.on(ops.CONV2D)
def read_channels_in_memory_order(v: Value, _: Sweep) -> Value | None:
    """Folds a transpose within a convolution's channels into its weights.

        conv(reshape(transpose(x)), w) -> conv(reshape(x), permuted w)

    A flatten or a patch embedding leaves this pattern.
    """
    source, shuffle, _chain = shuffle_of(v.inputs[0])
    axes = shuffle.axes()
    if axes is None or v.inputs[1].op is not ops.CONST or _in_memory_order(axes[-1]) == axes[-1]:
        return None
    x = Shuffle.of_axes([*axes[:-1], _in_memory_order(axes[-1])], shuffle.shape).apply(source)
    return with_weights(v, x, v.inputs[1].data[..., np.argsort(_offsets(axes[-1]))])


@fold_channels.on(ops.RESCALE)
def read_taken_channels_in_order(v: Value, _: Sweep) -> Value | None:
    """Folds a permutation of a convolution's channels into its weights.

    conv(take(x), w)      -> conv(x, permuted w)
    depthwise(take(x), w) -> take(depthwise(x, permuted w))
    """
    conv = convolution_of(v)
    found = conv and _sorted_take(conv.inputs[0])
    if not conv or not found or conv.inputs[0].axis != 3:
        return None
    x, order = found
    if conv.op is ops.CONV2D:
        return v.rebuilt(with_weights(conv, x, conv.inputs[1].data[..., order]))
    if not _is_plain_depthwise(conv):
        return None
    return build.take(of_channels(v, conv, x, order), 3, np.argsort(order))


@fold_channels.on(ops.RESCALE, *ACTIVATIONS)
def reorder_after_unary(v: Value, _: Sweep) -> Value | None:
    """Moves a permutation towards the next convolution: ``f(take(x)) -> take(f(x))``."""
    found = _sorted_take(v.inputs[0]) if is_unary(v) and v.dtype in NARROW else None
    return found and build.take(v.rebuilt(found[0]), v.inputs[0].axis, np.argsort(found[1]))


@fold_channels.on(ops.CONCAT)
def reorder_after_concat(v: Value, _: Sweep) -> Value | None:
    """Moves a permutation of channels towards the next convolution.

    concat(take(a), b) -> take(concat(a, b))
    """
    found = [
        _sorted_take(x) if x.attrs.get("axis") == v.axis == v.rank - 1 else None for x in v.inputs
    ]
    if not any(found):
        return None
    parts: list[Value] = []
    places = []
    for x, each in zip(v.inputs, found, strict=True):
        at = sum(part.shape[-1] for part in parts)
        parts.append(each[0] if each else x)
        places.append(at + (np.argsort(each[1]) if each else np.arange(x.shape[-1])))
    return build.take(v.rebuilt(*parts), v.axis, np.concatenate(places))


@fold_channels.on(ops.TAKE)
def take_from_the_parts(v: Value, _: Sweep) -> Value | None:
    """Moves a TAKE with rising indices before a concat.

    take(concat(a, b)) -> concat(take(a), take(b))
    """
    x, indices = v.inputs[0], np.array(v.indices)
    if x.op is not ops.CONCAT or x.axis != v.axis or (np.diff(indices) <= 0).any():
        return None
    starts = np.cumsum([0, *(part.shape[v.axis] for part in x.inputs)])
    picks = [
        indices[(low <= indices) & (indices < high)] - low
        for low, high in itertools.pairwise(starts)
    ]
    return build.concat(
        [build.take(part, v.axis, p) for part, p in zip(x.inputs, picks, strict=True) if p.size],
        v.axis,
    )


def _constant_channels(x: Value) -> np.ndarray:
    """Returns the quantized value of each channel that is constant, and NaN elsewhere."""
    unknown = np.full(x.shape[-1], np.nan)
    if x.op in ACTIVATIONS and x.dtype is x.inputs[0].dtype:
        known = _constant_channels(x.inputs[0])
        results = x.op.compute(x, np.nan_to_num(known).astype(x.dtype.numpy))
        return np.where(np.isnan(known), np.nan, results)
    if not (conv := convolution_of(x)) or not (conv.op is ops.CONV2D or _is_plain_depthwise(conv)):
        return unknown
    weights, total = conv.inputs[1].data, conv.inputs[2].data.astype(np.int64)
    fixed = ~weights.any(axis=(1, 2, 3) if conv.op is ops.CONV2D else (0, 1, 3))
    if conv.op is ops.DEPTHWISE_CONV2D:
        level = _constant_channels(conv.inputs[0]) - conv.input_zp
        level = np.where(level == 0, 0, np.nan) if any(conv.pad) else level
        fixed |= ~np.isnan(level)
        total = total + np.nan_to_num(level).astype(np.int64) * weights.sum((0, 1, 3), np.int64)
    row = x.rebuilt(ops.INPUT(shape=total.shape, dtype=conv.dtype))
    return np.where(fixed, compute(row, [total]), np.nan)


def _with_only(x: Value, kept: np.ndarray, sweep: Sweep) -> Value | None:
    """Returns ``x`` computed for the kept channels alone, or None if others are needed."""
    if not sweep.only_use(x):
        return None
    if x.op in (*ACTIVATIONS, ops.MAX_POOL2D):
        inner = _with_only(x.inputs[0], kept, sweep)
        return inner and x.rebuilt(inner)
    if not (conv := convolution_of(x)) or not sweep.only_use(conv):
        return None
    if conv.op is ops.CONV2D:
        return of_channels(x, conv, conv.inputs[0], kept)
    inner = _with_only(conv.inputs[0], kept, sweep) if _is_plain_depthwise(conv) else None
    return inner and of_channels(x, conv, inner, kept)


@fold_channels.on(ops.CONV2D)
def drop_idle_channels(v: Value, sweep: Sweep) -> Value | None:
    """Removes a convolution's input channels that are constant or have zero weights.

        conv(conv(x, w1), w2) -> conv(conv(x, w1[kept]), w2[..., kept])

    The constant channels are folded into the bias. Training with weight decay leaves such channels.
    """
    x, weights, bias = v.inputs
    if not weights.op is bias.op is ops.CONST:
        return None
    level = _constant_channels(x) - v.input_zp
    fixed = level == 0 if any(v.pad) else ~np.isnan(level)
    kept = np.flatnonzero(weights.data.any(axis=(0, 1, 2)) & ~fixed)
    kept = kept if kept.size else np.arange(1)
    fixed[kept] = False
    if kept.size == x.shape[3] or (fewer := _with_only(x, kept, sweep)) is None:
        return None
    total = bias.data + weights.data[..., fixed].sum((1, 2), np.int64) @ level[fixed].astype(
        np.int64
    )
    if np.abs(total).max() >= math.ldexp(1, min(bias.dtype.bits, BIAS_FIELD_BITS) - 2):
        return None
    return v.rebuilt(
        fewer, build.const(weights.data[..., kept], weights.dtype), build.const(total, bias.dtype)
    )
