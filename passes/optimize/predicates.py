"""What several passes need to know about a value."""

from __future__ import annotations

from torch_ethosu.passes.ir import DType, Shape, Value, build, ops

NARROW = (DType.INT8, DType.INT16)
CONVOLUTIONS = (ops.CONV2D, ops.DEPTHWISE_CONV2D)
WINDOWS = (*CONVOLUTIONS, ops.MAX_POOL2D, ops.AVG_POOL2D)
SHUFFLE_OPS = (ops.RESHAPE, ops.TRANSPOSE)
CONCAT_LIKE = (ops.CONCAT, ops.PAD, ops.TILE)
ACTIVATIONS = (ops.CLAMP, ops.TABLE)


def is_per_channel(v: Value) -> bool:
    return v.op is ops.RESCALE and len(v.shift) > 1


def is_widening(v: Value) -> bool:
    """A RESCALE to int32, which is the input stage of the operation that reads it."""
    return v.op is ops.RESCALE and v.dtype is DType.INT32 and v.inputs[0].dtype in NARROW


def is_unary(v: Value) -> bool:
    """One function for every element, which any movement of the elements commutes with."""
    return v.op in ACTIVATIONS or (v.op is ops.RESCALE and not is_per_channel(v))


def reshape_operand(x: Value, shape: Shape) -> Value:
    """A reshape, before the widening if there is one, so that it stays next to its reader."""
    staged = is_widening(x) and is_unary(x)
    return x.rebuilt(build.reshape(x.inputs[0], shape)) if staged else build.reshape(x, shape)


def convolution_of(v: Value) -> Value | None:
    """The convolution with constant weights that ``v`` is the RESCALE of."""
    if v.op is ops.RESCALE and (conv := v.inputs[0]).op in CONVOLUTIONS:
        return conv if all(operand.op is ops.CONST for operand in conv.inputs[1:]) else None
    return None


def kernel_of(v: Value) -> tuple[int, ...]:
    if v.op in CONVOLUTIONS:
        return v.inputs[1].shape[1:3] if v.op is ops.CONV2D else v.inputs[1].shape[:2]
    return v.kernel


def is_pointwise_convolution(v: Value) -> bool:
    return v.op is ops.CONV2D and kernel_of(v) == v.stride == (1, 1) and not any(v.pad)
