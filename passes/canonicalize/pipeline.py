"""Brings a float model into the operators that have rules, before any observer goes in."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload
from torch_ethosu.passes.canonicalize import fold_affine, while_loops
from torch_ethosu.passes.canonicalize.control_flow import inline_subgraphs
from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, NoRule, is_pure, is_selected
from torch_ethosu.passes.canonicalize.functionalize import counts_batches, remove_aliasing
from torch_ethosu.passes.canonicalize.hoist_slices import split_before_joining
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import aten, dtype_of, is_float, origin_of
from torch_ethosu.passes.ir.refusal import Reason
from torch_ethosu.passes.legalize.patterns import match_normalisation
from torch_ethosu.passes.legalize.registry import VALUE, decompositions, rule_of
from torch_ethosu.passes.legalize.rules.norm import unit_length
from torch_ethosu.passes.legalize.rules.reduce import axes_of

_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)

_MIX_TYPES = (aten.cat.default, aten.sum.dim_IntList, aten.mean.dim, aten.cumsum.default)


def _trains(node: Node) -> bool:
    if node.target is aten.dropout.default:
        return bool(node.args[1] and node.args[2])
    if node.target is aten.batch_norm.default:
        return bool(node.args[5]) and node.args[3] is not None
    return counts_batches(node)


def check_model(editor: Editor) -> None:
    for node in editor.graph.nodes:
        value = node.meta.get("val")
        if _trains(node) and is_selected(node) and not editor.trainable:
            raise ValueError(
                f"the model is in training mode ({origin_of(node)}): call .eval() before export"
            )
        if node.op == "placeholder" and isinstance(value, Tensor | torch.SymInt):
            sizes = value.shape if isinstance(value, Tensor) else [value]
            if any(
                isinstance(size, torch.SymInt) and not size.node.expr.is_number for size in sizes
            ):
                raise ValueError(
                    f"input '{node.name}' has a dynamic shape, and a command stream is compiled "
                    "for fixed ones: export without dynamic_shapes, one method for each shape"
                )
        if (
            node.op in ("placeholder", "get_attr")
            and node.users
            and dtype_of(node) in _OTHER_FLOATS
        ):
            raise TypeError(
                f"'{node.target}' is {dtype_of(node)}, and ExecuTorch quantizes only float32: "
                "call .float() on the model and its inputs before export"
            )


def _drop_assertions(editor: Editor) -> None:
    """They repeat what export already proved, and would keep float tensors alive."""
    for node in editor.graph.find_nodes(
        op="call_function", target=aten._assert_tensor_metadata.default
    ):
        editor.graph.erase_node(node)


def _drop_aliases(editor: Editor) -> None:
    for node in editor.graph.find_nodes(op="call_function", target=aten.alias.default):
        editor.replace(node, node.args[0])


def find_constants(editor: Editor) -> None:
    written = {
        n.args[0] for n in editor.graph.nodes if n.target is aten.copy_.default or counts_batches(n)
    }
    for node in editor.graph.nodes:
        if (
            node.op == "get_attr"
            and node not in written
            and isinstance(editor.attribute(node), Tensor)
        ):
            node.meta.setdefault("val", editor.fake(editor.attribute(node)))
            editor.adopt_attribute(node)
        elif VALUE in node.meta:  # an operand of a loop's body
            editor.constants[node] = node.meta[VALUE]
        elif is_pure(node.target) and all(x in editor.constants for x in node.all_input_nodes):
            editor.constants.setdefault(node, None)


def _leave_other_floats(editor: Editor) -> None:
    for node in filter(is_selected, editor.graph.nodes):
        varying = (x for x in (node, *node.all_input_nodes) if x not in editor.constants)
        if other := next((dtype_of(x) for x in varying if dtype_of(x) in _OTHER_FLOATS), None):
            node.meta[CONFIG] = None
            nodes.refuse(
                node, Reason.DATA_TYPE, f"it works on {other}, and only float32 can be quantized"
            )


def _same_call(a: Node, b: Node) -> bool:
    return (
        a.target is b.target and nodes.arguments(a) == nodes.arguments(b) and a.kwargs == b.kwargs
    )


def _expand(editor: Editor) -> None:
    """Fold constants, apply expansions, and decompose what has no rule if its pieces all have."""
    for node in list(editor.graph.nodes):
        op = node.target
        if not isinstance(op, OpOverload) or op._schema.is_mutable or node._erased:
            continue
        settled = rule_of(op) and op not in decompositions() and op is not aten.view.default
        if node in editor.constants or all(n in editor.constants for n in node.all_input_nodes):
            settled = False
        if settled or not is_selected(node):
            continue
        with contextlib.suppress(NoRule):
            new = editor.trace(node, op, *node.args, **node.kwargs)
            if not (isinstance(new, Node) and _same_call(new, node)):  # it keeps its name
                editor.replace(node, new)
    editor.sweep()


def _cast_mixed_operands(editor: Editor) -> None:
    """An integer tensor that meets real ones becomes real first, so that it gets an observer."""
    for node in list(editor.graph.nodes):
        op = node.target
        if not (is_selected(node) and rule_of(op) and isinstance(op, OpOverload)):
            continue
        mixes = torch.Tag.pointwise in op.tags or op in _MIX_TYPES
        operands = [n for n in node.all_input_nodes if n not in editor.constants]
        if (
            mixes
            and op is not aten._to_copy.default
            and (is_float(node) or any(map(is_float, operands)))
        ):
            for operand in operands:
                if not is_float(operand) and not (
                    op is aten.where.self and operand is node.args[0]
                ):
                    with editor.graph.inserting_before(node):
                        cast = editor.call(
                            node, aten._to_copy.default, operand, dtype=torch.float32
                        )
                    node.replace_input_with(operand, cast)


def _spelling(node: Node) -> str:
    """The same for two calls that differ only in how their arguments were written."""
    if not isinstance(node.target, OpOverload):
        return repr(node.args)
    args, kwargs = nodes.bind(node.target, node.args, node.kwargs)
    if node.target in (aten.mean.dim, aten.sum.dim_IntList, aten.amax.default):
        args[1] = axes_of(nodes.example(args[0]).dim(), args[1])
    return repr((args, kwargs))


def _merge_duplicates(editor: Editor) -> None:
    first: dict[object, Node] = {}
    for node in list(editor.graph.nodes):
        if (
            is_selected(node)
            and rule_of(node.target)
            and is_pure(node.target)
            and not _trains(node)
        ):
            key = (node.target, _spelling(node), id(node.meta[CONFIG]))
            if first.setdefault(key, node) is not node and node.target is not aten.clone.default:
                editor.replace(node, first[key])


def _recognise_norms(editor: Editor) -> None:
    for node in list(editor.graph.nodes):
        if is_selected(node) and (found := match_normalisation(node, editor.value)):
            editor.replace(
                node, editor.trace(node, unit_length, found.x, found.axes, found.eps, found.factor)
            )
    editor.sweep()


def _narrow_int64(editor: Editor) -> None:
    """Casts to int32 and back mark where an int64 tensor may cross a delegate's border."""

    def runs(node: Node) -> bool:
        node = node.all_input_nodes[0] if nodes.is_getitem(node) else node
        return is_selected(node) and rule_of(node.target) is not None

    for node in list(editor.graph.nodes):
        if (
            dtype_of(node) is not torch.int64
            or node in editor.constants
            or nodes.is_conversion(node)
        ):
            continue
        users = [u for u in node.users if (runs(node) or runs(u)) and not nodes.is_conversion(u)]
        users = [u for u in users if u.target is not aten.copy_.default or u.args[0] is not node]
        if users:
            with editor.graph.inserting_before(min(users)):
                narrow = editor.call(
                    node if runs(node) else users[0], aten._to_copy.default, node, dtype=torch.int32
                )
            for user in users:
                with editor.graph.inserting_before(user):
                    wide = editor.call(user, aten._to_copy.default, narrow, dtype=torch.int64)
                user.replace_input_with(node, wide)


def _private_copy(editor: Editor, node: Node) -> Node:
    copy = editor.graph.node_copy(
        node, lambda n: _private_copy(editor, n) if n in editor.constants else n
    )
    editor.constants[copy] = editor.constants[node]
    return copy


def _unshare_constants(editor: Editor) -> None:
    """Two readers of one weight may end up in different partitions, each needing all of it."""
    for node in list(editor.graph.nodes):
        if is_selected(node) and node not in editor.constants:
            for operand in node.all_input_nodes:
                computed = operand.op == "call_function"
                if operand in editor.constants and (len(operand.users) > 1 or computed):
                    with editor.graph.inserting_before(node):
                        node.replace_input_with(operand, _private_copy(editor, operand))
    editor.sweep()


def _check_weights(editor: Editor) -> None:
    for node in filter(is_selected, editor.graph.nodes):
        rule = rule_of(node.target)
        for operand in node.all_input_nodes if rule else ():
            value = editor.value(operand)
            if rule is None or value is None or value.isfinite().all():
                continue
            if rule.weights(node) or value.isnan().any():
                raise ValueError(
                    f"the weights '{operand.target}' of {origin_of(node)} hold NaN or infinity"
                )


def _rebuild_loops(editor: Editor) -> None:
    while_loops.rebuild_bodies(editor, canonicalize)


STEPS = [
    check_model,
    inline_subgraphs,
    while_loops.add_flags,
    _drop_assertions,
    remove_aliasing,
    _drop_aliases,
    find_constants,
    _leave_other_floats,
    _expand,
    _cast_mixed_operands,
    _merge_duplicates,
    _recognise_norms,
    split_before_joining,
    _check_weights,
    fold_affine.fold_into_weights,
    _rebuild_loops,
    _narrow_int64,
    _unshare_constants,
]


def canonicalize(editor: Editor) -> None:
    with torch.no_grad():
        for step in STEPS:
            step(editor)
