"""Tensors as the rules see them: real values, most of them not yet quantized.

A rule defers the requantization of its result, and the quantize node that follows supplies the
qparams. That is how an operator, its activation and its rescale become one NPU operation with one
rounding.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property

import numpy as np
import torch

from torch_ethosu.passes.ir import DType, Shape, Value, build, coming_from, current_origin, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.qparams import Bounds, QParams

Rearrangement = Callable[[Value], Value]
#: How many deferred tensors are being built, each inside the one before.
_NESTING: ContextVar[int] = ContextVar("nesting", default=0)
_MAX_NESTING = 50
BLOCK_ELEMENTS = 1 << 16


class Real(ABC):
    """A tensor of real values that can be computed with any qparams."""

    shape: Shape
    #: The qparams that it already has, or that calibration chose for it.
    calibrated_qparams: QParams | None = None

    @abstractmethod
    def to(self, qparams: QParams) -> Value:
        """Returns the IR value that holds this tensor with the given qparams, saturated."""

    @property
    @abstractmethod
    def bounds(self) -> Bounds:
        """A lower and an upper bound on its elements."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The type that it is materialized in by default."""
        return self.calibrated_qparams.dtype if self.calibrated_qparams else DType.INT16

    def quantized(self, qparams: QParams) -> Quantized:
        """Returns this tensor computed with the given qparams."""
        return Quantized(self.to(qparams), qparams)

    def materialized(self, dtype: DType | None = None) -> Quantized:
        """Returns this tensor computed with its calibrated qparams, or else from its bounds."""
        dtype = dtype or self.dtype
        if self.calibrated_qparams is None:
            return self.quantized(QParams.covering(self.bounds, dtype))
        if self.calibrated_qparams.dtype is DType.INT32 and dtype is not DType.INT32:
            raise Unsupported(Reason.DATA_TYPE, "it takes 8- or 16-bit data, not 32-bit integers")
        return self.quantized(self.calibrated_qparams.as_type(dtype))

    def rearranged(self, rearrange: Rearrangement) -> Real:
        """Returns this tensor after data movement, which commutes with requantization."""
        with coming_from(None):
            shape = rearrange(ops.INPUT(shape=self.shape, dtype=self.dtype)).shape
        return Deferred(
            shape, self.bounds, lambda qparams: rearrange(self.to(qparams)), self.calibrated_qparams
        )

    def reshape(self, shape: Sequence[int]) -> Real:
        return (
            self
            if tuple(shape) == self.shape
            else self.rearranged(lambda x: build.reshape(x, shape))
        )

    def permute(self, perm: Sequence[int]) -> Real:
        return self.rearranged(lambda x: build.transpose(x, perm))

    def expand(self, shape: Sequence[int]) -> Real:
        if tuple(shape) == self.shape:
            return self
        return self.rearranged(lambda x: build.broadcast_to(x, shape))

    def narrow(self, axis: int, start: int, length: int) -> Real:
        return self.rearranged(lambda x: build.narrow(x, axis, start, length))

    def take(self, axis: int, indices: object) -> Real:
        return self.rearranged(lambda x: build.take(x, axis, indices))


def _may_overflow(factor: float, bounds: Bounds, qparams: QParams) -> bool:
    """Returns whether a RESCALE to 8 or 16 bits may pass 32 bits before it saturates.

    TOSA leaves that undefined. It happens where masked or unused values are meant to saturate.
    """
    is_far_out = max(map(abs, bounds)) >= 2**29 * qparams.scale
    return qparams.dtype is not DType.INT32 and factor > 1 and is_far_out


def _saturated(x: Value, factor: float, qparams: QParams) -> Value:
    """Requantizes int32, clamping first what would saturate anyway."""
    steps = 2**qparams.dtype.bits
    limit = math.ceil(steps / factor)
    near = build.clamp(x, -limit, limit)
    return build.rescale(near, qparams.dtype, min(factor, steps), 0, qparams.zero_point)


class Quantized(Real):
    """A tensor that is computed already: an IR value and its qparams."""

    def __init__(self, value: Value, qparams: QParams) -> None:
        self.value, self.qparams = value, qparams
        self.shape, self.calibrated_qparams = value.shape, qparams

    @property
    def bounds(self) -> Bounds:
        return self.qparams.bounds

    def to(self, qparams: QParams) -> Value:
        factor = self.qparams.scale / qparams.scale
        if _may_overflow(factor, self.bounds, qparams):
            return _saturated(self.centred(), factor, qparams)
        return build.rescale(
            self.value, qparams.dtype, factor, self.qparams.zero_point, qparams.zero_point
        )

    def rearranged(self, rearrange: Rearrangement) -> Quantized:
        return Quantized(rearrange(self.value), self.qparams)

    def centred(self, factor: float = 1.0) -> Value:
        """Returns ``(value - zero_point) * factor`` as int32."""
        return build.widen(self.value, self.qparams.zero_point, factor)


class _TooDeep(Exception):
    """Holds a deferred tensor and its qparams, which must be built from a shallower stack."""


class Deferred(Real):
    """A deferred requantization: ``finish`` builds the IR once the qparams are known."""

    def __init__(
        self,
        shape: Shape,
        bounds: Bounds,
        finish: Callable[[QParams], Value],
        calibrated_qparams: QParams | None = None,
    ) -> None:
        self.shape, self.calibrated_qparams = tuple(shape), calibrated_qparams
        self._bounds, self._finish = bounds, finish
        self._origin = current_origin()
        #: The IR value for each of the qparams that it has been asked for.
        self.built: dict[QParams, Value] = {}

    @property
    def bounds(self) -> Bounds:
        return self._bounds

    def to(self, qparams: QParams) -> Value:
        if qparams in self.built:
            return self.built[qparams]
        if _NESTING.get():
            return self._finish_nested(qparams)
        # A chain may be longer than Python's stack is deep. Its far end is then built first.
        waiting = [(self, qparams)]
        while waiting:
            tensor, wanted = waiting[-1]
            try:
                tensor._finish_nested(wanted)
                waiting.pop()
            except _TooDeep as deeper:
                waiting.append(deeper.args)
        return self.built[qparams]

    def _finish_nested(self, qparams: QParams) -> Value:
        if _NESTING.get() >= _MAX_NESTING:
            raise _TooDeep(self, qparams)
        token = _NESTING.set(_NESTING.get() + 1)
        try:
            with coming_from(self._origin):
                self.built[qparams] = self._finish(qparams)
        finally:
            _NESTING.reset(token)
        return self.built[qparams]


def accumulated(total: Value, scale: float | np.ndarray, bounds: Bounds) -> Deferred:
    """Returns an accumulator as a tensor. ``scale`` is one number, or one for each channel."""

    def finish(qparams: QParams) -> Value:
        factor = scale / qparams.scale
        is_plain = isinstance(factor, float) and total.dtype is DType.INT32
        if is_plain and _may_overflow(float(factor), bounds, qparams):
            return _saturated(total, float(factor), qparams)
        return build.rescale(total, qparams.dtype, factor, 0, qparams.zero_point)

    return Deferred(total.shape, bounds, finish)


def calibrated(x: Real, qparams: QParams) -> Deferred:
    """Returns ``x`` with calibrated qparams. Its reader may ask for others, and save a rounding."""
    return Deferred(x.shape, qparams.bounds, x.to, qparams)


class Const(Real):
    """A tensor known at compile time. ``scales`` has each element's scale, if it was quantized."""

    def __init__(
        self, tensor: torch.Tensor | np.ndarray | float, scales: torch.Tensor | None = None
    ):
        if isinstance(tensor, float):
            tensor = torch.tensor(tensor, dtype=torch.float64)
        self.tensor, self.scales = torch.as_tensor(tensor), scales
        self.shape = tuple(self.tensor.shape)

    @cached_property
    def data(self) -> np.ndarray:
        data = self.tensor.double().numpy()
        if np.isnan(data).any():
            raise Unsupported(Reason.ARGUMENTS, "one of its constants holds NaN")
        return data

    @property
    def is_scalar(self) -> bool:
        return self.tensor.numel() == 1

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields ``data`` in order and in parts. Whole, an embedding's can take a gigabyte."""
        if math.prod(self.shape) <= BLOCK_ELEMENTS:
            return iter([self.data])
        return (Const(part).data for part in self.tensor.reshape(-1).split(BLOCK_ELEMENTS))

    @property
    def bounds(self) -> Bounds:
        low = high = 0.0
        for block in self.blocks():
            finite = block[np.isfinite(block)]
            low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
        return low, high

    def to(self, qparams: QParams) -> Value:
        parts = [qparams.quantize(x).astype(qparams.dtype.numpy).ravel() for x in self.blocks()]
        return build.const(np.concatenate(parts).reshape(self.shape), qparams.dtype)

    def transformed(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Const:
        """Applies a data movement to the constant and to its scales."""
        return Const(function(self.tensor), None if self.scales is None else function(self.scales))

    def reshape(self, shape: Sequence[int]) -> Const:
        return self.transformed(lambda tensor: tensor.reshape(tuple(shape)))

    def permute(self, perm: Sequence[int]) -> Const:
        return self.transformed(lambda tensor: tensor.permute(tuple(perm)))

    def expand(self, shape: Sequence[int]) -> Const:
        return self.transformed(lambda tensor: tensor.expand(tuple(shape)))

    def narrow(self, axis: int, start: int, length: int) -> Const:
        return self.transformed(lambda tensor: tensor.narrow(axis, start, length))

    def compact(self) -> Const:
        """Returns the constant with size 1 along each axis on which it only repeats."""
        tensor = self.tensor
        for axis in range(tensor.dim()):
            if (tensor == (first := tensor.narrow(axis, 0, 1))).all():
                tensor = first
        return Const(tensor)


def constant(x: Real, what: str) -> Const:
    """Returns ``x`` if it is constant, and otherwise refuses the operator, naming ``what``."""
    if not isinstance(x, Const):
        raise Unsupported(Reason.ARGUMENTS, f"its {what} must be constant")
    return x


def joint_bounds(*tensors: Real) -> Bounds:
    """Returns bounds that hold for all of the tensors."""
    return min(x.bounds[0] for x in tensors), max(x.bounds[1] for x in tensors)


def max_magnitude(x: Real) -> float:
    """Returns the largest absolute value that ``x`` can have."""
    return max(map(abs, x.bounds))


def concatenated(parts: Sequence[Real], axis: int) -> Real:
    """Returns the concat of the parts.

    Each part is computed with the result's qparams, so Vela lets its producer write in place.
    """
    shape = build.replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Deferred(
        shape,
        joint_bounds(*parts),
        lambda qparams: build.concat([p.to(qparams) for p in parts], axis),
    )
