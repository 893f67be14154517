"""Activations, functions of one tensor, and arithmetic."""

import torch
import torch.nn.functional as F
from operators.table import (
    STEEP,
    WEIGHTED,
    Each,
    Row,
    as_test,
    between,
    channels_last,
    each,
    ints,
    mask,
    wave,
    wholes,
)
from torch import nn

X, POSITIVE, UNIT = (2, 5, 7), between(0.3, 4, 3, 17), between(-0.9, 0.9, 3, 17)


def off_the_steps():
    """Not within a rounding of any multiple of a half."""
    return torch.randint(-9, 9, (4, 16)) / 2 + torch.empty(4, 16).uniform_(0.15, 0.35)


def off_zero():
    values = torch.randn(X)
    return values + 0.1 * values.sign()


def in_place(*functions):
    return lambda x, *others: [function(x * 1.5, *others) for function in functions]


SPECIAL = [torch.digamma, lambda x: x.polygamma(1)] + [
    getattr(torch.special, name)
    for name in """
        airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 erfcx i0e i1 i1e ndtri log_ndtr entr
        modified_bessel_i0 modified_bessel_i1 modified_bessel_k0 modified_bessel_k1
        scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
    """.split()  # noqa: SIM905
]
ROWS = {
    "relu": Row(each(F.relu, F.relu6, F.hardtanh, lambda x: F.hardtanh(x, 0.5, 2)), X),
    "clamp": Row(
        lambda x: (
            x.clamp(-1, 0.5),
            x.clamp(max=-0.2),
            x.clamp_min(1),
            x.clamp_max(0),
            x.clip(2, 1),
        ),
        X,
    ),
    "clamp_by_tensors": Row(
        lambda x, y: (x.clamp(y, y + 1), x.clamp(max=y), x.clamp_min(y), x.clamp_max(wave(7))),
        X,
        (5, 1),
        db=(28, 60),
    ),
    "leaky_relu": Row(each(F.leaky_relu, lambda x: F.leaky_relu(x, -2.0), F.rrelu), X),
    "prelu": Row(Each(nn.PReLU(), nn.PReLU(5)), X, db=WEIGHTED),
    "prelu_rank1": Row(nn.PReLU(), (40,)),
    "elu": Row(each(F.elu, F.selu, lambda x: F.celu(x, 0.5), lambda x: F.elu(x, 2.0)), X),
    "gelu": Row(each(F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.mish), X),
    "sigmoid": Row(each(torch.sigmoid, torch.tanh, F.logsigmoid, F.softsign, F.tanhshrink), X),
    "hardswish": Row(
        each(F.hardsigmoid, F.hardswish, lambda x: F.softplus(x, 2, 3)), X, db=(30, 50)
    ),
    "shrink": Row(
        each(F.hardshrink, F.softshrink, lambda x: F.threshold(x, 0.5, -2)), off_the_steps
    ),
    "glu": Row(each(F.glu, lambda x: F.glu(x, 0)), (4, 3, 6)),
    "abs": Row(each(torch.abs, torch.neg, torch.positive, torch.square), X),
    "sign": Row(each(torch.sign, torch.sgn, torch.signbit), off_the_steps),
    "rounding": Row(each(torch.floor, torch.ceil, torch.round, torch.trunc), off_the_steps),
    "rounding_whole_numbers": Row(
        each(torch.floor, torch.ceil, torch.round, torch.trunc), wholes(-50, 50, 64), db=(100, 100)
    ),
    "round_ties_to_even": Row(lambda x: (x / 2).round(), wholes(-20, 20, 64), db=(100, 100)),
    "round_decimals": Row(lambda x: x.round(decimals=1), X, db=(25, 35)),
    "frac": Row(torch.frac, off_the_steps, db=(28, 60)),
    "exp": Row(
        each(torch.exp, torch.expm1, torch.exp2, torch.sinh, torch.cosh), between(-2, 2, 3, 17)
    ),
    "log": Row(each(torch.log, torch.log1p, torch.log2, torch.log10), POSITIVE),
    "log_near_its_pole": Row(torch.log, lambda: torch.logspace(-2, 0, 64), db=(25, 55)),
    "roots": Row(each(torch.sqrt, torch.rsqrt, torch.reciprocal), POSITIVE),
    "sqrt_from_zero": Row(lambda x: x.relu().sqrt(), X, db=(28, 50)),
    "logit": Row(
        each(torch.logit, lambda x: x.logit(0.2)), between(0.05, 0.95, 3, 17), db=(30, 55)
    ),
    "erf": Row(each(torch.erf, torch.erfc, torch.erfinv), UNIT),
    "sin": Row(
        each(torch.sin, torch.cos, torch.sinc, torch.deg2rad, torch.rad2deg), between(-4, 4, 3, 17)
    ),
    "sin_of_many_turns": Row(each(torch.sin, torch.cos), between(-100, 100, 200), db=(38, 50)),
    "special": Row(each(torch.lgamma, torch.i0), POSITIVE),
    "more_special": Row(each(*SPECIAL), between(0.3, 0.95, *X)),
    "xlogy": Row(torch.xlogy, (3, 17), POSITIVE),
    "fake_quantize": Row(
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.5, 2, -4, 7),
        lambda: off_the_steps() + 0.25,
    ),
    "rotary_angles": Row(
        lambda n: [f(torch.cat([n * wave(8).abs()] * 2, -1)) * 0.5 for f in (torch.sin, torch.cos)],
        ints(0, 200, 6, 1),
        db=(32, 32),
    ),
    "tan": Row(each(torch.tan, torch.asin, torch.acos, torch.atan, torch.atanh), UNIT),
    "asinh": Row(each(torch.asinh, torch.acosh), between(1.1, 6, 3, 17)),
    "atan2": Row(
        lambda y, x: (torch.atan2(y, x), torch.atan2(y, torch.tensor(2.0))),
        off_zero,  # where x is negative, the angle jumps by a full turn as y passes zero
        X,
        cpu=["atan2.default"],
    ),
    "finite": Row(each(torch.isnan, torch.isinf, torch.isfinite, torch.nan_to_num), X),
    "chain_of_one_input": Row(
        lambda x: torch.where(x > 0, x * x.sigmoid(), (x / 2).exp() - 1).tanh() + 1, X
    ),
    "in_place_activations": Row(
        in_place(
            F.relu_,
            F.hardtanh_,
            F.elu_,
            F.leaky_relu_,
            lambda x: F.silu(x, True),
            lambda x: F.hardswish(x, True),
            lambda x: F.relu6(x, True),
        ),
        X,
        db=(28, 55),
    ),
    "in_place_functions": Row(
        in_place(
            torch.sigmoid_,
            torch.abs_,
            torch.neg_,
            lambda x: x.clamp_(0, 1),
            lambda x: x.pow_(2),
            lambda x: F.threshold_(x, 0.0, 0.0),
            lambda x: x.zero_() + 1,
        ),
        X,
        db=(28, 55),
    ),
    "in_place_arithmetic": Row(
        in_place(
            torch.Tensor.add_,
            torch.Tensor.sub_,
            torch.Tensor.mul_,
            torch.Tensor.div_,
            lambda x, y: x.addcmul_(y, y),
        ),
        X,
        between(1, 2, 7),
    ),
    "add": Row(
        lambda x, y: (x + y, x - y, torch.add(x, y, alpha=-2.5), torch.rsub(x, y, alpha=3)), X, X
    ),
    "add_to_itself": Row(lambda x: (x + x, x * x, x - x + 1, torch.maximum(x, x)), X),
    "add_scalars": Row(
        lambda x: (x + 1, 3 - x, torch.sub(x, 0.25, alpha=2), x + 1000, x + True),
        X,
        adds_constant=True,
    ),
    "add_constants": Row(
        lambda x: (x + wave(7), wave(5, 1) - x, x + wave(2, 5, 7), x + wave(3, 1, 1, 1)),
        X,
        db=WEIGHTED,
    ),
    "add_ranges_far_apart": Row(lambda x, y: x * 1e4 + y * 1e-3, X, X),
    "add_rank0": Row(lambda x, y: (x + y, x * y, y.tanh()), (), (), db=(28, 60)),
    "add_rank6": Row(lambda x, y: (x + y, y * x), (2, 3, 1, 2, 3, 4), (1, 3, 2, 1, 3, 1)),
    "add_two_way_broadcast": Row(
        lambda x, y, z: (x - y, z - x, x * z), (2, 1, 4, 1), (3, 1, 5), (1,)
    ),
    "add_long_axis": Row(lambda x, y: (x + y).tanh(), (70001,), (1,)),
    "add_channels_last": Row(lambda x, y: (x + y, y * x), channels_last(2, 3, 4, 5), (2, 3, 4, 5)),
    "mul": Row(lambda x, y: (x * y, x * -0.5, x * 1e-6, x * 0, x * 3), X, (7,)),
    "mul_by_scalar_alone": Row(lambda x: x * 2, X),
    "mul_constants": Row(
        lambda x: (x * wave(7), x * wave(5, 7), x * wave(2, 1, 1) + wave(7)), X, db=WEIGHTED
    ),
    "mul_by_other_types": Row(
        lambda x, n, m: (x * n, x * m, n / 4, x + m), X, ints(-5, 5, 7), mask(5, 1)
    ),
    "div": Row(
        lambda x, y: (x / y, x / -8, 2 / y, wave(17) / y, x / (wave(17) + 2)),
        (3, 17),
        POSITIVE,
        db=(26, 45),
    ),
    "div_by_either_sign": Row(
        lambda x, y: x / y,
        (4, 16),
        lambda: torch.randn(16).sign() * (torch.rand(16) + 0.5),
        db=(30, 55),
    ),
    "div_rounded": Row(
        lambda x: (
            torch.div(x, 0.5, rounding_mode="floor"),
            torch.div(x, -2, rounding_mode="trunc"),
            x // 1.5,
            torch.div(x, 3, rounding_mode=None),
        ),
        off_the_steps,
    ),
    "div_rounded_by_tensor": Row(
        lambda x, y: (x // y, torch.div(x, y, rounding_mode="trunc")),
        off_the_steps,
        wholes(1, 3, 16),
    ),
    "div_rounded_whole_numbers": Row(
        lambda x, y: (x // y, x % y, x // 3, x % 3), wholes(-30, 30, 4, 16), wholes(1, 7, 16)
    ),
    "remainder": Row(lambda x: (x % 1.5, x % -2, torch.fmod(x, 1.5)), off_the_steps),
    "remainder_by_tensor": Row(
        lambda x, y: (x % y, torch.fmod(x, y), 7.25 % y), off_the_steps, wholes(1, 3, 16)
    ),
    "pow": Row(lambda x: (x**2, x**3, x**1, x**0, 2**x), between(-2, 2, 3, 17)),
    "pow_fractional": Row(
        lambda x: (x**0.5, x**-1.5, x ** torch.tensor(1.7)), POSITIVE, db=(26, 55)
    ),
    "pow_of_tensors": Row(
        lambda x, y: (x**y, x ** wave(17), (wave(17) + 2) ** y), POSITIVE, UNIT, db=(28, 45)
    ),
    "pow_of_negative_base": Row(
        lambda x, y: x**y, between(-2, 2, 3, 17), wholes(0, 3, 17), db=(28, 45)
    ),
    "maximum": Row(
        lambda x, y: (
            torch.maximum(x, y),
            torch.min(x, y * 9),
            torch.max(x, wave(7)),
            torch.fmax(x, y),
            torch.fmin(x, y),
        ),
        X,
        (5, 1),
    ),
    "lerp": Row(
        lambda x, y: (
            torch.lerp(x, y, 0.3),
            torch.lerp(x, y, y.sigmoid()),
            torch.addcmul(x, x, y, value=2),
        ),
        X,
        X,
        db=(26, 55),
    ),
    "hypot": Row(
        lambda x, y: (torch.hypot(x, y), torch.logaddexp(x, y), torch.addcdiv(x, x, y.exp())),
        X,
        between(-1, 1, 7),
        db=STEEP,
    ),
}
test_row = as_test(ROWS)
