"""Elementwise operators and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from torch_ethosu.passes.ir.graph import DType, Layout, Op, Shape, Value, operator, require

_BOOL, _INT32 = (DType.BOOL,), (DType.INT32,)
_INTEGERS = (DType.INT8, DType.INT16, DType.INT32)
_FLOAT = (DType.FP32,)
_WIDE, _NUMBERS = _INT32 + _FLOAT, _INTEGERS + _FLOAT
_Type = tuple[Shape, DType]
_BYTES = np.arange(256, dtype=np.uint8)


def _broadcast(*operands: Value) -> Shape:
    require(len({x.rank for x in operands}) == 1, "the ranks differ")
    shape = tuple(map(max, zip(*(x.shape for x in operands), strict=True)))
    fits = all(a in (1, b) for x in operands for a, b in zip(x.shape, shape, strict=True))
    require(fits, "the shapes do not broadcast")
    return shape


def _takes(allowed: tuple[DType, ...], result: DType | None = None) -> Callable[..., _Type]:
    """Returns the type rule of an operator whose operands broadcast and share an allowed type."""

    def infer(*operands: Value, **_: Any) -> _Type:
        require(len({x.dtype for x in operands}) == 1, "the types differ")
        require(operands[0].dtype in allowed, f"takes only {', '.join(map(str, allowed))}")
        return _broadcast(*operands), result or operands[0].dtype

    return infer


def _plain(name: str, function: Any, allowed: tuple[DType, ...], result: DType | None = None) -> Op:
    return Op(name, _takes(allowed, result), lambda _, *xs: function(*xs), Layout.ANY, {})


ADD = _plain("ADD", np.add, _WIDE)
SUB = _plain("SUB", np.subtract, _WIDE)
MAXIMUM = _plain("MAXIMUM", np.maximum, _WIDE)
MINIMUM = _plain("MINIMUM", np.minimum, _WIDE)
ABS = _plain("ABS", np.abs, _WIDE)
INTDIV = _plain("INTDIV", lambda a, b: np.trunc(a / np.where(b, b, 1)), _INT32)
CLZ = _plain("CLZ", lambda x: 32 - np.frexp(x.astype(np.uint32))[1], _INT32)
BITWISE_AND = _plain("BITWISE_AND", np.bitwise_and, _INTEGERS)
BITWISE_OR = _plain("BITWISE_OR", np.bitwise_or, _INTEGERS)
BITWISE_XOR = _plain("BITWISE_XOR", np.bitwise_xor, _INTEGERS)
BITWISE_NOT = _plain("BITWISE_NOT", np.invert, _INTEGERS)
LOGICAL_AND = _plain("LOGICAL_AND", np.logical_and, _BOOL)
LOGICAL_OR = _plain("LOGICAL_OR", np.logical_or, _BOOL)
LOGICAL_XOR = _plain("LOGICAL_XOR", np.logical_xor, _BOOL)
LOGICAL_NOT = _plain("LOGICAL_NOT", np.logical_not, _BOOL)
LOGICAL_LEFT_SHIFT = _plain("LOGICAL_LEFT_SHIFT", np.left_shift, _INTEGERS)
EQUAL = _plain("EQUAL", np.equal, _WIDE, DType.BOOL)
GREATER = _plain("GREATER", np.greater, _WIDE, DType.BOOL)
GREATER_EQUAL = _plain("GREATER_EQUAL", np.greater_equal, _WIDE, DType.BOOL)
CEIL = _plain("CEIL", np.ceil, _FLOAT)
COS = _plain("COS", np.cos, _FLOAT)
ERF = _plain("ERF", np.vectorize(math.erf, [np.float32]), _FLOAT)
EXP = _plain("EXP", np.exp, _FLOAT)
FLOOR = _plain("FLOOR", np.floor, _FLOAT)
LOG = _plain("LOG", np.log, _FLOAT)
POW = _plain("POW", np.power, _FLOAT)
RECIPROCAL = _plain("RECIPROCAL", np.reciprocal, _FLOAT)
RSQRT = _plain("RSQRT", lambda x: 1 / np.sqrt(x), _FLOAT)
SIGMOID = _plain("SIGMOID", lambda x: 1 / (1 + np.exp(-x)), _FLOAT)
SIN = _plain("SIN", np.sin, _FLOAT)
TANH = _plain("TANH", np.tanh, _FLOAT)


@operator(_takes(_INTEGERS), Layout.ANY)
def LOGICAL_RIGHT_SHIFT(v: Value, x: np.ndarray, count: np.ndarray) -> Any:
    return (x.astype(np.int64) & ((1 << v.dtype.bits) - 1)) >> count


@operator(_takes(_INTEGERS), Layout.ANY, round=True)
def ARITHMETIC_RIGHT_SHIFT(v: Value, x: np.ndarray, count: np.ndarray) -> Any:
    half = (np.int64(1) << count.astype(np.int64)) >> 1 if v.round else 0
    return (x.astype(np.int64) + half) >> count


def _mul_type(a: Value, b: Value, shift: int) -> _Type:
    require(0 <= shift <= 63 and (not shift or a.dtype is DType.INT32), "only int32 takes a shift")
    return _takes(_NUMBERS, a.dtype if a.dtype is DType.FP32 else DType.INT32)(a, b)


@operator(_mul_type, Layout.ANY, shift=0)
def MUL(v: Value, a: np.ndarray, b: np.ndarray) -> Any:
    if not v.shift:
        return np.multiply(a, b, dtype=v.dtype.numpy)
    return (np.multiply(a, b, dtype=np.int64) + (1 << (v.shift - 1))) >> v.shift


@operator(_takes(_NUMBERS), Layout.ANY, input_zp=0, output_zp=0)
def NEGATE(v: Value, x: np.ndarray) -> Any:
    if v.dtype is DType.FP32:
        return -x
    return np.clip(v.input_zp - x.astype(np.int64) + v.output_zp, v.dtype.min, v.dtype.max)


def _clamp_type(x: Value, low: float, high: float) -> _Type:
    require(x.dtype.min <= low <= high <= x.dtype.max, f"cannot clamp to {low}..{high}")
    return _takes((DType.INT8, DType.INT16, DType.FP32))(x)


@operator(_clamp_type, Layout.ANY)
def CLAMP(v: Value, x: np.ndarray) -> Any:
    return np.clip(x, v.low, v.high)


def _table_type(x: Value, table: np.ndarray) -> _Type:
    _takes((DType.INT8, DType.INT16))(x)
    entries = 256 if x.dtype is DType.INT8 else 513
    require((table.shape, table.dtype) == ((entries,), x.dtype.numpy), f"needs {entries} entries")
    if x.dtype is DType.INT8:
        return x.shape, DType.INT8
    slopes = np.diff(table.astype(np.int32))
    require(slopes.min() >= -32768 and slopes.max() <= 32767, "a slope does not fit int16")
    return x.shape, DType.INT32


@operator(_table_type, Layout.ANY)
def TABLE(v: Value, x: np.ndarray) -> Any:
    """Applies a lookup table. For int16 it interpolates 513 entries, and keeps 7 fraction bits."""
    if x.dtype == np.int8:
        return np.roll(v.table, 128).take(x.view(np.uint8))
    table, index = v.table.astype(np.int32), (x >> 7) + 256
    return (table << 7).take(index) + np.diff(table).take(index) * (x & 127)


def _select_type(condition: Value, a: Value, b: Value) -> _Type:
    require(condition.dtype is DType.BOOL, "the condition must be bool")
    return _broadcast(condition, a, b), _takes(_BOOL + _NUMBERS)(a, b)[1]


@operator(_select_type, Layout.ANY)
def SELECT(_: Value, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> Any:
    return np.where(condition, a, b)


def _cast_type(x: Value, dtype: DType) -> _Type:
    family = _NUMBERS if DType.FP32 in (x.dtype, dtype) else _BOOL + _INTEGERS
    require(dtype in family and dtype is not x.dtype, f"cannot cast to {dtype}")
    return _takes(family, dtype)(x)


@operator(_cast_type, Layout.ANY)
def CAST(v: Value, x: np.ndarray) -> Any:
    """Converts the type. A float is rounded to the nearest integer, and saturates."""
    if x.dtype == np.float32:
        x = np.clip(np.rint(x.astype(np.float64)), v.dtype.min, v.dtype.max)
    return x.astype(v.dtype.numpy)


def _rescale_type(
    x: Value,
    dtype: DType,
    multiplier: tuple[int, ...],
    shift: tuple[int, ...],
    input_zp: int,
    output_zp: int,
    double_round: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> _Type:
    wide = x.dtype is DType.INT48
    require((wide or x.dtype in _INTEGERS) and dtype in _INTEGERS, f"cannot rescale to {dtype}")
    require(len(multiplier) == len(shift), "needs a shift for each multiplier")
    require(len(shift) == 1 or x.shape[-1:] == (len(shift),), "needs 1 scale, or 1 a channel")
    require(min(shift) >= 2 and max(shift) <= 62, "a shift is outside 2..62")
    require(min(multiplier) >= 0 and max(multiplier) < 1 << (15 if wide else 31), "bad multiplier")
    require(not (wide and double_round), "int48 cannot round twice")
    require(not (input_unsigned and output_unsigned), "only one side can be unsigned")
    for side, zp, unsigned in (
        (x.dtype, input_zp, input_unsigned),
        (dtype, output_zp, output_unsigned),
    ):
        low = 0 if unsigned else -128
        require(low <= zp < low + 256 if side is DType.INT8 else not zp, f"{side} zero point {zp}")
    if input_unsigned or output_unsigned:
        require(max(x.dtype.bits, dtype.bits) <= 16, "unsigned data rescales only to 8 or 16 bits")
    return x.shape, dtype


@operator(
    _rescale_type,
    Layout.ANY,
    input_zp=0,
    output_zp=0,
    double_round=False,
    input_unsigned=False,
    output_unsigned=False,
)
def RESCALE(v: Value, x: np.ndarray) -> Any:
    """Requantizes. Per-channel multipliers apply along the last axis, which must then stay last."""
    if x.itemsize == len(v.multiplier) == 1 and x.size > _BYTES.size:
        results = _rescaled(v, _BYTES.view(x.dtype))  # looking them up is several times quicker
        return results.astype(v.dtype.numpy).take(x.view(np.uint8))
    return _rescaled(v, x)


def _rescaled(v: Value, x: np.ndarray) -> np.ndarray:
    # NumPy takes a plain number sooner than an array of one.
    multiplier, shift = (
        int(n[0]) if len(n) == 1 else np.array(n, np.int64) for n in (v.multiplier, v.shift)
    )
    x = np.atleast_1d(x.view(f"u{x.itemsize}") if v.input_unsigned else x)
    result = np.multiply(x, multiplier, dtype=np.int64)
    result += (1 << (shift - 1)) - v.input_zp * multiplier
    if v.double_round:
        result += np.where(x >= v.input_zp, 1 << 30, -(1 << 30)) * (shift > 31)
    result >>= shift
    low = (0 if v.output_unsigned else v.dtype.min) - v.output_zp
    np.clip(result, np.int64(low), np.int64(low + (1 << v.dtype.bits) - 1), out=result)
    return np.add(result, v.output_zp, out=result) if v.output_zp else result


def _reduction(name: str, function: Any, allowed: tuple[DType, ...]) -> Op:
    def infer(x: Value, axis: int) -> _Type:
        require(0 <= axis < x.rank, f"has no axis {axis}")
        return (*x.shape[:axis], 1, *x.shape[axis + 1 :]), _takes(allowed)(x)[1]

    return Op(name, infer, lambda v, x: function(x, v.axis, keepdims=True), Layout.AXES, {})


def _sum(x: np.ndarray, axis: int, keepdims: bool) -> Any:
    """Sums floats in float64, so that the order in memory has next to no effect."""
    return x.sum(axis, np.float64 if x.dtype == np.float32 else None, keepdims=keepdims)


REDUCE_SUM = _reduction("REDUCE_SUM", _sum, _WIDE)
REDUCE_MAX = _reduction("REDUCE_MAX", np.max, _NUMBERS)
REDUCE_MIN = _reduction("REDUCE_MIN", np.min, _NUMBERS)
REDUCE_ANY = _reduction("REDUCE_ANY", np.any, _BOOL)
REDUCE_ALL = _reduction("REDUCE_ALL", np.all, _BOOL)


def _argmax_type(x: Value, axis: int) -> _Type:
    require(0 <= axis < x.rank, f"has no axis {axis}")
    _takes((DType.INT8, DType.INT16, DType.FP32))(x)
    return x.shape[:axis] + x.shape[axis + 1 :], DType.INT32


@operator(_argmax_type)
def ARGMAX(v: Value, x: np.ndarray) -> Any:
    return x.argmax(v.axis)
