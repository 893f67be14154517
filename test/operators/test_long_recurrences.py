"""Recurrent layers that are quantized and optimized as one step, and unrolled only for Vela."""

import pytest
import torch
from helpers import TARGETS, U55, U85, Fn
from torch import nn

import torch_ethosu
from torch_ethosu._support.errors import SelfCheckError
from torch_ethosu.backends.delegate import build
from torch_ethosu.passes.canonicalize import recurrent_layers
from torch_ethosu.passes.legalize import arithmetic
from torch_ethosu.passes.optimize import rewrite, unroll
from torch_ethosu.quantizer.algorithms import statistics

slow = pytest.mark.slow


def everything(m, x, *state):
    y, final = m.rnn(x, *([state if len(state) > 1 else state[0]] if state else []))
    return y, *(final if isinstance(final, tuple) else [final])


def last_row(m, x):
    return (m.rnn(x)[0][:, -1],)


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(6, 8)
        self.register_buffer("h", torch.zeros(1, 1, 8))

    def forward(self, x):
        y, h = self.rnn(x, self.h)
        self.h.copy_(h)
        return (y,)


def model_of(rnn, fn=everything):
    return lambda: Fn(fn, rnn=rnn())


CASES = {
    "lstm": (model_of(lambda: nn.LSTM(6, 8)), [(18, 1, 6)]),
    "layers": (model_of(lambda: nn.LSTM(6, 8, 3), lambda m, x: m.rnn(x)[:1]), [(6, 2, 6)]),
    "gru_both_ways": (
        model_of(lambda: nn.GRU(6, 8, batch_first=True, bidirectional=True)),
        [(2, 9, 6)],
    ),
    "projected_with_state": (
        model_of(lambda: nn.LSTM(6, 8, proj_size=4, bidirectional=True)),
        [(9, 3, 6), (2, 3, 4), (2, 3, 8)],
    ),
    "relu_without_bias": (
        model_of(lambda: nn.RNN(6, 8, nonlinearity="relu", bias=False)),
        [(17, 1, 6), (1, 1, 8)],
    ),
    "last_row": (
        model_of(lambda: nn.RNN(6, 8, batch_first=True, bidirectional=True), last_row),
        [(1, 10, 6)],
    ),
    "classifier": (model_of(lambda: nn.RNN(6, 8, batch_first=True), last_row), [(1, 17, 6)]),
    "unbatched": (model_of(lambda: nn.GRU(6, 8)), [(17, 6)]),
    "streaming": (lambda: Streaming().eval(), [(17, 1, 6)]),
}


def compiled_case(name, target=U55, **options):
    torch.manual_seed(0)
    make, shapes = CASES[name]
    model, samples = make(), [tuple(map(torch.randn, shapes)) for _ in range(98)]
    options.setdefault("plain_calibration", True)
    compiled = torch_ethosu.compile(model, samples[0], target, calibration=samples[2:], **options)
    return model, compiled, samples[:2]


def worst_sqnr(model, compiled, samples):
    with torch.no_grad():
        pairs = [pair for x in samples for pair in zip(model(*x), compiled(*x), strict=True)]
    return min(10 * (a.square().sum() / (a - b).square().sum()).log10() for a, b in pairs)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param(name, target, marks=() if (name, target) == ("gru_both_ways", U85) else slow)
        for name in CASES
        for target in TARGETS
    ],
)
def test_a_long_layer_gives_the_modules_results_on_the_npu(name, target):
    model, compiled, samples = compiled_case(name, target, plain_calibration=target == U85)
    report = compiled.report(accuracy="none")
    assert (report.delegates, report.fallbacks) == (1, [])
    assert worst_sqnr(model, compiled, samples) > 24


def test_only_unrolling_and_what_follows_it_grow_with_the_length(monkeypatch):
    visit, work = rewrite.Sweep._visit, []

    def counted(*args):
        work[-1] += 1
        return visit(*args)

    monkeypatch.setattr(rewrite.Sweep, "_visit", counted)
    model, sizes = Fn(everything, rnn=nn.RNN(4, 4)), []
    for length in (20, 60):
        work.append(0)
        x = torch.randn(length, 1, 4)
        compiled = torch_ethosu.compile(model, x, calibration=[(x,)], plain_calibration=True)
        sizes.append(len(compiled._quantized.module.graph.nodes))
    assert work[0] == work[1] and sizes[0] == sizes[1]


@slow
def test_the_loop_and_its_unrolled_program_give_the_same_integers(monkeypatch):
    _, looped, samples = compiled_case("gru_both_ways")
    monkeypatch.setattr(build, "_must_unroll", lambda *_: True)
    _, unrolled, _ = compiled_case("gru_both_ways")
    torch.testing.assert_close(looped(*samples[0]), unrolled(*samples[0]), rtol=0, atol=0)


@slow
def test_an_operator_of_the_step_can_be_kept_on_the_cpu(monkeypatch):
    with pytest.warns(torch_ethosu.FallbackWarning, match="keep_on_cpu"):
        case = compiled_case("last_row", keep_on_cpu=[torch.ops.aten.tanh.default])
    assert worst_sqnr(*case) > 24


@slow
def test_quantize_gives_a_program_without_operators_of_our_own():
    model, x = Fn(everything, rnn=nn.RNN(4, 4)), torch.randn(17, 1, 4)
    program = torch_ethosu.quantize(model, x, calibration=[(x,)])
    assert not any("torch_ethosu" in str(node.target) for node in program.graph.nodes)
    assert worst_sqnr(model, program.module(), [(x,)]) > 28


@slow
def test_the_report_has_each_tensor_of_the_step_once():
    layers = compiled_case("lstm")[1].report(accuracy="layers").accuracy.layers
    assert 20 < len(layers) < 50  # a row for each tensor of all 18 steps would make hundreds
    assert min(layer.sqnr_db for layer in layers) > 20


@slow
def test_a_wrong_rule_and_a_wrong_unrolling_are_found(monkeypatch):
    stacked = unroll._stacked
    with monkeypatch.context() as patch, pytest.raises(SelfCheckError, match="unroll_scans"):
        patch.setattr(unroll, "_stacked", lambda rows, reverse: stacked(rows, not reverse))
        compiled_case("lstm")
    multiply = arithmetic.multiply
    monkeypatch.setattr(arithmetic, "multiply", lambda x, y, *rest: multiply(x, x, *rest))
    with pytest.raises(SelfCheckError, match="Legalization"):
        compiled_case("lstm")


@slow
def test_the_algorithms_see_what_they_would_in_the_unrolled_layer(monkeypatch):
    """With only the last row as a result, all else matters by way of later steps."""
    gather, found = statistics.Statistics._gather, []

    def recorded(self):
        gather(self)
        noise = self._simulation.measure().sqnr_db
        found.append((noise, sum(float(each.squares.sum()) for each in self.layers)))

    monkeypatch.setattr(statistics.Statistics, "_gather", recorded)
    compiled_case("classifier", plain_calibration=False)
    monkeypatch.setattr(recurrent_layers, "MIN_STEPS", 100)
    compiled_case("classifier", plain_calibration=False)
    (noise, gradients), (unrolled_noise, unrolled_gradients) = found
    assert noise == pytest.approx(unrolled_noise, abs=1.5)
    assert gradients == pytest.approx(unrolled_gradients, rel=0.1)


@slow
def test_a_first_step_that_forgets_only_zeros_is_not_taken_for_a_mask():
    torch.manual_seed(0)
    model, x = Fn(everything, rnn=nn.LSTM(6, 8)), torch.randn(3, 1, 6)
    program = torch_ethosu.quantize(model, x, calibration=[(x,)], plain_calibration=True)
    wide = [node for node in program.graph.nodes if node.args[-1:] == (torch.int16,)]
    assert max(node.args[1] for node in wide) * 2**15 < 10
