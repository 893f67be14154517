"""Lists the operators that are left on the CPU, and checks that ExecuTorch can run them."""

from __future__ import annotations

import functools

import torch
from torch.fx import Graph, Node

from torch_ethosu._support.compat import OpOverload, schema_of, unwrap_edge_operator
from torch_ethosu.passes.fx import nodes


@functools.cache
def _kernel_names() -> frozenset[str]:
    from executorch.runtime import Runtime

    return frozenset(Runtime.get().operator_registry.operator_names)


def has_cpu_kernel(node: Node) -> bool:
    """Returns false if ExecuTorch is known to have no CPU kernel for a call."""
    if not isinstance(unwrap_edge_operator(node.target), OpOverload):
        # The runtime itself runs cond and delegate calls, but not loops.
        return node.target is not torch.ops.higher_order.while_loop
    if not hasattr(node.target, "to_out_variant"):  # not yet decomposed, so it is too early to say
        return True
    try:
        schema = schema_of(node.target.to_out_variant())
    except RuntimeError:
        return False
    return f"{schema.name}.{schema.overload_name}" in _kernel_names()


def cpu_operators_in(graph: Graph) -> list[str]:
    """Returns the name of each operator outside the delegates, apart from boundary conversions."""
    operators = [nodes.operator_of(node) for node in graph.nodes if not nodes.is_conversion(node)]
    return [str(op) for op in operators if isinstance(op, OpOverload)]
