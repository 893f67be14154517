"""Groups of nodes that run on the NPU together or not at all, and the partitions that they form.

A delegate's border can only carry integers. So the unit of support is whatever real (or int64)
tensors connect: dequantize nodes, an operator, its activation, and the quantize node after them.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, GraphModule, Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import BOUNDARY_TYPES, Constants, dtype_of, origin_of
from torch_ethosu.passes.ir import Origin, ops
from torch_ethosu.passes.ir.refusal import Reason, Refusal, Unsupported
from torch_ethosu.passes.ir.support import check_trusted
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import Imported, Refused, import_nodes
from torch_ethosu.passes.legalize.registry import Role, rule_of

#: Why a node has to stay on the CPU, or None.
Veto = Callable[[Node], Refusal | None]


def is_subgraph(node: Node) -> bool:
    """The body of a loop or a branch."""
    return node.op == "get_attr" and isinstance(
        operator.attrgetter(str(node.target))(node.graph.owning_module), GraphModule
    )


@dataclass(eq=False)
class Group:
    """Nodes in the graph's order. If the NPU takes them, ``lowered`` is their dry run."""

    nodes: list[Node] = field(default_factory=list)
    #: Those of them that depend on no input.
    fixed: set[Node] = field(default_factory=set)
    refusals: dict[Node, Refusal] = field(default_factory=dict)
    lowered: Imported | None = None

    def inputs(self, constants: Constants) -> list[Node]:
        inside = set(self.nodes)
        operands = (x for node in self.nodes for x in node.all_input_nodes if not is_subgraph(x))
        return list(dict.fromkeys(x for x in operands if x not in inside and constants(x) is None))

    def outputs(self) -> list[Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if any(user not in inside for user in node.users)]

    @property
    def operators(self) -> list[Node]:
        """What the user wrote, as opposed to what quantization and lowering added."""
        return [
            n
            for n in self.nodes
            if not (n in self.fixed or nodes.is_conversion(n) or nodes.is_getitem(n))
        ]

    def refuse(self, code: Reason, text: str) -> None:
        self.lowered, self.refusals = None, dict.fromkeys(self.operators, Refusal(code, text))


#: What runs as a whole: a group on the NPU, or a node on the CPU.
Unit = Group | Node


def _find_groups(graph: Graph, constants: Constants) -> list[Group]:
    calls = [node for node in graph.nodes if node.op == "call_function"]
    leader, fixed = {node: node for node in calls}, set()

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in calls:
        if all(x in fixed or constants(x) is not None for x in node.all_input_nodes):
            fixed.add(node)
        for x in node.all_input_nodes:
            if x in leader and (x in fixed or dtype_of(x) not in BOUNDARY_TYPES):
                leader[find(x)] = find(node)
    groups: dict[Node, Group] = defaultdict(Group)
    for node in calls:
        groups[find(node)].nodes.append(node)
    for group in groups.values():
        group.fixed = fixed.intersection(group.nodes)
    return list(groups.values())


def _shape_of(node: Node) -> tuple[int | torch.SymInt, ...]:
    return tuple(getattr(nodes.example(node), "shape", ()))


def _why_not_quantized(node: Node) -> Refusal:
    op = nodes.operator_of(node)
    if rule_of(op) is None:
        return Refusal(Reason.NO_RULE, "the NPU has no such operation")
    if torch.int64 in map(dtype_of, (node, *node.all_input_nodes)):
        return Refusal(
            Reason.NOT_QUANTIZED,
            "its int64 tensors cannot cross to the NPU: quantize the model with EthosUQuantizer",
        )
    return Refusal(Reason.NOT_QUANTIZED, "it is not quantized")


def _check_trusted(lowered: Imported, target: Target) -> None:
    for value in lowered.graph.values():
        try:
            check_trusted([value], target)
        except Unsupported as reason:
            raise Refused(value.origin or Origin("", ""), reason.refusal) from None


def _judge(group: Group, constants: Constants, target: Target, veto: Veto) -> None:
    """A dry run of the rules is the whole support check."""
    operators = group.operators
    refusals = {
        node: reason for node in operators if (reason := nodes.refusal_of(node) or veto(node))
    }
    inputs, outputs = group.inputs(constants), group.outputs()
    if any(isinstance(n, torch.SymInt) for x in group.nodes for n in _shape_of(x)):
        group.refuse(
            Reason.DYNAMIC_SHAPE,
            "its shapes are dynamic, and the NPU needs them fixed: export without dynamic_shapes",
        )
        return
    if (
        not inputs
        or not outputs
        or any(dtype_of(x) not in BOUNDARY_TYPES for x in inputs + outputs)
    ):
        group.refusals = {
            node: refusals.get(node) or _why_not_quantized(node) for node in operators
        }
        return
    if any(0 in _shape_of(x) for x in inputs):
        refusals = (
            dict.fromkeys(operators, Refusal(Reason.ARGUMENTS, "one of its inputs is empty"))
            | refusals
        )
    elif not refusals:
        try:
            lowered = import_nodes(group.nodes, inputs, outputs, constants, target)
            _check_trusted(lowered, target)
            group.lowered = lowered
            return
        except Refused as refusal:
            blamed = [node for node in operators if node.name == refusal.origin.node]
            refusals = dict.fromkeys(blamed or operators or group.nodes[:1], refusal.refusal)
    first = origin_of(next(iter(refusals), group.nodes[0])).operator
    group.refusals = (
        dict.fromkeys(
            operators, Refusal(Reason.REFUSED_NEIGHBOUR, f"it is quantized as one with {first}")
        )
        | refusals
    )


def _computes(group: Group) -> bool:
    """``x * 2`` counts, although only the scale changes: on the CPU it would be three passes."""
    values = group.lowered.graph.values() if group.lowered else []
    if any(value.inputs and value.op is not ops.RESHAPE for value in values):
        return True
    rules = ((rule_of(nodes.operator_of(node)), node) for node in group.operators)
    return any(rule is None or rule.role_of(node) is not Role.DATA_MOVEMENT for rule, node in rules)


@dataclass
class Plan:
    """The delegates in the order that they run, and each operator left out with its reason."""

    partitions: list[Group]
    fallbacks: list[tuple[Origin, Refusal]]
    notes: list[tuple[Origin, str]]


def _units(groups: Iterable[Group]) -> dict[Unit, list[Unit]]:
    """Each accepted group and each other node, with those that it reads."""
    owner: dict[Node, Unit] = {
        node: group if group.lowered else node for group in groups for node in group.nodes
    }
    sources: dict[Unit, list[Unit]] = {unit: [] for unit in owner.values()}
    for node, unit in owner.items():
        sources[unit] += [owner[x] for x in node.all_input_nodes if x in owner]
    return sources


def _components(sources: dict[Unit, list[Unit]]) -> Iterator[list[Unit]]:
    """The strongly connected components, each after all that it reads (Tarjan's algorithm)."""
    lowest: dict[Unit, int] = {}
    open_units: list[Unit] = []
    for root in sources:
        path = [] if root in lowest else [(root, 0, iter(sources[root]))]
        while path:
            unit, depth, unread = path[-1]
            if unit not in lowest:
                lowest[unit] = depth
                open_units.append(unit)
            if (x := next((x for x in unread if x not in lowest), None)) is not None:
                path.append((x, len(open_units), iter(sources[x])))
                continue
            path.pop()
            lowest[unit] = min([depth, *(lowest[x] for x in sources[unit])])
            if lowest[unit] == depth:
                component, open_units[depth:] = open_units[depth:], []
                lowest |= dict.fromkeys(component, len(sources))
                yield component


def _break_cycles(groups: list[Group], constants: Constants) -> None:
    """A group can wait for its own result, by way of the CPU, only if one of its inputs is made
    after one of its outputs. A shared constant or a real tensor with two readers allows that."""
    for component in _components(_units(groups)):
        accepted = [unit for unit in component if isinstance(unit, Group)]
        for group in accepted if len(accepted) < len(component) else ():
            if max(group.inputs(constants)) > min(group.outputs()):
                group.refuse(
                    Reason.REFUSED_NEIGHBOUR,
                    "it shares a tensor with an operator beyond one that is on the CPU",
                )


def _by_stage(groups: list[Group]) -> list[list[Group]]:
    """By how many times, at most, data goes from the NPU to the CPU on its way to a group.

    Groups of one stage can be one partition: no path between them leads through the CPU.
    """
    sources, stage = _units(groups), dict[Unit, int]()
    found = defaultdict[int, list[Group]](list)
    for component in _components(sources):
        accepted = [unit for unit in component if isinstance(unit, Group)]
        earlier = [x for unit in component for x in sources[unit] if x in stage]
        level = max(
            (stage[x] + (isinstance(x, Group) and not accepted) for x in earlier), default=0
        )
        stage |= dict.fromkeys(component, level)
        found[level] += accepted
    return [found[level] for level in sorted(found) if found[level]]


def plan(graph: Graph, constants: Constants, target: Target, veto: Veto) -> Plan:
    """Takes time in proportion to the graph."""
    groups = _find_groups(graph, constants)
    for group in groups:
        _judge(group, constants, target, veto)
    _break_cycles(groups, constants)
    partitions, notes = [], []
    for stage in _by_stage(groups):
        if any(map(_computes, stage)):
            partitions.append(Group(sorted(node for group in stage for node in group.nodes)))
            notes += [note for group in stage if group.lowered for note in group.lowered.notes]
        else:
            for group in stage:
                group.refuse(
                    Reason.NO_WORK, "it moves no data, and nothing beside it runs on the NPU"
                )
    refusals = sorted(pair for group in groups for pair in group.refusals.items())
    return Plan(partitions, [(origin_of(node), why) for node, why in refusals], notes)
