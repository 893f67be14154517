"""Gives each buffer that several methods share one stored form, and one place in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from torch_ethosu.passes.fx import edit, methods, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE

#: A quantize node's scale, zero point, lowest and highest value, and type.
_QArgs = tuple[Any, ...]
_INT16_MAX = 32767


def _range_of(qparams: _QArgs) -> tuple[float, float]:
    scale, zero_point, low, high, _ = qparams
    return (low - zero_point) * scale, (high - zero_point) * scale


def _stored_qparams(reads: Sequence[Node]) -> _QArgs | None:
    """Returns the qparams in which to store a buffer, or None if it must stay as it is.

    Calibration gives all writers the same ones, unless they differ in width or came quantized.
    """
    writes = [user for read in reads for user in read.users if state.writes_to(user, read)]
    constants = [nodes.attribute(reads[0])]
    found = set[_QArgs]()
    for write in writes:
        value = state.value_of(write)
        if write.users:
            return None
        if value.target is DEQUANTIZE:
            found.add(tuple(value.args[1:]))
        elif (constant := state.constant_stored_by(write)) is not None:
            constants.append(constant)
        else:
            return None  # the CPU computes it in float
    if not found or constants[0].dtype is not torch.float32:
        return None
    qparams = next(iter(found))
    if len(found) > 1:
        reach = max(abs(end) for each in found for end in _range_of(each))
        qparams = (reach / _INT16_MAX, 0, -_INT16_MAX, _INT16_MAX, torch.int16)
    (low, high), step = _range_of(qparams), qparams[0]
    is_covered = all(((x >= low - step) & (x <= high + step)).all() for x in constants)
    return qparams if is_covered else None


def _add_attribute(module: GraphModule, name: str, value: Tensor, like: Node) -> Node:
    module.register_buffer(name, value)
    node = module.graph.get_attr(name)
    with edit.fake_mode_of([like]):
        node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)
    return node


def _quantized_value(module: GraphModule, write: Node, qparams: _QArgs) -> Node:
    """Returns a node with the quantized values that a write is to store."""
    graph, value, buffer = module.graph, state.value_of(write), state.destination_of(write)
    if value.target is DEQUANTIZE and tuple(value.args[1:]) == qparams:
        return value.all_input_nodes[0]
    if (constant := state.constant_stored_by(write)) is None:
        return graph.call_function(QUANTIZE, (value, *qparams))
    quantized = QUANTIZE(constant.float(), *qparams)
    if (quantized == quantized.flatten()[0]).all():
        quantized = quantized.flatten()[:1].clone()  # the write broadcasts it, which saves flash
    return _add_attribute(module, f"_ethosu_{write.name}", quantized, buffer)


def _store_quantized(module: GraphModule, buffer: Node, qparams: _QArgs) -> None:
    """Makes one method read and write a buffer as quantized values.

    Before:  f(dequantize(quantize(buffer))); g(buffer); buffer.copy_(dequantize(q))
    After:   f(dequantize(buffer)); g(dequantize(buffer)); buffer.copy_(q)
    """
    graph, readers = module.graph, list(buffer.users)
    module.register_buffer(str(buffer.target), QUANTIZE(nodes.attribute(buffer), *qparams))
    buffer.meta["val"] = buffer.meta["val"].to(qparams[-1])
    for reader in sorted(readers, reverse=True):
        with graph.inserting_before(reader):
            if state.writes_to(reader, buffer):
                reader.update_arg(1, _quantized_value(module, reader, qparams))
                reader.meta["val"] = buffer.meta["val"]
            elif reader.target is QUANTIZE and tuple(reader.args[1:]) == qparams:
                reader.replace_all_uses_with(buffer)
            else:
                dequantized = graph.call_function(DEQUANTIZE, (buffer, *qparams))
                dequantized.meta = edit.meta_of(reader)
                reader.replace_input_with(buffer, dequantized)


def separate_methods(
    merged: GraphModule, extra_outputs: Sequence[Node] = ()
) -> dict[str, GraphModule]:
    """Returns each method of a merged module, with the shared state stored in the same way.

    A method gives its own nodes among ``extra_outputs`` after its results.
    """
    reads = defaultdict(list)
    for node in state.shared_reads(merged.graph):
        reads[node.target].append(node)
    stored = {name: _stored_qparams(each) for name, each in reads.items()}
    modules = methods.split(merged, extra_outputs)
    for module in modules.values():
        for node in state.shared_reads(module.graph):
            if qparams := stored[node.target]:
                _store_quantized(module, node, qparams)
        module.graph.eliminate_dead_code()
    return modules


def share_memory(programs: Iterable[ExportedProgram]) -> ExecutorchBackendConfig:
    """Returns the config that puts the lowered methods' state in one arena.

    Only the first method that uses a buffer keeps its initial value, as loading a method writes
    those. So a method that is loaded when it is first needed leaves the state alone.
    """
    seen: set[str] = set()
    for program in programs:
        buffers = program.graph_signature.inputs_to_buffers
        for node in program.graph.find_nodes(op="placeholder"):
            if state.is_shared(name := buffers.get(node.name, "")):
                node.meta["et_init_buffer"] = name not in seen
                seen.add(name)
    planning = MemoryPlanningPass(share_mutable_buffers=bool(seen))
    return ExecutorchBackendConfig(memory_planning_pass=planning)


def _stored_forms(program: ExportedProgram) -> dict[str, tuple[bool, str]]:
    """Returns, for each buffer that a program uses, whether it writes it, and how it stores it."""
    buffers, written = program.graph_signature.inputs_to_buffers, state.written_buffers(program)
    forms = dict.fromkeys(
        state.constant_buffers(program), (False, "a constant, as it only reads it")
    )
    for node in program.graph.find_nodes(op="placeholder"):
        name = buffers.get(node.name)
        if name is None or name in forms or not node.users or state.is_shared(name):
            continue
        value = node.meta["val"]
        form = f"{value.dtype} {list(value.shape)}"
        for write in (x for x in node.users if state.writes_to(x, node) and not x.users):
            if (source := state.value_of(write)).target is DEQUANTIZE:
                _, scale, zero_point, *_, dtype = source.args
                form = f"{dtype} {list(value.shape)} with scale {scale!r}, zero point {zero_point}"
        if name not in written and any(x.target in nodes.QUANTIZERS for x in node.users):
            form = "a quantized constant"
        forms[name] = name in written, form
    return forms


def check_stored_forms(programs: Mapping[str, ExportedProgram]) -> None:
    """Raises if methods that were quantized one by one would store a buffer in different ways."""
    uses: dict[str, dict[str, tuple[bool, str]]] = defaultdict(dict)
    for method, program in programs.items():
        for name, use in _stored_forms(program).items():
            uses[name][method] = use
    for name, by_method in uses.items():
        writes, forms = zip(*by_method.values(), strict=True)
        if any(writes) and len(set(forms)) > 1:
            listing = "".join(f"\n  {m}: {form}" for m, form in zip(by_method, forms, strict=True))
            raise ValueError(
                f"the methods store the buffer '{name}' in different ways, so one would misread "
                f"what another has written:{listing}\nQuantize them together, with "
                "torch_ethosu.quantize(model, methods=...) or torch_ethosu.compile(model, "
                "methods=...). If each method is to have its own buffer, give those different names"
            )
