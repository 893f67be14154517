"""Image files as inputs: scaled, cropped and normalised to fit the model's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from torch_ethosu._api.samples import Input

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def _layout(wanted: Input) -> tuple[int, int, int, bool]:
    """Returns an image input's channels, height and width, and whether channels come first."""
    shape = wanted.shape[-3:]
    if len(wanted.shape) in (3, 4):
        if shape[2] in _MODES and (shape[0] not in _MODES or 1 < shape[2] < shape[0]):
            return shape[2], shape[0], shape[1], False
        if shape[0] in _MODES:
            return shape[0], shape[1], shape[2], True
    raise ValueError(
        f"it is an image, and input '{wanted.name}' of shape {list(wanted.shape)} has no axis of "
        "1, 3 or 4 channels beside its height and width"
    )


def _opened(path: Path, channels: int) -> Image.Image:
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)  # as a viewer shows it
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"it is not an image that can be read ({error})") from None
    if image.mode.startswith("I;16"):  # converting would clip it, not scale it
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range: save them as .npy")
    return image.convert(_MODES[channels])


def read(
    path: Path, wanted: Input, size: int | None, mean: Sequence[float], std: Sequence[float]
) -> torch.Tensor:
    channels, height, width, channels_first = _layout(wanted)
    if {len(mean), len(std)} - {1, channels} or 0 in std:
        raise ValueError(
            f"--image-mean and --image-std need one number or {channels}, and --image-std no zero"
        )
    image = _opened(path, channels)
    factor = size / min(image.size) if size else max(width / image.width, height / image.height)
    scaled = round(image.width * factor), round(image.height * factor)
    if scaled[0] < width or scaled[1] < height:
        raise ValueError(f"--image-size {size} makes it smaller than the input, {width}x{height}")
    left, top = (scaled[0] - width) // 2, (scaled[1] - height) // 2
    image = image.resize(scaled, Image.Resampling.BILINEAR)
    pixels = np.array(image.crop((left, top, left + width, top + height)))
    tensor = torch.from_numpy(pixels).reshape(height, width, channels)
    if wanted.dtype.is_floating_point:
        tensor = (tensor / 255 - torch.tensor(mean)) / torch.tensor(std)
    elif any(mean) or set(std) != {1}:
        raise ValueError(f"input '{wanted.name}' is {wanted.dtype}, so pixels cannot be normalised")
    return tensor.permute(2, 0, 1) if channels_first else tensor
