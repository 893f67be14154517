"""Prepares a float model for TOSA's float profile, where no quantizer does that first."""

from __future__ import annotations

from collections.abc import Callable, Container

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from torch_ethosu._support import compat
from torch_ethosu.backends.delegate.plan import Plan
from torch_ethosu.passes.canonicalize.dtypes import OTHER_FLOATS
from torch_ethosu.passes.canonicalize.editor import CONFIG, SPECULATIVE, Editor
from torch_ethosu.passes.canonicalize.pipeline import canonicalize
from torch_ethosu.passes.canonicalize.verify import results_unchanged
from torch_ethosu.passes.fx import edit, nodes, state
from torch_ethosu.passes.fx.module_paths import restore_module_paths
from torch_ethosu.passes.fx.nodes import aten, dtype_of
from torch_ethosu.passes.fx.programs import constants_of, editable
from torch_ethosu.passes.fx.training import nodes_in
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.legalize.registry import HINT, VALUE


def _editor(module: GraphModule) -> Editor:
    return Editor(module, is_qat=False, profile=Profile.FP)


def canonicalize_module(module: GraphModule, self_check: bool) -> GraphModule:
    """Canonicalizes an ``exported.module()`` in place, with every call selected, and returns it."""
    restore_module_paths(module)
    for node in nodes_in(module):
        if node.op == "call_function":
            node.meta[CONFIG] = Profile.FP
            if not nodes.is_getitem(node):
                nodes.remember_operator(node)
    with results_unchanged(module, _editor, self_check):
        canonicalize(_editor(module))
    for node in nodes_in(module):
        for key in (CONFIG, HINT, SPECULATIVE, VALUE):
            node.meta.pop(key, None)
    module.recompile()
    return module


def canonicalize_program(program: ExportedProgram, self_check: bool) -> ExportedProgram:
    """Returns a canonical copy of a program, with the same inputs and outputs.

    One with dynamic shapes or other float types is returned as it is. The planner then leaves the
    operators that have them to the CPU.
    """
    placeholders = program.graph.find_nodes(op="placeholder")
    for x in (node.meta.get("val") for node in placeholders):
        sizes = x.shape if isinstance(x, torch.Tensor) else [x]
        if (
            any(isinstance(n, torch.SymInt) for n in sizes)
            or getattr(x, "dtype", 0) in OTHER_FLOATS
        ):
            return program
    kinds = zip(placeholders, program.graph_signature.input_specs, strict=True)
    examples = [x.meta.get("val") for x, spec in kinds if spec.kind.name == "USER_INPUT"]

    def real(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).zero_()

    args, kwargs = program.call_spec.in_spec.unflatten(
        compat.tree_map_only(torch.Tensor, real, examples)
    )
    module = canonicalize_module(editable(program).module(check_guards=False), self_check)
    with torch.no_grad():
        return torch.export.export(module, tuple(args), kwargs)


def _through_int32(x: Node, reader: Node) -> tuple[Node, Node]:
    """Adds a cast of ``x`` to int32 and one back, before the reader. Returns both."""
    with x.graph.inserting_before(reader):
        narrow = edit.add_call(
            x.graph, aten._to_copy.default, (x,), {"dtype": torch.int32}, meta={}
        )
        wide = edit.add_call(
            x.graph, aten._to_copy.default, (narrow,), {"dtype": torch.int64}, meta={}
        )
    return narrow, wide


def _with_casts(program: ExportedProgram, names: Container[str]) -> ExportedProgram:
    """Returns a copy in which the named nodes' int64 inputs and outputs pass through int32."""
    program = editable(program)
    constants, output = constants_of(program), program.graph.output_node()
    narrowed: dict[Node, Node] = {}
    for node in [x for x in program.graph.nodes if x.name in names]:
        for x in node.all_input_nodes:
            if x.op == "placeholder" and dtype_of(x) is torch.int64 and constants(x) is None:
                narrow, wide = _through_int32(x, node)
                if narrowed.setdefault(x, narrow) is not narrow and not state.writes(x.graph):
                    narrow.replace_all_uses_with(narrowed[x])
                    x.graph.erase_node(narrow)
                node.replace_input_with(x, wide)
        if dtype_of(node) is torch.int64 and output in node.users:
            wide = _through_int32(node, node.next)[1]
            output.replace_input_with(node, wide)
            program.graph_signature.replace_all_uses(node.name, wide.name)
    program.graph_module.recompile()
    return program


def narrow_int64(
    program: ExportedProgram, plan: Callable[[ExportedProgram], Plan]
) -> ExportedProgram:
    """Passes the int64 inputs and outputs of delegated operators through int32.

    Before:  embedding(table, ids)
    After:   embedding(table, ids.to(int32).to(int64)), with the first cast on the CPU

    A delegate cannot take or return int64. No calibration shows that the values fit, so a trial
    plan decides: the rules accept an int64 result only if its bounds are within 32 bits.
    """
    names = {
        node.name
        for node in program.graph.nodes
        if node.op == "call_function"
        and not state.is_write(node)
        and torch.int64 in map(dtype_of, (node, *node.all_input_nodes))
    }
    if not names:
        return program
    trial = plan(_with_casts(program, names))
    return _with_casts(program, names & {x.name for each in trial.partitions for x in each.nodes})
