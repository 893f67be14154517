"""Checks the float profile's IR against PyTorch, one operator at a time.

As in ``verify.py``, each operator runs on the values that the IR has for its operands, so that
errors do not add up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from torch_ethosu._support.errors import OUR_FAULT, SelfCheckError
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.ir import Value
from torch_ethosu.passes.legalize.importer import Imported
from torch_ethosu.passes.legalize.plain import Plain
from torch_ethosu.passes.legalize.tensors import Const

#: A float may be off by these shares of the largest result and of the largest operand.
_OF_RESULT, _OF_OPERANDS = 1e-3, 1e-5
#: Results differ if more than this share of their values does. Fewer are poles and ties.
_SHARE_OFF = 0.04


def _peak(x: np.ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0))


def float_mismatch(want: np.ndarray, got: np.ndarray, operands: Sequence[Any] = ()) -> str | None:
    """Returns how two results differ, if the order of float roundings does not explain it."""
    tolerance = 0.0
    if want.dtype.kind == "f":
        tolerance = _OF_RESULT * _peak(want) + _OF_OPERANDS * max(map(_peak, operands), default=0)
    want, got = want.ravel().astype(np.float64), got.ravel().astype(np.float64)
    off = ~np.isclose(got, want, rtol=0, atol=tolerance, equal_nan=True)
    if off.mean() <= _SHARE_OFF:
        return None
    at = off.argmax()
    return f"{off.sum()} of {off.size} values differ, such as {got[at]:.6g} for {want[at]:.6g}"


def _in_pytorch(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Runs one node. It returns None if PyTorch refuses the operands, as for a bad index."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
    ignored = ("device", "dim_order", "non_blocking")
    try:
        return nodes.operator_of(node)(
            *args, **{k: x for k, x in kwargs.items() if k not in ignored}
        )
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None


def check_float_legalized(
    imported: Imported, evaluate: Callable[[Sequence[Value]], list[np.ndarray]]
) -> None:
    """Raises ``SelfCheckError`` if an operator's IR differs from PyTorch's result."""
    held = {
        node: x.value for node, x in imported.results.items() if isinstance(x, Plain) and x.value
    }
    arrays = dict(zip(held, evaluate(list(held.values())), strict=True))

    def value_of(node: Node) -> Any:
        if node in arrays:
            return torch.from_numpy(arrays[node].copy()).to(node.meta["val"].dtype)
        result = imported.results.get(node)
        return result.tensor if isinstance(result, Const) else _in_pytorch(node, value_of)

    inputs = set(imported.inputs)
    for node in (x for x in held if x not in inputs):
        with torch.no_grad():
            want = _in_pytorch(node, value_of)
        if want is None:
            continue
        operands = [arrays[x] for x in node.all_input_nodes if x in arrays]
        if problem := float_mismatch(want.numpy(), arrays[node], operands):
            raise SelfCheckError(
                f"Legalization lowered an operator wrongly: {problem}.\nThe operator is\n  "
                f"{nodes.origin_of(node)}\n{OUR_FAULT}. To keep the operator on the CPU, use "
                f"keep_on_cpu=[{node.name!r}].",
                stage="legalize",
            )
