"""Finds errors that rounding does not explain: a wrong gain, or a bias.

An SQNR floor misses both. A 1% scale error is 40 dB, about the rounding noise of 8 bits. But
rounding errors average out over many elements, and these errors do not.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

#: How many standard errors an estimate may be from zero.
_STANDARD_ERRORS = 4.0
#: The share of the noise that need not average out, as the rounding error of a weight or of a
#: broadcast element is the same in many results.
_SHARED_NOISE = 0.3
#: An 8-bit weight or constant can be off by 1/255 of its value, even if it is the largest.
_GAIN_OF_8_BITS = 0.0045
#: The NPU rounds ties up. In the mean of two quantized values, that adds a quarter of a step.
_TIES_IN_STEPS = 0.25
#: ``x + c`` has the scale of ``x``, so ``c`` is rounded to whole steps in every result alike. That
#: is up to half a step of the calibrated range, which is wider than that of the evaluated values.
_CONSTANT_IN_STEPS = 0.7
#: The relative error of 15-bit multipliers and of interpolation in 16-bit lookup tables.
_ERROR_OF_16_BITS = 2.0**-12


class Estimate(NamedTuple):
    name: str
    value: float
    tolerance: float


def estimates(want, got, bits, db_16, adds_constant):
    """Returns the gain error and the mean error of one output, each with its tolerance.

    ``db_16`` is the row's SQNR floor with 16-bit activations. It says how large the errors are
    that come from weights and constants, which do not average out at all.
    """
    # Equal results, as a clamp or a repeat gives, have equal errors, so they count once.
    pairs = np.unique(torch.complex(want.double(), got.double()).numpy())
    pairs = pairs[np.isfinite(pairs)]
    want, got = pairs.real, pairs.imag
    if not want.any():
        return []
    error, power = got - want, want @ want
    rms = math.sqrt(power / len(want))
    step = (max(want.max(), 0) - min(want.min(), 0)) / (2**bits - 1)

    # The noise is what a fitted line leaves, so that a fault does not widen its own tolerance.
    # It is at least that of rounding the output, which a few elements may not show.
    line = np.stack([want / rms, np.ones_like(want)], 1)
    squares = (error - line @ np.linalg.lstsq(line, error, rcond=None)[0]) ** 2
    noise = math.sqrt(max(squares.mean(), step**2 / 12))
    # The gain depends most on the large elements, so it is their noise that counts.
    gain_noise = math.sqrt(max(squares @ want**2 / power, step**2 / 12)) / rms
    share = _SHARED_NOISE + _STANDARD_ERRORS / math.sqrt(len(want))

    gain_of_weights = min(10 ** (-db_16 / 20), _GAIN_OF_8_BITS)
    offset = step * (_CONSTANT_IN_STEPS if adds_constant else _TIES_IN_STEPS)
    # Where the mean is not zero, an offset also moves the gain, and a gain the mean error.
    gain_tolerance = math.hypot(
        share * gain_noise,
        _GAIN_OF_8_BITS if bits == 8 else gain_of_weights,
        offset * want.mean() / rms**2,
    )
    mean_tolerance = math.hypot(
        share * noise, offset, gain_of_weights * want.mean(), _ERROR_OF_16_BITS * rms
    )
    return [
        Estimate("gain error", error @ want / power, gain_tolerance),
        Estimate("mean error", error.mean(), mean_tolerance),
    ]


def systematic_errors(expected, outputs, bits, db_16, adds_constant):
    """Returns a message for each estimate beyond its tolerance, given the tensors of each call."""
    messages = []
    for index, first in enumerate(expected[0]):
        if not first.is_floating_point():
            continue
        want = torch.stack([call[index] for call in expected])
        got = torch.stack([call[index] for call in outputs])
        messages += [
            f"output {index} has a {name} of {value:.3g}, and rounding explains {tolerance:.3g}"
            for name, value, tolerance in estimates(want, got, bits, db_16, adds_constant)
            if abs(value) > tolerance
        ]
    return messages
