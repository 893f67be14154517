"""Puts back the batch norms that torchao folded where that changes what the model computes.

``prepare_pt2e`` folds before it calls any quantizer, also into a layer whose result or weights have
a second reader, as in pre-activation and siamese networks. The graph keeps no trace of that. FX
does keep the Python source of every graph that it has compiled, so the old wiring is read there.
"""

from __future__ import annotations

import ast
import operator
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, graph_module, map_arg

from torch_ethosu._support.compat import OpOverload
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.fx.nodes import aten

#: For each form, where its arguments have epsilon.
_NORMS = {"batch_norm": 7, "_native_batch_norm_legit_no_training": 6}

_MOST_CANCELLATION = 1e4  # of a bias, in float32
_RESULT = "return"


class _Norm(NamedTuple):
    operand: str
    #: The attributes that hold its weight, bias, mean and variance.
    attributes: list[str | None]
    eps: float


def _path(expression: ast.expr) -> str:
    """``getattr(self, "0").weight`` is ``self.0.weight``."""
    match expression:
        case ast.Attribute(value=owner, attr=name):
            return f"{_path(owner)}.{name}"
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name))]):
            return f"{_path(owner)}.{name}"
    return getattr(expression, "id", "")


class _Wiring:
    """What each node of an earlier graph read, and its batch norms that are gone."""

    def __init__(self, source: str, present: set[str]) -> None:
        forward = next(f for f in ast.parse(source).body if isinstance(f, ast.FunctionDef))
        self.values: dict[str, ast.expr] = {}
        known = {argument.arg for argument in forward.args.args[1:]}
        for line in forward.body:
            match line:
                case ast.Return(value=ast.expr() as value):
                    self.values[_RESULT] = value
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self.values.setdefault(name, value)  # the second assignment frees it
                case ast.Assign(targets=[ast.Tuple(elts=inputs)]):
                    known.update(map(_path, inputs))
        known.update(self.values)
        self.reads = {}
        for name, value in self.values.items():
            found = [x for x in ast.walk(value) if isinstance(x, ast.Name) and x.id in known]
            self.reads[name] = [x.id for x in sorted(found, key=lambda x: x.col_offset)]
        gone = (name for name in self.values if name not in present)
        self.norms = {name: norm for name in gone if (norm := self._norm(self.values[name]))}

    def _norm(self, value: ast.expr) -> _Norm | None:
        wanted = "batch_norm"
        if isinstance(value, ast.Subscript) and getattr(value.slice, "value", None) == 0:
            value = self.values.get(_path(value.value), value)
            wanted = "_native_batch_norm_legit_no_training"
        if (
            not isinstance(value, ast.Call)
            or _path(value.func) != f"torch.ops.aten.{wanted}.default"
        ):
            return None
        tensors = (self.values.get(_path(argument)) for argument in value.args[1:5])
        attributes = [_path(each).removeprefix("self.") if each else None for each in tensors]
        return _Norm(_path(value.args[0]), attributes, ast.literal_eval(value.args[_NORMS[wanted]]))

    def layer_of(self, name: str) -> str:
        return self.layer_of(self.norms[name].operand) if name in self.norms else name

    def folds_into(self, calls: dict[str, Node], buffers: set[str]) -> bool:
        for name, node in calls.items():
            operands: list[Node] = []
            map_arg((node.args, node.kwargs), operands.append)
            now = [x.name for x in operands if x.name in calls]
            before = (self.layer_of(x) for x in self.reads.get(name, ()))
            if name not in self.reads or now != [x for x in before if x in calls]:
                return False
            called = _path(getattr(self.values[name], "func", self.values[name]))
            if isinstance(node.target, OpOverload) and called != f"torch.ops.{node.target}":
                return False
        return all(
            self.layer_of(name) in calls and {*norm.attributes[2:]} <= buffers
            for name, norm in self.norms.items()
        )

    def misfolded(self) -> list[str]:
        """Norms whose layer, or its weight or bias, served anything else."""
        readers = Counter(x for reads in self.reads.values() for x in reads)
        each_layer = Counter(map(self.layer_of, self.norms))
        return [
            name
            for name, layer in zip(self.norms, map(self.layer_of, self.norms), strict=True)
            if max(each_layer[layer], *(readers[x] for x in (layer, *self.reads[layer][1:]))) > 1
        ]


def _wiring_before_folding(model: GraphModule, calls: dict[str, Node]) -> _Wiring | None:
    """The latest source that folds into this graph, leaving out what the folding itself compiled.

    That is the last one and, if any norm outlasted the convolutions, the one before it.
    """
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    if not buffers or any(not node.users for node in model.graph.find_nodes(op="get_attr")):
        return None  # a norm has buffers, and the folding sweeps the graph
    marks = [f" {name} = " for name in [*calls][-4:-1]]
    for age, source in enumerate(reversed(list(graph_module._loader.eval_cache.values()))):
        if age and all(mark in source for mark in marks):
            wiring = _Wiring(source, set(calls))
            if not wiring.folds_into(calls, buffers):
                continue
            layers = {calls[wiring.layer_of(name)].target for name in wiring.norms}
            if age > 1 or "batch_norm" not in source or layers - {aten.linear.default}:
                return wiring
    return None


def _tensor(editor: Editor, attribute: str | None, default: float = 0.0) -> Any:
    return operator.attrgetter(attribute)(editor.module).double() if attribute else default


def _store(editor: Editor, node: Any, value: Tensor) -> None:
    """The folding made this tensor, so it is not the caller's."""
    editor.attribute(node).copy_(value)


def _restore_weights(editor: Editor, layer: Node, norm: _Norm, had_bias: bool) -> None:
    gain, shift, mean, variance = (
        _tensor(editor, attribute, default)
        for attribute, default in zip(norm.attributes, (1.0, 0.0, 0.0, 1.0), strict=True)
    )
    scale = gain / (variance + norm.eps).sqrt()
    least = abs(shift) / _MOST_CANCELLATION if had_bias else 0.0
    if (scale.abs() <= least + torch.finfo(torch.float32).tiny ** 0.5).any():
        raise ValueError(
            f"prepare_pt2e folded the batch norm '{str(norm.attributes[2]).rpartition('.')[0]}' "
            "into a layer that serves more than that norm, and a gain near zero keeps this from "
            "being undone. Give the norm x.clone() in place of x, or use torch_ethosu.compile"
        )
    weight = editor.attribute(layer.all_input_nodes[1])
    axis = int("transpose" in str(layer.target))
    _store(editor, layer.args[1], (weight.movedim(axis, -1) / scale).movedim(-1, axis))
    if had_bias:
        bias = editor.attribute(layer.all_input_nodes[2])
        _store(editor, layer.args[2], (bias - shift) / scale + mean)


def _reinserted(editor: Editor, norm: _Norm, operand: Node) -> Node:
    with editor.graph.inserting_before(operand.next):
        tensors = [editor.graph.get_attr(each) if each else None for each in norm.attributes]
        for node in filter(None, tensors):
            node.meta["val"] = editor.fake(editor.attribute(node))
        arguments = (operand, *tensors, False, 0.0, norm.eps, False)
        return editor.call(operand, aten.batch_norm.default, *arguments)


@torch.no_grad()
def restore_batch_norms(editor: Editor) -> None:
    graph = editor.graph
    calls = {node.name: node for node in graph.nodes if node.op == "call_function"}
    calls[_RESULT] = graph.output_node()
    wiring = _wiring_before_folding(editor.module, calls)
    if wiring is None or not (names := wiring.misfolded()):
        return
    layers = {name: calls[wiring.layer_of(name)] for name in names}
    has_bias = {layer: len(wiring.reads[layer.name]) > 2 for layer in layers.values()}
    # Only the first norm changes a weight. torchao drops any later one.
    first = {layers[name].args[1]: name for name in reversed(names)}
    for name in sorted(first.values(), key=names.index, reverse=True):
        _restore_weights(editor, layers[name], wiring.norms[name], has_bias[layers[name]])
    for layer in (layer for layer, has in has_bias.items() if not has):
        layer.update_arg(2, None)
    restored: dict[str, Node] = {}
    for name in names:
        norm = wiring.norms[name]
        restored[name] = _reinserted(editor, norm, restored.get(norm.operand, layers[name]))
    for name, node in calls.items():
        before = iter(wiring.reads[name])
        node.args, node.kwargs = map_arg(
            (node.args, node.kwargs),
            lambda x, before=before: restored.get(next(before, ""), x),  # type: ignore[misc]
        )
