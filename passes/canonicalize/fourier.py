"""Fourier transforms of a fixed size, as linear layers and convolutions on pairs of real tensors.

A transform is a linear map, so PyTorch's own gives its matrix when it is applied to the identity.
That takes care of padding, truncation and every normalisation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ethosu._support.compat import OpOverload, name_of
from torch_ethosu.passes.canonicalize.complex_arithmetic import Pair
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.registry import is_constant

#: The weights of a transform grow with the square of its length: this one takes 8 MB of flash.
MAX_TRANSFORM_LENGTH = 2048
# The rounding error of an 8-bit weight is at most half a step, so this many times it still fits.
_RESIDUAL_GAIN = 250


def _check_length(*lengths: int) -> None:
    if max(lengths) > MAX_TRANSFORM_LENGTH:
        raise Unsupported(
            Reason.SIZE_LIMIT,
            f"its length is {max(lengths)}, and the NPU computes a Fourier transform as a matrix "
            f"product only up to {MAX_TRANSFORM_LENGTH}",
        )


def _with_residual(x: Tensor, axis: int) -> Tensor:
    """Returns the input for the weights that ``_in_two_terms`` makes."""
    return torch.cat([x, x / _RESIDUAL_GAIN], axis)


def _in_two_terms(weight: Tensor) -> Tensor:
    """Returns weights as what 8 bits can hold, followed along the input axis by the remainder.

    8-bit weights alone would leak a loud frequency into all others, only 45 dB down.
    """
    largest = weight.abs().amax(list(range(1, weight.dim())), keepdim=True)
    scale = largest.clamp_min(torch.finfo(weight.dtype).tiny * 256) / 127
    rounded = (weight / scale).round() * scale
    return torch.cat([rounded, (weight - rounded) * _RESIDUAL_GAIN], 1)


def _basis(length: int, is_complex: bool, device: torch.device) -> Tensor:
    """Returns the unit vectors of a real input, or of a complex one with its real parts first."""
    identity = torch.eye(length, dtype=torch.float64, device=device)
    return torch.cat([identity + 0j, identity * 1j]) if is_complex else identity


def _weights(responses: Tensor) -> list[Tensor]:
    """Returns the real matrices, as [outputs, inputs], for the parts of these responses."""
    parts = torch.view_as_real(responses).unbind(-1) if responses.is_complex() else [responses]
    # What should be zero, such as the imaginary part of the lowest bin, must not get a scale.
    noise = responses.abs().max() * 1e-9
    return [(part * (part.abs() > noise)).t().float() for part in parts]


def _transform(name: str, x: Any, n: int | None, dim: int, norm: str | None) -> Any:
    """Applies the one-dimensional transform ``torch.fft.<name>``."""
    is_complex = isinstance(x, Pair)
    rows = (
        torch.cat([part.movedim(dim, -1) for part in x], -1) if is_complex else x.movedim(dim, -1)
    )
    length = rows.shape[-1] // 2 if is_complex else rows.shape[-1]
    _check_length(length, n or 0)
    weights = _weights(_along_rows(name, _basis(length, is_complex, rows.device), n, norm))
    rows = rows.float()
    if not is_complex:
        rows, weights = _with_residual(rows, -1), list(map(_in_two_terms, weights))
    parts = [F.linear(rows, weight).movedim(-1, dim) for weight in weights]
    return Pair(*parts) if len(parts) == 2 else parts[0]


def _along_rows(name: str, x: Tensor, n: int | None, norm: str | None) -> Tensor:
    return getattr(torch.fft, name)(x, n, -1, norm).resolve_conj()


def _transform_axes(
    name: str, x: Any, sizes: Sequence[int] | None, dims: Sequence[int] | None, norm: str | None
) -> Any:
    """Applies ``fft2``, ``rfftn`` and their like, one axis after another."""
    rank = (x.real if isinstance(x, Pair) else x).dim()
    dims = dims or range(rank - len(sizes or range(rank)), rank)
    lengths = [None if size == -1 else size for size in sizes or [-1] * len(dims)]
    others = "ifft" if name.startswith("i") else "fft"
    steps = [(others, *pair) for pair in zip(lengths[:-1], dims[:-1], strict=True)]
    # The last axis is the one that is halved: first on the way there, and last on the way back.
    steps.insert(len(steps) if name == "irfft" else 0, (name, lengths[-1], dims[-1]))
    for step, length, dim in steps:
        x = _transform(step, x, length, dim, norm)
    return x


def _full_window(window: Any, length: int | None, n_fft: int, device: torch.device) -> Tensor:
    """Returns the window, centred in a frame of ``n_fft`` samples."""
    if isinstance(window, Pair) or not is_constant(window):
        raise Unsupported(Reason.ARGUMENTS, "its window must be real and constant")
    window = torch.ones(length or n_fft, device=device) if window is None else window
    left = (n_fft - len(window)) // 2
    return F.pad(window, (left, n_fft - len(window) - left))


def _stft(
    x: Any,
    n_fft: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor | None,
    normalized: bool,
    onesided: bool | None,
    return_complex: bool | None,
    align_to_window: bool | None,
) -> Any:
    """Computes ``stft`` as a convolution whose stride is the hop. ``x`` is padded already."""
    if isinstance(x, Pair) or align_to_window:
        return NotImplemented
    _check_length(n_fft)
    window = _full_window(window, window_length, n_fft, x.device)
    name, norm = "fft" if onesided is False else "rfft", "ortho" if normalized else None
    signal = _with_residual(x.unsqueeze(-2), -2)
    parts = [
        F.conv1d(signal, _in_two_terms((weight * window)[:, None]), stride=hop or n_fft // 4)
        for weight in _weights(_along_rows(name, _basis(n_fft, False, x.device), None, norm))
    ]
    return Pair(*parts) if return_complex else torch.stack(parts, -1)


def _overlap_add(frames: Tensor, weight: Tensor, hop: int) -> Tensor:
    """Maps each frame to samples by ``weight``, and adds up frames that start ``hop`` apart.

    One output channel stands for each sample of a hop, and one tap for each frame that overlaps it.
    """
    taps = -(-len(weight) // hop)
    padded = F.pad(weight, (0, 0, 0, taps * hop - len(weight)))
    kernel = padded.reshape(taps, hop, -1).flip(0).permute(1, 2, 0)
    return F.conv1d(frames, kernel, padding=taps - 1).transpose(-1, -2).flatten(-2)


def _istft(
    x: Pair,
    n_fft: int,
    hop: int | None,
    window_length: int | None,
    window: Tensor | None,
    center: bool,
    normalized: bool,
    _: bool | None,
    length: int | None,
    return_complex: bool,
) -> Any:
    """Computes ``istft`` as a convolution, and a division by the overlapping windows' energy."""
    if return_complex:
        return NotImplemented
    _check_length(n_fft)
    hop, frames, device = hop or n_fft // 4, x.real.shape[-1], x.real.device
    window, bins = _full_window(window, window_length, n_fft, device), n_fft // 2 + 1
    norm = "ortho" if normalized else None
    (weight,) = _weights(_along_rows("irfft", _basis(bins, True, device), n_fft, norm))
    spectrum = torch.cat([part.narrow(-2, 0, bins) for part in x], -2)
    signal = _overlap_add(spectrum, weight * window[:, None], hop)
    energy = _overlap_add(torch.ones(1, frames, device=device), window[:, None] ** 2, hop)
    start, total = n_fft // 2 if center else 0, n_fft + hop * (frames - 1)
    wanted = total - 2 * start if length is None else length
    count = min(wanted, total - start)
    signal = signal.narrow(-1, start, count) / energy.narrow(-1, start, count)
    return F.pad(signal, (0, wanted - count)) if wanted > count else signal


_FORMULAS: dict[str, Callable[..., Any]] = {"stft": _stft, "istft": _istft}
for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _FORMULAS[f"fft_{_name}"] = functools.partial(_transform, _name)
for _name in ("fft", "ifft", "rfft", "irfft"):
    for _axes in "2n":
        _FORMULAS[f"fft_{_name}{_axes}"] = functools.partial(_transform_axes, _name)


def formula_for(op: OpOverload) -> Callable[..., Any] | None:
    """Returns the function that computes a Fourier transform on pairs, or None for others."""
    is_default = op is op.overloadpacket.default if name_of(op) in _FORMULAS else False
    return _FORMULAS[name_of(op)] if is_default else None
