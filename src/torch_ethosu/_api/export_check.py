"""Checks that the exported graph computes what the caller's module does, call after call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from torch_ethosu._api.eager import EagerFailure, EagerModel, EagerRun
from torch_ethosu._api.python_state import PythonState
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

#: A long run is about a second's work, counted in activations, and has this many calls.
_LONG_RUN_WORK, _FEWEST_LATE_CALLS, _MOST_LATE_CALLS = 1 << 26, 34, 1026
_WORK_PER_NODE, _WEIGHTS_PER_ACTIVATION = 2000, 16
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


def _long_run(graphs: Iterable[FrozenGraph]) -> int:
    """Returns the number of calls for a model whose Python state may act late."""

    def work(node: Node) -> int:
        values = compat.tree_leaves(node.meta.get("val"))
        sizes = (x.numel() for x in values if isinstance(x, Tensor))
        size = sum(n for n in sizes if isinstance(n, int))
        return size // _WEIGHTS_PER_ACTIVATION if node.op == "get_attr" else size + _WORK_PER_NODE

    largest = max(sum(map(work, each.graph.nodes)) for each in graphs)
    return min(max(_LONG_RUN_WORK // largest, _FEWEST_LATE_CALLS), _MOST_LATE_CALLS)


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


def _mismatch(run: EagerRun, graph: FrozenGraph, calls: Calls, got: Results) -> Mismatch | None:
    try:
        reference = Reference(graph, calls, epsilon=run.device_epsilon)
    except Exception:  # Calibration raises it again, if a real sample is the cause.
        return None
    return reference.mismatch(got)


def check_export(model: EagerModel, graph: FrozenGraph, samples: Calls) -> Results:
    """Returns the module's results for the samples, having checked the graph against it.

    It returns none from a GPU, whose rounding would weaken the later checks.

    Raises:
        ExportMismatch: they differ by more than rounding, as when plain attributes hold state.
        EagerFailure: the module cannot be run on the samples.
    """
    run, calls = EagerRun(model), list(samples)
    state = PythonState(run.module)

    def call_again(times: int) -> None:
        with contextlib.suppress(Exception):  # a model may assert anything about its inputs
            for _ in range(times):
                got.append(call_with_copies(run, sample := _varied(run, calls[0], len(calls))))
                calls.append(sample)

    with run.guarded(), repeatably():
        try:
            got = [call_with_copies(run, sample) for sample in calls]
        except Exception as error:
            raise EagerFailure(f"{type(error).__name__}: {error}") from error
        if has_more := state.settle() or _is_steady(calls):
            with state:
                call_again(2)
        mismatch = _mismatch(run, graph, calls, got)
        if has_more and not mismatch and state.may_act_late():
            call_again(_long_run([graph]) - len(calls))
            for _ in state.advance_counters():
                call_again(1)
            mismatch = _mismatch(run, graph, calls, got)
        written = state.written() if mismatch else []
    if mismatch:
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
    run, count = EagerRun(model), len(calls)
    state = PythonState(run.module)

    def indices() -> Iterator[int]:
        yield from range(count)
        state.settle()
        yield from range(count, 2 * count)
        if state.may_act_late():
            yield from range(2 * count, end := max(_long_run(graphs.values()), 2 * count))
            for turn, _ in enumerate(state.advance_counters()):
                yield from range(end + turn * count, end + (turn + 1) * count)

    with run.guarded():
        for index in indices():
            call = calls[index % count]
            resumed = Resumed(call if index < count else _varied(run, call, index), buffers)
            try:
                with repeatably(), state if index // count == 1 else contextlib.nullcontext():
                    got = call_with_copies(functools.partial(run.call, call.method), resumed)
            except Exception as error:
                if index >= count:  # a model may assert anything about its inputs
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
                raise _refusal(graphs[call.method], found, state.written())
