"""The partitioner that ExecuTorch calls: it tags the nodes of each delegate."""

from __future__ import annotations

import copy
import importlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload, methods_being_lowered, tree_leaves
from torch_ethosu.arm.bases.partitioner import PartitionerAttributes
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, delegate_specs_of, settings_of
from torch_ethosu.backends.delegate import outline, real_inputs, shared_state
from torch_ethosu.backends.delegate.backend import backend_id
from torch_ethosu.backends.delegate.plan import Plan, is_subgraph
from torch_ethosu.backends.delegate.planner import Planner
from torch_ethosu.backends.delegate.unquantized import canonicalize_program
from torch_ethosu.passes.canonicalize.missing_operators import nowhere_to_run
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.devices import is_on_cpu, on_cpu
from torch_ethosu.passes.fx.nodes import origin_of
from torch_ethosu.passes.fx.programs import constants_of, not_to_decompose
from torch_ethosu.passes.fx.training import is_in_training_mode, nodes_in
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.legalize.registry import decompositions, rules

_TAG = "delegation_tag"


def _keep_initial_state(program: ExportedProgram) -> None:
    """Marks the buffers that a program writes, or ExecuTorch would drop their initial values."""
    written = state.written_buffers(program)
    for node in program.graph.find_nodes(op="placeholder"):
        if program.graph_signature.inputs_to_buffers.get(node.name) in written:
            node.meta["et_init_buffer"] = True


def _check_eval_mode(program: ExportedProgram) -> None:
    """Raises if QAT has left an operator in training mode."""
    for node in filter(is_in_training_mode, nodes_in(program.graph_module)):
        raise ValueError(
            f"{origin_of(node)} is in training mode. After QAT, move_exported_model_to_eval "
            "switches nn.Dropout and batch norms: call .eval() on other such modules before export"
        )


def _check_loops_are_delegated(program: ExportedProgram, plan: Plan) -> None:
    """Raises for a ``while_loop`` that stays on the CPU, where ``to_executorch`` would fail."""
    found = program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop)
    loops = {node.name for node in found}
    if lines := [
        f"{origin}: {refusal}, and ExecuTorch cannot run a loop on the CPU"
        for origin, refusal in plan.fallbacks
        if origin.node in loops
    ]:
        raise nowhere_to_run(lines)


@final
class EthosUPartitioner(Partitioner, PartitionerAttributes):
    """Sends every quantized operator that the NPU can run to it, in as few delegates as possible.

    Args:
        compile_spec: the NPU, or a TOSA profile. ``TOSA-1.0+FP`` takes float operators.
        additional_checks: objects whose ``is_node_supported(submodules, node)`` must be true.
        keep_on_cpu: operators (``torch.ops.aten.add``), modules or nodes by name, module types,
            and functions of an FX node that return true for the nodes to keep.
        offload_scalar_broadcast: false keeps binary operators that broadcast one number on the CPU.
    """

    def __init__(
        self,
        compile_spec: EthosUCompileSpec,
        additional_checks: Sequence[Any] | None = None,
        *,
        keep_on_cpu: Iterable[Any] = (),
        offload_scalar_broadcast: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(compile_spec, EthosUCompileSpec):
            kind = f"{type(compile_spec).__module__}.{type(compile_spec).__name__}"
            raise TypeError(f"expected a torch_ethosu.EthosUCompileSpec, not a {kind}")
        self.compile_spec = compile_spec
        self._additional_checks = tuple(additional_checks or ())
        target = settings_of(compile_spec).target
        #: None if the program has been planned and outlined already.
        self._planner: Planner | None = Planner(
            target, keep_on_cpu, self._additional_checks, offload_scalar_broadcast
        )
        #: Whether the user may apply the Cortex-M passes to the lowered program.
        self._for_cmsis_nn = True
        #: The last methods' example inputs, which ExecuTorch has dropped when it partitions them.
        self._examples: deque[list[Any]] = deque(maxlen=16)
        # to_executorch() needs the out variants of quantize and dequantize.
        importlib.import_module("executorch.kernels.quantized")

    @property
    def delegation_spec(self) -> DelegationSpec:
        """The backend's id, and a new list of the compile specs that it receives."""
        spec = self.compile_spec
        return DelegationSpec(backend_id(settings_of(spec)), delegate_specs_of(spec))

    def register_custom_partition_op(self, op: OpOverload) -> None:
        """Checks that an operator has a rule. One that has is delegated without this call."""
        if op not in rules() and op not in decompositions():
            raise ValueError(
                f"{op} has no rule: give it one with torch_ethosu.rules.expands or .pointwise"
            )

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        """Returns the operators that ExecuTorch must leave whole."""
        return not_to_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """Returns the program on the CPU, with quantized state and contiguous CPU operands.

        In TOSA's float profile it is also canonicalized, as a quantizer would have done.
        """
        _check_eval_mode(exported_program)
        shared_state.check_stored_forms(methods_being_lowered())
        program = on_cpu(exported_program)
        if exported_program.example_inputs and settings_of(self.compile_spec).self_check:
            self._examples.append(tree_leaves(exported_program.example_inputs))
        if self._planner is None:
            return program
        if settings_of(self.compile_spec).target.profile is Profile.FP:
            program = canonicalize_program(program, self.compile_spec.self_check)
        return self._planner.prepare(program, self._for_cmsis_nn)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """Tags the nodes of each partition, and the constants and subgraphs that they read."""
        graph, constants = exported_program.graph, constants_of(exported_program)
        if self._planner:
            plan = self._planner.plan_and_warn(graph, constants)
            _check_loops_are_delegated(exported_program, plan)
            partitions = [partition.nodes for partition in plan.partitions]
            if example := real_inputs.fitting(exported_program, self._examples):
                real_inputs.attach(exported_program, plan.partitions, example)
        else:
            partitions = [[call, *call.users] for call in outline.outlined_calls(graph)]

        tags = {}
        for index, partition in enumerate(partitions):
            tag = f"ethosu{index}"
            tags[tag] = self.delegation_spec
            for node in partition:
                node.meta[_TAG] = tag
                for operand in node.all_input_nodes:
                    if constants(operand) is not None or is_subgraph(operand):
                        operand.meta.setdefault(_TAG, tag)
        _keep_initial_state(exported_program)
        if not tags and not is_on_cpu(exported_program):  # ExecuTorch would keep its own program
            raise ValueError(
                "nothing can be delegated, and the program is not on the CPU: move it there with "
                "torch.export.passes.move_to_device_pass before to_edge"
            )
        # to_edge(...).to_backend(...) does not call transform_for_pre_decomposition.
        return PartitionResult(on_cpu(exported_program, keep_graph=True), tags)


def for_portable_kernels(partitioner: EthosUPartitioner) -> EthosUPartitioner:
    """Returns a copy that leaves the CPU's layers as they are, for a flow with no later passes."""
    partitioner = copy.copy(partitioner)
    partitioner._for_cmsis_nn = False
    return partitioner


def partitioner_for_outlined(spec: EthosUCompileSpec) -> EthosUPartitioner:
    """Returns a partitioner that delegates each outlined call and plans nothing itself."""
    partitioner = EthosUPartitioner(spec)
    partitioner._planner = None
    return partitioner
