"""Tensors as the rules see them: real values, most of them not yet rounded to any grid.

A rule returns a recipe, and the quantize node that follows says on which grid it wants the result.
That is how an operator, its activation and its rescale become one NPU operation with one rounding.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch

from torch_ethosu.passes.ir import DType, Shape, Value, build, coming_from, current_origin, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.qparams import Bounds, QParams

Move = Callable[[Value], Value]


class Real(ABC):
    shape: Shape
    #: The grid that it is on, or that calibration chose for it.
    calibrated_qparams: QParams | None = None

    @abstractmethod
    def to(self, qparams: QParams) -> Value:
        """The codes of this tensor on a grid, saturated."""

    @property
    @abstractmethod
    def bounds(self) -> Bounds:
        """What no element lies outside."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The type that it takes unless it is asked for another."""
        return self.calibrated_qparams.dtype if self.calibrated_qparams else DType.INT16

    def on(self, qparams: QParams) -> Quantized:
        return Quantized(self.to(qparams), qparams)

    def materialized(self, dtype: DType | None = None) -> Quantized:
        """Rounded to its home grid, or without one to a grid that covers its bounds."""
        dtype = dtype or self.dtype
        if (
            self.calibrated_qparams
            and self.calibrated_qparams.dtype is DType.INT32
            and dtype is not DType.INT32
        ):
            raise Unsupported(
                Reason.ARGUMENTS, "this operation takes 8- or 16-bit data, not 32-bit integers"
            )
        return self.on(
            self.calibrated_qparams.as_type(dtype)
            if self.calibrated_qparams
            else QParams.covering(self.bounds, dtype)
        )

    def moved(self, move: Move) -> Real:
        """After an operation that only picks and places elements."""
        with coming_from(None):
            shape = move(ops.INPUT(shape=self.shape, dtype=self.dtype)).shape
        return Deferred(
            shape, self.bounds, lambda qparams: move(self.to(qparams)), self.calibrated_qparams
        )

    def reshape(self, shape: Sequence[int]) -> Real:
        return self if tuple(shape) == self.shape else self.moved(lambda x: build.reshape(x, shape))

    def permute(self, perm: Sequence[int]) -> Real:
        return self.moved(lambda x: build.transpose(x, perm))

    def expand(self, shape: Sequence[int]) -> Real:
        if tuple(shape) == self.shape:
            return self
        return self.moved(lambda x: build.broadcast_to(x, shape))

    def narrow(self, axis: int, start: int, length: int) -> Real:
        return self.moved(lambda x: build.narrow(x, axis, start, length))

    def take(self, axis: int, indices: object) -> Real:
        return self.moved(lambda x: build.take(x, axis, indices))


class Quantized(Real):
    """Codes on a grid."""

    def __init__(self, value: Value, qparams: QParams) -> None:
        self.value, self.qparams = value, qparams
        self.shape, self.calibrated_qparams = value.shape, qparams

    @property
    def bounds(self) -> Bounds:
        return self.qparams.bounds

    def to(self, qparams: QParams) -> Value:
        factor = self.qparams.scale / qparams.scale
        return build.rescale(
            self.value, qparams.dtype, factor, self.qparams.zero_point, qparams.zero_point
        )

    def moved(self, move: Move) -> Quantized:
        return Quantized(move(self.value), self.qparams)

    def centred(self, factor: float = 1.0) -> Value:
        """As int32, less the zero point."""
        return build.widen(self.value, self.qparams.zero_point, factor)


class Deferred(Real):
    """A result whose last step depends on the grid that is asked for."""

    def __init__(
        self,
        shape: Shape,
        bounds: Bounds,
        finish: Callable[[QParams], Value],
        calibrated_qparams: QParams | None = None,
    ) -> None:
        self.shape, self._bounds, self._finish, self.calibrated_qparams = (
            tuple(shape),
            bounds,
            finish,
            calibrated_qparams,
        )
        self._origin = current_origin()
        self._finished: dict[QParams, Value] = {}

    @property
    def bounds(self) -> Bounds:
        return self._bounds

    def to(self, qparams: QParams) -> Value:
        if qparams not in self._finished:
            with coming_from(self._origin):
                self._finished[qparams] = self._finish(qparams)
        return self._finished[qparams]


def accumulated(total: Value, scale: float | np.ndarray, bounds: Bounds) -> Deferred:
    """An accumulator, with one scale or one for each channel of its last axis."""
    return Deferred(
        total.shape,
        bounds,
        lambda qparams: build.rescale(
            total, qparams.dtype, scale / qparams.scale, 0, qparams.zero_point
        ),
    )


def calibrated(x: Real, qparams: QParams) -> Deferred:
    """``x`` with a home. Its one reader may still ask for another grid, and save a rounding."""
    return Deferred(x.shape, qparams.bounds, x.to, qparams)


class Const(Real):
    """Known at compile time. ``step`` is the scale of each element, if it was quantized."""

    def __init__(self, tensor: torch.Tensor | np.ndarray | float, step: torch.Tensor | None = None):
        if isinstance(tensor, float):
            tensor = torch.tensor(tensor, dtype=torch.float64)
        self.tensor, self.step = torch.as_tensor(tensor), step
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

    @property
    def bounds(self) -> Bounds:
        finite = self.data[np.isfinite(self.data)]
        return float(finite.min(initial=0)), float(finite.max(initial=0))

    def to(self, qparams: QParams) -> Value:
        return build.const(qparams.quantize(self.data), qparams.dtype)

    def through(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Const:
        return Const(function(self.tensor), None if self.step is None else function(self.step))

    def reshape(self, shape: Sequence[int]) -> Const:
        return self.through(lambda tensor: tensor.reshape(tuple(shape)))

    def permute(self, perm: Sequence[int]) -> Const:
        return self.through(lambda tensor: tensor.permute(tuple(perm)))

    def expand(self, shape: Sequence[int]) -> Const:
        return self.through(lambda tensor: tensor.expand(tuple(shape)))

    def narrow(self, axis: int, start: int, length: int) -> Const:
        return self.through(lambda tensor: tensor.narrow(axis, start, length))

    def compact(self) -> Const:
        """Without the axes along which it only repeats, which broadcasting restores."""
        tensor = self.tensor
        for axis in range(tensor.dim()):
            if (tensor == (first := tensor.narrow(axis, 0, 1))).all():
                tensor = first
        return Const(tensor)


def constant(x: Real, what: str) -> Const:
    if not isinstance(x, Const):
        raise Unsupported(Reason.ARGUMENTS, f"its {what} must be constant")
    return x


def hull(*tensors: Real) -> Bounds:
    return min(x.bounds[0] for x in tensors), max(x.bounds[1] for x in tensors)


def reach(x: Real) -> float:
    """The largest magnitude that it can have."""
    return max(map(abs, x.bounds))


def side_by_side(parts: Sequence[Real], axis: int) -> Real:
    """Each part goes straight onto the result's grid, so Vela lets its producer write in place."""
    shape = build.replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Deferred(
        shape, hull(*parts), lambda qparams: build.concat([p.to(qparams) for p in parts], axis)
    )
