"""Builds an ``ExportedProgram`` from a converted module, without tracing it again.

``torch.export`` takes milliseconds for each node. Everything that it would find out is known
already, except the types of the quantize and dequantize nodes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signatures
from torch.fx import Graph, GraphModule, Node

from torch_ethosu._support.compat import TrainingIRVerifier, tree_structure
from torch_ethosu.backends.delegate.loops import make_loops
from torch_ethosu.passes.fx import edit, nodes, state
from torch_ethosu.passes.fx.training import nodes_in

#: The key in a quantize node's metadata that keeps the quantized weight from build to build.
_CACHED_WEIGHT = "torch_ethosu_quantized_weight"


def empty_tensor(shape: Sequence[int], dtype: torch.dtype, channels_last: bool) -> torch.Tensor:
    """Returns an uninitialized tensor, contiguous or channels-last.

    If both formats are the same bytes, it is contiguous: channels-last strides would give
    ExecuTorch a dim order that is neither.
    """
    if channels_last and shape[1] > 1 and shape[2] * shape[3] > 1:
        return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)
    return torch.empty(shape, dtype=dtype)


def _argument_spec(item: Any) -> signatures.ArgumentSpec:
    value = item.meta["val"] if isinstance(item, Node) else item
    if isinstance(value, torch.Tensor):
        return signatures.TensorArgument(item.name)
    if isinstance(value, torch.SymInt):
        return signatures.SymIntArgument(item.name)
    return signatures.ConstantArgument(getattr(item, "name", ""), value)


def assemble_program(
    graph: Graph, stored: Mapping[str, Any], range_constraints: Mapping[Any, Any]
) -> ExportedProgram:
    """Wraps a graph in an exported program with flat inputs and outputs.

    ``stored`` holds, by name, the graph's submodules and a buffer for each leading placeholder.
    """
    kinds = signatures.InputKind
    inputs = [
        signatures.InputSpec(kinds.BUFFER, _argument_spec(node), node.name, persistent=True)
        if node.name in stored
        else signatures.InputSpec(kinds.USER_INPUT, _argument_spec(node), None)
        for node in graph.find_nodes(op="placeholder")
    ]
    outputs = [
        signatures.OutputSpec(signatures.OutputKind.USER_OUTPUT, _argument_spec(item), None)
        for item in nodes.results_of(graph)
    ]
    buffers = {spec.target: stored[spec.target] for spec in inputs if spec.target}
    input_tree = tree_structure(((0,) * (len(inputs) - len(buffers)), {}))
    output_tree = tree_structure((0,) * len(outputs))
    return ExportedProgram(
        {node.target: stored[node.target] for node in graph.find_nodes(op="get_attr")},
        graph,
        signatures.ExportGraphSignature(inputs, outputs),
        buffers,
        dict(range_constraints),
        [ModuleCallEntry("", ModuleCallSignature([], [], input_tree, output_tree))],
        verifiers=[TrainingIRVerifier],
    )


def _stored_value(node: Node, written: set[str]) -> Any:
    """Returns the attribute that a node reads or the weight that it quantizes, or else None."""
    if node.op == "get_attr":
        return nodes.attribute(node)
    if node.target not in nodes.QUANTIZERS:
        return None
    if any(x.op != "get_attr" or x.target in written for x in node.all_input_nodes):
        return None
    arguments = [nodes.attribute(x) if isinstance(x, Node) else x for x in node.args]
    earlier, weight = node.meta.get(_CACHED_WEIGHT, ((), None))
    # The quantizer's algorithms replace tensors between builds, and never write into them.
    if weight is None or any(map(operator.is_not, arguments, earlier)):
        detached = (x.detach() if isinstance(x, torch.Tensor) else x for x in arguments)
        weight = nodes.operator_of(node)(*detached).contiguous()
        node.meta[_CACHED_WEIGHT] = arguments, weight
    return weight


def _describe_conversion(node: Node, make: Callable[..., torch.Tensor]) -> None:
    """Gives a quantize or dequantize node the example value that torchao leaves out."""
    source = node.all_input_nodes[0].meta["val"]
    dtype = node.args[-1] if node.target in nodes.QUANTIZERS else torch.float32
    node.meta["val"] = make(source.shape, dtype, nodes.is_channels_last(source))


def to_exported_program(
    module: GraphModule,
    range_constraints: Mapping[Any, Any],
    channels_last: bool = False,
    extra_outputs: Sequence[Node] = (),
    keep_loops: bool = False,
) -> ExportedProgram:
    """Returns the module as an exported program in which weights are quantized buffers.

    Nodes keep their names, and the module's graph is not changed. ``channels_last`` makes the
    four-dimensional inputs NHWC. Long recurrent layers are unrolled, unless ``keep_loops`` is set.
    """
    written = state.written_attributes(module)
    inputs = module.graph.find_nodes(op="placeholder")
    mode = edit.fake_mode_of(inputs or [x for x in module.graph.nodes if x.op == "call_function"])

    def fake(shape: torch.Size, dtype: torch.dtype, is_channels_last: bool) -> torch.Tensor:
        with mode:
            return empty_tensor(shape, dtype, is_channels_last)

    # A fake tensor is slow to make, so those that only describe a node are shared.
    shared_fake = functools.cache(fake)
    values = {
        node: value
        for node in module.graph.nodes
        if (value := _stored_value(node, written)) is not None
    }
    graph = Graph()
    copies: dict[Node, Node] = {}
    stored: dict[str, Any] = {}

    # Buffers come first. An attribute gets one, however many nodes read it.
    buffers: dict[Any, Node] = {}
    for node, value in values.items():
        if not isinstance(value, torch.Tensor):
            stored[str(node.target)] = value
            for inner in nodes_in(value) if isinstance(value, GraphModule) else ():
                if inner.target in nodes.QUANTIZERS + nodes.DEQUANTIZERS:
                    _describe_conversion(inner, fake)
        elif any(user not in values for user in node.users):
            key = node.target if node.op == "get_attr" else node
            if key not in buffers:
                name = str(key) if state.is_shared(key) else f"b_{node.name}"
                buffers[key] = new = graph.placeholder(name)
                make = fake if key in written else shared_fake
                new.meta["val"] = make(value.shape, value.dtype, False)
                stored[new.name] = value.detach().contiguous()
            copies[node] = buffers[key]

    for node in inputs:
        copies[node] = new = graph.placeholder(node.name)
        new.target = new.name
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor):
            is_nhwc = nodes.is_channels_last(value) or (channels_last and value.dim() == 4)
            value = fake(value.shape, value.dtype, is_nhwc)
        new.meta["val"] = value

    for node in module.graph.nodes:
        if node.op in ("placeholder", "output") or isinstance(values.get(node), torch.Tensor):
            continue
        copies[node] = new = graph.node_copy(node, copies.__getitem__)
        if node.target in nodes.QUANTIZERS + nodes.DEQUANTIZERS:
            is_static = all(type(size) is int for size in new.all_input_nodes[0].meta["val"].shape)
            _describe_conversion(new, shared_fake if is_static else fake)

    results = (*nodes.results_of(module.graph), *extra_outputs)
    graph.output(torch.fx.map_arg(results, copies.__getitem__))
    make_loops(graph, stored, unroll=not keep_loops)
    return assemble_program(graph, stored, range_constraints)
