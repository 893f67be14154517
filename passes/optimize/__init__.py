"""Passes that make the IR faster or smaller, and fit it to the NPU's limits.

May import: passes.ir.
"""
