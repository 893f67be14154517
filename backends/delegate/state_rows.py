"""Has the CPU write a cache's new rows in place, between two delegates.

Before::

    new = quantize(index_put(dequantize(cache), [None, at], rows)); f(new); cache.copy_(new)

After::

    index_put_(cache, [None, at], quantize(rows)); f(cache)

A delegate can only return a whole new cache, which the NPU copies once and the CPU once more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from torch_ethosu._support import compat
from torch_ethosu.backends.delegate.export import assemble_program
from torch_ethosu.backends.delegate.outline import can_outline
from torch_ethosu.backends.delegate.repeated_heads import share_repeated_heads
from torch_ethosu.passes.fx import edit, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, aten
from torch_ethosu.passes.fx.programs import constants_of, editable
from torch_ethosu.passes.fx.unpredictable import is_random
from torch_ethosu.passes.legalize.registry import rule_of

#: A smaller buffer is copied sooner than the NPU starts another command stream.
MIN_CACHE_BYTES = 512
COPIES = (aten.detach.default, aten.alias.default, aten.clone.default)
RESHAPES = (aten.reshape.default, aten.view.default)

#: The order in which a buffer's axes are stored, outermost first.
Layout = tuple[int, ...]


class History(NamedTuple):
    """How a buffer's new value comes from its old one, by writes of rows alone."""

    qparams: tuple[Any, ...]
    #: The nodes from the buffer to its new value. Each reads the one before as its first argument.
    chain: list[Node]

    @property
    def row_writes(self) -> list[Node]:
        return list(filter(_writes_rows, self.chain))

    @property
    def has_one_index(self) -> bool:
        """Whether each write picks positions along one axis of the buffer in its own shape."""
        shape = self.chain[0].meta["val"].shape
        return all(node.meta["val"].shape == shape for node in self.chain) and all(
            node.target is aten.slice_scatter.default or len(_indexed_axes(node.args[1])) == 1
            for node in self.row_writes
        )


def _indexed_axes(indices: Any) -> list[int]:
    return [axis for axis, index in enumerate(indices) if index is not None]


def _writes_rows(node: Node) -> bool:
    if node.target is aten.slice_scatter.default:
        bounds = nodes.arguments(node)[2:]
        return all(isinstance(x, int | None) for x in bounds) and _is_plain(node.args[1])
    if node.target is not aten.index_put.default:
        return False
    _, indices, rows, accumulate = nodes.arguments(node)
    given = [index for index in indices if index is not None]
    are_positions = all(nodes.dtype_of(x) in (torch.int32, torch.int64) for x in given)
    return not accumulate and are_positions and all(map(_is_plain, [*given, rows]))


def _is_plain(node: Any) -> bool:
    """Returns whether a tensor has a fixed shape, and is not empty."""
    return all(isinstance(size, int) and size > 0 for size in node.meta["val"].shape)


def is_cache(buffer: Node) -> bool:
    """Returns whether a buffer is quantized, and large enough to be worth leaving in place."""
    value = buffer.meta["val"]
    is_quantized = value.dtype in (torch.int8, torch.int16) and any(
        user.target is DEQUANTIZE for user in buffer.users
    )
    return is_quantized and value.numel() * value.element_size() >= MIN_CACHE_BYTES


def history_of(write: Node) -> History | None:
    """Returns the history of a final write's value, or None unless that only replaces rows."""
    buffer, chain = state.destination_of(write), [state.value_of(write)]
    while (node := chain[-1]) is not buffer:
        keeps_values = node.target in (QUANTIZE, DEQUANTIZE, *COPIES, *RESHAPES)
        if not (keeps_values or _writes_rows(node)) or nodes.refusal_of(node):
            return None
        chain.append(node.all_input_nodes[0])
    qparams = {node.args[1:] for node in chain if node.target in (QUANTIZE, DEQUANTIZE)}
    if len(qparams) != 1 or not is_cache(buffer):
        return None
    history = History(qparams.pop(), chain[::-1])
    is_quantized = all(map(nodes.is_float, history.row_writes))
    return history if history.row_writes and is_quantized else None


def can_rewrite(program: ExportedProgram) -> bool:
    """Returns whether the program's tensors are contiguous, as ``index_put_`` needs them."""
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    has_channels_last = any(
        isinstance(x, torch.Tensor) and nodes.is_channels_last(x) for x in values
    )
    return can_outline(program.graph) and not has_channels_last


class _Rewriter:
    """Edits a copy of a program."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program = editable(program)
        self._graph, self._constants = program.graph, constants_of(program)
        self._mode = edit.fake_mode_of(self._graph.find_nodes(op="placeholder"))
        self._names = program.graph_signature.inputs_to_buffers
        self._stored = {name: program.state_dict[key] for name, key in self._names.items()}
        self._wrapped: dict[tuple[Node, int], Node] = {}

    def run(self, layouts: Mapping[str, Layout]) -> ExportedProgram:
        graph = self._graph
        writes = {state.destination_of(write): write for write in state.final_writes(graph)}
        for buffer in [x for x in graph.find_nodes(op="placeholder") if x.name in self._names]:
            write, layout = writes.get(buffer), layouts.get(self._names[buffer.name])
            history = history_of(write) if write else None
            if history or layout:
                self._rewrite(buffer, write, history, layout)
        share_repeated_heads(graph)
        for node in reversed(graph.nodes):
            if node.op == "call_function" and not node.users and not node.is_impure():
                graph.erase_node(node)
        _separate_stages(graph)
        attributes = {str(x.target): nodes.attribute(x) for x in graph.find_nodes(op="get_attr")}
        return assemble_program(graph, self._stored | attributes, self._program.range_constraints)

    def _call(self, like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        meta = edit.meta_of(like)
        node = edit.add_call(self._graph, op, args, kwargs, meta=meta, fake_mode=self._mode)
        if op is QUANTIZE:
            with self._mode:
                node.meta["val"] = node.meta["val"].contiguous()
        return node

    def _constant(self, value: torch.Tensor) -> Node:
        with self._graph.inserting_before(next(iter(self._graph.nodes))):
            node = self._graph.placeholder("b_state_rows")
        node.target, self._stored[node.name] = node.name, value.contiguous()
        with self._mode:
            node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
        return node

    def _rewrite(
        self, buffer: Node, write: Node | None, history: History | None, layout: Layout | None
    ) -> None:
        """Moves a buffer's row writes to the CPU, and stores its axes in the given order."""
        if layout:
            self._stored[buffer.name] = self._stored[buffer.name].permute(layout).contiguous()
            with self._mode:
                buffer.meta["val"] = buffer.meta["val"].permute(layout).contiguous()
        chain = history.chain if history else [buffer]
        readers = [[x for x in node.users if x is not write] for node in chain]
        current = buffer
        for node, following, users in zip(chain, [*chain[1:], None], readers, strict=True):
            with self._graph.inserting_before(node):
                if history and _writes_rows(node):
                    current = self._write_rows(node, current, history.qparams, layout)
                elif node.target in RESHAPES and not (history and history.has_one_index):
                    shape = list(node.meta["val"].shape)
                    current = self._call(node, aten.reshape.default, current, shape)
                    state.mark_as_in_place(current)
            for user in users:
                # The next node of the chain goes, but its other arguments are still needed.
                if user is not following or _writes_rows(user):
                    self._read(user, node, current, history, layout)
        if write and history:
            write.update_arg(1, current)
        elif write and layout:
            with self._graph.inserting_before(state.final_writes(self._graph)[0]):
                write.update_arg(1, self._permuted_value(write, layout))
        if write:
            write.meta["val"] = buffer.meta["val"]

    def _permuted_value(self, write: Node, layout: Layout) -> Node:
        """Returns the value that replaces a whole buffer, with its axes in the stored order."""
        source = value = state.value_of(write)
        stored = state.destination_of(write).meta["val"]
        shape = [stored.shape[layout.index(axis)] for axis in range(len(layout))]
        if value.meta["val"].numel() == 1:
            return value
        while source.target in COPIES:
            source = source.all_input_nodes[0]
        if (constant := self._constants(source)) is not None:
            permuted = self._constant(constant.expand(shape).permute(layout))
            nodes.mark_as_conversion(clone := self._call(write, aten.clone.default, permuted))
            return clone
        limits = torch.iinfo(stored.dtype)
        qparams = (1.0, 0, limits.min, limits.max, stored.dtype)  # any will do to move data
        real = self._call(write, DEQUANTIZE, value, *qparams)
        if list(real.meta["val"].shape) != shape:
            real = self._call(write, aten.expand.default, real, shape)
        moved = self._call(write, aten.permute.default, real, layout)
        return self._call(write, QUANTIZE, moved, *qparams)

    def _read(
        self, user: Node, old: Node, stored: Node, history: History | None, layout: Layout | None
    ) -> None:
        """Makes ``user`` read the quantized tensor ``stored`` in place of ``old``."""
        if not (layout or nodes.is_float(old)):
            user.replace_input_with(old, stored)
            return
        is_dequantize = user.target is DEQUANTIZE
        qparams = user.args[1:] if is_dequantize or not history else history.qparams
        first = user if user.op != "output" else state.final_writes(self._graph)[0]
        with self._graph.inserting_before(min(user, first)):
            new = self._call(user, DEQUANTIZE, stored, *qparams)
            if layout:
                back = [layout.index(axis) for axis in range(len(layout))]
                new = self._call(min(user.users, default=user), aten.permute.default, new, back)
        if is_dequantize:
            user.replace_all_uses_with(new)
        else:
            user.replace_input_with(old, new)

    def _positions(self, like: Node, index: Node, size: int) -> Node:
        """Returns indices as int32, and counted from the start, as ``index_put_`` needs them."""
        if (constant := self._constants(index)) is not None:
            return self._constant(torch.where(constant < 0, constant + size, constant).int())
        if index.target is aten._to_copy.default and nodes.is_conversion(index):
            index = index.all_input_nodes[0]
        if (index, size) not in self._wrapped or self._wrapped[index, size] > like:
            positions = index
            if nodes.dtype_of(index) is not torch.int32:
                positions = self._call(like, aten._to_copy.default, index, dtype=torch.int32)
            is_negative = self._call(like, aten.clamp.default, positions, -1, 0)
            shift = self._call(like, aten.mul.Tensor, is_negative, size)
            self._wrapped[index, size] = self._call(like, aten.sub.Tensor, positions, shift)
        return self._wrapped[index, size]

    def _write_rows(
        self, node: Node, stored: Node, qparams: Sequence[Any], layout: Layout | None
    ) -> Node:
        """Returns the quantized ``index_put`` that does what ``node`` does."""
        shape = node.meta["val"].shape
        if node.target is aten.slice_scatter.default:
            _, rows, axis, *bounds = nodes.arguments(node)
            positions = torch.arange(shape[axis], dtype=torch.int32)[slice(*bounds)]
            indices = [*[None] * (axis % len(shape)), self._constant(positions)]
        else:
            _, given, rows, _ = nodes.arguments(node)
            indices = [
                x and self._positions(node, x, n) for x, n in zip(given, shape, strict=False)
            ]
        axes = _indexed_axes(indices)
        if (
            len(axes) == 1
        ):  # the in-place kernel takes one list of positions, and broadcasts nothing
            axis, index = axes[0], indices[axes[0]]
            assert index is not None
            before, picked, after = shape[:axis], index.meta["val"].shape, shape[axis + 1 :]
            if rows.meta["val"].shape != (*before, *picked, *after):
                rows = self._call(node, aten.expand.default, rows, [*before, *picked, *after])
            if len(picked) != 1:
                rows = self._call(node, aten.reshape.default, rows, [*before, -1, *after])
                index = self._call(node, aten.reshape.default, index, [-1])
            if layout:
                rows = self._call(node, aten.permute.default, rows, layout)
            indices = [*[None] * (layout.index(axis) if layout else axis), index]
        if rows.target is DEQUANTIZE and rows.args[1:] == qparams:
            rows = rows.args[0]
        else:
            rows = self._call(node, QUANTIZE, rows, *qparams)
        result = self._call(node, aten.index_put.default, stored, indices, rows)
        state.mark_as_in_place(result)
        return result


def _can_repeat(node: Node) -> bool:
    """Returns whether the node ties its readers into one delegate, and can be copied."""
    if node.op != "call_function" or nodes.dtype_of(node) in (None, *nodes.BOUNDARY_TYPES):
        return False
    has_rule = node.target in nodes.DEQUANTIZERS or rule_of(nodes.operator_of(node)) is not None
    return has_rule and not (nodes.refusal_of(node) or is_random(node))


def _separate_stages(graph: Graph) -> None:
    """Copies each float tensor that is read both before and after a write of rows.

    Only integers cross a partition boundary, so one view of a mask, say, would otherwise ask for
    all layers to be in one delegate.
    """
    stage: dict[Node, int] = {}
    for node in graph.nodes:
        before = max((stage[x] for x in node.all_input_nodes), default=0)
        stage[node] = before + state.is_in_place(node)
    for node in filter(_can_repeat, reversed(list(graph.nodes))):
        readers: dict[int, list[Node]] = defaultdict(list)
        for user in node.users:
            readers[stage[user]].append(user)
        for number, (wanted, users) in enumerate(sorted(readers.items())):
            copy = node
            if number:
                with graph.inserting_after(node):
                    copy = graph.node_copy(node)
                for user in users:
                    user.replace_input_with(node, copy)
            stage[copy] = wanted


def with_rows_written_on_cpu(
    program: ExportedProgram, layouts: Mapping[str, Layout]
) -> ExportedProgram:
    """Returns a program in which the CPU writes each cache's rows. The argument is not changed.

    ``layouts`` has, by name, the buffers whose axes are to be stored in another order. The writes
    stay functional until ``write_rows_in_place``.
    """
    names = program.graph_signature.inputs_to_buffers
    writes = [x for x in state.final_writes(program.graph) if state.destination_of(x).name in names]
    has_work = any(map(history_of, writes)) or layouts.keys() & set(names.values())
    return _Rewriter(program).run(layouts) if has_work and can_rewrite(program) else program


def write_rows_in_place(edge: ExportedProgram) -> None:
    """Rewrites the marked ``index_put`` calls of a lowered program to ``index_put_``, where safe.

    ExecuTorch's own pass also rewrites calls that its in-place kernel refuses.
    """
    signature, results = edge.graph_signature, nodes.results_of(edge.graph)
    for spec, value in zip(signature.output_specs, results, strict=True):
        chain = []
        while isinstance(value, Node) and _can_be_in_place(value):
            chain.append(value)
            value = value.args[0]
        if chain and spec.target and signature.inputs_to_buffers.get(value.name) == spec.target:
            for node in chain:
                node.target = compat.edge_operator(aten.index_put_.default)
    edge.graph_module.recompile()


def _can_be_in_place(node: Node) -> bool:
    """Returns whether the kernel takes this write, and nothing sees the old value after it."""
    if not state.is_in_place(node) or nodes.operator_of(node) is not aten.index_put.default:
        return False
    others = [user for user in node.all_input_nodes[0].users if user is not node]
    # Any other reader might be a view, which shares the buffer's memory.
    copiers = (torch.ops.higher_order.executorch_call_delegate, DEQUANTIZE)
    are_done = all(user < node and nodes.operator_of(user) in copiers for user in others)
    return are_done and len(_indexed_axes(node.args[1])) == 1
