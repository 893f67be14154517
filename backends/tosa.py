"""Writes a graph as a TOSA 1.0 flatbuffer, and runs one on the TOSA reference model."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tosa_serializer as ts

from torch_ethosu.backends.tosa_file import BlockWriter, flatbuffer_of
from torch_ethosu.passes.ir import DType, Graph, Shape, Value, ops
from torch_ethosu.runtime.reference_model import run_reference as run_reference

_PROPAGATE = ts.NanPropagationMode.PROPAGATE
#: Vela's time and memory grow with the square of a tensor's readers.
_MAX_READERS = 32


class _Block:
    """Writes one graph as the only block of a TOSA region."""

    def __init__(self, name: str, graph: Graph) -> None:
        self.name, self.block = name, BlockWriter(name)
        self.counter = itertools.count()
        self.names: dict[Value, list[str]] = {}
        #: The name of each zero point, shift and shape so far, once for each reader it can take.
        self.spare: dict[Any, list[str]] = {}
        self.regions: list[tuple[str, Graph]] = []
        self.sources: list[Value | None] = []
        for value in graph.values():
            self.names[value] = self.write(value)
        self.block.inputs += [self.names[value][0] for value in graph.inputs]
        self.block.outputs += [self.names[value][0] for value in graph.outputs]

    def new_name(self) -> str:
        return f"{self.name}_{next(self.counter)}"

    def emit(self, op: str, inputs: list[str], outputs: list[str], *attributes: Any) -> None:
        attribute = ts.TosaSerializerAttribute()
        attribute.setAttribute(getattr(ts.Op, op), *attributes)
        self.block.add_operator(getattr(ts.Op, op), inputs, outputs, attribute)
        self.sources.append(None)

    def tensor(self, shape: Shape, dtype: DType, data: np.ndarray | None = None) -> str:
        name = self.new_name()
        self.block.add_tensor(name, list(shape), getattr(ts.DType, dtype.name), data)
        return name

    def const(self, data: Any, dtype: DType) -> str:
        data = np.asarray(data).astype(dtype.numpy, copy=False)
        name = self.tensor(data.shape, dtype, np.ascontiguousarray(data).ravel())
        self.emit("CONST", [], [name])
        return name

    def numbers(self, numbers: Sequence[int], dtype: DType) -> str:
        """Returns a constant that stands for an attribute. Operators share equal ones."""
        if not self.spare.get(key := (dtype, *numbers)):
            self.spare[key] = [self.const(numbers, dtype)] * _MAX_READERS
        return self.spare[key].pop()

    def shape(self, numbers: Sequence[int]) -> str:
        if not self.spare.get(key := tuple(numbers)):
            self.spare[key] = [name := self.new_name()] * _MAX_READERS
            self.block.add_shape(name, numbers)
            self.emit("CONST_SHAPE", [], [name])
        return self.spare[key].pop()

    def region(self, graph: Graph) -> str:
        """Queues a subgraph to be written as a region, and returns the region's name."""
        self.regions.append((self.new_name(), graph))
        return self.regions[-1][0]

    def write(self, value: Value) -> list[str]:
        """Writes a value's operator, and returns the names of its output tensors."""
        if value.op is ops.INPUT:
            return [self.tensor(value.shape, value.dtype)]
        if value.op is ops.CONST:
            return [self.const(value.data, value.dtype)]
        if value.op is ops.RESULT:
            return [self.names[value.inputs[0]][value.index]]
        control = value.op in (ops.COND_IF, ops.WHILE_LOOP)
        types = ops.result_types(value) if control else [(value.shape, value.dtype)]
        extra, attributes = self.extra_arguments(value)
        outputs = [self.tensor(*each) for each in types]
        inputs = [self.names[operand][0] for operand in value.inputs]
        self.emit(value.op.name, inputs + extra, outputs, *attributes)
        self.sources[-1] = value
        return outputs

    def extra_arguments(self, v: Value) -> tuple[list[str], list[Any]]:
        """Returns a value's attributes in TOSA's form: as constant operands, and as attributes."""
        x = v.inputs[0]
        match v.op:
            case ops.CONV2D | ops.CONV3D | ops.DEPTHWISE_CONV2D | ops.TRANSPOSE_CONV2D:
                zero_points = [
                    self.numbers([v.input_zp], x.dtype),
                    self.numbers([0], v.inputs[1].dtype),
                ]
                window = [
                    list(v.attrs[key]) for key in ("pad", "stride", "dilation") if key in v.attrs
                ]
                return zero_points, [*window, False, getattr(ts.DType, v.dtype.name)]
            case ops.AVG_POOL2D:
                zero_points = [self.numbers([zp], v.dtype) for zp in (v.input_zp, v.output_zp)]
                total = ts.DType.FP32 if v.dtype is DType.FP32 else ts.DType.INT32
                return zero_points, [list(v.kernel), list(v.stride), list(v.pad), total]
            case ops.MAX_POOL2D:
                return [], [list(v.kernel), list(v.stride), list(v.pad), _PROPAGATE]
            case ops.MATMUL:
                return [self.numbers([zp], x.dtype) for zp in (v.a_zp, v.b_zp)], []
            case ops.NEGATE:
                return [self.numbers([zp], x.dtype) for zp in (v.input_zp, v.output_zp)], []
            case ops.RESCALE:
                scale32 = x.dtype is not DType.INT48
                per_channel = len(v.shift) > 1
                write = self.const if per_channel else self.numbers
                operands = [
                    write(v.multiplier, DType.INT32 if scale32 else DType.INT16),
                    write(v.shift, DType.INT8),
                    self.numbers([v.input_zp], x.dtype),
                    self.numbers([v.output_zp], v.dtype),
                ]
                mode = getattr(
                    ts.RoundingMode, "DOUBLE_ROUND" if v.double_round else "SINGLE_ROUND"
                )
                return operands, [scale32, mode, per_channel, v.input_unsigned, v.output_unsigned]
            case ops.CLAMP:
                bounds = [list(np.array(n, v.dtype.numpy).tobytes()) for n in (v.low, v.high)]
                return [], [*bounds, _PROPAGATE]
            case ops.TABLE:
                return [self.const(v.table, x.dtype)], []
            case ops.MUL:
                return [self.numbers([v.shift], DType.INT8)], []
            case ops.ARITHMETIC_RIGHT_SHIFT:
                return [], [v.round]
            case ops.MAXIMUM | ops.MINIMUM:
                return [], [_PROPAGATE]
            case ops.REDUCE_MAX | ops.REDUCE_MIN | ops.ARGMAX:
                return [], [v.axis, _PROPAGATE]
            case ops.REDUCE_SUM | ops.REDUCE_ANY | ops.REDUCE_ALL | ops.CONCAT | ops.REVERSE:
                return [], [v.axis]
            case ops.RESHAPE:
                return [self.shape(v.shape)], []
            case ops.TRANSPOSE:
                return [], [list(v.perm)]
            case ops.SLICE:
                return [self.shape(v.start), self.shape(v.shape)], []
            case ops.PAD:
                amounts = [n for pair in zip(v.before, v.after, strict=True) for n in pair]
                return [self.shape(amounts), self.const([v.fill], v.dtype)], []
            case ops.TILE:
                return [self.shape(v.multiples)], []
            case ops.RESIZE:
                mode = ts.ResizeMode.BILINEAR if v.bilinear else ts.ResizeMode.NEAREST
                return [self.shape(each) for each in (v.scale, v.offset, v.border)], [mode]
            case ops.COND_IF:
                return [], [self.region(v.then), self.region(v.otherwise)]
            case ops.WHILE_LOOP:
                return [], [self.region(v.test), self.region(v.body)]
        return [], []


def serialize_with_sources(graph: Graph) -> tuple[bytes, list[Value | None]]:
    """Returns the TOSA flatbuffer, and the IR value behind each operator of its main block."""
    blocks = [_Block("main", graph)]
    for block in blocks:  # which grows by each block's own regions
        blocks += [_Block(name, region) for name, region in block.regions]
    return flatbuffer_of([each.block for each in blocks]), blocks[0].sources


def serialize(graph: Graph) -> bytes:
    """Returns the graph as a TOSA flatbuffer."""
    return serialize_with_sources(graph)[0]
