"""Plans a program under the user's choices, and warns about what stays on the CPU.

Both flows plan with this: ``EthosUPartitioner`` when ExecuTorch calls it, and ``compile`` before
ExecuTorch sees the program.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from torch_ethosu._support import compat
from torch_ethosu._support.warnings import (
    AccuracyWarning,
    FallbackWarning,
    UnmatchedSelectionWarning,
)
from torch_ethosu.backends.delegate import cmsis_nn
from torch_ethosu.backends.delegate.cpu_layouts import has_channels_last, with_contiguous_operands
from torch_ethosu.backends.delegate.output_concats import concatenate_after_dequantizing
from torch_ethosu.backends.delegate.plan import Plan, plan_partitions
from torch_ethosu.backends.delegate.quantize_io import store_state_quantized
from torch_ethosu.backends.delegate.unquantized import narrow_int64
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.cpu_kernels import Kernel, cpu_kernel
from torch_ethosu.passes.fx.cpu_support import divides_by_reciprocal, has_wrong_kernel
from torch_ethosu.passes.fx.nodes import Constants
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Reason, Refusal
from torch_ethosu.passes.ir.target import Profile, Target
from torch_ethosu.passes.legalize.step_functions import feeds_a_step

_MISSING_KERNEL = {
    Kernel.NONE: "ExecuTorch has no CPU kernel for it either, so the program cannot be loaded",
    Kernel.HOST_ONLY: "ExecuTorch has no Cortex-M kernel for it, so it runs on the host only",
}
_INEXACT_DIVISION = (
    "ExecuTorch's kernel multiplies by the reciprocal, so a whole quotient can be rounded or "
    "compared as slightly less. Use // or torch.div with a rounding_mode"
)
_WRONG_KERNEL = (
    "ExecuTorch's CPU kernel for it can give wrong results. torch_ethosu.compile avoids that kernel"
)
_UNQUANTIZED = (
    "The model is not quantized: use EthosUQuantizer, prepare_pt2e and convert_pt2e first"
)
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "maximum", "minimum", "remainder", "fmod"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}


def _has_one_element(x: object) -> bool:
    shape = getattr(nodes.example(x), "shape", ()) if isinstance(x, Node) else ()
    return all(isinstance(size, int) and size == 1 for size in shape)


def _broadcasts_scalar(node: Node) -> bool:
    op = nodes.operator_of(node)
    if (
        not isinstance(op, compat.OpOverload)
        or compat.name_of(op) not in _ARITHMETIC | _COMPARISONS
    ):
        return False
    return not _has_one_element(node) and any(map(_has_one_element, node.args[:2]))


def _predicate_for(entry: Any) -> Callable[[Node], object]:
    """Returns a test for the nodes that an entry of ``keep_on_cpu`` selects."""
    if isinstance(entry, str):
        return lambda node: node.name == entry or nodes.is_in_module(node, entry)
    if isinstance(entry, type) and issubclass(entry, torch.nn.Module):
        return lambda node: nodes.is_in_module_type(node, entry)
    if nodes.is_operator(entry):
        return lambda node: nodes.calls_operator(node, entry) or nodes.was_operator(node, entry)
    if isinstance(entry, torch.nn.Module):
        raise TypeError(
            "keep_on_cpu cannot find a module in a graph: give the module's name or its type"
        )
    if not callable(entry):
        raise TypeError(
            f"keep_on_cpu takes operators, names, module types and functions, not {entry!r}"
        )
    package = (getattr(entry, "__module__", None) or "").split(".")[0]
    if package == "torch":
        name = getattr(entry, "__name__", "add")
        raise TypeError(f"keep_on_cpu takes an operator as torch.ops.aten.{name}, not as {entry!r}")
    return entry


def _listing(entries: Iterable[tuple[Origin, str]]) -> str:
    """Returns one indented line for each distinct entry, with a count if it repeats."""
    counted = Counter(f"  {origin}: {text}" for origin, text in entries)
    return "\n".join(
        f"{line} ({count} nodes)" if count > 1 else line for line, count in counted.items()
    )


def _fallback_message(plan: Plan, calls: list[Node], target: Target) -> str:
    by_name = {node.name: node for node in calls}
    entries = []
    for origin, refusal in plan.fallbacks:
        missing = _MISSING_KERNEL.get(cpu_kernel(by_name[origin.node]))
        entries.append((origin, f"{refusal}. {missing}" if missing else refusal.text))
    headline = f"{len(entries)} operator(s) will run on the CPU, not on {target.name}"
    needs_quantizing = target.profile is Profile.INT and not any(map(nodes.is_conversion, calls))
    if needs_quantizing and not plan.partitions:
        headline += f". {_UNQUANTIZED}"
    return f"{headline}:\n{_listing(entries)}"


class Planner:
    """Decides what runs on the NPU. ``EthosUPartitioner`` documents the arguments."""

    def __init__(
        self,
        target: Target,
        keep_on_cpu: Any = (),
        additional_checks: Iterable[Any] = (),
        offload_scalar_broadcast: bool = True,
    ) -> None:
        self._target = target
        self._checks = list(additional_checks)
        for check in self._checks:
            if not callable(getattr(check, "is_node_supported", None)):
                raise TypeError(
                    f"an additional check needs is_node_supported(), and {check!r} has none"
                )
        if isinstance(keep_on_cpu, str) or callable(keep_on_cpu):
            keep_on_cpu = [keep_on_cpu]
        self._selections = [(entry, _predicate_for(entry)) for entry in keep_on_cpu]
        self._offload_scalar_broadcast = offload_scalar_broadcast

    def prepare(self, program: ExportedProgram, for_cmsis_nn: bool = False) -> ExportedProgram:
        """Returns the program as it is to be partitioned. The argument is not changed.

        Its state is stored quantized, the parts of an output keep their own scales, and the CPU's
        operators get contiguous operands. ``for_cmsis_nn`` is for a flow in which the user can
        apply the Cortex-M passes afterwards.
        """
        program = concatenate_after_dequantizing(store_state_quantized(program))
        if self._target.profile is Profile.FP:
            program = narrow_int64(program, lambda each: self.plan(each.graph, constants_of(each)))
        is_channels_last = has_channels_last(program)  # before the copies for CMSIS-NN
        if for_cmsis_nn and self._target.is_npu:
            has_choices = bool(self._checks or self._selections)
            program = cmsis_nn.prepare_layers(program, self.plan, has_choices)
        if not is_channels_last:
            return program
        fallbacks = self.plan(program.graph, constants_of(program)).fallbacks
        layers = {node.name for node in program.graph.nodes if cmsis_nn.is_marked(node)}
        return with_contiguous_operands(program, {origin.node for origin, _ in fallbacks} - layers)

    def plan(self, graph: Graph, constants: Constants) -> Plan:
        """Returns the partitions and the fallbacks of a graph, without a warning."""
        module = graph.owning_module
        submodules = dict(module.named_modules()) if module else {}
        return plan_partitions(
            graph, constants, self._target, lambda node: self._veto(node, submodules)
        )

    def plan_and_warn(self, graph: Graph, constants: Constants) -> Plan:
        """Returns the plan, after giving its warnings."""
        plan = self.plan(graph, constants)
        self.warn(graph, plan)
        return plan

    def warn(self, graph: Graph, plan: Plan, methods: Sequence[Graph] = ()) -> None:
        """Gives one warning that lists all fallbacks of a plan, and one for its notes.

        ``methods`` has the graphs of the program's other methods, which ``keep_on_cpu`` may mean.
        """
        calls = [node for node in graph.nodes if node.op == "call_function"]
        for entry, selects in self._selections:
            others = (x for each in methods for x in each.nodes if x.op == "call_function")
            if not any(map(selects, (*calls, *others))):
                message = f"keep_on_cpu: {entry!r} matches no operator"
                warnings.warn(message, UnmatchedSelectionWarning, stacklevel=2)
        if plan.fallbacks:
            message = _fallback_message(plan, calls, self._target)
            warnings.warn(message, FallbackWarning, stacklevel=2)
        on_cpu = {origin.node for origin, _ in plan.fallbacks}
        notes = list(plan.notes)
        for node in (x for x in calls if x.name in on_cpu):
            if has_wrong_kernel(node):
                notes.append((nodes.origin_of(node), _WRONG_KERNEL))
            elif divides_by_reciprocal(node) and feeds_a_step(node):
                notes.append((nodes.origin_of(node), _INEXACT_DIVISION))
        if notes:
            message = f"check these operators:\n{_listing(notes)}"
            warnings.warn(message, AccuracyWarning, stacklevel=2)

    def _veto(self, node: Node, submodules: dict[str, torch.nn.Module]) -> Refusal | None:
        """Returns why the user's choices keep a node on the CPU, if they do."""
        if any(selects(node) for _, selects in self._selections):
            return Refusal(Reason.KEPT_ON_CPU, "keep_on_cpu names it")
        if not self._offload_scalar_broadcast and _broadcasts_scalar(node):
            text = "it broadcasts a scalar, and offload_scalar_broadcast is off"
            return Refusal(Reason.REJECTED_BY_CHECK, text)
        for check in self._checks:
            if not check.is_node_supported(submodules, node):
                text = f"the additional check {type(check).__name__} rejects it"
                return Refusal(Reason.REJECTED_BY_CHECK, text)
        return None
