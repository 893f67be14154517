"""Decides which tensors are observed, with which spec, and which share a range.

Each Q/DQ pair costs ExecuTorch time and the model a rounding, so there is none inside a chain of
one-input functions, before a fused clamp, or after a view with one reader.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node
from torchao.quantization.pt2e.quantizer import (
    QuantizationAnnotation,
    QuantizationSpec,
    SharedQuantizationSpec,
)

from torch_ethosu._support.compat import tree_leaves
from torch_ethosu.passes.canonicalize.editor import CONFIG, REGION, SPECULATIVE, Editor
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import arguments, aten, dtype_of, example, is_float
from torch_ethosu.passes.legalize.calls import TENSOR_FORMS
from torch_ethosu.passes.legalize.registry import HINT, Hint, Role, rule_of
from torch_ethosu.passes.legalize.rules.compare import COMPARISONS
from torch_ethosu.quantizer import config as configs
from torch_ethosu.quantizer.config import QuantizationConfig
from torch_ethosu.quantizer.observers import Int32Guard, Watch
from torch_ethosu.quantizer.precision import SOFTMAX, Precision, role_of

ANNOTATION = "quantization_annotation"
_UNARY = (Role.POINTWISE, Role.CLAMP)
_Place = Node | tuple[Node, Node]


@dataclass(eq=False)
class _Range:
    """One observer, and so one grid, for any number of tensors."""

    spec: QuantizationSpec
    watch: Watch
    merged_into: _Range | None = None
    first: _Place | None = field(default=None)

    @property
    def root(self) -> _Range:
        return self.merged_into.root if self.merged_into else self

    def holding(self, values: torch.Tensor | None) -> None:
        if values is not None and (finite := values[values.isfinite()]).numel():
            low, high = self.root.watch.includes
            self.note(includes=(min(low, float(finite.min())), max(high, float(finite.max()))))

    def note(self, **facts: object) -> None:
        self.root.watch = replace(self.root.watch, **facts)  # type: ignore[arg-type]

    def share_with(self, other: _Range) -> None:
        if self.root is not other.root and _alike(self.root.spec, other.root.spec):
            other.holding(torch.tensor(self.root.watch.includes))
            self.root.merged_into = other.root

    def spec_at(self, place: _Place) -> QuantizationSpec | SharedQuantizationSpec:
        root = self.root
        if root.first is not None:
            return SharedQuantizationSpec(root.first)
        root.first = place
        return configs.watching(root.spec, root.watch)


def _alike(a: QuantizationSpec, b: QuantizationSpec) -> bool:
    return (a.dtype, a.quant_min, a.quant_max) == (b.dtype, b.quant_min, b.quant_max)


def _name(node: Node) -> str:
    if node.op == "call_function":
        return f"the result of {nodes.origin_of(node)}"
    return f"{'input' if node.op == 'placeholder' else 'buffer'} '{node.target}'"


class _Annotator:
    def __init__(self, editor: Editor, io: QuantizationConfig | None) -> None:
        self.editor, self.io, self.precision = editor, io, Precision(editor)
        self.is_loop = REGION in editor.module.meta
        self.roles = {n: role for n in editor.graph.nodes if (role := self._role(n))}
        self.unobserved = self._inside_chains()
        self.unobserved |= {node for node in self.roles if self._flows_into_reader(node)}
        self.results: dict[Node, _Range] = {}
        self.edges: dict[tuple[Node, Node], _Range] = {}
        self.conversions: dict[tuple[Node, torch.dtype], _Range] = {}
        self.shared: dict[object, _Range] = {}

    def _role(self, node: Node) -> Role | None:
        if node in self.editor.constants or ANNOTATION in node.meta:
            return None
        if nodes.is_getitem(node):
            return Role.COMPUTE if role_of(node.all_input_nodes[0]) else None
        result = example(node)
        return role_of(node) if isinstance(result, torch.Tensor) and result.numel() else None

    def _inside_chains(self) -> set[Node]:
        """Nodes that only one-input functions of the same tensor read."""
        constants, inside = self.editor.constants, set()
        unary = [
            node
            for node, role in self.roles.items()
            if role in _UNARY
            and all(example(x).numel() == 1 for x in node.all_input_nodes if x in constants)
            and all(
                dtype_of(x) not in (torch.int32, torch.int64)
                for x in node.all_input_nodes
                if x not in constants
            )
        ]
        inside = {node for node in unary if HINT not in node.meta}
        while True:
            sources: dict[Node, Node] = {}
            for node in unary:
                operands = [x for x in node.all_input_nodes if x not in constants]
                found = {sources[x] if x in inside and x in sources else x for x in operands}
                if len(found) == 1:
                    sources[node] = found.pop()
            still = {
                node
                for node in inside
                if node in sources
                and all(
                    user in sources and user.meta[CONFIG] is node.meta[CONFIG]
                    for user in node.users
                )
            }
            if still == inside:
                return inside
            inside = still

    def _only_reader(self, node: Node) -> Node | None:
        if len(node.users) != 1:
            return None
        (reader,) = node.users
        return reader if reader in self.roles and reader.meta[CONFIG] is node.meta[CONFIG] else None

    def _weighs_values(self, node: Node) -> bool:
        """A softmax on its way into attention's second product, which divides by the sum itself."""
        while (reader := self._only_reader(node)) and self.roles[reader] is Role.DATA_MOVEMENT:
            if reader.target not in (aten.reshape.default, aten.expand.default, aten.clone.default):
                return False
            node = reader
        multiplies = reader is not None and reader.target in (aten.bmm.default, aten.mm.default)
        return bool(reader and multiplies and self.precision.operands(reader)[:-1] == [node])

    def _flows_into_reader(self, node: Node) -> bool:
        reader = self._only_reader(node)
        if reader is None or not is_float(node) or self.precision.looks_up(node):
            return False
        if self.roles[node] is Role.DATA_MOVEMENT:
            return True
        if node.target is aten._softmax.default:
            return self._weighs_values(node)
        if reader.target is aten.batch_norm.default:  # torchao's QAT folds it into a convolution
            return self.editor.trainable and str(node.target).startswith("aten.conv")
        fuses = self.roles[reader] is Role.CLAMP or (
            self._is_affine(node) and self._is_affine(reader)
        )
        return fuses and reader not in self.unobserved

    def _is_affine(self, node: Node) -> bool:
        """It scales or shifts by a constant."""
        if node.target not in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor):
            return False
        varying = [x for x in node.args if isinstance(x, Node) and x not in self.editor.constants]
        return varying == [node.args[0]] and node not in self.precision.masking

    def _new_range(self, node: Node, spec: QuantizationSpec, may_widen: bool) -> _Range:
        if may_widen and node in self.precision.wide and spec.dtype is not torch.int16:
            spec = configs.sixteen_bits(self.editor.trainable)
        masking = self.precision.masking.get(node)
        return _Range(spec, Watch(_name(node), masking, speculative=SPECULATIVE in node.meta))

    def _read(self, x: Node, reader: Node, spec: QuantizationSpec, strict: bool) -> _Range | None:
        """The range with which a reader sees a tensor. A strict reader needs its own type."""
        have = self.results.get(x)
        if x in self.unobserved and have is None:
            return None
        widened = have is not None and have.spec.dtype is torch.int16 and not strict
        if have is not None and (widened or _alike(have.spec, spec)):
            if x not in self.unobserved:
                self.edges[x, reader] = have
            return have
        fresh = self._new_range(x, spec, may_widen=not strict and have is None)
        self.edges[x, reader] = self.conversions.setdefault((x, fresh.spec.dtype), fresh)
        return self.edges[x, reader]

    def _plan(self, node: Node, role: Role) -> None:
        config, rule = node.meta[CONFIG], rule_of(node.target)
        strict = rule is not None and bool(rule.weights(node))
        seen = [
            self._read(x, node, config.input_activation, strict)
            for x in self.precision.operands(node)
        ]
        if TENSOR_FORMS.get(node.target, node.target) in COMPARISONS:  # type: ignore[call-overload]
            for each in filter(None, seen):
                each.note(compared=True)
        if node.target in SOFTMAX:
            for each in filter(None, seen):
                each.note(logits=True)
        if not is_float(node):
            return
        if role is Role.DATA_MOVEMENT and seen:
            if seen[0] is not None:
                self.results[node] = seen[0]
        elif node not in self.unobserved:
            self.results[node] = result = self._new_range(node, config.output_activation, True)
            if role is Role.DATA_MOVEMENT:
                result.holding(self.editor.value(node.all_input_nodes[0]))
            if (key := node.meta.get(HINT, Hint()).shared) is not None:
                result.share_with(self.shared.setdefault(key, result))

    def _plan_state(self, write: Node) -> None:
        """A buffer is read on the grid that it is written on, so it can be stored quantized."""
        buffer, value = write.all_input_nodes
        if buffer.op == "get_attr" and value in self.results:
            self.results[value].holding(self.editor.attribute(buffer))
            for (x, _), reading in self.conversions.items():
                if x is buffer:
                    reading.share_with(self.results[value])

    def _weight_specs(self, node: Node) -> dict[Node, QuantizationSpec]:
        rule, spec = rule_of(node.target), node.meta[CONFIG].weight
        # A loop's body cannot hold tensors of scales, so its weights are quantized when lowered.
        if rule is None or spec is None or not is_float(node) or self.is_loop:
            return {}
        given = arguments(node)
        weights = {given[at]: axis for at, axis in rule.weights(node).items()}
        return {
            w: configs.weight_along(spec, axis)
            for w, axis in weights.items()
            if w in self.editor.constants
        }

    def _carried(self) -> list[tuple[Node, Node]]:
        """What a loop's body takes and gives. In 16 bits on one grid, errors do not pile up."""
        graph = self.editor.graph
        if not self.is_loop:
            return []
        results = tree_leaves(graph.output_node().args)
        pairs = zip(graph.find_nodes(op="placeholder"), results, strict=False)
        return [(before, after) for before, after in pairs if is_float(before)]

    def run(self) -> None:
        graph = self.editor.graph
        for node in graph.find_nodes(op="placeholder") if self.io else ():
            if is_float(node) and self.io and self.io.input_activation:
                self.results[node] = self._new_range(node, self.io.input_activation, False)
        carried = self._carried()
        for before, after in carried:
            self.results[before] = self._new_range(before, configs.sixteen_bits(False), False)
            while after in self.roles and after not in self.precision.wide:
                self.precision.wide.add(after)
                after = (
                    after.all_input_nodes[0] if self.roles[after] is Role.DATA_MOVEMENT else after
                )
        for node, role in self.roles.items():
            self._plan(node, role)
        for before, after in carried:
            if after in self.results:
                self.results[after].share_with(self.results[before])
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            self._plan_state(node)
        if self.io and self.io.output_activation:
            for x in self.precision.operands(graph.output_node()):
                self._read(x, graph.output_node(), self.io.output_activation, strict=True)

        for node in graph.nodes:
            inputs = {
                x: self.edges[x, node].spec_at((x, node))
                for x in node.all_input_nodes
                if (x, node) in self.edges
            }
            observed = node in self.results and node not in self.unobserved
            output = self.results[node].spec_at(node) if observed else None
            if node in self.roles:
                inputs |= self._weight_specs(node)
                if nodes.is_conversion(node) and dtype_of(node) is torch.int32:
                    guard = Int32Guard.with_args(watch=Watch(_name(x := node.all_input_nodes[0])))
                    inputs[x] = QuantizationSpec(torch.float32, guard)
            if node in self.roles or inputs or output:
                node.meta[ANNOTATION] = QuantizationAnnotation(
                    inputs, output, False, _annotated=True
                )


def annotate(editor: Editor, io: QuantizationConfig | None) -> None:
    _Annotator(editor, io).run()
