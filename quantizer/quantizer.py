"""The quantizer that torchao's ``prepare_pt2e`` and ``prepare_qat_pt2e`` drive."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantizer import Quantizer

from torch_ethosu._support.warnings import without_fake_tensor_logs
from torch_ethosu.arm.bases.quantizer import QuantizerAttributes
from torch_ethosu.passes.canonicalize import batch_size
from torch_ethosu.passes.canonicalize.constants import find_constants
from torch_ethosu.passes.canonicalize.editor import CONFIG, LOOP_BODY, SPECULATIVE, SUBGRAPH, Editor
from torch_ethosu.passes.canonicalize.pipeline import canonicalize
from torch_ethosu.passes.canonicalize.verify import results_unchanged
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.devices import move_to_one_device
from torch_ethosu.passes.fx.module_paths import restore_module_paths
from torch_ethosu.passes.ir.refusal import Reason
from torch_ethosu.passes.legalize.registry import HINT, VALUE
from torch_ethosu.quantizer import inference_mode, selection, usage_tracker
from torch_ethosu.quantizer.annotate import IO_SPEC, annotate, is_annotated
from torch_ethosu.quantizer.batch_norm_repair import restore_batch_norms
from torch_ethosu.quantizer.config import QuantizationConfig, is_qat
from torch_ethosu.quantizer.dynamic_range import widen_dynamic_range
from torch_ethosu.quantizer.selection import NodeFinder, Selection
from torch_ethosu.quantizer.symmetric_inputs import observe_symmetrically

_Config = QuantizationConfig | None


def _remove_working_meta(module: GraphModule) -> None:
    """Removes the entries of ``node.meta`` that only canonicalization and annotation need."""
    for node in module.graph.nodes:
        for key in (CONFIG, HINT, IO_SPEC, SPECULATIVE, VALUE):
            node.meta.pop(key, None)


class EthosUQuantizer(Quantizer, QuantizerAttributes):
    """Annotates a model for an Ethos-U.

    A config of ``None`` keeps operators in float, on the CPU. Where selections overlap, the later
    one wins, and every one wins over ``set_global``. A selection takes one name, type or operator,
    or a list of them.
    """

    def __init__(self, compile_spec: Any, use_composable_quantizer: bool = True) -> None:
        """Without ``use_composable_quantizer``, a module's name always wins over a type."""
        super().__init__()
        self.compile_spec = compile_spec
        self.use_composable_quantizer = use_composable_quantizer
        self._global: _Config = None
        self._io: _Config = None
        self._selections: list[Selection] = []
        self._others: list[Quantizer] = []

    def set_global(self, quantization_config: _Config) -> EthosUQuantizer:
        """Sets the config of every operator that no other selection matches."""
        self._global = selection.checked(quantization_config)
        return self

    def set_io(self, quantization_config: _Config) -> EthosUQuantizer:
        """Sets the types in which the model's inputs and outputs pass to and from the NPU."""
        self._replace_selections("io", {})
        self._selections.append(selection.of_io(quantization_config))
        self._io = quantization_config
        return self

    def _select(self, kind: str, keys: Any, config: _Config) -> EthosUQuantizer:
        self._selections += selection.of_each(kind, keys, config)
        return self

    def _selected(self, kind: str) -> dict[Any, _Config]:
        return {each.key: each.config for each in self._selections if each.kind == kind}

    def _replace_selections(self, kind: str, configs: Mapping[Any, _Config]) -> None:
        if not isinstance(configs, Mapping):
            raise TypeError(f"expected a dict with a config for each {kind}, not {configs!r}")
        new = [each for item in configs.items() for each in selection.of_each(kind, *item)]
        self._selections = [each for each in self._selections if each.kind != kind] + new

    def set_module_name(self, module_name: Any, quantization_config: _Config) -> EthosUQuantizer:
        """Sets the config of a module, named as in ``named_modules()``, and of all inside it."""
        return self._select("module name", module_name, quantization_config)

    def set_module_type(self, module_type: Any, quantization_config: _Config) -> EthosUQuantizer:
        """Sets the config of every module of this class."""
        return self._select("module type", module_type, quantization_config)

    def set_node_name(self, node_name: Any, quantization_config: _Config) -> EthosUQuantizer:
        """Sets the config of a node of the exported graph."""
        return self._select("node name", node_name, quantization_config)

    def set_node_target(self, node_target: Any, quantization_config: _Config) -> EthosUQuantizer:
        """Sets the config of every call of this ATen operator."""
        return self._select("operator", node_target, quantization_config)

    def set_node_finder(
        self, quantization_config: _Config, node_finder: NodeFinder
    ) -> EthosUQuantizer:
        """Sets the config of the nodes that ``node_finder.find_nodes(model)`` yields."""
        return self._select("node finder", node_finder, quantization_config)

    def add_quantizer(self, quantizer: Quantizer) -> EthosUQuantizer:
        """Lets another quantizer annotate first. The nodes that it annotates are left to it."""
        self._others.insert(0, quantizer)
        return self

    def _editor(self, model: GraphModule) -> Editor:
        configs = [self._global, *(each.config for each in self._selections if each.kind != "io")]
        return Editor(model, is_qat=any(config and is_qat(config) for config in configs))

    def _assign_configs(self, model: GraphModule) -> None:
        """Stores each call's config in its ``meta``, after the other quantizers have annotated."""
        if self._global is None and not self._selections and not self._others:
            raise ValueError(
                "the quantizer has no config: call set_global(get_symmetric_quantization_config())"
            )
        selections = self._selections
        if not self.use_composable_quantizer:
            selections = sorted(selections, key=lambda each: each.kind == "module name")
        chosen = selection.configs_of_calls(model, self._global, selections)
        for node, spec in selection.specs_of_io(model, selections).items():
            node.meta[IO_SPEC] = spec
        for other in self._others:
            other.annotate(model)
        for node, config in chosen.items():
            taken = is_annotated(node)
            node.meta[CONFIG] = None if taken else config
            if not nodes.is_getitem(node):
                nodes.remember_operator(node)
            if config is None and not taken:
                nodes.refuse(node, Reason.KEPT_ON_CPU, "the quantizer was told to keep it in float")

    @torch.inference_mode(False)
    @without_fake_tensor_logs()
    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """Canonicalizes the model in place. torchao calls this before ``annotate``."""
        if SUBGRAPH in model.meta:
            return model
        batch_size.remove_guards(self._editor(model))
        inference_mode.replace_inference_tensors(model)
        inference_mode.replace_inference_examples(self._editor(model))
        restore_batch_norms(self._editor(model))
        batch_size.record_shapes(self._editor(model))
        restore_module_paths(model)
        self._assign_configs(model)
        move_to_one_device(model)  # its copies of inputs get no config, and so no observer
        buffers = state.buffers_read(model)
        with results_unchanged(model, self._editor, getattr(self.compile_spec, "self_check", True)):
            canonicalize(self._editor(model))
        state.record_constant_buffers(model, buffers)
        model.recompile()
        return model

    @without_fake_tensor_logs()
    def annotate(self, model: GraphModule) -> GraphModule:
        """Annotates the model, or the body of a loop. Other subgraphs stay in float."""
        if model.meta.get(SUBGRAPH, LOOP_BODY) != LOOP_BODY:
            return model
        if not any(CONFIG in node.meta for node in model.graph.nodes):
            self._assign_configs(model)
        editor = self._editor(model)
        find_constants(editor)
        widen_dynamic_range(editor)
        annotate(editor)
        if getattr(self.compile_spec, "fast_matmul", False) and SUBGRAPH not in model.meta:
            observe_symmetrically(model.graph)
        batch_size.free_batch_size(editor)
        _remove_working_meta(model)
        for subgraph in model.modules():
            if isinstance(subgraph, GraphModule) and subgraph is not model:
                subgraph.meta.setdefault(SUBGRAPH, None)
                if subgraph.meta[SUBGRAPH] != LOOP_BODY:  # a loop's body is annotated later
                    _remove_working_meta(subgraph)
        return model

    def prepare_obs_or_fq_callback(
        self, model: GraphModule, edge_or_node_to_obs_or_fq: dict[Any, Any]
    ) -> None:
        """Adds what finds masked and unused values. torchao calls this before it adds observers."""
        observers = edge_or_node_to_obs_or_fq
        if (plan := model.meta.pop(usage_tracker.PLAN, None)) is not None:
            usage_tracker.attach(model, plan, observers)
        # A model that is prepared under inference_mode may be calibrated outside it.
        for observer in observers.values() if torch.is_inference_mode_enabled() else ():
            inference_mode.replace_inference_tensors(observer)

    def validate(self, model: GraphModule) -> None:
        for other in self._others:
            other.validate(model)
