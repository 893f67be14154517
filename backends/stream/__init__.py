"""What comes after Vela: the compiled command stream, its cost and its payload.

May import: passes.ir, passes.optimize, passes.vela_workarounds, runtime, backends,
backends.vela.
"""
