"""Rewrites a float FX graph into operators that have rules, before it is quantized.

May import: _support, passes.ir, passes.fx, passes.legalize.
"""
