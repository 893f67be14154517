"""Turns data for several methods into calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from torch_ethosu._api.samples import Samples, Signature
from torch_ethosu.passes.fx.methods import Call

_FORM = "with several methods, data is a sequence of (name, inputs), in the order of the calls"


def calls_in(data: Any, signatures: Mapping[str, Signature]) -> Iterator[Call]:
    """Yields the calls in pairs of a method's name and its inputs. A batch is several calls."""
    if isinstance(data, Samples):
        yield from data  # type: ignore[misc]
        return
    if isinstance(data, str | Mapping | Tensor) or not isinstance(data, Iterable):
        raise TypeError(f"{_FORM}, not a {type(data).__name__}")
    for index, item in enumerate(data):
        if not (isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], str)):
            raise TypeError(f"{_FORM}, and item {index} is no such pair")
        name, inputs = item
        if name not in signatures:
            raise ValueError(f"the data calls {name!r}, and the methods are {[*signatures]}")
        try:
            samples = list(signatures[name].samples([inputs]))
        except (TypeError, ValueError) as error:
            raise type(error)(f"item {index}, for method '{name}': {error}") from None
        yield from (Call(name, sample) for sample in samples)
