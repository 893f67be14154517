"""Groups of nodes that run on the NPU together or not at all, and the partitions that they form.

A delegate's border can only carry integers. So the unit of support is whatever real (or int64)
tensors connect: dequantize nodes, an operator, its activation, and the quantize node after them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node

from torch_ethosu.passes.ir import Origin, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize import nodes
from torch_ethosu.passes.legalize.importer import Imported, Refused, import_nodes, rule_for
from torch_ethosu.passes.legalize.calls import TENSOR_FORMS
from torch_ethosu.passes.legalize.nodes import BORDER_TYPES, Constants, dtype_of, origin_of

#: Why a node has to stay on the CPU, or None.
Veto = Callable[[Node], str | None]


@dataclass(eq=False)
class Group:
    nodes: list[Node] = field(default_factory=list)
    #: Those of them that depend on no input.
    fixed: set[Node] = field(default_factory=set)
    refusals: dict[Node, str] = field(default_factory=dict)
    lowered: Imported | None = None

    def inputs(self, constants: Constants) -> list[Node]:
        inside = set(self.nodes)
        operands = (x for node in self.nodes for x in node.all_input_nodes)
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
            if x in leader and (x in fixed or dtype_of(x) not in BORDER_TYPES):
                leader[find(x)] = find(node)
    groups: dict[Node, Group] = defaultdict(Group)
    for node in calls:
        groups[find(node)].nodes.append(node)
    for group in groups.values():
        group.fixed = fixed.intersection(group.nodes)
    return list(groups.values())


def _why_not_quantized(node: Node) -> str:
    op = nodes.operator_of(node)
    if rule_for(TENSOR_FORMS.get(op, op)) is None:
        return "the NPU has no such operation"
    if torch.int64 in map(dtype_of, (node, *node.all_input_nodes)):
        return "its int64 tensors cannot cross to the NPU: quantize the model with EthosUQuantizer"
    return "it is not quantized"


def _judge(group: Group, constants: Constants, target: Target, veto: Veto) -> None:
    """A dry run of the rules is the whole support check."""
    operators = group.operators
    refusals = {node: reason for node in operators if (reason := nodes.note_on(node) or veto(node))}
    inputs, outputs = group.inputs(constants), group.outputs()
    if not inputs or not outputs or any(dtype_of(x) not in BORDER_TYPES for x in inputs + outputs):
        group.refusals = {
            node: refusals.get(node) or _why_not_quantized(node) for node in operators
        }
        return
    if any(isinstance(n, torch.SymInt) for x in inputs + outputs for n in x.meta["val"].shape):
        refusals = dict.fromkeys(operators, "its shapes are dynamic")
    if not refusals:
        try:
            group.lowered = import_nodes(group.nodes, inputs, outputs, constants, target)
            return
        except Refused as refusal:
            blamed = [node for node in operators if node.name == refusal.origin.node]
            refusals = dict.fromkeys(blamed or operators or group.nodes[:1], refusal.reason)
    first = origin_of(next(iter(refusals))).operator
    group.refusals = dict.fromkeys(operators, f"it is quantized as one with {first}") | refusals


def _computes(group: Group) -> bool:
    assert group.lowered is not None
    return any(
        value.inputs and value.op is not ops.RESHAPE for value in group.lowered.graph.values()
    )


@dataclass
class Plan:
    partitions: list[Group]
    fallbacks: list[tuple[Origin, str]]
    notes: list[tuple[Origin, str]]


def _stages(graph: Graph, owner: dict[Node, Group]) -> dict[Group, int]:
    """How many times, at most, data goes from the NPU to the CPU on its way to each group.

    Groups of one stage can be one partition: no path between them leads through the CPU.
    """
    stage: dict[Group, int] = defaultdict(int)
    order = [node for node in graph.nodes if node.op == "call_function"]
    limit = len(order) + 1
    while True:
        before, reached = dict(stage), defaultdict[Node, int](int)
        for node in order:
            group = owner.get(node)
            for x in node.all_input_nodes:
                arrival = stage[owner[x]] + (group is None) if x in owner else reached[x]
                reached[node] = max(reached[node], arrival)
            if group:
                stage[group] = max(stage[group], reached[node])
        if stage == before or max(stage.values(), default=0) > limit:
            return stage


def _in_a_cycle(group: Group, owner: dict[Node, Group]) -> bool:
    """Whether a path leaves the group, passes the CPU and comes back, as shared constants allow."""
    last = group.nodes[-1]
    waiting, seen = [(node, False) for node in group.outputs()], set()
    while waiting:
        node, on_cpu = waiting.pop()
        for user in node.users:
            if on_cpu and owner.get(user) is group:
                return True
            step = (user, on_cpu or user not in owner)
            if step not in seen and user < last:
                seen.add(step)
                waiting.append(step)
    return False


def _merged(groups: Iterable[Group], graph: Graph) -> Group:
    members = {node for group in groups for node in group.nodes}
    return Group([node for node in graph.nodes if node in members])


def plan(graph: Graph, constants: Constants, target: Target, veto: Veto) -> Plan:
    groups = _find_groups(graph, constants)
    for group in groups:
        _judge(group, constants, target, veto)
    owner = {node: group for group in groups if group.lowered for node in group.nodes}
    for group in [group for group in groups if group.lowered and _in_a_cycle(group, owner)]:
        reason = "it shares a tensor with an operator on the other side of one that is on the CPU"
        group.lowered, group.refusals = None, dict.fromkeys(group.operators, reason)
        owner = {node: each for node, each in owner.items() if each is not group}

    stages, by_stage = _stages(graph, owner), defaultdict(list)
    for group in groups:
        if group.lowered:
            by_stage[stages[group]].append(group)
    kept = [by_stage[stage] for stage in sorted(by_stage) if any(map(_computes, by_stage[stage]))]
    return Plan(
        [_merged(each, graph) for each in kept],
        [(origin_of(node), why) for group in groups for node, why in group.refusals.items()],
        [note for each in kept for group in each if group.lowered for note in group.lowered.notes],
    )
