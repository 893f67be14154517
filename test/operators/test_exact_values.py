"""Whole numbers in floats, epsilons that matter, and the NaN and infinities that a model makes."""

import math

import torch
import torch.nn.functional as F
from operators.table import Row, as_test, between, ints, mask, wave, wholes

X = (4, 16)
EXACT = (90, 90)
DIVISORS = torch.tensor([3.0, -7, 10, 49] * 4)


def rows_of_many_sizes(largest):
    return lambda: torch.randn(X) * largest * torch.tensor([1, 0.5, 0.2, 0])[:, None]


def first_row_empty():
    return mask(*X)() & (torch.arange(4) > 0)[:, None]


def attention(q, k, keep):
    hidden = torch.zeros(X).masked_fill(~keep, -math.inf)
    return F.scaled_dot_product_attention(q[None], k[None], k[None], hidden)


ROWS = {
    "large_ids": Row(
        lambda x: (x.long(), (x + 1).int(), (x / 3).int(), x.flip(1)[:2] == 512, x % 3 == 1),
        wholes(0, 999, *X),
    ),
    "exact_multiples": Row(
        lambda x: (x % -4, x.fmod(3), x.div(3, rounding_mode="trunc"), x // -7, (x / 6).round()),
        wholes(-300, 300, *X),
        db=EXACT,
    ),
    "a_divisor_for_each_column": Row(
        lambda x: (x // DIVISORS, x % DIVISORS),
        lambda: DIVISORS * wholes(-4, 4, *X)() + wholes(0, 1, *X)(),
        db=EXACT,
    ),
    "sums_with_an_integer_dtype": Row(
        lambda x, n: (
            x.sum(1, dtype=torch.int32),
            x.sum(dtype=torch.int64),
            x.cumsum(0, dtype=torch.int16),
            n.sum(0, dtype=torch.bool),
        ),
        lambda: wholes(-8, 8, *X)() + 0.5,
        ints(-1, 1, *X),
    ),
    "powers_of_zero": Row(
        torch.pow, wholes(0, 2, *X), lambda: wholes(0, 4, *X)() / 100, db=(35, 55)
    ),
    "powers_of_negative_numbers": Row(torch.pow, wholes(-3, 3, *X), wholes(0, 3, *X)),
    "floors_under_a_norm": Row(
        lambda x: (
            F.normalize(x, eps=1e-5),
            x / (x.norm(dim=1, keepdim=True) + 1e-5),
            x * x.square().sum(1, keepdim=True).clamp(min=1e-10).rsqrt(),
        ),
        rows_of_many_sizes(4e-6),
        db=(30, 50),
    ),
    "cosine_with_a_large_eps": Row(
        lambda x, y: F.cosine_similarity(x, y, eps=1.0), rows_of_many_sizes(0.35), X, db=(28, 50)
    ),
    "a_floor_that_no_row_reaches": Row(
        lambda x: (F.normalize(x, eps=1e-6), x / (x.norm(2, 1, True) + 1e-6)),
        rows_of_many_sizes(1),
        db=(30, 55),
    ),
    "zero_over_zero": Row(
        lambda a, b: ((a / b).nan_to_num(1, 5, -5), (a / b).isnan(), (a / b).isfinite()),
        wholes(-2, 2, *X),
        wholes(-2, 2, *X),
    ),
    "roots_of_negative_numbers": Row(
        lambda x, y: (
            (x.sqrt() + y).nan_to_num(),
            (x.sqrt() * y).nansum(1),
            torch.fmax(x.sqrt(), y),
        ),
        wholes(-4, 9, *X),
        between(-1, 1, *X),
    ),
    "softmax_of_an_empty_row": Row(
        lambda x, keep: x.masked_fill(~keep, -math.inf).softmax(1).nan_to_num() @ wave(16, 4),
        X,
        first_row_empty,
        db=(28, 36),
    ),
    "attention_of_an_empty_row": Row(attention, (4, 8), (16, 8), first_row_empty, db=(28, 45)),
}
test_row = as_test(ROWS)
