"""Image files as inputs: scaled, cropped and normalised to fit the model's."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence

from torch_ethosu._api.samples import Input

SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".webp", ".avif", ".gif"),
    *(".bmp", ".tga", ".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm"),
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_DIM_16_BIT_PEAK = 1 << 12  # sensors with 10 or 12 bits often store them unscaled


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


def _frames(path: Path) -> list[Image.Image]:
    """Returns each page or frame of an image file, turned as a viewer shows it."""
    try:
        with Image.open(path) as file:
            # The further images in a camera's JPEG file are previews and depth maps.
            frames = [file] if file.format == "MPO" else ImageSequence.Iterator(file)
            return [ImageOps.exif_transpose(frame) for frame in frames]
    except (OSError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"it is not an image that can be read ({error})") from None


def _with_channels(image: Image.Image, channels: int) -> Image.Image:
    """Converts an image to grey, RGB or RGBA, with 8 bits for each channel."""
    if image.mode.startswith("I;16"):  # converting would clip it, not scale it
        pixels = np.asarray(image)
        if 0 < pixels.max() < _DIM_16_BIT_PEAK:
            warnings.warn(
                "a 16-bit image uses only the lowest 12 bits of its range, and is read as nearly "
                "black: save such data as .npy, in the units that the model expects",
                stacklevel=1,
            )
        image = Image.fromarray((pixels / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and no known range: save them as .npy")
    if channels < 4 and (image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info):
        image = image.convert("RGBA")
        if np.asarray(image.getchannel("A")).min() < 255:
            warnings.warn(
                "the model takes no alpha channel, so transparent images are laid on white",
                stacklevel=1,
            )
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert(_MODES[channels])


def read(
    path: Path, wanted: Input, size: int | None, mean: Sequence[float], std: Sequence[float]
) -> list[torch.Tensor]:
    """Returns one sample for each page or frame of an image file."""
    channels = _layout(wanted)[0]
    if {len(mean), len(std)} - {1, channels} or 0 in std:
        raise ValueError(
            f"--image-mean and --image-std need one number or {channels}, and --image-std no zero"
        )
    frames = (_with_channels(frame, channels) for frame in _frames(path))
    return [_fitted(frame, wanted, size, mean, std) for frame in frames]


def _fitted(
    image: Image.Image, wanted: Input, size: int | None, mean: Sequence[float], std: Sequence[float]
) -> torch.Tensor:
    """Scales, crops and normalises an image, and lays it out as the input is."""
    channels, height, width, channels_first = _layout(wanted)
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
