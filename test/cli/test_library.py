"""``library``, and ``compile --library``."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from codegen.native import needs_arm_tools

import torch_ethosu
from torch_ethosu.runtime import simulators


def files_in(folder):
    paths = Path(folder).rglob("*.*")
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_the_command_writes_what_python_does_and_loads_no_torch(project, tmp_path):
    code = "import sys, torch_ethosu.scripts.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    words = ["library", project.pte, "-o", tmp_path / "a $b; c", "--name", "Net2"]
    printed = subprocess.check_output([sys.executable, "-c", code, *words], text=True)
    assert "The library Net2 needs an arena of" in printed
    torch_ethosu.save_library(project.pte, tmp_path / "python", "Net2")
    files = files_in(tmp_path / "a $b; c")
    assert files == files_in(tmp_path / "python")
    assert {"Net2.h", "Net2.c", "zephyr/module.yml", "example/main.c"} < set(files)


def test_compile_writes_the_library_too(cli, project):
    words = [project.source, "--calibration", project.samples, "--accuracy", "none", "-o", "m.pte"]
    assert "also another output" in cli(
        "compile", *words, "--library", "lib", "--header", "lib/model.h", status=1
    )
    assert "Wrote m.pte, lib" in cli("compile", *words, "--library", "lib", "--library-name", "net")
    cli("library", "m.pte", "-o", "again", "--name", "net")
    assert files_in("lib") == files_in("again")


def test_bad_requests_write_nothing(cli, project):
    Path("CMakeLists.txt").write_text("mine")
    command = "library", project.pte, "-o"
    assert "not part of an earlier library" in cli(*command, ".", status=1)
    assert "is not a folder" in cli(*command, "CMakeLists.txt", status=1)
    assert "must start with a letter" in cli(*command, "lib", "--name", "my model", status=1)
    assert "only ['forward'" in cli(*command, "lib", "--method", "backward", status=1)
    assert "cannot go with" in cli(*command, "lib", "--no-self-test", "--test-on", "qemu", status=1)
    assert "not a .pte" in cli("library", "CMakeLists.txt", "-o", "lib", status=1)
    assert files_in(".") == {"CMakeLists.txt": "mine"}


@needs_arm_tools
def test_on_qemu(cli, project, monkeypatch):
    words = "library", project.pte, "-o", "lib", "--test-on", "qemu", "--input", project.samples
    assert "self-test passed on qemu-system-arm" in cli(*words)
    assert (
        hex(project.data[0].flatten().numpy().view(np.uint32)[0]) in files_in("lib")["model_data.h"]
    )

    starts, start = [], simulators.Qemu.run
    monkeypatch.setattr(simulators.Qemu, "run", lambda *a, **k: starts.append(1) or start(*a, **k))
    for on in ("emulator", "qemu"):
        cli("run", project.pte, "--input", project.samples, "--on", on, "-o", f"{on}.npy")
    assert np.array_equal(np.load("qemu.npy"), np.load("emulator.npy")) and len(starts) == 1


@needs_arm_tools
@pytest.mark.slow
def test_a_self_test_that_fails_on_qemu_is_an_error(cli, project, monkeypatch):
    from torch_ethosu.runtime.codegen import self_test

    monkeypatch.setattr(self_test, "run_on_bytes", lambda *_: [[b"wrong"]])
    assert "self-test failed" in cli(
        "library", project.pte, "-o", "lib", "--test-on", "qemu", status=1
    )
    assert not files_in(".")
