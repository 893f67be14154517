"""Merges convolutions whose results are concatenated or added, and splits sliced ones."""

from __future__ import annotations

import itertools
from fractions import Fraction

import numpy as np

from torch_ethosu.passes.ir import DType, Graph, Value, build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS, MICROBLOCK_CHANNELS, Target
from torch_ethosu.passes.optimize.channels import of_channels
from torch_ethosu.passes.optimize.predicates import (
    ACTIVATIONS,
    NARROW,
    convolution_of,
    is_per_channel,
    is_widening,
)
from torch_ethosu.passes.optimize.rewrite import Rules, Sweep, inexact, substitute

merge_convs = Rules()
_MAX_SCALE_ERROR = 0.1  # in output steps, at the far end of an input's range


@merge_convs.on(ops.CONCAT)
def one_convolution_for_all_parts(v: Value, sweep: Sweep) -> Value | None:
    """Merges convolutions of one input whose channels are concatenated.

        concat(conv(x, w1), conv(x, w2)) -> conv(x, concat(w1, w2))

    The phases of a transposed convolution have this form. Their concat feeds another, so Vela would
    copy it.
    """
    convs = [conv for x in v.inputs if (conv := convolution_of(x)) and sweep.only_use(x)]
    if v.axis != 3 or len(convs) < len(v.inputs):
        return None
    kinds = {
        (c.op, c.inputs[0], c.inputs[1].shape[1:], c.inputs[1].dtype, *c.attrs.values())
        for c in convs
    }
    stages = {
        tuple(item for key, item in x.attrs.items() if key not in ("multiplier", "shift"))
        for x in v.inputs
    }
    if len(kinds) > 1 or len(stages) > 1 or convs[0].op is not ops.CONV2D:
        return None
    constants = (
        build.const(
            np.concatenate([conv.inputs[at].data for conv in convs]), convs[0].inputs[at].dtype
        )
        for at in (1, 2)
    )
    scales = {
        key: np.concatenate([np.broadcast_to(x.attrs[key], x.shape[3]) for x in v.inputs]).tolist()
        for key in ("multiplier", "shift")
    }
    return v.inputs[0].rebuilt(convs[0].rebuilt(convs[0].inputs[0], *constants), **scales)


def _channels(x: Value, picked: np.ndarray) -> Value:
    """Returns these channels of a convolution's result, through reshapes and activations."""
    if x.op is ops.RESHAPE:
        return build.reshape(_channels(x.inputs[0], picked), (*x.shape[:-1], len(picked)))
    if x.op in ACTIVATIONS:
        return x.rebuilt(_channels(x.inputs[0], picked))
    return of_channels(x, x.inputs[0], x.inputs[0].inputs[0], picked)


def split_convolutions(graph: Graph, _: Target) -> Graph:
    """Splits a convolution whose channels are only read in disjoint slices.

        y = conv(x, w); y[..., :n], y[..., n:] -> conv(x, w[:n]), conv(x, w[n:])

    Each part of a ``chunk`` can then fuse its own activation, and be written in place.
    """
    readers = graph.readers()

    def is_cut_apart(whole: Value) -> bool:
        cuts = [
            r
            for r in readers[whole]
            if r and r.op is ops.SLICE and r.shape[:-1] == whole.shape[:-1]
        ]
        spans = sorted((cut.start[-1], cut.start[-1] + cut.shape[-1]) for cut in cuts)
        apart = all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
        if (
            len(cuts) < len(readers[whole])
            or not apart
            or any(cut.shape[-1] % MICROBLOCK_CHANNELS for cut in cuts)
        ):
            return False
        x = whole
        while x.op in (*ACTIVATIONS, ops.RESHAPE) and len(readers[x.inputs[0]]) == 1:
            if (x := x.inputs[0]).shape[-1:] != whole.shape[-1:]:
                return False
        conv = convolution_of(x)
        return conv is not None and conv.op is ops.CONV2D and len(readers[conv]) == 1

    def split(old: Value, new: Value) -> Value:
        if old.op is not ops.SLICE or not is_cut_apart(old.inputs[0]):
            return new
        return _channels(new.inputs[0], old.start[-1] + np.arange(old.shape[-1]))

    return substitute(graph, split)


@merge_convs.on(ops.RESCALE)
@inexact(steps=1)
def add_by_depthwise_convolution(v: Value, sweep: Sweep) -> Value | None:
    """Adds the results of two convolutions by a depthwise one, on the U55.

        rescale(add(widen(a), widen(b))) -> depthwise_2x1(concat(a, b))

    Both write straight into the concat, and the sum takes less than half the time of an ADD. The
    ratio of the two scales becomes a ratio of 8-bit weights, which can move a result by one step.
    """
    total = v.inputs[0]
    if (
        sweep.target.has_fast_elementwise
        or total.op is not ops.ADD
        or v.dtype not in NARROW
        or is_per_channel(v)
    ):
        return None
    if not all(is_widening(x) and len(x.shift) == 1 and sweep.only_use(x) for x in total.inputs):
        return None
    parts = [x.inputs[0] for x in total.inputs]
    from_convolutions = all(
        convolution_of(x.inputs[0] if x.op in ACTIVATIONS else x) and sweep.only_use(x)
        for x in parts
    )
    alike = (
        all((x.shape, x.dtype) == (v.shape, DType.INT8) for x in parts) and parts[0] is not parts[1]
    )
    if not (
        from_convolutions
        and alike
        and sweep.only_use(total)
        and v.shape[0] == 1
        and 1 < v.shape[1] * v.shape[2] <= MAX_AXIS
    ):
        return None
    gains = np.array([build.factors(x)[0] for x in total.inputs]) * build.factors(v)[0]
    ratio = (
        Fraction(gains.min() / gains.max()).limit_denominator(127) if gains.max() else Fraction(0)
    )
    weights = np.where(gains == gains.max(), ratio.denominator, ratio.numerator)
    unit = gains.max() / ratio.denominator
    if np.abs(weights * unit - gains).max() * 255 > _MAX_SCALE_ERROR:
        return None
    stacked = build.reshape(build.concat(parts, 1), (1, 2, -1, v.shape[3]))
    kernel = np.broadcast_to(weights[:, None, None, None], (2, 1, v.shape[3], 1))
    bias = np.full(v.shape[3], -weights @ [x.input_zp for x in total.inputs])
    sums = ops.DEPTHWISE_CONV2D(
        stacked, build.const(kernel, DType.INT8), build.const(bias, DType.INT32)
    )
    return build.reshape(build.rescale(sums, v.dtype, unit, 0, v.output_zp), v.shape)
