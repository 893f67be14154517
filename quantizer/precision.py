"""Finds the tensors that need more than their config gives: 16 bits, or exact whole numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import aten, dtype_of, is_float
from torch_ethosu.passes.legalize.calls import TENSOR_FORMS
from torch_ethosu.passes.legalize.registry import HINT, Role, rule_of
from torch_ethosu.quantizer.usage import SCORE_MARGIN

SOFTMAX = (aten._softmax.default, aten._log_softmax.default)
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)
_PERIODIC = (aten.sin.default, aten.cos.default)
_ELEMENTWISE = (Role.DATA_MOVEMENT, Role.POINTWISE, Role.CLAMP)
_GATHERING = (
    aten.cat.default,
    aten.slice_scatter.default,
    aten.constant_pad_nd.default,
    aten.sum.dim_IntList,
    aten.cumsum.default,
)
_ORDERINGS = (aten.lt.Tensor, aten.le.Tensor, aten.gt.Tensor, aten.ge.Tensor)
_TESTS_OF_ZERO = (aten.sign.default, aten.logical_not.default, aten.any.default, aten.any.dim)
_STAIRCASES = (
    *(aten.floor.default, aten.ceil.default, aten.trunc.default, aten.round.default),
    *(aten.remainder.Tensor, aten.fmod.Tensor, aten.div.Tensor_mode, aten.frac.default),
)


def role_if_selected(node: Node) -> Role | None:
    """Returns the role of a node that is selected for quantization and has a rule, else None."""
    rule = rule_of(node.target) if is_selected(node) else None
    return rule.role_of(node) if rule else None


def _is_data_movement(node: Node) -> bool:
    return role_if_selected(node) is Role.DATA_MOVEMENT


def _tensor_form(node: Node) -> object:
    return TENSOR_FORMS.get(node.target, node.target)  # type: ignore[call-overload]


def is_ordering(node: Node) -> bool:
    """Returns whether the node is one of ``<``, ``<=``, ``>`` and ``>=``."""
    return _tensor_form(node) in _ORDERINGS


def _is_test_of_zero(node: Node) -> bool:
    casts_to_bool = node.target is aten._to_copy.default and dtype_of(node) is torch.bool
    is_equality = _tensor_form(node) in (aten.eq.Tensor, aten.ne.Tensor)
    return (
        casts_to_bool or (is_equality and bool(node.args[1] == 0)) or node.target in _TESTS_OF_ZERO
    )


def _compares(node: Node) -> bool:
    return is_ordering(node) or _is_test_of_zero(node)


def _tells_neighbours_apart(node: Node) -> bool:
    """Returns whether the node rounds, casts to an integer, or tests for a number but zero."""
    is_cast = node.target is aten._to_copy.default and not is_float(node)
    jumps = is_cast or _tensor_form(node) in (*_STAIRCASES, aten.eq.Tensor, aten.ne.Tensor)
    return jumps and not _is_test_of_zero(node)


def _calls_of(nodes: list[Node], operators: tuple[object, ...]) -> list[Node]:
    return [node for node in nodes if node.target in operators and role_if_selected(node)]


class PrecisionAnalysis:
    """Finds, in one graph, the tensors that need int16 and those that must stay exact."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        nodes = [node for node in editor.graph.nodes if node not in editor.constants]

        self.combined_scores = {
            x for node in _calls_of(nodes, SOFTMAX) for x in self._combined_scores(node)
        }
        selected = list(filter(role_if_selected, nodes))
        #: The tensors that lead to a rounding or an equality, and those that lead to any jump.
        self.must_be_exact = self._leading_to(filter(_tells_neighbours_apart, selected))
        self.compared = self.must_be_exact | self._leading_to(filter(_compares, selected))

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
        self.needs_int16.update(self.combined_scores)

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

    def _keeps_scores(self, node: Node) -> bool:
        """Returns whether the node only moves, scales, sums or selects scores."""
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
            path = self._upstream(self.operands(node), self._keeps_scores)
            if any(x.target in _SCALINGS for x in path):
                found += [x for x in path if x.target is aten.bmm.default and len(x.users) == 1]
        return found

    def _combines(self, node: Node) -> bool:
        """Returns whether the node selects among scores, or adds a tensor or a wide constant."""
        if node.target not in (*_SUMS, aten.where.self) or not role_if_selected(node):
            return False
        constants = [self.editor.value(x) for x in node.all_input_nodes if is_float(x)]
        if any(value is not None and value.abs().max() > SCORE_MARGIN for value in constants):
            return True
        return len(self.operands(node)) > 1

    def _combined_scores(self, softmax: Node) -> set[Node]:
        """Returns a softmax's input and its terms, if it has several: their roundings add up."""
        scores = self.operands(softmax)
        if not any(map(self._combines, self._upstream(scores, self._moves_or_scales))):
            return set()
        terms = self._upstream(
            scores, lambda x: role_if_selected(x) in _ELEMENTWISE and self._keeps_scores(x)
        )
        return self._upstream(scores, _is_data_movement) | {
            node
            for node in terms
            if role_if_selected(node) in (None, *_ELEMENTWISE) or node.target is aten.cat.default
        }

    def _leading_to(self, readers: Iterable[Node]) -> set[Node]:
        """Returns the tensors whose whole numbers can reach these readers as whole numbers."""

        def keeps_whole(node: Node) -> bool:
            return role_if_selected(node) in _ELEMENTWISE or node.target in _GATHERING

        return self._upstream([x for node in readers for x in self.operands(node)], keeps_whole)
