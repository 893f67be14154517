"""Lowers a piece of a quantized FX graph to the IR: borders, constants, Q/DQ, and the rules."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node

from torch_ethosu._support.compat import tree_leaves, tree_map, tree_map_only
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, DEQUANTIZE_CHANNELS, QUANTIZE, Constants
from torch_ethosu.passes.ir import (
    DType,
    Graph,
    InvalidGraph,
    Origin,
    Value,
    build,
    coming_from,
    ops,
)
from torch_ethosu.passes.ir.refusal import Reason, Refusal, Unsupported
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize import arithmetic, calls
from torch_ethosu.passes.legalize.calls import Call
from torch_ethosu.passes.legalize.qparams import INTEGER_QPARAMS, QParams
from torch_ethosu.passes.legalize.registry import Context, Role, Rule, Subgraph, rule_of, rules
from torch_ethosu.passes.legalize.rules.norm import normalise
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized, Real, calibrated
from torch_ethosu.passes.legalize.unary import Mapped, as_function, clamped

_UNARY = (Role.POINTWISE, Role.CLAMP)
_TABLES_WITH_TESTS = [
    getattr(torch.ops.aten, name) for name in ("sinc", "nan_to_num", "isnan", "isinf", "isfinite")
]
_FLIP_SIGN_BIT = np.arange(256).astype(np.int8)  # between uint8 and int8 with zero point -128


class Refused(Unsupported):
    """``Unsupported``, with the node to blame."""

    def __init__(self, origin: Origin, refusal: Refusal) -> None:
        super().__init__(*refusal)
        self.origin = origin

    def __str__(self) -> str:
        return f"{self.origin}: {self.refusal}"


@dataclass(frozen=True)
class Imported:
    graph: Graph
    #: Things that work, but that the user should hear of.
    notes: list[tuple[Origin, str]]


def _rule_of(op: Any) -> Rule | None:
    return Rule(normalise, Role.NORM) if op is calls.NORMALISE else rule_of(op)


def _qparams(scale: float, zero_point: int, dtype: torch.dtype) -> QParams:
    if dtype not in (torch.int8, torch.uint8, torch.int16):
        raise Unsupported(Reason.ARGUMENTS, f"the NPU has no activations quantized to {dtype}")
    if dtype is torch.int16 and zero_point:
        raise Unsupported(Reason.ARGUMENTS, "16-bit activations must be quantized symmetrically")
    storage = INTEGER_QPARAMS[dtype]
    return QParams(storage.dtype, float(scale), int(zero_point) + storage.zero_point)


def _memory_order(node: Node) -> tuple[int, ...]:
    """The firmware copies bytes, so a channels-last border is an NHWC tensor to the NPU."""
    value = node.meta["val"]
    return tuple(range(value.dim())) if value.is_contiguous() else tuple(value.dim_order())


def _enter(node: Node) -> tuple[Value, Real]:
    value, order = node.meta["val"], _memory_order(node)
    qparams = INTEGER_QPARAMS[value.dtype]
    port = ops.INPUT(shape=tuple(value.shape[axis] for axis in order) or (1,), dtype=qparams.dtype)
    codes = port
    if value.dtype is torch.uint8:
        codes = arithmetic.lookup(port, _FLIP_SIGN_BIT)
    codes = build.transpose(codes, build.inverse(order)) if order else build.reshape(codes, ())
    return port, Quantized(codes, qparams)


def _leave(node: Node, result: Real) -> Value:
    dtype = node.meta["val"].dtype
    codes = result.to(INTEGER_QPARAMS[dtype])
    if dtype is torch.uint8:
        codes = arithmetic.lookup(codes, _FLIP_SIGN_BIT)
    return build.transpose(codes, _memory_order(node)) if codes.rank else build.reshape(codes, (1,))


class _Codes(Deferred):
    """The integers that a quantize node gives, which remember the real tensor behind them."""

    def __init__(self, real: Real, qparams: QParams, storage: QParams) -> None:
        super().__init__(
            real.shape,
            storage.bounds,
            lambda to: Quantized(real.to(qparams), storage).to(to),
            storage,
        )
        self.real, self.qparams = real, qparams


class _Importer:
    def __init__(
        self, body: Sequence[Node], outputs: Sequence[Node], constants: Constants, target: Target
    ):
        self.constants, self.target = constants, target
        self.todo = calls.prepare(body, outputs, constants)
        self.env: dict[Node, Any] = {}
        self.blamed: dict[Node, Origin] = {}
        self.notes: list[tuple[Origin, str]] = []
        self.readers: dict[Node, list[Call | None]] = defaultdict(list)
        for call in self.todo:
            for operand in dict.fromkeys(call.operands):
                self.readers[operand].append(call)
        for output in outputs:
            self.readers[output].append(None)

    def read(self, node: Node) -> Any:
        if node not in self.env:
            tensor = _attribute(node) if node.op == "get_attr" else self.constants(node)
            if isinstance(tensor, GraphModule):
                return self.region(tensor.graph)
            if tensor is None:
                raise Unsupported(
                    Reason.ARGUMENTS, f"its operand {node.name} is neither quantized nor constant"
                )
            self.env[node] = Const(tensor.detach().cpu())  # the one place where devices end
        return self.env[node]

    def region(self, graph: torch.fx.Graph) -> Subgraph:
        inputs, outputs = graph.find_nodes(op="placeholder"), tree_leaves(graph.output_node().args)

        def lower(operands: list[Real]) -> list[Real]:
            env = dict(zip(inputs, operands, strict=True))
            constants = {node: x.tensor for node, x in env.items() if isinstance(x, Const)}.get
            inner = _Importer(list(graph.nodes), outputs, constants, self.target)
            inner.env, inner.notes = env, self.notes
            inner.run_all()
            return [inner.read(node) for node in outputs]

        return Subgraph([node.meta["val"].dtype for node in inputs], lower)

    def consumers(self, node: Node) -> Iterator[Call | None]:
        """Its readers, looking through dequantize nodes."""
        for reader in self.readers[node]:
            if reader and reader.op is DEQUANTIZE:
                yield from self.readers[reader.node]
            else:
                yield reader

    def has_one_use(self, node: Node) -> bool:
        """One operator reads it, or one chain of one-input functions such as ``x * sigmoid(x)``."""
        waiting, seen, ends = list(self.consumers(node)), set(), set()
        if len(waiting) == 1:
            return waiting[0] is not None and not isinstance(
                waiting[0].node.meta["val"], list | tuple
            )
        while waiting:
            call = waiting.pop()
            if call and call.op is QUANTIZE:
                ends.add(call.node)
            elif (
                not call or not (rule := _rule_of(call.op)) or rule.role_of(call.node) not in _UNARY
            ):
                return False
            elif call.node not in seen:
                seen.add(call.node)
                waiting += self.readers[call.node]
        return len(ends) == 1

    def quantize(self, call: Call, x: Real) -> Real:
        _, scale, zero_point, low, high, dtype = call.args
        qparams, limits = _qparams(scale, zero_point, dtype), torch.iinfo(dtype)
        if low > limits.min + (dtype is torch.int16) or high < limits.max:
            x = clamped(x, (low - zero_point) * scale, (high - zero_point) * scale)
        # A table of constants stays in the type that was chosen for it, or it could double in size.
        rule = _rule_of(nodes.operator_of(producer := call.args[0]))
        looked_up = (
            rule
            and rule.role is Role.DATA_MOVEMENT
            and isinstance(self.env.get(producer.args[0]), Const)
        )
        fresh = not isinstance(x, Quantized) and not looked_up and self.has_one_use(call.node)
        return _Codes(
            calibrated(x, qparams) if fresh else x.on(qparams), qparams, INTEGER_QPARAMS[dtype]
        )

    def dequantize(self, call: Call, x: Real) -> Real:
        qparams = _qparams(call.args[1], call.args[2], call.args[5])
        if isinstance(x, _Codes) and x.qparams == qparams:
            return x.real
        # One tensor for all who dequantize it alike, so that functions of it can compose.
        codes = Quantized(x.to(INTEGER_QPARAMS[call.args[5]]), qparams)
        self.env[call.args[0]] = _Codes(codes, qparams, INTEGER_QPARAMS[call.args[5]])
        return codes

    def fold(self, call: Call, args: Any, kwargs: Any) -> Any:
        def run(pick: Any) -> Any:
            positional, keywords = tree_map_only(Const, pick, (args, kwargs))
            return call.op(
                *positional, **keywords | ({"device": "cpu"} if "device" in keywords else {})
            )

        result, first = run(lambda x: x.tensor), args[0] if args else None
        if call.op in (DEQUANTIZE, DEQUANTIZE_CHANNELS):
            step = torch.as_tensor(args[1] if call.op is DEQUANTIZE else args[1].tensor).float()
            shape = [-1 if step.dim() and axis == args[3] else 1 for axis in range(result.dim())]
            return Const(result, step.reshape(shape).expand(result.shape))
        rule = _rule_of(call.op)
        moves = rule and rule.role_of(call.node) is Role.DATA_MOVEMENT
        if moves and isinstance(first, Const) and first.step is not None:
            step = first.step.contiguous()
            steps = run(lambda x: step if x is first else x.tensor)
            return tree_map(Const, result, steps)
        return tree_map_only(torch.Tensor, Const, result)

    def tabulate(self, call: Call, rule: Rule, args: Any, kwargs: Any) -> Real | None:
        """The call as a function of one tensor, if it is one."""
        operands = {node: self.read(node) for node in call.operands}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Real)]
        chains = {node: as_function(x) for node, x in operands.items() if not isinstance(x, Const)}
        source, *others = [source for source, _ in chains.values()]
        varying = [x for x in tensors if not isinstance(x, Const)]
        if any(other is not source for other in others) or source.dtype is DType.INT32:
            return None
        if not all(x.is_scalar for x in tensors if isinstance(x, Const)):
            return None
        exact = not nodes.is_float(call.node) and source.dtype is DType.INT8
        if rule.lower and len(varying) == 1 and not exact and not rule.tabulate(varying[0]):
            return None

        def function(values: torch.Tensor) -> torch.Tensor:
            def operand(item: Node | Const) -> torch.Tensor:
                if item in chains:
                    return chains[item][1](values).to(item.meta["val"].dtype)
                return operands.get(item, item).tensor.reshape(())  # type: ignore[arg-type]

            positional, keywords = tree_map_only((Node, Const), operand, (call.args, call.kwargs))
            keywords = {k: v for k, v in keywords.items() if k not in ("device", "memory_format")}
            try:
                return call.op(*positional, **keywords).to(call.node.meta["val"].dtype)
            except RuntimeError as error:  # an integer division by zero, for one
                raise Unsupported(
                    Reason.ARGUMENTS, f"it cannot be evaluated over its input's range: {error}"
                ) from None

        return Mapped(source, function, tuple(call.node.meta["val"].shape))

    def apply(self, call: Call, args: Any, kwargs: Any) -> Any:
        rule, example = _rule_of(call.op), nodes.example(call.node)
        if rule is None:
            raise Unsupported(Reason.ARGUMENTS, "there is no rule for this operator")
        context = Context(
            self.target, call.op, tuple(example.shape), example.dtype, _is_result(call.node)
        )
        # Not for the pieces of a table, such as the test for zero inside ``sinc``.
        pieces = (nodes.was_operator(call.node, op) for op in _TABLES_WITH_TESTS)
        if rule.caution and not any(pieces) and (note := rule.caution(context, *args, **kwargs)):
            context.notes.append(note)
        result = None
        if rule.role_of(call.node) in _UNARY:
            result = self.tabulate(call, rule, args, kwargs)
        if result is None:
            if rule.lower is None:
                raise Unsupported(
                    Reason.ARGUMENTS,
                    "it runs only as a table: a function of one 8- or 16-bit tensor",
                )
            result = rule.lower(context, *args, **kwargs)
        self.notes += [(nodes.origin_of(call.node), note) for note in context.notes]
        return result

    def conform(self, node: Node, result: Any) -> Any:
        """Rounds an integer result at once, and a real one with several readers and a home."""
        value = node.meta["val"]
        if result is None:
            raise Unsupported(Reason.ARGUMENTS, "only its first result can be computed on the NPU")
        if not isinstance(value, torch.Tensor) or isinstance(result, Const):
            return result
        result = result.reshape(tuple(value.shape))
        if value.dtype.is_floating_point:
            return (
                result.materialized()
                if result.calibrated_qparams and not self.has_one_use(node)
                else result
            )
        if value.dtype not in INTEGER_QPARAMS:
            raise Unsupported(Reason.ARGUMENTS, f"the NPU has no {value.dtype}")
        qparams = INTEGER_QPARAMS[value.dtype]
        if isinstance(result, Mapped) and all(
            r and nodes.is_float(r.node) for r in self.readers[node]
        ):
            result.calibrated_qparams = (
                qparams  # still part of a chain, as in where(x > 0, x, x / 10)
            )
            return result
        if isinstance(result, Quantized) and result.dtype.bits > qparams.dtype.bits:
            return Quantized(arithmetic.wrapped(result.centred(), qparams), qparams)
        return result.on(qparams)

    def run(self, call: Call) -> Any:
        args, kwargs = tree_map_only(Node, self.read, (call.args, call.kwargs))
        if nodes.is_getitem(call.node):
            results, index = args
            return self.conform(call.node, results[index] if index < len(results) else None)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Real)]
        if all(isinstance(x, Const) for x in tensors) and not _is_random(call.op):
            return self.fold(call, args, kwargs)
        if call.op is QUANTIZE:
            return self.quantize(call, args[0])
        if call.op is DEQUANTIZE:
            return self.dequantize(call, args[0])
        if 0 in nodes.example(call.node).shape:
            raise Unsupported(Reason.ARGUMENTS, "its result is empty")
        return self.conform(call.node, self.apply(call, args, kwargs))

    def run_all(self) -> None:
        for call in self.todo:
            # Rounding is work of the operator that is quantized, not of the quantize node.
            inherits = call.op in (QUANTIZE, DEQUANTIZE) or nodes.is_getitem(call.node)
            inherited = self.blamed.get(call.args[0]) if inherits else None
            reader = next(filter(None, self.consumers(call.node)), call) if inherits else call
            self.blamed[call.node] = inherited or nodes.origin_of(reader.node)
            with _blaming(self.blamed[call.node]), torch.no_grad():
                self.env[call.node] = self.run(call)


@contextlib.contextmanager
def _blaming(origin: Origin) -> Iterator[None]:
    try:
        with coming_from(origin):
            yield
    except Unsupported as error:
        raise Refused(origin, error.refusal) from None
    except InvalidGraph as error:
        raise Refused(origin, Refusal(Reason.ARGUMENTS, str(error))) from None


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def _is_result(node: Node) -> bool:
    def passes_on(user: Node) -> bool:
        rule = rules().get(nodes.operator_of(user))
        return nodes.is_conversion(user) or (rule is not None and rule.role is Role.DATA_MOVEMENT)

    return any(user.op == "output" or (passes_on(user) and _is_result(user)) for user in node.users)


def _is_random(op: Any) -> bool:
    return not isinstance(op, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded in op.tags


def import_nodes(
    body: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    constants: Constants,
    target: Target,
) -> Imported:
    """Raises ``Refused`` if the target cannot run the nodes. Borders must be integer tensors."""
    importer, border = _Importer(body, outputs, constants, target), Origin("", "a border")
    ports, results = [], []
    for node in inputs:
        reader = next(filter(None, importer.consumers(node)), None)
        with _blaming(nodes.origin_of(reader.node) if reader else border):
            port, importer.env[node] = _enter(node)
        ports.append(port)
    importer.run_all()
    for node in outputs:
        with _blaming(importer.blamed.get(node, border)):
            results.append(_leave(node, importer.read(node)))
    graph = Graph(tuple(ports), tuple(results))
    for value in graph.values():
        with _blaming(value.origin or border):
            target.check([value])
    return Imported(graph, list(dict.fromkeys(importer.notes)))
