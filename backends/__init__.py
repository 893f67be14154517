"""The compile spec and the TOSA serializer. Subfolders take a partition to its payload.

May import: _support, passes.ir, backends.vela.
"""
