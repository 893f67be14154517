"""Evaluates calls whose operands are all constant, keeping the scales of quantized weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torch_ethosu._support.compat import OpOverload, tree_leaves, tree_map, tree_map_only
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, DEQUANTIZE_CHANNELS
from torch_ethosu.passes.legalize.calls import Call
from torch_ethosu.passes.legalize.dequantized import Dequantized
from torch_ethosu.passes.legalize.registry import Role, rule_of
from torch_ethosu.passes.legalize.tensors import Const, Real


def can_fold(call: Call, args: Any, kwargs: Any) -> bool:
    """Returns whether the call is a deterministic operator on constants alone."""
    if not isinstance(call.op, OpOverload) or torch.Tag.nondeterministic_seeded in call.op.tags:
        return False
    return all(isinstance(x, Const) for x in tree_leaves((args, kwargs)) if isinstance(x, Real))


def fold(call: Call, args: Any, kwargs: Any) -> Any:
    """Runs the call on the CPU, and returns its results as ``Const``.

    A dequantized constant remembers each element's scale, and data movement moves those along, so
    that a rule can give the NPU exactly the weights that the quantizer chose.
    """

    def run(tensor_of: Callable[[Const], torch.Tensor]) -> Any:
        positional, keywords = tree_map_only(Const, tensor_of, (args, kwargs))
        if "device" in keywords:
            keywords = keywords | {"device": "cpu"}
        return call.op(*positional, **keywords)

    if call.op in (DEQUANTIZE, DEQUANTIZE_CHANNELS):
        integers, scale, zero_point = (
            x.tensor if isinstance(x, Const) else torch.as_tensor(x or 0) for x in args[:3]
        )
        shape = [-1 if scale.dim() and axis == args[3] else 1 for axis in range(integers.dim())]
        scales = scale.float().reshape(shape).expand(integers.shape)
        is_weight = integers.dtype is torch.int8 and integers.numel() and not zero_point.any()
        is_plain = kwargs.get("out_dtype") is None and ((scale > 0) & scale.isfinite()).all()
        if is_weight and is_plain:
            return Dequantized(integers, scales)
        return Const(run(lambda x: x.tensor), scales)
    result = run(lambda x: x.tensor)
    rule, first = rule_of(call.op), args[0] if args else None
    is_data_movement = rule is not None and rule.role_of(call.node) is Role.DATA_MOVEMENT
    if is_data_movement and isinstance(first, Const) and first.scales is not None:
        scales = first.scales.contiguous()
        return tree_map(Const, result, run(lambda x: scales if x is first else x.tensor))
    return tree_map_only(torch.Tensor, Const, result)
