"""Data and types that sit at the edge of what qparams or a partition boundary can hold."""

import torch
import torch.nn.functional as F
from helpers import Fn
from operators.table import WEIGHTED, Each, Row, as_test, between, channels_last, ints, longs, wave
from torch import nn

X = (3, 16)


def filled(value, *shape):
    return lambda: torch.full(shape or X, value)


def huge():
    """No value rounds to zero, where tanh would give 0 in place of 1 or -1."""
    return torch.randn(X).sign() * torch.empty(X).uniform_(1e7, 1e9)


def common(x):
    return x + x, x * x, x.tanh(), x.sum(1), x - 1


ROWS = {
    "all_zeros": Row(lambda x: (*common(x), x.sigmoid(), x.softmax(1)), filled(0.0)),
    "all_ones": Row(lambda x: (*common(x), x.log(), x / x, x.var(1)), filled(1.0)),
    "all_one_negative_value": Row(lambda x: (*common(x), x.relu(), x.abs().sqrt()), filled(-7.3)),
    "huge_values": Row(common, huge),
    "tiny_values": Row(lambda x: (x + x, x.tanh(), x.sum(1), x - 1), between(-1e-6, 1e-6, *X)),
    "far_from_zero": Row(
        lambda x: (x + x, x.mean(1), x.reciprocal()),
        between(1000, 1001, *X),
        warns={"8-compile": "is constant"},  # all inputs lie within one 8-bit step
    ),
    "zeros_into_weights": Row(Each(nn.Linear(16, 8), nn.LayerNorm(16)), filled(0.0), db=WEIGHTED),
    "weights_of_zero": Row(
        lambda x: (F.linear(x, torch.zeros(4, 16), wave(4)), x @ torch.zeros(16, 2)), X
    ),
    "one_element": Row(
        Fn(lambda m, x: m.conv(F.avg_pool2d(x, 1)).tanh(), conv=nn.Conv2d(1, 1, 1)),
        (1, 1, 1, 1),
        db=WEIGHTED,
    ),
    "empty_slices": Row(lambda x: (x[:0], x.tanh(), x[:, 3:3].sum(1) + x[:, 0]), X),
    "other_float_types_inside": Row(
        lambda x: (x.half().tanh().float() + x, (x.double() * 3).sum(1).float()),
        X,
        db=(30, 55),
        cpu=[*["_to_copy.default"] * 5, "tanh.default", "mul.Tensor", "sum.dim_IntList"],
    ),
    "infinite_bounds": Row(
        lambda x: (x.clamp(-torch.inf, 0.5), torch.minimum(x, torch.tensor(torch.inf))), X
    ),
    "pad_with_minus_infinity": Row(
        lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 2), (1, 2, 5, 5)
    ),
    "rank7": Row(
        lambda x: x.view(2, 1, 2, 2, 1, 2, 3).permute(0, 2, 1, 5, 4, 3, 6).reshape(X).tanh(),
        X,
        cpu=["view.default", "permute.default", "clone.default", "view.default", "tanh.default"],
    ),
    "channels_last_throughout": Row(
        lambda x, y: (
            torch.cat([x, y], 1),
            F.pad(x, (1, 1)),
            x[:, 1:].abs(),
            F.avg_pool2d(x, 2),
            x.softmax(1),
            x > 9,
        ),
        channels_last(2, 3, 4, 6),
        channels_last(2, 1, 4, 6),
        db=(28, 50),
    ),
    "channels_last_3d": Row(
        lambda x: F.max_pool3d(x, 2).abs(),
        lambda: torch.randn(1, 3, 2, 4, 4).contiguous(memory_format=torch.channels_last_3d),
    ),
    "integers_through_a_float_layer": Row(
        lambda n: F.avg_pool1d(n.float(), 2).round().int() + n[:, ::2],
        lambda: torch.randint(-20, 20, X).int() * 2,
    ),
    "indices_computed_in_the_model": Row(
        lambda x, n: x[:, (n * 3 + 1) % 16] + F.embedding(n.clamp(0, 3), wave(4, 3)).T,
        X,
        longs(-20, 20, 5),
    ),
    "small_integer_indices": Row(lambda x, n: x[:, n.long()], X, ints(0, 15, 6, dtype=torch.uint8)),
}
test_row = as_test(ROWS)
