"""Pools and convolutions: ExecuTorch's take at most two axes, and it has no adaptive maximum."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ethosu.passes.canonicalize.last_resort.tables import in_float
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.legalize.rules.conv import as_ordinary_convolution, as_product, each_axis

Ints = Sequence[int]
_Pool = Callable[[Tensor], Tensor]


def _planes_then_depth(x: Tensor, over_planes: _Pool, over_depth: _Pool) -> Tensor:
    """Pools [..., D, H, W] over H and W, and then over D as the height of an image."""
    planes = over_planes(x.reshape(1, -1, *x.shape[-2:]))
    result = over_depth(planes.reshape(1, -1, x.shape[-3], planes.shape[-2:].numel()))
    return result.reshape(*x.shape[:-3], result.shape[-2], *planes.shape[-2:])


@in_float(aten.avg_pool3d.default)
def avg_pool3d(x: Tensor, kernel: Ints, stride: Ints, padding: Ints, *rest: Any) -> Tensor:
    *modes, divisor = rest
    k, s, p = (each_axis(each, 3) for each in (kernel, stride or kernel, padding))
    return _planes_then_depth(
        x,
        lambda t: aten.avg_pool2d(t, k[1:], s[1:], p[1:], *modes, divisor),
        lambda t: aten.avg_pool2d(t, [k[0], 1], [s[0], 1], [p[0], 0], *modes, divisor and 1),
    )


@in_float(aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool3d(x: Tensor, size: Ints) -> Tensor:
    return _planes_then_depth(
        x,
        lambda t: aten._adaptive_avg_pool2d(t, size[1:]),
        lambda t: aten._adaptive_avg_pool2d(t, [size[0], t.shape[-1]]),
    )


def _adaptive_max_pool(rank: int, x: Tensor, size: Ints) -> tuple[Tensor, Tensor]:
    """Pools one axis at a time, last first, so that ties go to the first index as in PyTorch."""
    indices = torch.arange(x.shape[-rank:].numel(), device=x.device)
    indices = indices.reshape(x.shape[-rank:]).expand(x.shape)
    for axis in range(-1, -rank - 1, -1):
        length, count = x.shape[axis], size[axis]
        outputs = torch.arange(count, device=x.device)[:, None]
        starts, ends = outputs * length // count, ((outputs + 1) * length + count - 1) // count
        # A shorter window repeats its last element.
        taps = torch.minimum(starts + torch.arange(length // count + 2, device=x.device), ends - 1)
        x, indices = (
            each.index_select(axis, taps.flatten()).unflatten(axis, taps.shape)
            for each in (x, indices)
        )
        x, best = x.max(axis)
        indices = indices.gather(axis, best.unsqueeze(axis)).squeeze(axis)
    return x, indices


in_float(aten.adaptive_max_pool2d.default)(functools.partial(_adaptive_max_pool, 2))
in_float(aten.adaptive_max_pool3d.default)(functools.partial(_adaptive_max_pool, 3))


@in_float(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, extra, groups = options
    if transposed:
        x, weight = as_ordinary_convolution(x, weight, stride, padding, extra, groups, dilation)
        stride, padding = [1], [0]
    result = as_product(x, weight, stride, padding, dilation, groups)
    return result if bias is None else result + bias.reshape(-1, *[1] * (weight.dim() - 2))


@in_float(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
    planes = torch.zeros_like(x).flatten(-2)
    return planes.scatter_add(-1, options[-1].flatten(-2), gradient.flatten(-2)).reshape(x.shape)


@in_float(aten.constant_pad_nd.default)
def pad_and_crop(x: Tensor, pad: Ints, value: float) -> Tensor:
    """ExecuTorch's kernel takes no negative amounts."""
    if max(pad) > 0:
        x = aten.constant_pad_nd(x, [max(amount, 0) for amount in pad], value)
    for index, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        length = x.shape[-1 - index]
        x = aten.slice(x, -1 - index, max(-before, 0), length + min(after, 0))
    return x
