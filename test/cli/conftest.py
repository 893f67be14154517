from types import SimpleNamespace

import numpy as np
import pytest
import torch

from torch_ethosu.scripts.cli import main

MODEL = """
import torch

def make():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(96, 5)
    return torch.nn.Sequential(*layers), (torch.randn(1, 3, 6, 5),)

ModelUnderTest, ModelInputs = make()
"""


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process and in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        got = main([str(word) for word in words])
        printed = capsys.readouterr()
        assert got == status, printed.err
        if status:
            assert printed.err.startswith("error: ") and "Traceback" not in printed.err
            assert len(printed.err.splitlines()) <= 8
        return printed.err if status else printed.out + printed.err

    return run


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A model file, its data and its compiled program, in a folder with a space in its name."""
    folder = tmp_path_factory.mktemp("my project")
    files = {"source": "net.py", "samples": "samples.npy", "pte": "net.pte", "header": "2 nets.h"}
    found = SimpleNamespace(**{key: folder / name for key, name in files.items()}, folder=folder)
    found.source.write_text(MODEL)
    exec(MODEL, names := {})
    found.model, found.data = names["ModelUnderTest"].eval(), torch.randn(12, 3, 6, 5)
    np.save(found.samples, found.data.numpy())
    words = [f"{found.source}:make", "-t", "Ethos-U55-128", "-o", found.pte, "--quiet"]
    words += ["--calibration", found.samples, "--header", found.header, "--output-dtype", "int8"]
    words += ["--report", folder / "report.json", "--report", folder / "report.html"]
    assert main(["compile", *map(str, words)]) == 0
    return found
