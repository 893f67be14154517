"""Teaches the backend a custom operator. Register it before the model is quantized.

``pointwise(op)`` runs an elementwise function of one tensor as a table, sampled from the operator.
``@expands(op)`` gives any other operator a definition in plain PyTorch, whose pieces have rules.
"""

from torch_ethosu.passes.legalize.registry import expands
from torch_ethosu.passes.legalize.registry import own_pointwise as pointwise

__all__ = ["expands", "pointwise"]
