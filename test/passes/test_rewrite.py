"""The rewrite driver and the workaround loop: their counts, their trace, and their convergence."""

import pytest
from property.patterns import I8, I16, case, combined, new

from torch_ethosu.passes import vela_workarounds
from torch_ethosu.passes.ir import build, ops
from torch_ethosu.passes.ir.target import MAX_AXIS, Target
from torch_ethosu.passes.optimize.rewrite import NotConverging, Rules
from torch_ethosu.passes.optimize.rewrite_trace import TRACE_VARIABLE, trace_rewrites
from torch_ethosu.passes.optimize.simplify import simplify
from torch_ethosu.passes.vela_workarounds import WORKAROUNDS, apply_workarounds
from torch_ethosu.passes.vela_workarounds.fusion_model import BOTH, Workaround, copy, workaround

U55 = Target.named("u55-128")


def clamps(count):
    x = new(I16, 4)
    for step in range(count):
        x = build.clamp(x, step - 100, 100)
    return case(x)[0]


def test_matches_are_counted_by_rule():
    graph = clamps(3)
    with trace_rewrites() as outer:
        with trace_rewrites() as inner:
            result = simplify(graph, U55)
        simplify(clamps(2), U55)
    assert (inner.counts, outer.counts) == ({"merge_clamps": 2}, {"merge_clamps": 3})
    assert inner.matches[0].before is graph.outputs[0].inputs[0]
    assert inner.matches[-1].after is result.outputs[0]


@pytest.mark.parametrize("setting", ["1", "0", ""])
def test_the_environment_variable_prints_the_trace(monkeypatch, capsys, setting):
    monkeypatch.setenv(TRACE_VARIABLE, setting)
    simplify(clamps(2), U55)
    text = "merge_clamps: int16[4]\n  before: CLAMP(CLAMP(int16[4]))\n  after:  CLAMP(int16[4])\n"
    assert capsys.readouterr().err == (text if setting == "1" else "")


def one_change_in_each_sweep(lowest):
    rules, seen = Rules(), set()

    @rules.on(ops.CLAMP)
    def lower_the_bound(v, sweep):
        if sweep in seen or v.low <= lowest:
            return None
        seen.add(sweep)
        return v.rebuilt(low=v.low - 1)

    return rules


def test_rules_run_for_as_many_sweeps_as_they_need():
    assert one_change_in_each_sweep(-120)(clamps(1), U55).outputs[0].low == -120


def test_rules_that_do_not_converge_are_named():
    with pytest.raises(NotConverging, match=r"last sweep: lower_the_bound \(1\)"):
        one_change_in_each_sweep(I16.min)(clamps(1), U55)


def test_a_workaround_that_does_not_converge_is_named(monkeypatch):
    @workaround(BOTH, ops.CLAMP)
    def always_copy(_old, new, _fusion):
        return new.rebuilt(copy(new.inputs[0]))

    monkeypatch.setitem(WORKAROUNDS, "always_copy", always_copy)
    with trace_rewrites() as trace, pytest.raises(NotConverging, match=r"always_copy \(1\)"):
        apply_workarounds(clamps(1), U55)
    assert trace.counts["always_copy"] > 1


def test_a_window_too_deep_for_a_convolution_gets_one_copy():
    x = new(I8, 1, 2, 2, MAX_AXIS + 1)
    pool = ops.MAX_POOL2D(combined(ops.ADD, x, x), kernel=(2, 2), stride=(2, 2), pad=(1,) * 4)
    with trace_rewrites() as trace:
        apply_workarounds(case(pool)[0], U55)
    assert trace.counts["short_rolling_buffer"] == 1


def test_every_workaround_has_a_place_in_the_order():
    modules = [item for item in vars(vela_workarounds).values() if isinstance(item, type(ops))]
    items = [item for module in modules for item in vars(module).values()]
    assert {item.name for item in items if isinstance(item, Workaround)} == set(WORKAROUNDS)
