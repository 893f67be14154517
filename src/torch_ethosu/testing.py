"""Takes a module through the whole flow, executes the result, and asserts that it is right."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch_ethosu._support.dependencies

import numpy as np
import torch
from executorch.exir import ExecutorchProgramManager, to_edge_transform_and_lower

from torch_ethosu import runtime
from torch_ethosu._api.compile import compile
from torch_ethosu._api.model import build_of
from torch_ethosu._support.compat import tree_leaves, tree_map_only
from torch_ethosu._support.sqnr import sqnr_db, tensors_in
from torch_ethosu._support.warnings import FallbackWarning
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, settings_of
from torch_ethosu.backends.compiler import self_check
from torch_ethosu.backends.compiler.pipeline import Compiled
from torch_ethosu.backends.delegate.backend import delegates_in
from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner, for_portable_kernels
from torch_ethosu.passes.fx.cpu_kernels import cpu_operators_in
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.optimize.tosa_level import level_8k_violations
from torch_ethosu.quantizer import calibrate
from torch_ethosu.quantizer.config import QuantizationConfig, get_symmetric_quantization_config
from torch_ethosu.quantizer.quantizer import EthosUQuantizer

__all__ = ["Result", "check"]

Inputs = Sequence[Any]


@dataclass(frozen=True)
class Result:
    """What ``check`` built and measured.

    Attributes:
        outputs: the tensors that the program gave, for each call.
        sqnr_db: that of the worst output.
        expected: the tensors that the float module gave, in the same order as ``outputs``.
    """

    pte: bytes
    outputs: list[list[torch.Tensor]]
    sqnr_db: float
    delegates: int
    cpu_operators: list[str]
    cycles: int
    expected: list[list[torch.Tensor]] = field(default_factory=list)


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _compare_with_reference_model(compiled: Compiled) -> None:
    """Asserts that a delegate's command stream gives exactly what its TOSA gives.

    Plain TOSA has no stream, and runs on the reference model anyway. It must keep to level 8K.
    """
    if compiled.stream is None:
        violations = level_8k_violations(compiled.graph)
        _assert(not violations, f"a delegate exceeds level 8K: {'; '.join(violations)}")
        return
    inputs = self_check.seeded_inputs(compiled.graph)
    results = runtime.run_payload(compiled.payload, inputs)
    reference = tosa.run_reference(compiled.tosa, inputs)
    for index, (got, want) in enumerate(zip(results, reference, strict=True)):
        same = np.array_equal(got.ravel(), want.ravel())
        _assert(
            same, f"the emulator and the TOSA reference model differ in a delegate's output {index}"
        )


def _sqnr_of_each(want: list[list[torch.Tensor]], got: list[list[torch.Tensor]]) -> list[float]:
    """Returns the SQNR of each output over all calls, and asserts that shapes and types agree."""
    _assert(len(want[0]) == len(got[0]), f"{len(got[0])} outputs in place of {len(want[0])}")
    figures = []
    for index in range(len(want[0])):
        a = torch.stack([call[index] for call in want])
        b = torch.stack([call[index] for call in got])
        alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        _assert(alike, f"output {index} is {b.dtype} {b.shape[1:]}, not {a.dtype} {a.shape[1:]}")
        if a.is_floating_point():  # the float profile reproduces NaN and the infinities
            same = (a.isinf() & (a == b)) | (a.isnan() & b.isnan())
            a, b = a.masked_fill(same, 0), b.masked_fill(same, 0)
        figures.append(sqnr_db(a, b))
    return figures


@dataclass(frozen=True)
class _Lowered:
    """What either flow makes of a module."""

    program: ExecutorchProgramManager
    delegates: list[Compiled]
    cpu_operators: list[str]


def _lower_with_three_objects(
    module: torch.nn.Module,
    example: tuple[Any, ...],
    calibration: Sequence[Inputs],
    quantizer: EthosUQuantizer | None,
    partitioner: EthosUPartitioner,
    fold_quantize: bool,
) -> _Lowered:
    exported = torch.export.export(module, example)
    if quantizer:
        converted = calibrate.quantize(exported.module(), quantizer, calibration, fold_quantize)
        exported = torch.export.export(converted, example)
    edge = to_edge_transform_and_lower(exported, partitioner=[for_portable_kernels(partitioner)])
    program = edge.exported_program()
    delegates, cpu_operators = delegates_in(program), cpu_operators_in(program.graph)
    return _Lowered(edge.to_executorch(), delegates, cpu_operators)


def _lower_with_compile(
    module: torch.nn.Module,
    example: tuple[Any, ...],
    calibration: Sequence[Inputs],
    quantizer: EthosUQuantizer | None,
    spec: EthosUCompileSpec,
) -> _Lowered:
    samples = [tuple(call) for call in calibration]
    built = build_of(compile(module, example, spec, calibration=samples, quantizer=quantizer))
    return _Lowered(built.program, built.delegates, built.cpu_operators)


def _assert_accurate(
    expected: list[list[torch.Tensor]], figures: list[float], min_sqnr: float
) -> None:
    faults = []
    for index, (db, output) in enumerate(zip(figures, expected[0], strict=True)):
        if output.is_floating_point() and db < min_sqnr:
            faults.append(f"output {index} has {db:.1f} dB, and should have {min_sqnr}")
        elif not output.is_floating_point() and not db:
            faults.append(f"output {index} is not exact")
    _assert(not faults, "; ".join(faults))


def check(
    module: torch.nn.Module,
    inputs: Inputs,
    target: str | EthosUCompileSpec = "ethos-u55-128",
    *,
    config: QuantizationConfig | None = None,
    quantizer: EthosUQuantizer | None = None,
    partitioner: EthosUPartitioner | None = None,
    calibration: Sequence[Inputs] | None = None,
    evaluation: Sequence[Inputs] | None = None,
    fold_quantize: bool = True,
    delegates: int | None = 1,
    cpu_operators: Sequence[str] | None = (),
    min_sqnr: float | None = 25.0,
    reference_model: bool = True,
    on: Literal["emulator", "qemu", "fvp"] = "emulator",
    flow: Literal["three-object", "compile"] = "three-object",
) -> Result:
    """Quantizes, lowers and runs a copy of ``module``. Raises AssertionError if it falls short.

    Args:
        inputs: the example; also the calibration and evaluation data, unless those are given.
        target: for ``TOSA-1.0+FP``, the module is not quantized.
        config: for all operators, int8 by default. Pass a ``quantizer`` for anything finer.
        delegates, cpu_operators: what is expected, such as ``["aten.topk.default"]``, with
            quantize, dequantize and int64 casts left out. None accepts anything.
        min_sqnr: in dB, against float PyTorch. Integer and bool outputs must be exact.
            None asserts neither.
        reference_model: also compare each command stream with its TOSA on the reference model.
            For a TOSA target, assert that each delegate keeps to level 8K.
        on: what runs the program.
        flow: ``"three-object"`` uses the compile spec, quantizer and partitioner with ExecuTorch's
            own functions. ``"compile"`` calls ``torch_ethosu.compile``, which has no place for
            ``partitioner`` or ``fold_quantize``.
    """
    if flow not in ("three-object", "compile"):
        raise ValueError(f"flow is {flow!r}, and must be 'three-object' or 'compile'")
    if flow == "compile" and (partitioner is not None or not fold_quantize):
        raise ValueError("partitioner and fold_quantize need flow='three-object'")
    spec = target if isinstance(target, EthosUCompileSpec) else EthosUCompileSpec(target)
    if settings_of(spec).target.profile is Profile.INT:
        config = config or get_symmetric_quantization_config()
        quantizer = quantizer or EthosUQuantizer(spec).set_global(config)
    elif config or quantizer:
        raise ValueError(f"{spec.target} is not quantized: leave out config and quantizer")
    example = tuple(inputs)
    calibration = calibration or [inputs]
    evaluation = evaluation or calibration
    with torch.no_grad():
        # Copies, as a model may write to its buffers and to its inputs.
        model = copy.deepcopy(module)
        inputs_after = [copy.deepcopy(call) for call in evaluation]
        returned = [tensors_in(model(*call)) for call in inputs_after]
        expected, inputs_after = tree_map_only(
            torch.Tensor, torch.Tensor.cpu, (returned, inputs_after)
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            if flow == "compile":
                lowered = _lower_with_compile(module, example, calibration, quantizer, spec)
            else:
                partitioner = partitioner or EthosUPartitioner(spec)
                lowered = _lower_with_three_objects(
                    module, example, calibration, quantizer, partitioner, fold_quantize
                )
    reasons = "".join(f"\n{w.message}" for w in caught if issubclass(w.category, FallbackWarning))
    for each in caught:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    on_cpu, count = lowered.cpu_operators, len(lowered.delegates)
    as_expected = cpu_operators is None or sorted(on_cpu) == sorted(cpu_operators)
    _assert(as_expected, f"the CPU runs {on_cpu}, and should run {cpu_operators}{reasons}")
    _assert(delegates in (None, count), f"{count} delegates in place of {delegates}{reasons}")
    if reference_model:
        for compiled in lowered.delegates:
            _compare_with_reference_model(compiled)

    pte = lowered.program.buffer
    loaded = runtime.load(pte, on=on)
    outputs = [tensors_in(loaded(*tree_leaves(copy.deepcopy(call)))) for call in evaluation]
    # ExecuTorch returns the inputs that a model writes to, in front of its outputs.
    signature = lowered.program.exported_program().graph_signature
    written = list(map(signature.user_inputs.index, signature.user_inputs_to_mutate.values()))
    for call, results in zip(inputs_after, expected, strict=True):
        results[:0] = [tree_leaves(call)[position] for position in written]
    figures = _sqnr_of_each(expected, outputs)
    if min_sqnr is not None:
        _assert_accurate(expected, figures, min_sqnr)
    cycles = sum(compiled.stream.cycles for compiled in lowered.delegates if compiled.stream)
    return Result(pte, outputs, min(figures), count, on_cpu, cycles, expected)
