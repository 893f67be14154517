"""Rounds weights: to nearest with bias correction, or with error feedback as well.

Bias correction adds the mean effect of the rounding errors to the bias. Error feedback (GPTQ)
rounds a layer's inputs one after another, and lets the weights of correlated inputs make up for
each error. In a layer with few inputs, it pays to round at several nearly equal scales, and to keep
the one whose errors happen to be least.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ethosu.quantizer.algorithms.codebook import Codebook
from torch_ethosu.quantizer.algorithms.converted import Converted
from torch_ethosu.quantizer.algorithms.layers import Layer
from torch_ethosu.quantizer.algorithms.statistics import LayerStatistics

# Errors are fed back within blocks of at most this many inputs, which bounds time and memory.
_MAX_BLOCK = 1536
_LAZY_COLUMNS = 32
_MIN_DAMPING = 0.05
# Feedback must leave less than this share of the noise on held-out rows, or the layer goes without.
_MAX_NOISE_LEFT = 0.95
# The share of feedback's gain in dB that is expected to hold on data unlike the calibration data.
# On new scenes, little of it does in the late layers of an image model.
_TRUST, _TRUST_IN_IMAGES = 0.85, 0.5
# Weights with so few different values in a channel were quantized or clustered already.
_FEW_VALUES = 16
# Weights of which more than this share is zero were pruned, and their zeros stay.
_PRUNED_SHARE = 0.1
# With a limit up to this, clipping the largest weights can pay for itself.
_MAX_CLIPPED_LIMIT = 31
# The scales that are tried then, and for a codebook, relative to the one that comes first.
_CLIPPED_SCALES = torch.linspace(1, 0.55, 6)[:, None]
_4_BIT_SCALES = torch.tensor([0.85, 1.0, 1.15, 1.3])[:, None]
# The most inputs for which several scales are tried, and those scales relative to the first.
_FEW_INPUTS, _NEARBY_SCALES = 64, torch.linspace(1, 1.09, 16)


def _is_exact(weight: Tensor, scales: Tensor) -> bool:
    """Returns whether the weights are not trained values, but a selection, a sum or the like."""
    first = weight[:8]
    quantized = first / scales[:8, None]
    if (quantized - quantized.round()).abs().max() < 1e-3 and first.any():
        return True
    different = (first.sort(1).values.diff(dim=1) != 0).sum(1).max() + 1
    return bool(
        first.any(1).all() and different <= min(_FEW_VALUES, int((first != 0).sum(1).min()) / 4)
    )


def _damped(covariance: Tensor, rows: float) -> Tensor:
    """Adds to the diagonal. With few rows for its size, a covariance is mostly chance."""
    diagonal = covariance.diagonal(dim1=1, dim2=2)
    damping = max(_MIN_DAMPING, 0.1 * diagonal.shape[1] / rows)
    diagonal += damping * diagonal.mean(1, keepdim=True) + 1e-30
    return covariance


def _nearest(units: Tensor, limit: int, codebook: Codebook | None) -> Tensor:
    """Rounds weights, given in units of the scale, to nearest. It may overwrite them."""
    units = units.round_().clamp_(-limit, limit)
    return torch.from_numpy(codebook.nearest(units.numpy())) if codebook else units


def _feed_back(
    weights: np.ndarray, feedback: np.ndarray, limits: np.ndarray | int, codebook: Codebook | None
) -> np.ndarray:
    """Rounds [blocks, inputs, outputs], given in units of the scale, from the last input back.

    ``feedback[b, i, j]`` is how much of input j's error is added to input i before it is rounded.
    """
    wanted, quantized, errors = weights.copy(), np.empty_like(weights), np.empty_like(weights)
    for end in range(weights.shape[1], 0, -_LAZY_COLUMNS):
        start = max(end - _LAZY_COLUMNS, 0)
        wanted[:, start:end] += feedback[:, start:end, end:] @ errors[:, end:]
        for i in reversed(range(start, end)):
            row = (feedback[:, i : i + 1, i + 1 : end] @ errors[:, i + 1 : end])[:, 0]
            row += wanted[:, i]
            limit = limits if isinstance(limits, int) else limits[:, i]
            np.minimum(np.maximum(np.rint(row, out=row), -limit, out=row), limit, out=row)
            if codebook:
                row = codebook.nearest(row)
            quantized[:, i] = row
            np.subtract(weights[:, i], row, out=errors[:, i])
    return quantized


class Rounder:
    """Rounds one set of weights at any scales, from statistics that it prepares once."""

    def __init__(self, layers: Sequence[Layer], statistics: LayerStatistics | None) -> None:
        """Without statistics, it rounds to nearest, and all layers count as equally sensitive."""
        self.layers, layer = layers, layers[0]
        self.weight, self.groups, self.limit = layer.weight.flatten(1), layer.groups, layer.limit
        self.finest = layer.finest_scales(self.weight)
        self.is_exact = _is_exact(self.weight, self.finest)
        self.may_coarsen = layer.is_per_channel and not layer.is_depthwise and not self.is_exact
        self._blocks = -(-self.weight.shape[1] // _MAX_BLOCK)
        self._feedback: np.ndarray | None = None
        #: In a layer with few inputs, their covariance for each group.
        self._covariance: Tensor | None = None
        self._mean = self.weight.new_zeros(self.groups * self.weight.shape[1])
        #: For each output channel, the noise at the targets for a scale of one.
        self.sensitivity = (1 / self.weight.double().square().mean()).expand(len(self.weight))
        if statistics and not self.is_exact:
            self._prepare(statistics)
        self.may_coarsen &= bool(0 < self.sensitivity.sum() < math.inf)

    def _prepare(self, statistics: LayerStatistics) -> None:
        layer = self.layers[0]
        (rows, importance), (held, shares) = (
            statistics.fitted.weighted(),
            statistics.held.weighted(),
        )
        mean = importance @ rows
        if layer.bias is not None and shares @ ((held - mean).square() - held.square()).sum(1) < 0:
            self._mean = mean
        rows, held, calls = rows - self._mean, held - self._mean, torch.cat(statistics.held.calls)
        # The mean row of each held-out call, scaled so that the squares add up to a mean.
        of_call = torch.zeros(statistics.held.call_count).index_add_(0, calls, shares) + 1e-30
        held_means = held.new_zeros(len(of_call), held.shape[1])
        held_means.index_add_(0, calls, held * (shares / of_call[calls].sqrt())[:, None])
        rows = self._in_blocks(rows.mul_(importance.sqrt()[:, None]))
        held, held_means = map(self._in_blocks, (held * shares.sqrt()[:, None], held_means))
        count = 1 / float(importance.square().sum())
        if self.limit <= _MAX_CLIPPED_LIMIT and layer.is_per_channel:
            variances = rows.square().sum(2)[..., None]
            variances = self._from_blocks(variances.expand(-1, -1, len(self.weight) // self.groups))
            self.finest = self._best_scales(self.finest * _CLIPPED_SCALES, variances)[0]
        elif 1 < rows.shape[1] <= _FEW_INPUTS and layer.is_per_channel:
            self._covariance = _damped(rows @ rows.mT, count)
        seen = self._factor(rows, held, held_means, count)
        without, left = (self._noise(statistics, *each) for each in ((held, held_means), seen))
        trust = _TRUST_IN_IMAGES if layer.weight.dim() > 3 else _TRUST
        self.sensitivity = left**trust * without ** (1 - trust)

    def _noise(self, statistics: LayerStatistics, rows: Tensor, means: Tensor) -> Tensor:
        """Returns each channel's noise at the targets, for a scale of one and these inputs."""
        by_group = (x.square().sum((1, 2)).reshape(self.groups, -1).sum(1) for x in (rows, means))
        separate, together = (
            x.repeat_interleave(len(self.weight) // self.groups) for x in by_group
        )
        # An error that is the same at all positions of a call adds up, if the output pools them.
        noise = torch.maximum(statistics.squares * separate, statistics.squared_sums * together)
        return noise.double() / 12

    def _in_blocks(self, rows: Tensor) -> Tensor:
        """Returns [rows, groups * inputs] as [groups * blocks, inputs of a block, rows]."""
        rows = rows.reshape(len(rows), self.groups, -1)
        rows = F.pad(rows, (0, -rows.shape[2] % self._blocks))
        return rows.reshape(len(rows), self.groups * self._blocks, -1).permute(1, 2, 0)

    def _weights_in_blocks(self, weight: Tensor) -> Tensor:
        """Returns [outputs, inputs] as [groups * blocks, inputs of a block, outputs of a group]."""
        by_group = weight.reshape(self.groups, -1, weight.shape[1]).transpose(0, 1)
        return self._in_blocks(by_group)

    def _from_blocks(self, blocks: Tensor) -> Tensor:
        by_group = blocks.reshape(self.groups, -1, blocks.shape[2])[:, : self.weight.shape[1]]
        return by_group.transpose(1, 2).reshape(-1, self.weight.shape[1])

    def _best_scales(
        self, candidates: Tensor, variances: Tensor | float, codebook: Codebook | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the scale with each channel's least error, and that error.

        ``candidates`` is [scales, outputs], and ``variances`` are those of the inputs.
        """
        errors = []
        for scales in candidates[..., None]:
            rounded = _nearest(self.weight / scales, self.limit, codebook).mul_(scales)
            errors.append(rounded.sub_(self.weight).square_().mul_(variances).sum(1))
        least, best = torch.stack(errors).min(0)
        return candidates.gather(0, best[None])[0], least

    @functools.cached_property
    def _4_bit(self) -> tuple[Codebook, Tensor, Tensor]:
        """The codebook of the 4-bit weights, and each channel's scale and squared error with it."""
        codebook = Codebook.fitted_to(self.weight / self.finest[:, None])
        candidates = self.finest * codebook.scale * _4_BIT_SCALES
        return codebook, *self._best_scales(candidates, 1.0, codebook)

    def equal_to_4_bit(self) -> Tensor:
        """Returns the scales at which evenly spaced weights have as much noise as 4-bit ones."""
        return (12 * self._4_bit[2] / self.weight.shape[1]).sqrt().maximum(self.finest).double()

    def _factor(
        self, rows: Tensor, held: Tensor, held_means: Tensor, count: float
    ) -> tuple[Tensor, Tensor]:
        """Prepares the feedback from the inputs' covariance, if it helps on the held-out rows.

        Returns the held-out rows as the independent rounding errors will see them.
        """
        size = rows.shape[1]
        order = rows.square().sum(2).argsort(dim=1, stable=True)[..., None]
        rows = rows.gather(1, order.expand_as(rows))
        lower, failed = torch.linalg.cholesky_ex(_damped(rows @ rows.mT, count))
        if size == 1 or failed.any():
            return held, held_means
        lower = lower / lower.diagonal(dim1=1, dim2=2)[:, None]
        both = torch.cat([held, held_means], 2)
        seen = torch.linalg.solve_triangular(
            lower, both.gather(1, order.expand_as(both)), upper=False, unitriangular=True
        )
        seen_rows, seen_means = seen.split([held.shape[2], held_means.shape[2]], 2)
        if not seen_rows.square().sum() < _MAX_NOISE_LEFT * held.square().sum():
            return held, held_means
        self._order, self._feedback = order, lower.mT.contiguous().numpy()
        return seen_rows, seen_means

    @property
    def has_feedback(self) -> bool:
        return self._feedback is not None

    def _quantized(self, units: Tensor, feedback: bool, codebook: Codebook | None = None) -> Tensor:
        """Rounds [outputs, inputs], given in units of the scale. It may overwrite them."""
        if not feedback or self._feedback is None:
            return _nearest(units, self.limit, codebook)
        blocks = self._weights_in_blocks(units)
        order = self._order.expand_as(blocks)
        ordered = blocks.gather(1, order).numpy()
        limits: np.ndarray | int = self.limit
        if self.weight.count_nonzero() < (1 - _PRUNED_SHARE) * self.weight.numel():
            limits = (ordered != 0) * np.float32(self.limit)
        quantized = torch.from_numpy(_feed_back(ordered, self._feedback, limits, codebook))
        return self._from_blocks(torch.empty_like(quantized).scatter_(1, order, quantized))

    def _at_best_nearby_scales(self, scales: Tensor, feedback: bool) -> tuple[Tensor, Tensor]:
        """Returns each channel's quantized weights and scale, of the nearby scale that is best."""
        assert self._covariance is not None
        candidates = scales[:, None] * _NEARBY_SCALES
        units = self.weight[:, None] / candidates[..., None]
        quantized = self._quantized(units.flatten(0, 1).clone(), feedback).reshape(units.shape)
        errors = (units - quantized).reshape(self.groups, -1, units.shape[2])
        noise = ((errors @ self._covariance) * errors).sum(2).reshape(candidates.shape)
        best = torch.arange(len(scales)), (noise * _NEARBY_SCALES**2).argmin(1)
        return quantized[best], candidates[best]

    def apply(self, model: Converted, scales: Tensor | None = None, feedback: bool = True) -> None:
        """Rounds the weights at about these scales, and corrects the bias."""
        if self.is_exact:
            return
        scales = self.finest if scales is None else scales
        if self._covariance is None:
            self._store(model, self._quantized(self.weight / scales[:, None], feedback), scales)
        else:
            self._store(model, *self._at_best_nearby_scales(scales, feedback))

    def apply_4_bit(self, model: Converted) -> None:
        """Rounds 8-bit weights to a codebook of 15 values, and corrects the bias."""
        codebook, scales, _ = self._4_bit
        self._store(model, self._quantized(self.weight / scales[:, None], True, codebook), scales)

    def _store(self, model: Converted, quantized: Tensor, scales: Tensor) -> None:
        errors = torch.addcmul(self.weight, quantized, scales[:, None], value=-1)
        by_group = errors.reshape(self.groups, -1, errors.shape[1])
        correction = (by_group @ self._mean.reshape(self.groups, -1, 1)).flatten()
        for layer in self.layers:
            layer.set_rounded(model, quantized, scales, correction)
