"""Checks the legalized IR against the quantized PyTorch graph, one operator at a time.

Errors must not add up, or one step would grow through a deep network and flip an argmax. So each
PyTorch operator runs in float on the values that the IR has for its operands. Where the IR holds
no value for a node, as it has deferred the requantization, the float value goes on unrounded.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload
from torch_ethosu._support.errors import OUR_FAULT, SelfCheckError
from torch_ethosu.passes.fx import loops, nodes
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE
from torch_ethosu.passes.ir import DType, Graph, Value, ops
from torch_ethosu.passes.ir import evaluate as evaluate_graph
from torch_ethosu.passes.legalize.importer import Imported
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized

#: A rule may be off by a step and this share of the value. A 16-bit result counts as having no
#: more than ``_LEVELS`` steps, as lookup tables interpolate between 513 entries.
_RELATIVE, _LEVELS = 0.015, 1024
#: If that does not explain an error, the operands are shaken by such a step this many times.
_SHAKEN_RUNS, _SHAKEN_MARGIN = 6, 1.5
#: A rule is wrong if this share of all its values is off, or of the largest tenth of them, or if
#: this share is off by ``_FAR`` times what is explained. Fewer are ties and poles.
_SHARE_OF_ALL, _SHARE_OF_LARGEST, _SHARE_FAR_OFF, _FAR = 0.25, 0.5, 0.04, 4
_SOFTMAX = nodes.aten._softmax.default

_Evaluate = Callable[[Sequence[Value]], list[np.ndarray]]


class _Unknown(Exception):
    """A node has no float value: it is control flow, or PyTorch refuses the operands."""


@dataclass(frozen=True)
class _Held:
    """The real values that the IR holds for a node, and their qparams."""

    values: Tensor
    qparams: QParams

    @property
    def step(self) -> float:
        """The size of a rounding, inside a rule as well as at its end."""
        low, high = self.qparams.bounds
        is_int16 = self.qparams.dtype is DType.INT16
        return (high - low) / _LEVELS if is_int16 else self.qparams.scale


def _forms(result: Any) -> Iterator[tuple[QParams, Value]]:
    """Yields the IR values that were built for a rule's result."""
    if isinstance(result, Quantized):
        yield result.qparams, result.value
    elif isinstance(result, Deferred):
        yield from result.built.items()


def _real_behind(result: Any, node: Node) -> Any:
    """Returns the result of a node, and for a quantize node the real tensor that it stands for."""
    return getattr(result, "real", result) if nodes.operator_of(node) is QUANTIZE else result


def _quantized(node: Node, real: Tensor) -> Tensor:
    _, scale, zero_point, low, high, dtype = nodes.arguments(node)
    return ((real / scale).round() + zero_point).clamp(low, high).to(dtype)


def _is_wrong(errors: Tensor, explained: Tensor, sizes: Tensor) -> bool:
    """Returns whether too many errors are unexplained. All three tensors are flat."""
    off = errors > explained
    if not off.any():
        return False
    largest = sizes.topk(max(len(sizes) // 10, min(len(sizes), 4))).indices
    shares = (off, off[largest], errors > _FAR * explained)
    limits = (_SHARE_OF_ALL, _SHARE_OF_LARGEST, _SHARE_FAR_OFF)
    return any(x.float().mean() >= limit for x, limit in zip(shares, limits, strict=True))


class _Checker:
    """Walks the nodes in order. A quantize node's value is kept as reals, not yet rounded."""

    def __init__(self, imported: Imported, arrays: Mapping[Value, np.ndarray]) -> None:
        self.results, self.arrays = imported.results, arrays
        self.constants, self.inputs = imported.constants, set(imported.inputs)
        self.cautioned = {origin.node for origin, _ in imported.notes}
        self.values: dict[Node, Any] = {}
        self.held: dict[Node, list[_Held]] = {}
        self.unrounded: dict[Node, Tensor] = {}
        self.random = torch.Generator().manual_seed(0)

    def _held(self, node: Node) -> list[_Held]:
        """Returns what the IR holds for a node, the widest range first."""
        result, shape = self.results.get(node), getattr(node.meta.get("val"), "shape", None)
        found = []
        for qparams, value in _forms(_real_behind(result, node)):
            if value in self.arrays and shape is not None and value.size == shape.numel():
                exact = np.float64 if qparams.dtype is DType.INT32 else np.float32
                reals = qparams.dequantize(self.arrays[value].astype(exact))
                found.append(_Held(torch.as_tensor(reals).reshape(shape), qparams))
        return sorted(found, key=lambda x: x.qparams.bounds[0] - x.qparams.bounds[1])

    def _value(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        result = self.results.get(node)
        tensor = result.tensor if isinstance(result, Const) else self.constants(node)
        if tensor is None:
            raise _Unknown
        return tensor.detach().cpu()

    def _is_kept_real(self, node: Node) -> bool:
        is_own = node in self.values and node not in self.inputs
        return is_own and nodes.operator_of(node) is QUANTIZE

    def _compute(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        """Runs a node in PyTorch on the given operands."""
        op, source = nodes.operator_of(node), next(iter(node.all_input_nodes), node)
        if op is QUANTIZE:
            _, scale, zero_point, low, high, dtype = nodes.arguments(node)
            limits = torch.iinfo(dtype)
            low = -torch.inf if low <= limits.min + (dtype is torch.int16) else low
            high = torch.inf if high == limits.max else high
            return value_of(source).clamp((low - zero_point) * scale, (high - zero_point) * scale)
        if op is DEQUANTIZE and self._is_kept_real(source) and source.args[1:3] == node.args[1:3]:
            return value_of(source)
        if op is loops.LOOP or not (isinstance(op, OpOverload) or nodes.is_getitem(node)):
            raise _Unknown

        def operand(x: Node) -> Any:
            return _quantized(x, value_of(x)) if self._is_kept_real(x) else value_of(x)

        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operand)
        if op in (nodes.aten.view.default, nodes.aten._unsafe_view.default):
            op = nodes.aten.reshape.default  # our tensors have other strides
        ignored = ("device", "dim_order", "non_blocking")
        try:
            return op(*args, **{key: x for key, x in kwargs.items() if key not in ignored})
        except (RuntimeError, IndexError, ValueError) as error:  # such as an index out of range
            raise _Unknown from error

    def _group(self, node: Node) -> list[Node]:
        """Returns the nodes that are computed in float on the way to this one, and then itself."""
        found, waiting = {node}, [node]
        while waiting:
            for x in waiting.pop().all_input_nodes:
                if x in self.values and not (self.held.get(x) or x in found):
                    found.add(x)
                    waiting.append(x)
        return sorted(found)

    def _shaken_operand(self, node: Node) -> Any:
        """Returns a constant or a value of the IR, moved as a rule's own roundings may move it."""
        value, held = self._value(node), self.held.get(node)
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
            return value
        if held:
            # A reader may have taken any of the node's forms, or fused the node into itself.
            forms = [each.values for each in held] + [self.unrounded.get(node, value)]
            value = forms[int(torch.randint(len(forms), (), generator=self.random))].to(value)
            (low, high), is_int32 = held[0].qparams.bounds, held[0].qparams.dtype is DType.INT32
            step = held[0].step if is_int32 else (high - low) / _LEVELS
        else:
            step = float(value.nan_to_num(0, 0, 0).abs().max()) / _LEVELS
        return value + step * (2 * torch.rand(value.shape, generator=self.random).to(value) - 1)

    def _shaken(self, node: Node) -> Tensor:
        """Computes a node again, from shaken operands."""
        done: dict[Node, Any] = {}
        for member in self._group(node):
            for x in member.all_input_nodes:
                if x not in done:
                    done[x] = self._shaken_operand(x)
            done[member] = p = self._compute(member, done.__getitem__)
            if nodes.operator_of(member) is _SOFTMAX and self._has_8_bit_softmax(node):
                exponentials = (255 * p / p.amax(-1, keepdim=True)).round()
                done[member] = exponentials / exponentials.sum(-1, keepdim=True)
        return done[node]

    def _has_8_bit_softmax(self, node: Node) -> bool:
        """Returns whether the node is ``softmax @ values`` with 8-bit values.

        The exponentials then have 8 bits too, however many the result has.
        """
        group = self._group(node)
        if not any(nodes.operator_of(x) is _SOFTMAX for x in group):
            return False
        operands = (x for member in group for x in member.all_input_nodes)
        return any(nodes.operator_of(x) is nodes.aten.bmm.default for x in group) and any(
            each.qparams.dtype is DType.INT8 for x in operands for each in self.held.get(x, ())
        )

    def _problem(self, node: Node, want: Tensor, held: _Held) -> str | None:
        """Returns how the IR's values differ from PyTorch's, if roundings do not explain it."""

        def saturated(x: Tensor) -> Tensor:
            return x.to(held.values.dtype).clamp(*held.qparams.bounds).reshape(held.values.shape)

        is_real = want.is_floating_point()
        step = held.step if is_real else held.qparams.scale / 2
        # Nearly all end here, so this makes one copy, in the layout that the tensor has.
        if saturated(want).sub_(held.values).abs_().amax() <= step:
            return None
        want = saturated(want).flatten()
        errors = (held.values.flatten() - want).abs_().nan_to_num_(0)
        if self._has_8_bit_softmax(node):
            step = held.qparams.as_type(DType.INT8).scale
        explained = step + _RELATIVE * is_real * want.abs().nan_to_num(0)
        # A value that saturates on both sides says nothing, however large it is.
        is_saturated = (want == want.new_tensor(held.qparams.bounds)[:, None]).any(0) & (
            errors <= step
        )
        sizes = want.abs().nan_to_num(0).masked_fill(is_saturated, 0)
        if not _is_wrong(errors, explained, sizes):
            return None
        shaken = [saturated(self._shaken(node)).flatten() for _ in range(_SHAKEN_RUNS)]
        moved = torch.stack(shaken) - want
        explained += _SHAKEN_MARGIN * moved.abs().nan_to_num(torch.inf).amax(0)
        if not _is_wrong(errors, explained, sizes):
            return None
        worst = (errors - explained).argmax()
        return (
            f"{int((errors > explained).sum())} of its {len(errors)} values are off by more than "
            f"the roundings explain, such as {held.values.flatten()[worst]:.4g} in place of "
            f"{want[worst]:.4g}"
        )

    def _compare(self, node: Node, want: Tensor, held: _Held) -> None:
        if not (problem := self._problem(node, want, held)):
            return
        group = self._group(node)
        operators = [
            x for x in group if not (nodes.is_conversion(x) or nodes.is_getitem(x))
        ] or group
        if any(x.name in self.cautioned for x in operators):
            return  # the rule has warned that it is inaccurate here
        origins = list(dict.fromkeys(str(nodes.origin_of(x)) for x in operators))
        raise SelfCheckError(
            f"Legalization lowered an operator wrongly: {problem}.\nThe operator is"
            + (" one of these, which are fused" if len(origins) > 1 else "")
            + "".join(f"\n  {origin}" for origin in origins)
            + f"\n{OUR_FAULT}. To keep the operator on the CPU, use "
            f"keep_on_cpu=[{operators[-1].name!r}].",
            stage="legalize",
        )

    def visit(self, node: Node) -> None:
        """Compares a node's float value with the IR's, which then takes its place."""
        is_input = node in self.inputs
        if isinstance(self.results.get(node), Const) or node in self.held:
            return
        if node.op != "call_function" and not is_input:
            return
        # A dequantize node shares its result with the quantize node before it.
        is_shared = nodes.operator_of(node) is DEQUANTIZE and self._is_kept_real(
            node.all_input_nodes[0]
        )
        held = self.held[node] = [] if is_shared else self._held(node)
        with contextlib.suppress(_Unknown):
            if not is_input:
                want = self.values[node] = self._compute(node, self._value)
                for each in held:
                    self._compare(node, want, each)
                if held and len(node.users) > 1:
                    self.unrounded[node] = want
        if held:
            is_real = nodes.operator_of(node) is QUANTIZE and not is_input
            dtype, values = torch.float32 if is_real else node.meta["val"].dtype, held[0].values
            self.values[node] = (values if dtype.is_floating_point else values.round()).to(dtype)


def _check_body(body: Imported, scan: Value, evaluate: _Evaluate) -> None:
    """Checks the body of a SCAN on what it gets in the last step."""
    stacks = [ops.RESULT(scan, index=scan.carried + index) for index in range(scan.carried)]
    last, before = (0, 1) if scan.reverse else (-1, -2)
    inputs = [x[before] for x in evaluate(stacks)]
    inputs += [x[last] for x in evaluate(scan.inputs[scan.carried :])]
    check_legalized(
        body, lambda roots: evaluate_graph(Graph(scan.body.inputs, tuple(roots)), inputs)
    )


def check_legalized(imported: Imported, evaluate: _Evaluate) -> None:
    """Raises ``SelfCheckError`` if an operator's IR differs from PyTorch's result.

    ``evaluate`` gives the results of IR values, for one set of inputs.
    """
    in_graph = set(imported.graph.values())

    def is_computed(value: Value) -> bool:
        # A reader's own reshape or transpose is merged with the one that ends a result.
        while value not in in_graph and value.op in (ops.RESHAPE, ops.TRANSPOSE):
            value = value.inputs[0]
        return value in in_graph

    found: dict[Value, None] = {}
    for node, result in imported.results.items():
        values = [value for _, value in _forms(_real_behind(result, node))]
        found |= dict.fromkeys([*filter(is_computed, values)] or values)
    wanted = list(found)
    checker = _Checker(imported, dict(zip(wanted, evaluate(wanted), strict=True)))
    with torch.no_grad():
        for node in (*imported.inputs, *imported.body):
            checker.visit(node)
    scans = {v.body: v for v in in_graph if v.op is ops.SCAN}
    for body in imported.bodies:
        if body.graph in scans:
            _check_body(body, scans[body.graph], evaluate)
