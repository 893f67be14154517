"""Every compile is checked, and what Vela gets wrong or refuses is traced to the source."""

import functools
import warnings

import numpy as np
import pytest
import torch
from helpers import TARGETS, U55, U85, Fn
from property.patterns import I8, I32, case, convolve, new, table
from torch import nn

import torch_ethosu as te
from torch_ethosu import runtime
from torch_ethosu.backends.compiler import pipeline, self_check
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import Graph, Origin, build, coming_from, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.vela_workarounds import apply_workarounds
from torch_ethosu.testing import check

WIDE = te.get_symmetric_a16w8_quantization_config()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + 2 * x,
        lambda x, y: torch.tanh(torch.sigmoid(x) * x),
        # With a second tensor, neither becomes a single table.
        lambda x, y: x + 2 * y,
        lambda x, y: torch.tanh(torch.sigmoid(x) * y),
    ],
    ids=["x+2x", "tanh-silu", "x+2y", "tanh-gate"],
)
def test_what_vela_miscompiles_for_others_is_right_at_16_bits(function, target):
    x = torch.randn(1, 8, 16, 16)
    check(Fn(function), (x, x.flip(3)), target, config=WIDE, min_sqnr=40)


def without(monkeypatch, workaround):
    monkeypatch.setattr(
        pipeline, "apply_workarounds", functools.partial(apply_workarounds, skip=[workaround])
    )


def gated():
    def forward(m, x, y):
        return m.after(m.squash(m.before(x).sigmoid() * y))

    model = Fn(forward, before=nn.Linear(16, 16), squash=nn.Tanh(), after=nn.Linear(16, 8))
    return model, (torch.randn(8, 16), torch.randn(8, 16))


def test_it_fires_with_a_workaround_off_and_names_the_operator(monkeypatch):
    without(monkeypatch, "two_tables_in_a_chain")
    with pytest.raises(te.SelfCheckError) as caught:
        check(*gated(), U85, config=WIDE)
    wrong, first, operator, advice = str(caught.value).splitlines()
    assert wrong.startswith("Vela made a wrong command stream for ethos-u85-256: ")
    assert first == "The first operator that differs is"
    assert operator.startswith("  aten.tanh.default in module 'squash' at ")
    assert "keep_on_cpu=['squash']" in advice


def test_following_the_advice_gives_a_right_program(monkeypatch):
    without(monkeypatch, "two_tables_in_a_chain")
    partitioner = te.EthosUPartitioner(te.EthosUCompileSpec(U85), keep_on_cpu=["squash"])
    with pytest.warns(te.FallbackWarning):
        check(
            *gated(),
            U85,
            config=WIDE,
            partitioner=partitioner,
            delegates=2,
            cpu_operators=None,
            min_sqnr=35,
        )


def test_the_option_turns_it_off(monkeypatch):
    without(monkeypatch, "two_tables_in_a_chain")
    spec = te.EthosUCompileSpec(U85, self_check=False)
    result = check(*gated(), spec, config=WIDE, min_sqnr=-200, reference_model=False)
    assert result.sqnr_db < 20


def compiled(graph, target=U55):
    npu = Target.named(target)
    return pipeline.compile_graph(graph, Settings(npu, VelaConfig.load(npu)))


def layer(name, make, *operands):
    with coming_from(Origin(name, f"aten.{name}", f"block.{name}", "model.py:7")):
        return make(*operands)


def test_without_the_emulator_the_compile_goes_on_with_a_warning(monkeypatch):
    def unavailable(*_):
        raise runtime.EmulatorUnavailable("the library is missing")

    monkeypatch.setattr(runtime, "run_payload", unavailable)
    with pytest.warns(UserWarning, match="not checked.*the library is missing"):
        assert compiled(case(table(new(I8, 4, 4)))[0]).payload


def around(make):
    """Three layers, of which the middle one is ``make``."""
    x = layer("first", convolve, new(I8, 2, 4, 4, 8), 8)
    return case(layer("last", convolve, layer("middle", make, x), 8))[0]


def test_a_refusal_names_the_operator_and_the_way_out():
    def thrice(x):
        return ops.RESIZE(x, scale=(6, 2, 6, 2), offset=(-2, -2), border=(2, 2))

    with pytest.raises(te.VelaError) as caught:
        compiled(around(thrice))
    message = str(caught.value)
    assert message.startswith("Vela refused the graph: ")
    assert "  aten.middle in module 'block.middle' at model.py:7\n" in message
    assert "keep_on_cpu=['block.middle']" in message


def test_a_crash_names_the_operator_and_spares_the_interpreter(monkeypatch):
    without(monkeypatch, "unit_rescale_where_types_are_not_checked")
    monkeypatch.setattr(pipeline, "optimize", lambda graph, *_: graph)
    x = layer("first", build.rescale, new(I8, 1, 2, 4, 9), build.DType.INT16)
    graph, _ = case(layer("last", table, layer("middle", convolve, x, 6)))
    with pytest.raises(vela.VelaError, match=r"(?s)Vela crashed with SIGSEGV.*block\.middle"):
        compiled(graph, U85)


def test_a_lost_output_is_an_error(monkeypatch):
    without(monkeypatch, "output_beside_merged_transposes")
    monkeypatch.setattr(pipeline, "optimize", lambda graph, *_: graph)
    turned = layer("first", build.transpose, new(I8, 2, 3, 4), (0, 2, 1))
    graph, _ = case(turned, layer("last", build.transpose, turned, (1, 0, 2)))
    with pytest.raises(te.VelaError, match=r"(?s)stream has the outputs.*block\.last"):
        compiled(graph)


def test_one_step_of_difference_is_enough():
    graph, inputs = case(table(new(I8, 16, 16)))
    entries = graph.outputs[0].table.copy()
    entries[int(inputs[0][0, 0]) + 128] ^= 1
    other = Graph(graph.inputs, (graph.outputs[0].rebuilt(table=entries),))
    assert self_check.difference(graph, compiled(graph).payload, inputs) is None
    assert "differ, by up to 1" in self_check.difference(other, compiled(graph).payload, inputs)


@pytest.mark.parametrize(
    "result",
    [
        ops.INTDIV(new(I32, 64), new(I32, 64)),
        ops.GATHER(new(I8, 1, 3, 4), new(I32, 1, 9)),
        ops.SCATTER(new(I8, 1, 20, 4), new(I32, 1, 12), new(I8, 1, 12, 4)),
        ops.LOGICAL_LEFT_SHIFT(new(I32, 64), build.binary(ops.MUL, new(I32, 64), 9)),
    ],
    ids=["divisor", "index", "distinct-indices", "shift"],
)
def test_integer_inputs_are_drawn_so_that_the_result_is_defined(result):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert compiled(case(result)[0], U85).payload


def test_a_graph_that_no_input_suits_is_reported_and_not_blamed():
    x = new(I32, 8)
    with pytest.warns(UserWarning, match="not checked: every input that was tried"):
        compiled(case(ops.INTDIV(x, ops.SUB(x, x)))[0], U85)


def test_the_inputs_are_seeded_and_varied():
    graph, _ = case(table(new(I8, 64, 64)))
    (first,), (second,) = (self_check.seeded_inputs(graph) for _ in range(2))
    assert np.array_equal(first, second)
    assert len(np.unique(first)) > 200
