"""What ``compile`` returns: a program to save, to call, and to ask for its report."""

from __future__ import annotations

import io
import itertools
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from torch_ethosu._report import fit
from torch_ethosu.backends.compile_spec import chip_of
from torch_ethosu._api.accuracy import by_layer as accuracy_by_layer, output_accuracy
from torch_ethosu._support.sqnr import Comparison
from torch_ethosu.quantizer import calibrate
from torch_ethosu._support import progress as _progress
from torch_ethosu import runtime
from torch_ethosu.backends.delegate.build import Build
from torch_ethosu.backends.delegate.build import Options
from torch_ethosu._api.execute import RealProgram
from torch_ethosu._api.samples import Sample
from torch_ethosu._support.warnings import without_torch_warnings
from torch_ethosu.backends.compile_spec import settings_of
from torch_ethosu._api.source import Source
from torch_ethosu._support.files import write_atomically
from torch_ethosu.passes.fx.state import written_inputs
from torch_ethosu._support.warnings import AccuracyWarning
from torch_ethosu._report import costs
from torch_ethosu._report import words
from torch_ethosu._report.data import Accuracy
from torch_ethosu._report.data import Memory
from torch_ethosu._report.data import Report
from torch_ethosu._report.data import System
from torch_ethosu._report.data import Widening
from torch_ethosu.backends.compiler.self_check import SelfCheckError
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.runtime.codegen import LibrarySizes, save_library
from torch_ethosu.runtime.summary import summarize

_SAMPLES_FOR_LAYERS = 8
_MOST_BLAMED, _LEAST_BLAME = 3, 0.05


@dataclass(frozen=True)
class Quantized:
    """The converted module, and what is known of how it came about."""

    module: GraphModule
    #: A few samples to measure it on, and the report's name for them.
    samples: Sequence[Sample]
    data: str
    widening: Widening | None = None
    caveats: Sequence[str] = ()


def _complaint(index: int, accuracy: Accuracy, blamed: bool) -> str:
    """Returns the warning for a poor output, with the noisiest layers if ``blamed``."""
    text = f"output {index} is poor: {words.accuracy(accuracy.outputs[index])}."
    layers = sorted(accuracy.layers or (), key=lambda layer: -layer.noise_share)[:_MOST_BLAMED]
    named = [
        f"{words.module_name(each.module)} ({words.operator_name(each.operator)}, "
        f"{each.noise_share:.0%})"
        for rank, each in enumerate(layers)
        if each.noise_share > (_LEAST_BLAME if rank else 0)
    ]
    if blamed and named:
        text += f" The largest shares of its noise come from {', '.join(named)}."
    real = accuracy.outputs[index].sqnr_db is not None
    remedy = "min_sqnr (--min-sqnr)" if real else "16-bit activations"
    return f"{text} Try {remedy}, or more calibration data."


class CompiledModel:
    """Made by :func:`torch_ethosu.compile`.

    Attributes:
        pte: the bytes of the ExecuTorch program.
    """

    def __init__(self, source: Source, quantized: Quantized, options: Options, built: Build):
        self.pte = built.pte
        self._source, self._quantized = source, quantized
        self._options, self._built = options, built
        self._written_inputs = written_inputs(quantized.module)
        self._loaded: RealProgram | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the ``.pte``. A failure or an interrupt leaves an earlier file as it was."""
        write_atomically(path, self.pte)

    def save_library(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        self_test: bool | Sequence[Any] = True,
    ) -> LibrarySizes:
        """Writes the program as a C library. See :func:`torch_ethosu.save_library`."""
        return save_library(self.pte, folder, name, self_test=self_test)

    def save_etrecord(self, path: str | os.PathLike[str]) -> None:
        """Writes the ETRecord for ExecuTorch's Inspector. Each delegate is one operator in it."""
        write_atomically(path, etrecord_of(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs on the emulator, with the model's own arguments and results.

        Real values are quantized and dequantized where the program's own types are quantized.
        Buffers that the model writes keep their values from call to call.
        """
        self._loaded = self._loaded or RealProgram(self.pte)
        exported, arguments = self._source.exported, self._source.signature.flatten(args, kwargs)
        results = self._loaded(arguments)
        own = sum(isinstance(result, str) for result in exported.graph_signature.user_outputs)
        for index, value in zip(self._written_inputs, results, strict=False):
            torch.as_tensor(arguments[index]).detach().copy_(value)
        tensors = iter(results[len(results) - own :])
        leaves = [
            next(tensors) if isinstance(result, str) else result
            for result in exported.graph_signature.user_outputs
        ]
        return exported.call_spec.out_spec.unflatten(leaves)

    def reset(self) -> None:
        """Puts a stateful model's buffers back to their initial values."""
        if self._loaded:
            self._loaded.program.reset()

    def __repr__(self) -> str:
        return f"<CompiledModel for {self._options.spec.target}, {words.size(len(self.pte))}>"

    def _measure(self, data: Any, by_layer: bool, notes: list[str]) -> Accuracy | None:
        """Compares the program with the float model, and adds a note for each poor output."""
        kept = self._quantized
        samples = kept.samples if data is None else self._source.signature.samples(data)
        program, reference = RealProgram(self.pte), self._source.reference()
        outputs = [Comparison() for _ in program.summary.outputs]
        first: list[Sample] = []
        count = 0
        for sample in _progress.track(samples, "Measuring accuracy"):
            for output, want, got in zip(outputs, reference(sample), program(sample), strict=True):
                output.add(want, got)
            count += 1
            if len(first) < _SAMPLES_FOR_LAYERS:
                first.append(sample)
        if not first:
            if data is not None:
                raise ValueError("the evaluation data is empty")
            return None
        results = [output_accuracy(output) for output in outputs]
        real = [index for index, output in enumerate(outputs) if output.is_real]
        worst = min(real, key=lambda index: outputs[index].sqnr_db, default=0)
        layers = None
        if outputs and (by_layer or (real and results[worst].is_poor)):
            try:
                layers = accuracy_by_layer(kept.module, self._options, first, worst)
            except (VelaError, SelfCheckError) as error:
                cause = str(error).partition("\n")[0]
                notes.append(f"no accuracy by layer, as the program that shows it failed: {cause}")
        name = kept.data if data is None else "evaluation"
        accuracy = Accuracy(name, count, results, layers)
        for index in (index for index, result in enumerate(results) if result.is_poor):
            notes.append(_complaint(index, accuracy, index == worst))
            warnings.warn(notes[-1], AccuracyWarning, stacklevel=3)
        return accuracy

    def report(
        self, data: Any = None, *, accuracy: Literal["none", "outputs", "layers"] = "outputs"
    ) -> Report:
        """Returns the program's memory, speed and accuracy, and what runs on the CPU and why.

        Args:
            data: what to measure accuracy on, in any form that calibration takes. By default a
                few of the calibration samples.
            accuracy: ``"outputs"`` runs the program on the emulator. ``"layers"`` compiles and runs
                a second one that shows each layer, as a poor output does anyway.
        """
        if accuracy not in ("none", "outputs", "layers"):
            raise ValueError(f"accuracy is {accuracy!r}, and must be 'none', 'outputs' or 'layers'")
        built, summary = self._built, summarize(self.pte)
        config = settings_of(self._options.spec).vela
        notes = [
            *self._quantized.caveats,
            *dict.fromkeys(f"{o}: {text}" for o, text in built.notes),
        ]
        for origin in dict.fromkeys(built.unloadable):
            notes.append(f"the program cannot be loaded: ExecuTorch has no CPU kernel for {origin}")
        for origin in dict.fromkeys(built.host_only):
            notes.append(f"it runs on the host only: there is no Cortex-M kernel for {origin}")
        measured = None
        if accuracy != "none" and config and not built.unloadable:
            try:
                measured = self._measure(data, accuracy == "layers", notes)
            except (runtime.EmulatorUnavailable, runtime.ExecutionError) as error:
                notes.append(f"accuracy is not measured, as the program does not run here: {error}")

        memory = fit.memory_of(summary, config, built.state_size)
        chip = chip_of(self._options.spec)
        totals = fit.totals(summary, memory, config, chip) if config else []
        notes += fit.warnings_for(totals, chip) if chip else []
        named = zip(summary.inputs, self._source.signature.inputs, strict=True)
        system = None
        if config:
            places = config.memory_of("arena"), config.memory_of("const")
            system = System(config.system_config, config.memory_mode, config.clock_hz, *places, config.overstates_bandwidth)
        return Report(
            target=self._options.spec.target,
            system=system,
            inputs=[replace(port, name=each.name) for port, each in named],
            outputs=summary.outputs,
            delegates=len(built.delegates),
            cycles=built.cycles,
            milliseconds=1000 * built.cycles / system.clock_hz if system else 0.0,
            memory=memory,
            modules=costs.by_module(built.delegates, system.clock_hz) if system else [],
            fallbacks=costs.fallbacks(built.fallbacks),
            accuracy=measured,
            widening=self._quantized.widening,
            warnings=notes,
            chip=chip.name if chip else None,
            fits=fit.verdict(totals),
            totals=totals,
            library_totals=fit.library_totals(self.pte, config, chip) if config else [],
            cpu_steps=summary.cpu_steps,
        )


def etrecord_of(model: CompiledModel) -> bytes:
    """Returns the bytes of a compiled model's ETRecord."""
    if not model._options.etrecord:
        raise ValueError("there is no ETRecord: compile with generate_etrecord=True")
    with without_torch_warnings():
        model._built.program.get_etrecord().save(archive := io.BytesIO())
    return archive.getvalue()


def build_of(model: CompiledModel) -> Build:
    """Returns a compiled model's delegates, and what was decided on the way to them."""
    return model._built
