"""Linear layers on a few 16-bit rows, which a U85 runs on the rows' bytes."""

import pytest
import torch
from torch import nn

import torch_ethosu


def exact_layer():
    """A layer whose weights int8 holds exactly, so that only the activations are rounded."""
    torch.manual_seed(0)
    layer = nn.Linear(256, 192).eval()
    layer.weight.data = (torch.randn(192, 256) * 30).round().clamp(-127, 127)
    layer.weight.data[:, 0] = 127
    layer.bias.data *= 5000
    return layer


def compiled(layer, data, bits=16):
    return torch_ethosu.compile(
        layer, data[0], "u85-256", calibration=data, plain_calibration=True, activation_bits=bits
    )


@pytest.mark.parametrize("rows", [1, 3])
def test_16_bit_accuracy_for_about_the_cycles_of_8_bits(rows):
    layer = exact_layer()
    data = [torch.rand(rows, 256) * 2 - 1 for _ in range(8)]
    wide, narrow = compiled(layer, data), compiled(layer, data, bits=8)
    x = data[0].flip(1) / 2
    x[0, :2] = torch.tensor([0.99, -0.99])
    torch.testing.assert_close(wide(x), layer(x), rtol=0, atol=0.05)  # of values up to 1000
    assert wide.report(accuracy="none").cycles < 1.4 * narrow.report(accuracy="none").cycles


def test_a_masking_bias_costs_the_other_outputs_nothing():
    layer = exact_layer()
    layer.bias.data[0] = -1e12
    model, data = nn.Sequential(layer, nn.ReLU()).eval(), [torch.rand(1, 256) for _ in range(8)]
    x = data[0].flip(1) / 2
    torch.testing.assert_close(compiled(model, data)(x), model(x), rtol=0, atol=0.05)
