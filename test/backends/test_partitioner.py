"""What is offloaded, what is not, and what the user is told about it."""

import copy
import graphlib
import inspect
import itertools
import random
import sys
import warnings

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as edge_ops
from helpers import U55, Fn
from torch import nn

import torch_ethosu as te
from torch_ethosu.backends.compile_spec import settings_of
from torch_ethosu.backends.delegate import plan as planning
from torch_ethosu.backends.delegate.planner import Planner
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir import ops, support
from torch_ethosu.passes.ir.refusal import Reason, Refusal
from torch_ethosu.quantizer import calibrate
from torch_ethosu.testing import check

aten = torch.ops.aten
SPEC = te.EthosUCompileSpec(U55)
TARGET = settings_of(SPEC).target
X = torch.linspace(-2, 2, 32).reshape(4, 8)


def quantized(module, *inputs):
    quantizer = te.EthosUQuantizer(SPEC).set_global(te.get_symmetric_quantization_config())
    converted = calibrate.quantize(
        torch.export.export(module, inputs).module(), quantizer, [inputs]
    )
    return torch.export.export(converted, inputs)


def planned(program, **options):
    """The plan, and the text of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = Planner(TARGET, **options).plan_and_warn(program.graph, constants_of(program))
    return plan, [str(each.message) for each in caught]


def on_the_cpu(plan):
    return [origin.operator for origin, _ in plan.fallbacks]


class Gate(nn.Module):
    def forward(self, x):
        return x.sigmoid()


def three_layers():
    return Fn(
        lambda m, x: m.last(m.gate(m.first(x))),
        first=nn.Linear(8, 8),
        gate=Gate(),
        last=nn.Linear(8, 4),
    )


@pytest.fixture(scope="module")
def layers():
    return quantized(three_layers(), X)


def test_nothing_is_said_when_everything_is_offloaded(layers):
    plan, said = planned(layers)
    assert (len(plan.partitions), plan.fallbacks, said) == (1, [], [])


@pytest.mark.parametrize(
    "item",
    [
        aten.sigmoid,
        aten.sigmoid.default,
        edge_ops.edge.aten.sigmoid.default,
        "gate",
        "sigmoid",
        Gate,
        lambda node: "sigmoid" in str(node.target),
    ],
    ids=["operator", "overload", "edge", "module", "node", "type", "function"],
)
@pytest.mark.parametrize("listed", [True, False])
def test_keep_on_cpu_selects_in_every_way(layers, item, listed):
    plan, said = planned(layers, keep_on_cpu=[item] if listed else item)
    assert on_the_cpu(plan) == ["aten.sigmoid.default"]
    assert len(plan.partitions) == 2
    assert len(said) == 1


def test_one_warning_gives_the_module_the_line_and_the_reason():
    line = inspect.getsourcelines(Gate.forward)[1] + 1
    partitioner = te.EthosUPartitioner(SPEC, keep_on_cpu=["gate"])
    with pytest.warns(te.FallbackWarning) as caught:
        check(
            three_layers(),
            (X,),
            SPEC,
            partitioner=partitioner,
            delegates=2,
            cpu_operators=["aten.sigmoid.default"],
        )
    (message,) = [str(each.message) for each in caught if each.category is te.FallbackWarning]
    assert message == (
        "1 operator(s) will run on the CPU, not on ethos-u55-128:\n"
        f"  aten.sigmoid.default in module 'gate' at {__file__}:{line}: keep_on_cpu names it"
    )


def test_an_operator_is_still_known_after_executorch_decomposes_it():
    partitioner = te.EthosUPartitioner(SPEC, keep_on_cpu=[aten.linear])
    with pytest.warns(te.FallbackWarning, match="aten.linear.default in module 'first'"):
        result = check(three_layers(), (X,), SPEC, partitioner=partitioner, cpu_operators=None)
    assert result.cpu_operators.count("aten.addmm.default") == 2


def test_a_selection_that_matches_nothing_is_reported(layers):
    assert planned(layers, keep_on_cpu=["gat"])[1] == ["keep_on_cpu: 'gat' matches no operator"]


def test_additional_checks_see_the_submodules_and_the_node(layers):
    class NoSigmoid:
        def is_node_supported(self, submodules, node):
            assert submodules[""] is layers.graph_module
            return node.target is not aten.sigmoid.default

    plan, (message,) = planned(layers, additional_checks=[NoSigmoid()])
    assert on_the_cpu(plan) == ["aten.sigmoid.default"]
    assert "the additional check NoSigmoid rejects it" in message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"compile_spec": U55}, "expected a torch_ethosu.EthosUCompileSpec, not a builtins.str"),
        ({"keep_on_cpu": [3]}, "keep_on_cpu takes operators, names, module types and functions"),
        ({"keep_on_cpu": [Gate()]}, "give the module's name or its type"),
        ({"keep_on_cpu": [torch.sigmoid]}, "torch.ops.aten.sigmoid"),
        ({"additional_checks": [len]}, "needs is_node_supported"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(arguments, message):
    with pytest.raises(TypeError, match=message):
        te.EthosUPartitioner(**{"compile_spec": SPEC, **arguments})


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x, y, one: (x + y) @ y.T + one, ["aten.add.Tensor"]),
        (lambda x, y, one: (x @ y.T) * 3, ["aten.mul.Tensor"]),
        (lambda x, y, one: (x * y[:1], one + one), []),
    ],
)
def test_offload_scalar_broadcast(function, kept):
    program = quantized(Fn(function), X, X.flip(0), torch.ones(1))
    assert on_the_cpu(planned(program)[0]) == []
    plan, said = planned(program, offload_scalar_broadcast=False)
    assert on_the_cpu(plan) == kept
    assert all("offload_scalar_broadcast is off" in message for message in said)


def test_operators_with_no_quantize_node_between_them_fall_back_together():
    program = quantized(Fn(lambda m, x: m.layer(x).relu() + x, layer=nn.Linear(8, 8)), X)
    fallbacks = planned(program, keep_on_cpu=aten.relu)[0].fallbacks
    reasons = {origin.operator: refusal for origin, refusal in fallbacks}
    assert reasons == {
        "aten.linear.default": (
            Reason.REFUSED_NEIGHBOUR,
            "no quantize node separates it from aten.relu.default, which runs on the CPU",
        ),
        "aten.relu.default": (Reason.KEPT_ON_CPU, "keep_on_cpu names it"),
    }


@pytest.mark.parametrize(
    ("function", "options", "code"),
    [
        (torch.pdist, {}, Reason.NO_RULE),
        (lambda x: x.topk(2)[0], {}, Reason.CHEAPER_ON_CPU),
        (lambda x: x.reshape(8, 4), {}, Reason.NO_WORK),
        (lambda x: x * 2, {"offload_scalar_broadcast": False}, Reason.REJECTED_BY_CHECK),
    ],
)
def test_each_fallback_has_its_reason_code(function, options, code):
    plan, _ = planned(quantized(Fn(function), X), **options)
    assert [refusal.code for _, refusal in plan.fallbacks] == [code]


def test_a_partition_that_computes_nothing_is_not_made():
    model = Fn(lambda x: x.topk(4).values.reshape(2, 8).topk(2).values)
    partitioner = te.EthosUPartitioner(SPEC, keep_on_cpu=[torch.ops.aten.topk])
    with pytest.warns(te.FallbackWarning):
        check(model, (X,), SPEC, partitioner=partitioner, delegates=0, cpu_operators=None)


def test_a_pattern_that_vela_may_miscompile_falls_back(layers, monkeypatch):
    monkeypatch.setitem(
        support._MISCOMPILED, ops.TABLE, support._Form("of any kind", lambda _: True)
    )
    (fallback,) = planned(layers)[0].fallbacks
    assert fallback[0].operator == "aten.sigmoid.default"
    assert fallback[1].text == "it needs a TABLE of any kind, which Vela may miscompile"


@pytest.mark.parametrize(("function", "loads"), [(torch.sort, False), (lambda x: x.topk(2), True)])
def test_an_operator_without_a_cpu_kernel_is_named(function, loads):
    # Not quantized, since our quantizer decomposes sort.
    program = torch.export.export(Fn(lambda x: function(x.tanh())[0]), (X,))
    with pytest.warns(te.FallbackWarning) as caught:
        to_edge_transform_and_lower(program, partitioner=[te.EthosUPartitioner(SPEC)])
    said = "".join(str(each.message) for each in caught)
    assert ("ExecuTorch has no CPU kernel for it" not in said) == loads


def test_a_path_through_the_cpu_splits_the_delegate():
    def forward(m, x):
        y = m.first(x)
        return m.gate(y) * x + y

    model = Fn(forward, first=nn.Linear(8, 8), gate=Gate())
    partitioner = te.EthosUPartitioner(SPEC, keep_on_cpu=[Gate])
    with pytest.warns(te.FallbackWarning):
        check(
            model,
            (X,),
            SPEC,
            partitioner=partitioner,
            delegates=2,
            cpu_operators=["aten.sigmoid.default"],
        )


def tangle(seed, size):
    """Integer arithmetic, of which ``neg`` is kept on the CPU. A constant computed once and read
    in several places ties its readers into one group."""
    rng, graph = random.Random(seed), torch.fx.Graph()

    def add(op, *args, **kwargs):
        node = graph.call_function(op, args, kwargs) if op else graph.placeholder("x")
        node.meta["val"] = torch.zeros(4, dtype=torch.int32)
        return node

    values, constants = [add(None)], []
    for index in range(size):
        if index % 8 == 0:
            constants.append(add(aten.full.default, [4], index + 1, dtype=torch.int32))
        recent, kind = values[-6:], rng.random()
        if kind < 0.25:
            values.append(add(aten.neg.default, rng.choice(recent)))
        else:
            other = rng.choice(constants[-2:] if kind < 0.5 else recent)
            values.append(add(aten.add.Tensor, rng.choice(recent), other))
    graph.output([value for value in values if not value.users])
    graph.eliminate_dead_code()
    return graph


def plan_of(graph):
    def veto(node):
        return Refusal(Reason.KEPT_ON_CPU, "kept") if node.target is aten.neg.default else None

    return planning.plan_partitions(graph, lambda _: None, TARGET, veto)


def test_partitions_never_form_a_cycle():
    reasons, most = set(), 0
    for seed in range(150):
        graph = tangle(seed, 16)
        plan = plan_of(graph)
        owner = {node: part for part in plan.partitions for node in part.nodes}
        order = graphlib.TopologicalSorter()
        for node in graph.nodes:
            unit = owner.get(node, node)
            order.add(unit, *{owner.get(x, x) for x in node.all_input_nodes} - {unit})
        order.prepare()  # raises on a cycle
        explained = {origin.node for origin, _ in plan.fallbacks}
        adds = graph.find_nodes(op="call_function", target=aten.add.Tensor)
        assert all(node in owner or node.name in explained for node in adds)
        reasons |= {why.text for _, why in plan.fallbacks}
        most = max(most, len(plan.partitions))
    assert most > 2
    assert any("on the CPU runs between them" in why for why in reasons)


def test_the_work_grows_linearly_with_the_graph():
    def lines_run(size):
        graph, counter = tangle(1, size), itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename == planning.__file__:
                next(counter)
                return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            plan_of(graph)
        finally:
            sys.settrace(previous)
        return next(counter)

    assert lines_run(1600) < 9 * lines_run(200)


def test_the_callers_program_is_left_as_it_was(layers):
    before = str(layers), copy.deepcopy([sorted(node.meta) for node in layers.graph.nodes])
    to_edge_transform_and_lower(layers, partitioner=[te.EthosUPartitioner(SPEC)])
    assert (str(layers), [sorted(node.meta) for node in layers.graph.nodes]) == before


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
def test_operators_on_the_cpu_cope_with_channels_last():
    def forward(m, x):
        y = (m.kept(m.conv(x)) + 1).rsqrt()
        return y, m.kept(x).topk(2).values, y * x

    model = Fn(forward, conv=nn.Conv2d(4, 4, 1), kept=nn.Sigmoid())
    x = torch.randn(1, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    partitioner = te.EthosUPartitioner(te.EthosUCompileSpec(U55), keep_on_cpu=["kept"])
    check(model, (x,), partitioner=partitioner, delegates=None, cpu_operators=None)
    for example, last in ((x, False), (x.contiguous(), True)):
        compiled = te.compile(model, example, calibration=x, keep_on_cpu="kept", channels_last=last)
        torch.testing.assert_close(compiled(example), model(x), atol=0.05, rtol=0)
        assert compiled.report().outputs[0].dim_order == [0, 2, 3, 1]
