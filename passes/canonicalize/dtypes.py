"""Handles the data types that the NPU lacks, and operators that mix integers with floats."""

from __future__ import annotations

import torch
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload
from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, is_selected
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.nodes import aten, dtype_of, is_float
from torch_ethosu.passes.ir.refusal import Reason
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.legalize.registry import rule_of

#: The float types that cannot be quantized.
OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
# Besides the pointwise operators, these promote an integer operand to float.
_PROMOTING = (aten.cat.default, aten.sum.dim_IntList, aten.mean.dim, aten.cumsum.default)


def _cast(editor: Editor, like: Node, x: Node, dtype: torch.dtype) -> Node:
    return editor.call(like, aten._to_copy.default, x, dtype=dtype)


def refuse_other_floats(editor: Editor) -> None:
    """Keeps on the CPU each operator that reads or returns a float type other than float32."""
    for node in filter(is_selected, editor.graph.nodes):
        dtypes = [dtype_of(x) for x in (node, *node.all_input_nodes) if x not in editor.constants]
        if others := [dtype for dtype in dtypes if dtype in OTHER_FLOATS]:
            node.meta[CONFIG] = None
            verb = "lowered" if editor.profile is Profile.FP else "quantized"
            text = f"it works on {others[0]}, and only float32 can be {verb}"
            nodes.refuse(node, Reason.DATA_TYPE, text)


def _promotes_operands(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or rule_of(op) is None or op is aten._to_copy.default:
        return False
    return torch.Tag.pointwise in op.tags or op in _PROMOTING


def cast_mixed_operands(editor: Editor) -> None:
    """Makes the promotion of an integer operand to float explicit, so that it gets an observer.

    Before:  mul(floats, integers)
    After:   mul(floats, integers.to(float32))
    """
    for node in list(editor.graph.nodes):
        if not (is_selected(node) and _promotes_operands(node)):
            continue
        operands = [x for x in node.all_input_nodes if x not in editor.constants]
        if not (is_float(node) or any(map(is_float, operands))):
            continue
        for operand in operands:
            is_condition = node.target is aten.where.self and operand is node.args[0]
            if not is_float(operand) and not is_condition:
                with editor.graph.inserting_before(node):
                    node.replace_input_with(operand, _cast(editor, node, operand, torch.float32))


def _may_run_on_npu(node: Node) -> bool:
    call = node.all_input_nodes[0] if nodes.is_getitem(node) else node
    return is_selected(call) and rule_of(call.target) is not None


def narrow_int64(editor: Editor) -> None:
    """Passes each int64 tensor through int32, which gives the partitioner a place for a boundary.

    Before:  f(x); g(x)
    After:   y = x.to(int32); f(y.to(int64)); g(y.to(int64))

    A delegate cannot take or return int64. Calibration checks that the values fit.
    """
    for node in list(editor.graph.nodes):
        if dtype_of(node) is not torch.int64:
            continue
        if node in editor.constants or nodes.is_conversion(node):
            continue
        users = [
            user
            for user in node.users
            if (_may_run_on_npu(node) or _may_run_on_npu(user))
            and not nodes.is_conversion(user)
            and not state.writes_to(user, node)
        ]
        if not users:
            continue
        with editor.graph.inserting_before(min(users)):
            like = node if _may_run_on_npu(node) else users[0]
            narrow = _cast(editor, like, node, torch.int32)
        for user in users:
            with editor.graph.inserting_before(user):
                user.replace_input_with(node, _cast(editor, user, narrow, torch.int64))
