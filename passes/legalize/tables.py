"""Any function of one quantized tensor, given the code wanted for each of its codes."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.arithmetic import add, lookup
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import Quantized

_SEGMENT = 128  # codes between two knots of an int16 table
_WINDOW = 4 * _SEGMENT  # codes that one table covers when it has a knot for each
_MOST_WINDOWS = 6
_TOLERANCE = 2.0**-9  # of the function's span


def all_values(dtype: DType) -> np.ndarray:
    return np.arange(dtype.min, dtype.max + 1)


def interpolated(x: Value, knots: np.ndarray) -> Value:
    """The U55 fuses an int16 table only with a rescale of exactly 1/128 to int16."""
    table = np.clip(np.rint(knots), -32768, 32767).astype(np.int16)
    return build.rescale(ops.TABLE(x, table=table), DType.INT16, 1 / _SEGMENT)


def zoom(x: Value, centre: int, dtype: DType, factor: int = 1) -> Value:
    """``(x - centre) * factor``, saturated."""
    if x.dtype is DType.INT32:
        near = build.clamp(x, centre - dtype.max - 1, centre + dtype.max)
        return build.rescale(build.binary(ops.SUB, near, centre), dtype, factor)
    if centre:
        x = ops.SUB(build.widen(x), build.widen(build.scalar(centre, x)))
    return build.rescale(x, dtype, factor)


def _sum(parts: list[Value], factor: int) -> Value:
    qparams = QParams(DType.INT16)
    total = Quantized(parts[0], qparams)
    for part in parts[1:-1]:
        total = add(total, Quantized(part, qparams)).on(qparams)
    last = add(total, Quantized(parts[-1], qparams)) if len(parts) > 1 else total
    return last.to(qparams.scaled(1 / factor))


def from_int16(x: Value, wanted: np.ndarray) -> Value:
    """An int16 result. Interpolation misses steps and poles, so each gets a table of its own."""
    wanted = np.append(wanted, np.clip(2 * wanted[-1] - wanted[-2], -32768, 32767))
    knots = wanted[::_SEGMENT]
    error = wanted - np.interp(np.arange(wanted.size), np.arange(0, wanted.size, _SEGMENT), knots)
    tolerance = max(2.0, float(np.ptp(wanted)) * _TOLERANCE)
    patches: list[tuple[int, np.ndarray]] = []
    while (misses := np.flatnonzero(np.abs(error) > tolerance)).size:
        if len(patches) == _MOST_WINDOWS:
            raise Unsupported(
                Reason.ARGUMENTS, "the function has too many steps or poles for 16-bit tables"
            )
        start = min(int(misses[0]) // _SEGMENT * _SEGMENT, wanted.size - 1 - _WINDOW)
        window = error[start : start + _WINDOW + 1]
        patches.append((start - 32768 + _WINDOW // 2, window.copy()))
        window[:-1] = 0
    if not patches and np.abs(np.diff(knots)).max() < 32767:
        return interpolated(x, knots)
    # At a quarter of the size, no slope and no partial sum can leave int16.
    parts = [interpolated(zoom(x, at, DType.INT16, _SEGMENT), fix / 4) for at, fix in patches]
    return _sum([interpolated(x, knots / 4), *parts], 4)


def from_int8(x: Value, wanted: np.ndarray, dtype: DType) -> Value:
    """Exact, except that a step of more than half the int16 range costs the last bit or two."""
    if dtype is DType.INT8:
        return lookup(x, wanted)
    knots = np.pad(wanted, (128, 129), mode="edge")
    shrink = 1 if np.abs(np.diff(knots)).max() < 32767 else 4
    on_knots = build.rescale(x, DType.INT16, _SEGMENT)
    return build.rescale(interpolated(on_knots, knots / shrink), DType.INT16, shrink)


def exactly_near(x: Value, centre: int, wanted: np.ndarray) -> Value:
    """An int8 function of wide codes that is constant beyond the 256 around ``centre``."""
    return lookup(zoom(x, centre, DType.INT8), wanted)
