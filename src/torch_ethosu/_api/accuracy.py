"""Compares an executed program with the float model: its outputs, and layer by layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._api.execute import RealMethods
from torch_ethosu._api.samples import Sample
from torch_ethosu._report.data import LayerAccuracy, OutputAccuracy
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.sqnr import EXACT_DB, Comparison
from torch_ethosu.backends.delegate.build import Options, build_quietly
from torch_ethosu.passes.fx import methods
from torch_ethosu.quantizer.algorithms import sensitivity

_MASKED_BELOW = -1000.0


def output_accuracy(comparison: Comparison) -> OutputAccuracy:
    """Returns a comparison's figures as the report gives them."""
    if comparison.is_real and 0 < comparison.count == comparison.non_finite > comparison.equal:
        return OutputAccuracy(-EXACT_DB, 0.0, None)  # there is no number to compare
    if comparison.is_real:
        return OutputAccuracy(comparison.sqnr_db, comparison.cosine, None)
    return OutputAccuracy(None, None, comparison.agreement)


def _dequantized(quantized: Tensor, quantize: Node) -> Tensor:
    """Returns the real values of what a quantize node gave."""
    scale, zero_point, *_ = sensitivity.qparams_of(quantize)
    return (quantized.float() - zero_point) * scale


def _unmasked(want: Tensor, got: Tensor, quantize: Node) -> tuple[Tensor, Tensor]:
    """Leaves out the scores that a mask has hidden, whose error is large and has no effect."""
    scale, zero_point, low, *_ = sensitivity.qparams_of(quantize)
    kept = want > min(_MASKED_BELOW, 4 * (low - zero_point) * scale)
    return want[kept], got[kept]


def by_layer(
    module: GraphModule,
    options: Options,
    samples: Sequence[Sample],
    output: int,
    method: str | None = None,
) -> list[LayerAccuracy]:
    """Returns each quantized tensor's SQNR, and its share of the noise in one output.

    It compiles and runs a second program, which gives every quantized tensor as an output. A
    layer's own error is its difference from the float operator applied to the inputs that the
    program gave it. In a merged module, the layers and the output are those of ``method``.
    """
    owners = methods.owners(module.graph)
    origins = {
        q: origin
        for q in sensitivity.activations(module)
        if owners[q] == method and (origin := sensitivity.origin_of_tensor(q))
    }
    probes = [q for q in origins if q.all_input_nodes[0].op == "call_function"]
    with _progress.stage("Compiling a program that shows each layer"):
        program = RealMethods(build_quietly(module, options.for_trials(True), probes).pte)
    exact, executed, random = (
        sensitivity.FloatRun(module),
        sensitivity.FloatRun(module),
        sensitivity.generator(),
    )
    comparisons, noise = {q: Comparison() for q in origins}, defaultdict[Node, float](float)
    for sample in _progress.track(samples, "Measuring each layer"):
        results = program(sample)
        if methods.method_of(sample) != method:  # only for the state that it leaves
            with torch.no_grad():
                exact(sample)
                executed(sample, {})
            continue
        quantized = zip(probes, results[len(results) - len(probes) :], strict=True)
        with torch.no_grad():
            exact(sample)
        with torch.enable_grad():
            ends = executed(sample, {q: _dequantized(x, q) for q, x in quantized})
            for q, weight in executed.sensitivities(ends[output], len(samples), random):
                error = executed.after_rounding[q].detach() - executed.before_rounding[q]
                noise[q] += sensitivity.noise(weight, error)
        for q, comparison in comparisons.items():
            comparison.add(*_unmasked(exact.before_rounding[q], executed.after_rounding[q], q))
    total = sum(noise[q] for q in origins) or 1.0
    return [
        LayerAccuracy(
            *(origin.operator, origin.module, origin.source),
            bits=8 * sensitivity.qparams_of(q)[-1].itemsize,
            sqnr_db=comparisons[q].sqnr_db,
            noise_share=noise[q] / total,
        )
        for q, origin in origins.items()
    ]
