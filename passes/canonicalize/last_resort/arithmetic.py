"""Elementwise functions, products and running sums."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.canonicalize.last_resort.tables import anywhere, in_float
from torch_ethosu.passes.fx.nodes import aten


@anywhere(aten.addbmm.default)
def addbmm(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """Decomposes ``addbmm`` into one product that sums over the batch too."""
    return torch.addmm(bias, x.transpose(0, 1).flatten(1), y.flatten(0, 1), beta=beta, alpha=alpha)


@anywhere(aten.angle.default)
def angle(x: Tensor) -> Any:
    return NotImplemented if x.is_complex() else (x < 0) * x.new_full((), math.pi, dtype=_float(x))


def _float(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float32


@in_float(aten.erfc.default)
def erfc(x: Tensor) -> Tensor:
    """Decomposes ``erfc`` in float64, where the subtraction keeps more of its tail."""
    return (1 - x.double().erf()).to(_float(x))


@in_float(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    """Decomposes ``log_softmax`` for float64, which its kernel lacks."""
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@in_float(aten.logcumsumexp.default, aten._logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Decomposes ``logcumsumexp`` into log2(n) steps of ``logaddexp`` with a shifted copy."""
    done = 1
    while x.dim() and (rest := x.shape[dim] - done) > 0:
        later = torch.logaddexp(x.narrow(dim, done, rest), x.narrow(dim, 0, rest))
        x, done = torch.cat([x.narrow(dim, 0, done), later], dim), 2 * done
    return x.clone()


@in_float(aten.frexp.Tensor)
def frexp(x: Tensor) -> Any:
    """Decomposes ``frexp``. In float64, the logarithm of a float32 never rounds across a power."""
    if x.dtype is torch.float64:
        return NotImplemented
    wide = x.double()
    exponent = torch.where((x == 0) | ~x.isfinite(), 0, wide.abs().log2().floor() + 1)
    return (wide * 2.0**-exponent).to(x.dtype), exponent.int()


@in_float(aten.remainder.Tensor, aten.remainder.Scalar)
def remainder(x: Tensor, divisor: Tensor | float) -> Tensor:
    """Decomposes ``remainder`` into ``fmod``, and a step to the divisor's side of zero."""
    rest = x.fmod(divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)
