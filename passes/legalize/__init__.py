"""Lowers PyTorch operators to the IR, by one rule for each operator and profile.

May import: _support, passes.ir, passes.fx.
"""
