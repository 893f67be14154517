"""What has no rule and no kernel is decomposed, and what cannot be is refused by name and line."""

import operator
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import U55, U85, Fn
from torch import nn

import torch_ethosu as te
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.passes.canonicalize import pipeline
from torch_ethosu.passes.fx.cpu_support import missing_kernel
from torch_ethosu.passes.legalize import registry
from torch_ethosu.passes.legalize.registry import Rule, rule_of

X = torch.tensor([[3, 1, 3, -2, 0, 1], [5, 5, -1, 2, 5, -4], [0, 2, 2, 7, -3, 2]]) / 2
INDEX = torch.tensor([[0, 2, 2, 5], [1, 1, 1, 0], [4, 3, 4, 3]])
MASK = X > 0.7
HERE = r" at \S+(helpers|test_missing_operators)\.py:\d+"


def canonical(function, *inputs, quantizer=None):
    module = function if isinstance(function, nn.Module) else Fn(function)
    config = te.get_symmetric_quantization_config()
    quantizer = quantizer or te.EthosUQuantizer(te.EthosUCompileSpec(U55)).set_global(config)
    return quantizer.transform_for_annotation(torch.export.export(module, inputs).module())


def unread_calibration():
    yield from [X] * 4  # the check of export reads the first few
    raise AssertionError("calibration began")


def assert_runs_and_agrees(function, *inputs):
    module = canonical(function, *inputs)
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    assert not [node for node in calls if not rule_of(node.target) and missing_kernel(node)]
    torch.testing.assert_close(module(*inputs), function(*inputs), equal_nan=True)
    return calls


def reduced(x, how, include_self):
    return x.scatter_reduce(1, INDEX, x + 1, how, include_self=include_self)


DECOMPOSED = {
    "sort_keeps_ties_in_order": lambda x: (*x.sort(stable=True), *x.sort(0, descending=True)),
    "ranks": lambda x: (x.median(), x.median(1)[0], x.kthvalue(2)[0], x.mode()[0]),
    "ranks_with_nan": lambda x: (x.sqrt().median(0)[0], x.sqrt().nanmedian(1)[0]),
    "quantile": lambda x: x.quantile(0.3, 1),
    "running": lambda x: (*x.cummax(1), *x.cummin(0), x.logcumsumexp(1)),
    "searching": lambda x: [
        torch.searchsorted(x.abs().cumsum(1), x, right=r) for r in (False, True)
    ],
    "counting": lambda x: (x.histc(4), x.histc(3, -1, 2), x.nonzero_static(size=20)),
    "sums_at_indices": lambda x: (reduced(x, "sum", False), reduced(x, "mean", True)),
    "extremes_at_indices": lambda x: (reduced(x, "amax", False), reduced(x, "prod", True)),
    "products": lambda x: (x[:, 0].addmv(x, x[0]), x[:, :3].addbmm(x[None], x.T[None], alpha=2)),
    "writes": lambda x: (x.put(INDEX[0, :2], x[1, :2]), x.diagonal_scatter(x[0, :3], 1)),
    "exponents": lambda x: (*x.frexp(), x.ldexp(x.int()), x.angle()),
    "uneven_bags": lambda x: [
        F.embedding_bag(INDEX.flatten(), x.T, torch.tensor([0, 3, 3, 8]), mode=mode, padding_idx=2)
        for mode in ("mean", "max")
    ],
    "adaptive_max_indices": lambda x: F.adaptive_max_pool2d(x[None], (2, 4), return_indices=True),
    "composite_that_writes": lambda x: F.hinge_embedding_loss(x, x.sign()),
    "unpooling": lambda x: torch.ops.aten.max_pool2d_with_indices_backward(
        x[None, :2, :5],
        x[None],
        [2],
        [1],
        [0],
        [1],
        False,
        F.max_pool2d(x[None], 2, 1, return_indices=True)[1],
    ),
    "float64": lambda x: x.log_softmax(1, dtype=torch.float64),
}


@pytest.mark.parametrize("name", DECOMPOSED)
def test_decompositions_compute_what_pytorch_does(name):
    assert_runs_and_agrees(DECOMPOSED[name], X)


def scaled_where_negative(x):
    y = x.clone()
    y[y < 0] *= 0.1
    return y


def from_another_tensor(x):
    y = x * 2
    y[x > 1] = (x[x > 1] + y[x > 1]).tanh()
    return y


def along_one_axis(x):
    y = x.clone()
    y[:, x[0] > 1] = 9.0
    y[x[:, 0] > 1] += x[0]
    return y


def at_a_constant_mask(x):
    y = x.clone()
    y[MASK] = y[MASK].flip(0)
    return y


FIXED = {
    function.__name__: function
    for function in (scaled_where_negative, from_another_tensor, along_one_axis, at_a_constant_mask)
} | {
    "constant_masks": lambda x: (x[MASK].mean(), x[:, MASK[0]] * 2, x.masked_select(MASK[1])),
    "computed_mask": lambda x: x[torch.ones(3, 6).triu(1).bool()].reshape(-1, 2),
    "constant_counts": lambda x: x.repeat_interleave(torch.tensor([2, 0, 1]), 0),
    "constant_item": Fn(lambda m, x: x * m.gain.item(), gain=torch.tensor(1.5)),
    "empty_operands": lambda x: (x[:, :0] @ x[:0] + x, x[:0].sum(0), x[:, :0].tanh()),
    "rank_0": lambda x: (x[0, 0].gather(0, INDEX[0, 0]), x[0, 1].cumsum(0), x[1, 0].amax(-1)),
    "empty_indices": lambda x: (x.scatter(1, INDEX[:, :0], x), x[INDEX[0, :0]]),
}


@pytest.mark.parametrize("name", FIXED)
def test_shapes_become_fixed(name):
    assert all(rule_of(node.target) for node in assert_runs_and_agrees(FIXED[name], X))


@torch.library.custom_op("test_missing::without_kernel", mutates_args=())
def without_kernel(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


without_kernel.register_fake(torch.empty_like)

REFUSED = {
    "no_kernel": (lambda x: x[:, :3].inverse(), f"inverse.*{HERE}.*no CPU kernel"),
    "complex_result": (lambda x: torch.fft.fft(x, dim=0), f"fft_fft.*{HERE}.*view_as_real"),
    "custom": (without_kernel, f"without_kernel.*{HERE}.*no out variant"),
    "mask": (lambda x: x[x > 0] * 2, f"aten.index.Tensor{HERE}.*shape depends on the data"),
    "nonzero": (lambda x: x.nonzero(), f"aten.nonzero.*{HERE}.*shape depends on the data"),
    "split_at_a_tensor": (
        lambda x: x.tensor_split(x[0, :2].long())[0],
        f"tensor_split.*{HERE}.*shape depends on the data",
    ),
    "item": (lambda x: x / x.max().item(), f"aten.item.*{HERE}.*keep the value as a tensor"),
    "branch": (lambda x: x if x.sum() > 0 else -x, f"exported{HERE}.*torch.cond"),
    "equal": (lambda x: x * x.equal(x), f"exported{HERE}.*in equal"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_is_refused_before_calibration(name):
    function, message = REFUSED[name]
    with pytest.raises(NotImplementedError, match=message):
        te.compile(Fn(function), X, calibration=unread_calibration())


def test_a_sparse_tensor_is_refused():
    with pytest.raises(TypeError, match=f"to_sparse.*{HERE} gives a torch.sparse_coo tensor"):
        te.compile(Fn(lambda x: x.to_sparse().to_dense()), X)


def test_a_complex_input_is_refused():
    with pytest.raises(TypeError, match=r"complex64.*view_as_real"):
        te.compile(Fn(torch.abs), X * 1j, calibration=[(X * 1j,)])


def test_another_failure_of_export_names_its_line_and_keeps_its_cause():
    with pytest.raises(ValueError, match=f"cannot be exported{HERE}.*in matmul") as caught:
        te.compile(Fn(lambda x: x @ x), X)
    assert isinstance(caught.value.__cause__, RuntimeError)


def test_an_operator_kept_in_float_is_left_for_another_backend():
    op, config = torch.ops.aten.linalg_det.default, te.get_symmetric_quantization_config()
    quantizer = te.EthosUQuantizer(te.EthosUCompileSpec(U55)).set_global(config)
    function = Fn(lambda x: torch.linalg.det(x[:, :3]))
    module = canonical(function, X, quantizer=quantizer.set_node_target(op, None))
    assert module.graph.find_nodes(op="call_function", target=op)
    with pytest.raises(NotImplementedError, match=f"linalg_det.*{HERE}.*no CPU kernel"):
        te.compile(function, X, calibration=X, quantizer=quantizer)


def written_in_parts(x, last_row):
    y = torch.empty_like(x)
    y[:2], y[2, :last_row] = x[1:], x[0, :last_row]
    return y + 1


def test_uninitialized_memory_is_zero_and_gives_a_warning_only_if_used():
    with warnings.catch_warnings():
        warnings.simplefilter("error", te.AccuracyWarning)
        canonical(lambda x: written_in_parts(x, 6), X)
    with pytest.warns(te.AccuracyWarning, match=f"empty_like.*{HERE} is uninitialized"):
        assert canonical(lambda x: written_in_parts(x, 5), X)(X)[2, 5] == 1


def test_random_operators_have_their_distributions():
    def draw(x):
        choices = torch.multinomial(torch.tensor([1.0, 0.0, 3.0]), len(x), replacement=True)
        normal = torch.normal(x + 2, 3)
        return torch.rand_like(x), normal, torch.randint_like(x, 2, 6), choices, x.bernoulli(0.2)

    x = torch.zeros(20000)
    with pytest.warns(te.AccuracyWarning, match=f"(?s)random numbers.*rand_like.*{HERE}"):
        module = canonical(draw, x)
    for got, want in zip(module(x), draw(x), strict=True):
        assert got.dtype == want.dtype
        got, want = (torch.stack(torch.std_mean(each.float())) for each in (got, want))
        torch.testing.assert_close(got, want, rtol=0.05, atol=0)


def compiled_quietly(model, x, target=U55, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = te.compile(model, x, target, calibration=[x], **options)
    return compiled, " ".join(str(each.message) for each in caught)


def test_random_numbers_are_drawn_in_each_call():
    compiled, said = compiled_quietly(Fn(lambda x: x + torch.randn_like(x)), X)
    assert "draw random numbers" in said
    assert compiled.report(accuracy="none").delegates == 1
    assert not torch.equal(compiled(X), compiled(X))


def test_inputs_that_a_batch_norm_may_write_are_told_from_its_outputs():
    op, inputs = torch.ops.aten._native_batch_norm_legit, (X, X[0], X[1].abs())
    model = Fn(lambda x, mean, variance: op(x, None, None, mean, variance, False, 0.1, 1e-5)[0])
    compiled = te.compile(model, inputs, calibration=[inputs])
    assert sqnr_db(model(*inputs), compiled(*inputs)) > 25


def test_a_linear_layer_without_inputs_gives_its_bias():
    model, x = Fn(lambda m, x: F.linear(x, m.w, m.b), w=torch.ones(6, 0), b=X[0]), torch.ones(3, 0)
    assert torch.equal(compiled_quietly(model, x)[0](x), X[0].expand(3, 6))


slow = pytest.mark.slow
KEPT = [
    lambda: nn.AvgPool3d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    pytest.param(lambda: nn.AdaptiveAvgPool3d((2, 3, 2)), marks=slow),
    lambda: nn.ConstantPad3d((-1, 2, 1, -2, 0, 0), 0.5),
    pytest.param(lambda: nn.ConstantPad1d((-1, -1), 0.0), marks=slow),
    pytest.param(lambda: nn.MaxPool3d(2), marks=slow),
    pytest.param(lambda: nn.Conv3d(2, 4, 2, groups=2, padding=1), marks=slow),
    pytest.param(lambda: nn.ConvTranspose3d(2, 4, 3, 2, 1, 1, groups=2), marks=slow),
]


@pytest.mark.parametrize("make", KEPT)
def test_a_fallback_without_a_kernel_is_decomposed(make):
    model, x = nn.Sequential(make()).eval(), torch.randn(1, 2, 4, 5, 4)
    compiled, said = compiled_quietly(model, x, keep_on_cpu="0")
    assert "keep_on_cpu names it" in said
    assert sqnr_db(model(x).detach(), compiled(x)) > 25


def test_an_integer_remainder_on_the_cpu_has_the_sign_of_its_divisor():
    model, x = Fn(lambda x: (x % 3, x % -4, x % (x.flip(0) * 2 + 1))), torch.arange(-7, 8).int()
    compiled, _ = compiled_quietly(model, x, keep_on_cpu=torch.ops.aten.remainder)
    torch.testing.assert_close(compiled(x), model(x))


def test_the_partitioner_warns_of_a_kernel_that_is_wrong():
    program = torch.export.export(Fn(lambda x: x % 3), (INDEX,))
    with pytest.warns(te.FallbackWarning), pytest.warns(te.AccuracyWarning, match="wrong results"):
        te.EthosUPartitioner(te.EthosUCompileSpec(U55)).partition(program)


@pytest.mark.parametrize(
    ("function", "warns"),
    [
        (lambda x: (x / 41).floor(), True),
        (lambda x: (x / 32).floor(), False),
        (lambda x: x // 41, False),
    ],
)
def test_a_rounded_quotient_on_the_cpu_is_exact_or_warned_of(function, warns):
    x = torch.arange(1.0, 400)[None]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = te.compile(Fn(function), x, calibration=x, keep_on_cpu=lambda _: True)
    assert any("by the reciprocal" in str(each.message) for each in caught) == warns
    assert warns or torch.equal(compiled(x), function(x))


@pytest.mark.parametrize("table", ["_RULES", "_DECOMPOSITIONS"])
def test_a_rule_that_raises_leaves_its_operator_to_the_cpu(table, monkeypatch):
    broken = Rule(operator.truediv) if table == "_RULES" else operator.neg
    monkeypatch.setitem(getattr(registry, table), torch.ops.aten.flip.default, broken)
    compiled, said = compiled_quietly(Fn(lambda x: x.flip(0)), X)
    assert "bug in torch_ethosu" in said
    assert sqnr_db(X.flip(0), compiled(X)) > 35


def test_a_users_decomposition_that_raises_is_an_error(monkeypatch):
    monkeypatch.setitem(registry.decompositions(), torch.ops.aten.flip.default, lambda x, _: x @ x)
    with pytest.raises(ValueError, match=f"decomposition of aten.flip.default{HERE} fails"):
        canonical(lambda x: x.flip(0), X)


def test_a_kernel_that_aborts_is_an_error(monkeypatch):
    """ExecuTorch's matrix product aborts on an empty operand."""
    steps = [step for step in pipeline.STEPS if step.__name__ != "fold_empty_tensors"]
    monkeypatch.setattr(pipeline, "STEPS", steps)
    model = Fn(lambda m, x: F.linear(x, m.w, m.b), w=torch.ones(6, 0), b=X[0])
    with pytest.raises(NotImplementedError, match=f"(?s)cannot run the program.*linear.*{HERE}"):
        compiled_quietly(model, torch.ones(3, 0))


def test_a_fallback_that_cannot_be_decomposed_is_an_error():
    with pytest.raises(NotImplementedError, match=f"lgamma.*{HERE}: keep_on_cpu names it, and"):
        compiled_quietly(Fn(lambda x: x.lgamma()), X + 3, keep_on_cpu=torch.ops.aten.lgamma)


@slow
@pytest.mark.parametrize("target", [U55, U85])
def test_a_long_permutation_compiles(target):
    order, x = torch.randperm(20000), torch.randn(1, 20000)
    compiled, said = compiled_quietly(Fn(lambda x: x[:, order] * 2), x, target)
    assert ("separate copies" in said) == (target == U55)
    assert sqnr_db(x[:, order] * 2, compiled(x)) > 30


@slow
def test_a_users_rule_outlives_the_loading_of_the_built_in_ones():
    code = """if True:
        import torch
        from torch_ethosu.passes.legalize import registry
        from torch_ethosu.rules import expands, pointwise
        own = expands(torch.ops.aten.glu)(lambda x, dim: NotImplemented)
        pointwise(torch.ops.aten.exp2)
        assert registry.decompositions()[torch.ops.aten.glu.default] is own
        assert torch.ops.aten.exp2.default not in registry.decompositions()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
