"""Quantize and dequantize, with ExecuTorch's float32 arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...pte import DEQUANTIZE_OPERATORS, QUANTIZE_OPERATORS
from ..builder import KernelBuilder, in_memory_order
from ..c_types import C_TYPES, literal
from ..graph import UnsupportedProgram
from ..views import View
from .registry import rule

# Helium's widening load for each dtype.
_LOADS = {
    "int8": "vldrbq_z_s32(in + i, active)",
    "uint8": "vreinterpretq_s32_u32(vldrbq_z_u32(in + i, active))",
    "int16": "vldrhq_z_s32(in + i, active)",
    "uint16": "vreinterpretq_s32_u32(vldrhq_z_u32(in + i, active))",
}


def _check(real: View, quantized: View, scale: float, zero_point: int) -> None:
    if real.dtype != "float32" or quantized.dtype not in (*_LOADS, "int32"):
        raise UnsupportedProgram(f"between {real.dtype} and {quantized.dtype}")
    # Helium flushes subnormal numbers to zero, which changes no result within these bounds.
    if not 2.0**-120 <= scale <= 2.0**120 or abs(zero_point) > 2**16:
        raise UnsupportedProgram(f"with the scale {scale} and the zero point {zero_point}")
    if real.count != quantized.count:
        raise ValueError("its operands differ in size")


@rule(*QUANTIZE_OPERATORS)
def _quantize(
    k: KernelBuilder, x: View, scale: float, zero_point: int, low: int, high: int, _: int, out: View
) -> None:
    _check(x, out, scale, zero_point)
    if out.dtype == "int32":
        raise UnsupportedProgram("to int32")
    bits = 8 if out.dtype in ("int8", "uint8") else 16
    k.require("helium.c")
    k.require("round.c")
    store = "vstrbq_p_s32" if bits == 8 else "vstrhq_p_s32"
    k.require("quantize.c", dtype=out.dtype, type=C_TYPES[out.dtype], bits=bits, store=store)
    inverse = literal(float(np.float32(1) / np.float32(scale)), "float32")
    limits = f"{literal(low, out.dtype)}, {literal(high, out.dtype)}"
    # ExecuTorch's kernel also goes through both tensors in memory order.
    operands = f"&{k[x]}, &{k[out]}, {x.count}"
    k.line(f"quantize_to_{out.dtype}({operands}, {inverse}, {zero_point}, {limits});")


@rule(*DEQUANTIZE_OPERATORS)
def _dequantize(k: KernelBuilder, x: View, scale: float, zero_point: int, *rest: Any) -> None:
    out, factor = rest[-1], literal(scale, "float32")
    _check(out, x, scale, zero_point)
    if x.dtype == "int32":
        with k.loop(*in_memory_order(out, x)) as (real, quantized):
            k.line(f"{k[real]} = (float)((int64_t){k[quantized]} - ({zero_point})) * {factor};")
        return
    k.require("helium.c")
    k.require("dequantize.c", dtype=x.dtype, type=C_TYPES[x.dtype], load=_LOADS[x.dtype])
    k.line(f"dequantize_from_{x.dtype}(&{k[x]}, &{k[out]}, {x.count}, {factor}, {zero_point});")


def _dequantize_groups(
    k: KernelBuilder, out: View, x: View, scales: View, zero_points: View | None
) -> None:
    """Dequantizes with a scale, and perhaps a zero point, for each index of the first axis."""
    if out.dtype != "float32" or x.dtype not in _LOADS:
        raise UnsupportedProgram(f"between {out.dtype} and {x.dtype}")
    qparams = [scales] if zero_points is None else [scales, zero_points]
    with k.loop(out, x, *qparams, axes=1) as (real_group, group, scale, *zero_point):
        factor = k.variable("float32", k.load(scale, "float32"))
        offset = k.variable("float32", k.load(zero_point[0] if zero_point else 0, "float32"))
        with k.loop(real_group, group) as (real, quantized):
            k.line(f"{k[real]} = ((float){k[quantized]} - {offset}) * {factor};")


@rule("quantized_decomposed::dequantize_per_channel.out")
def _dequantize_per_channel(
    k: KernelBuilder, x: View, scales: View, zero_points: View | None, axis: int, *rest: Any
) -> None:
    _dequantize_groups(k, rest[-1].to_front(axis), x.to_front(axis), scales, zero_points)


@rule("quantized_decomposed::embedding_byte.out", "quantized_decomposed::embedding_byte.dtype_out")
def _quantized_embedding(
    k: KernelBuilder,
    table: View,
    scales: View,
    zero_points: View | None,
    low: int,
    high: int,
    indices: View,
    *rest: Any,
) -> None:
    rows, width = table.shape
    groups = scales.count // rows

    def grouped(row: View) -> View:
        strides = row.strides[0] * (width // groups), row.strides[0]
        return View(row.buffer, (groups, width // groups), strides, row.offset, row.terms)

    with k.loop(indices, rest[-1], axes=indices.rank) as (index, out):
        j = k.index(index, rows)
        scale = scales.select(0, j).at_least_1d()
        zero_point = zero_points and zero_points.select(0, j).at_least_1d()
        _dequantize_groups(k, grouped(out), grouped(table.select(0, j)), scale, zero_point)
