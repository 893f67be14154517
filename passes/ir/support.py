"""Checks that a target can run a value, and that Vela compiles it correctly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch_ethosu.passes.ir import ops
from torch_ethosu.passes.ir.graph import DType, Op, Value
from torch_ethosu.passes.ir.refusal import Reason, Refusal, Unsupported
from torch_ethosu.passes.ir.target import (
    MAX_AXIS,
    MAX_DILATION,
    MAX_MUL_SHIFT,
    MAX_PADDED_AVG_POOL_KERNEL,
    MAX_RANK,
    MAX_STRIDE,
    U55_MAX_ARGMAX_CHANNELS,
    U55_MAX_INT32_COPY_AXIS,
    U55_MAX_INT32_REVERSE,
    U55_RESIZE_FACTORS,
    Profile,
    Target,
)

_NARROW = (DType.INT8, DType.INT16)

# The types that the U55 takes as an operator's first operand, where TOSA allows more.
_U55_TYPES: dict[Op, tuple[DType, ...]] = {
    **dict.fromkeys((ops.EQUAL, ops.GREATER, ops.GREATER_EQUAL, ops.SELECT, ops.INTDIV), ()),
    **dict.fromkeys((ops.BITWISE_AND, ops.BITWISE_OR, ops.BITWISE_XOR, ops.BITWISE_NOT), ()),
    **dict.fromkeys((ops.GATHER, ops.SCATTER, ops.COND_IF, ops.WHILE_LOOP), ()),
    ops.LOGICAL_RIGHT_SHIFT: (),
    ops.LOGICAL_LEFT_SHIFT: (DType.INT32,),
    ops.ARITHMETIC_RIGHT_SHIFT: (DType.INT32,),
    ops.MATMUL: (DType.INT8,),
    ops.ARGMAX: (DType.INT8,),
    ops.REDUCE_MAX: _NARROW,
    ops.REDUCE_MIN: _NARROW,
    ops.REVERSE: _NARROW,
}


# The operators of the float profile that take or give integers, besides casts and indices.
_INTEGER_OPS_IN_FLOAT = (
    ops.INPUT,
    ops.CONST,
    ops.IDENTITY,
    ops.ADD,
    ops.SUB,
    ops.MUL,
    ops.INTDIV,
    ops.LOGICAL_LEFT_SHIFT,
    ops.LOGICAL_RIGHT_SHIFT,
)


class _Form(NamedTuple):
    """Some uses of an operator. ``description`` follows the operator's name in a message."""

    description: str
    matches: Callable[[Value], object]
    only_on_u55: bool = False


def _is_general_resize(v: Value) -> bool:
    factors = {v.scale[0] / v.scale[1], v.scale[2] / v.scale[3]}
    has_native_factor = len(factors) == 1 and factors <= set(U55_RESIZE_FACTORS)
    return v.bilinear or not has_native_factor or v.shape[1:3] == (1, 1)


def _is_general_argmax(v: Value) -> bool:
    x = v.inputs[0]
    return (
        v.axis < x.rank - 1
        or x.shape[-1] > U55_MAX_ARGMAX_CHANNELS
        or math.prod(x.shape[:-3]) > 1
        or max(x.shape) > MAX_AXIS
    )


def _is_long_int32_reverse(v: Value) -> bool:
    long = v.dtype is DType.INT32 and len(v.indices) > U55_MAX_INT32_REVERSE
    return long and all(a - b == 1 for a, b in itertools.pairwise(v.indices))


_U55_LACKS = {
    ops.RESIZE: _Form("other than nearest, by 2, 4 or 8", _is_general_resize),
    ops.TAKE: _Form(
        f"that reverses more than {U55_MAX_INT32_REVERSE} 32-bit integers", _is_long_int32_reverse
    ),
    ops.ARGMAX: _Form(
        f"other than over at most {U55_MAX_ARGMAX_CHANNELS} channels of one image",
        _is_general_argmax,
    ),
}


def has_long_steps(window: Value) -> bool:
    """Returns whether a convolution or pool has a stride or dilation beyond the NPU's limit."""
    return max(window.stride) > MAX_STRIDE or max(window.attrs.get("dilation", [1])) > MAX_DILATION


def _is_large_padded_pool(v: Value) -> bool:
    return any(v.pad) and max(v.kernel) > MAX_PADDED_AVG_POOL_KERNEL


def _is_long_int32_copy(v: Value) -> bool:
    return v.dtype is DType.INT32 and max(*v.shape, *v.inputs[0].shape) > U55_MAX_INT32_COPY_AXIS


# What Vela accepts and then miscompiles next to some operators, and no workaround repairs. An
# operator whose rule builds one of these stays on the CPU.
_MISCOMPILED: dict[Op, _Form] = {
    ops.RESCALE: _Form(
        "that rounds twice, or has unsigned data",
        lambda v: v.double_round or v.input_unsigned or v.output_unsigned,
    ),
    ops.CAST: _Form("between integers", lambda v: DType.BOOL not in (v.dtype, v.inputs[0].dtype)),
    ops.MUL: _Form(f"with a shift above {MAX_MUL_SHIFT}", lambda v: v.shift > MAX_MUL_SHIFT),
    ops.MAX_POOL2D: _Form(f"with a stride above {MAX_STRIDE}", has_long_steps),
    ops.AVG_POOL2D: _Form(
        f"with a stride above {MAX_STRIDE}, or padding and a kernel above "
        f"{MAX_PADDED_AVG_POOL_KERNEL}",
        lambda v: has_long_steps(v) or _is_large_padded_pool(v),
    ),
    **dict.fromkeys(
        (ops.NEGATE, ops.CONV3D, ops.TRANSPOSE_CONV2D), _Form("of any kind", lambda _: True)
    ),
    **dict.fromkeys(
        (ops.CONV2D, ops.DEPTHWISE_CONV2D),
        _Form("with run-time weights", lambda v: v.inputs[1].op is not ops.CONST),
    ),
    **dict.fromkeys(
        (ops.SLICE, ops.PAD, ops.CONCAT, ops.TILE, ops.TRANSPOSE, ops.TAKE),
        _Form(
            f"that moves 32-bit data with an axis above {U55_MAX_INT32_COPY_AXIS}",
            _is_long_int32_copy,
            only_on_u55=True,
        ),
    ),
}


def _longest_unsplit_axis(v: Value, target: Target) -> int:
    """Returns the length of the longest axis that neither Vela nor the optimizer can split."""
    if v.op in (ops.CONV2D, ops.ARGMAX) and target.is_npu:
        return v.inputs[0].shape[v.attrs.get("axis", -1)]
    if v.op is ops.MATMUL and not target.has_native_matmul:
        return max(*v.inputs[0].shape, v.shape[2])
    return 0


def _size_refusal(v: Value, target: Target) -> Refusal | None:
    if v.rank > MAX_RANK and v.op is not ops.CONST:
        text = f"it needs a tensor of rank {v.rank}, and the limit is {MAX_RANK}"
    elif (length := _longest_unsplit_axis(v, target)) > MAX_AXIS:
        text = f"its {v.op} has an axis of {length} elements, and the limit is {MAX_AXIS}"
    else:
        return None
    return Refusal(Reason.SIZE_LIMIT, text)


def _u55_refusal(v: Value, target: Target) -> Refusal | None:
    if not target.is_u55 or not v.inputs:
        return None
    text = f"the Ethos-{target.family.upper()} has no {v.op} operation"
    dtype = v.inputs[0].dtype
    allowed = _U55_TYPES.get(v.op, (dtype,))
    if DType.BOOL in (dtype, v.dtype) or not allowed:
        return Refusal(Reason.NEEDS_U85, text)
    if dtype not in allowed:
        return Refusal(Reason.NEEDS_U85, f"{text} for {dtype}")
    if (form := _U55_LACKS.get(v.op)) and form.matches(v):
        return Refusal(Reason.NEEDS_U85, f"{text} {form.description}")
    return None


def is_in_float_profile(v: Value) -> bool:
    """Returns whether TOSA 1.0's float profile has a value's operator for its types."""
    types = {v.dtype, *(x.dtype for x in v.inputs)}
    if v.op in (ops.CAST, ops.GATHER, ops.SCATTER, ops.ARGMAX):
        return DType.FP32 in types
    if v.op in _INTEGER_OPS_IN_FLOAT:
        return len(types) == 1
    return v.op not in (ops.COND_IF, ops.WHILE_LOOP) and types <= {DType.FP32, DType.BOOL}


def _profile_refusal(v: Value, target: Target) -> Refusal | None:
    if target.profile is Profile.INT or is_in_float_profile(v):
        return None
    return Refusal(Reason.DATA_TYPE, f"TOSA's float profile has no {v.op} for {v.inputs[0].dtype}")


def check_supported(values: Iterable[Value], target: Target) -> None:
    """Raises ``Unsupported`` unless the target can run each of the values."""
    for v in values:
        if (
            refusal := _size_refusal(v, target)
            or _u55_refusal(v, target)
            or _profile_refusal(v, target)
        ):
            raise Unsupported(*refusal)


def check_trusted(values: Iterable[Value], target: Target) -> None:
    """Raises ``Unsupported`` if Vela would accept one of the values, but may miscompile it."""
    if not target.is_npu:
        return
    for v in values:
        form = _MISCOMPILED.get(v.op)
        if form and (target.is_u55 or not form.only_on_u55) and form.matches(v):
            raise Unsupported(
                Reason.VELA_DEFECT,
                f"it needs a {v.op} {form.description}, which Vela may miscompile",
            )
