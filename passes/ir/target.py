"""The NPUs, and what each can run: the limits that Vela enforces, as data."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from torch_ethosu.passes.ir import ops
from torch_ethosu.passes.ir.graph import DType, Op, Value

PLAIN_TOSA = "TOSA-1.0+INT"
MAX_RANK = 6
MAX_AXIS = 65_536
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


class Unsupported(Exception):
    """The NPU cannot run this. The message is the reason that the user is given."""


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
                raise Unsupported(reason)

    def _why_not(self, value: Value) -> str | None:
        if value.rank > MAX_RANK and value.op is not ops.CONST:
            return f"it needs a tensor of rank {value.rank}, and the limit is {MAX_RANK}"
        if not self.is_u55 or not value.inputs:
            return None
        npu, operand = f"the Ethos-{self.family.upper()}", value.inputs[0].dtype
        if DType.BOOL in (operand, value.dtype) or not _U55_TYPES.get(value.op, True):
            return f"{npu} has no {value.op} operation"
        if operand not in _U55_TYPES.get(value.op, (operand,)):
            return f"{npu} has no {value.op} operation for {operand}"
        return None


NPUS = tuple(Target(family, macs) for family, sizes in _SIZES.items() for macs in sizes)
