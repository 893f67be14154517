"""The compiler proper, from an FX graph to IR that is ready for Vela. Each stage is a subfolder.

May import: nothing.
"""
