"""Moves an exported program to the CPU. ExecuTorch reads its tensors' memory directly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate

from torch_ethosu._support import compat
from torch_ethosu._support.compat import FakeTensor, tree_leaves, tree_map_only
from torch_ethosu.passes.fx.programs import editable
from torch_ethosu.passes.fx.training import nodes_in

_CPU = torch.device("cpu")


def _is_elsewhere(item: Any) -> bool:
    device = item.device if isinstance(item, Tensor) else item
    return isinstance(device, torch.device) and device != _CPU


def names_another_device(node: Node) -> bool:
    """Returns whether a call has a device argument that is not the CPU."""
    return any(map(_is_elsewhere, tree_leaves((node.args, node.kwargs))))


def is_on_cpu(program: ExportedProgram) -> bool:
    """Returns whether all of a program's tensors, example values and device arguments are."""
    nodes = nodes_in(program.graph_module)
    values = [[node.meta.get("val") for node in nodes], program.state_dict, program.constants]
    return not any(map(_is_elsewhere, tree_leaves(values))) and not any(
        map(names_another_device, nodes)
    )


def _to_cpu(item: Any) -> Any:
    if not isinstance(item, Tensor) or not _is_elsewhere(item):
        return item
    if isinstance(item, FakeTensor):  # .cpu() would need a build of PyTorch for its device
        with item.fake_mode:
            moved = torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device=_CPU)
    else:
        moved = item.detach().cpu()
    is_parameter = isinstance(item, torch.nn.Parameter)
    return torch.nn.Parameter(moved, item.requires_grad) if is_parameter else moved


class _CpuTensors(dict[str, Any]):
    """A table of tensors that moves each new entry to the CPU.

    After a partitioner has run, ExecuTorch stores the caller's weights in the program's table.
    """

    def __setitem__(self, name: str, item: Any) -> None:
        super().__setitem__(name, _to_cpu(item))


def on_cpu(program: ExportedProgram) -> ExportedProgram:
    """Returns the program if it is on the CPU, and otherwise a copy that is."""
    if is_on_cpu(program):
        return program
    program = editable(program)
    for node in nodes_in(program.graph_module):
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(Tensor, _to_cpu, node.meta["val"])
        if names_another_device(node):
            node.args, node.kwargs = map_aggregate(
                (node.args, node.kwargs), lambda x: _CPU if _is_elsewhere(x) else x
            )
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()
    compat.drop_example_inputs(program)
    return compat.updated_program(
        program,
        program.graph_module,
        program.graph_signature,
        state_dict=_CpuTensors({name: _to_cpu(x) for name, x in program.state_dict.items()}),
        constants={name: _to_cpu(x) for name, x in program.constants.items()},
    )
