"""Branches and loops."""

import pytest
import torch
from helpers import U55, U85, Fn
from operators.table import CONFIGS, WEIGHTED, Row, as_test, ints, mask
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from torch_ethosu import testing

X = (4, 8)


def either_sign():
    return torch.rand(X) + torch.randint(2, ()) * 3 - 2


def nested(x, flag):
    def inner(y):
        return torch.cond(flag, torch.sin, torch.cos, (y,))

    return torch.cond(x.sum() > 0, inner, torch.abs, (x,))


def three_times(m, x):
    def body(count, y):
        return count + 1, m.fc(y).tanh()

    return torch.while_loop(lambda count, _: count < 3, body, (torch.tensor(0), x))[1]


def without_gradients(x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return x.tanh() + x


ROWS = {
    "cond": Row(lambda x: torch.cond(x.mean() > 0, torch.tanh, lambda y: y * y, (x,)), either_sign),
    "cond_with_weights": Row(
        Fn(
            lambda m, x, p: torch.cond(
                p, lambda y: (m.a(y), y + 1), lambda y: (m.b(y).relu(), y - 1), (x,)
            ),
            a=nn.Linear(8, 5),
            b=nn.Linear(8, 5),
        ),
        X,
        mask(1),
        db=WEIGHTED,
        adds_constant=True,
    ),
    "cond_guards_a_domain": Row(
        lambda x: torch.cond(x.min() > 0, torch.sqrt, torch.neg, (x,)), either_sign
    ),
    "cond_on_an_integer": Row(
        lambda n: torch.cond(n[0] > 0, lambda k: k * 2, lambda k: k - 7, (n,)),
        ints(-5, 5, 4),
    ),
    "cond_nested": Row(nested, either_sign, mask()),
    "while_loop_of_known_length": Row(Fn(three_times, fc=nn.Linear(8, 8)), X, db=(28, 36)),
    "scan": Row(
        lambda x: scan(lambda total, row: (total / 2 + row, total.tanh()), torch.zeros(8), x), X
    ),
    "map": Row(lambda x, y: map_rows(lambda row, other: row * other, x, y), X, (8,)),
    "no_grad_and_autocast": Row(without_gradients, X),
}
test_row = as_test(ROWS)


def grow_until_large(x, step):
    def body(count, y):
        return count + 1, y * 1.5 + step

    return torch.while_loop(lambda _, y: y.max() < 10, body, (torch.tensor(0), x))


def refine(m, x, times):
    def body(left, y):
        return left - 1, (m.fc(y) + x).tanh()

    return torch.while_loop(lambda left, _: left > 0, body, (times, torch.zeros_like(x)))[1]


LOOP_FLOWS = [pytest.param("three-object", marks=pytest.mark.slow), "compile"]
GROWING = [(torch.linspace(0, top, 16), torch.full((16,), 0.25)) for top in (0.5, 3.0, 8.0, 20.0)]


@pytest.mark.parametrize("flow", LOOP_FLOWS)
@pytest.mark.parametrize("bits", CONFIGS)
def test_a_loop_runs_as_often_as_its_data_says(bits, flow):
    result = testing.check(
        Fn(grow_until_large),
        GROWING[0],
        U85,
        config=CONFIGS[bits],
        calibration=GROWING,
        flow=flow,
        min_sqnr=30,
    )
    assert [int(count) for count, _ in result.outputs] == [6, 3, 1, 0]


@pytest.mark.parametrize(
    ("bits", "flow", "fold_quantize"),
    [
        (8, "three-object", True),
        pytest.param(16, "three-object", False, marks=pytest.mark.slow),
        (8, "compile", True),
    ],
)
def test_a_loop_with_weights_and_a_count_given_at_run_time(bits, flow, fold_quantize):
    calls = [(torch.randn(X), torch.tensor(times)) for times in (1, 4, 0, 2)]
    testing.check(
        Fn(refine, fc=nn.Linear(8, 8)),
        calls[0],
        U85,
        config=CONFIGS[bits],
        calibration=calls,
        flow=flow,
        fold_quantize=fold_quantize,
        min_sqnr=30,
    )


@pytest.mark.parametrize("flow", LOOP_FLOWS)
def test_the_u55_says_why_it_cannot_loop(flow):
    with pytest.raises(NotImplementedError, match="only the Ethos-U85 runs a loop"):
        testing.check(Fn(grow_until_large), GROWING[0], U55, calibration=GROWING, flow=flow)
