"""The rules of TOSA's float profile, by family. Importing a family registers it.

They cover core ATen, and PyTorch decomposes the rest. Their operands are ``Plain`` or ``Const``.
A rule must give what PyTorch does for NaN and the infinities too, or refuse.
"""

from torch_ethosu.passes.legalize import rules  # noqa: F401

# isort: split
from torch_ethosu.passes.legalize.float_rules import (  # noqa: F401
    arithmetic,
    functions,
    integer,
    reduce,
    shared,
    windows,
)
