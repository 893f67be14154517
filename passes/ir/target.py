"""The NPUs: their names, their capabilities, and every hardware limit and constant.

``support.py`` checks values against these. Thresholds that only tune one pass stay in that pass.
Throughout, "the U55" includes the U65, which has the same instruction set.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from torch_ethosu.passes.ir.graph import DType

PLAIN_TOSA, FLOAT_TOSA = "TOSA-1.0+INT", "TOSA-1.0+FP"
#: What may follow a profile in a target's name: TOSA 1.0's extensions, and its level.
_TOSA_SUFFIXES = {
    "int": {"int16", "int4", "var", "cf", "8k"},
    "fp": {"bf16", "fp8e4m3", "fp8e5m2", "fft", "var", "cf", "8k"},
}
_MAC_COUNTS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}

# Tensors.
#: The highest rank that TOSA and Vela accept.
MAX_RANK = 6
#: The longest axis of one NPU operation: the size registers have 16 bits.
MAX_AXIS = 65_536
#: The longest axis of int32 data that the U55 can move. It copies each element as two int16
#: elements, and Vela does not split the longer axis that results.
U55_MAX_INT32_COPY_AXIS = MAX_AXIS // 2

# Convolutions and pools.
#: The longest stride that the NPU runs as one operation.
MAX_STRIDE = 3
#: The longest dilation that the NPU runs as one operation.
MAX_DILATION = 2
#: The tallest kernel that the NPU runs as one operation.
MAX_KERNEL_HEIGHT = 64
#: The most taps, height times width, of a kernel.
MAX_KERNEL_AREA = 4096
#: The longest kernel side of an average pool that has padding.
MAX_PADDED_AVG_POOL_KERNEL = 8
#: The most padding on one side of a window: the padding registers have 7 bits.
MAX_PADDING = 127

# Parallelism. An operation on fewer channels leaves part of the NPU idle.
#: The channels of a brick, the unit of the NHCWB16 layout in which the NPU stores tensors. A
#: convolution also takes this many input channels at once.
BRICK_CHANNELS = 16
#: The channels of a microblock, the smallest part of a result that the NPU computes at once.
MICROBLOCK_CHANNELS = 8

# Weight streams of the U55 and U65.
#: The most weights that Vela puts into one slice of a stream.
MAX_SLICE_WEIGHTS = 32_767
#: The input channels that the stream of an int8 convolution lists together. Zeros fill the last.
WEIGHT_INPUT_BLOCK = 32
#: The most input channels for which Vela lists a 1x1 convolution's weights in another order.
MAX_PART_KERNEL_CHANNELS = 8
#: The longest sum of a MATMUL that runs as a convolution: one slice must hold a brick of columns.
MAX_CONVOLVED_MATMUL_DEPTH = 2016

# Arithmetic.
#: The U55 adds operands of different scales in one operation only if the larger of the two input
#: multipliers is exactly this. The key is the operands' type.
ADD_MULTIPLIER = {DType.INT8: 2**19, DType.INT16: 2**14}
#: The bits that the magnitude of a bias may take, by activation type. The rest of the accumulator
#: is left for the products.
BIAS_BITS = {DType.INT8: 29, DType.INT16: 38}
#: The width of the signed field in which the NPU stores a bias.
BIAS_FIELD_BITS = 40
#: The largest sum of one channel's absolute weights with which, beside a bias of ``BIAS_BITS``,
#: int8 activations cannot overflow the 32-bit accumulator.
MAX_WEIGHT_SUM = 3 * 2**29 // 255
#: The most products of two 9-bit numbers that the 32-bit accumulator of a MATMUL holds.
MAX_MATMUL_DEPTH = 32_768
#: The largest shift of a MUL that Vela compiles correctly.
MAX_MUL_SHIFT = 31
#: The input values between two entries of an int16 lookup table. TABLE interpolates between them,
#: and its result is this many times too large.
INT16_TABLE_STEP = 128

# Other operators.
#: Each side of the result of a RESIZE must be shorter than this.
RESIZE_SIDE_LIMIT = 16_384
#: The factors by which the U55 can resize, nearest neighbour only and alike on both axes.
U55_RESIZE_FACTORS = (2, 4, 8)
#: The largest factor by which the U85 can resize.
U85_MAX_RESIZE_FACTOR = 64
#: The most channels of an ARGMAX on the U55.
U55_MAX_ARGMAX_CHANNELS = 127
#: The axis of an ARGMAX on the U85 must be shorter than this.
U85_ARGMAX_AXIS_LIMIT = 32_768
#: The longest int32 axis that is reversed on the U55, which takes one copy for each element.
U55_MAX_INT32_REVERSE = 1024
#: The most elementwise operations that the U85 chains without storing their results.
U85_MAX_CHAIN_LENGTH = 4

# TOSA's level 8K, which plain TOSA keeps to. Its highest rank is ``MAX_RANK``.
LEVEL_8K_MAX_KERNEL = 8192
LEVEL_8K_MAX_STRIDE = 8192
LEVEL_8K_MAX_SCALE = 256
LEVEL_8K_MAX_TENSOR_BYTES = 2**31 - 1
LEVEL_8K_MAX_NESTING = 6
LEVEL_8K_MAX_TENSOR_LIST = 64

# Costs that Vela's estimate leaves out.
#: The cycles that it takes to start one NPU operation.
CYCLES_TO_START_OPERATION = 100
#: The cycles for each element of a U55 transpose that moves the last axis, times the NPU's MAC
#: count. It runs as pools that use one channel of each microblock.
U55_TRANSPOSE_MAC_CYCLES = 1024


class Profile(enum.Enum):
    """TOSA's two profiles. Every NPU has the integer one."""

    INT = enum.auto()
    FP = enum.auto()


def _tosa_family(text: str) -> str | None:
    """Returns the family for a lower-case name such as ``tosa-1.0+int+int16``, if it is one.

    What is written for one profile is valid where both are declared, so FP stands for both.
    """
    version, *parts = text.split("+")
    profiles = _TOSA_SUFFIXES.keys() & parts
    known = profiles.union(*(_TOSA_SUFFIXES[each] for each in profiles))
    if version not in ("tosa-1.0", "tosa-1.0.0") or not profiles or not known.issuperset(parts):
        return None
    return "tosa-fp" if "fp" in profiles else "tosa"


@dataclass(frozen=True)
class Target:
    """An NPU, or a profile of plain TOSA, which has the capabilities of the U85."""

    family: str
    macs: int = 0

    @staticmethod
    def named(name: str) -> Target:
        """Returns the target with this name. ``Ethos-U55-128`` and ``u55-128`` are the same."""
        text = str(name).strip().lower().replace("_", "-")
        if family := _tosa_family(text):
            return Target(family)
        for target in NPUS:
            if text in (target.name, target.name.removeprefix("ethos-")):
                return target
        known = ", ".join([*(target.name for target in NPUS), PLAIN_TOSA, FLOAT_TOSA])
        raise ValueError(f"unknown target {name!r}; the targets are {known}")

    @property
    def name(self) -> str:
        if self.is_npu:
            return f"ethos-{self.family}-{self.macs}"
        return FLOAT_TOSA if self.profile is Profile.FP else PLAIN_TOSA

    @property
    def profile(self) -> Profile:
        return Profile.FP if self.family == "tosa-fp" else Profile.INT

    @property
    def is_npu(self) -> bool:
        return self.family in _MAC_COUNTS

    @property
    def is_u55(self) -> bool:
        """Whether it is a U55 or a U65. Prefer a capability below, which says what is asked."""
        return self.family in ("u55", "u65")

    @property
    def cores(self) -> int:
        """The number of cores. Only the U65-512 has two."""
        return 2 if (self.family, self.macs) == ("u65", 512) else 1

    @property
    def address_bits(self) -> int:
        """The width of an address on the NPU's buses."""
        return 32 if self.family == "u55" else 40

    @property
    def microblock_depth(self) -> int:
        """The output channels that one core of a U55 or U65 computes at once."""
        return 4 if self.macs == 32 else MICROBLOCK_CHANNELS

    @property
    def has_bool(self) -> bool:
        """Whether it has bool tensors, comparisons and SELECT."""
        return not self.is_u55

    @property
    def has_bitwise(self) -> bool:
        """Whether it has BITWISE_AND, BITWISE_OR, BITWISE_XOR and BITWISE_NOT."""
        return not self.is_u55

    @property
    def has_int_divide(self) -> bool:
        """Whether it has INTDIV."""
        return not self.is_u55

    @property
    def has_gather(self) -> bool:
        """Whether it has GATHER, which reads at run-time indices."""
        return not self.is_u55

    @property
    def has_scatter(self) -> bool:
        """Whether it has SCATTER, which writes at run-time indices."""
        return not self.is_u55

    @property
    def has_control_flow(self) -> bool:
        """Whether it has COND_IF and WHILE_LOOP."""
        return not self.is_u55

    @property
    def has_native_matmul(self) -> bool:
        """Whether MATMUL is one operation. Otherwise Vela builds it from products and sums."""
        return not self.is_u55

    @property
    def has_int16_matmul(self) -> bool:
        """Whether MATMUL takes int16 operands."""
        return not self.is_u55

    @property
    def has_general_argmax(self) -> bool:
        """Whether ARGMAX takes int16 data, any axis, and more than 127 elements."""
        return not self.is_u55

    @property
    def has_general_resize(self) -> bool:
        """Whether RESIZE can be bilinear, and have factors beyond ``U55_RESIZE_FACTORS``."""
        return not self.is_u55

    @property
    def has_min_pool(self) -> bool:
        """Whether REDUCE_MIN is one operation."""
        return not self.is_u55

    @property
    def has_int32_min_max_reduction(self) -> bool:
        """Whether REDUCE_MAX and REDUCE_MIN take int32 data."""
        return not self.is_u55

    @property
    def has_int32_reverse(self) -> bool:
        """Whether REVERSE takes int32 data."""
        return not self.is_u55

    @property
    def has_int32_rescale(self) -> bool:
        """Whether a RESCALE from or to int32 can stand alone. Otherwise Vela makes it a MUL."""
        return not self.is_u55

    @property
    def has_two_way_broadcast(self) -> bool:
        """Whether one elementwise operation can broadcast both of its operands."""
        return not self.is_u55

    @property
    def has_native_transpose(self) -> bool:
        """Whether an operation can write its result transposed. Otherwise pools transpose it."""
        return not self.is_u55

    @property
    def has_fast_elementwise(self) -> bool:
        """Whether int8 elementwise operations are quicker than pools and depthwise convolutions."""
        return not self.is_u55


NPUS = tuple(Target(family, macs) for family, counts in _MAC_COUNTS.items() for macs in counts)
