"""The one call from a float model to a program."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from torch_ethosu.backends.delegate.cortex_m import use_cortex_m_kernels
from torch_ethosu._api.chip_memory import build_for_chip
from torch_ethosu.quantizer import calibrate
from torch_ethosu._support import progress as _progress
from torch_ethosu.quantizer.algorithms import mixed_precision
from torch_ethosu.backends.delegate.build import Options
from torch_ethosu.backends.delegate.build import build
from torch_ethosu._api import input_names
from torch_ethosu._api.model import CompiledModel
from torch_ethosu._api import input_names
from torch_ethosu._api.model import Quantized
from torch_ethosu._api.samples import Sample
from torch_ethosu._api.spread import Spread, liveliest
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu._api.model import check_outputs
from torch_ethosu._api.trials import TrialProgram
from torch_ethosu._report.data import Widening
from torch_ethosu._report.words import layer_name
from torch_ethosu._support.warnings import without_torch_warnings
from torch_ethosu._api.source import Source
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, settings_of
from torch_ethosu._support.warnings import AccuracyWarning
from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner
from torch_ethosu.quantizer import config as configs
from torch_ethosu.quantizer.quantizer import EthosUQuantizer

_CONFIGS: dict[int, Callable[[], configs.QuantizationConfig]] = {
    8: configs.get_symmetric_quantization_config,
    16: configs.get_symmetric_a16w8_quantization_config,
}
_IO_TYPES = (torch.float32, torch.int8, torch.uint8, torch.int16)
#: How far the data is read for a model that needs no calibration.
_MOST_READ = 1024
_MOST_HELD_OUT, _HELD_OUT_EVERY = 32, 4
_UNCALIBRATED = (
    "there is no calibration data, so every range comes from the example inputs alone. Whatever "
    "lies beyond them is clipped: speed and memory are right, but accuracy on real data can "
    "be far worse than on the example. Calibrate on 20 or more typical inputs"
)


def _holding_out(samples: Iterable[Sample], held: list[Sample], stateful: bool) -> Iterator[Sample]:
    """Moves a quarter of the samples to ``held``, and returns the others.

    They are spread evenly, as data is often sorted. For a stateful model they are the last ones, as
    its calls depend on each other.
    """
    everything = list(samples)
    if len(everything) < 2:
        raise ValueError(
            "min_sqnr measures on samples that it keeps aside, so it needs at least 2 calibration "
            f"samples, and there are {len(everything)}"
        )
    count = min(max(len(everything) // _HELD_OUT_EVERY, 1), _MOST_HELD_OUT)
    step = 1 if stateful else len(everything) // count
    aside = range(len(everything) - 1 - (count - 1) * step, len(everything), step)
    held += [everything[index] for index in aside]
    return (sample for index, sample in enumerate(everything) if index not in aside)


def _quantize(
    source: Source, quantizer: EthosUQuantizer, calibration: Any, hold_out: bool
) -> Quantized:
    """Calibrates and converts a copy of the model, and keeps some samples to measure it on."""
    kept: list[Sample] = []
    if calibration is None and source.example is None and not source.is_quantized:
        raise ValueError("the exported program holds no example inputs: give calibration data")
    samples: Iterable[Sample] = [] if source.example is None else [source.example]
    data, caveats, total = "example", [], None
    if calibration is not None:
        samples, data = source.signature.samples(calibration), "calibration"
        total = source.signature.count(calibration)
    samples, spread = source.checked(samples), Spread(source.keeps_state)
    if source.is_quantized:  # so the samples are only for measuring
        deque(spread.watch(itertools.islice(samples, _MOST_READ)), maxlen=0)
        return Quantized(source.module(), spread.samples, data)
    if (first := next(samples, None)) is None:
        raise ValueError("the calibration data is empty")
    samples = itertools.chain([first], samples)
    if hold_out:
        samples = list(samples)
        stateful = len(samples) > 1 and source.keeps_state(samples[0])
        samples, data = _holding_out(samples, kept, stateful), "held-out calibration"
        total = total and total - len(kept)
    else:
        samples, kept = spread.watch(samples), spread.samples
    if calibration is None:
        caveats.append(_UNCALIBRATED)
        warnings.warn(_UNCALIBRATED, AccuracyWarning, stacklevel=3)
    with _progress.stage("Quantizing"):
        samples = _progress.track(samples, "Calibrating", total)
        # Weights stay in float beside their scales, as the report and min_sqnr need both.
        module = calibrate.quantize(source.module(), quantizer, samples, fold_quantize=False)
    return Quantized(module, kept, data, caveats=caveats)


def _widen(
    quantized: Quantized, options: Options, want: list[list[torch.Tensor]], min_sqnr: float
) -> Widening:
    """Widens layers of the module until it meets ``min_sqnr``, and returns what was done."""
    build_trial = functools.partial(TrialProgram, options=options)
    done = mixed_precision.widen(quantized.module, build_trial, quantized.samples, want, min_sqnr)
    return Widening(
        min_sqnr,
        done.sqnr_db_before,
        done.sqnr_db,
        done.cycles_before,
        done.cycles_all_16_bit,
        [layer_name(origin.module, origin.operator) for origin in done.layers],
        done.candidates,
    )


def compile(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Any = None,
    target: str | EthosUCompileSpec = "ethos-u55-128",
    *,
    calibration: Any = None,
    activation_bits: Literal[8, 16] = 8,
    min_sqnr: float | None = None,
    quantizer: EthosUQuantizer | None = None,
    keep_on_cpu: Any = (),
    input_dtype: torch.dtype = torch.float32,
    output_dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    cortex_m_kernels: bool = False,
    generate_etrecord: bool = False,
    progress: bool = False,
    **spec_options: Any,
) -> CompiledModel:
    """Quantizes a copy of the model and compiles it to an ExecuTorch program.

    Args:
        model: a module in eval mode, or an exported program. One that is quantized stays as it is.
        example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments.
        target: the name of an NPU or a chip, or a compile spec.
        calibration: typical inputs: a tensor, tuple or dict, or an iterable of them such as a
            DataLoader. Batches may have any size, or no batch axis. Labels are left out.
        activation_bits: 16 is the 16x8 mode.
        min_sqnr: in dB. Layers are widened to 16 bits until each real output of the executed
            program meets it, on a quarter of the calibration samples that is kept aside.
        quantizer: one of your own, for anything finer than ``activation_bits``.
        keep_on_cpu: as for ``EthosUPartitioner``.
        input_dtype, output_dtype: int8, uint8 or int16 make the program take or give quantized
            values.
        channels_last: four-dimensional inputs and outputs lie in memory as NHWC.
        cortex_m_kernels: quantize and dequantize with ExecuTorch's ``cortex_m`` kernels, which some
            firmware has in place of the ``quantized_decomposed`` ones.
        generate_etrecord: keep what ``CompiledModel.save_etrecord`` needs.
        progress: show progress bars on a terminal.
        spec_options: the other arguments of ``EthosUCompileSpec``, such as ``memory_mode``,
            ``config_ini``, ``optimize``, ``sram_limit``, ``weight_bits`` and ``self_check``.

    Raises:
        AccuracyError: ``min_sqnr`` cannot be met.
        SelfCheckError: a stage of the compiler gave a wrong result.
        SramLimitError: the program cannot be made to fit ``sram_limit``.
    """
    if isinstance(target, EthosUCompileSpec) and spec_options:
        raise TypeError(f"the target is a compile spec, so give {', '.join(spec_options)} to that")
    spec = (
        copy.copy(target)
        if isinstance(target, EthosUCompileSpec)
        else EthosUCompileSpec(target, **spec_options)
    )
    if activation_bits not in _CONFIGS:
        raise ValueError(f"activation_bits is {activation_bits!r}, and must be 8 or 16")
    if quantizer is not None and activation_bits != 8:
        raise ValueError("give either a quantizer or activation_bits, not both")
    for dtype in (input_dtype, output_dtype):
        if dtype not in _IO_TYPES:
            raise ValueError(f"inputs and outputs can be one of {_IO_TYPES}, not {dtype!r}")
    if min_sqnr is not None and not (math.isfinite(min_sqnr) and settings_of(spec).vela):
        raise ValueError("min_sqnr needs a finite number of dB, and an NPU as the target")
    if not isinstance(keep_on_cpu, str | Sized) and not callable(keep_on_cpu):
        keep_on_cpu = list(keep_on_cpu)
    EthosUPartitioner(spec, keep_on_cpu=keep_on_cpu)  # checks it before the long work

    with (
        TORCH_STATE,
        _progress.showing(progress),
        without_torch_warnings(),
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
    ):
        with _progress.stage("Exporting"):
            source = model if isinstance(model, Source) else Source(model, example_inputs)
        if source.is_quantized and (quantizer or activation_bits != 8 or min_sqnr is not None):
            raise ValueError(
                "the model is quantized already, and quantizer, activation_bits and min_sqnr "
                "need the float one"
            )
        quantizer = quantizer or EthosUQuantizer(spec).set_global(_CONFIGS[activation_bits]())
        quantized = _quantize(source, quantizer, calibration, min_sqnr is not None)
        options = Options(
            spec,
            source.exported.range_constraints,
            keep_on_cpu,
            input_dtype,
            output_dtype,
            bool(channels_last),
            generate_etrecord,
            input_names.as_constant_methods([each.name for each in source.signature.inputs]),
            sample=liveliest(quantized.samples),
        )
        if min_sqnr is not None:
            want = list(map(source.reference(), quantized.samples))
            done = _widen(quantized, options, want, min_sqnr)
            quantized = replace(quantized, widening=done)
        with _progress.stage(f"Compiling for {spec.target}"):
            built = build_for_chip(quantized.module, options)
        if cortex_m_kernels and (left := use_cortex_m_kernels(built.program)):
            caveat = f"cortex_m has no kernel for some calls, so it still needs {', '.join(left)}"
            quantized = replace(quantized, caveats=[*quantized.caveats, caveat])
        return CompiledModel(source, quantized, options, built)
