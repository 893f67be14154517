"""Chooses the linear layers whose inputs need 16 bits, and makes the quantizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec

from torch_ethosu._huggingface.attention import Cache
from torch_ethosu._huggingface.layers import ROW_SCALE, Projection, Rows, Smoothing, projections
from torch_ethosu._huggingface.smoothing import Trial, watching
from torch_ethosu._support.forks import prepare_autograd
from torch_ethosu.backends.compile_spec import EthosUCompileSpec
from torch_ethosu.passes.fx.nodes import modules_of
from torch_ethosu.quantizer import config as configs
from torch_ethosu.quantizer.observers import RangeObserver
from torch_ethosu.quantizer.quantizer import EthosUQuantizer

#: A 16-bit range is this many times what calibration saw, as it can spare a bit.
_HEADROOM = 2
#: Gradients are taken until this many tokens have had them.
_ENOUGH_TOKENS = 256
#: Inputs are widened until the others add this share of the noise that the 8-bit weights add.
_NOISE_LEFT = 1.0


class _ObserverWithHeadroom(RangeObserver):
    """Leaves room for values beyond the calibrated ones, which other texts will have."""

    def _measured_range(self) -> tuple[float, float]:
        low, high = super()._measured_range()
        return _HEADROOM * low, _HEADROOM * high


@dataclass(frozen=True)
class _InModules:
    """Finds the calls in these modules. A selection by name would warn in a method without them."""

    names: set[str]

    def find_nodes(self, model: GraphModule) -> Iterable[Node]:
        for node in model.graph.nodes:
            if node.op == "call_function" and not self.names.isdisjoint(dict(modules_of(node))):
                yield node


class _Noise:
    """Estimates what rounding adds to the divergence from the float model's next token.

    With ``g`` the gradient of the log-probability of a token that is drawn from the model, an
    error ``e`` adds ``(g * e) ** 2 / 2`` on average. Common factors are left out here.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers = projections(model)
        #: The key of the input that each ``Smoothing`` gives.
        self._keys: dict[nn.Module, int | None] = {
            each.smoothing: each.input_key for each in self._layers if each.smoothing is not None
        }
        self._random = torch.Generator().manual_seed(0)
        self._steps = {each: each.weight.abs().amax(1) / 127 for each in self._layers}
        self._squares: dict[nn.Module, float] = defaultdict(float)
        self._ends: dict[nn.Module, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        self._inputs: dict[int | None, Tensor] = {}
        self.of_weights = 0.0

    def of_inputs(self) -> dict[int | None, float]:
        """Returns the noise from each 8-bit input, by its key."""
        return {
            self._keys[smoothing]: self._squares[smoothing] * ((high - low) / 255) ** 2
            for smoothing, (low, high) in self._ends.items()
        }

    def _watch_input(self, smoothing: nn.Module, _: Any, x: Tensor) -> Tensor:
        low, high = self._ends[smoothing]
        self._ends[smoothing] = (
            min(low, float(x.detach().min())),
            max(high, float(x.detach().max())),
        )
        self._inputs[self._keys[smoothing]] = x.detach().square().sum(-1)

        def add(gradient: Tensor) -> None:
            self._squares[smoothing] += float(gradient.square().sum())

        x = x if x.requires_grad else x.detach().requires_grad_()
        x.register_hook(add)
        return x

    def _watch_output(self, layer: Projection, _: Any, y: Tensor) -> None:
        energy = self._inputs[layer.input_key]

        def add(gradient: Tensor) -> None:
            self.of_weights += float((gradient.square() @ self._steps[layer] ** 2 * energy).sum())

        y.register_hook(add)

    def add(self, trial: Trial) -> int:
        """Differentiates one trial, and returns its number of tokens."""
        with (
            torch.enable_grad(),
            watching(self._keys, self._watch_input),
            watching(self._layers, self._watch_output),
        ):
            scores = trial()[0].log_softmax(-1)
            drawn = torch.multinomial(scores.detach().exp(), 1, generator=self._random)
            prepare_autograd()
            scores.gather(1, drawn).sum().backward()
        return len(scores)


def needing_16_bits(model: nn.Module, trials: Iterable[Trial]) -> list[Projection]:
    """Returns the layers of a smoothed model whose inputs lose the most in 8 bits."""
    noise, tokens = _Noise(model), 0
    for trial in trials:
        if (tokens := tokens + noise.add(trial)) >= _ENOUGH_TOKENS:
            break
    narrow = noise.of_inputs()
    while sum(narrow.values()) > _NOISE_LEFT * noise.of_weights:
        del narrow[max(narrow, key=narrow.__getitem__)]
    return [layer for layer in projections(model) if layer.input_key not in narrow]


def quantizer_for(
    model: nn.Module, spec: EthosUCompileSpec, wide: Collection[nn.Module], activation_bits: int
) -> EthosUQuantizer:
    """Returns a quantizer that gives 8 bits to the operands of products, and 16 to all else.

    An operator's cycles hardly depend on its result's type. ``wide`` has the layers that read 16
    bits too. With ``activation_bits`` of 16, only the token embedding keeps 8.
    """
    narrow = configs.get_symmetric_quantization_config()
    int16 = configs.int16_activation(qat=False)
    int16 = replace(int16, observer_or_fake_quant_ctr=_ObserverWithHeadroom.with_args(eps=2.0**-32))
    all_wide = replace(narrow, input_activation=int16, output_activation=int16)
    rows = FixedQParamsQuantizationSpec(
        torch.int8, ROW_SCALE, 0, quant_min=-128, quant_max=127, qscheme=torch.per_tensor_affine
    )
    quantizer = EthosUQuantizer(spec).set_module_type(Rows, replace(narrow, output_activation=rows))
    if activation_bits == 16:
        return quantizer.set_global(all_wide)
    quantizer.set_global(replace(narrow, output_activation=int16))
    quantizer.set_module_type(Smoothing, narrow).set_module_type(Cache, narrow)
    names = {name for name, module in model.named_modules() if module in wide}
    return quantizer.set_node_finder(all_wide, _InModules(names))
