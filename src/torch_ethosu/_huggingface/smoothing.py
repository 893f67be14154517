"""Chooses a scale and a shift for the channels of each 8-bit tensor. The function stays the same.

``compile``'s own smoothing sees a hundred or so calls of a large model, each of a token or a few.
Here the float model runs on whole texts, which shows far more tokens in far less time.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from torch_ethosu._huggingface.attention import Attention
from torch_ethosu._huggingface.layers import Projection, Smoothing, projections

# A channel counts as at least this share of the median: it may be quiet only in these texts.
_MIN_RANGE, _MIN_COLUMN = 0.25, 0.05

#: Runs the model on one whole sample, and returns the logits.
Trial = Callable[[], Tensor]


@contextlib.contextmanager
def watching(modules: Iterable[nn.Module], watch: Callable[..., Tensor | None]) -> Iterator[None]:
    """Calls ``watch(module, arguments, result)`` after each call of these modules."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(watch))
        yield


def _floored(x: Tensor, share: float) -> Tensor:
    """Returns the values raised to a share of their median, or ones if all are zero."""
    positive = x[x > 0]
    return x.clamp_min(share * positive.median()) if len(positive) else torch.ones_like(x)


class _Ranges:
    """The extremes and the mean of each channel of a tensor."""

    def __init__(self) -> None:
        self.low, self.high = torch.tensor(torch.inf), torch.tensor(-torch.inf)
        self.total, self.rows = torch.tensor(0.0), 0

    def add(self, x: Tensor) -> None:
        x = x.flatten(0, -2)
        self.low, self.high = self.low.minimum(x.amin(0)), self.high.maximum(x.amax(0))
        self.total, self.rows = self.total + x.sum(0), self.rows + len(x)

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    def reach(self, centre: Tensor | float) -> Tensor:
        """Returns how far each channel goes from the centre."""
        return _floored(torch.maximum(self.high - centre, centre - self.low), _MIN_RANGE)


def _share_inputs(model: nn.Module, trial: Trial) -> dict[Smoothing, list[Projection]]:
    """Leaves one ``Smoothing`` for the layers that read one tensor, and returns them by it."""
    inputs: dict[Projection, list[Tensor]] = defaultdict(list)
    with watching(projections(model), lambda layer, args, _: inputs[layer].append(args[0])):
        trial()
    by_input = defaultdict(list)
    for layer, tensors in inputs.items():
        by_input[tuple(map(id, tensors))].append(layer)
    readers = {}
    for key, layers in enumerate(by_input.values()):
        assert layers[0].smoothing is not None
        readers[layers[0].smoothing] = layers
        for layer in layers:
            layer.input_key = key
        for layer in layers[1:]:
            layer.smoothing = None
    return readers


def _smooth_input(smoothing: Smoothing, readers: list[Projection], ranges: _Ranges) -> None:
    """Moves half of the unevenness of a linear layer's input into the weights."""
    squares = torch.zeros_like(ranges.low)
    for layer in readers:
        rows = layer.weight.square()
        squares += rows.sum(1).clamp_min(1e-30).reciprocal() @ rows
    # With the mean taken out, the weights' rounding errors have no mean effect either.
    mean = ranges.total / ranges.rows
    scales = (ranges.reach(mean) / _floored(squares.sqrt(), _MIN_COLUMN)).sqrt()
    smoothing.set(1 / scales, -mean / scales)
    for layer in readers:
        layer.absorb(scales, mean)


def _smooth_attention(attention: Attention, ranges: dict[nn.Module, _Ranges]) -> None:
    """Balances the queries against the keys, and gives every channel of the values one range."""
    queries, keys, values = (
        ranges[each] for each in (attention.queries, attention.keys, attention.values)
    )
    by_key_head = queries.reach(0.0).view(attention.heads, -1, attention.depths[0])

    def for_each_query_head(x: Tensor) -> Tensor:
        return x.view(attention.heads, 1, -1).expand(-1, by_key_head.shape[1], -1).flatten()

    # A shift of the keys adds one number to a whole row of scores, which a softmax ignores.
    centre = torch.zeros_like(keys.middle) if attention.cap else keys.middle
    scales = (keys.reach(centre) / by_key_head.amax(1).flatten()).sqrt()
    attention.queries.set(for_each_query_head(scales))
    attention.keys.set(1 / scales, -centre / scales)

    scales = values.reach(values.middle)
    attention.values.set(1 / scales, -values.middle / scales)
    attention.result.set(for_each_query_head(scales), for_each_query_head(values.middle))


def smooth(model: nn.Module, trials: list[Trial], prefix: Callable[[], object] | None) -> None:
    """Smooths the model, from the ranges in these trials.

    ``prefix`` runs the tokens that are precomputed. Only their keys and values count.
    """
    readers = _share_inputs(model, trials[0])
    attentions = [module for module in model.modules() if isinstance(module, Attention)]
    ranges: dict[nn.Module, _Ranges] = defaultdict(_Ranges)

    def record(module: nn.Module, _: object, x: Tensor) -> None:
        ranges[module].add(x)

    with watching((each for each in model.modules() if isinstance(each, Smoothing)), record):
        for trial in trials:
            trial()
    if prefix:
        with watching((x for each in attentions for x in (each.keys, each.values)), record):
            prefix()
    for smoothing, layers in readers.items():
        _smooth_input(smoothing, layers, ranges[smoothing])
    for attention in attentions:
        _smooth_attention(attention, ranges)
