"""Finds the tensors that need more than their config gives: 16 bits, or room for masked values."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import aten, is_float
from torch_ethosu.passes.legalize.registry import HINT, Role, rule_of
from torch_ethosu.quantizer.observers import Masking

SOFTMAX = (aten._softmax.default, aten._log_softmax.default)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)
_MAXIMA = (aten.amax.default, aten.argmax.default, aten.max_pool2d.default)
_PERIODIC = (aten.sin.default, aten.cos.default)
_ELEMENTWISE = (Role.DATA_MOVEMENT, Role.POINTWISE, Role.CLAMP)
# A constant with a larger magnitude than this, added to scores or selected for them, is a mask.
_MASK_THRESHOLD = 30.0


def role_if_selected(node: Node) -> Role | None:
    """Returns the role of a node that is selected for quantization and has a rule, else None."""
    rule = rule_of(node.target) if is_selected(node) else None
    return rule.role_of(node) if rule else None


def _is_data_movement(node: Node) -> bool:
    return role_if_selected(node) is Role.DATA_MOVEMENT


def _calls_of(nodes: list[Node], operators: tuple[object, ...]) -> list[Node]:
    return [node for node in nodes if node.target in operators and role_if_selected(node)]


class PrecisionAnalysis:
    """Finds, in one graph, the tensors that need int16 and those that take part in masking."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        nodes = [node for node in editor.graph.nodes if node not in editor.constants]

        self.masking: dict[Node, Masking] = {}
        for node in _calls_of(nodes, SOFTMAX + _MAXIMA):
            self._find_masks(node)

        sensitive = [
            *self._norm_inputs(nodes),
            *self._accumulated_state(),
            *self._position_angles(nodes),
            *self._unscaled_scores(nodes),
        ]
        hinted = [node for node in nodes if HINT in node.meta and node.meta[HINT].wide]
        # Going back through sums takes in the whole residual stream before a norm.
        found = self._upstream(sensitive, self._is_linear)
        found |= self._upstream(hinted, _is_data_movement)
        self.needs_int16 = {node for node in found if not self.gathers_constant(node)}
        self.needs_int16.update(self.masking)

    def operands(self, node: Node) -> list[Node]:
        """Returns the node's float operands that are not constant."""
        return [x for x in node.all_input_nodes if is_float(x) and x not in self.editor.constants]

    def gathers_constant(self, node: Node) -> bool:
        """Returns whether the node is like an embedding, whose table int16 would double in size."""
        return _is_data_movement(node) and node.args[0] in self.editor.constants

    def _upstream(self, starts: Iterable[Node], through: Callable[[Node], bool]) -> set[Node]:
        """Returns these nodes and their producers, going on only past those ``through`` accepts."""
        found, pending = set(), list(starts)
        while pending:
            node = pending.pop()
            if node not in found:
                found.add(node)
                if through(node):
                    pending += self.operands(node)
        return found

    def _moves_or_scales(self, node: Node) -> bool:
        scales = node.target in _SCALINGS and len(self.operands(node)) == 1
        return scales or _is_data_movement(node)

    def _is_linear(self, node: Node) -> bool:
        """Returns whether the node only moves, scales, sums or concatenates its operands."""
        if role_if_selected(node) is None:
            return False
        return self._moves_or_scales(node) or node.target in (*_SUMS, aten.cat.default)

    def _may_pass_mask(self, node: Node) -> bool:
        """Returns whether a masked value in an operand may still be one in the node's result."""
        combines = node.target in (*_SUMS, aten.where.self, aten.minimum.default)
        return combines or self._moves_or_scales(node)

    def _norm_inputs(self, nodes: list[Node]) -> list[Node]:
        norms = [node for node in nodes if role_if_selected(node) is Role.NORM]
        return [x for norm in norms for x in self.operands(norm)]

    def _accumulated_state(self) -> list[Node]:
        """Returns the sums that are written to state, where rounding errors would add up."""
        values = map(state.value_of, state.writes(self.editor.graph))
        return [x for x in self._upstream(values, _is_data_movement) if x.target in _SUMS]

    def _position_angles(self, nodes: list[Node]) -> list[Node]:
        """Returns the tensors that only sine and cosine read. Such angles span many periods."""
        found = []
        for node in _calls_of(nodes, _PERIODIC):
            path = self._upstream(self.operands(node), self._moves_or_scales)
            readers = {user for x in path for user in x.users if user.op == "call_function"}
            if all(reader.target in _PERIODIC for reader in readers - path):
                found += self.operands(node)
        return found

    def _unscaled_scores(self, nodes: list[Node]) -> list[Node]:
        """Returns the matrix products that are scaled on their way into a softmax.

        The NPU scales such a product before it rounds it, so its own qparams should lose nothing.
        """
        found = []
        for node in _calls_of(nodes, SOFTMAX):
            path = self._upstream(self.operands(node), self._may_pass_mask)
            if any(x.target in _SCALINGS for x in path):
                found += [x for x in path if x.target is aten.bmm.default and len(x.users) == 1]
        return found

    def _applies_mask(self, node: Node, any_operand_may_mask: bool) -> bool:
        """Returns whether the node is a sum or a ``where`` that may bring in masked values.

        Before a softmax, any second operand may be a mask. Elsewhere a large constant must show it.
        """
        if node.target not in (*_SUMS, aten.where.self) or not role_if_selected(node):
            return False
        constants = [self.editor.value(x) for x in node.all_input_nodes if is_float(x)]
        if any(value is not None and value.abs().max() > _MASK_THRESHOLD for value in constants):
            return True
        operands = self.operands(node)
        if any_operand_may_mask and len(operands) > 1:
            return True
        producers = self._upstream(operands, self._moves_or_scales)
        return any(self._applies_mask(x, False) for x in producers if x.target is aten.where.self)

    def _find_masks(self, reader: Node) -> None:
        """Marks the masked scores that a softmax or maximum reads, and the tensors behind them."""
        scores = self.operands(reader)
        candidates = self._upstream(scores, self._moves_or_scales)
        if not any(self._applies_mask(node, reader.target in SOFTMAX) for node in candidates):
            return
        producers = self._upstream(
            scores, lambda x: role_if_selected(x) in _ELEMENTWISE and self._may_pass_mask(x)
        )
        for node in producers:
            if role_if_selected(node) in (None, *_ELEMENTWISE) or node.target is aten.cat.default:
                self.masking[node] = "mask"
        for node in self._upstream(scores, _is_data_movement):
            self.masking[node] = "scores"
