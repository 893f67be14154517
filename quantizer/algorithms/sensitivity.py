"""Estimates how much of the noise in a model's outputs comes from each quantized tensor.

The converted graph is run in float, with gradients. To first order, an error ``e`` in a tensor adds
``sum((g * e) ** 2)`` to the noise, where ``g`` is the gradient of a random sum of the output. So
one backward pass gives the sensitivity of every tensor at once.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from torch_ethosu._support.forks import prepare_autograd
from torch_ethosu.passes.fx import methods, nodes, state
from torch_ethosu.passes.fx.nodes import DEQUANTIZERS, QUANTIZERS
from torch_ethosu.passes.fx.state import written_attributes
from torch_ethosu.passes.ir import Origin
from torch_ethosu.passes.legalize.registry import Role, role_of
from torch_ethosu.quantizer.algorithms.converted import activations, float_value, qparams_of
from torch_ethosu.quantizer.algorithms.run import fake_quantize

_SEED = 0
_BACKWARD_PASSES = 16  # at least, over all samples: each is one draw of the random sum


def origin_of_tensor(quantize: Node) -> Origin | None:
    """Returns the operator that computes a quantize node's input.

    It returns None if the input is an already quantized tensor after data movement.
    """
    node, clamp = quantize.all_input_nodes[0], None
    while (role := role_of(node)) in (Role.DATA_MOVEMENT, Role.CLAMP) or nodes.is_getitem(node):
        if node.all_input_nodes[0].op == "get_attr":
            return nodes.origin_of(node)  # it picks from a table
        node, clamp = node.all_input_nodes[0], node if role is Role.CLAMP else clamp
    if node.op != "call_function":
        return Origin(node.name, f"{'input' if node.op == 'placeholder' else 'buffer'} {node.name}")
    if node.target is nodes.DEQUANTIZE:
        return nodes.origin_of(clamp) if clamp else None
    return nodes.origin_of(node)


class FloatRun(Interpreter):
    """Runs a converted graph without rounding. It keeps its own state from call to call.

    In the merged graph of several methods, a call runs only the nodes of its own method.
    """

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.watched = set(activations(module))
        self.inputs = module.graph.find_nodes(op="placeholder")
        self.state: dict[Any, Tensor] = {
            name: module.get_buffer(name).clone() for name in written_attributes(module)
        }
        #: After a call: each quantize node's input, and the value that the graph went on with.
        self.before_rounding: dict[Node, Tensor] = {}
        self.after_rounding: dict[Node, Tensor] = {}
        self.replacements: Mapping[Node, Tensor] | None = None
        self._owners = methods.owners(module.graph)
        self._method: str | None = None

    def __call__(
        self, sample: Sequence[Any], replacements: Mapping[Node, Tensor] | None = None
    ) -> list[Tensor]:
        """Runs one call, and returns its written inputs and its outputs.

        With ``replacements``, each quantize node gives its replacement, or its rounded input if it
        has none. Without, nothing is rounded.
        """
        self.before_rounding, self.after_rounding, self.replacements = {}, {}, replacements
        self._method = methods.method_of(sample)
        results = self.run(*copy.deepcopy(sample), enable_io_processing=False)
        written = [self.state.pop(x) for x in self.inputs if x in self.state]
        return [x for x in (*written, *results) if isinstance(x, Tensor)]

    def _watch(self, node: Node, x: Tensor) -> Tensor:
        self.before_rounding[node] = value = x.detach()
        if self.replacements is not None:
            value = self.replacements.get(node, fake_quantize(value, *qparams_of(node)))
        if x.requires_grad:
            value = value + (x - x.detach()).nan_to_num()  # the gradient is that of x
        self.after_rounding[node] = value if value.requires_grad else value.clone().requires_grad_()
        return self.after_rounding[node]

    def run_node(self, node: Node) -> Any:
        if self._owners[node] not in (None, self._method):
            return None
        if node.op == "get_attr":
            return self.state[node.target] if node.target in self.state else float_value(node)
        if node.target in QUANTIZERS + DEQUANTIZERS:
            if (x := self.env[node.all_input_nodes[0]]).is_floating_point():
                return self._watch(node, x) if node in self.watched else x
        elif state.is_write(node):
            target = node.all_input_nodes[0]
            (destination, value, *_), _ = self.fetch_args_kwargs_from_env(node)
            written = value.to(destination.dtype).expand_as(destination)
            if target.op == "get_attr":
                self.state[target.target] = written.detach().clone()
            else:
                self.state[target] = written
            return written
        return super().run_node(node)

    def sensitivities(
        self, output: Tensor, samples: int, random: torch.Generator
    ) -> Iterator[tuple[Node, Tensor]]:
        """Yields each quantized tensor of the last call with its sensitivity.

        That is, for each element, the noise power in ``output`` for one unit of noise power there.
        """
        passes = (
            -(-_BACKWARD_PASSES // samples) if output.requires_grad and self.after_rounding else 0
        )
        totals: dict[Node, Any] = defaultdict(float)
        prepare_autograd()
        for _ in range(passes):
            signs = torch.randint(2, output.shape, generator=random) * 2.0 - 1
            gradients = torch.autograd.grad(
                output,
                list(self.after_rounding.values()),
                signs,
                retain_graph=True,
                allow_unused=True,
            )
            for node, gradient in zip(self.after_rounding, gradients, strict=True):
                if gradient is not None:
                    totals[node] += gradient.square() / passes
        return iter(totals.items())


def generator() -> torch.Generator:
    """Returns a seeded generator, so that results repeat and the caller's is left alone."""
    return torch.Generator().manual_seed(_SEED)


def noise(sensitivity: Tensor, error: Tensor) -> float:
    """Returns the noise power that an error causes. A masked score's infinite error causes none."""
    return float((sensitivity * error.square()).nan_to_num(0, 0, 0).sum())
