"""Chooses the order in which the axes of each cache are stored.

Both NPUs multiply matrices whose summed axis is last. A cache of values, ``[heads, context, dim]``,
is summed over its context, so every step would transpose all of it. Stored as
``[heads, dim, context]`` it is read as it lies, and only the new rows are transposed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch.export import ExportedProgram
from torch.fx import Node

from torch_ethosu.backends.delegate.state_rows import (
    COPIES,
    RESHAPES,
    Layout,
    can_rewrite,
    history_of,
    is_cache,
)
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, aten

#: For each axis of a tensor, the buffer's axis that it is, if any.
_Axes = list[int | None]

_KEEP_THE_MATRIX = (*RESHAPES, aten.expand.default, aten.unsqueeze.default, aten.squeeze.dim)


def _wanted(reader: Node, x: Node, axes: _Axes) -> Iterator[tuple[int | None, ...]]:
    """Yields the buffer's axes that each matrix product behind a reader wants last.

    Any other use yields an empty tuple.
    """
    if reader.target in (aten.bmm.default, aten.mm.default):
        if reader.args[0] is x:
            yield axes[-2], axes[-1]
        if reader.args[1] is x:
            yield axes[-1], axes[-2]
        return
    shape = getattr(reader.meta.get("val"), "shape", ())
    if reader.target is aten.permute.default:
        axes = [axes[axis] for axis in nodes.arguments(reader)[1]]
    elif reader.target in _KEEP_THE_MATRIX and shape[-2:] == x.meta["val"].shape[-2:]:
        axes = axes if len(shape) == len(axes) else [*[None] * (len(shape) - 2), *axes[-2:]]
    elif reader.target not in (QUANTIZE, DEQUANTIZE, *COPIES):
        yield ()
        return
    for user in reader.users:
        yield from _wanted(user, reader, axes)


def _wishes(buffer: Node, write: Node | None) -> Iterator[tuple[int | None, ...]]:
    """Yields what ``_wanted`` does for every reader of a buffer's old and new values."""
    history = history_of(write) if write else None
    if history and not history.has_one_index:
        yield ()
    chain = history.chain if history else [buffer]
    for node, following in zip(chain, [*chain[1:], None], strict=True):
        for user in node.users:
            if user is not following and user is not write:
                is_real = nodes.is_float(node) or user.target is DEQUANTIZE
                axes: _Axes = list(range(node.meta["val"].dim()))
                yield from _wanted(user, node, axes) if is_real else [()]


def state_layouts(programs: Iterable[ExportedProgram]) -> dict[str, Layout]:
    """Returns, by name, the buffers that all these methods would rather read in another order."""
    wishes: dict[str, set[tuple[int | None, ...]]] = defaultdict(set)
    written, ranks = set(), {}
    for program in programs:
        names, is_possible = program.graph_signature.inputs_to_buffers, can_rewrite(program)
        writes = {state.destination_of(x): x for x in state.final_writes(program.graph)}
        written |= {names[x.name] for x in writes if x.name in names}
        for node in program.graph.find_nodes(op="placeholder"):
            if node.name not in names:
                continue
            if not is_possible:
                wishes[names[node.name]].add(())
            elif node in writes or is_cache(node):
                wishes[names[node.name]].update(_wishes(node, writes.get(node)))
                if is_cache(node):
                    ranks[names[node.name]] = node.meta["val"].dim()
            elif node.users:
                wishes[names[node.name]].add(())
    layouts = {}
    for name in written & ranks.keys():
        last = [axis for wish in wishes[name] for axis in wish if axis is not None]
        if len(wishes[name]) == 1 and len(last) == 2:
            layout = (*(axis for axis in range(ranks[name]) if axis not in last), *last)
            if layout != tuple(range(ranks[name])):
                layouts[name] = layout
    return layouts
