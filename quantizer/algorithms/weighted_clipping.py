"""Chooses each 8-bit range for the least noise at the outputs, not in the tensor itself.

Large values that the outputs hardly depend on, as transformers have, then no longer set the scale.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from torch_ethosu.passes.legalize.registry import Role, role_of
from torch_ethosu.quantizer.algorithms.converted import (
    Activation,
    QArgs,
    covering,
    range_of,
    set_qparams,
)
from torch_ethosu.quantizer.algorithms.simulation import Simulation
from torch_ethosu.quantizer.algorithms.statistics import Histogram, Statistics
from torch_ethosu.quantizer.calibrate import unquantized
from torch_ethosu.quantizer.clipping import CLIPPING_WEIGHT, MIN_ELEMENTS

# The candidates for each end of a range, as fractions of the observed one.
_FRACTIONS = torch.logspace(0, -5, 61, base=2, dtype=torch.float64)
# A range stays as it is unless its noise would fall below this share.
_MAX_NOISE_LEFT = 0.9
# If calibration reached this much further than the kept samples, these say nothing of that end.
_MAX_UNSEEN = 1.5


def _noise(
    histogram: Histogram, lows: torch.Tensor, highs: torch.Tensor, steps: int
) -> torch.Tensor:
    """Returns the noise for each pair of ends, as [lows, highs]."""
    centres, weights = histogram.centres, histogram.weights
    below = (lows[:, None] - centres).clamp_min(0).square() @ weights
    above = (centres - highs[:, None]).clamp_min(0).square() @ weights
    rounding = weights.sum() * ((highs - lows[:, None]) / steps).square() / 12
    return rounding + CLIPPING_WEIGHT * (below[:, None] + above)


def noise_with(histogram: Histogram, qparams: QArgs) -> float:
    """Returns the noise that a tensor adds to the targets with these qparams."""
    low, high = (torch.tensor([end], dtype=torch.float64) for end in range_of(qparams))
    return float(_noise(histogram, low, high, qparams[3] - qparams[2]))


def _end(chosen: float, seen: float, calibrated: float) -> float:
    """Returns the magnitude of one end, allowing for the samples that the histogram lacks."""
    if calibrated > seen and (calibrated > _MAX_UNSEEN * seen or chosen > 0.8 * seen):
        return calibrated
    return chosen


def _best_qparams(histogram: Histogram, qparams: QArgs) -> QArgs:
    lows, highs = histogram.low * _FRACTIONS, histogram.high * _FRACTIONS
    noise = _noise(histogram, lows, highs, qparams[3] - qparams[2])
    row, column = divmod(int(noise.argmin()), len(highs))
    low, high = range_of(qparams)
    low = -_end(-float(lows[row]), -histogram.least, -low)
    return covering(low, _end(float(highs[column]), histogram.most, high), qparams)


def _may_clip(simulation: Simulation, activation: Activation, targets: set[object]) -> bool:
    """Returns whether the range is free to change. A target keeps its own, as others read it."""
    sources = [unquantized(q) for q in activation.quantizers]
    return (
        all(map(simulation.model.has_plain_range, activation.quantizers))
        and not any(
            simulation.model.observers[q].info.is_thresholded for q in activation.quantizers
        )
        and targets.isdisjoint(sources)
        # The calibrated range of an input is what the user's firmware may rely on.
        and not any(x.op == "placeholder" for x in sources)
        and any(role_of(x) is not Role.DATA_MOVEMENT for x in sources)
    )


def clip(simulation: Simulation, statistics: Statistics) -> int:
    """Changes the ranges that promise less noise, and returns how many."""
    targets: set[object] = set(map(unquantized, simulation.signal))
    changed = 0
    for activation, histogram in statistics.histograms.items():
        if histogram.count < MIN_ELEMENTS or not _may_clip(simulation, activation, targets):
            continue
        old = activation.qparams
        new = _best_qparams(histogram, old)
        if noise_with(histogram, new) < _MAX_NOISE_LEFT * noise_with(histogram, old):
            changed += 1
            for q in activation.quantizers:
                set_qparams(q, new)
    return changed


def noise_by_tensor(statistics: Statistics) -> dict[Node, float]:
    """Returns the noise that each 8-bit quantize node adds to the targets, with its range now."""
    return {
        q: noise_with(histogram, activation.qparams) / len(activation.rounding)
        for activation, histogram in statistics.histograms.items()
        for q in activation.rounding
    }
