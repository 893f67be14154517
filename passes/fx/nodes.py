"""Reads FX nodes, in the ATen dialect or the edge one."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ethosu._support.compat import (
    OpOverload,
    OpOverloadPacket,
    name_of,
    overload_name_of,
    schema_of,
    unwrap_edge_operator,
)
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Reason, Refusal

aten, _quantized = torch.ops.aten, torch.ops.quantized_decomposed
QUANTIZE, DEQUANTIZE = (
    _quantized.quantize_per_tensor.default,
    _quantized.dequantize_per_tensor.default,
)
DEQUANTIZE_CHANNELS = _quantized.dequantize_per_channel.default
QUANTIZERS = (QUANTIZE, _quantized.quantize_per_channel.default)
DEQUANTIZERS = (DEQUANTIZE, DEQUANTIZE_CHANNELS)
# What a delegate can take and return: the firmware copies 1-, 2- and 4-byte integers only.
BOUNDARY_TYPES = (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32)
# Keys of ``node.meta["custom"]``. Saved programs hold them, so they must not change.
_REFUSAL_CODE, _REFUSAL_TEXT = "torch_ethosu_reason", "torch_ethosu_note"
_WRITTEN_AS = "torch_ethosu_operator"
_IS_CONVERSION = "torch_ethosu_conversion"
_BITS = "torch_ethosu_bits"
_DIM_ORDER_OPERATORS = {
    "_to_dim_order_copy": aten._to_copy.default,
    "_clone_dim_order": aten.clone.default,
}
_TORCH = str(Path(torch.__file__).parent)

#: A function that returns the value of a constant node, and None for any other node.
Constants = Callable[[Node], torch.Tensor | None]


@functools.cache
def plain_operator(op: OpOverload) -> OpOverload:
    """Returns the ATen operator that a ``*_copy`` view or a dim-order operator stands for."""
    name, overload = name_of(op), overload_name_of(op)
    if op.namespace == "dim_order_ops":
        return _DIM_ORDER_OPERATORS.get(name, aten.empty_like.default)
    if op.namespace == "aten" and torch.Tag.view_copy in op.tags:
        return getattr(getattr(aten, name.removesuffix("_copy")), overload, op)
    return op


def operator_of(node: Node) -> Any:
    """Returns the ATen operator that a node calls in either dialect, or None if it is no call."""
    if node.op != "call_function":
        return None
    target = unwrap_edge_operator(node.target)
    return plain_operator(target) if isinstance(target, OpOverload) else target


def bind(op: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Returns all positional arguments, defaults included, and the keyword-only ones given."""
    positional, keywords = [], {}
    for index, argument in enumerate(schema_of(op).arguments):
        given = (
            args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        )
        if not argument.kwarg_only:
            positional.append(given)
        elif argument.name in kwargs:
            keywords[argument.name] = given
    return positional, keywords


def arguments(node: Node) -> list[Any]:
    """Returns the positional arguments of a call, with defaults filled in."""
    return bind(operator_of(node), node.args, node.kwargs)[0]


def example(node: Node) -> Any:
    """Returns the fake tensor of a node's result, or the first if it has several."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, list | tuple) and value else value


def attribute(node: Node) -> Any:
    """Returns the tensor or submodule that a ``get_attr`` node reads."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def owner_of(module: torch.nn.Module, path: Any) -> tuple[torch.nn.Module, str]:
    """Returns the submodule that holds the attribute at a dotted path, and its name there."""
    prefix, _, name = str(path).rpartition(".")
    return module.get_submodule(prefix), name


def results_of(graph: Graph) -> Any:
    """Returns what a graph's output node holds."""
    return graph.output_node().args[0]


def is_channels_last(x: torch.Tensor) -> bool:
    """Returns whether a tensor lies in memory as NHWC, and that differs from NCHW."""
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def dtype_of(node: Node) -> torch.dtype | None:
    """Returns the type of a node's result, or None if that is not a single tensor."""
    value = node.meta.get("val")
    return value.dtype if isinstance(value, torch.Tensor) else None


def is_float(node: Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_floating_point


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_conversion(node: Node) -> bool:
    """Returns whether the node only converts a tensor, as the CPU must at a partition boundary.

    These are quantize and dequantize, casts between int32 and int64, the copy into an input that
    the model writes, and the nodes given to ``mark_as_conversion``.
    """
    op = operator_of(node)
    if op is aten.copy.default:
        destination = node.all_input_nodes[0]
        is_last = all(user.op == "output" or operator_of(user) is op for user in node.users)
        return destination.op == "placeholder" and is_last
    if op is aten._to_copy.default:
        return {dtype_of(node), dtype_of(node.all_input_nodes[0])} == {torch.int32, torch.int64}
    return op in (QUANTIZE, DEQUANTIZE) or _IS_CONVERSION in node.meta.get("custom", {})


def mark_as_conversion(node: Node) -> None:
    """Marks a node that we added to copy or reorder data on the CPU. It is no fallback."""
    node.meta["custom"] = {_IS_CONVERSION: True}


def require_bits(node: Node, bits: int) -> None:
    """Records that a node's result needs 16 or 32 bits, whatever its quantization config."""
    node.meta["custom"] = {**node.meta.get("custom", {}), _BITS: bits}


def required_bits(node: Node) -> int | None:
    """Returns what ``require_bits`` recorded on the node, or on the one that it comes from."""
    return node.meta.get("custom", {}).get(_BITS)


def refuse(node: Node, code: Reason, text: str) -> None:
    """Records on a node that it stays on the CPU, and why.

    Export and decomposition keep ``meta["custom"]``, and ``torch.export.save`` writes it as JSON.
    """
    refusal = {_REFUSAL_CODE: code.value, _REFUSAL_TEXT: text}
    node.meta["custom"] = {**node.meta.get("custom", {}), **refusal}


def refusal_of(node: Node) -> Refusal | None:
    """Returns the refusal that ``refuse`` recorded on a node, if any."""
    custom = node.meta.get("custom", {})
    if _REFUSAL_TEXT not in custom:
        return None
    # Programs saved by earlier releases hold only the text.
    code = custom.get(_REFUSAL_CODE, Reason.NOT_QUANTIZED.value)
    return Refusal(Reason(code), custom[_REFUSAL_TEXT])


def modules_of(node: Node) -> list[tuple[str, str]]:
    """Returns the path and the class name of each module around a node, outermost first."""
    found = []
    for path, kind in (node.meta.get("nn_module_stack") or {}).values():
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
        found.append((re.sub(r"^L\['self'\]\.?", "", path), name))
    return found


def is_in_module(node: Node, name: str) -> bool:
    """Returns whether the node comes from the module with this path, or from one inside it."""
    # A ModuleList is never called, so it is on no stack, and only a prefix can match it.
    return any(path == name or path.startswith(f"{name}.") for path, _ in modules_of(node))


def is_in_module_type(node: Node, kind: type) -> bool:
    """Returns whether the node comes from inside a module of exactly this class."""
    return any(name == f"{kind.__module__}.{kind.__qualname__}" for _, name in modules_of(node))


def is_operator(item: object) -> bool:
    """Returns whether this is an operator or one of its overloads, in either dialect."""
    return isinstance(unwrap_edge_operator(item), OpOverload | OpOverloadPacket)


def was_operator(node: Node, op: Any) -> bool:
    """Returns whether the node comes from a call of this operator, perhaps by decomposition."""
    name = node.meta.get("custom", {}).get(_WRITTEN_AS, "")
    return str(op) in (name, name.rpartition(".")[0])


def remember_operator(node: Node) -> None:
    """Records the operator that the user wrote. The nodes of its decomposition inherit it."""
    node.meta["custom"] = {_WRITTEN_AS: str(node.target), **node.meta.get("custom", {})}


def calls_operator(node: Node, op: Any) -> bool:
    """Returns whether the node calls this overload, or any overload of this operator."""
    own = operator_of(node)
    if not isinstance(own, OpOverload):
        return own is op
    wanted = unwrap_edge_operator(op)
    if isinstance(wanted, OpOverloadPacket):
        return any(own is plain_operator(getattr(wanted, name)) for name in wanted.overloads())
    return isinstance(wanted, OpOverload) and own is plain_operator(wanted)


def origin_of(node: Node) -> Origin:
    """Returns the operator, module and line of the user's code that a node comes from."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    user_frames = [frame for frame in frames if not frame[0].startswith((_TORCH, "<"))] or frames
    modules = modules_of(node)
    op = operator_of(node)
    name = str(op) if isinstance(op, OpOverload) else getattr(op, "__name__", str(node.target))
    name = node.meta.get("custom", {}).get(_WRITTEN_AS, name)
    source = ":".join(user_frames[-1]) if user_frames else ""
    return Origin(node.name, name, modules[-1][0] if modules else "", source)
