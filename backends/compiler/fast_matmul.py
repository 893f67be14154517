"""Chooses the products of two activations that run as convolutions. See docs/fast-matmul.md."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch_ethosu.backends.stream.compiled import build_stream
from torch_ethosu.backends.stream.cost import corrected_cycles
from torch_ethosu.backends.stream.packing import Matrices
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.passes.ir import DType, Graph, Value, build, ops
from torch_ethosu.passes.optimize.symmetric_operands import as_convolutions
from torch_ethosu.passes.vela_workarounds import apply_workarounds


class _Product(NamedTuple):
    """All that the cost of a product depends on."""

    batch: int
    rows: int
    depth: int
    columns: int
    by_column: bool
    dtype: DType

    def alone(self, as_convolution: bool) -> Graph:
        a = ops.INPUT(shape=(self.batch, self.rows, self.depth), dtype=DType.INT8)
        shape = (self.batch, self.depth, self.columns)
        if self.by_column:
            b = ops.INPUT(shape=(1, self.batch, self.columns, self.depth), dtype=DType.INT8)
            operand = build.reshape(ops.TRANSPOSE(b, perm=(0, 1, 3, 2), pinned=True), shape)
        else:
            operand = b = ops.INPUT(shape=shape, dtype=DType.INT8)
        total = ops.MATMUL(a, operand)
        graph = Graph((a, b), (build.rescale(total, self.dtype),))
        return as_convolutions(graph, [total]) if as_convolution else graph


def _products(graph: Graph) -> dict[Value, _Product]:
    """Returns the MATMULs that could run as convolutions."""
    found = {}
    for v, readers in graph.readers().items():
        if v.op is ops.MATMUL and v.inputs[0].dtype is DType.INT8:
            (a, b), reader = v.inputs, readers[0]
            batch, rows, depth = a.shape
            dtype = reader.dtype if reader and reader.op is ops.RESCALE else v.dtype
            found[v] = _Product(batch, rows, depth, b.shape[2], Matrices.of(b).by_column, dtype)
    return found


def _cycles(product: _Product, as_convolution: bool, config: VelaConfig) -> tuple[float, float]:
    """Returns the corrected and the reported cycles of a product that is compiled alone."""
    graph = apply_workarounds(product.alone(as_convolution), config.target)
    try:
        compiled = build_stream(graph, config)
    except VelaError:
        return math.inf, math.inf
    assert compiled.stream is not None
    return corrected_cycles(compiled.stream, config.target), compiled.cycles


def savings(graph: Graph, config: VelaConfig) -> dict[Value, int]:
    """Returns the MATMULs that are faster as convolutions, with the cycles that each would save.

    Each distinct product is compiled alone in both forms.
    """
    if config.target.has_native_matmul:
        return {}
    products, saved = _products(graph), {}
    for product in dict.fromkeys(products.values()):
        fast, plain = (_cycles(product, form, config) for form in (True, False))
        if all(a < b < math.inf for a, b in zip(fast, plain, strict=True)):
            saved[product] = int(plain[1] - fast[1])
    return {v: saved[product] for v, product in products.items() if product in saved}


def with_fast_products(graph: Graph, config: VelaConfig) -> Graph:
    """Returns a legalized graph in which the products that gain by it run as convolutions."""
    chosen = savings(graph, config)
    return as_convolutions(graph, chosen) if chosen else graph
