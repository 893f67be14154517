"""ExecuTorch's other ways in, and living beside other backends."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import parse_etrecord
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.exir.backend.backend_api import to_backend
from helpers import TARGETS, Fn
from steps import calls, lowered, partitioner, quantized, quantizer
from torch import nn

import torch_ethosu
from torch_ethosu import rules, runtime, testing
from torch_ethosu._support.sqnr import sqnr_db, tensors_in
from torch_ethosu.backends import tosa
from torch_ethosu.passes.fx import nodes
from torch_ethosu.quantizer import calibrate
from torch_ethosu.runtime.pte import read_pte

aten = torch.ops.aten


def layers():
    return Fn(
        lambda m, x: m.fc(m.norm(m.conv(x).relu().flatten(1))).softmax(-1) * 2 + 1,
        conv=nn.Conv2d(2, 4, 3),
        norm=nn.LayerNorm(16),
        fc=nn.Linear(16, 6),
    )


def with_scalars():
    return Fn(
        lambda m, x: (m.rest(m.ours(x) + 1) ** 2 + 1, x == 2),
        ours=nn.Linear(8, 8),
        rest=nn.Linear(8, 8),
    )


def backends_in(pte, method="forward"):
    return [delegate.backend for delegate in read_pte(pte).method(method).delegates]


def sqnr(model, pte, x, **options):
    return sqnr_db(tensors_in(model(x))[0], runtime.run(pte, [x], **options)[0])


@pytest.mark.parametrize("target", TARGETS)
def test_to_edge_then_to_backend(target):
    model, x = layers(), torch.randn(5, 2, 4, 4)
    program = quantized(model, [x])
    pte = to_edge(program).to_backend(partitioner(target)).to_executorch().buffer
    assert backends_in(pte) == ["EthosUBackend"]
    assert torch.equal(runtime.run(pte, [x])[0], runtime.run(lowered(program, target), [x])[0])
    assert sqnr(model, pte, x) > 35


def test_the_low_level_to_backend():
    program = to_edge(quantized(nn.Linear(8, 4), [torch.randn(2, 8)])).exported_program()
    assert calls(program, aten.addmm) and not calls(to_backend(program, partitioner()), aten.addmm)


def test_several_methods_each_for_its_own_npu():
    models = {"encode": nn.Linear(8, 4), "decode": nn.Sequential(nn.Linear(8, 6), nn.Tanh())}
    x = torch.randn(5, 8)
    edge = to_edge_transform_and_lower(
        {name: quantized(model, [x]) for name, model in models.items()},
        partitioner={
            name: [partitioner(target)] for name, target in zip(models, TARGETS, strict=True)
        },
    )
    pte = edge.to_executorch().buffer
    for name, model in models.items():
        assert backends_in(pte, name) == ["EthosUBackend"]
        assert sqnr(model, pte, x, method=name) > 30


def test_one_partitioner_for_methods_that_share_weights():
    model, inputs = nn.Linear(8, 4), {"one": torch.randn(1, 8), "many": torch.randn(9, 8)}
    programs = {name: quantized(model, [x]) for name, x in inputs.items()}
    pte = lowered(programs)
    assert all(sqnr(model, pte, x, method=name) > 30 for name, x in inputs.items())


def test_etrecord_maps_the_delegate_to_its_operators(tmp_path):
    program = quantized(nn.Sequential(nn.Linear(8, 4), nn.Tanh()), [torch.randn(2, 8)])
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner()], generate_etrecord=True)
    edge.to_executorch().get_etrecord().save(str(tmp_path / "record.bin"))
    record = parse_etrecord(str(tmp_path / "record.bin"))
    (delegate,) = record._delegate_map["forward"].values()
    assert delegate["name"] == "EthosUBackend"
    (tanh,) = calls(record.edge_dialect_program, aten.tanh)
    (at,) = record._delegate_map["forward"]
    assert tanh.meta["debug_handle"] in record._debug_handle_map["forward"][at]


def test_plain_tosa_is_written_for_other_tools(tmp_path):
    model, x = layers(), torch.randn(5, 2, 4, 4)
    program, io = torch_ethosu.quantize_io(quantized(model, [x], quantizer(target="TOSA-1.0+INT")))
    spec = torch_ethosu.EthosUCompileSpec("TOSA-1.0+INT").dump_intermediate_artifacts_to(tmp_path)
    edge = to_edge_transform_and_lower(program, partitioner=[torch_ethosu.EthosUPartitioner(spec)])
    assert backends_in(edge.to_executorch().buffer) == ["TOSABackend"]
    (file,) = tmp_path.glob("*.tosa")
    (codes,) = tosa.run_reference(file.read_bytes(), [io.inputs[0].quantize(x).numpy()])
    got = io.outputs[0].dequantize(torch.from_numpy(np.array(codes))).reshape(5, 6)
    assert sqnr_db(model(x).detach(), got) > 35


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
@pytest.mark.slow
def test_xnnpack_lowers_what_we_leave_to_the_same_bytes():
    model, x = with_scalars(), torch.randn(4, 8)
    only_ours = quantizer(None).set_module_name(
        "ours", torch_ethosu.get_symmetric_quantization_config()
    )
    program = quantized(model, [x], only_ours)

    def xnnpack_blobs(*partitioners):
        edge = to_edge(program)
        for each in partitioners:
            edge = edge.to_backend(each)
        modules = edge.exported_program().graph_module.children()
        return edge, [bytes(m.processed_bytes) for m in modules if m.backend_id == "XnnpackBackend"]

    class OnlyTheRest(XnnpackPartitioner):
        def generate_partitions(self, ep):
            found = super().generate_partitions(ep)
            return [p for p in found if not any(nodes.is_in_module(n, "ours") for n in p.nodes)]

    edge, after_us = xnnpack_blobs(partitioner(), OnlyTheRest(per_op_mode=True))
    _, alone = xnnpack_blobs(OnlyTheRest(per_op_mode=True))
    assert after_us and after_us == alone
    pte = edge.to_executorch().buffer
    assert set(backends_in(pte)) == {"EthosUBackend", "XnnpackBackend"}
    assert sqnr(model, pte, x) > 35


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
@pytest.mark.slow
def test_sharing_a_program_with_xnnpack_in_one_call():
    model, x = with_scalars(), torch.randn(4, 8)
    program = quantized(model, [x], quantizer().set_module_name("rest", None))
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner(), XnnpackPartitioner()])
    pte = edge.to_executorch().buffer
    assert set(backends_in(pte)) == {"EthosUBackend", "XnnpackBackend"}
    assert sqnr(model, pte, x) > 30


@pytest.mark.filterwarnings(
    "ignore::torch_ethosu.FallbackWarning", "ignore::torch_ethosu.AccuracyWarning"
)
def test_scalars_become_tensors_only_in_our_own_calls():
    model = Fn(lambda x, y: (x == 2, x**2, y == 2, y**2))
    inputs = [torch.arange(8.0), torch.arange(8.0)]
    only_x = quantizer().set_node_name("eq_1", None).set_node_name("pow_2", None)
    edge = to_edge(quantized(model, inputs, only_x))
    before = str(edge.exported_program().graph)
    left = edge.to_backend(partitioner()).exported_program()
    assert [
        n.args[1] for n in calls(left, aten.eq.Scalar) + calls(left, aten.pow.Tensor_Scalar)
    ] == [2, 2]
    assert not calls(left, aten.eq.Tensor) and not calls(left, aten.pow.Tensor_Tensor)
    assert str(edge.exported_program().graph) == before


def test_the_callers_model_and_program_are_never_edited():
    def snapshot(program):
        tensors = {**program.state_dict, **program.constants}
        metas = [(n.name, sorted(n.meta), str(n.meta.get("val"))) for n in program.graph.nodes]
        values = {name: (tensor.dtype, tensor.tolist()) for name, tensor in tensors.items()}
        return str(program.graph), str(program.graph_signature), metas, values

    model = Fn(
        lambda m, x: m.total.add_(m.norm(m.fc(x))) * 2,
        fc=nn.Linear(8, 4),
        norm=nn.BatchNorm1d(4),
        total=torch.ones(2, 4),
    )
    x, weights = torch.randn(2, 8), copy.deepcopy(model.state_dict())
    exported = torch.export.export(model, (x,))
    before = snapshot(exported)
    program = torch.export.export(calibrate.quantize(exported.module(), quantizer(), [[x]]), (x,))
    assert snapshot(exported) == before
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())

    before = snapshot(program)
    partitioner().transform_for_pre_decomposition(program)
    torch_ethosu.quantize_io(program)
    assert snapshot(program) == before
    assert lowered(program) == lowered(program)
    assert snapshot(program) == before


_XNNPACK = """
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

class Scalars(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x) + 1) ** 2 * 0.5, x == 2

def model():
    torch.manual_seed(0)
    return Scalars(8, 8).eval(), (torch.arange(8.0)[None],)

def lower_with_xnnpack():
    program = torch.export.export(*model())
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return edge.to_executorch().buffer

def lower_with_ours():
    import torch_ethosu.testing
    return torch_ethosu.testing.check(*model()).pte

def lower_with_the_incumbent():
    from executorch.backends.arm.ethosu import EthosUCompileSpec, EthosUPartitioner
    from executorch.backends.arm.quantizer import EthosUQuantizer, get_symmetric_quantization_config
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    spec, inputs = EthosUCompileSpec("ethos-u55-128"), model()[1]
    quantizer = EthosUQuantizer(spec)
    quantizer.set_global(get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(torch.nn.Linear(8, 4), inputs).module(), quantizer)
    prepared(*inputs)
    program = torch.export.export(convert_pt2e(prepared), inputs)
    edge = to_edge_transform_and_lower(program, partitioner=[EthosUPartitioner(spec)])
    return edge.exported_program()

def check_both():
    from torch_ethosu.runtime.pte import read_pte
    (ours,) = read_pte(lower_with_ours()).method("forward").delegates
    assert ours.backend == "EthosUBackend"
    (theirs,) = lower_with_the_incumbent().graph_module.children()
    assert theirs.backend_id == "EthosUBackend"
    assert not type(theirs.meta.get("_delegate_info_meta")).__module__.startswith("torch_ethosu")
"""


def run_script(text):
    done = subprocess.run(
        [sys.executable, "-c", _XNNPACK + text], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_xnnpack_gives_the_same_bytes_with_and_without_our_import():
    run_script("""
import sys
before = lower_with_xnnpack()
assert b"XnnpackBackend" in before and "torch_ethosu" not in sys.modules
lower_with_ours()
assert lower_with_xnnpack() == before
""")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["executorch.backends.arm.ethosu", "torch_ethosu.testing"])
def test_each_backend_keeps_its_partitions_whichever_is_imported_first(first):
    run_script(
        f"import {first}, executorch.backends.arm.ethosu, torch_ethosu.testing; check_both()"
    )


@torch.library.custom_op("ethosu_test::bump", mutates_args=())
def bump(x: torch.Tensor, width: float) -> torch.Tensor:
    return (-((x / width) ** 2)).exp()


@torch.library.custom_op("ethosu_test::gated", mutates_args=())
def gated(x: torch.Tensor, weight: torch.Tensor, gain: float = 2.0) -> torch.Tensor:
    return (x @ weight).sigmoid() * x * gain


bump.register_fake(lambda x, width: torch.empty_like(x))
gated.register_fake(lambda x, weight, gain=2.0: torch.empty_like(x))
rules.pointwise(torch.ops.ethosu_test.bump)
rules.expands(torch.ops.ethosu_test.gated)(
    lambda x, weight, gain: (x @ weight).sigmoid() * x * gain
)


@pytest.mark.parametrize("target", TARGETS)
def test_custom_operators(target):
    model = Fn(lambda m, x: (bump(x + 1, 1.5), gated(x, m.weight)), weight=torch.randn(8, 8) / 3)
    testing.check(model, [torch.randn(6, 8)], target, min_sqnr=30)


def test_the_registry_takes_only_operators():
    with pytest.raises(TypeError, match="expected an operator"):
        rules.pointwise(torch.relu)
