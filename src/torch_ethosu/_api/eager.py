"""Runs the caller's own module in eager mode, without changing it."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_ethosu._api.held import copy_of, tensors_of
from torch_ethosu._api.preserving import MutableParts, clear_caches_of_fake_tensors
from torch_ethosu._support import compat
from torch_ethosu._support.copies import lazy_copies
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu.passes.fx.agreement import Calls, Results, call_with_copies, repeatably
from torch_ethosu.passes.fx.methods import method_of

_NESTED = (list, tuple)


def _copy_with_tensors(model: torch.nn.Module, tensors: list[Tensor]) -> Any:
    """Returns a copy of the module, and the copies of some of its tensors."""
    return copy_of((model, tensors), lazy_copies([*tensors, *tensors_of(model).values()]))


class LeakedFakeTensor(ValueError):
    """The module read a fake tensor, which export has left where we do not restore it."""

    def __str__(self) -> str:
        return (
            "the model stores a tensor outside itself, such as in a global of an installed "
            "package, and torch.export has left a fake tensor there. If that is a cache, start "
            "again and call the model once before compiling it. If it is state, keep it in a buffer"
        )


class _Substitution(TorchFunctionMode):
    """Gives operators our copies in place of the caller's tensors, which a closure may hold."""

    def __init__(self, model: EagerModel, copies: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._model, self._copies = model, copies

    def _replaced(self, item: Any) -> Any:
        if type(item) in _NESTED:
            return type(item)(map(self._replaced, item))
        if type(item) is compat.FakeTensor:
            raise LeakedFakeTensor
        self._model.reads_originals |= id(item) in self._copies
        return self._copies.get(id(item), item)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {key: self._replaced(x) for key, x in kwargs.items()} if kwargs else {}
        return func(*self._replaced(args), **keywords)


@contextlib.contextmanager
def _transformer_fast_path(is_wanted: bool) -> Iterator[None]:
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(is_wanted and was_enabled)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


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
        #: Whether each method has run, and whether a copy of the module read one of ``tensors``.
        self.is_checked = self.reads_originals = False

    @property
    def needs_substitution(self) -> bool:
        """Whether a copy may read the caller's tensors. Preventing that slows every operator."""
        return self.reads_originals or not self.is_checked

    def new_reference(self) -> EagerRun:
        """Returns a run to measure a program against, also where no check has come before."""
        if not self.is_checked:
            clear_caches_of_fake_tensors()
        return EagerRun(self)


class EagerRun:
    """A copy of the module in its initial state. It takes flat arguments, and returns to the CPU.

    Call it inside ``guarded``.
    """

    def __init__(self, model: EagerModel) -> None:
        self._model = model
        self.module, copies = _copy_with_tensors(*model.initial)
        self._copies = dict(zip(map(id, model.tensors), copies, strict=True))
        # A copy can write these too, through a closure or a hook that refers to the original.
        self._parts = MutableParts(model.original)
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

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Returns this run's copy of one of the model's ``tensors``."""
        return self._copies[id(tensor)]

    @contextlib.contextmanager
    def guarded(self, fast_path: bool = False) -> Iterator[None]:
        """Keeps the calls in the block from changing the caller's module, or compiling anything.

        As in export, PyTorch's transformer layers leave out their fast path, unless it is wanted.
        """
        with (
            TORCH_STATE,
            self._parts.restored(),
            torch.compiler.set_stance("force_eager"),
            _transformer_fast_path(fast_path),
        ):
            yield

    def results_of(self, calls: Calls) -> Results:
        """Makes the calls in order, each of its own method."""
        with repeatably():
            return [call_with_copies(functools.partial(self.call, method_of(x)), x) for x in calls]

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
        if not self._model.needs_substitution:
            return function(*args, **kwargs)
        with _Substitution(self._model, self._copies):
            results = function(*args, **kwargs)
        if any(type(x) is compat.FakeTensor for x in compat.tree_leaves(results)):
            raise LeakedFakeTensor
        return results
