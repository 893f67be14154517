"""The calls from a float model to a program, or to its quantized form."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from torch_ethosu._api import input_names
from torch_ethosu._api.chip_memory import build_for_chip
from torch_ethosu._api.failure_dump import dumping_on_failure
from torch_ethosu._api.method_sources import MethodSources
from torch_ethosu._api.model import CompiledModel, Quantized, check_outputs
from torch_ethosu._api.quantization import Request, quantize_source
from torch_ethosu._api.source import Exported, Source
from torch_ethosu._api.spread import liveliest
from torch_ethosu._api.trials import flash_of
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.errors import AccuracyError, FlashLimitError
from torch_ethosu._support.garbage import collecting_rarely, release_memory
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu._support.warnings import without_torch_warnings
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, settings_of, with_settings
from torch_ethosu.backends.compiler.sram_search import SramLimitError
from torch_ethosu.backends.delegate.build import MethodOptions, Options, exported_methods
from torch_ethosu.backends.delegate.cortex_m import use_cortex_m_kernels
from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner
from torch_ethosu.passes.fx.methods import method_of
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.quantizer.algorithms.goal import Metric
from torch_ethosu.quantizer.quantizer import EthosUQuantizer

_LARGE_PROGRAM_BYTES = 32 << 20
_IO_TYPES = (torch.float32, torch.int8, torch.uint8, torch.int16)
_Source = Source | MethodSources


def _options(
    target: str | EthosUCompileSpec, spec_options: dict[str, Any], keep_on_cpu: Any
) -> Options:
    """Checks the arguments that name the target, and returns the options for it."""
    if isinstance(target, EthosUCompileSpec) and spec_options:
        raise TypeError(f"the target is a compile spec, so give {', '.join(spec_options)} to that")
    spec = (
        copy.copy(target)
        if isinstance(target, EthosUCompileSpec)
        else EthosUCompileSpec(target, **spec_options)
    )
    if not isinstance(keep_on_cpu, str | Sized) and not callable(keep_on_cpu):
        keep_on_cpu = list(keep_on_cpu)
    EthosUPartitioner(spec, keep_on_cpu=keep_on_cpu)  # checks it before the long work
    return Options(spec, {}, keep_on_cpu)


def _source(model: Any, example_inputs: Any, methods: Any) -> _Source:
    """Exports the model, or each of its methods."""
    if isinstance(model, Source | MethodSources):
        return model
    if methods is None and not isinstance(model, Mapping):
        return Source(model, example_inputs)
    if example_inputs is not None:
        raise TypeError("each method has its own example inputs, so leave example_inputs out")
    return MethodSources(model, methods)


def _options_of(method: Exported) -> MethodOptions:
    names = [each.name for each in method.signature.inputs]
    return MethodOptions(method.exported.range_constraints, input_names.as_constant_methods(names))


def _build(
    source: _Source, quantized: Quantized, options: Options, cortex_m: bool
) -> CompiledModel:
    def sample_of(name: str | None) -> Any:
        return liveliest([each for each in quantized.samples if method_of(each) == name])

    methods = {name: replace(own, sample=sample_of(name)) for name, own in options.methods.items()}
    options = replace(options, sample=sample_of(None), methods=methods)
    with _progress.stage(f"Compiling for {options.spec.target}"):
        built = build_for_chip(quantized.module, options)
    if flash_of(built) > _LARGE_PROGRAM_BYTES:
        release_memory()
    if (limit := settings_of(options.spec).flash_limit) and flash_of(built) > limit:
        raise FlashLimitError.of(limit, flash_of(built), "in all delegates, as they are quantized")
    if cortex_m and (left := use_cortex_m_kernels(built.program)):
        caveat = f"cortex_m has no kernel for some calls, so it still needs {', '.join(left)}"
        quantized = replace(quantized, caveats=[*quantized.caveats, caveat])
    return CompiledModel(source, quantized, options, built)


def _with_program(
    error: AccuracyError, source: _Source, quantized: Quantized, options: Options, cortex_m: bool
) -> AccuracyError:
    """Gives the error the closest program, even if that needs more SRAM than the limit."""
    quantized = replace(quantized, caveats=[*quantized.caveats, str(error)])
    try:
        error.compiled = _build(source, quantized, options, cortex_m)
    except SramLimitError as too_large:
        quantized = replace(quantized, caveats=[*quantized.caveats, str(too_large)])
        unlimited = with_settings(options.spec, sram_limit=None, max_scratch_size=None)
        options = replace(options, spec=unlimited)
        error.compiled = _build(source, quantized, options, cortex_m)
    error.pte = error.compiled.pte
    return error


@contextlib.contextmanager
def _quantized(
    model: Any,
    example_inputs: Any,
    methods: Any,
    request: Request,
    options: Options,
    progress: bool,
    cortex_m: bool = False,
) -> Iterator[tuple[_Source, Quantized, Options]]:
    """Exports and quantizes the model. The caller's PyTorch state is safe within this context."""
    request.check(options.spec)
    with (
        TORCH_STATE,
        collecting_rarely(),
        _progress.showing(progress),
        without_torch_warnings(),
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
        dumping_on_failure(options.spec.path_for_intermediates) as graphs,
    ):
        with _progress.stage("Exporting"):
            source = _source(model, example_inputs, methods)
        if isinstance(source, MethodSources):
            own = {name: _options_of(method) for name, method in source.methods.items()}
            options = replace(options, methods=own)
            graphs |= {f"exported_{k}": each.exported.graph for k, each in source.methods.items()}
        else:
            graphs["exported"] = source.exported.graph
            options = replace(options, **vars(_options_of(source)))
        quantized, missed = quantize_source(source, request, options)
        graphs["quantized"] = quantized.module.graph
        if missed:
            raise _with_program(missed, source, quantized, options, cortex_m)
        yield source, quantized, options


def compile(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    example_inputs: Any = None,
    target: str | EthosUCompileSpec = "ethos-u55-128",
    *,
    methods: Mapping[str, Any] | None = None,
    calibration: Any = None,
    activation_bits: Literal[8, 16] = 8,
    plain_calibration: bool = False,
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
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
            A dict of exported programs is that many methods.
        example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments.
        target: the name of an NPU, a chip or a TOSA profile, or a compile spec. For
            ``TOSA-1.0+FP`` nothing is quantized, and ``calibration`` only measures the program.
        methods: in place of ``example_inputs``, those of each of several methods, by name. A name
            calls the model's method or submodule of that name, or else ``forward``. The methods
            share state, and the quantization of their weights. See docs/methods.md.
        calibration: typical inputs: a tensor, tuple or dict, or an iterable of them such as a
            DataLoader. Batches may have any size, or no batch axis. Labels are left out. For
            several methods, it is a sequence of ``(name, inputs)`` in the order of the calls.
        activation_bits: 16 is the 16x8 mode.
        plain_calibration: only take each tensor's range and round to nearest, which is quicker. By
            default, the steps in docs/quantization.md follow, each if it helps on held-out samples.
        min_sqnr: in dB, for each real output of the executed program, on a quarter of the
            calibration samples that is kept aside. Layers get 16 bits until it is met, and
            accuracy above it is spent on smaller weights, which are quicker to read.
        metric: your own measure, for the report: ``metric(float_outputs, program_outputs)`` returns
            a number, and higher is better. Each argument has a list of output tensors per sample.
        min_metric: a floor for the metric, which works as ``min_sqnr`` does.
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
            ``config_ini``, ``optimize``, ``sram_limit``, ``flash_limit`` and ``weight_bits``.

    Raises:
        AccuracyError: ``min_sqnr`` or ``min_metric`` cannot be met. It holds the closest program.
        FlashLimitError: the program cannot be made to fit ``flash_limit``.
        SelfCheckError: a stage of the compiler gave a wrong result.
        SramLimitError: the program cannot be made to fit ``sram_limit``.
    """
    for dtype in (input_dtype, output_dtype):
        if dtype not in _IO_TYPES:
            raise ValueError(f"inputs and outputs can be one of {_IO_TYPES}, not {dtype!r}")
    request = Request(
        calibration, activation_bits, quantizer, plain_calibration, min_sqnr, metric, min_metric
    )
    options = replace(
        _options(target, spec_options, keep_on_cpu),
        input_dtype=input_dtype,
        output_dtype=output_dtype,
        channels_last=bool(channels_last),
        etrecord=generate_etrecord,
    )
    with _quantized(
        model, example_inputs, methods, request, options, progress, cortex_m_kernels
    ) as done:
        compiled = _build(*done, cortex_m_kernels)
        check_outputs(compiled)
        return compiled


def quantize(
    model: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    example_inputs: Any = None,
    target: str | EthosUCompileSpec = "ethos-u55-128",
    *,
    methods: Mapping[str, Any] | None = None,
    calibration: Any = None,
    activation_bits: Literal[8, 16] = 8,
    plain_calibration: bool = False,
    min_sqnr: float | None = None,
    metric: Metric | None = None,
    min_metric: float | None = None,
    quantizer: EthosUQuantizer | None = None,
    keep_on_cpu: Any = (),
    progress: bool = False,
    **spec_options: Any,
) -> Any:
    """Returns the quantized program that ``compile`` would lower, for ExecuTorch's own flow.

    The arguments and errors are those of ``compile``. The program takes the model's tensors as
    positional arguments, and returns a flat tuple. For several methods, it returns a dict of them.
    """
    request = Request(
        calibration, activation_bits, quantizer, plain_calibration, min_sqnr, metric, min_metric
    )
    options = _options(target, spec_options, keep_on_cpu)
    if settings_of(options.spec).target.profile is Profile.FP:
        raise ValueError(f"{options.spec.target} is not quantized: lower the float model as it is")
    with _quantized(model, example_inputs, methods, request, options, progress) as done:
        _, quantized, options = done
        programs = exported_methods(quantized.module, options)
        return programs if options.methods else programs["forward"]
