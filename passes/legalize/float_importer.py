"""What the importer does differently in TOSA's float profile: the boundary, and each call."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from torch_ethosu._support.compat import tree_leaves, tree_map_only
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.ir import DType, Value, build, ops
from torch_ethosu.passes.ir.refusal import Reason, Unsupported
from torch_ethosu.passes.ir.target import Profile, Target
from torch_ethosu.passes.legalize import plain
from torch_ethosu.passes.legalize.boundary import memory_order
from torch_ethosu.passes.legalize.calls import Call
from torch_ethosu.passes.legalize.plain import BOOL, FLOAT, Plain, PlainConst
from torch_ethosu.passes.legalize.qparams import INT32, INTEGER_QPARAMS
from torch_ethosu.passes.legalize.registry import Context, rule_of
from torch_ethosu.passes.legalize.step_functions import feeds_a_step
from torch_ethosu.passes.legalize.tensors import Const, Real

_FORMS = {torch.float32: FLOAT, torch.bool: BOOL, torch.int32: INT32}


def import_input(node: Node) -> tuple[Value, Real]:
    """Returns the IR input for a tensor, and that tensor with PyTorch's shape."""
    example, order = node.meta["val"], memory_order(node)
    kind, shape = example.dtype, tuple(example.shape[axis] for axis in order) or (1,)
    graph_input = value = ops.INPUT(
        shape=shape, dtype=(_FORMS.get(kind) or INTEGER_QPARAMS[kind]).dtype
    )
    if kind not in _FORMS:
        value = ops.CAST(value, dtype=DType.FP32)
    x = Plain.of(plain.wrapped(value, kind) if kind is torch.uint8 else value, kind)
    return graph_input, plain.computed(
        x.permute(build.inverse(order)) if order else x.reshape(()), kind
    )


def import_output(node: Node, result: Real) -> Value:
    """Returns the IR output that holds ``result`` in the node's data type and memory order."""
    kind = node.meta["val"].dtype
    result = result.permute(memory_order(node)) if result.rank else result.reshape((1,))
    if kind in _FORMS:
        return result.to(_FORMS[kind])
    value = result.to(FLOAT)
    if kind is torch.uint8:  # TOSA's types are signed, and the bytes are the same
        value = plain.wrapped(value, torch.int8)
    return ops.CAST(value, dtype=INTEGER_QPARAMS[kind].dtype)


def _check_type(kind: torch.dtype) -> None:
    if kind is not torch.float32 and kind not in INTEGER_QPARAMS:
        raise Unsupported(Reason.DATA_TYPE, f"it works on {kind}, and float32 is the only float")


def finish_result(node: Node, result: Any) -> Any:
    """Builds a rule's result with the node's shape and type."""
    value = node.meta["val"]
    if result is None:
        raise Unsupported(Reason.ARGUMENTS, "only its first result can be computed in TOSA")
    if not isinstance(value, torch.Tensor) or isinstance(result, Const):
        return result
    _check_type(value.dtype)
    result = Plain.of(result) if isinstance(result, Value) else result
    return plain.computed(result.reshape(tuple(value.shape)), value.dtype)


def apply_rule(call: Call, args: Any, kwargs: Any, target: Target) -> Any:
    """Lowers a call by its float rule, which may return an IR value for a float tensor."""
    rule, example = rule_of(call.op, Profile.FP), nodes.example(call.node)
    if rule is None or rule.lower is None:
        raise Unsupported(Reason.NO_RULE, "TOSA's float profile has no such operation")
    _check_type(example.dtype)
    if 0 in example.shape:
        raise Unsupported(Reason.ARGUMENTS, "its result is empty")
    for x in tree_leaves((args, kwargs)):
        if isinstance(x, Const) and (x.rank or x.tensor.is_complex()):  # a number is float64
            _check_type(x.tensor.dtype)
    context = Context(target, call.op, tuple(example.shape), example.dtype, is_result=False)
    context.feeds_a_step = lambda: feeds_a_step(call.node)
    args, kwargs = tree_map_only(Const, lambda x: PlainConst(x.tensor), (args, kwargs))
    return rule.lower(context, *args, **kwargs)
