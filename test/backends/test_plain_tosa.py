"""Programs for the two TOSA targets compile, run on the reference model, and are checked."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from helpers import Fn
from torch import nn

import torch_ethosu as te
from torch_ethosu import runtime, testing
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compiler import plain_tosa
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir import ops
from torch_ethosu.passes.legalize import registry
from torch_ethosu.passes.optimize.rewrite import substitute
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.scripts.cli import main

INT, FP = "TOSA-1.0+INT", "TOSA-1.0+FP"
X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
slow = pytest.mark.slow
both = pytest.mark.parametrize(("target", "db"), [(INT, 25), (FP, 100)])


def layers():
    return nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4)).eval()


def partitioner(**options):
    return te.EthosUPartitioner(te.EthosUCompileSpec(FP), **options)


@pytest.fixture(scope="module")
def pte():
    return te.compile(Fn(torch.tanh), X, FP).pte


@both
def test_a_compiled_model_runs_and_is_measured(target, db):
    model = layers()
    compiled = te.compile(model, X[:4], target, calibration=X, plain_calibration=True)
    assert sqnr_db(model(X[:4]).detach(), compiled(X[:4])) > db
    assert torch.equal(runtime.run(compiled.pte, [X[:4]])[0], compiled(X[:4]))
    report = compiled.report(accuracy="layers" if target == FP else "outputs")
    assert (report.target, report.delegates) == (target, 1)
    assert report.accuracy.outputs[0].sqnr_db > db


@both
@pytest.mark.parametrize("flow", ["compile", pytest.param("three-object", marks=slow)])
def test_eq_scalar_pow_and_layer_norm(target, db, flow):
    model = Fn(lambda m, x, n: (n == 2, x**2, x.abs() ** 1.5, m.norm(x)), norm=nn.LayerNorm(16))
    inputs = X, torch.arange(-8.0, 8.0)
    assert "eq.Scalar" in str(torch.export.export(model, inputs).graph)
    testing.check(model, inputs, target, flow=flow, min_sqnr=db)


@both
@slow
def test_a_concat_of_70_keeps_to_level_8k(target, db):
    inputs = tuple(torch.randn(70, 1, 16))
    result = testing.check(Fn(lambda *xs: torch.cat(xs, 1)), inputs, target, min_sqnr=db)
    (delegate,) = read_pte(result.pte).method().delegates
    zeros = np.zeros((70, 1, 16), np.float32 if target == FP else np.int8)
    assert tosa.run_reference(delegate.data, list(zeros), level_8k=True)[0].shape == (1, 1120)


@slow
def test_a_kernel_beyond_level_8k_runs_on_the_cpu():
    model, x = nn.Conv1d(1, 1, 8200), torch.randn(1, 1, 8203)
    with pytest.warns(te.FallbackWarning, match="level 8K.*kernel size is 8,200"):
        testing.check(model, [x], FP, delegates=0, cpu_operators=None, min_sqnr=80)


@both
@slow
def test_the_command_line_compiles_runs_and_evaluates(target, db, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = layers()
    torch.export.save(torch.export.export(model, (X[:4],)), "model.pt2")
    np.save("x.npy", X.numpy())
    options = ["--target", target, "--calibration", "x.npy", "-o", "m.pte"]
    assert not main(["compile", "model.pt2", *options, "--report", "r.json", "--report", "r.html"])
    assert json.loads((tmp_path / "r.json").read_text())["accuracy"]["outputs"][0]["sqnr_db"] > db
    assert not main(["run", "m.pte", "--input", "x.npy", "-o", "y.npy"])
    assert sqnr_db(model(X).detach(), torch.from_numpy(np.load("y.npy"))) > db
    assert not main(["evaluate", "model.pt2", "m.pte", "--data", "x.npy"])
    assert not main(["inspect", "m.pte"])
    assert "TOSABackend" in capsys.readouterr().out


def test_the_partitioner_alone_lowers_a_float_model_and_leaves_it_unchanged():
    model = Fn(
        lambda m, ids: m.net(m.table(ids)).argmax(-1), net=layers(), table=nn.Embedding(9, 16)
    )
    ids = torch.arange(9)
    exported = torch.export.export(model, (ids,))
    before = str(exported.graph)
    program = to_edge_transform_and_lower(exported, partitioner=[partitioner()]).to_executorch()
    assert str(exported.graph) == before
    assert [each.backend for each in read_pte(program.buffer).method().delegates] == ["TOSABackend"]
    assert torch.equal(runtime.run(program.buffer, [ids])[0], model(ids))


@slow
def test_an_edge_program_is_lowered_and_runs_in_executorchs_own_runtime():
    model = layers()
    edge = to_edge(torch.export.export(model, (X,))).to_backend(partitioner())
    pte = edge.to_executorch().buffer
    assert not read_pte(pte).method().cpu_operators
    runtime.register()
    from executorch.runtime import Runtime

    (got,) = Runtime.get().load_program(pte).load_method("forward").execute([X])
    assert sqnr_db(model(X).detach(), got) > 100


@slow
def test_keep_on_cpu_splits_a_float_model():
    kept = partitioner(keep_on_cpu=[nn.ReLU])
    with pytest.warns(te.FallbackWarning, match="keep_on_cpu names it"):
        options = {"delegates": 2, "cpu_operators": ["aten.relu.default"], "min_sqnr": 100}
        testing.check(layers(), [X], FP, partitioner=kept, **options)


@slow
def test_dynamic_shapes_stay_on_the_cpu():
    exported = torch.export.export(
        layers(), (X,), dynamic_shapes=[{0: torch.export.Dim("n", max=40)}]
    )
    with pytest.warns(te.FallbackWarning, match="dynamic"):
        pte = to_edge_transform_and_lower(exported, partitioner=[partitioner()]).to_executorch()
    assert sqnr_db(exported.module()(X[:5]).detach(), runtime.run(pte.buffer, [X[:5]])[0]) > 100


@slow
def test_a_quantized_model_keeps_its_roundings_where_both_profiles_are_declared():
    quantized = te.quantize(layers(), X, INT, calibration=X, plain_calibration=True)
    compiled = te.compile(quantized, target="TOSA-1.0+INT+FP")
    assert not read_pte(compiled.pte).method().cpu_operators
    assert sqnr_db(quantized.module()(X)[0], compiled(X)[0]) > 60


@pytest.mark.parametrize(
    "options",
    [{"activation_bits": 16}, {"input_dtype": torch.int8}, {"weight_bits": 4}, {"min_sqnr": 30}],
    ids=lambda options: next(iter(options)),
)
def test_the_float_profile_refuses_what_asks_for_quantization(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        te.compile(Fn(torch.tanh), X, FP, **options)


@pytest.mark.parametrize(
    "name", ["TOSA-1.0", "TOSA-1.1+FP", "TOSA-1.0+FP+int16", "TOSA-1.0+INT+u55"]
)
def test_other_tosa_names_are_refused(name):
    with pytest.raises(ValueError, match="unknown target"):
        te.EthosUCompileSpec(name)


def test_a_wrong_float_rule_is_caught(monkeypatch):
    rules = registry.rules(registry.Profile.FP)
    monkeypatch.setitem(rules, aten.tanh.default, rules[aten.erf.default])
    with pytest.raises(te.SelfCheckError, match=r"aten\.tanh") as caught:
        te.compile(Fn(torch.tanh), X, FP)
    assert caught.value.stage == "legalize"


def test_a_wrong_float_pass_is_caught(monkeypatch):
    def wrong(graph, _):
        return substitute(graph, lambda _, v: ops.ERF(*v.inputs) if v.op is ops.TANH else v)

    monkeypatch.setitem(plain_tosa.FLOAT_PASSES, "simplify", wrong)
    with pytest.raises(te.SelfCheckError) as caught:
        te.compile(Fn(torch.tanh), X, FP)
    assert caught.value.stage == "optimize"


def test_a_wrong_serializer_is_caught(monkeypatch):
    serialize = tosa.serialize_with_sources

    def wrong(graph):
        return serialize(
            substitute(graph, lambda _, v: ops.BITWISE_NOT(v) if v.op is ops.TABLE else v)
        )

    monkeypatch.setattr(tosa, "serialize_with_sources", wrong)
    with pytest.raises(te.SelfCheckError) as caught:
        te.compile(Fn(torch.tanh), X, INT, calibration=X, plain_calibration=True)
    assert caught.value.stage == "tosa"


def test_a_damaged_delegate_is_an_error_and_the_next_call_works(pte):
    (delegate,) = read_pte(pte).method().delegates
    damaged = pte.replace(delegate.data, b"\xff" * len(delegate.data))
    with pytest.raises(runtime.ExecutionError, match="invalid TOSA"):
        runtime.run(damaged, [X])
    torch.testing.assert_close(runtime.run(pte, [X])[0], X.tanh())


@slow
def test_an_undefined_result_is_an_error():
    ones = torch.ones(4, dtype=torch.int32)
    compiled = te.compile(Fn(lambda a, b: a // b), (ones, ones.clone()), FP)
    with pytest.raises(runtime.ExecutionError, match="undefined result"):
        compiled(ones, ones * 0)


@slow
def test_programs_run_in_parallel(pte):
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda k: runtime.run(pte, [X * k])[0], range(6)))
    torch.testing.assert_close(results, [(X * k).tanh() for k in range(6)])


def test_only_the_host_runs_tosa(pte, tmp_path):
    with pytest.raises(ValueError, match="no Ethos-U delegate"):
        runtime.run(pte, [X], on="qemu")
    with pytest.raises(ValueError, match="TOSABackend"):
        te.save_library(pte, tmp_path / "library")


@slow
@pytest.mark.parametrize("flow", ["compile", "three-object"])
@pytest.mark.parametrize("name", ["mobilenet_v2", "conformer"])
def test_a_float_model_is_one_delegate(name, flow):
    pytest.importorskip("skimage")
    from torch_ethosu.scripts.benchmark import models

    module, example, _, evaluation = models.load(name)[:4]
    testing.check(module, example, FP, evaluation=evaluation[:2], flow=flow, min_sqnr=110)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(32, 16))

    def forward(self, x):
        self.total.add_(x.tanh())
        return self.total * 2

    def read(self, x):
        return self.total - x


@pytest.mark.parametrize("flow", ["compile", pytest.param("three-object", marks=slow)])
def test_float_state_lasts_from_call_to_call(flow):
    testing.check(
        Accumulator().eval(), [X], FP, evaluation=[[X], [-X * 2]], flow=flow, min_sqnr=100
    )


@slow
def test_float_methods_share_their_state():
    compiled = te.compile(Accumulator().eval(), target=FP, methods={"forward": (X,), "read": (X,)})
    compiled.methods["forward"](X)
    torch.testing.assert_close(compiled.methods["read"](X), 1 + X.tanh() - X)
