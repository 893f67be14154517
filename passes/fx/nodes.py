"""Reading FX nodes, in the ATen dialect or the edge one."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_ethosu._support.compat import OpOverload, OpOverloadPacket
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
_CONVERTS = "torch_ethosu_conversion"
_TORCH = str(Path(torch.__file__).parent)

#: The value of a constant node, or None for any other.
Constants = Callable[[Node], torch.Tensor | None]


@functools.cache
def _plain(op: OpOverload) -> OpOverload:
    name, overload = op._schema.name.partition("::")[2], op._overloadname
    if op.namespace == "dim_order_ops":
        return {"_to_dim_order_copy": aten._to_copy, "_clone_dim_order": aten.clone}.get(
            name, aten.empty_like
        ).default
    if op.namespace == "aten" and torch.Tag.view_copy in op.tags:
        return getattr(getattr(aten, name.removesuffix("_copy")), overload, op)
    return op


def operator_of(node: Node) -> Any:
    """The ATen operator, without the edge dialect's wrappers, copies and dim orders."""
    target = node.target
    if node.op != "call_function":
        return None
    target = target if isinstance(target, OpOverload) else getattr(target, "_op", target)
    return _plain(target) if isinstance(target, OpOverload) else target


def bind(op: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Every argument of the schema: by position, except those that must be given by keyword."""
    positional, keywords = [], {}
    for index, argument in enumerate(op._schema.arguments):
        given = (
            args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        )
        if not argument.kwarg_only:
            positional.append(given)
        elif argument.name in kwargs:
            keywords[argument.name] = given
    return positional, keywords


def arguments(node: Node) -> list[Any]:
    return bind(operator_of(node), node.args, node.kwargs)[0]


def example(node: Node) -> Any:
    """The fake tensor that a node gives, or the first of several."""
    value = node.meta.get("val")
    return value[0] if isinstance(value, list | tuple) and value else value


def attribute(node: Node) -> Any:
    """Returns the tensor or submodule that a ``get_attr`` node reads."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def results_of(graph: Graph) -> Any:
    """Returns what a graph's output node holds."""
    return graph.output_node().args[0]


def is_channels_last(x: torch.Tensor) -> bool:
    """Returns whether a tensor lies in memory as NHWC, and that differs from NCHW."""
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def dtype_of(node: Node) -> torch.dtype | None:
    value = node.meta.get("val")
    return value.dtype if isinstance(value, torch.Tensor) else None


def is_float(node: Node) -> bool:
    dtype = dtype_of(node)
    return dtype is not None and dtype.is_floating_point


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_conversion(node: Node) -> bool:
    """What no delegate can absorb at its border: quantizing, dequantizing, int64 casts, the copy
    into an input that the model writes, and those that put a tensor in order for the CPU."""
    op = operator_of(node)
    if op is aten.copy.default:
        destination = node.all_input_nodes[0]
        last = all(user.op == "output" or operator_of(user) is op for user in node.users)
        return destination.op == "placeholder" and last
    if op is aten._to_copy.default:
        return {dtype_of(node), dtype_of(node.all_input_nodes[0])} == {torch.int32, torch.int64}
    return op in (QUANTIZE, DEQUANTIZE) or _CONVERTS in node.meta.get("custom", {})


def mark_as_conversion(node: Node) -> None:
    node.meta["custom"] = {_CONVERTS: True}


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


def note_on(node: Node) -> str | None:
    return node.meta.get("custom", {}).get(_REFUSAL_TEXT)


def modules_of(node: Node) -> list[tuple[str, str]]:
    """The path and the class name of each module around a node, outermost first."""
    found = []
    for path, kind in (node.meta.get("nn_module_stack") or {}).values():
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"
        found.append((re.sub(r"^L\['self'\]\.?", "", path), name))
    return found


def is_in_module(node: Node, name: str) -> bool:
    # A ModuleList is never called, so it is on no stack: hence the test for a prefix.
    return any(path == name or path.startswith(f"{name}.") for path, _ in modules_of(node))


def is_in_module_type(node: Node, kind: type) -> bool:
    return any(name == f"{kind.__module__}.{kind.__qualname__}" for _, name in modules_of(node))


def is_operator(item: object) -> bool:
    return (
        isinstance(item, OpOverload | OpOverloadPacket)
        or hasattr(item, "_parent_overload_packet")
        or isinstance(getattr(item, "_op", None), OpOverload)
    )


def was_operator(node: Node, op: Any) -> bool:
    """Whether the node is a piece of this operator, which has been decomposed since."""
    name = node.meta.get("custom", {}).get(_WRITTEN_AS, "")
    return str(op) in (name, name.rpartition(".")[0])


def remember_operator(node: Node) -> None:
    node.meta["custom"] = {_WRITTEN_AS: str(node.target), **node.meta.get("custom", {})}


def calls_operator(node: Node, op: Any) -> bool:
    """``op`` is an overload or a whole operator, in either dialect."""
    own = operator_of(node)
    if not isinstance(own, OpOverload):
        return own is op
    wanted = op if isinstance(op, OpOverload | OpOverloadPacket) else getattr(op, "_op", op)
    wanted = (
        wanted
        if isinstance(wanted, OpOverload | OpOverloadPacket)
        else getattr(op, "_parent_overload_packet", op)
    )
    if isinstance(wanted, OpOverloadPacket):
        return any(own is _plain(getattr(wanted, name)) for name in wanted.overloads())
    return isinstance(wanted, OpOverload) and own is _plain(wanted)


def origin_of(node: Node) -> Origin:
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith((_TORCH, "<"))] or frames
    modules = modules_of(node)
    op = operator_of(node)
    name = str(op) if isinstance(op, OpOverload) else getattr(op, "__name__", str(node.target))
    name = node.meta.get("custom", {}).get(_WRITTEN_AS, name)
    source = f"{own[-1][0]}:{own[-1][1]}" if own else ""
    return Origin(node.name, name, modules[-1][0] if modules else "", source)
