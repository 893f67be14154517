"""Changes the types that a program stores and exchanges: quantized state, inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import Node

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, aten
from torch_ethosu.passes.fx.programs import editable
from torch_ethosu.passes.legalize.qparams import int16_scale

_Parameters = tuple[Any, ...]  # scale, zero point, lowest and highest code, type


def _call(op: Any, x: Node, parameters: _Parameters, before: Node) -> Node:
    with x.graph.inserting_before(before):
        node = x.graph.call_function(op, (x, *parameters))
    node.meta = {
        key: before.meta[key]
        for key in ("nn_module_stack", "stack_trace", "torch_fn")
        if key in before.meta
    }
    node.meta["val"] = (
        x.meta["val"].detach().to(torch.float32 if op is DEQUANTIZE else parameters[-1])
    )
    return node


def _receive_quantized(placeholder: Node, parameters: _Parameters) -> None:
    """The placeholder now holds codes. A reader that wanted just those codes gets them directly."""
    placeholder.meta["val"] = placeholder.meta["val"].detach().to(parameters[-1])
    placeholder.meta.pop("tensor_meta", None)
    for user in list(placeholder.users):
        if user.target is QUANTIZE and tuple(user.args[1:]) == parameters:
            user.replace_all_uses_with(placeholder)
            user.graph.erase_node(user)
        elif user.target is not aten.copy_.default or user.args[0] is not placeholder:
            user.replace_input_with(placeholder, _call(DEQUANTIZE, placeholder, parameters, user))


def _finished(program: ExportedProgram) -> ExportedProgram:
    for node in reversed(program.graph.nodes):
        if node.target is DEQUANTIZE and not node.users:
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def _quantized_writes(program: ExportedProgram) -> list[Node]:
    buffers = program.graph_signature.inputs_to_buffers
    writes = program.graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [
        w
        for w in writes
        if w.args[0].name in buffers and w.args[1].target is DEQUANTIZE and not w.users
    ]


def store_state_quantized(program: ExportedProgram) -> ExportedProgram:
    """A buffer that is written from a grid is stored on it, so the CPU converts nothing."""
    if not _quantized_writes(program):
        return program
    program = editable(program)
    for write in _quantized_writes(program):
        buffer, written = write.all_input_nodes
        name, parameters = (
            program.graph_signature.inputs_to_buffers[buffer.name],
            tuple(written.args[1:]),
        )
        table = program.state_dict if name in program.state_dict else program.constants
        table[name] = QUANTIZE(table[name].detach(), *parameters)
        _receive_quantized(buffer, parameters)
        write.args, write.meta["val"] = (buffer, written.args[0]), buffer.meta["val"]
    return _finished(program)


@dataclass(frozen=True)
class TensorQuantization:
    """``real = (code - zero_point) * scale``."""

    scale: float
    zero_point: int
    dtype: torch.dtype

    def quantize(self, x: torch.Tensor) -> torch.Tensor:
        limits = torch.iinfo(self.dtype)
        return (
            (x / self.scale)
            .round()
            .add(self.zero_point)
            .clamp(limits.min, limits.max)
            .to(self.dtype)
        )

    def dequantize(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes.float() - self.zero_point) * self.scale


@dataclass(frozen=True)
class IOQuantization:
    """One entry for each flattened input and output; None for those that were not float."""

    inputs: list[TensorQuantization | None]
    outputs: list[TensorQuantization | None]

    @property
    def constant_methods(self) -> dict[str, float | int]:
        """For ``to_edge_transform_and_lower``: firmware reads the scales from the ``.pte``."""
        methods: dict[str, float | int] = {}
        for side, entries in (("input", self.inputs), ("output", self.outputs)):
            for index, each in enumerate(entries):
                if each:
                    methods |= {
                        f"{side}{index}_scale": each.scale,
                        f"{side}{index}_zp": each.zero_point,
                    }
        return methods


def _as_type(parameters: _Parameters, dtype: torch.dtype | None) -> _Parameters:
    """A grid of this type for the same range."""
    scale, zero_point, low, high, own = parameters
    if dtype in (None, own):
        return parameters
    limits, (least, most) = (
        torch.iinfo(dtype),
        ((code - zero_point) * scale for code in (low, high)),
    )
    if dtype is torch.int16:
        reach = max(zero_point - low, high - zero_point)
        return int16_scale(scale, reach, exact=False), 0, -limits.max, limits.max, dtype
    scale = scale if own.itemsize == 1 else (most - least) / 255
    return scale, min(limits.min - round(least / scale), limits.max), limits.min, limits.max, dtype


def _quantize_input(node: Node, dtype: torch.dtype | None) -> _Parameters:
    grids: list[_Parameters] = [
        tuple(user.args[1:]) for user in node.users if user.target is QUANTIZE
    ]
    if not grids and node.users:
        raise ValueError(f"input '{node.name}' is not quantized, so there is no scale to give it")
    size = (dtype or torch.int16).itemsize
    best = min(
        grids,
        key=lambda qparams: qparams[-1].itemsize != size,
        default=(1.0, 0, -128, 127, torch.int8),
    )
    _receive_quantized(node, parameters := _as_type(best, dtype))
    return parameters


def _quantize_output(
    node: Node, index: int, dtype: torch.dtype | None, output: Node
) -> tuple[Node, _Parameters]:
    if node.target is not DEQUANTIZE:
        raise ValueError(f"output {index} is not quantized: it comes from {nodes.origin_of(node)}")
    parameters = _as_type(tuple(node.args[1:]), dtype)
    if parameters == tuple(node.args[1:]):
        return node.all_input_nodes[0], parameters
    codes = _call(QUANTIZE, node, parameters, output)
    codes.meta = node.meta | codes.meta
    return codes, parameters


def quantize_io(
    program: ExportedProgram,
    inputs: torch.dtype | None = torch.int8,
    outputs: torch.dtype | None = torch.int8,
) -> tuple[ExportedProgram, IOQuantization]:
    """A copy of an exported, quantized program that takes and gives codes, and their scales.

    Lowered, it has no quantize or dequantize operator left on the CPU. ``inputs`` and ``outputs``
    are int8, uint8 or int16; None is whichever the quantizer chose, and float32 leaves that side.
    """
    for dtype in (inputs, outputs):
        if dtype not in (None, torch.int8, torch.uint8, torch.int16, torch.float32):
            raise ValueError(
                f"inputs and outputs can be int8, uint8, int16 or float32, not {dtype}"
            )
    program = editable(program)
    graph, signature, found = program.graph, program.graph_signature, IOQuantization([], [])

    def described(parameters: _Parameters | None) -> TensorQuantization | None:
        return (
            TensorQuantization(parameters[0], parameters[1], parameters[-1]) if parameters else None
        )

    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            wanted = nodes.is_float(node) and inputs is not torch.float32
            found.inputs.append(described(_quantize_input(node, inputs) if wanted else None))
    results = list(graph.output_node().args[0])
    for index, spec in enumerate(signature.output_specs):
        if spec.kind is OutputKind.USER_OUTPUT:
            parameters = None
            if (
                isinstance(results[index], Node)
                and nodes.is_float(results[index])
                and outputs is not torch.float32
            ):
                results[index], parameters = _quantize_output(
                    results[index], len(found.outputs), outputs, graph.output_node()
                )
                spec.arg = TensorArgument(results[index].name)
            found.outputs.append(described(parameters))
    graph.output_node().args = (tuple(results),)
    program._example_inputs = None  # they are float
    return _finished(program), found
