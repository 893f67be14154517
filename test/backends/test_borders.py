"""Quantized inputs and outputs, which leave the CPU nothing to do."""

import pytest
import torch
from executorch.runtime import Runtime
from helpers import U55, U85, Fn
from steps import INT16, cpu_operators, lowered, quantized, quantizer
from torch import nn

import torch_ethosu
from torch_ethosu import quantize_io, runtime, testing
from torch_ethosu._support.sqnr import sqnr_db


def forked():
    return Fn(
        lambda m, x, y: (m.conv(x).relu() + y, m.norm(x), x.tanh()),
        conv=nn.Conv2d(3, 4, 1),
        norm=nn.LayerNorm(6),
    ), [torch.randn(1, 3, 5, 6), torch.rand(1, 4, 5, 6)]


def run_on_codes(pte, io, inputs):
    codes = [each.quantize(x) if each else x for each, x in zip(io.inputs, inputs, strict=True)]
    results = runtime.run(pte, codes)
    return [each.dequantize(y) if each else y for each, y in zip(io.outputs, results, strict=True)]


@pytest.mark.parametrize(
    ("dtype", "target"),
    [(torch.int8, U55), (torch.uint8, U55), (torch.uint8, U85), (torch.int16, U85), (None, U85)],
)
def test_no_operator_is_left_on_the_cpu(dtype, target):
    model, inputs = forked()
    program, io = quantize_io(quantized(model, inputs), dtype, dtype)
    pte = lowered(program, target)
    assert cpu_operators(pte) == []
    assert dtype is None or {each.dtype for each in io.inputs + io.outputs} == {dtype}
    for want, got in zip(model(*inputs), run_on_codes(pte, io, inputs), strict=True):
        assert sqnr_db(want.detach(), got) > 30


def test_a_16_bit_model_with_8_bit_borders():
    model, inputs = nn.Linear(8, 4), [torch.randn(9, 8)]
    program, io = quantize_io(quantized(model, inputs, quantizer(INT16)), torch.uint8, torch.int8)
    pte = lowered(program)
    assert cpu_operators(pte) == []
    assert sqnr_db(model(*inputs).detach(), *run_on_codes(pte, io, inputs)) > 33


def test_integers_unused_inputs_and_repeated_outputs():
    model = Fn(lambda x, n, unused: (y := x * n, n + 1, y))
    inputs = [torch.randn(16), torch.arange(16, dtype=torch.int32), torch.randn(2)]
    program, io = quantize_io(quantized(model, inputs))
    assert io.inputs[1] is None and io.outputs[1] is None
    pte = lowered(program)
    assert cpu_operators(pte) == []
    for want, got in zip(model(*inputs), run_on_codes(pte, io, inputs), strict=True):
        assert sqnr_db(want, got) > 30


def test_the_scales_can_be_read_from_the_pte():
    program, io = quantize_io(
        quantized(nn.Linear(8, 4), [torch.randn(2, 8)]), outputs=torch.float32
    )
    loaded = Runtime.get().load_program(lowered(program, constant_methods=io.constant_methods))
    stored = [loaded.load_method(name).execute([])[0] for name in ("input0_scale", "input0_zp")]
    assert stored == [io.inputs[0].scale, io.inputs[0].zero_point]
    assert io.outputs == [None] and "output0_scale" not in loaded.method_names


def test_set_io_chooses_the_types_at_the_border():
    model, inputs = forked()
    using = quantizer().set_io(torch_ethosu.get_uint8_io_quantization_config())
    _, io = quantize_io(quantized(model, inputs, using), None, None)
    assert {each.dtype for each in io.inputs + io.outputs} == {torch.uint8}
    testing.check(model, inputs, quantizer=using, min_sqnr=30)


def test_a_border_that_is_not_quantized_is_named():
    program = quantized(
        nn.Sequential(nn.Linear(8, 4), nn.Tanh()),
        [torch.randn(2, 8)],
        quantizer().set_module_name("1", None),
    )
    with pytest.raises(ValueError, match=r"output 0 is not quantized: it comes from aten\.tanh"):
        quantize_io(program)
    with pytest.raises(ValueError, match=r"not torch\.int32"):
        quantize_io(program, torch.int32)
