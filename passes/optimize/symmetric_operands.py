"""Makes the second operand of a MATMUL fit to be weights. Like ``weights.py``, this is not exact.

Weights have no zero point, and lie in -127..127. So the operand gets the symmetric qparams that
cover its range, and the product's scale makes up for the change.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from torch_ethosu.passes.ir import DType, Graph, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_CONVOLVED_MATMUL_DEPTH
from torch_ethosu.passes.optimize.rewrite import substitute

Readers = Mapping[Value, list[Value | None]]
_MOVES = (ops.RESHAPE, ops.TRANSPOSE, ops.SLICE, ops.CONCAT, ops.TILE, ops.TAKE, ops.REVERSE)
_INT8 = np.arange(-128, 128)
_LARGEST_WEIGHT = 127


def _factor(zero_point: int) -> float:
    """Returns the old scale over the symmetric one. Without a zero point only -128 changes."""
    return _LARGEST_WEIGHT / np.abs(_INT8 - zero_point).max() if zero_point else 1.0


def _requantized(values: Any, zero_point: int) -> np.ndarray:
    scaled = np.rint((np.asarray(values, np.int64) - zero_point) * _factor(zero_point))
    return np.maximum(scaled, -_LARGEST_WEIGHT).astype(np.int8)


def _symmetric(x: Value, zero_point: int) -> Value:
    """Returns ``x`` in symmetric qparams, rounded a second time."""
    table = _requantized(_INT8, zero_point)
    return ops.TABLE(x, table=table) if zero_point else build.clamp(x, table[0], table[-1])


def _symmetric_source(x: Value, zero_point: int) -> Value:
    """Returns ``x`` in symmetric qparams. A RESCALE produces them itself, and rounds only once."""
    rescale = x.inputs[0] if x.op is ops.CLAMP else x
    if rescale.op is not ops.RESCALE or rescale.output_zp != zero_point or not zero_point:
        return _symmetric(x, zero_point)
    factors = build.factors(rescale) * _factor(zero_point)
    # The old range stays the limit, as its saturation may be an activation such as ReLU.
    limits = (x.low, x.high) if x.op is ops.CLAMP else (_INT8[0], _INT8[-1])
    return build.clamp(
        build.rescale(rescale.inputs[0], DType.INT8, factors, rescale.input_zp),
        *_requantized(limits, zero_point).tolist(),
    )


def _same_qparams(operand: Value, zero_point: int, readers: Readers) -> set[Value]:
    """Returns the values that data movement connects to ``operand``, if only MATMULs read them.

    Otherwise the result is empty. The query, key and value of one linear layer are such a set.
    """
    found, waiting = set(), [operand]
    while waiting:
        if (value := waiting.pop()) in found:
            continue
        found.add(value)
        waiting += value.inputs if value.op in _MOVES else ()
        if value.op is ops.CLAMP and len(readers[value.inputs[0]]) > 1:
            return set()
        for reader in readers[value]:
            if reader and reader.op in _MOVES:
                waiting.append(reader)
            elif (
                not reader
                or reader.op is not ops.MATMUL
                or any(
                    x is value and zp != zero_point
                    for x, zp in zip(reader.inputs, (reader.a_zp, reader.b_zp), strict=True)
                )
            ):
                return set()
    return found


def _in_parts(product: Value) -> Value:
    """Splits a sum that is longer than a convolution's stream of weights holds."""
    a, b = product.inputs
    depth = a.shape[2]
    if depth <= MAX_CONVOLVED_MATMUL_DEPTH:
        return product
    half = (depth + 63) // 64 * 32
    parts = (
        _in_parts(product.rebuilt(build.narrow(a, 2, start, n), build.narrow(b, 1, start, n)))
        for start, n in ((0, half), (half, depth - half))
    )
    return ops.ADD(*parts)


def as_convolutions(graph: Graph, products: Collection[Value]) -> Graph:
    """Returns the graph with these int8 MATMULs marked ``as_convolution``, and fit to be so.

    ``rescale(matmul(a, rescale(x, zp)))`` -> ``rescale(matmul(a, clamp(rescale(x, 0))))``
    """
    readers = graph.readers()
    changed: dict[Value, int] = {}  # the values that become symmetric, with their old zero points
    for product in products:
        if product.inputs[1] not in changed:
            connected = _same_qparams(product.inputs[1], product.b_zp, readers)
            changed |= dict.fromkeys(connected, product.b_zp)
    # For each new accumulator that has another scale, the one to rescale, and by how much.
    rescaled: dict[Value, tuple[Value, float]] = {}

    def multiplied(old: Value, new: Value) -> Value:
        (a, b), chosen = new.inputs, old in products
        if chosen and old.inputs[1] not in changed:
            b = _symmetric(b, old.b_zp)
        a_zp = 0 if old.inputs[0] in changed else old.a_zp
        b_zp = 0 if chosen or old.inputs[1] in changed else old.b_zp
        total = new.rebuilt(a, b, a_zp=a_zp, b_zp=b_zp, as_convolution=chosen)
        total = _in_parts(total) if chosen else total
        factor = 1 / (_factor(old.a_zp - a_zp) * _factor(old.b_zp - b_zp))
        rescaled[old] = (total, factor)
        return build.rescale(total, DType.INT32, factor)

    def change(old: Value, new: Value) -> Value:
        if old.op is ops.MATMUL and (old in products or changed.keys() & old.inputs):
            return multiplied(old, new)
        if old.op is ops.RESCALE and old.inputs[0] in rescaled:
            total, factor = rescaled[old.inputs[0]]
            new = build.rescale(total, old.dtype, build.factors(old) * factor, 0, old.output_zp)
        if old in changed and old.op not in _MOVES:
            return _symmetric_source(new, changed[old])
        return new

    return substitute(graph, change)


def as_matmuls(graph: Graph, products: Collection[Value] | None = None) -> Graph:
    """Returns the graph without the mark ``as_convolution`` on these products, or on any."""

    def unmarked(old: Value, new: Value) -> Value:
        wanted = old.op is ops.MATMUL and (products is None or old in products)
        return new.rebuilt(as_convolution=False) if wanted and old.as_convolution else new

    return substitute(graph, unmarked)
