"""Exports the caller's module, on the CPU where that is possible, and leaves it as it was."""

from __future__ import annotations

import inspect
import itertools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from torch_ethosu._api.eager import EagerModel, Method
from torch_ethosu._api.export_errors import explained_export_errors
from torch_ethosu._api.held import attributes, copy_of
from torch_ethosu._api.method_lookup import attribute_for, calling, naming_method
from torch_ethosu._api.preserving import clear_caches_of_fake_tensors, preserved
from torch_ethosu._support.compat import tree_leaves, tree_map_only
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu.passes.fx import devices
from torch_ethosu.passes.fx.names import is_python_name

_CPU = torch.device("cpu")
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Export(NamedTuple):
    """The program of one method, and the names of the method's parameters."""

    program: ExportedProgram
    parameters: Sequence[str]


class _Example(NamedTuple):
    """The attribute of the model that a method calls, and the ``(args, kwargs)`` of one call."""

    attribute: str | None
    call: tuple[tuple[Any, ...], dict[str, Any]]


#: These have an entry for each method's name, or one for None if the model is only called.
_Examples = Mapping[str | None, _Example]
_Exports = dict[str | None, Export]


class _DataAsDetach(TorchFunctionMode):
    """Reads ``x.data`` as ``x.detach()``, which is the same view, and which export can trace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func == _GET_DATA:
            return args[0].detach()
        return func(*args, **(kwargs or {}))


def as_call(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns ``(args, kwargs)`` for one tensor, a tuple of arguments or a dict of keywords."""
    if isinstance(inputs, Mapping):
        args, kwargs = (), dict(inputs)
    else:
        args, kwargs = tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), {}
    return args, kwargs


def _parameters_of(model: torch.nn.Module) -> list[str]:
    """Returns the names of the parameters of ``forward``, in order."""
    try:
        parameters = inspect.signature(model.forward).parameters.values()
    except ValueError:  # a builtin
        return []
    return [
        each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def _in_declared_order(model: torch.nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns keyword arguments in the order of ``forward``, as export keeps the order given."""
    ordered = {name: kwargs[name] for name in _parameters_of(model) if name in kwargs} | kwargs
    if list(ordered) != list(kwargs):
        warnings.warn(
            f"the program takes its inputs in the order of forward, ({', '.join(ordered)}), and "
            f"not in that of the example's keys, ({', '.join(kwargs)})",
            stacklevel=2,
        )
    return ordered


def stored_in(exported: ExportedProgram) -> dict[str, Tensor]:
    stored = {**exported.constants, **exported.state_dict}
    return {name: x for name, x in stored.items() if isinstance(x, Tensor)}


def _example(model: torch.nn.Module, name: str | None, inputs: Any) -> _Example:
    attribute = attribute_for(model, name) if name else None
    with naming_method(name, attribute):
        if inputs is None:
            raise ValueError("a module needs example_inputs, which fix its shapes and types")
        args, kwargs = as_call(inputs)
        for key in itertools.filterfalse(is_python_name, kwargs):
            raise ValueError(f"the input {key!r} needs a name that a Python variable could have")
        return _Example(attribute, (args, _in_declared_order(calling(model, attribute), kwargs)))


def _moved(examples: _Examples, device: torch.device) -> _Examples:
    return {
        name: _Example(attribute, tree_map_only(Tensor, lambda x: x.to(device), call))
        for name, (attribute, call) in examples.items()
    }


def _copy_on_cpu(model: torch.nn.Module) -> torch.nn.Module:
    module, move = copy_of(model), devices.Mover(_CPU)
    callers = {id(holder) for _, holder, _, _ in attributes(model)}  # what cannot be copied
    # ``Module.cpu`` leaves out plain attributes, such as a table or a remembered device.
    for _, holder, key, item in list(attributes(module)):
        is_ours = isinstance(holder, dict | list) and id(holder) not in callers
        if is_ours and isinstance(item, Tensor | torch.device):
            holder[key] = move(item)
    return module.cpu()


def _export(model: torch.nn.Module, examples: _Examples) -> _Exports:
    exports: _Exports = {}
    for name, (attribute, call) in examples.items():
        if exports:  # or one export would read the fake tensors of another
            clear_caches_of_fake_tensors()
        view = calling(model, attribute)
        # Copies, as export takes one tensor that is given twice for one input.
        args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), call)
        with TORCH_STATE, torch.no_grad(), preserved(model), warnings.catch_warnings():
            # Whether such a write matters is checked, by running the module.
            warnings.filterwarnings("ignore", "The tensor attribute.* assigned during export")
            with naming_method(name, attribute), explained_export_errors(), _DataAsDetach():
                program = torch.export.export(view, args, kwargs)
        exports[name] = Export(program, _parameters_of(view))
    return exports


def _eager(
    model: torch.nn.Module, examples: _Examples, exports: _Exports, is_on_cpu: bool
) -> EagerModel:
    methods = {}
    for name, (attribute, call) in examples.items():
        places = [x.device if isinstance(x, Tensor) else None for x in tree_leaves(call)]
        methods[name] = Method(attribute, exports[name].program.call_spec.in_spec, places)
    tensors = [x for each in exports.values() for x in stored_in(each.program).values()]
    return EagerModel(model, tensors, methods, is_on_cpu)


def _export_on_cpu(
    model: torch.nn.Module, examples: _Examples, is_moved: bool
) -> tuple[_Exports, EagerModel] | None:
    """Exports a model that is on the CPU. Returns None if its code needs another device."""
    examples = _moved(examples, _CPU)
    try:
        exports = _export(model, examples)
    except ValueError as error:
        if is_moved and re.search("device|cuda", str(error), re.IGNORECASE):
            return None
        raise
    if not all(devices.is_on_cpu(each.program) for each in exports.values()):
        return None
    return exports, _eager(model, examples, exports, is_on_cpu=True)


def _export_on_device(
    model: torch.nn.Module, placements: Sequence[_Examples]
) -> tuple[_Exports, EagerModel]:
    """Exports a model where it is, with the first of the examples' placements that it accepts."""
    try:
        exports = _export(model, placements[0])
    except ValueError:
        if len(placements) == 1:
            raise
        return _export_on_device(model, placements[1:])
    move = devices.Mover(_CPU)  # one for all methods, which share their state
    moved = {
        name: Export(devices.on_cpu(program, keep_graph=True, move=move), parameters)
        for name, (program, parameters) in exports.items()
    }
    return moved, _eager(model, placements[0], exports, is_on_cpu=False)


def export_methods(model: Any, inputs: Mapping[Any, Any]) -> tuple[_Exports, EagerModel]:
    """Exports each method for its example inputs, and returns the module to check them against.

    Of a model on a GPU it exports a copy on the CPU, unless the code names the GPU. Export's graph
    for a GPU can rely on the strides of that device's kernels, and its results are rounded more.
    """
    if not isinstance(model, torch.nn.Module):
        kind = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(f"the model must be a torch.nn.Module or an ExportedProgram, not {kind}")
    stored = dict((*model.named_parameters(), *model.named_buffers()))
    for name, x in stored.items():
        if torch.nn.parameter.is_lazy(x):
            raise ValueError(f"'{name}' of a lazy module has no values yet: call the model once")
    examples = {name: _example(model, name, each) for name, each in inputs.items()}
    if any(x.is_inference() for x in stored.values()):
        model = copy_of(model)
    device = next((x.device for x in stored.values() if not x.is_cpu), None)
    given = {x.device for x in tree_leaves(list(examples.values())) if isinstance(x, Tensor)}
    # An example on the CPU may be meant for a model that moves it, or may only give the shapes.
    placements = [examples, _moved(examples, device)] if device and _CPU in given else [examples]
    is_moved = bool(device or given - {_CPU})
    if not (found := _export_on_cpu(_copy_on_cpu(model) if device else model, examples, is_moved)):
        return _export_on_device(model, placements)
    exports, eager = found
    if is_moved:
        eager.on_device = [_eager(model, each, exports, is_on_cpu=False) for each in placements]
    return found
