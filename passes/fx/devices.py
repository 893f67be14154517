"""Moves graphs between devices: a model to its GPU for torchao, and a program to the CPU."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from torch_ethosu._support import compat
from torch_ethosu._support.compat import FakeTensor, tree_leaves, tree_map_only
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.edit import add_call
from torch_ethosu.passes.fx.programs import editable
from torch_ethosu.passes.fx.training import nodes_in

_CPU, _COPY = torch.device("cpu"), nodes.aten._to_copy.default


def _devices_in(module: GraphModule, *stored: Any) -> set[torch.device]:
    """Returns the devices of a graph's example values and arguments, and of some more tensors."""
    items = [(node.meta.get("val"), node.args, node.kwargs) for node in nodes_in(module)]
    found = (x.device if isinstance(x, Tensor) else x for x in tree_leaves((items, stored)))
    return {x for x in found if isinstance(x, torch.device)}


def is_on_cpu(program: ExportedProgram) -> bool:
    """Returns whether all of a program's tensors, example values and device arguments are."""
    return _devices_in(program.graph_module, program.state_dict, program.constants) <= {_CPU}


def _moved(device: torch.device, item: Any) -> Any:
    """Returns a tensor on the device, and the device in place of another."""
    if isinstance(item, torch.device):
        return device
    if not isinstance(item, Tensor) or item.device == device:
        return item
    if isinstance(item, FakeTensor):  # .to() would need a build of PyTorch for its device
        with item.fake_mode:
            moved = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=device)
    else:
        moved = item.detach().cpu() if device == _CPU else item.detach().to(device)
    is_parameter = isinstance(item, torch.nn.Parameter)
    return torch.nn.Parameter(moved, item.requires_grad) if is_parameter else moved


class Mover:
    """Moves tensors to a device. Tied weights stay one tensor, and views of state stay views."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each entry holds what it was made from, so that the key is not used again.
        self._items: dict[int, tuple[Any, Any]] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def _move(self, x: Any) -> Any:
        is_plain = type(x) is Tensor and x.layout is torch.strided
        if not is_plain or x.is_conj() or x.is_neg() or x.device == self._device:
            return _moved(self._device, x)
        if (key := compat.storage_id(x)) not in self._storages:
            memory = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
            self._storages[key] = memory.to(self._device).untyped_storage()
        moved = torch.empty(0, dtype=x.dtype, device=self._device)
        return moved.set_(self._storages[key], x.storage_offset(), x.shape, x.stride())

    def __call__(self, item: Any) -> Any:
        if id(item) not in self._items:
            self._items[id(item)] = item, self._move(item)
        return self._items[id(item)][1]


def _keep_copying(node: Node) -> None:
    """Makes a transfer still copy when both ends are one device, as its result may be written."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in (nodes.aten.to, nodes.aten.type_as):
        return
    if nodes.example(node).device != nodes.example(node.all_input_nodes[0]).device:
        node.target = nodes.aten.to.other if packet is nodes.aten.type_as else node.target
        names = [each.name for each in compat.schema_of(node.target).arguments]
        if len(node.args) > names.index("copy"):
            node.update_arg(names.index("copy"), True)
        else:
            node.update_kwarg("copy", True)


def _move_nodes(module: GraphModule, device: torch.device) -> None:
    """Moves the example values and the device arguments of a graph and its subgraphs."""
    move = functools.partial(_moved, device)
    for node in nodes_in(module):  # first, while the example values still show the transfers
        _keep_copying(node)
    for node in nodes_in(module):
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(Tensor, move, node.meta["val"])
        if any(isinstance(x, torch.device) for x in tree_leaves((node.args, node.kwargs))):
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), move)
    for each in module.modules():
        if isinstance(each, GraphModule):
            each.recompile()


def _is_written(graph: Graph, example: Tensor) -> bool:
    """Returns whether an in-place call returns this example value, or a view of it."""
    calls = (node for node in graph.nodes if isinstance(node.target, compat.OpOverload))
    results = [node.meta.get("val") for node in calls if compat.schema_of(node.target).is_mutable]
    tensors = (x for x in tree_leaves(results) if isinstance(x, Tensor))
    return compat.storage_id(example) in map(compat.storage_id, tensors)


def move_to_one_device(module: GraphModule) -> None:
    """Moves what a model on a GPU computes on the CPU to that GPU, as torchao takes one device.

    Before:  x * tensor(0.5) + arange(8).to("cuda")
    After:   x * tensor(0.5, device="cuda") + arange(8, device="cuda").to("cuda")

    Inputs stay where the caller has them, and are copied first.
    """
    reads = [node for node in nodes_in(module) if node.op == "get_attr"]
    values = [node.meta.get("val") for node in nodes_in(module)] + list(map(nodes.attribute, reads))
    devices = {x.device for x in tree_leaves(values) if isinstance(x, Tensor)}
    if len(devices) != 2 or _CPU not in devices:
        return
    (device,) = devices - {_CPU}
    inputs = module.graph.find_nodes(op="placeholder")
    on_host = {x: x.meta["val"] for x in inputs if getattr(x.meta.get("val"), "is_cpu", False)}
    for node, example in on_host.items():
        if _is_written(module.graph, example):
            raise NotImplementedError(
                f"the model is on {device}, and writes its input '{node.name}', which is on the "
                f"CPU: export it with that input on {device}, or with the model on the CPU"
            )
    move = Mover(device)
    for node in reads:
        assert node.graph.owning_module is not None
        setattr(*nodes.owner_of(node.graph.owning_module, node.target), move(nodes.attribute(node)))
    _move_nodes(module, device)
    for node, example in on_host.items():
        with module.graph.inserting_after(inputs[-1]):
            copy = add_call(module.graph, _COPY, (node,), {"device": device}, meta={})
        node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
        node.meta["val"] = example


def _is_copy_of_input(node: Node) -> bool:
    """Returns whether a call only takes an input to another device, for other calls to read."""
    if nodes.operator_of(node) is not _COPY or any(x.op == "output" for x in node.users):
        return False
    (source,) = node.all_input_nodes
    before, after = nodes.example(source), nodes.example(node)
    is_alike = (before.dtype, before.stride()) == (after.dtype, after.stride())
    return source.op == "placeholder" and is_alike and before.device != after.device


class _CpuTensors(dict[str, Any]):
    """A table of tensors that moves each new entry to the CPU.

    After a partitioner has run, ExecuTorch stores the caller's weights in the program's table.
    """

    def __setitem__(self, name: str, item: Any) -> None:
        super().__setitem__(name, _moved(_CPU, item))


def on_cpu(
    program: ExportedProgram, keep_graph: bool = False, move: Mover | None = None
) -> ExportedProgram:
    """Returns the program if it is on the CPU, and otherwise a copy that is.

    ExecuTorch reads the memory of its tensors directly. Calls that only took an input to another
    device are removed, except with ``keep_graph``, which is what ExecuTorch asks of ``partition``.
    Programs that are given the same ``move`` go on sharing their tensors.
    """
    if is_on_cpu(program):
        return program
    program = editable(program)
    for node in () if keep_graph else filter(_is_copy_of_input, program.graph.nodes):
        node.replace_all_uses_with(node.all_input_nodes[0])
        program.graph.erase_node(node)
    _move_nodes(program.graph_module, _CPU)
    examples = tree_map_only(Tensor, lambda x: _moved(_CPU, x), program.example_inputs)
    compat.set_example_inputs(program, examples)
    move = move or Mover(_CPU)
    return compat.updated_program(
        program,
        program.graph_module,
        program.graph_signature,
        state_dict=_CpuTensors({name: move(x) for name, x in program.state_dict.items()}),
        constants={name: move(x) for name, x in program.constants.items()},
    )
