"""Splits an FX graph into partitions for the NPU and operators for the CPU.

Only integer and bool tensors can cross a partition boundary. Nodes that are connected by any other
tensor form a group, which runs on the NPU as a whole or not at all. A typical group is::

    dequantize -> conv2d -> relu -> quantize

In TOSA's float profile, float32 tensors can cross too, so most groups are single operators.

A group is accepted if a dry run of its lowering succeeds. Accepted groups are then merged into as
few partitions as the CPU operators between them allow.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from torch_ethosu._support.components import components
from torch_ethosu.backends.delegate.dry_run import check_compilable
from torch_ethosu.passes.fx import loops, nodes, state
from torch_ethosu.passes.fx.nodes import BOUNDARY_TYPES, Constants, dtype_of, origin_of
from torch_ethosu.passes.fx.unpredictable import is_random
from torch_ethosu.passes.ir import Origin, ops
from torch_ethosu.passes.ir.refusal import Reason, Refusal, because_of_a_bug
from torch_ethosu.passes.ir.target import Profile, Target
from torch_ethosu.passes.legalize.importer import Imported, Refused, import_nodes
from torch_ethosu.passes.legalize.registry import Role, rule_of

#: Returns why the user keeps a node on the CPU, or None.
Veto = Callable[[Node], Refusal | None]

_NO_RULE = Refusal(Reason.NO_RULE, "the NPU has no such operation")
_NOT_QUANTIZED = Refusal(Reason.NOT_QUANTIZED, "it is not quantized")
_INT64_AT_BOUNDARY = Refusal(
    Reason.NOT_QUANTIZED,
    "its int64 tensors cannot cross to the NPU: quantize the model with EthosUQuantizer",
)
_OTHER_TYPE_AT_BOUNDARY = Refusal(
    Reason.DATA_TYPE,
    "a TOSA delegate takes and returns only float32, bool, and integers known to fit 32 bits",
)
_NO_FLOAT_RULE = Refusal(Reason.NO_RULE, "TOSA's float profile has no such operation")
_DYNAMIC_SHAPE = Refusal(
    Reason.DYNAMIC_SHAPE,
    "its shapes are dynamic, and the NPU needs them fixed: export without dynamic_shapes",
)
_EMPTY_INPUT = Refusal(Reason.ARGUMENTS, "one of its inputs is empty")
_IN_A_CYCLE = Refusal(
    Reason.REFUSED_NEIGHBOUR,
    "it shares a float tensor or a constant with other operators, so they would have to be in one "
    "delegate, but an operator on the CPU runs between them",
)
_NO_WORK = Refusal(
    Reason.NO_WORK, "it at most changes a shape, and no operator next to it runs on the NPU"
)


def is_subgraph(node: Node) -> bool:
    """Returns whether the node is the body of a loop or of a branch."""
    return node.op == "get_attr" and isinstance(nodes.attribute(node), GraphModule)


@dataclass(eq=False)
class Group:
    """Nodes that run on the NPU together or not at all, in the graph's order."""

    nodes: list[Node] = field(default_factory=list)
    #: The nodes that depend only on constants.
    constant_nodes: set[Node] = field(default_factory=set)
    refusals: dict[Node, Refusal] = field(default_factory=dict)
    #: The result of the dry run, if the group is accepted.
    lowered: Imported | None = None

    def inputs(self, constants: Constants) -> list[Node]:
        """Returns the outside nodes that the group reads, apart from constants and subgraphs."""
        inside = set(self.nodes)
        operands = (x for node in self.nodes for x in node.all_input_nodes if not is_subgraph(x))
        return list(dict.fromkeys(x for x in operands if x not in inside and constants(x) is None))

    def outputs(self) -> list[Node]:
        """Returns the group's nodes that are read outside it."""
        inside = set(self.nodes)
        return [node for node in self.nodes if any(user not in inside for user in node.users)]

    @property
    def operators(self) -> list[Node]:
        """The nodes that the user wrote, without those that quantization and lowering added."""
        return [
            node
            for node in self.nodes
            if not (
                node in self.constant_nodes or nodes.is_conversion(node) or nodes.is_getitem(node)
            )
        ]

    def refuse(self, refusal: Refusal) -> None:
        """Leaves the group on the CPU, with one reason for all its operators."""
        self.lowered = None
        self.refusals = dict.fromkeys(self.operators, refusal)


@dataclass
class Plan:
    """What runs where."""

    #: One for each delegate, in the order in which they run.
    partitions: list[Group]
    #: The operators that run on the CPU, each with its reason.
    fallbacks: list[tuple[Origin, Refusal]]
    #: Delegated operators whose meaning quantization may change, each with an explanation.
    notes: list[tuple[Origin, str]]


#: What is scheduled as a whole: a group on the NPU, or a node on the CPU.
Unit = Group | Node


def _boundary_types(target: Target) -> tuple[torch.dtype, ...]:
    return (*BOUNDARY_TYPES, torch.float32) if target.profile is Profile.FP else BOUNDARY_TYPES


def _find_groups(graph: Graph, constants: Constants, target: Target) -> list[Group]:
    """Groups the calls that no boundary can part. A computed constant goes with its readers."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    joined: list[tuple[Node, Node]] = []
    constant_nodes: set[Node] = set()
    boundary_types = _boundary_types(target)

    for node in calls:
        operands = node.all_input_nodes
        is_constant = all(x in constant_nodes or constants(x) is not None for x in operands)
        if is_constant and not is_random(node):
            constant_nodes.add(node)
        for x in node.all_input_nodes:
            if x.op == "call_function" and (
                x in constant_nodes or dtype_of(x) not in boundary_types
            ):
                joined.append((x, node))
    return [Group(each, constant_nodes.intersection(each)) for each in components(calls, joined)]


def _shape_of(node: Node) -> tuple[int | torch.SymInt, ...]:
    return tuple(getattr(nodes.example(node), "shape", ()))


def _why_no_boundary(node: Node, target: Target) -> Refusal:
    """Returns why an operator's group has inputs or outputs that no delegate can have."""
    if target.profile is Profile.FP:
        has_rule = rule_of(nodes.operator_of(node), Profile.FP)
        return _OTHER_TYPE_AT_BOUNDARY if has_rule else _NO_FLOAT_RULE
    if rule_of(nodes.operator_of(node)) is None:
        return _NO_RULE
    if torch.int64 in map(dtype_of, (node, *node.all_input_nodes)):
        return _INT64_AT_BOUNDARY
    return _NOT_QUANTIZED


def _check_support(group: Group, constants: Constants, target: Target, veto: Veto) -> None:
    """Sets ``group.lowered`` if the NPU can run the group, and ``group.refusals`` if not."""
    if any(map(state.is_in_place, group.nodes)):
        return
    operators = group.operators
    refusals = {}
    for node in operators:
        vetoes = filter(None, map(veto, loops.body_nodes(node) or [node]))
        if refusal := nodes.refusal_of(node) or next(vetoes, None):
            refusals[node] = refusal
    if any(isinstance(size, torch.SymInt) for node in group.nodes for size in _shape_of(node)):
        group.refuse(_DYNAMIC_SHAPE)
        return

    inputs, outputs = group.inputs(constants), group.outputs()
    can_cross = all(dtype_of(x) in _boundary_types(target) for x in inputs + outputs)
    if not (inputs and outputs and can_cross):
        group.refusals = {x: refusals.get(x) or _why_no_boundary(x, target) for x in operators}
        return

    if any(0 in _shape_of(x) for x in inputs):
        refusals = dict.fromkeys(operators, _EMPTY_INPUT) | refusals
    elif not refusals:
        try:
            lowered = import_nodes(group.nodes, inputs, outputs, constants, target)
            check_compilable(lowered.graph, target)
        except Refused as error:
            blamed = [node for node in operators if node.name == error.origin.node]
            refusals = dict.fromkeys(blamed or operators or group.nodes[:1], error.refusal)
        except Exception as error:  # the CPU can still give the right result
            refusals = dict.fromkeys(operators or group.nodes[:1], because_of_a_bug("rule", error))
        else:
            group.lowered = lowered
            return

    # The other operators of the group follow the first refused one to the CPU.
    first = origin_of(next(iter(refusals), group.nodes[0])).operator
    text = f"no quantize node separates it from {first}, which runs on the CPU"
    if target.profile is Profile.FP:
        text = f"it shares an int64 tensor or a constant with {first}, which runs on the CPU"
    group.refusals = dict.fromkeys(operators, Refusal(Reason.REFUSED_NEIGHBOUR, text)) | refusals


def _does_work(group: Group) -> bool:
    """Returns whether an accepted group is worth a delegate, which a reshape alone is not.

    ``x * 2`` is, although it only changes the scale: the CPU would pass over the data three times.
    """
    if not group.operators and nodes.QUANTIZE not in map(nodes.operator_of, group.nodes):
        return False  # only the copies that we added around an operator on the CPU
    values = group.lowered.graph.values() if group.lowered else []
    if any(value.inputs and value.op is not ops.RESHAPE for value in values):
        return True
    for node in group.operators:
        rule = rule_of(nodes.operator_of(node))
        if rule is None or rule.role_of(node) is not Role.DATA_MOVEMENT:
            return True
    return False


def _dependencies(groups: Iterable[Group]) -> dict[Unit, list[Unit]]:
    """Maps each accepted group, and each node of the other groups, to the units that it reads."""
    owner: dict[Node, Unit] = {
        node: group if group.lowered else node for group in groups for node in group.nodes
    }
    sources: dict[Unit, list[Unit]] = {unit: [] for unit in owner.values()}
    for node, unit in owner.items():
        sources[unit] += [owner[x] for x in node.all_input_nodes if x in owner]
    return sources


def _components(sources: dict[Unit, list[Unit]]) -> Iterator[list[Unit]]:
    """Yields the strongly connected components, each after all that it reads.

    This is Tarjan's algorithm, without recursion, as graphs can be thousands of nodes deep.
    """
    lowlink: dict[Unit, int] = {}
    stack: list[Unit] = []
    for root in sources:
        if root in lowlink:
            continue
        path = [(root, 0, iter(sources[root]))]
        while path:
            unit, depth, remaining = path[-1]
            if unit not in lowlink:
                lowlink[unit] = depth
                stack.append(unit)
            unvisited = next((x for x in remaining if x not in lowlink), None)
            if unvisited is not None:
                path.append((unvisited, len(stack), iter(sources[unvisited])))
                continue
            path.pop()
            lowlink[unit] = min([depth, *(lowlink[x] for x in sources[unit])])
            if lowlink[unit] == depth:
                component = stack[depth:]
                del stack[depth:]
                # A finished unit gets a value above every depth, so that it lowers no other's.
                lowlink.update(dict.fromkeys(component, len(sources)))
                yield component


def _break_cycles(groups: list[Group], constants: Constants) -> None:
    """Refuses the groups that would wait for their own result, by way of the CPU.

    That needs an input which is computed after one of the group's outputs. A shared constant, or a
    float tensor with two readers, can form such a group.
    """
    for component in _components(_dependencies(groups)):
        accepted = [unit for unit in component if isinstance(unit, Group)]
        if len(accepted) == len(component):
            continue
        for group in accepted:
            if max(group.inputs(constants)) > min(group.outputs()):
                group.refuse(_IN_A_CYCLE)


def _stages(groups: list[Group]) -> list[list[Group]]:
    """Sorts the accepted groups into stages, each of which can be one partition.

    A group's stage is the largest number of steps from the NPU to the CPU on any path to it. So no
    path between two groups of one stage leads through the CPU.
    """
    sources = _dependencies(groups)
    stage_of: dict[Unit, int] = {}
    stages: dict[int, list[Group]] = defaultdict(list)
    for component in _components(sources):
        accepted = [unit for unit in component if isinstance(unit, Group)]
        stage = 0
        for source in (x for unit in component for x in sources[unit] if x in stage_of):
            leaves_npu = isinstance(source, Group) and not accepted
            stage = max(stage, stage_of[source] + 1 if leaves_npu else stage_of[source])
        stage_of.update(dict.fromkeys(component, stage))
        stages[stage] += accepted
    return [stages[stage] for stage in sorted(stages) if stages[stage]]


def plan_partitions(graph: Graph, constants: Constants, target: Target, veto: Veto) -> Plan:
    """Decides which nodes run on the NPU, in time proportional to the size of the graph."""
    groups = _find_groups(graph, constants, target)
    for group in groups:
        _check_support(group, constants, target, veto)
    _break_cycles(groups, constants)
    partitions, notes = [], []
    for stage in _stages(groups):
        if any(map(_does_work, stage)):
            partitions.append(Group(sorted(node for group in stage for node in group.nodes)))
            notes += [note for group in stage if group.lowered for note in group.lowered.notes]
        else:
            for group in stage:
                group.refuse(_NO_WORK)
    refusals = sorted(pair for group in groups for pair in group.refusals.items())
    return Plan(partitions, [(origin_of(node), refusal) for node, refusal in refusals], notes)
