"""Data movement: views, slices, concats and pads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.fx.nodes import arguments, aten
from torch_ethosu.passes.ir import Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.registry import Context, Role, expands, lowers
from torch_ethosu.passes.legalize.tensors import (
    Const,
    Deferred,
    Real,
    concatenated,
    joint_bounds,
    max_magnitude,
)

_MINUS_INFINITY = -1e30  # a pad value below this counts as minus infinity
_RANGE_RATIO_TO_MENTION = 16  # the smaller part then has four bits fewer


@lowers(
    *(aten.view.default, aten.reshape, aten._unsafe_view, aten.unsqueeze),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.clone, aten.alias, aten.detach),
    role=Role.DATA_MOVEMENT,
)
def reshape(context: Context, x: Real, *_: Any, **__: Any) -> Real:
    """Lowers views and copies to RESHAPE."""
    return x.reshape(context.shape)


@lowers(aten.dropout, role=Role.DATA_MOVEMENT)
def dropout(_: Context, x: Real, p: float, train: bool) -> Real:
    """Lowers dropout in eval mode to nothing."""
    if train and p:
        raise Unsupported(Reason.ARGUMENTS, "it is in training mode")
    return x


expands(aten.dropout)(lambda x, p, train: NotImplemented if train and p else x)


@lowers(aten.permute, role=Role.DATA_MOVEMENT)
def permute(_: Context, x: Real, dims: Sequence[int]) -> Real:
    return x.permute(dims)


@lowers(aten.expand, role=Role.DATA_MOVEMENT)
def expand(context: Context, x: Real, *_: Any, **__: Any) -> Real:
    return x.expand(context.shape)


@expands(aten.copy.default)
def copy(old: Tensor, new: Tensor, non_blocking: bool = False) -> Tensor:
    """Decomposes the functional form of ``copy_`` into a cast and a broadcast."""
    return new.to(old.dtype).expand(old.shape).clone()


@lowers(aten.repeat, role=Role.DATA_MOVEMENT)
def repeat(_: Context, x: Real, repeats: Sequence[int]) -> Real:
    """Lowers ``repeat`` to TILE."""
    if max(repeats, default=1) == 1:
        return x
    return x.rearranged(
        lambda v: ops.TILE(build.with_rank(v, len(repeats)), multiples=tuple(repeats))
    )


@lowers(aten.slice.Tensor, role=Role.DATA_MOVEMENT)
def slice_(_: Context, x: Real, dim: int, start: int | None, end: int | None, step: int) -> Real:
    """Lowers a slice with any step to TAKE."""
    return x.take(dim, np.arange(x.shape[dim])[start:end:step])


@lowers(aten.select.int, role=Role.DATA_MOVEMENT)
def select(_: Context, x: Real, dim: int, index: int) -> Real:
    return x.narrow(dim, index % x.shape[dim], 1)


@lowers(aten.split_with_sizes, role=Role.DATA_MOVEMENT)
def split(_: Context, x: Real, sizes: Sequence[int], dim: int) -> list[Real]:
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@expands(aten.split_with_sizes)
def split_into_slices(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    """Decomposes a split into slices, which the quantizer can treat separately."""
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


expands(aten.unbind.int)(lambda x, dim: [x.select(dim, index) for index in range(x.shape[dim])])


@lowers(aten.flip, role=Role.DATA_MOVEMENT)
def flip(_: Context, x: Real, dims: Sequence[int]) -> Real:
    """Lowers ``flip`` to a TAKE of the reversed indices along each axis."""
    for dim in dims if x.rank else ():
        x = x.take(dim, np.arange(x.shape[dim])[::-1])
    return x


@expands(aten.roll)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    """Decomposes ``roll`` into constant indexing."""
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, torch.arange(x.shape[dim], device=x.device).roll(shift))
    return x


@expands(aten.unfold)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """Decomposes ``unfold`` into constant indexing, which does not depend on the storage."""
    if not x.dim():
        return x.reshape(size)
    places = torch.arange(x.shape[dim], device=x.device)
    windows = places[: x.shape[dim] - size + 1 : step, None] + places[:size]
    return (
        x.index_select(dim, windows.flatten())
        .unflatten(dim, windows.shape)
        .movedim(dim % x.dim() + 1, -1)
    )


@expands(aten.diagonal.default)
def diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    """Decomposes ``diagonal`` into constant indexing of the flattened planes."""
    planes = x.movedim((dim1, dim2), (-2, -1))
    places = torch.arange(x.shape[dim1] * x.shape[dim2], device=x.device).reshape(planes.shape[-2:])
    return planes.flatten(-2).index_select(-1, places.diagonal(offset))


def _concatenate(context: Context, parts: Sequence[Real], axis: int) -> Real:
    """Returns the concat of the parts, and warns if a model output mixes very different ranges."""
    parts = [part for part in parts if 0 not in part.shape]
    ranges = [max_magnitude(part) for part in parts if not isinstance(part, Const)]
    if (
        context.is_result
        and not context.is_integer
        and max(ranges) > _RANGE_RATIO_TO_MENTION * min(ranges)
    ):
        context.notes.append(
            f"one output concatenates tensors of very different range ({min(ranges):.3g} and "
            f"{max(ranges):.3g}), and one scale for both costs the smaller its precision: return "
            "them separately, as in `return boxes, scores`, or keep the output in float32"
        )
    return concatenated(parts, axis)


@lowers(aten.cat.default)
def cat(context: Context, parts: Sequence[Real], dim: int) -> Real:
    """Lowers ``cat`` to CONCAT."""
    return _concatenate(context, parts, dim)


@lowers(aten.slice_scatter)
def slice_scatter(
    context: Context, x: Real, new: Real, dim: int, start: int | None, end: int | None, step: int
) -> Real:
    """Lowers a write into a slice to a concat and a TAKE."""
    return overwritten(context, x, new, dim, np.arange(x.shape[dim])[start:end:step])


def overwritten(context: Context, x: Real, new: Real, axis: int, positions: np.ndarray) -> Real:
    """Returns ``x`` with ``new`` written at constant positions along one axis."""
    picks = np.arange(x.shape[axis])
    picks[positions] = x.shape[axis] + np.arange(len(positions))
    return _concatenate(context, [x, new], axis).take(axis, picks)


@expands(aten.select_scatter)
def select_scatter(x: Tensor, new: Tensor, dim: int, index: int) -> Tensor:
    """Decomposes ``select_scatter`` into ``slice_scatter``."""
    index %= x.shape[dim]
    return x.slice_scatter(new.unsqueeze(dim), dim, index, index + 1)


def _pad_role(node: Node) -> Role:
    """Returns a pad's role: it is data movement if its input's qparams can hold the pad value.

    They always hold zero. Before a max pool, the lowest quantized value serves as minus infinity.
    """
    value = arguments(node)[2]
    pooled = all("max_pool" in str(user.target) for user in node.users)
    return Role.DATA_MOVEMENT if not value or (value < _MINUS_INFINITY and pooled) else Role.COMPUTE


@lowers(aten.constant_pad_nd, role=_pad_role)
def constant_pad(context: Context, x: Real, pad: Sequence[int], value: float) -> Real:
    """Lowers padding with a constant to PAD. Negative amounts crop."""

    def finish(qparams: QParams) -> Value:
        padded = x.to(qparams)
        for index in range(len(pad) // 2):
            before, after = pad[2 * index : 2 * index + 2]
            padded = build.pad_axis(
                padded, x.rank - 1 - index, before, after, int(qparams.quantize(value))
            )
        return padded

    if value < _MINUS_INFINITY:
        return Deferred(context.shape, x.bounds, finish, x.calibrated_qparams)
    return Deferred(
        context.shape,
        joint_bounds(x, Const(float(value))),
        finish,
        None if value else x.calibrated_qparams,
    )


@expands(aten.pad)
def pad_from_edges(x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Any:
    """Decomposes reflect, replicate and circular padding into constant indexing."""
    if mode == "constant":
        return NotImplemented
    for index in range(len(pad) // 2):
        axis, amounts = x.dim() - 1 - index, list(pad[2 * index : 2 * index + 2])
        if any(amounts):
            places = torch.arange(x.shape[axis], device=x.device, dtype=torch.float32)[None]
            x = x.index_select(axis, torch.nn.functional.pad(places, amounts, mode)[0].long())
    return x
