"""Adds nodes to an FX graph, with the metadata that export would have given them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ethosu._support.compat import FakeTensorMode, detect_fake_mode

#: The keys of ``node.meta`` that say where in the user's code a node comes from.
SOURCE_KEYS = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn")


def fake_mode_of(nodes: Iterable[Node]) -> FakeTensorMode:
    """Returns the fake mode of the first of these nodes that has one, or else a new one.

    Nodes differ in it only in the merged graph of several methods.
    """
    modes = (detect_fake_mode([node.meta.get("val")]) for node in nodes)
    return next(filter(None, modes), None) or FakeTensorMode()


def meta_of(node: Node, keys: Iterable[str] = SOURCE_KEYS) -> dict[str, Any]:
    """Returns these entries of a node's metadata, for a new node to inherit."""
    return {key: node.meta[key] for key in keys if key in node.meta}


def add_call(
    graph: Graph,
    op: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    meta: Mapping[str, Any],
    fake_mode: FakeTensorMode | None = None,
) -> Node:
    """Adds a call at the graph's insertion point, and computes its example value.

    The node gets a copy of ``meta``. ``fake_mode`` is needed only if no operand is a tensor.
    """
    node = graph.call_function(op, args, dict(kwargs or {}))
    node.meta = {key: item for key, item in meta.items() if key != "tensor_meta"}
    positional, keywords = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    with fake_mode or fake_mode_of(node.all_input_nodes), torch.no_grad():
        node.meta["val"] = op(*positional, **keywords)
    return node
