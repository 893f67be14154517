"""``torch-ethosu evaluate``."""

from __future__ import annotations

import contextlib
import json
import sys
import warnings
from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from torch_ethosu._report import words
from torch_ethosu._report.data import OutputAccuracy
from torch_ethosu._support import plural
from torch_ethosu._support import progress as _progress
from torch_ethosu.scripts.cli.commands.run import check_data_options, load_methods, load_program
from torch_ethosu.scripts.cli.loaders.model_names import ModelName

if TYPE_CHECKING:
    from torch import Tensor

    from torch_ethosu._api.findings import Model, OutputCheck
    from torch_ethosu._api.method_sources import MethodSources
    from torch_ethosu._api.metrics import MetricRecorder
    from torch_ethosu._api.samples import Signature
    from torch_ethosu._api.source import Source

FORMAT_VERSION = 1


def _classes(output: Tensor, batch: int | None) -> Tensor | None:
    """Returns the class of each row, or None if the output is neither scores nor a class."""
    rows = output.reshape(batch if output.shape[:1] == (batch,) and batch else 1, -1)
    if sum(size > 1 for size in output.shape) > 1 + (len(rows) > 1):
        return None
    if rows.shape[1] > 1:
        return rows.double().argmax(1)
    return None if rows.is_floating_point() else rows[:, 0].long()


def _top_1(labels: list[int], guesses: dict[str, list[int]], limited: bool) -> dict[str, float]:
    """Returns the top-1 accuracy of the model and the program, and how often they agree."""
    count = len(guesses["float"])
    if not count:
        raise ValueError("there are labels, but output 0 is neither scores of classes nor a class")
    if len(labels) < count or (len(labels) > count and not limited):
        raise ValueError(f"there are {len(labels)} labels for {count} samples")
    pairs = {name: (labels, each) for name, each in guesses.items()}
    pairs["agreement"] = guesses["float"], guesses["program"]
    return {name: sum(map(int.__eq__, *pair)) / count for name, pair in pairs.items()}


def _one_method(source: Source | MethodSources, method: str) -> tuple[Model, Signature]:
    """Returns the float model's function for the method that ``--data`` is for, and its inputs."""
    from torch_ethosu._api.method_sources import MethodSources
    from torch_ethosu.passes.fx.methods import Call

    reference = source.reference()
    if not isinstance(source, MethodSources):
        return reference, source.signature
    if method not in source.methods:
        raise ValueError(f"the model has no method {method!r}, only {[*source.methods]}")
    return lambda sample: reference(Call(method, sample)), source.signatures[method]


def _evaluate_calls(arguments: Namespace, name: ModelName) -> dict[str, Any]:
    """Is ``_evaluate`` for ``--calls``: each method's outputs are compared by themselves."""
    from torch_ethosu._api.findings import measure
    from torch_ethosu._api.method_sources import MethodSources
    from torch_ethosu._api.metrics import MetricRecorder
    from torch_ethosu.scripts.cli.loaders import call_files, model_files
    from torch_ethosu.scripts.cli.loaders.metric_files import load_metric

    if arguments.labels:
        raise ValueError("--labels is for one method's data: use --data and --method, or --metric")
    program, metric = load_methods(arguments), load_metric(arguments.metric)
    source = model_files.load(name, arguments).source
    if not isinstance(source, MethodSources):
        raise ValueError("--calls needs a model with named methods: use --data")
    if missing := [each for each in source.methods if each not in program.methods]:
        raise ValueError(f"the program has no method {missing[0]!r}, only {[*program.methods]}")
    calls = call_files.CallFiles(arguments.calls, source.signatures, arguments)
    recorder = MetricRecorder(metric, None) if metric else None
    reference, watched = (
        recorder.watching(source.reference, program) if recorder else (source.reference, program)
    )
    methods: dict[Any, Any] = {}
    for method, found in measure(reference, watched, _progress.track(calls, "Evaluating")).items():
        _warn_of_problems(found.outputs, f"in method '{method}', ")
        methods[method] = {"samples": found.count, "outputs": [*map(asdict, found.accuracies)]}
    return {
        "format_version": FORMAT_VERSION,
        "samples": sum(each["samples"] for each in methods.values()),
        "outputs": [],
        "top_1": None,
        "methods": methods,
    } | _score(recorder)


def _warn_of_problems(outputs: list[OutputCheck], where: str = "") -> None:
    for index, output in enumerate(outputs):
        output.flush()
        for problem in output.problems(must_be_exact=False):
            warnings.warn(f"{where}output {index} {problem}", stacklevel=1)


def _score(recorder: MetricRecorder | None) -> dict[str, Any]:
    """Returns the JSON's entry for the metric, if there is one."""
    notes: list[str] = []
    score = {"metric": recorder.score(notes)} if recorder else {}
    for note in notes:
        warnings.warn(note, stacklevel=1)
    return score


def _evaluate(arguments: Namespace, name: ModelName) -> dict[str, Any]:
    """Compares the program with the model on the data, and returns the command's JSON."""
    from torch_ethosu._api.accuracy import output_accuracy
    from torch_ethosu._api.findings import OutputCheck
    from torch_ethosu._api.metrics import MetricRecorder
    from torch_ethosu._api.samples import rows_in
    from torch_ethosu.scripts.cli.loaders import data_files, model_files
    from torch_ethosu.scripts.cli.loaders.metric_files import load_metric

    program = load_program(arguments)
    labels = data_files.read_labels(arguments.labels, arguments) if arguments.labels else None
    metric = load_metric(arguments.metric)
    reference, signature = _one_method(model_files.load(name, arguments).source, arguments.method)
    data, batch = data_files.DataFiles([arguments.data], signature, arguments), signature.batch
    outputs = [OutputCheck() for _ in program.summary.outputs]
    guesses: dict[str, list[int]] = {"float": [], "program": []}
    recorder, samples = MetricRecorder(metric, batch) if metric else None, 0
    for sample, computed in program.run_each(_progress.track(data, "Evaluating")):
        results = {"float": reference(sample), "program": computed}
        if len(results["float"]) != len(outputs):
            raise ValueError(
                f"the model has {len(results['float'])} outputs, and the program {len(outputs)}"
            )
        if recorder:
            recorder.keep(recorder.want, sample, results["float"])
            recorder.keep(recorder.got, sample, computed)
        rows = rows_in(sample, batch)
        samples += rows
        for output, want, got in zip(outputs, *results.values(), strict=True):
            output.add(*(x[:rows] if x.shape[:1] == (batch,) else x for x in (want, got)))
        for who, result in results.items():
            if result and (classes := _classes(result[0], batch)) is not None:
                guesses[who] += classes[:rows].tolist()
    _warn_of_problems(outputs)
    if labels is None and guesses["float"] and data.labels:
        labels = data_files.class_numbers(data.labels, arguments.data)
    return {
        "format_version": FORMAT_VERSION,
        "samples": samples,
        "outputs": [asdict(output_accuracy(output.whole)) for output in outputs],
        "top_1": None if labels is None else _top_1(labels, guesses, bool(arguments.max_samples)),
    } | _score(recorder)


def main(arguments: Namespace) -> None:
    name = ModelName.parse(arguments.model)
    check_data_options(arguments, "--data", [arguments.data] if arguments.data else [])
    with _progress.showing(), contextlib.redirect_stdout(sys.stderr):  # the model may print
        found = (_evaluate_calls if arguments.calls else _evaluate)(arguments, name)
    if arguments.json:
        print(json.dumps(found, indent=1))
        return
    rows = [("Samples", f"{found['samples']:,}")]
    for index, output in enumerate(found["outputs"]):
        rows.append((f"Output {index}", words.accuracy(OutputAccuracy(**output))))
    for method, each in found.get("methods", {}).items():
        for index, output in enumerate(each["outputs"]):
            calls = plural.count(each["samples"], "call")
            text = f"{words.accuracy(OutputAccuracy(**output))}, on {calls}"
            rows.append((f"{method}, output {index}", text))
    if top := found["top_1"]:
        figures = f"float {top['float']:.2%}, program {top['program']:.2%}"
        rows.append(("Top-1", f"{figures}; they agree on {top['agreement']:.2%}"))
    if found.get("metric") is not None:
        rows.append(("Metric", f"{found['metric']:.6g}"))
    print("\n".join(words.columns(rows, "<<")))
