"""The program is judged against the caller's own module, which stays as it was."""

import collections
import copy
import itertools
import json
import operator
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import U55, Fn
from steps import compiled_and_warned as compiled
from torch import nn

import torch_ethosu as te
from torch_ethosu import runtime
from torch_ethosu._api.findings import OutputCheck
from torch_ethosu._api.spread import Spread
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.backends.settings import SETTINGS_KEY, Settings
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Reason, Refusal, Unsupported
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import Refused
from torch_ethosu.passes.optimize.rewrite import NotConverging


def with_attributes(forward, **attributes):
    model = Fn(forward, fc=nn.Linear(8, 8))
    vars(model).update(attributes)
    return model


def smoothed(m, x):
    m.h = x if m.h is None else 0.9 * m.h + x
    return m.h * 1


def windowed(m, x):
    m.frames.append(x)
    return sum(m.frames) / len(m.frames)


def warming_up(m, x):
    m.memory.calls += 1
    return x * 2 if m.memory.calls > 500 else x + 1


def every_tenth(m, x):
    m.calls += 1
    return x + 1 if m.calls % 10 else x * 2


@pytest.mark.parametrize(
    ("forward", "name", "value"),
    [
        (smoothed, "h", None),
        (windowed, "frames", []),
        (windowed, "frames", collections.deque(maxlen=3)),
        (warming_up, "memory", SimpleNamespace(calls=0)),
        (every_tenth, "calls", 0),
    ],
)
@pytest.mark.parametrize("scale", [1, 0], ids=["lively", "silent"])
def test_state_that_export_cannot_see_is_refused(forward, name, value, scale):
    model, before = with_attributes(forward, **{name: value}), repr(value)
    with pytest.raises(ValueError, match=rf"keeps state in self\.{name}.*register_buffer"):
        compiled(model, scale * torch.randn(4, 8))
    assert repr(getattr(model, name)) == before


def delay_line(m, x):
    m.memory = torch.cat([torch.zeros(200, 8) if m.memory is None else m.memory[1:], x])[-200:]
    return x + m.memory[0]


def queue(m, x):
    m.memory.append(x)
    return x + m.memory.pop(0)


def ring(m, x):
    m.ring[m.memory % 480] = x[0]
    m.memory += 1
    return x + m.ring[m.memory % 480]


def countdown(m, x):
    m.memory -= 1
    return x * (m.memory > 0)


def clock(m, x):
    m.memory += 0.01
    return x * (m.memory < 600)


@pytest.mark.parametrize(
    ("forward", "memory"),
    [
        (delay_line, None),
        (queue, [torch.zeros(1, 8)] * 100),
        (queue, [torch.zeros(1, 8)] * 300),
        (ring, 0),
        (countdown, 10**6),
        (clock, 0.0),
        (lambda m, x: x * (next(m.memory) < 100), iter(range(10**6))),
    ],
)
@pytest.mark.parametrize("has_methods", [False, True])
def test_state_that_acts_late_is_refused(forward, memory, has_methods):
    model, x = with_attributes(forward, memory=memory), torch.randn(1, 8)
    model.register_buffer("ring", torch.zeros(480, 8))
    with pytest.raises(ValueError, match=r"keeps state in self\.memory"):
        if has_methods:
            te.compile(model, methods={"forward": x}, calibration=[("forward", x)])
        else:
            compiled(model)


def test_a_tap_gets_no_long_run():
    called = mock.Mock()

    def forward(m, x):
        m.tap, _ = m.fc(x), called()
        return m.tap + 1

    compiled(with_attributes(forward))
    assert called.call_count < 30


def test_a_counter_that_is_never_used_is_harmless():
    def forward(m, x):
        m.totals = (m.totals[0] + 1, m.totals[1] + 0.5)
        return m.fc(x)

    model = with_attributes(forward, totals=(0, 0.0))
    assert compiled(model)[1] == "" and model.totals == (0, 0.0)


def test_state_in_a_closure_is_refused():
    count = itertools.count()
    with pytest.raises(ValueError, match=r"in call 1.*a global or a closure"):
        compiled(Fn(lambda x: x + next(count)))


def test_a_difference_is_reported_where_noise_takes_an_index_out_of_range():
    count, table = itertools.count(), torch.rand(1 << 20)
    with pytest.raises(ValueError, match="does not compute what the model does"):
        compiled(Fn(lambda x: table[(x * 0 + (len(table) - 1)).long()] + next(count)))


def test_caches_and_taps_are_harmless_and_the_module_is_not_changed():
    def forward(m, x):
        if m.cache is None:
            m.cache = torch.arange(8.0) / 8
        m.calls += 1
        m.last = m.fc(x)
        m.log.append(m.last)
        return m.last + m.cache

    model = with_attributes(forward, cache=None, calls=0, log=[], lock=threading.Lock())
    model.last = last = model.fc.weight * 2  # deepcopy refuses this, and the lock
    program, said = compiled(model)
    assert not said
    assert program.report().accuracy.outputs[0].sqnr_db > 30
    assert (model.cache, model.calls, model.log) == (None, 0, [])
    assert model.last is last


def test_a_closure_over_the_module_reaches_neither_its_state_nor_later_weights():
    model = Fn(None, fc=nn.Linear(8, 8), total=torch.zeros(1, 8))
    model.fn = lambda _, x: model.fc(x) + model.total.mul_(0.5).add_(x)
    program, said = compiled(model)
    with torch.no_grad():
        model.fc.weight.neg_()
    assert program.report(torch.randn(8, 8) / 2).accuracy.outputs[0].sqnr_db > 25
    assert not said
    assert not model.total.any()


@pytest.mark.parametrize(
    "step", [lambda n: n.add_(1), lambda n: operator.iadd(n, 1), lambda n: torch.add(n, 1, out=n)]
)
def test_export_does_not_advance_a_counter_in_a_closure(step):
    count = torch.zeros(8)
    program, _ = compiled(Fn(lambda x: x + step(count)))
    assert not count.any()
    got = [program(torch.zeros(1, 8)).mean().item() for _ in range(2)]
    assert got == pytest.approx([1, 2], abs=0.2)


def doubling_its_data(m, x):
    y = m.fc(x)
    y.data.mul_(2)
    return y


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.fc(x).data * 2,
        lambda m, x: nn.functional.linear(x, m.fc.weight.data.sign()),
        doubling_its_data,
    ],
)
def test_the_data_attribute_is_a_view(forward):
    model, x = Fn(forward, fc=nn.Linear(8, 8)), torch.randn(1, 8) / 2
    assert sqnr_db(model(x).detach(), compiled(model)[0](x)) > 25


@pytest.mark.parametrize(
    "forward", [lambda x: x.T.view(-1) * 2, lambda x: x.as_strided((4, 4), (1, 2)) * 2]
)
def test_the_data_takes_the_strides_of_a_transposed_example(forward):
    example, x = torch.rand(2, 8, 6).mT
    program = te.compile(Fn(forward), example, calibration=torch.rand(8, 6, 8))
    assert sqnr_db(forward(x.clone()), program(x)) > 35


@pytest.mark.parametrize(
    ("model", "error", "cause"),
    [
        (nn.LazyLinear(4), ValueError, "'weight' of a lazy module .* call the model once"),
        (Fn(lambda x: (-x, "label")), TypeError, "returns the string 'label'"),
        (Fn(lambda x: copy.deepcopy(x)), ValueError, r"exported at .*test_own_module\.py"),
    ],
)
def test_more_refusals_name_their_cause(model, error, cause):
    with pytest.raises(error, match=cause):
        compiled(model)


def test_a_stream_is_judged_along_its_whole_length():
    def step(m, x):
        return (m.fc(x + m.last), m.last.copy_(x))[0]

    model, data = (
        Fn(step, fc=nn.Linear(8, 8, bias=False), last=torch.zeros(1, 8)),
        torch.randn(40, 8),
    )
    data[:20] *= 0.002
    program, said = compiled(model, data, calibration=iter(data))
    accuracy = program.report().accuracy
    assert (said, accuracy.samples) == ("", 40)
    assert accuracy.outputs[0].sqnr_db > 30


@pytest.mark.parametrize(("is_stream", "most"), [(False, 17), (True, 1024)])
def test_the_kept_samples_are_spread_over_the_data(is_stream, most):
    spread = Spread(lambda _: is_stream)
    assert sum(1 for _ in spread.watch([index] for index in range(5000))) == 5000
    kept = [index for (index,) in spread.samples]
    assert kept == sorted(set(kept))
    assert {index // 1000 for index in kept} == {0, 1, 2, 3, 4}
    assert len(kept) <= most


def test_compile_warns_of_small_values_that_large_ones_hide():
    program, said = compiled(
        Fn(torch.neg), torch.randn(16, 8) * torch.tensor([100] * 6 + [0.2] * 2)
    )
    assert "output 0 is poor at indices 6 to 7 of axis 1" in said
    with pytest.warns(te.AccuracyWarning):
        report = program.report()
    assert report.accuracy.outputs[0].sqnr_db > 35
    assert any("indices 6 to 7" in text for text in report.warnings)


def problems(want, step):
    check = OutputCheck()
    for x in want:
        check.add(x, (x / step).round() * step if x.is_floating_point() else step(x))
    check.flush()
    return " ".join(check.problems(must_be_exact=False))


def test_what_counts_as_a_poor_slice():
    maps = torch.randn(16, 1, 6, 5, 5)
    by_channel = torch.tensor([1, 1, 1, 0.001, 1, 1]).view(6, 1, 1)
    assert "at index 3 of axis 1" in problems(maps * by_channel, 0.03)
    assert "constant there" in problems(maps * by_channel, 0.03)
    assert "is constant" in problems(100 + maps / 50, 0.4)
    # Dead ReLUs, logits near zero and unlikely classes are all as they should be.
    assert not problems((maps * by_channel - 0.002).relu(), 0.03)
    assert not problems(torch.linspace(-3, 3, 11) + torch.randn(16, 1, 11) / 30, 0.025)
    assert not problems((3 * torch.randn(16, 1, 10) - torch.arange(10)).softmax(2), 1 / 255)


def test_integers_that_differ_are_reported():
    classes = torch.randint(10, (20, 1))
    assert not problems(classes, lambda x: x)
    calls = itertools.count()
    assert "in 1 of 20 values" in problems(classes, lambda x: x + (next(calls) == 3))


def test_nan_against_numbers_is_not_exact():
    data = torch.rand(16, 8) + 0.1
    program, said = compiled(Fn(torch.sqrt), data)
    with pytest.warns(te.AccuracyWarning, match="NaN or infinite in 128 of the model's 128"):
        assert program.report(-data).accuracy.outputs[0].is_poor
    assert not said


def test_a_random_output_is_reported_as_such():
    _, said = compiled(Fn(lambda x: (x * 2, x + torch.rand(1, 8))))
    assert "output 1 is random" in said
    assert "output 0" not in said


def test_the_advice_leaves_out_what_is_done():
    model = Fn(lambda x: (x + 1e5 * x.flip(1)).flip(1) - 1e5 * x)
    assert "min_sqnr" in compiled(model)[1]
    said = compiled(model, activation_bits=16)[1]
    assert "is poor" in said
    assert not any(word in said for word in ("min_sqnr", "16", "weights"))


class Difference(nn.Module):
    def forward(self, a, scale=2, b=None, c=None):
        return a - b


class Minus(nn.Module):
    def forward(self, a, b):
        return a - b


def test_arguments_are_in_the_order_of_forward_everywhere():
    a, b = torch.randn(16, 8) * 4, torch.rand(16, 8)
    with pytest.warns(UserWarning, match=r"in the order of forward, \(a, b\)"):
        program = te.compile(Minus(), {"b": b[:1], "a": a[:1]}, calibration=(a, b))
    x, y = a[:1], b[:1]
    for got in (program(x, y), program(b=y, a=x), runtime.load(program.pte)(x, y)[0]):
        assert sqnr_db(x - y, got) > 30
    assert [port.name for port in program.report(accuracy="none").inputs] == ["a", "b"]


def test_a_position_that_the_example_skipped_is_refused():
    a = torch.randn(1, 8)
    program = te.compile(Difference(), {"a": a, "b": -a}, calibration=[(a, -a)])
    assert sqnr_db(2 * a, program(a, b=-a)) > 30
    with pytest.raises(TypeError, match="no argument 'scale', so give 'b' by name"):
        program(a, -a)


def test_compiles_in_threads_take_turns():
    model, data = nn.Linear(8, 4).eval(), torch.randn(4, 8)
    with ThreadPoolExecutor(3) as pool:
        programs = pool.map(lambda _: te.compile(model, data[:1], calibration=data).pte, range(3))
    assert len(set(programs)) == 1


@pytest.mark.parametrize(
    "error",
    [
        te.SramLimitError("too small", 7),
        te.AccuracyError("too noisy", 12.5),
        te.SelfCheckError("wrong", stage="legalize"),
        te.VelaError("refused"),
        te.AccuracyWarning("poor"),
        te.FallbackWarning("slow"),
        runtime.ExecutionError("cause", "detail"),
        Unsupported(Reason.NO_RULE, "no rule"),
        Refused(Origin("add", "aten.add"), Refusal(Reason.NO_RULE, "no rule")),
        NotConverging(3, collections.Counter(rule=1)),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_survive_pickling(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_the_version_of_a_compile_spec_is_checked():
    settings = Settings(Target.named(U55), None)

    def decoded(version):
        fields = json.loads(settings.encode()) | {"version": version}
        return Settings.decode([SimpleNamespace(key=SETTINGS_KEY, value=json.dumps(fields))])

    assert decoded(1) == settings
    with pytest.raises(ValueError, match="format version 99"):
        decoded(99)
