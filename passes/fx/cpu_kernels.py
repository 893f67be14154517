"""Lists the operators that are left on the CPU, and checks that ExecuTorch can run them."""

from __future__ import annotations

import enum
import functools
import importlib.metadata
import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ethosu._support.compat import OpOverload, out_variant_of, unwrap_edge_operator
from torch_ethosu.passes.fx import nodes

#: ExecuTorch's lists of the kernels that any build can have, in its package.
_DEVICE_KERNEL_LISTS = ("kernels/portable/functions.yaml", "kernels/quantized/quantized.yaml")
#: The starts of the names of the operators that the runtime's core implements.
_IN_THE_CORE = ("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense")


class Kernel(enum.Enum):
    """Where ExecuTorch has a CPU kernel for an operator."""

    DEVICE = enum.auto()  # in a Cortex-M build, and on the host
    HOST_ONLY = enum.auto()  # the program runs on the emulator, and does not load on a board
    NONE = enum.auto()


@functools.cache
def _device_kernels() -> frozenset[str]:
    package = importlib.metadata.distribution("executorch")
    names = []
    for name in _DEVICE_KERNEL_LISTS:
        text = Path(str(package.locate_file(f"executorch/{name}"))).read_text(encoding="utf-8")
        # An entry is "- op: add.out", or "- func: namespace::add.out(Tensor self, ...".
        names += re.findall(r"^- (?:op|func): *([\w:.]+)", text, re.MULTILINE)
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)


@functools.cache
def _host_kernels() -> frozenset[str]:
    from executorch.runtime import Runtime

    return frozenset(Runtime.get().operator_registry.operator_names)


def kernel_named(name: str) -> Kernel:
    """Returns where there is a kernel for an out variant, such as ``aten::add.out``."""
    if name in _device_kernels() or name.startswith(_IN_THE_CORE):
        return Kernel.DEVICE
    return Kernel.HOST_ONLY if name in _host_kernels() else Kernel.NONE


def operator_kernel(op: Any) -> Kernel:
    """Returns where there is a kernel for an ATen or edge operator, taken as it is."""
    schema = out_variant_of(op)
    return kernel_named(f"{schema.name}.{schema.overload_name}") if schema else Kernel.NONE


def cpu_kernel(node: Node) -> Kernel:
    """Returns where there is a kernel for a call.

    Only an edge operator can be judged. One that ExecuTorch may yet decompose counts as ``DEVICE``.
    """
    if not isinstance(unwrap_edge_operator(node.target), OpOverload):
        # The runtime itself runs cond and delegate calls, but not loops.
        return Kernel.NONE if node.target is torch.ops.higher_order.while_loop else Kernel.DEVICE
    return operator_kernel(node.target) if hasattr(node.target, "to_out_variant") else Kernel.DEVICE


def cpu_operators_in(graph: Graph) -> list[str]:
    """Returns the name of each operator outside the delegates, apart from boundary conversions."""
    operators = [nodes.operator_of(node) for node in graph.nodes if not nodes.is_conversion(node)]
    return [str(op) for op in operators if isinstance(op, OpOverload)]
