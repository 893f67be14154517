"""Predicts whether ExecuTorch can run an ATen call on the CPU, once it has decomposed the call."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from torch_ethosu._support import compat
from torch_ethosu._support.compat import OpOverload, TorchDispatchMode
from torch_ethosu.passes.fx.cpu_kernels import Kernel, operator_kernel
from torch_ethosu.passes.fx.edit import fake_mode_of
from torch_ethosu.passes.fx.nodes import aten, bind, example, operator_of

# ExecuTorch accepts these, although they are outside core ATen.
_EXEMPT = (aten.max.default, aten.min.default, aten._upsample_bilinear2d_aa.default)
# What is left of this one is removed, or runs as a copy.
_REMOVED = (aten.detach.default, aten.lift_fresh.default)


def _copying_form(op: OpOverload) -> OpOverload:
    """Returns ``permute_copy`` for ``permute``, as ExecuTorch replaces each view by a copy."""
    packet = getattr(aten, f"{compat.name_of(op)}_copy", None) if op.is_view else None
    return getattr(packet, compat.overload_name_of(op) or "default", op)


def _is_computed_wrongly(op: Any, args: Any) -> bool:
    """Returns whether ExecuTorch's kernel is known to give a wrong result for a call."""
    if op in (aten.remainder.Tensor, aten.remainder.Scalar):
        # For integers, its result has the sign of the dividend and not that of the divisor.
        return not torch.result_type(*args).is_floating_point
    # This one adds to its result without clearing it.
    return op is aten.max_pool2d_with_indices_backward.default


def has_wrong_kernel(node: Node) -> bool:
    """Returns whether a call, in either dialect, is known to give a wrong result on the CPU."""
    return _is_computed_wrongly(operator_of(node), torch.fx.node.map_arg(node.args, example))


def divides_by_reciprocal(node: Node) -> bool:
    """Returns whether ExecuTorch's optimized kernel makes a division a product, one bit off."""
    if operator_of(node) not in (aten.div.Tensor, aten.div.Scalar):
        return False
    divisor = node.args[1]
    if isinstance(divisor, int | float):
        return abs(math.frexp(divisor)[0]) != 0.5  # a power of two has an exact reciprocal
    return isinstance(divisor, Node) and all(size == 1 for size in example(divisor).shape)


def _rejects_arguments(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Returns whether a kernel is known to fail or to be wrong on these arguments."""
    args, _ = bind(op, args, kwargs)
    if op is aten.convolution.default:
        return args[0].dim() > 4
    if op is aten._log_softmax.default:
        return args[0].dtype is torch.float64
    if op is aten._fft_r2c.default:  # it gives only half of the spectrum, and in the input's order
        return not (args[3] and op(args[0].contiguous(), *args[1:]).is_contiguous())
    if op is aten.constant_pad_nd.default:
        return min(args[1], default=0) < 0
    if op is aten.narrow_copy.default:
        return args[2] < 0
    return _is_computed_wrongly(op, args)


def runs_undecomposed(op: OpOverload, args: Any, kwargs: Any) -> bool:
    """Returns whether ExecuTorch passes this call to a kernel that takes it.

    A custom operator counts, as the user may link its kernel into their firmware.
    """
    if op.namespace == "prims" or op in compat.executorch_decompositions():
        return False
    if op.namespace != "aten" or op in _REMOVED or not compat.schema_of(op).returns:
        return True
    form = _copying_form(op)
    is_accepted = form in _EXEMPT or bool({torch.Tag.core, torch.Tag.view_copy} & set(form.tags))
    has_kernel = is_accepted and operator_kernel(form) is not Kernel.NONE
    return has_kernel and not _rejects_arguments(op, args, kwargs)


class _Decomposer(TorchDispatchMode):
    """Decomposes calls as ExecuTorch will, and lists the operators that are left with no kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.missing: list[OpOverload] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not runs_undecomposed(op, args, kwargs):
            with self:
                result = compat.executorch_decompositions().get(op, op.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
            # An in-place call inside a decomposition is functionalized, and reaches no kernel.
            if not compat.schema_of(op).is_mutable:
                self.missing.append(op)
        return op(*args, **kwargs)


def missing_kernel(node: Node) -> OpOverload | None:
    """Returns an operator that a call needs on the CPU and that has no kernel, or else None."""
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or compat.schema_of(op).is_mutable:
        return None
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    decomposer = _Decomposer()
    fake_mode = fake_mode_of([node, *node.all_input_nodes])
    try:
        with fake_mode, torch.no_grad(), compat.below_autograd(), decomposer:
            op(*args, **kwargs)
    except Exception:  # ExecuTorch would fail in the same decomposition
        return next(iter(decomposer.missing), op)
    return next(iter(decomposer.missing), None)
