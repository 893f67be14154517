"""Configs, and choosing which part of a model gets which."""

import dataclasses
import io

import pytest
import torch
from helpers import TARGETS, U55, U85, Fn
from steps import INT8, INT16, calls, quantized, quantizer
from torch import nn
from torchao.quantization.pt2e import HistogramObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, Quantizer

import torch_ethosu
from torch_ethosu import testing
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.ir.refusal import Reason

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed


def chain():
    layers = nn.ModuleList([nn.Linear(16, 16), nn.Sequential(nn.Tanh(), nn.Linear(16, 16))])
    return Fn(
        lambda m, x: m.head(m.layers[1](m.layers[0](x))), layers=layers, head=nn.Linear(16, 8)
    ), [torch.randn(32, 16)]


def input_types(using):
    """Returns the input type of each linear layer and of the tanh, in order, or None for float."""
    program = quantized(*chain(), using)
    readers = [
        n for n in program.graph.nodes if n.target in (aten.linear.default, aten.tanh.default)
    ]
    return [None if nodes.refusal_of(n) else n.args[0].args[-1] for n in readers]


class LastLinear:
    def find_nodes(self, model):
        return model.graph.find_nodes(op="call_function", target=aten.linear.default)[-1:]


I8, I16 = torch.int8, torch.int16
SELECTIONS = {
    "module_name": (lambda q: q.set_module_name("layers.1", None), [I8, None, None, I8]),
    "module_list": (lambda q: q.set_module_name("layers", INT16), [I16, I16, I16, I8]),
    "module_type": (lambda q: q.set_module_type(nn.Tanh, None), [I8, None, I8, I8]),
    "node_name": (lambda q: q.set_node_name("linear_1", INT16), [I8, I8, I16, I8]),
    "node_target": (lambda q: q.set_node_target(aten.linear.default, None), [None, I8, None, None]),
    "node_finder": (lambda q: q.set_node_finder(INT16, LastLinear()), [I8, I8, I8, I16]),
    "no_global": (
        lambda q: q.set_global(None).set_module_name("head", INT8),
        [None, None, None, I8],
    ),
    "later_wins": (
        lambda q: q.set_module_type(nn.Linear, None).set_module_name("head", INT16),
        [None, I8, None, I16],
    ),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selection(name):
    select, want = SELECTIONS[name]
    assert input_types(select(quantizer())) == want


def test_a_selection_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="module 'layer' matches nothing"):
        input_types(quantizer().set_module_name("layer", None))


def test_a_refusal_survives_saving_the_program():
    saved = io.BytesIO()
    torch.export.save(quantized(*chain(), quantizer().set_module_type(nn.Tanh, None)), saved)
    saved.seek(0)
    (tanh,) = torch.export.load(saved).graph.find_nodes(
        op="call_function", target=aten.tanh.default
    )
    assert nodes.refusal_of(tanh).code is Reason.KEPT_ON_CPU


def test_a_refusal_that_was_saved_without_a_code_is_read():
    node = torch.fx.Graph().call_function(aten.tanh.default)
    node.meta["custom"] = {"torch_ethosu_note": "a reason"}
    assert nodes.refusal_of(node) == (Reason.NOT_QUANTIZED, "a reason")


def test_a_float_layer_runs_on_the_cpu_between_two_delegates():
    using = quantizer().set_module_type(nn.Tanh, None)
    with pytest.warns(torch_ethosu.FallbackWarning, match=r"layers\.1\.0.*keep it in float"):
        testing.check(
            *chain(), quantizer=using, delegates=2, cpu_operators=["aten.tanh.default"], min_sqnr=30
        )


@pytest.mark.parametrize("target", TARGETS)
def test_mixed_precision_is_one_delegate_and_more_accurate(target):
    model, inputs = chain()
    mixed = quantizer(target=target).set_module_name("layers", INT16)
    figures = [
        testing.check(model, inputs, target, quantizer=using).sqnr_db for using in (None, mixed)
    ]
    assert figures[1] > figures[0] + 0.5


def test_another_quantizer_goes_first():
    class TakesTanh(Quantizer):
        def annotate(self, model):
            for node in model.graph.find_nodes(op="call_function", target=aten.tanh.default):
                spec = INT16.input_activation
                node.meta["quantization_annotation"] = QuantizationAnnotation(
                    {node.args[0]: spec}, spec, _annotated=True
                )
            return model

        def validate(self, model):
            pass

    assert input_types(quantizer().add_quantizer(TakesTanh())) == [I8, I16, I8, I8]


@pytest.mark.parametrize(("per_channel", "target"), [(True, U55), (False, U85)])
def test_4_bit_weights_take_less_flash(per_channel, target):
    model, inputs = nn.Linear(256, 64), [torch.randn(4, 256)]
    config = torch_ethosu.get_symmetric_a8w4_quantization_config(per_channel)
    small = testing.check(model, inputs, target, config=config, min_sqnr=20)
    assert len(small.pte) < 0.7 * len(testing.check(model, inputs, target).pte)


def test_weights_per_tensor_or_per_channel():
    model, inputs = nn.Conv2d(3, 4, 3), [torch.randn(1, 3, 6, 6)]
    for per_channel in (False, True):
        program = quantized(
            model, inputs, quantizer(torch_ethosu.get_symmetric_quantization_config(per_channel))
        )
        assert len(calls(program, decomposed.dequantize_per_channel)) == per_channel


def test_a_narrower_activation_range_is_kept_to():
    config = torch_ethosu.get_symmetric_quantization_config(act_qmin=-8, act_qmax=7)
    x = torch.randn(200, 8)
    result = testing.check(nn.Linear(8, 4), [x], config=config, evaluation=[[x * 1.3]], min_sqnr=8)
    assert 8 < len(result.outputs[0][0].unique()) <= 16


def test_the_users_own_observer():
    spec = dataclasses.replace(
        INT8.input_activation, observer_or_fake_quant_ctr=HistogramObserver.with_args(bins=256)
    )
    testing.check(*chain(), config=torch_ethosu.QuantizationConfig(spec, spec, INT8.weight))


def test_what_cannot_work_is_refused_with_the_reason():
    with pytest.raises(ValueError, match="cannot run dynamic quantization"):
        torch_ethosu.get_symmetric_quantization_config(is_dynamic=True)
    dynamic = dataclasses.replace(INT8.input_activation, is_dynamic=True)
    with pytest.raises(ValueError, match="cannot run dynamic quantization"):
        quantizer(torch_ethosu.QuantizationConfig(dynamic, dynamic, INT8.weight))
    with pytest.raises(ValueError, match=r"do not fit torch\.int8"):
        torch_ethosu.get_symmetric_quantization_config(act_qmin=0, act_qmax=255)
    with pytest.raises(TypeError, match="expected a quantization config"):
        quantizer(torch_ethosu.get_symmetric_quantization_config)
    with pytest.raises(ValueError, match="has no config"):
        quantized(*chain(), quantizer(None))


def test_a_model_that_is_not_ready_is_refused_with_the_reason():
    x = torch.randn(4, 8)
    with pytest.raises(ValueError, match=r"training mode.*\.eval\(\)"):
        quantized(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), [x])
    with pytest.raises(TypeError, match=r"torch\.float64.*\.float\(\)"):
        quantized(nn.Linear(8, 8).double(), [x.double()])
    with pytest.raises(ValueError, match=r"NaN or infinity in the result of aten\.log"):
        quantized(Fn(torch.log), [x])
    with pytest.raises(RuntimeError, match="not calibrated"):
        convert_pt2e(prepare_pt2e(torch.export.export(nn.Tanh(), (x,)).module(), quantizer()))


def test_batch_norm_is_not_folded_into_a_convolution_with_another_reader():
    norm = nn.BatchNorm2d(4)
    norm.running_mean, norm.running_var = torch.randn(4), torch.rand(4) + 0.1
    model = Fn(lambda m, x: m.norm(y := m.conv(x)) + y, conv=nn.Conv2d(3, 4, 3), norm=norm)
    testing.check(model, [torch.randn(1, 3, 6, 6)], min_sqnr=30)


def test_scores_far_from_zero_get_16_bits():
    """In 8 bits, rounding them would move each probability by a fifth."""
    x = torch.randn(32, 16) + torch.linspace(-90, 90, 32)[:, None]
    testing.check(Fn(lambda x: x.softmax(-1)), [x], min_sqnr=35)
