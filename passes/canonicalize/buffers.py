"""Makes each piece of a model's state one buffer, with storage of its own."""

from __future__ import annotations

from collections import defaultdict

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.nn import Parameter

from torch_ethosu._support.compat import storage_id
from torch_ethosu.passes.canonicalize.aliases import Aliases, memory_order
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.edit import add_call, meta_of
from torch_ethosu.passes.fx.nodes import (
    aten,
    attribute,
    example,
    mark_as_conversion,
    origin_of,
    owner_of,
)


def merge_attribute_reads(editor: Editor) -> None:
    """Makes all reads of an attribute one node, as they are one tensor."""
    first: dict[object, Node] = {}
    for node in editor.graph.find_nodes(op="get_attr"):
        if first.setdefault(node.target, node) is not node:
            editor.replace(node, first[node.target])
        elif "val" not in node.meta and isinstance(attribute(node), Tensor):
            node.meta["val"] = editor.fake(attribute(node))


def find_assignments(editor: Editor) -> list[Node]:
    """Returns the writes that stand for ``self.buffer = new``, or raises if one changes a shape."""
    assignments = list(filter(state.is_assignment, editor.graph.nodes))
    for node in assignments:
        old, new = example(state.destination_of(node)), example(state.value_of(node))
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise ValueError(
                f"buffer '{state.destination_of(node).target}' is {old.dtype} {list(old.shape)}, "
                f"and is assigned {new.dtype} {list(new.shape)} from {origin_of(node)}: state "
                "must keep its shape and type, so allocate it whole and write a part of it"
            )
    return assignments


def keep_values_before_assignment(
    editor: Editor, aliases: Aliases, assignments: list[Node]
) -> bool:
    """Clones what still refers to a buffer's old tensor after ``self.buffer = new``.

    Export turns the assignment into a write at the end, which would change that tensor too.
    Returns whether the graph has changed.

    Before:  old = self.last; self.last.copy_(x); return old
    After:   old = self.last.clone(); self.last.copy_(x); return old
    """
    assigned = set(map(state.destination_of, assignments))
    changed = False
    for reader in [*assignments, editor.graph.output_node()]:
        operands = [state.value_of(reader)] if reader in assignments else reader.all_input_nodes
        for x in operands:
            if aliases.base_of(x) in assigned and not state.writes_to(reader, x):
                with editor.graph.inserting_before(assignments[0]):
                    clone = editor.call(assignments[0], aten.clone.default, x)
                reader.replace_input_with(x, clone)
                changed = True
    return changed


def repair_assignments(module: GraphModule) -> None:
    """Makes an exported module's graph agree with eager mode on assignments to buffers."""
    editor = Editor(module, is_qat=False)
    if assignments := find_assignments(editor):
        keep_values_before_assignment(editor, Aliases(editor), assignments)


def merge_shared_storage(editor: Editor, written: set[Node]) -> bool:
    """Rewrites attributes that share written storage as views of one. Returns whether any do.

    Before:  self.head.copy_(x); f(self.whole)
    After:   self.whole.as_strided(...).copy_(x); f(self.whole)
    """
    groups: dict[int, list[Node]] = defaultdict(list)
    for node in editor.graph.find_nodes(op="get_attr"):
        if node.users and isinstance(attribute(node), Tensor) and attribute(node).numel():
            groups[storage_id(attribute(node))].append(node)
    shared = [group for group in groups.values() if len(group) > 1 and written.intersection(group)]
    for group in shared:
        if len({attribute(node).dtype for node in group}) > 1:
            names = " and ".join(f"'{node.target}'" for node in group)
            raise NotImplementedError(
                f"{names} share storage that the model writes, but differ in type: "
                "give each its own storage with .clone()"
            )
        owner = max(group, key=lambda node: attribute(node).numel())
        largest = attribute(owner).detach()
        size = largest.untyped_storage().nbytes() // largest.element_size()
        if largest.numel() != size or memory_order(largest) is None:
            with editor.graph.inserting_before(group[0]):
                owner = editor.attach(largest.as_strided((size,), (1,), 0))
        elif owner is not group[0]:
            group[0].prepend(owner)
        for node in group:
            if node is not owner:
                part, reader = attribute(node), min(node.users)
                layout = (part.shape, part.stride(), part.storage_offset())
                with editor.graph.inserting_before(reader):
                    view = editor.call(reader, aten.as_strided.default, owner, *layout)
                editor.replace(node, view)
    return bool(shared)


def copy_stored_values(editor: Editor) -> None:
    """Protects the writes of a value that is not computed from torchao and from ExecuTorch.

    Before:  self.flag.copy_(constant)
    After:   self.flag.copy_(copy(self.flag, constant.clone()))

    ``convert_pt2e`` runs every call whose operands are constant, and so would overwrite the initial
    value. It takes nothing that is computed from a written buffer for a constant.
    """
    constant = [
        w for w in state.final_writes(editor.graph) if state.value_of(w) in editor.constants
    ]
    state.copy_stored_values(editor.graph)
    for write in constant:
        with editor.graph.inserting_before(write):
            value = add_call(editor.graph, aten.copy.default, write.args, meta=meta_of(write))
        mark_as_conversion(value)
        write.update_arg(1, value)


def register_as_buffer(editor: Editor, node: Node) -> None:
    """Makes a written parameter or plain attribute a buffer, the only state that a program has."""
    (owner, name), tensor = owner_of(editor.module, node.target), attribute(node)
    if name in dict(owner.named_buffers(recurse=False, remove_duplicate=False)):
        return
    if editor.is_qat and isinstance(tensor, Parameter) and tensor.requires_grad:
        raise NotImplementedError(
            f"the model writes its parameter '{node.target}' in place, so QAT cannot train it: "
            "make it a buffer if it is state, or remove max_norm if it is an embedding's weight"
        )
    delattr(owner, name)
    owner.register_buffer(name, tensor.detach().clone())
