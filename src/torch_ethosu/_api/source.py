"""The caller's float model: exported once, copied, and called with flat inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule
from torch.fx.graph import CodeGen
from torch_ethosu._support.compat import tree_leaves, tree_map_only

from torch_ethosu._support.sqnr import sqnr_db, tensors_in
from torch_ethosu.quantizer import calibrate
from torch_ethosu._support import compat
from torch_ethosu._api.samples import Signature
from torch_ethosu.passes.fx.nodes import QUANTIZE


def _on_cpu(tensors: Iterable[Any]) -> bool:
    return all(x.device.type == "cpu" for x in tensors if isinstance(x, torch.Tensor))


def as_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns ``(args, kwargs)`` for one tensor, a tuple of arguments or a dict of keywords."""
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}
    return args, kwargs


def export(model: torch.nn.Module, example_inputs: Any) -> ExportedProgram:
    """Exports a module for its example inputs, on the CPU."""
    if not isinstance(model, torch.nn.Module):
        kind = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"the model must be a torch.nn.Module or an ExportedProgram, not {kind}")
    if example_inputs is None:
        raise ValueError("a module needs example_inputs, which fix its shapes and types")
    if not _on_cpu([*model.parameters(), *model.buffers()]):
        model = copy.deepcopy(model).cpu()
    # Copies, as export takes one tensor that is given twice for one input.
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().cpu().clone(), as_call(example_inputs)
    )
    with torch.no_grad():
        return torch.export.export(model, args, kwargs)


class Source:
    """The exported model, with its own copy of the weights: the caller may go on training."""

    def __init__(self, model: torch.nn.Module | ExportedProgram, example_inputs: Any) -> None:
        exported = model if isinstance(model, ExportedProgram) else export(model, example_inputs)
        if not _on_cpu(node.meta.get("val") for node in exported.graph.nodes):
            exported = move_to_device_pass(copy.deepcopy(exported), "cpu")
        self.exported = exported
        self.signature = Signature.of(exported)
        self.example = tree_leaves(exported.example_inputs) if exported.example_inputs else None
        if model is exported and example_inputs is not None:
            self.example = self.signature.flatten(*as_call(example_inputs))
        stored = {**exported.constants, **exported.state_dict}
        tensors = {name: x for name, x in stored.items() if isinstance(x, torch.Tensor)}
        copies = {id(x): x.detach().clone() for x in tensors.values()}
        self._tensors = {name: copies[id(x)] for name, x in tensors.items()}

    @property
    def is_quantized(self) -> bool:
        return bool(self.exported.graph.find_nodes(op="call_function", target=QUANTIZE))

    def module(self) -> GraphModule:
        """Returns a new module in the initial state, which takes and returns flat sequences."""
        module = self.exported.module(check_guards=False)
        for name, tensor in self._tensors.items():
            path, _, field = name.rpartition(".")
            try:
                owner = module.get_submodule(path)
                old = getattr(owner, field)
            except AttributeError:
                continue  # export left it out
            is_parameter = isinstance(old, torch.nn.Parameter)
            setattr(
                owner, field, torch.nn.Parameter(tensor, False) if is_parameter else tensor.clone()
            )
        compat.drop_input_checks(module)
        module.graph.set_codegen(CodeGen())
        module.recompile()
        return module

    def reference(self) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
        """Returns the float model in its initial state, as a function from a sample to outputs.

        As in the program, any inputs that it writes come first.
        """
        module = self.module()

        @torch.no_grad()
        def call(sample: Sequence[Any]) -> list[torch.Tensor]:
            arguments = copy.deepcopy(sample)
            versions = {x: compat.version_of(x) for x in arguments if isinstance(x, torch.Tensor)}
            results = module(*arguments)
            return tensors_in(([x for x, v in versions.items() if compat.version_of(x) != v], results))

        return call

    def keeps_state(self, sample: Sequence[Any]) -> bool:
        """Returns whether a call on this sample writes one of the model's buffers."""
        module = self.module()
        versions = {buffer: compat.version_of(buffer) for buffer in module.buffers()}
        with torch.no_grad():
            module(*copy.deepcopy(sample))
        return any(compat.version_of(buffer) != version for buffer, version in versions.items())
