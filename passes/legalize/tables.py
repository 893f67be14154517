"""Builds lookup tables, given the quantized result that is wanted for each quantized input."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import INT16_TABLE_STEP
from torch_ethosu.passes.legalize.arithmetic import add, lookup
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import Quantized

_WINDOW = 4 * INT16_TABLE_STEP  # input values that one table covers when it has a knot for each
_MAX_WINDOWS = 8
_TOLERANCE = 2.0**-9  # of the function's span


def all_values(dtype: DType) -> np.ndarray:
    """Returns every value of an integer type, in order."""
    return np.arange(dtype.min, dtype.max + 1)


def interpolated(x: Value, knots: np.ndarray) -> Value:
    """Builds an int16 lookup table that interpolates between 513 knots.

    The U55 fuses an int16 table only with a rescale of exactly 1/128 to int16.
    """
    table = np.clip(np.rint(knots), -32768, 32767).astype(np.int16)
    return build.rescale(ops.TABLE(x, table=table), DType.INT16, 1 / INT16_TABLE_STEP)


def zoom(x: Value, centre: int, dtype: DType, factor: int = 1) -> Value:
    """Returns ``(x - centre) * factor``, saturated to ``dtype``."""
    if x.dtype is DType.INT32:
        near = build.clamp(x, centre - dtype.max - 1, centre + dtype.max)
        return build.rescale(build.binary(ops.SUB, near, centre), dtype, factor)
    if centre:
        x = ops.SUB(build.widen(x), build.widen(build.scalar(centre, x)))
    return build.rescale(x, dtype, factor)


def _sum(parts: list[Value], factor: int) -> Value:
    """Returns the sum of int16 tensors, times ``factor``."""
    qparams = QParams(DType.INT16)
    total = Quantized(parts[0], qparams)
    for part in parts[1:-1]:
        total = add(total, Quantized(part, qparams)).quantized(qparams)
    last = add(total, Quantized(parts[-1], qparams)) if len(parts) > 1 else total
    return last.to(qparams.scaled(1 / factor))


def saturated_at_knots(wanted: np.ndarray) -> np.ndarray:
    """Clips a function to int16, with a straight line in each segment that reaches a limit."""
    clipped = np.clip(wanted, DType.INT16.min, DType.INT16.max)
    places = np.arange(wanted.size)
    lines = np.interp(places, places[::INT16_TABLE_STEP], clipped[::INT16_TABLE_STEP])
    saturates = (clipped != wanted).reshape(-1, INT16_TABLE_STEP).any(1)
    return np.where(np.repeat(saturates, INT16_TABLE_STEP), lines, clipped)


def from_int16(x: Value, wanted: np.ndarray) -> Value:
    """Builds a function from int16 to int16.

    Interpolation misses jumps and poles, so each gets a finer lookup table that corrects it.
    """
    wanted = np.append(wanted, np.clip(2 * wanted[-1] - wanted[-2], -32768, 32767))
    knots = wanted[::INT16_TABLE_STEP]
    error = wanted - np.interp(
        np.arange(wanted.size), np.arange(0, wanted.size, INT16_TABLE_STEP), knots
    )
    tolerance = max(2.0, float(np.ptp(wanted)) * _TOLERANCE)
    patches: list[tuple[int, np.ndarray]] = []
    while (misses := np.flatnonzero(np.abs(error) > tolerance)).size:
        if len(patches) == _MAX_WINDOWS:
            raise Unsupported(
                Reason.SIZE_LIMIT, "it has too many jumps or poles for 16-bit lookup tables"
            )
        start = min(
            int(misses[0]) // INT16_TABLE_STEP * INT16_TABLE_STEP, wanted.size - 1 - _WINDOW
        )
        window = error[start : start + _WINDOW + 1]
        patches.append((start - 32768 + _WINDOW // 2, window.copy()))
        window[:-1] = 0
    if not patches and np.abs(np.diff(knots)).max() < 32767:
        return interpolated(x, knots)
    # At a quarter of the size, no slope and no partial sum can leave int16.
    parts = [
        interpolated(zoom(x, at, DType.INT16, INT16_TABLE_STEP), fix / 4) for at, fix in patches
    ]
    return _sum([interpolated(x, knots / 4), *parts], 4)


def from_int8(x: Value, wanted: np.ndarray, dtype: DType) -> Value:
    """Builds a function from int8 to ``dtype``.

    It is exact, except that a jump of more than half the int16 range costs the last bit or two.
    """
    if dtype is DType.INT8:
        return lookup(x, wanted)
    knots = np.pad(wanted, (128, 129), mode="edge")
    shrink = 1 if np.abs(np.diff(knots)).max() < 32767 else 4
    on_knots = build.rescale(x, DType.INT16, INT16_TABLE_STEP)
    return build.rescale(interpolated(on_knots, knots / shrink), DType.INT16, shrink)


def exactly_near(x: Value, centre: int, wanted: np.ndarray) -> Value:
    """Builds an int8 function of a wider input that varies only at 256 values around ``centre``."""
    return lookup(zoom(x, centre, DType.INT8), wanted)
