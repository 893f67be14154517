"""torchao's min/max observers, with checks, clipping, and grids for whole numbers and masks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torchao.quantization.pt2e import observer

from torch_ethosu.quantizer.clipping import Sample

_MASKED_BELOW = -1000.0
_SCORE_MARGIN = 24.0  # exp(-24) is nothing, even summed over a long row
_MASK_DEPTH = 512.0
_LOGIT_STEP = 0.2  # rounding then moves a probability by 6%, on average


@dataclass(frozen=True)
class Watch:
    """What an observer should know about its tensor."""

    name: str = "a tensor"
    #: Masked scores, and the masks that make them, may hold -inf or a stand-in for it.
    masking: Literal["scores", "mask", None] = None
    #: Values that the range must hold although calibration may not show them.
    includes: tuple[float, float] = (0.0, 0.0)
    #: In a branch of ``cond``, which is computed even for inputs that it was not meant for.
    speculative: bool = False
    #: Compared with something, so whole numbers are worth 16 bits.
    compared: bool = False
    #: A softmax reads it, so it needs small steps however large its range.
    logits: bool = False


class _Range(observer.MinMaxObserver):
    dtype: torch.dtype
    qscheme: torch.qscheme
    quant_min: int
    quant_max: int

    def __init__(self, watch: Watch = Watch(), **options: Any) -> None:
        super().__init__(**options)
        self.watch, self.whole, self.saw_mask = watch, True, False
        self._asked = (self.dtype, self.quant_min, self.quant_max, self.qscheme)

    def forward(self, tensor: Tensor) -> Tensor:
        x = tensor.detach()
        if self.watch.speculative:
            x = x[x.isfinite()]
        if self.watch.masking and x.numel():
            kept = x[~(x < min(_MASKED_BELOW, -4 * float(x.max().clamp_min(0))))]
            self.saw_mask |= kept.numel() < x.numel()
            x = kept
        if not x.numel():
            x = x.new_zeros(1)
        self.whole = self.whole and bool((x == x.round()).all())
        super().forward(x)
        if not (self.min_val.isfinite() and self.max_val.isfinite()):
            raise ValueError(
                f"calibration met NaN or infinity in {self.watch.name}, which no integer can "
                "hold: check the calibration data, or keep this operator in float"
            )
        if self.watch.compared or self.watch.logits:
            self._choose_type()
        return tensor

    def _choose_type(self) -> None:
        """Now, since torchao reads the type before it asks for the scale."""
        low, high = self._extent()
        step = (high - low) / (self._asked[2] - self._asked[1])
        crowded = self.whole and step > 1 and max(-low, high) < 2**15
        crowded = (crowded and self.watch.compared) or (self.watch.logits and step > _LOGIT_STEP)
        wide = (torch.int16, -32767, 32767, torch.per_tensor_symmetric)
        self.dtype, self.quant_min, self.quant_max, self.qscheme = wide if crowded else self._asked

    def _extent(self) -> tuple[float, float]:
        low = min(float(self.min_val), self.watch.includes[0], 0.0)
        high = max(float(self.max_val), self.watch.includes[1], 0.0)
        if self.watch.masking == "scores":
            return low - _SCORE_MARGIN, high
        if self.watch.masking == "mask" and (self.saw_mask or (self.whole and high == 0)):
            return min(-_MASK_DEPTH, 4 * (low - high)), high
        return (low, high) if low < high else (-1.0, 1.0)

    def _whole_number_grid(self, low: float, high: float) -> tuple[float, int] | None:
        """A power of two as the scale keeps whole numbers exact in float32 as well."""
        symmetric = self.qscheme is torch.per_tensor_symmetric
        room = (
            self.quant_max / max(-low, high)
            if symmetric
            else (self.quant_max - self.quant_min) / (high - low)
        )
        if room < 1:
            return None
        scale = 2.0 ** -math.floor(math.log2(room))
        return scale, 0 if symmetric else self.quant_min - round(low / scale)

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        if not self.min_val <= self.max_val:
            raise RuntimeError(
                f"the model is not calibrated ({self.watch.name} has seen no data): run the "
                "prepared model on typical inputs before convert_pt2e"
            )
        low, high = self._extent()
        whole = self.whole and all(
            float(end).is_integer() for end in (low, high, *self.watch.includes)
        )
        if whole and (qparams := self._whole_number_grid(low, high)):
            return self.min_val.new_tensor([qparams[0]]), self.min_val.new_tensor(
                [qparams[1]], dtype=torch.int32
            )
        return self._calculate_qparams(self.min_val.new_tensor(low), self.min_val.new_tensor(high))


class RangeObserver(_Range):
    """For calibration. With 8 bits, it clips rare extremes where that lowers the total error."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.sample = Sample()

    def forward(self, tensor: Tensor) -> Tensor:
        super().forward(tensor)
        if self.dtype.itemsize == 1 and not (
            self.whole or self.watch.masking or self.watch.speculative
        ):
            self.sample.add(tensor.detach())
        return tensor

    def _extent(self) -> tuple[float, float]:
        extent = super()._extent()
        if self.watch.compared or self.dtype.itemsize > 1 or any(self.watch.includes):
            return extent
        return self.sample.best_range(*extent, self.quant_max - self.quant_min)


class MovingRangeObserver(_Range, observer.MovingAverageMinMaxObserver):
    """For training."""

    def _choose_type(self) -> None:
        """The fake quantizer around it has already taken its type."""


class Int32Guard(observer.PlaceholderObserver):
    """Checks, while calibrating, that an int64 tensor survives the NPU's 32 bits."""

    def __init__(self, watch: Watch, **options: Any) -> None:
        super().__init__(**options)
        self.watch = watch

    def forward(self, x: Tensor) -> Tensor:
        if (x != x.int()).any():
            raise OverflowError(
                f"{self.watch.name} holds integers beyond 32 bits, which is all that the NPU has: "
                "keep the operators around it on the CPU by giving them the config None"
            )
        return x
