"""Whether ExecuTorch can run an operator that is left on the CPU."""

from __future__ import annotations

import functools

import torch
from torch.fx import Graph, Node

from torch_ethosu._support import compat
from torch_ethosu._support.compat import OpOverload
from torch_ethosu.passes.fx import nodes


@functools.cache
def _kernel_names() -> frozenset[str]:
    from executorch.runtime import Runtime

    return frozenset(Runtime.get().operator_registry.operator_names)


def has_cpu_kernel(node: Node) -> bool:
    op = node.target if isinstance(node.target, OpOverload) else getattr(node.target, "_op", None)
    if not isinstance(op, OpOverload):
        return node.target is not torch.ops.higher_order.while_loop  # cond, or another delegate
    if not hasattr(node.target, "to_out_variant"):  # not yet decomposed, so it is too early to say
        return True
    try:
        schema = node.target.to_out_variant()._schema
    except RuntimeError:
        return False
    return f"{schema.name}.{schema.overload_name}" in _kernel_names()


def cpu_operators_in(graph: Graph) -> list[str]:
    """Returns the name of each operator outside the delegates, apart from boundary conversions."""
    operators = [nodes.operator_of(node) for node in graph.nodes if not nodes.is_conversion(node)]
    return [str(op) for op in operators if isinstance(op, compat.OpOverload)]
