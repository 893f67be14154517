"""Attention on 8-bit operands whose results have 16 bits."""

from dataclasses import replace

import torch

import torch_ethosu


class WithSink(torch.nn.Module):
    """One position takes most of the weight, so that the others' 8-bit exponentials are coarse."""

    def forward(self, scores, values):
        return scores.softmax(-1) @ values


def test_the_self_check_allows_for_8_bit_exponentials():
    def sample():
        scores, values = torch.randn(2, 4, 16) / 10, torch.rand(2, 16, 16)
        scores[0, :, 0], values[:, 0] = 6.8, 0
        return scores, values

    torch.manual_seed(0)
    wide = torch_ethosu.get_symmetric_a16w8_quantization_config().output_activation
    config = replace(torch_ethosu.get_symmetric_quantization_config(), output_activation=wide)
    spec = torch_ethosu.EthosUCompileSpec("ethos-u85-256")
    compiled = torch_ethosu.compile(
        WithSink().eval(),
        sample(),
        spec,
        calibration=[sample() for _ in range(8)],
        quantizer=torch_ethosu.EthosUQuantizer(spec).set_global(config),
        plain_calibration=True,
    )
    inputs = sample()
    torch.testing.assert_close(compiled(*inputs), WithSink()(*inputs), rtol=0, atol=0.02)
