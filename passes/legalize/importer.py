"""Lowers a subgraph of an FX graph to the IR.

The importer visits the calls in order. It folds constants, handles quantize and dequantize nodes
itself, and gives every other call to its rule. ``float_importer.py`` has the float profile's part.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_ethosu._support.compat import tree_leaves, tree_map_only
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import DEQUANTIZE, QUANTIZE, Constants
from torch_ethosu.passes.ir import Graph, InvalidGraph, Origin, coming_from
from torch_ethosu.passes.ir.refusal import Reason, Refusal, Unsupported
from torch_ethosu.passes.ir.support import check_supported
from torch_ethosu.passes.ir.target import Profile, Target
from torch_ethosu.passes.legalize import (
    arithmetic,
    boundary,
    calls,
    constant_folding,
    float_importer,
)
from torch_ethosu.passes.legalize.calls import Call
from torch_ethosu.passes.legalize.powers import lower_power
from torch_ethosu.passes.legalize.qparams import INTEGER_QPARAMS, QParams
from torch_ethosu.passes.legalize.registry import (
    FEWEST_ROWS,
    IS_TIED,
    Context,
    Role,
    Subgraph,
    rule_of,
)
from torch_ethosu.passes.legalize.table_fusion import as_lookup_table
from torch_ethosu.passes.legalize.tensors import Const, Deferred, Quantized, Real, calibrated
from torch_ethosu.passes.legalize.unary import Lookup, clamped

_UNARY = (Role.POINTWISE, Role.CLAMP)
_BOUNDARY = Origin("", "the partition boundary")


class Refused(Unsupported):
    """A refusal, with the origin of the operator that caused it."""

    def __init__(self, origin: Origin, refusal: Refusal) -> None:
        super().__init__(*refusal)
        self.origin = origin

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.origin, self.refusal)

    def __str__(self) -> str:
        return f"{self.origin}: {self.refusal}"


@dataclass(frozen=True)
class Imported:
    """The IR graph for a subgraph, and the warnings that its rules gave."""

    graph: Graph
    #: Warnings about operators that were lowered, but may be inaccurate.
    notes: list[tuple[Origin, str]]
    #: What was lowered, and the tensor that each node became, for ``verify.py``.
    body: Sequence[Node]
    inputs: Sequence[Node]
    constants: Constants
    results: dict[Node, Any]
    #: The same for the body of each SCAN.
    bodies: Sequence[Imported] = ()


def _qparams(scale: float, zero_point: int, dtype: torch.dtype) -> QParams:
    """Returns the qparams for the arguments of a quantize or dequantize node."""
    if dtype not in (torch.int8, torch.uint8, torch.int16):
        raise Unsupported(Reason.DATA_TYPE, f"the NPU has no activations quantized to {dtype}")
    if dtype is torch.int16 and zero_point:
        raise Unsupported(Reason.DATA_TYPE, "16-bit activations must be quantized symmetrically")
    storage = INTEGER_QPARAMS[dtype]
    return QParams(storage.dtype, float(scale), int(zero_point) + storage.zero_point)


class _QuantizeResult(Deferred):
    """The integer tensor that a quantize node gives.

    It keeps the real tensor, which a dequantize node with the same qparams returns unchanged.
    """

    def __init__(self, real: Real, qparams: QParams, storage: QParams) -> None:
        super().__init__(
            real.shape,
            storage.bounds,
            lambda to: Quantized(real.to(qparams), storage).to(to),
            storage,
        )
        self.real, self.qparams = real, qparams


def _is_unary(call: Call) -> bool:
    rule = rule_of(call.op)
    return rule is not None and rule.role_of(call.node) in _UNARY


class _Importer:
    """Lowers the calls of one graph. ``env`` holds the result of each node so far."""

    def __init__(
        self, body: Sequence[Node], outputs: Sequence[Node], constants: Constants, target: Target
    ):
        self.constants, self.target = constants, target
        self.calls = calls.prepare(body, outputs, constants, target.profile)
        self.env: dict[Node, Any] = {}
        #: Each node's first entry in ``env``, which a dequantize node may replace.
        self.results: dict[Node, Any] = {}
        self.blamed: dict[Node, Origin] = {}
        self.notes: list[tuple[Origin, str]] = []
        self.bodies: list[Imported] = []
        self.readers: dict[Node, list[Call | None]] = defaultdict(list)
        for call in self.calls:
            for operand in dict.fromkeys(call.operands):
                self.readers[operand].append(call)
        for output in outputs:
            self.readers[output].append(None)

    def read(self, node: Node) -> Any:
        """Returns a node's tensor or subgraph, loading it first if it is a constant."""
        if node not in self.env:
            tensor = nodes.attribute(node) if node.op == "get_attr" else self.constants(node)
            if isinstance(tensor, GraphModule):
                return self.subgraph(tensor.graph)
            if tensor is None:
                raise Unsupported(
                    Reason.NOT_QUANTIZED,
                    f"its operand {node.name} is neither quantized nor constant",
                )
            self.env[node] = Const(tensor.detach().cpu())  # the model may be on a GPU
        return self.env[node]

    def subgraph(self, graph: torch.fx.Graph) -> Subgraph:
        """Returns the body or condition of a control-flow operator, for its rule to lower."""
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
        """Yields the calls that read a node, looking through dequantize. None is a graph output."""
        for reader in self.readers[node]:
            if reader and reader.op is DEQUANTIZE:
                yield from self.readers[reader.node]
            else:
                yield reader

    def has_one_use(self, node: Node) -> bool:
        """Returns whether one operator reads the node, or one chain such as ``x * sigmoid(x)``."""
        waiting, seen, ends = list(self.consumers(node)), set(), set()
        if len(waiting) == 1:
            only = waiting[0]
            return only is not None and not isinstance(only.node.meta["val"], list | tuple)
        while waiting:
            call = waiting.pop()
            if call and call.op is QUANTIZE:
                ends.add(call.node)
            elif not call or not _is_unary(call):
                return False
            elif call.node not in seen:
                seen.add(call.node)
                waiting += self.readers[call.node]
        return len(ends) == 1

    def quantize(self, call: Call, x: Real) -> Real:
        """Lowers a quantize node. Rounding is deferred if only one operator reads the result."""
        _, scale, zero_point, low, high, dtype = call.args
        qparams, limits = _qparams(scale, zero_point, dtype), torch.iinfo(dtype)
        # Symmetric int16 leaves out -32768, which is not worth a clamp.
        lowest = limits.min + 1 if dtype is torch.int16 else limits.min
        if low > lowest or high < limits.max:
            x = clamped(x, (low - zero_point) * scale, (high - zero_point) * scale)
        can_defer = (
            not isinstance(x, Quantized)
            and not self.reads_constant_rows(call.args[0])
            and self.has_one_use(call.node)
        )
        real = calibrated(x, qparams) if can_defer else x.quantized(qparams)
        return _QuantizeResult(real, qparams, INTEGER_QPARAMS[dtype])

    def reads_constant_rows(self, node: Any) -> bool:
        """Returns whether the node picks elements of a constant, as an embedding does.

        Such a constant must stay in the type that was chosen for it, or it could double in size.
        """
        rule = rule_of(nodes.operator_of(node))
        if rule is None or rule.role is not Role.DATA_MOVEMENT:
            return False
        return isinstance(self.env.get(node.args[0]), Const)

    def dequantize(self, call: Call, x: Real) -> Real:
        """Lowers a dequantize node, which gives integers a scale and costs nothing."""
        qparams = _qparams(call.args[1], call.args[2], call.args[5])
        if isinstance(x, _QuantizeResult) and x.qparams == qparams:
            return x.real
        # Equal dequantize nodes share one tensor, so that functions of it fuse into one table.
        real = Quantized(x.to(INTEGER_QPARAMS[call.args[5]]), qparams)
        self.env[call.args[0]] = _QuantizeResult(real, qparams, INTEGER_QPARAMS[call.args[5]])
        return real

    def apply_rule(self, call: Call, args: Any, kwargs: Any) -> Any:
        """Lowers a call to a lookup table if it is suited to one, and otherwise by its rule."""
        rule, example = rule_of(call.op), nodes.example(call.node)
        if rule is None:
            raise Unsupported(Reason.NO_RULE, "there is no rule for this operator")
        context = Context(
            self.target, call.op, tuple(example.shape), example.dtype, _is_result(call.node)
        )
        context.fewest_rows = call.node.meta.get(FEWEST_ROWS)
        context.is_tied = IS_TIED in call.node.meta
        is_quiet = any(nodes.was_operator(call.node, op) for op in rule.quiet_inside)
        if rule.caution and not is_quiet and (note := rule.caution(context, *args, **kwargs)):
            context.notes.append(note)
        result: Any = None
        if nodes.required_bits(call.node) == 32 and not kwargs:
            result = lower_power(call.op, args, lambda *given: rule.lower(context, *given))  # type: ignore[misc]
        if result is None and _is_unary(call):
            result = as_lookup_table(call, rule, {node: self.read(node) for node in call.operands})
        if result is None:
            if rule.lower is None:
                raise Unsupported(
                    Reason.ARGUMENTS,
                    "it needs a lookup table, which takes only one 8- or 16-bit tensor",
                )
            result = rule.lower(context, *args, **kwargs)
        self.notes += [(nodes.origin_of(call.node), note) for note in context.notes]
        self.notes += [note for body in context.bodies for note in body.notes]
        self.bodies += context.bodies
        return result

    def finish_result(self, node: Node, result: Any) -> Any:
        """Gives a rule's result the node's shape and type, and materializes it where needed.

        An integer result is computed at once. So is a float one that has calibrated qparams and
        several readers, which then share it.
        """
        value = node.meta["val"]
        if result is None:
            raise Unsupported(Reason.ARGUMENTS, "only its first result can be computed on the NPU")
        if not isinstance(value, torch.Tensor) or isinstance(result, Const):
            return result
        result = result.reshape(tuple(value.shape))
        if value.dtype.is_floating_point:
            if result.calibrated_qparams and not self.has_one_use(node):
                return result.materialized()
            return result
        if value.dtype not in INTEGER_QPARAMS:
            raise Unsupported(Reason.DATA_TYPE, f"the NPU has no {value.dtype}")
        qparams = INTEGER_QPARAMS[value.dtype]
        feeds_floats = all(call and nodes.is_float(call.node) for call in self.readers[node])
        if isinstance(result, Lookup) and feeds_floats:
            # It may still fuse into a longer lookup table, as in where(x > 0, x, x / 10).
            result.calibrated_qparams = qparams
            return result
        if isinstance(result, Quantized) and result.dtype.bits > qparams.dtype.bits:
            return Quantized(arithmetic.wrapped(result.centred(), qparams), qparams)
        return result.quantized(qparams)

    def run(self, call: Call) -> Any:
        """Lowers one call, and returns its result."""
        args, kwargs = tree_map_only(Node, self.read, (call.args, call.kwargs))
        if nodes.is_getitem(call.node):
            results, index = args
            return self.finish_result(call.node, results[index] if index < len(results) else None)
        if constant_folding.can_fold(call, args, kwargs):
            return constant_folding.fold(call, args, kwargs)
        if call.op is QUANTIZE:
            return self.quantize(call, args[0])
        if call.op is DEQUANTIZE:
            return self.dequantize(call, args[0])
        if 0 in nodes.example(call.node).shape:
            raise Unsupported(Reason.ARGUMENTS, "its result is empty")
        return self.finish_result(call.node, self.apply_rule(call, args, kwargs))

    def run_all(self) -> None:
        """Lowers every call, and records the operator that each one's IR is attributed to."""
        for call in self.calls:
            # Rounding is work of the operator that is quantized, not of the quantize node.
            inherits = call.op in (QUANTIZE, DEQUANTIZE) or nodes.is_getitem(call.node)
            inherited = self.blamed.get(call.args[0]) if inherits else None
            reader = next(filter(None, self.consumers(call.node)), call) if inherits else call
            self.blamed[call.node] = inherited or nodes.origin_of(reader.node)
            with _blaming(self.blamed[call.node]), torch.no_grad():
                self.env[call.node] = self.results[call.node] = self.run(call)


class _FloatImporter(_Importer):
    """Lowers the calls of one graph in the float profile, where nothing is deferred."""

    def run(self, call: Call) -> Any:
        args, kwargs = tree_map_only(Node, self.read, (call.args, call.kwargs))
        if nodes.is_getitem(call.node):
            results, index = args
            result = results[index] if index < len(results) else None
        elif constant_folding.can_fold(call, args, kwargs):
            return constant_folding.fold(call, args, kwargs)
        else:
            result = float_importer.apply_rule(call, args, kwargs, self.target)
        return float_importer.finish_result(call.node, result)


@contextlib.contextmanager
def _blaming(origin: Origin) -> Iterator[None]:
    """Attributes the IR that is built in this context, and any refusal, to ``origin``."""
    try:
        with coming_from(origin):
            yield
    except Unsupported as error:
        raise Refused(origin, error.refusal) from None
    except InvalidGraph as error:
        raise Refused(origin, Refusal(Reason.ARGUMENTS, str(error))) from None


def _is_result(node: Node) -> bool:
    """Returns whether the node reaches an output through data movement and conversions alone."""

    def passes_on(user: Node) -> bool:
        rule = rule_of(nodes.operator_of(user))
        return nodes.is_conversion(user) or (rule is not None and rule.role is Role.DATA_MOVEMENT)

    return any(user.op == "output" or (passes_on(user) and _is_result(user)) for user in node.users)


def import_nodes(
    body: Sequence[Node],
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    constants: Constants,
    target: Target,
) -> Imported:
    """Lowers the nodes to an IR graph, or raises ``Refused`` if the target cannot run them.

    The inputs and outputs must be integer tensors or, in the float profile, float32 ones.
    """
    is_float = target.profile is Profile.FP
    ports = float_importer if is_float else boundary
    importer = (_FloatImporter if is_float else _Importer)(body, outputs, constants, target)
    graph_inputs, results = [], []
    for node in inputs:
        reader = next(filter(None, importer.consumers(node)), None)
        with _blaming(nodes.origin_of(reader.node) if reader else _BOUNDARY):
            graph_input, importer.env[node] = ports.import_input(node)
        graph_inputs.append(graph_input)
        importer.results[node] = importer.env[node]
    importer.run_all()
    for node in outputs:
        with _blaming(importer.blamed.get(node, _BOUNDARY)):
            results.append(ports.import_output(node, importer.read(node)))
    graph = Graph(tuple(graph_inputs), tuple(results))
    for value in graph.values():
        with _blaming(value.origin or _BOUNDARY):
            check_supported([value], target)
    notes = list(dict.fromkeys(importer.notes))
    tensors = importer.env | importer.results
    return Imported(graph, notes, body, inputs, constants, tensors, importer.bodies)
