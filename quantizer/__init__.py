"""Quantization configs, the annotation of a model with them, and calibration.

May import: _support, passes.ir, passes.fx, passes.legalize, passes.canonicalize.
"""
