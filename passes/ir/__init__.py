"""A small typed IR of TOSA operators, its evaluator, and the targets that run it.

It needs only numpy.

May import: nothing.
"""

from torch_ethosu.passes.ir.evaluate import evaluate, trace
from torch_ethosu.passes.ir.graph import (
    DType,
    Graph,
    InvalidGraph,
    Layout,
    Op,
    Origin,
    Shape,
    Value,
    coming_from,
    current_origin,
)
from torch_ethosu.passes.ir.text import to_text

__all__ = [
    "DType",
    "Graph",
    "InvalidGraph",
    "Layout",
    "Op",
    "Origin",
    "Shape",
    "Value",
    "coming_from",
    "current_origin",
    "evaluate",
    "to_text",
    "trace",
]
