"""Compiles the IR of one partition: optimizes it, searches Vela's options and checks the result.

May import: _support, passes.ir, passes.legalize, passes.optimize, passes.vela_workarounds,
runtime, backends, backends.vela, backends.stream.
"""
