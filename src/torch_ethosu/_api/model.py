"""What ``compile`` returns: a program to save, to call, and to ask for its report."""

from __future__ import annotations

import functools
import io
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.fx import GraphModule

from torch_ethosu import runtime
from torch_ethosu._api import reporting
from torch_ethosu._api.accuracy import by_layer as accuracy_by_layer
from torch_ethosu._api.bundle import bundle_samples
from torch_ethosu._api.execute import RealMethods
from torch_ethosu._api.findings import Measurement, Model, Remedies, measure
from torch_ethosu._api.kernel_errors import raise_if_a_kernel_failed
from torch_ethosu._api.method_sources import MethodSources
from torch_ethosu._api.metrics import MetricRecorder
from torch_ethosu._api.samples import Listed, Sample
from torch_ethosu._api.source import Exported, Source
from torch_ethosu._api.spread import affordable
from torch_ethosu._report import words
from torch_ethosu._report.data import Accuracy, LayerAccuracy, Quantization, Report, Widening
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.errors import SelfCheckError
from torch_ethosu._support.files import write_atomically
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu._support.warnings import AccuracyWarning, without_torch_warnings
from torch_ethosu.backends.compile_spec import settings_of
from torch_ethosu.backends.delegate.build import Build, Options
from torch_ethosu.backends.vela.run import VelaError
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.methods import written_inputs
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.quantizer.algorithms import sensitivity
from torch_ethosu.quantizer.algorithms.goal import Metric
from torch_ethosu.runtime.codegen import LibrarySizes, SelfTestInputs, save_library
from torch_ethosu.runtime.summary import combined, summarize


@dataclass(frozen=True)
class Quantized:
    """The converted module, and what is known of how it came about."""

    module: GraphModule
    #: A few samples to measure it on, and the report's name for them.
    samples: Sequence[Sample]
    data: str
    widening: Widening | None = None
    caveats: Sequence[str] = ()
    quantization: Quantization | None = None
    metric: Metric | None = None
    has_own_quantizer: bool = False


class CompiledModel:
    """Made by :func:`torch_ethosu.compile`.

    Attributes:
        pte: the bytes of the ExecuTorch program.
    """

    def __init__(
        self, source: Source | MethodSources, quantized: Quantized, options: Options, built: Build
    ):
        self.pte = built.pte
        self._source, self._quantized = source, quantized
        self._options, self._built = options, built
        self._exported: Mapping[str, Exported] = (
            source.methods if isinstance(source, MethodSources) else {"forward": source}
        )
        self._written_inputs = {
            name: written_inputs(quantized.module, name) for name in self._exported
        }
        self._loaded: RealMethods | None = None
        self._on_kept_samples: dict[str | None, Measurement] | None = None
        #: What ``compile`` found wrong with the outputs.
        self._findings: list[str] = []

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the ``.pte``. A failure or an interrupt leaves an earlier file as it was.

        For a name that ends in ``.bpte``, this is ``save_bundle``.
        """
        is_bundle = os.fsdecode(path).lower().endswith(".bpte")
        write_atomically(path, bundle_of(self) if is_bundle else self.pte)

    def save_bundle(self, path: str | os.PathLike[str], data: Any = None) -> None:
        """Writes a BundleIO ``.bpte``, with which ExecuTorch's runner checks a board.

        It holds the program, test inputs, and the outputs that the emulator gives for them.

        Args:
            path: the file to write.
            data: the test inputs, in any form that calibration takes. Each call is a test case. By
                default there is one case for each method, from the calibration data.
        """
        write_atomically(path, bundle_of(self, data))

    def save_library(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        self_test: SelfTestInputs = True,
    ) -> LibrarySizes:
        """Writes the program as a C library. See :func:`torch_ethosu.save_library`."""
        return save_library(self.pte, folder, name, self_test=self_test)

    def save_etrecord(self, path: str | os.PathLike[str]) -> None:
        """Writes the ETRecord for ExecuTorch's Inspector. Each delegate is one operator in it."""
        write_atomically(path, etrecord_of(self))

    @property
    def methods(self) -> Mapping[str, Callable[..., Any]]:
        """Each method by its name, to call as the model is called. They share their state."""
        return {name: functools.partial(self._call, name) for name in self._exported}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Runs on the emulator, with the model's own arguments and results.

        Real values are quantized and dequantized where the program's own types are quantized.
        Buffers that the model writes keep their values from call to call.
        """
        if "forward" not in self._exported:
            raise TypeError(f"call one of the methods {[*self._exported]}, as in .methods[name](x)")
        return self._call("forward", *args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self._loaded = self._loaded or RealMethods(self.pte)
        exported = self._exported[name].exported
        arguments = self._exported[name].signature.flatten_call(args, kwargs)
        results = self._loaded.methods[name](arguments)
        own = sum(isinstance(result, str) for result in exported.graph_signature.user_outputs)
        for index, value in zip(self._written_inputs[name], results, strict=False):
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
            self._loaded.reset()

    def __repr__(self) -> str:
        return f"<CompiledModel for {self._options.spec.target}, {words.size(len(self.pte))}>"

    @property
    def _can_run(self) -> bool:
        return not self._built.unloadable

    def _compare(
        self, data: Any, recorder: MetricRecorder | None = None
    ) -> dict[str | None, Measurement]:
        """Runs the program and the caller's module on the data, or else on the kept samples."""
        if data is None and self._on_kept_samples and not recorder:
            return self._on_kept_samples
        samples = self._quantized.samples if data is None else self._source.samples(data)
        samples = _progress.track(samples, "Measuring accuracy")
        with TORCH_STATE, torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            reference: Callable[[], Model] = self._source.reference
            program: Model = RealMethods(self.pte)
            if recorder:
                reference, program = recorder.watching(reference, program)
            measurement = measure(reference, program, samples)
        if data is None:
            self._on_kept_samples = measurement
        return measurement

    def _remedies(self, on_other_data: bool) -> Remedies:
        kept, can_requantize = self._quantized, not self._source.is_quantized
        types = {nodes.arguments(q)[-1] for q in sensitivity.activations(kept.module)}
        return Remedies(
            is_quantized=bool(types),
            has_8_bit_activations=bool(types & {torch.int8, torch.uint8}),
            can_use_min_sqnr=can_requantize and not (kept.widening or kept.has_own_quantizer),
            needs_calibration=on_other_data or kept.data != "calibration",
        )

    def _layers(
        self, name: str | None, found: Measurement, notes: list[str]
    ) -> list[LayerAccuracy] | None:
        """Returns one method's accuracy by layer, or adds a note of why there is none."""
        module, worst = self._quantized.module, found.worst or 0
        if settings_of(self._options.spec).target.profile is Profile.FP:
            return None  # the layers are measured by their quantization noise
        try:
            with TORCH_STATE:
                return accuracy_by_layer(module, self._options, found.first, worst, name)
        except (VelaError, SelfCheckError) as error:
            cause = str(error).partition("\n")[0]
            notes.append(f"no accuracy by layer, as the program that shows it failed: {cause}")
            return None

    def _measure(
        self, data: Any, by_layer: bool, metric: Metric | None, notes: list[str]
    ) -> dict[str | None, Accuracy]:
        """Compares the program with the caller's module, and adds a note for each poor output.

        It returns each method's accuracy, and under None that of the whole program.
        """
        batch = self._source.signature.batch if isinstance(self._source, Source) else None
        recorder = MetricRecorder(metric, batch) if metric else None
        measurements, measured = self._compare(data, recorder), {}
        if not measurements:
            if data is not None:
                raise ValueError("the evaluation data is empty")
            return {}
        kind = self._quantized.data if data is None else "evaluation"
        for name, found in measurements.items():
            results, worst, layers = found.accuracies, found.worst, None
            if results and (by_layer or (worst is not None and results[worst].is_poor)):
                layers = self._layers(name, found, notes)
            for text in found.warnings(self._remedies(data is not None), layers or ()):
                notes.append(_in_method(name, text))
                warnings.warn(notes[-1], AccuracyWarning, stacklevel=3)
            measured[name] = Accuracy(kind, found.count, results, layers)
        calls = sum(each.count for each in measurements.values())
        whole = measured.get(None) or Accuracy(kind, calls, [], None)
        return measured | {None: replace(whole, metric=recorder.score(notes) if recorder else None)}

    def report(
        self,
        data: Any = None,
        *,
        accuracy: Literal["none", "outputs", "layers"] = "outputs",
        metric: Metric | None = None,
    ) -> Report:
        """Returns the program's memory, speed and accuracy, and what runs on the CPU and why.

        Args:
            data: what to measure accuracy on, in any form that calibration takes. By default
                some samples from all along the calibration data.
            accuracy: ``"outputs"`` runs the program on the emulator. ``"layers"`` compiles and runs
                a second one that shows each layer, as a poor output does anyway.
            metric: your own measure, as for ``compile``. By default the one that was given there.
        """
        if accuracy not in ("none", "outputs", "layers"):
            raise ValueError(f"accuracy is {accuracy!r}, and must be 'none', 'outputs' or 'layers'")
        if metric is not None and not callable(metric):
            raise TypeError(f"metric must be a function, not {type(metric).__name__}")
        built, spec, kept = self._built, self._options.spec, self._quantized
        notes = [*kept.caveats, *self._source.caveats, *reporting.notes_on(built)]
        notes += self._findings if accuracy == "none" else []
        measured: dict[str | None, Accuracy] = {}
        if accuracy != "none" and self._can_run:
            try:
                measured = self._measure(data, accuracy == "layers", metric or kept.metric, notes)
            except (runtime.EmulatorUnavailable, runtime.ExecutionError) as error:
                notes.append(f"accuracy is not measured, as the program does not run here: {error}")

        summaries = {name: summarize(self.pte, name) for name in self._exported}
        names = {name: [x.name for x in m.signature.inputs] for name, m in self._exported.items()}
        methods = {
            name: reporting.method_report(
                spec, own, summaries[name], names[name], measured.get(name)
            )
            for name, own in built.methods.items()
        }
        summary = combined(list(summaries.values())) if methods else summaries["forward"]
        whole = reporting.method_report(
            spec, built, summary, () if methods else names["forward"], measured.get(None)
        )
        whole = replace(
            whole,
            widening=kept.widening,
            warnings=notes,
            quantization=kept.quantization,
            methods=methods,
        )
        return reporting.with_totals(whole, spec, self.pte, summary)


def _in_method(name: str | None, text: str) -> str:
    return text if name is None else f"in method '{name}', {text}"


def check_outputs(model: CompiledModel) -> None:
    """Warns of each output that is wrong on the samples that were kept from calibration."""
    found, kept = [], model._quantized
    if model._can_run:
        samples = affordable(kept.samples, kept.module)
        try:
            measured = model._compare(None if samples is kept.samples else Listed(samples))
            remedies = model._remedies(on_other_data=False)
            found = [
                _in_method(m, x) for m, each in measured.items() for x in each.warnings(remedies)
            ]
        except runtime.EmulatorUnavailable:
            pass  # the self-check says so
        except runtime.ExecutionError as error:
            raise_if_a_kernel_failed(model._built, error)
            found = [f"the program fails on the calibration data: {error}"]
    model._findings = found
    for text in (*model._source.caveats, *found):
        warnings.warn(text, AccuracyWarning, stacklevel=3)


def bundle_of(model: CompiledModel, data: Any = None) -> bytes:
    """Returns the bytes of a compiled model's BundleIO file."""
    samples = model._quantized.samples if data is None else model._source.samples(data)
    return bundle_samples(model.pte, samples, one_per_method=data is None)


def etrecord_of(model: CompiledModel) -> bytes:
    """Returns the bytes of a compiled model's ETRecord."""
    if not model._options.etrecord:
        raise ValueError("there is no ETRecord: compile with generate_etrecord=True")
    with TORCH_STATE, without_torch_warnings():
        model._built.program.get_etrecord().save(archive := io.BytesIO())
    return archive.getvalue()


def build_of(model: CompiledModel) -> Build:
    """Returns a compiled model's delegates, and what was decided on the way to them."""
    return model._built
