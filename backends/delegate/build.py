"""Builds the ExecuTorch program of a converted module. This is the flow behind ``compile``."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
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
from torch_ethosu.backends.compile_spec import (
    EthosUCompileSpec,
    settings_of,
    with_settings,
    without_output,
)
from torch_ethosu.backends.delegate import export, outline, real_inputs, shared_state
from torch_ethosu.backends.delegate.backend import delegates_in
from torch_ethosu.backends.delegate.common_layers import mark_fewest_rows, mark_tied_layers
from torch_ethosu.backends.delegate.cpu_fallbacks import (
    check_loadable,
    explained_executorch_errors,
    with_runnable_fallbacks,
)
from torch_ethosu.backends.delegate.cpu_layouts import put_outputs_channels_last
from torch_ethosu.backends.delegate.partitioner import (
    EthosUPartitioner,
    for_portable_kernels,
    partitioner_for_outlined,
)
from torch_ethosu.backends.delegate.plan import Plan
from torch_ethosu.backends.delegate.planner import Planner
from torch_ethosu.backends.delegate.quantize_io import quantize_io
from torch_ethosu.backends.delegate.state_layouts import state_layouts
from torch_ethosu.backends.delegate.state_rows import with_rows_written_on_cpu, write_rows_in_place
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.cpu_kernels import Kernel, cpu_kernel, cpu_operators_in
from torch_ethosu.passes.fx.loops import LOOP
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Refusal

_NEVER_DECOMPOSED = {nodes.QUANTIZE, nodes.DEQUANTIZE, outline.OUTLINED_CALL, operator.getitem}

_ConstantMethods = dict[str, float | int | str]


@dataclass(frozen=True)
class MethodOptions:
    """The fields of ``Options`` that each of several methods has for itself."""

    range_constraints: Mapping[Any, Any]
    constant_methods: Mapping[str, str]
    sample: Sequence[Any] | None = None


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
    #: For a merged module, its methods.
    methods: Mapping[str, MethodOptions] = field(default_factory=dict)

    def of_method(self, name: str) -> Options:
        """Returns the options for one of several methods."""
        return replace(self, methods={}, **vars(self.methods[name]))

    def for_trials(self, self_check: bool) -> Options:
        """Returns the options for a program that is only measured: no memory limit, no output."""
        limits = dict.fromkeys(("sram_limit", "sram_budget", "max_scratch_size"))
        spec = with_settings(without_output(self.spec), **limits, self_check=self_check)
        return replace(self, spec=spec, etrecord=False)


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
    #: If the methods were named, the same for each. The fields above are then for all together.
    methods: Mapping[str, Build] = field(default_factory=dict)

    @property
    def pte(self) -> bytes:
        return bytes(self.program.buffer)

    @property
    def cycles(self) -> int:
        """Vela's estimate for all delegates together."""
        return sum(delegate.cycles for delegate in self.delegates)


def _must_unroll(program: ExportedProgram, options: Options) -> bool:
    """Returns whether a loop would reach ExecuTorch, which does not know that operator."""
    found = set(program.graph.find_nodes(op="call_function", target=LOOP))
    if not found or not outline.can_outline(program.graph):
        return bool(found)
    planner = Planner(settings_of(options.spec).target, options.keep_on_cpu)
    plan = planner.plan(program.graph, constants_of(program))
    return not found <= {node for each in plan.partitions for node in each.nodes}


def _export(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node]
) -> tuple[ExportedProgram, _ConstantMethods]:
    """Returns the program with the requested I/O types, and its constant methods."""
    arguments = module, options.range_constraints, options.channels_last, extra_outputs
    program = export.to_exported_program(*arguments, keep_loops=True)
    if _must_unroll(program, options):
        program = export.to_exported_program(*arguments)
    if (options.input_dtype, options.output_dtype) == (torch.float32, torch.float32):
        return program, {**options.constant_methods}
    if state.written_inputs(module):
        raise ValueError("a model that writes to its inputs cannot have quantized ones or outputs")
    program, qparams = quantize_io(program, options.input_dtype, options.output_dtype)
    return program, {**qparams.constant_methods, **options.constant_methods}


def _has_channels_last_input(module: GraphModule) -> bool:
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    return any(isinstance(x, torch.Tensor) and nodes.is_channels_last(x) for x in examples)


@dataclass
class _Method:
    """One method on its way to a program."""

    module: GraphModule
    options: Options
    extra_outputs: Sequence[Node] = ()


def _plan(method: _Method, planner: Planner, prepared: ExportedProgram) -> Plan | None:
    """Returns a method's plan, or None if its module had to change, and must be exported again."""
    # Without its writes, the graph's state would look constant.
    constants, can_outline = constants_of(prepared), outline.can_outline(prepared.graph)
    with outline.writes_as_outputs(prepared.graph) if can_outline else contextlib.nullcontext():
        plan = planner.plan(prepared.graph, constants)
        runnable = with_runnable_fallbacks(
            method.module, method.extra_outputs, prepared.graph, plan
        )
    if runnable is None:
        return plan
    method.module, method.extra_outputs = runnable
    return None


def _outlined(
    method: _Method, prepared: ExportedProgram, plan: Plan, buffers: dict[str, Any]
) -> contextlib.AbstractContextManager[ExportedProgram]:
    """Returns the context in which each of a method's partitions is one call."""
    options = method.options
    if options.sample is not None and settings_of(options.spec).self_check:
        real_inputs.attach(prepared, plan.partitions, options.sample, buffers)
    if options.channels_last:
        delegated = {node for partition in plan.partitions for node in partition.nodes}
        put_outputs_channels_last(prepared, delegated)
    return outline.outlined(
        prepared,
        plan.partitions,
        keep_memory_format=_has_channels_last_input(method.module),
        channels_last_outputs=options.channels_last,
    )


def _to_edge(
    programs: dict[str, ExportedProgram],
    whole: Collection[str],
    constant_methods: _ConstantMethods,
    options: Options,
) -> EdgeProgramManager:
    """Lowers outlined programs, and the ``whole`` ones as the three-object flow does."""
    outlined = partitioner_for_outlined(options.spec)
    graphs = (program.graph for program in programs.values())
    calls = {node.target for graph in graphs for node in graph.nodes if node.op == "call_function"}
    if calls <= _NEVER_DECOMPOSED and not (options.etrecord or whole):
        # ExecuTorch needs half of a small model's compile time to find nothing to decompose.
        edge = compat.to_edge_without_decomposing(programs, constant_methods or None)
        return edge.to_backend(outlined)
    partitioners: dict[str, list[Any]] = {name: [outlined] for name in programs}
    for name in whole:
        partitioner = EthosUPartitioner(options.spec, keep_on_cpu=options.keep_on_cpu)
        partitioners[name] = [for_portable_kernels(partitioner)]
    with warnings.catch_warnings():
        if whole:
            warnings.simplefilter("ignore", FallbackWarning)  # the first plan has given them
        return to_edge_transform_and_lower(
            programs,
            None,
            partitioners,
            constant_methods or None,
            generate_etrecord=options.etrecord,
        )


def _lower(
    methods: Mapping[str, _Method], options: Options
) -> tuple[EdgeProgramManager, dict[str, Plan]]:
    """Plans the partitions, and has ExecuTorch compile them to delegates."""
    planner = Planner(settings_of(options.spec).target, options.keep_on_cpu)
    programs: dict[str, ExportedProgram] = {}
    constant_methods: _ConstantMethods = {}
    for name, method in methods.items():
        programs[name], own = _export(method.module, method.options, method.extra_outputs)
        prefix = f"{name}_" if options.methods else ""
        constant_methods |= {prefix + key: value for key, value in own.items()}
    for name in methods.keys() & constant_methods.keys():
        raise ValueError(f"rename the method '{name}': a constant of the program has that name")
    prepared = {name: planner.prepare(program) for name, program in programs.items()}
    if settings_of(options.spec).target.is_npu:
        layouts = state_layouts(prepared.values())
        prepared = {name: with_rows_written_on_cpu(x, layouts) for name, x in prepared.items()}
        mark_fewest_rows(prepared.values())
        mark_tied_layers(prepared.values())
    found = {name: _plan(method, planner, prepared[name]) for name, method in methods.items()}
    plans = {name: plan for name, plan in found.items() if plan is not None}
    if len(plans) < len(found):
        return _lower(methods, options)

    # Outlining reorders nodes, which is unsafe around a write in the middle of the graph. Such a
    # method takes the slower flow, in which ExecuTorch functionalizes the program first.
    whole = [name for name, each in prepared.items() if not outline.can_outline(each.graph)]
    buffers: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for name, plan in plans.items():
            graph = prepared[name].graph
            with contextlib.nullcontext() if name in whole else outline.writes_as_outputs(graph):
                planner.warn(graph, plan, [each.graph for each in prepared.values()])
            if name not in whole:
                outlined = _outlined(methods[name], prepared[name], plan, buffers)
                programs[name] = stack.enter_context(outlined)
        with explained_executorch_errors([x for plan in plans.values() for x in plan.fallbacks]):
            return _to_edge(programs, whole, constant_methods, options), plans


def _state_sizes(program: ExportedProgram) -> dict[str, int]:
    """Returns the bytes of each buffer that a program writes or shares."""
    written, buffers = state.written_buffers(program), program.graph_signature.inputs_to_buffers
    placeholders = program.graph.find_nodes(op="placeholder")
    tensors = {buffers[x.name]: x.meta["val"] for x in placeholders if x.name in buffers}
    return {name: x.numel() * x.element_size() for name, x in tensors.items() if name in written}


def _warn_of(problem: str, origins: list[Origin]) -> None:
    if origins:
        named = "".join(f"\n  {origin}" for origin in dict.fromkeys(origins))
        warnings.warn(f"{problem}:{named}", FallbackWarning, stacklevel=4)


def _decisions(lowered: Sequence[ExportedProgram], plans: Sequence[Plan]) -> dict[str, Any]:
    """Returns the fields of a ``Build`` for some methods, or raises if one cannot be loaded."""
    calls = [node for each in lowered for node in each.graph.nodes if node.op == "call_function"]
    check_loadable(calls)
    operators = (name for each in lowered for name in cpu_operators_in(each.graph))
    return {
        "delegates": [delegate for each in lowered for delegate in delegates_in(each)],
        "fallbacks": [each for plan in plans for each in plan.fallbacks],
        "notes": [each for plan in plans for each in plan.notes],
        "unloadable": [nodes.origin_of(x) for x in calls if cpu_kernel(x) is Kernel.NONE],
        "cpu_operators": list(operators),
        "host_only": [nodes.origin_of(x) for x in calls if cpu_kernel(x) is Kernel.HOST_ONLY],
        "state_size": sum(ChainMap(*map(_state_sizes, lowered)).values()),
    }


def _methods_of(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node]
) -> dict[str, _Method]:
    """Returns the methods of a module, which is merged if the options name any."""
    if not options.methods:
        return {"forward": _Method(module, options, extra_outputs)}
    found = {}
    for name, own in shared_state.separate_methods(module, extra_outputs).items():
        found[name] = _Method(own, options.of_method(name))
    return found


def exported_methods(
    module: GraphModule, options: Options, keep_loops: bool = False
) -> dict[str, ExportedProgram]:
    """Returns each method of a converted module as a program with float inputs and outputs."""
    return {
        name: export.to_exported_program(
            method.module, method.options.range_constraints, keep_loops=keep_loops
        )
        for name, method in _methods_of(module, options, ()).items()
    }


def build(module: GraphModule, options: Options, extra_outputs: Sequence[Node] = ()) -> Build:
    """Compiles a converted module. The program gives ``extra_outputs`` after the module's own."""
    with without_torch_warnings():
        edge, plans = _lower(_methods_of(module, options, extra_outputs), options)
        lowered = {name: edge.exported_program(name) for name in plans}
        decisions = _decisions(list(lowered.values()), list(plans.values()))
        by_method = {name: _decisions([lowered[name]], [plans[name]]) for name in options.methods}
        for each in lowered.values():
            write_rows_in_place(each)
        config = shared_state.share_memory(lowered.values())
        with explained_executorch_errors(decisions["fallbacks"]):
            program = edge.to_executorch(config)
    methods = {name: Build(program, **each) for name, each in by_method.items()}
    built = Build(program, **decisions, methods=methods)
    _warn_of("the program cannot be loaded until you link in a CPU kernel for", built.unloadable)
    _warn_of(
        "the program runs on the host only: ExecuTorch has no Cortex-M kernel for", built.host_only
    )
    return built


def build_quietly(
    module: GraphModule, options: Options, extra_outputs: Sequence[Node] = ()
) -> Build:
    """Builds a trial program without warnings. The user's own program gives them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return build(module, options, extra_outputs)
