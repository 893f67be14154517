"""Grows a graph while evaluating it, so that each step can suit its attributes to real data."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torch_ethosu.passes.ir import DType, Graph, InvalidGraph, Shape, Value, build, ops
from torch_ethosu.passes.ir.evaluate import compute
from torch_ethosu.passes.ir.graph import ancestors, require
from torch_ethosu.passes.ir.refusal import Unsupported
from torch_ethosu.passes.ir.support import check_supported
from torch_ethosu.passes.ir.target import Target

NARROW = (DType.INT8, DType.INT16)
INTEGERS = (*NARROW, DType.INT32)
ANY_TYPE = (*INTEGERS, DType.BOOL)
_MOST_ELEMENTS = 100_000

T = TypeVar("T")


class Case(NamedTuple):
    graph: Graph
    inputs: list[np.ndarray]


# Adds operators and returns the last. It raises InvalidGraph to be drawn again.
Step = Callable[["Builder"], Value]


class Builder:
    def __init__(self, seed: int | Sequence[int], target: Target) -> None:
        self.rng = np.random.default_rng(seed)
        self.target = target
        self.results: list[Value] = []  # of the steps so far
        self.linear = False  # whether each step reads the one before
        self._data: dict[Value, Any] = {}

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def integer(self, low: int, high: int) -> int:
        """Both ends are included."""
        return int(self.rng.integers(low, max(low, high), endpoint=True))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.integer(0, len(options) - 1)]

    def axis(self, x: Value) -> int:
        return self.integer(0, x.rank - 1)

    def depth(self) -> int:
        """Channel counts on both sides of the sizes of bricks, microblocks and blocks."""
        return self.integer(1, self.choice([4, 20, 20, 40, 70, 140]))

    def shape(self, rank: int | None = None) -> Shape:
        rank = rank or self.choice([1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 4, 4, 5, 6])
        sides = [self.integer(1, self.choice([3, 12, 20])) for _ in range(2)]
        batches = [self.choice([1, 1, 1, 1, 2, 3]) for _ in range(3)]
        return (*batches, *sides, self.depth())[-rank:]

    def zero_point(self, dtype: DType) -> int:
        return self.choice([0, -128, self.integer(-128, 127)]) if dtype is DType.INT8 else 0

    def array(self, shape: Shape, dtype: DType) -> np.ndarray:
        """Often the whole range with its ends. int32 leaves room for arithmetic."""
        bits = self.integer(3, 30) if dtype is DType.INT32 else self.choice([dtype.bits] * 4 + [4])
        low, high = max(dtype.min, -(1 << bits - 1)), min(dtype.max, max(1, (1 << bits - 1) - 1))
        data = self.rng.integers(low, high, shape, endpoint=True)
        ends = self.rng.choice([low, 0, high], shape)
        return np.where(self.rng.random(shape) < 0.03, ends, data).astype(dtype.numpy)

    def input(self, data: np.ndarray, dtype: DType) -> Value:
        value = ops.INPUT(shape=data.shape, dtype=dtype)
        self._data[value] = data.astype(dtype.numpy)
        return value

    def source(self, data: np.ndarray, dtype: DType) -> Value:
        """A new input or constant."""
        return self.input(data, dtype) if self.chance(0.6) else build.const(data, dtype)

    def start_image(self) -> None:
        shape = (1, self.integer(24, 64), self.integer(16, 48), self.integer(1, 16))
        dtype = self.choice([DType.INT8, DType.INT8, DType.INT16])
        self.results.append(self.input(self.array(shape, dtype), dtype))
        self.linear = True

    def data(self, value: Value) -> np.ndarray:
        """What the value holds for this case's inputs, as int64."""
        for each in ancestors([value], self._data):
            require(each.size <= _MOST_ELEMENTS or each.op is ops.CONST, "is too large")
            self._data[each] = compute(each, [self._data[operand] for operand in each.inputs])
        return self._data[value].astype(np.int64)

    def operand(self, dtypes: Sequence[DType], rank: int | None = None) -> Value:
        """Mostly the last result, otherwise an earlier one, converted as needed."""
        if not self.results:
            dtype = self.choice(dtypes)
            return self.input(self.array(self.shape(rank), dtype), dtype)
        x = self.results[-1] if self.linear or self.chance(0.8) else self.choice(self.results)
        x = build.with_rank(x, max(x.rank, rank or 1))
        if x.dtype not in dtypes:
            x = self.convert(x, self.choice(dtypes))
        if rank is not None and x.rank > rank:
            return build.reshape(x, (-1, *x.shape[x.rank - rank + 1 :]))
        return x

    def partner(self, x: Value, broadcast: bool = True) -> Value:
        """A second operand of the same type: an earlier result, or a new one that may broadcast."""
        alike = [y for y in self.results if (y.shape, y.dtype) == (x.shape, x.dtype)]
        if alike and self.chance(0.4):
            return self.choice(alike)
        shape = self.broadcasting(x.shape) if broadcast else x.shape
        return self.source(self.array(shape, x.dtype), x.dtype)

    def broadcasting(self, shape: Shape) -> Shape:
        keep = self.choice([1, 1, 0.6, 0])
        return tuple(size if self.chance(keep) else 1 for size in shape)

    def convert(self, x: Value, dtype: DType) -> Value:
        if DType.BOOL in (x.dtype, dtype):
            return ops.CAST(x, dtype=dtype)
        return self.rescale(x, dtype)

    def rescale(
        self, x: Value, dtype: DType, factor: Any = None, per_channel: float = 0.15
    ) -> Value:
        """By default about fills the new type, at times overflowing it so that values saturate."""
        input_zp = self.zero_point(x.dtype)
        centred = self.data(x) - input_zp
        if factor is None:
            reach = dtype.max if dtype in NARROW else 1 << self.integer(6, 20)
            factor = reach / max(np.abs(centred).max(), 1) * self.rng.uniform(0.4, 1.8)
            if self.chance(per_channel):
                factor = factor * self.rng.uniform(0.3, 1.2, x.shape[-1])
            if self.chance(0.35):  # few bits in the multiplier give exact ties
                mantissa, exponent = np.frexp(factor)
                factor = np.ldexp(np.floor(mantissa * self.choice([2, 2, 4])), exponent - 1)
        wide = x.dtype is DType.INT48
        multiplier, shift = build.fixed_point(factor, 15 if wide else 31)
        if not wide:
            require((np.abs(centred) < 1 << (np.array(shift) - 1)).all(), "the shift is too small")
        return ops.RESCALE(
            x,
            dtype=dtype,
            multiplier=multiplier,
            shift=shift,
            input_zp=input_zp,
            output_zp=self.zero_point(dtype),
            double_round=not wide and self.chance(0.5),
        )

    def grow(self, steps: Sequence[Step], count: int) -> None:
        for _ in range(count):
            for _attempt in range(200):
                try:
                    result = self.choice(steps)(self)
                    check_supported(ancestors([result], self.results), self.target)
                    # A constant result would hide any fault in what led to it.
                    varied = np.ptp(self.data(result)) > 0 or result.size < 4
                except (InvalidGraph, Unsupported):
                    continue
                if varied and result.inputs and result not in self.results:
                    self.results.append(result)
                    break

    def finish(self) -> Case:
        """Results that nothing reads become outputs, and now and then one that is read."""
        values = ancestors(self.results)
        read = {operand for value in values for operand in value.inputs}
        outputs = [
            value
            for value in self.results
            if value not in read or (value.inputs and not self.linear and self.chance(0.1))
        ]
        inputs = [value for value in values if value.op is ops.INPUT]
        return Case(Graph(tuple(inputs), tuple(outputs)), [self._data[x] for x in inputs])


def require_int32(exact: np.ndarray) -> None:
    require(np.abs(exact).max() <= DType.INT32.max, "overflows, which TOSA leaves undefined")


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return small + [number // n for n in small]
