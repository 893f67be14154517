"""Finds a way to run each operator that the plan leaves on the CPU, or raises.

Canonicalization has dealt with the operators that have no rule. One that has a rule can still be
refused, for its size or by ``keep_on_cpu``, and ExecuTorch may have no kernel for it.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from torch_ethosu._support import compat
from torch_ethosu.backends.delegate.plan import Plan
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.canonicalize.missing_operators import (
    decompose_for_cpu,
    no_kernel_text,
    nowhere_to_run,
)
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.cpu_kernels import Kernel, cpu_kernel
from torch_ethosu.passes.fx.cpu_support import missing_kernel
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.ir.refusal import Refusal
from torch_ethosu.passes.legalize.registry import decompositions, rule_of

_NO_OUT_VARIANT = (
    "no out variant is defined, which ExecuTorch needs to call a custom kernel (define one with "
    "torch.library, or give the operator a rule with torch_ethosu.rules)"
)


def _lacks_out_variant(node: Node) -> bool:
    """Returns whether a node calls a custom operator that no program can hold."""
    op = node.target
    if not isinstance(op, compat.OpOverload) or op.namespace in ("aten", "quantized_decomposed"):
        return False
    is_decomposed = compat.is_composite(op) or op in decompositions()
    return not (is_decomposed or compat.schema_of(op).is_mutable or compat.out_variant_of(op))


def _check_tensors(graph: Graph) -> None:
    for node in graph.nodes:
        for x in compat.tree_leaves(node.meta.get("val")):
            if not isinstance(x, torch.Tensor):
                continue
            if x.layout is not torch.strided or x.dtype is torch.complex32:
                kind = x.dtype if x.layout is torch.strided else x.layout
                name = f"'{node.name}'" if node.op == "placeholder" else nodes.origin_of(node)
                raise TypeError(
                    f"{name} gives a {kind} tensor, which an ExecuTorch program cannot hold: use a "
                    "dense tensor of another type"
                )


def check_representable(graph: Graph) -> None:
    """Raises for what no program can hold: sparse tensors, no result, text, some custom operators.

    A custom operator needs a rule or an out variant.
    """
    _check_tensors(graph)
    calls = (node for node in graph.nodes if isinstance(node.target, compat.OpOverload))
    if not graph.output_node().all_input_nodes and not any(
        compat.schema_of(node.target).is_mutable for node in calls
    ):
        raise ValueError("the model returns no tensor and writes none: there is nothing to compile")
    for text in (x for x in compat.tree_leaves(nodes.results_of(graph)) if isinstance(x, str)):
        raise TypeError(f"the model returns the string {text!r}, and a program cannot return text")
    stranded = (node for node in graph.nodes if _lacks_out_variant(node) and node.users)
    if lines := [
        f"{nodes.origin_of(node)}: it has no rule, and {_NO_OUT_VARIANT}"
        for node in stranded
        if rule_of(node.target) is None
    ]:
        raise nowhere_to_run(lines)


def _copy(module: GraphModule, described: Iterable[Node]) -> GraphModule:
    """Returns a module with its own graph, whose calls have the example values of ``described``."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    values = {node.name: node.meta.get("val") for node in described}
    for old, new in copies.items():
        new.name = old.name  # copying renames a node that shadows a builtin, such as "input"
        if new.op == "call_function" and values.get(new.name) is not None:
            new.meta["val"] = values[new.name]
    return GraphModule(module, graph)


def with_runnable_fallbacks(
    module: GraphModule, extra_outputs: Sequence[Node], planned: Graph, plan: Plan
) -> tuple[GraphModule, list[Node]] | None:
    """Returns a copy of a module in which the fallbacks that lack a kernel are decomposed.

    The second result is ``extra_outputs`` in the copy. Returns None if no fallback lacks a kernel.
    ``planned`` is the graph that ``plan`` is for, whose calls have the same names as the module's.
    """
    by_name = {node.name: node for node in planned.nodes}
    stranded, lines = {}, []
    for origin, refusal in plan.fallbacks:
        node = by_name[origin.node]
        if node.target is torch.ops.higher_order.while_loop:
            lines.append(f"{origin}: {refusal}, and ExecuTorch cannot run a loop on the CPU")
        elif _lacks_out_variant(node):
            lines.append(f"{origin}: {refusal}, and {_NO_OUT_VARIANT}")
        elif missing := missing_kernel(node):
            stranded[node.name] = (
                refusal,
                f"{origin}: {refusal}, and {no_kernel_text(node, missing)}",
            )
    if not (stranded or lines):
        return None
    module = _copy(module, planned.nodes)
    by_name = {node.name: node for node in module.graph.nodes}
    # As outputs, these follow their nodes through the replacements.
    output = module.graph.output_node()
    results = nodes.results_of(module.graph)
    output.args = ((*results, *(by_name[node.name] for node in extra_outputs)),)
    editor = Editor(module, is_qat=False)
    for name, (refusal, line) in stranded.items():
        nodes.refuse(by_name[name], *refusal)
        if not decompose_for_cpu(editor, by_name[name]):
            lines.append(line)
    if lines:
        raise nowhere_to_run(lines)
    everything = nodes.results_of(module.graph)
    editor.remove_dead_nodes()
    output.args = (everything[: len(results)],)
    return module, list(everything[len(results) :])


def check_loadable(calls: Iterable[Node]) -> None:
    """Raises if an edge program calls an ATen operator that has no kernel."""
    missing = [node for node in calls if cpu_kernel(node) is Kernel.NONE]
    if lines := [
        f"{nodes.origin_of(node)}: {no_kernel_text(node, op)}"
        for node in missing
        if getattr(op := nodes.operator_of(node), "namespace", "aten") == "aten"
    ]:
        raise nowhere_to_run(lines)


@contextlib.contextmanager
def explained_executorch_errors(fallbacks: Sequence[tuple[Origin, Refusal]]) -> Iterator[None]:
    """Raises a short error in place of one from ExecuTorch's passes, which stays as its cause.

    An error from our own partitioner or backend, which ExecuTorch calls, is left as it is.
    """
    try:
        yield
    except (MemoryError, Warning):
        raise
    except Exception as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        inside = packages[packages.index("executorch") :] if "executorch" in packages else []
        if not (fallbacks and inside) or "torch_ethosu" in inside:
            raise
        cause = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        listing = "".join(f"\n  {x}" for x in dict.fromkeys(str(origin) for origin, _ in fallbacks))
        raise NotImplementedError(
            f"ExecuTorch cannot lower the operators that run on the CPU ({cause}). They are:"
            f"{listing}\nChange their types or shapes, or write them with other operators"
        ) from error
