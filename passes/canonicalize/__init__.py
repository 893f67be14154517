"""Rewrites a float FX graph into operators that have rules, before it is quantized.

``pipeline.py`` lists the steps in order. Each takes an ``Editor``, and lives in a file by subject.

May import: _support, passes.ir, passes.fx, passes.legalize.
"""
