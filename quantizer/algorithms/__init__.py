"""Algorithms that use calibration data to improve a quantized model.

One that needs compiled programs is given a function that builds them.

May import: _support, passes.ir, passes.fx, passes.legalize, passes.canonicalize, quantizer.
"""
