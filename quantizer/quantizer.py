"""The quantizer that torchao's ``prepare_pt2e`` and ``prepare_qat_pt2e`` drive."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import Quantizer

from torch_ethosu.passes.canonicalize import pipeline
from torch_ethosu.passes.canonicalize.editor import CONFIG, LOOP, REGION, SPECULATIVE, Editor
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.ir.refusal import Reason
from torch_ethosu.passes.legalize.registry import HINT, VALUE
from torch_ethosu.quantizer.annotate import ANNOTATION, annotate
from torch_ethosu.quantizer.batch_norm_repair import restore_batch_norms
from torch_ethosu.quantizer.config import QuantizationConfig, is_qat, refuse_dynamic

_Config = QuantizationConfig | None


class NodeFinder(Protocol):
    def find_nodes(self, model: GraphModule) -> Iterable[Node]: ...


def _checked(config: _Config) -> _Config:
    if config is None:
        return None
    if not all(
        hasattr(config, name) for name in ("input_activation", "output_activation", "weight")
    ):
        raise TypeError(f"expected a quantization config or None, not {config!r}")
    for spec in (config.input_activation, config.output_activation):
        refuse_dynamic(spec is not None and spec.is_dynamic)
    if None in (config.input_activation, config.output_activation):
        raise ValueError("the NPU computes only on integers: a config needs both activation specs")
    return config


def _calls(model: GraphModule) -> list[Node]:
    graphs = [module.graph for module in model.modules() if isinstance(module, GraphModule)]
    return [node for graph in graphs for node in graph.nodes if node.op == "call_function"]


class EthosUQuantizer(Quantizer):
    """Annotates a model for an Ethos-U.

    A config of ``None`` keeps operators in float, on the CPU. Where selections overlap, the later
    one wins, and every one wins over ``set_global``.
    """

    def __init__(self, compile_spec: Any, use_composable_quantizer: bool = True) -> None:
        """``use_composable_quantizer`` is accepted for compatibility: selections always compose."""
        super().__init__()
        self.compile_spec = compile_spec
        self._global: _Config = None
        self._io: _Config = None
        self._selections: list[tuple[Callable[[GraphModule], Iterable[Node]], _Config, str]] = []
        self._others: list[Quantizer] = []

    def set_global(self, quantization_config: _Config) -> EthosUQuantizer:
        self._global = _checked(quantization_config)
        return self

    def set_io(self, quantization_config: _Config) -> EthosUQuantizer:
        """The types in which the model's inputs and outputs cross to and from the NPU."""
        self._io = _checked(quantization_config)
        return self

    def _select(
        self, test: Callable[[Node], bool], config: _Config, required: str = ""
    ) -> EthosUQuantizer:
        self._selections.append(
            (lambda model: filter(test, _calls(model)), _checked(config), required)
        )
        return self

    def set_module_name(self, module_name: str, quantization_config: _Config) -> EthosUQuantizer:
        """A module, named as in ``named_modules()``, with all that is inside it."""
        return self._select(
            lambda node: nodes.is_in_module(node, module_name),
            quantization_config,
            f"module {module_name!r}",
        )

    def set_module_type(self, module_type: type, quantization_config: _Config) -> EthosUQuantizer:
        return self._select(
            lambda node: nodes.is_in_module_type(node, module_type), quantization_config
        )

    def set_node_name(self, node_name: str, quantization_config: _Config) -> EthosUQuantizer:
        return self._select(
            lambda node: node.name == node_name, quantization_config, f"node {node_name!r}"
        )

    def set_node_target(self, node_target: Any, quantization_config: _Config) -> EthosUQuantizer:
        return self._select(
            lambda node: nodes.calls_operator(node, node_target), quantization_config
        )

    def set_node_finder(
        self, quantization_config: _Config, node_finder: NodeFinder
    ) -> EthosUQuantizer:
        """The nodes that ``node_finder.find_nodes(model)`` yields."""
        self._selections.append((node_finder.find_nodes, _checked(quantization_config), ""))
        return self

    def add_quantizer(self, quantizer: Quantizer) -> EthosUQuantizer:
        """Let another quantizer annotate first. The nodes that it takes are left to it."""
        self._others.insert(0, quantizer)
        return self

    def _editor(self, model: GraphModule) -> Editor:
        configs = [self._global, *(config for _, config, _ in self._selections)]
        return Editor(model, trainable=any(config and is_qat(config) for config in configs))

    def _assign_configs(self, model: GraphModule) -> None:
        if self._global is None and not self._selections and not self._others:
            raise ValueError(
                "the quantizer has no config: call set_global(get_symmetric_quantization_config())"
            )
        chosen = dict.fromkeys(_calls(model), self._global)
        for find, config, required in self._selections:
            found = list(find(model))
            if required and not found:
                warnings.warn(
                    f"the quantizer's selection of {required} matches nothing", stacklevel=4
                )
            chosen |= dict.fromkeys(found, config)
        for other in self._others:
            other.annotate(model)
        for node, config in chosen.items():
            taken = ANNOTATION in node.meta and node.meta[ANNOTATION]._annotated
            node.meta[CONFIG] = None if taken else config
            if not nodes.is_getitem(node):
                nodes.remember_operator(node)
            if config is None and not taken:
                nodes.refuse(node, Reason.KEPT_ON_CPU, "the quantizer was told to keep it in float")

    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        if REGION in model.meta:
            return model
        restore_batch_norms(self._editor(model))
        self._assign_configs(model)
        pipeline.canonicalize(self._editor(model))
        model.recompile()
        return model

    def annotate(self, model: GraphModule) -> GraphModule:
        if model.meta.get(REGION, LOOP) != LOOP:
            return model
        if not any(CONFIG in node.meta for node in model.graph.nodes):
            self._assign_configs(model)
        editor = self._editor(model)
        pipeline.find_constants(editor)
        annotate(editor, None if REGION in model.meta else self._io)
        regions = [m for m in model.modules() if isinstance(m, GraphModule) and m is not model]
        finished = [model, *(m for m in regions if m.meta.setdefault(REGION, None) != LOOP)]
        for node in (node for module in finished for node in module.graph.nodes):
            for key in (CONFIG, HINT, SPECULATIVE, VALUE):
                node.meta.pop(key, None)
        return model

    def validate(self, model: GraphModule) -> None:
        for other in self._others:
            other.validate(model)
