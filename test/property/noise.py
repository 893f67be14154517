"""Tells quantization noise from a wrong result, without asking the quantizer.

The float program runs again with every tensor and weight disturbed by a few quantization steps.
How far that moves an output is how far the NPU's may be from float. So an ill-conditioned output
is allowed much, a plain one little, and an integer that no disturbance changes must be exact.
"""

from __future__ import annotations

import functools
import operator

import torch

_TRIALS = 6
_STEPS = 3.0  # rounding moves a value by half a step at most
#: Tables and the 15-bit insides of norms and softmax leave fewer than 16 bits.
_LEVELS = {8: 2**8, 16: 2**12}


def _disturb(tensor, levels):
    if tensor.is_floating_point() and 0 not in tensor.stride():
        span = tensor.max().clamp(min=0) - tensor.min().clamp(max=0)
        tensor += (torch.rand(tensor.shape) * 2 - 1) * _STEPS * span / levels


def _round(tensor, source, bits):
    """Products of two tensors have 8-bit parts inside them, whatever their inputs are."""
    inside = any(word in source for word in ("@", "attention", "need_weights"))
    _disturb(tensor, min(_LEVELS[bits], 2**9) if inside else _LEVELS[bits])


def _outputs(program, module, calls, *disturb):
    results = []
    for inputs in calls:
        values = program.run(module, inputs, *disturb)
        results.append([values[name].clone() for name in program.outputs])
    return results


def _distances(these, those):
    """For each output, the root mean square of the differences over all calls."""
    stacked = (
        [torch.stack(x).double() for x in zip(*each, strict=True)] for each in (these, those)
    )
    differences = (a - b for a, b in zip(*stacked, strict=True))
    return torch.stack([d.square().mean().sqrt() for d in differences]).nan_to_num(torch.inf)


@torch.no_grad()
def errors_and_limits(program, calls, got, bits):
    """For each output: its error, the error allowed, and the size of the float result."""
    want = _outputs(program, program.module(), calls)
    kinds = ([[(x.shape, x.dtype) for x in call] for call in each] for each in (got, want))
    assert operator.eq(*kinds), "the outputs have other shapes or types than in PyTorch"
    limits = torch.zeros(len(program.outputs), dtype=torch.float64)
    for trial in range(_TRIALS):
        module = program.module()
        torch.manual_seed(trial)
        for weights in module.parameters():
            _disturb(weights, 2**9)
        for buffer in module.buffers():
            _disturb(buffer, _LEVELS[bits])
        noisy = _outputs(program, module, calls, functools.partial(_round, bits=bits))
        limits = limits.maximum(_distances(noisy, want))
    zeros = [[torch.zeros_like(x) for x in call] for call in want]
    return _distances(got, want), limits, _distances(zeros, want)
