"""Checks on a group's IR for what legalization accepts, and Vela gets wrong or cannot finish."""

from __future__ import annotations

import numpy as np

from torch_ethosu.backends.compiler.plain_tosa import optimize_for_tosa
from torch_ethosu.passes.ir import Graph, Origin, Value, ops
from torch_ethosu.passes.ir.refusal import Reason, Refusal, Unsupported
from torch_ethosu.passes.ir.support import check_trusted
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import Refused
from torch_ethosu.passes.optimize.lower_take import lower_takes
from torch_ethosu.passes.optimize.tosa_level import level_8k_violations

#: Vela's memory grows with the square of a concat's operands, to several GB for 20,000.
MAX_COPIES = 4096


def _copies_for(v: Value, target: Target) -> int:
    """Returns into how many separate copies a value's data movement is lowered, if that is many."""
    if v.op is ops.CONCAT:
        return len(v.inputs)
    if v.op is not ops.TAKE or len(v.indices) <= MAX_COPIES or v.inputs[0].op is ops.CONST:
        return 0
    # Such irregular indices have no cheaper form, and listing their copies would itself be slow.
    steps = np.diff(v.indices)
    if not target.has_gather and len(np.unique(steps)) > MAX_COPIES:
        return int(np.count_nonzero(steps != 1)) + 1
    source = ops.INPUT(shape=v.inputs[0].shape, dtype=v.dtype)
    lowered = lower_takes(Graph((source,), (v.rebuilt(source),)), target)
    return sum(len(each.inputs) for each in lowered.values() if each.op is ops.CONCAT)


def _check_level(graph: Graph, target: Target) -> None:
    """Raises ``Refused`` if plain TOSA would exceed level 8K, even after optimization."""
    if level_8k_violations(graph) and (
        found := level_8k_violations(optimize_for_tosa(graph, target))
    ):
        origin = next(filter(None, (v.origin for v in reversed(graph.values()))), Origin("", ""))
        raise Refused(origin, Refusal(Reason.SIZE_LIMIT, f"it exceeds TOSA's level 8K: {found[0]}"))


def check_compilable(graph: Graph, target: Target) -> None:
    """Raises ``Refused`` for the first value that Vela would miscompile, or that is too large."""
    if not target.is_npu:
        _check_level(graph, target)
    for value in graph.values():
        if value.op is ops.SCAN:
            check_compilable(value.body, target)
        try:
            check_trusted([value], target)
            if target.is_npu and (copies := _copies_for(value, target)) > MAX_COPIES:
                text = f"it needs {copies} separate copies, and the limit is {MAX_COPIES}"
                raise Unsupported(Reason.SIZE_LIMIT, text)
        except Unsupported as error:
            raise Refused(value.origin or Origin("", ""), error.refusal) from None
