"""C's spelling of dtypes, constants and casts."""

from __future__ import annotations

import math

import numpy as np

from .graph import UnsupportedProgram

C_TYPES = {
    "bool": "uint8_t",
    "uint8": "uint8_t",
    "int8": "int8_t",
    "uint16": "uint16_t",
    "int16": "int16_t",
    "int32": "int32_t",
    "int64": "int64_t",
    "float32": "float",
    "float64": "double",
}

Scalar = bool | int | float


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def element_size(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def promote(*dtypes: str) -> str:
    """Returns the dtype in which ExecuTorch combines tensors of these dtypes."""
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    return np.result_type(*(floats or dtypes)).name


def literal(value: Scalar, dtype: str) -> str:
    """Returns a C constant with exactly the value that ``value`` has in this dtype."""
    if dtype == "bool":
        return str(int(bool(value)))
    if is_float(dtype):
        with np.errstate(over="ignore"):
            number = np.dtype(dtype).type(value)
        if not math.isfinite(number):
            infinity = "-INFINITY" if number < 0 else "INFINITY"
            return "NAN" if math.isnan(number) else infinity
        return np.format_float_scientific(number, trim="0") + ("f" if dtype == "float32" else "")
    limits = np.iinfo(dtype)
    if not limits.min <= value <= limits.max:
        raise UnsupportedProgram(f"{value} does not fit {dtype}")
    if limits.bits >= 32 and value == limits.min:
        return f"INT{limits.bits}_MIN"
    return f"INT64_C({int(value)})" if abs(value) >= 2**31 else str(int(value))
