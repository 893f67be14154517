"""Audio models, with seeded weights."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ethosu.scripts.benchmark.models.transformers import SelfAttention, feed_forward
from torch_ethosu.scripts.benchmark.models.workload import (
    Inputs,
    Workload,
    register,
    seeded,
    spectrogram,
)


class CausalBlock(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.ConstantPad1d((2 * dilation, 0), 0.0),
            nn.Conv1d(channels, channels, 3, dilation=dilation, bias=False),
            nn.BatchNorm1d(channels),
            nn.ReLU(),
            nn.Conv1d(channels, channels, 1, bias=False),
            nn.BatchNorm1d(channels),
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


@register
def tcn() -> Workload:
    """Causal dilated conv1d keyword spotter on 40 bands x 96 frames."""
    module = nn.Sequential(
        nn.Conv1d(40, 64, 3, padding=1, bias=False),
        nn.BatchNorm1d(64),
        nn.ReLU(),
        *(CausalBlock(64, dilation) for dilation in (1, 2, 4, 8)),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, 12),
    )
    clips: list[Inputs] = [(spectrogram(i, 96, 40).mT.contiguous(),) for i in range(24)]
    return seeded(module, clips[:16], clips[16:])


class GruDenoiser(nn.Module):
    """Streaming suppressor: (frames, state) -> (per-band gains, next state)."""

    def __init__(self, bands: int = 64, hidden: int = 128) -> None:
        super().__init__()
        self.embed = nn.Linear(bands, hidden)
        self.gru = nn.GRU(hidden, hidden, num_layers=2, batch_first=True)
        self.gains = nn.Linear(hidden, bands)
        nn.init.normal_(self.gains.weight, std=6 / math.sqrt(hidden))  # gains span 0..1

    def forward(self, frames: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        features, state = self.gru(F.relu(self.embed(frames)), state)
        return self.gains(features).sigmoid(), state


@register
def gru_denoiser() -> Workload:
    """Two-layer GRU, two frames a call; the states fed in come from the float model."""
    module = GruDenoiser().eval()

    def stream(seed: int) -> list[Inputs]:
        state, calls = torch.zeros(2, 1, 128), list[Inputs]()
        for frames in spectrogram(seed, 16, 64).split(2, dim=1):
            calls.append((frames.clone(), state))
            state = module(frames, state)[1]
        return calls

    calibration = [call for seed in range(4) for call in stream(seed)]
    return seeded(module, calibration, stream(100) + stream(101))


class ConformerBlock(nn.Module):
    def __init__(self, width: int, heads: int, kernel: int) -> None:
        super().__init__()
        self.before = feed_forward(width, 4 * width, nn.SiLU)
        self.attend = nn.Sequential(nn.LayerNorm(width), SelfAttention(width, heads))
        self.conv_norm = nn.LayerNorm(width)
        self.conv = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(dim=1),
            nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )
        self.after = feed_forward(width, 4 * width, nn.SiLU)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + 0.5 * self.before(x)
        x = x + self.attend(x)
        x = x + self.conv(self.conv_norm(x).transpose(1, 2)).transpose(1, 2)
        return self.norm(x + 0.5 * self.after(x))


@register
def conformer() -> Workload:
    """One Conformer-S block (width 144, 4 heads, kernel 31) on 64 frames x 80 bands."""
    clips: list[Inputs] = [(spectrogram(i, 64, 80),) for i in range(24)]
    module = nn.Sequential(nn.Linear(80, 144), ConformerBlock(144, 4, 31))
    return seeded(module, clips[:16], clips[16:])
