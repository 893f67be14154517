"""Removes the copies of a cache that grouped-query attention makes for the heads that share it.

Before::

    bmm(queries: [kv_heads * group, rows, dim], reshape(expand(keys)))

After::

    reshape(bmm(reshape(queries, [kv_heads, group * rows, dim]), keys))
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ethosu.passes.fx import edit, nodes
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, aten

_VIEWS = (
    *(aten.reshape.default, aten.view.default, aten.permute.default, aten.expand.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.clone.default),
)


def _views_behind(node: Node) -> list[Node] | None:
    """Returns the views from a quantized tensor to this node, unless they change its qparams."""
    chain = []
    while node.target in (*_VIEWS, QUANTIZE, DEQUANTIZE) and not nodes.refusal_of(node):
        chain.append(node)
        node = node.all_input_nodes[0]
    qparams = {x.args[1:] for x in chain if x.target in (QUANTIZE, DEQUANTIZE)}
    is_static = all(isinstance(n, int) for x in chain for n in x.meta["val"].shape)
    return chain[::-1] if len(qparams) == 1 and is_static else None


def _repeated(operand: Node) -> tuple[Node, int, bool] | None:
    """Returns the tensor whose matrices an operand repeats, how often, and whether transposed."""
    chain = _views_behind(operand) or []
    for index, node in enumerate(chain):
        source = node.all_input_nodes[0]
        size, batch = source.meta["val"].numel(), operand.meta["val"].shape[0]
        group = operand.meta["val"].numel() // max(size, 1)
        if node.meta["val"].numel() == size:
            continue
        if not nodes.is_float(source) or group < 2 or batch % group:
            return None
        places = numbered = torch.arange(size, dtype=torch.int32).view(source.meta["val"].shape)
        for view in (x for x in chain[index:] if x.target in _VIEWS):
            op = (
                aten.reshape.default
                if view.target is aten.view.default
                else nodes.operator_of(view)
            )
            places = op(places, *view.args[1:], **view.kwargs)
        _, depth, columns = places.shape
        grouped = places.reshape(-1, group, depth, columns)
        if (grouped == numbered.reshape(-1, 1, depth, columns)).all():
            return source, group, False
        if (grouped == numbered.reshape(-1, 1, columns, depth).mT).all():
            return source, group, True
        return None
    return None


def share_repeated_heads(graph: Graph) -> None:
    """Rewrites each product whose second operand has every matrix several times in a row."""

    def call(op: Any, *args: Any) -> Node:
        return edit.add_call(graph, op, args, meta=edit.meta_of(product))

    for product in graph.find_nodes(op="call_function", target=aten.bmm.default):
        left, right = nodes.arguments(product)
        if nodes.refusal_of(product) or not (found := _repeated(right)):
            continue
        source, group, is_transposed = found
        (batch, rows, depth), columns = left.meta["val"].shape, right.meta["val"].shape[2]
        with graph.inserting_before(product):
            matrix = [columns, depth] if is_transposed else [depth, columns]
            right = call(aten.reshape.default, source, [batch // group, *matrix])
            if is_transposed:
                right = call(aten.permute.default, right, [0, 2, 1])
            left = call(aten.reshape.default, left, [batch // group, group * rows, depth])
        product.args = left, right
        product.meta["val"] = product.meta["val"].reshape(batch // group, group * rows, columns)
        readers = list(product.users)
        with graph.inserting_after(product):
            result = call(aten.reshape.default, product, [batch, rows, columns])
        for reader in readers:
            reader.replace_input_with(product, result)
