"""Quantizes a model: calibrates it, improves on that, and searches for a floor or a limit."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from torch_ethosu._api.method_sources import MethodSources
from torch_ethosu._api.model import Quantized
from torch_ethosu._api.samples import Sample
from torch_ethosu._api.source import Source
from torch_ethosu._api.spread import MethodSpread, Spread
from torch_ethosu._api.trials import TrialProgram, on_cpu
from torch_ethosu._api.unquantized import canonical_module, check_arguments
from torch_ethosu._report.data import Quantization, QuantizationStep, Widening
from torch_ethosu._report.words import layer_name
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.errors import AccuracyError, FlashLimitError
from torch_ethosu._support.plural import count
from torch_ethosu._support.warnings import AccuracyWarning
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, settings_of
from torch_ethosu.backends.compiler.weight_decoder import needs_fast_decoder
from torch_ethosu.backends.delegate.build import Options
from torch_ethosu.passes.fx import methods
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.quantizer import config as configs
from torch_ethosu.quantizer.algorithms import recipe
from torch_ethosu.quantizer.algorithms.cheap_widening import Hardware
from torch_ethosu.quantizer.algorithms.coarsening import Coarsening
from torch_ethosu.quantizer.algorithms.converted import Converted, has_weights
from torch_ethosu.quantizer.algorithms.goal import Floor, Metric
from torch_ethosu.quantizer.algorithms.search import Outcome, search
from torch_ethosu.quantizer.calibrate import Calibrated, calibrate, unquantized
from torch_ethosu.quantizer.calibrate_methods import calibrate_methods
from torch_ethosu.quantizer.quantizer import EthosUQuantizer

_CONFIGS: dict[int, Callable[[], configs.QuantizationConfig]] = {
    8: configs.get_symmetric_quantization_config,
    16: configs.get_symmetric_a16w8_quantization_config,
}
#: How far the data is read for a model that needs no calibration.
_MOST_READ = 1024
_HELD_OUT_EVERY = 4
#: Measured with Vela, on linear layers of one row.
_U85_MIN_WIDE_POSITIONS = 40
#: A metric such as an agreement moves in steps of one sample, so it needs more of them.
_MOST_HELD_OUT, _MOST_HELD_OUT_FOR_METRIC = 32, 256
_UNCALIBRATED = (
    "there is no calibration data, so every range comes from the example inputs alone. Whatever "
    "lies beyond them is clipped: speed and memory are right, but accuracy on real data can "
    "be far worse than on the example. Calibrate on 20 or more typical inputs"
)


@dataclass(frozen=True)
class Request:
    """The arguments of ``compile`` that say how to quantize."""

    calibration: Any
    activation_bits: int
    quantizer: EthosUQuantizer | None
    plain_calibration: bool
    min_sqnr: float | None
    metric: Metric | None
    min_metric: float | None

    @property
    def floors(self) -> dict[str, float]:
        """The floors that are given, by name."""
        both = {"min_sqnr": self.min_sqnr, "min_metric": self.min_metric}
        return {name: value for name, value in both.items() if value is not None}

    def check(self, spec: EthosUCompileSpec) -> None:
        """Raises if the arguments make no sense, before any long work."""
        if self.activation_bits not in _CONFIGS:
            raise ValueError(f"activation_bits is {self.activation_bits!r}, and must be 8 or 16")
        if self.quantizer is not None and self.activation_bits != 8:
            raise ValueError("give either a quantizer or activation_bits, not both")
        if self.metric is not None and not callable(self.metric):
            raise TypeError(
                "metric must be a function of (float outputs, program outputs), "
                f"not {type(self.metric).__name__}"
            )
        if self.min_metric is not None and self.metric is None:
            raise ValueError("min_metric is a floor for a metric: give that function too")
        for name, value in self.floors.items():
            if not (math.isfinite(value) and settings_of(spec).vela):
                unit = " of dB" if name == "min_sqnr" else ""
                raise ValueError(f"{name} needs a finite number{unit}, and an NPU as the target")


def _holding_out(
    samples: Iterable[Sample], held: list[Sample], stateful: bool, most: int = _MOST_HELD_OUT
) -> Iterator[Sample]:
    """Moves a quarter of the samples to ``held``, and returns the others.

    They are spread evenly, as data is often sorted. For a stateful model they are the last ones, as
    its calls depend on each other.
    """
    everything = list(samples)
    if len(everything) < 2:
        raise ValueError(
            "min_sqnr and min_metric measure on samples that are kept aside, so they need at "
            f"least 2 calibration samples, and there are {len(everything)}"
        )
    number = min(max(len(everything) // _HELD_OUT_EVERY, 1), most)
    step = 1 if stateful else len(everything) // number
    aside = range(len(everything) - 1 - (number - 1) * step, len(everything), step)
    held += [everything[index] for index in aside]
    return (sample for index, sample in enumerate(everything) if index not in aside)


def _holding_out_calls(
    samples: Iterable[Sample], held: list[Sample], stateful: bool, most: int
) -> Iterator[Sample]:
    """Is ``_holding_out`` for several methods, each of which must be called in both parts.

    With state, the part that is kept aside starts where the data calls its first method again.
    """
    calls = list(samples)
    names = list(map(methods.method_of, calls))
    if not stateful:
        by_method = ([x for x in calls if methods.method_of(x) == m] for m in dict.fromkeys(names))
        return itertools.chain(*[_holding_out(each, held, False, most) for each in by_method])
    first, last = (
        {name: i for i, name in order([*enumerate(names)])} for order in (reversed, iter)
    )
    places = range(max(first.values()) + 1, min(last.values()) + 1)
    starts = [i for i in places if names[i] == names[0] != names[i - 1] or len(first) == 1]
    if not starts:
        raise ValueError(
            "min_sqnr and min_metric measure on calls that are kept aside, so calibration must "
            f"start again with '{names[0]}' at least once, and then call every method again"
        )
    wanted = len(calls) - min(len(calls) // _HELD_OUT_EVERY, most)
    start = min(starts, key=lambda index: abs(index - wanted))
    held += calls[start:]
    return iter(calls[:start])


def _calibrate(
    source: Source | MethodSources, request: Request, spec: EthosUCompileSpec
) -> tuple[Quantized, Calibrated | None]:
    """Calibrates and converts a copy of the model, and keeps some samples to measure it on."""
    calibration, kept = request.calibration, list[Sample]()
    stays_float = settings_of(spec).target.profile is Profile.FP
    only_measures = source.is_quantized or stays_float
    if calibration is None and not source.example_calls and not only_measures:
        raise ValueError("the exported program holds no example inputs: give calibration data")
    samples: Iterable[Any] = source.example_calls
    data, caveats, total = "example", [], None
    if calibration is not None:
        samples, data = source.samples(calibration), "calibration"
        total = source.count(calibration)
    samples = source.checked(samples)
    spread: Spread | MethodSpread = Spread(source.keeps_state)
    if isinstance(source, MethodSources):
        spread = MethodSpread(source.methods, source.keeps_state(()))
    if only_measures:
        deque(spread.watch(itertools.islice(samples, _MOST_READ)), maxlen=0)
        module = canonical_module(source, spec.self_check) if stays_float else source.module()
        return Quantized(module, spread.samples, data), None
    if (first := next(samples, None)) is None:
        raise ValueError("the calibration data is empty")
    samples = itertools.chain([first], samples)
    if request.floors:
        samples = list(samples)
        stateful = len(samples) > 1 and source.keeps_state(samples[0])
        most = _MOST_HELD_OUT if request.min_metric is None else _MOST_HELD_OUT_FOR_METRIC
        hold_out = _holding_out_calls if isinstance(source, MethodSources) else _holding_out
        samples, data = hold_out(samples, kept, stateful, most), "held-out calibration"
        total = total and total - len(kept)
    else:
        samples, kept = spread.watch(samples), spread.samples
    if calibration is None:
        caveats.append(_UNCALIBRATED)
        warnings.warn(_UNCALIBRATED, AccuracyWarning, stacklevel=4)
    quantizer = request.quantizer
    quantizer = quantizer or EthosUQuantizer(spec).set_global(_CONFIGS[request.activation_bits]())
    with _progress.stage("Quantizing"):
        samples = _progress.track(samples, "Calibrating", total)
        # Weights stay in float beside their scales, as the algorithms and the report need both.
        keep = not request.plain_calibration
        if isinstance(source, MethodSources):
            calibrated = calibrate_methods(source.modules(), quantizer, samples, keep)
        else:
            calibrated = calibrate(source.module(), quantizer, samples, keep_segments=keep)
    return Quantized(calibrated.module, kept, data, caveats=caveats), calibrated


def _terms(model: Converted, request: Request, options: Options) -> recipe.Terms:
    """Returns what the default steps may do, given all that the user has asked for."""
    settings = settings_of(options.spec)
    will_search = bool(request.floors) or settings.flash_limit is not None
    hardware = None
    if (config := settings.vela) and request.quantizer is None:  # a user's types stay as they are
        is_tight = settings.sram_limit is not None or settings.optimize == "size"
        bandwidth = config.bytes_per_cycle(config.memory_of("const"))
        positions = 0 if settings.target.is_u55 else _U85_MIN_WIDE_POSITIONS
        hardware = Hardware(settings.target, bandwidth, positions, may_grow_sram=not is_tight)
    narrow: list[Node] = []
    if options.input_dtype.itemsize == 1:
        narrow += model.graph.find_nodes(op="placeholder")
    if options.output_dtype.itemsize == 1:
        narrow += model.graph.output_node().all_input_nodes
    for_speed = None if will_search or settings.optimize == "size" else settings.vela
    return recipe.Terms(
        settings.weight_bits,
        hardware,
        narrow,
        functools.partial(on_cpu, model.module, options),
        spend=not will_search,
        needs_fast_decoder=lambda x: for_speed is not None and needs_fast_decoder(for_speed, x),
        for_search=will_search,
    )


def _miss(model: Converted, floor: Floor, found: Outcome, options: Options) -> AccuracyError:
    """Returns the error for a floor that cannot be met."""
    before, best = found.accuracy_before, found.accuracy
    assert before is not None and best is not None
    if floor.meets_sqnr(best):
        text = f"min_metric of {floor.min_metric:g} cannot be met. The metric is "
        text += f"{before.metric:.6g} as it is, and {best.metric:.6g} at best"
    else:
        text = f"min_sqnr of {floor.min_sqnr:g} dB cannot be met. The worst output has "
        text += f"{before.sqnr_db:.1f} dB as it is, and {best.sqnr_db:.1f} dB at best"
    text += f", with any 16-bit layers that {options.spec.target} can run"
    weighted = (node for node in model.graph.nodes if has_weights(node))
    if found.coarsened:
        text += " and weights that fit flash_limit: try a larger limit"
    elif any(unquantized(x).op == "get_attr" for n in weighted for x in n.all_input_nodes):
        text += (
            ". What is left comes from the weights' bits, or from values beyond the calibrated "
            "ranges: try more calibration data, or quantization-aware training"
        )
    else:
        text += (
            ". What is left comes from 16-bit rounding and lookup tables, or from values beyond "
            "the calibrated ranges: try more calibration data"
        )
    return AccuracyError(text, best.sqnr_db, None if floor.min_metric is None else best.metric)


def _searched(
    source: Source | MethodSources,
    request: Request,
    options: Options,
    quantized: Quantized,
    model: Converted,
    improvement: recipe.Improvement,
) -> tuple[Quantized, AccuracyError | None]:
    """Edits the module to meet the floors and ``flash_limit``, and adds what that took."""
    settings, floor = settings_of(options.spec), None
    if request.floors:
        want = list(map(source.reference(), quantized.samples))
        floor = Floor(request.min_sqnr, request.metric, request.min_metric, quantized.samples, want)
        if request.min_sqnr is not None and not floor.real_outputs:
            raise ValueError("min_sqnr needs a model with a floating-point output: use min_metric")
    if settings.flash_limit is not None and improvement.coarsening is None:
        improvement.coarsening = Coarsening.without_data(model, settings.weight_bits)
    build = functools.partial(TrialProgram, options=options)
    found = search(model, improvement, build, floor, settings.flash_limit)
    if settings.flash_limit is not None and found.flash > settings.flash_limit:
        raise FlashLimitError.of(settings.flash_limit, found.flash, "with the coarsest weights")

    assert quantized.quantization is not None
    limits = ["flash_limit"] if settings.flash_limit else []
    asked = " and ".join([*request.floors, *limits])
    extents = {"16-bit tensors": found.layers and count(len(found.layers), "layer")}
    steps = [
        QuantizationStep(name, True, f"{extent}, for {asked}", None, None)
        for name, extent in (extents | {"coarser weights": found.coarsened}).items()
        if extent
    ]
    summary = replace(quantized.quantization, steps=quantized.quantization.steps + steps)
    quantized = replace(quantized, quantization=replace(summary, min_metric=request.min_metric))
    if floor is None:
        return quantized, None
    assert found.accuracy_before is not None and found.accuracy is not None
    if request.min_sqnr is not None:
        widening = Widening(
            request.min_sqnr,
            found.accuracy_before.sqnr_db,
            found.accuracy.sqnr_db,
            found.cycles_before,
            found.cycles_all_16_bit,
            [layer_name(origin.module, origin.operator) for origin in found.layers],
            found.candidates,
        )
        quantized = replace(quantized, widening=widening)
    return quantized, None if floor.is_met(found.accuracy) else _miss(model, floor, found, options)


def quantize_source(
    source: Source | MethodSources, request: Request, options: Options
) -> tuple[Quantized, AccuracyError | None]:
    """Returns the quantized model. If it misses a floor, it is the closest, and has an error."""
    if source.is_quantized and (
        request.quantizer or request.activation_bits != 8 or request.floors
    ):
        raise ValueError(
            "the model is quantized already, and quantizer, activation_bits, min_sqnr and "
            "min_metric need the float one"
        )
    if settings_of(options.spec).target.profile is Profile.FP:
        check_arguments(options, request.activation_bits, request.quantizer)
    quantized, calibrated = _calibrate(source, request, options.spec)
    quantized = replace(
        quantized, metric=request.metric, has_own_quantizer=request.quantizer is not None
    )
    if calibrated is None:
        return quantized, None
    model = Converted(calibrated.module, calibrated.observers)
    terms, improvement = _terms(model, request, options), recipe.Improvement()
    if not request.plain_calibration:
        improvement = recipe.improve(model, calibrated.segments, terms)
    steps = [QuantizationStep(**vars(step)) for step in improvement.steps]
    summary = Quantization(steps, improvement.held_out, improvement.skipped)
    quantized = replace(quantized, quantization=summary)
    missed = None
    if terms.for_search:
        quantized, missed = _searched(source, request, options, quantized, model, improvement)
    if model.is_large:
        del improvement  # which holds float weights too
        model.drop_float_weights()
    return quantized, missed
