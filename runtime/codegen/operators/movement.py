"""Casts, data movement with constant indices, and fills."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ..builder import KernelBuilder
from ..c_types import Scalar, is_float, literal
from ..graph import UnsupportedProgram
from ..views import View
from .registry import rule


@rule("dim_order_ops::_to_dim_order_copy.out", "dim_order_ops::_clone_dim_order.out")
@rule("_to_copy.out", "clone.out", "alias_copy.out", "detach_copy.out", "lift_fresh_copy.out")
@rule("expand_copy.out")
def _copy(k: KernelBuilder, x: View, *rest: Any) -> None:
    k.assign(rest[-1], x)  # the output has the dtype, shape and dim order that were asked for


@rule("copy.out", "copy_")
def _overwrite(k: KernelBuilder, _: View, source: View, non_blocking: bool, out: View) -> None:
    k.assign(out, source)


@rule("view_copy.out")
def _reshape(k: KernelBuilder, x: View, shape: list[int], out: View) -> None:
    if not (x.is_contiguous and out.is_contiguous):
        raise UnsupportedProgram("of a tensor that is not contiguous")
    k.assign(out, replace(out, buffer=x.buffer))


@rule("squeeze_copy.dim_out", "squeeze_copy.dims_out", "unsqueeze_copy.out")
def _change_unit_axes(k: KernelBuilder, x: View, axes: Any, out: View) -> None:
    k.assign(out, x.with_unit_axes(out.shape))


@rule("permute_copy.out")
def _permute(k: KernelBuilder, x: View, axes: list[int], out: View) -> None:
    k.assign(out, x.permute(axes))


@rule("transpose_copy.int_out")
def _transpose(k: KernelBuilder, x: View, first: int, second: int, out: View) -> None:
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    k.assign(out, x.permute(axes))


def _sliced(x: View, axis: int, start: int | None, end: int | None, step: int) -> View:
    positions = range(x.shape[axis])[start:end:step]
    return x.narrow(axis, positions.start, len(positions), step)


@rule("slice_copy.Tensor_out")
def _slice(
    k: KernelBuilder, x: View, axis: int, start: Any, end: Any, step: int, out: View
) -> None:
    k.assign(out, _sliced(x, axis, start, end, step))


@rule("select_copy.int_out")
def _select(k: KernelBuilder, x: View, axis: int, index: int, out: View) -> None:
    k.assign(out, x.select(axis, range(x.shape[axis])[index]))


@rule("slice_scatter.out")
def _slice_scatter(
    k: KernelBuilder, x: View, part: View, axis: int, start: Any, end: Any, step: int, out: View
) -> None:
    k.start_from(out, x)
    k.copy(_sliced(out, axis, start, end, step), part)


@rule("select_scatter.out")
def _select_scatter(k: KernelBuilder, x: View, part: View, axis: int, at: int, out: View) -> None:
    k.start_from(out, x)
    k.copy(out.select(axis, range(x.shape[axis])[at]), part)


@rule("split_with_sizes_copy.out", "split_copy.Tensor_out")
def _split(k: KernelBuilder, x: View, sizes: Any, axis: int, outs: list[View]) -> None:
    start = 0
    for out in outs:
        k.assign(out, x.narrow(axis, start, out.shape[axis]))
        start += out.shape[axis]


@rule("unbind_copy.int_out")
def _unbind(k: KernelBuilder, x: View, axis: int, outs: list[View]) -> None:
    for index, out in enumerate(outs):
        k.assign(out, x.select(axis, index))


@rule("cat.out")
def _concat(k: KernelBuilder, parts: list[View], axis: int, out: View) -> None:
    start = 0
    for part in (part for part in parts if part.count):  # an empty one may have any rank
        k.copy(out.narrow(axis, start, part.shape[axis]), part)
        start += part.shape[axis]


@rule("stack.out")
def _stack(k: KernelBuilder, parts: list[View], axis: int, out: View) -> None:
    for index, part in enumerate(parts):
        k.copy(out.select(axis, index), part)


@rule("flip.out")
def _flip(k: KernelBuilder, x: View, axes: list[int], out: View) -> None:
    for axis in axes if x.rank else []:
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], step=-1)
    k.assign(out, x)


@rule("repeat.out")
def _repeat(k: KernelBuilder, x: View, repeats: list[int], out: View) -> None:
    sizes = (1,) * (out.rank - x.rank) + x.shape
    # Each axis of the output is a pair: the repeat, and the position in x.
    shape = tuple(n for pair in zip(repeats, sizes, strict=True) for n in pair)
    strides = tuple(n for size, s in zip(sizes, out.strides, strict=True) for n in (size * s, s))
    source = x.with_unit_axes([n for size in sizes for n in (1, size)])
    k.copy(replace(out, shape=shape, strides=strides), source)


@rule("as_strided_copy.out")
def _as_strided(
    k: KernelBuilder, x: View, shape: list[int], strides: list[int], offset: int | None, out: View
) -> None:
    k.assign(out, View(x.buffer, tuple(shape), tuple(strides), offset or 0))


@rule("constant_pad_nd.out")
def _pad(k: KernelBuilder, x: View, amounts: list[int], value: Scalar, out: View) -> None:
    if min(amounts, default=0) < 0:
        raise UnsupportedProgram("with a negative amount")  # as ExecuTorch's kernel does
    k.copy(out, value)
    for pair, before in enumerate(amounts[::2]):
        out = out.narrow(-1 - pair, before, x.shape[-1 - pair])
    k.copy(out, x)


@rule("full.out", "full_like.out", "fill.Scalar_out")
def _full(k: KernelBuilder, _: Any, value: Scalar, *rest: Any) -> None:
    k.copy(rest[-1], value)


@rule("scalar_tensor.out")
def _scalar_tensor(k: KernelBuilder, value: Scalar, out: View) -> None:
    k.copy(out, value)


@rule("arange.start_out")
def _arange(k: KernelBuilder, start: Scalar, end: Scalar, step: Scalar, out: View) -> None:
    if is_float(out.dtype) and (start % 1 or step % 1):
        raise UnsupportedProgram("of fractions")
    with k.count_to(out.count) as i:
        value = f"({literal(start, 'int64')} + (int64_t){i} * {literal(step, 'int64')})"
        k.line(f"{k[out.select(0, i)]} = {k.cast(value, 'int64', out.dtype)};")
