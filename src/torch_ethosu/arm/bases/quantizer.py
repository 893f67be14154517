"""The attributes through which the Arm backend's quantizer and configs are read and set."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch.fx import Node

from torch_ethosu.arm.bases.specification import TosaSpecification


class QspecGetters:
    """The base of ``QuantizationConfig``. A subclass may choose each node's specs through these."""

    input_activation: Any
    output_activation: Any
    weight: Any
    bias: Any

    def get_input_act_qspec(self, node: Node | None = None, input_node: Node | None = None) -> Any:
        """Returns the spec of an operator's activation inputs."""
        return self.input_activation

    def get_output_act_qspec(self, node: Node | None = None) -> Any:
        """Returns the spec of an operator's result."""
        return self.output_activation

    def get_weight_qspec(self, node: Node | None = None) -> Any:
        """Returns the spec of an operator's weights."""
        return self.weight

    def get_bias_qspec(self, node: Node | None = None) -> Any:
        """Returns ``bias``, which is None in our configs: a bias is quantized at lowering."""
        return self.bias


class QuantizerAttributes(abc.ABC):
    """A base of ``EthosUQuantizer``. Assigning to an attribute does what its ``set_`` method does.

    The two mappings are read-only, so that a change to one is never lost.
    """

    compile_spec: Any
    _global: Any
    _io: Any

    @abc.abstractmethod
    def set_global(self, quantization_config: Any) -> Any: ...

    @abc.abstractmethod
    def set_io(self, quantization_config: Any) -> Any: ...

    @abc.abstractmethod
    def _selected(self, kind: str) -> dict[Any, Any]:
        """Returns the config for each key of one kind of selection, such as ``module name``."""

    @abc.abstractmethod
    def _replace_selections(self, kind: str, configs: Mapping[Any, Any]) -> None:
        """Replaces all selections of one kind."""

    @property
    def tosa_spec(self) -> TosaSpecification:
        return self.compile_spec.tosa_spec

    @property
    def global_config(self) -> Any:
        return self._global

    @global_config.setter
    def global_config(self, value: Any) -> None:
        self.set_global(value)

    @property
    def io_config(self) -> Any:
        return self._io

    @io_config.setter
    def io_config(self, value: Any) -> None:
        self.set_io(value)

    @property
    def module_name_config(self) -> Mapping[str, Any]:
        return MappingProxyType(self._selected("module name"))

    @module_name_config.setter
    def module_name_config(self, value: Mapping[str, Any]) -> None:
        self._replace_selections("module name", value)

    @property
    def module_type_config(self) -> Mapping[type, Any]:
        return MappingProxyType(self._selected("module type"))

    @module_type_config.setter
    def module_type_config(self, value: Mapping[type, Any]) -> None:
        self._replace_selections("module type", value)
