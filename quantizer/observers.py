"""Extends torchao's min/max observers with checks, clipping, and qparams for integers and masks."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchao.quantization.pt2e import FakeQuantize, observer

from torch_ethosu._support import compat
from torch_ethosu._support.warnings import AccuracyWarning
from torch_ethosu.quantizer.clipping import TailStatistics
from torch_ethosu.quantizer.usage import Usage

# Unused values up to this many times the largest used one still set the range. They cost at most
# a bit, and are more samples of what the tensor may hold where it is used.
_HARMLESS_FACTOR = 2.0
# A mask that holds nothing but zeros and masked values loses no precision by reaching further out.
_PURE_MASK_FACTOR = 8.0
# The largest scale for a softmax's input, at which rounding moves a probability by 6% on average.
_MAX_LOGIT_SCALE = 0.2
_INT16_FORMAT = (torch.int16, -32767, 32767, torch.per_tensor_symmetric)

_Range = tuple[float, float]


def _hull(*values: float) -> _Range:
    return min(0.0, *values), max(0.0, *values)


@dataclass(frozen=True)
class TensorInfo:
    """What an observer should know about its tensor, besides the values."""

    #: How error messages refer to it.
    name: str = "a tensor"
    #: A range that the qparams must cover, even if calibration does not reach it.
    required_range: _Range = (0.0, 0.0)
    #: It is in a branch of ``cond``, which also runs on inputs that it was not meant for.
    is_speculative: bool = False
    #: It leads to a comparison or a rounding, so it is worth 16 bits to keep whole numbers exact.
    is_compared: bool = False
    #: A comparison reads it, whose threshold may lie among the extremes, so they are not clipped.
    is_thresholded: bool = False
    #: It leads to an operator that gives another result if a whole number is off by one.
    must_be_exact: bool = False
    #: A softmax reads it, so it needs a small scale however large its range is.
    is_logits: bool = False


class ActivationObserver(observer.MinMaxObserver):
    """What the observers for calibration and for training have in common."""

    dtype: torch.dtype
    qscheme: torch.qscheme
    quant_min: int
    quant_max: int
    #: The range that masked values need, which is small however large they are.
    masked_range: Tensor

    def __init__(self, info: TensorInfo = TensorInfo(), **options: Any) -> None:
        super().__init__(**options)
        self.info = info
        self.saw_only_integers = True
        self._configured_format = (self.dtype, self.quant_min, self.quant_max, self.qscheme)
        #: Set if ``usage_tracker`` calls ``measure_used``, once it knows which elements matter.
        self.is_deferred = False
        self.is_enabled = True
        self.before_fake_quantization: Tensor | None = None
        self._levels = self._left_out = self._finite_left_out = (0.0, 0.0)
        self._possible: dict[str, list[float]] = {}
        self.register_buffer("masked_range", torch.zeros(2))

    @property
    def is_calibrated(self) -> bool:
        return bool(self.min_val <= self.max_val)

    @property
    def has_fixed_range(self) -> bool:
        """Whether the range has a purpose beyond a low error: whole numbers, masks or outliers."""
        return self.saw_only_integers or bool(self.masked_range.any()) or any(self._left_out)

    def forward(self, tensor: Tensor) -> Tensor:
        if not self.is_deferred:
            self._measure(tensor.detach())
        return tensor

    def observe_calls(self, stacked: Tensor) -> None:
        """Observes the tensors of several calls, which are stacked along the first axis."""
        if not self.is_deferred:
            self._measure(stacked, len(stacked))

    def measure_used(
        self, name: str, x: Tensor, usage: Usage, possible: list[float], calls: int = 1
    ) -> None:
        """Measures the elements of ``x`` that matter, and keeps room for masked ones.

        ``possible`` lists values that a mask can put into the tensor, whether or not it has.
        ``x`` stacks the tensors of this many ``calls``.
        """
        if not self.is_enabled:
            return
        known = _HARMLESS_FACTOR * max(-float(self.min_val), float(self.max_val))
        if usage.exact is not None and not float(x.abs().max()) <= known:
            used = torch.where(usage.exact, x, 0)
            largest = max(float(used.abs().max()), -float(self.min_val), float(self.max_val))
            counts = usage.exact | (x.abs() <= _HARMLESS_FACTOR * largest)
            if not counts.all():
                others = torch.where(counts | x.isnan(), 0, x)
                self._left_out = _hull(*self._left_out, *map(float, others.aminmax()))
                finite = others.nan_to_num(0, 0, 0).aminmax()
                self._finite_left_out = _hull(*self._finite_left_out, *map(float, finite))
                x = torch.where(counts, x, 0)
        self._levels = _hull(*self._levels, usage.low, usage.high)
        self._possible[name] = possible
        reach = _hull(*self._left_out, *(p for points in self._possible.values() for p in points))
        room = (max(reach[0], self._levels[0]), min(reach[1], self._levels[1]))
        self.masked_range.copy_(torch.tensor(room))
        self._measure(x, calls)

    def _measure(self, x: Tensor, calls: int = 1) -> None:
        if self.info.is_speculative:
            x = x.nan_to_num(0, 0, 0)
        if not x.numel():
            x = x.new_zeros(1)
        self.saw_only_integers = self.saw_only_integers and bool((x == x.round()).all())
        super().forward(x)
        if not (math.isfinite(self.min_val) and math.isfinite(self.max_val)):
            raise ValueError(
                f"calibration found NaN or infinity in {self.info.name}, which cannot be "
                "quantized: check the calibration data, or keep this operator in float"
            )
        # torchao reads the type before it asks for the qparams, so it must be up to date.
        if self.info.is_compared or self.info.is_logits or self.is_deferred:
            self.update_dtype()

    def update_dtype(self) -> None:
        """Switches to int16 while the configured type is too coarse for what reads the tensor."""
        measured = self._measured_range()
        low, high = self._with_masked(*measured)
        _, quant_min, quant_max, _ = self._configured_format
        scale = (high - low) / (quant_max - quant_min)
        integers_need_int16 = self.saw_only_integers and scale > 1 and max(-low, high) < 2**15
        needs_int16 = (
            (self.info.is_compared and integers_need_int16)
            or (self.info.is_logits and scale > _MAX_LOGIT_SCALE)
            or (0 < 2 * (measured[1] - measured[0]) < high - low)
        )
        chosen = _INT16_FORMAT if needs_int16 else self._configured_format
        self.dtype, self.quant_min, self.quant_max, self.qscheme = chosen

    def _measured_range(self) -> _Range:
        return _hull(float(self.min_val), float(self.max_val), *self.info.required_range)

    def _with_masked(self, low: float, high: float) -> _Range:
        """Returns the range with room for masked values. It is never empty."""
        below, above = self.masked_range.tolist()
        if low == high and not (below or above):  # no value but zero was ever used
            below, above = self._finite_left_out
        elif low == high:
            below, above = (
                end * _PURE_MASK_FACTOR if abs(end) > 1 else end for end in (below, above)
            )
        if self.saw_only_integers and self.masked_range.any():
            below, above = math.floor(below), math.ceil(above)
        low, high = _hull(low, high, below, above)
        return (low, high) if low < high else (-1.0, 1.0)

    def _range(self) -> _Range:
        """Returns the range to quantize, which holds zero."""
        return self._with_masked(*self._measured_range())

    def _integer_qparams(self, low: float, high: float) -> tuple[float, int] | None:
        """Returns qparams that represent every integer in the range, or None if there are too many.

        The scale is a power of two, which keeps the integers exact in float32 as well.
        """
        symmetric = self.qscheme is torch.per_tensor_symmetric
        if symmetric:
            steps_per_unit = self.quant_max / max(-low, high)
        else:
            steps_per_unit = (self.quant_max - self.quant_min) / (high - low)
        if steps_per_unit < 1:
            return None
        scale = 2.0 ** -math.floor(math.log2(steps_per_unit))
        zero_point = 0 if symmetric else self.quant_min - round(low / scale)
        return scale, zero_point

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self.is_calibrated:
            raise RuntimeError(
                f"the model is not calibrated ({self.info.name} has seen no data): run the "
                "prepared model on typical inputs before convert_pt2e"
            )
        low, high = self._range()
        new_tensor = self.min_val.new_tensor
        holds_integers = self.saw_only_integers and all(
            float(end).is_integer() for end in (low, high, *self.info.required_range)
        )
        if holds_integers and (qparams := self._integer_qparams(low, high)):
            scale, zero_point = qparams
            return new_tensor([scale]), new_tensor([zero_point], dtype=torch.int32)
        if holds_integers and self.info.must_be_exact:
            warnings.warn(
                f"{self.info.name} holds whole numbers from {low:.0f} to {high:.0f}, of which 16 "
                "bits keep only those up to 32767 exact: use an integer tensor",
                AccuracyWarning,
                stacklevel=1,
            )
        return compat.qparams_for_range(self, new_tensor(low), new_tensor(high))


class RangeObserver(ActivationObserver):
    """The observer for calibration. At 8 bits it clips rare extremes, if that lowers the error."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.tails = TailStatistics()

    def _measure(self, x: Tensor, calls: int = 1) -> None:
        super()._measure(x)
        if self.dtype.itemsize == 1 and not (self.saw_only_integers or self.info.is_speculative):
            self.tails.add(x, calls)

    def _range(self) -> _Range:
        low, high = self._measured_range()
        may_clip = not (self.info.is_thresholded or any(self.info.required_range))
        if may_clip and self.dtype.itemsize == 1 and low < high:
            low, high = self.tails.best_range(low, high, self.quant_max - self.quant_min)
        return self._with_masked(low, high)


class MovingRangeObserver(ActivationObserver, observer.MovingAverageMinMaxObserver):
    """The observer for quantization-aware training, which follows a moving average of the range."""


def _of_observer(name: str) -> Any:
    """Returns a property that reads the observer's attribute, and ignores torchao's copy of it."""
    return property(lambda self: getattr(self.activation_post_process, name), lambda *_: None)


class ActivationFakeQuantize(FakeQuantize):
    """A fake quantizer for a ``MovingRangeObserver``, which may measure late and change type."""

    dtype, qscheme = _of_observer("dtype"), _of_observer("qscheme")
    quant_min, quant_max = _of_observer("quant_min"), _of_observer("quant_max")

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register_load_state_dict_post_hook(ActivationFakeQuantize._after_loading)

    def _after_loading(self, _: Any) -> None:
        if self.activation_post_process.is_calibrated:
            self.activation_post_process.update_dtype()

    def forward(self, x: Tensor) -> Tensor:
        inner = self.activation_post_process
        if inner.is_deferred:
            inner.is_enabled = bool(self.observer_enabled[0])
            inner.before_fake_quantization = x.detach()
            if not inner.is_calibrated:
                return x
            # The observer has measured since the last call, and may be switched off by now.
            scale, zero_point = self.calculate_qparams()
            self.scale.copy_(scale)
            self.zero_point.copy_(zero_point)
        return super().forward(x)


class Int32Guard(observer.PlaceholderObserver):
    """Checks during calibration that an int64 tensor fits the NPU's 32 bits."""

    def __init__(self, info: TensorInfo, **options: Any) -> None:
        super().__init__(**options)
        self.info = info

    def forward(self, x: Tensor) -> Tensor:
        if (x != x.int()).any():
            raise OverflowError(
                f"{self.info.name} holds integers beyond 32 bits, which the NPU cannot represent: "
                "keep the operators around it on the CPU by giving them the config None"
            )
        return x
