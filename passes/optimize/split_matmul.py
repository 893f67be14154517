"""Splits large MATMULs to save SRAM.

The U55 keeps a 32-bit copy of a MATMUL's first operand, which is often a transformer's SRAM peak.
"""

from __future__ import annotations

from torch_ethosu.passes.ir import Graph, Value, build, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.rewrite import substitute


def _batches(x: Value, start: int, count: int) -> Value:
    """Returns ``count`` batch entries of a MATMUL's operand.

    A transpose stays next to the MATMUL, where Vela cancels it against its own.
    """
    transposed = x.inputs[0] if x.op is ops.RESHAPE else x
    if transposed.op is ops.TRANSPOSE and (transposed.perm, transposed.shape) == (
        (0, 1, 3, 2),
        (1, *x.shape),
    ):
        part = transposed.rebuilt(build.narrow(transposed.inputs[0], 1, start, count))
    else:
        part = build.narrow(build.with_rank(x, 4), 1, start, count)
    return build.reshape(part, (count, *x.shape[1:]))


def halve_largest_products(graph: Graph, target: Target) -> Graph:
    """Splits the batch of the largest MATMULs in two, which doubles their commands.

        matmul(a, b) -> concat(matmul(a[:n], b[:n]), matmul(a[n:], b[n:]))

    Returns the same object if the target has a native MATMUL, or no MATMUL has a batch.
    """
    readers = graph.readers()
    products = [v for v in readers if v.op is ops.MATMUL and v.shape[0] > 1]
    if target.has_native_matmul or not products:
        return graph
    largest = max(v.inputs[0].size for v in products)

    def halved(old: Value, new: Value) -> Value:
        product = old.inputs[0] if old.op is ops.RESCALE else old
        if product.op is not ops.MATMUL or len(readers[product]) > 1 or old is product:
            return new
        batch = product.shape[0]
        if batch == 1 or 2 * product.inputs[0].size <= largest:
            return new
        product, half = new.inputs[0], max(batch // 2, 1)
        parts = [
            new.rebuilt(
                product.rebuilt(*(_batches(x, at, min(half, batch - at)) for x in product.inputs))
            )
            for at in range(0, batch, half)
        ]
        return build.concat(parts, 0)

    return substitute(graph, halved)
