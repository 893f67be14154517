"""Recognises a root-mean-square normalisation, however it is spelled.

A spelled-out LayerNorm is one too, applied to ``x - mean``.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from torch_ethosu.passes.fx.nodes import Constants, arguments, aten, example, operator_of

_MUL, _DIV = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_POWERS = {aten.rsqrt.default: -0.5, aten.sqrt.default: 0.5, aten.reciprocal.default: -1.0}
_UNCHANGED = (aten.expand.default, aten.expand_as.default, aten.clone.default, aten.alias.default)
# A floor this low on the root mean square is out of reach of quantized data.
_NEGLIGIBLE = 2e-8


@dataclass
class RootMeanSquare:
    """``factor * (mean(x**2, axes) + eps) ** power``, and the nodes that compute it."""

    x: Node
    axes: list[int]
    factor: float = 1.0
    power: float = 1.0
    eps: float = 0.0
    nodes: list[Node] = field(default_factory=list)
    #: In place of ``eps``: a lower limit for the root mean square, or a number added to it.
    floor: float = 0.0
    outer_eps: float = 0.0

    @property
    def is_plain(self) -> bool:
        return not (self.floor or self.outer_eps)

    def guarded(self, number: float, adds: bool) -> RootMeanSquare | None:
        """Adds a number to the whole expression or makes it its floor, in place, if that fits."""
        eps = (number / self.factor) ** (1 / self.power)
        if not self.is_plain:
            return None
        if (adds and self.power == 1) or eps <= _NEGLIGIBLE**2:
            self.eps += eps
        elif self.eps > _NEGLIGIBLE**2 or (adds and self.power != 0.5):
            return None
        elif adds:
            self.outer_eps = math.sqrt(eps)
        else:
            self.floor = math.sqrt(eps)
        return self

    def raised(self, power: float) -> RootMeanSquare:
        """Raises the whole expression to a power, in place."""
        self.factor, self.power = self.factor**power, self.power * power
        return self


class _Matcher:
    def __init__(self, constants: Constants) -> None:
        self.constants = constants

    def number(self, item: Any) -> float | None:
        """Returns the value of a number or a one-element constant, and otherwise None."""
        if isinstance(item, Node):
            if operator_of(item) is aten._to_copy.default:
                return self.number(item.args[0])
            tensor = self.constants(item)
            return float(tensor) if tensor is not None and tensor.numel() == 1 else None
        return float(item) if isinstance(item, int | float) else None

    def squared(self, node: Node) -> Node | None:
        """Returns ``x`` if the node computes ``x**2``."""
        op = operator_of(node)
        if op is aten.square.default or (op is aten.pow.Tensor_Scalar and node.args[1] == 2):
            return node.all_input_nodes[0]
        return node.all_input_nodes[0] if op in _MUL and node.args[0] is node.args[1] else None

    def reduction(self, node: Node) -> RootMeanSquare | None:
        """Matches a sum or mean of squares, or an L2 norm, that keeps its axes."""
        op = operator_of(node)
        if op is aten.linalg_vector_norm.default:
            x, order, dims, keepdim = arguments(node)
            x, inner = x if order == 2 else None, []
        elif op in (aten.mean.dim, aten.sum.dim_IntList):
            squares, dims, keepdim = arguments(node)
            x, inner = self.squared(squares), [squares]
        else:
            return None
        if x is None or not keepdim or not (shape := example(x).shape):
            return None
        axes = sorted(dim % len(shape) for dim in dims or range(len(shape)))
        factor = 1 if op is aten.mean.dim else math.prod(shape[axis] for axis in axes)
        found = RootMeanSquare(x, axes, factor, nodes=[*inner, node])
        return found if inner else found.raised(0.5)

    def statistic(self, node: Any, depth: int = 8) -> RootMeanSquare | None:
        """Matches a reduction that is followed by up to ``depth`` powers, factors and epsilons."""
        if not isinstance(node, Node) or not node.args or not depth:
            return None
        if found := self.reduction(node):
            return found
        op, (first, *rest) = operator_of(node), node.args
        if op in (*_MUL, aten.add.Tensor) and self.number(first) is not None:
            first, rest = rest[0], [first]
        number = self.number(rest[0]) if rest else None
        if not (found := self.statistic(first, depth - 1)):
            return None
        found.nodes.append(node)
        if op in _UNCHANGED:
            return found
        if op in _POWERS:
            return found.raised(_POWERS[op])
        if number is None or node.kwargs or any(extra is not None for extra in rest[1:]):
            return None
        if op is aten.pow.Tensor_Scalar:
            return found.raised(number)
        if op in _MUL + _DIV and number > 0:
            found.factor *= number if op in _MUL else 1 / number
            return found
        adds = op in (aten.add.Tensor, aten.add.Scalar)
        if (adds or op in (aten.clamp_min.default, aten.clamp.default)) and found.power > 0:
            return found.guarded(number, adds) if number >= 0 else None
        return None


def match_normalisation(node: Node, constants: Constants) -> RootMeanSquare | None:
    """Returns the match if ``node`` is ``factor * x / sqrt(mean(x**2, axes) + eps)``.

    A match that is not ``is_plain`` differs from that where ``x`` is near zero.
    """
    op = operator_of(node)
    if op not in (aten.mul.Tensor, aten.div.Tensor):
        return None
    left, right = node.args[:2]
    orders = [(left, right), (right, left)] if op in _MUL else [(left, right)]
    for x, statistic in orders:
        found = _Matcher(constants).statistic(statistic)
        if found and op in _DIV:
            found.raised(-1)
        if (
            found
            and found.x is x
            and found.power == -0.5
            and example(node).shape == example(x).shape
        ):
            return found
    return None
