"""A model file for the command line: a keyword spotter's architecture, with random weights.

torch-ethosu compile examples/keyword_spotter.py:load -o keyword_spotter.pte
"""

from collections import OrderedDict

import torch
from torch import Tensor, nn

FRAMES, COEFFICIENTS, WIDTH, KEYWORDS = 49, 10, 64, 12


def normalised(conv: nn.Conv2d) -> nn.Module:
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(OrderedDict(conv=conv, norm=nn.BatchNorm2d(WIDTH), relu=nn.ReLU()))


class KeywordSpotter(nn.Module):
    """A depthwise-separable CNN over a second of MFCC features."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = normalised(nn.Conv2d(1, WIDTH, (10, 4), stride=2, padding=(5, 1)))
        self.blocks = nn.Sequential()
        for _ in range(4):
            self.blocks.append(normalised(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)))
            self.blocks.append(normalised(nn.Conv2d(WIDTH, WIDTH, 1)))
        self.classifier = nn.Linear(WIDTH, KEYWORDS)

    def forward(self, features: Tensor) -> Tensor:
        return self.classifier(self.blocks(self.stem(features)).mean((2, 3)))


def load() -> tuple[nn.Module, tuple[Tensor], Tensor]:
    """The model, its example inputs and calibration data. Yours would load a checkpoint."""
    torch.manual_seed(0)
    features = torch.randn(32, 1, FRAMES, COEFFICIENTS)
    return KeywordSpotter().eval(), (features[:1],), features
