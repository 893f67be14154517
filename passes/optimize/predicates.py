"""Operator groups and questions about a value that several passes share."""

from __future__ import annotations

from torch_ethosu.passes.ir import DType, Shape, Value, build, ops

NARROW = (DType.INT8, DType.INT16)
CONVOLUTIONS = (ops.CONV2D, ops.DEPTHWISE_CONV2D)
WINDOWS = (*CONVOLUTIONS, ops.MAX_POOL2D, ops.AVG_POOL2D)
SHUFFLE_OPS = (ops.RESHAPE, ops.TRANSPOSE)
#: The operators that Vela runs as writes into parts of one tensor.
CONCAT_LIKE = (ops.CONCAT, ops.PAD, ops.TILE)
ACTIVATIONS = (ops.CLAMP, ops.TABLE)


def is_per_channel(v: Value) -> bool:
    """Returns whether ``v`` is a RESCALE with a scale for each channel."""
    return v.op is ops.RESCALE and len(v.shift) > 1


def is_widening(v: Value) -> bool:
    """Returns whether ``v`` rescales int8 or int16 to int32.

    Vela fuses such a RESCALE into the operation that reads it, as that operation's input stage.
    """
    return v.op is ops.RESCALE and v.dtype is DType.INT32 and v.inputs[0].dtype in NARROW


def is_unary(v: Value) -> bool:
    """Returns whether ``v`` applies one function to every element, wherever it stands."""
    return v.op in ACTIVATIONS or (v.op is ops.RESCALE and not is_per_channel(v))


def reshape_operand(x: Value, shape: Shape) -> Value:
    """Reshapes ``x``, but before its widening if any, which must stay next to its reader."""
    staged = is_widening(x) and is_unary(x)
    return x.rebuilt(build.reshape(x.inputs[0], shape)) if staged else build.reshape(x, shape)


def convolution_of(v: Value) -> Value | None:
    """Returns the convolution with constant weights that ``v`` rescales, or None."""
    if v.op is ops.RESCALE and (conv := v.inputs[0]).op in CONVOLUTIONS:
        return conv if all(operand.op is ops.CONST for operand in conv.inputs[1:]) else None
    return None


def kernel_of(v: Value) -> tuple[int, ...]:
    """Returns the height and width of the kernel of a convolution or pool."""
    if v.op in CONVOLUTIONS:
        return v.inputs[1].shape[1:3] if v.op is ops.CONV2D else v.inputs[1].shape[:2]
    return v.kernel


def is_pointwise_convolution(v: Value) -> bool:
    """Returns whether ``v`` is a 1x1 CONV2D without stride or padding."""
    return v.op is ops.CONV2D and kernel_of(v) == v.stride == (1, 1) and not any(v.pad)
