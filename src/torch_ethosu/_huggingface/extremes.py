"""Picks the few tokens that ``decode`` is calibrated on: each call reads every weight."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_ethosu._huggingface.layers import Projection, Smoothing
from torch_ethosu._huggingface.smoothing import Trial, watching

#: First every tensor gets a token that reaches this share of its extreme, and then the extreme.
_NEAR = 0.8
_FEWEST_TOKENS, _MOST_TOKENS = 8, 64


def _reaches(model: nn.Module, trial: Trial) -> dict[Any, Tensor]:
    """Returns, for the tensors that go into and come out of the layers, each token's extremes."""
    found: dict[Any, Tensor] = {}

    def record(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        for side, x in enumerate((args[0] if args else None, result)):
            if isinstance(x, Tensor) and x.is_floating_point() and x.dim() == 3:
                if isinstance(module, Smoothing) and side:  # an 8-bit range has two ends
                    found[module, "low"], found[module, "high"] = -x[0].amin(1), x[0].amax(1)
                else:
                    found[module, side] = x[0].abs().amax(1)

    layers = (x for x in model.modules() if isinstance(x, Projection) or not any(x.children()))
    with watching(layers, record):
        rows = trial().shape[1]
    return {key: reach for key, reach in found.items() if len(reach) == rows}


def extreme_tokens(model: nn.Module, trials: Sequence[Trial]) -> list[list[int]]:
    """Returns some rows of each trial, which together come near every tensor's extremes."""
    reaches = [_reaches(model, trial) for trial in trials]
    keys = [key for key in reaches[0] if all(key in each for each in reaches)]
    places = [(i, row) for i, each in enumerate(reaches) for row in range(len(each[keys[0]]))]
    table = torch.stack([torch.cat([each[key] for each in reaches]) for key in keys]).clamp_min(0)
    shares = (table / table.amax(1, keepdim=True)).nan_to_num(1.0)
    reached, chosen = torch.zeros(len(keys), 1), defaultdict(list)
    is_free = torch.ones(len(places), dtype=torch.bool)
    for count in range(min(_MOST_TOKENS, len(places))):
        # Squares favour the tensors that are furthest from their extremes.
        goal = _NEAR if reached.min() < _NEAR else 1.0
        missing = (goal - reached.maximum(shares)).clamp_min(0).square().sum(0)
        best = int(torch.where(is_free, missing, torch.inf).argmin())
        reached, is_free[best] = reached.maximum(shares[:, best, None]), False
        chosen[places[best][0]].append(places[best][1])
        if reached.min() >= 1 and count + 1 >= _FEWEST_TOKENS:
            break
    return [sorted(chosen[index]) for index in range(len(trials))]
