"""Takes a float model through torchao's prepare, calibrate and convert steps."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torch_ethosu.passes.canonicalize.batch_size import FIXED_BATCH_SIZE
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.nodes import DEQUANTIZERS, QUANTIZE, QUANTIZERS, owner_of
from torch_ethosu.quantizer.batch_norm_repair import shield_batch_norms
from torch_ethosu.quantizer.observing import Observing
from torch_ethosu.quantizer.quantizer import EthosUQuantizer
from torch_ethosu.quantizer.segments import MIN_SAMPLES, Segment, SegmentSampler


def _copy_buffers(module: GraphModule) -> None:
    """Gives an exported module its own buffers, so that calibration leaves the caller's alone."""
    buffers = {name: x.detach() for name, x in module.named_buffers(remove_duplicate=False)}
    for name, buffer in copy.deepcopy(buffers).items():  # one copy keeps their shared storage
        setattr(*owner_of(module, name), buffer)


@dataclass(frozen=True)
class Calibrated:
    """A converted module, and what calibration knew that the conversion drops."""

    module: GraphModule
    #: The observer behind each quantize node of an activation.
    observers: dict[Node, Any]
    #: Some of the calibration data. It is empty if there is too little to hold any out.
    segments: list[Segment]


def _observers(prepared: GraphModule) -> dict[tuple[str, torch.dtype], set[Any]]:
    """Returns the observers by the name of their tensor's node, and by their type."""
    found = defaultdict(set)
    for node in prepared.graph.find_nodes(op="call_module"):
        observer, source = prepared.get_submodule(str(node.target)), node
        while source.op == "call_module" and source.all_input_nodes:
            source = source.all_input_nodes[0]
        if node.users and hasattr(observer, "dtype"):
            found[source.name, observer.dtype].add(observer)
    return found  # type: ignore[return-value]


def prepare(module: GraphModule, quantizer: EthosUQuantizer) -> GraphModule:
    """Canonicalizes a module for the shapes that it was exported with, and adds observers."""
    shield_batch_norms(module)
    module.meta[FIXED_BATCH_SIZE] = True
    return prepare_pt2e(module, quantizer)


def convert(prepared: GraphModule, fold_quantize: bool = False) -> Calibrated:
    """Turns a calibrated module's observers into quantize and dequantize nodes."""
    by_source = _observers(prepared)
    converted = convert_pt2e(prepared, fold_quantize=fold_quantize)
    observers = {}
    for q in converted.graph.find_nodes(op="call_function", target=QUANTIZE):
        if len(found := by_source.get((unquantized(q).name, q.args[-1]), set())) == 1:
            (observers[q],) = found
    return Calibrated(converted, observers, [])


def calibrate(
    module: GraphModule,
    quantizer: EthosUQuantizer,
    calibration: Iterable[Sequence[Any]],
    fold_quantize: bool = False,
    keep_segments: bool = False,
) -> Calibrated:
    """Quantizes ``exported.module()``, which is modified and cannot be reused.

    State that calibration writes is reset to its initial value before the conversion.
    """
    _copy_buffers(module)
    prepared = prepare(module, quantizer)
    buffers = {name: prepared.get_buffer(name) for name in state.written_attributes(prepared)}

    initial = {name: buffer.clone() for name, buffer in buffers.items()}
    sampler = SegmentSampler(prepared.graph, bool(buffers)) if keep_segments else None
    with torch.no_grad():
        # With too few samples for any later step, the result is exactly plain calibration's.
        rest = iter(calibration)
        first = list(itertools.islice(rest, MIN_SAMPLES if keep_segments else 0))
        observing = Observing(prepared, must_match=len(first) < MIN_SAMPLES)
        for inputs in itertools.chain(first, rest):
            if sampler:
                sampler.add(inputs, observing.next_state)
            observing.add(inputs)
        observing.flush()
        for name, buffer in buffers.items():
            buffer.copy_(initial[name])
    return replace(convert(prepared, fold_quantize), segments=sampler.segments() if sampler else [])


def quantize(
    module: GraphModule,
    quantizer: EthosUQuantizer,
    calibration: Iterable[Sequence[Any]],
    fold_quantize: bool = True,
) -> GraphModule:
    """Returns the module that ``calibrate`` makes."""
    return calibrate(module, quantizer, calibration, fold_quantize).module


def unquantized(node: Node) -> Node:
    """Returns the node that computes a tensor, looking through quantize and dequantize nodes."""
    while node.target in QUANTIZERS + DEQUANTIZERS:
        node = node.all_input_nodes[0]
    return node
