"""Several methods of the caller's float model, exported one by one, with the state they share."""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule

from torch_ethosu._api.calls import calls_in
from torch_ethosu._api.eager import EagerModel
from torch_ethosu._api.eager_checks import checked_eagerly
from torch_ethosu._api.export_check import check_methods
from torch_ethosu._api.exporting import export_methods, stored_in
from torch_ethosu._api.method_lookup import naming_method
from torch_ethosu._api.samples import Listed, Samples, Signature
from torch_ethosu._api.source import Exported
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
        exports, self._eager = export_methods(model, methods)
        for name in methods:
            with naming_method(name, self._eager.methods[name].attribute):
                self.methods[name] = Exported(*exports[name])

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
            check = functools.partial(
                check_methods, graphs=graphs, buffers=self._state, calls=chosen
            )
            self._eager, _ = checked_eagerly(self._eager, check, chosen, self.caveats)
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

    def reference(self) -> Callable[[Any], list[Tensor]]:
        """Returns the caller's module in its initial state, as a function of a call."""
        eager, buffers = self._eager and self._eager.new_reference(), copy.deepcopy(self._state)
        functions = {}
        for name, method in self.methods.items():
            if eager:
                function = functools.partial(eager.call, name)
                functions[name] = method.as_reference(function, eager.guarded)
            else:
                self._share_state(name, module := self._new_module(name), buffers)
                functions[name] = method.as_reference(module, lambda: TORCH_STATE)
        return lambda call: functions[call.method](call)
