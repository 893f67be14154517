"""Early folding: each partition becomes one opaque call before ExecuTorch sees the program.

ExecuTorch traces a program about ten times on its way to a ``.pte``, which is most of the time
that a compile takes. It is left with the borders and the CPU's operators.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from torch_ethosu.backends.delegate.export import assemble, empty
from torch_ethosu.backends.delegate.plan import Group
from torch_ethosu.passes import ir
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import Constants, attribute, is_channels_last, results_of
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import import_nodes

# ExecuTorch's verifier iterates over the first tensor of a list, so that is an empty one.
_SPARE = 1
_keys = itertools.count()
#: An operator's arguments are plain data, so a call finds its region by number.
_live: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
_library = torch.library.Library("torch_ethosu", "FRAGMENT")
_library.define("region(Tensor[] inputs, int key, str results) -> Tensor[]")
REGION = torch.ops.torch_ethosu.region.default


@dataclass(eq=False)
class Region:
    """Nodes of the unfolded graph. It must be kept until the folded program is lowered."""

    nodes: Sequence[Node]
    inputs: list[Node]
    outputs: list[Node]
    constants: Constants
    #: For each output, whether it lies in memory with its channels last.
    channels_last: list[bool]
    key: int = field(default_factory=lambda: next(_keys))

    def __post_init__(self) -> None:
        _live[self.key] = self

    def describe_results(self) -> str:
        values = zip((x.meta["val"] for x in self.outputs), self.channels_last, strict=True)
        return json.dumps([(x.shape, str(x.dtype).removeprefix("torch."), at) for x, at in values])


def _results(inputs: Any, key: int, results: str) -> list[torch.Tensor]:
    """The call says what it gives, as ExecuTorch still traces it when the region is gone."""
    return [torch.empty(0)] * _SPARE + [
        empty(shape, getattr(torch, dtype), last) for shape, dtype, last in json.loads(results)
    ]


torch.library.register_fake(REGION, _results, lib=_library)


def _destinations(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _destinations(user) if nodes.is_conversion(user) else (user,)


def _leaves_channels_last(node: Node, follow: bool, force: bool) -> bool:
    """``follow`` keeps the order that PyTorch gave it, and ``force`` is for the model's outputs."""
    value, readers = node.meta["val"], list(_destinations(node))
    if any(reader.target is nodes.aten.copy_.default for reader in readers):
        return False  # as buffers are stored
    if force and value.dim() == 4 and all(reader.op == "output" for reader in readers):
        return True
    return follow and is_channels_last(value)


def _in_order(graph: Graph, owner: dict[Node, Region]) -> Iterator[Node | Region]:
    """Operands first. Nothing is put off, so a buffer is still read before it is written."""
    seen: set[Node | Region] = set()
    stack: list[tuple[Node | Region, bool]] = [
        (owner.get(node, node), False) for node in reversed(graph.nodes)
    ]
    while stack:
        step, ready = stack.pop()
        if ready:
            yield step
        elif step not in seen:
            seen.add(step)
            operands = step.inputs if isinstance(step, Region) else step.all_input_nodes
            stack += [(step, True), *((owner.get(x, x), False) for x in reversed(operands))]


def _is_absorbed(node: Node, owner: dict[Node, Region], constants: Constants) -> bool:
    stored = node.op == "get_attr" or constants(node) is not None
    return stored and all(user in owner for user in node.users)


def _last_writes(graph: Graph) -> list[Node]:
    writes = graph.find_nodes(op="call_function", target=nodes.aten.copy_.default)
    return [write for write in writes if not write.users]


def can_fold(graph: Graph) -> bool:
    """Not if it writes in place before its end, which fixes the order of all around."""
    last = _last_writes(graph)
    for node in graph.nodes:
        if node in last:
            if any(user > node and user.op != "output" for user in node.args[0].users):
                return False
        elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
            return False
    return True


@contextlib.contextmanager
def writes_as_outputs(graph: Graph) -> Iterator[None]:
    """As ExecuTorch shows them to a partitioner, which would call them operators on the CPU."""
    output, results = graph.output_node(), results_of(graph)
    writes = [(write.args, write.meta) for write in _last_writes(graph)]
    output.args = ((*results, *(args[1] for args, _ in writes)),)
    for write in _last_writes(graph):
        graph.erase_node(write)
    yield
    output.args = (results,)
    with graph.inserting_before(output):
        for args, meta in writes:
            graph.call_function(nodes.aten.copy_.default, args).meta = meta


def fold(
    program: ExportedProgram,
    partitions: Sequence[Group],
    follow_strides: bool,
    channels_last: bool,
) -> tuple[ExportedProgram, list[Region]]:
    """A new program, with one call in place of each partition."""
    constants, regions = constants_of(program), []
    for partition in partitions:
        body, inputs, outputs = partition.nodes, partition.inputs(constants), partition.outputs()
        orders = [_leaves_channels_last(x, follow_strides, channels_last) for x in outputs]
        regions.append(Region(body, inputs, outputs, constants, orders))
    owner = {node: region for region in regions for node in region.nodes}
    buffers = program.graph_signature.inputs_to_buffers
    graph, copies, stored = Graph(), dict[Node, Node](), dict[str, Any]()
    mode = torch._guards.detect_fake_mode([x.meta["val"] for r in regions for x in r.outputs])
    for step in _in_order(program.graph, owner):
        if isinstance(step, Region):
            arguments = [copies[x] for x in step.inputs], step.key, step.describe_results()
            call = graph.call_function(REGION, arguments)
            with mode or torch._subclasses.FakeTensorMode():
                call.meta["val"] = _results(*arguments)
            for index, output in enumerate(step.outputs, _SPARE):
                copies[output] = graph.call_function(operator.getitem, (call, index))
                copies[output].meta["val"] = call.meta["val"][index]
        elif not _is_absorbed(step, owner, constants):
            copies[step] = new = graph.node_copy(step, copies.__getitem__)
            if step.name in buffers:
                stored[new.name] = program.state_dict[buffers[step.name]]
                new.meta["val"] = torch.empty_like(step.meta["val"])  # no longer shared
            elif step.op == "get_attr":
                stored[str(step.target)] = attribute(step)
    return assemble(graph, stored, program.range_constraints), regions


def is_region(node: Node) -> bool:
    return nodes.operator_of(node) is REGION


def import_region(partition: Graph, target: Target) -> ir.Graph | None:
    """The IR for a partition that is one opaque call, or None if it is an ordinary one."""
    call = next(filter(is_region, partition.nodes), None)
    if call is None:
        return None
    operands, key, _ = nodes.arguments(call)
    region, inputs = _live[key], dict[Node, Node]()
    for given, own in zip(operands, region.inputs, strict=True):
        # Only now is it known in which order the CPU's operators leave their results in memory.
        own.meta["val"] = given.meta["val"]
        if inputs.setdefault(given, own) is not own:  # ExecuTorch removed a copy between the two
            own.replace_all_uses_with(inputs[given], set(region.nodes).__contains__)
    outputs = [region.outputs[part.args[1] - _SPARE] for part in results_of(partition)]
    for own, part in zip(outputs, results_of(partition), strict=True):
        own.meta["val"] = part.meta["val"]
    ordered = [inputs[given] for given in partition.find_nodes(op="placeholder")]
    return import_nodes(region.nodes, ordered, outputs, region.constants, target).graph
