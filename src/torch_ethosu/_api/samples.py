"""Turns data, in the forms that people have it in, into calls of a model."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torch_ethosu._support.compat import TreeSpec, tree_leaves

#: The flattened arguments of one call.
Sample = list[Any]
_ARRAYS = (torch.Tensor, np.ndarray)


class Samples(Iterable[Sample]):
    """Data that is already split into calls."""


class Listed(list[Sample], Samples):
    """A list of calls."""


class _Filled(Sample):
    """A last batch that was filled up with repeats. Only its first ``rows`` are data."""

    rows: int


def rows_in(sample: Sample, batch: int | None) -> int:
    """Returns how many rows of a sample's batch are data."""
    return sample.rows if isinstance(sample, _Filled) else batch or 1


@dataclass(frozen=True)
class Input:
    """One tensor that the model takes."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The example's axes from outermost to innermost, if it is not contiguous.
    order: tuple[int, ...] | None = None
    #: For a quantized input, its integer type. Data of that type is taken as quantized already.
    quantized_dtype: torch.dtype | None = None

    def converted(self, value: Any) -> torch.Tensor:
        """Returns data as a CPU tensor of this input's type. It raises if values would change."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
        if self.dtype.is_complex:
            raise TypeError(
                f"input '{self.name}' is {self.dtype}, and a program's inputs must be real: pass "
                "torch.view_as_real(z), and call torch.view_as_complex on it in the model"
            )
        if not isinstance(value, torch.Tensor) or value.is_complex():
            kind = getattr(value, "dtype", type(value).__name__)
            raise TypeError(
                f"input '{self.name}' needs a tensor or an array of numbers, not {kind}"
            )
        if value.dtype == self.quantized_dtype:
            return value.cpu()
        tensor = value.detach().to("cpu", self.dtype)
        if not self.dtype.is_floating_point and (tensor.double() != value.cpu().double()).any():
            raise ValueError(f"input '{self.name}' is {self.dtype}, which cannot hold the data")
        return tensor

    def laid_out(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy with the example's strides, on which a ``view`` in the model may rely."""
        if self.order is None:
            return tensor.clone(memory_format=torch.contiguous_format)
        return torch.empty_permuted(tensor.shape, self.order, dtype=tensor.dtype).copy_(tensor)

    def calls(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns the tensor as a stack of whole inputs, or None if it is not one."""
        if self.shape in (tensor.shape, tensor.shape[1:]):
            return tensor[None] if tensor.shape == self.shape else tensor
        if self.shape[:1] == (1,) and (rows := self.rows(tensor)) is not None:
            return rows[:, None]
        return None

    def rows(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Returns the tensor as a batch of any size, or None if it is not one."""
        if self.shape and self.shape[1:] in (tensor.shape, tensor.shape[1:]):
            return tensor[None] if tensor.shape == self.shape[1:] else tensor
        return None

    def misses(self, tensor: Any) -> bool:
        """Returns whether the tensor's shape fits this input in no way."""
        return self.calls(tensor) is None and self.rows(tensor) is None

    def misfit(self, tensor: torch.Tensor) -> ValueError:
        """Returns the error for a tensor whose shape does not fit."""
        message = (
            f"input '{self.name}' has the shape {list(self.shape)}, and the data has "
            f"{list(tensor.shape)}, which is neither one such input nor a batch of them"
        )
        if len(self.shape) == 4 and tensor.shape[-3:] == (*self.shape[2:], self.shape[1]):
            message += ". Its channels seem to be last: move them in front of height and width"
        return ValueError(message)


@dataclass(frozen=True)
class Signature:
    """The flattened arguments: an ``Input`` for a tensor, or the value that export fixed."""

    arguments: Sequence[Any]
    structure: TreeSpec | None = None
    #: The names of the positional parameters, where they are known.
    parameters: Sequence[str] = ()
    #: All parameters of ``forward``, also those that the example left out, where they are known.
    declared: Sequence[str] = ()

    @staticmethod
    def of(exported: ExportedProgram) -> Signature:
        """Returns the signature of an exported program, whose shapes must be fixed."""
        arguments = []
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            value = node.meta.get("val")
            if spec.kind is not InputKind.USER_INPUT:
                continue
            if any(isinstance(n, torch.SymInt) for n in getattr(value, "shape", [value])):
                raise ValueError(
                    f"input '{node.name}' has a dynamic shape, and a command stream is compiled "
                    "for fixed ones: export without dynamic_shapes"
                )
            if isinstance(value, torch.Tensor):
                order = None if value.is_contiguous() else value.dim_order()
                value = Input(node.name, tuple(value.shape), value.dtype, order)
            arguments.append(value)
        call = exported.module_call_graph[0].signature
        return Signature(
            arguments, exported.call_spec.in_spec, (call and call.forward_arg_names) or ()
        )

    @property
    def inputs(self) -> list[Input]:
        return [each for each in self.arguments if isinstance(each, Input)]

    @property
    def batch(self) -> int | None:
        """The size of the first axis, if all inputs agree on it."""
        sizes = {each.shape[:1] for each in self.inputs}
        return sum(sizes.pop()) or None if len(sizes) == 1 else None

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample:
        """Returns the flat arguments of a call. Each may be given by position or by name."""
        assert self.structure is not None
        positional, keywords = self.structure.unflatten(range(len(self.arguments)))
        places = [*positional, *keywords.values()]
        names = [*self.parameters[: len(positional)]]
        names += [f"#{index}" for index in range(len(names), len(positional))] + [*keywords]
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        if len(args) + len(kwargs) != len(names) or set(given) != set(names):
            raise TypeError(f"the model was exported with the arguments ({', '.join(names)})")
        return [x for name, at in zip(names, places, strict=True) for x in _like(at, given[name])]

    def flatten_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample:
        """Is ``flatten`` for a call, in which a position must mean what it means to ``forward``."""
        assert self.structure is not None
        positional, keywords = self.structure.unflatten(range(len(self.arguments)))
        given = zip(self.declared[len(positional) : len(args)], keywords, strict=False)
        if skipped := next((pair for pair in given if pair[0] != pair[1]), None):
            raise TypeError(
                "the example had no argument '{}', so give '{}' by name".format(*skipped)
            )
        flat = self.flatten(args, kwargs)
        # The program itself checks fixed numbers, but it does not hold strings.
        for index, (fixed, value) in enumerate(zip(self.arguments, flat, strict=True)):
            if (isinstance(fixed, str) or isinstance(value, str)) and fixed != value:
                raise ValueError(f"input {index} was fixed to {fixed!r} at export, not {value!r}")
        return flat

    def _by_name(self, item: Mapping[Any, Any]) -> list[Any]:
        """Returns the values of a dict in the order of the model's inputs."""
        names = [each.name for each in self.inputs]
        folded = {str(key).lower(): value for key, value in item.items()}  # as export names them
        if all(name.lower() in folded for name in names):
            return [folded[name.lower()] for name in names]
        if self.structure is not None:
            positional, keywords = self.structure.unflatten(range(len(self.arguments)))
            alone = positional[0] if len(positional) == 1 and not keywords else None
            if isinstance(alone, Mapping) and set(alone) <= set(item):
                return _like(alone, item)
            if set(parameters := [*self.parameters[: len(positional)], *keywords]) <= set(item):
                return self.flatten((), {name: item[name] for name in parameters})
        if len(item) == len(names) == 1:
            return list(item.values())
        raise ValueError(f"the data has the keys {list(item)}, and the inputs are named {names}")

    def _leaves(self, item: Any) -> list[Any]:
        if isinstance(item, Mapping):
            return self._by_name(item)
        if not isinstance(item, list | tuple) or not any(isinstance(x, Mapping) for x in item):
            return tree_leaves(item)
        if self.structure is not None:
            with contextlib.suppress(TypeError):
                positional, _ = self.structure.unflatten(range(len(self.arguments)))
                return self.flatten(item[: len(positional)], {})
        return self._leaves(item[0])  # a dict of inputs, then a label

    def tensors(self, item: Any) -> list[torch.Tensor]:
        """Returns an item's tensor for each input, without what follows, such as a label."""
        leaves = self._leaves(item)
        if len(self.inputs) < len(self.arguments):
            leaves = [x for x in leaves if isinstance(x, _ARRAYS)]
        if len(leaves) < len(self.inputs):
            raise ValueError(
                f"the model takes {len(self.inputs)} tensors, and the data gives {len(leaves)}"
            )
        return [each.converted(x) for each, x in zip(self.inputs, leaves, strict=False)]

    def _sample(self, tensors: Sequence[torch.Tensor]) -> Sample:
        given = iter(tensors)
        return [x.laid_out(next(given)) if isinstance(x, Input) else x for x in self.arguments]

    def _is_one_item(self, data: Any) -> bool:
        if isinstance(data, (*_ARRAYS, Mapping)):
            return True
        if not isinstance(data, list | tuple) or len(self.arguments) < 2 or not data:
            return False
        return isinstance(data[0], _ARRAYS)  # one tensor is no call of this model

    def count(self, data: Any) -> int | None:
        """Estimates the number of samples, where that is possible without reading the data."""
        first = self.inputs[0] if self.inputs else None
        if first and isinstance(data, _ARRAYS):
            return -(-math.prod(data.shape) // max(math.prod(first.shape), 1))
        if first and isinstance(dataset := getattr(data, "dataset", None), Sized):
            return -(-len(dataset) // (self.batch or 1))
        return None if self._is_one_item(data) else operator.length_hint(data) or None

    def items(self, data: Any) -> Any:
        """Returns the data as an iterable of samples or batches."""
        if isinstance(data, str | bytes) or not (
            isinstance(data, Iterable) or hasattr(data, "__getitem__")
        ):
            raise TypeError(
                f"data must be tensors, tuples, dicts or a DataLoader, not {type(data).__name__}"
            )
        return [data] if self._is_one_item(data) else data

    def samples(self, data: Any) -> Iterator[Sample]:
        """Yields the calls in the data, with batches of any size split or merged to the example's.

        The last batch is filled up by repeating its rows.
        """
        if isinstance(data, Samples):
            yield from data
            return
        inputs = self.inputs
        batch = self.batch or 0
        waiting: list[tuple[torch.Tensor, ...]] = []

        def batched(rows: Iterable[tuple[torch.Tensor, ...]]) -> Sample:
            columns = zip(*itertools.islice(rows, batch), strict=True)
            return self._sample([torch.stack(column) for column in columns])

        for item in self.items(data):
            pairs = list(zip(inputs, self.tensors(item), strict=True))
            calls = [each.calls(x) for each, x in pairs]
            rows = [each.rows(x) if batch else None for each, x in pairs]
            if batch > 1 and all(x is not None for x in rows):
                waiting += _together(inputs, rows)
                while len(waiting) >= batch:
                    yield batched(waiting)
                    del waiting[:batch]
                continue
            for (each, x), found in zip(pairs, calls, strict=True):
                if found is None:
                    raise each.misfit(x)
            yield from map(self._sample, _together(inputs, calls) if inputs else [()])
        if waiting:
            last = _Filled(batched(itertools.cycle(waiting)))
            last.rows = len(waiting)
            yield last


def _together(inputs: Sequence[Input], stacks: Sequence[Any]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Pairs up the inputs' stacks of samples, which must be equally long."""
    if len({len(stack) for stack in stacks}) > 1:
        counts = (f"{len(x)} for '{each.name}'" for each, x in zip(inputs, stacks, strict=True))
        raise ValueError(f"the data has unequal numbers of samples: {', '.join(counts)}")
    return zip(*stacks, strict=True)


def _like(pattern: Any, value: Any) -> list[Any]:
    """Returns the leaves of a nested argument, with its dicts' keys in the example's order."""
    if isinstance(pattern, int):
        return [value]
    try:
        if isinstance(pattern, Mapping):
            return [x for key in pattern for x in _like(pattern[key], value[key])]
        if isinstance(pattern, list | tuple):
            return [x for pair in zip(pattern, value, strict=True) for x in _like(*pair)]
    except (KeyError, IndexError, TypeError, ValueError):
        raise TypeError("an argument is not nested as the example was") from None
    return tree_leaves(value)
