"""Keeps tests for NaN and infinity right, although a quantized tensor holds neither.

Where a model makes such values itself, bool tensors say where they are, and the tests read those.

Before:  nan_to_num(a * reciprocal(b))
After:   where((a == 0) & (b == 0), 0, a * reciprocal(b)), and likewise for the infinities
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_ethosu.passes.canonicalize.decompose import decompose
from torch_ethosu.passes.canonicalize.editor import Editor, is_selected
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import arguments, aten, dtype_of, example
from torch_ethosu.passes.legalize.registry import Role, role_of

_TESTS = (aten.isnan.default, aten.isinf.default, aten.nan_to_num.default)
_SUMS = (aten.sum.dim_IntList, aten.mean.dim)
_MOVES = (
    *(aten.reshape.default, aten.permute.default, aten.expand.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.flip.default),
    *(aten.slice.Tensor, aten.select.int, aten.repeat.default, aten.index_select.default),
)
# A function of one tensor is taken to be finite everywhere if it is at these points.
_PROBES = (-20.0, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 20.0)


class _Marks(NamedTuple):
    """Where a tensor is NaN, inf and -inf, as bools that broadcast to it. None is nowhere."""

    nan: Any = None
    plus: Any = None
    minus: Any = None


def _any(*masks: Tensor | None) -> Any:
    given = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.or_, given) if given else None


def _all(*masks: Any) -> Any:
    return None if any(mask is None for mask in masks) else functools.reduce(operator.and_, masks)


def _unless(mask: Tensor | None, exception: Tensor | None) -> Any:
    return mask if exception is None else _all(mask, ~exception)


def _finite_part(x: Tensor, marks: _Marks) -> Tensor:
    """Returns ``x`` with zeros where it is not finite."""
    return x if (bad := _any(*marks)) is None else torch.where(bad, 0.0, x)


def _where_true(mask: Tensor) -> Tensor | None:
    return mask if mask.any() else None


def _marks_of_constant(x: Tensor) -> _Marks:
    return _Marks(*map(_where_true, (x.isnan(), x == math.inf, x == -math.inf)))


def _of_function(call: Callable[[Tensor], Tensor], probed: Any, x: Tensor, m: _Marks) -> _Marks:
    """``probed`` says, for each mark, whether NaN, inf, -inf and each of ``_PROBES`` give it."""
    tests = (torch.isnan, lambda y: y == math.inf, lambda y: y == -math.inf)
    found = []
    for test, hits in zip(tests, probed, strict=True):
        own = _unless(test(call(_finite_part(x, m))), _any(*m)) if any(hits[3:]) else None
        found.append(_any(own, *(mask for mask, hit in zip(m, hits, strict=False) if hit)))
    return _Marks(*found)


def _of_sum(a: _Marks, b: _Marks) -> _Marks:
    nan = _any(a.nan, b.nan, _all(a.plus, b.minus), _all(a.minus, b.plus))
    return _Marks(nan, _unless(_any(a.plus, b.plus), nan), _unless(_any(a.minus, b.minus), nan))


def _of_product(x: Tensor, y: Tensor, a: _Marks, b: _Marks) -> _Marks:
    nan, plus, minus = _any(a.nan, b.nan), None, None
    for own, other, marks in ((a, y, b), (b, x, a)):
        if (infinite := _any(own.plus, own.minus)) is not None:
            finite = _finite_part(other, marks)
            above, below = _any(finite > 0, marks.plus), _any(finite < 0, marks.minus)
            nan = _any(nan, _unless(infinite, above | below))
            plus = _any(plus, _all(own.plus, above), _all(own.minus, below))
            minus = _any(minus, _all(own.plus, below), _all(own.minus, above))
    return _Marks(nan, plus, minus)


def _of_reduction(x: Tensor, m: _Marks, dims: Any, keepdim: bool) -> _Marks:
    dims = dims or list(range(x.dim()))
    nan, plus, minus = (k if k is None else k.expand(x.shape).any(dims, keepdim) for k in m)
    return _of_sum(_Marks(nan, plus), _Marks(minus=minus))


def _of_softmax(x: Tensor, m: _Marks, dim: int) -> _Marks:
    def in_any(mask: Tensor) -> Tensor:
        return mask.reshape((1,) * (x.dim() - mask.dim()) + mask.shape).any(dim, keepdim=True)

    spoiled = _any(m.nan, m.plus)
    is_empty = None if m.minus is None else ~in_any(~m.minus)
    return _Marks(_any(None if spoiled is None else in_any(spoiled), is_empty))


def _replaced(x: Tensor, m: _Marks, *numbers: float | None) -> Tensor:
    """Returns what ``nan_to_num`` gives."""
    limits = torch.finfo(x.dtype)
    for mask, number, default in zip(m, numbers, (0.0, limits.max, limits.min), strict=True):
        x = x if mask is None else torch.where(mask, default if number is None else number, x)
    return x


class _Finder:
    """Adds the nodes that compute each tensor's marks, as far as its operators are understood."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.marks: dict[Node, _Marks] = {}

    def of(self, item: Any, reader: Node) -> _Marks:
        """Returns the marks of an operand, which may be a constant."""
        value = self.editor.value(item) if isinstance(item, Node) else torch.tensor(item)
        if value is None:
            return self.marks.get(item, _Marks())
        with self.editor.graph.inserting_before(reader):
            found = _marks_of_constant(value)
            return _Marks(*(k if k is None else self.editor.constant(k) for k in found))

    def is_function_of_one(self, node: Node) -> bool:
        constants = [self.editor.value(x) for x in node.all_input_nodes]
        scalars = [x for x in constants if x is not None and x.numel() == 1]
        is_pointwise = role_of(node) in (Role.POINTWISE, Role.CLAMP)
        return is_pointwise and len(scalars) == len(constants) - 1 and node.target not in _TESTS

    def is_understood(self, node: Node) -> bool:
        if not is_selected(node) or dtype_of(node) is not torch.float32:
            return False
        binary = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.where.self)
        others = (aten._softmax.default, aten.bmm.default, aten.mm.default)
        is_listed = node.target in (*binary, *_SUMS, *_MOVES, *others) and not node.kwargs.get(
            "alpha"
        )
        return is_listed or self.is_function_of_one(node)

    def _function(self, node: Node) -> Any:
        (x,) = (each for each in node.all_input_nodes if self.editor.value(each) is None)
        scalars = {each: self.editor.value(each) for each in node.all_input_nodes if each is not x}
        numbers = {each: value.item() for each, value in scalars.items() if value is not None}

        def call(values: Tensor) -> Tensor:
            def operand(each: Node) -> Tensor:
                if each is x:
                    return values
                return values.new_full((), numbers[each], dtype=dtype_of(each))

            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), operand)
            return node.target(*args, **kwargs)  # type: ignore[operator]

        if dtype_of(x) is not torch.float32:
            return self._by_operator(node)
        y = call(torch.tensor([math.nan, math.inf, -math.inf, *_PROBES]))
        probed = torch.stack([y.isnan(), y == math.inf, y == -math.inf]).tolist()
        function = functools.partial(_of_function, call, probed)
        return self.editor.trace(node, function, x, self.of(x, node))

    def _by_operator(self, node: Node) -> Any:
        op, args, trace = node.target, arguments(node), functools.partial(self.editor.trace, node)
        if op is aten.where.self:

            def select(condition: Tensor, a: _Marks, b: _Marks) -> _Marks:
                pairs = zip(a, b, strict=True)
                return _Marks(*(_any(_all(p, condition), _unless(q, condition)) for p, q in pairs))

            return trace(select, args[0], self.of(args[1], node), self.of(args[2], node))
        x, a = args[0], self.of(args[0], node)
        if op in (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor):
            b = self.of(args[1], node)
            if op is aten.mul.Tensor:
                return trace(_of_product, x, args[1], a, b)
            return trace(_of_sum, a, b if op is aten.add.Tensor else _Marks(b.nan, b.minus, b.plus))
        if op in _SUMS:
            return trace(_of_reduction, x, a, *args[1:3])
        if op is aten._softmax.default:
            return trace(_of_softmax, x, a, args[1])
        if op in _MOVES:

            def move(x: Tensor, m: _Marks, *rest: Any) -> _Marks:
                return _Marks(*(k if k is None else op(k.expand(x.shape), *rest) for k in m))

            return trace(move, x, a, *args[1:])
        if op in (aten.bmm.default, aten.mm.default):  # a row of NaN, as a softmax may give
            return trace(_of_reduction, x, _Marks(a.nan), [-1], True)
        return _Marks()

    def visit(self, node: Node) -> None:
        found = self._function(node) if self.is_function_of_one(node) else self._by_operator(node)
        self.marks[node] = _Marks(*found)


def _without_nan(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), 0.0, x)


def _nanmean(x: Tensor, dim: Any, keepdim: bool, **options: Any) -> Tensor:
    return _without_nan(x).sum(dim, keepdim, **options) / (~x.isnan()).float().sum(dim, keepdim)


def _ignoring_nan(choose: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: choose(torch.where(x.isnan(), y, x), torch.where(y.isnan(), x, y))


_SPELLED_OUT: dict[Any, Callable[..., Tensor]] = {
    aten.nansum.default: lambda x, *args, **options: _without_nan(x).sum(*args, **options),
    aten.nanmean.default: _nanmean,
    aten.fmax.default: _ignoring_nan(torch.maximum),
    aten.fmin.default: _ignoring_nan(torch.minimum),
    aten.isfinite.default: lambda x: ~(x.isnan() | x.isinf()),
}


def spell_out_tests(editor: Editor) -> None:
    """Writes each operator that treats NaN specially with ``isnan``, for ``resolve_tests``.

    Before:  nansum(x)
    After:   sum(where(isnan(x), 0, x))
    """
    for node in list(filter(is_selected, editor.graph.nodes)):
        operands = node.all_input_nodes
        if node in editor.constants or any(dtype_of(x) is not torch.float32 for x in operands):
            continue
        if node.target in _SPELLED_OUT and example(operands[0]).numel():
            spelled = editor.trace(node, _SPELLED_OUT[node.target], *arguments(node), **node.kwargs)
            editor.replace(node, spelled)
        elif node.target in (aten.ne.Tensor, aten.eq.Tensor) and node.args[0] is node.args[1]:
            is_ne = node.target is aten.ne.Tensor
            test = torch.isnan if is_ne else lambda x: ~x.isnan()
            editor.replace(node, editor.trace(node, test, operands[0]))


def _resolve(editor: Editor, test: Node, marks: _Marks) -> None:
    """Replaces a test by what its operand's marks say."""
    x, *numbers = arguments(test)
    if test.target is aten.nan_to_num.default:
        if any(marks):
            editor.replace(test, editor.trace(test, _replaced, x, marks, *numbers))
        return
    masks = marks[:1] if test.target is aten.isnan.default else marks[1:]
    shape = tuple(example(test).shape)
    if any(masks):
        editor.replace(test, editor.trace(test, lambda *each: _any(*each).expand(shape), *masks))
    elif any(marks) or not nodes.was_operator(test, test.target):
        editor.replace(test, editor.trace(test, lambda y: torch.zeros_like(y, dtype=torch.bool), x))


def resolve_tests(editor: Editor) -> None:
    """Rewrites ``isnan``, ``isinf`` and ``nan_to_num`` as the module's docstring shows.

    A value that comes through any other operator is not followed. Calibration refuses it if it
    meets one.
    """
    tests = [node for node in editor.graph.nodes if node.target in _TESTS and is_selected(node)]
    if not tests:
        return
    finder, wanted = _Finder(editor), {test.args[0] for test in tests}
    for node in reversed(editor.graph.nodes):
        if node in wanted and finder.is_understood(node):
            wanted.update(node.all_input_nodes)
    for node in list(editor.graph.nodes):
        if node in tests:
            _resolve(editor, node, finder.of(node.args[0], node))
        elif node in wanted and node not in editor.constants and finder.is_understood(node):
            finder.visit(node)
    decompose(editor)  # folds what has become constant
    for node in editor.graph.find_nodes(op="call_function", target=aten.where.self):
        condition, _, other = node.args
        never = (value := editor.value(condition)) is not None and not value.any()
        if never and (example(other).shape, dtype_of(other)) == (
            example(node).shape,
            dtype_of(node),
        ):
            editor.replace(node, other)
    editor.remove_dead_nodes()
