"""Whatever a model takes and returns, the program takes and returns, in the caller's order."""

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from helpers import TARGETS, U55, Fn
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torch_ethosu
from torch_ethosu import runtime, testing
from torch_ethosu._support.sqnr import sqnr_db


def noise(count):
    return [torch.randn(3, 8) * (index + 1) for index in range(count)]


def out_of_order(m, x):
    first = m.fc(x)
    second = first.tanh()
    third = second * x
    return third, first, third.sigmoid(), second


def nested(inputs, pair, gain):
    return {
        "sum": inputs["a"] + pair[1][0] * gain,
        "none": None,
        "rest": [inputs["b"].relu(), pair[0].neg()],
    }


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_keep_their_order(target):
    testing.check(Fn(out_of_order, fc=nn.Linear(8, 8)), noise(1), target)


@pytest.mark.parametrize("target", TARGETS)
def test_inputs_may_be_unused_or_read_in_any_order(target):
    testing.check(Fn(lambda unused, a, _, b: b.tanh() - a), noise(4), target)


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_may_be_repeated_constant_or_inputs(target):
    def forward(m, x, n):
        y = x.tanh()
        return y, x, m.anchors * 2, y, n, y.view(-1), y.clone(), torch.ones(2)

    inputs = [*noise(1), torch.tensor([2**40])]
    (got,) = testing.check(Fn(forward, anchors=torch.rand(3, 4)), inputs, target).outputs
    assert torch.equal(got[1], inputs[0])


def test_an_input_that_only_its_shape_is_taken_from():
    testing.check(Fn(lambda x, y: x.tanh() + torch.ones_like(y)), noise(2))


def test_nested_inputs_and_outputs_with_numbers_and_none():
    a, b, c, d = noise(4)
    testing.check(Fn(nested), [{"b": b, "a": a}, (c, [d]), 0.5])


def test_keyword_inputs():
    class Keywords(nn.Module):
        def forward(self, x, *, bias, gain):
            return x * gain - bias

    x, gain, bias = noise(3)
    spec, keywords = torch_ethosu.EthosUCompileSpec(U55), {"gain": gain, "bias": bias}
    quantizer = torch_ethosu.EthosUQuantizer(spec)
    quantizer.set_global(torch_ethosu.get_symmetric_quantization_config())
    prepared = prepare_pt2e(torch.export.export(Keywords(), (x,), keywords).module(), quantizer)
    prepared(x, **keywords)
    edge = to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(prepared), (x,), keywords),
        partitioner=[torch_ethosu.EthosUPartitioner(spec)],
    )
    (got,) = runtime.run(edge.to_executorch().buffer, [x, gain, bias])
    assert sqnr_db(x * gain - bias, got) > 28


def test_an_input_that_the_model_writes_to():
    def forward(x, y):
        x.add_(y).relu_()
        return x * y

    (results,) = testing.check(Fn(forward), noise(2)).outputs
    assert len(results) == 2


def test_an_input_that_is_not_contiguous():
    testing.check(
        Fn(lambda x, y: x.tanh() + y), [torch.randn(8, 3).t(), torch.randn(3, 16)[:, ::2]]
    )


def test_storage_that_cannot_be_proved_is_refused():
    part = torch.randn(6, 8)[1:, ::2]
    with pytest.raises(ValueError, match=r"as_strided.*cannot be proved.*contiguous"):
        testing.check(Fn(lambda x: x.as_strided((2, 2), (3, 1)).relu()), [part])


def test_integers_beyond_32_bits_are_refused():
    with pytest.raises(OverflowError, match="beyond 32 bits"):
        testing.check(Fn(lambda n: n + 1), [torch.tensor([2**40])])
