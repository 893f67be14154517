"""Decides which tensors are observed, with which spec, and which share an observer.

Each Q/DQ pair costs ExecuTorch time and the model a rounding, so there is none inside a chain of
unary functions, before a fused clamp, or after data movement with one reader.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import QuantizationSpec, SharedQuantizationSpec

from torch_ethosu._support import compat
from torch_ethosu.passes.canonicalize.editor import CONFIG, SPECULATIVE, SUBGRAPH, Editor
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.nodes import arguments, aten, dtype_of, example, is_float
from torch_ethosu.passes.legalize.calls import TENSOR_FORMS
from torch_ethosu.passes.legalize.registry import HINT, Role, rule_of
from torch_ethosu.passes.legalize.rules.compare import COMPARISONS
from torch_ethosu.quantizer import config as configs
from torch_ethosu.quantizer import usage_tracker
from torch_ethosu.quantizer.observers import Int32Guard, TensorInfo
from torch_ethosu.quantizer.precision import SOFTMAX, PrecisionAnalysis, role_if_selected

#: The key of ``node.meta`` in which torchao looks for a node's specs.
ANNOTATION = "quantization_annotation"
#: The key of ``node.meta`` that holds the spec that the user chose for an input or the outputs.
IO_SPEC = "torch_ethosu_io_spec"
_EdgeOrNode = Node | tuple[Node, Node]


def is_annotated(node: Node) -> bool:
    """Returns whether a quantizer has finished with the node, so that no other may annotate it."""
    return ANNOTATION in node.meta and compat.is_finished(node.meta[ANNOTATION])


def mark_as_annotated(node: Node) -> None:
    """Keeps other quantizers from annotating the node. It keeps any specs that it has."""
    old = node.meta.get(ANNOTATION)
    specs = (old.input_qspec_map, old.output_qspec) if old else ({}, None)
    node.meta[ANNOTATION] = compat.new_annotation(*specs)


def _serves(given: QuantizationSpec, wanted: QuantizationSpec) -> bool:
    """Returns whether a tensor that is quantized with one spec can stand for one with another."""
    if configs.is_fixed(wanted):
        return given == wanted
    return all(getattr(given, x) == getattr(wanted, x) for x in ("dtype", "quant_min", "quant_max"))


@dataclass(eq=False)
class _ObserverGroup:
    """Tensors that share one observer, and so one set of qparams. Groups merge by union-find."""

    spec: QuantizationSpec
    info: TensorInfo
    merged_into: _ObserverGroup | None = None
    #: The member that has the observer. The specs of the other members refer to it.
    owner: _EdgeOrNode | None = None

    @property
    def root(self) -> _ObserverGroup:
        return self.merged_into.root if self.merged_into else self

    def update_info(self, **changes: Any) -> None:
        self.root.info = replace(self.root.info, **changes)

    def require_values(self, values: torch.Tensor | None) -> None:
        """Makes the group's range cover these values, as far as they are finite."""
        if values is None or not values.numel():
            return
        ends = torch.stack([values.min(), values.max()])  # a table may be too large to copy
        if (finite := ends if ends.isfinite().all() else values[values.isfinite()]).numel():
            low, high = self.root.info.required_range
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
            self.update_info(required_range=(low, high))

    def merge_into(self, other: _ObserverGroup) -> None:
        """Shares the other group's observer, if both have the same quantized type."""
        ours, theirs = self.root.spec, other.root.spec
        if self.root is not other.root and _serves(ours, theirs) and _serves(theirs, ours):
            other.require_values(torch.tensor(self.root.info.required_range))
            for flag in ("is_compared", "is_thresholded", "must_be_exact", "is_logits"):
                if getattr(self.root.info, flag):
                    other.update_info(**{flag: True})
            self.root.merged_into = other.root

    def spec_for(self, member: _EdgeOrNode) -> QuantizationSpec | SharedQuantizationSpec:
        """Returns a member's spec. The first member that is asked for gets the observer."""
        root = self.root
        if root.owner is not None:
            return SharedQuantizationSpec(root.owner)
        root.owner = member
        return configs.with_tensor_info(root.spec, root.info)


def _describe(node: Node) -> str:
    """Returns how an error message refers to a node's tensor."""
    if node.op == "call_function":
        return f"the result of {nodes.origin_of(node)}"
    kind = "input" if node.op == "placeholder" else "buffer"
    return f"{kind} '{node.target}'"


class _Annotator:
    """Assigns the tensors of one graph to observer groups, and then writes the annotations."""

    def __init__(self, editor: Editor) -> None:
        self.editor, self.precision = editor, PrecisionAnalysis(editor)
        self.is_loop_body = SUBGRAPH in editor.module.meta
        #: The nodes to annotate, in order.
        self.roles = {node: role for node in editor.graph.nodes if (role := self._role(node))}
        #: The nodes whose result gets no Q/DQ pair.
        self.unobserved = self._find_chain_interiors()
        self.unobserved |= {node for node in self.roles if self._fuses_with_reader(node)}
        self.unobserved |= {node for node in self.roles if nodes.required_bits(node) == 32}
        #: The group of each node's result, and of each (operand, reader) edge.
        self.results: dict[Node, _ObserverGroup] = {}
        self.edges: dict[tuple[Node, Node], _ObserverGroup] = {}
        #: The group of a tensor that is read in a quantized type that its producer does not give.
        self.conversions: dict[tuple[Node, object], _ObserverGroup] = {}
        #: The group for each ``shared`` key that a decomposition gave to ``hint``.
        self.hinted_groups: dict[object, _ObserverGroup] = {}

    def _role(self, node: Node) -> Role | None:
        if node in self.editor.constants or ANNOTATION in node.meta:
            return None
        if nodes.is_getitem(node):
            return Role.COMPUTE if role_if_selected(node.all_input_nodes[0]) else None
        result = example(node)
        if not isinstance(result, torch.Tensor) or not result.numel():
            return None
        return role_if_selected(node)

    def _may_be_in_chain(self, node: Node) -> bool:
        """Returns whether the node is pointwise, with scalar constants and no wide integers."""
        if self.roles[node] not in (Role.POINTWISE, Role.CLAMP) or nodes.required_bits(node) == 32:
            return False
        for x in node.all_input_nodes:
            if x in self.editor.constants:
                if example(x).numel() != 1:
                    return False
            elif dtype_of(x) in (torch.int32, torch.int64):
                return False
        return True

    def _find_chain_interiors(self) -> set[Node]:
        """Returns the nodes inside pointwise functions of one tensor, such as ``x * sigmoid(x)``.

        Such a chain becomes one lookup table. The search starts from every candidate, and drops
        those that have two sources or a reader outside the chain until none is left to drop.
        """
        candidates = [node for node in self.roles if self._may_be_in_chain(node)]
        interior = {node for node in candidates if HINT not in node.meta}
        while True:
            sources: dict[Node, Node] = {}  # the one tensor that each node is a function of
            for node in candidates:
                operands = [x for x in node.all_input_nodes if x not in self.editor.constants]
                found = {sources[x] if x in interior and x in sources else x for x in operands}
                if len(found) == 1:
                    sources[node] = found.pop()
            remaining = {
                node
                for node in interior
                if node in sources
                and all(
                    user in sources and user.meta[CONFIG] is node.meta[CONFIG]
                    for user in node.users
                )
            }
            if remaining == interior:
                return interior
            interior = remaining

    def _only_reader(self, node: Node) -> Node | None:
        """Returns the node's reader, if it has just one and both are quantized with one config."""
        if len(node.users) != 1:
            return None
        (reader,) = node.users
        return reader if reader in self.roles and reader.meta[CONFIG] is node.meta[CONFIG] else None

    def _is_attention_softmax(self, node: Node) -> bool:
        """Returns whether a softmax feeds only a matmul, which then divides by the sum itself."""
        while (reader := self._only_reader(node)) and self.roles[reader] is Role.DATA_MOVEMENT:
            if reader.target not in (aten.reshape.default, aten.expand.default, aten.clone.default):
                return False
            node = reader
        if reader is None or reader.target not in (aten.bmm.default, aten.mm.default):
            return False
        return self.precision.operands(reader)[:-1] == [node]

    def _fuses_with_reader(self, node: Node) -> bool:
        """Returns whether the node and its only reader need no rounding between them."""
        reader = self._only_reader(node)
        if reader is None or not is_float(node) or self.precision.gathers_constant(node):
            return False
        if self.roles[node] is Role.DATA_MOVEMENT:
            return True
        if node.target is aten._softmax.default:
            return self._is_attention_softmax(node)
        if reader.target is aten.batch_norm.default:  # torchao's QAT folds it into a convolution
            return self.editor.is_qat and str(node.target).startswith("aten.conv")
        both_affine = self._is_affine(node) and self._is_affine(reader)
        return (self.roles[reader] is Role.CLAMP or both_affine) and reader not in self.unobserved

    def _is_affine(self, node: Node) -> bool:
        """Returns whether the node scales or shifts by a constant, and masks no scores."""
        if node.target not in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
            return False
        varying = [x for x in node.args if isinstance(x, Node) and x not in self.editor.constants]
        return varying == [node.args[0]] and node not in self.precision.combined_scores

    def _new_group(self, node: Node, spec: QuantizationSpec, *, may_widen: bool) -> _ObserverGroup:
        may_widen = may_widen and spec.dtype is not torch.int16 and not configs.is_fixed(spec)
        if may_widen and node in self.precision.needs_int16:
            spec = configs.int16_activation(self.editor.is_qat)
        info = TensorInfo(
            _describe(node),
            is_speculative=SPECULATIVE in node.meta,
            is_compared=node in self.precision.compared,
            must_be_exact=node in self.precision.must_be_exact,
        )
        return _ObserverGroup(spec, info)

    def _plan_operand(
        self, x: Node, reader: Node, spec: QuantizationSpec, *, exact_type: bool
    ) -> _ObserverGroup | None:
        """Returns the group in which a reader sees an operand, or None if it is not quantized.

        Unless ``exact_type`` is set, the reader takes int16 in place of the type of its spec.
        """
        produced = self.results.get(x)
        if produced is None and x in self.unobserved:
            return None
        if produced is not None:
            takes_int16 = produced.spec.dtype is torch.int16 and not exact_type
            if (takes_int16 and not configs.is_fixed(spec)) or _serves(produced.spec, spec):
                if x not in self.unobserved:
                    self.edges[x, reader] = produced
                return produced
        new = self._new_group(x, spec, may_widen=not exact_type and produced is None)
        kind = new.spec if configs.is_fixed(new.spec) else new.spec.dtype
        self.edges[x, reader] = self.conversions.setdefault((x, kind), new)
        return self.edges[x, reader]

    def _plan_node(self, node: Node, role: Role) -> None:
        """Assigns a node's operands and its result to groups."""
        config, rule = node.meta[CONFIG], rule_of(node.target)
        has_weights = rule is not None and bool(rule.weights(node))
        groups = [
            self._plan_operand(x, node, config.input_activation, exact_type=has_weights)
            for x in self.precision.operands(node)
        ]
        for group in filter(None, groups):
            if TENSOR_FORMS.get(node.target, node.target) in COMPARISONS:  # type: ignore[call-overload]
                group.update_info(is_thresholded=True)
            if node.target in SOFTMAX:
                group.update_info(is_logits=True)
        if not is_float(node):
            return
        if role is Role.DATA_MOVEMENT and groups:
            if groups[0] is not None:
                self.results[node] = groups[0]
        elif node not in self.unobserved:
            result = self._new_group(node, config.output_activation, may_widen=True)
            self.results[node] = result
            if role is Role.DATA_MOVEMENT:  # calibration may not gather every row of the constant
                result.require_values(self.editor.value(node.all_input_nodes[0]))
            if HINT in node.meta and (key := node.meta[HINT].shared) is not None:
                result.merge_into(self.hinted_groups.setdefault(key, result))

    def _plan_state(self, write: Node) -> None:
        """Gives a buffer's reads the qparams of its write, so that it can be stored quantized."""
        buffer, value = state.destination_of(write), state.value_of(write)
        if buffer.op == "get_attr" and value in self.results:
            self.results[value].require_values(nodes.attribute(buffer))
            for (x, _), group in self.conversions.items():
                if x is buffer:
                    group.merge_into(self.results[value])

    def _loop_carried(self) -> list[tuple[Node, Node]]:
        """Returns the input and the result for each float tensor that a loop's body carries."""
        if not self.is_loop_body:
            return []
        graph = self.editor.graph
        results = compat.tree_leaves(nodes.results_of(graph))
        pairs = zip(graph.find_nodes(op="placeholder"), results, strict=False)
        return [(before, after) for before, after in pairs if is_float(before)]

    def _widen_carried(self, before: Node, after: Node) -> None:
        """Gives a carried tensor 16 bits, so that errors do not add up over the iterations."""
        spec = configs.int16_activation(qat=False)
        self.results[before] = self._new_group(before, spec, may_widen=False)
        while after in self.roles and after not in self.precision.needs_int16:
            self.precision.needs_int16.add(after)
            if self.roles[after] is not Role.DATA_MOVEMENT:
                break
            after = after.all_input_nodes[0]

    def plan(self) -> None:
        """Fills ``results`` and ``edges``."""
        graph = self.editor.graph
        for x in filter(is_float, graph.find_nodes(op="placeholder")):
            if spec := x.meta.get(IO_SPEC):
                self.results[x] = self._new_group(x, spec, may_widen=False)
        carried = self._loop_carried()
        for before, after in carried:
            self._widen_carried(before, after)
        for node, role in self.roles.items():
            self._plan_node(node, role)
        for before, after in carried:
            if after in self.results:
                self.results[after].merge_into(self.results[before])
        for write in state.writes(graph):
            self._plan_state(write)
        output = graph.output_node()
        if spec := output.meta.get(IO_SPEC):
            for x in self.precision.operands(output):
                self._plan_operand(x, output, spec, exact_type=True)

    def _weight_specs(self, node: Node) -> dict[Node, QuantizationSpec]:
        rule, spec = rule_of(node.target), node.meta[CONFIG].weight
        # A loop's body cannot hold tensors of scales, so its weights are quantized when lowered.
        if rule is None or spec is None or not is_float(node) or self.is_loop_body:
            return {}
        args = arguments(node)
        return {
            args[position]: configs.weight_along(spec, axis)
            for position, axis in rule.weights(node).items()
            if args[position] in self.editor.constants
        }

    def write_annotations(self) -> None:
        """Writes the plan into the graph, in the form that torchao reads."""
        for node in self.editor.graph.nodes:
            inputs = {
                x: self.edges[x, node].spec_for((x, node))
                for x in node.all_input_nodes
                if (x, node) in self.edges
            }
            observed = node in self.results and node not in self.unobserved
            output = self.results[node].spec_for(node) if observed else None
            if node in self.roles:
                inputs |= self._weight_specs(node)
                if nodes.is_conversion(node) and dtype_of(node) is torch.int32:
                    source = node.all_input_nodes[0]
                    guard = Int32Guard.with_args(info=TensorInfo(_describe(source)))
                    # With float32 as its type, torchao removes the observer and quantizes nothing.
                    inputs[source] = QuantizationSpec(torch.float32, guard)
            if node in self.roles or inputs or output:
                node.meta[ANNOTATION] = compat.new_annotation(inputs, output)


def annotate(editor: Editor) -> None:
    """Annotates a canonicalized graph."""
    annotator = _Annotator(editor)
    annotator.plan()
    annotator.write_annotations()
    observed = {x for x, _ in annotator.edges} | (annotator.results.keys() - annotator.unobserved)
    editor.module.meta[usage_tracker.PLAN] = usage_tracker.Plan(editor, observed)
