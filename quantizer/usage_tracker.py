"""Runs the rules of ``usage`` backwards over a prepared model, after each calibration sample.

An observer cannot tell a mask from an outlier: that depends on the tensor's readers, which have
not run yet. So a *tap* after each tensor concerned hands its value to a tracker, and the last tap
starts the analysis, which then feeds those observers. Conversion removes the taps.
"""

from __future__ import annotations

import math
import operator
import threading
import warnings
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e import PlaceholderObserver

from torch_ethosu._support import compat
from torch_ethosu._support.warnings import AccuracyWarning
from torch_ethosu.passes.canonicalize.editor import SPECULATIVE, Editor, is_pure
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import aten, dtype_of, example
from torch_ethosu.passes.legalize.registry import HINT
from torch_ethosu.quantizer import usage
from torch_ethosu.quantizer.observers import ActivationObserver
from torch_ethosu.quantizer.precision import is_ordering
from torch_ethosu.quantizer.usage import Call, Usage

#: The key of ``module.meta`` under which annotation leaves its ``Plan`` for ``attach``.
PLAN = "torch_ethosu_usage_plan"


def _operators(names: str) -> list[Any]:
    return [
        operator.attrgetter(name if "." in name else f"{name}.default")(aten)
        for name in names.split()
    ]


_OPERATORS_BY_RULE = {
    "rearranges": """view reshape _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims clone
        alias detach permute expand repeat flip cat""",
    "selects": """slice.Tensor select.int index.Tensor index_select gather embedding slice_scatter
        constant_pad_nd index_put index_copy""",
    "accumulates": "sum.dim_IntList mean mean.dim cumsum avg_pool2d",
    "by_rows": "linear layer_norm rms_norm",
    "matrix_product": "mm bmm",
    "where": "where.self",
    "adds": "add.Tensor sub.Tensor rsub.Tensor",
    "multiplies": "mul.Tensor",
    "softmax": "_softmax _log_softmax softmax.int",
    "largest": "amax maximum max_pool2d max_pool2d_with_indices topk",
    "smallest": "amin minimum",
    "arg_extreme": "argmax argmin",
}
_RULE_NAMES = {op: name for name, ops in _OPERATORS_BY_RULE.items() for op in _operators(ops)}
# These rules can find unused or masked operands although all of the result is exact.
_SOURCES = {"selects", "matrix_product", "where", "multiplies", "softmax", "function_of_one"}
_SOURCES |= {"largest", "smallest", "arg_extreme"}


class _Value(NamedTuple):
    """Stands for a node's tensor among the arguments of a step."""

    name: str


def _bound(item: Any, values: Mapping[str, Tensor]) -> Any:
    # As a local function it would be in a reference cycle, and keep all the values alive.
    if isinstance(item, _Value):
        return values[item.name]
    return [_bound(each, values) for each in item] if isinstance(item, list | tuple) else item


@dataclass
class _Step:
    """A call that the analysis goes back through. It holds no node, so it can be pickled."""

    name: str
    op: str
    rule: str
    args: Any
    kwargs: Any
    #: The operands that are not constant.
    varying: list[str]
    origin: str
    cache: dict[Any, Any] = field(default_factory=dict)


def _readers(node: Node) -> list[Node]:
    """Returns the node's users, without the module that checks the shapes of a model's inputs."""
    return [user for user in node.users if user.op != "call_module" or user.users]


def _has_elements(x: Tensor) -> bool:
    return isinstance(x.numel(), int) and x.numel() > 0


def _rule_name(node: Node, editor: Editor) -> str | None:
    """Returns the name of the function in ``usage`` that suits a call, if any does."""
    op, result = node.target, example(node)
    if not (isinstance(op, compat.OpOverload) and op.namespace == "aten" and is_pure(op)):
        return None
    tensors = [example(x) for x in (node, *node.all_input_nodes)]
    if not all(isinstance(x, Tensor) and _has_elements(x) for x in tensors):
        return None
    varying = [x for x in node.all_input_nodes if x not in editor.constants]
    if torch.Tag.pointwise in op.tags and op is not aten.clone.default:
        if result.dtype is not torch.float32 and not is_ordering(node):
            return "elementwise" if SPECULATIVE in node.meta else None
        constants = [x for x in node.all_input_nodes if x in editor.constants]
        if len(varying) == 1 and all(example(x).numel() == 1 for x in constants):
            return "function_of_one" if example(varying[0]).shape == result.shape else "elementwise"
        if op is aten.div.Tensor and varying == [node.args[0]]:
            return "multiplies"
        return _RULE_NAMES.get(op, "elementwise")
    if op is aten._to_copy.default and result.dtype is torch.float32:
        return "rearranges"
    if op is aten.index_put.default and nodes.arguments(node)[3]:
        return "accumulates"
    return _RULE_NAMES.get(op, "all_or_nothing" if SPECULATIVE in node.meta else None)


class Plan:
    """The calls of one graph that the analysis goes through, and the tensors that it decides on."""

    def __init__(self, editor: Editor, observed: set[Node]) -> None:
        graph, self.is_qat = editor.graph, editor.is_qat
        candidates = [x for x in graph.nodes if x not in editor.constants]
        rules = {x: name for x in candidates if (name := _rule_name(x, editor))}
        # A tensor may have elements that are not exact only if each of its readers allows that.
        partial: set[Node] = set()
        for node in reversed(candidates):
            allowed = all(
                user in rules and (rules[user] in _SOURCES or user in partial)
                for user in _readers(node)
            )
            # A tensor that is only compared keeps its own range, and not its threshold's.
            if node.target is aten._log_softmax.default or (
                allowed and not all(map(is_ordering, _readers(node)))
            ):
                partial.add(node)
        self.tracked: set[Node] = set()
        for node in candidates:
            leads_on = node in rules and not self.tracked.isdisjoint(node.all_input_nodes)
            is_float32 = dtype_of(node) is torch.float32 and _has_elements(example(node))
            if node in partial and is_float32 and (node in observed or leads_on):
                self.tracked.add(node)
        self.steps: dict[Node, _Step] = {}
        for node, rule in rules.items():
            if node in self.tracked or not self.tracked.isdisjoint(node.all_input_nodes):
                bound = nodes.bind(node.target, node.args, node.kwargs)
                args, kwargs = compat.tree_map_only(Node, lambda x: _Value(x.name), bound)
                varying = [x.name for x in node.all_input_nodes if x not in editor.constants]
                origin = str(nodes.origin_of(node))
                step = _Step(node.name, str(node.target), rule, args, kwargs, varying, origin)
                self.steps[node] = step
        #: The tensors that are read by something other than a step.
        self.escaping = {x.name for x in self.tracked if not set(_readers(x)) <= self.steps.keys()}
        #: A recurrent layer's tensors are no masks, although a first step may give only zeros.
        self.no_switches = [x.name for x in candidates if HINT in x.meta and x.meta[HINT].shared]


class _Tracker:
    """Collects the tensors of one call of the model, and analyses them."""

    def __init__(self, plan: Plan, observers: dict[str, list[ActivationObserver]]) -> None:
        self.steps, self.observers = list(plan.steps.values()), observers
        self.tracked, self.escaping = {node.name for node in plan.tracked}, plan.escaping
        #: The tensors so far, for each thread that is running the model.
        self.values: dict[int, dict[str, Tensor]] = {}
        #: The largest value of each tensor that has only ever held 0 and 1, and else None.
        self.switches: dict[str, float | None] = dict.fromkeys(plan.no_switches)
        self.is_qat = plan.is_qat
        self.warned: set[str] = set()
        #: The names of the tensors that stack several calls.
        self.stacked: set[str] = set()

    def _call(self, step: _Step, values: dict[str, Tensor], count: int = 0) -> Call:
        """Returns a step with its values. With a ``count``, those stack that many calls."""
        op, result = operator.attrgetter(step.op)(torch.ops), values[step.name]
        operands = {name: values[name] for name in step.varying}
        if count and torch.Tag.pointwise in op.tags:  # with equal ranks, it takes them as they are
            count = 0
            operands = {
                name: x[(slice(None), *[None] * (result.dim() - x.dim()))]
                for name, x in operands.items()
            }

        known = ChainMap(operands, values)
        args = _bound(step.args, known)
        kwargs = {key: _bound(item, known) for key, item in step.kwargs.items()}
        if count and step.rule in ("softmax", "arg_extreme"):
            axes = tuple(range(1, args[0].dim()))
            args[1] = axes if args[1] is None else axes[args[1]]
        return Call(op, args, kwargs, [*operands.values()], result, Usage(), step.cache, [], count)

    def _states_of_switch(self, name: str, x: Tensor) -> list[float]:
        """Returns what a tensor may hold later, if it looks like a mask that has hidden nothing.

        Zeros and ones may flip, and a tensor that has been all zeros may be an additive mask.
        """
        if (largest := self.switches.get(name, 0.0)) is not None:
            first = float(x[(0,) * x.dim()])
            is_switch = first in (0, 1) and bool(((x == 0) | (x == 1)).all())
            largest = self.switches[name] = max(largest, float(x.max())) if is_switch else None
        if largest is None:
            return []
        return (
            [0.0, 1.0] if largest or not x.is_floating_point() else [0.0, 1.0, -math.inf, math.inf]
        )

    def _possible(self, step: _Step, call: Call, known: dict[str, list[float]]) -> list[float]:
        """Returns values that masks can bring into a call's result, whether or not they did."""
        operands = dict(zip(step.varying, call.varying, strict=True))
        if step.rule == "function_of_one":
            points = known[step.varying[0]]
            return call.at(call.result.new_tensor(points)).tolist() if points else []
        found: list[float] = []
        for name, x in operands.items():
            points = known[name] if x.is_floating_point() else []
            if points and step.rule == "adds":
                sign = usage.signs_of_terms(call)[x is not call.args[0]]
                found += [sign * point for point in points]
            elif points and step.rule == "multiplies":
                factor = usage.other_factor(call, x)
                finite = [p for p in points if math.isfinite(p) or not call.is_varying(factor)]
                is_large = not call.is_varying(factor) or any(abs(p) > 1 for p in finite)
                gains = [float(end) for end in factor.aminmax()] if is_large else []
                found += [gain * point for gain in gains for point in finite]
            elif step.rule in ("rearranges", "selects", "where", "largest", "smallest"):
                found += points
            elif call.op is aten._log_softmax.default:
                found += [point for point in points if point < 0]
        if step.rule == "where":
            constants = [x for x in call.args[1:] if not call.is_varying(x)]
            found += [float(end) for x in constants for end in x.aminmax()]
        found = [point for point in found if not math.isnan(point)]
        return [min(found), max(found)] if len(found) > 2 else found

    def analyse_calls(self, count: int) -> None:
        """Analyses the stacked tensors of several calls that the taps have recorded."""
        values = self.values.pop(threading.get_ident())
        for name in {*self.observers, *(x for step in self.steps for x in step.varying)}:
            if name not in self.stacked:
                values[name] = values[name].expand(count, *values[name].shape)
        self.analyse(values, count)

    def analyse(self, values: dict[str, Tensor], count: int = 0) -> None:
        """Finds the usage of each tracked tensor, and passes every tensor to its observers."""
        if self.is_qat:  # fake quantization has saturated the masks, so the steps run again
            for step in self.steps:
                result = self._call(step, values).evaluate(lambda x: x)
                values[step.name] = compat.tree_leaves(result)[0].detach()
        calls = [(step, self._call(step, values, count)) for step in self.steps]
        possible: dict[str, list[float]] = {}
        for step, call in calls:
            for name in step.varying:
                if not possible.get(name):
                    possible[name] = self._states_of_switch(name, values[name])
            if step.name in self.tracked:
                possible[step.name] = self._possible(step, call, possible)

        by_reader: dict[str, list[Usage]] = {name: [Usage()] for name in self.escaping}
        usages: dict[str, Usage] = {}
        for step, call in reversed(calls):
            if step.name in self.tracked:
                call.usage = usage.merged(call.result, by_reader.pop(step.name, [Usage()]))
                if call.op is aten._log_softmax.default:
                    call.usage = usage.of_log_probabilities(call)
                usages[step.name] = call.usage
            for name, x in zip(step.varying, call.varying, strict=True):
                if name in self.tracked:
                    found = getattr(usage, step.rule)(call, x)
                    if found.exact is not None and x.dim() > values[name].dim():
                        exact = found.exact.expand(x.shape).reshape(values[name].shape)
                        found = Usage(exact, found.low, found.high)
                    by_reader.setdefault(name, []).append(found)
            if call.cautions and step.name not in self.warned:
                self.warned.add(step.name)
                warnings.warn(f"{step.origin} {call.cautions[0]}", AccuracyWarning, stacklevel=1)
        usages |= {name: usage.merged(values[name], each) for name, each in by_reader.items()}

        for name, observers in self.observers.items():
            for observer in observers:
                found = usages.get(name, Usage())
                observer.measure_used(name, values[name], found, possible.get(name, []), count or 1)


class Tap(PlaceholderObserver):
    """Hands a tensor to the tracker. Its type is float32, so torchao quantizes nothing here."""

    _is_impure = True  # nothing reads its result

    def __init__(
        self, tracker: _Tracker, name: str, observer: ActivationObserver | None, is_last: bool
    ) -> None:
        super().__init__(dtype=torch.float32)
        # In a tuple, the observer does not become a submodule and appear twice in a checkpoint.
        self.tracker, self.name, self.observers, self.is_last = tracker, name, (observer,), is_last

    def record(self, x: Any, is_stacked: bool = False) -> None:
        """Keeps the tensor for the next analysis."""
        (observer,), value = self.observers, x[0] if isinstance(x, list | tuple) else x
        if observer is not None and observer.before_fake_quantization is not None:
            value = observer.before_fake_quantization
        self.tracker.values.setdefault(threading.get_ident(), {})[self.name] = value.detach()
        if is_stacked:
            self.tracker.stacked.add(self.name)

    def forward(self, x: Any) -> Any:
        self.record(x)
        if self.is_last:
            with torch.no_grad():
                self.tracker.analyse(self.tracker.values.pop(threading.get_ident()))
        return x


def attach(model: GraphModule, plan: Plan, modules: dict[Any, torch.nn.Module]) -> None:
    """Adds the taps. ``modules`` has torchao's observer for each node or (operand, reader) edge."""
    observer_at = {key: getattr(m, "activation_post_process", m) for key, m in modules.items()}
    members = [
        (key if isinstance(key, Node) else key[0], observer)
        for key, observer in observer_at.items()
        if isinstance(observer, ActivationObserver)
    ]
    deferred = {observer for node, observer in members if node in plan.tracked}
    if not deferred:
        return
    observers: dict[str, list[ActivationObserver]] = {}
    tapped = {x for node in plan.steps for x in (node, *node.all_input_nodes)}
    for node, observer in dict.fromkeys(members):
        if observer in deferred:
            observer.is_deferred = True
            observers.setdefault(node.name, []).append(observer)
            tapped.add(node)
    tracker = _Tracker(plan, observers)
    ordered = [node for node in model.graph.nodes if node in tapped]
    # An attribute may come before an input, and no call may.
    after_inputs = max(model.graph.find_nodes(op="placeholder"), default=ordered[0]).next
    for index, node in enumerate(ordered):
        own, name = observer_at.get(node), f"_ethosu_tap{index}"
        tap = Tap(tracker, node.name, own if own in deferred else None, node is ordered[-1])
        model.add_module(name, tap)
        # torchao puts a tensor's observers right after it, and so before the tap.
        with model.graph.inserting_before(after_inputs if node < after_inputs else node.next):
            model.graph.call_module(name, (node,))
