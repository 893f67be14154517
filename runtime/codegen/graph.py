"""What a library computes: a straight line of steps over buffers that are each written once."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from ..pte import Delegate, TensorSpec


class UnsupportedProgram(ValueError):
    """No library can be generated for this program. The message says why."""


@dataclass(eq=False)
class Buffer:
    """The bytes of a tensor, which its views share."""

    dtype: str
    size: int
    #: A constant's bytes. A buffer without them lies in the arena.
    data: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Kernel:
    """C statements that compute one CPU operator."""

    operator: str
    pointers: dict[Buffer, str]  # the variable through which they reach each buffer
    writes: list[Buffer]
    lines: list[str]
    helpers: list[str]  # the source of each function that they call
    #: The results of which it writes only a part. The step before copies the rest into each.
    updates: list[Buffer] = field(default_factory=list)

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for buffer in self.pointers if buffer not in self.writes]


@dataclass(frozen=True)
class Copy:
    """A ``memmove``, so its destination may overlap a source that is not read again."""

    source: Buffer
    destination: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.source]

    @property
    def writes(self) -> list[Buffer]:
        return [self.destination]


@dataclass(frozen=True)
class NpuCall:
    """One run of a command stream, which may overwrite all of its scratch."""

    delegate: Delegate
    reads: list[Buffer]
    writes: list[Buffer]
    scratch: Buffer
    #: Where each of those lies in the scratch. None is an input that is read wherever it lies.
    offsets: list[int | None]

    @property
    def reads_in_place(self) -> list[Buffer]:
        return [x for x, offset in zip(self.reads, self.offsets, strict=False) if offset is None]


Step = Kernel | Copy | NpuCall


@dataclass(frozen=True)
class State:
    """A mutable buffer of the model. A call ends by copying ``after`` to ``before``, if need be."""

    #: The same in each method that shares the buffer.
    key: Hashable
    before: Buffer
    after: Buffer
    initial: bytes = field(repr=False)
    #: The values that updates give it, in order. Each can have the memory of the one before.
    versions: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class Graph:
    """One method."""

    inputs: list[tuple[TensorSpec, Buffer]]
    outputs: list[tuple[TensorSpec, Buffer]]
    states: list[State]
    steps: list[Step]
