"""Comparisons, logic and selection, and arithmetic on integers, which must be exact."""

import math
import operator

import torch
from operators.table import Row, as_test, between, each, ints, longs, mask, wave, wholes

X, M = (3, 16), mask(3, 16)
RELATIONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
INT, SMALL = ints(-100_000, 100_000, 3, 16), ints(-9, 9, 3, 16)


def relations_to(other):
    return lambda x: [relation(x, other) for relation in RELATIONS]


def apart():
    return torch.randint(-3, 3, X) + 0.4


def nonzero():
    return (torch.randint(1, 40, (16,)) * (torch.randint(2, (16,)) * 2 - 1)).int()


def typed(dtype):
    limits = torch.iinfo(dtype)
    return ints(limits.min, limits.max, 3, 16, dtype=dtype)


def wrapping(x, y):
    return x + y, x - y, x * y, -x, x.abs(), ~x, x + 100, torch.maximum(x, y), x > y


ROWS = {
    "compare_scalar": Row(relations_to(2), wholes(-4, 4, *X)),
    "compare_scalar_between_steps": Row(relations_to(0.001), wholes(0, 1, *X)),
    "compare_scalar_out_of_range": Row(
        lambda x: (x < 1e9, x == 300, x > -math.inf, x != math.nan, x),
        wholes(-4, 4, *X),
        db=(100, 100),
    ),
    "compare_many_whole_numbers": Row(
        relations_to(1001), lambda: torch.arange(-3000.0, 3000, 1).reshape(60, 100)
    ),
    "compare_reals": Row(lambda x: (x < 0, x >= 1, x < 2), apart),
    "compare_reals_for_equality": Row(lambda x: x == 0, apart, warns="equality"),
    "compare_two_reals_for_equality": Row(operator.ne, apart, wholes(0, 1, *X), warns="equality"),
    "compare_tensors": Row(each(*RELATIONS), wholes(-4, 4, *X), wholes(0, 100, 16)),
    "compare_tensors_that_tie": Row(each(*RELATIONS), wholes(-2, 2, *X), wholes(0, 2, 3, 1)),
    "compare_real_tensors": Row(each(operator.lt, operator.ge), apart, wholes(-9, 9, *X)),
    "compare_constants": Row(
        lambda x: (x > wave(16), torch.arange(16) % 3 == x, wave(3, 1) <= x), wholes(-2, 2, *X)
    ),
    "compare_with_own_maximum": Row(
        lambda x: x >= x.amax(1, keepdim=True), lambda: torch.randperm(48).reshape(X) * 0.3
    ),
    "compare_ints_with_fraction": Row(relations_to(2.5), SMALL),
    "compare_ints": Row(each(*RELATIONS), SMALL, ints(-9, 9, 16)),
    "compare_extreme_ints": Row(
        lambda x, y: (x < y, x == y, x > 2**31 - 2, x <= -(2**31), x < 2**30 + 1),
        lambda: torch.tensor([-(2**31), 2**31 - 1, 2**30, 0] * 4, dtype=torch.int32),
        lambda: torch.tensor([-(2**31), 2**31 - 1, 2**30, 0], dtype=torch.int32).repeat_interleave(
            4
        ),
    ),
    "compare_ints_with_constants": Row(
        lambda x: (x > torch.arange(16), x == torch.arange(16), x < wave(16) * 5), longs(-9, 9, *X)
    ),
    "compare_large_ints_with_constants": Row(
        lambda x: (x > torch.arange(16), x <= torch.arange(16) * 2**27),
        ints(-(2**31), 2**31 - 1, *X),
    ),
    "compare_ints_with_reals": Row(each(operator.lt, operator.ge), SMALL, apart),
    "compare_bools": Row(each(operator.eq, operator.ne, operator.gt), M, M),
    "compare_rank0": Row(lambda x, n: (x > 1, n == 2), wholes(0, 3), ints(1, 3)),
    "logical": Row(
        each(torch.logical_and, torch.logical_or, torch.logical_xor, lambda x, _: ~x), M, mask(16)
    ),
    "logical_on_numbers": Row(
        lambda x, n: (
            torch.logical_and(x, n),
            torch.logical_or(n, x),
            x.logical_not(),
            n.logical_not(),
        ),
        wholes(-1, 1, *X),
        ints(-1, 1, *X),
    ),
    "logical_operators": Row(
        lambda x, y: (x & y, x | y, x ^ y, x & True, x | (wave(16) > 0), x + y, x * y), M, M
    ),
    "logical_in_place": Row(
        lambda x, y: ((~x).logical_and_(y), operator.ior(~y, x), (x ^ y).logical_not_()), M, M
    ),
    "where": Row(
        lambda m, x, y: (
            torch.where(m, x, y),
            torch.where(m, x, 0.5),
            torch.where(m, -3, y),
            torch.where(m, 1.0, -1.0),
        ),
        M,
        X,
        (16,),
    ),
    "where_broadcasts_its_mask": Row(torch.where, mask(2, 1, 1, 1, 5), (3, 4, 1), ()),
    "where_of_comparison": Row(
        lambda x, y: torch.where(x > y, x, y * 0.5), apart, wholes(-3, 3, *X)
    ),
    "where_constant_mask": Row(lambda x, y: torch.where(wave(16) > 0, x, y), X, X),
    "where_on_ints": Row(
        lambda m, x, y, n: (torch.where(m, x, y), torch.where(m, n, ~n), torch.where(m, 7, 300)),
        M,
        INT,
        SMALL,
        M,
    ),
    "masked_fill": Row(
        lambda x, m: (
            x.masked_fill(m, 0),
            x.masked_fill(m, -7.5),
            x.masked_fill(m, torch.tensor(2)),
            (x + 1).masked_fill_(m, 1),
        ),
        X,
        mask(16),
        adds_constant=True,
    ),
    "masked_assignment": Row(
        lambda x, m: (operator.setitem(y := x * 2, m, 0.5), y)[1], (3, 16, 2), M
    ),
    "tril": Row(lambda x: (x.tril(), x.triu(1), x.tril(-2), (x * 2).tril_(3)), (2, 5, 7)),
    "tril_on_ints": Row(lambda x, m: (x.tril(), m.triu()), INT, M),
    "any": Row(
        lambda m: (m.any(), m.any(0), m.any((0, 2), keepdim=True), m.any(-1)),
        lambda: torch.rand(3, 4, 5) > 0.9,
    ),
    "all": Row(
        lambda m, x: (m.all(), m.all(1), m.all((0, 2)), x.all(-1), x.any(0)),
        lambda: torch.rand(3, 4, 5) > 0.1,
        wholes(0, 3, 6, 3),
    ),
    "casts_to_float": Row(
        lambda *xs: [x.float() * 0.5 for x in xs],
        M,
        INT,
        longs(-9, 9, 8),
        typed(torch.uint8),
        typed(torch.int8),
        typed(torch.int16),
    ),
    "casts_from_float": Row(
        lambda x: (x.int(), x.long(), x.to(torch.int8), x.short(), x.abs().byte(), x.bool()), apart
    ),
    "casts_from_whole_floats": Row(
        lambda x: (x.int(), x.to(torch.int8), x.bool(), (x * 3).long()), wholes(-40, 40, *X)
    ),
    "casts_between_ints": Row(
        lambda x, u: (x.to(torch.int8), x.byte(), x.short(), x.bool(), u.char(), u.int(), u.long()),
        INT,
        typed(torch.uint8),
    ),
    "casts_from_bool": Row(lambda m: (m.int(), m.long(), m.byte(), m.short()), M),
    "type_as": Row(lambda x, n: (n.type_as(x) + x, x.to(torch.float32).to("cpu") * 2), X, SMALL),
    "int32_arithmetic": Row(
        lambda x, y: (
            x + y,
            x - y,
            x * y,
            -x,
            x.abs(),
            x * 3 + 7,
            torch.add(x, y, alpha=-3),
            y**3,
            5 - x,
        ),
        INT,
        SMALL,
    ),
    "int32_extremes": Row(
        lambda x, y: (
            torch.maximum(x, y),
            torch.minimum(x, y),
            x.clamp(-5, 70000),
            x.relu(),
            x.sign(),
            x.floor(),
        ),
        INT,
        SMALL,
    ),
    "int64_arithmetic": Row(
        lambda x, y: (x * y + 1, (x - y).clamp(min=0), x.square()),
        longs(-999, 999, *X),
        longs(-9, 9, 16),
    ),
    "int8_wraps": Row(wrapping, typed(torch.int8), typed(torch.int8)),
    "uint8_wraps": Row(wrapping, typed(torch.uint8), typed(torch.uint8)),
    "int16_wraps": Row(wrapping, typed(torch.int16), typed(torch.int16)),
    "mixed_int_types": Row(
        lambda a, b, c, m: (a + b, b * c, c - a, m + c, a / 2),
        typed(torch.uint8),
        typed(torch.int8),
        SMALL,
        M,
    ),
    "functions_of_ints": Row(
        lambda n, u: (n.sigmoid(), n.abs().sqrt(), u.log1p(), n / n.abs().clamp_min(1)),
        SMALL,
        typed(torch.uint8),
        db=(30, 55),
    ),
    "int_division_by_constants": Row(
        lambda x: (
            x // 8,
            x % 16,
            x // 7,
            x % 10,
            x // -3,
            torch.div(x, 5, rounding_mode="trunc"),
            torch.fmod(x, 4),
        ),
        INT,
    ),
    "int_division": Row(
        lambda x, y: (x // y, x % y, torch.div(x, y, rounding_mode="trunc"), torch.fmod(x, y)),
        INT,
        nonzero,
        u55_cpu=["div.Tensor_mode"] * 2,
    ),
    "bitwise": Row(
        lambda x, y: (x & y, x | y, x ^ y, ~x),
        INT,
        INT,
        u55_cpu=["bitwise_and.Tensor", "bitwise_or.Tensor", "bitwise_xor.Tensor"],
    ),
    "bitwise_with_scalars": Row(
        lambda x, u: (x & 255, x & 0x0FF0, x | 6, x ^ -2, u & 15, u ^ 129), INT, typed(torch.uint8)
    ),
    "shifts": Row(
        lambda x, n: (x << 3, x >> 2, x << n, x >> n, torch.bitwise_left_shift(1, n)),
        INT,
        ints(0, 12, 16),
    ),
    "shifts_out_of_range": Row(
        lambda x, n: (x << n, x >> n, x << 32, x >> 40, x << 31),
        ints(-99, 99, 64),
        ints(-8, 40, 64),
    ),
    "shifts_of_narrow_ints": Row(
        lambda a, b, n: (a >> 1, a << n, b << 3, b >> n, b.bitwise_right_shift(2), b & 90, ~b),
        typed(torch.uint8),
        typed(torch.int16),
        ints(0, 7, 16, dtype=torch.uint8),
    ),
    "one_hot": Row(lambda n: torch.nn.functional.one_hot(n, 7), longs(0, 6, 2, 5)),
    "heaviside": Row(
        lambda x, y: (torch.heaviside(x, y), torch.copysign(y, x + 0.5)),
        wholes(-2, 2, *X),
        between(0, 1, *X),
    ),
}
test_row = as_test(ROWS)
