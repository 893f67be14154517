"""Lowers quantized PyTorch operators to the IR, by one rule for each.

May import: _support, passes.ir, passes.fx.
"""
