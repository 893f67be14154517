"""The four MLPerf Tiny reference models, whose trained weights come from a folder.

The benchmark's labelled samples may not be redistributed, so the inputs are sample photos and
synthetic audio. Batch norms are unfolded and classifiers end in a softmax, as in the .tflite files.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from torch_ethosu.scripts.benchmark.models.workload import (
    Inputs,
    Workload,
    pixels,
    register,
    spectrogram,
)

#: Names a folder with weights/{kws,ic,vww,ad}.npz, and perhaps the reference models in tflite/.
FOLDER_VARIABLE = "TORCH_ETHOSU_MLPERF_TINY"
TFLITE_FILES = {
    "tiny_kws": "kws_ref_model.tflite",
    "tiny_ic": "pretrainedResnet_quant.tflite",
    "tiny_vww": "vww_96_int8.tflite",
    "tiny_ad": "ad01_int8.tflite",
}
_BN_EPS = 1e-3  # Keras' default, which the weights were trained with.


def _conv_bn(
    in_channels: int, out_channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    """Convolution and batch norm, padded like TensorFlow's 'same' (strided: even inputs only)."""
    total = max(kernel - stride, 0)
    before, after = total // 2, total - total // 2
    symmetric = before == after
    conv = nn.Conv2d(
        in_channels, out_channels, kernel, stride, padding=before if symmetric else 0, groups=groups
    )
    pad = [] if symmetric else [nn.ZeroPad2d((before, after, before, after))]
    return [*pad, conv, nn.BatchNorm2d(out_channels, eps=_BN_EPS)]


def _separable(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        *_conv_bn(in_channels, in_channels, 3, stride, groups=in_channels),
        nn.ReLU(),
        *_conv_bn(in_channels, out_channels, 1),
        nn.ReLU(),
    )


class _Classifier(nn.Module):
    """Feature extractor, global average pool, linear layer and softmax."""

    def __init__(self, features: Sequence[nn.Module], channels: int, classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*features)
        self.pool: nn.Module = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(channels, classes)
        self.softmax: nn.Module = nn.Softmax(dim=1)  # Replace by nn.Identity() for logits.

    def forward(self, x: Tensor) -> Tensor:
        return self.softmax(self.fc(torch.flatten(self.pool(self.features(x)), 1)))


class DSCNN(_Classifier):
    """Keyword spotting: (N, 1, 49, 10) MFCCs to 12 probabilities.

    The reference weights are published only with their batch norms already folded.
    """

    def __init__(self) -> None:
        stem = nn.Sequential(nn.ZeroPad2d((1, 1, 4, 5)), nn.Conv2d(1, 64, (10, 4), 2), nn.ReLU())
        blocks = [
            nn.Sequential(
                nn.Conv2d(64, 64, 3, padding=1, groups=64),
                nn.ReLU(),
                nn.Conv2d(64, 64, 1),
                nn.ReLU(),
            )
            for _ in range(4)
        ]
        super().__init__([stem, *blocks], 64, 12)


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv_bn(in_channels, out_channels, 3, stride),
            nn.ReLU(),
            *_conv_bn(out_channels, out_channels, 3),
        )
        self.shortcut = (
            nn.Identity() if stride == 1 else nn.Conv2d(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


class ResNet8(_Classifier):
    """Image classification: (N, 3, 32, 32) RGB in [0, 255] to 10 probabilities."""

    def __init__(self) -> None:
        stem = nn.Sequential(*_conv_bn(3, 16, 3), nn.ReLU())
        blocks = [_ResidualBlock(16, 16, 1), _ResidualBlock(16, 32, 2), _ResidualBlock(32, 64, 2)]
        super().__init__([stem, *blocks], 64, 10)


class MobileNetV1(_Classifier):
    """Visual wake words, width 0.25: (N, 3, 96, 96) RGB in [0, 1] to (no person, person)."""

    def __init__(self) -> None:
        widths = (8, 16, 32, 32, 64, 64, 128, 128, 128, 128, 128, 128, 256, 256)
        strides = (1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1)
        stem = nn.Sequential(*_conv_bn(3, 8, 3, stride=2), nn.ReLU())
        super().__init__([stem, *map(_separable, widths, widths[1:], strides)], 256, 2)


class DenseAutoencoder(nn.Module):
    """Anomaly detection: reconstructs (N, 640), five frames of 128 log-mel energies."""

    def __init__(self) -> None:
        super().__init__()
        widths = (640, 128, 128, 128, 128, 8, 128, 128, 128, 128)
        self.hidden = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Linear(a, b, bias=False), nn.BatchNorm1d(b, eps=_BN_EPS), nn.ReLU()
                )
                for a, b in itertools.pairwise(widths)
            )
        )
        self.output = nn.Linear(128, 640)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.hidden(x))


def _trained(name: str, module: nn.Module, inputs: Sequence[Tensor]) -> Workload:
    """Loads the weights. The first half of ``inputs`` calibrates and the second evaluates."""
    with np.load(Path(os.environ[FOLDER_VARIABLE], "weights", f"{name}.npz")) as weights:
        module.load_state_dict({key: torch.from_numpy(value) for key, value in weights.items()})
    calls: list[Inputs] = [(x.contiguous(),) for x in inputs]
    half = len(calls) // 2
    return Workload(module.eval(), calls[0], calls[:half], calls[half:])


@register
def tiny_kws() -> Workload:
    """DS-CNN on ten cepstral coefficients of 49 frames."""
    cosines = torch.cos(math.pi * torch.outer(torch.arange(40) + 0.5, torch.arange(10.0)) / 40)
    clips = [(1.25 * spectrogram(i, 49, 40) - 1) @ cosines / math.sqrt(20) for i in range(96)]
    return _trained("kws", DSCNN(), [clip[None] for clip in clips])


@register
def tiny_ic() -> Workload:
    """ResNet-8, 32x32."""
    return _trained("ic", ResNet8(), [255 * crop for crop in pixels(32, 48)])


@register
def tiny_vww() -> Workload:
    """MobileNetV1 0.25, 96x96. Most of its trained weights are dead."""
    return _trained("vww", MobileNetV1(), pixels(96, 48))


@register
def tiny_ad() -> Workload:
    """Dense autoencoder: bias-free Linear layers, each followed by BatchNorm1d."""
    frames = [4 * spectrogram(i, 5, 128).flatten(1) - 25 for i in range(96)]
    return _trained("ad", DenseAutoencoder(), frames)
