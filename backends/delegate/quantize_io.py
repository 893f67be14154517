"""Changes the types that a program stores and exchanges: quantized state, inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu.passes.fx import edit, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE
from torch_ethosu.passes.fx.programs import editable
from torch_ethosu.passes.legalize.qparams import int16_scale


class _QParams(NamedTuple):
    """The arguments of a per-tensor quantize or dequantize node, after its tensor."""

    scale: float
    zero_point: int
    quant_min: int
    quant_max: int
    dtype: torch.dtype


#: For an input that nothing reads.
_UNIT_QPARAMS = _QParams(1.0, 0, -128, 127, torch.int8)


def _qparams_of(node: Node) -> _QParams:
    arguments: tuple[Any, ...] = node.args[1:]
    return _QParams(*arguments)


def _add_conversion(op: Any, x: Node, qparams: _QParams, before: Node) -> Node:
    """Adds a quantize or dequantize node that reads ``x``."""
    with x.graph.inserting_before(before):
        return edit.add_call(x.graph, op, (x, *qparams), meta=edit.meta_of(before))


def _make_quantized(placeholder: Node, qparams: _QParams) -> None:
    """Makes a float placeholder hold quantized values.

    A quantize node with the same qparams is removed. Every other reader gets a dequantize node.
    """
    placeholder.meta["val"] = placeholder.meta["val"].detach().to(qparams.dtype)
    placeholder.meta.pop("tensor_meta", None)
    for user in list(placeholder.users):
        if user.target is QUANTIZE and _qparams_of(user) == qparams:
            user.replace_all_uses_with(placeholder)
            user.graph.erase_node(user)
        elif not state.writes_to(user, placeholder):
            dequantized = _add_conversion(DEQUANTIZE, placeholder, qparams, user)
            user.replace_input_with(placeholder, dequantized)


def _finish(program: ExportedProgram) -> None:
    """Removes the dequantize nodes that have lost their readers, and recompiles the graph."""
    for node in reversed(program.graph.nodes):
        if node.target is DEQUANTIZE and not node.users:
            program.graph.erase_node(node)
    program.graph_module.recompile()


def _dequantized_writes(program: ExportedProgram) -> list[Node]:
    """Returns the final writes that store a dequantize node's result in a buffer."""
    buffers = program.graph_signature.inputs_to_buffers
    return [
        write
        for write in state.final_writes(program.graph)
        if state.destination_of(write).name in buffers
        and not state.is_shared(buffers[state.destination_of(write).name])  # see shared_state.py
        and state.value_of(write).target is DEQUANTIZE
    ]


def store_state_quantized(program: ExportedProgram) -> ExportedProgram:
    """Returns the program with its state in quantized buffers, so that the CPU converts none.

    ``buffer.copy_(dequantize(q))`` becomes ``buffer.copy_(q)``, and ``quantize(buffer)`` becomes
    ``buffer``.
    """
    if not (_dequantized_writes(program) or state.writes_of_stored_values(program.graph)):
        return program
    program = editable(program)
    for write in _dequantized_writes(program):
        buffer, dequantize = state.destination_of(write), state.value_of(write)
        name = program.graph_signature.inputs_to_buffers[buffer.name]
        qparams = _qparams_of(dequantize)
        table = program.state_dict if name in program.state_dict else program.constants
        table[name] = QUANTIZE(table[name].detach(), *qparams)
        _make_quantized(buffer, qparams)
        write.args = (buffer, dequantize.args[0])
        write.meta["val"] = buffer.meta["val"]
    state.copy_stored_values(program.graph)
    _finish(program)
    return program


@dataclass(frozen=True)
class TensorQuantization:
    """The qparams of an input or output: ``real = (quantized - zero_point) * scale``."""

    scale: float
    zero_point: int
    dtype: torch.dtype

    def quantize(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the nearest quantized values, clamped to the range of the type."""
        limits = torch.iinfo(self.dtype)
        rounded = (x / self.scale).round() + self.zero_point
        return rounded.clamp(limits.min, limits.max).to(self.dtype)

    def dequantize(self, codes: torch.Tensor) -> torch.Tensor:
        """Returns the real values that these quantized values stand for."""
        return (codes.float() - self.zero_point) * self.scale


@dataclass(frozen=True)
class IOQuantization:
    """The qparams of each flattened input and output; None for those whose type is unchanged."""

    inputs: list[TensorQuantization | None]
    outputs: list[TensorQuantization | None]

    @property
    def constant_methods(self) -> dict[str, float | int]:
        """The methods through which firmware reads the qparams from the ``.pte``.

        Pass them to ``to_edge_transform_and_lower``.
        """
        methods: dict[str, float | int] = {}
        for side, entries in (("input", self.inputs), ("output", self.outputs)):
            for index, entry in enumerate(entries):
                if entry:
                    methods[f"{side}{index}_scale"] = entry.scale
                    methods[f"{side}{index}_zp"] = entry.zero_point
        return methods


def _with_dtype(qparams: _QParams, dtype: torch.dtype | None) -> _QParams:
    """Returns qparams of this type that cover the same real range. None keeps the type."""
    scale, zero_point, low, high, own_dtype = qparams
    if dtype is None or dtype == own_dtype:
        return qparams
    limits = torch.iinfo(dtype)
    if dtype is torch.int16:
        reach = max(zero_point - low, high - zero_point)
        return _QParams(int16_scale(scale, reach, exact=False), 0, -limits.max, limits.max, dtype)
    real_min, real_max = (low - zero_point) * scale, (high - zero_point) * scale
    if own_dtype.itemsize > 1:
        scale = (real_max - real_min) / 255
    zero_point = min(limits.min - round(real_min / scale), limits.max)
    return _QParams(scale, zero_point, limits.min, limits.max, dtype)


def _quantize_input(node: Node, dtype: torch.dtype | None) -> TensorQuantization:
    """Makes an input quantized, with the qparams of a reader of that width if there is one."""
    candidates = [_qparams_of(user) for user in node.users if user.target is QUANTIZE]
    if not candidates and node.users:
        raise ValueError(f"input '{node.name}' is not quantized, so there is no scale to give it")
    width = (dtype or torch.int16).itemsize
    same_width = [each for each in candidates if each.dtype.itemsize == width]
    qparams = _with_dtype((same_width or candidates or [_UNIT_QPARAMS])[0], dtype)
    _make_quantized(node, qparams)
    return TensorQuantization(qparams.scale, qparams.zero_point, qparams.dtype)


def _quantize_output(
    node: Node, index: int, dtype: torch.dtype | None
) -> tuple[Node, TensorQuantization]:
    """Returns the node that holds an output's quantized values, and their qparams."""
    if node.target is not DEQUANTIZE:
        raise ValueError(f"output {index} is not quantized: it comes from {nodes.origin_of(node)}")
    qparams = _with_dtype(_qparams_of(node), dtype)
    if qparams == _qparams_of(node):
        quantized = node.all_input_nodes[0]
    else:
        quantized = _add_conversion(QUANTIZE, node, qparams, node.graph.output_node())
        quantized.meta = node.meta | quantized.meta
    return quantized, TensorQuantization(qparams.scale, qparams.zero_point, qparams.dtype)


def quantize_io(
    program: ExportedProgram,
    inputs: torch.dtype | None = torch.int8,
    outputs: torch.dtype | None = torch.int8,
) -> tuple[ExportedProgram, IOQuantization]:
    """Returns a copy of a quantized program with integer inputs and outputs, and their qparams.

    Once lowered, it has no quantize or dequantize operator left on the CPU. ``inputs`` and
    ``outputs`` are int8, uint8 or int16. None is whichever type the quantizer chose, and float32
    leaves that side as it is.
    """
    for dtype in (inputs, outputs):
        if dtype not in (None, torch.int8, torch.uint8, torch.int16, torch.float32):
            raise ValueError(
                f"inputs and outputs can be int8, uint8, int16 or float32, not {dtype}"
            )
    program = editable(program)
    graph, signature = program.graph, program.graph_signature
    io = IOQuantization([], [])

    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            changes = nodes.is_float(node) and inputs is not torch.float32
            io.inputs.append(_quantize_input(node, inputs) if changes else None)

    results = list(nodes.results_of(graph))
    for position, spec in enumerate(signature.output_specs):
        if spec.kind is not OutputKind.USER_OUTPUT:
            continue
        result, quantization = results[position], None
        if isinstance(result, Node) and nodes.is_float(result) and outputs is not torch.float32:
            results[position], quantization = _quantize_output(result, len(io.outputs), outputs)
            spec.arg = TensorArgument(results[position].name)
        io.outputs.append(quantization)
    graph.output_node().args = (tuple(results),)

    compat.set_example_inputs(program, None)  # they are float
    _finish(program)
    return program, io
