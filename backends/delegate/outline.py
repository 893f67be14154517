"""Outlines partitions: each becomes one opaque call before ExecuTorch sees the program.

Before::

    quantize -> dequantize -> conv2d -> relu -> quantize -> dequantize

After::

    quantize -> outlined_partition -> getitem -> dequantize

ExecuTorch traces a program about ten times on its way to a ``.pte``, which would be most of the
compile time. After outlining, it traces only the partition boundaries and the CPU's operators.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from torch_ethosu._support.compat import OpOverload, schema_of
from torch_ethosu.backends.delegate.export import assemble_program, empty_tensor
from torch_ethosu.backends.delegate.plan import Group
from torch_ethosu.passes.fx import edit, nodes, state
from torch_ethosu.passes.fx.nodes import Constants
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import Imported, import_nodes

_library = torch.library.Library("torch_ethosu", "FRAGMENT")
_library.define("outlined_partition(Tensor[] inputs, int key, str results) -> Tensor[]")
OUTLINED_CALL = torch.ops.torch_ethosu.outlined_partition.default

# ExecuTorch's verifier iterates over the first tensor of a list, so a call's result starts with an
# empty one.
_FIRST_RESULT = 1


@dataclass(eq=False)
class _OutlinedPartition:
    """The nodes of the original graph that one call stands for."""

    key: int
    nodes: Sequence[Node]
    inputs: list[Node]
    outputs: list[Node]
    constants: Constants
    #: For each output, whether it lies in memory with its channels last.
    channels_last: list[bool]

    def describe_results(self) -> str:
        """Returns the shape, type and memory format of each output, as JSON."""
        results = []
        for output, channels_last in zip(self.outputs, self.channels_last, strict=True):
            value = output.meta["val"]
            results.append((value.shape, str(value.dtype).removeprefix("torch."), channels_last))
        return json.dumps(results)


#: The partitions of every open ``outlined`` context. An operator's arguments must be plain data, so
#: a call holds only the key.
_partitions: dict[int, _OutlinedPartition] = {}
_keys = itertools.count()


def _fake_results(inputs: Any, key: int, results: str) -> list[torch.Tensor]:
    """Returns the tensors that ``results`` describes.

    It does not use the key, as ExecuTorch may trace a call after its context has closed.
    """
    tensors = [
        empty_tensor(shape, getattr(torch, dtype), channels_last)
        for shape, dtype, channels_last in json.loads(results)
    ]
    return [torch.empty(0), *tensors]


torch.library.register_fake(OUTLINED_CALL, _fake_results, lib=_library)


def can_outline(graph: Graph) -> bool:
    """Returns whether the nodes may be reordered: no node runs after a write and can see it."""
    final_writes = state.final_writes(graph)
    for node in graph.nodes:
        if node in final_writes:
            readers = state.destination_of(node).users
            if any(reader > node and reader.op != "output" for reader in readers):
                return False
        elif isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
            return False
    return True


@contextlib.contextmanager
def writes_as_outputs(graph: Graph) -> Iterator[None]:
    """Replaces the final writes by graph outputs for the length of the context.

    ExecuTorch shows state to a partitioner in this form. A write would be planned as a fallback.
    """
    output, results = graph.output_node(), nodes.results_of(graph)
    writes = state.final_writes(graph)
    removed = [(write.args, write.meta) for write in writes]
    output.args = ((*results, *map(state.value_of, writes)),)
    for write in writes:
        graph.erase_node(write)
    yield
    output.args = (results,)
    with graph.inserting_before(output):
        for args, meta in removed:
            graph.call_function(state.WRITE, args).meta = meta


def _readers_past_conversions(node: Node) -> Iterator[Node]:
    for user in node.users:
        if nodes.is_conversion(user):
            yield from _readers_past_conversions(user)
        else:
            yield user


def _is_written_channels_last(
    output: Node, keep_memory_format: bool, channels_last_outputs: bool
) -> bool:
    """Returns whether a delegate writes this output as NHWC."""
    value, readers = output.meta["val"], list(_readers_past_conversions(output))
    if any(map(state.is_write, readers)):
        return False  # buffers are stored contiguous
    leaves_the_model = all(reader.op == "output" for reader in readers)
    if channels_last_outputs and value.dim() == 4 and leaves_the_model:
        return True
    return keep_memory_format and nodes.is_channels_last(value)


def _schedule(
    graph: Graph, owner: dict[Node, _OutlinedPartition]
) -> Iterator[Node | _OutlinedPartition]:
    """Yields the partitions and the other nodes, each after its operands.

    A step can move earlier but never later, so a buffer is still read before it is written.
    """
    seen: set[Node | _OutlinedPartition] = set()
    stack: list[tuple[Node | _OutlinedPartition, bool]] = [
        (owner.get(node, node), False) for node in reversed(graph.nodes)
    ]
    while stack:
        step, operands_done = stack.pop()
        if operands_done:
            yield step
        elif step not in seen:
            seen.add(step)
            operands = step.all_input_nodes if isinstance(step, Node) else step.inputs
            stack.append((step, True))
            stack.extend((owner.get(x, x), False) for x in reversed(operands))


def _with_calls(
    program: ExportedProgram, partitions: Sequence[_OutlinedPartition], constants: Constants
) -> ExportedProgram:
    """Returns a new program, with one call in place of each partition."""
    owner = {node: partition for partition in partitions for node in partition.nodes}
    buffers = program.graph_signature.inputs_to_buffers
    mode = edit.fake_mode_of(output for partition in partitions for output in partition.outputs)
    graph = Graph()
    copies: dict[Node, Node] = {}
    stored: dict[str, Any] = {}
    for step in _schedule(program.graph, owner):
        if isinstance(step, _OutlinedPartition):
            arguments = [copies[x] for x in step.inputs], step.key, step.describe_results()
            call = edit.add_call(graph, OUTLINED_CALL, arguments, meta={}, fake_mode=mode)
            for index, output in enumerate(step.outputs, _FIRST_RESULT):
                copies[output] = edit.add_call(
                    graph, operator.getitem, (call, index), meta={}, fake_mode=mode
                )
            continue
        is_stored = step.op == "get_attr" or constants(step) is not None
        if is_stored and all(user in owner for user in step.users):
            continue  # only delegates read it
        copies[step] = new = graph.node_copy(step, copies.__getitem__)
        if step.name in buffers:
            stored[new.name] = program.state_dict[buffers[step.name]]
            new.meta["val"] = torch.empty_like(step.meta["val"])  # constants shared fake tensors
        elif step.op == "get_attr":
            stored[str(step.target)] = nodes.attribute(step)
    return assemble_program(graph, stored, program.range_constraints)


@contextlib.contextmanager
def outlined(
    program: ExportedProgram,
    partitions: Sequence[Group],
    *,
    keep_memory_format: bool,
    channels_last_outputs: bool,
) -> Iterator[ExportedProgram]:
    """Yields a program with one call for each partition. It must be lowered inside the context.

    Args:
        keep_memory_format: a delegate's outputs are channels-last wherever PyTorch's are.
        channels_last_outputs: the model's four-dimensional outputs are channels-last.
    """
    constants, own = constants_of(program), []
    for group in partitions:
        inputs, outputs = group.inputs(constants), group.outputs()
        formats = [
            _is_written_channels_last(output, keep_memory_format, channels_last_outputs)
            for output in outputs
        ]
        own.append(
            _OutlinedPartition(next(_keys), group.nodes, inputs, outputs, constants, formats)
        )
    _partitions.update({partition.key: partition for partition in own})
    try:
        yield _with_calls(program, own, constants)
    finally:
        for partition in own:
            del _partitions[partition.key]


def outlined_calls(graph: Graph) -> list[Node]:
    """Returns the calls that stand for partitions, in the graph's order."""
    return [node for node in graph.nodes if nodes.operator_of(node) is OUTLINED_CALL]


def import_outlined(call: Node, target: Target) -> Imported:
    """Returns the IR of a call's partition. ``call`` is in the graph that a backend receives."""
    operands, key, _ = nodes.arguments(call)
    partition, results = _partitions[key], nodes.results_of(call.graph)
    original_of: dict[Node, Node] = {}
    for operand, original in zip(operands, partition.inputs, strict=True):
        # Only now is the memory format known in which the CPU's operators leave their results.
        original.meta["val"] = operand.meta["val"]
        if operand in original_of:  # ExecuTorch removed a copy, so two inputs have become one
            inside = set(partition.nodes)
            original.replace_all_uses_with(original_of[operand], inside.__contains__)
        else:
            original_of[operand] = original
    outputs = [partition.outputs[getitem.args[1] - _FIRST_RESULT] for getitem in results]
    for output, getitem in zip(outputs, results, strict=True):
        output.meta["val"] = getitem.meta["val"]
    inputs = [original_of[node] for node in call.graph.find_nodes(op="placeholder")]
    return import_nodes(partition.nodes, inputs, outputs, partition.constants, target)
