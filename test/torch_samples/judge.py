"""Compiles and runs one sample, and says how that went."""

import copy
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import torch_ethosu
from torch_ethosu._support.sqnr import Comparison, tensors_in

#: The outcomes that break the product's promise.
FAULTS = ("crashed", "poor without a warning")
POOR_DB, POOR_AGREEMENT = 20.0, 0.9


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def _outcome_of(error):
    """A refusal is an error that torch_ethosu raises on purpose. Any other is a crash."""
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals["__name__"]
    is_deliberate = module.startswith("torch_ethosu") and last.line.startswith("raise")
    # Outputs of the wrong shape are found while they are compared. That is no refusal.
    is_deliberate = is_deliberate and not module.endswith("sqnr")
    kinds = (ValueError, TypeError, NotImplementedError, OverflowError)
    if not (is_deliberate and isinstance(error, kinds)) or "bug in torch_ethosu" in str(error):
        return Outcome("crashed", f"{text} ({Path(last.filename).name}:{last.lineno})")
    return Outcome("not exportable" if module.endswith("export_errors") else "refused", text)


def _shortfall(want, got):
    if [(x.shape, x.dtype) for x in want] != [(x.shape, x.dtype) for x in got]:
        return f"{[(x.shape, x.dtype) for x in got]} for {[(x.shape, x.dtype) for x in want]}"
    for index, (a, b) in enumerate(zip(want, got, strict=True)):
        if a.is_complex():
            a, b = torch.view_as_real(a.resolve_conj()), torch.view_as_real(b)
        comparison = Comparison()
        comparison.add(a, b)
        if not a.is_floating_point():
            if comparison.agreement < POOR_AGREEMENT:
                return f"output {index}: {comparison.agreement:.0%} exact"
        elif comparison.sqnr_db < POOR_DB:
            return f"output {index}: {comparison.sqnr_db:.1f} dB"
        elif (a.isfinite() != b.isfinite()).any():
            return f"output {index}: NaN or infinity is lost"
    return None


@torch.no_grad()
def judge(make, target, bits=8):
    """Compiles one sample, calibrated on itself, and compares the program with PyTorch."""
    torch.manual_seed(0)
    try:
        model, inputs = make()
        want = tensors_in(copy.deepcopy(model)(*copy.deepcopy(inputs)))
    except Exception as error:
        return Outcome("fails in PyTorch", repr(error)[:200])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            compiled = torch_ethosu.compile(
                model, inputs, target, calibration=[inputs], activation_bits=bits
            )
        except Exception as error:
            return _outcome_of(error)
    try:
        got = tensors_in(compiled(*copy.deepcopy(inputs)))
    except Exception as error:  # compile should have refused it
        return Outcome("crashed", f"when run: {error!r}"[:400])
    for text in (str(each.message) for each in caught):
        if "bug in torch_ethosu" in text:  # a fallback that hides an exception of ours
            return Outcome("crashed", " ".join(text.split())[:400])
    said = [str(each.message) for each in caught if each.category is torch_ethosu.AccuracyWarning]
    if (problem := _shortfall(want, got)) is None:
        on_cpu = any(each.category is torch_ethosu.FallbackWarning for each in caught)
        return Outcome("right, with a fallback" if on_cpu else "right")
    if said:
        return Outcome("poor, with a warning", f"{problem}; {' '.join(said[0].split())[:150]}")
    return Outcome("poor without a warning", problem)
