"""Image models. Only resnet18 is trained; the others are seeded."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ethosu.scripts.benchmark.models.workload import (
    Activation,
    Workload,
    photos,
    register,
    seeded,
)


def conv_bn(
    cin: int,
    cout: int,
    kernel: int = 1,
    stride: int = 1,
    groups: int = 1,
    act: Activation | None = None,
    gain: float = 1.0,
) -> nn.Sequential:
    """Conv, BatchNorm, activation.

    A deep random BatchNorm net amplifies any perturbation, which a trained one does not. A
    positive shift before activations and a small ``gain`` on residual branches tame that.
    """
    conv = nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(cout)
    nn.init.constant_(norm.weight, gain)
    if act is None:
        return nn.Sequential(conv, norm)
    nn.init.constant_(norm.bias, 1.0 * gain)
    return nn.Sequential(conv, norm, act())


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = 8 * math.ceil(channels / 32)
        self.reduce = nn.Conv2d(channels, hidden, 1)
        self.expand = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.expand(F.relu(self.reduce(F.adaptive_avg_pool2d(x, 1)))))


class InvertedResidual(nn.Module):
    def __init__(
        self, cin: int, mid: int, cout: int, kernel: int, stride: int, act: Activation, se: bool
    ) -> None:
        super().__init__()
        self.skip = stride == 1 and cin == cout
        layers: list[nn.Module] = [] if mid == cin else [conv_bn(cin, mid, act=act)]
        layers.append(conv_bn(mid, mid, kernel, stride, groups=mid, act=act))
        if se:
            layers.append(SqueezeExcite(mid))
        layers.append(conv_bn(mid, cout, gain=0.3 if self.skip else 1.0))
        self.body = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x) if self.skip else self.body(x)


@register
def mobilenet_v2() -> Workload:
    """MobileNetV2 1.0, 224x224, 1000 classes."""
    layers: list[nn.Module] = [conv_bn(3, 32, 3, 2, act=nn.ReLU6)]
    cin = 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    stages += [(6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for ratio, cout, repeats, first_stride in stages:
        for stride in [first_stride] + [1] * (repeats - 1):
            layers.append(InvertedResidual(cin, cin * ratio, cout, 3, stride, nn.ReLU6, False))
            cin = cout
    layers += [conv_bn(cin, 1280, act=nn.ReLU6), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return seeded(nn.Sequential(*layers, nn.Linear(1280, 1000)), *photos(224))


@register
def mobilenet_v3_small() -> Workload:
    """MobileNetV3-small, 224x224: squeeze-excite, hardswish, 5x5 depthwise."""
    relu, swish = nn.ReLU, nn.Hardswish
    blocks = [
        (16, 16, 3, 2, relu, True),
        (72, 24, 3, 2, relu, False),
        (88, 24, 3, 1, relu, False),
        (96, 40, 5, 2, swish, True),
        (240, 40, 5, 1, swish, True),
        (240, 40, 5, 1, swish, True),
        (120, 48, 5, 1, swish, True),
        (144, 48, 5, 1, swish, True),
        (288, 96, 5, 2, swish, True),
        (576, 96, 5, 1, swish, True),
        (576, 96, 5, 1, swish, True),
    ]
    layers: list[nn.Module] = [conv_bn(3, 16, 3, 2, act=swish)]
    cin = 16
    for mid, cout, kernel, stride, act, se in blocks:
        layers.append(InvertedResidual(cin, mid, cout, kernel, stride, act, se))
        cin = cout
    layers += [conv_bn(cin, 576, act=swish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    layers += [nn.Linear(576, 1024), swish(), nn.Linear(1024, 1000)]
    return seeded(nn.Sequential(*layers), *photos(224))


def _silu_conv(cin: int, cout: int, kernel: int = 1, stride: int = 1) -> nn.Sequential:
    return conv_bn(cin, cout, kernel, stride, act=nn.SiLU)


class SplitStage(nn.Module):
    """Cross-stage partial block: split, refine one half, concatenate everything."""

    def __init__(self, cin: int, cout: int) -> None:
        super().__init__()
        half = cout // 2
        self.enter = _silu_conv(cin, cout)
        self.refine = nn.Sequential(_silu_conv(half, half, 3), _silu_conv(half, half, 3))
        self.leave = _silu_conv(3 * half, cout)

    def forward(self, x: Tensor) -> Tensor:
        kept, worked = self.enter(x).chunk(2, dim=1)
        return self.leave(torch.cat([kept, worked, worked + self.refine(worked)], dim=1))


class PyramidPool(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = _silu_conv(channels, channels // 2)
        self.leave = _silu_conv(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.enter(x)]
        for _ in range(3):
            levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
        return self.leave(torch.cat(levels, dim=1))


class YoloNano(nn.Module):
    """Two-scale anchor-free detector; returns raw boxes and class probabilities."""

    def __init__(self, classes: int = 8) -> None:
        super().__init__()
        self.classes = classes
        self.to_stride16 = nn.Sequential(
            _silu_conv(3, 16, 3, 2),
            _silu_conv(16, 32, 3, 2),
            SplitStage(32, 32),
            _silu_conv(32, 48, 3, 2),
            SplitStage(48, 48),
            _silu_conv(48, 64, 3, 2),
            SplitStage(64, 64),
        )
        self.to_stride32 = nn.Sequential(_silu_conv(64, 128, 3, 2), PyramidPool(128))
        self.top_down = SplitStage(192, 64)
        self.down = _silu_conv(64, 64, 3, 2)
        self.bottom_up = SplitStage(192, 128)
        self.heads = nn.ModuleList(
            nn.Sequential(_silu_conv(c, 64, 3), nn.Conv2d(64, 4 + classes, 1)) for c in (64, 128)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.to_stride16(x)
        coarse = self.to_stride32(fine)
        fine = self.top_down(torch.cat([F.interpolate(coarse, scale_factor=2.0), fine], dim=1))
        coarse = self.bottom_up(torch.cat([self.down(fine), coarse], dim=1))
        cells = [
            head(level).flatten(2) for head, level in zip(self.heads, (fine, coarse), strict=True)
        ]
        boxes, logits = torch.cat(cells, dim=2).split([4, self.classes], dim=1)
        return boxes, logits.sigmoid()


@register
def yolo_nano() -> Workload:
    """YOLO-nano-style detector, 192x192: SiLU, split/concat, max-pool pyramid, upsample."""
    return seeded(YoloNano(), *photos(192))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def pair(cin: int, cout: int) -> nn.Sequential:
            first = conv_bn(cin, cout, 3, act=nn.ReLU)
            return nn.Sequential(first, conv_bn(cout, cout, 3, act=nn.ReLU))

        self.down1, self.down2, self.middle = pair(3, 16), pair(16, 32), pair(32, 64)
        self.grow = nn.ConvTranspose2d(64, 32, 2, stride=2)
        self.up2, self.up1 = pair(64, 32), pair(48, 16)
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        full = self.down1(x)
        half = self.down2(F.max_pool2d(full, 2))
        x = self.grow(self.middle(F.max_pool2d(half, 2)))
        x = self.up2(torch.cat([x, half], dim=1))
        x = F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=False)
        return self.head(self.up1(torch.cat([x, full], dim=1)))


@register
def unet() -> Workload:
    """Three-level U-Net, 96x96: one transposed convolution, one bilinear upsample."""
    return seeded(UNet(), *photos(96))


class _ResidualPair(nn.Module):
    """ResNet basic block; attribute names follow the checkpoint's keys."""

    def __init__(self, cin: int, cout: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(cin, cout, 3, stride)
        self.conv2, self.bn2 = conv_bn(cout, cout, 3)
        self.downsample = conv_bn(cin, cout, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        branch = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(branch + self.downsample(x))


@register
def resnet18() -> Workload:
    """Pretrained ResNet-18, 224x224: the convolutional accuracy check on trained weights."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    conv, norm = conv_bn(3, 64, 7, 2)
    parts = {"conv1": conv, "bn1": norm, "relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for index, (cin, cout) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        first = _ResidualPair(cin, cout, cout // cin)
        parts[f"layer{index}"] = nn.Sequential(first, _ResidualPair(cout, cout, 1))
    parts |= {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    module = nn.Sequential()
    for name, part in parts.items():
        module.add_module(name, part)
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    calibration, evaluation = photos(224)
    return Workload(module.eval(), calibration[0], calibration, evaluation)
