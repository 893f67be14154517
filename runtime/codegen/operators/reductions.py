"""Top-k, extremes and their indices, and sums of integers."""

from __future__ import annotations

import functools
from typing import Any

from ..builder import KernelBuilder
from ..c_types import C_TYPES, is_float
from ..graph import UnsupportedProgram
from ..views import View
from .registry import rule


def _comparison(k: KernelBuilder, dtype: str, largest: bool) -> str:
    """Returns the name of a function that orders two elements. NaN is the largest, as in top-k."""
    name = f"{dtype}_is_{'larger' if largest else 'smaller'}"
    larger, smaller = "ab" if largest else "ba"
    test = f"{larger} > {smaller}"
    if is_float(dtype):
        test += f" || ({larger} != {larger} && {smaller} == {smaller})"
    k.require("compare.c", function=name, type=C_TYPES[dtype], test=test)
    return name


@rule("topk.values")
def _top_k(
    k: KernelBuilder,
    x: View,
    count: int,
    axis: int,
    largest: bool,
    is_sorted: bool,
    values: View,
    indices: View,
) -> None:
    x, values, indices = (each.at_least_1d().to_back(axis) for each in (x, values, indices))
    size, stride = x.shape[-1], x.strides[-1]
    if not values.shape[-1] == indices.shape[-1] == count <= size:
        raise ValueError("k does not agree with its operands")
    order, precedes = k.workspace("int32", size), _comparison(k, x.dtype, largest)
    k.require("top_k.c")
    with k.loop(x, values, indices, axes=x.rank - 1) as (row, row_values, row_indices):
        k.line(
            f"const struct ranking ranking = {{&{k[row]}, {stride}, {precedes}}};",
            f"top_k(&ranking, &{k[order]}, {size}, {count}, {int(is_sorted)});",
        )
        with k.loop(order.narrow(0, 0, count), row_values, row_indices) as (at, value, index):
            k.copy(value, row.select(0, k.variable("int32", k[at], "j")))
            k.copy(index, at)


def _reduced_last(x: View, axes: int | list[int] | None, *outs: View) -> tuple[list[View], int]:
    """Returns x with the reduced axes last, the outputs without them, and how many are kept."""
    x = x.at_least_1d()
    if x.count == 0:
        raise UnsupportedProgram("of an empty tensor")
    reduced = [axes] if isinstance(axes, int) else axes or list(range(x.rank))
    x, kept = x.to_back(*sorted(axis % x.rank for axis in reduced)), x.rank - len(reduced)
    return [x, *(out.with_unit_axes(x.shape[:kept]) for out in outs)], kept


def _extreme(
    k: KernelBuilder, largest: bool, x: View, axes: Any, values: View | None, indices: View | None
) -> None:
    """Finds the first largest or smallest element, or the first NaN."""
    views, kept = _reduced_last(x, axes, *(out for out in (values, indices) if out))
    with k.loop(*views, axes=kept) as (part, *outs):
        best = k.variable(x.dtype, k[part], "best")
        at, position = (k.variable("int32", "0", "j") if indices else "" for _ in range(2))
        with k.loop(part) as (element,):
            value = k.variable(x.dtype, k[element])
            test = f"{value} {'>' if largest else '<'} {best}"
            if is_float(x.dtype):
                test += f" || ({value} != {value} && {best} == {best})"
            with k.block(f"if ({test})"):
                k.line(f"{best} = {value};")
                if indices:
                    k.line(f"{at} = {position};")
            if indices:
                k.line(f"++{position};")
        if values:
            k.line(f"{k[outs[0]]} = {best};")
        if indices:
            k.line(f"{k[outs[-1]]} = {at};")


def _value(largest: bool, k: KernelBuilder, x: View, axes: Any, keep: bool, out: View) -> None:
    _extreme(k, largest, x, axes, out, None)


def _index(largest: bool, k: KernelBuilder, x: View, axis: Any, keep: bool, out: View) -> None:
    _extreme(k, largest, x, axis, None, out)


def _both(largest: bool, k: KernelBuilder, x: View, axis: int, keep: bool, *outs: View) -> None:
    _extreme(k, largest, x, axis, *outs)


def _overall(largest: bool, k: KernelBuilder, x: View, out: View) -> None:
    _extreme(k, largest, x, None, out, None)


for _name, _largest in (("max", True), ("min", False)):
    rule(f"a{_name}.out")(functools.partial(_value, _largest))
    rule(f"arg{_name}.out")(functools.partial(_index, _largest))
    rule(f"{_name}.dim_{_name}")(functools.partial(_both, _largest))
    rule(f"{_name}.unary_out")(functools.partial(_overall, _largest))


@rule("any.out", "any.dims_out", "any.all_out")
def _any(k: KernelBuilder, x: View, *rest: Any) -> None:
    axes = rest[0] if len(rest) > 1 else None
    if axes == []:
        raise UnsupportedProgram("over no axes")
    views, kept = _reduced_last(x, axes, rest[-1])
    with k.loop(*views, axes=kept) as (part, result):
        k.copy(result, False)
        with k.loop(part) as (element,):
            k.line(f"if ({k[element]} != 0) {k[result]} = 1;")


def _start_sum(k: KernelBuilder, x: View, out: View) -> None:
    if is_float(x.dtype) or is_float(out.dtype):  # it depends on the order of the additions
        raise UnsupportedProgram("of floats")
    k.line("uint64_t total = 0;")


@rule("sum.IntList_out")
def _sum(k: KernelBuilder, x: View, axes: Any, keep: bool, dtype: Any, out: View) -> None:
    views, kept = _reduced_last(x, axes, out)
    with k.loop(*views, axes=kept) as (part, result):
        _start_sum(k, x, out)
        with k.loop(part) as (element,):
            k.line(f"total += (uint64_t){k.load(element, out.dtype)};")
        k.line(f"{k[result]} = {k.cast('total', 'uint64', out.dtype)};")


@rule("cumsum.out")
def _cumulative_sum(k: KernelBuilder, x: View, axis: int, dtype: Any, out: View) -> None:
    x, out = (each.at_least_1d().to_back(axis) for each in (x, out))
    with k.loop(x, out, axes=x.rank - 1) as rows:
        _start_sum(k, x, out)
        with k.loop(*rows) as (element, result):
            k.line(f"total += (uint64_t){k.load(element, out.dtype)};")
            k.line(f"{k[result]} = {k.cast('total', 'uint64', out.dtype)};")
