"""A model with its data. Photos are real, and audio is synthesised.

Calibration and evaluation inputs never share a photo, a sentence or a clip.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Inputs = tuple[Tensor, ...]
Activation = Callable[[], nn.Module]


class Workload(NamedTuple):
    """A model and its data. Feed the lists in order: a model may keep state in buffers."""

    module: nn.Module
    example: Inputs
    calibration: list[Inputs]
    evaluation: list[Inputs]


Builder = Callable[[], Workload]
REGISTRY: dict[str, Builder] = {}


def register(builder: Builder) -> Builder:
    REGISTRY[builder.__name__] = builder
    return builder


def build(builder: Builder) -> Workload:
    """Runs ``builder`` under a fixed seed, leaving the caller's random state alone."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        return builder()


def load(name: str) -> Workload:
    return build(REGISTRY[name])


_CALIBRATION_PHOTOS = (
    "skimage/data/astronaut.png",
    "skimage/data/coffee.png",
    "skimage/data/rocket.jpg",
    "sklearn/datasets/images/china.jpg",
    "skimage/data/ihc.png",
    "skimage/data/camera.png",
)
_EVALUATION_PHOTOS = (
    "skimage/data/chelsea.png",
    "skimage/data/motorcycle_left.png",
    "sklearn/datasets/images/flower.jpg",
    "skimage/data/coins.png",
)


@functools.cache
def _photo(resource: str) -> Tensor:
    from PIL import Image

    package, _, relative = resource.partition("/")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"the sample photos need {package}")
    with Image.open(Path(spec.origin).parent / relative) as image:
        pixels = np.array(image.convert("RGB"))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].float() / 255


def _crops(resources: Sequence[str], size: int, count: int) -> list[Tensor]:
    rng = np.random.default_rng(1)
    crops = []
    for index in range(count):
        photo = _photo(resources[index % len(resources)])
        height, width = photo.shape[2:]
        side = int(min(height, width) * rng.uniform(0.55, 1.0))
        top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
        crop = photo[:, :, top : top + side, left : left + side]
        crops.append(F.interpolate(crop, size=(size, size), mode="bilinear", antialias=True))
    return crops


def pixels(size: int, count: int) -> list[Tensor]:
    """Returns ``count`` calibration crops, then as many evaluation crops, NCHW in [0, 1]."""
    return _crops(_CALIBRATION_PHOTOS, size, count) + _crops(_EVALUATION_PHOTOS, size, count)


def photos(size: int) -> tuple[list[Inputs], list[Inputs]]:
    """Returns 12 calibration and 8 evaluation crops, NCHW, ImageNet-normalised."""
    mean = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1)
    calls: list[Inputs] = [(((crop - mean) / std).contiguous(),) for crop in pixels(size, 12)]
    return calls[:12], calls[12:20]


def spectrogram(seed: int, frames: int, bands: int) -> Tensor:
    """Returns the log band energies ``[1, frames, bands]`` of a synthetic vowel in noise."""
    rng = np.random.default_rng(seed)
    time = np.arange(frames * 160 + 512) / 16_000
    pitch = rng.uniform(90, 240) * (1 + 0.15 * np.sin(2 * np.pi * rng.uniform(1, 4) * time))
    phase = 2 * np.pi * np.cumsum(pitch) / 16_000
    formants = rng.uniform([300, 900, 2300], [800, 2200, 3400])
    voice = sum(
        np.sin(k * phase) * sum(1 / (1 + ((k * pitch - f) / 120) ** 2) for f in formants)
        for k in range(1, 25)
    )
    syllables = np.sin(2 * np.pi * rng.uniform(3, 6) * time + rng.uniform(0, 6)).clip(0)
    wave = voice * syllables + rng.uniform(0.02, 0.2) * rng.standard_normal(time.size)
    windows = torch.from_numpy(wave).float().unfold(0, 512, 160)[:frames]
    power = torch.fft.rfft(windows * torch.hann_window(512)).abs().square()
    return ((F.adaptive_avg_pool1d(power[None], bands) + 1e-3).log() - 1) / 2.5


def seeded(module: nn.Module, calibration: list[Inputs], evaluation: list[Inputs]) -> Workload:
    """Gives a freshly initialised module non-trivial norm parameters and measured statistics."""
    for layer in module.modules():
        if isinstance(layer, (nn.BatchNorm1d, nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)):
            layer.weight.mul_(torch.empty_like(layer.weight).uniform_(0.6, 1.4))
            layer.bias.add_(0.2 * torch.randn_like(layer.bias))
    norms = [m for m in module.modules() if isinstance(m, (nn.BatchNorm1d, nn.BatchNorm2d))]
    module.eval()
    if norms:
        for norm in norms:
            norm.momentum = 1.0
            norm.train()
        module(*(torch.cat(column) for column in zip(*calibration, strict=True)))
        for norm in norms:
            norm.momentum = 0.1
    return Workload(module.eval(), calibration[0], calibration, evaluation)
