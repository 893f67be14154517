"""Checks that canonicalization leaves a model's float results as they were."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_ethosu._support.errors import OUR_FAULT, SelfCheckError
from torch_ethosu._support.sqnr import tensors_in
from torch_ethosu.passes.canonicalize import pipeline
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.agreement import (
    Calls,
    FrozenGraph,
    Mismatch,
    Reference,
    first_lost_node,
)

#: The key of ``module.meta`` under which ``compile`` leaves real calls, and their results.
KNOWN_CALLS = "torch_ethosu_known_calls"
_SEEDED_CALLS = 3


def _seeded_calls(model: GraphModule, integers: int | None) -> Calls:
    """Returns calls with random floats, and integers below a limit or else 0, 1, 2 and so on."""
    random = torch.Generator().manual_seed(0)

    def like(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        if x.is_floating_point() or x.is_complex():
            data = torch.randn(x.shape, generator=random, dtype=x.dtype)
        elif integers or x.dtype is torch.bool:
            data = torch.randint(integers or 2, x.shape, generator=random)
        else:
            data = torch.arange(x.numel()).reshape(x.shape)
        last = nodes.is_channels_last(x)
        order = torch.channels_last if last else torch.contiguous_format
        return data.to(x.device, x.dtype, memory_format=order)

    examples = [node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")]
    return [list(map(like, examples)) for _ in range(_SEEDED_CALLS)]


def _seeded_reference(model: GraphModule) -> Reference | None:
    """Returns the model's results on seeded inputs, or None if it runs on none of them."""
    graph = FrozenGraph(model)
    examples = [node.meta.get("val") for node in model.graph.nodes]
    if any(isinstance(x, Tensor) and x.device.type != "cpu" for x in examples):
        return None  # an index out of range would leave a GPU unusable
    for integers in (None, 2):
        with contextlib.suppress(Exception):  # a model may assert anything about its inputs
            return Reference(graph, _seeded_calls(model, integers))
    return None


def _is_out_of_bounds(reference: Reference, is_seeded: bool) -> bool:
    """Returns whether the calls lead to values that the canonical forms need not keep.

    Calibration refuses real data of this kind, with a message of its own.
    """
    found = [not x.isfinite().all() for call in reference.calls for x in tensors_in(call)]

    def watch(_: Node, value: Any) -> None:
        for x in tensors_in(value):
            found.append(x.dtype is torch.int64 and not torch.equal(x, x.int().long()))
            found.append(is_seeded and bool(x.isnan().any()))

    reference.graph.run(reference.calls, watch)
    return any(found)


def _blame(
    reference: Reference, editor_of: Callable[[GraphModule], Editor], mismatch: Mismatch
) -> str:
    """Repeats the steps on a copy, and returns words for the first that changes the results."""
    calls, before = reference.calls, reference.graph
    if reference.mismatch(before.run(calls)):
        return f"Preparing the model for quantization changed its float results: {mismatch.text}."
    editor = editor_of(before.module())
    for step in pipeline.steps_for(editor):
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the steps have given them once
            step(editor)
        after = FrozenGraph(editor.module)
        if found := reference.mismatch(after.run(calls)):
            calls = calls[: found.call + 1]
            others = [x for value in after.values(calls).values() for x in value]
            node = first_lost_node(before, calls, others, found)
            where = f"\nThe first node that differs is\n  {nodes.origin_of(node)}" if node else ""
            return (
                f"The canonicalization step {step.__name__} changed the model's float results: "
                f"{found.text}.{where}"
            )
        before = after
    return f"Canonicalization changed the model's float results: {mismatch.text}."


@contextlib.contextmanager
def results_unchanged(
    model: GraphModule, editor_of: Callable[[GraphModule], Editor], is_checked: bool
) -> Iterator[None]:
    """Raises ``SelfCheckError`` if canonicalization, in the block, changes the results."""
    known, reference = model.meta.pop(KNOWN_CALLS, None), None
    if is_checked and known:
        with contextlib.suppress(Exception):  # calibration raises it again
            reference = Reference(FrozenGraph(model), *known)
    elif is_checked:
        reference = _seeded_reference(model)
    yield
    if reference is None:
        return
    try:
        results = FrozenGraph(model).run(reference.calls)
    except Exception:  # Seeded inputs may be invalid. On real ones, calibration raises it again.
        return
    mismatch = reference.mismatch(results)
    if mismatch and not _is_out_of_bounds(reference, not known):
        message = f"{_blame(reference, editor_of, mismatch)}\n{OUR_FAULT}."
        raise SelfCheckError(message, stage="canonicalize")
