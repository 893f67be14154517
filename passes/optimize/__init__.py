"""Passes that make the IR faster or smaller, and fit it to the NPU's limits.

``pipeline.py`` lists them. Docstrings show a rewrite as ``before -> after``. In those patterns,
``conv`` is a convolution with its RESCALE, and ``widen`` is a RESCALE to int32. A pass is exact
unless it is marked ``@inexact``.

May import: _support, passes.ir.
"""
