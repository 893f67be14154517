"""Describes a .pte file without importing torch or ExecuTorch.

Field numbers are positions in the tables of ExecuTorch's ``schema/program.fbs``.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from .flatbuffer import Table
from .payload import Payload, read_payload

BACKEND_ID = "EthosUBackend"

_DTYPES = {
    0: "uint8",
    1: "int8",
    2: "int16",
    3: "int32",
    4: "int64",
    5: "float16",
    6: "float32",
    7: "float64",
    11: "bool",
    15: "bfloat16",
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
_INT, _BOOL, _DOUBLE, _TENSOR, _STRING = 2, 3, 4, 5, 6  # in the union KernelTypes
_KERNEL_CALL, _DELEGATE_CALL = 1, 2  # in the union InstructionArguments
_QUANTIZE = "quantized_decomposed::quantize_per_tensor.out"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor.out"

_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorSpec:
    dtype: str  # as torch names it
    shape: tuple[int, ...]  # the upper bounds, if dynamic
    dim_order: tuple[int, ...]  # the axes in memory, outermost first
    dynamic: bool


# None also stands for lists, which this module does not read.
Value = TensorSpec | int | bool | float | str | None


@dataclass(frozen=True)
class Quantization:
    dtype: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Delegate:
    backend: str
    data: bytes = field(repr=False)
    compile_specs: Mapping[str, bytes]

    @property
    def payload(self) -> Payload:
        """For an EthosUBackend delegate. Raises ExecutionError if it is damaged."""
        return read_payload(self.data)

    @property
    def fast_scratch_size(self) -> int | None:
        """None if the compiler did not record it."""
        digits = self.compile_specs.get("fast_scratch_size", b"")
        return int(digits) if digits.isdigit() else None


@dataclass(frozen=True)
class Step:
    """A call of a CPU operator, such as ``aten::add.out``, or of a delegate."""

    target: str | Delegate
    args: tuple[int, ...]  # indices into the method's values: inputs, then outputs


@dataclass(frozen=True)
class Method:
    name: str
    values: tuple[Value, ...] = field(repr=False)
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    steps: tuple[Step, ...]
    delegates: tuple[Delegate, ...]
    planned_arena_sizes: tuple[int, ...]  # what the firmware provides as planned memory

    @property
    def inputs(self) -> list[Value]:
        return [self.values[i] for i in self.input_ids]

    @property
    def outputs(self) -> list[Value]:
        return [self.values[i] for i in self.output_ids]

    @property
    def cpu_operators(self) -> list[str]:
        return [step.target for step in self.steps if isinstance(step.target, str)]

    def quantization(self, value_id: int) -> Quantization | None:
        """How the CPU quantizes this float input, or dequantizes to this float output."""
        for step in self.steps:
            if step.target not in (_QUANTIZE, _DEQUANTIZE) or len(step.args) < 4:
                continue
            source, result = step.args[0], step.args[-1]
            real, integer = (source, result) if step.target == _QUANTIZE else (result, source)
            match self.values[integer], self.values[step.args[1]], self.values[step.args[2]]:
                case TensorSpec(dtype=dtype), float(scale), int(zero_point) if real == value_id:
                    return Quantization(dtype, scale, zero_point)
        return None


@dataclass(frozen=True)
class Pte:
    data: bytes = field(repr=False)
    methods: Mapping[str, Method]  # a constant method has no steps, and its outputs are its value

    def method(self, name: str = "forward") -> Method:
        if name not in self.methods:
            raise ValueError(f"the program has no method {name!r}, only {list(self.methods)}")
        return self.methods[name]


def read_pte(source: str | os.PathLike[str] | bytes) -> Pte:
    """Reads a path or a file's bytes. Raises ValueError if it is no .pte file, or a damaged one."""
    if isinstance(source, str | os.PathLike):
        name, data = os.fspath(source), Path(source).read_bytes()
    else:
        name, data = "the program", bytes(memoryview(source))
    if data[4:8] != b"ET12":
        raise ValueError(f"{name} is not a .pte file")
    try:
        program = Table.root(data)
        inline, segments = [table.blob(0) for table in program.tables(3)], _segments(data, program)
        methods = [_method(plan, inline, segments) for plan in program.tables(1)]
    except (ValueError, struct.error) as error:
        raise ValueError(f"{name} is truncated or corrupt: {error}") from None
    return Pte(data, {method.name: method for method in methods})


def _segments(data: bytes, program: Table) -> list[memoryview]:
    """Large data follows the flatbuffer, at an offset that an optional header gives."""
    base = struct.unpack_from("<Q", data, 24)[0] if data[8:12] == b"eh00" else 0
    spans = [(base + table.scalar(0, "Q"), table.scalar(1, "Q")) for table in program.tables(4)]
    if any(size and start + size > len(data) for start, size in spans):
        raise ValueError("a segment runs past the end of the file")
    return [memoryview(data)[start : start + size] for start, size in spans]


def _at(items: Sequence[_T], index: int) -> _T:
    if not 0 <= index < len(items):
        raise ValueError("an index is out of range")
    return items[index]


def _method(plan: Table, inline: Sequence[bytes], segments: Sequence[memoryview]) -> Method:
    values = tuple(map(_value, plan.tables(2)))
    operators = [f"{op.text(0)}.{op.text(1)}".rstrip(".") for op in plan.tables(6)]
    delegates = tuple(_delegate(table, inline, segments) for table in plan.tables(7))

    def ids(table: Table, number: int) -> tuple[int, ...]:
        return tuple(_at(range(len(values)), index) for index in table.scalars(number, "i"))

    targets: dict[int, Sequence[str | Delegate]] = {
        _KERNEL_CALL: operators,
        _DELEGATE_CALL: delegates,
    }
    steps = []
    for instruction in (each for chain in plan.tables(5) for each in chain.tables(2)):
        if (kind := instruction.scalar(0, "B")) in targets:
            call = instruction.table(1)
            steps.append(Step(_at(targets[kind], call.scalar(0, "i")), ids(call, 1)))
    arenas = plan.scalars(8, "q")[1:]  # number 0 is reserved
    return Method(plan.text(0), values, ids(plan, 3), ids(plan, 4), tuple(steps), delegates, arenas)


def _delegate(table: Table, inline: Sequence[bytes], segments: Sequence[memoryview]) -> Delegate:
    reference = table.table(1)
    index = reference.scalar(1, "I")
    data = bytes(_at(segments, index)) if reference.scalar(0, "b") else _at(inline, index)
    return Delegate(table.text(0), data, {spec.text(0): spec.blob(1) for spec in table.tables(2)})


def _value(evalue: Table) -> Value:
    kind = evalue.scalar(0, "B")
    if kind not in (_INT, _BOOL, _DOUBLE, _TENSOR, _STRING):
        return None
    table = evalue.table(1)
    if kind == _INT:
        return table.scalar(0, "q")
    if kind == _BOOL:
        return bool(table.scalar(0, "B"))
    if kind == _DOUBLE:
        return float(table.scalar(0, "d"))
    if kind == _STRING:
        return table.text(0)
    code, shape, dim_order = table.scalar(0, "b"), table.scalars(2, "i"), table.scalars(3, "B")
    if sorted(dim_order) != list(range(len(shape))) or min(shape, default=0) < 0:
        raise ValueError(f"a tensor has the shape {shape} and dim order {dim_order}")
    dtype = _DTYPES.get(code, f"scalar type {code}")
    return TensorSpec(dtype, shape, dim_order, dynamic=table.scalar(8, "b") != 0)
