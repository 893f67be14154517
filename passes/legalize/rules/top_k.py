"""Top-k, as a bitonic sorting network of MAXIMUM and MINIMUM.

Each element becomes one int32 key, with its quantized value above its reversed position. Keys never
tie, and the largest ones give both results. Of equal values the first wins.
"""

from __future__ import annotations

import math

import numpy as np

from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.legalize.qparams import INT32
from torch_ethosu.passes.legalize.registry import Context, Role, limits, lowers
from torch_ethosu.passes.legalize.tensors import Quantized, Real

_POSITION_BITS = 15  # a 16-bit value takes the rest of the key
MAX_LENGTH = 1 << _POSITION_BITS
MAX_K = 512
_PADDING = -DType.INT32.max  # the lowest key that can be negated


def _signed(keys: Value, signs: np.ndarray) -> Value:
    """Negates some keys, so that the same descending network sorts those in ascending order."""
    if (signs == 1).all():
        return keys
    return ops.MUL(keys, build.with_rank(build.const(signs, DType.INT32), keys.rank))


def _merged(keys: Value, size: int) -> Value:
    """Sorts each bitonic run of ``size`` rows of [batch, rows, columns] in descending order."""
    distance = size // 2
    while distance:
        pairs = build.reshape(keys, (-1, 2, distance * keys.shape[2]))
        first, second = (build.narrow(pairs, 1, index, 1) for index in (0, 1))
        ordered = build.concat([ops.MAXIMUM(first, second), ops.MINIMUM(first, second)], 1)
        keys = build.reshape(ordered, keys.shape)
        distance //= 2
    return keys


def _largest(keys: Value, rows: int) -> Value:
    """Returns the ``rows`` largest of [batch, length], sorted. ``rows`` is a power of two.

    The keys are laid out in columns of that many rows. Each column is sorted, half of them upwards.
    The elementwise maximum of two opposite columns holds their largest keys, and is bitonic. So
    every further round halves the number of columns.
    """
    batch, length = keys.shape
    columns = -(-length // rows)
    keys = build.pad_axis(keys, 1, 0, rows * columns - length, _PADDING)
    keys = build.reshape(keys, (batch, rows, columns))
    signs, size = np.ones((rows, 1), int), 2
    while size < rows:
        wanted = 1 - 2 * (np.arange(rows)[:, None] // size % 2)
        keys, signs = _merged(_signed(keys, signs * wanted), size), wanted
        size *= 2
    keys = _signed(keys, signs)
    while (columns := keys.shape[2]) > 1:
        half = -(-columns // 2)
        keys = build.pad_axis(keys, 2, 0, 2 * half - columns, _PADDING)
        keys = _merged(_signed(keys, np.repeat([1, -1], half)), rows)
        falling, rising = (build.narrow(keys, 2, start, half) for start in (0, half))
        keys = ops.MAXIMUM(falling, ops.SUB(build.scalar(0, rising), rising))
    return build.reshape(_merged(keys, rows), (batch, rows))


@lowers(aten.topk.default, role=Role.NORM)
def top_k(_: Context, x: Real, k: int, dim: int, largest: bool, __: bool) -> list[Real]:
    """Lowers ``topk`` to a sorting network. Its results are always sorted."""
    if x.dtype is DType.INT32:
        raise Unsupported(Reason.DATA_TYPE, "the NPU ranks only 8- and 16-bit tensors")
    x = x if x.rank else x.reshape((1,))
    dim %= x.rank
    length = x.shape[dim]
    if length > MAX_LENGTH or k > MAX_K:
        raise Unsupported(
            Reason.SIZE_LIMIT,
            f"it takes {k} of {length} elements, and the limit is {MAX_K} of {MAX_LENGTH}",
        )
    source = x.materialized()
    moved = build.move_axis(source.value, dim, x.rank - 1)
    values = build.reshape(moved, (math.prod(moved.shape[:-1]), length))
    # The positions count down from the top of their bits, so that no key is as low as the padding.
    places = build.const(MAX_LENGTH - 1 - np.arange(length)[None], DType.INT32)
    scaled = build.binary(ops.MUL, build.widen(values), MAX_LENGTH)
    keys = ops.ADD(scaled, places) if largest else ops.SUB(places, scaled)
    best = build.narrow(_largest(keys, 1 << (k - 1).bit_length()), 1, 0, k)

    upper = build.binary(ops.ARITHMETIC_RIGHT_SHIFT, best, _POSITION_BITS, round=False)
    lower = ops.SUB(best, build.binary(ops.LOGICAL_LEFT_SHIFT, upper, _POSITION_BITS))
    found = upper if largest else ops.SUB(build.scalar(0, upper), upper)

    def restored(result: Value) -> Value:
        return build.move_axis(build.reshape(result, (*moved.shape[:-1], k)), x.rank - 1, dim)

    return [
        Quantized(restored(build.rescale(found, source.dtype)), source.qparams),
        Quantized(restored(ops.SUB(build.scalar(MAX_LENGTH - 1, lower), lower)), INT32),
    ]


limits(
    f"up to {MAX_K} of {MAX_LENGTH} elements, not 32-bit integers, and only where other work "
    "follows it",
    aten.topk.default,
)
