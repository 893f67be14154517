"""Each kind of bad input works, or gets a message that says what to do, in both flows."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from helpers import U55, Fn
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torch_ethosu as te
from torch_ethosu.testing import check

SPEC = te.EthosUCompileSpec(U55)
X = torch.linspace(-2, 2, 32).reshape(4, 8)
BATCH = ({0: torch.export.Dim("batch", max=64)},)


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)).eval()


def quantizer():
    return te.EthosUQuantizer(SPEC).set_global(te.get_symmetric_quantization_config())


def by_steps(model, x, calibration):
    return check(model, (x,), SPEC, calibration=[(calibration,)], evaluation=[(x,)])


def in_one_call(model, x, calibration):
    return te.compile(model, (x,), SPEC, calibration=[(calibration,)])


both_flows = pytest.mark.parametrize("flow", [by_steps, in_one_call])
not_finite = pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf])


def lowered(program):
    return to_edge_transform_and_lower(program, partitioner=[te.EthosUPartitioner(SPEC)])


def test_dynamic_shapes_are_refused_before_calibration():
    program = torch.export.export(network(), (X,), dynamic_shapes=BATCH)
    with pytest.raises(ValueError, match=r"dynamic shape.*export without dynamic_shapes"):
        prepare_pt2e(program.module(), quantizer())
    with pytest.raises(ValueError, match=r"dynamic shape.*export without dynamic_shapes"):
        te.compile(program, target=SPEC)


def test_dynamic_shapes_that_reach_the_partitioner_stay_on_the_cpu():
    program = torch.export.export(Fn(lambda x: x + x), (X.int(),), dynamic_shapes=(BATCH,))
    with pytest.warns(te.FallbackWarning, match="its shapes are dynamic"):
        assert "executorch_call_delegate" not in str(lowered(program).exported_program())


@both_flows
@not_finite
@pytest.mark.parametrize("name", ["2.weight", "0.bias"])
def test_weights_that_are_not_finite_are_named(flow, number, name):
    model = network()
    model.get_parameter(name).data.view(-1)[1] = number
    with pytest.raises(ValueError, match=rf"'{name}' of aten.linear.* NaN or infinity"):
        flow(model, X, X)


@both_flows
@not_finite
def test_calibration_data_that_is_not_finite_is_refused(flow, number):
    with pytest.raises(ValueError, match=r"NaN or infinity.*check the calibration data"):
        flow(network(), X, X.index_fill(1, torch.tensor([3]), number))


@both_flows
def test_an_operator_that_makes_nan_is_named(flow):
    with pytest.raises(ValueError, match=r"NaN or infinity in .*log"):
        flow(Fn(torch.log), X, X)


@both_flows
def test_calibration_data_of_zeros_still_compiles(flow):
    assert flow(Fn(torch.tanh), X * 0, X * 0).pte


def test_no_calibration_at_all_is_refused():
    prepared = prepare_pt2e(torch.export.export(network(), (X,)).module(), quantizer())
    with pytest.raises(RuntimeError, match=r"not calibrated.*before convert_pt2e"):
        convert_pt2e(prepared)
    with pytest.raises(ValueError, match="the calibration data is empty"):
        te.compile(network(), X, SPEC, calibration=[])


def test_an_unquantized_model_stays_on_the_cpu_and_is_told_why():
    with pytest.warns(te.FallbackWarning, match="The model is not quantized: use EthosUQuantizer"):
        edge = lowered(torch.export.export(network(), (X,)))
    assert "executorch_call_delegate" not in str(edge.exported_program())


@both_flows
@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(8)], ids=str)
def test_training_mode_is_refused(flow, layer):
    with pytest.raises(ValueError, match=r"training mode.*\.eval\(\)"):
        flow(nn.Sequential(nn.Linear(8, 8), layer).train(), X, X)


@both_flows
def test_training_mode_that_changes_nothing_works(flow):
    assert flow(network().train(), X, X).pte


@both_flows
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_float_types_are_told_to_convert(flow, dtype):
    with pytest.raises(TypeError, match=rf"{dtype}.*call \.float\(\)"):
        flow(network().to(dtype), X.to(dtype), X.to(dtype))


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.tanh() + x, X[:0]),
        (lambda x: torch.cat([x[:0], x.tanh()]), X),
        (lambda x: (x.tanh(), x[:, 3:3] * 2), X),
        (lambda x: x[:, :0].sum(1, keepdim=True) + x, X),
    ],
    ids=["input", "part-of-a-join", "output", "sum-of-nothing"],
)
def test_empty_tensors_work(function, x):
    model = Fn(function)
    check(model, (x,), SPEC, delegates=None, cpu_operators=None)
    torch.testing.assert_close(te.compile(model, (x,), SPEC)(x), model(x), atol=0.03, rtol=0)
