"""Folds permutations of channels into the weights that read them."""

from __future__ import annotations

import numpy as np

from torch_ethosu.passes.ir import Value, build, ops
from torch_ethosu.passes.optimize.fit_windows import with_weights
from torch_ethosu.passes.optimize.rewrite import Rules, Site
from torch_ethosu.passes.optimize.shuffle import Factor, Shuffle, shuffle_of
from torch_ethosu.passes.optimize.simplify import simplify

fold_channels = Rules(simplify)


def _offsets(factors: list[Factor]) -> np.ndarray:
    offsets = np.zeros(1, np.int64)
    for size, stride in factors:
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    return offsets


@fold_channels.on(ops.CONV2D)
def read_channels_in_memory_order(v: Value, _: Site) -> Value | None:
    """After a flatten, a channel shuffle or a patch embedding, for example."""
    source, shuffle, _chain = shuffle_of(v.inputs[0])
    axes = shuffle.axes()
    if axes is None or v.inputs[1].op is not ops.CONST:
        return None
    in_order = sorted(axes[-1], key=lambda factor: -factor[1])
    if in_order == axes[-1]:
        return None
    x = Shuffle.of_axes([*axes[:-1], in_order], shuffle.shape).apply(source)
    return with_weights(v, x, v.inputs[1].data[..., np.argsort(_offsets(axes[-1]))])


@fold_channels.on(ops.CONV2D)
def read_taken_channels(v: Value, _: Site) -> Value | None:
    x = v.inputs[0]
    if x.op is not ops.TAKE or x.axis != 3 or v.inputs[1].op is not ops.CONST:
        return None
    order = np.argsort(x.indices, kind="stable")
    if (order == np.arange(len(order))).all():
        return None
    return with_weights(
        v, build.take(x.inputs[0], 3, np.sort(x.indices)), v.inputs[1].data[..., order]
    )
