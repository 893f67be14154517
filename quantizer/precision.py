"""Finds the tensors that need more than the default: 16 bits, or room for a mask."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Literal

from torch.fx import Node

from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx.nodes import aten, is_float
from torch_ethosu.passes.legalize.registry import HINT, Hint, Role, rule_of

Masking = Literal["scores", "mask"]
_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)
SOFTMAX = (aten._softmax.default, aten._log_softmax.default)
_MAXIMA = (aten.amax.default, aten.argmax.default, aten.max_pool2d.default)
_PERIODIC = (aten.sin.default, aten.cos.default)
_ELEMENTWISE = (Role.DATA_MOVEMENT, Role.POINTWISE, Role.CLAMP)
_MASKS_FROM = -30.0


def role_of(node: Node) -> Role | None:
    """None unless the node is to be quantized and has a rule."""
    rule = rule_of(node.target) if is_selected(node) else None
    return rule.role_of(node) if rule else None


class Precision:
    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.masking: dict[Node, Masking] = {}
        nodes = [node for node in editor.graph.nodes if node not in editor.constants]
        for node in nodes:
            if role_of(node) and node.target in SOFTMAX + _MAXIMA:
                self._find_masks(node)
        # The residual stream: whatever is summed on the way into a norm, or back into a buffer.
        stream = [x for node in nodes if role_of(node) is Role.NORM for x in self.operands(node)]
        written = [node.all_input_nodes[1] for node in nodes if node.target is aten.copy_.default]
        stream += [x for x in self._upstream(written, self._moves) if x.target in _SUMS]
        stream += self._angles(nodes) + self._unscaled_scores(nodes)
        hinted = [node for node in nodes if node.meta.get(HINT, Hint()).wide]
        self.wide = self._upstream(stream, self._carries) | self._upstream(hinted, self._moves)
        self.wide = {node for node in self.wide if not self.looks_up(node)} | set(self.masking)

    def operands(self, node: Node) -> list[Node]:
        """The real tensors that it reads at run time."""
        return [x for x in node.all_input_nodes if is_float(x) and x not in self.editor.constants]

    def looks_up(self, node: Node) -> bool:
        """It picks from a constant table, which 16 bits would double in size."""
        return role_of(node) is Role.DATA_MOVEMENT and node.args[0] in self.editor.constants

    def _angles(self, nodes: list[Node]) -> list[Node]:
        """Those of a position embedding, which span many turns and serve nothing else."""
        found = []
        for node in (node for node in nodes if role_of(node) and node.target in _PERIODIC):
            way = self._upstream(self.operands(node), self._scales)
            others = {user for x in way for user in x.users if user.op == "call_function"} - way
            found += self.operands(node) if all(x.target in _PERIODIC for x in others) else []
        return found

    def _unscaled_scores(self, nodes: list[Node]) -> list[Node]:
        """The NPU scales a product before it rounds it, so its own grid should lose nothing."""
        found = []
        for node in (node for node in nodes if role_of(node) and node.target in SOFTMAX):
            way = self._upstream(self.operands(node), self._may_mask)
            scaled = any(x.target in _SCALINGS for x in way)
            found += [
                x for x in way if scaled and x.target is aten.bmm.default and len(x.users) == 1
            ]
        return found

    def _moves(self, node: Node) -> bool:
        return role_of(node) is Role.DATA_MOVEMENT

    def _scales(self, node: Node) -> bool:
        return self._moves(node) or (node.target in _SCALINGS and len(self.operands(node)) == 1)

    def _carries(self, node: Node) -> bool:
        return role_of(node) is not None and (
            self._scales(node) or node.target in (*_SUMS, aten.cat.default)
        )

    def _upstream(self, starts: Iterable[Node], through: Callable[[Node], bool]) -> set[Node]:
        found, waiting = set(), list(starts)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += self.operands(node) if through(node) else []
        return found

    def _applies_mask(self, node: Node, at_run_time: bool) -> bool:
        if node.target not in (*_SUMS, aten.where.self) or not role_of(node):
            return False
        constants = [self.editor.value(x) for x in node.all_input_nodes if is_float(x)]
        if any(value is not None and value.abs().max() > -_MASKS_FROM for value in constants):
            return True
        operands = self.operands(node)
        behind = self._upstream(operands, self._scales)
        return (at_run_time and len(operands) > 1) or any(
            self._applies_mask(x, False) for x in behind if x.target is aten.where.self
        )

    def _find_masks(self, reader: Node) -> None:
        scores = self.operands(reader)
        for node in self._upstream(scores, self._scales):
            if self._applies_mask(node, reader.target in SOFTMAX):
                behind = self._upstream(
                    scores, lambda n: role_of(n) in _ELEMENTWISE and self._may_mask(n)
                )
                makers = (
                    n
                    for n in behind
                    if role_of(n) in (None, *_ELEMENTWISE) or n.target is aten.cat.default
                )
                self.masking |= dict.fromkeys(makers, "mask")
                self.masking |= dict.fromkeys(self._upstream(scores, self._moves), "scores")

    def _may_mask(self, node: Node) -> bool:
        return self._scales(node) or node.target in (*_SUMS, aten.where.self, aten.minimum.default)
