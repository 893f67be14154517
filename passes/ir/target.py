"""The NPUs, and what each can run: the limits that Vela enforces, as data."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch_ethosu.passes.ir import ops
from torch_ethosu.passes.ir.graph import DType, Op, Value
from torch_ethosu.passes.ir.refusal import Reason, Unsupported

PLAIN_TOSA = "TOSA-1.0+INT"
MAX_RANK = 6
MAX_AXIS = 65_536
_LONGEST_FLIP = 1024
# The U55 copies 32-bit data as twice as many 16-bit numbers, and Vela does not split those.
_COPIES = (ops.SLICE, ops.PAD, ops.CONCAT, ops.TILE, ops.TRANSPOSE, ops.TAKE)
_LONGEST_32_BIT_COPY = MAX_AXIS // 2
_SIZES = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_NARROW = (DType.INT8, DType.INT16)

# The types that the U55 and U65 take as an operator's first operand, where TOSA allows more.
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


def _is_unusual_resize(v: Value) -> bool:
    factors = {v.scale[0] / v.scale[1], v.scale[2] / v.scale[3]}
    return v.bilinear or factors not in ({2}, {4}, {8}) or v.shape[1:3] == (1, 1)


def _is_unusual_argmax(v: Value) -> bool:
    x = v.inputs[0]
    return (
        v.axis < x.rank - 1
        or x.shape[-1] > 127
        or math.prod(x.shape[:-3]) > 1
        or max(x.shape) > MAX_AXIS
    )


def _is_long_32_bit_flip(v: Value) -> bool:
    """It would take one copy for each element."""
    long = v.dtype is DType.INT32 and len(v.indices) > _LONGEST_FLIP
    return long and all(a - b == 1 for a, b in itertools.pairwise(v.indices))


_U55_LACKS: dict[Op, tuple[str, Callable[[Value], object]]] = {
    ops.RESIZE: ("other than nearest, by 2, 4 or 8", _is_unusual_resize),
    ops.TAKE: (f"that reverses more than {_LONGEST_FLIP} 32-bit integers", _is_long_32_bit_flip),
    ops.ARGMAX: ("other than over at most 127 channels of one image", _is_unusual_argmax),
}


def _is_split(v: Value) -> bool:
    return max(v.stride) > 3 or max(v.attrs.get("dilation", [1])) > 2


def _has_run_time_weights(v: Value) -> bool:
    return v.inputs[1].op is not ops.CONST


# What Vela accepts and then miscompiles, in some surroundings, and no workaround repairs. No rule
# builds these. Should one ever do so, its operator stays on the CPU.
_MISCOMPILED: dict[Op, tuple[str, Callable[[Value], object]]] = {
    ops.RESCALE: (
        "that rounds twice, or has unsigned data",
        lambda v: v.double_round or v.input_unsigned or v.output_unsigned,
    ),
    ops.CAST: ("between integers", lambda v: DType.BOOL not in (v.dtype, v.inputs[0].dtype)),
    ops.NEGATE: ("of any kind", lambda _: True),
    ops.MUL: ("with a shift above 31", lambda v: v.shift > 31),
    ops.CONV2D: ("with run-time weights", _has_run_time_weights),
    ops.DEPTHWISE_CONV2D: ("with run-time weights", _has_run_time_weights),
    ops.CONV3D: ("of any kind", lambda _: True),
    ops.TRANSPOSE_CONV2D: ("of any kind", lambda _: True),
    ops.MAX_POOL2D: ("with a stride above 3", _is_split),
    ops.AVG_POOL2D: (
        "with a stride above 3, or padding and a kernel above 8",
        lambda v: _is_split(v) or (any(v.pad) and max(v.kernel) > 8),
    ),
}


@dataclass(frozen=True)
class Target:
    """An NPU, or plain TOSA, which is lowered for as the U85 is."""

    family: str
    macs: int = 0

    @staticmethod
    def named(name: str) -> Target:
        """``Ethos-U55-128`` and ``u55-128`` are the same target."""
        text = str(name).strip().lower().replace("_", "-")
        if re.fullmatch(r"tosa-1\.0\+int(\+(int16|int4|cf))*", text):
            return Target("tosa")
        for target in NPUS:
            if text in (target.name, target.name.removeprefix("ethos-")):
                return target
        known = ", ".join([*(target.name for target in NPUS), PLAIN_TOSA])
        raise ValueError(f"unknown target {name!r}; the targets are {known}")

    @property
    def name(self) -> str:
        return f"ethos-{self.family}-{self.macs}" if self.is_npu else PLAIN_TOSA

    @property
    def is_npu(self) -> bool:
        return self.family != "tosa"

    @property
    def is_u55(self) -> bool:
        """True for the U65 as well, which has the U55's instruction set."""
        return self.family in ("u55", "u65")

    def check(self, values: Iterable[Value]) -> None:
        """Raise ``Unsupported`` unless this target runs each of the values."""
        for value in values:
            if reason := self._why_not(value):
                raise Unsupported(
                    Reason.NEEDS_U85 if " has no " in reason else Reason.SIZE_LIMIT, reason
                )  # TEMPORARY

    def check_trusted(self, value: Value) -> None:
        """Raise ``Unsupported`` if Vela takes the value, but cannot be trusted with it."""
        kind, matches = _MISCOMPILED.get(value.op, ("", None))
        if self.is_npu and matches and matches(value):
            raise Unsupported(
                Reason.VELA_DEFECT, f"it needs a {value.op} {kind}, which Vela may miscompile"
            )
        moves_words = self.is_u55 and value.op in _COPIES and value.dtype is DType.INT32
        if moves_words and max(*value.shape, *value.inputs[0].shape) > _LONGEST_32_BIT_COPY:
            raise Unsupported(
                Reason.VELA_DEFECT,
                f"it moves 32-bit data with an axis above {_LONGEST_32_BIT_COPY}, which Vela may "
                "miscompile",
            )

    def _longest_unsplit_axis(self, v: Value) -> int:
        """Vela or the optimizer splits every other long axis."""
        if v.op in (ops.CONV2D, ops.ARGMAX) and self.is_npu:
            return v.inputs[0].shape[v.attrs.get("axis", -1)]
        return max(*v.inputs[0].shape, v.shape[2]) if v.op is ops.MATMUL and self.is_u55 else 0

    def _why_not(self, value: Value) -> str | None:
        if value.rank > MAX_RANK and value.op is not ops.CONST:
            return f"it needs a tensor of rank {value.rank}, and the limit is {MAX_RANK}"
        if (length := self._longest_unsplit_axis(value)) > MAX_AXIS:
            return f"its {value.op} has an axis of {length} elements, and the limit is {MAX_AXIS}"
        if not self.is_u55 or not value.inputs:
            return None
        npu, operand = f"the Ethos-{self.family.upper()}", value.inputs[0].dtype
        if DType.BOOL in (operand, value.dtype) or not _U55_TYPES.get(value.op, True):
            return f"{npu} has no {value.op} operation"
        if operand not in _U55_TYPES.get(value.op, (operand,)):
            return f"{npu} has no {value.op} operation for {operand}"
        kind, lacks = _U55_LACKS.get(value.op, ("", None))
        return f"{npu} has no {value.op} operation {kind}" if lacks and lacks(value) else None


NPUS = tuple(Target(family, macs) for family, sizes in _SIZES.items() for macs in sizes)
