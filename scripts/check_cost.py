"""Times the checks of a compile with plain calibration, on models of the benchmark."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

import torch_ethosu
from torch_ethosu.scripts.benchmark.models import REGISTRY, Workload, load

_MODELS = ("tcn", "conformer", "llama_step", "yolo_nano", "mobilenet_v2", "deit_tiny")
_REPEATS = 3
#: For each check, the functions that do its work, under the names that their callers use.
_CHECKS = {
    "Export": ["_api.source.check_export"],
    "Canonicalization": [
        "passes.canonicalize.verify.FrozenGraph.__init__",
        "passes.canonicalize.verify.FrozenGraph.run",
        "passes.canonicalize.verify.Reference.mismatch",
    ],
    "Legalization": [
        "backends.delegate.real_inputs.attach",
        "backends.delegate.backend.evaluators",
        "backends.delegate.backend.check_legalized",
    ],
    "Optimization and stream": ["backends.compiler.pipeline._verify"],
    "Program": ["_api.compile.check_outputs"],
}


def _cpu_seconds() -> float:
    """Returns the CPU time so far, with that of Vela's processes."""
    return sum(os.times()[:4])


@contextlib.contextmanager
def _timing_checks() -> Iterator[dict[str, float]]:
    """Yields the seconds that each check takes within the block."""
    seconds, running = dict.fromkeys(_CHECKS, 0.0), list[str]()

    def timed(check: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = _cpu_seconds()
            running.append(check)
            try:
                return function(*args, **kwargs)
            finally:
                running.pop()
                if not running:  # checks share some functions
                    seconds[check] += _cpu_seconds() - start

        return call

    with contextlib.ExitStack() as patches:
        for check, names in _CHECKS.items():
            for name in (f"torch_ethosu.{name}" for name in names):
                patches.enter_context(mock.patch(name, timed(check, pkgutil.resolve_name(name))))
        yield seconds


def _measure(work: Workload, target: str) -> tuple[float, dict[str, float]]:
    """Returns the seconds of one compile, and those of each check in it."""
    with _timing_checks() as seconds:
        start = _cpu_seconds()
        torch_ethosu.compile(
            work.module, work.example, target, calibration=work.calibration, plain_calibration=True
        )
        return _cpu_seconds() - start, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help=f"of {', '.join(REGISTRY)}")
    parser.add_argument("--target", default="ethos-u55-128")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in REGISTRY]:
        parser.error(f"there is no model {unknown[0]}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", torch_ethosu.AccuracyWarning)
    print(f"| Model | Compile | {' | '.join(_CHECKS)} | Added |")
    print("| --- " * (len(_CHECKS) + 3) + "|")
    for name in options.models:
        work = load(name)
        runs = [_measure(work, options.target) for _ in range(_REPEATS)]
        total, seconds = min(runs, key=lambda run: run[0])
        checks, each = sum(seconds.values()), " | ".join(f"{x:.2f}" for x in seconds.values())
        print(f"| `{name}` | {total:.2f} | {each} | {checks / (total - checks):.0%} |", flush=True)


if __name__ == "__main__":
    main()
