"""Tags what the NPU can run, and says what it cannot and why."""

from __future__ import annotations

import importlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, final

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from torch_ethosu.backends.compile_spec import EthosUCompileSpec
from torch_ethosu.backends.delegate import plan as planning
from torch_ethosu.backends.delegate.backend import backend_id
from torch_ethosu.backends.delegate.cpu_kernels import has_cpu_kernel
from torch_ethosu.backends.delegate.cpu_layouts import has_channels_last, with_contiguous_operands
from torch_ethosu.backends.delegate.quantize_io import store_state_quantized
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import Constants
from torch_ethosu.passes.fx.programs import constants_of, not_to_decompose
from torch_ethosu.passes.fx.state import written_buffers
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Reason, Refusal
from torch_ethosu.passes.legalize.registry import decompositions, rules

_TAG = "delegation_tag"
_UNLOADABLE = "ExecuTorch has no CPU kernel for it either, so the program cannot be loaded"
_UNQUANTIZED = (
    "The model is not quantized: use EthosUQuantizer, prepare_pt2e and convert_pt2e first"
)
_BINARY = {
    *("add", "sub", "rsub", "mul", "div", "pow", "maximum", "minimum", "remainder", "fmod"),
    *("eq", "ne", "lt", "le", "gt", "ge"),
}


class FallbackWarning(UserWarning):
    """Some operators run on the CPU."""


class UnmatchedSelectionWarning(FallbackWarning):
    """An entry of ``keep_on_cpu`` matches no operator."""


class AccuracyWarning(UserWarning):
    """The program runs, but quantization may change what a part of it means."""


def _is_one_number(x: object) -> bool:
    shape = getattr(nodes.example(x), "shape", ()) if isinstance(x, Node) else ()
    return all(isinstance(size, int) and size == 1 for size in shape)


def _broadcasts_scalar(node: Node) -> bool:
    binary = getattr(nodes.operator_of(node), "_opname", None) in _BINARY
    return binary and not _is_one_number(node) and any(map(_is_one_number, node.args[:2]))


def _listing(entries: Iterable[tuple[Origin, str]]) -> str:
    counted = Counter(f"  {origin}: {text}" for origin, text in entries)
    return "\n".join(
        line + (f" ({count} nodes)" if count > 1 else "") for line, count in counted.items()
    )


def _fallback_report(plan: planning.Plan, calls: list[Node], target: str) -> str:
    by_name = {node.name: node for node in calls}
    entries = [
        (origin, why.text if has_cpu_kernel(by_name[origin.node]) else f"{why}. {_UNLOADABLE}")
        for origin, why in plan.fallbacks
    ]
    headline = f"{len(entries)} operator(s) will run on the CPU, not on {target}"
    if not plan.partitions and not any(map(nodes.is_conversion, calls)):
        headline += f". {_UNQUANTIZED}"
    return f"{headline}:\n{_listing(entries)}"


@final
class EthosUPartitioner(Partitioner):
    """Sends every quantized operator that the NPU can run to it, in as few delegates as possible.

    Args:
        compile_spec: the NPU.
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
        self._checks = list(additional_checks or ())
        for check in self._checks:
            if not callable(getattr(check, "is_node_supported", None)):
                raise TypeError(
                    f"an additional check needs is_node_supported(), and {check!r} has none"
                )
        single = isinstance(keep_on_cpu, str) or callable(keep_on_cpu)
        self._kept: list[Any] = [keep_on_cpu] if single else list(keep_on_cpu)
        self._tests = [self._test_for(each) for each in self._kept]
        self._offload_scalar_broadcast = offload_scalar_broadcast
        # to_executorch() needs the out variants of quantize and dequantize.
        importlib.import_module("executorch.kernels.quantized")

    @staticmethod
    def _test_for(item: Any) -> Callable[[Node], object]:
        if isinstance(item, str):
            return lambda node: node.name == item or nodes.is_in_module(node, item)
        if isinstance(item, type) and issubclass(item, torch.nn.Module):
            return lambda node: nodes.is_in_module_type(node, item)
        if nodes.is_operator(item):
            return lambda node: nodes.calls_operator(node, item) or nodes.was_operator(node, item)
        if isinstance(item, torch.nn.Module):
            raise TypeError(
                "keep_on_cpu cannot find a module in a graph: give the module's name or its type"
            )
        if callable(item) and (getattr(item, "__module__", None) or "").split(".")[0] == "torch":
            name = getattr(item, "__name__", "add")
            raise TypeError(
                f"keep_on_cpu takes an operator as torch.ops.aten.{name}, not as {item!r}"
            )
        if not callable(item):
            raise TypeError(
                f"keep_on_cpu takes operators, names, module types and functions, not {item!r}"
            )
        return item

    def register_custom_partition_op(self, op: torch._ops.OpOverload) -> None:
        """An operator with a rule is delegated anyway. This only checks that it has one."""
        if op not in rules() and op not in decompositions():
            raise ValueError(
                f"{op} has no rule: give it one with torch_ethosu.rules.expands or .pointwise"
            )

    def _veto(self, node: Node, submodules: dict[str, torch.nn.Module]) -> Refusal | None:
        if any(test(node) for test in self._tests):
            return Refusal(Reason.KEPT_ON_CPU, "keep_on_cpu names it")
        if not self._offload_scalar_broadcast and _broadcasts_scalar(node):
            return Refusal(
                Reason.REJECTED_BY_CHECK,
                "it broadcasts a scalar, and offload_scalar_broadcast is off",
            )
        for check in self._checks:
            if not check.is_node_supported(submodules, node):
                return Refusal(
                    Reason.REJECTED_BY_CHECK,
                    f"the additional check {type(check).__name__} rejects it",
                )
        return None

    def _silent_plan(self, graph: Graph, constants: Constants) -> planning.Plan:
        target, module = self.compile_spec._settings.target, graph.owning_module
        submodules = dict(module.named_modules()) if module else {}
        return planning.plan(graph, constants, target, lambda node: self._veto(node, submodules))

    def _plan(self, graph: Graph, constants: Constants) -> planning.Plan:
        """With one warning for all that is left."""
        plan, target = self._silent_plan(graph, constants), self.compile_spec._settings.target
        calls = [node for node in graph.nodes if node.op == "call_function"]
        for item, test in zip(self._kept, self._tests, strict=True):
            if not any(map(test, calls)):
                message = f"keep_on_cpu: {item!r} matches no operator"
                warnings.warn(message, UnmatchedSelectionWarning, stacklevel=2)
        if plan.fallbacks:
            warnings.warn(_fallback_report(plan, calls, target.name), FallbackWarning, stacklevel=2)
        if plan.notes:
            message = f"check these operators:\n{_listing(plan.notes)}"
            warnings.warn(message, AccuracyWarning, stacklevel=2)
        return plan

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[torch._ops.OpOverload], Callable[[Node], bool] | None]:
        return not_to_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        program = store_state_quantized(exported_program)
        if not has_channels_last(program):
            return program
        left = self._silent_plan(program.graph, constants_of(program)).fallbacks
        return with_contiguous_operands(program, {origin.node for origin, _ in left})

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        graph, constants = exported_program.graph, constants_of(exported_program)
        tags = {}
        for index, partition in enumerate(self._plan(graph, constants).partitions):
            tag = f"ethosu{index}"
            tags[tag] = DelegationSpec(
                backend_id(self.compile_spec._settings), self.compile_spec._to_list()
            )
            for node in partition.nodes:
                node.meta[_TAG] = tag
                for operand in node.all_input_nodes:
                    if constants(operand) is not None or planning.is_subgraph(operand):
                        operand.meta.setdefault(_TAG, tag)
        state = written_buffers(exported_program)
        for node in graph.find_nodes(op="placeholder"):
            if exported_program.graph_signature.inputs_to_buffers.get(node.name) in state:
                node.meta["et_init_buffer"] = True  # or ExecuTorch drops the initial value
        return PartitionResult(exported_program, tags)
