"""Sums, extremes and statistics."""

import math

import torch
from operators.table import (
    STEEP,
    Row,
    as_test,
    between,
    channels_last,
    distinct,
    ints,
    mask,
    wholes,
)

X, RANKED = (4, 5, 6), distinct(4, 5, 6)


def one_peak(*shape):
    return lambda: torch.rand(shape).scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), 2.0)


ROWS = {
    "ignoring_nan": Row(
        lambda x: (x.nansum(1), x.nanmean(0, keepdim=True), x.nansum()), between(0, 1, 4, 9)
    ),
    "cdist": Row(lambda x, y: (torch.cdist(x, y), torch.cdist(x, y, p=1)), (2, 5, 8), (2, 6, 8)),
    "bucketize": Row(
        lambda x: [
            torch.bucketize(x, torch.tensor([-1, 0.5, 2]), right=right) for right in (False, True)
        ],
        wholes(-5, 5, 3, 9),
    ),
    "sum": Row(
        lambda x: (x.sum(0), x.sum(-1, keepdim=True), x.sum((0, 2)), x.sum()), between(-1, 2, *X)
    ),
    "sum_rank6": Row(lambda x: (x.sum((1, 3, 5)), x.mean(0), x.amax((0, 4))), (2, 3, 2, 3, 2, 4)),
    "sum_of_one_element": Row(
        lambda x, y: (x.sum(), x.mean(0), x.amax(), x.cumsum(0), x.argmax(), y.sum(1), x.prod()),
        (),
        (9, 1),
    ),
    "sum_long_axis": Row(lambda x: (x.sum(-1), x.mean(), x.amax(1)), between(0, 1, 2, 70001)),
    "sum_of_ints": Row(
        lambda n, m, u: (
            n.sum(1),
            n.sum(dtype=torch.int32),
            m.sum(-1),
            u.sum(0),
            m.sum(0, dtype=torch.float32),
            n.count_nonzero(0),
        ),
        ints(-9999, 9999, *X),
        mask(*X),
        ints(0, 255, *X, dtype=torch.uint8),
    ),
    "mean": Row(
        lambda x: (x.mean(1), x.mean((-1, -2), keepdim=True), x.mean((0, 3)), x.mean()),
        between(-1, 2, 2, 8, 7, 7),
    ),
    "mean_channels_last": Row(
        lambda x: (x.mean(1, keepdim=True), x.mean((2, 3), keepdim=True)), channels_last(2, 8, 4, 5)
    ),
    "mean_of_ints": Row(lambda n: n.mean(1, dtype=torch.float32), ints(0, 99, *X)),
    "var": Row(
        lambda x: (x.var(1), x.var((0, 2), correction=0, keepdim=True), x.var(), x.std(-1)),
        X,
        db=(30, 55),
    ),
    "var_mean": Row(
        lambda x: (*torch.var_mean(x, 1), *torch.std_mean(x, (1, 2), keepdim=True)),
        between(2, 4, *X),
        db=(30, 55),
    ),
    "prod": Row(
        lambda x: (x.prod(1), x.prod(-1, keepdim=True), x[0, 0].prod()),
        between(0.5, 1.5, *X),
        db=(30, 55),
    ),
    "prod_of_ints": Row(lambda n: n.prod(1), ints(-9, 9, *X)),
    "cumsum": Row(lambda x: (x.cumsum(0), x.cumsum(-1), x.flatten().cumsum(0)), X),
    "cumsum_of_ints": Row(
        lambda n, m: (n.cumsum(1), m.cumsum(-1) - 1), ints(-9999, 9999, *X), mask(2, 33)
    ),
    "cumprod": Row(lambda x: x.cumprod(1), between(0.5, 1.5, *X), db=(28, 55)),
    "amax": Row(
        lambda x: (
            x.amax(0),
            x.amax((1, 2), keepdim=True),
            x.amin(-1),
            x.amin((0, 1)),
            x.max(),
            x.min(),
        ),
        X,
    ),
    "amax_of_long_rows": Row(lambda x: (x.amax(-1), x.amin(-1), x.amax(0)), (3, 1001)),
    "amax_of_ints": Row(
        lambda n, u, m: (n.amax(1), n.amin(-1), n.max(), u.amax(0), u.amin(2), m.amax(1)),
        ints(-99999, 99999, *X),
        ints(0, 255, *X, dtype=torch.uint8),
        mask(*X),
    ),
    "aminmax": Row(lambda x: tuple(x.aminmax(dim=1)), X),
    "max_with_indices": Row(
        lambda x: (*x.max(1), *x.min(-1, keepdim=True), x.max(0).values), RANKED
    ),
    "argmax": Row(
        lambda x: (
            x.argmax(),
            x.argmax(0),
            x.argmax(-1, keepdim=True),
            x.argmin(1),
            x.argmin(keepdim=True),
        ),
        RANKED,
    ),
    "argmax_takes_the_first": Row(lambda x: (x.argmax(1), x.argmin(-1)), wholes(0, 2, *X)),
    "argmax_of_long_rows": Row(lambda x: x.argmax(-1), one_peak(2, 10000)),
    "argmax_long_axis": Row(lambda x: x.argmax(-1), one_peak(2, 70001)),
    "argmin_long_axis": Row(lambda x: (-x).t().argmin(0), one_peak(2, 49152)),
    "argmax_of_channels": Row(lambda x: x.argmax(1), distinct(2, 5, 4, 6)),
    "argmax_of_ints": Row(
        lambda n, u: (n.argmax(1), n.argmin(-1), u.argmax(0)),
        ints(-(2**31), 2**31 - 1, *X),
        ints(0, 255, *X, dtype=torch.uint8),
    ),
    "vector_norm": Row(
        lambda x: [
            torch.linalg.vector_norm(x, order, 1) for order in (2, 1, 3, math.inf, -math.inf)
        ],
        X,
        db=(28, 55),
    ),
    "norm": Row(
        lambda x, n: (x.norm(), x.norm(dim=(1, 2), keepdim=True), n.norm(0, 1), torch.dist(x, n)),
        X,
        wholes(-1, 1, *X),
        db=(30, 55),
    ),
    "logsumexp": Row(lambda x: x.logsumexp(1), X, db=STEEP),
    "losses": Row(
        lambda x, y: (torch.nn.functional.mse_loss(x, y), torch.nn.functional.l1_loss(x, y)), X, X
    ),
    "topk": Row(lambda x: x.tanh().topk(3).values * 2, X),
    "last_topk_stays_on_the_cpu": Row(lambda x: x.tanh().topk(3).values, X, cpu=["topk.default"]),
}
test_row = as_test(ROWS)
