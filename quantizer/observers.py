"""Extends torchao's min/max observers with checks, clipping, and qparams for integers and masks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torchao.quantization.pt2e import observer

from torch_ethosu._support import compat
from torch_ethosu.quantizer.clipping import TailStatistics

#: A tensor's part in masking: the masked ``scores``, or a ``mask`` on its way to them.
Masking = Literal["scores", "mask"]

# In a mask or in masked scores, a value below this stands for -inf.
_MASKED_BELOW = -1000.0
# How far below the lowest score a masked one lies. exp(-24) is negligible, even over a long row.
_SCORE_MARGIN = 24.0
# The range of a mask reaches at least this far below zero.
_MIN_MASK_MAGNITUDE = 512.0
# The largest scale for a softmax's input, at which rounding moves a probability by 6% on average.
_MAX_LOGIT_SCALE = 0.2
_INT16_FORMAT = (torch.int16, -32767, 32767, torch.per_tensor_symmetric)


@dataclass(frozen=True)
class TensorInfo:
    """What an observer should know about its tensor, besides the values."""

    #: How error messages refer to it.
    name: str = "a tensor"
    #: Masked scores and masks may hold -inf, or a large negative number that stands for it.
    masking: Masking | None = None
    #: A range that the qparams must cover, even if calibration does not reach it.
    required_range: tuple[float, float] = (0.0, 0.0)
    #: It is in a branch of ``cond``, which also runs on inputs that it was not meant for.
    is_speculative: bool = False
    #: A comparison reads it, so it is worth 16 bits to keep integer values exact.
    is_compared: bool = False
    #: A softmax reads it, so it needs a small scale however large its range is.
    is_logits: bool = False


class _BaseObserver(observer.MinMaxObserver):
    """What the observers for calibration and for training have in common."""

    dtype: torch.dtype
    qscheme: torch.qscheme
    quant_min: int
    quant_max: int

    def __init__(self, info: TensorInfo = TensorInfo(), **options: Any) -> None:
        super().__init__(**options)
        self.info = info
        self.saw_only_integers = True
        self.saw_mask = False
        self._configured_format = (self.dtype, self.quant_min, self.quant_max, self.qscheme)

    def forward(self, tensor: Tensor) -> Tensor:
        x = tensor.detach()
        if self.info.is_speculative:
            x = x[x.isfinite()]
        if self.info.masking and x.numel():
            is_masked = x < min(_MASKED_BELOW, -4 * float(x.max().clamp_min(0)))
            self.saw_mask |= bool(is_masked.any())
            x = x[~is_masked]
        if not x.numel():
            x = x.new_zeros(1)
        self.saw_only_integers = self.saw_only_integers and bool((x == x.round()).all())
        super().forward(x)
        if not (self.min_val.isfinite() and self.max_val.isfinite()):
            raise ValueError(
                f"calibration found NaN or infinity in {self.info.name}, which cannot be "
                "quantized: check the calibration data, or keep this operator in float"
            )
        # torchao reads the type before it asks for the qparams, so it must be up to date.
        if self.info.is_compared or self.info.is_logits:
            self._update_dtype()
        return tensor

    def _update_dtype(self) -> None:
        """Switches to int16 while the configured type is too coarse for a comparison or softmax."""
        low, high = self._range()
        _, quant_min, quant_max, _ = self._configured_format
        scale = (high - low) / (quant_max - quant_min)
        integers_need_int16 = self.saw_only_integers and scale > 1 and max(-low, high) < 2**15
        needs_int16 = (self.info.is_compared and integers_need_int16) or (
            self.info.is_logits and scale > _MAX_LOGIT_SCALE
        )
        chosen = _INT16_FORMAT if needs_int16 else self._configured_format
        self.dtype, self.quant_min, self.quant_max, self.qscheme = chosen

    def _range(self) -> tuple[float, float]:
        """Returns the range to quantize. It holds zero, and leaves room for masked values."""
        low = min(float(self.min_val), self.info.required_range[0], 0.0)
        high = max(float(self.max_val), self.info.required_range[1], 0.0)
        if self.info.masking == "scores":
            return low - _SCORE_MARGIN, high
        # A mask may have masked nothing during calibration, and held only zeros.
        looks_like_mask = self.saw_mask or (self.saw_only_integers and high == 0)
        if self.info.masking == "mask" and looks_like_mask:
            return min(-_MIN_MASK_MAGNITUDE, 4 * (low - high)), high
        return (low, high) if low < high else (-1.0, 1.0)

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
        if not self.min_val <= self.max_val:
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
        return compat.qparams_for_range(self, new_tensor(low), new_tensor(high))


class RangeObserver(_BaseObserver):
    """The observer for calibration. At 8 bits it clips rare extremes, if that lowers the error."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.tails = TailStatistics()

    def forward(self, tensor: Tensor) -> Tensor:
        super().forward(tensor)
        never_clipped = self.saw_only_integers or self.info.masking or self.info.is_speculative
        if self.dtype.itemsize == 1 and not never_clipped:
            self.tails.add(tensor.detach())
        return tensor

    def _range(self) -> tuple[float, float]:
        low, high = super()._range()
        if self.info.is_compared or self.dtype.itemsize > 1 or any(self.info.required_range):
            return low, high
        return self.tails.best_range(low, high, self.quant_max - self.quant_min)


class MovingRangeObserver(_BaseObserver, observer.MovingAverageMinMaxObserver):
    """The observer for quantization-aware training, which follows a moving average of the range."""

    def _update_dtype(self) -> None:
        """Keeps the configured type, which the fake quantizer around it has already copied."""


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
