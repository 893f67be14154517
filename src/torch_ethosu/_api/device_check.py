"""Checks that a model on a GPU computes what its copy on the CPU, which was exported, does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_ethosu._api.eager import EagerFailure, EagerModel, EagerRun
from torch_ethosu._api.export_check import ExportMismatch
from torch_ethosu._support import compat
from torch_ethosu.passes.fx.agreement import Calls
from torch_ethosu.passes.fx.nodes import origin_of
from torch_ethosu.passes.fx.unpredictable import breaks_ties

_NO_RUN = (
    "the program is compared with a copy of the module on the CPU only, as the module does not run "
    "on its own device"
)


def _describe(difference: str) -> str:
    return (
        "the model computes something else on its device than its copy on the CPU, which is what "
        f"compile exports: {difference}\nLook for code that asks which device it is on, and for a "
        "write in place to a tensor that was moved: on the CPU, y.cpu() is y itself, so "
        "y.cpu().mul_(2) changes y. To keep what the model does on its device, compile "
        "torch.export.export(model, example_inputs). For what it does on the CPU, move it there."
    )


def _written(model: EagerModel, calls: Calls) -> set[str | int]:
    """Returns the keys, in ``EagerRun.tensors``, of the tensors that the calls write or replace."""
    run = EagerRun(model)
    before = {key: (x, compat.version_of(x)) for key, x in run.tensors().items()}
    with run.guarded():
        run.results_of(calls)
    after = run.tensors()
    return {
        key
        for key, (x, version) in before.items()
        if after.get(key) is not x or compat.version_of(x) != version
    }


def _check_writes(copy: EagerModel, model: EagerModel, calls: Calls) -> None:
    """Refuses a write that only the copy makes. However small, it adds up from call to call."""
    try:
        extra = _written(copy, calls) - _written(model, calls)
    except Exception:  # a caveat already says that the copy does not run
        return
    if extra:
        names = sorted(key for key in extra if isinstance(key, str)) or ["a global tensor"]
        raise ValueError(_describe(f"only the copy writes {names[0]}."))


def check_on_device(
    copy: EagerModel, check: Callable[[EagerModel], Any], calls: Calls
) -> list[str]:
    """Repeats a check of export with the module on its own device, and returns any caveat.

    Raises:
        ValueError: it differs from the copy by more than the device's rounding and its choice
            among ties can explain.
    """
    placements, copy.on_device = copy.on_device, []  # frees the device's memory
    failures: list[str] = []
    caveats = []
    for model in placements:
        try:
            check(model)
        except EagerFailure as error:
            failures.append(f"{_NO_RUN}: {error}")
            continue
        except ExportMismatch as error:
            if not (tie := next(filter(breaks_ties, error.graph.graph.nodes), None)):
                raise ValueError(_describe(error.difference)) from None
            caveats.append(
                f"{_describe(error.difference)} It may also be harmless: devices break ties "
                f"differently in {origin_of(tie)}"
            )
        _check_writes(copy, model, calls)
        return caveats
    return failures[-1:]
