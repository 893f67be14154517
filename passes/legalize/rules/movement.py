"""Operators that move data: views, slices, joins and pads."""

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
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Real, hull, reach, side_by_side

_BOTTOMLESS = -1e30  # minus infinity, or the least float
_RANGE_RATIO_TO_MENTION = 16  # the smaller part then has four bits fewer


@lowers(
    *(aten.view.default, aten.reshape, aten._unsafe_view, aten.unsqueeze),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.clone, aten.alias, aten.detach),
    role=Role.DATA_MOVEMENT,
)
def reshape(b: Context, x: Real, *_: Any, **__: Any) -> Real:
    return x.reshape(b.shape)


@lowers(aten.dropout, role=Role.DATA_MOVEMENT)
def dropout(_: Context, x: Real, p: float, train: bool) -> Real:
    if train and p:
        raise Unsupported(Reason.ARGUMENTS, "it is in training mode")
    return x


expands(aten.dropout)(lambda x, p, train: NotImplemented if train and p else x)


@lowers(aten.permute, role=Role.DATA_MOVEMENT)
def permute(_: Context, x: Real, dims: Sequence[int]) -> Real:
    return x.permute(dims)


@lowers(aten.expand, role=Role.DATA_MOVEMENT)
def expand(b: Context, x: Real, *_: Any, **__: Any) -> Real:
    return x.expand(b.shape)


@expands(aten.copy.default)
def copy(old: Tensor, new: Tensor, non_blocking: bool = False) -> Tensor:
    return new.to(old.dtype).expand(old.shape).clone()


@lowers(aten.repeat, role=Role.DATA_MOVEMENT)
def repeat(_: Context, x: Real, repeats: Sequence[int]) -> Real:
    if max(repeats, default=1) == 1:
        return x
    return x.moved(lambda v: ops.TILE(build.with_rank(v, len(repeats)), multiples=tuple(repeats)))


@lowers(aten.slice.Tensor, role=Role.DATA_MOVEMENT)
def slice_(_: Context, x: Real, dim: int, start: int | None, end: int | None, step: int) -> Real:
    return x.take(dim, np.arange(x.shape[dim])[start:end:step])


@lowers(aten.select.int, role=Role.DATA_MOVEMENT)
def select(_: Context, x: Real, dim: int, index: int) -> Real:
    return x.narrow(dim, index % x.shape[dim], 1)


@lowers(aten.split_with_sizes, role=Role.DATA_MOVEMENT)
def split(_: Context, x: Real, sizes: Sequence[int], dim: int) -> list[Real]:
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@expands(aten.split_with_sizes)
def split_into_slices(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


expands(aten.unbind.int)(lambda x, dim: [x.select(dim, index) for index in range(x.shape[dim])])


@lowers(aten.flip, role=Role.DATA_MOVEMENT)
def flip(_: Context, x: Real, dims: Sequence[int]) -> Real:
    for dim in dims if x.rank else ():
        x = x.take(dim, np.arange(x.shape[dim])[::-1])
    return x


@expands(aten.roll)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = x.index_select(dim, torch.arange(x.shape[dim], device=x.device).roll(shift))
    return x


@expands(aten.unfold)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """Windows of the logical tensor: unlike ``as_strided``, it means the same for any storage."""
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
    planes = x.movedim((dim1, dim2), (-2, -1))
    places = torch.arange(x.shape[dim1] * x.shape[dim2], device=x.device).reshape(planes.shape[-2:])
    return planes.flatten(-2).index_select(-1, places.diagonal(offset))


def joined(b: Context, parts: Sequence[Real], axis: int) -> Real:
    parts = [part for part in parts if 0 not in part.shape]
    ranges = [reach(part) for part in parts if not isinstance(part, Const)]
    if b.is_result and not b.is_integer and max(ranges) > _RANGE_RATIO_TO_MENTION * min(ranges):
        b.notes.append(
            f"one output joins tensors of very different range ({min(ranges):.3g} and "
            f"{max(ranges):.3g}), and the smaller loses precision: return them separately"
        )
    return side_by_side(parts, axis)


@lowers(aten.cat.default)
def cat(b: Context, parts: Sequence[Real], dim: int) -> Real:
    return joined(b, parts, dim)


@lowers(aten.slice_scatter)
def slice_scatter(
    b: Context, x: Real, new: Real, dim: int, start: int | None, end: int | None, step: int
) -> Real:
    return overwritten(b, x, new, dim, np.arange(x.shape[dim])[start:end:step])


def overwritten(b: Context, x: Real, new: Real, axis: int, positions: np.ndarray) -> Real:
    """``x`` with ``new`` at constant positions along one axis."""
    picks = np.arange(x.shape[axis])
    picks[positions] = x.shape[axis] + np.arange(len(positions))
    return joined(b, [x, new], axis).take(axis, picks)


@expands(aten.select_scatter)
def select_scatter(x: Tensor, new: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return x.slice_scatter(new.unsqueeze(dim), dim, index, index + 1)


def _pad_role(node: Node) -> Role:
    """To a maximum, the lowest code is as good as minus infinity."""
    value = arguments(node)[2]
    pooled = all("max_pool" in str(user.target) for user in node.users)
    return Role.DATA_MOVEMENT if not value or (value < _BOTTOMLESS and pooled) else Role.COMPUTE


@lowers(aten.constant_pad_nd, role=_pad_role)
def constant_pad(b: Context, x: Real, pad: Sequence[int], value: float) -> Real:
    def finish(qparams: QParams) -> Value:
        codes = x.to(qparams)
        for index in range(len(pad) // 2):
            before, after = pad[2 * index : 2 * index + 2]
            codes = build.pad_axis(
                codes, x.rank - 1 - index, before, after, int(qparams.quantize(value))
            )
        return codes

    if value < _BOTTOMLESS:
        return Deferred(b.shape, x.bounds, finish, x.calibrated_qparams)
    return Deferred(
        b.shape, hull(x, Const(float(value))), finish, None if value else x.calibrated_qparams
    )


@expands(aten.pad)
def pad_from_edges(x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Any:
    if mode == "constant":
        return NotImplemented
    for index in range(len(pad) // 2):
        axis, amounts = x.dim() - 1 - index, list(pad[2 * index : 2 * index + 2])
        if any(amounts):
            places = torch.arange(x.shape[axis], device=x.device, dtype=torch.float32)[None]
            x = x.index_select(axis, torch.nn.functional.pad(places, amounts, mode)[0].long())
    return x
