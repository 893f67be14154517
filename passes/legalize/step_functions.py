"""Finds the float results that a step function reads, such as ``floor`` or a comparison."""

from __future__ import annotations

from torch.fx import Node

from torch_ethosu._support.compat import OpOverload, name_of
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.legalize.registry import Role, rule_of

_ROUNDINGS = {"floor", "ceil", "trunc", "round"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
#: A quotient that is one bit short of a whole number may still be so after these.
_KEEPING_WHOLE = {"add", "sub", "rsub", "mul", "neg", "abs", "clamp", "relu", "hardtanh"}
_MAX_DISTANCE_TO_STEP = 6


def feeds_a_step(node: Node, distance: int = 0) -> bool:
    """Returns whether a result is rounded or compared, so that its last bit can matter."""
    for user in node.users:
        if not isinstance(op := nodes.operator_of(user), OpOverload):
            continue
        name, rule = name_of(op), rule_of(op, Profile.FP)
        is_integer_cast = name == "_to_copy" and not nodes.is_float(user)
        if name in _ROUNDINGS or is_integer_cast or name in _COMPARISONS:
            return True
        moves = rule is not None and rule.role is Role.DATA_MOVEMENT
        passes_on = (moves or name in _KEEPING_WHOLE) and distance < _MAX_DISTANCE_TO_STEP
        if passes_on and feeds_a_step(user, distance + 1):
            return True
    return False
