"""Fuses a chain of pointwise calls on one tensor into one lookup table.

Before: ``s = sigmoid(x); y = mul(x, s)``. After: ``y = Lookup(x, lambda v: v * sigmoid(v))``.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from torch_ethosu._support.compat import tree_leaves, tree_map_only
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.ir import DType
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.calls import Call
from torch_ethosu.passes.legalize.registry import Rule
from torch_ethosu.passes.legalize.tensors import Const, Real
from torch_ethosu.passes.legalize.unary import Lookup, as_function


def as_lookup_table(call: Call, rule: Rule, operands: dict[Node, Any]) -> Lookup | None:
    """Returns the call as a lookup table, or None if it cannot or should not be one.

    It can be one if its run-time operands are all functions of the same 8- or 16-bit tensor, and
    its constants are scalars. ``operands`` has the tensor for each node that the call reads.
    """
    leaves = tree_leaves(tree_map_only(Node, operands.__getitem__, (call.args, call.kwargs)))
    constants = [x for x in leaves if isinstance(x, Const)]
    varying = [x for x in leaves if isinstance(x, Real) and not isinstance(x, Const)]
    chains = {node: as_function(x) for node, x in operands.items() if not isinstance(x, Const)}
    source, *others = [source for source, _ in chains.values()]
    if any(other is not source for other in others) or source.dtype is DType.INT32:
        return None
    if not all(x.is_scalar for x in constants):
        return None
    is_exact = not nodes.is_float(call.node) and source.dtype is DType.INT8
    if rule.lower and len(varying) == 1 and not is_exact and not rule.use_lookup_table(varying[0]):
        return None

    def function(values: torch.Tensor) -> torch.Tensor:
        def operand(item: Node | Const) -> torch.Tensor:
            if isinstance(item, Const):
                return item.tensor.reshape(())
            if item in chains:
                return chains[item][1](values).to(item.meta["val"].dtype)
            return operands[item].tensor.reshape(())

        positional, keywords = tree_map_only((Node, Const), operand, (call.args, call.kwargs))
        keywords = {k: v for k, v in keywords.items() if k not in ("device", "memory_format")}
        try:
            return call.op(*positional, **keywords).to(call.node.meta["val"].dtype)
        except RuntimeError as error:  # such as an integer division by zero
            raise Unsupported(
                Reason.ARGUMENTS, f"it cannot be evaluated over its input's range: {error}"
            ) from None

    return Lookup(source, function, tuple(call.node.meta["val"].shape))
