"""Splits random inputs into calibration data and evaluation data that calibration has not seen.

A value beyond its calibrated range is clipped, and one such value can outweigh all the rounding
error of a row. So the draws that hold the minimum or maximum of any quantized tensor calibrate,
and the others evaluate.
"""

import copy
import functools

import torch
from torchao.quantization.pt2e import ObserverBase
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

#: Small inputs are evaluated in more calls, as the gain and the mean error need many elements.
_FEWEST_CALLS, _MOST_CALLS, _ENOUGH_ELEMENTS = 2, 12, 20_000


def split_draws(module, draw, quantizer):
    """Returns lists of calibration and of evaluation inputs. ``draw()`` makes one set of inputs."""
    draws = [draw()]
    elements = sum(tensor.numel() for tensor in draws[0])
    calls = min(max(_ENOUGH_ELEMENTS // elements, _FEWEST_CALLS), _MOST_CALLS)
    extremes = {}  # (observer, sign) -> (the largest of sign * value, the index of its draw)

    def observe(observer, tensor):
        if not isinstance(tensor, torch.Tensor):  # the taps that find masks also see tuples
            return tensor
        finite = tensor[tensor.isfinite()].double()
        for sign in (1, -1) if finite.numel() else ():
            value = float((sign * finite).max())
            if (observer, sign) not in extremes or value > extremes[observer, sign][0]:
                extremes[observer, sign] = (value, len(draws) - 1)
        return tensor

    with torch.no_grad():
        exported = torch.export.export(copy.deepcopy(module), tuple(draws[0]))
        prepared = prepare_pt2e(exported.module(check_guards=False), quantizer)
        for part in prepared.modules():
            if isinstance(part, ObserverBase):
                part.forward = functools.partial(observe, part)
        while True:
            prepared(*copy.deepcopy(draws[-1]))
            calibrating = {0} | {index for _, index in extremes.values()}
            evaluation = [each for index, each in enumerate(draws) if index not in calibrating]
            if len(evaluation) >= calls:
                return [draws[index] for index in sorted(calibrating)], evaluation[:calls]
            draws.append(draw())
