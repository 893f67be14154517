"""The commands judge a program against the module itself, and not against its export."""

from pathlib import Path

import numpy as np

MODEL = """
import torch

class Smoother(torch.nn.Module):
    h = None

    def forward(self, x):
        self.h = x if self.h is None else {} * self.h + x
        return self.h * 2

ModelUnderTest, ModelInputs = Smoother(), (torch.ones(1, 8),)
"""


def test_state_in_an_attribute_is_refused_by_compile_and_shown_by_evaluate(cli):
    np.save("data.npy", np.random.default_rng(0).normal(size=(6, 8)).astype("f4"))
    Path("stateful.py").write_text(MODEL.format(0.9))
    Path("stateless.py").write_text(MODEL.format(0))
    options = ("-t", "u55-128", "--calibration", "data.npy", "-o", "m.pte")
    assert "keeps state in self.h" in cli("compile", "stateful.py", *options, status=1)
    cli("compile", "stateless.py", *options)
    assert "is poor" not in cli("evaluate", "stateless.py", "m.pte", "--data", "data.npy")
    assert "output 0 is poor" in cli("evaluate", "stateful.py", "m.pte", "--data", "data.npy")
