"""Puts the graphs of several methods side by side in one graph, and takes them apart again.

The quantizer's algorithms then see every use of a weight or of a buffer at once. The methods have
no node in common. They meet only in the attributes that hold their shared state, and a call runs
the nodes of one method.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from torch_ethosu._support.compat import FakeTensor, tree_leaves
from torch_ethosu.passes.fx import edit, nodes, state

#: The key of ``node.meta`` for the name of a node's method.
_METHOD = "torch_ethosu_method"
#: The key of the output node's ``meta`` for each method's number of results.
_RESULTS = "torch_ethosu_results_by_method"
#: And for how often calibration has called each.
_CALLS = "torch_ethosu_calls_by_method"


class Call(list[Any]):
    """The flat arguments of a call of a named method."""

    def __init__(self, method: str, arguments: Iterable[Any]) -> None:
        super().__init__(arguments)
        self.method = method


def method_of(sample: Sequence[Any]) -> str | None:
    """Returns the method that a sample calls, or None if the model has only one."""
    return sample.method if isinstance(sample, Call) else None


def names_in(graph: Graph) -> list[str]:
    """Returns the names of a merged graph's methods. Any other graph has none."""
    return list(graph.output_node().meta.get(_RESULTS, ()))


def owners(graph: Graph) -> dict[Node, str | None]:
    """Returns each node's method, which is None for the output and in a graph that is not merged.

    A node that was added after the merge belongs to the method of its readers.
    """
    found: dict[Node, str | None] = dict.fromkeys(graph.nodes)
    for node in reversed(graph.nodes) if names_in(graph) else ():
        if node.op != "output":
            others = filter(None, (found[user] for user in node.users))
            inputs = (x.meta.get(_METHOD) for x in node.all_input_nodes)
            found[node] = node.meta.get(_METHOD) or next(others, None) or next(inputs, None)
    return found


def record_calls(graph: Graph, counts: Mapping[str, int]) -> None:
    """Records in a merged graph how often each method is called."""
    graph.output_node().meta[_CALLS] = dict(counts)


def frequencies(graph: Graph) -> dict[Node, int]:
    """Returns how often each node runs in the recorded calls, or 1 where none are recorded."""
    counts = graph.output_node().meta.get(_CALLS, {})
    return {node: counts.get(name, 1) for node, name in owners(graph).items()}


def written_inputs(module: GraphModule, method: str) -> list[int]:
    """Is ``state.written_inputs`` for one method of a module, which need not be merged."""
    owner = owners(module.graph)
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    own = [index for index, node in inputs if owner[node] in (None, method)]
    return [own.index(index) for index in state.written_inputs(module) if index in own]


def merge(modules: Mapping[str, GraphModule]) -> tuple[GraphModule, dict[Node, Node]]:
    """Returns one module with the graphs of all methods, and the copy of each node in it.

    Its inputs and its results are those of each method in turn. No tensor is copied.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    stored: dict[str, Any] = {}
    results: dict[str, list[Any]] = {}
    for name, module in modules.items():
        targets: dict[Any, str] = {}
        for node in module.graph.nodes:
            if node.op == "output":
                results[name] = tree_leaves(torch.fx.map_arg(node.args[0], copies.__getitem__))
                continue
            copies[node] = new = graph.node_copy(node, copies.__getitem__)
            new.meta[_METHOD] = name
            if node.op == "placeholder":
                new.target = new.name
            elif node.op in ("get_attr", "call_module"):
                if not state.is_shared(node.target):
                    new.target = targets.setdefault(node.target, f"_ethosu_stored{len(stored)}")
                stored[str(new.target)] = nodes.attribute(node)
    output = graph.output(tuple(x for each in results.values() for x in each))
    output.meta[_RESULTS] = {name: len(each) for name, each in results.items()}
    return GraphModule(stored, graph), copies


def _use_one_fake_mode(graph: Graph) -> None:
    """Moves the example values of added nodes to the fake mode in which their method was traced."""
    mode = edit.fake_mode_of(node for node in graph.nodes if _METHOD in node.meta)
    for node in graph.nodes:
        if isinstance(value := node.meta.get("val"), FakeTensor) and value.fake_mode is not mode:
            with mode:
                node.meta["val"] = torch.empty(value.shape, dtype=value.dtype)


def split(module: GraphModule, extra_outputs: Sequence[Node] = ()) -> dict[str, GraphModule]:
    """Returns a module for each method of a merged one. Nodes keep their names and tensors.

    A method gives its own nodes among ``extra_outputs`` after its results.
    """
    owner, output = owners(module.graph), module.graph.output_node()
    graphs = {name: Graph() for name in output.meta[_RESULTS]}
    copies: dict[Node, Node] = {}
    for node, name in owner.items():
        if name is not None:
            copies[node] = graphs[name].node_copy(node, copies.__getitem__)
            copies[node].name = node.name  # copying renames a node that shadows a builtin
    results = iter(torch.fx.map_arg(nodes.results_of(module.graph), copies.__getitem__))
    for name, graph in graphs.items():
        own = [next(results) for _ in range(output.meta[_RESULTS][name])]
        graph.output((*own, *(copies[x] for x in extra_outputs if owner[x] == name)))
        _use_one_fake_mode(graph)
    return {name: GraphModule(module, graph) for name, graph in graphs.items()}
