"""Deals with the operators that have neither a rule nor one of ExecuTorch's CPU kernels.

Each is decomposed into operators that have rules, or else into operators that have kernels. If
neither is possible, the model is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu._support.compat import OpOverload
from torch_ethosu.passes.canonicalize.editor import (
    CONFIG,
    NODE,
    Editor,
    NoRule,
    Recorder,
    is_pure,
    is_selected,
)
from torch_ethosu.passes.canonicalize.last_resort import ANYWHERE, IN_FLOAT
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.cpu_support import missing_kernel, runs_undecomposed
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir.refusal import Reason
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.legalize.registry import VALUE, decompositions, rule_of

_Decomposition = Callable[..., Any]


def _bound(op: OpOverload, decomposition: _Decomposition) -> _Decomposition:
    """Returns one of our decompositions as a function that fills in the operator's defaults."""

    def call(*args: Any, **kwargs: Any) -> Any:
        positional, keywords = nodes.bind(op, args, kwargs)
        return decomposition(*positional, **keywords)

    return call


class _Thorough(Recorder):
    """Records operators that have rules, and tries every known decomposition of the others."""

    def __init__(self, editor: Editor, like: Node) -> None:
        super().__init__(editor, like)
        #: The views so far and their bases, by id. Their fake tensors do not share storage.
        self.aliased: dict[int, Tensor] = {}

    def candidates(self, op: OpOverload) -> Iterator[_Decomposition]:
        if op in ANYWHERE:
            yield _bound(op, ANYWHERE[op])
        if (view := nodes.plain_operator(op)) is not op:  # such as permute_copy
            yield view
        if decomposition := compat.any_decomposition(op):
            yield decomposition

    def decomposed(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Returns the result of the first decomposition that can be traced."""
        for decomposition in () if op in self.being_decomposed else self.candidates(op):
            try:
                with self.decomposing(op):
                    result = decomposition(*args, **kwargs)
            except Exception:  # besides NoRule, PyTorch's raise for arguments that they lack
                continue
            if result is not NotImplemented:
                return result
        raise NoRule(str(op))

    def out_of_place(self, op: OpOverload, args: Any, kwargs: Any) -> Tensor:
        """Traces a write to a temporary, which many of PyTorch's composite operators contain."""
        packet = getattr(aten, compat.name_of(op).removesuffix("_"))
        functional = getattr(packet, compat.overload_name_of(op) or "default", op)
        if functional is op or id(args[0]) in self.aliased:
            raise NoRule(str(op))
        with self:
            new = functional(*args, **kwargs).to(args[0].dtype)
        vars(args[0]).pop(VALUE, None)
        vars(args[0]).pop(NODE, None)
        vars(args[0]).update({key: vars(new)[key] for key in (NODE, VALUE) if key in vars(new)})
        return args[0]

    def functional(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Traces a call that writes nothing."""
        try:
            return super().__torch_dispatch__(op, (), args, kwargs)
        except NoRule:
            return self.decomposed(op, args, kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if compat.schema_of(op).is_mutable:
            return self.out_of_place(op, args, kwargs)
        result = self.functional(op, args, kwargs)
        is_cast = isinstance(result, Tensor) and op.is_view and result.dtype != args[0].dtype
        if op.is_view and result is not args[0] and not (is_cast and compat.name_of(op) == "to"):
            self.aliased |= {id(x): x for x in compat.tree_leaves((args[0], result))}
        return result


class _ForCpu(_Thorough):
    """Records operators that have CPU kernels, and tries every decomposition of the others."""

    def candidates(self, op: OpOverload) -> Iterator[_Decomposition]:
        if op in IN_FLOAT:
            yield _bound(op, IN_FLOAT[op])
        yield op.decompose
        yield from super().candidates(op)
        if op in decompositions():
            yield _bound(op, decompositions()[op])

    def functional(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if (result := self.fold_constant(op, args, kwargs)) is not NotImplemented:
            return result
        if runs_undecomposed(op, args, kwargs):
            return self.record(op, args, kwargs)
        return self.decomposed(op, args, kwargs)


def _replace(editor: Editor, node: Node, kind: type[Recorder]) -> bool:
    """Replaces a call by what this kind of recorder makes of it. Returns whether it could."""
    before = node.prev
    try:
        new = editor.trace_with(kind(editor, node), node.target, node.args, node.kwargs)
        if editor.replace(node, new):
            return True
    except NoRule:
        pass
    while node.prev is not before:
        editor.graph.erase_node(node.prev)
    return False


def decompose_for_cpu(editor: Editor, node: Node) -> bool:
    """Replaces a call by operators that have CPU kernels. Returns whether it could."""
    node.meta[CONFIG] = None
    return _replace(editor, node, _ForCpu)


def no_kernel_text(node: Node, missing: object) -> str:
    """Returns the clause that says which kernel a call lacks."""
    is_itself = str(missing) == nodes.origin_of(node).operator
    return f"ExecuTorch has no CPU kernel for {'it' if is_itself else f'{missing}, which it needs'}"


def nowhere_to_run(lines: Iterable[str]) -> NotImplementedError:
    """Returns the error for some calls, each given as a line with its origin and the causes."""
    listing = "".join(f"\n  {line}" for line in dict.fromkeys(lines))
    return NotImplementedError(
        f"some operators can run neither on the NPU nor on the CPU:{listing}\nWrite them with "
        "other operators, in the model or with torch_ethosu.rules.expands, or move them out of "
        "the model"
    )


def resolve_missing_operators(editor: Editor) -> None:
    """Decomposes each call that could run nowhere, and raises for those that cannot be.

    Before:  addmv(bias, matrix, x); sort(y)
    After:   bias + matrix @ x, for the NPU; topk(y, len(y)), for the CPU

    A call that the user keeps in float is not refused, as another backend may take it.
    """
    refused = []
    for node in list(editor.graph.nodes):
        if compat.is_erased(node) or not isinstance(node.target, OpOverload):
            continue
        selected, refusal = is_selected(node), nodes.refusal_of(node)
        is_for_another_quantizer = not selected and refusal is None
        is_dynamic = refusal is not None and refusal.code is Reason.DYNAMIC_SHAPE
        if is_for_another_quantizer or is_dynamic or node in editor.constants:
            continue
        if selected and rule_of(node.target, editor.profile):
            continue
        missing = missing_kernel(node)
        is_copying_view = nodes.plain_operator(node.target) is not node.target
        # The float profile has rules only for core ATen, and relies on PyTorch for the rest.
        is_float = editor.profile is Profile.FP
        is_worth_trying = missing or is_copying_view or (is_float and is_pure(node.target))
        if selected and is_worth_trying and _replace(editor, node, _Thorough):
            continue
        if missing is None:
            continue
        if selected:
            target = "TOSA's float profile" if is_float else "the NPU"
            nodes.refuse(node, Reason.NO_RULE, f"{target} has no such operation")
        is_kept = refusal is not None and refusal.code is Reason.KEPT_ON_CPU
        if not decompose_for_cpu(editor, node) and not is_kept:
            why = nodes.refusal_of(node)
            refused.append(f"{nodes.origin_of(node)}: {why}, and {no_kernel_text(node, missing)}")
    if refused:
        raise nowhere_to_run(refused)
    editor.remove_dead_nodes()
