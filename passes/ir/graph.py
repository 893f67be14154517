"""Values, operators and graphs. A value is immutable, and typed when it is built."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
_NUMPY_TYPES = {
    value: np.dtype(code)
    for value, code in {1: "?", 4: "i1", 8: "i1", 16: "i2", 32: "i4", 48: "i8", -32: "f4"}.items()
}


class InvalidGraph(ValueError):
    """An operator was given operands that TOSA does not allow."""


class DType(enum.Enum):
    """TOSA's types. Only the float profile has FP32."""

    BOOL = 1
    INT4 = 4
    INT8 = 8
    INT16 = 16
    INT32 = 32
    INT48 = 48
    FP32 = -32  # an integer type's value is its width, and this one must differ from INT32

    @property
    def bits(self) -> int:
        return abs(self.value)

    @property
    def min(self) -> Any:
        if self is DType.FP32:
            return -math.inf
        return 0 if self is DType.BOOL else -(1 << (self.bits - 1))

    @property
    def max(self) -> Any:
        if self is DType.FP32:
            return math.inf
        return 1 if self is DType.BOOL else (1 << (self.bits - 1)) - 1

    @property
    def numpy(self) -> np.dtype:
        return _NUMPY_TYPES[self.value]

    def __str__(self) -> str:
        return self.name.lower()


class Layout(enum.Enum):
    """How an operator depends on the order of its axes."""

    FIXED = enum.auto()  # the axes have roles, as in a convolution
    ANY = enum.auto()  # elementwise
    AXES = enum.auto()  # any order, once ``axis`` and the per-axis attributes follow it


class Origin(NamedTuple):
    """The PyTorch operator that a value was lowered from."""

    node: str
    operator: str
    module: str = ""
    source: str = ""

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        return f"{self.operator}{module}" + (f" at {self.source}" if self.source else "")


_ORIGIN: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("origin", default=None)
current_origin = _ORIGIN.get


@contextlib.contextmanager
def coming_from(origin: Origin | None) -> Iterator[None]:
    """Gives this origin to every value that is built inside the block."""
    token = _ORIGIN.set(origin)
    try:
        yield
    finally:
        _ORIGIN.reset(token)


@dataclass(frozen=True, eq=False)
class Op:
    """An operator. Calling it checks the operands and builds a value."""

    name: str
    infer: Callable[..., tuple[Shape, DType]]
    compute: Callable[..., Any]
    layout: Layout
    defaults: Mapping[str, Any]

    def __call__(self, *inputs: Value, **attrs: Any) -> Value:
        attrs = {**self.defaults, **attrs}
        attrs = {key: tuple(v) if isinstance(v, list) else v for key, v in attrs.items()}
        try:
            shape, dtype = self.infer(*inputs, **attrs)
            if any(size < 1 for size in shape):
                raise InvalidGraph(f"the result would be empty, with shape {list(shape)}")
        except InvalidGraph as error:
            raise InvalidGraph(f"{self.name}({', '.join(map(repr, inputs))}): {error}") from None
        return Value(self, inputs, attrs, tuple(map(int, shape)), dtype, current_origin())

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Value:
    """The result of one operator. Its attributes can be read as fields, as in ``value.perm``."""

    op: Op
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: DType
    origin: Origin | None = field(default=None)

    def __post_init__(self) -> None:
        # As fields of their own, attributes are read far sooner than through __getattr__.
        for name, item in self.attrs.items():
            self.__dict__.setdefault(name, item)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)  # being defined, it lets type checkers accept any attribute

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.numpy.itemsize

    def rebuilt(self, *inputs: Value, **changes: Any) -> Value:
        """Returns a value of the same operator and origin, with other operands or attributes."""
        with coming_from(self.origin):
            return self.op(*(inputs or self.inputs), **{**self.attrs, **changes})

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def ancestors(roots: Iterable[Value], known: Container[Value] = ()) -> list[Value]:
    """Returns the roots and all that they depend on, operands first, stopping at ``known``."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            order.append(value)
        elif value not in seen and value not in known:
            seen.add(value)
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.inputs))
    return order


@dataclass(frozen=True, eq=False)
class Graph:
    """A function, given by its inputs and outputs. It holds only what the outputs depend on."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    def values(self) -> list[Value]:
        """Returns the inputs, and then every other value after its operands."""
        return [*self.inputs, *ancestors(self.outputs, set(self.inputs))]

    def readers(self) -> dict[Value, list[Value | None]]:
        """Returns the readers of each value, once for each use. None is a graph output."""
        readers: dict[Value, list[Value | None]] = {}
        for value in self.values():
            readers[value] = []
            for operand in value.inputs:
                readers[operand].append(value)
        for output in self.outputs:
            readers[output].append(None)
        return readers

    def verify(self) -> None:
        """Raises ``InvalidGraph`` unless every value is well typed and every input is declared."""
        if len(set(self.inputs)) != len(self.inputs):
            raise InvalidGraph("an input is declared twice")
        for value in self.values():
            if (value.op.name == "INPUT") != (value in self.inputs):
                raise InvalidGraph(f"{value.op} {value!r} does not match the declared inputs")
            again = value.rebuilt()
            if (again.shape, again.dtype) != (value.shape, value.dtype):
                raise InvalidGraph(f"{value.op} is typed {value!r}, and should be {again!r}")
            for attribute in value.attrs.values():
                if isinstance(attribute, Graph):
                    attribute.verify()


def require(condition: object, message: str) -> None:
    """Raises ``InvalidGraph`` with the message unless the condition holds."""
    if not condition:
        raise InvalidGraph(message)


def operator(
    infer: Callable[..., tuple[Shape, DType]], layout: Layout = Layout.FIXED, **defaults: Any
) -> Callable[[Callable[..., Any]], Op]:
    """Returns a decorator that defines an operator from its evaluator.

    The evaluator is ``compute(value, *arrays)``, and ``infer(*operands, **attributes)`` is the type
    rule.
    """
    return lambda compute: Op(compute.__name__.upper(), infer, compute, layout, defaults)
