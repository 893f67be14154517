"""Norms, softmax, attention, masks and recurrent layers, executed against float."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import TARGETS, U55, U85, Fn
from torch import nn

from torch_ethosu import get_symmetric_a16w8_quantization_config
from torch_ethosu.testing import check

sdpa = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float32).min


def trained(module):
    for parameter in module.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return module.eval()


def uneven_rows(*shape):
    return torch.randn(shape) * torch.logspace(-2, 0, shape[-2])[:, None]


def heads(count=2, length=8, depth=16):
    return tuple(torch.randn(1, count, length, depth) for _ in range(3))


def hugging_face_rms_norm(m, x):
    variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
    return m.gain * (x * torch.rsqrt(variance + 1e-6)).to(x.dtype)


def channels_first_layer_norm(m, x):
    mean = x.mean(1, keepdim=True)
    variance = (x - mean).pow(2).mean(1, keepdim=True)
    return (
        m.gain[:, None, None] * ((x - mean) / torch.sqrt(variance + 1e-6)) + m.gain[:, None, None]
    )


def layer_norm_by_var(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True, unbiased=False) + 1e-6).sqrt()


def masked(apply):
    return Fn(lambda q, k, v, *mask: apply(q @ k.mT / 4, *mask).softmax(-1) @ v)


def future():
    return torch.ones(8, 8, dtype=torch.bool).triu(1)


def padding(length):
    return (torch.arange(8) < length).reshape(1, 1, 1, 8)


def with_masks(make):
    """Calibrated with nothing masked, as happens when the samples fill the sequence."""
    q, k, v = heads()
    extremes = v[:, :, :1].expand_as(v).sign() * v.abs().max()  # so that no output is clipped
    calibration = [(q, k, values, make(padding(8))) for values in (v, extremes)]
    return {
        "calibration": calibration,
        "evaluation": [(q, k, v, make(padding(n))) for n in (8, 5, 2)],
    }


def attention_layer():
    layer = nn.MultiheadAttention(32, 4, batch_first=True)
    return Fn(
        lambda m, x, keep: m.layer(x, x, x, key_padding_mask=~keep, need_weights=False)[0],
        layer=layer,
    )


# A module, its inputs or its data, and the least SQNR with 8 bits and with 16.
CASES = {
    "layer_norm_uneven_rows": lambda: (trained(nn.LayerNorm(48)), [uneven_rows(1, 16, 48)], 38, 50),
    "layer_norm_three_axes": lambda: (
        trained(nn.LayerNorm((3, 4, 5))),
        [torch.randn(2, 3, 4, 5)],
        36,
        60,
    ),
    "layer_norm_large_mean": lambda: (
        nn.LayerNorm(300, elementwise_affine=False),
        [torch.randn(3, 300) + 40],
        38,
        50,
    ),
    "layer_norm_by_var": lambda: (Fn(layer_norm_by_var), [uneven_rows(12, 40)], 38, 50),
    "layer_norm_channels_first": lambda: (
        Fn(channels_first_layer_norm, gain=torch.rand(12) + 0.5),
        [uneven_rows(1, 12, 9, 5)],
        36,
        50,
    ),
    "rms_norm_hugging_face": lambda: (
        Fn(hugging_face_rms_norm, gain=torch.rand(64) + 0.5),
        [uneven_rows(2, 9, 64)],
        36,
        50,
    ),
    "rms_norm_large_eps": lambda: (nn.RMSNorm(16, eps=0.5), [uneven_rows(8, 16)], 32, 55),
    "group_norm": lambda: (trained(nn.GroupNorm(3, 6)), [torch.randn(2, 6, 5, 7)], 38, 60),
    "instance_norm": lambda: (
        trained(nn.InstanceNorm1d(8, affine=True)),
        [uneven_rows(1, 8, 50)],
        38,
        50,
    ),
    "normalize": lambda: (Fn(lambda x: F.normalize(x, dim=1)), [uneven_rows(2, 20, 9, 3)], 38, 50),
    "softmax_channels": lambda: (nn.Softmax(1), [torch.randn(1, 21, 6, 6) * 2], 30, 55),
    "softmax_awkward_length": lambda: (nn.Softmax(-1), [torch.randn(5, 197) * 2], 28, 55),
    "softmax_two_classes": lambda: (nn.Softmax(-1), [torch.randn(40, 2) * 2], 42, 60),
    "log_softmax": lambda: (nn.LogSoftmax(-1), [torch.randn(6, 50) * 3], 44, 60),
    "attention_causal": lambda: (Fn(lambda *qkv: sdpa(*qkv, is_causal=True)), heads(), 31, 50),
    "attention_grouped": lambda: (
        Fn(lambda *qkv: sdpa(*qkv, enable_gqa=True, is_causal=True)),
        heads(6)[:1] + heads()[1:],
        31,
        50,
    ),
    "attention_long": lambda: (Fn(sdpa), heads(1, 4, 8)[:1] + heads(1, 300, 8)[1:], 27, 45),
    "attention_with_empty_rows": lambda: (
        Fn(lambda q, k, v, keep: sdpa(q, k, v, keep)),
        [*heads(), future()],
        31,
        50,
    ),
    "mask_minus_infinity": lambda: (
        masked(lambda s: s.masked_fill(future(), -math.inf)),
        heads(),
        31,
        50,
    ),
    "mask_constant_sum": lambda: (masked(lambda s: s + future() * LOWEST), heads(), 31, 50),
    "mask_bool_input": lambda: (
        masked(lambda s, keep: s.masked_fill(~keep, LOWEST)),
        with_masks(lambda m: m),
        29,
        48,
    ),
    "mask_additive_input": lambda: (
        masked(torch.add),
        with_masks(lambda m: torch.where(m, 0.0, -math.inf)),
        29,
        48,
    ),
    "mask_from_integers": lambda: (
        masked(lambda s, m: s + (1.0 - m.float()) * -10000),
        with_masks(lambda m: m.long()),
        29,
        48,
    ),
    "multihead_attention": lambda: (
        attention_layer(),
        [torch.randn(1, 8, 32), padding(6)[0, 0]],
        30,
        40,
    ),
    "lstm_stacked_both_ways": lambda: (
        nn.LSTM(4, 8, 2, bidirectional=True),
        [torch.randn(2, 2, 4)],
        28,
        40,
    ),
    "lstm_projected": lambda: (
        nn.LSTM(4, 8, proj_size=5, bias=False, batch_first=True),
        [torch.randn(3, 2, 4)],
        28,
        40,
    ),
    "gru_both_ways": lambda: (
        nn.GRU(4, 8, bidirectional=True),
        [torch.randn(2, 2, 4), torch.randn(2, 2, 8)],
        30,
        42,
    ),
    "rnn_relu": lambda: (nn.RNN(4, 8, 2, nonlinearity="relu"), [torch.randn(3, 4)], 30, 40),
    "lstm_cell": lambda: (
        nn.LSTMCell(4, 8),
        [torch.randn(2, 4), (torch.randn(2, 8), torch.randn(2, 8))],
        30,
        42,
    ),
    "gru_cell": lambda: (nn.GRUCell(4, 8), [torch.randn(2, 4)], 30, 42),
    "rnn_cell": lambda: (nn.RNNCell(4, 8), [torch.randn(2, 4), torch.randn(2, 8)], 30, 42),
}
SETTINGS = [(U55, 8), (U85, 16), (U85, 8), (U55, 16)]
LONG = ("lstm_stacked_both_ways", "lstm_projected", "gru_both_ways")  # unrolled to many nodes
EVERY = [
    pytest.param(
        name,
        *setting,
        marks=pytest.mark.slow if name in LONG or (row - column) % (2 * len(SETTINGS)) else (),
    )
    for row, name in enumerate(CASES)
    for column, setting in enumerate(SETTINGS)
]


@pytest.mark.parametrize(("name", "target", "bits"), EVERY)
def test_runs_whole_on_the_npu_and_stays_accurate(name, target, bits):
    module, data, *floors = CASES[name]()
    data = data if isinstance(data, dict) else {"calibration": [data]}
    config = get_symmetric_a16w8_quantization_config() if bits == 16 else None
    check(
        module.eval(),
        data["calibration"][0],
        target,
        config=config,
        min_sqnr=floors[bits == 16],
        **data,
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_small_row_is_as_accurate_as_a_large_one(target):
    x, norm = uneven_rows(16, 64), nn.LayerNorm(64)
    ((got,),) = check(norm, [x], target).outputs
    assert (got - norm(x)).abs().max() < 0.03
