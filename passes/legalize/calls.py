"""The steps that prepare a partition's operators for their rules.

They work on our own list of calls. The FX graph belongs to the caller and to other backends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload, schema_of, tree_leaves
from torch_ethosu.passes.fx.nodes import Constants, aten, bind, operator_of
from torch_ethosu.passes.ir.target import Profile
from torch_ethosu.passes.legalize.patterns import match_normalisation
from torch_ethosu.passes.legalize.tensors import Const

#: Not an ATen operator: what ``recognise_norms`` makes of a spelled-out normalisation.
NORMALISE = "normalise"

_BINARY = "add sub mul div eq ne lt le gt ge remainder fmod bitwise_and bitwise_or bitwise_xor"
TENSOR_FORMS: dict[OpOverload, OpOverload] = {
    **{getattr(aten, name).Scalar: getattr(aten, name).Tensor for name in _BINARY.split()},
    aten.rsub.Scalar: aten.rsub.Tensor,
    aten.div.Scalar_mode: aten.div.Tensor_mode,
    aten.pow.Scalar: aten.pow.Tensor_Tensor,
    aten.pow.Tensor_Scalar: aten.pow.Tensor_Tensor,
    aten.bitwise_left_shift.Tensor_Scalar: aten.bitwise_left_shift.Tensor,
    aten.bitwise_right_shift.Tensor_Scalar: aten.bitwise_right_shift.Tensor,
}


@dataclass(frozen=True)
class Call:
    """An FX node with the operator and arguments that its rule will see."""

    node: Node
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> list[Node]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Node)]


def normalize_dialect(call: Call, _: Constants) -> Call:
    """Rewrites an edge operator as plain ATen, such as ``view_copy`` as ``view``."""
    op = operator_of(call.node)
    if not isinstance(op, OpOverload):
        return call
    return Call(call.node, op, *bind(op, call.args, call.kwargs))


def recognise_norms(call: Call, constants: Constants) -> Call:
    """Rewrites ``x * rsqrt(mean(x**2) + eps)``, in any spelling, as one ``NORMALISE`` call."""
    if (found := match_normalisation(call.node, constants)) and found.is_plain:
        return Call(call.node, NORMALISE, (found.x, found.axes, found.eps, found.factor), {})
    return call


def scalars_to_tensors(call: Call, _: Constants) -> Call:
    """Rewrites ``eq.Scalar`` as ``eq.Tensor``, and the 1 of ``x + 1`` as an unrounded constant."""
    if not isinstance(call.op, OpOverload):
        return call
    op = TENSOR_FORMS.get(call.op, call.op)
    names = (argument.name for argument in schema_of(call.op).arguments)
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    positional = sum(not argument.kwarg_only for argument in schema_of(op).arguments)
    args, kwargs = bind(op, call.args[:positional], given)
    for index, (item, argument) in enumerate(zip(args, schema_of(op).arguments, strict=False)):
        if isinstance(item, int | float) and isinstance(argument.type, torch.TensorType):
            args[index] = Const(item if isinstance(item, float) else torch.tensor(item))
    return replace(call, op=op, args=args, kwargs=kwargs)


STEPS: dict[Profile, list[Callable[[Call, Constants], Call]]] = {
    Profile.INT: [normalize_dialect, recognise_norms, scalars_to_tensors],
    Profile.FP: [normalize_dialect, scalars_to_tensors],
}


def prepare(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    constants: Constants,
    profile: Profile = Profile.INT,
) -> list[Call]:
    """Returns the calls that the outputs need, in order, after each of ``STEPS``."""
    needed, calls = set(outputs), []
    for node in reversed(nodes):
        if node in needed and node.op == "call_function":
            call = Call(node, node.target, node.args, dict(node.kwargs))
            for step in STEPS[profile]:
                call = step(call, constants)
            needed.update(call.operands)
            calls.append(call)
    return calls[::-1]
