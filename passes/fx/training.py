"""Recognises operators that were exported in training mode."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from torch_ethosu._support.compat import OpOverload, schema_of
from torch_ethosu.passes.fx.nodes import arguments, operator_of

_MODE_FLAGS = ("train", "training", "use_input_stats")
_PROBABILITIES = ("p", "dropout", "dropout_p")


def is_in_training_mode(node: Node) -> bool:
    """Returns whether the node drops values, draws slopes or updates running statistics.

    It goes by the names of the arguments, which PyTorch gives alike to all such operators.
    """
    op = operator_of(node)
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    names = [argument.name for argument in schema_of(op).arguments]
    if not any(name in names for name in (*_MODE_FLAGS, "dropout_p")):
        return False
    given = dict(zip(names, arguments(node), strict=False)) | node.kwargs
    if any(given.get(flag) is False for flag in _MODE_FLAGS):
        return False
    if "momentum" in given:
        # Without running statistics, a norm has its flag set in eval mode too.
        return given.get("running_mean") is not None
    if given.get("num_layers") == 1:  # a recurrent network drops values only between its layers
        return False
    return all(given[name] for name in _PROBABILITIES if name in given)


def nodes_in(module: GraphModule) -> list[Node]:
    """Returns the nodes of a module's graph and of all its subgraphs."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return [node for graph in graphs for node in graph.nodes]
