"""The command line, for a program with several methods."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

MODEL = """
import torch

class Memory(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)
        self.register_buffer("kept", torch.zeros(1, 4))

    def store(self, x):
        self.kept.copy_(self.fc(x))

    def recall(self, x, gain):
        return self.kept * gain + x

    def clear(self):
        self.kept.fill_(0.5)

def make():
    torch.manual_seed(0)
    x = torch.ones(1, 4)
    return {"model": Memory(), "methods": {"store": x, "recall": (x, x), "clear": ()}}
"""


@pytest.mark.slow
def test_each_command_calls_the_methods_by_name(cli):
    Path("net.py").write_text(MODEL)
    exec(MODEL, names := {})
    model, calls = names["make"]()["model"], [("clear", ())]
    for _ in range(24):
        calls += [("store", torch.rand(1, 4)), ("recall", (torch.rand(1, 4), torch.rand(1, 4)))]
    torch.save(calls, "calls.pt")
    options = ["--calibration", "calls.pt", "--header", "net.h", "--output-dtype", "int8"]
    assert "Method recall" in cli("compile", "net.py:make", "-o", "net.pte", *options)
    assert re.search(r"NET_RECALL_OUTPUT0_SCALE", Path("net.h").read_text())

    shown = json.loads(cli("inspect", "net.pte", "--json"))
    assert set(shown["methods"]) == {"store", "recall", "clear"}
    assert shown["methods"]["recall"]["outputs"][0]["scale"] > 0
    assert "one arena for all methods" in cli("inspect", "net.pte")

    Path("calls").mkdir()
    x, gain = np.full((2, 1, 4), [[[0.3]], [[0.8]]], np.float32)
    np.save("calls/1_store.npy", x)
    np.savez("calls/2_recall.npz", gain=gain, x=x)
    np.savez("calls/9_clear.npz")
    np.savez("calls/10_recall.npz", x=x, gain=gain)
    cli("run", "net.pte", "--calls", "calls", "--dequantize", "-o", "out.npz")
    stored = model.fc(torch.tensor(x)).detach().numpy()
    want = np.concatenate([stored * gain + x, 0.5 * gain + x])
    np.testing.assert_allclose(np.load("out.npz")["recall_output0"], want, atol=0.03)

    found = json.loads(cli("evaluate", "net.py:make", "net.pte", "--calls", "calls.pt", "--json"))
    assert (found["samples"], found["methods"]["recall"]["samples"]) == (49, 24)
    assert found["methods"]["recall"]["outputs"][0]["sqnr_db"] > 35
    alone = ["--data", "calls/2_recall.npz", "--method", "recall"]
    assert "SQNR" in cli("evaluate", "net.py:make", "net.pte", *alone)

    assert "only ['clear', 'recall'" in cli("run", "net.pte", "--input", "calls.pt", status=1)
    assert "either --input" in cli("run", "net.pte", status=1)
    assert "(name, inputs)" in cli("run", "net.pte", "--calls", "calls/1_store.npy", status=1)
    np.save("calls/11_other.npy", x)
    assert "11_other.npy must be named" in cli("run", "net.pte", "--calls", "calls", status=1)
