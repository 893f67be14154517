"""Runs all checks of the exported graphs against the caller's module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_ethosu._api.blind_spots import check_fast_path, check_shared_arrays
from torch_ethosu._api.device_check import check_on_device
from torch_ethosu._api.eager import EagerFailure, EagerModel, LeakedFakeTensor
from torch_ethosu._api.export_check import ExportMismatch
from torch_ethosu._api.preserving import clear_caches_of_fake_tensors
from torch_ethosu.passes.fx.agreement import Calls

_NO_EAGER_RUN = (
    "the program is compared with the exported graph only, as a copy of the module does not run on "
    "the calibration data"
)


def _run_check(model: EagerModel, check: Callable[[EagerModel], Any]) -> Any:
    """Runs a check, and again if the module read a fake tensor that may be in a cache."""
    for is_last in (False, True):
        try:
            return check(model)
        except ExportMismatch as error:
            raise ValueError(str(error)) from None
        except EagerFailure as error:
            if not isinstance(error.__cause__, LeakedFakeTensor):
                raise
            if is_last:
                raise ValueError(str(error.__cause__)) from None
        clear_caches_of_fake_tensors()


def checked_eagerly(
    model: EagerModel, check: Callable[[EagerModel], Any], calls: Calls, caveats: list[str]
) -> tuple[EagerModel | None, Any]:
    """Checks graphs against the module. Returns it, or None if it fails to run, and the results.

    What could not be checked, or may be wrong, is added to ``caveats``.

    Raises:
        ValueError: they differ.
    """
    try:
        checked: tuple[EagerModel | None, Any] = model, _run_check(model, check)
    except EagerFailure as error:
        checked = None, None
        caveats.append(f"{_NO_EAGER_RUN}: {error}")
    else:
        model.is_checked = True
        caveats += check_shared_arrays(model, calls) + check_fast_path(model, calls)
    caveats += check_on_device(model, check, calls)
    return checked
