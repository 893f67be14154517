"""Runs the caller's own module in eager mode, without changing it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ethosu._api.held import copy_of, mutable_parts, restoring, tensors_of
from torch_ethosu._support import compat
from torch_ethosu._support.copies import lazy_copies
from torch_ethosu._support.lock import TORCH_STATE

_NESTED = (list, tuple)


def _copy_with_tensors(model: torch.nn.Module, tensors: list[Tensor]) -> Any:
    """Returns a copy of the module, and the copies of some of its tensors."""
    return copy_of((model, tensors), lazy_copies([*tensors, *tensors_of(model).values()]))


class _Substitution(TorchFunctionMode):
    """Gives operators our copies in place of the caller's tensors, which a closure may hold."""

    def __init__(self, copies: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.copies = copies

    def _replaced(self, item: Any) -> Any:
        if type(item) not in _NESTED:
            return self.copies.get(id(item), item)
        find = self.copies.get  # this runs for every operator, so only a nested item costs a call
        return type(item)(
            [self._replaced(x) if type(x) in _NESTED else find(id(x), x) for x in item]
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {key: self._replaced(x) for key, x in kwargs.items()} if kwargs else {}
        return func(*self._replaced(args), **keywords)


class _CoarsestPrecision(TorchFunctionMode):
    """Finds the largest epsilon of the float types that a module computes in, as under autocast."""

    #: A GPU may round float32 operands to TF32, and by default cuDNN does.
    epsilon = 2.0**-10

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.is_floating_point():
            self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result


class EagerFailure(Exception):
    """The module raised an exception in eager mode, although it can be exported."""


class Method(NamedTuple):
    """How to call one method of the module with flat arguments."""

    #: The attribute of the module that is called, or None for the module itself.
    attribute: str | None
    structure: compat.TreeSpec
    #: The device of each argument that is a tensor.
    devices: Sequence[torch.device | None]


class EagerModel:
    """The caller's module as it was when it was exported.

    ``tensors`` are those of the caller's that the exported graph reads.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        tensors: Iterable[Tensor],
        methods: Mapping[str | None, Method],
        is_on_cpu: bool,
    ) -> None:
        self.original, self.methods, self.is_on_cpu = model, methods, is_on_cpu
        # A graph that was exported from a copy does not read the module's own tensors.
        self.tensors = [*tensors, *([] if is_on_cpu else tensors_of(model).values())]
        self.initial = _copy_with_tensors(model, self.tensors)
        #: If this is a copy on the CPU, the module itself, once for each placement of its inputs.
        self.on_device: list[EagerModel] = []


class EagerRun:
    """A copy of the module in its initial state. It takes flat arguments, and returns to the CPU.

    Call it inside ``guarded``.
    """

    def __init__(self, model: EagerModel) -> None:
        self._model = model
        self.module, copies = _copy_with_tensors(*model.initial)
        self._copies = dict(zip(map(id, model.tensors), copies, strict=True))
        # A copy can write these too, through a closure or a hook that refers to the original.
        self._parts = mutable_parts(model.original)
        self._precision = _CoarsestPrecision()

    @property
    def device_epsilon(self) -> float:
        """The relative rounding error that another device may have had so far; 0 on the CPU."""
        return 0.0 if self._model.is_on_cpu else self._precision.epsilon

    def tensors(self) -> dict[str | int, Tensor]:
        """Returns the module's tensors by name, and those of closures by the original's ``id``."""
        named = tensors_of(self.module)
        known = {id(x) for x in named.values()}
        return {key: x for key, x in self._copies.items() if id(x) not in known} | named

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Keeps the calls in the block from changing the caller's module, or compiling anything."""
        with TORCH_STATE, restoring(self._parts), torch.compiler.set_stance("force_eager"):
            yield

    def __call__(self, *arguments: Any) -> Any:
        return self.call(None, *arguments)

    def call(self, name: str | None, *arguments: Any) -> Any:
        """Calls the method of this name, or for None the module."""
        method = self._model.methods[name]
        if self._model.is_on_cpu:
            return self._call(method, arguments)
        moved = [x.to(at) if at else x for x, at in zip(arguments, method.devices, strict=True)]
        copied = [
            (x, y, compat.version_of(y))
            for x, y in zip(arguments, moved, strict=True)
            if x is not y
        ]
        with self._precision, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights")  # cuDNN's advice on speed
            results = self._call(method, moved)
        for given, used, version in copied:
            # A batch norm writes its running statistics without raising their version.
            is_same = given.allclose(used.cpu(), 0, 0, equal_nan=True)
            if compat.version_of(used) != version or not is_same:
                given.copy_(used)
        return compat.tree_map_only(Tensor, Tensor.cpu, results)

    def _call(self, method: Method, arguments: Iterable[Any]) -> Any:
        args, kwargs = method.structure.unflatten(arguments)
        function = getattr(self.module, method.attribute) if method.attribute else self.module
        with _Substitution(self._copies):
            return function(*args, **kwargs)
