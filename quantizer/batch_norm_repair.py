"""Prevents or undoes torchao's folding of batch norms, where it changes what a model computes.

``prepare_pt2e`` folds before it calls any quantizer, also into a layer whose result or weights have
a second reader, as in pre-activation and siamese networks.

``shield_batch_norms`` prevents the folding, and ``compile`` always calls it. For a user who calls
``prepare_pt2e`` without it, ``restore_batch_norms`` undoes the folding.
The folded graph keeps no trace of the norms, but FX
keeps the Python source of every graph that it has compiled, so the original is read from there.
"""

from __future__ import annotations

import ast
import operator
import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_ethosu._support.compat import OpOverload, generated_sources, names_ever_used
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.canonicalize.fold_affine import BATCH_NORMS
from torch_ethosu.passes.fx.edit import add_call
from torch_ethosu.passes.fx.nodes import aten, attribute

# The position of epsilon among the arguments of each batch norm operator.
_EPS_POSITION = {"batch_norm": 7, "_native_batch_norm_legit_no_training": 6}
# A float32 bias cannot be recovered if the norm's shift is more than this many times its scale.
_MAX_CANCELLATION = 1e4
# The name under which the output node is listed among the calls.
_OUTPUT = "return"
_PREVENTION = (
    "Export again and pass torch_ethosu.shield_batch_norms(exported.module()) to prepare_pt2e, "
    "or use torch_ethosu.compile"
)


def shield_batch_norms(module: GraphModule) -> GraphModule:
    """Hides every batch norm from the folding in ``prepare_pt2e``, and returns the same module.

    ``module`` comes from ``ExportedProgram.module()``. ``EthosUQuantizer`` later folds the norms
    that are safe to fold.

    Before:  batch_norm(conv(x))
    After:   batch_norm(alias(conv(x)))
    """
    for node in list(module.graph.nodes):
        if node.target in BATCH_NORMS:
            source = node.all_input_nodes[0]
            with module.graph.inserting_before(node):
                alias = add_call(module.graph, aten.alias.default, (source,), meta=source.meta)
            node.update_arg(0, alias)
    module.recompile()
    return module


class _Norm(NamedTuple):
    """A batch norm that torchao has removed from the graph."""

    operand: str
    #: The attributes that hold its weight, bias, mean and variance.
    attributes: list[str | None]
    eps: float


def _path(expression: ast.expr) -> str:
    """Returns an expression's dotted name: ``self.0.weight`` for ``getattr(self, "0").weight``."""
    match expression:
        case ast.Attribute(value=owner, attr=name):
            return f"{_path(owner)}.{name}"
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=str(name))]):
            return f"{_path(owner)}.{name}"
    return getattr(expression, "id", "")


def _key(node: Node, calls: dict[str, Node]) -> str | None:
    """Returns what identifies an operand in any source of its graph. An input has nothing."""
    if node.op == "get_attr":
        return f"self.{node.target}"
    return node.name if node.name in calls else None


def _has_added_bias(operands: list[Node]) -> bool:
    """Returns whether a layer's bias has the name that torchao gives where there was none."""
    return len(operands) == 3 and operands[2].target == f"{operands[1].target}_bias"


class _EarlierGraph:
    """A graph parsed from its Python source. ``present`` names the calls that exist today."""

    def __init__(self, source: str, present: set[str]) -> None:
        forward = next(f for f in ast.parse(source).body if isinstance(f, ast.FunctionDef))
        #: The expression that computes each node.
        self.values: dict[str, ast.expr] = {}
        known = {argument.arg for argument in forward.args.args[1:]}
        for line in forward.body:
            match line:
                case ast.Return(value=ast.expr() as value):
                    self.values[_OUTPUT] = value
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self.values.setdefault(name, value)  # the second assignment frees it
                case ast.Assign(targets=[ast.Tuple(elts=inputs)]):
                    known.update(map(_path, inputs))
        known.update(self.values)
        #: The operands of each node, in order.
        self.reads = {}
        for name, value in self.values.items():
            found = [x for x in ast.walk(value) if isinstance(x, ast.Name) and x.id in known]
            self.reads[name] = [x.id for x in sorted(found, key=lambda x: x.col_offset)]
        gone = (name for name in self.values if name not in present)
        self.norms = {name: norm for name in gone if (norm := self._parse_norm(self.values[name]))}

    def _parse_norm(self, value: ast.expr) -> _Norm | None:
        """Returns the batch norm that an expression calls, if it calls one."""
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
        return _Norm(
            _path(value.args[0]), attributes, ast.literal_eval(value.args[_EPS_POSITION[wanted]])
        )

    def _attribute(self, name: str) -> str | None:
        """Returns the attribute that a name stands for, or None for an input."""
        path = _path(self.values[name]) if name in self.values else ""
        return path if path.startswith("self.") else None

    def layer_of(self, name: str) -> str:
        """Returns the layer that a removed norm was folded into. Other names are unchanged."""
        return self.layer_of(self.norms[name].operand) if name in self.norms else name

    def folds_into(self, calls: dict[str, Node], buffers: set[str]) -> bool:
        """Returns whether folding this graph's norms gives the graph that has these calls."""
        for name, node in calls.items():
            operands: list[Node] = []
            map_arg((node.args, node.kwargs), operands.append)
            if name not in self.reads:
                return False
            if len(self.reads[name]) == 2 and _has_added_bias(operands):
                operands.pop()
            now = [_key(x, calls) for x in operands]
            before = (self.layer_of(x) for x in self.reads[name])
            if now != [x if x in calls else self._attribute(x) for x in before]:
                return False
            called = _path(getattr(self.values[name], "func", self.values[name]))
            if isinstance(node.target, OpOverload) and called != f"torch.ops.{node.target}":
                return False
        return all(
            self.layer_of(name) in calls and {*norm.attributes[2:]} <= buffers
            for name, norm in self.norms.items()
        )

    def wrongly_folded(self) -> list[str]:
        """Returns the norms whose layer, or its weight or bias, had another reader."""
        readers = Counter(x for reads in self.reads.values() for x in reads)
        norms_per_layer = Counter(map(self.layer_of, self.norms))
        found = []
        for name in self.norms:
            layer = self.layer_of(name)
            changed = (layer, *self.reads[layer][1:])
            if norms_per_layer[layer] > 1 or any(readers[x] > 1 for x in changed):
                found.append(name)
        return found

    def repair(self, calls: dict[str, Node]) -> object:
        """Returns all that decides how the folding is undone, to compare two graphs by."""
        names = self.wrongly_folded()
        readers = [(name, i, x) for name in calls for i, x in enumerate(self.reads[name])]
        return [(name, self.norms[name]) for name in names], [r for r in readers if r[2] in names]


def _graph_before_folding(model: GraphModule, calls: dict[str, Node]) -> _EarlierGraph | None:
    """Returns the graph that torchao folded into this one, or None if it folded nothing.

    The sources are those of all models in this process, and nothing says which is this model's. So
    it raises unless all that could be agree on what to undo.
    """
    is_norm = re.compile(rf"({'|'.join(_EPS_POSITION)})(_default)?(_\d+)?").fullmatch
    names = names_ever_used(model.graph)
    removed = [name for name in names if is_norm(name) and name not in calls]
    if not removed:
        return None
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    # A quick test before parsing: the source must assign those norms and the last few calls.
    marks = [f" {name} = " for name in [*removed, *[*calls][-4:-1]]]
    sources = (s for s in dict.fromkeys(generated_sources()) if all(mark in s for mark in marks))
    graphs = (_EarlierGraph(source, set(calls)) for source in sources)
    found = [g for g in graphs if names.issuperset(g.norms) and g.folds_into(calls, buffers)]
    if any(graph.repair(calls) != found[0].repair(calls) for graph in found[1:]):
        norm = next(g.norms[name] for g in found for name in g.wrongly_folded())
        raise ValueError(
            f"prepare_pt2e folded the batch norm '{str(norm.attributes[2]).rpartition('.')[0]}', "
            "and whether that changed the model cannot be told: this process has also exported a "
            f"similar model, in which the layer before the norm has other readers. {_PREVENTION}"
        )
    return found[0] if found else None


def _restore_weights(editor: Editor, layer: Node, norm: _Norm, had_bias: bool) -> None:
    """Divides a norm out of a layer's weight and bias.

    They are changed in place: the folding made these tensors, so they are not the caller's.
    """

    def read(name: str | None, default: float) -> Any:
        return operator.attrgetter(name)(editor.module).double() if name else default

    gain, shift, mean, variance = map(read, norm.attributes, (1.0, 0.0, 0.0, 1.0))
    scale = gain / (variance + norm.eps).sqrt()
    min_scale = abs(shift) / _MAX_CANCELLATION if had_bias else 0.0
    if (scale.abs() <= min_scale + torch.finfo(torch.float32).tiny ** 0.5).any():
        raise ValueError(
            f"prepare_pt2e folded the batch norm '{str(norm.attributes[2]).rpartition('.')[0]}' "
            "into a layer whose result or weights are also used elsewhere, which changes the "
            "model. This cannot be undone, because the norm has a weight near zero. " + _PREVENTION
        )
    weight = attribute(layer.all_input_nodes[1])
    axis = 1 if "transpose" in str(layer.target) else 0  # of the output channels
    weight.copy_((weight.movedim(axis, -1) / scale).movedim(-1, axis))
    if had_bias:
        bias = attribute(layer.all_input_nodes[2])
        bias.copy_((bias - shift) / scale + mean)


def _insert_norm(editor: Editor, norm: _Norm, operand: Node) -> Node:
    """Adds the batch norm again, right after its operand."""
    with editor.graph.inserting_before(operand.next):
        tensors = [editor.graph.get_attr(each) if each else None for each in norm.attributes]
        for node in filter(None, tensors):
            node.meta["val"] = editor.fake(attribute(node))
        arguments = (operand, *tensors, False, 0.0, norm.eps, False)
        return editor.call(operand, aten.batch_norm.default, *arguments)


@torch.no_grad()
def restore_batch_norms(editor: Editor) -> None:
    """Puts back each batch norm that torchao folded into a layer with another reader.

    Before:  y = conv(x, folded_weight); y + y
    After:   y = conv(x, weight); batch_norm(y) + y
    """
    graph = editor.graph
    calls = {node.name: node for node in graph.nodes if node.op == "call_function"}
    calls[_OUTPUT] = graph.output_node()
    earlier = _graph_before_folding(editor.module, calls)
    if earlier is None or not (names := earlier.wrongly_folded()):
        return
    layers = {name: calls[earlier.layer_of(name)] for name in names}
    has_bias = {layer: len(earlier.reads[layer.name]) > 2 for layer in layers.values()}
    # Only the first norm changes a weight. torchao drops any later one.
    first = {layers[name].args[1]: name for name in reversed(names)}
    for name in sorted(first.values(), key=names.index, reverse=True):
        _restore_weights(editor, layers[name], earlier.norms[name], has_bias[layers[name]])
    for layer, had_bias in has_bias.items():
        if not had_bias:
            layer.update_arg(2, None)
    restored: dict[str, Node] = {}
    for name in names:
        norm = earlier.norms[name]
        restored[name] = _insert_norm(editor, norm, restored.get(norm.operand, layers[name]))
    # Each operand that was one of these norms becomes that norm again.
    for name, node in calls.items():
        before = iter(earlier.reads[name])
        node.args, node.kwargs = map_arg(
            (node.args, node.kwargs),
            lambda x, before=before: restored.get(next(before, ""), x),  # type: ignore[misc]
        )
