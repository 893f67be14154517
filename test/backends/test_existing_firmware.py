"""What a program needs of firmware that is built with ExecuTorch for a Cortex-M."""

import warnings

import numpy as np
import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge, to_edge_transform_and_lower
from helpers import U55, Fn
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torch_ethosu as te
from torch_ethosu import runtime
from torch_ethosu.backends import tosa
from torch_ethosu.passes.fx.cpu_kernels import Kernel, cpu_kernel
from torch_ethosu.passes.ir import DType, Graph, ops
from torch_ethosu.passes.optimize.tosa_level import level_8k_violations, split_long_concats
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.runtime.summary import summarize

CORTEX_M = ["cortex_m::dequantize_per_tensor.out", "cortex_m::quantize_per_tensor.out"]
X = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))


def compiled(model, target=U55, **options):
    return te.compile(model, X[:4], target, calibration=X[:24], **options)


@pytest.mark.parametrize("bits", [8, 16])
def test_the_cortex_m_kernels_give_the_same_results(bits):
    model = nn.Linear(16, 4).eval()
    usual = compiled(model, activation_bits=bits)
    other = compiled(model, activation_bits=bits, cortex_m_kernels=True)
    assert summarize(other.pte).operators == CORTEX_M and b"quantized_decomposed" not in other.pte
    assert b"cortex_m" not in usual.pte
    assert summarize(other.pte).inputs == summarize(usual.pte).inputs
    for x in (X[24:28], X[28:] * 10):  # the second saturates
        assert torch.equal(other(x), usual(x))
    torch.testing.assert_close(other(X[28:] / 2), model(X[28:] / 2), atol=0.05, rtol=0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
def test_a_conversion_that_has_no_cortex_m_kernel_stays_and_is_reported():
    quantized = torch.ops.quantized_decomposed

    def round_trips(x):
        for qparams in ((0.1, 128, 0, 255, torch.uint8), (0.1, 0, -128, 127, torch.int8)):
            x = quantized.quantize_per_tensor(x.cumsum(1), *qparams)
            x = quantized.dequantize_per_tensor(x, *qparams)
        return x.cumsum(1)

    model = Fn(round_trips)
    exported = torch.export.export(model, (X[:4],))
    program = te.compile(exported, keep_on_cpu=lambda node: True, cortex_m_kernels=True)
    left = "quantized_decomposed::dequantize_per_tensor.out"
    assert {left, *CORTEX_M} <= set(summarize(program.pte).operators)
    torch.testing.assert_close(program(X[28:]), model(X[28:]))
    report = program.report(accuracy="none")
    assert [left.removesuffix(".out") in warning for warning in report.warnings] == [True]


@pytest.mark.slow
def test_the_cortex_m_kernels_serve_state_layouts_and_executorchs_runtime():
    from executorch.runtime import Runtime

    def forward(m, x):
        y = m.layer(x) + m.memory
        m.memory.copy_(y / 2)
        return y

    x = torch.randn(8, 3, 6, 6)
    model = Fn(forward, layer=nn.Conv2d(3, 4, 3), memory=torch.ones(1, 4, 4, 4))
    options = {"calibration": x, "channels_last": True, "generate_etrecord": True}
    usual = te.compile(model, x[:1], **options)
    other = te.compile(model, x[:1], **options, cortex_m_kernels=True)
    runtime.register()
    method = Runtime.get().load_program(other.pte).load_method("forward")
    for sample in (x[:3] / 2).split(1):
        want = usual(sample)
        assert torch.equal(other(sample), want)
        (got,) = method.execute([sample.contiguous(memory_format=torch.channels_last)])
        assert torch.equal(got, want)


@pytest.mark.slow
def test_executorchs_own_pass_gives_the_same_calls():
    from executorch.backends.cortex_m.passes.replace_quant_nodes_pass import ReplaceQuantNodesPass

    model, spec = nn.Linear(16, 4).eval(), te.EthosUCompileSpec(U55)
    quantizer = te.EthosUQuantizer(spec).set_global(te.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(model, (X,)).module(), quantizer)
    prepared(X)
    program = torch.export.export(convert_pt2e(prepared), (X,))
    edge = to_edge_transform_and_lower(program, partitioner=[te.EthosUPartitioner(spec)])
    theirs = edge.transform([ReplaceQuantNodesPass()]).to_executorch().buffer
    ours = te.compile(program, target=U55, cortex_m_kernels=True).pte

    def calls(pte):
        method = read_pte(pte).method()
        steps = [step for step in method.steps if step.target in CORTEX_M]
        return [(step.target, [method.values[i] for i in step.args]) for step in steps]

    assert len(calls(ours)) == 2 and calls(ours) == calls(theirs)
    torch.testing.assert_close(runtime.run(theirs, [X / 2])[0], model(X / 2), atol=0.05, rtol=0)


def inverse_fft(x):
    """Only the host has its kernel. From ExecuTorch 1.6 on, a device has that of ``rfft``."""
    return torch.fft.irfft(torch.fft.rfft(x))


def test_kernels_are_told_apart_by_where_they_exist():
    model = Fn(lambda x: (x.atan(), inverse_fft(x), torch.ops.aten.cummax(x, 0)[0]))
    config = EdgeCompileConfig(_check_ir_validity=False)
    edge = to_edge(torch.export.export(model, (X,)), compile_config=config).exported_program()
    found = {node.name: cpu_kernel(node) for node in edge.graph.nodes if "aten" in node.name}
    del found["aten__fft_r2c_default"]
    assert found == {
        "aten_atan_default": Kernel.DEVICE,
        "aten__fft_c2r_default": Kernel.HOST_ONLY,
        "aten_cummax_default": Kernel.NONE,
    }


def test_an_operator_that_only_the_host_has_is_warned_of():
    model = Fn(lambda m, x: m.layer(inverse_fft(x).view(-1, 2)), layer=nn.Linear(2, 3))
    x = torch.randn(4, 4096)  # too long to become a matrix product on the NPU
    with pytest.warns(te.FallbackWarning) as caught:
        report = te.compile(model, x[:1], calibration=x).report()
    assert any("Cortex-M" in str(each.message) and "fft" in str(each.message) for each in caught)
    assert any("Cortex-M" in warning and "fft" in warning for warning in report.warnings)
    assert report.accuracy.outputs[0].sqnr_db > 25  # it does run here


@pytest.mark.slow
@pytest.mark.parametrize("function", [inverse_fft, nn.Linear(16, 4)], ids=["fft", "linear"])
def test_the_partitioner_warns_only_of_what_stays_without_a_cortex_m_kernel(function):
    """The host also has a kernel for linear, but ExecuTorch decomposes that on the CPU."""
    is_linear = isinstance(function, nn.Linear)
    program = torch.export.export(function if is_linear else Fn(function), (X,))
    partitioner = te.EthosUPartitioner(te.EthosUCompileSpec(U55))
    with pytest.warns(te.FallbackWarning) as caught:
        to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert any("no Cortex-M kernel" in str(each.message) for each in caught) != is_linear


@pytest.mark.parametrize(
    ("options", "version"),
    [
        ({}, "1.0"),
        ({"extra_flags": ["--cop-format=COP2"]}, "1.2"),
        ({"extra_flags": ["--cop-format=COP2"], "input_dtype": torch.uint8}, "1.3"),
    ],
)
def test_the_oldest_executorch_follows_from_the_delegates(options, version):
    assert summarize(compiled(nn.Linear(16, 4), **options).pte).oldest_executorch == version


def long_concat(count):
    inputs = tuple(ops.INPUT(shape=(1, 2), dtype=DType.INT8) for _ in range(count))
    return Graph(inputs, (ops.CONCAT(*inputs, axis=1),))


@pytest.mark.parametrize("count", [65, 129])
def test_a_long_concat_is_split_to_hold_level_8k(count):
    graph = long_concat(count)
    inputs = list(np.random.default_rng(0).integers(-128, 128, (count, 1, 2), np.int8))
    assert len(level_8k_violations(graph)) == 1
    with pytest.raises(runtime.ExecutionError, match="invalid TOSA"):
        tosa.run_reference(tosa.serialize(graph), inputs, level_8k=True)
    split = split_long_concats(graph)
    assert not level_8k_violations(split)
    (got,) = tosa.run_reference(tosa.serialize(split), inputs, level_8k=True)
    np.testing.assert_array_equal(got, np.concatenate(inputs, axis=1))


def test_other_excesses_of_level_8k_are_named():
    x = ops.INPUT(shape=(1, 1, 8193, 1), dtype=DType.INT8)
    pool = ops.MAX_POOL2D(x, kernel=(1, 8193), stride=(1, 1), pad=(0,) * 4)
    (found,) = level_8k_violations(Graph((x,), (pool,)))
    assert "MAX_POOL2D" in found and "kernel size is 8,193" in found


@pytest.mark.slow
def test_plain_tosa_from_a_model_holds_level_8k():
    inputs = tuple(torch.randint(-99, 99, (70, 1, 2), dtype=torch.int32))
    program = torch.export.export(Fn(lambda *xs: torch.cat(xs, 1)), inputs)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*level 8K")
        pte = te.compile(program, target="TOSA-1.0+INT", calibration=[inputs]).pte
    (delegate,) = read_pte(pte).method().delegates
    (got,) = tosa.run_reference(delegate.data, [x.numpy() for x in inputs], level_8k=True)
    np.testing.assert_array_equal(got.ravel(), torch.cat(inputs, 1).ravel())
