"""The programs that several tests share, each compiled once, and calls for them."""

import functools
import warnings

import torch
from helpers import U55, U85, Fn
from torch import nn

import torch_ethosu


def _compile(model, shape, target, **options):
    torch.manual_seed(1)
    samples = [(torch.randn(shape),) for _ in range(8)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch_ethosu.FallbackWarning)
        return torch_ethosu.compile(model, samples[0], target, calibration=samples, **options)


@functools.cache
def cnn(target=U55):
    """Takes and gives int8."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 5 * 5, 10)).eval()
    int8 = {"input_dtype": torch.int8, "output_dtype": torch.int8}
    return _compile(model, (1, 3, 16, 16), target, channels_last=True, **int8)


@functools.cache
def streaming():
    """Has a window of past frames, a running average that starts above zero, and a counter."""

    def forward(m, x):
        window = torch.cat([m.past, x], 2)
        m.past.copy_(window[:, :, -4:])
        m.average.copy_(m.average * 0.75 + m.conv(window).tanh())
        return m.average * 2, m.frames.add_(1) + 0

    torch.manual_seed(0)
    state = {"past": torch.zeros(1, 3, 4), "average": torch.rand(1, 5, 3)}
    model = Fn(forward, conv=nn.Conv1d(3, 5, 5), frames=torch.tensor([7]), **state)
    return _compile(model, (1, 3, 3), U55)


@functools.cache
def detector():
    """Picks the best boxes with top-k on the CPU, between two delegates. Its scores tie."""

    def forward(m, x):
        rows = m.head(m.stem(x).relu()).flatten(2).transpose(1, 2)
        scores, best = rows[..., 4].sigmoid().topk(20)
        boxes = rows[..., :4].gather(1, best[..., None].expand(-1, -1, 4))
        return torch.cat([boxes, scores[..., None]], -1), best

    torch.manual_seed(0)
    model = Fn(forward, stem=nn.Conv2d(3, 8, 3, 2), head=nn.Conv2d(8, 5, 1))
    return _compile(model, (1, 3, 32, 32), U85, keep_on_cpu=[torch.ops.aten.topk])


def calls_for(pte, count=4):
    """Returns random inputs, some of them beyond the calibrated range."""
    (spec,) = torch_ethosu.runtime.load(pte).inputs
    scale = 1.5 if spec.dtype == "float32" else 40
    inputs = (torch.randn(count, *spec.shape) * scale).clamp(-128, 127)
    return [[x] for x in inputs.to(getattr(torch, spec.dtype))]
