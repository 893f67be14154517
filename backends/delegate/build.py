"""From a converted module to the bytes of a ``.pte``, with its partitions folded early."""

from __future__ import annotations

import contextlib
import copy
import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import torch
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchProgramManager,
    to_edge_transform_and_lower,
)
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.program._program import _generate_edge_program
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from torch_ethosu._support.warnings import without_torch_warnings
from torch_ethosu.backends.compile_spec import EthosUCompileSpec
from torch_ethosu.backends.delegate import export, outline
from torch_ethosu.backends.delegate.backend import backend_id, delegates_in
from torch_ethosu.backends.delegate.cpu_kernels import cpu_operators_in, has_cpu_kernel
from torch_ethosu.backends.delegate.cpu_layouts import put_outputs_channels_last
from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner, FallbackWarning
from torch_ethosu.backends.delegate.plan import Plan
from torch_ethosu.backends.delegate.quantize_io import quantize_io
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.fx.state import written_buffers
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Refusal

_ALREADY_CORE = {nodes.QUANTIZE, nodes.DEQUANTIZE, outline.REGION, operator.getitem}


@dataclass(frozen=True)
class Options:
    """All that decides the program, once the model is quantized."""

    spec: EthosUCompileSpec
    range_constraints: Mapping[Any, Any]
    keep_on_cpu: Any = ()
    input_dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype = torch.float32
    channels_last: bool = False
    etrecord: bool = False

    def for_trials(self, self_check: bool) -> Options:
        """For a program that is only measured: it need not fit, and leaves no files."""
        spec = copy.copy(self.spec).dump_intermediate_artifacts_to(None)
        spec._settings = replace(spec._settings, sram_limit=None, self_check=self_check)
        return replace(self, spec=spec, etrecord=False)


@dataclass(frozen=True)
class Build:
    program: ExecutorchProgramManager
    delegates: list[Compiled]
    fallbacks: list[tuple[Origin, Refusal]]
    notes: list[tuple[Origin, str]]
    #: Operators on the CPU for which ExecuTorch has no kernel.
    unloadable: list[Origin]
    cpu_operators: list[str]

    @property
    def pte(self) -> bytes:
        return bytes(self.program.buffer)

    @property
    def cycles(self) -> int:
        return sum(each.stream.cycles for each in self.delegates if each.stream)


@final
class _RegionPartitioner(Partitioner):
    """Delegates each opaque call."""

    def __init__(self, spec: EthosUCompileSpec) -> None:
        super().__init__()
        self.compile_spec = spec

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        graph, tags = exported_program.graph, dict[str, DelegationSpec]()
        for call in filter(outline.is_region, graph.nodes):
            tag, spec = f"ethosu{len(tags)}", self.compile_spec
            tags[tag] = DelegationSpec(backend_id(spec._settings), spec._to_list())
            for node in (call, *call.users):
                node.meta["delegation_tag"] = tag
        written = written_buffers(exported_program)
        for node in graph.find_nodes(op="placeholder"):
            if exported_program.graph_signature.inputs_to_buffers.get(node.name) in written:
                node.meta["et_init_buffer"] = True  # or ExecuTorch drops the initial value
        return PartitionResult(exported_program, tags)


def _to_edge(program: ExportedProgram, methods: Any, options: Options) -> EdgeProgramManager:
    partitioner = _RegionPartitioner(options.spec)
    calls = {node.target for node in program.graph.nodes if node.op == "call_function"}
    if calls <= _ALREADY_CORE and not options.etrecord:
        # To find that there is nothing to decompose takes half of a small model's whole compile.
        config = EdgeCompileConfig()
        edge = EdgeProgramManager(_generate_edge_program(config, program), methods, config)
        return edge.to_backend(partitioner)
    return to_edge_transform_and_lower(
        program, None, [partitioner], methods, generate_etrecord=options.etrecord
    )


def _lower(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node]
) -> tuple[EdgeProgramManager, Plan]:
    program = export.lift(module, options.range_constraints, options.channels_last, extra_outputs)
    methods = None
    if (options.input_dtype, options.output_dtype) != (torch.float32, torch.float32):
        if state.written_inputs(module):
            raise ValueError(
                "a model that writes to its inputs cannot have quantized ones or outputs"
            )
        program, scales = quantize_io(program, options.input_dtype, options.output_dtype)
        methods = scales.constant_methods
    partitioner = EthosUPartitioner(options.spec, keep_on_cpu=options.keep_on_cpu)
    prepared = partitioner.transform_for_pre_decomposition(program)
    constants, foldable = constants_of(prepared), outline.can_fold(prepared.graph)
    with outline.writes_as_outputs(prepared.graph) if foldable else contextlib.nullcontext():
        plan = partitioner._plan(prepared.graph, constants)
    if not foldable:
        warnings.simplefilter("ignore", FallbackWarning)  # they have just been given
        return to_edge_transform_and_lower(
            program, None, [partitioner], methods, generate_etrecord=options.etrecord
        ), plan

    if options.channels_last:
        put_outputs_channels_last(prepared, {x for part in plan.partitions for x in part.nodes})
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    follow = any(isinstance(x, torch.Tensor) and nodes.is_channels_last(x) for x in examples)
    folded, _kept_alive = outline.fold(prepared, plan.partitions, follow, options.channels_last)
    return _to_edge(folded, methods, options), plan


def build(module: GraphModule, options: Options, extra_outputs: Sequence[Node] = ()) -> Build:
    with without_torch_warnings():
        edge, plan = _lower(module, options, extra_outputs)
        lowered = edge.exported_program()
        delegates, cpu_operators = delegates_in(lowered), cpu_operators_in(lowered.graph)
        calls = (node for node in lowered.graph.nodes if node.op == "call_function")
        unloadable = [nodes.origin_of(node) for node in calls if not has_cpu_kernel(node)]
        program = edge.to_executorch()
    if unloadable:
        named = "".join(f"\n  {origin}" for origin in dict.fromkeys(unloadable))
        message = f"the program cannot be loaded, as ExecuTorch has no CPU kernel for:{named}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    return Build(program, delegates, plan.fallbacks, plan.notes, unloadable, cpu_operators)


def build_quietly(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node] = ()
) -> Build:
    """Without the warnings, which the program that the user gets has given or will give."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return build(module, options, extra_outputs)
