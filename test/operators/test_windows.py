"""Pooling and resizing."""

import torch
import torch.nn.functional as F
from operators.table import WEIGHTED, Each, Row, as_test, between, channels_last, distinct, ints
from torch import nn

IMAGE, SMALL, VOLUME = (2, 3, 13, 14), (1, 3, 5, 6), (2, 2, 5, 6, 7)


def resized(mode, *options):
    return lambda x: [F.interpolate(x, mode=mode, **each) for each in options]


def by(factor, **options):
    return {"scale_factor": factor, **options}


def to(*size, **options):
    return {"size": size, **options}


ROWS = {
    "tiles": Row(
        Each(
            *(
                pool(size)
                for pool in (nn.MaxPool2d, nn.AvgPool2d)
                for size in (4, (1, 6), (5, 4), 10)
            ),
            nn.AvgPool2d((3, 4), (2, 4), (1, 0), count_include_pad=False),
            nn.AvgPool2d(4, divisor_override=5),
            nn.MaxPool2d((3, 8), (1, 8), (1, 0)),
        ),
        (2, 3, 21, 25),
    ),
    "max_pool1d": Row(
        Each(nn.MaxPool1d(2), nn.MaxPool1d(5, 4, 2, ceil_mode=True), nn.MaxPool1d(3, 1, 1, 3)),
        (2, 3, 23),
    ),
    "max_pool2d": Row(
        Each(
            nn.MaxPool2d(2),
            nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d((1, 5), (3, 1), (0, 2)),
            nn.MaxPool2d((13, 14)),
        ),
        IMAGE,
    ),
    "max_pool2d_ceil_mode": Row(
        Each(nn.MaxPool2d(3, 2, ceil_mode=True), nn.MaxPool2d(2, 3, 1, ceil_mode=True)),
        between(-2, -1, 1, 2, 8, 9),
    ),
    "max_pool2d_strides": Row(
        Each(
            nn.MaxPool2d(4),
            nn.MaxPool2d(5, 4, 2),
            nn.MaxPool2d(2, (5, 1)),
            nn.MaxPool2d(3, 2, 1, 2),
        ),
        IMAGE,
    ),
    "max_pool2d_large_kernel": Row(
        Each(nn.MaxPool2d((70, 2), 1), nn.MaxPool2d(13, 1, 6)), (2, 75, 6)
    ),
    "max_pool2d_channels_last": Row(nn.MaxPool2d(2), channels_last(*IMAGE)),
    "max_pool2d_uint8": Row(nn.MaxPool2d(3, 2, 1), ints(0, 255, *SMALL, dtype=torch.uint8)),
    "max_pool2d_indices": Row(
        Each(nn.MaxPool2d(2, return_indices=True), nn.MaxPool2d(3, 2, 1, return_indices=True)),
        distinct(*SMALL),
    ),
    "max_pool3d": Row(Each(nn.MaxPool3d(2), nn.MaxPool3d(3, (1, 2, 4), 1, ceil_mode=True)), VOLUME),
    "max_pool_long_axis": Row(nn.MaxPool1d(3, 2), (1, 1, 70001)),
    "avg_pool1d": Row(
        Each(
            nn.AvgPool1d(2),
            nn.AvgPool1d(5, 4, 2, True),
            nn.AvgPool1d(3, 1, 1, count_include_pad=False),
        ),
        (2, 3, 23),
        db=WEIGHTED,
    ),
    "avg_pool2d": Row(
        Each(nn.AvgPool2d(2), nn.AvgPool2d(3, 2, 1), nn.AvgPool2d((1, 5), (3, 1)), nn.AvgPool2d(4)),
        IMAGE,
    ),
    "avg_pool2d_uneven_divisors": Row(
        Each(
            nn.AvgPool2d(3, 1, 1, count_include_pad=False),
            nn.AvgPool2d(3, 2, 1, True),
            nn.AvgPool2d(5, 4, 2, True, False),
            nn.AvgPool2d(9, 1, 4, count_include_pad=False),
        ),
        IMAGE,
        db=(28, 36),
    ),
    "avg_pool2d_divisor_override": Row(
        Each(nn.AvgPool2d(2, divisor_override=1), nn.AvgPool2d(3, 2, 1, True, divisor_override=-5)),
        (3, 8, 8),
    ),
    "avg_pool2d_whole_image": Row(
        Each(nn.AvgPool2d((13, 14)), nn.AvgPool2d(15, padding=1), nn.AvgPool2d((13, 1))),
        (2, 8, 13, 14),
        db=(26, 55),
    ),
    "avg_pool2d_large_kernel": Row(
        nn.AvgPool2d((70, 2), 1), between(-1, 2, 1, 2, 75, 6), db=WEIGHTED
    ),
    "avg_pool3d": Row(
        Each(nn.AvgPool3d(2), nn.AvgPool3d(3, (1, 2, 4), 1, count_include_pad=False)),
        VOLUME,
        db=(28, 36),
    ),
    "avg_pool_long_axis": Row(
        Each(nn.AvgPool1d(4), nn.AvgPool1d(100), nn.AvgPool1d(5, 4, 2, count_include_pad=False)),
        (1, 1, 70001),
        db=WEIGHTED,
    ),
    "adaptive_avg_pool1d": Row(
        Each(*map(nn.AdaptiveAvgPool1d, (1, 4, 5, 30))), (8, 12), db=WEIGHTED
    ),
    "adaptive_avg_pool2d": Row(
        Each(*map(nn.AdaptiveAvgPool2d, (1, (None, 7), (3, 4), (13, 14), (20, 3)))),
        IMAGE,
        db=(28, 36),
    ),
    "adaptive_avg_pool3d": Row(
        Each(*map(nn.AdaptiveAvgPool3d, (1, (5, 3, 1), 2))), VOLUME, db=(28, 36)
    ),
    "adaptive_max_pool1d": Row(Each(*map(nn.AdaptiveMaxPool1d, (1, 4, 5))), (2, 3, 12)),
    "adaptive_max_pool2d": Row(Each(*map(nn.AdaptiveMaxPool2d, (1, (None, 7), (3, 4)))), IMAGE),
    "adaptive_max_pool3d": Row(nn.AdaptiveMaxPool3d((2, 3, 4)), VOLUME),
    "adaptive_max_pool_indices": Row(
        nn.AdaptiveMaxPool2d((2, 4), return_indices=True), distinct(*SMALL)
    ),
    "lp_pool": Row(nn.LPPool2d(2, 2), IMAGE, db=(25, 45)),
    "nearest": Row(resized("nearest", by(2), by(3), by((1, 4)), by(8)), SMALL),
    "nearest_fractional": Row(
        resized(
            "nearest", to(7, 7), by(1.7), by(0.5), by(1.7, recompute_scale_factor=True), to(1, 1)
        ),
        IMAGE,
    ),
    "nearest_batch": Row(resized("nearest", by(2), by(4)), channels_last(3, 2, 3, 4)),
    "nearest_from_one_pixel": Row(resized("nearest", by(2), to(3, 5)), (1, 16, 1, 1)),
    "nearest_uint8": Row(
        resized("nearest", by(2), to(4, 9)), ints(0, 255, *SMALL, dtype=torch.uint8)
    ),
    "nearest_exact": Row(resized("nearest-exact", by(2), to(7, 4)), SMALL),
    "nearest_exact_1d": Row(resized("nearest-exact", to(7)), (1, 3, 5)),
    "nearest_exact_3d": Row(resized("nearest-exact", to(3, 5, 4)), (1, 2, 2, 3, 3)),
    "bicubic_antialiased": Row(
        resized("bicubic", to(3, 4, antialias=True)), (1, 2, 7, 9), db=WEIGHTED
    ),
    "nearest_1d_and_3d": Row(
        lambda x, y: (F.interpolate(x, scale_factor=2.5), F.interpolate(y, (7, 3, 14))),
        (2, 3, 9),
        VOLUME,
    ),
    "bilinear": Row(resized("bilinear", by(2), by(4), by((1, 3))), SMALL, db=WEIGHTED),
    "bilinear_aligned": Row(
        resized(
            "bilinear",
            by(2, align_corners=True),
            to(9, 11, align_corners=True),
            to(1, 3, align_corners=True),
        ),
        (2, 3, 5, 6),
        db=WEIGHTED,
    ),
    "bilinear_fractional": Row(
        resized("bilinear", to(17, 9), by(1.7), by(0.5), to(13, 14)), IMAGE, db=WEIGHTED
    ),
    "bilinear_from_one_pixel": Row(
        resized("bilinear", by(2), to(3, 5)), (1, 16, 1, 1), db=WEIGHTED
    ),
    "bilinear_large_factor": Row(resized("bilinear", by(16)), (1, 2, 3, 4), db=WEIGHTED),
    "bilinear_antialiased": Row(resized("bilinear", to(5, 6, antialias=True)), IMAGE, db=WEIGHTED),
    "bicubic": Row(resized("bicubic", by(2), to(4, 9, align_corners=True)), SMALL, db=WEIGHTED),
    "linear_and_trilinear": Row(
        lambda x, y: (
            F.interpolate(x, 20, mode="linear"),
            F.interpolate(y, scale_factor=(2, 1.5, 1), mode="trilinear"),
        ),
        (2, 3, 9),
        VOLUME,
        db=WEIGHTED,
    ),
    "area": Row(resized("area", to(4, 7)), IMAGE, db=WEIGHTED),
    "pixel_shuffle": Row(
        Each(nn.PixelShuffle(2), nn.PixelUnshuffle(3), nn.ChannelShuffle(4)), (2, 8, 3, 6)
    ),
    "pixel_shuffle_rank5": Row(nn.PixelShuffle(3), (2, 2, 9, 2, 3)),
    "im2col": Row(Each(nn.Unfold(2), nn.Unfold((3, 2), (1, 2), 1, 2)), SMALL),
    "col2im": Row(Each(nn.Fold((4, 6), 2, stride=2), nn.Fold((3, 4), 2)), (2, 8, 6), db=WEIGHTED),
}
test_row = as_test(ROWS)
