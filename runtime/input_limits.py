"""Finds the inputs of a method whose values must be limited, because the NPU cannot hold them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from .pte import QUANTIZE_OPERATORS, Delegate, Method, Step

# Casts, and operators whose results hold elements of their operands.
_DATA_MOVEMENT = {
    *("_to_copy", "_to_dim_order_copy"),
    *("_clone_dim_order", "alias_copy", "cat", "clone", "constant_pad_nd", "copy", "copy_"),
    *("et_view", "expand_copy", "flip", "permute_copy", "repeat", "select_copy", "slice_copy"),
    *("split_with_sizes_copy", "squeeze_copy", "unsqueeze_copy", "view_copy"),
}


@dataclass(frozen=True)
class InputLimits:
    #: It is quantized, and no quantized value stands for NaN.
    refuses_nan: bool
    #: It is int64, and the program casts it to the NPU's int32.
    needs_32_bits: bool
    #: If it is only ever quantized, a magnitude beyond which every value saturates.
    saturates_at: float | None


def input_limits(method: Method) -> list[InputLimits]:
    """Returns the limits of each input tensor."""
    return [_limits(method, value_id) for value_id in method.tensor_ids(method.input_ids)]


def _limits(method: Method, value_id: int) -> InputLimits:
    dtype = method.tensor(value_id).dtype
    uses = list(_uses(method, value_id))
    scales = [
        method.values[step.args[1]]
        for step, _ in uses
        if step and step.target in QUANTIZE_OPERATORS
    ]
    only_quantized = dtype == "float32" and 0 < len(scales) == len(uses)
    largest_scale = max((scale for scale in scales if isinstance(scale, float)), default=1.0)
    narrowed = any(
        "int32" in dtypes
        and (dtypes[-1] == "int64" or (step and isinstance(step.target, Delegate)))
        for step, dtypes in uses
    )
    return InputLimits(
        refuses_nan=bool(scales) and "float" in dtype,
        needs_32_bits=narrowed and dtype == "int64",
        saturates_at=min(largest_scale * 2.0**33, 3e38) if only_quantized else None,
    )


def _uses(method: Method, value_id: int) -> Iterator[tuple[Step | None, tuple[str, ...]]]:
    """Yields each step that computes with an input's elements, after any data movement.

    With it come the dtypes that they had on the way. The step is None for an output of the method.
    A copy into state counts as a use, as the next call may do anything with it.
    """
    holders: dict[Hashable, tuple[str, ...]] = {
        method.storage(value_id): (method.tensor(value_id).dtype,)
    }
    for step in method.steps:
        read, written = method.operands(step)
        found = [holders[key] for key in map(method.storage, read) if key in holders]
        name = step.target.partition("::")[2].split(".")[0] if isinstance(step.target, str) else ""
        if name not in _DATA_MOVEMENT or name == "copy_":
            yield from ((step, dtypes) for dtypes in found)
        for each in written:
            holders.pop(method.storage(each), None)
            if found and name in _DATA_MOVEMENT:
                holders[method.storage(each)] = (*found[0], method.tensor(each).dtype)
    for key in map(method.storage, method.tensor_ids(method.output_ids)):
        if key in holders:
            yield None, holders[key]
