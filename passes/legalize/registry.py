"""The registry of rules and decompositions: how each ATen operator is quantized and lowered.

Each of TOSA's profiles has its own rules. Decompositions serve both, unless the float profile has
registered another.
"""

from __future__ import annotations

import enum
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support.compat import (
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    without_dispatch_modes,
)
from torch_ethosu.passes.fx.nodes import operator_of
from torch_ethosu.passes.ir import Shape
from torch_ethosu.passes.ir.target import Profile, Target
from torch_ethosu.passes.legalize.calls import TENSOR_FORMS
from torch_ethosu.passes.legalize.tensors import Real

F = TypeVar("F", bound=Callable[..., Any])


class Role(enum.Enum):
    """What the quantizer does around an operator."""

    COMPUTE = enum.auto()  # its result gets qparams of its own
    POINTWISE = enum.auto()  # the same, but a chain of functions of one tensor is observed once
    CLAMP = enum.auto()  # pointwise, and fused into the operator before it
    DATA_MOVEMENT = enum.auto()  # its result keeps the qparams of its first operand
    NORM = enum.auto()  # it needs a 16-bit input to be accurate


@dataclass
class Context:
    """What a rule knows besides its arguments. ``shape`` and ``dtype`` are the first result's."""

    target: Target
    op: OpOverload
    shape: Shape
    dtype: torch.dtype
    #: Whether the result leaves the model, perhaps through data movement.
    is_result: bool
    notes: list[str] = field(default_factory=list)
    #: What the importer made of the body of a SCAN, which is checked like a partition.
    bodies: list[Any] = field(default_factory=list)
    #: In the float profile, returns whether the result is rounded or compared.
    feeds_a_step: Callable[[], bool] = lambda: False
    #: Of a linear layer in a program with several methods: its fewest rows in any of them.
    fewest_rows: int | None = None
    #: Whether an embedding looks up rows of this linear layer's quantized weights.
    is_tied: bool = False

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_floating_point


class Subgraph(NamedTuple):
    """A subgraph as an argument of a rule: its input types, and a function that lowers it."""

    types: list[torch.dtype]
    lower: Callable[[list[Real]], list[Real]]


def always(_: Real) -> bool:
    return True


@dataclass(frozen=True)
class Rule:
    """How one operator is quantized and lowered.

    ``lower(context, *arguments)`` takes the operator's own arguments, with tensors as ``Real``. It
    is None for an operator that only runs as a lookup table.

    ``weights`` maps the position of each possible weight to its output-channel axis.

    ``use_lookup_table`` says when a pointwise operator with one run-time operand becomes a lookup
    table in place of ``lower``.

    ``caution`` takes the arguments of ``lower``, and returns a warning for the user, if any. It is
    skipped for calls that come from decomposing one of the ``quiet_inside`` operators.
    """

    lower: Callable[..., Any] | None
    role: Role | Callable[[Node], Role] = Role.COMPUTE
    weights: Callable[[Node], dict[int, int]] = lambda _: {}
    use_lookup_table: Callable[[Real], bool] = always
    caution: Callable[..., str | None] | None = None
    quiet_inside: tuple[OpOverloadPacket, ...] = ()

    def role_of(self, node: Node) -> Role:
        """Returns the role of one call, which may depend on its arguments."""
        return self.role if isinstance(self.role, Role) else self.role(node)


class Hint(NamedTuple):
    """What a decomposition asks of the quantizer for one tensor. See ``hint``."""

    wide: bool = False
    shared: object = None


# What the quantizer's tracer keeps on the tensors that it hands to a decomposition.
HINT, VALUE = "torch_ethosu_hint", "torch_ethosu_value"
#: The keys of ``node.meta`` for ``Context.fewest_rows`` and ``Context.is_tied``.
FEWEST_ROWS, IS_TIED = "torch_ethosu_fewest_rows", "torch_ethosu_is_tied"
_RULES: dict[OpOverload, Rule] = {}
_PATTERN_RULES: dict[object, Rule] = {}
_DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
_FLOAT_RULES: dict[OpOverload, Rule] = {}
_FLOAT_DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
_LIMITS: dict[OpOverload, list[tuple[str, bool]]] = {}


def _overloads(operators: tuple[OpOverload | OpOverloadPacket, ...]) -> list[OpOverload]:
    """Returns the overloads to register. It loads the built-in rules first, so a user's win."""
    _load()
    for op in operators:
        if not isinstance(op, OpOverload | OpOverloadPacket | HigherOrderOperator):
            raise TypeError(f"expected an operator such as torch.ops.aten.relu.default, not {op!r}")
    return [op.default if isinstance(op, OpOverloadPacket) else op for op in operators]


def lowers(*operators: OpOverload | OpOverloadPacket, **traits: Any) -> Callable[[F], F]:
    """Registers the decorated function as these operators' lowering. ``Rule`` lists the traits."""

    def register(lower: F) -> F:
        _RULES.update(dict.fromkeys(_overloads(operators), Rule(lower, **traits)))
        return lower

    return register


def lowers_in_float(*operators: OpOverload | OpOverloadPacket, **traits: Any) -> Callable[[F], F]:
    """Registers the decorated function as these operators' lowering in the float profile."""

    def register(lower: F) -> F:
        _FLOAT_RULES.update(dict.fromkeys(_overloads(operators), Rule(lower, **traits)))
        return lower

    return register


def shares_rules(*operators: OpOverload | OpOverloadPacket) -> None:
    """Gives these operators their integer rules in the float profile too."""
    _FLOAT_RULES.update({op: _RULES[op] for op in _overloads(operators)})


def lowers_pattern(name: object, **traits: Any) -> Callable[[F], F]:
    """Registers the decorated function as the lowering of something that users do not write.

    That is a pattern that ``calls`` recognises, or an operator of our own.
    """

    def register(lower: F) -> F:
        _PATTERN_RULES[name] = Rule(lower, **traits)
        return lower

    return register


def pointwise(*operators: OpOverload | OpOverloadPacket) -> None:
    """Runs elementwise operators of one tensor as lookup tables, sampled from the operators."""
    _RULES.update(dict.fromkeys(_overloads(operators), Rule(None, Role.POINTWISE)))


def own_pointwise(*operators: OpOverload | OpOverloadPacket) -> None:
    """Runs elementwise operators of one tensor as lookup tables, sampled from the operators.

    This replaces any rule or decomposition that they have.
    """
    pointwise(*operators)
    for op in _overloads(operators):
        _DECOMPOSITIONS.pop(op, None)


def expands(*operators: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
    """Registers the decorated function as these operators' decomposition.

    It replaces them before quantization. It takes the operator's arguments and is written in plain
    PyTorch. It may return ``NotImplemented`` to leave a call as it is.
    """

    def register(decomposition: F) -> F:
        for op in _overloads(operators):
            _DECOMPOSITIONS[op] = decomposition
            _FLOAT_DECOMPOSITIONS.pop(op, None)  # a user's holds in both profiles
        return decomposition

    return register


def expands_in_float(*operators: OpOverload | OpOverloadPacket) -> Callable[[F], F]:
    """Registers a decomposition for the float profile, in place of the shared one."""

    def register(decomposition: F) -> F:
        _FLOAT_DECOMPOSITIONS.update(dict.fromkeys(_overloads(operators), decomposition))
        return decomposition

    return register


def limits(text: str, *operators: OpOverload | OpOverloadPacket, only_u55: bool = False) -> None:
    """Records, for docs/operators.md, which calls of these operators run on the NPU."""
    for op in _overloads(operators):
        _LIMITS.setdefault(op, []).append((text, only_u55))


def limits_of(op: OpOverload, is_u55: bool) -> list[str]:
    """Returns the texts that ``limits`` recorded for an operator, on the U55 or on the U85."""
    return [text for text, only_u55 in _LIMITS.get(op, ()) if is_u55 or not only_u55]


def hint(tensor: Tensor, *, wide: bool = False, shared: object = None) -> Tensor:
    """Marks a tensor of a decomposition for the quantizer, and returns it.

    A ``wide`` tensor gets 16 bits. Tensors with the same ``shared`` key get the same qparams.
    """
    vars(tensor)[HINT] = Hint(wide, shared)
    return tensor


def is_constant(x: object) -> bool:
    """Returns whether an argument of a decomposition is known at compile time."""
    return not isinstance(x, Tensor) or VALUE in vars(x)


def constant_like(x: Tensor, numbers: Any) -> Tensor:
    """Returns a constant tensor on the device of ``x``, for use in a decomposition."""
    with without_dispatch_modes():
        return torch.as_tensor(numbers, device=x.device)


def is_known_true(x: Tensor) -> bool:
    """Returns whether a tensor in a decomposition is constant, and true everywhere."""
    value = vars(x).get(VALUE)
    return value is not None and not isinstance(value, FakeTensor) and bool(value.all())


@functools.cache
def _load() -> None:
    importlib.import_module("torch_ethosu.passes.legalize.rules")


def rules(profile: Profile = Profile.INT) -> dict[OpOverload, Rule]:
    """Returns the rules by operator, for listing them. Look one up with ``rule_of``."""
    _load()
    return _RULES if profile is Profile.INT else _FLOAT_RULES


def decompositions(profile: Profile = Profile.INT) -> dict[OpOverload, Callable[..., Any]]:
    """Returns the decompositions by operator."""
    _load()
    return _DECOMPOSITIONS if profile is Profile.INT else _DECOMPOSITIONS | _FLOAT_DECOMPOSITIONS


def rule_of(op: Any, profile: Profile = Profile.INT) -> Rule | None:
    """Returns an operator's rule. ``add.Scalar`` and its like have that of their tensor form."""
    return rules(profile).get(TENSOR_FORMS.get(op, op)) or _PATTERN_RULES.get(op)


def role_of(node: Node) -> Role | None:
    """Returns the role of the operator that a node calls, or None if it calls none with a rule."""
    rule = rule_of(operator_of(node))
    return rule.role_of(node) if rule else None
