"""Gives more bits to tensors whose quiet parts matter as much as their loud ones.

A root or a logarithm magnifies small values, and a spectrum spans 60 dB or more. So:

- a sum of squares that feeds one is not quantized, and has 32 bits on the NPU (``powers.py``);
- a logarithm's other operands, and the tensors that are squared, have 16 bits;
- so have complex tensors, and the signal processing between the model's input and any of these.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_selected
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.nodes import arguments, aten, is_float
from torch_ethosu.passes.legalize.powers import WEIGHTED_SUMS
from torch_ethosu.passes.legalize.registry import HINT, Hint, Role, role_of, rule_of
from torch_ethosu.quantizer.config import QuantizationConfig, int16_activation

_ROOTS = (aten.sqrt.default, aten.rsqrt.default)
_LOGARITHMS = (aten.log.default, aten.log2.default, aten.log10.default, aten.log1p.default)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.mean.default)
_VIEWS = (
    *(aten.reshape.default, aten.permute.default, aten.expand.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims),
    *(aten.slice.Tensor, aten.select.int),
)
_LINEAR = (aten.add.Tensor, aten.sub.Tensor, aten.cat.default, *_SCALINGS)


def _compresses(node: Node) -> bool:
    """Returns whether the node is a root, a logarithm, or a power with an exponent below one."""
    if node.target is aten.pow.Tensor_Scalar:
        return bool(0 < arguments(node)[1] < 1)
    return node.target in _ROOTS + _LOGARITHMS


def _is_square(node: Node) -> bool:
    if node.target is aten.pow.Tensor_Scalar:
        return bool(node.args[1] == 2)
    if node.target is aten.mul.Tensor:
        return node.args[0] is node.args[1]
    return node.target is aten.square.default


def _keeps_levels(node: Node) -> bool:
    """Returns whether a unary operator gives small values for small ones, or only guards them."""
    return node.target in (*_LINEAR, aten.abs.default) or role_of(node) is Role.CLAMP


def _has_weights(node: Node) -> bool:
    rule = rule_of(node.target)
    return rule is not None and bool(rule.weights(node))


class _Analysis:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.calls = [n for n in editor.graph.nodes if is_selected(n) and n not in editor.constants]
        #: The operators that can compute a non-negative result in 32 bits.
        self.powers: set[Node] = set()
        for node in self.calls:
            if is_float(node) and self._can_be_power(node):
                self.powers.add(node)
        #: The nodes that only filter the model's inputs and state, with no weights.
        self.signals: set[Node] = set()
        for node in editor.graph.nodes:
            operands = self.operands(node)
            filters = self._is_linear(node) and self.signals.issuperset(operands)
            if node.op in ("placeholder", "get_attr") or filters:
                self.signals.add(node)

    def operands(self, node: Node) -> list[Node]:
        """Returns the node's float operands that are not constant."""
        return [x for x in node.all_input_nodes if is_float(x) and x not in self.editor.constants]

    def _constants(self, node: Node) -> list[Any]:
        """Returns the numbers and constants among the first two arguments. None is not known."""
        fixed = [x for x in node.args[:2] if not isinstance(x, Node) or x in self.editor.constants]
        return [self.editor.value(x) if isinstance(x, Node) else x for x in fixed]

    def _is_linear(self, node: Node) -> bool:
        return is_selected(node) and (node.target in _LINEAR or role_of(node) is Role.DATA_MOVEMENT)

    def _is_magnitude(self, node: Node) -> bool:
        while node.target in _VIEWS:
            node = node.all_input_nodes[0]
        return node.target in (aten.sqrt.default, aten.abs.default)

    def _can_be_power(self, node: Node) -> bool:
        operands = self.operands(node)
        if _is_square(node):
            return bool(operands)
        of_powers = bool(operands) and self.powers.issuperset(operands)
        if node.target in WEIGHTED_SUMS and len(operands) == 1:
            (weights,) = self._constants(node) or [None]
            has_bias = any(arguments(node)[2:])
            is_filter_bank = weights is not None and bool((weights >= 0).all()) and not has_bias
            return is_filter_bank and (of_powers or self._is_magnitude(operands[0]))
        if not of_powers or node.kwargs:
            return False
        if node.target is aten.add.Tensor:
            return not self._constants(node)
        if node.target in _SCALINGS:
            factor = node.args[1]
            return isinstance(factor, int | float) and factor > 0
        return node.target in _REDUCTIONS + _VIEWS

    def unary_chain(self, end: Node) -> list[Node]:
        """Returns a root or logarithm, after the clamps and offsets that guard it."""
        chain = [end]
        while len(operands := self.operands(chain[0])) == 1:
            (x,) = operands
            constants = [c for c in x.all_input_nodes if c in self.editor.constants]
            is_unary = (
                is_selected(x)
                and role_of(x) in (Role.POINTWISE, Role.CLAMP)
                and len(self.operands(x)) == 1
                and all(nodes.example(c).numel() == 1 for c in constants)
            )
            if x in self.powers or len(x.users) > 1 or not is_unary or _compresses(x):
                break
            chain.insert(0, x)
        return chain

    def power_path(self, readers: set[Node]) -> set[Node]:
        """Returns the powers that only these readers and each other read, back to the squares."""
        path, candidates = set[Node](), [n for n in self.calls if n in self.powers]
        while True:
            for node in reversed(candidates):
                if all(u in readers or (u in path and not _is_square(u)) for u in node.users):
                    path.add(node)
            # A power that something else reads has a quantize node, and no longer 32 bits.
            broken = set()
            for node in candidates:
                starts = _is_square(node) or node.target in WEIGHTED_SUMS
                if node in path and not starts and not path.issuperset(self.operands(node)):
                    broken.add(node)
            if not broken:
                return self._with_sums(path)
            path, candidates = set(), [node for node in candidates if node not in broken]

    def _with_sums(self, path: set[Node]) -> set[Node]:
        """Leaves out the squares that are never summed: one lookup table computes those chains."""
        ordered, kept = sorted(path), set[Node]()
        for node in ordered:
            sums = node.target in (aten.add.Tensor, *_REDUCTIONS, *WEIGHTED_SUMS)
            if sums or not kept.isdisjoint(self.operands(node)):
                kept.add(node)
        for node in reversed(ordered):
            if not kept.isdisjoint(node.users):
                kept.add(node)
        return kept

    def front_end(self, readers: Iterable[Node]) -> set[Node]:
        """Returns the signal processing that leads from the model's inputs to these readers.

        It may hold one layer with weights, which is how a Fourier transform is often written.
        """
        written = {
            state.destination_of(w): state.value_of(w) for w in state.writes(self.editor.graph)
        }
        found, waiting = set[Node](), [x for node in readers for x in self.operands(node)]
        while waiting:
            if (node := waiting.pop()) in found:
                continue
            operands = self.operands(node)
            reads_signals = is_selected(node) and self.signals.issuperset(operands)
            if node in self.signals or role_of(node) is Role.DATA_MOVEMENT:
                found.add(node)
                waiting += [written[node]] if node in written else operands
            elif reads_signals and _has_weights(node):
                found.add(node)
                waiting += operands
        return set(filter(is_selected, found))


def widen_dynamic_range(editor: Editor) -> None:
    """Marks the 32-bit operators of a canonicalized graph, and gives others a 16-bit config."""
    analysis = _Analysis(editor)
    ends = [node for node in analysis.calls if is_float(node) and _compresses(node)]
    chains = [analysis.unary_chain(node) for node in ends]
    path = analysis.power_path({chain[0] for chain in chains})
    wide = path | {node for node in analysis.calls if nodes.required_bits(node)}
    for chain in chains:
        if path.issuperset(analysis.operands(chain[0])):
            wide.update(chain)
    wide |= analysis.front_end(wide)
    # Any other operand of these keeps the 8-bit input of its own operator.
    readers = wide | {chain[0] for chain in chains if all(map(_keeps_levels, chain[:-1]))}
    for x in {x for node in readers for x in analysis.operands(node)} - wide:
        x.meta[HINT] = x.meta.get(HINT, Hint())._replace(wide=True)
    configs: dict[int, QuantizationConfig] = {}  # by identity, as only equal ones fuse
    for node in wide:
        config = node.meta[CONFIG]
        if id(config) not in configs:
            configs[id(config)] = _with_16_bits(config, editor.is_qat)
        node.meta[CONFIG] = configs[id(config)]
    for node in path:
        nodes.require_bits(node, 32)


def _with_16_bits(config: QuantizationConfig, is_qat: bool) -> QuantizationConfig:
    specs = (config.input_activation, config.output_activation)
    if all(spec is not None and spec.dtype.itemsize == 2 for spec in specs):
        return config
    spec = int16_activation(is_qat)
    return QuantizationConfig(spec, spec, config.weight)
