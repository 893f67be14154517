"""The rules, by family. Importing a family registers it."""

from torch_ethosu.passes.legalize.rules import (  # noqa: F401
    attention,
    compare,
    control,
    conv,
    derived,
    index,
    integer,
    loop,
    matmul,
    movement,
    norm,
    pointwise,
    pool,
    prelu,
    recurrent,
    reduce,
    resize,
    scatter,
    softmax,
    top_k,
)

# isort: split
# Last, as the float profile shares some of the rules above, and replaces some decompositions.
from torch_ethosu.passes.legalize import float_rules  # noqa: F401
