"""Several methods of the caller's float model, exported one by one, with the state they share."""

from __future__ import annotations

import copy
import difflib
import functools
import itertools
import operator
import re
import types
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from torch_ethosu._api.calls import calls_in
from torch_ethosu._api.eager import EagerModel, EagerRun
from torch_ethosu._api.export_check import EagerFailure, check_methods
from torch_ethosu._api.samples import Listed, Samples, Signature
from torch_ethosu._api.source import (
    NO_EAGER_RUN,
    Exported,
    export_module,
    on_cpu_module,
    parameters_of,
    stored_in,
)
from torch_ethosu._support.compat import storage_id
from torch_ethosu._support.copies import copies_of
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu.passes.canonicalize.verify import KNOWN_CALLS
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.fx.agreement import FrozenGraph, Resumed
from torch_ethosu.passes.fx.methods import Call, merge

#: The number of real calls of each method on which export and canonicalization are checked.
_CHECKED_CALLS = 3


def _check_names(methods: Any) -> None:
    if not isinstance(methods, Mapping) or not methods:
        raise TypeError("methods must be a dict from each method's name to its example inputs")
    for name in methods:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"the method {name!r} needs a name that a C function could have")


def _attribute_for(model: torch.nn.Module, name: str) -> str | None:
    """Returns the attribute of the model that a method calls, or None for the model itself."""
    if name == "forward":
        return None
    if hasattr(torch.nn.Module, name) and not any(
        name in vars(kind) for kind in type(model).__mro__ if kind is not torch.nn.Module
    ):
        raise ValueError(f"'{name}' is a method of every torch.nn.Module: choose another name")
    if hasattr(model, name):
        if not callable(getattr(model, name)):
            raise TypeError(f"the model's attribute '{name}' cannot be called: choose another name")
        return name
    own = [x for x in dir(type(model)) if callable(getattr(type(model), x, None))]
    own = [x for x in own if not hasattr(torch.nn.Module, x)] + [*dict(model.named_children())]
    similar = difflib.get_close_matches(name, own, 1, 0.75)
    if similar and not isinstance(getattr(model, similar[0]), torch.nn.Module):
        raise ValueError(
            f"the model has no method '{name}', which would call forward, but has '{similar[0]}'. "
            f"If either is meant, say so in its class: {name} = {similar[0]}, or {name} = forward"
        )
    return None


def _named_forward(method: Any) -> Any:
    """Returns a copy of a bound method that tracebacks call ``forward``.

    Export records source lines only in functions of that name.
    """
    if not isinstance(old := getattr(method, "__func__", None), types.FunctionType):
        return method
    if hasattr(old, "__wrapped__"):  # the lines would be a decorator's
        return method
    code = old.__code__.replace(co_name="forward")
    new = types.FunctionType(code, old.__globals__, "forward", old.__defaults__, old.__closure__)
    new.__kwdefaults__ = old.__kwdefaults__
    return types.MethodType(new, method.__self__)


def _calling(model: torch.nn.Module, attribute: str | None) -> torch.nn.Module:
    """Returns a module with the model's own attributes, whose ``forward`` is one of its methods.

    A wrapper around the model would add a prefix to the name of every module and buffer.
    """
    if attribute is None:
        return model
    function = _named_forward(getattr(model, attribute))

    @functools.wraps(function.forward if isinstance(function, torch.nn.Module) else function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    class Method(torch.nn.Module):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:  # the model's hooks are for forward
            return call(*args, **kwargs)

    Method.forward = property(lambda _: call)  # type: ignore[assignment]
    view = object.__new__(Method)
    object.__setattr__(view, "__dict__", vars(model))
    return view


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Returns a key that is equal for two tensors with the same elements in the same memory."""
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


class MethodSources:
    """The exported methods of one model. They have one copy of the weights between them.

    Attributes:
        methods: each method's program, signature and example.
        caveats: what the report should say.
    """

    def __init__(self, model: Any, methods: Mapping[str, Any] | None) -> None:
        """Takes a module and each method's example inputs, or a dict of exported programs."""
        self.caveats: list[str] = []
        self.methods: dict[str, Exported] = {}
        self._eager: EagerModel | None = None
        self._attributes: dict[str, str | None] = {}
        self._known_calls: dict[str, list[Resumed]] = {}
        if methods is None:
            _check_names(model)
            for name, program in model.items():
                if not isinstance(program, ExportedProgram) or program.example_inputs is None:
                    raise TypeError(f"method '{name}' must be an ExportedProgram with its example")
                self.methods[name] = Exported(program)
        else:
            self._export(model, methods)
        stored = {
            (name, path): tensor
            for name, method in self.methods.items()
            for path, tensor in stored_in(method.exported).items()
        }
        self._tensors = copies_of(stored)
        #: The initial value of each buffer that any method writes, by its shared name.
        self._state: dict[str, Tensor] = {}
        #: For each method, the shared name of each of its attributes that is such a buffer.
        self._shared_names: dict[str, dict[str, str]] = {name: {} for name in self.methods}
        self._modules = {name: self._new_module(name) for name in self.methods}
        self._find_state(by_path=methods is None)

    def _export(self, model: Any, methods: Mapping[str, Any]) -> None:
        _check_names(methods)
        if isinstance(model, ExportedProgram | Mapping):
            raise TypeError(
                "methods needs a torch.nn.Module. Give exported methods as the model, in a dict"
            )
        module, tensors = on_cpu_module(model), list[Tensor]()
        self._attributes = {name: _attribute_for(module, name) for name in methods}
        for name, example in methods.items():
            view = _calling(module, self._attributes[name])
            try:
                program = export_module(view, example)
                self.methods[name] = Exported(program, parameters_of(view))
            except Exception as error:
                called = self._attributes[name] or "forward"
                if error.args and isinstance(cause := error.args[0], str):
                    error.args = (
                        f"method '{name}' (the model's {called}): {cause}",
                        *error.args[1:],
                    )
                raise
            tensors += stored_in(program).values()
        self._eager = EagerModel(module, tensors, None)

    def _new_module(self, name: str) -> GraphModule:
        tensors = {path: x for (method, path), x in self._tensors.items() if method == name}
        return self.methods[name].module_with(tensors)

    def _find_state(self, by_path: bool) -> None:
        """Finds the buffers that any method writes, and gives each one name in all of them."""
        reads = {
            (name, str(node.target)): tensor
            for name, module in self._modules.items()
            for node in module.graph.find_nodes(op="get_attr")
            if node.users and (tensor := self._tensors.get((name, str(node.target)))) is not None
        }
        # Programs that were loaded from files have no tensor in common, but the same paths.
        keys = {place: place[1] if by_path else _identity(x) for place, x in reads.items()}
        names: dict[Any, str] = {}
        for name, module in self._modules.items():
            for path in FrozenGraph(module).written_by(self.methods[name].example or ()):
                if (name, path) in keys and keys[name, path] not in names:
                    names[keys[name, path]] = shared = state.shared_name(len(names), path)
                    self._state[shared] = reads[name, path].contiguous()
        storages = {storage_id(reads[x]): x for x, key in keys.items() if key in names}
        for (name, path), tensor in reads.items():
            other = storages.get(storage_id(tensor))
            if other and tensor.numel() and _identity(reads[other]) != _identity(tensor):
                raise NotImplementedError(
                    f"'{path}' and '{other[1]}' share storage that a method writes: with several "
                    "methods, keep one buffer and take views of it inside them"
                )
            if (shared := names.get(keys[name, path], "")) in self._state:
                first = self._state[shared]
                if (first.shape, first.dtype) != (tensor.shape, tensor.dtype):
                    raise ValueError(
                        f"the buffer '{path}' is {tensor.dtype} {list(tensor.shape)} in method "
                        f"'{name}', and {first.dtype} {list(first.shape)} in another"
                    )
                self._shared_names[name][path] = shared
        for name, module in self._modules.items():
            self._share_state(name, module, self._state)

    def _share_state(self, name: str, module: GraphModule, buffers: Mapping[str, Tensor]) -> None:
        """Makes a method's module read and write these buffers, under their shared names."""
        for node in module.graph.find_nodes(op="get_attr"):
            if shared := self._shared_names[name].get(str(node.target)):
                module.register_buffer(shared, buffers[shared])
                node.target = shared
        module.recompile()

    @property
    def signatures(self) -> dict[str, Signature]:
        return {name: method.signature for name, method in self.methods.items()}

    @property
    def example_calls(self) -> Samples:
        return Listed(Call(name, each.example or ()) for name, each in self.methods.items())

    @property
    def is_quantized(self) -> bool:
        return any(each.is_quantized for each in self.methods.values())

    def keeps_state(self, _: Sequence[Any]) -> bool:
        return bool(self._state)

    def count(self, data: Any) -> int | None:
        """Estimates the number of calls in the data."""
        return operator.length_hint(data) or None

    def samples(self, data: Any) -> Iterator[Call]:
        return calls_in(data, self.signatures)

    def checked(self, calls: Iterable[Call]) -> Iterator[Call]:
        """Checks the graphs against the module on each method's first calls, and returns them all.

        Raises:
            ValueError: the two differ, or a method is never called.
        """
        rest, first, counts, chosen = iter(calls), list[Call](), Counter[str](), list[Call]()
        for call in rest:
            first.append(call)
            counts[call.method] += 1
            if counts[call.method] <= _CHECKED_CALLS:
                chosen.append(call)
            if len(counts) == len(self.methods) and counts[call.method] >= _CHECKED_CALLS:
                break
        if first and (missing := [name for name in self.methods if name not in counts]):
            raise ValueError(
                f"the calibration data never calls {missing}: each method needs a call"
            )
        graphs = {name: FrozenGraph(module) for name, module in self._modules.items()}
        if self._eager and chosen:
            try:
                check_methods(self._eager, self._call_eagerly, graphs, self._state, chosen)
            except EagerFailure as error:
                self._eager = None
                self.caveats.append(f"{NO_EAGER_RUN}: {error}")
        buffers = self._state
        for call in chosen:
            resumed = Resumed(call, buffers)
            try:
                buffers = resumed.state_after(*graphs[call.method].run([resumed]))
            except Exception:  # Calibration raises it again, if a real call is the cause.
                break
            self._known_calls.setdefault(call.method, []).append(resumed)
        return itertools.chain(first, rest)

    def modules(self) -> dict[str, GraphModule]:
        """Hands over each method's module, in the initial state. It can be called once."""
        modules, self._modules = self._modules, {}
        for name, module in modules.items():
            self._share_state(name, module, copy.deepcopy(self._state))
            if calls := self._known_calls.pop(name, None):
                module.meta[KNOWN_CALLS] = calls, None
        return modules

    def module(self) -> GraphModule:
        """Returns the modules of ``modules`` as one merged module."""
        return merge(self.modules())[0]

    def _call_eagerly(self, run: EagerRun, name: str, *arguments: Any) -> Any:
        structure = self.methods[name].exported.call_spec.in_spec
        return run.call(self._attributes[name], structure, arguments)

    def reference(self) -> Callable[[Any], list[Tensor]]:
        """Returns the caller's module in its initial state, as a function of a call."""
        eager, buffers = self._eager and EagerRun(self._eager), copy.deepcopy(self._state)
        functions = {}
        for name, method in self.methods.items():
            if eager:
                function = functools.partial(self._call_eagerly, eager, name)
                functions[name] = method.as_reference(function, eager.guarded)
            else:
                self._share_state(name, module := self._new_module(name), buffers)
                functions[name] = method.as_reference(module, lambda: TORCH_STATE)
        return lambda call: functions[call.method](call)
