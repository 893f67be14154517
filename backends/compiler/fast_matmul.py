"""Chooses the products of two activations that run as convolutions. See docs/fast-matmul.md."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from torch_ethosu.backends.compiler.sram_search import SramLimitError
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.stream.compiled import Compiled, build_stream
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


def compile_with_fast_products(
    graph: Graph, settings: Settings, compile_graph: Callable[[Graph], Compiled]
) -> Compiled:
    """Compiles a legalized graph so that the products that gain by it run as convolutions.

    The graph with MATMULs is taken instead if only that fits the SRAM, or if it is the smaller one
    and size is asked for. With few rows, a MATMUL needs less SRAM than a weight stream.
    """
    chosen = savings(graph, settings.vela) if settings.vela else {}
    if not chosen:
        return compile_graph(graph)
    try:
        fast = compile_graph(as_convolutions(graph, chosen))
    except SramLimitError as error:
        try:
            return compile_graph(graph)
        except SramLimitError as other:
            raise min(error, other, key=lambda each: each.least) from None
    if not fast.convolved_products:
        return compile_graph(graph)  # every check failed, so nothing needs to be rounded anew
    budget = settings.sram_budget
    if settings.optimize == "size" or (budget is not None and fast.sram > budget):
        with contextlib.suppress(SramLimitError):
            return min(fast, compile_graph(graph), key=lambda each: each.sram)
    return fast
