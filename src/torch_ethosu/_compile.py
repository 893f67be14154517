"""The one call from a float model to a program, and what it returns."""

from __future__ import annotations

import os
from typing import Any, Literal

import torch
from torch.export import ExportedProgram

from torch_ethosu import _flow
from torch_ethosu._build import Build, Options, build
from torch_ethosu._execute import RealProgram
from torch_ethosu._source import Source
from torch_ethosu.backends.compile_spec import EthosUCompileSpec
from torch_ethosu.backends.files import write_atomically
from torch_ethosu.quantizer import config as configs
from torch_ethosu.quantizer.quantizer import EthosUQuantizer


class CompiledModel:
    def __init__(self, source: Source, built: Build) -> None:
        self.pte = built.pte
        self._source, self._built = source, built
        self._loaded: RealProgram | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.pte)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._loaded = self._loaded or RealProgram(self.pte)
        tensors = iter(self._loaded(self._source.signature.flatten(args, kwargs)))
        exported = self._source.exported
        results = exported.graph_signature.user_outputs
        leaves = [next(tensors) if isinstance(x, str) else x for x in results]
        return exported.call_spec.out_spec.unflatten(leaves)


def compile(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Any = None,
    target: str | EthosUCompileSpec = "ethos-u55-128",
    *,
    calibration: Any = None,
    activation_bits: Literal[8, 16] = 8,
    quantizer: EthosUQuantizer | None = None,
    keep_on_cpu: Any = (),
    input_dtype: torch.dtype = torch.float32,
    output_dtype: torch.dtype = torch.float32,
    channels_last: bool = False,
    **spec_options: Any,
) -> CompiledModel:
    spec = (
        target
        if isinstance(target, EthosUCompileSpec)
        else EthosUCompileSpec(target, **spec_options)
    )
    source = Source(model, example_inputs)
    config = (
        configs.get_symmetric_quantization_config()
        if activation_bits == 8
        else configs.get_symmetric_a16w8_quantization_config()
    )
    quantizer = quantizer or EthosUQuantizer(spec).set_global(config)
    samples = [source.example] if calibration is None else source.signature.samples(calibration)
    module = _flow.quantize(source.module(), quantizer, samples, fold_quantize=False)
    options = Options(
        spec,
        source.exported.range_constraints,
        keep_on_cpu,
        input_dtype,
        output_dtype,
        channels_last,
    )
    return CompiledModel(source, build(module, options))
