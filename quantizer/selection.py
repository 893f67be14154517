"""Turns the user's selections into a config for each call, and a spec for each input and output."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.quantizer import QuantizationSpec

from torch_ethosu._support.warnings import UnmatchedSelectionWarning
from torch_ethosu.passes.fx import nodes
from torch_ethosu.quantizer.config import QuantizationConfig, is_fixed, refuse_dynamic

_Config = QuantizationConfig | None
_IO = ("placeholder", "output")
_GETTERS = ("get_input_act_qspec", "get_output_act_qspec", "get_weight_qspec")
#: For each kind of selection, a test for its keys, and whether a key selects a node.
_KINDS: dict[str, tuple[Callable[[Any], bool], Callable[[Node, Any], bool]]] = {
    "module name": (lambda key: isinstance(key, str), nodes.is_in_module),
    "module type": (lambda key: isinstance(key, type), nodes.is_in_module_type),
    "node name": (lambda key: isinstance(key, str), lambda node, key: node.name == key),
    "operator": (callable, nodes.calls_operator),
    "node finder": (lambda key: hasattr(key, "find_nodes"), lambda node, key: False),
}


class NodeFinder(Protocol):
    """What ``set_node_finder`` takes."""

    def find_nodes(self, model: GraphModule) -> Iterable[Node]: ...


class Selection(NamedTuple):
    """Some of a model's nodes, and the config that the user chose for them."""

    #: ``io``, or one of ``_KINDS``.
    kind: str
    key: Any
    config: _Config

    def find_nodes(self, model: GraphModule) -> list[Node]:
        """Returns the selected nodes, among which may be the model's inputs and its output."""
        io = [node for node in model.graph.nodes if node.op in _IO]
        if self.kind == "io":
            return io
        if self.kind == "node finder":
            return list(self.key.find_nodes(model))
        candidates = _calls(model) + (io if self.kind == "node name" else [])
        return [node for node in candidates if _KINDS[self.kind][1](node, self.key)]


def _calls(model: GraphModule) -> list[Node]:
    """Returns the calls in a model and in all its subgraphs."""
    graphs = [module.graph for module in model.modules() if isinstance(module, GraphModule)]
    return [node for graph in graphs for node in graph.nodes if node.op == "call_function"]


def checked(config: _Config, *, for_calls: bool = True) -> _Config:
    """Returns the config, or raises if the NPU cannot use it. Only calls need both activations."""
    if config is None:
        return None
    if not all(
        hasattr(config, name) for name in ("input_activation", "output_activation", "weight")
    ):
        raise TypeError(f"expected a quantization config or None, not {config!r}")
    activations = (config.input_activation, config.output_activation)
    for spec in filter(None, activations):
        if not (isinstance(spec, QuantizationSpec) or is_fixed(spec)):
            raise TypeError(
                "an activation takes a QuantizationSpec or a FixedQParamsQuantizationSpec, not a "
                f"{type(spec).__name__}: the quantizer itself decides which tensors share qparams"
            )
        refuse_dynamic(spec.is_dynamic)
    if config.weight is not None and not isinstance(config.weight, QuantizationSpec):
        raise TypeError(f"weights take a QuantizationSpec, not a {type(config.weight).__name__}")
    if for_calls and None in activations:
        raise ValueError("the NPU computes only on integers: a config needs both activation specs")
    return config


def of_each(kind: str, keys: Any, config: _Config) -> list[Selection]:
    """Returns a selection for one key, or for each of a list, tuple or set of them."""
    keys = list(keys) if isinstance(keys, list | tuple | set | frozenset) else [keys]
    for key in keys:
        if not _KINDS[kind][0](key):
            raise TypeError(f"{key!r} is no {kind}")
    checked(config, for_calls=kind not in ("node name", "node finder"))
    return [Selection(kind, key, config) for key in keys]


def of_io(config: _Config) -> Selection:
    """Returns the selection for ``set_io``.

    A selected placeholder takes ``output_activation``, as for any node's result, and that is how
    the Arm backend reads this config. A plain ``QuantizationConfig`` with two different specs has
    always meant the model's inputs and outputs here, so its specs change places.
    """
    config = checked(config, for_calls=False)
    if config is None or getattr(config, "describes_io_nodes", True):
        return Selection("io", None, config)
    inputs, outputs = config.input_activation, config.output_activation
    if inputs is None or outputs is None or inputs == outputs:
        return Selection("io", None, config)
    if inputs.dtype != outputs.dtype or is_fixed(inputs) or is_fixed(outputs):
        warnings.warn(
            "set_io gives input_activation to the model's inputs, and output_activation to its "
            "outputs. executorch.backends.arm does the reverse, and so does a "
            "TOSAQuantizationConfig here",
            stacklevel=3,
        )
    return Selection("io", None, QuantizationConfig(outputs, inputs, None))


def _has_own_getters(config: object) -> bool:
    """Returns whether a config is of the user's own class, which chooses specs by the node."""
    methods = (getattr(type(config), name, None) for name in _GETTERS)
    packages = {method.__module__.partition(".")[0] for method in methods if method}
    return bool(packages - {"torch_ethosu", "executorch"})


def _config_for(node: Node, config: _Config, made: list[QuantizationConfig]) -> _Config:
    """Returns the config with the specs that its getters give for a node.

    Nodes with equal specs get one object from ``made``, since only such nodes are fused.
    """
    if config is None or not _has_own_getters(config):
        return config
    source = next(iter(node.all_input_nodes), None)
    own = QuantizationConfig(
        config.get_input_act_qspec(node, source),
        config.get_output_act_qspec(node),
        config.get_weight_qspec(node),
    )
    if own not in made:
        made.append(own)
    return made[made.index(own)]


def configs_of_calls(
    model: GraphModule, default: _Config, selections: Sequence[Selection]
) -> dict[Node, _Config]:
    """Returns the config of each call. Warns of a name that matches nothing."""
    chosen = dict.fromkeys(_calls(model), default)
    for each in selections:
        found = each.find_nodes(model)
        if not found and each.kind.endswith(" name"):
            what = f"{each.kind.removesuffix(' name')} {each.key!r}"
            message = f"the quantizer's selection of {what} matches nothing"
            warnings.warn(message, UnmatchedSelectionWarning, stacklevel=5)
        chosen |= {node: each.config for node in found if node in chosen}
    made: list[QuantizationConfig] = []
    return {node: checked(_config_for(node, config, made)) for node, config in chosen.items()}


def specs_of_io(model: GraphModule, selections: Sequence[Selection]) -> dict[Node, Any]:
    """Returns the spec, or None, for each selected placeholder, and for the output if selected."""
    specs: dict[Node, Any] = {}
    for each in selections:
        if each.kind not in ("io", "node name", "node finder"):
            continue
        for node in (node for node in each.find_nodes(model) if node.op in _IO):
            config = checked(_config_for(node, each.config, []), for_calls=False)
            side = "output_activation" if node.op == "placeholder" else "input_activation"
            specs[node] = getattr(config, side, None)
    return specs
