"""A fault in any stage is caught, and blamed on that stage."""

import dataclasses
from unittest import mock

import pytest
import torch
from helpers import U55, U85, Fn
from torch import nn

import torch_ethosu as te
from torch_ethosu import runtime
from torch_ethosu.backends.compiler import pipeline
from torch_ethosu.passes.canonicalize import pipeline as canonicalization
from torch_ethosu.passes.ir import DType, build, ops
from torch_ethosu.passes.legalize import registry
from torch_ethosu.passes.legalize.tensors import Const
from torch_ethosu.passes.optimize import pipeline as optimizer
from torch_ethosu.passes.optimize.rewrite import Rules, inexact, substitute
from torch_ethosu.testing import check

aten = torch.ops.aten


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.squash, self.head = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Linear(8, 16)

    def forward(self, x):
        return self.head(self.squash(self.conv(x)).amax((2, 3)))


def in_one_call(model=None, target=U55, **options):
    data = torch.randn(8, 3, 6, 6)
    return te.compile((model or Net()).eval(), data[:1], target, calibration=data, **options)


def with_three_objects():
    check(Net().eval(), (torch.randn(1, 3, 6, 6),), min_sqnr=None, reference_model=False)


FLOWS = pytest.mark.parametrize("flow", [in_one_call, with_three_objects])


def blamed(stage, flow=in_one_call, **options):
    with pytest.raises(te.SelfCheckError) as caught:
        flow(**options)
    assert caught.value.stage == stage
    return str(caught.value)


def test_export_that_differs_from_the_module_is_refused_with_the_node():
    def forward(m, x):
        y = m.conv(x)
        return (y.sin() if torch.compiler.is_exporting() else y.cos()) + 1

    with pytest.raises(ValueError, match=r"(?s)torch.export's graph does not.*aten.sin.*py:\d+"):
        in_one_call(Fn(forward, conv=nn.Conv2d(3, 4, 1)))


def tanh_to_sigmoid(editor):
    for node in editor.graph.find_nodes(op="call_function", target=aten.tanh.default):
        node.target = aten.sigmoid.default


@FLOWS
def test_a_canonicalization_step_is_named_with_its_node(monkeypatch, flow):
    steps = canonicalization.STEPS
    monkeypatch.setattr(canonicalization, "STEPS", [*steps[:8], tanh_to_sigmoid, *steps[8:]])
    message = blamed("canonicalize", flow)
    assert "step tanh_to_sigmoid" in message
    assert "aten.tanh.default in module 'squash'" in message


def test_a_failure_before_the_backend_leaves_the_exported_graph(monkeypatch, tmp_path):
    monkeypatch.setattr(canonicalization, "STEPS", [*canonicalization.STEPS, tanh_to_sigmoid])
    spec = te.EthosUCompileSpec(U55).dump_intermediate_artifacts_to(str(tmp_path / "new"))
    message = blamed("canonicalize", target=spec)
    assert message in (tmp_path / "new/compile.error").read_text()
    assert "aten.tanh" in (tmp_path / "new/exported.graph").read_text()


def test_a_step_that_loses_state_shows_in_the_second_call(monkeypatch):
    def forget(editor):
        for node in editor.graph.find_nodes(op="call_function", target=aten.copy_.default):
            editor.graph.erase_node(node)

    monkeypatch.setattr(canonicalization, "STEPS", [*canonicalization.STEPS, forget])
    model = Fn(lambda m, x: (x + m.last, m.last.copy_(x))[0], last=torch.zeros(1, 3, 6, 6))
    assert "step forget changed the model's float results: in call 2" in blamed(
        "canonicalize", model=model
    )


def test_rounding_that_flips_a_comparison_is_no_fault():
    """Folding the batch norm moves values that lie exactly on the threshold."""
    conv, norm = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8).eval()
    norm.running_var.uniform_(0.5, 2)
    x = torch.randn(1, 3, 6, 6)
    edge = norm(conv(x)).detach()
    model = Fn(lambda m, x: m.norm(m.conv(x)) >= m.edge, conv=conv, norm=norm, edge=edge)
    with pytest.warns(te.AccuracyWarning):
        te.compile(model, x, calibration=x)


def scale_weights_in_the_rule(monkeypatch, factor):
    def with_fault(rule):
        def lower(context, *args, **kwargs):
            args = [
                Const(x.tensor * factor) if isinstance(x, Const) and x.rank == 2 else x
                for x in args
            ]
            return rule.lower(context, *args, **kwargs)

        return dataclasses.replace(rule, lower=lower)

    for op in (aten.linear.default, aten.addmm.default):  # ExecuTorch makes the second
        monkeypatch.setitem(registry.rules(), op, with_fault(registry.rule_of(op)))


@FLOWS
@pytest.mark.parametrize("factor", [-1, 1.05, 0.95])
def test_a_wrong_rule_is_named(monkeypatch, flow, factor):
    scale_weights_in_the_rule(monkeypatch, factor)
    message = blamed("legalize", flow)
    assert "aten.linear.default in module 'head'" in message
    assert "a bug in torch_ethosu" in message


def test_a_wrong_rule_is_caught_in_16_bits(monkeypatch):
    scale_weights_in_the_rule(monkeypatch, 1.05)
    blamed("legalize", target=U85, activation_bits=16)


def test_a_coarse_rounding_between_layers_is_no_fault():
    model, data = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), torch.randn(4, 32)
    with torch.no_grad():
        model[1].bias[0], model[2].weight[:, 0] = 100, 0
    with pytest.warns(te.AccuracyWarning, match="output 0 is poor"):
        te.compile(model.eval(), data[:1], calibration=data)


def negate_weights(graph, _):
    def change(_, v):
        if v.op is not ops.CONV2D or v.inputs[1].shape[1] != 3:
            return v
        x, weights, bias = v.inputs
        return v.rebuilt(x, build.const(-weights.data, weights.dtype), bias)

    return substitute(graph, change)


@FLOWS
def test_a_pass_that_negates_weights_is_named(monkeypatch, flow):
    monkeypatch.setitem(optimizer._BEFORE_CHOOSING, "fit_windows", negate_weights)
    message = blamed("optimize", flow)
    assert "pass fit_windows" in message
    assert "aten.conv2d.default in module 'conv'" in message


@pytest.mark.filterwarnings("ignore:the command stream is not checked")
@pytest.mark.parametrize(
    "error", [runtime.EmulatorUnavailable("it is missing"), runtime.ExecutionError("hazard", "")]
)
def test_a_pass_is_named_although_the_stream_does_not_run(monkeypatch, error):
    monkeypatch.setitem(optimizer._BEFORE_CHOOSING, "fit_windows", negate_weights)
    monkeypatch.setattr(runtime, "run_payload", mock.Mock(side_effect=error))
    assert "pass fit_windows" in blamed("optimize")


def nudge_tables(monkeypatch, steps, bound):
    """Adds a rewrite that moves a lookup table's results, and is marked with a bound."""
    rules, done = Rules(), set()

    @rules.on(ops.TABLE)
    @inexact(steps=bound)
    def nudge(v, _):
        if v.origin not in done:
            done.add(v.origin)
            return v.rebuilt(table=(v.table.astype(int) + steps).clip(-128, 127).astype("i1"))

    monkeypatch.setitem(optimizer._BEFORE_CHOOSING, "merge_reductions", rules)


def test_an_inexact_rewrite_may_use_its_bound_and_no_more(monkeypatch):
    nudge_tables(monkeypatch, steps=1, bound=1)
    in_one_call()
    nudge_tables(monkeypatch, steps=2, bound=1)
    assert "rewrite nudge is off by 2 steps" in blamed("optimize")


def test_an_inexact_rewrite_does_not_hide_a_later_fault(monkeypatch):
    nudge_tables(monkeypatch, steps=1, bound=1)
    optimize = pipeline.optimize
    monkeypatch.setattr(pipeline, "optimize", lambda *xs: negate_weights(optimize(*xs), None))
    assert "pass optimize" in blamed("optimize")


@pytest.mark.parametrize("input_dtype", [torch.float32, torch.uint8])
def test_a_stream_that_is_wrong_only_on_real_data_is_caught(monkeypatch, input_dtype):
    run = runtime.run_payload

    def wrong_for_two_levels(payload, inputs):
        is_real = len(set(inputs[0].ravel())) == 2
        return [x ^ is_real for x in run(payload, inputs)]

    monkeypatch.setattr(runtime, "run_payload", wrong_for_two_levels)
    data = (torch.randn(8, 3, 6, 6) > 0).float()
    with pytest.raises(te.SelfCheckError, match="Vela made a wrong") as caught:
        te.compile(Net().eval(), data[:1], calibration=data, input_dtype=input_dtype)
    assert caught.value.stage == "vela"


def test_the_three_objects_take_the_example_as_their_real_sample(monkeypatch):
    run, seen = runtime.run_payload, []
    monkeypatch.setattr(runtime, "run_payload", lambda p, xs: (seen.append(xs[0]), run(p, xs))[1])
    check(Net().eval(), ((torch.randn(1, 3, 6, 6) > 0).float(),), reference_model=False)
    assert len(set(seen[0].ravel())) == 2


def test_without_the_self_check_only_the_finished_program_shows_a_fault(monkeypatch):
    scale_weights_in_the_rule(monkeypatch, -1)
    monkeypatch.setitem(optimizer._BEFORE_CHOOSING, "fit_windows", negate_weights)
    monkeypatch.setattr(canonicalization, "STEPS", [tanh_to_sigmoid, *canonicalization.STEPS])
    with pytest.warns(te.AccuracyWarning, match="output 0 is poor"):
        in_one_call(self_check=False)


def test_a_failed_compile_dumps_its_artifacts(monkeypatch, tmp_path):
    monkeypatch.setitem(optimizer._BEFORE_CHOOSING, "fit_windows", negate_weights)
    spec = te.EthosUCompileSpec(U55).dump_intermediate_artifacts_to(str(tmp_path))
    message = blamed("optimize", target=spec)
    suffixes = {path.suffix for path in tmp_path.glob("delegate0.*")}
    assert suffixes == {".tosa", ".ir", ".flags", ".legalized", ".error"}
    assert (tmp_path / "delegate0.error").read_text() == message + "\n"
    assert f"{DType.INT8}[8, 3, 3, 3] = CONST" in (tmp_path / "delegate0.legalized").read_text()
