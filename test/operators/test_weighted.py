"""Convolutions, matrix products, and one plain row for each composite layer."""

import torch
import torch.nn.functional as F
from helpers import Fn
from operators.table import WEIGHTED, Each, Row, as_test, channels_last, ints, longs, wave
from torch import nn


def weighted(model, *inputs, **options):
    return Row(model, *inputs, **{"db": WEIGHTED} | options)


ROWS = {
    "conv1d": weighted(
        Each(nn.Conv1d(4, 6, 3), nn.Conv1d(4, 2, 5, 2, 4, bias=False), nn.Conv1d(4, 4, 1, 3)),
        (2, 4, 23),
    ),
    "conv1d_dilated": weighted(
        Each(
            nn.Conv1d(4, 6, 3, dilation=8, padding=8),
            nn.Conv1d(4, 4, 2, 3, 1, 5, groups=4),
            nn.Conv1d(4, 4, 4, padding="same", dilation=3),
        ),
        (1, 4, 37),
    ),
    "conv1d_long_stride": weighted(
        Each(nn.Conv1d(1, 8, 80, 16, 7), nn.Conv1d(1, 3, 3, 11), nn.Conv1d(1, 2, 400, 160)),
        (1, 1, 1000),
    ),
    "conv1d_long_axis": weighted(nn.Conv1d(1, 2, 5, 2), (1, 1, 70000)),
    "conv1d_unbatched": weighted(
        Each(
            nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"), nn.ConvTranspose1d(4, 2, 3, 2)
        ),
        (4, 11),
    ),
    "conv2d": weighted(
        Each(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.Conv2d(3, 5, (1, 4), (2, 1), (0, 3), bias=False),
            nn.Conv2d(3, 4, (9, 10)),
        ),
        (1, 3, 9, 10),
    ),
    "conv2d_batch": weighted(
        nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU6(True), nn.Conv2d(8, 4, 1)),
        (3, 3, 10, 9),
    ),
    "conv2d_unbatched": weighted(nn.Conv2d(3, 4, 2, padding="valid"), (3, 6, 7)),
    "conv2d_padding_beyond_kernel": weighted(
        Each(
            nn.Conv2d(2, 4, 1, padding=2), nn.Conv2d(2, 3, 3, 2, 5), nn.Conv2d(2, 3, 7, padding=3)
        ),
        (1, 2, 4, 3),
    ),
    "conv2d_padding_modes": weighted(
        Each(
            *(
                nn.Conv2d(2, 4, 3, padding=(1, 2), padding_mode=mode)
                for mode in ("reflect", "replicate", "circular")
            )
        ),
        (2, 2, 6, 5),
    ),
    "conv2d_strides": weighted(
        Each(
            nn.Conv2d(3, 4, 3, 4, 1),
            nn.Conv2d(3, 4, (7, 2), (5, 3), 2),
            nn.Conv2d(3, 8, 8, 8),
            nn.Conv2d(3, 3, 5, 4, 2, groups=3),
        ),
        (2, 3, 19, 24),
    ),
    "conv2d_dilations": weighted(
        Each(
            nn.Conv2d(3, 4, 3, 1, 6, 6),
            nn.Conv2d(3, 4, 3, (2, 4), 3, (3, 5)),
            nn.Conv2d(3, 3, 3, 1, 4, 4, groups=3),
            nn.Conv2d(3, 2, 2, 3, 0, 2),
        ),
        (1, 3, 15, 17),
    ),
    "conv2d_tall_kernel": weighted(
        Each(nn.Conv2d(2, 3, (70, 1)), nn.Conv2d(2, 2, (67, 3), padding=1, groups=2)), (1, 2, 80, 4)
    ),
    "conv2d_large_kernel": weighted(nn.Conv2d(1, 2, 66), (1, 1, 68, 69)),
    "conv2d_grouped": weighted(
        Each(
            nn.Conv2d(12, 6, 4, padding="same", groups=2),
            nn.Conv2d(12, 24, 3, 2, groups=12),
            nn.Conv2d(12, 3, 1, groups=3),
        ),
        (2, 12, 7, 7),
    ),
    "conv2d_many_groups": weighted(
        Each(
            nn.Conv2d(40, 80, 3, groups=40),
            nn.Conv2d(40, 40, 3, groups=10),
            nn.Conv2d(40, 40, 5, 2, 2, groups=40),
        ),
        (1, 40, 6, 6),
    ),
    "conv2d_channels_last": weighted(
        nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), channels_last(2, 3, 6, 7)
    ),
    "conv2d_uint8_image": weighted(
        Fn(
            lambda m, x: m.conv((x.permute(0, 3, 1, 2) / 255 - wave(3, 1, 1)) / 0.25),
            conv=nn.Conv2d(3, 4, 3, padding=1),
        ),
        ints(0, 255, 1, 6, 6, 3, dtype=torch.uint8),
    ),
    "conv2d_computed_weights": weighted(
        lambda x: F.conv2d(x, wave(4, 3, 3, 3).tanh().flip(2), wave(4) * 2), (1, 3, 6, 6)
    ),
    "conv2d_weights_as_input": weighted(
        lambda x, w, b: (
            F.conv2d(x, w, b, 2, 1),
            F.conv2d(x, wave(4, 4, 1, 1), b),
            F.conv2d(x, w[:, :2], groups=2),
        ),
        (2, 4, 6, 6),
        (4, 4, 3, 3),
        (4,),
        db=(28, 36),
    ),
    "conv3d": weighted(
        Each(
            nn.Conv3d(2, 4, 3, padding=1),
            nn.Conv3d(2, 3, (2, 1, 3), (2, 1, 2), (1, 0, 0), (2, 1, 1)),
        ),
        (2, 2, 5, 4, 6),
    ),
    "conv3d_grouped": weighted(
        Each(
            nn.Conv3d(4, 4, 3, groups=4),
            nn.Conv3d(4, 6, 2, padding="same", groups=2),
            nn.Conv3d(4, 2, 4, 4),
        ),
        (4, 4, 5, 5),
    ),
    "conv_transpose1d": weighted(
        Each(
            nn.ConvTranspose1d(4, 3, 16, 8, 4),
            nn.ConvTranspose1d(4, 4, 3, 2, 0, 1, 4),
            nn.ConvTranspose1d(4, 2, 2, 5),
        ),
        (2, 4, 9),
    ),
    "conv_transpose2d": weighted(
        Each(
            nn.ConvTranspose2d(4, 3, 2, 2),
            nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
            nn.ConvTranspose2d(4, 3, 3, bias=False),
        ),
        (1, 4, 5, 6),
    ),
    "conv_transpose2d_awkward": weighted(
        Each(
            nn.ConvTranspose2d(4, 2, (5, 2), (3, 1), (4, 0), (2, 0)),
            nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2, dilation=2),
            nn.ConvTranspose2d(4, 4, 1, 2),
        ),
        (2, 4, 5, 4),
    ),
    "conv_transpose2d_batch_norm": weighted(
        nn.Sequential(nn.ConvTranspose2d(4, 6, 4, 2, 1), nn.BatchNorm2d(6), nn.ReLU()), (1, 4, 1, 3)
    ),
    "conv_transpose3d": weighted(
        Each(nn.ConvTranspose3d(2, 3, 2, 2), nn.ConvTranspose3d(2, 2, 3, (1, 2, 1), 1)),
        (2, 2, 3, 3, 4),
    ),
    "linear": weighted(Each(nn.Linear(13, 7), nn.Linear(13, 1, bias=False)), (20, 13)),
    "linear_ranks": weighted(
        Fn(lambda m, *xs: [m.fc(x) for x in xs], fc=nn.Linear(6, 16)),
        (6,),
        (2, 3, 6),
        (2, 1, 2, 3, 2, 6),
    ),
    "linear_many_rows": weighted(nn.Linear(2, 3), (70000, 2)),
    "linear_many_inputs": weighted(nn.Linear(70000, 8), (2, 70000), db=(28, 36)),
    "linear_many_outputs": weighted(nn.Linear(2, 70000), (1, 2)),
    "linear_weights_as_input": weighted(
        lambda x, w, b: (F.linear(x, w, b), F.linear(x, wave(5, 8), b), F.linear(x, w[0])),
        (2, 3, 8),
        (5, 8),
        (5,),
        db=(28, 36),
    ),
    "bilinear": weighted(nn.Bilinear(4, 5, 6), (7, 4), (7, 5), db=(28, 36)),
    "mm": weighted(lambda x, y: (x @ y, x @ wave(9, 4), wave(3, 5) @ x, x @ x.T), (5, 9), (9, 6)),
    "mm_of_vectors": weighted(
        lambda x, v: (x @ v, v @ x.T, v @ v, torch.outer(v, v), x @ wave(9), torch.inner(x, x)),
        (12, 9),
        (9,),
    ),
    "mm_of_long_rows": weighted(torch.mm, (3, 30000), (30000, 3), db=(28, 45)),
    "mm_of_ints": weighted(lambda x, y: x @ y, ints(-999, 999, 3, 5), ints(-999, 999, 5, 4)),
    "addmm": weighted(
        lambda b, x, y: (
            torch.addmm(b, x, y, beta=0.5, alpha=-2),
            torch.addmm(wave(6), x, wave(9, 6), beta=2, alpha=3),
            torch.addmm(wave(5, 1), x, y),
        ),
        (5, 6),
        (5, 9),
        (9, 6),
    ),
    "bmm": weighted(
        lambda x, y: (
            x @ y,
            x @ wave(3, 7, 2),
            wave(3, 2, 4) @ x,
            torch.baddbmm(x[..., :5], x, y, alpha=0.5),
        ),
        (3, 4, 7),
        (3, 7, 5),
    ),
    "matmul_broadcasts": weighted(
        lambda x, y: (x @ y, x @ wave(20, 1, 1, 5, 2)), (2, 1, 4, 5), (3, 5, 6)
    ),
    "einsum": weighted(
        lambda x, y: (
            torch.einsum("bhid,bhjd->bhij", x, y),
            torch.einsum("abcd,ed->aebc", x, wave(3, 6)),
            torch.einsum("abcd,abcd->ac", x, y),
            torch.einsum("abii->ab", x[..., :4]),
        ),
        (2, 3, 4, 6),
        (2, 3, 4, 6),
        db=(28, 36),
    ),
    "tensordot": weighted(
        lambda x, y: (torch.tensordot(x, y, 2), torch.kron(x[0], y[0])), (5, 3, 4), (3, 4, 2)
    ),
    "embedding": weighted(nn.Embedding(50, 12, padding_idx=0), longs(0, 49, 2, 7)),
    "embedding_int32_rank0": weighted(nn.Embedding(9, 16), ints(0, 8)),
    "embedding_large": weighted(
        nn.Embedding(3000, 4), longs(0, 2999, 20), u55_cpu=["embedding.default"]
    ),
    "embedding_bag": weighted(
        Each(*(nn.EmbeddingBag(20, 8, mode=mode) for mode in ("sum", "mean", "max"))),
        longs(0, 19, 4, 3),
    ),
    "batch_norm": weighted(
        Fn(
            lambda m, x, y, z: (m.a(x), m.b(y), m.c(z)),
            a=nn.BatchNorm1d(5),
            b=nn.BatchNorm2d(3, affine=False),
            c=nn.BatchNorm3d(2),
        ),
        (6, 5),
        (2, 3, 4, 5),
        (1, 2, 3, 4, 5),
    ),
    "batch_norm_without_statistics": weighted(
        nn.BatchNorm2d(3, track_running_stats=False), (2, 3, 4, 5)
    ),
    "layer_norm": weighted(Each(nn.LayerNorm(16), nn.RMSNorm(16)), (2, 4, 16)),
    "group_norm": weighted(
        Each(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)), (2, 4, 5, 5)
    ),
    "local_response_norm": weighted(nn.LocalResponseNorm(3, alpha=1.0), (1, 6, 4, 4), db=(26, 36)),
    "normalize": weighted(
        lambda x, y: (F.normalize(x), F.cosine_similarity(x, y)), (8, 16), (8, 16)
    ),
    "softmax": Row(
        lambda x: (x.softmax(-1), x.log_softmax(0), F.softmin(x, 1)), (4, 5, 10), db=(30, 50)
    ),
    "attention": Row(F.scaled_dot_product_attention, *[(1, 2, 8, 16)] * 3, db=(26, 45)),
    "lstm": weighted(nn.LSTM(4, 8), (2, 1, 4), db=(26, 36)),
    "rnn_relu": weighted(nn.RNN(4, 8, nonlinearity="relu"), (2, 1, 4), db=(26, 36)),
    "cells": weighted(
        Each(nn.GRUCell(4, 8), nn.RNNCell(4, 8), nn.RNNCell(4, 8, nonlinearity="relu")),
        (3, 4),
        db=(26, 36),
    ),
    "gru": weighted(Each(nn.GRU(4, 8), nn.RNN(4, 8)), (2, 1, 4), db=(26, 36)),
    "lstm_cell": weighted(nn.LSTMCell(4, 8), (3, 4), db=(26, 36)),
}
test_row = as_test(ROWS)
