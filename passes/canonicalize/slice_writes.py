"""Turns a series of writes into slices of one tensor into one concat."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_selected
from torch_ethosu.passes.fx.nodes import arguments, aten, dtype_of, example


class _Piece(NamedTuple):
    """The positions ``start:end`` of a tensor, which are those of ``source`` from ``offset`` on."""

    start: int
    end: int
    source: Node
    offset: int


class _Pieces(NamedTuple):
    """A tensor as the concat of some pieces, in order."""

    axis: int
    pieces: list[_Piece]

    def between(self, start: int, end: int) -> list[_Piece]:
        """Returns the pieces that cover ``start:end``, cut to fit."""
        if start >= end:
            return []
        first = bisect.bisect_right(self.pieces, start, key=lambda piece: piece.end)
        last = bisect.bisect_left(self.pieces, end, key=lambda piece: piece.start)
        found = self.pieces[first:last]
        found[0] = found[0]._replace(start=start, offset=found[0].offset + start - found[0].start)
        found[-1] = found[-1]._replace(end=end)
        return found


def _extent(x: Node, dim: int, *bounds: int | None) -> tuple[int, int, int] | None:
    """Returns the axis, start and end of a slice that is constant, dense and not empty."""
    axis = dim % example(x).dim()
    size = example(x).shape[axis]
    if not all(isinstance(each, int | None) for each in (size, *bounds)):
        return None
    kept = range(size)[slice(*bounds)]
    return (axis, kept[0], kept[-1] + 1) if len(kept) == 1 or (kept and kept.step == 1) else None


def _read(node: Node) -> tuple[int, int, int] | None:
    if not is_selected(node) or node.target not in (aten.slice.Tensor, aten.select.int):
        return None
    x, dim, *bounds = arguments(node)
    if node.target is aten.select.int and isinstance(bounds[0], int):
        bounds = [bounds[0], bounds[0] + 1 or None]
    return _extent(x, dim, *bounds)


def _concatenate(editor: Editor, like: Node, axis: int, pieces: list[_Piece]) -> Node:
    parts = []
    for start, end, source, offset in pieces:
        is_whole = end - start == example(source).shape[axis]
        bounds = (axis, offset, offset + end - start)
        parts.append(source if is_whole else editor.call(like, aten.slice.Tensor, source, *bounds))
    return parts[0] if len(parts) == 1 else editor.call(like, aten.cat.default, parts, axis)


def merge_slice_writes(editor: Editor) -> None:
    """Rewrites each series of ``slice_scatter`` along one axis to a concat of what it wrote.

    Before:  y = slice_scatter(y, a, 0, 0, 1); b = f(y[0:1]); y = slice_scatter(y, b, 0, 1, 2)
    After:   b = f(a); y = cat([a, b, y[2:]])

    Each write would otherwise copy and round the whole tensor, so n writes would cost n squared.
    """
    known: dict[Node, _Pieces] = {}
    merged: set[Node] = set()
    for node in list(editor.graph.nodes):
        if node.target is aten.slice_scatter.default and is_selected(node):
            x, new, *where = arguments(node)
            if dtype_of(x) is not dtype_of(new) or not (extent := _extent(x, *where)):
                continue
            (axis, start, end), size = extent, example(x).shape[extent[0]]
            before = known.get(x)
            if before and before.axis == axis and x.meta[CONFIG] is node.meta[CONFIG]:
                merged.add(node)
            else:
                before = _Pieces(axis, [_Piece(0, size, x, 0)])
            written = _Piece(start, end, new, 0)
            pieces = [*before.between(0, start), written, *before.between(end, size)]
            known[node] = _Pieces(axis, pieces)
        elif (extent := _read(node)) and (whole := known.get(node.all_input_nodes[0])):
            axis, start, end = extent
            if axis == whole.axis:
                with editor.graph.inserting_before(node):
                    part = _concatenate(editor, node, axis, whole.between(start, end))
                    if node.target is aten.select.int:
                        part = editor.call(node, aten.squeeze.dim, part, axis)
                editor.replace(node, part)
    if not known:
        return
    editor.remove_dead_nodes()
    # From the last write back, so that those which only the next write read are dead by then.
    for node in reversed(editor.graph.nodes):
        if node in merged and node.users:
            with editor.graph.inserting_before(node):
                node.replace_all_uses_with(_concatenate(editor, node, *known[node]))
        if node in known and not node.users:
            editor.graph.erase_node(node)
    editor.remove_dead_nodes()
