"""Quantization configs: the types of activations and weights, and their observers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torchao.quantization.pt2e import FakeQuantize, MinMaxObserver, PerChannelMinMaxObserver
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec, QuantizationSpec

from torch_ethosu._support import compat
from torch_ethosu.arm.bases.quantizer import QspecGetters
from torch_ethosu.quantizer.observers import (
    ActivationFakeQuantize,
    ActivationObserver,
    MovingRangeObserver,
    RangeObserver,
    TensorInfo,
)

_EPS = 2.0**-32


@dataclass(frozen=True)
class QuantizationConfig(QspecGetters):
    """The torchao specs with which an operator is quantized.

    ``bias`` is not used: a bias is quantized when it is lowered, where it is known to fit.
    """

    input_activation: QuantizationSpec | None
    output_activation: QuantizationSpec | None
    weight: QuantizationSpec | None
    bias: Any = None
    label: str | None = None

    #: Whether ``set_io`` takes ``output_activation`` for the model's inputs, as the result of a
    #: placeholder, and ``input_activation`` for its outputs.
    describes_io_nodes: ClassVar[bool] = False


def is_fixed(spec: Any) -> bool:
    """Returns whether a spec gives its own scale and zero point, and so has no observer."""
    return isinstance(spec, FixedQParamsQuantizationSpec)


def _constructor(spec: QuantizationSpec) -> tuple[Any, dict[str, Any]]:
    """Returns the class of a spec's observer or fake quantizer, and the arguments bound to it."""
    return compat.unwrap_constructor(spec.observer_or_fake_quant_ctr)


def is_qat(config: QuantizationConfig) -> bool:
    """Returns whether the config is for quantization-aware training."""
    specs = (config.input_activation, config.output_activation, config.weight)
    observed = (spec for spec in specs if spec and not is_fixed(spec))
    return any("FakeQuantize" in _constructor(spec)[0].__name__ for spec in observed)


def with_tensor_info(spec: QuantizationSpec, info: TensorInfo) -> QuantizationSpec:
    """Returns the spec with ``info`` passed to its observer, unless that is the user's own."""
    if is_fixed(spec):
        return spec
    constructor, keywords = _constructor(spec)
    observer = keywords.get("observer", constructor)
    if not (isinstance(observer, type) and issubclass(observer, ActivationObserver)):
        return spec
    return replace(spec, observer_or_fake_quant_ctr=constructor.with_args(**keywords, info=info))


def _activation(dtype: torch.dtype, low: int, high: int, qat: bool, eps: float) -> QuantizationSpec:
    limits = torch.iinfo(dtype)
    if not limits.min <= low < high <= limits.max:
        raise ValueError(f"activations from {low} to {high} do not fit {dtype}")
    fake_quantize = ActivationFakeQuantize.with_args(observer=MovingRangeObserver, eps=eps)
    return QuantizationSpec(
        dtype=dtype,
        quant_min=low,
        quant_max=high,
        qscheme=torch.per_tensor_symmetric if dtype is torch.int16 else torch.per_tensor_affine,
        observer_or_fake_quant_ctr=fake_quantize if qat else RangeObserver.with_args(eps=eps),
    )


def int16_activation(qat: bool, eps: float = _EPS) -> QuantizationSpec:
    """Returns the spec of a symmetric int16 activation."""
    return _activation(torch.int16, -32767, 32767, qat, eps)


def _weight(per_channel: bool, low: int, high: int, qat: bool, eps: float) -> QuantizationSpec:
    if not -128 <= low < 0 < high <= 127:
        raise ValueError(f"weights from {low} to {high} are not signed numbers of at most 8 bits")
    observer = PerChannelMinMaxObserver if per_channel else MinMaxObserver
    fake_quantize = FakeQuantize.with_args(observer=observer, eps=eps)
    return QuantizationSpec(
        dtype=torch.int8,
        quant_min=low,
        quant_max=high,
        qscheme=torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
        ch_axis=0 if per_channel else None,
        observer_or_fake_quant_ctr=fake_quantize if qat else observer.with_args(eps=eps),
    )


def weight_along(spec: QuantizationSpec, axis: int) -> QuantizationSpec:
    """Returns a weight's spec for output channels on this axis. An axis of -1 means per tensor."""
    if spec.qscheme is not torch.per_channel_symmetric:
        return spec
    constructor, keywords = _constructor(spec)
    qat = "FakeQuantize" in constructor.__name__
    if axis < 0:
        return _weight(False, spec.quant_min or -127, spec.quant_max or 127, qat, _EPS)
    if qat:  # torchao drops ch_axis unless the class's name says "PerChannel"
        constructor = constructor.with_args(**keywords | {"ch_axis": axis})
        return replace(spec, ch_axis=axis, observer_or_fake_quant_ctr=constructor)
    return replace(spec, ch_axis=axis)


def refuse_dynamic(is_dynamic: bool) -> None:
    if is_dynamic:
        raise ValueError(
            "an Ethos-U cannot run dynamic quantization: its scales are compiled into the command "
            "stream. Use is_dynamic=False, and calibrate"
        )


def get_symmetric_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    act_qmin: int = -128,
    act_qmax: int = 127,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    eps: float = _EPS,
) -> QuantizationConfig:
    """Returns the config for int8 activations and symmetric int8 weights.

    ``eps`` is the smallest scale. The few tensors that need it, such as the input of a norm,
    keep 16 bits.
    """
    refuse_dynamic(is_dynamic)
    activation = _activation(torch.int8, act_qmin, act_qmax, is_qat, eps)
    weight = _weight(is_per_channel, weight_qmin, weight_qmax, is_qat, eps)
    return QuantizationConfig(activation, activation, weight)


def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True,
    is_qat: bool = False,
    is_dynamic: bool = False,
    weight_qmin: int = -127,
    weight_qmax: int = 127,
    epsilon: float = _EPS,
) -> QuantizationConfig:
    """Returns the config for int16 activations and int8 weights."""
    refuse_dynamic(is_dynamic)
    activation = int16_activation(is_qat, epsilon)
    weight = _weight(is_per_channel, weight_qmin, weight_qmax, is_qat, epsilon)
    return QuantizationConfig(activation, activation, weight)


def get_symmetric_a8w4_quantization_config(
    is_per_channel: bool = True, is_qat: bool = False, is_dynamic: bool = False
) -> QuantizationConfig:
    """Returns the config for int8 activations and 4-bit weights.

    Vela compresses such weights into about half the flash.
    """
    return get_symmetric_quantization_config(
        is_per_channel, is_qat, is_dynamic, weight_qmin=-7, weight_qmax=7
    )


def get_uint8_io_quantization_config(
    is_qat: bool = False, is_dynamic: bool = False, eps: float = _EPS
) -> QuantizationConfig:
    """Returns the config for ``set_io`` with which the delegate takes and returns uint8."""
    refuse_dynamic(is_dynamic)
    activation = _activation(torch.uint8, 0, 255, is_qat, eps)
    return QuantizationConfig(activation, activation, None)
