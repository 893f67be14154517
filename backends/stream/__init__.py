"""What comes after Vela: the compiled command stream, its cost and its payload.

May import: passes.ir, runtime, backends, backends.vela.
"""
