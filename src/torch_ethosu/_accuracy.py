"""Compares an executed program with the float model: its outputs, and layer by layer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu import _noise, _progress
from torch_ethosu._build import Options, build_quietly
from torch_ethosu._execute import RealProgram
from torch_ethosu._samples import Sample
from torch_ethosu.backends.report.data import LayerAccuracy, OutputAccuracy
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.legalize import nodes
from torch_ethosu.passes.legalize.registry import Role

_EXACT_DB = 200.0
_MASKED_BELOW = -1000.0


class Comparison:
    """Running sums for one tensor over any number of calls."""

    def __init__(self) -> None:
        self.signal = self.noise = self.product = self.power = 0.0
        self.equal = self.count = 0
        self.is_real = True

    def add(self, want: Tensor, got: Tensor) -> None:
        if want.shape != got.shape:
            raise ValueError(
                f"the model gives the shape {list(want.shape)} and the program {list(got.shape)}"
            )
        self.is_real = want.is_floating_point()
        self.equal += int((want == got).sum())
        self.count += want.numel()
        finite = want.isfinite()  # no program can give an infinity
        a, b = want.detach().double()[finite], got.detach().double()[finite]
        self.signal += float(a.square().sum())
        self.noise += float((a - b).square().sum())
        self.product += float((a * b).sum())
        self.power += float(b.square().sum())

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return _EXACT_DB
        ratio = self.signal / self.noise
        return min(10 * math.log10(ratio), _EXACT_DB) if ratio > 0 else -_EXACT_DB

    def result(self) -> OutputAccuracy:
        if not self.is_real:
            return OutputAccuracy(None, None, self.equal / self.count if self.count else 1.0)
        norms = math.sqrt(self.signal * self.power)
        cosine = self.product / norms if 0 < norms < math.inf else float(self.noise == 0)
        return OutputAccuracy(self.sqnr_db, cosine, None)


def compare(want: Sequence[Sequence[Tensor]], got: Sequence[Sequence[Tensor]]) -> list[Comparison]:
    """One for each output, from the outputs of each call."""
    outputs = [Comparison() for _ in want[0]]
    for call in zip(want, got, strict=True):
        for output, a, b in zip(outputs, *call, strict=True):
            output.add(a, b)
    return outputs


def origin_of_tensor(quantize: Node) -> Origin | None:
    """The operator that computes what is quantized here. None if that is only moved about."""
    node, clamp = quantize.all_input_nodes[0], None
    while (role := _noise.role_of(node)) in (Role.MOVE, Role.CLAMP) or nodes.is_getitem(node):
        if node.all_input_nodes[0].op == "get_attr":
            return nodes.origin_of(node)  # it picks from a table
        node, clamp = node.all_input_nodes[0], node if role is Role.CLAMP else clamp
    if node.op != "call_function":
        return Origin(node.name, f"{'input' if node.op == 'placeholder' else 'buffer'} {node.name}")
    if node.target is nodes.DEQUANTIZE:
        return nodes.origin_of(clamp) if clamp else None
    return nodes.origin_of(node)


def _real(codes: Tensor, quantize: Node) -> Tensor:
    scale, zero_point, *_ = _noise.grid_of(quantize)
    return (codes.float() - zero_point) * scale


def _unmasked(want: Tensor, got: Tensor, quantize: Node) -> tuple[Tensor, Tensor]:
    scale, zero_point, low, *_ = _noise.grid_of(quantize)
    kept = want > min(_MASKED_BELOW, 4 * (low - zero_point) * scale)
    return want[kept], got[kept]


def by_layer(
    module: GraphModule, options: Options, samples: Sequence[Sample], output: int
) -> list[LayerAccuracy]:
    """Executes a second program, which also gives every quantized tensor as an output.

    A layer's own error is the difference from what float makes of the executed layer's inputs.
    """
    origins = {q: origin for q in _noise.activations(module) if (origin := origin_of_tensor(q))}
    probes = [q for q in origins if q.all_input_nodes[0].op == "call_function"]
    with _progress.stage("Compiling a program that shows each layer"):
        program = RealProgram(build_quietly(module, options.for_trials(True), probes).pte)
    exact, executed, random = _noise.FloatRun(module), _noise.FloatRun(module), _noise.generator()
    comparisons, blame = {q: Comparison() for q in origins}, defaultdict[Node, float](float)
    for sample in _progress.track(samples, "Measuring each layer"):
        results = program(sample)
        codes = zip(probes, results[len(results) - len(probes) :], strict=True)
        with torch.no_grad():
            exact(sample)
        with torch.enable_grad():
            ends = executed(sample, {q: _real(x, q) for q, x in codes})
            for q, sensitivity in executed.sensitivities(ends[output], len(samples), random):
                error = executed.passed[q].detach() - executed.given[q]
                blame[q] += _noise.noise(sensitivity, error)
        for q, comparison in comparisons.items():
            comparison.add(*_unmasked(exact.given[q], executed.passed[q], q))
    total = sum(blame[q] for q in origins) or 1.0
    return [
        LayerAccuracy(
            *(origin.operator, origin.module, origin.source),
            bits=8 * _noise.grid_of(q)[-1].itemsize,
            sqnr_db=comparisons[q].sqnr_db,
            noise_share=blame[q] / total,
        )
        for q, origin in origins.items()
    ]
