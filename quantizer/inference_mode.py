"""Replaces inference tensors, which can be neither written, trained nor exported afterwards."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from torch_ethosu._support.compat import tree_map_only
from torch_ethosu.passes.canonicalize.editor import Editor


@torch.inference_mode(False)
def replace_inference_tensors(module: torch.nn.Module) -> None:
    """Gives a module ordinary copies of the tensors that were made under ``inference_mode``."""
    found = [
        (owner, name, tensor)
        for owner in module.modules()
        for name, tensor in (
            *owner.named_parameters(recurse=False, remove_duplicate=False),
            *owner.named_buffers(recurse=False, remove_duplicate=False),
            *vars(owner).items(),
        )
        if isinstance(tensor, Tensor) and tensor.is_inference()
    ]
    # One copy of all keeps their shared storage.
    copies = copy.deepcopy({id(tensor): tensor.detach() for *_, tensor in found})
    for owner, name, tensor in found:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter and not isinstance(copies[id(tensor)], torch.nn.Parameter):
            copies[id(tensor)] = torch.nn.Parameter(copies[id(tensor)], tensor.requires_grad)
        setattr(owner, name, copies[id(tensor)])


@torch.inference_mode(False)
def replace_inference_examples(editor: Editor) -> None:
    """Does the same for the example values of a graph that was exported under that mode."""

    def ordinary(x: Tensor) -> Tensor:
        return editor.fake(x) if x.is_inference() and not x.storage_offset() else x

    for node in editor.graph.nodes:
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(Tensor, ordinary, node.meta["val"])
