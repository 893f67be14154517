"""The registry, the table of tests and the table in the manual agree."""

import importlib
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ethosu.scripts import operator_table

FAMILIES = ("logic", "movement", "pointwise", "reductions", "weighted", "windows")
# Eager PyTorch does not call these: export and ExecuTorch put them in.
ONLY_IN_GRAPHS = {"while_loop", "_unsafe_index_put"}


class Names(TorchDispatchMode):
    """Of each operator that is called, and of the pieces that it is made of."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen |= {op._opname, op._opname.removesuffix("_")}
        with self:
            result = op.decompose(*args, **kwargs or {})
        return op(*args, **kwargs or {}) if result is NotImplemented else result


def test_every_rule_has_a_row():
    names = Names()
    for family in FAMILIES:
        for row in importlib.import_module(f"operators.test_{family}").ROWS.values():
            with torch.inference_mode():
                module, inputs = row.module(), row.draw()
                with names:
                    module(*inputs)
    assert set(operator_table.operators()) - names.seen == ONLY_IN_GRAPHS


def test_the_manual_is_current():
    page = (Path(__file__).parents[2] / "docs" / "operators.md").read_text(encoding="utf-8")
    fix = "run: python -m torch_ethosu.scripts.operator_table docs/operators.md"
    assert page == operator_table.updated(page), fix
