"""Times the checks that every compile makes, on models of the benchmark."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

import torch_ethosu
from torch_ethosu.scripts.benchmark.measure import cpu_seconds
from torch_ethosu.scripts.benchmark.models import REGISTRY, Workload, load, tiny

#: MLPerf Tiny's models need files that are not in the repository, and run only when named.
_MODELS = [name for name in REGISTRY if name not in tiny.TFLITE_FILES]
_REPEATS = 3
#: The functions that do the checks' work, under the names that their callers use.
_CHECKS = (
    "_api.exporting.EagerModel",
    "_api.preserving.MutableParts.__init__",
    "_api.source.checked_eagerly",
    "_api.source.Source.keeps_state",
    "passes.canonicalize.verify.FrozenGraph.__init__",
    "passes.canonicalize.verify.FrozenGraph.run",
    "passes.canonicalize.verify.Reference.mismatch",
    "backends.delegate.real_inputs.attach",
    "backends.delegate.backend.evaluators",
    "backends.delegate.backend.check_legalized",
    "backends.compiler.pipeline._verify",
    "_api.compile.check_outputs",
)


class _Timer:
    """Adds up the CPU time in some functions, which may call each other."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def timing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            start = cpu_seconds()
            self._depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                if not self._depth:
                    self.seconds += cpu_seconds() - start

        return call


def _measure(work: Workload, target: str, is_plain: bool) -> tuple[float, float]:
    """Returns the seconds of one compile, and those of the checks in it."""
    timer = _Timer()
    with contextlib.ExitStack() as patches:
        for name in (f"torch_ethosu.{name}" for name in _CHECKS):
            patches.enter_context(mock.patch(name, timer.timing(pkgutil.resolve_name(name))))
        start, data = cpu_seconds(), work.calibration
        torch_ethosu.compile(
            work.module, work.example, target, calibration=data, plain_calibration=is_plain
        )
        return cpu_seconds() - start, timer.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help=f"of {', '.join(REGISTRY)}")
    parser.add_argument("--target", default="ethos-u55-128")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in REGISTRY]:
        parser.error(f"there is no model {unknown[0]}")
    if set(options.models) - set(_MODELS) and tiny.FOLDER_VARIABLE not in os.environ:
        parser.error(f"MLPerf Tiny's models need their folder in {tiny.FOLDER_VARIABLE}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", torch_ethosu.AccuracyWarning)
    print("| Model | Default compile | Checks | Added | Plain calibration | Checks | Added |")
    print("| --- " * 7 + "|")
    for name in options.models:
        work, cells = load(name), [f"`{name}`"]
        for is_plain in (False, True):
            total, checks = min(_measure(work, options.target, is_plain) for _ in range(_REPEATS))
            cells += [f"{total:.1f}", f"{checks:.2f}", f"{checks / (total - checks):.0%}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
