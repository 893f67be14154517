"""Replaces TAKE, which TOSA lacks, by the cheapest operators that its indices allow."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.optimize.predicates import NARROW
from torch_ethosu.passes.optimize.rewrite import Rules, Sweep

lower_takes = Rules()
_FEW_COPIES = 6  # up to this many slices are the first choice
_MANY_COPIES = 24  # more than this many are the last
_SHORT_ROW = 256  # channels that a 1x1 convolution picks from cheaply
_LARGEST_MATRIX = 1 << 20  # weights of such a convolution


def pick_channels(x: Value, indices: np.ndarray) -> Value:
    """Returns a TAKE along the last axis as a 1x1 convolution with weights of 0 and 1."""
    weights = np.zeros((len(indices), 1, 1, x.shape[-1]), np.int8)
    weights[np.arange(len(indices)), 0, 0, indices] = 1
    rows = x if x.rank == 4 and x.shape[0] == 1 else build.reshape(x, (1, 1, -1, x.shape[-1]))
    return build.reshape(build.exact_convolution(rows, weights), (*x.shape[:-1], len(indices)))


def _runs(indices: np.ndarray) -> list[np.ndarray]:
    """Splits the indices into runs of consecutive numbers."""
    return np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)


def _by_copies(x: Value, axis: int, runs: list[np.ndarray]) -> Value:
    return build.concat([build.narrow(x, axis, int(run[0]), len(run)) for run in runs], axis)


def _period(indices: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Returns the shortest group of indices that the rest repeat, and its step, or None."""
    for length in range(1, len(indices) // 2 + 1):
        if len(indices) % length == 0:
            steps = indices[length:] - indices[:-length]
            if steps[0] > 0 and (steps == steps[0]).all():
                return indices[:length], int(steps[0])
    return None


def _periodic(x: Value, group: np.ndarray, step: int, count: int) -> Value | None:
    """Takes ``count`` repeats of a group of indices, or returns None if that needs many copies.

    The shape goes from [before, length, after] to [before * count, len(group), after].
    """
    first = int(group.min())
    pieces = np.split(group, np.flatnonzero(np.diff((group - first) // step)) + 1)
    if len(pieces) > _MANY_COPIES:
        return None
    parts = []
    for piece in pieces:
        start = min(int(piece.min()), x.shape[1] - count * step)
        start = start if start >= 0 and piece.max() - start < step else int(piece.min())
        window = build.pad_axis(x, 1, -start, start + count * step - x.shape[1])
        parts.append(build.take(build.reshape(window, (-1, step, x.shape[2])), 1, piece - start))
    return build.concat(parts, 1)


@lower_takes.on(ops.TAKE)
def lower_take(v: Value, sweep: Sweep) -> Value:
    """Replaces a TAKE by the first of these forms that suits its indices.

    a few runs        -> concat(slice(x), ...)
    a short last axis -> conv(x), with weights of 0 and 1
    falling by one    -> reverse(slice(x))
    periodic          -> take(reshape(x, [count, step])), with one period's indices
    many runs         -> transpose(conv(transpose(x))), or gather(x), or else slices
    """
    (x,), axis, indices = v.inputs, v.axis, np.array(v.indices)
    runs, flat = _runs(indices), build.reshape(x, build.around(x.shape, axis))
    (before, length, after), narrow = flat.shape, x.dtype in NARROW
    if len(runs) <= (2 if after == 1 and narrow and length <= _SHORT_ROW else _FEW_COPIES):
        return _by_copies(x, axis, runs)
    if after == 1 and narrow and max(length, len(indices)) <= _SHORT_ROW:
        return build.reshape(pick_channels(build.reshape(x, x.shape[: axis + 1]), indices), v.shape)
    if (np.diff(indices) == -1).all() and (narrow or sweep.target.has_int32_reverse):
        part = build.narrow(flat, 1, int(indices[-1]), len(indices))
        return build.reshape(ops.REVERSE(build.with_rank(part, 4), axis=2), v.shape)
    if period := _period(indices):
        group, step = period
        count = len(indices) // len(group)
        if (result := _periodic(flat, group, step, count)) is not None:
            return build.reshape(result, v.shape)
        if _period(swapped := indices.reshape(count, -1).T.ravel()) and group[1] - group[0] > step:
            taken = build.reshape(build.take(flat, 1, swapped), (before, len(group), count, after))
            return build.reshape(build.transpose(taken, (0, 2, 1, 3)), v.shape)
    if len(runs) > _MANY_COPIES:
        if narrow and length * len(indices) <= _LARGEST_MATRIX:
            return build.move_axis(pick_channels(build.move_axis(x, axis, -1), indices), -1, axis)
        if sweep.target.has_gather:
            places = build.const(np.tile(indices, (before, 1)), DType.INT32)
            return build.reshape(ops.GATHER(flat, places), v.shape)
    return _by_copies(x, axis, runs)
