"""Observes an input symmetrically if ``fast_matmul`` is likely to run it as weights.

The backend gives such an operand symmetric qparams where it is produced. An input has no producer
on the NPU, so it would be rounded twice.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch.fx import Graph, Node
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from torch_ethosu.passes.fx.nodes import aten, example
from torch_ethosu.passes.legalize.registry import Role
from torch_ethosu.quantizer.annotate import ANNOTATION
from torch_ethosu.quantizer.precision import role_if_selected

#: With fewer rows, a product is faster as a MATMUL.
_FEWEST_ROWS = 8


def _source(x: Node) -> Node:
    """Returns the node whose values data movement passes on to ``x``."""
    while x.op == "call_function" and role_if_selected(x) is Role.DATA_MOVEMENT:
        x = x.all_input_nodes[0]
    return x


def observe_symmetrically(graph: Graph) -> None:
    """Changes the annotations of the inputs that are second operands of matrix products.

    An input that the user gave a config of its own keeps that.
    """
    for product in graph.nodes:
        if product.target not in (aten.bmm.default, aten.mm.default):
            continue
        source = _source(product.args[1])
        if source.op != "placeholder" or example(product).shape[-2] < _FEWEST_ROWS:
            continue
        for reader in source.users:
            specs = reader.meta[ANNOTATION].input_qspec_map if ANNOTATION in reader.meta else {}
            spec = specs.get(source)
            if isinstance(spec, QuantizationSpec) and spec.dtype is torch.int8:
                specs[source] = replace(spec, qscheme=torch.per_tensor_symmetric)
