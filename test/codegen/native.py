"""Builds generated libraries for this machine under ASan and UBSan, and compares them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu.runtime import tensors
from torch_ethosu.runtime.library import library_path
from torch_ethosu.runtime.pte import TensorSpec, read_pte

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
STRICT = ("-Wall", "-Wextra", "-pedantic", "-Werror")
SANITIZE = ("-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")

_MISSING = [t for t in ("arm-none-eabi-g++", "cmake", "qemu-system-arm") if not shutil.which(t)]
needs_arm_tools = pytest.mark.skipif(
    bool(_MISSING) and not os.environ.get("CI"), reason=f"not installed: {', '.join(_MISSING)}"
)


def shell(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout


def build(folder, *sources, flags=()):
    """Returns a program made of these C files and a driver for the emulator."""
    emulator = library_path()
    sources += (HERE / "c/emulated_driver.c", emulator, "-lm", f"-Wl,-rpath,{emulator.parent}")
    shell("cc", "-std=c11", *STRICT, *SANITIZE, *flags, "-I", ROOT, *sources, "-o", folder / "app")
    return folder / "app"


def build_runner(pte, folder, flags=(), self_test=True):
    torch_ethosu.save_library(pte, folder, self_test=self_test)
    return build(folder, "-I", folder, folder / "model.c", HERE / "c/runner.c", flags=flags)


def _named(program, calls):
    """A call is a method's name and its inputs, or the inputs of the only method."""
    first = program.callable_methods[0]
    return [call if call and isinstance(call[0], str) else (first, call) for call in calls]


def _tensors(values):
    return [x for x in values if isinstance(x, TensorSpec)]


def run(runner, pte, calls, *mode):
    """Returns the library's status, and the outputs of each call."""
    program, data = read_pte(pte), b""
    calls = _named(program, calls)
    for name, inputs in calls:
        data += bytes([program.callable_methods.index(name)])
        for x, spec in zip(inputs, _tensors(program.method(name).inputs), strict=True):
            data += tensors.to_bytes(x.permute(spec.dim_order).contiguous())
    done = subprocess.run(
        [runner, str(len(calls)), *mode],
        input=data,
        capture_output=True,
        # LeakSanitizer needs ptrace, which containers often forbid. A library has no heap.
        env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
    )
    assert not done.stderr, done.stderr.decode()
    results, rest = [], done.stdout
    for name, _ in calls:
        outputs = _tensors(program.method(name).outputs)
        if not rest and any(spec.nbytes for spec in outputs):
            break
        results.append([])
        for spec in outputs:
            results[-1].append(tensors.from_bytes(rest[: spec.nbytes], spec))
            rest = rest[spec.nbytes :]
    return done.returncode, results


def assert_same(got, wanted, names=None):
    """Compares bytes, except that any NaN is as good as another."""
    for call, outputs in enumerate(zip(got, wanted, strict=True)):
        for index, (a, b) in enumerate(zip(*outputs, strict=True)):
            if a.is_floating_point():
                a, b = (x.masked_fill(x.isnan(), torch.nan) for x in (a, b))
            same = tensors.to_bytes(a.contiguous()) == tensors.to_bytes(b.contiguous())
            assert same, f"call {call}, {names[index] if names else f'output {index}'}:\n{a}\n{b}"


def check_against_executorch(pte, calls, folder, names=None, **options):
    """Runs the library with its state in the arena and, if it has state, in a buffer."""
    runner, methods = build_runner(pte, folder, **options), runtime.load_methods(pte)
    wanted = [methods[name](*inputs) for name, inputs in _named(read_pte(pte), calls)]
    has_state = "MODEL_STATE_SIZE 0u" not in (folder / "model.h").read_text()
    for mode in [(), ("shared",)][: 1 + has_state]:
        status, got = run(runner, pte, calls, *mode)
        assert status == 0
        assert_same(got, wanted, names)
    return runner
