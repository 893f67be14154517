"""Takes a module through the whole flow, executes the result, and asserts that it is right."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_backend_modules

from torch_ethosu import runtime
from torch_ethosu._support.compat import tree_leaves
from torch_ethosu._support.sqnr import sqnr_db, tensors_in
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compile_spec import EthosUCompileSpec
from torch_ethosu.backends.compiler import self_check
from torch_ethosu.backends.compiler.pipeline import Compiled
from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner, FallbackWarning
from torch_ethosu.passes.fx import nodes
from torch_ethosu.quantizer import calibrate
from torch_ethosu.quantizer.config import QuantizationConfig, get_symmetric_quantization_config
from torch_ethosu.quantizer.quantizer import EthosUQuantizer

__all__ = ["Result", "check"]

Inputs = Sequence[Any]


@dataclass(frozen=True)
class Result:
    """``outputs`` holds the tensors of each call, and ``sqnr_db`` is that of the worst output."""

    pte: bytes
    outputs: list[list[torch.Tensor]]
    sqnr_db: float
    delegates: int
    cpu_operators: list[str]
    cycles: int


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _compare_with_reference_model(compiled: Compiled) -> None:
    inputs = self_check.seeded_inputs(compiled.graph)
    results = runtime.run_payload(compiled.payload, inputs)
    for index, pair in enumerate(
        zip(results, tosa.run_reference(compiled.tosa, inputs), strict=True)
    ):
        same = np.array_equal(pair[0].ravel(), pair[1].ravel())
        _assert(
            same, f"the emulator and the TOSA reference model differ in a delegate's output {index}"
        )


def _sqnr_of_each(want: list[list[torch.Tensor]], got: list[list[torch.Tensor]]) -> list[float]:
    _assert(len(want[0]) == len(got[0]), f"{len(got[0])} outputs in place of {len(want[0])}")
    figures = []
    for index, calls in enumerate(
        zip(zip(*want, strict=True), zip(*got, strict=True), strict=True)
    ):
        a, b = map(torch.stack, calls)
        alike = (a.shape, a.dtype) == (b.shape, b.dtype)
        _assert(alike, f"output {index} is {b.dtype} {b.shape[1:]}, not {a.dtype} {a.shape[1:]}")
        figures.append(sqnr_db(a, b))
    return figures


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
) -> Result:
    """Quantizes, lowers and runs a copy of ``module``. Raises AssertionError if it falls short.

    Args:
        inputs: the example; also the calibration and evaluation data, unless those are given.
        config: for all operators, int8 by default. Pass a ``quantizer`` for anything finer.
        delegates, cpu_operators: what is expected, such as ``["aten.topk.default"]``, with
            quantize, dequantize and int64 casts left out. None accepts anything.
        min_sqnr: in dB, against float PyTorch. Integer and bool outputs must be exact.
            None asserts neither.
        reference_model: also compare each command stream with its TOSA on the reference model.
    """
    spec = target if isinstance(target, EthosUCompileSpec) else EthosUCompileSpec(target)
    quantizer = quantizer or EthosUQuantizer(spec).set_global(
        config or get_symmetric_quantization_config()
    )
    example, calibration = tuple(inputs), calibration or [inputs]
    evaluation, model = evaluation or calibration, copy.deepcopy(module)
    with torch.no_grad():
        written = [copy.deepcopy(call) for call in evaluation]
        want = [tensors_in(model(*call)) for call in written]
        exported = torch.export.export(module, example)
        converted = calibrate.quantize(exported.module(), quantizer, calibration, fold_quantize)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            edge = to_edge_transform_and_lower(
                torch.export.export(converted, example),
                partitioner=[partitioner or EthosUPartitioner(spec)],
            )
    reasons = "".join(f"\n{each.message}" for each in caught if each.category is FallbackWarning)
    for each in caught:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)

    program = edge.exported_program()
    lowered = [
        m.meta.get("_delegate_info_meta") for m in get_lowered_backend_modules(program.graph_module)
    ]
    ours = [compiled for compiled in lowered if isinstance(compiled, Compiled)]
    operators = [nodes.operator_of(n) for n in program.graph.nodes if not nodes.is_conversion(n)]
    left = [str(op) for op in operators if isinstance(op, torch._ops.OpOverload)]
    as_expected = cpu_operators is None or sorted(left) == sorted(cpu_operators)
    _assert(as_expected, f"the CPU runs {left}, and should run {cpu_operators}{reasons}")
    _assert(
        delegates in (None, len(ours)), f"{len(ours)} delegates in place of {delegates}{reasons}"
    )
    for compiled in ours if reference_model else ():
        _compare_with_reference_model(compiled)

    pte = edge.to_executorch().buffer
    loaded = runtime.load(pte, on=on)
    got = [tensors_in(loaded(*tree_leaves(copy.deepcopy(call)))) for call in evaluation]
    # ExecuTorch returns the inputs that a model writes to, in front of its outputs.
    signature = program.graph_signature
    places = list(map(signature.user_inputs.index, signature.user_inputs_to_mutate.values()))
    for call, results in zip(written, want, strict=True):
        results[:0] = [tree_leaves(call)[place] for place in places]
    figures = _sqnr_of_each(want, got)
    faults = [
        f"output {index} has {db:.1f} dB, and should have {min_sqnr}"
        if output.is_floating_point()
        else f"output {index} is not exact"
        for index, (db, output) in enumerate(zip(figures, want[0], strict=True))
        if min_sqnr is not None and (db < min_sqnr if output.is_floating_point() else not db)
    ]
    _assert(not faults, "; ".join(faults))
    cycles = sum(compiled.stream.cycles for compiled in ours if compiled.stream)
    return Result(pte, got, min(figures), len(ours), left, cycles)
