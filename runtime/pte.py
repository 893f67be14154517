"""Reads a ``.pte`` file through the installed ExecuTorch's schema, without importing torch."""

from __future__ import annotations

import functools
import math
import os
import struct
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from .flatbuffer import Table, executorch_schema
from .payload import Payload, read_payload

BACKEND_ID = "EthosUBackend"
INPUT_NAMES_METHOD = "input_names"  # a constant method: the names, separated by commas
QUANTIZE_OPERATORS = (
    "quantized_decomposed::quantize_per_tensor.out",
    "cortex_m::quantize_per_tensor.out",
)
DEQUANTIZE_OPERATORS = (
    "quantized_decomposed::dequantize_per_tensor.out",
    "cortex_m::dequantize_per_tensor.out",
)
PROGRAM_SCHEMA = "schema/program.fbs"
BUNDLE_SCHEMA = "devtools/bundled_program/schema/bundled_program_schema.fbs"

#: The optional extended header, which is outside the schema: its magic, its length, the
#: flatbuffer's size, and the offset of the first segment.
_HEADER, _HEADER_OFFSET, _HEADER_MAGIC = struct.Struct("<4sIQQ"), 8, b"eh00"

#: By the schema's name for a type: torch's name, and the bytes of an element.
DTYPES = {
    "BOOL": ("bool", 1),
    "BYTE": ("uint8", 1),
    "CHAR": ("int8", 1),
    "SHORT": ("int16", 2),
    "INT": ("int32", 4),
    "LONG": ("int64", 8),
    "UINT16": ("uint16", 2),
    "UINT32": ("uint32", 4),
    "UINT64": ("uint64", 8),
    "HALF": ("float16", 2),
    "BFLOAT16": ("bfloat16", 2),
    "FLOAT": ("float32", 4),
    "9": ("complex64", 8),  # ExecuTorch writes these two, although its schema has no names for them
    "10": ("complex128", 16),
    "DOUBLE": ("float64", 8),
}
_ELEMENT_SIZES = dict(DTYPES.values())
SCALAR_FIELDS = {"Int": "int_val", "Bool": "bool_val", "Double": "double_val"}

_T = TypeVar("_T")


@dataclass(frozen=True)
class TensorSpec:
    dtype: str  # as torch names it
    shape: tuple[int, ...]  # the upper bounds, if dynamic
    dim_order: tuple[int, ...]  # the axes in memory, outermost first
    dynamic: bool
    #: The arena and offset that ExecuTorch planned for it. A view has those of its base.
    address: tuple[int, int] | None = field(default=None, repr=False, compare=False)
    #: A constant's bytes or, if it has an address, a mutable buffer's initial bytes.
    data: memoryview | None = field(default=None, repr=False, compare=False)
    #: Whether those bytes are in a separate ``.ptd`` file.
    external: bool = field(default=False, repr=False, compare=False)

    @property
    def nbytes(self) -> int:
        """Zero for a dtype that torch does not have."""
        return math.prod(self.shape) * _ELEMENT_SIZES.get(self.dtype, 0)


@dataclass(frozen=True)
class ValueList:
    """A list of tensors or integers, as indices into the method's values. None is -1."""

    ids: tuple[int, ...]


Value = TensorSpec | ValueList | int | bool | float | str | tuple[float, ...] | None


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

    @functools.cached_property
    def payload(self) -> Payload:
        """Describes an EthosUBackend delegate's data. Raises ExecutionError if it is damaged."""
        return read_payload(self.data)

    @property
    def fast_scratch_size(self) -> int | None:
        """None if the compiler did not record it."""
        digits = self.compile_specs.get("fast_scratch_size", b"")
        return int(digits) if digits.isdigit() else None


@dataclass(frozen=True)
class Step:
    """A call of a CPU operator, such as ``aten::add.out``, or of a delegate.

    ``args`` are indices into the method's values. An operator has its schema's arguments, and then
    what it returns. A delegate has its inputs, and then its outputs.
    """

    target: str | Delegate
    args: tuple[int, ...]


@dataclass(frozen=True)
class Method:
    name: str
    values: tuple[Value, ...] = field(repr=False)
    input_ids: tuple[int, ...]
    output_ids: tuple[int, ...]
    steps: tuple[Step, ...]
    delegates: tuple[Delegate, ...]
    planned_arena_sizes: tuple[int, ...]  # what the firmware provides as planned memory
    has_control_flow: bool = False  # jumps and moves, which ``steps`` leaves out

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
        """Returns how the CPU quantizes this float input, or dequantizes to this float output."""
        for step in self.steps:
            if step.target not in QUANTIZE_OPERATORS + DEQUANTIZE_OPERATORS or len(step.args) < 4:
                continue
            real, integer = step.args[0], step.args[-1]
            if step.target in DEQUANTIZE_OPERATORS:
                real, integer = integer, real
            match self.values[integer], self.values[step.args[1]], self.values[step.args[2]]:
                case TensorSpec(dtype=dtype), float(scale), int(zero_point) if real == value_id:
                    return Quantization(dtype, scale, zero_point)
        return None

    def tensor(self, value_id: int) -> TensorSpec:
        """Returns a value that must be a tensor."""
        if not isinstance(value := self.values[value_id], TensorSpec):
            raise ValueError(f"the program is corrupt: its value {value_id} is not a tensor")
        return value

    def tensor_ids(self, ids: Sequence[int]) -> list[int]:
        """Returns the tensors among these values, and inside those that are lists."""
        flat: list[int] = []
        for each in ids:
            value = self.values[each]
            flat += value.ids if isinstance(value, ValueList) else [each]
        return [each for each in flat if each >= 0 and isinstance(self.values[each], TensorSpec)]

    def storage(self, value_id: int) -> Hashable:
        """Returns a key for a tensor's memory, which its views and later tensors there share."""
        tensor = self.tensor(value_id)
        return tensor.address if tensor.address and tensor.nbytes else value_id

    def operands(self, step: Step) -> tuple[list[int], list[int]]:
        """Returns the tensors that a step reads, and those that it writes."""
        count = len(step.args) - 1
        if isinstance(step.target, Delegate) and step.target.backend == BACKEND_ID:
            count = len(step.target.payload.inputs)
        written = self.tensor_ids(step.args[count:])
        return [each for each in self.tensor_ids(step.args[:count]) if each not in written], written


@dataclass(frozen=True)
class Pte:
    data: bytes = field(repr=False)
    methods: Mapping[str, Method]  # a constant method has no steps, and its outputs are its value

    def method(self, name: str = "forward") -> Method:
        if name not in self.methods:
            raise ValueError(f"the program has no method {name!r}, only {self.callable_methods}")
        return self.methods[name]

    @property
    def callable_methods(self) -> list[str]:
        """The names of the methods that compute something, and are not constants."""
        methods = self.methods.items()
        return [name for name, x in methods if x.steps or x.input_ids or name == "forward"]

    @property
    def shares_state(self) -> bool:
        """Whether the methods' second planned arenas are one, which holds their mutable buffers.

        ExecuTorch's ``share_mutable_buffers`` plans them so, and the file has no other sign of it.
        """
        sizes = {self.methods[name].planned_arena_sizes[1:] for name in self.callable_methods}
        return len(self.callable_methods) > 1 and [len(each) for each in sizes] == [1]

    def constant(self, method: str, key: str) -> Value:
        """Returns the value of a constant method that describes a method, or None.

        Its name is ``{method}_{key}``, or in a program with one method the key alone.
        """
        stored = self.methods.get(f"{method}_{key}")
        if stored is None and (method == "forward" or self.callable_methods == [method]):
            stored = self.methods.get(key)
        return stored.outputs[0] if stored and stored.outputs else None

    def input_names(self, method: str) -> list[str] | None:
        """Returns the names of a method's tensor inputs, or None if the file does not hold them."""
        stored = self.constant(method, INPUT_NAMES_METHOD)
        return None if stored is None else str(stored).split(",")


def read_pte(source: str | os.PathLike[str] | bytes) -> Pte:
    """Reads a path or a file's bytes: a ``.pte``, or the program in a ``.bpte``.

    Raises ValueError if the file is neither, or is damaged.
    """
    if isinstance(source, str | os.PathLike):
        name, data = os.fspath(source), Path(source).read_bytes()
    else:
        name, data = "the program", source if type(source) is bytes else bytes(memoryview(source))
    is_bundle = executorch_schema(BUNDLE_SCHEMA).identifies(data)
    if not (is_bundle or executorch_schema(PROGRAM_SCHEMA).identifies(data)):
        raise ValueError(f"{name} is not a .pte file")
    try:
        if is_bundle:
            data = executorch_schema(BUNDLE_SCHEMA).read(data)["program"]
        methods = _Reader(data).methods()
    except (ValueError, struct.error) as error:
        raise ValueError(f"{name} is truncated or corrupt: {error}") from None
    return Pte(data, {method.name: method for method in methods})


def _segment_base(data: bytes) -> int:
    """Returns the offset of the large data that follows the flatbuffer."""
    if data.startswith(_HEADER_MAGIC, _HEADER_OFFSET):
        *_, base = _HEADER.unpack_from(data, _HEADER_OFFSET)
        return base
    return 0


def _at(items: Sequence[_T], index: int) -> _T:
    if not 0 <= index < len(items):
        raise ValueError("an index is out of range")
    return items[index]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._program = executorch_schema(PROGRAM_SCHEMA).read(data)
        base = _segment_base(data)
        spans = [(base + each["offset"], each["size"]) for each in self._program["segments"]]
        if any(size and start + size > len(data) for start, size in spans):
            raise ValueError("a segment runs past the end of the file")
        self._segments = [memoryview(data)[start : start + size] for start, size in spans]
        self._inline_constants = self._program["constant_buffer"]

    def methods(self) -> list[Method]:
        return [self._method(plan) for plan in self._program["execution_plan"]]

    def _method(self, plan: Table) -> Method:
        values = tuple(self._value(each["val"]) for each in plan["values"])
        operators = [f"{op['name']}.{op['overload']}".rstrip(".") for op in plan["operators"]]
        delegates = tuple(map(self._delegate, plan["delegates"]))

        def checked(ids: Sequence[int]) -> tuple[int, ...]:
            return tuple(_at(range(len(values)), index) for index in ids)

        for value in values:
            if isinstance(value, ValueList):
                checked([index for index in value.ids if index != -1])
        calls = [each["instr_args"] for chain in plan["chains"] for each in chain["instructions"]]
        steps = []
        for call in calls:
            if call.name == "KernelCall":
                steps.append(Step(_at(operators, call["op_index"]), checked(call["args"])))
            elif call.name == "DelegateCall":
                steps.append(Step(_at(delegates, call["delegate_index"]), checked(call["args"])))
        return Method(
            plan["name"],
            values,
            checked(plan["inputs"]),
            checked(plan["outputs"]),
            tuple(steps),
            delegates,
            tuple(plan["non_const_buffer_sizes"][1:]),  # number 0 is reserved
            has_control_flow=any(call.name in ("JumpFalseCall", "MoveCall") for call in calls),
        )

    def _delegate(self, table: Table) -> Delegate:
        index = table["processed"]["index"]
        if table["processed"]["location"] == "SEGMENT":
            data = bytes(_at(self._segments, index))
        else:
            data = _at(self._program["backend_delegate_data"], index)["data"]
        specs = {spec["key"]: spec["value"] for spec in table["compile_specs"]}
        return Delegate(table["id"], data, specs)

    def _value(self, table: Table) -> Value:
        if table.name in SCALAR_FIELDS:
            value = table[SCALAR_FIELDS[table.name]]
            return {"Int": int, "Bool": bool, "Double": float}[table.name](value)
        if table.name in ("IntList", "TensorList", "OptionalTensorList"):
            return ValueList(tuple(table["items"]))
        if table.name in ("BoolList", "DoubleList"):
            return tuple(table["items"])
        if table.name == "String":
            return table["string_val"]
        return self._tensor(table) if table.name == "Tensor" else None

    def _tensor(self, table: Table) -> TensorSpec:
        shape, dim_order = tuple(table["sizes"]), tuple(table["dim_order"])
        if sorted(dim_order) != list(range(len(shape))) or min(shape, default=0) < 0:
            raise ValueError(f"a tensor has the shape {shape} and dim order {dim_order}")
        scalar_type = table["scalar_type"]
        dtype, element_size = DTYPES.get(scalar_type, (f"scalar type {scalar_type}", 0))
        address = None
        if info := table.get("allocation_info"):
            offset = info["memory_offset_low"] | info["memory_offset_high"] << 32
            address = info["memory_id"], offset
        extra = table.get("extra_tensor_info")
        external = extra is not None and extra["location"] == "EXTERNAL"
        data = None
        if (index := table["data_buffer_idx"]) and not external:
            size = math.prod(shape) * element_size
            data = self._stored(index, address is not None, extra)[:size]
            if len(data) != size:
                raise ValueError("a constant runs past the end of its segment")
        dynamic = table["shape_dynamism"] != "STATIC"
        return TensorSpec(dtype, shape, dim_order, dynamic, address, data, external)

    def _stored(self, index: int, mutable: bool, extra: Table | None) -> memoryview:
        """Returns the file's bytes from the start of a tensor's data on."""
        if mutable:
            number = extra["mutable_data_segments_idx"] if extra else 0
            offsets = _at(self._program["mutable_data_segments"], number)
        elif self._inline_constants:
            return memoryview(_at(self._inline_constants, index)["storage"])
        else:
            offsets = self._program["constant_segment"]
        return _at(self._segments, offsets["segment_index"])[_at(offsets["offsets"], index) :]
