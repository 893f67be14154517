"""Recognises state: the buffers and inputs that a model writes in place.

After canonicalization, the only write in a graph is one ``aten.copy_(destination, value)`` for
each tensor that the model changes. No other module looks for that operator.

State that several methods share is recognised by its name, as a method may only read it, and as
only a buffer's name lasts through all of ExecuTorch's passes.
"""

from __future__ import annotations

import re

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from torch_ethosu.passes.fx.edit import add_call, meta_of
from torch_ethosu.passes.fx.nodes import aten, attribute, mark_as_conversion

WRITE = aten.copy_.default
_IN_PLACE = "torch_ethosu_in_place"  # a key of ``node.meta["custom"]``
_SHARED_PREFIX = "ethosu_shared_"
#: A key of ``node.meta["custom"]``, which export keeps.
_CONSTANT_BUFFERS = "torch_ethosu_constant_buffers"


def shared_name(index: int, path: str) -> str:
    """Returns the name for the state at a dotted path, in each method that shares it."""
    return f"{_SHARED_PREFIX}{index}_{re.sub('[^0-9a-z]', '_', path.lower())}_state"


def is_shared(name: object) -> bool:
    """Returns whether an attribute or a program's buffer is state that several methods share."""
    return isinstance(name, str) and name.startswith(_SHARED_PREFIX)


def shared_reads(graph: Graph) -> list[Node]:
    """Returns the nodes of a module's graph that read the attributes of shared state."""
    return [node for node in graph.find_nodes(op="get_attr") if is_shared(node.target)]


def is_write(node: Node) -> bool:
    """Returns whether the node copies a value into a tensor."""
    return node.target is WRITE


def is_assignment(node: Node) -> bool:
    """Returns whether export added this write, as it does at the end for ``self.buffer = new``."""
    # Only its name tells it from a call of ``copy_`` in the model.
    return is_write(node) and node.name.startswith("copy__default") and not node.users


def mark_as_in_place(node: Node) -> None:
    """Marks a call with which the CPU updates quantized state. It is no fallback."""
    mark_as_conversion(node)
    node.meta["custom"][_IN_PLACE] = True


def is_in_place(node: Node) -> bool:
    """Returns whether the node was given to ``mark_as_in_place``."""
    return _IN_PLACE in node.meta.get("custom", {})


def writes_to(node: Node, tensor: Node) -> bool:
    """Returns whether the node is a write, and this tensor is its destination."""
    return is_write(node) and node.args[0] is tensor


def writes(graph: Graph) -> list[Node]:
    """Returns the graph's writes, in order."""
    return graph.find_nodes(op="call_function", target=WRITE)


def final_writes(graph: Graph) -> list[Node]:
    """Returns the writes whose result nothing in the graph reads."""
    return [write for write in writes(graph) if not write.users]


def destination_of(write: Node) -> Node:
    """Returns the tensor that a write changes."""
    return write.all_input_nodes[0]


def value_of(write: Node) -> Node:
    """Returns the tensor that a write stores."""
    return write.all_input_nodes[-1]


def constant_stored_by(write: Node) -> Tensor | None:
    """Returns the constant with which a write fills a buffer of shared state, if it does."""
    value = value_of(write)
    while value.target in (aten.clone.default, aten.copy.default):
        value = value.all_input_nodes[-1]
    return attribute(value) if value.op == "get_attr" and not is_shared(value.target) else None


def writes_of_stored_values(graph: Graph) -> list[Node]:
    """Returns the final writes whose value is a constant, an input or a buffer, as it is."""
    found = []
    for write in final_writes(graph):
        value = value_of(write)
        while value.target in (aten.detach.default, aten.alias.default, aten.copy.default):
            value = value.all_input_nodes[-1]
        if value.op in ("placeholder", "get_attr") and value is not destination_of(write):
            found.append(write)
    return found


def copy_stored_values(graph: Graph) -> None:
    """Rewrites ``a.copy_(b)`` to ``a.copy_(b.clone())`` where ``b`` is stored and not computed.

    ExecuTorch takes such a value for the result of an in-place operator, and leaves the write out.
    """
    for write in writes_of_stored_values(graph):
        # Before every write, since one of them may change b.
        first = max(value_of(write).next, final_writes(graph)[0])
        with graph.inserting_before(first):
            clone = add_call(graph, aten.clone.default, (value_of(write),), meta=meta_of(write))
        mark_as_conversion(clone)
        write.update_arg(1, clone)


def written_attributes(module: GraphModule) -> set[str]:
    """Returns the names of the attributes that a module's graph, or another method, writes."""
    destinations = [*map(destination_of, writes(module.graph)), *shared_reads(module.graph)]
    return {str(node.target) for node in destinations if node.op == "get_attr"}


def buffers_read(module: GraphModule) -> set[str]:
    """Returns the names of the buffers that a module's graph uses."""
    used = {str(node.target) for node in module.graph.find_nodes(op="get_attr") if node.users}
    return used & {name for name, _ in module.named_buffers(remove_duplicate=False)}


def record_constant_buffers(module: GraphModule, read: set[str]) -> None:
    """Records which of these buffers a canonical graph has taken for constants.

    They may have been folded away by now, which is wrong if another method writes them.
    """
    results = [x for x in module.graph.output_node().all_input_nodes if x.op == "call_function"]
    results += map(value_of, writes(module.graph))
    if names := sorted(read - written_attributes(module)):
        for node in results[:1]:
            node.meta["custom"] = {**node.meta.get("custom", {}), _CONSTANT_BUFFERS: names}


def constant_buffers(program: ExportedProgram) -> set[str]:
    """Returns what ``record_constant_buffers`` recorded in the module behind a program."""
    recorded = (node.meta.get("custom", {}) for node in program.graph.nodes)
    return {name for each in recorded for name in each.get(_CONSTANT_BUFFERS, ())}


def written_inputs(module: GraphModule) -> list[int]:
    """Returns the positions of the inputs that a module's graph writes.

    An ExecuTorch program gives their new values as its first outputs.
    """
    written = set(map(destination_of, writes(module.graph)))
    return [i for i, x in enumerate(module.graph.find_nodes(op="placeholder")) if x in written]


def written_buffers(program: ExportedProgram) -> set[str]:
    """Returns the names of the buffers that a program, or another method, writes.

    The program may be functionalized or not.
    """
    signature = program.graph_signature
    destinations = map(destination_of, writes(program.graph))
    in_place = {signature.inputs_to_buffers.get(node.name) for node in destinations}
    in_place.update(filter(is_shared, signature.buffers))
    return set(signature.buffers_to_mutate.values()) | {name for name in in_place if name}
