"""Checks that the exported graph computes what the caller's module does, call after call."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ethosu._api.eager import EagerFailure, EagerModel, EagerRun
from torch_ethosu._api.held import reached
from torch_ethosu._support import compat
from torch_ethosu._support.sqnr import tensors_in
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.agreement import (
    Calls,
    FrozenGraph,
    Mismatch,
    Reference,
    Results,
    Resumed,
    call_with_copies,
    first_lost_node,
    repeatably,
)
from torch_ethosu.passes.fx.methods import Call

#: The number of calls for a model whose counters or lists keep changing, as they may act late.
_LONG_RUN = 34
#: Values that such a counter is then given, in case it acts later still.
_LATE_COUNTS = (999, 1000, 2**20 * 10**6 - 1, 2**20 * 10**6)
_MOST_NAMED = 3
_BUFFER_ADVICE = (
    "Keep state in a buffer of fixed shape, made in __init__ with "
    "self.register_buffer('h', torch.zeros(...)) and written with self.h.copy_(...), or pass it in "
    "and out as an argument and a result"
)


class ExportMismatch(Exception):
    """A graph differs from the module: ``difference`` says how, and the message adds a cure."""

    def __init__(self, message: str, difference: str, graph: FrozenGraph) -> None:
        super().__init__(message)
        self.difference, self.graph = difference, graph


def _varied(run: EagerRun, sample: Sequence[Any], count: int) -> list[Any]:
    """Returns the sample with other floats. State can hide while the input is silent or steady."""
    random = torch.Generator().manual_seed(count)
    # On a GPU no value grows: an index out of range would leave the caller's device unusable.
    largest = 1.0 if run.device_epsilon else 1.5

    def varied(x: Tensor) -> Tensor:
        if not (x.is_floating_point() and x.numel()):
            return x
        noise = torch.rand(x.shape, generator=random).to(x)
        return x * (0.5 + (largest - 0.5) * noise) if x.any() else x + noise

    return [varied(x) if isinstance(x, Tensor) else x for x in sample]


def _is_steady(calls: Calls) -> bool:
    """Returns whether all calls have the same arguments."""
    first, *others = map(tensors_in, calls)
    return all(all(map(torch.equal, first, other)) for other in others)


def _python_state(module: torch.nn.Module) -> dict[str, Any]:
    """Returns a summary of each variable that is no parameter or buffer, by its name."""
    stored = {id(x) for x in (*module.parameters(), *module.buffers())}
    state: dict[str, Any] = {}
    for name, _, _, x in reached(module):
        if isinstance(x, Tensor) and id(x) not in stored:
            state[name] = ("tensor", id(x), compat.version_of(x))
        elif isinstance(x, list | dict | set | deque):
            state[name] = len(x)
        elif isinstance(x, np.ndarray | np.generic):
            state[name] = x.tobytes()
        elif isinstance(x, int | float | str | None):
            state[name] = repr(x)
    return state


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, x in after.items() if name not in before or before[name] != x]


def _outermost(names: Sequence[str]) -> list[str]:
    """Returns each name once, and leaves out the elements of a container that is named."""
    return [x for x in dict.fromkeys(names) if x.partition("[")[0] not in {*names} - {x}]


class _Recorder(TorchFunctionMode):
    """Keeps every tensor that a function of PyTorch returns."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.values += [x.cpu() for x in tensors_in(result)]
        return result


def _first_node(model: EagerModel, graph: FrozenGraph, calls: Calls, mismatch: Mismatch) -> str:
    """Returns the lines of an error that name the first node that differs from the module."""
    run, recorder, calls = EagerRun(model), _Recorder(), calls[: mismatch.call + 1]
    with run.guarded(), repeatably():
        for sample in calls[:-1]:
            call_with_copies(run, sample)
        with recorder:
            call_with_copies(run, calls[-1])
    node = first_lost_node(graph, calls, recorder.values, mismatch, run.device_epsilon)
    return f"\nThe first node that differs is\n  {nodes.origin_of(node)}" if node else ""


def _refusal(
    graph: FrozenGraph, mismatch: Mismatch, written: Sequence[str], where: str = ""
) -> ExportMismatch:
    if written and mismatch.call:
        names = ", ".join(written[:_MOST_NAMED])
        if len(written) > _MOST_NAMED:
            names += " and more"
        message = (
            f"the model keeps state in {names}, which torch.export cannot see: the exported graph "
            f"repeats the first call for ever, and so {mismatch.text}. {_BUFFER_ADVICE}."
        )
    else:
        message = (
            f"torch.export's graph does not compute what the model does: {mismatch.text}. Export "
            "keeps only the path and the Python values of one call, so look for state in a global "
            "or a closure, for an assignment to .data, for Python's or NumPy's random numbers, and "
            f"for code that asks whether it is being exported. {_BUFFER_ADVICE}. If the difference "
            "is meant, compile the ExportedProgram in place of the module."
        )
    return ExportMismatch(message + where, f"{mismatch.text}.{where}", graph)


def _late_calls(run: EagerRun, counters: Sequence[str], calls: list[Any], got: Results) -> None:
    """Makes more calls with the counters far advanced, and adds them to ``calls`` and ``got``."""
    found = [
        (at, key) for name, at, key, x in reached(run.module) if name in counters and type(x) is int
    ]
    for count in _LATE_COUNTS if found else ():
        for holder, key in found:
            holder[key] = count
        got.append(call_with_copies(run, sample := _varied(run, calls[0], len(calls))))
        calls.append(sample)


def check_export(model: EagerModel, graph: FrozenGraph, samples: Calls) -> Results:
    """Returns the module's results for the samples, having checked the graph against it.

    It returns none from a GPU, whose rounding would weaken the later checks.

    Raises:
        ExportMismatch: they differ by more than rounding, as when plain attributes hold state.
        EagerFailure: the module cannot be run on the samples.
    """
    run, calls = EagerRun(model), list(samples)
    initial = _python_state(run.module)
    with run.guarded(), repeatably():
        try:
            got = [call_with_copies(run, sample) for sample in calls]
        except Exception as error:
            raise EagerFailure(f"{type(error).__name__}: {error}") from error

        def call_until(count: int) -> None:
            while len(calls) < count:
                got.append(call_with_copies(run, sample := _varied(run, calls[0], len(calls))))
                calls.append(sample)

        settled = _python_state(run.module)
        with contextlib.suppress(Exception):  # a model may assert anything about its inputs
            call_until(len(calls) + 2 * (settled != initial or _is_steady(calls)))
        last = _python_state(run.module) if calls[len(samples) :] else settled
        changing = _changed(settled, last)
        if counters := [name for name in changing if not isinstance(last[name], tuple)]:
            with contextlib.suppress(Exception):
                call_until(_LONG_RUN)
                _late_calls(run, counters, calls, got)
    try:
        reference = Reference(graph, calls, epsilon=run.device_epsilon)
    except Exception:  # Calibration raises it again, if a real sample is the cause.
        return []
    if mismatch := reference.mismatch(got):
        written = _outermost([*changing, *_changed(initial, last)])
        raise _refusal(graph, mismatch, written, _first_node(model, graph, calls, mismatch))
    return [] if run.device_epsilon else got[: len(samples)]


def check_methods(
    model: EagerModel,
    graphs: Mapping[str, FrozenGraph],
    buffers: dict[str, Tensor],
    calls: Sequence[Call],
) -> None:
    """Checks the graphs of several methods against the module, with their calls interleaved.

    The calls are then repeated with other floats, so that each method also follows the later ones.
    The errors are those of ``check_export``.
    """
    run = EagerRun(model)
    initial = settled = _python_state(run.module)
    counters: list[str] = []
    for index, call in enumerate(itertools.cycle(calls)):
        if index == len(calls):
            settled = _python_state(run.module)
        elif index == 2 * len(calls):
            last = _python_state(run.module)
            counters = [x for x in _changed(settled, last) if not isinstance(last[x], tuple)]
        if index >= max(2 * len(calls), _LONG_RUN if counters else 0):
            return
        resumed = Resumed(call if index < len(calls) else _varied(run, call, index), buffers)
        try:
            with run.guarded(), repeatably():
                got = call_with_copies(functools.partial(run.call, call.method), resumed)
        except Exception as error:
            if index >= len(calls):  # a model may assert anything about its inputs
                return
            raise EagerFailure(f"{type(error).__name__}: {error}") from error
        try:
            reference = Reference(graphs[call.method], [resumed], epsilon=run.device_epsilon)
        except Exception:  # Calibration raises it again, if a real call is the cause.
            return
        buffers = resumed.state_after(reference.results[0])
        if found := reference.mismatch([[*got, *buffers.values()]]):
            where = f"in call {index + 1}, of method '{call.method}',"
            found = replace(found, call=index, text=found.text.replace("in call 1,", where))
            written = _outermost(_changed(initial, _python_state(run.module)))
            raise _refusal(graphs[call.method], found, written)
