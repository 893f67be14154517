"""Rounds weights to fewer bits. Unlike the passes of the pipeline, this changes the result."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import Graph, Value, build, ops
from torch_ethosu.passes.optimize.predicates import convolution_of
from torch_ethosu.passes.optimize.rewrite import substitute


def with_weight_bits(graph: Graph, bits: int) -> Graph:
    """Returns the graph with its CONV2D weights rounded to ``bits`` bits.

    Vela's compression spends about one bit less of flash for each bit that a weight loses.
    """
    limit = 2 ** (bits - 1) - 1

    def coarser(_: Value, v: Value) -> Value:
        if v.op is ops.SCAN:
            return v.rebuilt(body=with_weight_bits(v.body, bits))
        conv = convolution_of(v)
        # Depthwise weights are few and sensitive, and unscaled ones are exact lookups.
        if conv is None or conv.op is not ops.CONV2D or (build.factors(v) == 1).all():
            return v
        weights, bias = conv.inputs[1:]
        step = np.maximum(np.abs(weights.data.astype(np.int16)).max((1, 2, 3)) / limit, 1)
        total = conv.rebuilt(
            conv.inputs[0],
            build.const(np.rint(weights.data / step[:, None, None, None]), weights.dtype),
            build.const(np.rint(bias.data / step), bias.dtype),
        )
        return build.rescale(total, v.dtype, build.factors(v) * step, 0, v.output_zp)

    return graph if bits >= 8 else substitute(graph, coarser)
