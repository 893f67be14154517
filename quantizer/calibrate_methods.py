"""Calibrates several methods of one model together, so that each buffer gets one scale."""

from __future__ import annotations

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_ethosu._support.warnings import UnmatchedSelectionWarning
from torch_ethosu.passes.fx import methods, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE
from torch_ethosu.quantizer.calibrate import Calibrated, convert, prepare
from torch_ethosu.quantizer.observing import Observing
from torch_ethosu.quantizer.quantizer import EthosUQuantizer
from torch_ethosu.quantizer.segments import MethodSampler


def _has_seen_values(observer: Any) -> bool:
    """Returns false for an observer that saw only zeros, whose range is arbitrary."""
    ends = [getattr(observer, name, 1) for name in ("min_val", "max_val")]
    return any(ends) or any(getattr(getattr(observer, "info", None), "required_range", ()))


def _covering(quantizers: Sequence[Node], whole_numbers: bool) -> tuple[Any, ...]:
    """Returns the finest qparams that cover the ranges of these quantize nodes, of one type."""
    choices: list[tuple[Any, ...]] = [q.args[1:] for q in quantizers]
    _, _, lowest, highest, dtype = widest = max(choices, key=lambda each: each[0])
    if len({each[1] for each in choices}) == 1:
        return widest
    low = min((lowest - zero_point) * scale for scale, zero_point, *_ in choices)
    high = max((highest - zero_point) * scale for scale, zero_point, *_ in choices)
    scale = float(torch.tensor((high - low) / (highest - lowest)))  # as float32 holds it
    if whole_numbers:  # a power of two keeps them exact
        scale = 2.0 ** math.ceil(math.log2(scale))
    return scale, lowest - round(low / scale), lowest, highest, dtype


def _groups(merged: GraphModule, observers: Mapping[Node, Any]) -> list[list[Node]]:
    """Returns the quantize nodes that must have equal qparams, as they hold a buffer's values."""
    by_observer: dict[Any, list[Node]] = defaultdict(list)
    by_buffer: dict[Any, list[Node]] = defaultdict(list)
    for q, observer in observers.items():
        by_observer[observer].append(q)
    for buffer in state.shared_reads(merged.graph):
        for user in buffer.users:
            if state.writes_to(user, buffer) and state.value_of(user).target is DEQUANTIZE:
                user = state.value_of(user).all_input_nodes[0]
            if user.target is QUANTIZE:
                by_buffer[buffer.target, user.args[3:]] += by_observer[observers.get(user)] or [
                    user
                ]
    group_of: dict[Node, list[Node]] = {}
    for members in by_buffer.values():  # one tensor can be written to two buffers
        group = list(dict.fromkeys(x for q in members for x in group_of.get(q, [q])))
        group_of |= dict.fromkeys(group, group)
    return list({id(group): group for group in group_of.values()}.values())


def _share_qparams(merged: GraphModule, observers: dict[Node, Any]) -> None:
    """Gives each buffer's readers and writers, in all methods, one set of qparams and one observer.

    An observer cannot be shared while it measures, as each method tracks its own unused values.
    """
    for group in _groups(merged, observers):
        live = [q for q in group if _has_seen_values(observers.get(q))] or group
        seen = [observers.get(q) for q in live]
        whole_numbers = all(getattr(each, "saw_only_integers", False) for each in seen)
        qparams = _covering(live, whole_numbers)
        for q in group:
            for node in (q, *(user for user in q.users if user.target is DEQUANTIZE)):
                node.args = (node.args[0], *qparams)
        if not all(hasattr(each, "has_fixed_range") for each in seen):
            for q in group:  # the algorithms leave a tensor without an observer alone
                observers.pop(q, None)
            continue
        # If any range has a purpose beyond a low error, so has the shared one.
        kept: Any = max(seen, key=lambda x: x.has_fixed_range or any(x.info.required_range))  # type: ignore[union-attr]
        kept.min_val = torch.stack([each.min_val for each in seen]).min()  # type: ignore[union-attr]
        kept.max_val = torch.stack([each.max_val for each in seen]).max()  # type: ignore[union-attr]
        observers |= dict.fromkeys(group, kept)


def _prepare_each(
    modules: Mapping[str, GraphModule], quantizer: EthosUQuantizer
) -> dict[str, GraphModule]:
    """Prepares the methods. It gives a warning once, and none if a selection matches in any."""
    prepared, counts = {}, Counter[tuple[str, type[Warning]]]()
    for name, module in modules.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UnmatchedSelectionWarning)
            prepared[name] = prepare(module, quantizer)
        counts.update({(str(each.message), each.category): 1 for each in caught})
    for (text, category), count in counts.items():
        if category is not UnmatchedSelectionWarning or count == len(modules):
            warnings.warn(text, category, stacklevel=2)
    return prepared


def _shared_buffers(prepared: Mapping[str, GraphModule]) -> dict[Any, torch.Tensor]:
    """Makes the prepared methods read and write one copy of each buffer, and returns those."""
    buffers: dict[Any, torch.Tensor] = {}
    for name, module in prepared.items():
        for target in sorted(state.written_attributes(module)):
            if not state.is_shared(target):
                raise NotImplementedError(
                    f"method '{name}' writes '{target}' for some inputs but not for its example "
                    "inputs, from which the shared state is found: give an example that writes it"
                )
        for node in state.shared_reads(module.graph):
            buffer = buffers.setdefault(node.target, nodes.attribute(node).clone())
            module.register_buffer(str(node.target), buffer)
    return buffers


def calibrate_methods(
    modules: Mapping[str, GraphModule],
    quantizer: EthosUQuantizer,
    calls: Iterable[methods.Call],
    keep_segments: bool,
) -> Calibrated:
    """Quantizes each method's module, and returns them merged. Weights stay in float.

    The calls must include each method. The state is reset to its initial value afterwards.
    """
    prepared = _prepare_each(modules, quantizer)
    buffers = _shared_buffers(prepared)

    initial = {name: buffer.clone() for name, buffer in buffers.items()}
    graphs = {name: module.graph for name, module in prepared.items()}
    sampler = MethodSampler(graphs, sum(x.nbytes for x in buffers.values()))
    counts = Counter[str]()
    with torch.no_grad():
        observing = {name: Observing(each, not keep_segments) for name, each in prepared.items()}

        def flush(but: str | None = None) -> None:
            for name in observing.keys() - {but}:  # only the method called last has calls waiting
                observing[name].flush()

        def copy_state() -> dict[Any, torch.Tensor]:
            flush()
            return {name: buffer.clone() for name, buffer in buffers.items()}

        for call in calls:
            counts[call.method] += 1
            if keep_segments:
                sampler.add(call, copy_state)
            flush(but=call.method)
            observing[call.method].add(call)
        flush()
        for name, buffer in buffers.items():
            buffer.copy_(initial[name])
    converted = {name: convert(module) for name, module in prepared.items()}
    merged, copies = methods.merge({name: each.module for name, each in converted.items()})
    observers = {copies[q]: x for each in converted.values() for q, x in each.observers.items()}
    _share_qparams(merged, observers)
    methods.record_calls(merged.graph, counts)
    return Calibrated(merged, observers, sampler.segments())
