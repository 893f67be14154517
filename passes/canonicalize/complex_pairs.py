"""Rewrites complex tensors as pairs of real ones, which can be quantized."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from torch_ethosu._support import compat
from torch_ethosu.passes.canonicalize import complex_arithmetic, fourier
from torch_ethosu.passes.canonicalize.complex_arithmetic import Pair
from torch_ethosu.passes.canonicalize.editor import CONFIG, Editor, NoRule, is_selected
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.nodes import aten
from torch_ethosu.passes.ir.refusal import Reason, Refusal, Unsupported


def _is_complex(node: Node) -> bool:
    value = nodes.example(node)
    return isinstance(value, Tensor) and value.is_complex()


def _fold_constants(editor: Editor) -> None:
    """Gives windows and other computed constants their values, which the formulas need."""
    for node in list(editor.graph.nodes):
        if node in editor.constants and is_selected(node) and not compat.is_erased(node):
            with contextlib.suppress(NoRule):
                editor.replace(node, editor.trace(node, node.target, *node.args, **node.kwargs))


def _components(editor: Editor) -> Iterator[list[Node]]:
    """Yields the nodes that complex tensors connect, each group in the graph's order."""
    seen: set[Node] = set()
    for start in list(editor.graph.nodes):
        is_transform = start.target is aten.stft.default  # its result can be real
        if start in seen or start in editor.constants or not (_is_complex(start) or is_transform):
            continue
        members, waiting = {start}, [start]
        while waiting:
            node = waiting.pop()
            operands = (x for x in node.all_input_nodes if x not in editor.constants)
            readers = node.users if _is_complex(node) else ()
            new = {*filter(_is_complex, operands), *readers} - members
            members |= new
            waiting += new
        seen |= members
        yield sorted(members)


def _is_square(node: Node) -> bool:
    squares = node.target is aten.pow.Tensor_Scalar and bool(node.args[1] == 2)
    return is_selected(node) and (squares or node.target is aten.square.default)


class _Rewriter:
    """Builds the real form of one group, beside the complex one."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.pairs: dict[Node, Any] = {}
        #: For each real result of the group, the node that computes it from pairs.
        self.replacements: dict[Node, Node] = {}

    def operand(self, node: Node) -> Any:
        if node not in self.pairs and _is_complex(node):
            if (value := self.editor.value(node)) is None:
                raise Unsupported(Reason.DATA_TYPE, "it reads a complex parameter that is trained")
            with self.editor.graph.inserting_after(node):
                parts = torch.view_as_real(value.resolve_conj()).float().unbind(-1)
                self.pairs[node] = Pair(*map(self.editor.constant, parts))
        return self.pairs.get(node, node)

    def rewrite(self, node: Node) -> None:
        """Raises ``Unsupported`` if the node has no real form."""
        if node.op != "call_function":
            raise Unsupported(
                Reason.DATA_TYPE,
                "a complex tensor enters or leaves the model: pass its real and imaginary parts "
                "instead, as torch.view_as_real gives them",
            )
        if nodes.is_getitem(node):
            self.pairs[node] = self.pairs[node.all_input_nodes[0]][node.args[1]]
            return
        op: Any = node.target
        formula = None
        if is_selected(node) and isinstance(op, compat.OpOverload) and op.namespace == "aten":
            formula = fourier.formula_for(op) or complex_arithmetic.formula_for(op)
        missing = Unsupported(
            Reason.DATA_TYPE, f"the NPU has no complex form of {nodes.origin_of(node).operator}"
        )
        if formula is None or nodes.example(node).dtype not in (torch.complex64, torch.float32):
            raise missing

        def traced(*args: Any, **kwargs: Any) -> Any:
            result = formula(*args, **kwargs)
            return complex_arithmetic.as_tensors(result) if isinstance(result, Pair) else result

        args, kwargs = map_arg(nodes.bind(op, node.args, node.kwargs), self.operand)
        nodes.require_bits(node, 16)  # spectra span more than 8 bits; the new nodes inherit this
        try:
            result = self.editor.trace(node, traced, *args, **kwargs)
        except NoRule:
            raise missing from None
        if result is NotImplemented:
            raise missing
        (self.pairs if _is_complex(node) else self.replacements)[node] = result
        if op is aten.abs.default:
            for square in filter(_is_square, node.users):  # a power spectrum needs no root
                self.replacements[square] = result.all_input_nodes[0]


def _keep_on_cpu(members: list[Node], refusal: Refusal) -> None:
    for node in filter(is_selected, members):
        node.meta[CONFIG] = None
        nodes.refuse(node, *refusal)


def split_complex(editor: Editor) -> None:
    """Replaces complex tensors by their real and imaginary parts.

    Before:  abs(rfft(x))
    After:   sqrt(linear(x, cosines) ** 2 + linear(x, sines) ** 2)

    Operators that complex tensors connect are rewritten together. If one of them cannot be, all
    stay on the CPU as they are, so that no imaginary part is ever dropped.
    """
    if not any(_is_complex(x) or x.target is aten.stft.default for x in editor.graph.nodes):
        return
    _fold_constants(editor)
    replacements: dict[Node, Node] = {}
    for members in list(_components(editor)):
        rewriter = _Rewriter(editor)
        try:
            for node in members:
                rewriter.rewrite(node)
        except Unsupported as error:
            _keep_on_cpu(members, error.refusal)
        else:
            replacements |= rewriter.replacements
    for node, new in replacements.items():
        while new in replacements:
            new = replacements[new]
        node.replace_all_uses_with(new)
    editor.remove_dead_nodes()
