"""Works out which elements of an operand matter, from one call's values and its result's usage.

An element is *exact* if its value matters, *masked* if it only has to stay beyond some level (a
score that softmax ignores), and otherwise *unused* (the branch that ``where`` does not take).
Only exact elements and the levels set a tensor's range. The others may saturate.

Each public function that takes a call and one of its operands returns that operand's usage.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_ethosu._support import compat
from torch_ethosu._support.forks import prepare_autograd
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.quantizer.stacked import call_stacked

#: How far below its row's maximum a score is negligible, even in 16 bits and over a long row.
SCORE_MARGIN = 24.0
# Beyond this magnitude, 16 bits are too coarse for scores that differ by a few units.
_UNRESOLVABLE = 6500.0
# Values up to this many times as far out as those that win are no mask: on other data they may win.
_ORDINARY_SPREAD = 8.0
# The logarithm of a probability that is zero in float32.
_LOG_OF_ZERO = -128.0
# Levels are passed on this much further out, so that rounding cannot bring a value back inside.
_HEADROOM = 1.25
# The magnitudes at which a function is probed. It counts as flat only beyond _FLAT_FROM.
_PROBES = 2.0 ** torch.arange(-40, 60, 0.25)
_FLAT_FROM = 16.0
_RESHAPES = (aten.reshape.default, aten.view.default, aten.unsqueeze.default, aten.clone.default)


@dataclass(frozen=True)
class Usage:
    """How a tensor's elements are used. A level of zero means that there is none on that side."""

    #: Which elements are exact. None stands for all.
    exact: Tensor | None = None
    #: The other elements are masked if they are at most ``low`` or at least ``high``.
    low: float = 0.0
    high: float = 0.0

    def beyond(self, x: Tensor) -> Tensor:
        """Returns where ``x`` has reached one of the levels."""
        below = x <= (self.low or torch.nan)
        return below | (x >= self.high) if self.high else below

    def needed(self, x: Tensor) -> Tensor | None:
        """Returns the elements that are exact or masked, or None for all."""
        if self.exact is None or not (self.low or self.high):
            return self.exact
        return self.exact | self.beyond(x)


def merged(x: Tensor, usages: list[Usage]) -> Usage:
    """Returns the usage that satisfies all of a tensor's readers."""
    levels = Usage(None, min(each.low for each in usages), max(each.high for each in usages))
    parts = []
    for each in usages:
        if each.exact is None:
            return levels
        parts.append(each.exact)
        if (each.low, each.high) != (levels.low, levels.high):
            parts.append(each.beyond(x) & ~levels.beyond(x))
    exact = functools.reduce(torch.logical_or, parts)
    return levels if exact.all() else Usage(exact.expand(x.shape), levels.low, levels.high)


@dataclass
class Call:
    """One call during calibration, with its values and the usage of its result."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    #: The tensor operands that are not constant.
    varying: list[Tensor]
    result: Tensor
    usage: Usage
    #: Lasts from one sample to the next.
    cache: dict[Any, Any]
    #: Where quantization cannot follow the float model, as sentences for a warning.
    cautions: list[str] = field(default_factory=list)
    #: Set if the result and ``varying`` stack several calls, which the operator must take singly.
    stacked_calls: int = 0

    @functools.cached_property
    def needed(self) -> Tensor | None:
        return self.usage.needed(self.result)

    def is_varying(self, item: object) -> bool:
        return any(item is x for x in self.varying)

    def evaluate(self, replace: Callable[[Tensor], Tensor]) -> Tensor:
        """Calls the operator again, with each tensor operand passed through ``replace``."""
        stacked = self.varying if self.stacked_calls else []

        def call(*operands: Tensor) -> Tensor:
            given = dict(zip(map(id, stacked), operands, strict=True))
            args, kwargs = compat.tree_map_only(
                Tensor,
                lambda x: given[id(x)] if id(x) in given else replace(x),
                (self.args, self.kwargs),
            )
            return self.op(*args, **kwargs)

        if not stacked:
            return call()
        return call_stacked(call, list(map(replace, stacked)), self.stacked_calls)

    def at(self, points: Tensor) -> Tensor:
        """Evaluates a function of one tensor, whose constants are scalars, at other values."""
        return self.evaluate(lambda x: points.to(x.dtype) if self.is_varying(x) else x.reshape(()))


def _unbroadcast(chosen: Tensor | None, call: Call, x: Tensor) -> Tensor | None:
    """Returns the elements of ``x`` that broadcast to any chosen element of the result."""
    if chosen is None:
        return None
    chosen = chosen.expand(call.result.shape)
    return chosen if chosen.shape == x.shape else chosen.sum_to_size(x.shape) > 0


def _both(chosen: Tensor | None, others: Tensor) -> Tensor:
    return others if chosen is None else chosen & others


def _largest(x: Tensor, among: Tensor | None = None) -> float:
    """Returns the largest finite value, or zero if that is larger."""
    x = x.nan_to_num(0, 0, 0)
    return max(float((x if among is None else x * among).max()), 0.0)


def _sources(call: Call, x: Tensor, chosen: Tensor | None) -> Tensor:
    """Returns the elements of ``x`` that a copy or a sum takes into the chosen results."""
    prepare_autograd()
    with torch.inference_mode(False), torch.enable_grad():
        probe = torch.zeros_like(x, requires_grad=True)
        result = call.evaluate(lambda each: probe if each is x else each.clone())
        weights = torch.ones_like(result) if chosen is None else chosen.to(result.dtype)
        (gradient,) = torch.autograd.grad(result, probe, weights, materialize_grads=True)
    return gradient != 0


def rearranges(call: Call, x: Tensor) -> Usage:
    """Data movement that keeps every element."""
    usage = call.usage
    if usage.exact is None:
        return usage
    if call.op in _RESHAPES:
        return Usage(usage.exact.reshape(x.shape), usage.low, usage.high)
    return selects(call, x)


def selects(call: Call, x: Tensor) -> Usage:
    """Data movement that may leave elements out."""
    usage = call.usage
    if usage.exact is not None or len(call.varying) > 1:
        return Usage(_sources(call, x, usage.exact), usage.low, usage.high)
    if (key := (x.shape, x.device)) not in call.cache:
        call.cache[key] = _sources(call, x, None)
    return Usage(call.cache[key], usage.low, usage.high)


def accumulates(call: Call, x: Tensor) -> Usage:
    """A sum or an average of some elements."""
    return Usage(None if call.needed is None else _sources(call, x, call.needed))


def elementwise(call: Call, x: Tensor) -> Usage:
    """Any pointwise operator."""
    return Usage(_unbroadcast(call.needed, call, x))


def all_or_nothing(call: Call, x: Tensor) -> Usage:
    """Any operator at all."""
    return Usage(None if call.needed is None else call.needed.any())


def by_rows(call: Call, x: Tensor) -> Usage:
    """A linear layer or a norm, which keeps the rows of its first operand apart."""
    if call.needed is None or x is not call.args[0]:
        return all_or_nothing(call, x)
    axes = range(-1 if call.op is aten.linear.default else -len(call.args[1]), 0)
    return Usage(call.needed.any(tuple(axes), keepdim=True))


def matrix_product(call: Call, x: Tensor) -> Usage:
    """An element is unused if all that it is multiplied by is zero, or goes into unused results."""
    left, right = call.args
    if left is right:
        return Usage()
    needed = call.needed
    if needed is None and (right if x is left else left).abs().amax(-1 if x is left else -2).all():
        return Usage()
    rows, columns = (None if needed is None else needed.any(a, keepdim=True) for a in (-1, -2))
    if x is left:
        return Usage(_both(rows, _both(columns, right != 0).any(-1).unsqueeze(-2)))
    return Usage(_both(columns, _both(rows, left != 0).any(-2).unsqueeze(-1)))


def where(call: Call, x: Tensor) -> Usage:
    """A branch is unused where it is not taken."""
    condition, if_true, if_false = call.args
    taken = (condition & (x is if_true)) | (~condition & (x is if_false))
    exact = _unbroadcast(_both(call.usage.exact, taken), call, x)
    return Usage(exact, call.usage.low, call.usage.high)


def _scaled_levels(usage: Usage, gains: Iterable[float]) -> Usage:
    """Returns the levels beyond which a value, times any of the gains, is beyond those given."""
    ends = [0.0, *(level / gain for level in (usage.low, usage.high) for gain in gains if gain)]
    return Usage(None, min(ends), max(ends))


def signs_of_terms(call: Call) -> tuple[float, float]:
    """Returns the factors of the two operands of a sum or difference."""
    alpha = call.kwargs.get("alpha", 1)
    if call.op is aten.rsub.Tensor:
        return -alpha, 1
    return 1, alpha if call.op is aten.add.Tensor else -alpha


def adds(call: Call, x: Tensor) -> Usage:
    """A term masks a sum if it lies beyond the sum's level by more than the other term can undo."""
    usage = call.usage
    if not (usage.low or usage.high):
        return elementwise(call, x)
    signs, carried, levels = signs_of_terms(call), None, []
    for own, other in ((0, 1), (1, 0)):
        term = call.args[other] * signs[other]
        among = usage.exact if call.is_varying(call.args[other]) else None
        low = usage.low and _HEADROOM * usage.low - 2 * _largest(term, among)
        high = usage.high and _HEADROOM * usage.high + 2 * _largest(-term, among)
        levels.append(_scaled_levels(Usage(None, low, high), [signs[own]]))
        beyond = levels[own].beyond(call.args[own])
        carried = beyond if carried is None else carried | beyond
    mine = levels[0 if x is call.args[0] else 1]
    if usage.exact is None or carried is None:
        return mine
    exact = usage.exact | (usage.beyond(call.result) & ~carried)
    return Usage(_unbroadcast(exact, call, x), mine.low, mine.high)


def other_factor(call: Call, x: Tensor) -> Tensor:
    """Returns what a product, or a division by a constant, multiplies ``x`` by."""
    other = call.args[1 if x is call.args[0] else 0].float()
    return 1 / other if call.op is aten.div.Tensor else other


def multiplies(call: Call, x: Tensor) -> Usage:
    """An element is unused where the other factor is zero. The larger factor carries a mask."""
    usage, factor = call.usage, other_factor(call, x)
    has_levels = bool(usage.low or usage.high)
    if usage.exact is None and not has_levels and factor.all():
        return usage
    counts = factor != 0
    if not has_levels or (call.is_varying(factor) and x.abs().max() < factor.abs().max()):
        return Usage(_unbroadcast(_both(call.needed, counts), call, x))
    sides = [side for side in (factor[factor > 0], factor[factor < 0]) if side.numel()]
    least = [float(side[side.abs().argmin()]) / _HEADROOM for side in sides]
    levels = _scaled_levels(usage, least)
    if usage.exact is not None:
        counts = counts & (usage.exact | (usage.beyond(call.result) & ~levels.beyond(x)))
    return Usage(_unbroadcast(counts, call, x), levels.low, levels.high)


def _level_of_function(call: Call, probes: Tensor) -> float:
    """Returns the probe beyond which a function is masked or flat, or zero if there is none."""
    values = call.at(probes).float()
    flat = (values == values[-1]) & (probes.abs() >= _FLAT_FROM)
    misses = (~(flat | call.usage.beyond(values))).nonzero()
    index = (int(misses[-1]) if len(misses) else 0) + 2  # one further than needed, for headroom
    return float(probes[index]) if index < len(probes) - 8 else 0.0


def function_of_one(call: Call, x: Tensor) -> Usage:
    """A pointwise function masks what it maps beyond a level, and where it is flat, as exp is."""
    usage = call.usage
    if call.cache.get("for") != (usage.low, usage.high):
        call.cache["for"], probes = (usage.low, usage.high), _PROBES.to(x.device)
        call.cache["levels"] = [_level_of_function(call, side * probes) for side in (-1, 1)]
    levels = Usage(None, *call.cache["levels"])
    if not (levels.low or levels.high):
        return elementwise(call, x)
    lowest, highest = map(float, x.aminmax())
    is_inside = (levels.low or -torch.inf) < lowest and highest < (levels.high or torch.inf)
    if is_inside and usage.exact is None:
        return levels
    x, result = x.reshape(call.result.shape), call.result
    saturated = call.at(x.clamp(levels.low or None, levels.high or None))
    is_same = saturated == result
    if usage.exact is not None:
        is_same |= ~usage.exact & usage.beyond(saturated)
    return Usage(_both(call.needed, ~(levels.beyond(x) & is_same)), levels.low, levels.high)


def _wholly_masked(x: Tensor, top: Tensor, dim: Any) -> Tensor:
    """Returns the rows of scores that hold only a huge negative number, or a multiple of it.

    Such a row must not pass for one of large negative scores, which would then set the range.
    """
    is_huge = top < -_UNRESOLVABLE
    if not is_huge.any():
        return is_huge
    return is_huge & ((x >= top * 1.01) | (x <= top * 1.9)).all(dim, keepdim=True)


def softmax(call: Call, x: Tensor) -> Usage:
    """A score is masked if it lies a margin below every score that has any weight."""
    dim, usage = call.args[1], call.usage
    top = x.amax(dim, keepdim=True)
    rows = torch.ones_like(top, dtype=torch.bool)
    rows = rows if call.needed is None else call.needed.any(dim, keepdim=True)
    empty = _wholly_masked(x, top, dim)
    counted = rows & ~empty
    weighty = _largest(-x, counted & (x >= top - SCORE_MARGIN)) + SCORE_MARGIN
    low = usage.low if call.op is aten._log_softmax.default else 0.0
    low -= _largest(-x, counted & (x >= -_ORDINARY_SPREAD * weighty)) + SCORE_MARGIN
    exact = rows & ~(x <= low)
    if (rows & empty & (x != top)).any():
        call.cautions.append(
            "has a row in which every position is masked, and gives them all the same weight, "
            "where float arithmetic tells them apart: leave one position unmasked"
        )
    if call.op is aten._log_softmax.default:  # a score without weight still has a logarithm
        exact = exact | (~empty if usage.exact is None else ~empty & usage.exact)
    return Usage(exact, low)


def of_log_probabilities(call: Call) -> Usage:
    """Returns the usage of a log-softmax's result, in which masked positions always saturate."""
    usage, result = call.usage, call.result
    levels = Usage(None, min(usage.low, _LOG_OF_ZERO), usage.high)
    is_masked = result < min(levels.low, -_UNRESOLVABLE)
    if _both(usage.exact, is_masked).any() and _largest(-result, ~is_masked) < -levels.low:
        call.cautions.append(
            f"gives masked positions about {levels.low:.0f} in place of {float(result.min()):.3g}, "
            "so that the others keep their precision. Their probability is still zero"
        )
        return Usage(_both(usage.exact, ~is_masked), levels.low, levels.high)
    return merged(result, [usage, Usage(torch.zeros_like(is_masked), levels.low)])


def _losers(x: Tensor, sign: int, winners: Tensor, exact: Tensor | None, result: Usage) -> Usage:
    """Masks the elements that lose by far to every exact winner of a maximum, or of a minimum.

    ``sign`` is 1 for a maximum and -1 for a minimum. The result's levels hold for ``x`` as well.
    """
    own = -sign * _ORDINARY_SPREAD * (_largest(winners.abs(), exact) or 1.0)
    low, high = min(result.low, own), max(result.high, own)
    if float(x.min()) > low if sign > 0 else float(x.max()) < high:
        return Usage(None, low, high)
    return Usage(~(x <= low if sign > 0 else x >= high), low, high)


def _extreme(call: Call, x: Tensor, sign: int) -> Usage:
    usage = _losers(x, sign, call.result, call.usage.exact, call.usage)
    if call.needed is None:
        return usage
    is_pointwise = torch.Tag.pointwise in call.op.tags
    needed = _unbroadcast(call.needed, call, x) if is_pointwise else call.needed.any()
    assert needed is not None
    return Usage(_both(usage.exact, needed), usage.low, usage.high)


def largest(call: Call, x: Tensor) -> Usage:
    """A maximum, a max pool or ``topk``."""
    return _extreme(call, x, -1 if call.op is aten.topk.default and not call.args[3] else 1)


def smallest(call: Call, x: Tensor) -> Usage:
    """A minimum."""
    return _extreme(call, x, -1)


def arg_extreme(call: Call, x: Tensor) -> Usage:
    """``argmax`` or ``argmin``. In a row that is wholly masked the first wins, as in PyTorch."""
    sign = 1 if call.op is aten.argmax.default else -1
    dim, scores = call.args[1], x * sign
    dim = tuple(range(x.dim())) if dim is None else dim
    top = scores.amax(dim, keepdim=True)
    is_empty = (top < -_UNRESOLVABLE) & (scores == top).all(dim, keepdim=True)
    return _losers(x, sign, top, ~is_empty, Usage())
