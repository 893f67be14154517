"""Builds the ExecuTorch program of a converted module. This is the flow behind ``compile``."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from executorch.exir import (
    EdgeProgramManager,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from torch_ethosu._support import compat
from torch_ethosu._support.warnings import FallbackWarning, without_torch_warnings
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, settings_of, with_settings
from torch_ethosu.backends.delegate import export, outline, real_inputs
from torch_ethosu.backends.delegate.backend import delegates_in
from torch_ethosu.backends.delegate.cpu_fallbacks import (
    check_loadable,
    explained_executorch_errors,
    with_runnable_fallbacks,
)
from torch_ethosu.backends.delegate.cpu_layouts import put_outputs_channels_last
from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner, partitioner_for_outlined
from torch_ethosu.backends.delegate.plan import Plan
from torch_ethosu.backends.delegate.planner import Planner
from torch_ethosu.backends.delegate.quantize_io import quantize_io
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.cpu_kernels import Kernel, cpu_kernel, cpu_operators_in
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Refusal

_NEVER_DECOMPOSED = {nodes.QUANTIZE, nodes.DEQUANTIZE, outline.OUTLINED_CALL, operator.getitem}

_ConstantMethods = dict[str, float | int | str] | None


@dataclass(frozen=True)
class Options:
    """Everything that decides the program, once the model is quantized."""

    spec: EthosUCompileSpec
    range_constraints: Mapping[Any, Any]
    keep_on_cpu: Any = ()
    input_dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype = torch.float32
    channels_last: bool = False
    etrecord: bool = False
    #: Constant methods to store beside those that give the qparams of inputs and outputs.
    constant_methods: Mapping[str, str] = field(default_factory=dict)
    #: The flat arguments of one real call, on which the backend checks each stage.
    sample: Sequence[Any] | None = None

    def for_trials(self, self_check: bool) -> Options:
        """Returns the options for a program that is only measured: no SRAM limit, and no files."""
        spec = with_settings(self.spec, sram_limit=None, sram_budget=None, self_check=self_check)
        return replace(self, spec=spec.dump_intermediate_artifacts_to(None), etrecord=False)


@dataclass(frozen=True)
class Build:
    """A finished program, and what was decided on the way to it."""

    program: ExecutorchProgramManager
    delegates: list[Compiled]
    #: The model's operators that run on the CPU, each with its reason.
    fallbacks: list[tuple[Origin, Refusal]]
    #: Delegated operators whose meaning quantization may change, each with an explanation.
    notes: list[tuple[Origin, str]]
    #: Custom operators on the CPU, whose kernels the user must link in.
    unloadable: list[Origin]
    #: The operators on the CPU after ExecuTorch has decomposed them, by name.
    cpu_operators: list[str]
    #: Operators on the CPU whose kernel a Cortex-M build lacks, though the host has it.
    host_only: list[Origin]
    #: The size of the buffers that the program writes, in bytes.
    state_size: int

    @property
    def pte(self) -> bytes:
        return bytes(self.program.buffer)

    @property
    def cycles(self) -> int:
        """Vela's estimate for all delegates together."""
        return sum(delegate.cycles for delegate in self.delegates)


def _export(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node]
) -> tuple[ExportedProgram, _ConstantMethods]:
    """Returns the program with the requested I/O types, and its constant methods."""
    program = export.to_exported_program(
        module, options.range_constraints, options.channels_last, extra_outputs
    )
    if (options.input_dtype, options.output_dtype) == (torch.float32, torch.float32):
        return program, {**options.constant_methods} or None
    if state.written_inputs(module):
        raise ValueError("a model that writes to its inputs cannot have quantized ones or outputs")
    program, qparams = quantize_io(program, options.input_dtype, options.output_dtype)
    return program, {**qparams.constant_methods, **options.constant_methods}


def _has_channels_last_input(module: GraphModule) -> bool:
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return any(isinstance(x, torch.Tensor) and nodes.is_channels_last(x) for x in examples)


def _lower_outlined(
    program: ExportedProgram, methods: _ConstantMethods, options: Options
) -> EdgeProgramManager:
    """Lowers a program in which each partition is one call."""
    partitioner = partitioner_for_outlined(options.spec)
    calls = {node.target for node in program.graph.nodes if node.op == "call_function"}
    if calls <= _NEVER_DECOMPOSED and not options.etrecord:
        # ExecuTorch needs half of a small model's compile time to find nothing to decompose.
        return compat.to_edge_without_decomposing(program, methods).to_backend(partitioner)
    return to_edge_transform_and_lower(
        program, None, [partitioner], methods, generate_etrecord=options.etrecord
    )


def _lower_whole(
    program: ExportedProgram, methods: _ConstantMethods, options: Options
) -> EdgeProgramManager:
    """Lowers a program as the three-object flow does, with the partitioner planning it again."""
    partitioner = EthosUPartitioner(options.spec, keep_on_cpu=options.keep_on_cpu)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # the first plan has given them
        return to_edge_transform_and_lower(
            program, None, [partitioner], methods, generate_etrecord=options.etrecord
        )


def _lower(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node]
) -> tuple[EdgeProgramManager, Plan]:
    """Plans the partitions, and has ExecuTorch compile them to delegates."""
    program, methods = _export(module, options, extra_outputs)
    planner = Planner(settings_of(options.spec).target, options.keep_on_cpu)
    prepared = planner.prepare(program)
    constants, can_outline = constants_of(prepared), outline.can_outline(prepared.graph)
    with outline.writes_as_outputs(prepared.graph) if can_outline else contextlib.nullcontext():
        plan = planner.plan(prepared.graph, constants)
        runnable = with_runnable_fallbacks(module, extra_outputs, prepared.graph, plan)
        if runnable is None:
            planner.warn(prepared.graph, plan)
    if runnable is not None:
        return _lower(runnable[0], options, runnable[1])

    if not can_outline:
        # Outlining reorders nodes, which is unsafe around a write in the middle of the graph.
        # Take the slower flow, in which ExecuTorch functionalizes the program first.
        with explained_executorch_errors(plan.fallbacks):
            return _lower_whole(program, methods, options), plan

    if options.sample is not None and settings_of(options.spec).self_check:
        real_inputs.attach(prepared, plan.partitions, options.sample)
    if options.channels_last:
        delegated = {node for partition in plan.partitions for node in partition.nodes}
        put_outputs_channels_last(prepared, delegated)
    with (
        outline.outlined(
            prepared,
            plan.partitions,
            keep_memory_format=_has_channels_last_input(module),
            channels_last_outputs=options.channels_last,
        ) as outlined,
        explained_executorch_errors(plan.fallbacks),
    ):
        return _lower_outlined(outlined, methods, options), plan


def _state_size(program: ExportedProgram) -> int:
    """Returns the bytes of the buffers that a program writes."""
    written, buffers = state.written_buffers(program), program.graph_signature.inputs_to_buffers
    placeholders = program.graph.find_nodes(op="placeholder")
    tensors = [node.meta["val"] for node in placeholders if buffers.get(node.name) in written]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _warn_of(problem: str, origins: list[Origin]) -> None:
    if origins:
        named = "".join(f"\n  {origin}" for origin in dict.fromkeys(origins))
        warnings.warn(f"{problem}:{named}", FallbackWarning, stacklevel=4)


def build(module: GraphModule, options: Options, extra_outputs: Sequence[Node] = ()) -> Build:
    """Compiles a converted module. The program gives ``extra_outputs`` after the module's own."""
    with without_torch_warnings():
        edge, plan = _lower(module, options, extra_outputs)
        lowered = edge.exported_program()
        delegates, cpu_operators = delegates_in(lowered), cpu_operators_in(lowered.graph)
        calls = [node for node in lowered.graph.nodes if node.op == "call_function"]
        check_loadable(calls)
        unloadable = [nodes.origin_of(x) for x in calls if cpu_kernel(x) is Kernel.NONE]
        host_only = [nodes.origin_of(x) for x in calls if cpu_kernel(x) is Kernel.HOST_ONLY]
        state_size = _state_size(lowered)
        with explained_executorch_errors(plan.fallbacks):
            program = edge.to_executorch()
    _warn_of("the program cannot be loaded until you link in a CPU kernel for", unloadable)
    _warn_of("the program runs on the host only: ExecuTorch has no Cortex-M kernel for", host_only)
    return Build(
        program,
        delegates,
        plan.fallbacks,
        plan.notes,
        unloadable,
        cpu_operators,
        host_only,
        state_size,
    )


def build_quietly(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node] = ()
) -> Build:
    """Builds a trial program without warnings. The user's own program gives them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return build(module, options, extra_outputs)
